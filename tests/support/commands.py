"""Runs `tracelens` and `tlane`, in this process or in a subprocess, and checks the exit code."""

import io
import shlex
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from support.isolation import isolate_environment, isolate_imports, isolate_secrets, merge_environment
from tracelane.cli.main import main as tlane_main
from tracelens.cli.main import main as tracelens_main

ENTRY_POINTS = {"tracelens": tracelens_main, "tlane": tlane_main}
PACKAGE_NAMES = {"tracelens": "tracelens", "tlane": "tracelane"}
SUBPROCESS_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class CommandResult:
    argv: list[str]
    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def assert_exit_code(self, expected_exit_code):
        """Fail with the command's output unless it exited with `expected_exit_code`. None accepts any code."""
        __tracebackhide__ = True
        if expected_exit_code is not None and self.exit_code != expected_exit_code:
            raise AssertionError(
                f"`{shlex.join(self.argv)}` exited with {self.exit_code}, expected {expected_exit_code}:\n{self.output}"
            )


def run_in_process(program, *arguments, cwd=".", env=None, stdin="", expected_exit_code=0):
    """Call the entry point of `program` ("tracelens" or "tlane"), and return its `CommandResult`.

    The working directory, environment, `sys.path`, user modules and secret registry are restored afterwards.
    The calling thread must have no running event loop. Signals and `os._exit` are handled only in a subprocess.
    """
    __tracebackhide__ = True
    argv = [str(argument) for argument in arguments]
    stdout = _create_text_stream()
    stderr = _create_text_stream()
    with (
        chdir(cwd),
        isolate_environment(env),
        isolate_imports(),
        isolate_secrets(),
        # Cached bytecode would hide an edit of a user module that keeps its size within the same second.
        patch.object(sys, "dont_write_bytecode", True),
        patch.object(sys, "stdin", _create_text_stream(stdin)),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        exit_code = ENTRY_POINTS[program](argv)
    result = CommandResult([program, *argv], exit_code, _read_text_stream(stdout), _read_text_stream(stderr))
    result.assert_exit_code(expected_exit_code)
    return result


def _create_text_stream(text=""):
    """Return an in-memory stream with the encoding settings that the commands give their standard streams."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", errors="backslashreplace")


def _read_text_stream(stream):
    stream.seek(0)
    return stream.read()


def build_command(program, *arguments):
    """Return the command line that runs `program`. As for a console script, `sys.path` omits the working directory."""
    return [sys.executable, "-P", "-m", PACKAGE_NAMES[program], *map(str, arguments)]


def run_subprocess(command, *, cwd=".", env=None, stdin="", expected_exit_code=0, **popen_options):
    """Run the command line `command` to completion, and return its `CommandResult`."""
    __tracebackhide__ = True
    argv = [str(argument) for argument in command]
    process = subprocess.run(
        argv,
        cwd=cwd,
        env=merge_environment(env),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=SUBPROCESS_TIMEOUT_SECONDS,
        **popen_options,
    )
    result = CommandResult(argv, process.returncode, process.stdout, process.stderr)
    result.assert_exit_code(expected_exit_code)
    return result

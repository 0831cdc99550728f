"""A user's project directory, and the commands that run in it."""

import json
import shutil
import subprocess
import textwrap

import pytest

from support.commands import build_command, run_in_process, run_subprocess
from support.isolation import merge_environment

CONFIG_ARGUMENTS = ("--config", "tracelens.yaml")


def parse_strict_json(text):
    """Parse `text`, and fail on `NaN` or `Infinity`, which `json.loads` accepts."""

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not valid JSON")

    return json.loads(text, parse_constant=reject_constant)


class Project:
    """Commands run in process unless `use_subprocess` is true. `env` applies to every command.

    The `run_*` methods return a `CommandResult`. They take the keywords `env`, `stdin` and `expected_exit_code`.
    """

    def __init__(self, directory, *, use_subprocess=False):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.use_subprocess = use_subprocess
        self.env = {}
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        """Kill the processes from `start_tracelens` that are still running."""
        for process in self._processes:
            with process:
                process.kill()

    def write(self, name, content):
        """Write bytes unchanged, a string dedented, or any other value as JSON. Return the file's path."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, str):
            path.write_text(textwrap.dedent(content), "utf-8")
        else:
            path.write_text(json.dumps(content), "utf-8")
        return path

    def replace_text(self, name, old, new):
        text = self.read_text(name)
        assert old in text, f"{name} does not contain {old!r}"
        self.write(name, text.replace(old, new).encode())

    def copy_from(self, source_directory):
        """Copy the contents of `source_directory`. The copies are writable even if the source is read-only."""
        shutil.copytree(source_directory, self.directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for directory, _, _ in self.directory.walk():
            directory.chmod(0o755)

    def remove(self, name):
        (self.directory / name).unlink()

    def exists(self, name):
        return (self.directory / name).exists()

    def read_bytes(self, name):
        return (self.directory / name).read_bytes()

    def read_text(self, name):
        return (self.directory / name).read_text("utf-8")

    def read_json(self, name):
        return parse_strict_json(self.read_text(name))

    def read_calls(self):
        """Return the task ids that the test's agent appended to calls.log, in call order."""
        if not self.exists("calls.log"):
            return []
        return self.read_text("calls.log").split()

    def clear_calls(self):
        (self.directory / "calls.log").unlink(missing_ok=True)

    def run_command(self, *command, env=None, **options):
        """Run any program in a subprocess."""
        __tracebackhide__ = True
        return run_subprocess(command, cwd=self.directory, env=self._merge_env(env), **options)

    def run_tracelens(self, *arguments, **options):
        __tracebackhide__ = True
        return self._run_program("tracelens", *arguments, **options)

    def run_tlane(self, *arguments, **options):
        __tracebackhide__ = True
        return self._run_program("tlane", *arguments, **options)

    def run_eval(self, *arguments, **options):
        """Run `tracelens run` with tracelens.yaml."""
        __tracebackhide__ = True
        return self.run_tracelens("run", *CONFIG_ARGUMENTS, *arguments, **options)

    def save_baseline(self, *arguments, **options):
        """Run `tracelens baseline save` with tracelens.yaml."""
        __tracebackhide__ = True
        return self.run_tracelens("baseline", "save", *CONFIG_ARGUMENTS, *arguments, **options)

    def start_tracelens(self, *arguments, env=None):
        """Start `tracelens` in a subprocess, and return its `Popen`."""
        process = subprocess.Popen(
            build_command("tracelens", *arguments),
            cwd=self.directory,
            env=merge_environment(self._merge_env(env)),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self._processes.append(process)
        return process

    def start_eval(self, *arguments, env=None):
        """Start `tracelens run` with tracelens.yaml in a subprocess, and return its `Popen`."""
        return self.start_tracelens("run", *CONFIG_ARGUMENTS, *arguments, env=env)

    def _run_program(self, program, *arguments, env=None, **options):
        __tracebackhide__ = True
        if self.use_subprocess:
            return self.run_command(*build_command(program, *arguments), env=env, **options)
        return run_in_process(program, *arguments, cwd=self.directory, env=self._merge_env(env), **options)

    def _merge_env(self, env):
        return self.env | (env or {})


@pytest.fixture
def project(tmp_path):
    """A project whose commands run in process."""
    with Project(tmp_path) as project:
        yield project


@pytest.fixture
def subprocess_project(tmp_path):
    """A project whose commands run in subprocesses. It has the same directory as `project`."""
    with Project(tmp_path, use_subprocess=True) as project:
        yield project

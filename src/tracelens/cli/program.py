"""The command-line framework of `tracelens` and `tlane`: subcommand dispatch, error messages and exit codes."""

import argparse
import gc
import io
import os
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module

from tracelens.cli import console
from tracelens.support.errors import ReportedError, format_exception
from tracelens.support.redaction import redact_text, register_environment_secrets
from tracelens.support.version import __version__

# Exit codes 0 and 1 are verdicts, so an unexpected error must use neither.
_UNEXPECTED_ERROR_EXIT_CODE = 2
_SIGINT = 2  # importing `signal` for it would slow the start of every command


@dataclass(frozen=True)
class Program:
    """A program with subcommands. Each is a module in `package`, with a function `configure_parser(parser)`.

    That function sets the default `execute` to a function that takes the parsed arguments and returns the exit code.
    The arguments also have `argv`, and `owns_process`, which says whether the command may install signal handlers.
    """

    name: str
    description: str
    package: str
    commands: Mapping[str, str]
    """The one-line summary of each subcommand, by name."""
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def run_process(self) -> int:
        """Run the command in `sys.argv` with process-wide settings, and return its exit code for `sys.exit`."""
        # Modules and records are numerous and long-lived. At the default threshold, collection takes 25% of a run.
        gc.set_threshold(100_000, 20, 100)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")
        try:
            return self.run(sys.argv[1:], owns_process=True)
        finally:
            gc.freeze()  # otherwise the collection at exit traverses every object

    def run(self, argv: Sequence[str], *, owns_process: bool = False) -> int:
        """Run the command in `argv`, and return its exit code. It can be called many times in one process."""
        console.program_name = self.name
        try:
            arguments = self._build_parser(argv).parse_args(argv)
        except SystemExit as exit_request:  # argparse exits after --help, --version and usage errors
            return int(exit_request.code or 0)
        arguments.argv = list(argv)
        arguments.owns_process = owns_process
        is_debug = arguments.debug or os.environ.get("TRACELENS_DEBUG", "") not in ("", "0")
        register_environment_secrets()
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _print_warning
                exit_code: int = arguments.execute(arguments)
            return exit_code
        except BaseException as error:
            if is_debug:
                print(redact_text(traceback.format_exc()), file=sys.stderr)
            _print_error(error, is_debug)
            return _get_exit_code(error)

    def _build_parser(self, argv: Sequence[str]) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            prog=self.name, description=self.description, allow_abbrev=False, suggest_on_error=True
        )
        parser.add_argument("--version", action="version", version=f"{self.name} (traceward) {__version__}")
        parser.add_argument("--debug", action="store_true", help="show tracebacks")
        subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
        requested_command = next((argument for argument in argv if not argument.startswith("-")), None)
        for name, summary in self.commands.items():
            aliases = self.aliases.get(name, ())
            subparser = subparsers.add_parser(
                name, aliases=aliases, help=summary, description=summary, allow_abbrev=False
            )
            if requested_command in (name, *aliases):  # importing the other commands would slow every start
                subparser.add_argument(
                    "--debug", action="store_true", default=argparse.SUPPRESS, help="show tracebacks"
                )
                import_module(f"{self.package}.{name.replace('-', '_')}").configure_parser(subparser)
        return parser


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    console.print_notice(f"warning: {message}")


def _print_error(error: BaseException, is_debug: bool) -> None:
    if isinstance(error, KeyboardInterrupt):
        console.print_notice(" ".join(["interrupted.", *getattr(error, "__notes__", ())]))
    elif isinstance(error, ReportedError):
        for line in str(error).split("\n"):
            console.print_notice(f"error: {line}")
    elif isinstance(error, OSError) and error.filename:
        console.print_notice(f"error: {error.filename}: {error.strerror}.")
    else:
        debug_hint = "" if is_debug else " (run again with --debug for the traceback)"
        console.print_notice(f"error: {format_exception(error)}{debug_hint}")


def _get_exit_code(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        # The commands' signal handlers raise it with the signal number. Python's own handler passes no argument.
        signal_number = error.args[0] if error.args and isinstance(error.args[0], int) else _SIGINT
        return 128 + signal_number
    if isinstance(error, ReportedError):
        return error.exit_code
    return _UNEXPECTED_ERROR_EXIT_CODE

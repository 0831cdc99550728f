"""`tlane migrate helicone`"""

import argparse
import sys
from pathlib import Path

from tracelane.client.api import DEFAULT_URL
from tracelane.onboarding.endpoint import resolve_endpoint
from tracelane.onboarding.helicone.apply import apply_migration
from tracelane.onboarding.helicone.diff import format_diff
from tracelane.onboarding.helicone.discovery import SourceTree
from tracelane.onboarding.helicone.plan import plan_migration
from tracelane.onboarding.text_files import API_KEY_VARIABLE
from tracelens.cli.console import print_escaped, print_notice, print_stdout
from tracelens.support.errors import InputError
from tracelens.support.formatting import escape_control_characters, format_count


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="SOURCE", required=True)
    helicone_parser = subparsers.add_parser(
        "helicone", help="rewrite env files, Python, JavaScript and TypeScript", allow_abbrev=False
    )
    add_argument = helicone_parser.add_argument
    add_argument("--dir", type=Path, default=Path(), metavar="PATH", help="the project directory (default: current)")
    add_argument("--endpoint", "--gateway", metavar="URL", help=f"default: $TRACELANE_GATEWAY_URL, else {DEFAULT_URL}")
    add_argument("--apply", action="store_true", help="write the changes, after confirmation")
    add_argument("--yes", action="store_true", help="with --apply, skip the confirmation")
    helicone_parser.set_defaults(execute=migrate_from_helicone)


def migrate_from_helicone(arguments: argparse.Namespace) -> int:
    if arguments.yes and not arguments.apply:
        raise InputError("--yes only skips the confirmation of --apply. Pass both.")
    if not arguments.dir.is_dir():
        raise InputError(f"{arguments.dir} is not a directory. Pass the project directory as --dir.")
    tree, destination = plan_migration(arguments.dir, resolve_endpoint(arguments.endpoint))
    edited_buffers = [buffer for buffer in tree.buffers if buffer.has_edits]
    for buffer in edited_buffers:
        print_stdout("\n".join(format_diff(buffer)) + "\n")
    _print_manual_steps(tree, is_applied=arguments.apply)

    if not edited_buffers:
        print_stdout(f"Nothing to change, in {format_count(tree.read_file_count, 'file')}.")
        return 0
    file_count = format_count(len(edited_buffers), "file")
    endpoint = destination.endpoint
    if not arguments.apply:
        print_stdout(f"{file_count} would change, to use {endpoint}. Nothing was written; --apply writes them.")
        return 0
    if not (arguments.yes or _read_confirmation(f"Rewrite {file_count}?")):
        print_stdout("Nothing was written.")
        return 0

    backup_directory = arguments.dir / apply_migration(tree.root, edited_buffers).relative_to(tree.root)
    print_escaped(f"Rewrote {file_count}, to use {endpoint}. The originals are in {backup_directory}.")
    print_stdout(f"Next: set {API_KEY_VARIABLE} wherever the app runs, to a key from `tlane key create --name my-app`.")
    if any(destination.url_variable.encode() in buffer.render() for buffer in edited_buffers):
        print_stdout(f"In place of HELICONE_BASE_URL, set {destination.url_variable}: the gateway, with the same path.")
    print_stdout("Providers' keys now belong in the environment of `tlane serve`.")
    return 0


def _print_manual_steps(tree: SourceTree, is_applied: bool) -> None:
    """List what the migration skipped. If `is_applied` is true, line numbers refer to the rewritten files."""
    steps = [f"{path}: {reason}" for path, reason in sorted(tree.unread_files)]
    for buffer in tree.buffers:
        for diagnostic in sorted(buffer.diagnostics, key=lambda diagnostic: diagnostic.offset):
            line_number = buffer.get_line_number(diagnostic.offset, is_applied)
            steps.append(f"{buffer.path}:{line_number}: {diagnostic.message}")
    if steps:
        lines = [f"  {escape_control_characters(step)}" for step in dict.fromkeys(steps)]
        print_stdout("\n".join(["Left for you:", *lines, ""]))


def _read_confirmation(question: str) -> bool:
    print_notice(f"{question} [y/N]")
    line = sys.stdin.readline() if sys.stdin else ""
    if not line:
        raise InputError("There was no confirmation on stdin, so nothing was written. In a script, pass --yes.")
    return line.strip().lower() in ("y", "yes")

"""`tracelens init`"""

import argparse
from pathlib import Path

from tracelens.cli.console import format_command, print_escaped, print_notice, print_stdout
from tracelens.scaffold.project import ADAPTER_PATH, CONFIG_PATH, write_project
from tracelens.scaffold.workflow import CI_SYSTEMS, GITLAB_CONFIG_PATH, GITLAB_INCLUDE_PATH, Workflow


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("path", nargs="?", type=Path, default=Path(), help="the project directory (default: the current one)")
    add_argument("--ci", choices=CI_SYSTEMS, default="github", help="the CI system of the workflow (default: github)")
    add_argument("--force", action="store_true", help="continue if files exist, and skip the edited ones")
    add_argument("--overwrite-edited", action="store_true", help="also replace edited files, after a .bak backup")
    parser.set_defaults(execute=initialize_project)


def initialize_project(arguments: argparse.Namespace) -> int:
    directory: Path = arguments.path
    workflow = Workflow.locate(arguments.ci, directory)
    written_paths, skipped_paths = write_project(directory, workflow, arguments.force, arguments.overwrite_edited)
    for path in skipped_paths:
        print_notice(f"kept {path}, which differs from the starter; --overwrite-edited replaces it")
    for path in written_paths:
        print_escaped(f"wrote {path}")
    if not written_paths:
        print_stdout("Nothing to write.")
    if workflow.path == GITLAB_INCLUDE_PATH:
        print_notice(f"the gate runs only if {GITLAB_CONFIG_PATH} has this line: include: {GITLAB_INCLUDE_PATH}")
    if (root := _find_repository_root(directory)) and root != directory.resolve():
        print_notice(
            f"warning: CI reads workflows only from the repository's root, {root}, so the gate does not run yet. "
            f"Move {workflow.path} there, and adjust its paths"
        )
    print_stdout(f"\nNext: {format_command('run', '--config', directory / CONFIG_PATH)}")
    print_escaped(f"Then point {directory / ADAPTER_PATH} at your agent; the README beside it has the steps.")
    return 0


def _find_repository_root(directory: Path) -> Path | None:
    directory = directory.resolve()
    return next((path for path in (directory, *directory.parents) if (path / ".git").exists()), None)

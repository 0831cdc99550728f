"""`tracelens import promptfoo`"""

import argparse
from pathlib import Path

from tracelens.cli.console import format_command, print_escaped, print_notice, print_stdout
from tracelens.scaffold.promptfoo.conversion import CONFIG_PATH, convert_config
from tracelens.support.errors import InputError
from tracelens.support.files import create_backup, ensure_writable, has_same_lines, write_atomically
from tracelens.support.formatting import format_count, format_list


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("tool", choices=["promptfoo"], help="the tool whose config to convert")
    add_argument("config", nargs="?", type=Path, default=Path("promptfooconfig.yaml"), help="default: %(default)s")
    add_argument("--output", type=Path, default=Path(), metavar="DIRECTORY", help="default: the current directory")
    add_argument("--force", action="store_true", help="replace existing files, after a .bak backup")
    parser.set_defaults(execute=import_project)


def import_project(arguments: argparse.Namespace) -> int:
    """Write the project. Return 1 if a part of the config was not converted, and otherwise 0."""
    project = convert_config(arguments.config, arguments.output)
    files = {arguments.output / name: text.encode(errors="backslashreplace") for name, text in project.files.items()}
    _write_files(files, arguments.force)
    for note in project.notes:
        print_notice(f"note: {note}")
    for omission in project.omissions:
        print_notice(f"not converted: {omission}")
    summary = f"Imported {format_count(project.task_count, 'task')}"
    if project.omissions:
        summary += ", without the parts listed above. A task's metadata has any assertion that it lost"
    command = "matrix" if project.variant_count > 1 else "run"
    print_stdout(f"\n{summary}.\nNext: {format_command(command, '--config', arguments.output / CONFIG_PATH)}")
    return 1 if project.omissions else 0


def _write_files(files: dict[Path, bytes], force: bool) -> None:
    for path in files:
        ensure_writable(path)
    changed_paths = [path for path in files if path.exists() and not has_same_lines(path.read_bytes(), files[path])]
    if changed_paths and not force:
        names = format_list([str(path) for path in changed_paths])
        raise InputError(f"The import would replace {names}. Choose another --output, or pass --force.")
    for path, content in files.items():
        if path in changed_paths:
            print_notice(f"kept the old {path} as {create_backup(path)}")
        write_atomically(path, content)
        print_escaped(f"wrote {path}")

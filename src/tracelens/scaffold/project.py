"""Generation of the starter project."""

import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from tracelens.scaffold.requirement import build_pinned_requirement
from tracelens.scaffold.workflow import Workflow
from tracelens.support.errors import InputError
from tracelens.support.files import create_backup, ensure_writable, has_same_lines, write_atomically
from tracelens.support.formatting import format_list

# Paths are relative to the project directory.
CONFIG_PATH = "tracelens.yaml"
ADAPTER_PATH = "eval/adapter.py"
_TASKS_PATH = "eval/tasks.json"
_README_PATH = "eval/README.md"
_PACKAGE_INIT_PATH = "eval/__init__.py"
_BASELINES_PATH = "eval/baselines.json"
_VENDOR_DIRECTORY = "eval/vendor"
_TEMPLATE_NAME_BY_PATH = {
    CONFIG_PATH: "tracelens.yaml",
    ADAPTER_PATH: "adapter.py.txt",
    "eval/grader.py": "grader.py.txt",
    _TASKS_PATH: "tasks.json",
    _README_PATH: "README.md",
}


def write_project(
    directory: Path, workflow: Workflow, force: bool, overwrite_edited: bool
) -> tuple[list[Path], list[Path]]:
    """Write the starter files. Return the paths written, and the paths skipped because the user has edited them.

    Raise `InputError` if a file exists, unless `force` or `overwrite_edited` is true.
    """
    files = _generate_files(workflow)
    existing_paths = [path for path in files if (directory / path).exists()]
    if existing_paths and not (force or overwrite_edited):
        raise InputError(
            f"{directory} already has {format_list(existing_paths)}. "
            "Pass --force to add the missing files and keep the edited ones."
        )
    for path in files:
        ensure_writable(directory / path)

    unchanged_paths = [path for path in existing_paths if has_same_lines((directory / path).read_bytes(), files[path])]
    # A vendored wheel that differs comes from another build, not from an edit.
    edited_paths = [
        path for path in existing_paths if path not in unchanged_paths and not path.startswith(_VENDOR_DIRECTORY)
    ]
    skipped_paths = [] if overwrite_edited else edited_paths
    files_to_write = {path: content for path, content in files.items() if path not in unchanged_paths + skipped_paths}
    if not (directory / _BASELINES_PATH).exists() and _TASKS_PATH not in skipped_paths:
        files_to_write[_BASELINES_PATH] = _generate_baselines(files)

    for path, content in files_to_write.items():
        if path in edited_paths:
            create_backup(directory / path)
        write_atomically(directory / path, content)
    return [directory / path for path in files_to_write], [directory / path for path in skipped_paths]


def _generate_files(workflow: Workflow) -> dict[str, bytes]:
    templates = resources.files("tracelens.scaffold") / "templates"
    files = {path: (templates / name).read_bytes() for path, name in _TEMPLATE_NAME_BY_PATH.items()}
    pin = build_pinned_requirement(_VENDOR_DIRECTORY)
    files[workflow.path] = workflow.render(pin.requirement).encode()
    files[_README_PATH] = files[_README_PATH].replace(b"@WORKFLOW@", workflow.path.encode())
    files[_PACKAGE_INIT_PATH] = b""
    files["eval/results/.gitignore"] = b"*\n"
    return files | pin.files


def _generate_baselines(files: dict[str, bytes]) -> bytes:
    """Run the starter project and return its baselines file, so that the gate works from the first run.

    It runs in a subprocess and a temporary directory, so that it imports none of the user's code.
    """
    with tempfile.TemporaryDirectory() as temp_directory:
        for path in (*_TEMPLATE_NAME_BY_PATH, _PACKAGE_INIT_PATH):
            temp_path = Path(temp_directory, path)
            temp_path.parent.mkdir(parents=True, exist_ok=True)
            temp_path.write_bytes(files[path])
        command = [sys.executable, "-m", "tracelens.scaffold.initial_baselines", CONFIG_PATH, _BASELINES_PATH]
        subprocess.run(command, cwd=temp_directory, check=True, capture_output=True)
        return Path(temp_directory, _BASELINES_PATH).read_bytes()

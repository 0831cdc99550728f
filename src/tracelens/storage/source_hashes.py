"""Hashes of the user's imported modules, by which checkpoints, shards and Ray workers detect changed code."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from tracelens.core.provenance import file_hash
from tracelens.core.source_code import is_project_file


class ProjectModuleTracker:
    """Finds imported modules that belong to neither the standard library nor an installed package."""

    def __init__(self) -> None:
        self._checked_names: set[str] = set()
        self._module_count = 0

    def find_new_modules(self) -> dict[str, Path]:
        """Return the path of each project module imported since the last call. Cheap enough to follow every trial."""
        if len(sys.modules) == self._module_count:
            return {}
        modules = sys.modules.copy()
        self._module_count = len(modules)
        module_paths = {}
        for name in modules.keys() - self._checked_names:
            filename = _get_module_filename(modules[name])
            if filename and is_project_file(filename):
                module_paths[name] = Path(filename)
        self._checked_names.update(modules)
        return module_paths


def list_project_modules() -> list[str]:
    """Return the names of the imported project modules, except the script, which is `__main__` in every process."""
    module_names = ProjectModuleTracker().find_new_modules().keys()
    return sorted(module_names - {"__main__", "__mp_main__"})


def hash_source_files(paths: Iterable[Path], base_directory: Path) -> dict[str, str]:
    """Return hashes by path relative to `base_directory`, so that a project and its checkpoint can move together."""
    hashes = {}
    for path in paths:
        if digest := file_hash(path):
            hashes[os.path.relpath(path, base_directory)] = digest
    return hashes


def hash_modules(module_names: Iterable[str]) -> dict[str, str]:
    """Return the hash of each imported module by name. Names, unlike paths, are the same on every machine."""
    hashes = {}
    for name in module_names:
        filename = _get_module_filename(sys.modules.get(name))
        digest = file_hash(Path(filename)) if filename else None
        if digest:
            hashes[name] = digest
    return hashes


def _get_module_filename(module: object) -> str | None:
    # Reading `__dict__` avoids a module's `__getattr__`, which may import more modules.
    filename = getattr(module, "__dict__", {}).get("__file__")
    return filename if isinstance(filename, str) else None

"""Finds the files that may need migration. It follows no symbolic link, and reads only regular files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.languages import LANGUAGES_BY_SUFFIX

BACKUP_DIRECTORY_NAME = ".tracelane-backup"
_MAX_FILE_SIZE_BYTES = 2**20
_MAX_MENTION_COUNT = 1000
_EXCLUDED_NAMES = {
    *(".git", ".hg", ".venv", ".tox", ".nox", "__pycache__", "site-packages", ".mypy_cache", ".pytest_cache"),
    *(".ruff_cache", "node_modules", ".yarn", ".next", ".nuxt", ".svelte-kit", ".turbo", "dist", "build"),
    *(".tracelane", BACKUP_DIRECTORY_NAME),
}
# Documentation, logs, lock files and data, none of which configures a client.
_EXCLUDED_SUFFIXES = (".md", ".mdx", ".rst", ".log", ".map", ".lock", "-lock.json", "-lock.yaml", ".csv", ".jsonl")


@dataclass
class SourceTree:
    """The scanned files of a project. Every path is relative to `root`."""

    root: Path
    buffers: list[EditBuffer] = field(default_factory=list)
    """Every env file, and every other file that mentions Helicone."""
    other_sources: dict[Path, bytes] = field(default_factory=dict)
    """Source files that do not mention Helicone, but may import a client or a header from one that does."""
    unread_files: list[tuple[Path, str]] = field(default_factory=list)
    """Each path that was not analyzed, with the reason."""
    read_file_count: int = 0

    def scan(self) -> None:
        for path in self._iter_files():
            try:
                self._read_file(path)
            except OSError as error:
                self._add_unread_file(path, error.strerror)
        self.sort_buffers()

    def sort_buffers(self) -> None:
        self.buffers.sort(key=lambda buffer: buffer.path)

    def _iter_files(self) -> Iterator[Path]:
        directories = [Path()]
        for directory in directories:  # Breadth-first: the loop appends to the list.
            for entry in self._list_directory(directory):
                path = directory / entry.name
                if entry.is_symlink():
                    if not Path(os.path.realpath(entry)).is_relative_to(self.root):
                        self.unread_files.append((path, "not followed: it is a symlink to a path outside the project"))
                elif entry.is_dir():
                    directories.append(path)
                elif entry.is_file() and not entry.name.endswith(_EXCLUDED_SUFFIXES):
                    yield path

    def _list_directory(self, directory: Path) -> list[os.DirEntry[str]]:
        """Return the entries to scan, which are none for a virtual environment below the root."""
        try:
            entries = list(os.scandir(self.root / directory))
        except OSError as error:
            self._add_unread_file(directory, error.strerror)
            return []
        if directory.name and any(entry.name == "pyvenv.cfg" for entry in entries):
            return []
        return [entry for entry in entries if entry.name not in _EXCLUDED_NAMES]

    def _read_file(self, path: Path) -> None:
        with (self.root / path).open("rb") as file:
            content = file.read(_MAX_FILE_SIZE_BYTES + 1)
        self.read_file_count += 1
        is_rewritable = path.suffix in LANGUAGES_BY_SUFFIX or is_env_file(path)
        is_too_large = len(content) > _MAX_FILE_SIZE_BYTES
        if is_too_large or b"\0" in content:
            if is_rewritable:
                self._add_unread_file(path, "it is over the limit of 1 MiB" if is_too_large else "it is not UTF-8 text")
        elif content.lower().count(b"helicone") > _MAX_MENTION_COUNT:
            self._add_unread_file(path, f"it is over the limit of {_MAX_MENTION_COUNT:,} mentions of Helicone")
        elif is_env_file(path) or mentions_helicone(content):
            self.buffers.append(EditBuffer(path, content))
        elif is_rewritable:
            self.other_sources[path] = content

    def _add_unread_file(self, path: Path, reason: str | None) -> None:
        self.unread_files.append((path, f"not read: {reason}"))


def is_env_file(path: Path) -> bool:
    has_env_name = path.name in (".env", ".dev.vars") or path.name.startswith(".env.") or path.suffix == ".env"
    return has_env_name and path.suffix not in LANGUAGES_BY_SUFFIX


def mentions_helicone(content: bytes) -> bool:
    lowercase_content = content.lower()
    return b"helicone" in lowercase_content or b"hconeai" in lowercase_content

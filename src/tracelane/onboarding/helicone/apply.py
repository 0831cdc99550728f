"""Writes a planned migration: it backs up the originals first, and rolls back all files if a write fails."""

import tempfile
import time
from pathlib import Path

from tracelane.onboarding.helicone.discovery import BACKUP_DIRECTORY_NAME
from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelens.support.errors import InputError
from tracelens.support.files import ensure_writable, write_atomically


def apply_migration(root: Path, buffers: list[EditBuffer]) -> Path:
    """Write `buffers` to their paths under `root`. Return the directory that has the backups."""
    for buffer in buffers:
        path = root / buffer.path
        if path.resolve() != path or not path.is_file() or path.read_bytes() != buffer.original:
            raise InputError(f"{buffer.path} has changed since the diff was made. Nothing was written; run this again.")
        ensure_writable(path)
    backup_directory = _create_backup(root, buffers)
    attempted_buffers = []
    try:
        for buffer in buffers:
            attempted_buffers.append(buffer)
            write_atomically(root / buffer.path, buffer.render())
    except BaseException:
        _restore_originals(root, attempted_buffers)
        raise
    return backup_directory


def _create_backup(root: Path, buffers: list[EditBuffer]) -> Path:
    """Copy the originals, which may contain API keys, to a new directory that is private and ignored by git."""
    backup_root = root / BACKUP_DIRECTORY_NAME
    if backup_root.is_symlink():
        raise InputError(
            f"{backup_root} is a symlink, but backups must be inside the project. Nothing was written; remove it."
        )
    backup_root.mkdir(exist_ok=True)
    backup_directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=backup_root))
    write_atomically(backup_directory / ".gitignore", "*\n")
    for buffer in buffers:
        write_atomically(backup_directory / buffer.path, buffer.original)
    return backup_directory


def _restore_originals(root: Path, buffers: list[EditBuffer]) -> None:
    for buffer in buffers:
        path = root / buffer.path
        if path.read_bytes() != buffer.original:
            write_atomically(path, buffer.original)

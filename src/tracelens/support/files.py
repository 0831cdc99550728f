"""File access: reading users' text, atomic writes, backups and locks between processes."""

import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tracelens.support.errors import InputError

MAX_FILE_BYTES = 2**30


def read_text(path: Path) -> str:
    """Return the content of a UTF-8, UTF-16 or UTF-32 file. Raise `InputError` if it cannot be read."""
    return decode_text(read_bytes(path), path)


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 1 GiB. Split it into smaller files.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(data: bytes, path: Path) -> str:
    """Decode `data`, which is the content of `path`."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: this is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from error


def read_prompt(path: Path) -> str:
    """Return the text of `path` with LF line endings, so that a prompt has the same hash in every checkout."""
    return read_text(path).replace("\r\n", "\n")


def has_same_lines(existing_content: bytes, new_content: bytes) -> bool:
    """Compare two files' content, ignoring line endings, which git may convert."""
    return existing_content.splitlines() == new_content.splitlines()


def create_backup(path: Path) -> Path:
    """Copy `path` to the first unused name of `.bak`, `.bak.1`, ..., and return it.

    A copy, unlike a rename, preserves the mode of the original and any link to it.
    """
    backup_path = path.with_name(f"{path.name}.bak")
    index = 0
    while backup_path.exists(follow_symlinks=False):
        index += 1
        backup_path = path.with_name(f"{path.name}.bak.{index}")
    shutil.copy2(path, backup_path)
    return backup_path


def write_atomically(path: Path, content: str | bytes) -> None:
    with open_atomic(path) as file:
        file.write(content if isinstance(content, bytes) else content.encode(errors="backslashreplace"))


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once the block succeeds and the data is synced."""
    is_pipe_or_device = path.exists() and not path.is_file() and not path.is_dir()  # such as /dev/stdout
    try:
        with path.open("wb") if is_pipe_or_device else _open_replacement(path.resolve()) as file:
            yield file
    except OSError as error:
        error.filename = str(path)
        raise


@contextmanager
def _open_replacement(target: Path) -> Iterator[IO[bytes]]:
    temp_path = _prepare_temp_path(target)
    try:
        with temp_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temp_path.chmod(target.stat().st_mode)
        temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)


def ensure_writable(path: Path) -> None:
    """Raise `InputError` if `path` cannot be written, so that a run fails before its work and not after it."""
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a directory. Specify a file.")
        if path.is_file() or not path.exists():
            temp_path = _prepare_temp_path(path.resolve())
            temp_path.touch()
            temp_path.unlink()
    except OSError as error:
        reason = "its parent is a file, not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write {path}: {reason}. Choose another path.") from error


def _prepare_temp_path(target: Path) -> Path:
    """Create the directory of `target`, and return a unique temporary path in it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")


def remove_orphaned_temp_files(temp_file: IO[bytes]) -> None:
    """Delete the temporary files that killed processes left for the same target as `temp_file`, from `open_atomic`.

    Call it before the first write. It locks `temp_file` until it is closed, so that other processes skip it.
    """
    temp_path = Path(temp_file.name)
    if temp_path.suffix != ".tmp":  # a pipe or a device
        return
    with suppress(OSError):
        _lock_temp_file(temp_file, blocking=True)
    prefix = glob.escape(Path(temp_path.stem).stem)
    for other_path in set(temp_path.parent.glob(f"{prefix}.????????.tmp")) - {temp_path}:
        with suppress(OSError):
            with other_path.open("rb") as other_file:
                if not other_file.read(1):  # its writer may not have locked it yet
                    continue
                _lock_temp_file(other_file, blocking=False)
            other_path.unlink()


def _lock_temp_file(file: IO[bytes], blocking: bool) -> None:
    if sys.platform != "win32":  # Windows does not delete an open file, so it needs no lock
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def lock_file(path: Path, timeout_seconds: float, in_same_directory: bool = False) -> Iterator[None]:
    """Lock `path` against other processes. Raise `InputError` if it is still locked after `timeout_seconds`.

    With `in_same_directory`, the lock also excludes jobs that share that directory but not the temporary one.
    """
    from filelock import FileLock, Timeout  # most runs take no lock

    target = path.resolve()
    if in_same_directory:
        lock_path = target.with_name(f".{target.name}.lock")
    else:
        path_hash = hashlib.sha256(os.fsencode(target)).hexdigest()[:32]
        lock_path = Path(tempfile.gettempdir(), f"traceward-{path_hash}.lock")
    lock = FileLock(lock_path, mode=0o666)
    try:
        lock.acquire(timeout=timeout_seconds)
    except Timeout as error:
        raise InputError(f"{path} is in use by another run. Wait for it, or choose another path.") from error
    try:
        yield
    finally:
        # The lock file must not be committed. A waiting process detects the deletion and creates a new one.
        with suppress(OSError):
            lock_path.unlink()
        lock.release()

"""Removes the remains of deleted rows from a SQLite file and its WAL, without the long write lock of VACUUM.

`secure_delete` zeroes deleted cells and freed pages. But when SQLite rebalances a b-tree, it leaves copies of the moved
cells in the pages' unallocated space, where they outlive their rows. SQLite never reads that space, so it can be zeroed
in the file. See "B-tree Pages" at https://www.sqlite.org/fileformat2.html.
"""

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

_READER_TIMEOUT_MS = 20
_PAGES_PER_READ = 256
_HEADER_BYTES_BY_PAGE_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
# Overflow and freelist pages start with a page number. Below this count, its first byte is no b-tree page type.
_MAX_PAGE_COUNT = 2**25
_LOCK_PAGE_OFFSET = 2**30
_FILE_HEADER = struct.Struct(">16xH34xI")  # the page size, and a field that is nonzero with auto_vacuum
_PAGE_HEADER = struct.Struct(">B2xHH")  # the type, the cell count, and the offset of the first cell
_MAX_PAGE_BYTES = 2**16


def truncate_wal(connection: Connection) -> bool:
    """Copy the WAL into the database file and empty it. Return False if a reader prevents that."""
    with _use_short_timeout(connection) as driver_connection:
        is_busy, _, _ = driver_connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_busy


@contextmanager
def _use_short_timeout(connection: Connection) -> Iterator[Any]:
    driver_connection: Any = connection.connection.driver_connection
    (default_timeout_ms,) = driver_connection.execute("PRAGMA busy_timeout").fetchone()
    driver_connection.execute(f"PRAGMA busy_timeout = {_READER_TIMEOUT_MS}")
    try:
        yield driver_connection
    finally:
        driver_connection.execute(f"PRAGMA busy_timeout = {default_timeout_ms}")


class FileScrubber:
    """Finds and zeroes the unallocated space of b-tree pages.

    Call `close` only after every connection has closed: closing any descriptor of a file drops the process's locks.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # SQLite keeps the WAL beside the target of a symbolic link
        self._file: FileIO | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None

    def find_dirty_pages(self) -> list[int]:
        """Return the file offsets of the pages whose unallocated space is not zero. This needs no database lock."""
        page_bytes = self._read_page_size()
        if page_bytes is None:
            return []
        file_bytes = self._path.stat().st_size
        offsets = []
        chunk_bytes = _PAGES_PER_READ * page_bytes
        for chunk_offset in range(0, file_bytes, chunk_bytes):
            # The first page has only the schema, and Windows forbids reading the lock page.
            start = chunk_offset + page_bytes if chunk_offset in (0, _LOCK_PAGE_OFFSET) else chunk_offset
            chunk = self._read(start, chunk_offset + chunk_bytes - start)
            for offset in range(0, len(chunk) - page_bytes + 1, page_bytes):
                if _find_dirty_gap(chunk[offset : offset + page_bytes]):
                    offsets.append(start + offset)
        return offsets

    def scrub_pages(self, connection: Connection, offsets: Sequence[int]) -> bool:
        """Zero the unallocated space of the pages at `offsets`. Return False if a reader prevents that.

        `connection` is the only one that writes, and is not in a transaction.
        """
        if not truncate_wal(connection):
            return False
        # While the WAL is empty and this transaction holds the write lock, nothing else can write to the file.
        with connection.begin():
            if self._path.with_name(f"{self._path.name}-wal").stat().st_size:
                return False
            page_bytes = self._read_page_size()  # the file can have grown or been vacuumed since `offsets` were found
            if page_bytes is None:
                return True
            for offset in offsets:
                page = self._read(offset, page_bytes)
                if len(page) == page_bytes and offset % page_bytes == 0 and (gap := _find_dirty_gap(page)):
                    with self._open_at(offset + gap.start) as file:
                        file.write(bytes(len(gap)))
            with self._open_at(0) as file:
                os.fsync(file.fileno())
            connection.exec_driver_sql("PRAGMA shrink_memory")  # a cached page would restore the old bytes
        return True

    def _read_page_size(self) -> int | None:
        """Return the bytes in a page, or None if a page's first byte does not identify its type in this file."""
        encoded_size, largest_root_page = _FILE_HEADER.unpack(self._read(0, _FILE_HEADER.size))
        page_bytes: int = _MAX_PAGE_BYTES if encoded_size == 1 else encoded_size
        has_pointer_maps = largest_root_page != 0
        return None if has_pointer_maps or self._path.stat().st_size // page_bytes >= _MAX_PAGE_COUNT else page_bytes

    def _read(self, offset: int, byte_count: int) -> bytes:
        with self._open_at(offset) as file:
            return file.read(byte_count)

    @contextmanager
    def _open_at(self, offset: int) -> Iterator[FileIO]:
        with self._lock:
            self._file = self._file or FileIO(self._path, "r+")
            self._file.seek(offset)
            yield self._file


def _find_dirty_gap(page: bytes) -> range | None:
    """Return the offsets of the unallocated space of `page`, if it is a b-tree page and that space is not zero."""
    page_type, cell_count, content_start = _PAGE_HEADER.unpack_from(page)
    if page_type not in _HEADER_BYTES_BY_PAGE_TYPE:
        return None
    gap = range(_HEADER_BYTES_BY_PAGE_TYPE[page_type] + 2 * cell_count, content_start or _MAX_PAGE_BYTES)
    is_dirty = gap.stop <= len(page) and page[gap.start : gap.stop] != bytes(len(gap))
    return gap if is_dirty else None

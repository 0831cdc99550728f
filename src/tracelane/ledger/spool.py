"""Temporary storage for row hashes. An export lists anchors after all rows, so the hashes may not fit in memory."""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import IO, NamedTuple

from tracelane.ledger.records import LedgerRow, parse_decimal

NO_LOG_INDEX = -1
_INVALID_LOG_INDEX = -2

# A row's hash, and the log index of its Rekor entry.
_RECORD_STRUCT = struct.Struct("32sq")
_READ_BATCH_SIZE = 4096


@lru_cache(maxsize=8)
def parse_log_index(rekor_entry_id: str | None) -> int:
    """Return `rekor_entry_id` as an integer, or a negative sentinel if it is None or malformed."""
    if rekor_entry_id is None:
        return NO_LOG_INDEX
    try:
        return parse_decimal(rekor_entry_id)
    except ValueError:
        return _INVALID_LOG_INDEX


class _Segment(NamedTuple):
    """The start of a sequence of rows with consecutive seqs. A valid chain is one segment."""

    first_seq: int
    record_index: int


class RowHashSpool:
    """Stores the hash and log index of one tenant's rows in `file`. All seq ranges include both ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._segments: list[_Segment] = []
        self._record_count = 0
        self.last_seq = -2  # not -1, so that seq 0 starts a segment

    def append_rows(self, rows: Sequence[LedgerRow], hashes: Sequence[bytes]) -> None:
        """Append `rows` with their `hashes`, skipping any row whose seq does not increase."""
        records: list[bytes] = []
        last_seq = self.last_seq
        pack_record = _RECORD_STRUCT.pack
        for row, row_hash in zip(rows, hashes, strict=True):
            if row.seq != last_seq + 1:
                if row.seq <= last_seq:
                    continue
                self._segments.append(_Segment(row.seq, self._record_count + len(records)))
            last_seq = row.seq
            records.append(pack_record(row_hash, parse_log_index(row.rekor_entry_id)))
        self._file.seek(0, io.SEEK_END)
        self._file.write(b"".join(records))
        self._record_count += len(records)
        self.last_seq = last_seq

    def count_rows(self, first_seq: int, last_seq: int) -> int:
        return max(self._count_rows_before(last_seq + 1) - self._count_rows_before(first_seq), 0)

    def iter_hashes(self, first_seq: int, last_seq: int) -> Iterator[bytes]:
        for records in self._iter_record_batches(first_seq, last_seq):
            yield from map(itemgetter(0), records)

    def find_log_index_mismatch(self, first_seq: int, last_seq: int, allowed_indexes: set[int]) -> int | None:
        """Return the seq of the first row whose log index is not in `allowed_indexes`. The range must have no gaps."""
        batch_first_seq = first_seq
        for records in self._iter_record_batches(first_seq, last_seq):
            log_indexes = list(map(itemgetter(1), records))
            if not allowed_indexes.issuperset(log_indexes):
                is_allowed = [log_index in allowed_indexes for log_index in log_indexes]
                return batch_first_seq + is_allowed.index(False)
            batch_first_seq += len(log_indexes)
        return None

    def _count_rows_before(self, seq: int) -> int:
        next_segment_index = bisect_right(self._segments, seq, key=attrgetter("first_seq"))
        if next_segment_index == 0:
            return 0
        segment = self._segments[next_segment_index - 1]
        if next_segment_index < len(self._segments):
            segment_stop = self._segments[next_segment_index].record_index
        else:
            segment_stop = self._record_count
        return min(segment.record_index + seq - segment.first_seq, segment_stop)

    def _iter_record_batches(self, first_seq: int, last_seq: int) -> Iterator[Iterator[tuple[bytes, int]]]:
        start = self._count_rows_before(first_seq)
        stop = self._count_rows_before(last_seq + 1)
        for record_index in range(start, stop, _READ_BATCH_SIZE):
            record_count = min(stop - record_index, _READ_BATCH_SIZE)
            self._file.seek(record_index * _RECORD_STRUCT.size)
            yield _RECORD_STRUCT.iter_unpack(self._file.read(record_count * _RECORD_STRUCT.size))

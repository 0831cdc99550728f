"""The text index: immutable segments, each an n-gram matrix over a range of a table's row ids.

The index only excludes blocks of rows from a search, which reads the others. Rows after the last segment are always
read, so a span is findable as soon as it is committed. Deleting a row marks its segment as stale. A stale segment is
still correct, and is rebuilt so that nothing derived from the deleted text remains.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from compression import zstd
from itertools import chain, pairwise
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, select, update

from tracelane.store.bulk import insert_many, split_into_batches
from tracelane.store.schema import text_index_pages, text_index_segments
from tracelane.store.searchable_text import TextSource

SEGMENT_BYTES = 2**22

_BLOCKS_PER_SEGMENT = 256  # the bits in a row of the matrix
_MIN_ROW_BYTES = 256
_BUCKETS_PER_PAGE = 128
_MAX_PROBE_COUNT = 64
_COMPRESSION_LEVEL = 1

_segments = text_index_segments.c
_pages = text_index_pages.c
_SELECT_PAGES = select(_pages.after_id, _pages.data).where(
    _pages.source == bindparam("source"),
    _pages.after_id.in_(bindparam("after_ids", expanding=True)),
    _pages.number == bindparam("number"),
)


class IdRange(NamedTuple):
    after_id: int
    last_id: int


class Segment(NamedTuple):
    source: TextSource
    boundaries: list[int]
    """Block N has the row ids above `boundaries[N]`, up to and including `boundaries[N + 1]`."""
    is_stale: bool = False


class BuiltSegment(NamedTuple):
    segment: Segment
    row_count: int
    pages: list[bytes]


def get_unindexed_range(connection: Connection, source: TextSource) -> IdRange:
    last_indexed_id = select(func.max(_segments.last_id)).filter_by(source=source.name).scalar_subquery()
    last_id = select(func.max(source.table.c.id)).scalar_subquery()
    return IdRange(*connection.execute(select(func.coalesce(last_indexed_id, 0), func.coalesce(last_id, 0))).one())


def plan_segment(connection: Connection, source: TextSource) -> Segment | None:
    """Return the next segment of `source`, or None if its unindexed rows do not fill one."""
    after_id = get_unindexed_range(connection, source).after_id
    row_id_column = source.table.c.id
    query = select(row_id_column, source.size).where(row_id_column > after_id).order_by(row_id_column)
    boundaries = [after_id]
    total_bytes = 0
    block_start_offset = 0
    with connection.execute(query, execution_options={"yield_per": 1024}) as rows:
        for row_id, size in chain.from_iterable(rows.partitions()):
            total_bytes += max(size, _MIN_ROW_BYTES)
            if total_bytes - block_start_offset >= SEGMENT_BYTES // _BLOCKS_PER_SEGMENT:
                boundaries.append(row_id)
                block_start_offset = total_bytes
                if total_bytes >= SEGMENT_BYTES:
                    return Segment(source, boundaries)
    return None


def find_stale_segment(connection: Connection, source: TextSource) -> Segment | None:
    query = select(_segments.boundaries).filter_by(source=source.name, is_stale=True).limit(1)
    boundaries = connection.scalar(query)
    return Segment(source, _decode_boundaries(boundaries), is_stale=True) if boundaries else None


def build_segment(connection: Connection, segment: Segment) -> BuiltSegment:
    """Read the rows of `segment`, and return its compressed pages. Every insert in its range must have ended."""
    from tracelane.store.ngram_matrix import ROW_BYTES, build_matrix

    source, boundaries, _ = segment
    rows = connection.execute(source.select_rows().where(_is_in_segment(source, boundaries))).all()
    if not rows:
        return BuiltSegment(segment, 0, [])
    blocks: list[dict[str, bytes]] = [defaultdict(bytes) for _ in boundaries[1:]]
    for row in rows:
        blocks[bisect_left(boundaries, row.id) - 1][row.tenant_id] += source.get_text(row)
    matrix = build_matrix(blocks)
    compressor = zstd.ZstdCompressor(_COMPRESSION_LEVEL)
    page_bytes = _BUCKETS_PER_PAGE * ROW_BYTES
    pages = [
        compressor.compress(matrix[offset : offset + page_bytes], compressor.FLUSH_FRAME)
        for offset in range(0, len(matrix), page_bytes)
    ]
    return BuiltSegment(segment, len(rows), pages)


def store_segment(connection: Connection, built_segment: BuiltSegment) -> None:
    """Store a new segment or replace a stale one, unless another replica has, or a row was deleted during the build.

    The caller holds `lock_spans`.
    """
    (source, boundaries, was_stale), row_count, pages = built_segment
    if connection.scalar(select(func.count()).where(_is_in_segment(source, boundaries))) != row_count:
        return
    key = {"source": source.name, "after_id": boundaries[0]}
    if was_stale:
        if not connection.execute(delete(text_index_segments).filter_by(**key, is_stale=True)).rowcount:
            return
        connection.execute(delete(text_index_pages).filter_by(**key))
    if not row_count:
        return
    segment_row = (*key.values(), boundaries[-1], False, _encode_boundaries(boundaries))
    if insert_many(connection, text_index_segments, [segment_row], "ON CONFLICT DO NOTHING RETURNING after_id"):
        insert_many(connection, text_index_pages, [(*key.values(), *page) for page in enumerate(pages)])


def _is_in_segment(source: TextSource, boundaries: list[int]) -> ColumnElement[bool]:
    return source.table.c.id.between(boundaries[0] + 1, boundaries[-1])


def mark_segments_stale(connection: Connection, source: TextSource, deleted_ids: Iterable[int]) -> None:
    sorted_ids = sorted(deleted_ids)
    if not sorted_ids:
        return
    is_candidate = (_segments.source == source.name, _segments.last_id >= sorted_ids[0], ~_segments.is_stale)
    query = select(_segments.after_id, _segments.last_id).where(*is_candidate, _segments.after_id < sorted_ids[-1])
    after_ids = [
        after_id
        for after_id, last_id in connection.execute(query).all()
        if sorted_ids[bisect_left(sorted_ids, after_id + 1)] <= last_id
    ]
    for batch in split_into_batches(after_ids):
        statement = update(text_index_segments).where(*is_candidate, _segments.after_id.in_(batch))
        connection.execute(statement.values(is_stale=True))


def find_candidate_blocks(
    connection: Connection, source: TextSource, tenant_id: str, needle: bytes, max_count: int
) -> list[IdRange] | None:
    """Return the indexed blocks that may contain `needle`, or None if there are more than `max_count`."""
    query = select(_segments.after_id).filter_by(source=source.name)
    after_ids = connection.scalars(query).all()
    if not after_ids:
        return []
    block_masks = _probe_segments(connection, source, after_ids, tenant_id, needle, max_count)
    if _count_blocks(block_masks) > max_count:
        return None
    blocks = []
    for batch in split_into_batches(list(block_masks)):
        batch_query = query.add_columns(_segments.boundaries).where(_segments.after_id.in_(batch))
        for after_id, boundaries in connection.execute(batch_query).all():
            id_ranges = enumerate(pairwise(_decode_boundaries(boundaries)))
            blocks += [IdRange(*id_range) for index, id_range in id_ranges if block_masks[after_id] >> index & 1]
    return blocks


def _probe_segments(
    connection: Connection, source: TextSource, after_ids: Sequence[int], tenant_id: str, needle: bytes, max_count: int
) -> dict[int, int]:
    """Return the bit mask of the candidate blocks of each segment that has any, by the segment's `after_id`."""
    from tracelane.store.ngram_matrix import ROW_BYTES, list_buckets

    block_masks = dict.fromkeys(after_ids, 2**_BLOCKS_PER_SEGMENT - 1)
    # Text is common if enough consecutive n-grams to cover it exclude few of many blocks.
    max_ineffective_count = len(needle) // 3 + 3
    ineffective_count = 0
    for bucket in list_buckets(tenant_id, needle)[:_MAX_PROBE_COUNT]:
        previous_count = _count_blocks(block_masks)
        page_number, row_index = divmod(bucket, _BUCKETS_PER_PAGE)
        for batch in split_into_batches(list(block_masks)):
            parameters = {"source": source.name, "after_ids": batch, "number": page_number}
            for after_id, data in connection.execute(_SELECT_PAGES, parameters).all():
                matrix_row = zstd.decompress(data)[row_index * ROW_BYTES : (row_index + 1) * ROW_BYTES]
                block_masks[after_id] &= int.from_bytes(matrix_row, "little")
        block_masks = {after_id: mask for after_id, mask in block_masks.items() if mask}
        block_count = _count_blocks(block_masks)
        ineffective_count = ineffective_count + 1 if block_count > max(max_count, 0.9 * previous_count) else 0
        if not block_masks or ineffective_count == max_ineffective_count:
            break
    return block_masks


def _count_blocks(block_masks: dict[int, int]) -> int:
    return sum(map(int.bit_count, block_masks.values()))


def _encode_boundaries(boundaries: list[int]) -> str:
    return " ".join(map(str, boundaries))


def _decode_boundaries(text: str) -> list[int]:
    return list(map(int, text.split()))

"""Finds the spans that contain a string, in their own row, in their shared content or in their log records."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import batched
from typing import Any

from sqlalchemy import Connection, Select, or_, select

from tracelane.store.bulk import split_into_batches
from tracelane.store.schema import span_contents, span_logs, spans
from tracelane.store.searchable_text import (
    CONTENT_TEXT,
    LOG_TEXT,
    SPAN_TEXT,
    TextSource,
    list_needles,
    normalize_json_text,
)
from tracelane.store.span_contents import (
    ContentNode,
    expand_references,
    find_referring_spans,
    list_digests,
    load_chains,
)
from tracelane.store.text_index import IdRange, find_candidate_blocks, get_unindexed_range

# Past one of these limits, the text is so common that reading the newest spans fills a page sooner.
_MAX_CANDIDATE_BLOCKS = 768
_MAX_CANDIDATE_BYTES = 2**25
_MAX_CANDIDATE_SPANS = 5000
_RANGES_PER_STATEMENT = 32
_BRACKETS = re.compile(rb"[][{}]")

_IS_LOG_OF_SPAN = (
    (span_logs.c.trace_id == spans.c.trace_id)
    & (span_logs.c.span_id == spans.c.span_id)
    & (span_logs.c.tenant_id == spans.c.tenant_id)
)


class TextSearch:
    """A case-insensitive substring search in one tenant's spans, within one read transaction."""

    def __init__(self, connection: Connection, tenant_id: str, text: str) -> None:
        self._connection = connection
        self._tenant_id = tenant_id
        self._needles = list_needles(text)
        # Only a string with a bracket can cross from one content node to the next. Its longest other part cannot.
        self._unsplit_needles = {max(_BRACKETS.split(needle), key=len) for needle in self._needles}
        self._remaining_bytes = _MAX_CANDIDATE_BYTES
        self._chain_matches: dict[bytes | None, bool] = {None: False}

    def find_candidates(self) -> set[int] | None:
        """Return row ids that include those of all matching spans, or None if the index does not narrow the search."""
        ranges_by_source = []
        for source in (SPAN_TEXT, CONTENT_TEXT, LOG_TEXT):
            if (id_ranges := self._list_candidate_ranges(source)) is None:
                return None
            ranges_by_source.append((source, id_ranges))
        id_lists = []
        for source, id_ranges in ranges_by_source:
            if (matching_ids := self._scan_ranges(source, id_ranges)) is None:
                return None
            id_lists.append(matching_ids)
        row_ids, node_ids, log_ids = id_lists
        digests = self._select_by_ids(select(span_contents.c.digest), CONTENT_TEXT, node_ids)
        if (referring_ids := find_referring_spans(self._connection, digests, _MAX_CANDIDATE_SPANS)) is None:
            return None
        logged_ids = self._select_by_ids(select(spans.c.id).join(span_logs, _IS_LOG_OF_SPAN), LOG_TEXT, log_ids)
        return {*row_ids, *referring_ids, *logged_ids}

    def filter_matches(self, row_ids: Sequence[int]) -> set[int]:
        """Return the ids of the matching spans among `row_ids`, which must fit in one statement."""
        is_requested = spans.c.id.in_(row_ids)
        rows = self._connection.execute(SPAN_TEXT.select_rows().where(is_requested)).all()
        matching_ids = {row.id for row in rows if _contains_any(SPAN_TEXT.get_text(row), self._needles)}
        matching_ids |= self._match_contents({row.id: row.attributes for row in rows if row.id not in matching_ids})
        log_query = select(spans.c.id, span_logs.c.record).join(span_logs, _IS_LOG_OF_SPAN).where(is_requested)
        log_rows = self._connection.execute(log_query).all()
        return matching_ids | {row_id for row_id, record in log_rows if self._is_match(record.encode())}

    def _list_candidate_ranges(self, source: TextSource) -> list[IdRange] | None:
        id_ranges = {get_unindexed_range(self._connection, source)}
        for needle in self._unsplit_needles:
            blocks = find_candidate_blocks(self._connection, source, self._tenant_id, needle, _MAX_CANDIDATE_BLOCKS)
            if blocks is None:
                return None
            id_ranges.update(blocks)
        return _merge_adjacent_ranges(id_ranges)

    def _scan_ranges(self, source: TextSource, id_ranges: list[IdRange]) -> list[int] | None:
        """Return the ids of the rows that contain an unsplit needle, or None past a limit."""
        columns = source.table.c
        # The no-op stops the planner from choosing an index on the tenant.
        query = source.select_rows().where(columns.tenant_id + "" == self._tenant_id)
        row_ids = []
        for batch in batched(id_ranges, _RANGES_PER_STATEMENT, strict=False):
            is_in_range = or_(*(columns.id.between(after_id + 1, last_id) for after_id, last_id in batch))
            with self._connection.execute(query.where(is_in_range), execution_options={"yield_per": 512}) as rows:
                for row in rows:
                    text = source.get_text(row)
                    if _contains_any(text, self._unsplit_needles):
                        row_ids.append(row[0])
                    self._remaining_bytes -= len(text)
                    if self._remaining_bytes < 0 or len(row_ids) > _MAX_CANDIDATE_SPANS:
                        return None
        return row_ids

    def _select_by_ids(self, query: Select[Any], source: TextSource, row_ids: list[int]) -> list[Any]:
        values: list[Any] = []
        for batch in split_into_batches(row_ids):
            values += self._connection.scalars(query.where(source.table.c.id.in_(batch))).all()
        return values

    def _match_contents(self, stored_texts_by_id: dict[int, str]) -> set[int]:
        digests_by_id = {
            row_id: digests for row_id, text in stored_texts_by_id.items() if (digests := list_digests(text))
        }
        nodes = load_chains(self._connection, {digest for digests in digests_by_id.values() for digest in digests})
        if self._needles != self._unsplit_needles:
            return {
                row_id
                for row_id in digests_by_id
                if self._is_match(expand_references(stored_texts_by_id[row_id], nodes).encode())
            }
        return {
            row_id
            for row_id, digests in digests_by_id.items()
            if any(self._is_chain_match(digest, nodes) for digest in digests)
        }

    def _is_chain_match(self, digest: bytes | None, nodes: dict[bytes, ContentNode]) -> bool:
        """Return whether the node `digest` or one of its ancestors matches. Each node is searched only once."""
        unsearched_digests = []
        while digest and digest not in self._chain_matches:
            unsearched_digests.append(digest)
            digest = nodes[digest].parent_digest
        is_match = self._chain_matches[digest]
        for digest in reversed(unsearched_digests):
            is_match = is_match or self._is_match(nodes[digest].text)
            self._chain_matches[digest] = is_match
        return is_match

    def _is_match(self, json_text: bytes) -> bool:
        return _contains_any(normalize_json_text(json_text), self._needles)


def _contains_any(text: bytes, needles: Iterable[bytes]) -> bool:
    return any(map(text.__contains__, needles))


def _merge_adjacent_ranges(id_ranges: Collection[IdRange]) -> list[IdRange]:
    merged_ranges: list[IdRange] = []
    for after_id, last_id in sorted(id_ranges):
        if merged_ranges and merged_ranges[-1].last_id == after_id:
            after_id = merged_ranges.pop().after_id
        merged_ranges.append(IdRange(after_id, last_id))
    return merged_ranges

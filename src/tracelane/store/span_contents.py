"""Stores the large parts of spans' attributes once per tenant, compressed, in prefix chains.

A node's digest identifies a prefix of a fragment, and its data is the text that follows its parent's prefix. A call
that resends a conversation therefore adds one node, with its new messages. A span's stored attributes have a reference
in place of each fragment: `_REFERENCE_MARKER` and the hex digest of the fragment's last node.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from compression import zstd
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, select

from tracelane.store.bulk import insert_many, split_into_batches
from tracelane.store.fragments import DIGEST_BYTES, Fragment, Prefix, split_attributes
from tracelane.store.schema import content_references, span_contents

MAX_INLINE_LENGTH = 4096

_REFERENCE_MARKER = "\x01"  # JSON has no unescaped control characters
_REFERENCE = re.compile(f"{_REFERENCE_MARKER}([0-9a-f]{{{2 * DIGEST_BYTES}}})")
# A conversation's previous call usually ended within this distance of the end, so those cuts are looked up first.
_RECENT_TEXT_BYTES = 2**14
_COMPRESSION_LEVEL = 1

_nodes = span_contents.c
_IS_REQUESTED = _nodes.digest.in_(bindparam("digests", expanding=True))

_select_links = select(_nodes.digest, _nodes.parent_digest)
_ancestors = _select_links.where(_IS_REQUESTED).cte("ancestors", recursive=True)
_ancestors = _ancestors.union(_select_links.join(_ancestors, _nodes.digest == _ancestors.c.parent_digest))
_SELECT_CHAINS = _select_links.add_columns(_nodes.data).join(_ancestors, _nodes.digest == _ancestors.c.digest)

_descendants = select(_nodes.digest).where(_IS_REQUESTED).cte("descendants", recursive=True)
_descendants = _descendants.union(
    select(_nodes.digest).join(_descendants, _nodes.parent_digest == _descendants.c.digest)
)
_SELECT_REFERRING_SPANS = (
    select(content_references.c.span_row_id)
    .join_from(_descendants, content_references, content_references.c.digest == _descendants.c.digest)
    .limit(bindparam("limit"))
)


class ContentNode(NamedTuple):
    parent_digest: bytes | None
    text: bytes


class _NodeRow(NamedTuple):
    digest: bytes
    parent_digest: bytes | None
    tenant_id: str
    text_bytes: int
    data: bytes


class PackedAttributes(NamedTuple):
    stored_texts: list[str]
    """For each span, its attributes with references in place of the fragments."""
    new_digests: set[bytes]
    has_conflicts: bool
    """Whether another replica stored one of the nodes first, which can leave a node in `new_digests` unreferenced."""


def pack_attributes(connection: Connection, spans: Sequence[tuple[str, str]]) -> PackedAttributes:
    """Store the fragments of `spans`, which are pairs of a tenant id and attribute JSON.

    The caller holds `lock_spans`, and calls `insert_references` in the same transaction.
    """
    split_spans = [(tenant_id, split_attributes(attributes)) for tenant_id, attributes in spans]
    fragments = [(tenant_id, part) for tenant_id, parts in split_spans for part in parts if isinstance(part, Fragment)]
    prefix_lists, stored_digests = _find_stored_prefixes(connection, fragments)
    new_rows = []
    for (tenant_id, fragment), prefixes in zip(fragments, prefix_lists, strict=True):
        rows = _build_missing_nodes(tenant_id, fragment, prefixes, stored_digests)
        stored_digests.update(row.digest for row in rows)
        new_rows += rows
    new_rows.sort()  # replicas that insert the same nodes in one order cannot deadlock
    inserted_rows = insert_many(connection, span_contents, new_rows, "ON CONFLICT DO NOTHING RETURNING digest")

    references = (f"{_REFERENCE_MARKER}{prefixes[-1].digest.hex()}".encode() for prefixes in prefix_lists)
    stored_texts = [
        b"".join(next(references) if isinstance(part, Fragment) else part for part in parts).decode()
        for _, parts in split_spans
    ]
    return PackedAttributes(stored_texts, {row.digest for row in inserted_rows}, len(inserted_rows) < len(new_rows))


def _find_stored_prefixes(
    connection: Connection, fragments: Sequence[tuple[str, Fragment]]
) -> tuple[list[list[Prefix]], set[bytes]]:
    """Return the prefixes of each fragment, from its longest stored one or earlier, and the stored digests."""
    prefix_lists = [
        fragment.hash_prefixes(tenant_id, min_length=len(fragment.text) - _RECENT_TEXT_BYTES)
        for tenant_id, fragment in fragments
    ]
    stored_digests = _select_stored_digests(connection, prefix_lists)
    rehashed_lists = []
    for index, (tenant_id, fragment) in enumerate(fragments):
        has_stored_prefix = any(prefix.digest in stored_digests for prefix in prefix_lists[index])
        if not has_stored_prefix and len(fragment.text) > _RECENT_TEXT_BYTES:
            prefix_lists[index] = fragment.hash_prefixes(tenant_id)
            rehashed_lists.append(prefix_lists[index])
    return prefix_lists, stored_digests | _select_stored_digests(connection, rehashed_lists)


def _select_stored_digests(connection: Connection, prefix_lists: Iterable[list[Prefix]]) -> set[bytes]:
    digests = {prefix.digest for prefixes in prefix_lists for prefix in prefixes}
    stored_digests: set[bytes] = set()
    for batch in split_into_batches(list(digests)):
        # This runs for every large call, and SQLAlchemy's expansion of a list would take longer than the query.
        placeholders = ",".join(["?" if connection.dialect.name == "sqlite" else "%s"] * len(batch))
        rows = connection.exec_driver_sql(f"SELECT digest FROM span_contents WHERE digest IN ({placeholders})", batch)
        stored_digests.update(digest for (digest,) in rows.all())
    return stored_digests


def _build_missing_nodes(
    tenant_id: str, fragment: Fragment, prefixes: list[Prefix], stored_digests: set[bytes]
) -> list[_NodeRow]:
    parent = next((prefix for prefix in reversed(prefixes) if prefix.digest in stored_digests), None)
    # A new chain's first message, typically a system prompt that other conversations share, gets a node of its own.
    node_ends = [] if parent else [prefixes[0]]
    # So does a long context, which other calls can follow with a different last message.
    if len(prefixes) > 1 and prefixes[-2].length - (parent or prefixes[0]).length > MAX_INLINE_LENGTH:
        node_ends.append(prefixes[-2])
    rows = []
    for node_end in (*node_ends, prefixes[-1]):
        if node_end != parent:
            text = fragment.text[parent.length if parent else 0 : node_end.length]
            data = zstd.compress(text, _COMPRESSION_LEVEL)
            rows.append(_NodeRow(node_end.digest, parent.digest if parent else None, tenant_id, len(text), data))
            parent = node_end
    return rows


def insert_references(connection: Connection, stored_texts_by_id: Mapping[int, str]) -> None:
    """Record which nodes each span refers to. The keys of `stored_texts_by_id` are values of `spans.id`."""
    insert_many(connection, content_references, _list_references(stored_texts_by_id))


def delete_references(connection: Connection, stored_texts_by_id: Mapping[int, str]) -> list[int]:
    """Delete the references of deleted spans, and the nodes that no other span needs. Return the ids of those nodes."""
    references = _list_references(stored_texts_by_id)
    if references:
        statement = delete(content_references).filter_by(digest=bindparam("digest"), span_row_id=bindparam("row_id"))
        connection.execute(statement, [{"digest": digest, "row_id": row_id} for digest, row_id in references])
    return delete_unreferenced_nodes(connection, {digest for digest, _ in references})


def _list_references(stored_texts_by_id: Mapping[int, str]) -> list[tuple[bytes, int]]:
    return [(digest, row_id) for row_id, text in stored_texts_by_id.items() for digest in list_digests(text)]


def delete_unreferenced_nodes(
    connection: Connection, digests: Collection[bytes], *, include_ancestors: bool = True
) -> list[int]:
    """Delete the nodes among `digests` and their ancestors that are in no span's chain, and return their ids."""
    if not digests:
        return []
    is_unreferenced = ~exists().where(content_references.c.digest == _nodes.digest)
    select_unreferenced = select(_nodes.id, _nodes.digest, _nodes.parent_digest).where(is_unreferenced)
    candidates = select_unreferenced.where(_IS_REQUESTED).cte("candidates", recursive=True)
    if include_ancestors:
        candidates = candidates.union(select_unreferenced.join(candidates, _nodes.digest == candidates.c.parent_digest))
    child = span_contents.alias("child")
    candidate_digests = select(candidates.alias("other").c.digest)
    has_other_child = exists().where(
        child.c.parent_digest == candidates.c.digest, child.c.digest.not_in(candidate_digests)
    )
    query = select(candidates, has_other_child.label("has_other_child"))

    deleted_ids = []
    for batch in split_into_batches(list(digests)):
        rows = connection.execute(query, {"digests": batch}).all()
        unneeded_rows = {row.digest: row for row in rows}
        for row in rows:
            needed_digest = row.digest if row.has_other_child else None
            while needed_digest in unneeded_rows:
                needed_digest = unneeded_rows.pop(needed_digest).parent_digest
        node_ids = [row.id for row in unneeded_rows.values()]
        for id_batch in split_into_batches(node_ids):
            connection.execute(delete(span_contents).where(_nodes.id.in_(id_batch)))
        deleted_ids += node_ids
    return deleted_ids


def list_digests(stored_text: str) -> set[bytes]:
    """Return the digests that a span's stored attributes refer to."""
    if _REFERENCE_MARKER not in stored_text:
        return set()
    return set(map(bytes.fromhex, _REFERENCE.findall(stored_text)))


def remove_references(stored_text: str) -> str:
    """Return the inline text of a span's stored attributes, with a line break in place of each reference."""
    return _REFERENCE.sub("\n", stored_text) if _REFERENCE_MARKER in stored_text else stored_text


def restore_attributes(connection: Connection, stored_texts: Sequence[str]) -> list[str]:
    """Return the attribute JSON for each of `stored_texts`."""
    nodes = load_chains(connection, {digest for text in stored_texts for digest in list_digests(text)})
    return [expand_references(text, nodes) for text in stored_texts]


def load_chains(connection: Connection, digests: Collection[bytes]) -> dict[bytes, ContentNode]:
    """Return the nodes `digests` and their ancestors, by digest."""
    nodes = {}
    for batch in split_into_batches(list(digests)):
        for digest, parent_digest, data in connection.execute(_SELECT_CHAINS, {"digests": batch}).all():
            if digest not in nodes:
                nodes[digest] = ContentNode(parent_digest, zstd.decompress(data))
    return nodes


def expand_references(stored_text: str, nodes: Mapping[bytes, ContentNode]) -> str:
    def join_chain(reference: re.Match[str]) -> str:
        texts = []
        digest: bytes | None = bytes.fromhex(reference[1])
        while digest:
            digest, text = nodes[digest]
            texts.append(text)
        return b"".join(reversed(texts)).decode()

    return _REFERENCE.sub(join_chain, stored_text) if _REFERENCE_MARKER in stored_text else stored_text


def find_referring_spans(connection: Connection, digests: Collection[bytes], max_count: int) -> set[int] | None:
    """Return the ids of the spans whose chains include one of `digests`, or None if there are over `max_count`."""
    row_ids: set[int] = set()
    for batch in split_into_batches(list(digests)):
        batch_ids = connection.scalars(_SELECT_REFERRING_SPANS, {"digests": batch, "limit": max_count + 1}).all()
        row_ids.update(batch_ids)
        if max(len(batch_ids), len(row_ids)) > max_count:
            return None
    return row_ids

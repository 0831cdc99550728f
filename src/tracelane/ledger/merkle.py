"""Merkle trees, as in RFC 9162, section 2.1."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import islice

# A power of two, so that each batch of leaves forms a subtree of the full tree.
_LEAF_BATCH_SIZE = 4096


def compute_merkle_root(entries: Iterable[bytes]) -> bytes:
    """Return the Merkle tree hash of `entries`, which must not be empty."""
    remaining_entries = iter(entries)
    subtree_roots = []
    while leaves := [sha256(b"\0" + entry).digest() for entry in islice(remaining_entries, _LEAF_BATCH_SIZE)]:
        subtree_roots.append(_reduce_to_root(leaves))
    return _reduce_to_root(subtree_roots)


def compute_root_from_proof(entry: bytes, leaf_index: int, tree_size: int, path: Sequence[bytes]) -> bytes:
    """Return the root that the inclusion proof `path` implies. Raise `ValueError` if the proof is malformed."""
    if leaf_index >= tree_size:
        raise ValueError("the proof's index lies outside its tree")
    node = compute_merkle_root([entry])
    siblings = list(reversed(path))
    index = leaf_index
    last_index = tree_size - 1
    while last_index:
        is_right_child = index % 2 == 1
        if is_right_child or index < last_index:  # otherwise the node has no sibling, and moves up unchanged
            if not siblings or len(siblings[-1]) != len(node):
                raise ValueError("the proof lacks a hash")
            sibling = siblings.pop()
            node = _reduce_to_root([sibling, node] if is_right_child else [node, sibling])
        index //= 2
        last_index //= 2
    if siblings:
        raise ValueError("the proof has too many hashes")
    return node


def _reduce_to_root(level: list[bytes]) -> bytes:
    while len(level) > 1:
        pairs = zip(level[0::2], level[1::2], strict=False)
        parents = [sha256(b"\1" + left + right).digest() for left, right in pairs]
        if len(level) % 2:
            parents.append(level[-1])
        level = parents
    return level[0]

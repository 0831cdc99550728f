"""Orders a trace's spans as a tree."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def walk_span_tree[SpanT: Mapping[Any, Any]](spans: Sequence[SpanT]) -> Iterator[tuple[int, SpanT]]:
    """Yield each span once with its depth, in depth-first order, even if its parent is missing or forms a cycle."""
    children_by_parent_id = defaultdict(list)
    for span in spans:
        children_by_parent_id[span["parent_span_id"]].append(span)
    unvisited_ids = {span["span_id"] for span in spans}
    # True roots come first. Any span that they do not reach belongs to a cycle, and becomes a root itself.
    for root in sorted(spans, key=lambda span: span["parent_span_id"] in unvisited_ids):
        stack = [(0, root)]
        while stack:
            depth, span = stack.pop()
            if span["span_id"] in unvisited_ids:
                unvisited_ids.remove(span["span_id"])
                yield depth, span
                stack += [(depth + 1, child) for child in reversed(children_by_parent_id[span["span_id"]])]

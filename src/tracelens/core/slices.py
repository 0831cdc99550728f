"""Slices: the tasks that share a category or a tag, named `category:NAME` or `tag:NAME`."""

from collections.abc import Iterable

CATEGORY_PREFIX = "category:"
TAG_PREFIX = "tag:"


def list_slice_names(category: str | None, tags: Iterable[str]) -> tuple[str, ...]:
    """Return the names of the slices that a task with `category` and `tags` belongs to, without duplicates."""
    names = [f"{CATEGORY_PREFIX}{category}"] if category else []
    names.extend(f"{TAG_PREFIX}{tag}" for tag in tags if tag)
    return tuple(dict.fromkeys(names))

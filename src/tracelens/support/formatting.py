"""Escaping, truncation and number formatting for messages and reports."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracelens.support.redaction import redact_text

# Control characters, line separators, direction overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# CI runners execute `::command::` at the start of a line, and `##[command]` or `##vso[command]` anywhere.
_CI_COMMAND = re.compile(r"^\s*:(?=:)|##(?=(?:vso)?\[)")
_MAX_SLUG_LENGTH = 60


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with terminal control sequences and CI runner commands escaped."""
    escaped = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return _CI_COMMAND.sub(r"\g<0>\\", escaped)


def normalize_field_name(column: str) -> str:
    """Convert a column name such as `Task ID` or `task-id` to `task_id`."""
    return "_".join(column.lower().replace("-", " ").split())


def create_unique_slug(text: str, slug_counts: Counter[str]) -> str:
    """Return `text` as an id and a file name, numbered if it is already in `slug_counts`, and count it there."""
    words = re.findall(r"\w+(?:\.\w+)*", text[: 4 * _MAX_SLUG_LENGTH].lower())
    slug = "-".join(words)[:_MAX_SLUG_LENGTH].strip("-.") or "unnamed"
    slug_counts[slug] += 1
    return slug if slug_counts[slug] == 1 else f"{slug}--{slug_counts[slug]}"


def truncate_text(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return redact_text(text)[: max_length - 3] + "..."  # redact first, because a truncated secret no longer matches


def truncate_middle(text: str, max_length: int) -> str:
    """Retain the start and the end of `text`, since a model's conclusion usually comes last."""
    if len(text) <= max_length:
        return text
    text = redact_text(text)
    tail_length = max_length // 2
    head = text[: max_length - tail_length]
    tail = text[len(text) - tail_length :]
    return f"{head} [{len(text) - max_length:,} characters cut] {tail}"


def format_value(value: Any, indent: int | None = None) -> str:
    """Return a string unchanged, and any other `value` as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=indent, sort_keys=indent is not None, default=repr)


def format_escaped_json(value: Any) -> str:
    """Return `value` as JSON, with terminal control sequences and CI runner commands escaped."""
    return json.dumps(value, indent=2).replace("##", "#\\u0023")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` escaped names, and state how many are omitted."""
    text = ", ".join(truncate_text(escape_control_characters(name), 80) for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage. A value between 0 and 1 is never rounded to 0% or 100%."""
    if fraction is None:
        return "n/a"
    percentage = round(fraction * 100, 1)
    if 0 < fraction < 1 - 1e-9:
        percentage = min(max(percentage, 0.1), 99.9)
    return f"{percentage:g}%"


def format_score(score: float | None, threshold: float | None = None) -> str:
    """Format `score` with 3 decimals, or with more if rounding would hide that it is below `threshold`."""
    if score is None:
        return "-"
    decimals = 3
    if threshold is not None and round(score, 9) < threshold:
        while round(score, decimals) >= threshold:
            decimals += 1
    return f"{score:.{decimals}f}"

"""The text of the baselines file, which people review and git merges.

Git merges two edits only if an unchanged line is between them. So a save rewrites no other task's entry, entries are
separated by blank lines that no save changes, and new entries go between two of those lines. A hash of their ids
chooses which two: in sorted order, two branches would insert tasks with similar ids at the same line.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import ceil, isqrt
from typing import Any

from tracelens.baselines.records import TaskBaseline

# Two branches choose the same insertion point with a probability of about 1 in their number.
_MIN_INSERTION_POINTS = 31
_ENTRY_PATTERN = re.compile(r'(\n*)(  ("(?:[^"\\\n]|\\.)*"): \{\n(?:   .*\n)*  \}),?\n')
_METRIC_MAPPINGS = ("metrics", "reference")

_encode_value = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(slots=True)
class _Entry:
    task_id: str
    text: str
    blank_line_count: int = 2
    """The blank lines before the entry."""


def format_file(previous_text: str, baselines: Mapping[str, TaskBaseline], changed_ids: Collection[str]) -> str:
    """Return the file that has `baselines`. `previous_text` has all of them except `changed_ids` as they are."""
    entries = _parse_entries(previous_text.replace("\r\n", "\n"))
    is_rewritten = all(entry.task_id in changed_ids for entry in entries if entry.task_id in baselines)
    # Once every entry changes, a new layout adds few conflicts.
    if is_rewritten and len(_list_insertion_points(entries)) < _MIN_INSERTION_POINTS // 2:
        entries = _create_entries(baselines, baselines.keys())
        for entry in entries[:-1] or entries:
            entry.blank_line_count = 1 + ceil(_MIN_INSERTION_POINTS / max(len(entries) - 1, 1))
    else:
        for entry in entries:
            if entry.task_id in changed_ids:
                entry.text = _format_entry(baselines[entry.task_id])
        if new_ids := baselines.keys() - {entry.task_id for entry in entries}:
            _insert_entries(entries, _create_entries(baselines, new_ids))
        entries = _remove_entries(entries, baselines.keys())
    body = ",\n".join("\n" * entry.blank_line_count + entry.text for entry in entries)
    text = f"{{\n{body}\n}}\n"
    return text.replace("\n", "\r\n") if "\r\n" in previous_text else text


def _parse_entries(text: str) -> list[_Entry]:
    """Return the entries of the valid JSON `text`, or none unless it is indented by two spaces."""
    if not text.startswith("{\n"):
        return []
    entries = []
    position = len("{\n")
    while match := _ENTRY_PATTERN.match(text, position):
        entries.append(_Entry(json.loads(match[3]), match[2], len(match[1])))
        position = match.end()
    return entries if text[position:].strip() == "}" else []


def _create_entries(baselines: Mapping[str, TaskBaseline], task_ids: Collection[str]) -> list[_Entry]:
    return [_Entry(task_id, _format_entry(baselines[task_id])) for task_id in sorted(task_ids)]


def _list_insertion_points(entries: list[_Entry]) -> list[tuple[int, int]]:
    """Return each position between two blank lines, as the next entry's index and the blank lines before the position.

    Only the last entry lacks a comma. If another branch removed it, an entry inserted before it would merge into
    invalid JSON.
    """
    return [
        (index, line_count)
        for index, entry in enumerate(entries[:-1] or entries)
        for line_count in range(1, entry.blank_line_count)
    ]


def _insert_entries(entries: list[_Entry], new_entries: list[_Entry]) -> None:
    points = _list_insertion_points(entries) or [(index, 0) for index in range(max(len(entries) - 1, 1))]
    # With a prime modulus, ids that differ in one digit or letter get different points.
    modulus = next(number for number in range(len(points), 0, -1) if _has_no_divisor(number))
    index, line_count = points[int.from_bytes(new_entries[0].task_id.encode(errors="replace")) % modulus]
    new_entries[0].blank_line_count = line_count
    entries[index].blank_line_count -= line_count
    entries[index:index] = new_entries


def _has_no_divisor(number: int) -> bool:
    return all(number % divisor for divisor in range(2, isqrt(number) + 1))


def _remove_entries(entries: list[_Entry], retained_ids: Collection[str]) -> list[_Entry]:
    """Return the entries of `retained_ids`. They inherit the others' blank lines, where a branch may have inserted."""
    retained_entries = []
    blank_line_count = 0
    for entry in entries:
        blank_line_count += entry.blank_line_count
        if entry.task_id in retained_ids:
            entry.blank_line_count = min(blank_line_count, 2 * _MIN_INSERTION_POINTS)
            retained_entries.append(entry)
            blank_line_count = 0
    return retained_entries


def _format_entry(baseline: TaskBaseline) -> str:
    """Return one line for each field, metric and previous version."""
    fields = baseline.to_dict()
    # No save changes this field, so it separates the others from the comma that removing the last entry deletes.
    fields["created_at"] = fields.pop("created_at")
    lines = [f'    "{name}": {_format_field(name, value)}' for name, value in fields.items()]
    return f"  {json.dumps(baseline.task_id)}: {{\n{',\n'.join(lines)}\n  }}"


def _format_field(name: str, value: Any) -> str:
    if value and name in _METRIC_MAPPINGS:
        lines = [f"      {_encode_value(key)}: {_format_metric(metric)}" for key, metric in value.items()]
        return f"{{\n{',\n'.join(lines)}\n    }}"
    if value and name == "previous_versions":
        lines = [f"      {_encode_value(version)}" for version in value]
        return f"[\n{',\n'.join(lines)}\n    ]"
    return _encode_value(value)


def _format_metric(metric: Mapping[str, Any]) -> str:
    fields = {name: value for name, value in metric.items() if value is not None and name != "rounds"}
    if metric["rounds"] is None:
        return _encode_value(fields)
    rounds = _encode_value(metric["rounds"]).replace(" ", "").replace(".0,", ",").replace(".0]", "]")
    return f'{_encode_value(fields).removesuffix("}")}, "rounds": {rounds}}}'

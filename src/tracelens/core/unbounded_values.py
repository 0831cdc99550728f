"""Finds values in a transcript whose serialization might never end, without consuming them."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from tracelens.core.transcript import Transcript

_MAX_VALUE_COUNT = 10_000_000
# Serialization stops at this depth too.
_MAX_DEPTH = 255
_SCALAR_TYPES = frozenset({str, int, float, bool, bytes, type(None)})
_SEQUENCE_TYPES = (list, tuple, set, frozenset, deque)


class _UnboundedValueError(Exception):
    """Its message is a noun phrase that describes the value."""


def remove_unbounded_values(transcript: Transcript) -> str | None:
    """Replace each such value in `transcript` with a description. Return that of the one in `final_output`, if any."""
    counter = _ValueCounter()
    output_description = counter.describe_if_unbounded(transcript.final_output)
    if output_description:
        transcript.final_output = None
    if _has_only_output(transcript):
        return output_description
    # An adapter can assign a value of any type to any field, so no field's declared type is assumed.
    tool_calls = _list_items(transcript.tool_calls)
    for step in _list_items(transcript.steps):
        _replace_attribute(counter, step, "content")
        if tool_call := getattr(step, "tool_call", None):
            tool_calls.append(tool_call)
    for tool_call in tool_calls:
        _replace_attribute(counter, tool_call, "arguments")
        _replace_attribute(counter, tool_call, "result")
    for event in _list_items(transcript.streaming_events):
        _replace_attribute(counter, event, "sse_data")
    if transcript.metadata:
        _replace_attribute(counter, transcript, "metadata")
    if transcript.intermediate_outputs:
        _replace_attribute(counter, transcript, "intermediate_outputs")
    return output_description


def _has_only_output(transcript: Transcript) -> bool:
    sequences = [transcript.steps, transcript.tool_calls, transcript.streaming_events, transcript.intermediate_outputs]
    for sequence in sequences:
        if type(sequence) is not list or sequence:
            return False
    return type(transcript.metadata) is dict and not transcript.metadata


def _list_items(value: object) -> list[Any]:
    return list(value) if isinstance(value, _SEQUENCE_TYPES) else []


def _replace_attribute(counter: _ValueCounter, record: object, name: str) -> None:
    """Replace the unbounded items of a dict or list in a copy, so that the field keeps its type and other items."""
    value = getattr(record, name, None)
    if not counter.describe_if_unbounded(value):
        return
    replacement: object = value
    if isinstance(value, dict):
        replacement = {key: counter.replace_if_unbounded(item) for key, item in value.items()}
    elif isinstance(value, list):
        replacement = [counter.replace_if_unbounded(item) for item in value]
    setattr(record, name, counter.replace_if_unbounded(replacement))


class _ValueCounter:
    """Counts the values that a serializer would write. A shared container is traversed once, but counts each time."""

    def __init__(self) -> None:
        self._counts_by_id: dict[int, int] = {}

    def describe_if_unbounded(self, value: object) -> str | None:
        if type(value) in _SCALAR_TYPES:
            return None
        try:
            self._count_values(value, depth=0)
        except _UnboundedValueError as error:
            self._counts_by_id.clear()  # the counts of the enclosing containers are incomplete
            return str(error)
        return None

    def replace_if_unbounded(self, value: object) -> object:
        description = self.describe_if_unbounded(value)
        return f"<omitted: {description}>" if description else value

    def _count_values(self, value: object, depth: int) -> int:
        if id(value) in self._counts_by_id:
            return self._counts_by_id[id(value)]
        if depth > _MAX_DEPTH:
            return 1
        children = _get_children(value)
        self._counts_by_id[id(value)] = 1  # ends a cycle
        value_count = 1
        for child in children:
            value_count += 1 if type(child) in _SCALAR_TYPES else self._count_values(child, depth + 1)
        if value_count > _MAX_VALUE_COUNT:
            raise _UnboundedValueError(f"more than {_MAX_VALUE_COUNT:,} values")
        self._counts_by_id[id(value)] = value_count
        return value_count


def _get_children(value: Any) -> Iterable[object]:
    """Return the values that are serialized with `value`. Any other object is saved as its repr."""
    # Containers are copied, because a thread of an agent that timed out may still be changing them.
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, _SEQUENCE_TYPES):
        return list(value)
    if isinstance(value, BaseModel):
        field_names = [name for name, field in type(value).model_fields.items() if not field.exclude]
        return [*(getattr(value, name, None) for name in field_names), *(value.model_extra or {}).values()]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Iterator):
        raise _UnboundedValueError(f"an iterator ({type(value).__name__})")
    return ()

"""The patterns that describe a tool call, and the reader of a task's `expected_tool_calls`."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import to_jsonable_python

from tracelens.core.expected_columns import get_expected_tools
from tracelens.core.record import Record
from tracelens.core.task import Task
from tracelens.core.transcript import ToolCall
from tracelens.graders.base import EXPECTED_CALLS_FIELD, compile_pattern, get_expected_calls_column
from tracelens.graders.comparison import OutputText, is_equal, normalize_text, parse_container
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_value, truncate_text

_MAX_QUOTED_LENGTH = 200

_CallCount = Annotated[int, Field(ge=0)]


class CallPattern(Record):
    """Describes tool calls by name and arguments. A string is accepted as `name`."""

    name: str = Field(min_length=1)
    arguments: Annotated[dict[str, Any], AfterValidator(to_jsonable_python)] = Field(default_factory=dict)
    match: Literal["subset", "exact"] = "subset"
    """With `subset`, the call's arguments, and each object within them, may have other keys."""
    patterns: dict[str, str] = Field(default_factory=dict)
    """By argument name, a regular expression that must be found in its value."""

    @model_validator(mode="before")
    @classmethod
    def _wrap_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_patterns(self) -> Self:
        for pattern in self.patterns.values():
            compile_pattern(pattern)
        return self

    @property
    def reads_arguments(self) -> bool:
        return bool(self.arguments or self.patterns) or self.match == "exact"

    @property
    def is_prohibition(self) -> bool:
        """Whether a match is a violation. Then 100 also matches "100", which a tool would convert and execute."""
        return True

    def matches(self, call: ToolCall) -> bool:
        return call.tool_name == self.name and not self.find_differing_arguments(call)

    def find_differing_arguments(self, call: ToolCall) -> list[str]:
        """Return the names of the arguments in which `call` differs from this pattern."""
        actual = call.arguments
        names = [
            name
            for name, value in self.arguments.items()
            if name not in actual or not self._matches_argument(actual[name], value)
        ]
        names += [
            name
            for name, pattern in self.patterns.items()
            if name not in actual or not OutputText(format_value(actual[name])).matches(re.compile(pattern))
        ]
        if self.match == "exact":
            names += [name for name in actual if name not in self.arguments and name not in self.patterns]
        return names

    def _matches_argument(self, actual: Any, expected: Any) -> bool:
        return _matches_value(actual, expected, self.match == "subset", ignore_type=self.is_prohibition)

    def __str__(self) -> str:
        if not self.reads_arguments:
            return self.name
        items = _format_arguments(self.arguments) + [f"{name}=/{regex}/" for name, regex in self.patterns.items()]
        return f"{self.name}({', '.join(items)})"


class ExpectedCall(CallPattern):
    """Without a count, it needs one call that no other expectation uses. A count applies to all matching calls."""

    count: _CallCount | None = None
    min_count: _CallCount | None = None
    max_count: _CallCount | None = None

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if self.count is not None and (self.min_count is not None or self.max_count is not None):
            raise ValueError("set count, or min_count and max_count, but not both.")
        if self.max_count is not None and self.required_count > self.max_count:
            raise ValueError(f"min_count ({self.required_count}) is above max_count ({self.max_count}).")
        if self.min_count == 0 and self.max_count is None:
            raise ValueError("min_count of 0 would pass everything. Add max_count.")
        return self

    @property
    def is_prohibition(self) -> bool:
        return self.required_count == 0

    @property
    def is_counted(self) -> bool:
        return self.count is not None or self.min_count is not None or self.max_count is not None

    @property
    def required_count(self) -> int:
        """The minimum number of calls. `max_count` alone requires one, unless it is 0."""
        if self.count is not None:
            return self.count
        if self.min_count is not None:
            return self.min_count
        return 0 if self.max_count == 0 else 1

    @property
    def allowed_count(self) -> int | None:
        return self.max_count if self.count is None else self.count


class _ColumnCall(ExpectedCall):
    """An item of the `expected_tool_calls` column, in which an argument that is an object must be complete."""

    def _matches_argument(self, actual: Any, expected: Any) -> bool:
        return _matches_value(actual, expected, allow_other_keys=False)


def format_call(call: ToolCall) -> str:
    return f"{call.tool_name}({', '.join(_format_arguments(call.arguments))})"


def read_expected_calls(task: Task) -> list[ExpectedCall] | None:
    """Return None if `task` states no expected calls. Raise `InputError` if its column has an unsupported value."""
    value = task.expectation.expected_tool_calls if task.expectation else None
    if value is None:
        value = parse_container(get_expected_calls_column(task))
    if value is None and task.metadata:
        value = get_expected_tools(task.metadata)
    if value is None:
        return None
    if isinstance(value, str) and not value.startswith(("[", "{")):
        value = [name.strip() for name in re.split("[,;]", value) if name.strip()]
    if not isinstance(value, list):
        raise _build_format_error(task, value)
    return [_parse_call(item, task) for item in value]


def _matches_value(actual: Any, expected: Any, allow_other_keys: bool, ignore_type: bool = False) -> bool:
    """Unless `ignore_type` is set, types must be equal, because a tool that takes 100 may reject "100"."""
    matches = partial(_matches_value, allow_other_keys=allow_other_keys, ignore_type=ignore_type)
    if isinstance(actual, str) and isinstance(expected, str):
        return normalize_text(actual) == normalize_text(expected)
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        has_keys = actual.keys() >= expected.keys() if allow_other_keys else actual.keys() == expected.keys()
        return has_keys and all(matches(actual[key], expected[key]) for key in expected)
    if isinstance(actual, list | tuple) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(matches, actual, expected, strict=True))
    if actual is not None and not isinstance(actual, str | int | float | dict | list):  # such as a date or a model
        return matches(to_jsonable_python(actual, fallback=repr), expected)
    if ignore_type and is_equal(actual, expected):
        return True
    return isinstance(actual, bool) == isinstance(expected, bool) and bool(actual == expected)


def _format_arguments(arguments: Mapping[str, Any]) -> list[str]:
    return [f"{name}={json.dumps(value, ensure_ascii=False, default=repr)}" for name, value in arguments.items()]


def _parse_call(item: Any, task: Task) -> ExpectedCall:
    match item:
        case str(tool_name) if tool_name:
            return _ColumnCall(name=tool_name)
        case {"name": str(tool_name), **other_fields} if tool_name and not other_fields:
            return _ColumnCall(name=tool_name)
        case {"name": str(tool_name), "arguments": dict(arguments)} if tool_name:
            return _ColumnCall(name=tool_name, arguments=arguments)
        case _:
            raise _build_format_error(task, item)


def _build_format_error(task: Task, value: Any) -> InputError:
    return InputError(
        f"Task {task.task_id!r}: the column {EXPECTED_CALLS_FIELD} has "
        f"{truncate_text(repr(value), _MAX_QUOTED_LENGTH)}. "
        'Write a JSON list of tool names, or of objects with "name" and "arguments".'
    )

"""Import and export of cases as JSON Lines, and import of eval set files.

In the format "tasks", a line is a complete `tracelens` task. In "jsonl", it is a conversation and its expected output.
"""

import codecs
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from pydantic import Field
from sqlalchemy import Connection

from tracelane.datasets.case_encoding import (
    GENERATED_ID_KEY,
    ImportedCase,
    encode_eval_set,
    encode_new_case,
    get_prompt_variables,
)
from tracelane.datasets.cases import read_cases
from tracelane.store.datasets import DatasetCase
from tracelens.core.record import Record
from tracelens.core.task import MAX_DEFAULT_NAME_LENGTH, Task, is_message_list
from tracelens.llm.json_values import try_parse_json
from tracelens.loaders.base import MISSING_TASK_IDS, parse_task
from tracelens.loaders.columns import ColumnOptions
from tracelens.loaders.eval_sets import parse_eval_set
from tracelens.support.errors import InputError, MissingExtraError
from tracelens.support.formatting import format_value
from tracelens.support.json_reader import has_non_finite_number
from tracelens.support.validation import validate_model

JsonlFormat = Literal["jsonl", "tasks"]

_MAX_REJECTED_LINES = 100
_OPTIONAL_TASK_FIELDS = {"assertions", "turns", "user"}


class _ConversationLine(Record):
    input: str | list[dict[str, Any]] = Field(default="", min_length=1)
    name: str | None = None
    system: str | None = None
    expected_output: Any = None
    metadata: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    assertions: list[Any] | None = None
    turns: list[Any] | None = None
    user: dict[str, Any] | None = None


def build_conversation_task(
    name: str | None,
    messages: Sequence[Any],
    expected_output: Any,
    metadata: dict[str, Any],
    duplicate_counts: Counter[str],
    **extra_inputs: Any,
) -> Task:
    """Return a task whose `input_data` has `messages` and `extra_inputs`. `name` defaults to the last message.

    `duplicate_counts` is shared by the tasks of one import, so that tasks with equal inputs get distinct ids.
    """
    fields = _build_task_fields(name, messages, expected_output, metadata, extra_inputs)
    return parse_task(fields, "the case", duplicate_counts)


def parse_file(body: bytes, file_name: str, options: ColumnOptions) -> tuple[list[ImportedCase], dict[str, Any]]:
    """Return the cases of an eval set in any format, and the response fields. Raise `InputError` if one is invalid."""
    try:
        eval_set = parse_eval_set(body, file_name, options)
    except MissingExtraError as error:
        raise InputError(f"The gateway cannot read {file_name}. {error}") from error
    return encode_eval_set(eval_set), {"rejected_count": 0, "rejected": [], "columns": eval_set.column_summary}


def parse_cases(body: bytes, line_format: JsonlFormat) -> tuple[list[ImportedCase], dict[str, Any]]:
    """Return the valid cases in `body`, and the response fields that list its invalid lines.

    Raise `InputError` if more than `_MAX_REJECTED_LINES` lines are invalid.
    """
    cases = []
    rejections = []
    duplicate_counts: Counter[str] = Counter()
    # Identical lines are one case, but different lines with the same input are distinct cases.
    cases_by_line: dict[bytes, ImportedCase] = {}
    for line_number, line in enumerate(body.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            if line not in cases_by_line:
                cases_by_line[line] = _parse_line(line, line_format, duplicate_counts)
            cases.append(cases_by_line[line])
        except InputError as error:
            rejections.append({"line": line_number, "reason": str(error)})
            if len(rejections) > _MAX_REJECTED_LINES:
                summary = f"Over {_MAX_REJECTED_LINES} lines are invalid, so none was imported."
                raise InputError(f"{summary} Line {line_number}: {error}") from None
    return cases, {"rejected_count": len(rejections), "rejected": rejections}


def serialize_cases(cases: Sequence[DatasetCase], line_format: JsonlFormat) -> bytes:
    if line_format == "tasks":
        return b"".join(case.task.encode() + b"\n" for case in cases)
    return b"".join(msgspec.json.encode(_serialize_conversation(case)) + b"\n" for case in cases)


def get_item_page(
    connection: Connection,
    tenant_id: str,
    dataset_id: str,
    snapshot_reference: str | None,
    after_position: int,
    limit: int,
) -> dict[str, Any]:
    """Return up to `limit` cases as conversations, with the next page's cursor and the total count."""
    cases, total_count = read_cases(connection, tenant_id, dataset_id, snapshot_reference, after_position, limit + 1)
    page_cases = cases[:limit]
    items = [
        {"item_id": case.id, "task_id": case.task_id, "input": [], **_serialize_conversation(case)}
        for case in page_cases
    ]
    next_cursor = str(page_cases[-1].position) if len(cases) > limit else None
    return {"items": items, "next_cursor": next_cursor, "total": total_count}


def build_default_name(message: dict[str, Any]) -> str:
    single_line_content = " ".join(format_value(message.get("content")).split())
    return single_line_content[:MAX_DEFAULT_NAME_LENGTH]


def _build_task_fields(
    name: str | None,
    messages: Sequence[Any],
    expected_output: Any,
    metadata: dict[str, Any],
    extra_inputs: dict[str, Any],
) -> dict[str, Any]:
    if not all(isinstance(message.get("role"), str) for message in messages):
        raise InputError("Each message needs a role.")
    fields: dict[str, Any] = {
        "input_data": {"messages": list(messages), **extra_inputs} if messages else extra_inputs,
        "expectation": None if expected_output is None else {"expected_output": expected_output},
        "metadata": metadata,
    }
    if name or messages:
        fields["name"] = name or build_default_name(messages[-1])
    return fields


def _parse_line(line: bytes, line_format: JsonlFormat, duplicate_counts: Counter[str]) -> ImportedCase:
    fields = try_parse_json(line)
    if not isinstance(fields, dict):
        raise InputError("The line is not a JSON object.")
    if has_non_finite_number(fields):
        raise InputError("The line contains NaN or Infinity, which JSON cannot store. Write null for a missing value.")
    if line_format == "jsonl":
        fields = _convert_conversation_line(validate_model(_ConversationLine, fields, "the case"))
    has_generated_id = fields.pop(GENERATED_ID_KEY, False) is True or fields.get("task_id") in MISSING_TASK_IDS
    task = parse_task(fields, "the case", duplicate_counts)
    return ImportedCase(*encode_new_case(task, f"the case {task.task_id!r}"), has_generated_id)


def _convert_conversation_line(line: _ConversationLine) -> dict[str, Any]:
    task_fields = line.model_dump(include=_OPTIONAL_TASK_FIELDS, exclude_none=True)
    if not (line.input or line.turns or line.user):
        raise InputError("the case: input: this is required unless there are turns or a user, but missing.")
    messages = []
    if isinstance(line.input, list):
        messages = line.input
    elif line.input and (line.turns or line.user):
        task_fields["turns"] = [line.input, *(line.turns or ())]
    elif line.input:
        messages = [{"role": "user", "content": line.input}]
    metadata = dict(line.metadata or {})
    if line.system:
        metadata["system"] = line.system
    extra_inputs = {"tools": line.tools} if line.tools else {}
    return _build_task_fields(line.name, messages, line.expected_output, metadata, extra_inputs) | task_fields


def _serialize_conversation(case: DatasetCase) -> dict[str, Any]:
    task = Task.model_validate_json(case.task)
    fields = {
        "name": task.name,
        "input": task.chat_messages,
        "expected_output": task.expected_output,
        "metadata": task.metadata | get_prompt_variables(task),
    }
    if task.is_conversation and not is_message_list(task.input_data.get("messages", task.plain_input)):
        del fields["input"]
        fields["metadata"] |= {
            name: value for name, value in task.input_data.items() if name not in ("tools", "variables")
        }
    if "tools" in task.input_data and task.chat_tools:
        fields["tools"] = task.chat_tools
    return fields | task.model_dump(mode="json", include=_OPTIONAL_TASK_FIELDS)

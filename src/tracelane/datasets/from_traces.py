"""Conversion of a recorded model call into a dataset case."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field
from sqlalchemy import Connection

from tracelane.datasets.case_encoding import encode_case
from tracelane.datasets.case_identity import find_equivalent_task
from tracelane.datasets.cases import compute_item_id, set_expected_output, upsert_cases
from tracelane.datasets.jsonl import build_conversation_task, build_default_name
from tracelane.datasets.service import CreateDatasetRequest, get_dataset, get_or_create_dataset
from tracelane.errors import GatewayError
from tracelane.prompts.schemas import Label
from tracelane.prompts.versions import get_version
from tracelane.store.database import Database
from tracelane.store.datasets import get_current_cases
from tracelane.store.spans import SpanRow, get_trace_spans
from tracelane.store.writer import StoreWriter
from tracelens.core.record import Record
from tracelens.core.span_messages import (
    MessagePart,
    SpanMessage,
    filter_mappings,
    get_tool_result,
    parse_messages,
    parse_tool_definitions,
)
from tracelens.core.task import Task
from tracelens.support.formatting import format_value, truncate_text
from tracelens.support.prompt_template import extract_variable_values

_SYSTEM_ROLES = ("system", "developer")
_TOOL_PART_TYPES = ("tool_call", "tool_call_response")
_REPLAYABLE_PART_TYPES = ("text", *_TOOL_PART_TYPES, "reasoning", "redacted_thinking")


class TraceCaseRequest(Record):
    trace_id: Label
    span_id: Label | None = None
    """Defaults to the trace's last model call."""
    include_tool_calls: bool | None = None
    """Whether the tool calls and results after the last user message are input. Defaults to true with `span_id`."""
    name: Label | None = None
    expected_output: Any = None
    variables: dict[Label, str] = Field(default_factory=dict)
    """Values of prompt variables. They override the values extracted from the span's system prompt."""

    @property
    def should_include_tool_calls(self) -> bool:
        return self.span_id is not None if self.include_tool_calls is None else self.include_tool_calls


async def add_case_from_trace(
    database: Database,
    writer: StoreWriter,
    tenant_id: str,
    target_dataset: str | CreateDatasetRequest,
    request: TraceCaseRequest,
) -> dict[str, Any]:
    """Add the model call that `request` identifies as a case. Return the case's ids and the counts of `upsert_cases`.

    `target_dataset` is a dataset id, or names a dataset that is created if it does not exist.
    """
    task, omitted_count = await database.read(_build_task_from_trace, tenant_id, request)
    stored_case = await writer.run_transaction(_store_case, tenant_id, target_dataset, task, bool(request.name))
    return stored_case | {"omitted_messages": omitted_count}


def build_task_from_span(connection: Connection, span: SpanRow, request: TraceCaseRequest | None = None) -> Task:
    """Return a task with the input of `span`, except the system prompt, which the version under test replaces.

    Unless `request` includes tool calls, the input ends at the last user message: later tool calls are output of the
    recorded prompt, and may be the fault. Raise `GatewayError` if the input was not fully recorded.
    """
    attributes = json.loads(span.attributes)
    span_messages = parse_messages(attributes, "input")
    initial_messages = remove_trailing_tool_calls(span_messages)
    chat_messages = _convert_conversation(
        span_messages if request and request.should_include_tool_calls else initial_messages
    )
    user_messages = [message for message in chat_messages if message["role"] == "user"]
    default_name = build_default_name(user_messages[-1]) if user_messages else None
    variables = _extract_prompt_variables(connection, span, span_messages)
    if request:
        variables |= request.variables
    extra_inputs: dict[str, Any] = {}
    if tools := _convert_tool_definitions(attributes):
        extra_inputs["tools"] = tools
    if variables:
        extra_inputs["variables"] = variables
    return build_conversation_task(
        name=request.name if request and request.name else default_name,
        messages=chat_messages,
        expected_output=request.expected_output if request else None,
        metadata={"trace_id": span.trace_id, "span_id": span.span_id},
        duplicate_counts=Counter(),
        **extra_inputs,
    )


def remove_trailing_tool_calls(messages: list[SpanMessage]) -> list[SpanMessage]:
    """Return `messages` up to the last user message if a tool call follows it, and otherwise all of them."""
    for index in reversed(range(len(messages))):
        # Anthropic's API sends tool results with the role "user".
        if messages[index]["role"] == "user" and not _has_tool_parts(messages[index]):
            is_followed_by_tool_call = any(map(_has_tool_parts, messages[index + 1 :]))
            return messages[: index + 1] if is_followed_by_tool_call else messages
    return messages


def _has_tool_parts(message: SpanMessage) -> bool:
    return any(part.get("type") in _TOOL_PART_TYPES for part in message["parts"])


def _build_task_from_trace(connection: Connection, tenant_id: str, request: TraceCaseRequest) -> tuple[Task, int]:
    """Return the task, and the number of the selected span's input messages that follow the task's input."""
    spans = get_trace_spans(connection, tenant_id, request.trace_id.replace("-", "").lower())
    selected_spans = [span for span in spans if span.span_id == request.span_id.lower()] if request.span_id else spans
    if not selected_spans:
        raise GatewayError("trace_not_found", "There is no such trace or span. `tlane traces` lists them.")
    model_calls = [span for span in selected_spans if span.call_source]
    calls_with_messages = (call for call in reversed(model_calls) if _parse_input_messages(call))  # not embeddings
    span = next(calls_with_messages, (model_calls or selected_spans)[-1])
    omitted_count = 0
    if not request.should_include_tool_calls:
        messages = _parse_input_messages(span)
        initial_messages = remove_trailing_tool_calls(messages)
        omitted_count = len(messages) - len(initial_messages)
        if omitted_count:
            # An agent can offer other tools, or none, in its later calls, so prefer the call that had this input.
            span = _find_model_call(spans, initial_messages) or span
    return build_task_from_span(connection, span, request), omitted_count


def _find_model_call(spans: list[SpanRow], input_messages: list[SpanMessage]) -> SpanRow | None:
    matches = (span for span in reversed(spans) if span.call_source and _parse_input_messages(span) == input_messages)
    return next(matches, None)


def _parse_input_messages(span: SpanRow) -> list[SpanMessage]:
    return parse_messages(json.loads(span.attributes), "input")


def _store_case(
    connection: Connection, tenant_id: str, target_dataset: str | CreateDatasetRequest, task: Task, is_named: bool
) -> dict[str, Any]:
    if isinstance(target_dataset, str):
        dataset = get_dataset(connection, tenant_id, target_dataset)
    else:
        dataset = get_or_create_dataset(connection, tenant_id, target_dataset)
    if current_case := get_current_cases(connection, dataset.id, [task.task_id]).get(task.task_id):
        task = _resolve_conflict(Task.model_validate_json(current_case.task), task)
    elif not is_named and (imported_task := find_equivalent_task(connection, dataset.id, task)):
        task = _resolve_conflict(imported_task, task)
    task_id = task.task_id
    counts = upsert_cases(connection, tenant_id, dataset.id, [encode_case(task)])
    return {"dataset_id": dataset.id, "item_id": compute_item_id(dataset.id, task_id), "task_id": task_id, **counts}


def _resolve_conflict(current_task: Task, new_task: Task) -> Task:
    """Return the task to store, of two with the same input. Only the span that set an expected output may change it."""
    if new_task.expected_output is None or _is_same_output(new_task.expected_output, current_task.expected_output):
        return current_task
    if current_task.expected_output is None or current_task.metadata.get("span_id") == new_task.metadata["span_id"]:
        set_expected_output(current_task, new_task.expected_output)
        if "span_id" in current_task.metadata:  # an imported case does not become a trace's, to be erased with it
            current_task.metadata |= new_task.metadata
        return current_task
    expected_text = truncate_text(format_value(current_task.expected_output), 80)
    raise GatewayError(
        "case_conflict",
        f"The case {current_task.task_id} has the same input, and expects {expected_text!r}. "
        "Remove it, or name this one.",
    )


def _is_same_output(new_output: Any, current_output: Any) -> bool:
    """Compare as text, since `--expected 42` is a string and the cell `42` is a number."""
    return current_output is not None and format_value(new_output) == format_value(current_output)


def _extract_prompt_variables(connection: Connection, span: SpanRow, messages: list[SpanMessage]) -> dict[str, str]:
    """Return the variable values that produce the span's system prompt from the prompt version that it names."""
    if not span.prompt:
        return {}
    try:
        version = get_version(connection, span.tenant_id, span.prompt, span.prompt_version or "")
    except GatewayError:  # an application can label a span with a version that this gateway does not store
        return {}
    return extract_variable_values(_get_system_prompt(messages), version.content, version.template_variables)


def _get_system_prompt(messages: list[SpanMessage]) -> str:
    for message in messages:
        if message["role"] in _SYSTEM_ROLES and message["parts"]:
            return format_value(message["parts"][0].get("content", ""))
    return ""


def _convert_conversation(span_messages: list[SpanMessage]) -> list[dict[str, Any]]:
    """Return the non-system messages in Chat Completions format, whichever API the call used."""
    chat_messages: list[dict[str, Any]] = []
    for message in span_messages:
        if message["role"] not in _SYSTEM_ROLES:
            _require_replayable_parts(message)
            chat_messages += _convert_message(message)
    if not chat_messages:
        raise GatewayError(
            "content_not_captured",
            "That span contains no messages. Choose a model call that was recorded with trace_content on.",
        )
    return chat_messages


def _require_replayable_parts(message: SpanMessage) -> None:
    for part in message["parts"]:
        part_type = part.get("type")
        if part_type not in _REPLAYABLE_PART_TYPES:
            raise GatewayError(
                "content_not_captured", f"The call had a part of the type {part_type!r}, whose content is not recorded."
            )


def _convert_message(message: SpanMessage) -> Iterator[dict[str, Any]]:
    """Yield a tool message for each tool result in `message`, then one message with its text and tool calls."""
    parts = message["parts"]
    for part in parts:
        if part["type"] == "tool_call_response":
            yield _convert_tool_result(part)
    text = _join_values([part.get("content", "") for part in parts if part["type"] == "text"])
    tool_calls = [_convert_tool_call(part) for part in parts if part["type"] == "tool_call"]
    chat_message: dict[str, Any] = {"role": message["role"] or "user", "content": text or None}
    if tool_calls:
        chat_message["tool_calls"] = tool_calls
    if text or tool_calls:
        yield chat_message


def _convert_tool_result(part: MessagePart) -> dict[str, Any]:
    result = get_tool_result(part)
    text_blocks = [block for block in filter_mappings(result) if block.get("type") == "text"]
    texts = [block["content"] for block in text_blocks if "content" in block]
    return {"role": "tool", "tool_call_id": part.get("id"), "content": _join_values(texts or [result])}


def _convert_tool_call(part: MessagePart) -> dict[str, Any]:
    function = {"name": part.get("name"), "arguments": format_value(part.get("arguments") or {})}
    return {"id": part.get("id"), "type": "function", "function": function}


def _join_values(values: list[Any]) -> str:
    return "\n".join(map(format_value, values))


def _convert_tool_definitions(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the call's tools in Chat Completions format."""
    functions = [_convert_function(definition) for definition in parse_tool_definitions(attributes)]
    return [{"type": "function", "function": function} for function in functions if "name" in function]


def _convert_function(definition: Mapping[str, Any]) -> dict[str, Any]:
    # Chat Completions nests the fields under "function". The other protocols have them at the top level.
    nested_fields = definition.get("function")
    fields = nested_fields if isinstance(nested_fields, dict) else definition
    function = {name: fields[name] for name in ("name", "description", "parameters") if fields.get(name)}
    # Anthropic's and the Vercel AI SDK's names for "parameters"
    if schema := fields.get("input_schema") or fields.get("inputSchema"):
        function["parameters"] = schema
    return function

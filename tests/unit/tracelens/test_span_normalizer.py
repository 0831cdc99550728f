"""Messages, steps and usage from the spans of each instrumentor, and their decoding from OTLP."""

import json

import pytest

from support.otlp import build_export_request, build_log_record, build_logs_request, build_span
from support.paths import FIXTURES_DIRECTORY
from tracelens.core.otlp import attach_log_records, decode_log_records, decode_span_data
from tracelens.core.span_attributes import SpanUsage, get_span_usage
from tracelens.core.span_events import merge_event_messages
from tracelens.core.span_messages import get_finish_reasons, parse_messages, parse_tool_definitions
from tracelens.core.spans import SpanData, add_span_steps, convert_spans_to_steps, get_retrieved_documents
from tracelens.core.transcript import StepType, Transcript

ARGUMENTS = '{"id": 7}'
CHAT_TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
VERCEL_TOOL_CALL = {"type": "tool-call", "toolCallId": "c1", "toolName": "find", "input": ARGUMENTS}
VERCEL_TOOL_RESULT = {"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": "paid"}}
EXPECTED_MESSAGES = [
    {"role": "user", "parts": [{"type": "text", "content": "Invoice?"}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "find", "arguments": ARGUMENTS}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "paid"}]},
]
CHAT_MESSAGES = [
    {"role": "user", "content": "Invoice?"},
    {"role": "assistant", "content": None, "tool_calls": [CHAT_TOOL_CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "paid"},
]
ATTRIBUTES_BY_FORMAT = {
    "parts": {"gen_ai.input.messages": json.dumps(EXPECTED_MESSAGES)},
    "plain content": {"gen_ai.input.messages": json.dumps(CHAT_MESSAGES)},
    "vercel": {
        "ai.prompt.messages": json.dumps(
            [
                {"role": "user", "content": [{"type": "text", "text": "Invoice?"}]},
                {"role": "assistant", "content": [VERCEL_TOOL_CALL]},
                {"role": "tool", "content": [VERCEL_TOOL_RESULT]},
            ]
        )
    },
    "openllmetry": {
        "gen_ai.prompt.name": "support",
        "gen_ai.prompt.10.role": "tool",
        "gen_ai.prompt.10.tool_call_id": "c1",
        "gen_ai.prompt.10.content": "paid",
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": '[{"type": "text", "text": "Invoice?"}]',
        "gen_ai.prompt.2.role": "assistant",
        "gen_ai.prompt.2.tool_calls.0.id": "c1",
        "gen_ai.prompt.2.tool_calls.0.name": "find",
        "gen_ai.prompt.2.tool_calls.0.arguments": ARGUMENTS,
    },
    "openinference": {
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.contents.0.message_content.text": "Invoice?",
        "llm.input_messages.1.message.role": "assistant",
        "llm.input_messages.1.message.tool_calls.0.tool_call.id": "c1",
        "llm.input_messages.1.message.tool_calls.0.tool_call.function.name": "find",
        "llm.input_messages.1.message.tool_calls.0.tool_call.function.arguments": ARGUMENTS,
        "llm.input_messages.2.message.role": "tool",
        "llm.input_messages.2.message.tool_call_id": "c1",
        "llm.input_messages.2.message.content": "paid",
    },
}
MODEL_CALL = {"gen_ai.request.model": "m"}


def build_span_data(span_id, attributes, parent_id=None):
    return SpanData(span_id, parent_id, "span", span_id * 1000, span_id * 1000 + 1, attributes)


def load_fixture_spans(name):
    return decode_span_data((FIXTURES_DIRECTORY / "spans" / name).read_bytes(), is_json=True)


@pytest.mark.parametrize("format_name", ATTRIBUTES_BY_FORMAT)
def test_messages_of_every_format_are_normalized_alike(format_name):
    assert parse_messages(ATTRIBUTES_BY_FORMAT[format_name], "input") == EXPECTED_MESSAGES


@pytest.mark.parametrize("name", ["vercel-6.json", "openllmetry-numbered.json"])
def test_exported_span_becomes_a_model_step(name):
    [span] = load_fixture_spans(name)
    [step] = convert_spans_to_steps([span])
    assert (step.step_type, step.content) == (StepType.LLM_CALL, "billing")
    assert parse_messages(span.attributes, "input")[0]["parts"][0]["content"] == "Which team handles invoices?"


def test_call_from_two_instrumentors_or_sent_twice_is_one_step():
    [step] = convert_spans_to_steps(load_fixture_spans("two-instrumentors.json") * 2)
    assert (step.tokens_in, step.tokens_out) == (10, 5)


def test_steps_with_equal_start_times_are_in_the_order_of_their_spans():
    attribute_sets = [MODEL_CALL, {"ai.toolCall.name": "find"}, MODEL_CALL]
    spans = [SpanData(9 - index, None, "span", 0, 0, attributes) for index, attributes in enumerate(attribute_sets)]
    assert [step.step_type for step in convert_spans_to_steps(spans)] == ["llm_call", "tool_call", "llm_call"]


def test_model_name_that_is_not_text_still_gives_a_step():
    [step] = convert_spans_to_steps([build_span_data(1, {"gen_ai.request.model": 0})])
    assert step.model == "0"


def test_parent_cycle_does_not_lose_calls():
    spans = [build_span_data(1, {}, parent_id=1), build_span_data(2, MODEL_CALL, 1), build_span_data(3, MODEL_CALL, 3)]
    assert len(convert_spans_to_steps(spans)) == 2


@pytest.mark.parametrize(
    "tool_attributes",
    [
        None,
        {"ai.toolCall.name": "find", "ai.toolCall.id": "c1", "ai.toolCall.args": ARGUMENTS},
        {"traceloop.entity.input": '{"args": [], "kwargs": {"id": 7}}', "traceloop.entity.output": '"paid"'},
        {"traceloop.entity.input": '{"args": [7], "kwargs": {}}'},
        {"traceloop.entity.input": '{"input_str": "x", "inputs": {"id": 7}}'},
    ],
)
def test_tool_call_is_one_step_with_arguments_and_result(tool_attributes):
    spans = [
        build_span_data(1, MODEL_CALL | {"ai.response.toolCalls": json.dumps([VERCEL_TOOL_CALL])}),
        build_span_data(3, MODEL_CALL | ATTRIBUTES_BY_FORMAT["vercel"]),
    ]
    if tool_attributes:
        openllmetry_labels = {"traceloop.span.kind": "tool", "traceloop.entity.name": "find"}
        labels = openllmetry_labels if "traceloop.entity.input" in tool_attributes else {}
        spans.append(build_span_data(2, labels | tool_attributes))
    [tool_call] = [step.tool_call for step in convert_spans_to_steps(spans) if step.tool_call]
    assert (tool_call.tool_name, tool_call.arguments, tool_call.result) == ("find", {"id": 7}, "paid")
    assert (tool_call.duration_ms is None) == (tool_attributes is None)


def test_retriever_spans_supply_documents_and_no_tool_calls():
    openinference_span = {
        "openinference.span.kind": "RETRIEVER",
        "input.value": "refunds",
        "retrieval.documents.1.document.content": "b",
        "retrieval.documents.0.document.content": "a",
    }
    genai_span = {
        "gen_ai.operation.name": "retrieval",
        "gen_ai.retrieval.documents": '[{"id": "1", "content": "b"}, {"content": "c"}, {"id": "no text"}]',
    }
    transcript = Transcript(task_id="t")
    add_span_steps(transcript, [build_span_data(1, openinference_span), build_span_data(2, genai_span)])
    assert get_retrieved_documents(transcript) == ["a", "b", "c"]
    assert transcript.steps[0].content["query"] == "refunds"
    assert transcript.tool_calls == []


def test_openllmetry_embedding_is_not_a_model_step():
    assert convert_spans_to_steps([build_span_data(1, MODEL_CALL | {"llm.request.type": "embedding"})]) == []


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.tool.definitions": '[{"name": "find"}]'},
        {"ai.prompt.tools": ['{"name": "find"}']},
        {"llm.tools.0.tool.json_schema": '{"name": "find"}'},
        {"llm.request.functions.0.name": "find"},
    ],
)
def test_tool_definitions_of_every_format_are_read(attributes):
    assert [definition["name"] for definition in parse_tool_definitions(attributes)] == ["find"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.provider.name": "mistral", "gen_ai.usage.cache_write.input_tokens": 4},
        {"gen_ai.provider.name": "mistral_ai", "gen_ai.usage.cache_creation.input_tokens": 4},
        {"llm.provider": "mistralai", "llm.token_count.prompt_details.cache_write": "4"},
        {"ai.operationId": "x", "gen_ai.system": "mistral.chat", "ai.usage.inputTokenDetails.cacheWriteTokens": 4},
        {"gen_ai.system": "Mistral", "gen_ai.usage.cache_creation_input_tokens": 4, "gen_ai.usage.input_tokens": 1},
    ],
)
def test_usage_is_read_under_current_and_earlier_names(attributes):
    usage = get_span_usage(MODEL_CALL | {"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 2} | attributes)
    assert usage == SpanUsage("mistral", "m", None, 5, 2, 0, 4)


def test_log_records_supply_the_messages_of_their_span():
    records = [
        build_log_record(1, "gen_ai.choice", {"finish_reason": "length", "message": {"content": "Paid"}}, time_ns=9),
        build_log_record(1, "gen_ai.user.message", {"content": "Invoice?"}),
        build_log_record(1, "gen_ai.assistant.message", {"tool_calls": [CHAT_TOOL_CALL]}),
        build_log_record(1, "gen_ai.tool.message", {"id": "c1", "content": "paid"}),
        build_log_record(1, "app.started", "not a message"),
    ]
    spans = decode_span_data(json.dumps(build_export_request(build_span(1), build_span(1, 2))).encode(), is_json=True)
    log_records = decode_log_records(json.dumps(build_logs_request(*records)).encode(), is_json=True)
    span, other_span = attach_log_records(spans, log_records)
    assert parse_messages(span.attributes, "input") == EXPECTED_MESSAGES
    assert parse_messages(span.attributes, "output")[0]["parts"] == [{"type": "text", "content": "Paid"}]
    assert get_finish_reasons(span.attributes) == ["length"]
    assert other_span.attributes == {}


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("gen_ai.client.inference.operation.details", {"gen_ai.input.messages": EXPECTED_MESSAGES[:1]}),
        ("gen_ai.user.message", {"content": "Invoice?"}),
        ("gen_ai.user.message", {"gen_ai.event.content": '{"content": [{"text": "Invoice?"}]}'}),
    ],
)
def test_event_supplies_messages_unless_the_span_has_them(name, attributes):
    events = [{"name": name, "attributes": attributes}]
    assert parse_messages(merge_event_messages({}, events), "input") == EXPECTED_MESSAGES[:1]
    assert parse_messages(merge_event_messages(ATTRIBUTES_BY_FORMAT["vercel"], events), "input") == EXPECTED_MESSAGES


def test_json_null_is_the_default_of_every_field():
    span = build_span(1, parentSpanId=None, status={"code": None}, events=None, kind=None, name=None)
    span["attributes"] = [{"key": "a", "value": None}, {"key": "b", "value": {"arrayValue": {"values": None}}}]
    scope_spans = [{"scope": {"name": None}, "spans": [span]}, {"scope": None, "spans": None}]
    body = json.dumps({"resourceSpans": [{"resource": None, "scopeSpans": scope_spans}]}).encode()
    [decoded_span] = decode_span_data(body, is_json=True)
    assert (decoded_span.name, decoded_span.parent_id, decoded_span.attributes) == ("", None, {"a": None, "b": []})

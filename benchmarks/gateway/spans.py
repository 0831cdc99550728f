"""OTLP batches in the GenAI conventions. Each trace has an agent span, two chat spans and a tool span."""

import functools
import json
import random
import time
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

SPANS_PER_TRACE = 4
TRACES_PER_SESSION = 4
SPANS_PER_BATCH = 512  # the OpenTelemetry SDK's default
TRACES_PER_BATCH = SPANS_PER_BATCH // SPANS_PER_TRACE
TEMPLATE_COUNT = 250
TRACES_PER_ERROR = 50
NANOSECONDS_PER_MILLISECOND = 1_000_000
# Each service uses only the model at the same index, so two filters can each match many traces and be disjoint.
MODELS = ("gpt-4o-mini", "gpt-4o", "gpt-4.1", "o3")
SERVICES = ("support", "search", "billing", "triage")
PHRASES = (
    "the order left our warehouse on Monday",
    "please check the invoice total again",
    "a refund takes five working days",
    "which address should the parcel go to",
    'its status is still "awaiting payment"',
    "I could not find that account",
)


@dataclass(frozen=True)
class SpanBatch:
    body: bytes
    last_trace_id: str
    last_session_id: str


def build_batch(batch_index: int, age_seconds: float = 5) -> SpanBatch:
    """Return `SPANS_PER_BATCH` spans of one service, in traces that started `age_seconds` ago."""
    service_index = batch_index % len(SERVICES)
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    resource_spans.resource.attributes.append(_build_attribute("service.name", SERVICES[service_index]))
    spans = resource_spans.scope_spans.add(scope={"name": "benchmark"}).spans
    templates = random.choices(_build_trace_templates(MODELS[service_index]), k=TRACES_PER_BATCH)
    for trace_index, template in enumerate(templates):
        trace_id = random.randbytes(16)
        root_span_id = random.randbytes(8)
        session_id = f"session-{batch_index}-{trace_index // TRACES_PER_SESSION}"
        start_time_ns = time.time_ns() - int(age_seconds * 1e9)
        duration_scale = random.lognormvariate(0, 0.7)
        for template_span in template:
            span = spans.add()
            span.CopyFrom(template_span)
            span.trace_id = trace_id
            if template_span is template[-1]:
                span.span_id = root_span_id
            else:
                span.span_id = random.randbytes(8)
                span.parent_span_id = root_span_id
            span.start_time_unix_nano = start_time_ns + int(template_span.start_time_unix_nano * duration_scale)
            span.end_time_unix_nano = start_time_ns + int(template_span.end_time_unix_nano * duration_scale)
            span.attributes.add(key="gen_ai.conversation.id").value.string_value = session_id
    return SpanBatch(request.SerializeToString(), trace_id.hex(), session_id)


def build_single_trace_batch(span_count: int) -> SpanBatch:
    """Return `span_count` spans that share one trace id."""
    request = ExportTraceServiceRequest()
    while len(request.resource_spans) * SPANS_PER_BATCH < span_count:
        request.MergeFromString(build_batch(0).body)
    last_batch_size = (span_count - 1) % SPANS_PER_BATCH + 1
    del request.resource_spans[-1].scope_spans[0].spans[last_batch_size:]
    trace_id = random.randbytes(16)
    for resource_spans in request.resource_spans:
        for span in resource_spans.scope_spans[0].spans:
            span.trace_id = trace_id
    return SpanBatch(request.SerializeToString(), trace_id.hex(), last_session_id="")


def generate_text(phrase_count: int) -> str:
    return ", ".join(random.choices(PHRASES, k=phrase_count))


@functools.cache
def _build_trace_templates(model: str) -> list[list[Span]]:
    """Return traces to copy. Building a million spans individually would take longer than ingesting them."""
    return [_build_trace(model, has_error=index % TRACES_PER_ERROR == 0) for index in range(TEMPLATE_COUNT)]


def _build_trace(model: str, has_error: bool) -> list[Span]:
    """Return spans without ids. The root is last, because spans are exported in the order in which they end."""
    prompt_messages = [_build_text_message("system", 4), _build_text_message("user", 3)]
    tool_arguments = {"order": random.randrange(10**6)}
    tool_call_part = {"type": "tool_call", "id": "c1", "name": "find", "arguments": tool_arguments}
    tool_call = {"role": "assistant", "parts": [tool_call_part]}
    tool_result = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": generate_text(3)}]}
    final_message = _build_text_message("assistant", 5)

    first_chat = _build_chat_attributes(model, prompt_messages, tool_call | {"finish_reason": "tool_call"})
    second_chat = _build_chat_attributes(model, [*prompt_messages, tool_call, tool_result], final_message)
    tool_attributes = {"tool.name": "find", "tool.call.id": "c1", "tool.call.arguments": json.dumps(tool_arguments)}
    tool_span = _build_span("execute_tool", "find", 905, 1100, tool_attributes)
    if has_error:
        tool_span.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message="The lookup timed out"))
    return [
        _build_span("chat", model, 5, 900, first_chat),
        tool_span,
        _build_span("chat", model, 1105, 2400, second_chat),
        _build_span("invoke_agent", "helper", 0, 2405, {"agent.name": "helper"}),
    ]


def _build_chat_attributes(model: str, input_messages: list[dict], output_message: dict) -> dict[str, str | int]:
    return {
        "provider.name": "openai",
        "request.model": model,
        "response.model": model,
        "usage.input_tokens": random.randrange(80, 300),
        "usage.output_tokens": random.randrange(20, 80),
        "input.messages": json.dumps(input_messages),
        "output.messages": json.dumps([{"finish_reason": "stop"} | output_message]),
    }


def _build_span(operation: str, target: str, start_ms: int, end_ms: int, attributes: dict[str, str | int]) -> Span:
    attributes = {"operation.name": operation} | attributes
    return Span(
        name=f"{operation} {target}",
        kind=Span.SPAN_KIND_CLIENT if operation == "chat" else Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=start_ms * NANOSECONDS_PER_MILLISECOND,
        end_time_unix_nano=end_ms * NANOSECONDS_PER_MILLISECOND,
        attributes=[_build_attribute(f"gen_ai.{key}", value) for key, value in attributes.items()],
    )


def _build_attribute(key: str, value: str | int) -> KeyValue:
    any_value = AnyValue(int_value=value) if isinstance(value, int) else AnyValue(string_value=value)
    return KeyValue(key=key, value=any_value)


def _build_text_message(role: str, phrase_count: int) -> dict:
    return {"role": role, "parts": [{"type": "text", "content": generate_text(phrase_count)}]}

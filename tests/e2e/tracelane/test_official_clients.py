"""The OpenAI, Anthropic and OpenTelemetry clients against `tlane serve`. Each test has its own tenant."""

import copy
import json
import socket
import uuid

import anthropic
import openai
import pytest
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.gateway import DATABASE_BACKENDS, HELLO_MESSAGES, MASTER_KEY, PROVIDER_KEY, GatewayProcess, create_database
from support.ledger import read_ledger
from support.mock_provider import (
    ANTHROPIC_MESSAGE,
    CHAT_COST_USD,
    CHAT_USAGE,
    DISCONNECT,
    MockProvider,
    build_chunk,
    build_completion,
    respond_with_completion,
)
from support.otlp import STATUS_ERROR

RECORDED_TOOL_CALL = {"type": "tool_call", "id": "t1", "name": "weather", "arguments": {"city": "Oslo"}}
CHAT_STREAM = [
    build_chunk({"role": "assistant", "content": "Let me\u2028look"}),
    build_chunk({"tool_calls": [{"index": 0, "id": "t1", "function": {"name": "weather", "arguments": '{"city"'}}]}),
    build_chunk({"tool_calls": [{"index": 0, "function": {"arguments": ': "Oslo"}'}}]}, "tool_calls"),
    build_chunk(usage=CHAT_USAGE),
    "[DONE]",
]
TOOL_USE_BLOCK = {"type": "tool_use", "id": "t1", "name": "weather", "input": {}}
MESSAGE_STREAM = [
    {"type": "message_start", "message": ANTHROPIC_MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": TOOL_USE_BLOCK},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": '{"city"'}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": ': "Oslo"}'}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 20}},
    {"type": "message_stop"},
]
MESSAGE_REQUEST = {"model": "claude", "messages": HELLO_MESSAGES, "system": "Be brief"}
RESPONSE = {
    "id": "r1",
    "status": "completed",
    "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}],
    "usage": {"input_tokens": 1000, "output_tokens": 100, "input_tokens_details": {"cached_tokens": 400}},
}
RESPONSE_STREAM = [
    {"type": "response.output_text.delta", "delta": "Hi"},
    {"type": "response.completed", "response": RESPONSE},
]


@pytest.fixture(scope="module", params=DATABASE_BACKENDS.values())
def shared_gateway(request, tmp_path_factory):
    with (
        create_database(request, request.param) as database_url,
        MockProvider() as provider,
        GatewayProcess(tmp_path_factory.mktemp("gateway"), provider, database_url) as gateway,
    ):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            gateway.otlp_port = probe.getsockname()[1]
        providers = {"openai": {"api_base": f"{provider.url}/v1", "api_key_env": "PROVIDER_KEY"}}
        yield gateway.start("--otlp-port", gateway.otlp_port, providers=providers)


@pytest.fixture
def provider(shared_gateway):
    shared_gateway.provider.requests.clear()
    shared_gateway.provider.respond = respond_with_completion
    return shared_gateway.provider


@pytest.fixture
def gateway(shared_gateway):
    """The shared gateway, with the key of a new tenant."""
    gateway = copy.copy(shared_gateway)
    gateway.key = shared_gateway.create_key(tenant=uuid.uuid4().hex)
    return gateway


@pytest.fixture
def openai_client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        yield client


def test_chat_completion_is_forwarded_recorded_and_joined_to_its_trace(gateway, provider, openai_client):
    trace_id = "a" * 32
    parent_span_id = "b" * 16
    response_headers = {"x-request-id": "r1", "Set-Cookie": "a=b"}
    provider.respond = lambda request: (200, build_completion(unknown_field={"a": 1}), response_headers)
    headers = {"traceparent": f"00-{trace_id}-{parent_span_id}-01", "x-session-id": "s1", "OpenAI-Organization": "org"}
    response = openai_client.chat.completions.with_raw_response.create(
        model="fast", messages=HELLO_MESSAGES, extra_headers=headers, extra_body={"big": 2**70}
    )
    assert response.parse().unknown_field == {"a": 1}
    assert response.headers["x-trace-id"] == trace_id
    assert response.headers["x-request-id"] == "r1"
    assert "set-cookie" not in response.headers

    [request] = provider.requests
    assert request.body == {"model": "gpt-4o-mini", "messages": HELLO_MESSAGES, "big": 2**70}
    assert request.headers["Authorization"] == f"Bearer {PROVIDER_KEY}"
    assert "OpenAI-Organization" not in request.headers

    [span] = gateway.get_spans(trace_id)
    assert (span["name"], span["parent_span_id"], span["session_id"]) == ("chat gpt-4o-mini", parent_span_id, "s1")
    attributes = span["attributes"]
    assert attributes["gen_ai.input.messages"] == [{"role": "user", "parts": [{"type": "text", "content": "Hello"}]}]
    assert attributes["gen_ai.output.messages"][0]["parts"][0]["content"] == "Hi there"

    tenant_id = gateway.get_tenant_id()
    key_row, call_row = (row for row in read_ledger(gateway) if row["tenant_id"] == tenant_id)
    assert (key_row["event_type"], call_row["event_type"]) == ("key.created", "chat.completions.request")
    assert span["cost_usd"] == call_row["payload"]["cost_usd"] == pytest.approx(CHAT_COST_USD)
    assert call_row["payload"]["event_time"] == call_row["event_time"]
    assert "Hello" not in json.dumps(call_row)


@pytest.mark.parametrize(
    ("options", "expected_chunks"),
    [({}, CHAT_STREAM[:3]), ({"stream_options": {"include_usage": True}}, CHAT_STREAM[:4])],
    ids=["without usage", "with usage"],
)
def test_chat_stream_is_unchanged_and_has_usage_only_on_request(
    gateway, provider, openai_client, options, expected_chunks
):
    provider.respond = lambda request: CHAT_STREAM
    stream = openai_client.chat.completions.create(model="fast", messages=HELLO_MESSAGES, stream=True, **options)
    assert [chunk.to_dict() for chunk in stream] == expected_chunks
    [span] = gateway.get_spans()
    assert span["attributes"]["gen_ai.output.messages"][0]["parts"][1] == RECORDED_TOOL_CALL
    assert span["cost_usd"] == pytest.approx(CHAT_COST_USD)
    assert [request.body["stream_options"] for request in provider.requests] == [{"include_usage": True}]


def test_anthropic_stream_is_forwarded_and_priced_with_cache_tokens(gateway, provider, anthropic_client):
    provider.respond = lambda request: MESSAGE_STREAM
    headers = {"anthropic-beta": "new"}
    with anthropic_client.messages.stream(max_tokens=50, extra_headers=headers, **MESSAGE_REQUEST) as stream:
        assert stream.get_final_message().content[0].input == {"city": "Oslo"}
    [request] = provider.requests
    assert request.path == "/v1/messages"
    assert (request.headers["x-api-key"], request.headers["anthropic-beta"]) == (PROVIDER_KEY, "new")
    [span] = gateway.get_spans()
    assert span["attributes"]["gen_ai.output.messages"][0]["parts"] == [RECORDED_TOOL_CALL]
    assert span["attributes"]["gen_ai.usage.input_tokens"] == 1110
    assert span["cost_usd"] == pytest.approx((10 * 3 + 100 * 0.3 + 1000 * 3.75 + 20 * 15) / 1e6)


def test_anthropic_message_with_long_context_uses_the_higher_price(gateway, provider, anthropic_client):
    usage = {"input_tokens": 300_000, "output_tokens": 0}
    provider.respond = lambda request: (200, ANTHROPIC_MESSAGE | {"usage": usage})
    anthropic_client.messages.create(max_tokens=50, **MESSAGE_REQUEST)
    assert gateway.get_spans()[0]["cost_usd"] == pytest.approx(300_000 * 6 / 1e6)


def test_anthropic_token_count_is_forwarded_and_has_no_cost(gateway, provider, anthropic_client):
    provider.respond = lambda request: (200, {"input_tokens": 12})
    assert anthropic_client.messages.count_tokens(**MESSAGE_REQUEST).input_tokens == 12
    assert gateway.get_spans()[0]["cost_usd"] is None


def test_responses_api_with_and_without_streaming_is_priced(gateway, provider, openai_client):
    provider.respond = lambda request: RESPONSE_STREAM if request.body.get("stream") else (200, RESPONSE)
    assert openai_client.responses.create(model="fast", input="Hello").output_text == "Hi"
    events = list(openai_client.responses.create(model="fast", input="Hello", stream=True))
    assert events[-1].type == "response.completed"
    assert [trace["cost_usd"] for trace in gateway.list_traces()] == pytest.approx([CHAT_COST_USD, CHAT_COST_USD])


def test_embedding_is_forwarded_and_priced(gateway, provider, openai_client):
    provider.respond = lambda request: (200, {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1000}})
    assert openai_client.embeddings.create(model="text-embedding-3-small", input="Hello").data[0].embedding == [0.5]
    assert gateway.get_spans()[0]["cost_usd"] == pytest.approx(0.02 / 1000)


def test_model_list_has_the_configured_and_the_provider_models(provider, openai_client, anthropic_client):
    provider.respond = lambda request: (200, {"data": [{"id": "gpt-9"}]})
    for client in (openai_client, anthropic_client):
        assert [model.id for model in client.models.list()] == ["claude", "fast", "openai/gpt-9"]


def test_unlisted_model_is_forwarded_unpriced_and_ignores_api_base_in_the_body(gateway, provider):
    assert gateway.send_chat(model="openai/unlisted-model", api_base="http://127.0.0.1:1").status == 200
    assert provider.requests[-1].body["model"] == "unlisted-model"
    assert gateway.get_spans()[0]["cost_usd"] is None


def test_provider_error_is_forwarded_and_keys_are_redacted_everywhere(gateway, provider, openai_client):
    error_body = {"error": {"message": f"Slow down, {PROVIDER_KEY}", "unknown_field": 1}}
    provider.respond = lambda request: (429, error_body, {"Retry-After": "7", "x-request-id": PROVIDER_KEY})
    with pytest.raises(openai.RateLimitError) as error_info:
        openai_client.chat.completions.create(model="fast", messages=HELLO_MESSAGES, stream=True)
    assert error_info.value.body == {"message": "Slow down, [redacted]", "unknown_field": 1}
    assert error_info.value.response.headers["retry-after"] == "7"
    assert error_info.value.request_id == "[redacted]"
    [span] = gateway.get_spans()
    assert (span["status_code"], span["cost_usd"]) == (STATUS_ERROR, None)

    provider.respond = lambda request: [build_chunk({"content": PROVIDER_KEY}, "stop"), "[DONE]"]
    messages = [{"role": "user", "content": f"My keys:\nsk-{'x' * 30} and {MASTER_KEY}. See task-{'y' * 30}"}]
    assert PROVIDER_KEY.encode() not in gateway.send_chat(stream=True, messages=messages).body
    stored_text = gateway.read_stored_bytes().decode(errors="replace") + gateway.log
    for secret in (PROVIDER_KEY, "x" * 30, MASTER_KEY):
        assert secret not in stored_text
    assert "y" * 30 in stored_text


@pytest.mark.parametrize("trailing_events", [[DISCONNECT], []], ids=["disconnect", "end of body"])
def test_truncated_stream_in_every_protocol_raises_and_is_charged(
    gateway, provider, openai_client, anthropic_client, trailing_events
):
    calls = [
        (CHAT_STREAM[:1], openai_client.chat.completions, {"model": "fast", "messages": HELLO_MESSAGES}),
        (RESPONSE_STREAM[:1], openai_client.responses, {"model": "fast", "input": "Hi"}),
        (MESSAGE_STREAM[:2], anthropic_client.messages, {"max_tokens": 9, **MESSAGE_REQUEST}),
    ]
    for events, resource, arguments in calls:
        provider.respond = lambda request, events=events: events + trailing_events
        with pytest.raises(
            (openai.APIError, anthropic.APIError), match=r"connection to|before the response was complete"
        ):
            list(resource.create(stream=True, **arguments))
        [span] = gateway.get_spans()
        assert span["status_code"] == STATUS_ERROR
        assert span["attributes"]["tracelane.usage_estimated"] is True
        assert span["cost_usd"] > 0


def record_spans(attributes):
    """Return a span with `attributes`, and a child span that ended with an exception."""
    span_exporter = InMemorySpanExporter()
    tracer_provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
    tracer = tracer_provider.get_tracer("app")
    with (
        tracer.start_as_current_span("outer", attributes=attributes),
        pytest.raises(ValueError),
        tracer.start_as_current_span("inner"),
    ):
        raise ValueError("failed")
    return span_exporter.get_finished_spans()


@pytest.mark.parametrize("compression", [Compression.NoCompression, Compression.Gzip])
def test_otlp_exporter_batch_sent_twice_is_stored_once(gateway, compression):
    attributes = {"n": 0, "on": False, "list": [1.5], "empty": "", "http.request.header.authorization": "secret"}
    spans = record_spans(attributes)
    url = f"http://127.0.0.1:{gateway.otlp_port}/v1/traces"
    exporter = OTLPSpanExporter(url, headers={"x-tracelane-api-key": gateway.key}, compression=compression)
    for _ in range(2):
        assert exporter.export(spans) == SpanExportResult.SUCCESS

    outer_span, inner_span = gateway.get_spans()
    assert outer_span["attributes"] == attributes | {"http.request.header.authorization": "[redacted]"}
    assert inner_span["parent_span_id"] == outer_span["span_id"]
    assert inner_span["service"] == "shop"
    assert inner_span["status_code"] == STATUS_ERROR
    assert inner_span["events"][0]["name"] == "exception"

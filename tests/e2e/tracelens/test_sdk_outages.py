"""An outage is an infrastructure error however a real SDK or framework reports it, and an agent's bug is not."""

import struct
import zlib

import pytest

from support import sdk_agents as agents
from support.mock_provider import ANTHROPIC_MESSAGE, DISCONNECT, STALL, build_chunk, build_completion
from support.sdk_agents import OFFLINE_ENV, run_sdk_agent

FIRST_CHUNK = build_chunk({"role": "assistant", "content": "Hi"})
CHAT_AGENTS = [
    agents.call_openai,
    agents.stream_anthropic,
    agents.call_bedrock,
    agents.call_google,
    agents.call_mistral,
    agents.call_groq,
    agents.call_pydantic_ai,
    agents.call_agents_sdk,
    agents.call_langchain,
    agents.call_litellm,
]


def build_error_response(status):
    return status, {"error": {"message": "It failed.", "code": status}}


def build_anthropic_error_stream(error_type):
    error_event = {"type": "error", "error": {"type": error_type, "message": "It failed."}}
    return [{"type": "message_start", "message": ANTHROPIC_MESSAGE}, error_event]


def build_failed_responses_stream(code):
    response = {"id": "r1", "status": "failed", "output": [], "error": {"code": code, "message": "It failed."}}
    return [{"type": "response.failed", "sequence_number": 0, "response": response}]


def build_bedrock_error_stream(exception_type):
    """Return a 200 response with one exception message in AWS's binary event stream format."""
    headers = b""
    for name, value in ((b":message-type", b"exception"), (b":exception-type", exception_type.encode())):
        headers += struct.pack("!B", len(name)) + name + struct.pack("!BH", 7, len(value)) + value
    payload = b'{"message": "It failed."}'
    prelude = struct.pack("!II", len(headers) + len(payload) + 16, len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
    message += struct.pack("!I", zlib.crc32(message))
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(message), message)


@pytest.fixture(autouse=True)
def offline_sdks(monkeypatch):
    for name, value in OFFLINE_ENV.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("status", "expected_status"), [(429, "infra_error"), (500, "infra_error"), (400, "failed")])
@pytest.mark.parametrize("agent", CHAT_AGENTS)
def test_sdk_error_status_is_infra_error_only_for_outage(provider, agent, status, expected_status):
    provider.respond = lambda request: build_error_response(status)

    trial = run_sdk_agent(agent, provider.url)

    assert trial.status == expected_status, trial.error_traceback
    assert provider.requests


@pytest.mark.parametrize(
    ("agent", "response"),
    [
        (agents.stream_anthropic, build_anthropic_error_stream("overloaded_error")),
        (agents.stream_litellm_anthropic, build_anthropic_error_stream("overloaded_error")),
        (agents.stream_openai, [FIRST_CHUNK, {"error": {"code": 502, "message": "It failed."}}]),
        (agents.stream_openai, [FIRST_CHUNK, DISCONNECT]),
        (agents.stream_agents_sdk, build_failed_responses_stream("server_error")),
        (agents.call_openai, build_error_response(401)),
        (agents.call_bedrock, (400, {"message": "Rate exceeded"}, {"x-amzn-ErrorType": "ThrottlingException"})),
        (agents.stream_bedrock, build_bedrock_error_stream("throttlingException")),
        (agents.call_google_with_short_timeout, STALL),
        (agents.call_groq, b""),
        (agents.call_langchain, (200, {"error": {"code": 429, "message": "It failed."}})),
        (agents.call_pydantic_ai_with_fallback, build_error_response(500)),
        (agents.call_litellm_after_cache_miss, build_error_response(500)),
        (agents.call_openai_in_task_group, build_error_response(500)),
        (agents.call_tool_with_httpx, build_error_response(503)),
    ],
)
def test_outage_in_stream_body_or_wrapper_is_infra_error(provider, agent, response):
    provider.respond = lambda request: response

    trial = run_sdk_agent(agent, provider.url)

    assert trial.status == "infra_error", trial.error_traceback
    assert provider.requests


@pytest.mark.parametrize(
    ("agent", "response", "expected_message"),
    [
        (agents.stream_anthropic, build_anthropic_error_stream("invalid_request_error"), "invalid_request_error"),
        (agents.stream_agents_sdk, build_failed_responses_stream("invalid_prompt"), "invalid_prompt"),
        (agents.stream_bedrock, build_bedrock_error_stream("validationException"), "validationException"),
        (agents.call_litellm_with_unserializable_argument, (200, build_completion()), "serializable"),
        (agents.call_openai_with_faulty_handler, build_error_response(503), "AttributeError"),
        (agents.call_openai_and_tool_in_task_group, build_error_response(500), "the step failed"),
        (agents.call_tool_with_httpx, build_error_response(500), "500"),
        (agents.call_tool_with_requests, build_error_response(500), "500"),
    ],
)
def test_error_caused_by_agent_or_its_tool_fails_trial(provider, agent, response, expected_message):
    provider.respond = lambda request: response

    trial = run_sdk_agent(agent, provider.url)

    assert trial.status == "failed", trial.error_traceback
    assert expected_message in trial.error_message


@pytest.mark.database("sqlite", reason="the store does not affect the stream")
def test_stream_cut_reported_by_gateway_is_infra_error(gateway, monkeypatch):
    gateway.provider.respond = lambda request: [FIRST_CHUNK]
    monkeypatch.setattr(agents, "API_KEY", gateway.key)
    monkeypatch.setattr(agents, "MODEL", "fast")

    trial = run_sdk_agent(agents.stream_openai, gateway.url)

    assert trial.status == "infra_error", trial.error_traceback
    assert "ended the stream" in trial.error_message


def test_outage_in_worker_process_is_infra_error(provider):
    provider.respond = lambda request: build_error_response(500)
    assert run_sdk_agent(agents.call_groq, provider.url, executor="process").status == "infra_error"


def test_finish_reason_error_in_instrumented_sdk_is_infra_error(provider):
    from openinference.instrumentation.openai import OpenAIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    choice = {"index": 0, "message": {"role": "assistant", "content": "o"}, "finish_reason": "error"}
    provider.respond = lambda request: (200, build_completion(choices=[choice]))
    OpenAIInstrumentor().instrument(tracer_provider=TracerProvider())
    try:
        trial = run_sdk_agent(agents.call_openai, provider.url)
    finally:
        OpenAIInstrumentor().uninstrument()

    assert trial.status == "infra_error"
    assert trial.outcomes == []


@pytest.mark.parametrize(
    ("agent", "response", "is_retried"),
    [
        (agents.call_tool_with_httpx, (502, {}), False),
        (agents.call_tool_with_httpx, b"", False),
        (agents.call_tool_with_requests, (504, {}), False),
        (agents.call_tool_with_httpx, (503, {}), True),
        (agents.call_openai, (502, {}), True),
        (agents.call_openai, b"", True),
        (agents.call_google, b"", True),
    ],
)
def test_possible_crash_of_server_is_retried_only_for_model_provider(provider, agent, response, is_retried):
    provider.respond = lambda request: response

    trial = run_sdk_agent(agent, provider.url, max_infra_retries=1, infra_retry_backoff_seconds=0)

    assert trial.status == "infra_error"
    assert trial.attempts == (2 if is_retried else 1)
    assert ("server_error" in trial.metadata) != is_retried

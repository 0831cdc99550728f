"""Providers' errors and first stream events, in the shapes of their SDKs and documentation."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from support.fuzzing import mutate_json
from tracelens.llm.leading_events import classify_leading_event
from tracelens.llm.messages import StreamEventKind
from tracelens.llm.provider_errors import ProviderError, decode_provider_error
from tracelens.llm.responses_state import find_references

ERRORS = {
    "openai": (
        {"error": {"message": "m", "type": "invalid_request_error", "code": "c", "param": "p"}},
        {"x-request-id": "r"},
        ProviderError("m", "c", "invalid_request_error", {"param": "p"}, 400, "r"),
    ),
    "anthropic": (
        {"type": "error", "error": {"type": "overloaded_error", "message": "m"}, "request_id": "r"},
        {},
        ProviderError("m", None, "overloaded_error", None, 400, "r"),
    ),
    "gemini": (
        [{"error": {"code": 400, "message": "m", "status": "INVALID_ARGUMENT", "details": [1]}}],
        {},
        ProviderError("m", "400", "INVALID_ARGUMENT", {"details": [1]}, 400),
    ),
    "mistral": (
        {"object": "error", "message": "m", "type": "invalid_model", "param": None, "code": "1500"},
        {"mistral-correlation-id": "r"},
        ProviderError("m", "1500", "invalid_model", None, 400, "r"),
    ),
    "bedrock": (
        {"message": "m"},
        {"x-amzn-errortype": "ValidationException:http://internal", "x-amzn-requestid": "r"},
        ProviderError("m", None, "ValidationException", None, 400, "r"),
    ),
    "groq_stream": ({"choices": [], "x_groq": {"error": "m"}}, {}, ProviderError("m", status=400)),
    "xai": ({"code": "c", "error": "m"}, {}, ProviderError("m", "c", status=400)),
    "responses_event": (
        {"type": "error", "code": "c", "message": "m", "param": None, "sequence_number": 3},
        {},
        ProviderError("m", "c", status=400),
    ),
    "response_failed": (
        {"type": "response.failed", "response": {"error": {"code": "c", "message": "m"}}},
        {},
        ProviderError("m", "c", status=400),
    ),
    "openrouter_choice": (
        {"choices": [{"finish_reason": "error", "error": {"code": 502, "message": "m"}}]},
        {},
        ProviderError("m", "502", status=400),
    ),
}
PREAMBLE_EVENTS = [
    {"choices": [{"delta": {"role": "assistant", "content": "", "refusal": None}}]},
    {"choices": [], "prompt_filter_results": []},
    {"type": "content_block_start", "content_block": {"type": "thinking", "thinking": "", "signature": ""}},
    {"type": "content_block_delta", "delta": {"type": "text_delta", "text": ""}},
    {"type": "response.output_item.added", "item": {"type": "message", "content": []}},
    {"type": "response.content_part.added", "part": {"type": "output_text", "text": ""}},
]
CONTENT_EVENTS = [
    {"choices": [{"delta": {"reasoning_content": "a"}}]},
    {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    {"type": "content_block_start", "content_block": {"type": "tool_use", "name": "f"}},
    {"type": "response.output_item.added", "item": {"type": "mcp_call"}},
    {"type": "response.output_text.delta", "delta": "a"},
    {"type": "an.unknown.event"},
]


@pytest.mark.parametrize(("body", "headers", "expected"), ERRORS.values(), ids=ERRORS)
def test_provider_error_retains_every_field(body, headers, expected):
    assert decode_provider_error(json.dumps(body).encode(), 400, headers) == expected


def test_provider_error_that_is_not_json_has_an_excerpt():
    assert decode_provider_error(b"<html>" * 1000, 502, {}).message == ("<html>" * 100)[:500]


@pytest.mark.parametrize("event", PREAMBLE_EVENTS + CONTENT_EVENTS)
def test_leading_event_is_preamble_only_without_output(event):
    expected = StreamEventKind.PREAMBLE if event in PREAMBLE_EVENTS else StreamEventKind.CONTENT
    assert classify_leading_event(json.dumps(event).encode()) is expected


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from([body for body, _, _ in ERRORS.values()] + PREAMBLE_EVENTS), st.randoms())
def test_mutated_payload_decodes_to_text_fields(payload, rng):
    data = json.dumps(mutate_json(payload, rng, 0.3)).encode()
    error = decode_provider_error(data, 500, {})
    assert all(isinstance(value, str) for value in (error.message, error.code or "", error.type or ""))
    assert classify_leading_event(data) in StreamEventKind


def test_reference_at_the_start_of_a_very_long_input_is_found():
    [reference] = find_references({"input": [{"id": "msg_1"}, *[{"role": "user"}] * 20_000]})
    assert (reference.id, reference.field) == ("msg_1", "input[0].id")

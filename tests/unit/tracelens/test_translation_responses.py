"""Translated responses, streams and errors, as the official SDKs read them."""

import json

import pytest

from support.mock_provider import build_chunk, encode_event
from support.strict_providers import (
    SIGNATURE,
    build_chat_events,
    build_chat_response,
    build_messages_events,
    build_messages_response,
)
from support.translation import (
    DIRECTIONS,
    SDK_RESPONSE_TYPES,
    USER_MESSAGE,
    accumulate_stream,
    build_translation,
    parse_events,
    translate_request,
    translate_stream,
)
from tracelens.llm.codec import UntranslatableResponseError

BUILDERS = {
    "chat": (build_chat_response, build_chat_events),
    "messages": (build_messages_response, build_messages_events),
}
TEXT_OUTPUTS = {"chat": {"content": "Hello there"}, "messages": [{"type": "text", "text": "Hello there"}]}
END_REASONS = {"chat": "stop", "messages": "end_turn"}


def build_call(call_id, name, arguments, **fields):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


@pytest.fixture(params=["whole", "streamed"])
def translate_output(request):
    """A function that returns the response that the client's SDK reads for a provider's output."""

    def translate(client, provider, output, finish_reason, **fields):
        build_response, build_events = BUILDERS[provider]
        if request.param == "whole":
            body = build_translation(client, provider, **fields).translate_response(
                build_response(output, finish_reason)
            )
            return SDK_RESPONSE_TYPES[client].model_validate(body).model_dump(mode="json", exclude_none=True)
        if client == "chat":
            fields["stream_options"] = {"include_usage": True}
        translation = build_translation(client, provider, stream=True, **fields)
        return accumulate_stream(client, translate_stream(translation, build_events(output, finish_reason)))

    return translate


def get_finish_reason(response):
    if "choices" in response:
        return response["choices"][0]["finish_reason"]
    return response.get("stop_reason") or response.get("incomplete_details", {}).get("reason") or response["status"]


@pytest.mark.parametrize(
    ("client", "provider", "finish_reason", "expected_reason"),
    [
        ("messages", "chat", "stop", "end_turn"),
        ("messages", "chat", "tool_calls", "end_turn"),
        ("messages", "chat", "length", "max_tokens"),
        ("messages", "chat", "content_filter", "refusal"),
        ("chat", "messages", "stop_sequence", "stop"),
        ("chat", "messages", "model_context_window_exceeded", "length"),
        ("chat", "messages", "refusal", "content_filter"),
        ("responses", "chat", "eos", "completed"),
        ("responses", "messages", "max_tokens", "max_output_tokens"),
    ],
)
def test_finish_reason_becomes_client_value(translate_output, client, provider, finish_reason, expected_reason):
    assert (
        get_finish_reason(translate_output(client, provider, TEXT_OUTPUTS[provider], finish_reason)) == expected_reason
    )


def test_usage_cached_tokens_are_exclusive_only_in_messages(translate_output):
    usage = translate_output("messages", "chat", TEXT_OUTPUTS["chat"], "stop")["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (30, 100, 7)
    usage = translate_output("chat", "messages", TEXT_OUTPUTS["messages"], "end_turn")["usage"]
    assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["total_tokens"]) == (
        130,
        100,
        137,
    )
    usage = translate_output("responses", "messages", TEXT_OUTPUTS["messages"], "end_turn")["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cache_write_tokens"]) == (130, 20)


def test_refusal_retains_its_text(translate_output):
    message = translate_output("messages", "chat", {"refusal": "I cannot help."}, "stop")
    assert (message["content"][0]["text"], message["stop_reason"]) == ("I cannot help.", "refusal")
    (item,) = translate_output("responses", "chat", {"refusal": "I cannot help."}, "stop")["output"]
    assert item["content"] == [{"type": "refusal", "refusal": "I cannot help."}]


def test_tool_calls_with_stop_reason_and_unusable_ids_become_tool_use(translate_output):
    calls = [build_call("", "f", ""), build_call("a", "g", '{"x": "é"}'), build_call("a", "h", "{}")]
    message = translate_output("messages", "chat", {"tool_calls": calls}, "stop")
    assert message["stop_reason"] == "tool_use"
    assert [(block["name"], block["input"]) for block in message["content"]] == [
        ("f", {}),
        ("g", {"x": "é"}),
        ("h", {}),
    ]
    assert len({block["id"] for block in message["content"]} - {""}) == 3


def test_chat_reasoning_and_thought_signature_return_to_provider(translate_output):
    call = build_call("a", "f", "{}", extra_content={"google": {"thought_signature": "abc"}})
    output = {"reasoning_content": "Let me think.", "content": None, "tool_calls": [call]}
    content = translate_output("messages", "chat", output, "tool_calls")["content"]
    assert content[0]["thinking"] == "Let me think."
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
    translation = build_translation(
        "messages", "chat", messages=[USER_MESSAGE, {"role": "assistant", "content": content}, result]
    )
    assert translation.provider_body["messages"][1] == {"role": "assistant"} | output


@pytest.mark.parametrize("client", ["chat", "responses"])
def test_signed_and_redacted_thinking_return_to_provider(translate_output, client):
    blocks = [
        {"type": "thinking", "thinking": "Let me think.", "signature": SIGNATURE},
        {"type": "thinking", "thinking": "", "signature": SIGNATURE},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {}},
    ]
    response = translate_output(client, "messages", blocks, "tool_use")
    if client == "chat":
        message = response["choices"][0]["message"]
        assert message["reasoning_content"] == "Let me think."
        fields = {"messages": [USER_MESSAGE, message, {"role": "tool", "tool_call_id": "a", "content": "1"}]}
    else:
        fields = {
            "input": [
                USER_MESSAGE,
                *response["output"],
                {"type": "function_call_output", "call_id": "a", "output": "1"},
            ]
        }
    assert translate_request(client, "messages", **fields)["messages"][1]["content"] == blocks


def test_custom_and_namespaced_tools_are_functions_only_for_provider(translate_output):
    patch = '*** Begin Patch\n+"é"\n'
    long_name = "search.documents" * 5
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: x"},
        },
        {"type": "namespace", "name": "crm", "description": "CRM", "tools": [{"type": "function", "name": long_name}]},
    ]
    patch_tool, search_tool = (
        tool["function"] for tool in translate_request("responses", "chat", tools=tools)["tools"]
    )
    assert "start: x" in patch_tool["description"]
    calls = [
        build_call("a", "apply_patch", json.dumps({"input": patch}, ensure_ascii=False)),
        build_call("b", search_tool["name"], "{}"),
    ]
    items = translate_output("responses", "chat", {"tool_calls": calls}, "tool_calls", tools=tools)["output"]
    assert (items[0]["type"], items[0]["input"]) == ("custom_tool_call", patch)
    assert (items[1]["namespace"], items[1]["name"]) == ("crm", long_name)
    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in items]
    body = translate_request("responses", "chat", input=[USER_MESSAGE, *items, *results], tools=tools)
    assert body["messages"][1]["tool_calls"] == calls


@pytest.mark.parametrize(
    ("client", "provider", "output", "finish_reason", "expected_name"),
    [
        (
            "chat",
            "messages",
            [{"type": "server_tool_use", "id": "a", "name": "s", "input": {}}],
            "end_turn",
            "server_tool_use",
        ),
        ("chat", "messages", TEXT_OUTPUTS["messages"], "pause_turn", "pause_turn"),
        ("messages", "chat", TEXT_OUTPUTS["chat"], "insufficient_system_resource", "insufficient_system_resource"),
        ("messages", "chat", {"tool_calls": [build_call("a", "", "{}")]}, "tool_calls", "without a name"),
    ],
)
def test_inexpressible_output_raises(translate_output, client, provider, output, finish_reason, expected_name):
    with pytest.raises(UntranslatableResponseError, match=expected_name):
        translate_output(client, provider, output, finish_reason)


def test_matched_stop_sequence_is_reported_if_provider_names_it():
    body = build_chat_response(TEXT_OUTPUTS["chat"], "stop")
    body["choices"][0]["stop_reason"] = "END"
    message = build_translation("messages", "chat", stop_sequences=["END"]).translate_response(body)
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


@pytest.mark.parametrize(
    "call_deltas",
    [
        pytest.param(
            [{"function": {"name": "f", "arguments": '{"a": 1}'}}, {"function": {"name": "f", "arguments": {"b": 2}}}],
            id="no id or index",
        ),
        pytest.param(
            [
                build_call("x", "f", '{"a":'),
                build_call("y", "f", '{"b":'),
                build_call("x", None, "1}"),
                build_call("y", None, "2}"),
            ],
            id="interleaved by id",
        ),
        pytest.param(
            [build_call("x", "f", '{"a": 1}', index=0), build_call("y", "f", '{"b": 2}', index=0)], id="one index"
        ),
        pytest.param(
            [
                build_call("x", None, "", index=0),
                build_call(None, "f", '{"a":', index=0),
                build_call(None, "f", "1}", index=0),
                build_call("x", "f", '{"b": 2}', index=1),
            ],
            id="late and repeated name",
        ),
    ],
)
def test_stream_irregular_tool_call_deltas_give_both_calls(call_deltas):
    events = [*(build_chunk({"tool_calls": [delta]}) for delta in call_deltas), build_chunk({}, "tool_calls")]
    message = accumulate_stream(
        "messages", translate_stream(build_translation("messages", "chat", stream=True), events)
    )
    assert [(block["name"], block["input"]) for block in message["content"]] == [("f", {"a": 1}), ("f", {"b": 2})]


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_stream_sends_each_event_at_once_and_withholds_terminal_events(client, provider):
    translator = build_translation(client, provider, stream=True).create_stream_translator()
    *events, end_event = map(encode_event, BUILDERS[provider][1](TEXT_OUTPUTS[provider], END_REASONS[provider]))
    outputs = [translator.feed(event) for event in [*events, b": comment\n\n"]]
    assert all(outputs)
    assert all((b"Hello" in event) == (b"Hello" in output) for event, output in zip(events, outputs, strict=False))
    outputs.append(translator.feed(end_event))
    terminal_marker = {"chat": b"[DONE]", "messages": b"message_stop", "responses": b"response.completed"}[client]
    assert translator.is_ended
    assert terminal_marker not in b"".join(outputs)
    assert terminal_marker in translator.finish()
    assert translator.decoder.build_response().text == "Hello there"


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_stream_error_ends_with_client_error_event(client, provider):
    error = {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down"}}
    events = [*BUILDERS[provider][1](TEXT_OUTPUTS[provider], END_REASONS[provider])[:3], error]
    payloads = parse_events(translate_stream(build_translation(client, provider, stream=True), events))
    if client == "responses":
        assert payloads.pop()["response"]["error"] == {"code": "rate_limit_exceeded", "message": "Slow down"}
    assert payloads[-1]["error"].items() >= error["error"].items()


def test_stream_finish_reason_error_ends_with_client_error_event():
    events = build_chat_events(TEXT_OUTPUTS["chat"], "error")
    payloads = parse_events(translate_stream(build_translation("messages", "chat", stream=True), events))
    assert payloads[-1]["error"]["type"] == "api_error"


def test_context_overflow_has_form_that_clients_recognize():
    message = "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens."
    status, body = build_translation("messages", "chat").translate_error(400, {"error": {"message": message}})
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert body["error"]["message"] == f"prompt is too long: 9000 tokens > 8192 maximum. {message}"
    error = {"type": "invalid_request_error", "message": "prompt is too long: 9000 tokens > 8192 maximum"}
    status, body = build_translation("chat", "messages").translate_error(400, {"type": "error", "error": error})
    assert (status, body) == (400, {"error": error | {"code": "context_length_exceeded", "param": None}})


def test_error_overloaded_or_not_json_has_client_shape():
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    status, body = build_translation("chat", "messages").translate_error(529, error)
    assert (status, body["error"]["type"], body["error"]["code"]) == (503, "server_error", "overloaded_error")
    status, body = build_translation("messages", "chat").translate_error(502, b"Bad gateway")
    assert (status, body["type"], body["error"]["type"], body["error"]["message"]) == (
        502,
        "error",
        "api_error",
        "Bad gateway",
    )

"""The provider codecs: round trips, the official SDKs' types, and stream decoding."""

import json
from dataclasses import replace

import pytest
from anthropic.types import Message as AnthropicMessage, RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from support.strict_providers import consume_iterators, get_type_adapter
from tracelens.llm.anthropic_messages import AnthropicMessagesCodec, AnthropicTokenCountDecoder
from tracelens.llm.codec import decode_error_message, override_fields
from tracelens.llm.messages import (
    ChatRequest,
    ChatResponse,
    Choice,
    MediaPart,
    Message,
    OpaquePart,
    ReasoningPart,
    RequestParameters,
    StreamEvent,
    StreamEventKind,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.openai_chat import OpenAIChatCodec, OpenAIEmbeddingsDecoder
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.usage import Usage

CHAT = OpenAIChatCodec()
RESPONSES = OpenAIResponsesCodec()
MESSAGES = AnthropicMessagesCodec()
CODECS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
IMAGE_URL = "https://example.com/map.png"
TOOL_CALL = ToolCallPart("call_1", "get_weather", {"city": "Oslo"})
TOOL_RESULT = ToolResultPart("call_1", "4 °C")
PARAMETERS = RequestParameters("model-1", max_output_tokens=100, sampling={"top_p": 0.5})


def build_image_message(image_block):
    return Message("user", [TextPart("Weather here?"), OpaquePart(image_block["type"], image_block)])


REQUESTS = {
    "chat": ChatRequest(
        replace(PARAMETERS, choice_count=2),
        [
            Message.from_text("system", "Be brief."),
            build_image_message({"type": "image_url", "image_url": {"url": IMAGE_URL}}),
            Message("assistant", [TextPart("Checking."), TOOL_CALL]),
            Message("tool", [TOOL_RESULT]),
        ],
        tools=[{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}],
        response_schema=SCHEMA,
    ),
    "responses": ChatRequest(
        PARAMETERS,
        [
            build_image_message({"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"}),
            Message("assistant", [OpaquePart("reasoning", {"type": "reasoning", "id": "rs_1", "summary": []})]),
            Message.from_text("assistant", "Checking."),
            Message("assistant", [TOOL_CALL]),
            Message("tool", [TOOL_RESULT]),
        ],
        system=[TextPart("Be brief.")],
        tools=[{"type": "function", "name": "get_weather", "parameters": SCHEMA, "strict": True}],
        response_schema=SCHEMA,
    ),
    "messages": ChatRequest(
        replace(PARAMETERS, sampling={}),
        [
            build_image_message({"type": "image", "source": {"type": "url", "url": IMAGE_URL}}),
            Message("assistant", [ReasoningPart("Use the tool.", "signature"), TextPart("Checking."), TOOL_CALL]),
            Message("user", [ToolResultPart("call_1", [TextPart("4 °C")])]),
        ],
        system=[TextPart("Be brief."), TextPart("Use Celsius.")],
        tools=[{"name": "get_weather", "input_schema": SCHEMA}],
        response_schema=SCHEMA,
    ),
}
SDK_REQUEST_TYPES = {
    "chat": CompletionCreateParamsNonStreaming,
    "responses": ResponseCreateParamsNonStreaming,
    "messages": MessageCreateParamsNonStreaming,
}


def build_response(parts, finish_reason, usage, is_complete=True):
    return ChatResponse("id_1", "model-1", [Choice(Message("assistant", parts), finish_reason, is_complete)], usage)


TOOL_CALL_PARTS = [TextPart("Checking."), TOOL_CALL]
TOOL_CALL_RESPONSES = {
    "chat": build_response(TOOL_CALL_PARTS, "tool_calls", Usage(30, 7, 10)),
    "responses": build_response(TOOL_CALL_PARTS, "completed", Usage(30, 7, 10)),
    "messages": build_response(TOOL_CALL_PARTS, "tool_use", Usage(30, 7, 10), is_complete=False),
}
RESPONSE_CASES = [
    *TOOL_CALL_RESPONSES.items(),
    ("chat", build_response([TextPart("It is")], "length", Usage(30, 2, 10, 5), is_complete=False)),
    ("chat", build_response([TextPart("No.", is_refusal=True)], "stop", None, is_complete=False)),
    ("responses", build_response([TextPart("It is")], "max_output_tokens", None, is_complete=False)),
    ("messages", build_response([ReasoningPart("Easy.", "sig"), TextPart("4")], "end_turn", Usage(30, 7, 10, 5, 2))),
]
SDK_RESPONSE_TYPES = {"chat": ChatCompletion, "responses": Response, "messages": AnthropicMessage}


def build_chat_stream():
    def build_chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {"id": "id_1", "object": "chat.completion.chunk", "created": 1, "model": "model-1", "choices": [choice]}

    usage = CHAT.encode_response(TOOL_CALL_RESPONSES["chat"])["usage"]
    call_start = {"index": 0, "id": "call_1", "function": {"name": "get_weather", "arguments": '{"city":'}}
    return [
        build_chunk({"role": "assistant", "content": "Check"}),
        build_chunk({"content": "ing."}),
        build_chunk({"tool_calls": [call_start]}),
        build_chunk({"tool_calls": [{"index": 0, "function": {"arguments": '"Oslo"}'}}]}),
        build_chunk({}, "tool_calls"),
        build_chunk({}) | {"choices": [], "usage": usage},
    ]


def build_responses_stream():
    response = RESPONSES.encode_response(TOOL_CALL_RESPONSES["responses"])
    message_item, call_item = response["output"]
    text_delta = {"type": "response.output_text.delta", "item_id": "m", "content_index": 0, "logprobs": []}
    events = [
        {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}},
        text_delta | {"output_index": 0, "delta": "Checking."},
        {"type": "response.output_item.done", "output_index": 0, "item": message_item},
        {"type": "response.output_item.done", "output_index": 1, "item": call_item},
        {"type": "response.completed", "response": response},
    ]
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def build_messages_stream():
    message = MESSAGES.encode_response(build_response([], None, Usage(30, 1, 10)))
    tool_block = {"type": "tool_use", "id": "call_1", "name": "get_weather", "input": {}}
    arguments_delta = {"type": "input_json_delta", "partial_json": '{"city": "Oslo"}'}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Checking."}},
        {"type": "content_block_start", "index": 1, "content_block": tool_block},
        {"type": "content_block_delta", "index": 1, "delta": arguments_delta},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]


STREAMS = {"chat": build_chat_stream(), "responses": build_responses_stream(), "messages": build_messages_stream()}
SDK_EVENT_TYPES = {"chat": ChatCompletionChunk, "responses": ResponseStreamEvent, "messages": RawMessageStreamEvent}


def decode_stream(codec, payloads, parameters=PARAMETERS):
    decoder = codec.stream_decoder_type(parameters)
    events = [decoder.decode_event(json.dumps(payload).encode()) for payload in payloads]
    return decoder, events


@pytest.mark.parametrize("protocol", CODECS)
@pytest.mark.parametrize("stream", [False, True])
def test_request_encoded_then_decoded_is_unchanged(protocol, stream):
    codec = CODECS[protocol]
    request = replace(REQUESTS[protocol], parameters=replace(REQUESTS[protocol].parameters, stream=stream))
    assert codec.decode_request(codec.encode_request(request)) == request


@pytest.mark.parametrize("protocol", CODECS)
def test_request_encoded_matches_sdk_type(protocol):
    body = CODECS[protocol].encode_request(REQUESTS[protocol])
    validated_body = get_type_adapter(SDK_REQUEST_TYPES[protocol]).validate_python(body)
    assert consume_iterators(validated_body) == body  # validation drops any field that the SDK does not know


@pytest.mark.parametrize(("protocol", "response"), RESPONSE_CASES)
def test_response_encoded_then_decoded_is_unchanged(protocol, response):
    codec = CODECS[protocol]
    body = codec.encode_response(response)
    assert codec.has_response_message(body)
    assert codec.decode_response(body) == response


@pytest.mark.parametrize(("protocol", "response"), RESPONSE_CASES)
def test_response_serialized_by_sdk_decodes_unchanged(protocol, response):
    codec = CODECS[protocol]
    sdk_response = SDK_RESPONSE_TYPES[protocol].model_validate(codec.encode_response(response))
    assert not sdk_response.model_extra
    assert codec.decode_response(sdk_response.model_dump(mode="json")) == response


@pytest.mark.parametrize("protocol", CODECS)
def test_request_verbatim_message_is_sent_unchanged(protocol):
    message = {"role": "user", "name": "ada", "content": [{"type": "future_block"}]}
    body = CODECS[protocol].encode_request(ChatRequest(PARAMETERS, [Message.from_verbatim(message)]))
    assert body["input" if protocol == "responses" else "messages"] == [message]


def test_anthropic_request_system_messages_join_system_prompt():
    messages = [Message.from_verbatim({"role": "system", "content": "Second."}), Message.from_text("user", "Hi")]
    body = MESSAGES.encode_request(ChatRequest(RequestParameters("m"), messages, [TextPart("First.")]))
    assert body == {
        "model": "m",
        "system": "First.\n\nSecond.",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 4096,
    }


def test_chat_request_with_max_completion_tokens_omits_max_tokens():
    body = OpenAIChatCodec(use_max_completion_tokens=True).encode_request(ChatRequest(PARAMETERS, []))
    assert body["max_completion_tokens"] == 100
    assert "max_tokens" not in body


@pytest.mark.parametrize("codec", [CHAT, RESPONSES])
def test_encode_unsupported_part_raises(codec):
    parts = [MediaPart("image", IMAGE_URL)]
    with pytest.raises(ValueError, match="MediaPart"):
        codec.encode_response(build_response(parts, None, None))


@pytest.mark.parametrize(
    ("decoder", "body", "expected_tokens"),
    [
        (CHAT, {}, None),
        (CHAT, {"max_tokens": 5, "max_completion_tokens": 8, "n": 3}, 24),
        (CHAT, {"max_tokens": -1, "n": "3"}, None),
        (RESPONSES, {"max_output_tokens": 5, "max_tokens": 9, "n": 3}, 5),
        (MESSAGES, {"max_tokens": 5}, 5),
        (OpenAIEmbeddingsDecoder(), {"max_tokens": 5}, 0),
    ],
)
def test_parameters_output_limit_covers_all_choices(decoder, body, expected_tokens):
    assert decoder.decode_parameters(body).max_total_output_tokens == expected_tokens


def test_parameters_chat_stream_without_options_excludes_usage():
    assert not CHAT.decode_parameters({"stream": True}).include_stream_usage
    assert MESSAGES.decode_parameters({"stream": True}).include_stream_usage
    assert not AnthropicTokenCountDecoder().decode_parameters({"stream": True}).stream


def test_chat_usage_total_above_sum_bills_difference_as_output():
    response = CHAT.decode_response({"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 40}})
    assert response.usage == Usage(10, 30)
    assert response.reported_tokens == (10, 5)


def test_anthropic_usage_with_cache_counts_cached_tokens_as_input():
    counts = {"input_tokens": 3, "output_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 100}
    assert MESSAGES.decode_response({"usage": counts}).usage == Usage(123, 1, 20, 100)


@pytest.mark.parametrize("protocol", CODECS)
@pytest.mark.parametrize("value", [None, 1, "text", [None, {}], {"type": []}])
def test_decode_fields_of_wrong_type_does_not_raise(protocol, value):
    codec = CODECS[protocol]
    request_fields = codec.encode_request(REQUESTS[protocol])
    response_fields = codec.encode_response(TOOL_CALL_RESPONSES[protocol])
    assert codec.decode_request(dict.fromkeys(request_fields, value)).response_schema is None
    assert codec.decode_response(dict.fromkeys(response_fields, value)).usage is None


@pytest.mark.parametrize("protocol", CODECS)
def test_stream_of_sdk_events_builds_complete_response(protocol):
    for payload in STREAMS[protocol]:
        get_type_adapter(SDK_EVENT_TYPES[protocol]).validate_python(payload)
    decoder, events = decode_stream(CODECS[protocol], STREAMS[protocol])
    assert decoder.build_response() == TOOL_CALL_RESPONSES[protocol]
    assert decoder.has_final_usage
    assert {event.kind for event in events[:-1]} == {StreamEventKind.CONTENT}
    assert events[-1].kind is (StreamEventKind.USAGE if protocol == "chat" else StreamEventKind.END)
    assert decoder.control_event_pattern.search(json.dumps(STREAMS[protocol][-1]).encode())


@pytest.mark.parametrize("protocol", CODECS)
def test_stream_truncated_builds_partial_response(protocol):
    decoder, _ = decode_stream(CODECS[protocol], STREAMS[protocol][:3])
    assert decoder.build_response().text == "Checking."
    assert not decoder.is_finished
    assert not decoder.has_final_usage


@pytest.mark.parametrize(
    ("protocol", "payload"),
    [
        ("chat", {"error": {"message": "Overloaded"}}),
        ("chat", {"object": "error", "message": "Overloaded"}),
        ("chat", {"choices": [], "x_groq": {"error": "Overloaded"}}),
        ("responses", {"type": "error", "message": "Overloaded"}),
        ("responses", {"type": "response.failed", "response": {"error": {"message": "Overloaded"}}}),
        ("messages", {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
    ],
)
def test_stream_error_event_has_message(protocol, payload):
    expected_event = StreamEvent(StreamEventKind.ERROR, "Overloaded")
    data = json.dumps(payload).encode()
    decoder, events = decode_stream(CODECS[protocol], [payload])
    assert events == [expected_event]
    assert decoder.control_event_pattern.search(data)


def test_chat_stream_new_id_at_same_index_starts_new_tool_call():
    payloads = [
        {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": call_id, "function": {"name": "f"}}]}}]}
        for call_id in ("a", "b")
    ]
    decoder, _ = decode_stream(CHAT, payloads)
    assert [call.id for call in decoder.build_response().choices[0].message.tool_calls] == ["a", "b"]


def test_chat_stream_with_unfinished_choice_is_not_finished():
    payloads = [{"choices": [{"index": index, "finish_reason": "stop"}]} for index in (0, 1)]
    parameters = replace(PARAMETERS, choice_count=2)
    assert not decode_stream(CHAT, payloads[:1], parameters)[0].is_finished
    assert decode_stream(CHAT, payloads, parameters)[0].is_finished


def test_error_message_above_limit_is_truncated():
    assert decode_error_message({"error": "x" * 3000}) == "x" * 2000


def test_override_fields_other_fields_keep_their_bytes():
    raw_body = rb'{"model":"a","seed":1.50e1,"user":"\u00e9"}'
    assert override_fields(raw_body, {"model": "b"}) == raw_body.replace(b'"a"', b'"b"')


def test_override_fields_lone_surrogate_is_preserved():
    assert json.loads(override_fields(rb'{"model":"a","user":"\ud83d"}', {"model": "b"}))["user"] == "\ud83d"

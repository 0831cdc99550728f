"""Seeded properties of translation: round trips, streams split at any byte, and requests with any value anywhere."""

import json
import random
from contextlib import suppress

import pytest

from support.fuzzing import mutate_json
from support.strict_providers import (
    SIGNATURE,
    build_chat_events,
    build_chat_response,
    build_messages_events,
    build_messages_response,
)
from support.translation import (
    CODECS,
    DIRECTIONS,
    OPTIONS,
    SDK_RESPONSE_TYPES,
    accumulate_stream,
    build_translation,
    parse_events,
    translate_request,
    translate_stream,
)
from tracelens.llm.codec import UntranslatableError, UntranslatableResponseError
from tracelens.llm.json_values import as_dict, try_parse_json
from tracelens.llm.messages import (
    ChatRequest,
    MediaPart,
    Message,
    ReasoningPart,
    RequestParameters,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)
from tracelens.llm.settings import GenerationSettings, Tool
from tracelens.llm.translation.translator import create_translation

CASE_COUNT = 25
TEXT_FRAGMENTS = ["a", " ", "é", "😀", "\n\n", "\r\n", '"', "\\", "}", "data: [DONE]", "\u2028", '"error"']
MEDIA = [
    MediaPart("image", "data:image/png;base64,AAAA"),
    MediaPart("image", "https://example.com/a.png"),
    MediaPart("file", "data:application/pdf;base64,JVBE", "a.pdf"),
]


def generate_text(rng):
    return "x" + "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randrange(6)))


def generate_arguments(rng):
    return {generate_text(rng): rng.choice([generate_text(rng), 1, None, {"a": [{}]}]) for _ in range(rng.randrange(3))}


def generate_request(rng):
    """Return a neutral request that every protocol can express."""
    messages = [Message("user", [TextPart(generate_text(rng)), *rng.sample(MEDIA, rng.randrange(3))])]
    for turn in range(rng.randrange(3)):
        calls = [
            ToolCallPart(f"call_{turn}_{index}", "f", generate_arguments(rng)) for index in range(rng.randrange(3))
        ]
        results = [ToolResultPart(call.id, generate_text(rng)) for call in calls]
        messages.append(Message("assistant", [TextPart(generate_text(rng)), *calls]))
        messages.append(Message("user", [*results, TextPart(generate_text(rng))]))
    settings = GenerationSettings(
        tools=[Tool("f", generate_text(rng), {"type": "object", "properties": {}})],
        tool_choice=rng.choice(["auto", "none", "required"]),
        stop_sequences=[generate_text(rng) for _ in range(rng.randrange(2))],
    )
    parameters = RequestParameters(OPTIONS.model, rng.randrange(1, 9999), {"temperature": rng.random()})
    return ChatRequest(parameters, messages, [TextPart(generate_text(rng))], settings=settings)


def encode_client_request(client, request):
    if client != "responses":
        return CODECS[client].encode_request(request)
    items = []
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, MediaPart):
                fields = (
                    {"image_url": part.url}
                    if part.type == "image"
                    else {"file_data": part.url, "filename": part.filename}
                )
                items.append({"role": "user", "content": [{"type": f"input_{part.type}", **fields}]})
            else:
                items += CODECS[client].encode_request(
                    ChatRequest(request.parameters, [Message(message.role, [part])])
                )["input"]
    (tool,) = request.settings.tools
    return CODECS[client].encode_request(ChatRequest(request.parameters, [], request.system)) | {
        "input": items,
        "tools": [
            {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
        ],
        "tool_choice": request.settings.tool_choice,
    }


def generate_output(rng, provider):
    """Return a provider's response, its stream, and the neutral parts of both."""
    reasoning = generate_text(rng)
    text = generate_text(rng)
    calls = [(f"call_{index}", generate_arguments(rng)) for index in range(rng.randrange(4))]
    expected_parts = [reasoning, text, *calls]
    if provider == "chat":
        tool_calls = [
            {"id": call_id, "type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}
            for call_id, arguments in calls
        ]
        output = {"reasoning_content": reasoning, "content": text, "tool_calls": tool_calls}, "stop"
        return build_chat_response(*output), build_chat_events(*output), expected_parts
    blocks = [{"type": "thinking", "thinking": reasoning, "signature": SIGNATURE}, {"type": "text", "text": text}]
    blocks += [{"type": "tool_use", "id": call_id, "name": "f", "input": arguments} for call_id, arguments in calls]
    return build_messages_response(blocks, "end_turn"), build_messages_events(blocks, "end_turn"), expected_parts


def list_output_values(client, body):
    if client == "responses":
        messages = CODECS[client].decode_complete_request({"input": body["output"]}).messages
    else:
        messages = [CODECS[client].decode_complete_response(body).choices[0].message]
    parts = [part for message in messages for part in message.parts]
    return [part.text if isinstance(part, TextPart | ReasoningPart) else (part.id, part.arguments) for part in parts]


def mutate_body(body, rng):
    """Return `body` with random values replaced, as the gateway would parse it."""
    return as_dict(try_parse_json(json.dumps(mutate_json(body, rng, 0.03))))


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_request_through_client_protocol_equals_direct_encoding(client, provider):
    for seed in range(CASE_COUNT):
        request = generate_request(random.Random(seed))
        if client == "responses":
            request.settings = request.settings._replace(stop_sequences=[])
        body = translate_request(client, provider, **encode_client_request(client, request))
        assert body == CODECS[provider].encode_request(request), seed


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_output_whole_or_in_random_chunks_retains_its_parts(client, provider):
    for seed in range(CASE_COUNT):
        rng = random.Random(seed)
        response, events, expected_parts = generate_output(rng, provider)
        assert (
            list_output_values(client, build_translation(client, provider).translate_response(response))
            == expected_parts
        )
        stream = translate_stream(
            build_translation(client, provider, stream=True), events, rng.sample(range(10**4), 30)
        )
        assert list_output_values(client, accumulate_stream(client, stream)) == expected_parts, seed


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_stream_split_at_every_byte_gives_same_events(client, provider, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda byte_count: "0")
    monkeypatch.setattr("time.time", lambda: 1)
    _, events, _ = generate_output(random.Random(5), provider)
    whole_stream = translate_stream(build_translation(client, provider, stream=True), events)
    split_stream = translate_stream(build_translation(client, provider, stream=True), events, range(10**4))
    assert parse_events(split_stream) == parse_events(whole_stream)


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_wrong_value_in_request_raises_only_untranslatable_error(client, provider):
    rng = random.Random(0)
    rejection_count = 0
    for _ in range(CASE_COUNT * 8):
        body = mutate_body(encode_client_request(client, generate_request(rng)), rng)
        try:
            create_translation(CODECS[client], CODECS[provider], body, OPTIONS)
        except UntranslatableError as error:
            assert error.field.split(".")[0].split("[")[0] in {*body, "messages", "input"}
            rejection_count += 1
    assert rejection_count > CASE_COUNT * 2


@pytest.mark.parametrize(("client", "provider"), DIRECTIONS)
def test_wrong_value_in_output_raises_only_untranslatable_response_error(client, provider):
    rng = random.Random(0)
    for _ in range(CASE_COUNT * 4):
        response, events, _ = generate_output(rng, provider)
        with suppress(UntranslatableResponseError):
            SDK_RESPONSE_TYPES[client].model_validate(
                build_translation(client, provider).translate_response(mutate_body(response, rng))
            )
        with suppress(UntranslatableResponseError):
            assert parse_events(
                translate_stream(
                    build_translation(client, provider, stream=True), [mutate_body(event, rng) for event in events[:-1]]
                )
            )

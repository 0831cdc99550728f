"""Runs a translation without a gateway, and reads its streams with the official SDKs' accumulators."""

import json
from itertools import pairwise

import openai
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses._responses import ResponseStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support.mock_provider import encode_event
from support.strict_providers import check_chat_request, check_messages_request, get_type_adapter
from tracelens.llm.anthropic_messages import AnthropicMessagesCodec
from tracelens.llm.openai_chat import OpenAIChatCodec
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.sse import EventSplitter, get_event_data, split_events
from tracelens.llm.translation.adjustments import TranslationOptions
from tracelens.llm.translation.translator import create_translation

CODECS = {"chat": OpenAIChatCodec(), "responses": OpenAIResponsesCodec(), "messages": AnthropicMessagesCodec()}
DIRECTIONS = [("messages", "chat"), ("chat", "messages"), ("responses", "chat"), ("responses", "messages")]
SDK_RESPONSE_TYPES = {"chat": ChatCompletion, "responses": Response, "messages": Message}
SDK_EVENT_TYPES = {"chat": ChatCompletionChunk, "responses": ResponseStreamEvent, "messages": RawMessageStreamEvent}
USER_MESSAGE = {"role": "user", "content": "Hi"}
OPTIONS = TranslationOptions("claude-sonnet-4-5")


def build_translation(client, provider, options=OPTIONS, **fields):
    body = {"model": "alias", "input" if client == "responses" else "messages": [USER_MESSAGE]} | fields
    return create_translation(CODECS[client], CODECS[provider], body, options)


def translate_request(client, provider, options=OPTIONS, **fields):
    """Return the provider's request, after checking that the real API would accept it."""
    body = build_translation(client, provider, options, **fields).provider_body
    (check_chat_request if provider == "chat" else check_messages_request)(body)
    return body


def translate_stream(translation, provider_events, split_offsets=()):
    """Return the client's stream for `provider_events`, which arrive in chunks that end at `split_offsets`."""
    raw_stream = b"".join(map(encode_event, provider_events))
    offsets = sorted({0, len(raw_stream), *(offset % len(raw_stream) for offset in split_offsets)})
    splitter = EventSplitter()
    translator = translation.create_stream_translator()
    batches = [splitter.feed(raw_stream[start:end]) for start, end in pairwise(offsets)]
    return b"".join([translator.feed(batch) for batch in batches if batch]) + translator.finish()


def parse_events(stream):
    payloads = [json.loads(data) for data in map(get_event_data, split_events(stream)) if data not in (b"", b"[DONE]")]
    return [payload for payload in payloads if payload.get("type") != "ping"]


def accumulate_stream(client, stream):
    """Return the response that the official SDK builds from `stream`, each of whose events must match its type."""
    events = [get_type_adapter(SDK_EVENT_TYPES[client]).validate_python(payload) for payload in parse_events(stream)]
    accumulate = {"chat": _accumulate_chat, "responses": _accumulate_responses, "messages": _accumulate_messages}
    return accumulate[client](events).model_dump(mode="json", exclude_none=True, warnings=False)


def _accumulate_chat(events):
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(event)
    return state.current_completion_snapshot


def _accumulate_responses(events):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in events:
        state.handle_event(event)
    response = events[-1].response
    done_items = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done_items] == [item.id for item in response.output]
    for item in response.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == _get_item_text(item.model_dump())
    return response


def _get_item_text(item):
    blocks = item.get("content") or item.get("summary") or [item]
    return "".join(blocks[0].get(name) or "" for name in ("text", "refusal", "arguments", "input"))


def _accumulate_messages(events):
    boundaries = [
        (event.type, event.index) for event in events if event.type in ("content_block_start", "content_block_stop")
    ]
    expected_boundaries = [
        (f"content_block_{stage}", index) for index in range(len(boundaries) // 2) for stage in ("start", "stop")
    ]
    assert boundaries == expected_boundaries, "blocks must not overlap"
    snapshot = None
    json_buffers = {}
    for event in events:
        snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=json_buffers)
    return snapshot

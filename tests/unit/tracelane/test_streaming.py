"""The proxy's reading of a stream does not depend on where its chunks end."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings, strategies as st

from support.fuzzing import mutate_json
from support.mock_provider import CHAT_USAGE, build_chunk
from tracelane.proxy.streaming import PassthroughFilter
from tracelane.server.routes.inference import ENDPOINTS_BY_PATH
from tracelens.llm.sse import EventSplitter, get_event_data, split_events

TOOL_CALL_DELTA = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}
EVENTS_BY_PATH = {
    "/v1/chat/completions": [
        build_chunk({"content": "Hi", "tool_calls": [TOOL_CALL_DELTA]}),
        build_chunk({}, "stop"),
        build_chunk(usage=CHAT_USAGE),
    ],
    "/v1/messages": [
        {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 3}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "Hi"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ],
    "/v1/responses": [
        {"type": "response.output_text.delta", "delta": "Hi"},
        {"type": "response.output_item.done", "item": {"type": "function_call", "name": "f", "arguments": "{}"}},
        {"type": "response.completed", "response": {"usage": {"input_tokens": 3}, "output": [{"type": "message"}]}},
    ],
}


def split_at_offsets(stream, offsets):
    return [stream[start:end] for start, end in pairwise([0, *sorted(offsets), None])]


def inspect_stream(path, chunks):
    """Return the bytes that the proxy forwards for `chunks`, and the response that it decodes from them."""
    protocol_decoder = ENDPOINTS_BY_PATH[path].decoder
    stream_decoder = protocol_decoder.stream_decoder_type(protocol_decoder.decode_parameters({}))
    splitter = EventSplitter()
    event_filter = PassthroughFilter(stream_decoder, drop_usage_event=False)
    forwarded_bytes = b""
    for chunk in chunks:
        if not event_filter.is_ended:
            forwarded_bytes += event_filter.feed(splitter.feed(chunk))
    return forwarded_bytes + event_filter.finish(), event_filter.decoder.build_response()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(list(EVENTS_BY_PATH)), st.randoms(), st.sets(st.integers(1, 600)))
def test_mutated_stream_in_any_chunks_is_forwarded_and_decoded_identically(path, rng, offsets):
    events = [mutate_json(event, rng, 0.1) for event in EVENTS_BY_PATH[path]]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    forwarded_bytes, response = inspect_stream(path, [stream])
    assert forwarded_bytes == stream
    assert inspect_stream(path, split_at_offsets(stream, offsets)) == (forwarded_bytes, response)


@settings(max_examples=200, derandomize=True)
@given(
    st.lists(st.text("ab :\u2028", min_size=1).map(str.strip), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sets(st.integers(1, 80)),
)
def test_stream_in_any_chunks_splits_into_the_same_events(payloads, newline, offsets):
    stream = "".join(f"event: x{newline}data: {payload}{newline * 2}" for payload in payloads).encode()
    splitter = EventSplitter()
    events = []
    for chunk in split_at_offsets(stream, offsets):
        events += split_events(splitter.feed(chunk))
    assert [get_event_data(event).decode() for event in events] == payloads
    assert b"".join(events) in (stream, stream[:-1])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("separator", ["", "\ndata: "], ids=["one_line", "two_lines"])
def test_deferred_events_of_any_layout_are_decoded(newline, separator):
    event = f': comment\n\nevent: x\ndata:{{"choices":{separator}[{{"delta":{{"content":"a"}}}}]}}\n\n'
    _, response = inspect_stream("/v1/chat/completions", [event.replace("\n", newline).encode()] * 2)
    assert response.text == "aa"

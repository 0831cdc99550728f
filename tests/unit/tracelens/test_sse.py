"""The server-sent event splitter."""

from itertools import pairwise

import pytest
from hypothesis import given, settings, strategies as st

from tracelens.llm import sse
from tracelens.llm.sse import EventSplitter, EventTooLargeError, encode_event, get_event_data, split_events

LINE_ENDINGS = [b"\n", b"\r\n", b"\r"]

data_lines = st.text("adt: {}é😀\u2028", min_size=1, max_size=8).map(lambda text: f"<{text}>".encode())


def encode_stream(events, line_ending):
    """Return the stream of `events`, each a list of data lines, with a comment line in every event."""
    lines = []
    for event in events:
        lines += [b": comment", *(b"data: " + line for line in event), b""]
    return b"".join(line + line_ending for line in lines)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    events=st.lists(st.lists(data_lines, min_size=1, max_size=3), max_size=6),
    line_ending=st.sampled_from(LINE_ENDINGS),
    chunk_boundaries=st.sets(st.integers(1, 300)),
)
def test_splitter_any_chunking_preserves_bytes_and_event_data(events, line_ending, chunk_boundaries):
    stream = encode_stream(events, line_ending)
    splitter = EventSplitter()
    batches = [splitter.feed(stream[start:end]) for start, end in pairwise([0, *sorted(chunk_boundaries), None])]

    event_data = [get_event_data(event) for batch in batches for event in split_events(batch)]
    assert event_data == [b"\n".join(lines) for lines in events]
    # A chunk boundary inside the last CRLF leaves its LF in the buffer.
    assert stream.removeprefix(b"".join(batches)) in (b"", b"\n")
    assert splitter.finish() == b""


@pytest.mark.parametrize("line_ending", LINE_ENDINGS)
def test_splitter_unterminated_event_is_buffered(line_ending):
    splitter = EventSplitter()
    first_event = b"data: 1" + 2 * line_ending
    assert splitter.feed(first_event + b"data: 2") == first_event
    assert splitter.feed(b"3" + 2 * line_ending) == b"data: 23" + 2 * line_ending


def test_splitter_finish_with_unterminated_event_adds_terminator():
    splitter = EventSplitter()
    assert splitter.feed(b"data: [DONE]\n") == b""
    assert splitter.finish() == b"data: [DONE]\n\n"


def test_splitter_event_above_limit_raises(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 10)
    splitter = EventSplitter()
    splitter.feed(b"data: 1234")
    with pytest.raises(EventTooLargeError):
        splitter.feed(b"5")


@pytest.mark.parametrize(
    "events", [[], [b"data: 1\n\n", b"data: 2\n\n"], [b"data: 1\r\n\r\n", b"data: 2\n\n"], [b"data: 1\n\n", b"\nb\n\n"]]
)
def test_split_events_batch_returns_events_unchanged(events):
    assert split_events(b"".join(events)) == events


@pytest.mark.parametrize(
    ("event", "expected_data"),
    [(b": keep-alive\n\n", b""), (b"event: ping\ndata:{}\n\n", b"{}"), (b"data: a\r\ndata: b\r\n\r\n", b"a\nb")],
)
def test_get_event_data_other_fields_are_ignored(event, expected_data):
    assert get_event_data(event) == expected_data


def test_encode_event_with_type_adds_event_line():
    assert encode_event({"text": "a\nb"}) == b'data: {"text":"a\\nb"}\n\n'
    assert encode_event({}, "error") == b"event: error\ndata: {}\n\n"

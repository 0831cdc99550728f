"""A provider's event stream: read up to its first content, then relayed untouched or translated."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

import aiohttp

from tracelens.llm.codec import StreamDecoder, is_complete_event_data
from tracelens.llm.leading_events import classify_leading_event
from tracelens.llm.messages import CONTENT_EVENT, StreamEventKind
from tracelens.llm.provider_errors import may_report_error
from tracelens.llm.sse import EventSplitter, EventTooLargeError, get_event_data, split_events

MAX_STREAM_BYTES = 128 * 2**20

_MAX_PENDING_BYTES = 128 * 2**10
_LAST_DATA_LINE = re.compile(rb"\ndata:(.*)\n(?=\n)")


class EventFilter(Protocol):
    """Converts a provider's events to the client's, and decodes them for the call's record."""

    @property
    def decoder(self) -> StreamDecoder: ...

    @property
    def is_ended(self) -> bool:
        """Whether the provider's end or error event has been fed."""

    def feed(self, events: bytes, /) -> bytes:
        """Return the events that the client receives now, which are never the final ones."""

    def finish(self) -> bytes:
        """Return the final events, which the client receives only after the call is recorded."""


class PassthroughFilter:
    """The `EventFilter` of a stream that is not translated.

    Content events are forwarded undecoded, and decoded later in bulk, which costs far less than one at a time.
    """

    def __init__(self, decoder: StreamDecoder, drop_usage_event: bool) -> None:
        self.is_ended = False
        self._decoder = decoder
        self._drop_usage_event = drop_usage_event
        self._pending_events = bytearray()
        self._final_event = b""

    @property
    def decoder(self) -> StreamDecoder:
        self._decode_pending_events()
        return self._decoder

    def feed(self, events: bytes, /) -> bytes:
        if len(self._pending_events) < _MAX_PENDING_BYTES and not self._decoder.control_event_pattern.search(events):
            self._pending_events += events
            return events
        self._decode_pending_events()
        return self._decode_events(events)

    def finish(self) -> bytes:
        return self._final_event

    def _decode_pending_events(self) -> None:
        if self._pending_events:
            events = bytes(self._pending_events)
            self._pending_events.clear()
            for data in _list_event_data(events):
                self._decoder.decode_event(data)

    def _decode_events(self, events: bytes) -> bytes:
        forwarded_events = []
        for raw_event in split_events(events):
            event = self._decoder.decode_event(get_event_data(raw_event))
            if event is CONTENT_EVENT:
                forwarded_events.append(raw_event)
            elif event.kind is StreamEventKind.END or event.kind is StreamEventKind.ERROR:
                self._final_event = raw_event
                self.is_ended = True
                break
            elif not (event.kind is StreamEventKind.USAGE and self._drop_usage_event):
                forwarded_events.append(raw_event)
        return b"".join(forwarded_events)


class UpstreamStream:
    """Its coroutines raise one of `upstream.TRANSPORT_ERRORS` if the connection fails or a limit is exceeded."""

    def __init__(self, response: aiohttp.ClientResponse, event_filter: EventFilter) -> None:
        self.event_filter = event_filter
        self.byte_count = 0
        self._batches = self._iterate_batches(response)
        self._unfed_events = bytearray()
        self._last_events = b""

    async def read_leading_events(self) -> bytes | None:
        """Buffer the events up to the first content, and return the data of an error event that precedes it."""
        async for events in self._batches:
            self._unfed_events += events
            for data in filter(None, map(get_event_data, split_events(events))):
                kind = classify_leading_event(data)
                if kind is StreamEventKind.END:
                    raise aiohttp.ClientPayloadError("the stream ended before any content")
                if kind is not StreamEventKind.PREAMBLE:
                    return data if kind is StreamEventKind.ERROR else None
        raise aiohttp.ClientPayloadError("the stream ended before any content")

    async def relay(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        """Pass the client's events to `send`, except for the final ones."""
        event_filter = self.event_filter
        events = self._take_unfed_events()
        while events:
            self._last_events = events
            if client_events := event_filter.feed(events):
                await send(client_events)
            if event_filter.is_ended:
                return
            events = await anext(self._batches, b"")

    def find_error_data(self) -> bytes | None:
        """Return the data of the error event that ended the relayed stream, if one did."""
        events = self._last_events
        if not may_report_error(events):
            return None
        event_data = map(get_event_data, split_events(events))
        return next((data for data in event_data if classify_leading_event(data) is StreamEventKind.ERROR), None)

    def finish_decoding(self) -> StreamDecoder:
        """Return the decoder, after it has read the events that were received but never relayed."""
        decoder = self.event_filter.decoder
        for data in _list_event_data(self._take_unfed_events()):
            decoder.decode_event(data)
        return decoder

    def _take_unfed_events(self) -> bytes:
        events = bytes(self._unfed_events)
        self._unfed_events.clear()
        return events

    async def _iterate_batches(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        splitter = EventSplitter()
        while chunk := await response.content.readany():
            self.byte_count += len(chunk)
            if self.byte_count > MAX_STREAM_BYTES:
                raise EventTooLargeError(f"the stream exceeds the limit of {MAX_STREAM_BYTES // 2**20} MiB")
            if events := splitter.feed(chunk):
                yield events
        unterminated_event = splitter.finish()
        if unterminated_event and is_complete_event_data(get_event_data(unterminated_event)):
            yield unterminated_event


def _list_event_data(events: bytes) -> list[bytes]:
    """Return the data of each of `events` that has any, possibly with surrounding whitespace."""
    lines = b"\n" + events
    data_lines: list[bytes] = _LAST_DATA_LINE.findall(lines)
    if b"\r" not in events and len(data_lines) == lines.count(b"\ndata:"):
        return data_lines  # each event has one data line, so none has to be split and joined
    return list(filter(None, map(get_event_data, split_events(events))))

"""Splits a stream of server-sent events (SSE) without changing a byte."""

import re
from itertools import pairwise

MAX_EVENT_BYTES = 32 * 2**20

_EVENT_TERMINATOR = re.compile(rb"(?>\r\n|\n|\r){2}")
_MAX_TERMINATOR_BYTES = len(b"\r\n\r\n")


class EventTooLargeError(ValueError):
    pass


class EventSplitter:
    """Buffers the chunks of a stream, and releases only complete events."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes, each with its terminating blank line.

        Raise `EventTooLargeError` if an unterminated event exceeds `MAX_EVENT_BYTES`.
        """
        if not self._buffer and chunk.endswith(b"\n\n"):
            return chunk
        # A terminator can begin in the previous chunk.
        scan_start = max(len(self._buffer) - _MAX_TERMINATOR_BYTES + 1, 0)
        self._buffer += chunk
        end = max((match.end() for match in _EVENT_TERMINATOR.finditer(self._buffer, scan_start)), default=0)
        events = bytes(self._buffer[:end])
        del self._buffer[:end]
        if len(self._buffer) > MAX_EVENT_BYTES:
            raise EventTooLargeError("an event exceeds the limit of 32 MiB")
        return events

    def finish(self) -> bytes:
        """Return the buffered event with a terminator added, because some servers omit the last one."""
        event = bytes(self._buffer).rstrip()
        return event + b"\n\n" if event else b""


def split_events(events: bytes) -> list[bytes]:
    """Return the individual events of the batch `events`, each with its terminator."""
    if not events:
        return []
    if events.endswith(b"\n\n") and b"\r" not in events and b"\n\n\n" not in events:
        # Ten times as fast as the regular expression.
        return [event + b"\n\n" for event in events.split(b"\n\n")[:-1]]
    boundaries = [match.end() for match in _EVENT_TERMINATOR.finditer(events)][:-1]
    return [events[start:end] for start, end in pairwise([0, *boundaries, len(events)])]


def get_event_data(event: bytes) -> bytes:
    """Return the `data` lines of `event` joined by newlines. A comment or a keep-alive has none."""
    return b"\n".join([line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")])


def encode_event(payload: object, event_type: str | None = None) -> bytes:
    """Return an event whose data is `payload` as JSON."""
    import msgspec

    type_line = f"event: {event_type}\n".encode() if event_type else b""
    return b"%sdata: %s\n\n" % (type_line, msgspec.json.encode(payload))


def encode_typed_event(event_type: str, fields: dict[str, object]) -> bytes:
    """Return an event that has `event_type` as both its name and the `type` of its data."""
    return encode_event({"type": event_type, **fields}, event_type)

"""Turns the deltas of a provider's stream, which can interleave, into parts that follow one another."""

from collections import deque
from dataclasses import dataclass, field, replace

from tracelens.llm.codec import StreamEncoder, UntranslatableResponseError, encode_tool_arguments
from tracelens.llm.json_values import is_json_object
from tracelens.llm.messages import Part, ReasoningPart, TextPart, ToolCallPart
from tracelens.llm.translation.tools import ToolMapping, restore_arguments

type OutputPart = TextPart | ReasoningPart | ToolCallPart


@dataclass(slots=True)
class _PartBuffer:
    key: int | str
    part: OutputPart
    """Without its text or arguments until it is closed."""
    fragments: list[str] = field(default_factory=list)
    sent_count: int = 0
    is_open: bool = False
    is_closed: bool = False


class PartSequencer:
    """Streams the oldest unfinished part, and buffers the later ones until it is complete."""

    def __init__(self, encoder: StreamEncoder, tool_mapping: ToolMapping) -> None:
        self._encoder = encoder
        self._tool_mapping = tool_mapping
        self._queue: deque[_PartBuffer] = deque()
        self._calls: dict[int | str, _PartBuffer] = {}
        self.closed_parts: list[Part] = []

    def add_delta(self, key: int | str, delta: Part) -> bytes:
        """Return the events that can be sent after `delta`."""
        queue_length = len(self._queue)
        delta = check_output_part(delta)
        if isinstance(delta, ToolCallPart):
            self._add_call_delta(key, delta)
        elif delta.text or (isinstance(delta, ReasoningPart) and delta.signature):
            self._add_text_delta(key, delta)
        events = b""
        # Only a new part tests the oldest for completeness, which parses its arguments.
        if len(self._queue) > queue_length:
            while len(self._queue) > 1 and _is_complete(self._queue[0]):
                events += self._close_part(self._queue.popleft())
        return events + self._send_fragments(self._queue[0]) if self._queue else events

    def close_parts(self) -> bytes:
        """Return the events of every remaining part."""
        return b"".join([self._close_part(self._queue.popleft()) for _ in range(len(self._queue))])

    def _add_text_delta(self, key: int | str, delta: TextPart | ReasoningPart) -> None:
        if not (self._queue and self._queue[-1].key == key and _continues_part(delta, self._queue[-1].part)):
            self._queue.append(_PartBuffer(key, replace(delta, text="")))
        buffer = self._queue[-1]
        if delta.text:
            buffer.fragments.append(delta.text)
        if isinstance(delta, ReasoningPart) and isinstance(buffer.part, ReasoningPart):
            buffer.part.signature = delta.signature or buffer.part.signature

    def _add_call_delta(self, key: int | str, delta: ToolCallPart) -> None:
        fragment = encode_tool_arguments(delta) if delta.arguments else ""
        buffer = self._calls.get(key)
        if buffer is None:
            buffer = self._calls[key] = _PartBuffer(key, replace(delta, arguments=""))
            self._queue.append(buffer)
        elif buffer.is_closed and fragment.strip():
            raise UntranslatableResponseError("The provider continued a tool call after its arguments were complete.")
        elif not buffer.is_open and delta.name:
            buffer.part = replace(delta, arguments="")
        if fragment:
            buffer.fragments.append(fragment)

    def _open_part(self, buffer: _PartBuffer) -> bytes:
        if buffer.is_open:
            return b""
        buffer.is_open = True
        if isinstance(buffer.part, ToolCallPart):
            buffer.part = self._tool_mapping.restore_call(buffer.part)
        return self._encoder.start_part(buffer.part)

    def _send_fragments(self, buffer: _PartBuffer) -> bytes:
        if isinstance(buffer.part, ToolCallPart) and not buffer.part.name:
            return b""
        events = self._open_part(buffer)
        if buffer.sent_count < len(buffer.fragments) and not _is_freeform_call(buffer.part):
            events += self._encoder.add_fragment(buffer.part, "".join(buffer.fragments[buffer.sent_count :]))
            buffer.sent_count = len(buffer.fragments)
        return events

    def _close_part(self, buffer: _PartBuffer) -> bytes:
        events = self._open_part(buffer) + self._send_fragments(buffer)
        part = buffer.part
        text = "".join(buffer.fragments)
        if isinstance(part, ToolCallPart):
            part.arguments = restore_arguments(replace(part, arguments=text))
            if _is_freeform_call(part) or not text.strip():
                events += self._encoder.add_fragment(part, part.arguments)
        else:
            part.text = text
        buffer.is_closed = True
        self.closed_parts.append(part)
        return events + self._encoder.end_part(part)


def check_output_part(part: Part) -> OutputPart:
    """Return `part`, or raise `UntranslatableResponseError` unless every protocol can express it in a response."""
    if isinstance(part, (TextPart, ReasoningPart, ToolCallPart)):
        return part
    part_type = getattr(part, "type", "tool_result")
    raise UntranslatableResponseError(
        f"The provider sent output of the type {part_type[:100]!r}, which the client's protocol cannot express. "
        "Call this model in its provider's own protocol."
    )


def _continues_part(delta: TextPart | ReasoningPart, part: OutputPart) -> bool:
    if isinstance(delta, TextPart):
        return isinstance(part, TextPart) and part.is_refusal == delta.is_refusal
    return isinstance(part, ReasoningPart)


def _is_complete(buffer: _PartBuffer) -> bool:
    if not isinstance(buffer.part, ToolCallPart):
        return True
    return bool(buffer.part.name) and is_json_object(buffer.fragments)


def _is_freeform_call(part: OutputPart) -> bool:
    """Return whether `part` is a call whose input is known only when the JSON around it is complete."""
    return isinstance(part, ToolCallPart) and part.is_freeform

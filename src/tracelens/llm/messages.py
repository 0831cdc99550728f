"""Requests, responses and stream events, independent of any provider protocol.

Decoders do not validate. A role, id, name or finish reason keeps the JSON value that was sent, whatever its type.
A field marked as a detail is set only by the `decode_complete_*` methods, which translation uses.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Self, final

from tracelens.llm.json_values import JsonObject
from tracelens.llm.settings import DEFAULT_SETTINGS, GenerationSettings
from tracelens.llm.usage import Usage


@final
@dataclass(slots=True)
class TextPart:
    text: str
    is_refusal: bool = False
    cache_control: JsonObject | None = None
    """A detail: the prompt cache breakpoint after this part, in Anthropic's format."""


@final
@dataclass(slots=True)
class ReasoningPart:
    text: str | None
    signature: str | None = None
    """What the provider needs to accept the reasoning in a later request."""
    is_redacted: bool = False
    """A detail: whether `signature` is the encrypted reasoning itself."""


class ToolCallDetails(NamedTuple):
    namespace: str | None = None
    is_freeform: bool = False
    """Whether the arguments are any text, instead of JSON."""
    is_search: bool = False


@final
@dataclass(slots=True)
class ToolCallPart:
    id: str | None
    name: str | None
    arguments: Any
    """A dict if the arguments are a JSON object or its text, and otherwise the value that was sent."""
    cache_control: JsonObject | None = None
    details: ToolCallDetails | None = None

    @property
    def is_freeform(self) -> bool:
        return self.details is not None and self.details.is_freeform

    @property
    def is_search(self) -> bool:
        return self.details is not None and self.details.is_search


@final
@dataclass(slots=True)
class ToolResultPart:
    call_id: str | None
    content: str | list[Part] | None
    is_error: bool = False
    """A detail."""
    cache_control: JsonObject | None = None


@final
@dataclass(slots=True)
class MediaPart:
    """A detail: an image or a file, which is otherwise an `OpaquePart`."""

    type: Literal["image", "file"]
    url: str
    """An HTTP URL, or a data URL with the content."""
    filename: str | None = None
    resolution: str | None = None
    cache_control: JsonObject | None = None
    source: JsonObject | None = field(default=None, compare=False, repr=False)
    """The object that it was decoded from, to locate it in an error."""


@final
@dataclass(slots=True)
class OpaquePart:
    """Content without a type of its own here, such as audio or the result of a hosted tool."""

    type: str
    data: JsonObject
    """The whole part, in the format of the protocol that it was decoded from."""


type Part = TextPart | ReasoningPart | ToolCallPart | ToolResultPart | MediaPart | OpaquePart

type PartDelta = tuple[int | str, Part]
"""A key that identifies a part of a stream, and a fragment of that part's text or arguments."""


@dataclass(slots=True)
class Message:
    role: str | None
    parts: list[Part]
    verbatim: JsonObject | None = None
    """If set, an encoder sends this object in place of `parts`."""

    @classmethod
    def from_text(cls, role: str, text: str) -> Self:
        return cls(role, [TextPart(text)])

    @classmethod
    def from_verbatim(cls, message: JsonObject) -> Self:
        """Wrap a `message` that is already in the provider's format, such as one from an eval set."""
        return cls(message.get("role"), [], message)

    @property
    def text(self) -> str:
        """The text parts joined, without a refusal."""
        return "".join(part.text for part in self.parts if isinstance(part, TextPart) and not part.is_refusal)

    @property
    def refusal(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextPart) and part.is_refusal)

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if isinstance(part, ToolCallPart)]


@dataclass(slots=True)
class RequestParameters:
    """The fields of a request that can be read without decoding its messages."""

    model: str
    max_output_tokens: int | None = None
    """The limit for each choice, or None if the request sets none."""
    sampling: dict[str, float] = field(default_factory=dict)
    """`temperature`, `top_p` and the like, which have the same names in every protocol."""
    stream: bool = False
    background: bool = False
    choice_count: int = 1
    include_stream_usage: bool = True
    """False if the request is for a stream that will end without its token usage."""

    @property
    def max_total_output_tokens(self) -> int | None:
        return None if self.max_output_tokens is None else self.max_output_tokens * self.choice_count


@dataclass(slots=True)
class ChatRequest:
    parameters: RequestParameters
    messages: list[Message]
    system: list[Part] = field(default_factory=list)
    """Instructions given outside `messages`."""
    tools: list[JsonObject] | None = None
    """Tool definitions in the protocol's format, which is how a span stores them."""
    response_schema: JsonObject | None = None
    """The JSON Schema of a structured output."""
    settings: GenerationSettings = DEFAULT_SETTINGS
    """A detail."""


class FinishReason(Enum):
    END = auto()
    STOP_SEQUENCE = auto()
    TOOL_CALLS = auto()
    TOKEN_LIMIT = auto()
    FILTERED = auto()


@dataclass(slots=True)
class Choice:
    message: Message
    finish_reason: str | None = None
    """The protocol's own value, such as `stop` or `end_turn`."""
    is_complete: bool = True
    """False if a token limit, a filter, a refusal or a pause ended the output early."""
    provider_error: str | None = None
    """The error message, if the generation failed at the provider although the response has a success status."""
    stop_sequence: str | None = None
    """A detail: the sequence that ended the output, if the provider reports it."""


@dataclass(slots=True)
class ChatResponse:
    id: str = ""
    model: str = ""
    choices: list[Choice] = field(default_factory=list)
    usage: Usage | None = None
    reported_tokens: tuple[int | None, int | None] = field(default=(None, None), compare=False)
    """The input and output counts for a transcript: None if omitted, and without the corrections of `usage`."""

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].message.text

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def is_complete(self) -> bool:
        return self.choices[0].is_complete

    @property
    def provider_error(self) -> str | None:
        """The `provider_error` of the first choice that has one."""
        for choice in self.choices:
            if choice.provider_error:
                return choice.provider_error
        return None


class StreamEventKind(Enum):
    PREAMBLE = auto()
    """Opens a stream or keeps it alive before the first content."""
    CONTENT = auto()
    USAGE = auto()
    """Has token usage and no content."""
    END = auto()
    ERROR = auto()


@dataclass(frozen=True, slots=True)
class StreamEvent:
    """What one event means for the stream. Its content accumulates in the `StreamDecoder`."""

    kind: StreamEventKind
    error_message: str = ""


# Shared instances, so that decoding a stream allocates no event per chunk.
CONTENT_EVENT = StreamEvent(StreamEventKind.CONTENT)
USAGE_EVENT = StreamEvent(StreamEventKind.USAGE)
END_EVENT = StreamEvent(StreamEventKind.END)

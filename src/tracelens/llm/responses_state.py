"""The stateful part of the Responses API: the ids that a request refers to, and those that a response creates."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from tracelens.llm.codec import ProtocolDecoder
from tracelens.llm.json_values import JsonObject, as_dict, as_dict_list, as_str, try_parse_json
from tracelens.llm.messages import ChatRequest, ChatResponse, RequestParameters
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.sse import get_event_data, split_events

THREAD_FIELD = "thread.previous_message_id"

_EVENT_WITH_IDS = re.compile(rb'"response\.(?:created|output_item\.done|completed|incomplete|failed)"')
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":\s*(\d{1,15})')


class ReferenceKind(Enum):
    STORED = auto()
    """The provider loads the content from its storage."""
    ENCRYPTED = auto()
    """The request has the content, but only the provider account that encrypted it can read it."""
    INLINE = auto()
    """The request has the content, and the id only labels it."""


class ResourceReference(NamedTuple):
    id: str
    kind: ReferenceKind
    field: str
    """Its location in the request."""


class ResponsesCompactDecoder(ProtocolDecoder):
    """Its requests and responses have the shape of those of `/responses`, and are never streamed."""

    path = "/responses/compact"
    _codec = OpenAIResponsesCodec()

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        return self._codec.decode_request(body, parameters)

    def decode_response(self, body: JsonObject) -> ChatResponse:
        return self._codec.decode_response(body)


class ResponsesTokenCountDecoder(ResponsesCompactDecoder):
    path = "/responses/input_tokens"

    def decode_response(self, body: JsonObject) -> ChatResponse:
        """Return an empty response, because the counted tokens are not usage."""
        return ChatResponse()


class StoredResponseDecoder(ProtocolDecoder):
    """For a request that reads or changes what the provider has stored. No model runs, so nothing is decoded."""

    path = "/responses"

    def decode_parameters(self, body: JsonObject) -> RequestParameters:
        return RequestParameters("")

    def decode_request(self, body: JsonObject, parameters: RequestParameters | None = None) -> ChatRequest:
        return ChatRequest(RequestParameters(""), [])

    def decode_response(self, body: JsonObject) -> ChatResponse:
        return ChatResponse()


class ConversationDecoder(StoredResponseDecoder):
    path = "/conversations"


class ResponsesOutputObserver:
    """Collects the ids that a client receives in a response, and the position of its stream."""

    def __init__(self) -> None:
        self.resource_ids: set[str] = set()
        self.items_by_id: dict[str, JsonObject] = {}
        self._last_numbered_events = b""

    @property
    def next_sequence_number(self) -> int:
        numbers = _SEQUENCE_NUMBER.findall(self._last_numbered_events)
        return int(numbers[-1]) + 1 if numbers else 0

    def add_body(self, body: JsonObject) -> None:
        """Add the ids of a response, a conversation, an item or a list of items."""
        self._add_item(body)
        for item in as_dict_list(body.get("output") or body.get("data")):
            self._add_item(item)

    def add_events(self, events: bytes) -> None:
        if b'"sequence_number"' in events:
            self._last_numbered_events = events
        if not _EVENT_WITH_IDS.search(events):
            return
        for event in filter(_EVENT_WITH_IDS.search, split_events(events)):
            payload = as_dict(try_parse_json(get_event_data(event)))
            self.add_body(as_dict(payload.get("response") or payload.get("item")))

    def _add_item(self, item: JsonObject) -> None:
        if item_id := as_str(item.get("id")):
            self.resource_ids.add(item_id)
            self.items_by_id[item_id] = item
        if encrypted_content := as_str(item.get("encrypted_content")):
            self.resource_ids.add(encrypted_content)


def find_references(body: JsonObject) -> list[ResourceReference]:
    """Return the references in `body`: its previous response or conversation, then its items, last first."""
    comparison_id = as_dict(body.get("prompt_cache_options")).get("comparison_response_id")
    references = [
        ResourceReference(as_str(body.get("previous_response_id")), ReferenceKind.STORED, "previous_response_id"),
        ResourceReference(get_conversation_id(body), ReferenceKind.STORED, "conversation"),
        *_iterate_item_references("input", body.get("input")),
        *_iterate_item_references("items", body.get("items")),
        ResourceReference(as_str(comparison_id), ReferenceKind.INLINE, "prompt_cache_options.comparison_response_id"),
    ]
    return [reference for reference in references if reference.id]


def find_thread_references(body: JsonObject) -> list[ResourceReference]:
    """Return the reference of a Messages request that continues a thread, which Anthropic stores."""
    message_id = as_str(as_dict(body.get("thread")).get("previous_message_id"))
    return [ResourceReference(message_id, ReferenceKind.STORED, THREAD_FIELD)] if message_id else []


def get_conversation_id(body: JsonObject) -> str:
    conversation = body.get("conversation")
    return as_str(conversation) or as_str(as_dict(conversation).get("id"))


def _iterate_item_references(field: str, items: Any) -> Iterator[ResourceReference]:
    if not isinstance(items, list):
        return
    # `as_dict_list` would skip the start of a very long list, and every reference must be checked.
    for index in reversed(range(len(items))):
        item = as_dict(items[index])
        if encrypted_content := as_str(item.get("encrypted_content")):
            yield ResourceReference(encrypted_content, ReferenceKind.ENCRYPTED, f"{field}[{index}].encrypted_content")
        if item_id := as_str(item.get("id")):
            yield ResourceReference(item_id, _classify_item_id(item), f"{field}[{index}].id")


def _classify_item_id(item: JsonObject) -> ReferenceKind:
    if item.get("encrypted_content"):
        return ReferenceKind.ENCRYPTED
    # The type of an item reference is optional, and so is that of a message.
    is_reference = item.get("type") in ("item_reference", "reasoning") or not (item.get("type") or item.get("role"))
    has_reasoning_text = item.get("type") == "reasoning" and item.get("content")
    return ReferenceKind.STORED if is_reference and not has_reasoning_text else ReferenceKind.INLINE

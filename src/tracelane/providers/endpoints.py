"""The model APIs that the gateway proxies."""

from dataclasses import dataclass

from tracelane.providers.registry import ApiProtocol
from tracelens.llm.anthropic_messages import AnthropicMessagesCodec, AnthropicTokenCountDecoder
from tracelens.llm.codec import ProtocolDecoder
from tracelens.llm.openai_chat import OpenAIChatCodec, OpenAIEmbeddingsDecoder
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.responses_state import (
    ConversationDecoder,
    ResponsesCompactDecoder,
    ResponsesTokenCountDecoder,
    StoredResponseDecoder,
)


@dataclass(frozen=True, slots=True, eq=False)
class ApiEndpoint:
    decoder: ProtocolDecoder
    ledger_event_type: str
    protocol: ApiProtocol | None
    """None for an OpenAI-compatible route that is tried at any deployment."""
    translation_targets: tuple[ApiProtocol, ...] = ()
    """The other protocols with which a deployment can serve it."""
    operation: str = "chat"
    """The value of the span attribute `gen_ai.operation.name`."""
    is_free: bool = False


CHAT_COMPLETIONS = ApiEndpoint(OpenAIChatCodec(), "chat.completions.request", "chat", ("messages",))
EMBEDDINGS = ApiEndpoint(OpenAIEmbeddingsDecoder(), "embeddings.request", None, operation="embeddings")
MESSAGES = ApiEndpoint(AnthropicMessagesCodec(), "messages.request", "messages", ("chat",))
COUNT_TOKENS = ApiEndpoint(
    AnthropicTokenCountDecoder(), "messages.count_tokens.request", "messages", ("chat",), "count_tokens", is_free=True
)
RESPONSES = ApiEndpoint(OpenAIResponsesCodec(), "responses.request", "responses", ("chat", "messages"))
COMPACT = ApiEndpoint(ResponsesCompactDecoder(), "responses.compact.request", "responses")
INPUT_TOKENS = ApiEndpoint(
    ResponsesTokenCountDecoder(), "responses.input_tokens.request", "responses", operation="count_tokens", is_free=True
)
STORED_RESPONSE = ApiEndpoint(
    StoredResponseDecoder(), "responses.stored.request", "responses", operation="stored_response", is_free=True
)
CONVERSATION = ApiEndpoint(
    ConversationDecoder(), "conversations.request", "responses", operation="conversation", is_free=True
)

ENDPOINTS = (CHAT_COMPLETIONS, RESPONSES, EMBEDDINGS, MESSAGES, COUNT_TOKENS, COMPACT, INPUT_TOKENS)
"""Those that are a POST to a fixed path."""
GENERATION_ENDPOINTS: dict[ApiProtocol, ApiEndpoint] = {
    "chat": CHAT_COMPLETIONS,
    "responses": RESPONSES,
    "messages": MESSAGES,
}

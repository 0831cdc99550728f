"""The clients of chat models, over the OpenAI or the Anthropic protocol, and of embedding models."""

import math
import os
from functools import cached_property
from typing import Any, Literal, Protocol
from urllib.parse import urlsplit

from pydantic import Field

from tracelens.core.grader_identity import hash_model_settings
from tracelens.core.outages import PROVIDER_OUTAGE_STATUSES
from tracelens.core.record import Record
from tracelens.core.trial import InfraError
from tracelens.llm.anthropic_messages import ANTHROPIC_VERSION_HEADERS, AnthropicMessagesCodec
from tracelens.llm.codec import NO_FALLBACK_HEADER, Codec, decode_content
from tracelens.llm.hosts import COMPATIBLE_HOSTS
from tracelens.llm.json_values import JsonObject, as_dict
from tracelens.llm.messages import ChatRequest, ChatResponse, Message, RequestParameters
from tracelens.llm.openai_chat import OpenAIChatCodec, OpenAIEmbeddingsDecoder, is_max_tokens_rejection
from tracelens.support.errors import InputError
from tracelens.support.formatting import truncate_text
from tracelens.transport.config import AuthConfig, AuthScheme, HTTPAdapterConfig, RetryConfig
from tracelens.transport.errors import HTTPStatusError

_HOSTED_BASE_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
# A server without structured output usually names one of these in its error.
_SCHEMA_REJECTION_KEYWORDS = ("response_format", "json_schema", "output_config", "structured", "output format")


class ChatConfig(Record):
    model: str
    provider: Literal["openai", "anthropic"] = "openai"
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: float | None = None
    max_tokens: int | None = Field(default=None, gt=0)
    timeout: float = Field(default=120.0, gt=0)
    max_retries: int = Field(default=3, ge=0, le=20)


class EmbeddingConfig(Record):
    """A model behind an OpenAI-compatible embeddings endpoint."""

    model: str = "text-embedding-3-small"
    base_url: str | None = None
    api_key_env: str | None = None
    timeout: float = Field(default=120.0, gt=0)
    max_retries: int = Field(default=3, ge=0, le=20)


class Transport(Protocol):
    """Delivers an encoded request to a model."""

    display_url: str
    """Identifies the server in error messages."""

    async def request(self, body: Any) -> Any:
        """Return the parsed body of a successful response. Raise `HTTPStatusError` if the request is rejected."""

    async def close(self) -> None: ...


class ChatClient:
    def __init__(self, config: ChatConfig, transport: Transport | None = None) -> None:
        """Without `transport`, use HTTP, and raise `InputError` if a required API key is not in the environment."""
        self.config = config
        is_hosted = transport is not None or _is_hosted(config)
        self._codec = _create_codec(config, is_hosted)
        self._transport = transport or _create_http_transport(config, self._codec.path)
        self._supports_structured_output = True

    @cached_property
    def config_hash(self) -> str:
        return hash_model_settings(self.config)

    @cached_property
    def billing_provider(self) -> str | None:
        """The provider at the base URL. None for any other server, such as a proxy."""
        if _is_hosted(self.config):
            return self.config.provider
        url = urlsplit(_get_base_url(self.config))
        if (url.hostname or "").endswith(".azure.com"):
            return "azure"
        return next(
            (name for name, host in COMPATIBLE_HOSTS.items() if urlsplit(host.base_url).netloc == url.netloc), None
        )

    async def complete(
        self,
        system: str | None,
        messages: list[Message],
        schema: JsonObject | None = None,
        tools: list[JsonObject] | None = None,
    ) -> ChatResponse:
        """Return the model's response, which has at least one choice.

        Only a server with structured output enforces `schema`, so the prompt must also describe it. Raise
        `InfraError` for a failure of the provider, and `HTTPStatusError` if it rejects the request.
        """
        if not self._supports_structured_output:
            schema = None
        request = ChatRequest(self._build_parameters(), messages, decode_content(system), tools, response_schema=schema)
        try:
            body = await self._send_request(request)
        except TimeoutError as error:  # a failure of the provider, not of the agent
            raise InfraError(str(error)) from None
        except HTTPStatusError as error:
            if schema and _is_schema_rejection(error):
                self._supports_structured_output = False
                return await self.complete(system, messages, tools=tools)
            if error.status == 404:
                raise InfraError(f"{error}. Check the model's name and base_url") from None
            raise
        if not isinstance(body, dict) or not self._codec.has_response_message(body):
            raise InfraError(f"{self._transport.display_url} sent no chat response: {truncate_text(str(body), 200)}")
        response = self._codec.decode_response(body)
        if response.provider_error:
            error_message = truncate_text(response.provider_error, 200)
            raise InfraError(f"{self._transport.display_url} failed during its response: {error_message}")
        return response

    async def close(self) -> None:
        await self._transport.close()

    async def _send_request(self, request: ChatRequest) -> Any:
        """Send `request`, and resend it with `max_completion_tokens` if the model rejects `max_tokens`."""
        body = self._codec.encode_request(request)
        try:
            return await self._transport.request(body)
        except HTTPStatusError as error:
            has_openai_max_tokens = self.config.provider == "openai" and "max_tokens" in body
            if not has_openai_max_tokens or not is_max_tokens_rejection(error.status, str(error)):
                raise
        codec = OpenAIChatCodec(use_max_completion_tokens=True)
        response_body = await self._transport.request(codec.encode_request(request))
        self._codec = codec  # only after a success, because some servers name both fields in unrelated errors
        return response_body

    def _build_parameters(self) -> RequestParameters:
        config = self.config
        sampling = {} if config.temperature is None else {"temperature": config.temperature}
        return RequestParameters(config.model, config.max_tokens, sampling)


class EmbeddingClient:
    def __init__(self, config: EmbeddingConfig, transport: Transport | None = None) -> None:
        self.config_hash = hash_model_settings(config)
        self._model = config.model
        self._transport = transport or _create_http_transport(
            ChatConfig(**config.model_dump()), OpenAIEmbeddingsDecoder.path
        )

    async def embed_texts(self, texts: list[str]) -> list[list[float]]:
        """Return one nonzero vector for each text. Raise as `ChatClient.complete` does."""
        try:
            body = await self._transport.request({"model": self._model, "input": texts, "encoding_format": "float"})
        except TimeoutError as error:
            raise InfraError(str(error)) from None
        except HTTPStatusError as error:
            if error.status == 404:
                raise InfraError(f"{error}. Check the model's name and base_url") from None
            raise
        vectors = _decode_vectors(body, len(texts))
        if vectors is None:
            body_text = truncate_text(str(body), 200)
            raise InfraError(f"{self._transport.display_url} sent no valid embedding for each text: {body_text}")
        return vectors

    async def close(self) -> None:
        await self._transport.close()


class ClientPool:
    """Gives all graders with equal model settings one client, and so one connection pool."""

    def __init__(self, chat_transport: Transport | None = None, embedding_transport: Transport | None = None) -> None:
        self._chat_transport = chat_transport
        self._embedding_transport = embedding_transport
        self._chat_clients: dict[str, ChatClient] = {}
        self._embedding_clients: dict[str, EmbeddingClient] = {}

    def get_chat_client(self, config: ChatConfig) -> ChatClient:
        key = config.model_dump_json()
        if key not in self._chat_clients:
            self._chat_clients[key] = ChatClient(config, self._chat_transport)
        return self._chat_clients[key]

    def get_embedding_client(self, config: EmbeddingConfig) -> EmbeddingClient:
        key = config.model_dump_json()
        if key not in self._embedding_clients:
            self._embedding_clients[key] = EmbeddingClient(config, self._embedding_transport)
        return self._embedding_clients[key]


def _decode_vectors(body: Any, text_count: int) -> list[list[float]] | None:
    """Return the vectors in the order of the texts, or None unless all are nonzero, finite and of one length."""
    try:
        items = as_dict(body)["data"]
        vectors_by_index = {item.get("index", index): item["embedding"] for index, item in enumerate(items)}
        vectors = [vectors_by_index[index] for index in range(text_count)]
        is_valid = all(len(vector) == len(vectors[0]) and 0 < math.hypot(*vector) < math.inf for vector in vectors)
    except KeyError, TypeError, AttributeError:
        return None
    return vectors if is_valid else None


def _get_base_url(config: ChatConfig) -> str:
    variable = f"{config.provider.upper()}_BASE_URL"
    return config.base_url or os.environ.get(variable) or _HOSTED_BASE_URLS[config.provider]


def _is_hosted(config: ChatConfig) -> bool:
    return urlsplit(_get_base_url(config)).hostname == urlsplit(_HOSTED_BASE_URLS[config.provider]).hostname


def _create_codec(config: ChatConfig, is_hosted: bool) -> Codec:
    if config.provider == "anthropic":
        return AnthropicMessagesCodec()
    return OpenAIChatCodec(use_max_completion_tokens=is_hosted)


def _create_http_transport(config: ChatConfig, path: str) -> Transport:
    from tracelens.transport.client import JSONClient  # imports aiohttp

    base_url = _get_base_url(config)
    api_key = _read_api_key(config, _is_hosted(config))
    if config.provider == "anthropic":
        base_url = base_url.rstrip("/").removesuffix("/v1")
        endpoint = f"/v1{path}"
        auth = AuthConfig(scheme=AuthScheme.API_KEY, api_key_value=api_key)
        extra_headers = ANTHROPIC_VERSION_HEADERS
    else:
        endpoint = path
        auth = AuthConfig(scheme=AuthScheme.BEARER, token=api_key)
        extra_headers = {}
    http_config = HTTPAdapterConfig(
        base_url=base_url,
        endpoint=endpoint,
        timeout=config.timeout,
        auth=auth,
        retry=RetryConfig(max_retries=config.max_retries, retry_on_status_codes=sorted(PROVIDER_OUTAGE_STATUSES)),
        # A fallback would answer in the name of the model that the run records.
        extra_headers=extra_headers | {NO_FALLBACK_HEADER: "true"},
    )
    return JSONClient(http_config, is_model_provider=True)


def _read_api_key(config: ChatConfig, is_hosted: bool) -> str:
    """Return the API key. It may be empty for a self-hosted server, unless `config.api_key_env` is set."""
    variable = config.api_key_env or f"{config.provider.upper()}_API_KEY"
    api_key = os.environ.get(variable, "").strip()
    if not api_key and (config.api_key_env or is_hosted):
        raise InputError(f"Set {variable} to the API key for {config.model}.")
    return api_key


def _is_schema_rejection(error: HTTPStatusError) -> bool:
    message = str(error).lower()
    return any(keyword in message for keyword in _SCHEMA_REJECTION_KEYWORDS)

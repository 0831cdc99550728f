"""The providers that a config can name, with their default URLs and credentials."""

from dataclasses import dataclass
from typing import Literal

from tracelens.llm.hosts import COMPATIBLE_HOSTS

type ApiProtocol = Literal["chat", "responses", "messages"]
"""OpenAI's Chat Completions, OpenAI's Responses, or Anthropic's Messages."""

ALL_PROTOCOLS: tuple[ApiProtocol, ...] = ("chat", "responses", "messages")
_OPENAI_PROTOCOLS: tuple[ApiProtocol, ...] = ("chat", "responses")


@dataclass(frozen=True)
class ProviderSpec:
    base_url: str | None
    """The URL of its OpenAI-compatible API, or None if that differs for every account."""
    key_variable: str | None
    """The environment variable that contains its API key by default."""
    otel_name: str
    """The value of the span attribute `gen_ai.provider.name`."""
    price_list: str | None = None
    """Its provider id in `genai-prices`."""
    protocols: tuple[ApiProtocol, ...] = ("chat",)
    """Those that it serves at its own URL. A client of another protocol is translated."""
    messages_base_url: str | None = None
    """The URL of its Anthropic-compatible API, if that is not `base_url`."""
    prefixes: tuple[str, ...] = ()
    """The prefixes of model names that are routed to it without any config."""
    key_header: str = "Authorization"
    messages_key_header: str = "x-api-key"


_BEDROCK_URL = "https://bedrock-runtime.{region}.amazonaws.com"

PROVIDERS = {
    "openai": ProviderSpec(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        otel_name="openai",
        price_list="openai",
        protocols=_OPENAI_PROTOCOLS,
        prefixes=("gpt-", "chatgpt-", "o1", "o3", "o4", "text-embedding-"),
    ),
    "anthropic": ProviderSpec(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        otel_name="anthropic",
        price_list="anthropic",
        # Its chat API ignores fields that it lacks, and has no prompt caching.
        protocols=("messages",),
        prefixes=("claude-",),
    ),
    "azure": ProviderSpec(
        None,
        "AZURE_OPENAI_API_KEY",
        otel_name="azure.ai.openai",
        price_list="azure",
        protocols=_OPENAI_PROTOCOLS,
        key_header="api-key",
    ),
    "gemini": ProviderSpec(
        *COMPATIBLE_HOSTS["gemini"], otel_name="gcp.gemini", price_list="google", prefixes=("gemini-",)
    ),
    "bedrock": ProviderSpec(
        f"{_BEDROCK_URL}/openai/v1",
        "AWS_BEARER_TOKEN_BEDROCK",
        otel_name="aws.bedrock",
        price_list="aws",
        protocols=ALL_PROTOCOLS,
        messages_base_url=f"{_BEDROCK_URL}/anthropic/v1",
    ),
    "groq": ProviderSpec(*COMPATIBLE_HOSTS["groq"], otel_name="groq", price_list="groq", protocols=_OPENAI_PROTOCOLS),
    "mistral": ProviderSpec(
        *COMPATIBLE_HOSTS["mistral"],
        otel_name="mistral",
        price_list="mistral",
        protocols=_OPENAI_PROTOCOLS,
        prefixes=("mistral-", "ministral-", "codestral-", "magistral-", "devstral-"),
    ),
    "openrouter": ProviderSpec(
        *COMPATIBLE_HOSTS["openrouter"],
        otel_name="openrouter",
        price_list="openrouter",
        protocols=ALL_PROTOCOLS,
        messages_key_header="Authorization",
    ),
    "together": ProviderSpec(
        *COMPATIBLE_HOSTS["together"], otel_name="together", price_list="together", protocols=_OPENAI_PROTOCOLS
    ),
    "cerebras": ProviderSpec(*COMPATIBLE_HOSTS["cerebras"], otel_name="cerebras", price_list="cerebras"),
    "cohere": ProviderSpec(*COMPATIBLE_HOSTS["cohere"], otel_name="cohere", price_list="cohere"),
    "deepseek": ProviderSpec(
        *COMPATIBLE_HOSTS["deepseek"],
        otel_name="deepseek",
        price_list="deepseek",
        protocols=ALL_PROTOCOLS,
        messages_base_url="https://api.deepseek.com/anthropic/v1",
    ),
    "fireworks": ProviderSpec(
        *COMPATIBLE_HOSTS["fireworks"],
        otel_name="fireworks",
        price_list="fireworks",
        protocols=ALL_PROTOCOLS,
        messages_key_header="Authorization",
    ),
    "perplexity": ProviderSpec(
        *COMPATIBLE_HOSTS["perplexity"], otel_name="perplexity", price_list="perplexity", protocols=_OPENAI_PROTOCOLS
    ),
    "xai": ProviderSpec(*COMPATIBLE_HOSTS["xai"], otel_name="x_ai", price_list="x-ai", protocols=_OPENAI_PROTOCOLS),
    "ollama": ProviderSpec(*COMPATIBLE_HOSTS["ollama"], otel_name="ollama", protocols=ALL_PROTOCOLS),
    "compatible": ProviderSpec(None, None, otel_name="compatible"),
}


def find_provider_by_prefix(model: str) -> str | None:
    """Return the name of the provider whose model names start as `model` does, or None."""
    return next((name for name, provider in PROVIDERS.items() if model.startswith(provider.prefixes)), None)

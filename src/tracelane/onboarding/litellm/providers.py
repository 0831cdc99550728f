"""Maps a LiteLLM model string to one of the gateway's providers."""

import re
from dataclasses import dataclass

from tracelane.onboarding.litellm.variables import UntranslatableError
from tracelane.providers.registry import PROVIDERS, find_provider_by_prefix


@dataclass(frozen=True)
class ProviderMapping:
    provider: str
    api_key_variable: str | None = None
    """LiteLLM's default variable, if it differs from the gateway's."""
    base_url: str | None = None
    base_url_variable: str | None = None
    base_url_suffix: str = ""
    """The path that LiteLLM appends to a configured `api_base`."""
    warning: str | None = None


_BEDROCK_MAPPING = ProviderMapping(
    "bedrock",
    warning="Bedrock needs an API key in AWS_BEARER_TOKEN_BEDROCK, and a model that its compatible APIs serve",
)
_FALLBACK_MAPPING = ProviderMapping("compatible", warning="its api_base is assumed to be an OpenAI-compatible API")
# Azure serves Claude with Anthropic's own API, under this path.
_AZURE_CLAUDE_MAPPING = ProviderMapping(
    "anthropic", "AZURE_API_KEY", base_url_variable="AZURE_API_BASE", base_url_suffix="/anthropic"
)
_MAPPINGS_BY_PREFIX = {name: ProviderMapping(name) for name in PROVIDERS} | {
    "azure": ProviderMapping("azure", "AZURE_API_KEY", base_url_variable="AZURE_API_BASE"),
    "bedrock": _BEDROCK_MAPPING,
    "bedrock_converse": _BEDROCK_MAPPING,
    "cohere_chat": ProviderMapping("cohere"),
    "fireworks_ai": ProviderMapping("fireworks", "FIREWORKS_AI_API_KEY"),
    "ollama_chat": ProviderMapping("ollama"),
    "perplexity": ProviderMapping("perplexity", "PERPLEXITYAI_API_KEY"),
    "together_ai": ProviderMapping("together", "TOGETHERAI_API_KEY"),
    "deepinfra": ProviderMapping("compatible", "DEEPINFRA_API_KEY", "https://api.deepinfra.com/v1/openai"),
    "nvidia_nim": ProviderMapping("compatible", "NVIDIA_NIM_API_KEY", "https://integrate.api.nvidia.com/v1"),
    "huggingface": ProviderMapping("compatible", base_url_suffix="/v1", warning=_FALLBACK_MAPPING.warning),
    "hosted_vllm": ProviderMapping("compatible", base_url_variable="HOSTED_VLLM_API_BASE"),
    "litellm_proxy": ProviderMapping("compatible", "LITELLM_PROXY_API_KEY", base_url_variable="LITELLM_PROXY_API_BASE"),
    "lm_studio": ProviderMapping("compatible", base_url_variable="LM_STUDIO_API_BASE"),
}
# Providers with none of the gateway's protocols, or without API keys.
_INCOMPATIBLE_PREFIXES = ("vertex_ai", "sagemaker", "replicate", "watsonx", "triton", "text-completion", "azure_text")
# These prefixes select a code path in LiteLLM, and are not part of the provider's model name.
_CODE_PATH_PREFIX_PATTERN = re.compile(r"^(responses|o_series|gpt5_series|converse|invoke)/")


def resolve_provider(model: str, custom_provider: str | None, has_base_url: bool) -> tuple[ProviderMapping, str]:
    """Return the mapping for `model` and the provider's name for that model, or raise `UntranslatableError`."""
    prefix, upstream_model = _split_model(model, custom_provider)
    if prefix == "azure_ai" and upstream_model.startswith("claude"):
        return _AZURE_CLAUDE_MAPPING, upstream_model
    if mapping := _MAPPINGS_BY_PREFIX.get(prefix):
        return mapping, _CODE_PATH_PREFIX_PATTERN.sub("", upstream_model)
    if has_base_url and not prefix.startswith(_INCOMPATIBLE_PREFIXES):
        return _FALLBACK_MAPPING, upstream_model
    if model == "*":
        raise UntranslatableError("it needs no entry, since the gateway routes any provider/model that it knows")
    raise UntranslatableError(
        f"the gateway has no provider for {prefix or model!r}. "
        "If it has an OpenAI- or Anthropic-compatible API, add it with provider: compatible"
    )


def _split_model(model: str, custom_provider: str | None) -> tuple[str, str]:
    """Return LiteLLM's provider prefix, which is empty if it cannot be inferred, and `model` without it."""
    prefix, separator, unprefixed_model = model.partition("/")
    if custom_provider and prefix != custom_provider:
        return custom_provider, model
    if not separator:
        return find_provider_by_prefix(model.removeprefix("ft:")) or "", model
    return prefix, unprefixed_model

"""Reads the model, usage, session and user of a span, under the names that each instrumentor gives them."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any, NamedTuple

# Alternative names of one value, in order of precedence.
MODEL_ATTRIBUTES = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
SESSION_ATTRIBUTES = (
    "gen_ai.conversation.id",
    "session.id",
    "langfuse.session.id",
    "traceloop.association.properties.session_id",
    "ai.telemetry.metadata.sessionId",
    "langsmith.metadata.session_id",
    "gcp.vertex.agent.session_id",
)
USER_ATTRIBUTES = (
    "user.id",
    "enduser.id",
    "langfuse.user.id",
    "traceloop.association.properties.user_id",
    "ai.telemetry.metadata.userId",
    "langsmith.metadata.user_id",
    "gen_ai.request.user",
    "gen_ai.user",
    "llm.user",
    "enduser.pseudo.id",
)
TOOL_ARGUMENT_ATTRIBUTES = ("gen_ai.tool.call.arguments", "input.value", "ai.toolCall.args", "traceloop.entity.input")
TOOL_RESULT_ATTRIBUTES = ("gen_ai.tool.call.result", "output.value", "ai.toolCall.result", "traceloop.entity.output")

_BILLED_MODEL_ATTRIBUTES = ("gen_ai.response.model", "llm.response.model_name", *MODEL_ATTRIBUTES)
_PROVIDER_ATTRIBUTES = ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system")
_COST_ATTRIBUTES = ("gen_ai.usage.cost", "llm.cost.total")
_SERVICE_TIER_ATTRIBUTES = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")
_INPUT_TOKEN_ATTRIBUTES = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT_TOKEN_ATTRIBUTES = (
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
)
_CACHE_READ_TOKEN_ATTRIBUTES = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_input_tokens",
    "llm.token_count.prompt_details.cache_read",
    "ai.usage.inputTokenDetails.cacheReadTokens",
    "ai.usage.cachedInputTokens",
)
_CACHE_WRITE_TOKEN_ATTRIBUTES = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "llm.token_count.prompt_details.cache_write",
    "ai.usage.inputTokenDetails.cacheWriteTokens",
)
# The GenAI conventions' current name of a provider, by an earlier name or that of another convention.
_PROVIDER_NAMES = {
    "mistral_ai": "mistral",
    "mistralai": "mistral",
    "xai": "x_ai",
    "azure": "azure.ai.openai",
    "az.ai.openai": "azure.ai.openai",
    "az.ai.inference": "azure.ai.inference",
    "aws": "aws.bedrock",
    "amazon-bedrock": "aws.bedrock",
    "google": "gcp.gen_ai",
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "vertexai": "gcp.vertex_ai",
}
_MAX_TOKEN_COUNT_DIGITS = 10
_MAX_NAME_LENGTH = 256


class SpanUsage(NamedTuple):
    """The values that determine the price of a model call. `input_tokens` includes the cached tokens."""

    provider: str | None
    model: str
    service_tier: str | None
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


def get_first_attribute(attributes: Mapping[str, Any], names: Iterable[str]) -> Any:
    for name in names:
        if name in attributes:
            return attributes[name]
    return None


def get_text_attribute(attributes: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Return the first nonempty attribute among `names`, as text."""
    for name in names:
        if name in attributes and attributes[name] not in (None, ""):
            return str(attributes[name])
    return None


def get_token_counts(attributes: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Return the input and output token counts. A missing or malformed count is None."""
    input_tokens = _parse_token_count(attributes, _INPUT_TOKEN_ATTRIBUTES)
    output_tokens = _parse_token_count(attributes, _OUTPUT_TOKEN_ATTRIBUTES)
    return input_tokens, output_tokens


def get_span_usage(attributes: Mapping[str, Any]) -> SpanUsage | None:
    """Return the usage of a model call, or None if it has no model or no token count."""
    model = get_text_attribute(attributes, _BILLED_MODEL_ATTRIBUTES)
    input_tokens, output_tokens = get_token_counts(attributes)
    if model is None or (input_tokens is None and output_tokens is None):
        return None
    input_tokens = input_tokens or 0
    cache_read_tokens = _parse_token_count(attributes, _CACHE_READ_TOKEN_ATTRIBUTES) or 0
    cache_write_tokens = _parse_token_count(attributes, _CACHE_WRITE_TOKEN_ATTRIBUTES) or 0
    if cache_read_tokens + cache_write_tokens > input_tokens:  # the instrumentor counted only the uncached input
        input_tokens += cache_read_tokens + cache_write_tokens
    service_tier = get_text_attribute(attributes, _SERVICE_TIER_ATTRIBUTES)
    return SpanUsage(
        _get_provider_name(attributes),
        model[:_MAX_NAME_LENGTH],
        service_tier and service_tier[:_MAX_NAME_LENGTH],
        input_tokens,
        output_tokens or 0,
        cache_read_tokens,
        cache_write_tokens,
    )


def get_stated_cost_usd(attributes: Mapping[str, Any]) -> float | None:
    """Return the cost that a span states. It is None for 0, which instrumentors report for an unknown price."""
    cost = get_first_attribute(attributes, _COST_ATTRIBUTES)
    return float(cost) if type(cost) in (int, float) and 0 < cost < inf else None


def _get_provider_name(attributes: Mapping[str, Any]) -> str | None:
    name = get_text_attribute(attributes, _PROVIDER_ATTRIBUTES)
    if name is None:
        return None
    name = name[:_MAX_NAME_LENGTH].lower()
    if "ai.operationId" in attributes:  # the Vercel AI SDK appends the API, as in `openai.responses`
        name = name.partition(".")[0]
    return _PROVIDER_NAMES.get(name, name)


def _parse_token_count(attributes: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    value = get_first_attribute(attributes, names)
    if value is None or (type(value) is int and 0 <= value < 10**_MAX_TOKEN_COUNT_DIGITS):
        return value
    digits = str(value)
    return int(digits) if digits.isdecimal() and len(digits) <= _MAX_TOKEN_COUNT_DIGITS else None

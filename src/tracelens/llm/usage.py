"""Billable usage, and its representation in each protocol."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tracelens.llm.json_values import JsonObject, as_count, as_dict, as_dict_list, as_str

type UsageProtocol = Literal["chat", "responses", "messages"]

_XAI_TICKS_PER_USD = 10**10
_MAX_REPORTED_COST_USD = 10**6
_MAX_TIER_LENGTH = 32
# Maps the keys of `prompt_tokens_details` and `completion_tokens_details` to units of `genai-prices`.
_INPUT_DETAIL_UNITS = {
    "audio_tokens": "input_audio_tokens",
    "image_tokens": "input_image_tokens",
    "video_tokens": "input_video_tokens",
}
_OUTPUT_DETAIL_UNITS = {"audio_tokens": "output_audio_tokens", "image_tokens": "output_image_tokens"}


@dataclass(slots=True)
class Usage:
    """Billable counts, which mean the same for every provider."""

    input_tokens: int = 0
    """Includes `cache_read_tokens` and `cache_write_tokens`."""
    output_tokens: int = 0
    """Includes `reasoning_tokens`."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    """Includes `cache_write_1h_tokens`."""
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0
    other_units: dict[str, int] = field(default_factory=dict)
    """Nonzero counts by their name in `genai-prices`, such as `input_audio_tokens` or `web_searches`."""
    tier: str | None = None
    """The service tier, or `fast` for Anthropic's fast mode."""
    reported_cost_usd: float | None = None
    """The cost according to the provider."""
    iterations: tuple[Usage, ...] = ()
    """The inferences that the provider billed separately for one call. The counts above are their sums."""
    model: str | None = None
    """The model of an iteration, if the provider names it."""
    source: tuple[UsageProtocol, JsonObject] | None = field(default=None, compare=False, repr=False)
    """The protocol and the `usage` object that this was decoded from."""


def decode_tier(fields: JsonObject) -> str | None:
    """Return the tier that a request, a response or a usage object names."""
    tier = as_str(fields.get("service_tier"))[:_MAX_TIER_LENGTH] or None
    if fields.get("speed") == "fast" and tier in (None, "auto", "standard", "standard_only"):
        return "fast"
    return tier


def decode_chat_usage(body: JsonObject) -> Usage | None:
    counts = as_dict(body.get("usage"))
    if "prompt_tokens" not in counts:
        return None
    input_tokens = as_count(counts["prompt_tokens"])
    # Gemini and xAI omit reasoning from completion_tokens, but bill it and count it in total_tokens.
    output_tokens = max(as_count(counts.get("completion_tokens")), as_count(counts.get("total_tokens")) - input_tokens)
    usage = Usage(input_tokens, output_tokens, source=("chat", counts))
    _add_token_details(usage, counts.get("prompt_tokens_details"), counts.get("completion_tokens_details"))
    if not usage.cache_read_tokens:  # DeepSeek's name, then Together's
        usage.cache_read_tokens = as_count(counts.get("prompt_cache_hit_tokens") or counts.get("cached_tokens"))
    usage.tier = decode_tier(body) or decode_tier(counts)
    usage.reported_cost_usd = _decode_reported_cost(counts)
    return usage


def encode_chat_usage(usage: Usage) -> JsonObject:
    input_details = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": input_details,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def decode_responses_usage(body: JsonObject) -> Usage | None:
    counts = as_dict(body.get("usage"))
    if "input_tokens" not in counts:
        return None
    usage = Usage(as_count(counts["input_tokens"]), as_count(counts.get("output_tokens")), source=("responses", counts))
    _add_token_details(usage, counts.get("input_tokens_details"), counts.get("output_tokens_details"))
    for item in as_dict_list(body.get("output")):
        if unit := _get_hosted_tool_unit(item):
            usage.other_units[unit] = usage.other_units.get(unit, 0) + 1
    usage.tier = decode_tier(body)
    usage.reported_cost_usd = _decode_reported_cost(counts)
    return usage


def encode_responses_usage(usage: Usage) -> JsonObject:
    input_details = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": input_details,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def decode_messages_usage(body: JsonObject) -> Usage | None:
    counts = as_dict(body.get("usage"))
    if "input_tokens" not in counts:
        return None
    usage = _decode_messages_counts(counts)
    usage.source = ("messages", counts)
    usage.tier = decode_tier(counts)
    if search_count := as_count(as_dict(counts.get("server_tool_use")).get("web_search_requests")):
        usage.other_units["web_searches"] = search_count
    if "iterations" in counts:
        usage = _add_iterations(usage, as_dict_list(counts["iterations"]))
    usage.reported_cost_usd = _decode_reported_cost(counts)
    return usage


def encode_messages_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0),
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.cache_write_tokens - usage.cache_write_1h_tokens,
            "ephemeral_1h_input_tokens": usage.cache_write_1h_tokens,
        },
    }


def _add_token_details(usage: Usage, input_details: Any, output_details: Any) -> None:
    if isinstance(input_details, dict):
        usage.cache_read_tokens = as_count(input_details.get("cached_tokens"))
        usage.cache_write_tokens = as_count(input_details.get("cache_write_tokens"))
        _add_modality_counts(usage, input_details, _INPUT_DETAIL_UNITS)
    if isinstance(output_details, dict):
        usage.reasoning_tokens = as_count(output_details.get("reasoning_tokens"))
        _add_modality_counts(usage, output_details, _OUTPUT_DETAIL_UNITS)


def _add_modality_counts(usage: Usage, details: JsonObject, units_by_key: dict[str, str]) -> None:
    for key, unit in units_by_key.items():
        if details.get(key) and (token_count := as_count(details[key])):
            usage.other_units[unit] = token_count


def _get_hosted_tool_unit(item: JsonObject) -> str | None:
    """Return the unit in which an output item of the Responses API is billed, besides its tokens."""
    match item.get("type"):
        case "web_search_call" if as_dict(item.get("action")).get("type") not in ("open_page", "find_in_page"):
            return "web_searches"
        case "file_search_call":
            return "storage_searches"
        case "image_generation_call":
            return "generated_images"
        case "code_interpreter_call":
            return "code_executions"
    return None


def _decode_reported_cost(counts: JsonObject) -> float | None:
    if "cost_in_usd_ticks" in counts:
        return _as_usd(counts["cost_in_usd_ticks"], _XAI_TICKS_PER_USD)
    if "cost" not in counts:
        return None
    if isinstance(counts["cost"], dict):  # Perplexity
        return _as_usd(counts["cost"].get("total_cost"))
    cost_usd = _as_usd(counts["cost"])
    if cost_usd is None or not counts.get("is_byok"):
        return cost_usd
    # With the operator's own upstream key, OpenRouter's `cost` is only its fee.
    upstream_cost_usd = _as_usd(as_dict(counts.get("cost_details")).get("upstream_inference_cost"))
    return None if upstream_cost_usd is None else cost_usd + upstream_cost_usd


def _as_usd(amount: Any, units_per_usd: int = 1) -> float | None:
    is_valid = type(amount) in (int, float) and 0 <= amount <= _MAX_REPORTED_COST_USD * units_per_usd
    return amount / units_per_usd if is_valid else None


def _decode_messages_counts(counts: JsonObject) -> Usage:
    cache_read_tokens = as_count(counts.get("cache_read_input_tokens"))
    cache_write_tokens = as_count(counts.get("cache_creation_input_tokens"))
    cache_write_1h_tokens = as_count(as_dict(counts.get("cache_creation")).get("ephemeral_1h_input_tokens"))
    # Unlike OpenAI's count, Anthropic's `input_tokens` excludes cache reads and writes.
    input_tokens = as_count(counts.get("input_tokens")) + cache_read_tokens + cache_write_tokens
    return Usage(
        input_tokens,
        as_count(counts.get("output_tokens")),
        cache_read_tokens,
        cache_write_tokens,
        min(cache_write_1h_tokens, cache_write_tokens),
        as_count(as_dict(counts.get("output_tokens_details")).get("thinking_tokens")),
    )


def _add_iterations(usage: Usage, entries: list[JsonObject]) -> Usage:
    """Return `usage` plus what Anthropic's top-level counts omit: compactions, advisors and models that declined."""
    fallback_entry = next((entry for entry in entries if entry.get("type") == "fallback_message"), None)
    if fallback_entry:
        usage.model = as_str(fallback_entry.get("model")) or None
    iterations = [usage]
    for entry in entries:
        is_declined = fallback_entry is not None and entry.get("model") != usage.model
        if entry is fallback_entry or (entry.get("type") == "message" and not is_declined):
            continue
        iteration = _decode_messages_counts(entry)
        iteration.model = as_str(entry.get("model")) or None
        iteration.tier = None if entry.get("type") == "advisor_message" else usage.tier
        iterations.append(iteration)
    if len(iterations) == 1:
        return usage
    return Usage(
        sum(iteration.input_tokens for iteration in iterations),
        sum(iteration.output_tokens for iteration in iterations),
        sum(iteration.cache_read_tokens for iteration in iterations),
        sum(iteration.cache_write_tokens for iteration in iterations),
        sum(iteration.cache_write_1h_tokens for iteration in iterations),
        usage.reasoning_tokens,
        usage.other_units,
        usage.tier,
        iterations=tuple(iterations),
    )

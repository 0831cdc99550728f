"""The prices and the usage mappings of `genai-prices`, resolved once and cached.

The library's own calculation takes longer than the rest of a call's record. It runs only for usage with a rate other
than those in `TokenRates`, such as audio or searches.
"""

import importlib
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tracelens.llm.json_values import as_count
from tracelens.llm.usage import Usage, UsageProtocol

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

# A listed price changes only at a multiple of this, by date or by time of day.
_PRICE_PERIOD_SECONDS = 900
_CACHE_SIZE = 1024
_NANO_USD_PER_MICRO_USD = 1000
# The base rate applies to every token count above this, so also to 0.
_BASE_THRESHOLD = -1
_TOKEN_RATE_NAMES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
_USAGE_FIELDS_BY_UNIT = {f"{name}_tokens": f"{name}_tokens" for name in _TOKEN_RATE_NAMES}
_USAGE_FIELDS_BY_UNIT["output_reasoning_tokens"] = "reasoning_tokens"
_API_FLAVORS_BY_PROTOCOL = {"chat": "chat", "responses": "responses", "messages": "anthropic"}
# The providers whose OpenTelemetry name `genai-prices` does not recognize, or takes for another provider's.
_PRICE_LISTS_BY_NAME_PREFIX = {"azure": "azure", "az.": "azure", "x_ai": "x-ai", "gcp.": "google", "mistral": "mistral"}


class TokenRates(NamedTuple):
    """In US dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float

    def compute_nano_usd(self, usage: Usage) -> float:
        uncached_input_tokens = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
        cost_micro_usd = (
            uncached_input_tokens * self.input
            + usage.cache_read_tokens * self.cache_read
            + (usage.cache_write_tokens - usage.cache_write_1h_tokens) * self.cache_write
            + usage.cache_write_1h_tokens * self.cache_write_1h
            + usage.output_tokens * self.output
        )
        return cost_micro_usd * _NANO_USD_PER_MICRO_USD

    def compute_max_nano_usd(self, usage: Usage) -> float:
        """Return the cost if every input token has the highest of the input rates."""
        input_rate = max(self.input, self.cache_read, self.cache_write, self.cache_write_1h)
        return (usage.input_tokens * input_rate + usage.output_tokens * self.output) * _NANO_USD_PER_MICRO_USD


def build_token_rates(rates: dict[str, float]) -> TokenRates:
    """Return `rates` with defaults: `input` for a cache rate, and `cache_write` for `cache_write_1h`."""
    input_rate = rates.get("input", 0.0)
    cache_write_rate = rates.get("cache_write", input_rate)
    return TokenRates(
        input_rate,
        rates.get("output", 0.0),
        rates.get("cache_read", input_rate),
        cache_write_rate,
        rates.get("cache_write_1h", cache_write_rate),
    )


class _ContextRates(NamedTuple):
    threshold: int
    """The input token count above which the rates apply."""
    token_rates: TokenRates
    max_rates: TokenRates
    """The highest rates of any modality, at this threshold or a lower one."""


class ListedPrice:
    """The price of one model, for one tier and one period."""

    def __init__(self, model_id: str, model_price: ModelPrice, has_tier_rates: bool) -> None:
        self.model_id = model_id
        self.has_tier_rates = has_tier_rates
        self._model_price = model_price
        prices = {key: price for key, price in vars(model_price).items() if price is not None}
        self._context_rates = _build_context_rates(prices)
        self._fees_nano_usd = {
            key.removesuffix("_kcount"): _get_rate(price, _BASE_THRESHOLD) * 1e6
            for key, price in prices.items()
            if key.endswith("_kcount")
        }
        self._request_fee_nano_usd = self._fees_nano_usd.get("requests", 0.0)
        self._priced_units = {key.replace("_mtok", "_tokens").removesuffix("_kcount") for key in prices}

    def has_rate(self, unit: str) -> bool:
        return unit in self._priced_units

    def get_token_rates(self, input_tokens: int) -> TokenRates:
        return self._get_context_rates(input_tokens).token_rates

    def compute_nano_usd(self, usage: Usage) -> float:
        has_reasoning_rate = usage.reasoning_tokens and "output_reasoning_tokens" in self._priced_units
        if has_reasoning_rate or not self._priced_units.isdisjoint(usage.other_units):
            try:
                return float(self._model_price.calc_price(self._build_library_usage(usage))["total_price"]) * 1e9
            except ValueError:  # the provider's counts contradict each other
                return self.compute_max_nano_usd(usage)
        return self.get_token_rates(usage.input_tokens).compute_nano_usd(usage) + self._request_fee_nano_usd

    def compute_max_nano_usd(self, usage: Usage) -> float:
        """Return the highest cost of any usage whose totals are at most those of `usage`."""
        fees = sum(count * self._fees_nano_usd.get(unit, 0.0) for unit, count in usage.other_units.items())
        token_cost = self._get_context_rates(usage.input_tokens).max_rates.compute_max_nano_usd(usage)
        return token_cost + fees + self._request_fee_nano_usd

    def _get_context_rates(self, input_tokens: int) -> _ContextRates:
        for rates in self._context_rates:
            if input_tokens > rates.threshold:
                break
        return rates

    def _build_library_usage(self, usage: Usage) -> dict[str, int]:
        counts = {unit: getattr(usage, name) for unit, name in _USAGE_FIELDS_BY_UNIT.items()} | usage.other_units
        # The library requires the overlap of cached and audio or image tokens. No provider sends it, so use the least.
        for modality in ("audio", "image"):
            overlap = usage.cache_read_tokens + counts.get(f"input_{modality}_tokens", 0) - usage.input_tokens
            counts[f"cache_{modality}_read_tokens"] = max(overlap, 0)
        return {unit: counts.get(unit, 0) for unit in ("input_tokens", *self._priced_units)}


def find_listed_price(price_list: str | None, model: str, tier: str | None, time_s: float) -> ListedPrice | None:
    """Return the price at the Unix time `time_s`, or None. `price_list` is a provider id of `genai-prices`.

    A `tier` without rates of its own has the standard rates.
    """
    if price_list is None:
        return None
    return _load_price(price_list, model, tier, int(time_s // _PRICE_PERIOD_SECONDS))


@lru_cache(maxsize=_CACHE_SIZE)
def find_price_list(provider_name: str | None, model: str) -> str | None:
    """Return the price list of an instrumentor's `provider_name`. Without a name, infer it from `model`."""
    if provider_name is None:
        matches = (item for item in _get_providers() if item.model_match and item.model_match.is_match(model))
        # The list has no rule for the names of OpenAI's embedding models.
        return next((provider.id for provider in matches), "openai" if model.startswith("text-embedding-") else None)
    name = provider_name.lower()
    for prefix, price_list in _PRICE_LISTS_BY_NAME_PREFIX.items():
        if name.startswith(prefix):
            return price_list
    # The Vercel AI SDK appends the API, as in `groq.chat`.
    provider = _find_provider(name) or _find_provider(name.partition(".")[0])
    return provider.id if provider else None


def add_provider_counts(price_list: str | None, usage: Usage) -> Usage:
    """Return `usage` with the counts that `genai-prices` finds in fields that only this provider sends."""
    if price_list is None or usage.source is None:
        return usage
    protocol, counts = usage.source
    for unit, paths in _load_usage_mappings(price_list, protocol):
        count = 0
        for path in paths:
            if path[0] in counts:
                count += _read_count(counts, path)
        if not count:
            continue
        field_name = _USAGE_FIELDS_BY_UNIT.get(unit)
        if field_name and count > getattr(usage, field_name):
            changes: dict[str, Any] = {field_name: count}
            usage = replace(usage, **changes)
        elif not field_name and count > usage.other_units.get(unit, 0):
            usage = replace(usage, other_units=usage.other_units | {unit: count})
    return usage


def preload_price_lists() -> None:
    """Import the prices now, so that a server's first request does not wait for them."""
    importlib.import_module("genai_prices.data")


def _get_providers() -> list[Provider]:
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def _find_provider(name: str) -> Provider | None:
    from genai_prices.data_snapshot import find_provider_by_id

    return find_provider_by_id(_get_providers(), name)


@lru_cache(maxsize=_CACHE_SIZE)
def _find_model(price_list: str, model: str) -> tuple[ModelInfo, bool] | None:
    """Return the model, and whether it is the provider's own. The tiers of another provider's model do not apply."""
    # `calc_price` would retain every name that a client has sent, in a cache without a limit.
    provider = _find_provider(price_list)
    model_info = provider.find_model(model, all_providers=_get_providers()) if provider else None
    if provider is None or model_info is None:
        return None
    return model_info, any(model_info is listed_model for listed_model in provider.models)


@lru_cache(maxsize=_CACHE_SIZE)
def _load_price(price_list: str, model: str, tier: str | None, period: int) -> ListedPrice | None:
    match = _find_model(price_list, model)
    if match is None:
        return None
    model_info, has_tiers = match
    timestamp = datetime.fromtimestamp(period * _PRICE_PERIOD_SECONDS, UTC)
    standard_price = model_info.get_prices(timestamp)
    # The list has no rates for some models that are not free.
    if standard_price.input_mtok is None and standard_price.requests_kcount is None and not model.endswith(":free"):
        return None
    price = standard_price
    if tier and has_tiers:
        price = model_info.get_prices(timestamp, {"service_tier": tier, "speed": tier})
    return ListedPrice(model_info.id, price, has_tier_rates=price != standard_price)


@lru_cache
def _load_usage_mappings(price_list: str, protocol: UsageProtocol) -> list[tuple[str, list[list[str]]]]:
    """Return each unit, with the paths in a `usage` object whose values sum to its count."""
    provider = _find_provider(price_list)
    extractors = {extractor.api_flavor: extractor for extractor in (provider and provider.extractors) or ()}
    extractor = extractors.get(_API_FLAVORS_BY_PROTOCOL[protocol]) or extractors.get("default")
    paths_by_unit: dict[str, list[list[str]]] = {}
    for mapping in extractor.mappings if extractor else ():
        steps = [mapping.path] if isinstance(mapping.path, str) else mapping.path
        path = [step for step in steps if isinstance(step, str)]
        # Only native APIs, which are not proxied, have paths into arrays. Five minutes is the default cache lifetime.
        if len(path) == len(steps) and mapping.dest != "cache_write_5m_tokens":
            paths_by_unit.setdefault(mapping.dest, []).append(path)
    return list(paths_by_unit.items())


def _read_count(value: Any, path: list[str]) -> int:
    for key in path:
        if not isinstance(value, dict):
            return 0
        value = value.get(key)
    return as_count(value) if value else 0


def _build_context_rates(prices: dict[str, Any]) -> list[_ContextRates]:
    """Return the rates for each threshold of context length, highest first."""
    token_prices = {key.removesuffix("_mtok"): price for key, price in prices.items() if key.endswith("_mtok")}
    thresholds = {tier.start for price in token_prices.values() for tier in getattr(price, "tiers", ())}
    max_rates = {"input": 0.0, "output": 0.0}
    context_rates = []
    for threshold in sorted({_BASE_THRESHOLD, *thresholds}):
        rates = {name: _get_rate(price, threshold) for name, price in token_prices.items()}
        for name, rate in rates.items():
            direction = "output" if name.startswith("output") else "input"
            max_rates[direction] = max(max_rates[direction], rate)
        context_rates.append(_ContextRates(threshold, build_token_rates(rates), build_token_rates(max_rates)))
    return context_rates[::-1]


def _get_rate(price: Any, threshold: int) -> float:
    """Return the value of `price`, a number or a tiered price, for inputs just above `threshold` tokens."""
    applicable_tiers = [tier for tier in getattr(price, "tiers", ()) if tier.start <= threshold]
    return float(applicable_tiers[-1].price if applicable_tiers else getattr(price, "base", price))

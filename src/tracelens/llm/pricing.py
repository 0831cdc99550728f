"""The cost of a call: as the provider reports it, or else at the operator's price, or else at the listed price."""

from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import ConfigDict, Field

from tracelens.core.record import Record
from tracelens.llm.price_list import ListedPrice, TokenRates, add_provider_counts, build_token_rates, find_listed_price
from tracelens.llm.usage import Usage

NANO_USD_PER_USD = 10**9

# Other servers also send a `cost`, in a currency that they do not name.
_PRICE_LISTS_THAT_REPORT_COST = frozenset({"openrouter", "perplexity", "x-ai"})
_STANDARD_TIERS = frozenset({None, "auto", "default", "standard", "standard_only", "on_demand"})
_DISCOUNTED_TIERS = frozenset({"flex", "batch"})
_AUDIO_UNITS = frozenset({"input_audio_tokens", "output_audio_tokens"})
# What a budget is charged for one use of a hosted tool whose fee is not listed.
_ASSUMED_FEES_NANO_USD = {
    "web_searches": 35_000_000,
    "storage_searches": 2_500_000,
    "code_executions": 30_000_000,
    "generated_images": 250_000_000,
}

NonNegativeNumber = Annotated[float, Field(ge=0)]


class Price(Record):
    """Rates in US dollars per million tokens. A cache rate defaults to `input`, `cache_write_1h` to `cache_write`."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    input: NonNegativeNumber
    output: NonNegativeNumber = 0.0
    cache_read: NonNegativeNumber | None = None
    cache_write: NonNegativeNumber | None = None
    cache_write_1h: NonNegativeNumber | None = None
    tier_multipliers: dict[str, NonNegativeNumber] | None = None
    """By service tier. The default is the ratio of the tier's listed price to the standard one."""

    @cached_property
    def token_rates(self) -> TokenRates:
        return build_token_rates(self.model_dump(exclude_none=True, exclude={"tier_multipliers"}))


class Cost(NamedTuple):
    nano_usd: int
    is_complete: bool = True
    """False if the price of the tier, audio, a hosted tool or an iteration's model is unknown."""
    assumed_fees_nano_usd: int = 0
    """For hosted tools without a listed fee. It counts against a budget, and is not part of `nano_usd`."""


def sum_costs(costs: list[Cost | None]) -> Cost | None:
    """Return the sum of the known `costs`, which is incomplete if one is None. Return None if none is known."""
    known_costs = [cost for cost in costs if cost]
    if not known_costs:
        return None
    return Cost(
        sum(cost.nano_usd for cost in known_costs),
        all(cost and cost.is_complete for cost in costs),
        sum(cost.assumed_fees_nano_usd for cost in known_costs),
    )


class ModelPricing:
    """Prices the calls to `model`. `price_list` is a provider id of `genai-prices`, and `price` the operator's own.

    `price` replaces the listed rates for text tokens. Listed fees and surcharges, as for audio, still apply.
    """

    def __init__(self, price_list: str | None, model: str, price: Price | None = None) -> None:
        self._price_list = price_list
        self._model = model
        self._configured_rates: TokenRates | None = None
        self._tier_multipliers: dict[str, float] = {}
        if price:
            self._configured_rates = price.token_rates
            self._tier_multipliers = price.tier_multipliers or {}

    def add_provider_counts(self, usage: Usage) -> Usage:
        return add_provider_counts(self._price_list, usage)

    def compute_cost(self, usage: Usage, time_s: float) -> Cost | None:
        """Return the cost of a call that started at the Unix time `time_s`, or None if the model has no price."""
        if usage.reported_cost_usd is not None and self._price_list in _PRICE_LISTS_THAT_REPORT_COST:
            return Cost(round(usage.reported_cost_usd * NANO_USD_PER_USD))
        if not usage.iterations and not usage.model:
            return self._compute_model_cost(usage, time_s)
        return sum_costs([self._compute_iteration_cost(iteration, time_s) for iteration in usage.iterations or [usage]])

    def find_base_rates(self, time_s: float) -> TokenRates | None:
        """Return the rates for text at the standard tier and a short context, or None if the model has no price."""
        if self._configured_rates:
            return self._configured_rates
        listed_price = self._find_listed_price(None, time_s)
        return listed_price.get_token_rates(0) if listed_price else None

    def compute_max_nano_usd(self, max_usage: Usage, time_s: float) -> int | None:
        """Return the highest cost within the counts of `max_usage`, or None if its model or tier has no price."""
        pricing = self._select_pricing(max_usage.model, time_s)
        if not pricing._has_tier_price(max_usage.tier, time_s):
            return None
        # The provider can downgrade a call, and can upgrade one that leaves the tier to the account's settings.
        tiers = {None, "priority" if max_usage.tier in (None, "auto") else max_usage.tier}
        costs = [pricing._compute_tier_max_nano_usd(max_usage, tier, time_s) for tier in tiers]
        return None if None in costs else round(max(cost or 0 for cost in costs))

    def _find_listed_price(self, tier: str | None, time_s: float) -> ListedPrice | None:
        return find_listed_price(self._price_list, self._model, tier, time_s)

    def _select_pricing(self, model: str | None, time_s: float) -> ModelPricing:
        """Return the pricing of `model` at the same provider, which is `self` for any name of the same model."""
        if model is None or model == self._model:
            return self
        other_pricing = ModelPricing(self._price_list, model)
        listed_price = self._find_listed_price(None, time_s)
        other_price = other_pricing._find_listed_price(None, time_s)
        is_same_model = listed_price and other_price and listed_price.model_id == other_price.model_id
        return self if is_same_model else other_pricing

    def _has_tier_price(self, tier: str | None, time_s: float) -> bool:
        """Return whether the rates of `tier` are known, or are at most the standard rates."""
        if tier in _STANDARD_TIERS or tier in _DISCOUNTED_TIERS or tier in self._tier_multipliers:
            return True
        listed_price = self._find_listed_price(tier, time_s)
        return listed_price is not None and listed_price.has_tier_rates

    def _compute_iteration_cost(self, usage: Usage, time_s: float) -> Cost | None:
        if cost := self._select_pricing(usage.model, time_s)._compute_model_cost(usage, time_s):
            return cost
        cost = self._compute_model_cost(usage, time_s)
        return cost and cost._replace(is_complete=False)

    def _compute_model_cost(self, usage: Usage, time_s: float) -> Cost | None:
        listed_price = self._find_listed_price(usage.tier, time_s)
        if self._configured_rates:
            multiplier = self._compute_tier_multiplier(usage, usage.tier, time_s)
            nano_usd = self._configured_rates.compute_nano_usd(usage) * multiplier
            if listed_price:
                text_nano_usd = listed_price.get_token_rates(usage.input_tokens).compute_nano_usd(usage)
                nano_usd += max(listed_price.compute_nano_usd(usage) - text_nano_usd, 0)
        elif listed_price:
            nano_usd = listed_price.compute_nano_usd(usage)
        else:
            return None
        assumed_fees = _sum_assumed_fees(usage, listed_price) if usage.other_units else 0
        has_unknown_rate = assumed_fees or (listed_price is None and not _AUDIO_UNITS.isdisjoint(usage.other_units))
        return Cost(round(nano_usd), not has_unknown_rate and self._has_tier_price(usage.tier, time_s), assumed_fees)

    def _compute_tier_max_nano_usd(self, usage: Usage, tier: str | None, time_s: float) -> float | None:
        listed_price = self._find_listed_price(tier, time_s)
        if self._configured_rates:
            multiplier = self._compute_tier_multiplier(usage, tier, time_s)
            nano_usd = self._configured_rates.compute_max_nano_usd(usage) * multiplier
            if listed_price:
                text_nano_usd = listed_price.get_token_rates(usage.input_tokens).compute_max_nano_usd(usage)
                nano_usd += max(listed_price.compute_max_nano_usd(usage) - text_nano_usd, 0)
        elif listed_price:
            nano_usd = listed_price.compute_max_nano_usd(usage)
        else:
            return None
        return nano_usd + _sum_assumed_fees(usage, listed_price)

    def _compute_tier_multiplier(self, usage: Usage, tier: str | None, time_s: float) -> float:
        if tier in self._tier_multipliers:
            return self._tier_multipliers[tier]
        if tier in _STANDARD_TIERS:
            return 1.0
        standard_price = self._find_listed_price(None, time_s)
        tier_price = self._find_listed_price(tier, time_s)
        if standard_price is None or tier_price is None:
            return 1.0
        # The base rates, because the configured rates do not depend on the length of the context either.
        standard_nano_usd = standard_price.get_token_rates(0).compute_nano_usd(usage)
        return tier_price.get_token_rates(0).compute_nano_usd(usage) / standard_nano_usd if standard_nano_usd else 1.0


def _sum_assumed_fees(usage: Usage, listed_price: ListedPrice | None) -> int:
    return sum(
        count * _ASSUMED_FEES_NANO_USD.get(unit, 0)
        for unit, count in usage.other_units.items()
        if listed_price is None or not listed_price.has_rate(unit)
    )

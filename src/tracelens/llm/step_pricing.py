"""Gives the model steps of a transcript their cost, and converts a cost to the prices of another run."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

from tracelens.core.metrics import sum_costs_usd
from tracelens.core.run_metrics import TaskMetrics
from tracelens.core.transcript import TokenPrices, Transcript, TranscriptStep
from tracelens.core.trial import Trial
from tracelens.llm.price_list import TokenRates, find_price_list, preload_price_lists
from tracelens.llm.pricing import NANO_USD_PER_USD, ModelPricing, NonNegativeNumber, Price
from tracelens.llm.usage import Usage
from tracelens.support.validation import validate_model

# An instrumentor reports these for any server that the provider's SDK calls.
_PROTOCOL_PROVIDERS = ("openai", "anthropic")
_CACHE_SIZE = 1024


class ModelPrice(Price):
    """An entry of `prices`. `output` is required, because an omitted rate must not make tokens free."""

    output: NonNegativeNumber


@cache
def start_price_list_import() -> Future[None]:
    """Import the price list in a thread, so that the import overlaps the agent's calls."""
    executor = ThreadPoolExecutor(1, "price-list")
    future = executor.submit(preload_price_lists)
    executor.shutdown(wait=False)
    return future


class StepPricer:
    """`prices` has the fields of `ModelPrice` by model name, and replaces the listed prices of those models."""

    def __init__(self, prices: Mapping[str, Any] | None = None) -> None:
        self._prices = {
            model: validate_model(ModelPrice, fields, f"prices.{model}") for model, fields in (prices or {}).items()
        }
        self._list_pricings = lru_cache(_CACHE_SIZE)(self._create_pricings)
        self._has_price_list = False

    async def price_steps_async(self, transcript: Transcript) -> None:
        """Like `price_steps`, without blocking the event loop while the price list is imported."""
        if not self._has_price_list and any(map(self._needs_price, transcript.steps)):
            await asyncio.shield(asyncio.wrap_future(start_price_list_import()))
            self._has_price_list = True
        self.price_steps(transcript)

    def price_steps(self, transcript: Transcript) -> bool:
        """Set `cost_usd` and `prices` on the steps whose model has a price. Return whether any step changed."""
        has_changed = False
        for step in filter(self._needs_price, transcript.steps):
            previous_prices = step.prices
            self._price_step(step)
            has_changed = has_changed or step.prices != previous_prices
        return has_changed

    def _needs_price(self, step: TranscriptStep) -> bool:
        """A stated cost is final, and a computed one changes only if `prices` gives its model other rates."""
        if step.model is None or not step.has_token_counts:
            return False
        if step.cost_usd is None:
            return True
        price = self._find_configured_price(step.provider, step.model, step.response_model) if step.prices else None
        return price is not None and _format_rates(price.token_rates) != step.prices

    def _price_step(self, step: TranscriptStep) -> None:
        time_s = step.timestamp.timestamp()
        usage = _get_usage(step)
        for pricing in self._list_pricings(step.provider, step.model, step.response_model):
            cost = pricing.compute_cost(pricing.add_provider_counts(usage) if usage.source else usage, time_s)
            if cost is None:
                continue
            if cost.is_complete:
                step.cost_usd = cost.nano_usd / NANO_USD_PER_USD
                step.prices = _find_token_prices(pricing, int(time_s))
            return

    def _find_configured_price(self, provider: str | None, model: str, response_model: str | None) -> Price | None:
        for name in (f"{provider}/{model}", model, response_model):
            if name in self._prices:
                return self._prices[name]
        return None

    def _create_pricings(self, provider: str | None, model: str, response_model: str | None) -> list[ModelPricing]:
        """Return the pricings to try, in order. The model that responded is the billed one: `model` may be an alias."""
        price = self._find_configured_price(provider, model, response_model)
        pricings = []
        for name in filter(None, (response_model, model)):
            candidates = [(provider, name)]
            if provider is None or provider in _PROTOCOL_PROVIDERS:
                prefix, _, unprefixed_name = name.partition("/")  # as in `anthropic/claude-sonnet-4-5`
                candidates.append((prefix, unprefixed_name) if unprefixed_name else (None, name))
            pricings += [ModelPricing(find_price_list(*candidate), candidate[1], price) for candidate in candidates]
        return pricings


def apply_baseline_prices(task: TaskMetrics, trial: Trial, prices: Mapping[str, TokenPrices]) -> None:
    """Make `task` compare the cost of `trial`, which it recorded last, at the baseline's `prices`."""
    converted_cost = _convert_cost(trial.transcript, prices) if trial.transcript and prices else None
    if converted_cost is not None:
        task.record_converted_cost(task.last_run_index, converted_cost)


def _convert_cost(transcript: Transcript, prices: Mapping[str, TokenPrices]) -> float | None:
    """Return the cost of `transcript` at another run's `prices`, or None if they equal those of its steps.

    A model that `prices` lacks keeps its cost. Tiers and fees are scaled with the base rates.
    """
    costs = []
    has_changed = False
    for step in transcript.steps:
        if step.cost_usd is None:
            continue
        other_prices = prices.get(step.price_key) if step.prices else None
        if step.prices is None or other_prices is None or other_prices == step.prices:
            costs.append(step.cost_usd)
            continue
        has_changed = True
        usage = _get_usage(step)
        own_nano_usd = _parse_rates(step.prices).compute_nano_usd(usage)
        other_nano_usd = _parse_rates(other_prices).compute_nano_usd(usage)
        scale = step.cost_usd / own_nano_usd if own_nano_usd else 1 / NANO_USD_PER_USD
        costs.append(other_nano_usd * scale)
    return sum_costs_usd(costs) if has_changed else None


def _get_usage(step: TranscriptStep) -> Usage:
    if isinstance(step.usage, Usage):
        return step.usage
    return Usage(
        input_tokens=step.tokens_in or 0,
        output_tokens=step.tokens_out or 0,
        cache_read_tokens=step.cache_read_tokens,
        cache_write_tokens=step.cache_write_tokens,
        tier=step.service_tier,
    )


@lru_cache(_CACHE_SIZE)
def _find_token_prices(pricing: ModelPricing, time_s: int) -> TokenPrices | None:
    rates = pricing.find_base_rates(time_s)
    return None if rates is None else _format_rates(rates)


@lru_cache(_CACHE_SIZE)
def _format_rates(rates: TokenRates) -> TokenPrices:
    return "/".join(f"{rate:.9f}".rstrip("0").rstrip(".") for rate in rates)


@lru_cache(_CACHE_SIZE)
def _parse_rates(prices: TokenPrices) -> TokenRates:
    return TokenRates(*map(float, prices.split("/")))

"""The usage and the cost of a finished call, over all of its attempts."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from tracelane.proxy.context import AttemptResult, FinishedCall, ProxyRequest
from tracelane.proxy.span_content import count_output_bytes
from tracelens.llm.pricing import NANO_USD_PER_USD, Cost, sum_costs
from tracelens.llm.usage import Usage, decode_tier

_ESTIMATED_BYTES_PER_TOKEN = 4


class AttemptCost(NamedTuple):
    usage: Usage | None = None
    """None if the attempt is not billed."""
    is_estimate: bool = False
    cost: Cost | None = None
    """None if the attempt is not billed, or its price is unknown."""


class CallCost(NamedTuple):
    attempts: list[AttemptCost]
    """In the order of `FinishedCall.attempts`."""
    total: Cost | None
    usage: Usage | None
    """The usage of the last attempt, whose response the client received."""
    cost_usd: float | None

    @property
    def charge_nano_usd(self) -> int:
        """The amount that counts against the key's budget."""
        return self.total.nano_usd + self.total.assumed_fees_nano_usd if self.total else 0


def compute_call_cost(call: FinishedCall) -> CallCost:
    attempt_costs = [_compute_attempt_cost(call.request, attempt) for attempt in call.attempts]
    usage, _, total = attempt_costs[-1]
    if len(attempt_costs) > 1:
        total = sum_costs([attempt.cost for attempt in attempt_costs if attempt.usage])
    return CallCost(attempt_costs, total, usage, total.nano_usd / NANO_USD_PER_USD if total else None)


def _compute_attempt_cost(request: ProxyRequest, attempt: AttemptResult) -> AttemptCost:
    if request.endpoint.is_free or not attempt.may_be_billed:
        return AttemptCost()
    pricing = attempt.deployment.pricing
    usage = attempt.response.usage
    is_estimate = False
    if usage is None or not attempt.has_final_usage:
        # A disconnect before the usage arrives must not make the call free.
        usage = _estimate_usage(request, attempt)
        is_estimate = True
    usage = pricing.add_provider_counts(usage)
    if "web_search_options" in attempt.request_body and attempt.deployment.provider_name in ("openai", "azure"):
        # Their chat completions bill one search for each call, and do not report it.
        usage = replace(usage, other_units=usage.other_units | {"web_searches": 1})
    if usage.tier in (None, "auto") and (requested_tier := decode_tier(attempt.request_body)):
        usage = replace(usage, tier=requested_tier)
    return AttemptCost(usage, is_estimate, pricing.compute_cost(usage, request.start_time_ns / 1e9))


def _estimate_usage(request: ProxyRequest, attempt: AttemptResult) -> Usage:
    """Return the usage reported so far, with missing counts estimated from the sizes of the request and response."""
    response = attempt.response
    output_size = attempt.omitted_output_size + count_output_bytes(response)
    usage = response.usage or Usage(input_tokens=ceil(len(request.raw_body) / _ESTIMATED_BYTES_PER_TOKEN))
    output_tokens = max(usage.output_tokens, ceil(output_size / _ESTIMATED_BYTES_PER_TOKEN))
    has_provider_fallbacks = "models" in attempt.request_body or "fallbacks" in attempt.request_body
    model = (response.model or None) if has_provider_fallbacks else None
    return replace(usage, output_tokens=output_tokens, model=model, reported_cost_usd=None)

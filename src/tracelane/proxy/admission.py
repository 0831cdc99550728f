"""The checks before a call is forwarded: that it can be recorded, and the key's rate limit and budget."""

import time
from typing import NamedTuple

from tracelane.errors import GatewayError
from tracelane.keys.limiter import Limiter
from tracelane.providers.deployments import Deployment
from tracelane.proxy.context import ProxyRequest
from tracelane.store.database import build_unavailable_error
from tracelane.store.writer import StoreWriter
from tracelens.llm.max_usage import list_max_usages
from tracelens.llm.usage import Usage

_MAX_INFERENCE_COUNT = 32


class Admission(NamedTuple):
    deployments: list[Deployment]
    """Those that the call may use: for a key with a budget, only those with a known price."""
    reservation_id: str | None


async def admit_call(
    request: ProxyRequest, deployments: list[Deployment], writer: StoreWriter, limiter: Limiter
) -> Admission:
    """Count `request` against its key's rate limit, and reserve its maximum cost. Raise `GatewayError` to reject it."""
    api_key = request.api_key
    if request.parameters.background:
        raise GatewayError("invalid_request", "A background response cannot be recorded. Stream it instead.")
    if writer.is_failing:  # a call that cannot be recorded must not incur a cost
        raise build_unavailable_error()
    max_cost_nano_usd = None
    if api_key.budget_usd_monthly is not None and not request.endpoint.is_free:
        deployments, max_cost_nano_usd = _compute_reservation(request, deployments)
    reservation_id = None
    if max_cost_nano_usd is not None or api_key.rate_limit_rpm:
        reservation_id = await limiter.admit(api_key, max_cost_nano_usd)
    return Admission(deployments, reservation_id)


def compute_deployment_costs(model: str, deployments: list[Deployment], *max_usages: Usage) -> dict[Deployment, int]:
    """Return the highest cost of all `max_usages` in nano-USD, at each deployment that has a price for them.

    Raise `price_unknown` if none has.
    """
    now = time.time()
    costs = {}
    for deployment in deployments:
        inference_costs = [deployment.pricing.compute_max_nano_usd(usage, now) for usage in max_usages]
        if None not in inference_costs:
            costs[deployment] = sum(filter(None, inference_costs))
    if costs:
        return costs
    pricing = deployments[0].pricing
    unpriced_usage = next(usage for usage in max_usages if pricing.compute_max_nano_usd(usage, now) is None)
    raise _build_unknown_price_error(model, unpriced_usage, deployments[0])


def _compute_reservation(request: ProxyRequest, deployments: list[Deployment]) -> tuple[list[Deployment], int]:
    """Return the deployments that have a price for `request`, and its highest cost in nano-USD."""
    model = request.parameters.model
    max_usages = list_max_usages(request.body, request.raw_body, request.parameters)
    if len(max_usages) > _MAX_INFERENCE_COUNT:
        message = f"A key with a budget may name {_MAX_INFERENCE_COUNT} models in one request, got {len(max_usages)}."
        raise GatewayError("invalid_request", message)
    costs = compute_deployment_costs(model, deployments, *max_usages)
    priced_deployments = sorted(costs, key=costs.__getitem__)
    max_cost_nano_usd = costs[priced_deployments.pop()]
    if priced_deployments:
        # An attempt that is failed over has sent no content, but its input can be billed.
        input_usage = Usage(max_usages[0].input_tokens, tier=max_usages[0].tier)
        max_cost_nano_usd += sum(compute_deployment_costs(model, priced_deployments, input_usage).values())
    return list(costs), max_cost_nano_usd


def _build_unknown_price_error(model: str, usage: Usage, deployment: Deployment) -> GatewayError:
    if deployment.pricing.compute_max_nano_usd(Usage(), time.time()) is None:
        reason = f"the price of {model!r} is unknown. Set it in tracelane.yaml."
    elif usage.model is not None:
        reason = f"the price of {usage.model[:256]!r}, which the request also names, is unknown. Remove it."
    else:
        reason = (
            f"the price of {model!r} in the tier {usage.tier!r} is unknown. "
            "Use the default tier, or set `price.tier_multipliers` in tracelane.yaml."
        )
    return GatewayError("price_unknown", f"This key has a budget, and {reason}")

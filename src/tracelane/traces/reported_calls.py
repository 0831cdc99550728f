"""The token counts and the cost of a model call that an application reports in a span."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tracelane.providers.config import DeploymentConfig, GatewayConfig
from tracelane.providers.registry import PROVIDERS
from tracelens.core.span_attributes import get_span_usage, get_stated_cost_usd, get_token_counts
from tracelens.llm.price_list import find_price_list
from tracelens.llm.pricing import NANO_USD_PER_USD, ModelPricing
from tracelens.llm.usage import Usage

_CACHE_SIZE = 1024
_MAX_STATED_COST_USD = 10**4
# The Vercel AI SDK's `ai.embed` and `ai.embedMany` spans repeat the totals of their `doEmbed` children.
_EMBEDDING_MARKERS = {
    "gen_ai.operation.name": ("embeddings",),
    "openinference.span.kind": ("EMBEDDING",),
    "llm.request.type": ("embedding",),
    "ai.operationId": ("ai.embed.doEmbed", "ai.embedMany.doEmbed"),
}
_STANDARD_NAMES_BY_EMBEDDING_ATTRIBUTE = {
    "embedding.model_name": "gen_ai.request.model",
    "ai.model.id": "gen_ai.request.model",
    "ai.model.provider": "gen_ai.provider.name",
    "ai.usage.tokens": "gen_ai.usage.input_tokens",
}


class CallTotals(NamedTuple):
    input_tokens: int | None = None
    """Includes the cached tokens."""
    output_tokens: int | None = None
    cost_usd: float | None = None


def normalize_embedding(attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `attributes` with the GenAI names added, or None unless they are of an embedding call with a count."""
    for name, values in _EMBEDDING_MARKERS.items():
        if attributes.get(name) in values:
            break
    else:
        return None
    names = _STANDARD_NAMES_BY_EMBEDDING_ATTRIBUTE
    normalized = {names[name]: attributes[name] for name in names if name in attributes} | dict(attributes)
    return None if get_token_counts(normalized)[0] is None else normalized


class ReportedCallPricing:
    """Prices a call as its span states, or else as the deployment of its model in `config`, or else by the list."""

    def __init__(self, config: GatewayConfig) -> None:
        self._entries_by_model: dict[str, list[DeploymentConfig]] = defaultdict(list)
        for name, entries in config.models.items():
            for entry in entries:
                if entry.price or entry.priced_as:
                    self._entries_by_model[entry.model or name].append(entry)
        self._find_pricings = lru_cache(maxsize=_CACHE_SIZE)(self._list_pricings)

    def compute_totals(self, attributes: Mapping[str, Any], requested_model: str | None, time_s: float) -> CallTotals:
        """Return the totals of the model call with `attributes`, which started at the Unix time `time_s`."""
        cost_usd = get_stated_cost_usd(attributes)
        if cost_usd and cost_usd > _MAX_STATED_COST_USD:
            cost_usd = None
        reported = get_span_usage(attributes)
        if reported is None:
            return CallTotals(*get_token_counts(attributes), cost_usd)
        provider, model, tier, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens = reported
        if cost_usd is None:
            usage = Usage(input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, tier=tier)
            for pricing in self._find_pricings(provider, model, requested_model):
                if cost := pricing.compute_cost(usage, time_s):
                    cost_usd = cost.nano_usd / NANO_USD_PER_USD
                    break
        return CallTotals(input_tokens, output_tokens, cost_usd)

    def _list_pricings(self, provider: str | None, model: str, requested_model: str | None) -> list[ModelPricing]:
        """Return the pricings that may apply, in order of precedence."""
        price_list = find_price_list(provider, model)
        same_provider_pricings = []
        other_provider_pricings = []
        for name in filter(None, (model, requested_model)):
            for entry in self._entries_by_model.get(name, ()):
                entry_price_list = PROVIDERS[entry.provider].price_list
                pricing = ModelPricing(entry_price_list, entry.priced_as or name, entry.price)
                if entry_price_list == price_list:
                    same_provider_pricings.append(pricing)
                else:
                    other_provider_pricings.append(pricing)
        # Instrumentors name the client library, so a call to any compatible server has the provider `openai`.
        return [*same_provider_pricings, ModelPricing(price_list, model), *other_provider_pricings]

"""The token counts and the cost of ingested model calls."""

import time

import pytest

from tracelane.providers.config import GatewayConfig
from tracelane.traces.reported_calls import ReportedCallPricing, normalize_embedding

LOCAL_SERVER = {"provider": "compatible", "api_base": "http://127.0.0.1:9/v1"}
MODELS = {
    "discounted": {"provider": "openai", "model": "gpt-4o", "price": {"input": 1}},
    "support": {"provider": "azure", "api_base": "http://127.0.0.1:9", "priced_as": "gpt-4o-mini"},
    "qwen": LOCAL_SERVER | {"price": {"input": 3}},
    "gpt-4.1": LOCAL_SERVER | {"price": {"input": 0}},
}


def compute_totals(attributes):
    pricing = ReportedCallPricing(GatewayConfig.model_validate({"models": MODELS}))
    return pricing.compute_totals(attributes, attributes.get("gen_ai.request.model"), time.time())


def build_attributes(provider, model):
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model, "gen_ai.usage.input_tokens": 10_000}


@pytest.mark.parametrize(
    ("provider", "model", "other_attributes", "expected_usd"),
    [
        ("openai", "gpt-4o", {"gen_ai.response.model": "gpt-4o-2024-08-06"}, 0.01),
        ("azure.ai.openai", "gpt-4o", {}, 0.025),
        ("azure.ai.openai", "support", {}, 0.0015),
        ("openai", "qwen", {}, 0.03),
        ("openai", "gpt-4.1", {}, 0.02),
        ("ollama", "mistral-small", {}, None),
        ("openai", "gpt-4o", {"llm.cost.total": 0.5}, 0.5),
        ("openai", "gpt-4o", {"llm.cost.total": 1e300}, 0.01),
    ],
)
def test_cost_is_stated_or_configured_or_listed(provider, model, other_attributes, expected_usd):
    assert compute_totals(build_attributes(provider, model) | other_attributes).cost_usd == expected_usd


def test_input_tokens_include_the_cached_tokens_that_an_instrumentor_omits():
    attributes = build_attributes("anthropic", "claude-sonnet-4-5") | {"gen_ai.usage.cache_read_input_tokens": 50_000}
    assert compute_totals(attributes).input_tokens == 60_000


@pytest.mark.parametrize(
    "attributes",
    [
        build_attributes("openai", "text-embedding-3-small") | {"gen_ai.operation.name": "embeddings"},
        build_attributes("openai", "text-embedding-3-small") | {"llm.request.type": "embedding"},
        {
            "openinference.span.kind": "EMBEDDING",
            "embedding.model_name": "text-embedding-3-small",
            "llm.token_count.prompt": 10_000,
        },
        {
            "ai.operationId": "ai.embed.doEmbed",
            "ai.model.id": "text-embedding-3-small",
            "ai.model.provider": "openai.embedding",
            "ai.usage.tokens": 10_000,
        },
    ],
)
def test_embedding_of_each_convention_is_priced(attributes):
    assert compute_totals(normalize_embedding(attributes)) == (10_000, 0, 0.0002)


def test_span_that_only_encloses_embeddings_is_not_a_call():
    assert normalize_embedding({"ai.operationId": "ai.embedMany", "ai.usage.tokens": 5}) is None
    assert normalize_embedding({"openinference.span.kind": "EMBEDDING"}) is None

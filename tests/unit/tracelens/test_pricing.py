"""Usage decoding and prices. `test_costs.py` compares recorded costs with `genai-prices`."""

import json
from datetime import UTC, datetime

import genai_prices
import pytest
from hypothesis import given, settings, strategies as st

from tracelens.llm.max_usage import list_max_usages
from tracelens.llm.messages import RequestParameters
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.price_list import find_price_list
from tracelens.llm.pricing import Cost, ModelPricing, Price
from tracelens.llm.usage import Usage, decode_chat_usage, decode_messages_usage, decode_responses_usage

DATE = datetime(2027, 1, 8, 12, tzinfo=UTC)
TIME_S = DATE.timestamp()
CHAT_COUNTS = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
MESSAGES_COUNTS = {"input_tokens": 2000, "output_tokens": 100}


def compute_usd(price_list, model, usage, price=None, time_s=TIME_S):
    pricing = ModelPricing(price_list, model, price)
    return pricing.compute_cost(pricing.add_provider_counts(usage), time_s).nano_usd / 1e9


def compute_library_usd(price_list, model, date=DATE, **counts):
    usage = genai_prices.Usage(**counts)
    price = genai_prices.calc_price(usage, model, provider_id=price_list, genai_request_timestamp=date)
    return pytest.approx(float(price.total_price))


def compute_max_usd(price_list, model, body, price=None, raw_body=None):
    parameters = RequestParameters(model, body.get("max_tokens"))
    usages = list_max_usages(body, raw_body or json.dumps(body).encode(), parameters)
    costs = [ModelPricing(price_list, model, price).compute_max_nano_usd(usage, TIME_S) for usage in usages]
    return None if None in costs else sum(costs) / 1e9


@pytest.mark.parametrize(
    ("rates", "expected_usd"),
    [
        ({"output": 2}, 0.00102),
        ({"output": 2, "cache_read": 0, "cache_write": 3}, 0.00102),
        ({"cache_read": 0, "cache_write": 3, "cache_write_1h": 5}, 0.00104),
    ],
)
def test_configured_cache_rates_default_to_the_more_general_rate(rates, expected_usd):
    usage = Usage(1000, 10, cache_read_tokens=100, cache_write_tokens=50, cache_write_1h_tokens=20)
    assert compute_usd(None, "m", usage, Price(input=1, **rates)) == expected_usd


def test_configured_price_is_scaled_by_tier_and_retains_listed_fees():
    price = Price(input=1, output=10)
    assert compute_usd("openai", "gpt-5.5", Usage(10**6, tier="priority"), price) == 2.5
    assert compute_usd("openai", "gpt-5.5", Usage(10**6, other_units={"web_searches": 2}), price) == 1.02
    price = Price(input=1, tier_multipliers={"priority": 3})
    assert compute_usd("openai", "gpt-5.5", Usage(10**6, tier="priority"), price) == 3


@pytest.mark.parametrize(
    ("price_list", "model", "fields", "expected_counts"),
    [
        ("deepseek", "deepseek-chat", {"prompt_cache_hit_tokens": 500}, {"cache_read_tokens": 500}),
        ("google", "gemini-2.5-pro", {"total_tokens": 120_000}, {"output_tokens": 20_000}),
        ("x-ai", "grok-4", {"completion_tokens_details": {"reasoning_tokens": 500}}, {"output_tokens": 10_500}),
        (
            "openai",
            "gpt-audio",
            {"prompt_tokens_details": {"audio_tokens": 700}, "completion_tokens_details": {"audio_tokens": 90}},
            {"input_audio_tokens": 700, "output_audio_tokens": 90},
        ),
        (
            "google",
            "gemini-2.5-flash-image",
            {"completion_tokens_details": {"image_tokens": 1290}},
            {"output_image_tokens": 1290},
        ),
        (
            "google",
            "gemini-2.0-flash",
            {"prompt_tokens_details": {"audio_tokens": 70_000, "cached_tokens": 40_000}},
            {"input_audio_tokens": 70_000, "cache_read_tokens": 40_000, "cache_audio_read_tokens": 10_000},
        ),
        (
            "perplexity",
            "sonar-deep-research",
            {"reasoning_tokens": 50, "citation_tokens": 7, "num_search_queries": 3},
            {"output_tokens": 10_057, "output_reasoning_tokens": 50, "output_citation_tokens": 7, "web_searches": 3},
        ),
    ],
)
def test_fields_of_one_provider_are_priced(price_list, model, fields, expected_counts):
    usage = decode_chat_usage({"usage": CHAT_COUNTS | fields})
    counts = {"input_tokens": 100_000, "output_tokens": 10_000} | expected_counts
    assert compute_usd(price_list, model, usage) == compute_library_usd(price_list, model, **counts)


@pytest.mark.parametrize(
    ("price_list", "fields", "expected_usd"),
    [
        ("openrouter", {"cost": 0.95, "cost_details": {"upstream_inference_cost": 19}}, 0.95),
        ("openrouter", {"cost": 0.95, "is_byok": True, "cost_details": {"upstream_inference_cost": 19}}, 19.95),
        ("openrouter", {"cost": 0, "is_byok": True}, 0.1),
        ("openrouter", {"cost": -1}, 0.1),
        ("perplexity", {"cost": {"request_cost": 0.005, "total_cost": 0.0053}}, 0.0053),
        ("x-ai", {"cost_in_usd_ticks": 37_756_000}, 0.0037756),
        (None, {"cost": 7}, 0.1),
    ],
)
def test_reported_cost_is_used_if_valid_and_from_a_known_provider(price_list, fields, expected_usd):
    usage = decode_chat_usage({"usage": CHAT_COUNTS | fields})
    assert compute_usd(price_list, "unlisted", usage, Price(input=1)) == expected_usd


def test_price_that_depends_on_the_time_of_day_changes_at_its_boundary():
    dates = [DATE.replace(year=2025, month=6, hour=16, minute=minute) for minute in (29, 30)]
    costs = [compute_usd("deepseek", "deepseek-chat", Usage(10**6), time_s=date.timestamp()) for date in dates]
    assert costs == [compute_library_usd("deepseek", "deepseek-chat", date, input_tokens=10**6) for date in dates]
    assert costs[0] != costs[1]


def test_iterations_are_priced_at_the_rates_of_their_models():
    iterations = [
        {"type": "message", "model": "claude-opus-4-8", "input_tokens": 1000, "output_tokens": 10},
        {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 3000, "output_tokens": 20},
        {"type": "fallback_message", "model": "claude-haiku-4-5", **MESSAGES_COUNTS},
    ]
    usage = decode_messages_usage({"usage": MESSAGES_COUNTS | {"iterations": iterations}})
    assert (usage.input_tokens, usage.output_tokens) == (6000, 130)
    assert compute_usd("anthropic", "claude-opus-4-8", usage) == (4000 * 5 + 30 * 25 + 2000 * 1 + 100 * 5) / 1e6


def test_hosted_tool_without_a_listed_fee_is_charged_and_marks_the_cost_incomplete():
    output = [
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "web_search_call", "action": {"type": "open_page"}},
        {"type": "image_generation_call"},
    ]
    usage = decode_responses_usage({"usage": {"input_tokens": 0}, "output": output})
    assert ModelPricing("openai", "gpt-5.5").compute_cost(usage, TIME_S) == Cost(10**7, False, 25 * 10**7)


def test_audio_at_a_configured_price_without_listed_rates_marks_the_cost_incomplete():
    usage = Usage(1000, other_units={"input_audio_tokens": 900})
    assert ModelPricing(None, "m", Price(input=1)).compute_cost(usage, TIME_S) == Cost(10**6, is_complete=False)


def test_model_without_token_rates_has_no_cost_unless_it_is_named_free():
    for price_list, model in [("openrouter", "google/lyria-3-pro-preview"), ("openai", "tts-1"), ("openai", "x")]:
        assert ModelPricing(price_list, model).compute_cost(Usage(10, 10), TIME_S) is None
    assert compute_usd("openrouter", "deepseek/deepseek-r1:free", Usage(10, 10)) == 0


@pytest.mark.parametrize(
    ("provider", "model", "price_list"),
    [
        ("azure.ai.openai", "gpt-4o", "azure"),
        ("groq.chat", "llama-3.3-70b-versatile", "groq"),
        ("x_ai", "grok-4", "x-ai"),
        ("gcp.gen_ai", "gemini-2.5-pro", "google"),
        ("aws.bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws"),
        (None, "claude-sonnet-4-5", "anthropic"),
    ],
)
def test_span_is_priced_by_the_name_of_its_provider(provider, model, price_list):
    expected_usd = compute_library_usd(price_list, model, input_tokens=1000, output_tokens=100)
    cost = ModelPricing(find_price_list(provider, model), model).compute_cost(Usage(1000, 100), TIME_S)
    assert cost.nano_usd / 1e9 == expected_usd


@pytest.mark.parametrize(
    ("model", "fields", "min_usd"),
    [
        ("gpt-5.5", {"service_tier": "priority"}, 0.75),
        ("gpt-5.5", {"service_tier": "auto"}, 0.75),
        ("gpt-5.5", {"service_tier": "flex"}, 0.30),
        ("gpt-5.5", {"max_tokens": None, "n": 10}, 38.4),
        ("gpt-5.5", {"n": "10"}, 3),
        ("gpt-5.5", {"max_tokens": 1, "prediction": {"content": "x" * 10_000}}, 0.35),
        ("gpt-audio", {}, 0.64),
        ("claude-opus-4-8", {"speed": "fast"}, 0.5),
        ("claude-opus-4-8", {"thread": {"id": "t"}}, 10),
        ("claude-opus-4-8", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, 3),
        ("claude-opus-4-8", {"tools": [{"type": "web_search_20250305", "max_uses": 5000}]}, 50),
        ("claude-haiku-4-5", {"fallbacks": [{"model": "claude-opus-4-8", "max_tokens": 20_000, "speed": "fast"}]}, 1),
        ("claude-haiku-4-5", {"tools": [{"type": "advisor_20260301", "model": "claude-opus-4-8", "max_uses": 1}]}, 3),
    ],
)
def test_maximum_cost_covers_what_the_request_permits(model, fields, min_usd):
    price_list = "openai" if model.startswith("gpt") else "anthropic"
    assert compute_max_usd(price_list, model, {"max_tokens": 10_000} | fields) >= min_usd


@pytest.mark.parametrize("limit", ["9000", -1, 0])
def test_maximum_cost_ignores_an_output_limit_that_an_invalid_one_could_override(limit):
    assert compute_max_usd("openai", "gpt-5.5", {"max_tokens": 1, "max_completion_tokens": limit}) > 3


def test_maximum_cost_of_the_default_tier_uses_the_standard_rates():
    assert compute_max_usd("openai", "gpt-5.5", {"max_tokens": 10_000, "service_tier": "default"}) < 0.31


def test_maximum_cost_covers_external_input_under_an_escaped_field_name():
    raw_body = rb'{"previous\u005fresponse_id": "r", "max_tokens": 1}'
    assert compute_max_usd("openai", "gpt-5.5", json.loads(raw_body), raw_body=raw_body) > 5


def test_maximum_cost_is_unknown_for_an_unlisted_tier_or_fallback_model():
    assert compute_max_usd("azure", "gpt-5.5", {"service_tier": "priority"}) is None
    assert compute_max_usd(None, "m", {"service_tier": "priority"}, Price(input=1)) is None
    assert compute_max_usd(None, "m", {"service_tier": "priority"}, Price(input=1, tier_multipliers={"priority": 2}))
    assert compute_max_usd("openrouter", "openai/gpt-4o", {"models": ["unlisted"]}) is None


def test_estimate_counts_the_input_of_a_custom_tool_call_once():
    decoder = OpenAIResponsesCodec().stream_decoder_type(RequestParameters("m"))
    item = {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "x" * 40}
    decoder.decode_event(json.dumps({"type": "response.custom_tool_call_input.delta", "delta": "x" * 40}).encode())
    assert decoder.omitted_character_count == 40
    decoder.decode_event(json.dumps({"type": "response.output_item.done", "item": item}).encode())
    assert decoder.omitted_character_count == 0


USAGE_KEYS = st.sampled_from(
    [
        *("cost", "cost_details", "is_byok", "cost_in_usd_ticks", "total_cost", "output_tokens", "total_tokens"),
        *("prompt_tokens_details", "completion_tokens_details", "input_tokens_details", "cache_read_input_tokens"),
        *("cached_tokens", "audio_tokens", "reasoning_tokens", "citation_tokens", "web_search_requests"),
        *("iterations", "type", "model", "speed", "service_tier", "server_tool_use"),
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["fast", "fallback_message", "message"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(USAGE_KEYS, values, max_size=4),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(USAGE_KEYS, JSON_VALUES, max_size=6))
def test_malformed_usage_has_a_nonnegative_cost(fields):
    body = {"usage": CHAT_COUNTS | MESSAGES_COUNTS | fields}
    for decode_usage in (decode_chat_usage, decode_responses_usage, decode_messages_usage):
        for price_list, model in [("perplexity", "sonar-deep-research"), ("google", "gemini-2.0-flash")]:
            assert compute_usd(price_list, model, decode_usage(body)) >= 0

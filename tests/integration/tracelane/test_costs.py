"""The record of a proxied call: its cost, which must equal that of `genai-prices`, its labels and its errors."""

import json
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from support.gateway import HELLO_MESSAGES
from support.ledger import read_ledger
from support.mock_provider import CHAT_COST_USD, build_chunk, build_completion, respond_with_completion
from support.shared_gateway import MESSAGES_STREAM, TEXT_MESSAGE, run_shared_gateway
from tracelane.providers.registry import PROVIDERS

PRICED_PROVIDERS = [name for name, provider in PROVIDERS.items() if provider.price_list]
LARGE_USAGE = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
DEVICE_ID = "ab" * 32


def build_models(build_deployment):
    return {
        "fast": build_deployment(),
        "flaky": build_deployment("/broken", model="gpt-4o", fallbacks=["fast"]),
        **{f"{name}/*": build_deployment(provider=name, model="*") for name in PRICED_PROVIDERS},
    }


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models, redact=["email"]) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.provider.respond = respond_with_completion
    return shared_gateway


def record_call(gateway, provider_response, path="/v1/chat/completions", key=None, headers=None, **fields):
    """Send a call to which the provider returns a body or a list of events, and return its span."""
    is_stream = isinstance(provider_response, list)
    gateway.provider.respond = lambda request: provider_response if is_stream else (200, provider_response)
    body = {"model": "fast", "messages": HELLO_MESSAGES, "max_tokens": 10, "stream": is_stream} | fields
    response = gateway.request("POST", path, body, key, headers)
    assert response.status == 200, response.body
    [span] = gateway.get_spans(response.trace_id)
    return span


def get_model_name(clause):
    """Return a name that a matching clause of `genai-prices` accepts, unless the clause is a regular expression."""
    [value] = vars(clause).values()
    return get_model_name(value[0]) if isinstance(value, list) else value


def record_priced_call(gateway, provider_name, model, context, input_tokens):
    """Return the span of a call with 20,000 cache reads, 3000 cache writes and 700 output tokens."""
    name = f"{provider_name}/{model}"
    if provider_name == "anthropic":
        cache_counts = {"cache_read_input_tokens": 20_000, "cache_creation_input_tokens": 3000}
        usage = {"input_tokens": input_tokens - 23_000, "output_tokens": 700, **cache_counts, **context}
        return record_call(gateway, TEXT_MESSAGE | {"usage": usage}, "/v1/messages", model=name)
    details = {"cached_tokens": 20_000, "cache_write_tokens": 3000}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": 700, "prompt_tokens_details": details}
    return record_call(gateway, build_completion(usage=usage, **context), model=name)


def list_price_cases(price_list):
    """Return a model and a price context for each combination of a tier, priced units and context thresholds."""
    [provider] = [provider for provider in get_snapshot().providers if provider.id == price_list]
    cases = {}
    for model in provider.models:
        variants = [variant.when for variant in model.price_variants or ()]
        for context in [{}, *(when for when in variants if when.keys() <= {"service_tier", "speed"})]:
            prices = vars(model.get_prices(datetime.now(UTC), context))
            if "input_mtok" in prices and model.is_match(get_model_name(model.match)):
                shape = (str(context), hasattr(prices["input_mtok"], "tiers"), *sorted(prices))
                cases[shape] = (get_model_name(model.match), context)
    return cases.values()


@pytest.mark.parametrize("provider_name", PRICED_PROVIDERS)
def test_recorded_cost_equals_genai_prices_for_every_tier(gateway, provider_name):
    price_list = PROVIDERS[provider_name].price_list
    cases = list_price_cases(price_list)
    assert cases
    for model, context in cases:
        has_thresholds = "Tiered" in repr(genai_prices.calc_price({}, model, provider_id=price_list).model_price)
        for input_tokens in (50_000, 300_000) if has_thresholds else (50_000,):
            span = record_priced_call(gateway, provider_name, model, context, input_tokens)
            expected_usage = genai_prices.Usage(
                input_tokens=input_tokens, output_tokens=700, cache_read_tokens=20_000, cache_write_tokens=3000
            )
            price = genai_prices.calc_price(expected_usage, model, provider_id=price_list, price_context=context)
            assert span["cost_usd"] == pytest.approx(float(price.total_price), abs=1e-9), (model, context)


@pytest.mark.parametrize(
    ("requested_tier", "served_tier", "expected_usd"),
    [("priority", "priority", 2.0), ("flex", "flex", 0.4), ("priority", "default", 0.8), ("priority", None, 2.0)],
)
def test_call_is_settled_by_the_tier_of_its_response(gateway, requested_tier, served_tier, expected_usd):
    served_fields = {"usage": LARGE_USAGE, "service_tier": served_tier}
    stream = [build_chunk({"content": "Hi"}, "stop", service_tier="auto"), build_chunk(**served_fields), "[DONE]"]
    for response in (build_completion(**served_fields), stream):
        span = record_call(gateway, response, model="openai/gpt-5.5", service_tier=requested_tier)
        assert span["cost_usd"] == expected_usd


def test_budget_and_ledger_have_the_cost_of_the_tier(gateway):
    key = gateway.create_key(budget_usd_monthly=1)
    response = build_completion(usage=LARGE_USAGE, service_tier="priority")
    record_call(gateway, response, key=key, model="openai/gpt-5.5", service_tier="priority")
    assert read_ledger(gateway)[-1]["payload"]["cost_usd"] == 2.0
    assert gateway.send_chat(key).status == 402


def test_key_with_a_budget_cannot_select_a_tier_without_a_price(gateway):
    key = gateway.create_key(budget_usd_monthly=1)
    error = gateway.send_chat(key, model="azure/gpt-5.5", service_tier="priority").json["error"]
    assert error["code"] == "price_unknown"
    assert "in the tier 'priority'" in error["message"]
    span = record_call(gateway, build_completion(), model="azure/gpt-5.5", service_tier="priority")
    assert span["attributes"]["tracelane.cost_incomplete"]


@pytest.mark.parametrize(
    ("usage", "expected_usd"),
    [
        ({"input_tokens": 70_000, "output_tokens": 10_000, "speed": "fast", "service_tier": "standard"}, 1.2),
        ({"input_tokens": 0, "output_tokens": 0, "server_tool_use": {"web_search_requests": 3}}, 0.03),
        (
            {
                "input_tokens": 2000,
                "output_tokens": 100,
                "iterations": [
                    {"type": "compaction", "input_tokens": 150_000, "output_tokens": 3000},
                    {"type": "message", "input_tokens": 2000, "output_tokens": 100},
                ],
            },
            0.8375,
        ),
    ],
    ids=["fast", "search", "compaction"],
)
def test_anthropic_usage_is_priced_in_bodies_and_streams(gateway, usage, expected_usd):
    start_event = {"type": "message_start", "message": TEXT_MESSAGE | {"content": [], "usage": {"input_tokens": 1}}}
    stream = [start_event, *MESSAGES_STREAM[1:4], MESSAGES_STREAM[4] | {"usage": usage}, MESSAGES_STREAM[5]]
    for response in (TEXT_MESSAGE | {"usage": usage}, stream):
        assert (
            record_call(gateway, response, "/v1/messages", model="anthropic/claude-opus-4-8")["cost_usd"]
            == expected_usd
        )


def test_responses_cache_writes_and_searches_are_priced_in_bodies_and_streams(gateway):
    usage = {"input_tokens": 200_000, "output_tokens": 0, "input_tokens_details": {"cache_write_tokens": 200_000}}
    output = [{"type": "web_search_call", "action": {"type": "search"}}]
    body = {"id": "resp_1", "status": "completed", "output": output, "usage": usage}
    expected_usage = genai_prices.Usage(input_tokens=200_000, cache_write_tokens=200_000, web_searches=1)
    expected_price = genai_prices.calc_price(expected_usage, "gpt-5.6", provider_id="openai")
    assert expected_price.model_price.cache_write_mtok
    for response in (body, [{"type": "response.completed", "response": body}]):
        span = record_call(gateway, response, "/v1/responses", model="openai/gpt-5.6", input="Hi")
        assert span["cost_usd"] == pytest.approx(float(expected_price.total_price))
        assert span["attributes"]["gen_ai.usage.cache_write.input_tokens"] == 200_000


def test_unreported_search_of_a_chat_completion_counts_against_the_budget(gateway):
    key = gateway.create_key(budget_usd_monthly=0.01)
    span = record_call(
        gateway, build_completion(), key=key, model="openai/gpt-4o-search-preview", web_search_options={}
    )
    assert span["cost_usd"] < 0.01
    assert span["attributes"]["tracelane.cost_incomplete"]
    assert gateway.send_chat(key).status == 402


def test_groq_stream_is_priced_from_x_groq(gateway):
    stream = [build_chunk({"content": "Hi"}, "stop", x_groq={"usage": LARGE_USAGE}), "[DONE]"]
    span = record_call(gateway, stream, model="groq/llama-3.3-70b-versatile")
    assert span["cost_usd"] == pytest.approx(0.059 + 0.0079)


def test_billed_attempt_that_is_failed_over_is_charged_at_its_own_price(gateway):
    failed_completion = build_completion(usage={"prompt_tokens": 1000, "completion_tokens": 0})
    failed_completion["choices"][0]["finish_reason"] = "error"
    gateway.provider.respond = lambda request: (
        200,
        failed_completion if "broken" in request.path else build_completion(),
    )
    [span] = gateway.get_spans(gateway.send_chat(model="flaky").trace_id)
    assert span["cost_usd"] == pytest.approx(0.0025 + CHAT_COST_USD)
    assert span["attributes"]["tracelane.failed_attempts"][0]["cost_usd"] == 0.0025


def send_failing_call(gateway, model):
    error = {"message": "Bad ann@example.com", "code": "engine_overloaded", "param": "quoted_prompt"}
    gateway.provider.respond = lambda request: (503, {"error": error}, {"x-request-id": "req_7f3"})
    return gateway.send_chat(model=model).trace_id


def test_provider_error_is_masked_and_searchable_in_each_attempt(gateway):
    trace_id = send_failing_call(gateway, "flaky")
    [span] = gateway.get_spans(trace_id)
    attributes = span["attributes"]
    [attempt] = attributes["tracelane.failed_attempts"]
    assert (attempt["status"], attempt["code"], attempt["request_id"]) == (503, "engine_overloaded", "req_7f3")
    assert attempt["details"] == attributes["tracelane.provider_error.details"] == {"param": "quoted_prompt"}
    assert "ann@example.com" not in json.dumps(span)
    for text in ("engine_overloaded", "req_7f3", "quoted_prompt"):
        assert [trace["trace_id"] for trace in gateway.list_traces(f"text={text}")] == [trace_id]


def test_provider_error_has_no_text_without_trace_content(tmp_path):
    with run_shared_gateway(tmp_path, build_models, trace_content=False) as gateway:
        [span] = gateway.get_spans(send_failing_call(gateway, "flaky"))
    assert span["attributes"]["tracelane.provider_error.code"] == "engine_overloaded"
    assert span["attributes"]["tracelane.provider_request_id"] == "req_7f3"
    assert "Bad" not in json.dumps(span)
    assert "quoted_prompt" not in json.dumps(span)


@pytest.mark.parametrize(
    ("fields", "headers", "user_id", "session_id"),
    [
        ({"user": "u1"}, {"x-claude-code-session-id": "s1"}, "u1", "s1"),
        ({"user": 42}, {}, "42", None),
        ({"user": ["u1"]}, {}, None, None),
        ({"safety_identifier": "u2"}, {}, "u2", None),
        ({"user": "u1"}, {"x-user-id": "Zoë".encode()}, "Zoë", None),
        ({"metadata": {"user_id": "{u3}"}}, {}, "{u3}", None),
        ({"metadata": {"user_id": '{"device_id":"d","account_uuid":"","session_id":"s2"}'}}, {}, "d", "s2"),
        ({"metadata": {"user_id": f"user_{DEVICE_ID}_account_a-1_session_b-2"}}, {"x-session-id": "s3"}, "a-1", "s3"),
    ],
)
def test_end_user_and_session_are_recorded(gateway, fields, headers, user_id, session_id):
    span = record_call(gateway, build_completion(), headers=headers, **fields)
    assert (span["user_id"], span["attributes"].get("user.id"), span["session_id"]) == (user_id, user_id, session_id)


def test_ledger_has_no_user_id_and_a_masked_business_reference(gateway):
    headers = {"x-business-reference": "order of ann@example.com"}
    span = record_call(gateway, build_completion(), headers=headers, user="ann@example.com")
    record_call(gateway, build_completion(), headers={"x-business-reference": "customer-9"}, user="customer-9")
    ledger_text = json.dumps(read_ledger(gateway)[-2:])
    assert "order of" in ledger_text
    assert not any(text in ledger_text for text in ("ann@example.com", "customer-9", span["user_id"]))
    assert b"ann@example.com" not in gateway.read_stored_bytes()

"""The totals of a trace and of a tenant: each call once, with the rejected calls and the failed attempts."""

import json
import time
from itertools import count, permutations

import pytest

from support.console import ConsoleClient
from support.gateway import DATABASE_BACKENDS, create_database
from support.mock_provider import CHAT_COST_USD, build_completion, respond_with_completion
from support.otlp import build_span, format_span_id, format_trace_id, ingest_spans
from support.shared_gateway import run_shared_gateway

# gpt-4o-mini's price for the tokens of `build_call_span`.
REPORTED_COST_USD = (10 * 0.15 + 5 * 0.6) / 1e6

_unique_numbers = count(1)


def build_models(build_deployment):
    return {
        "fast": build_deployment(),
        "flaky": build_deployment("/broken", model="gpt-4o", fallbacks=["fast"]),
        "limited": build_deployment(rpm=1),
        "keyless": build_deployment(api_key_env="UNSET_PROVIDER_KEY"),
        "claude": build_deployment(provider="anthropic", model="claude-sonnet-4-5", protocols=["messages"]),
    }


@pytest.fixture(scope="module", params=DATABASE_BACKENDS.values())
def shared_gateway(request, tmp_path_factory):
    with (
        create_database(request, request.param) as database_url,
        run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models, database_url) as gateway,
    ):
        yield gateway


@pytest.fixture
def tenant(shared_gateway):
    """The shared gateway, with the key of a new tenant."""
    master_key = shared_gateway.key
    shared_gateway.provider.respond = respond_with_completion
    shared_gateway.tenant_name = f"tenant-{next(_unique_numbers)}"
    shared_gateway.key = shared_gateway.create_key(tenant=shared_gateway.tenant_name)
    shared_gateway.master_key = master_key
    yield shared_gateway
    shared_gateway.key = master_key


def build_call_span(trace_number, span_number, parent_number=None, tokens=(10, 5), **fields):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.usage.input_tokens": {"intValue": tokens[0]},
        "gen_ai.usage.output_tokens": {"intValue": tokens[1]},
    }
    parent_id = format_span_id(parent_number or 0)
    return build_span(trace_number, span_number, attributes=attributes, parentSpanId=parent_id, **fields)


def build_traceparent(trace_number, span_number):
    return {"traceparent": f"00-{format_trace_id(trace_number)}-{format_span_id(span_number)}-01"}


def get_usage(gateway, query=""):
    return gateway.request("GET", f"/v1/usage?{query}").json


def get_totals(gateway, source="all"):
    total = get_usage(gateway, f"source={source}")["total"]
    return total["calls"], total["input_tokens"] + total["output_tokens"]


def test_two_instrumentors_of_one_call_count_once_in_any_order_and_batches(tenant):
    orders = [[[0, 1, 2]], *([[index] for index in order] for order in permutations(range(3)))]
    for trace_number, batches in enumerate(orders, 1):
        spans = [
            build_call_span(trace_number, 1),
            build_span(trace_number, 2, parentSpanId=format_span_id(1)),
            build_call_span(trace_number, 3, parent_number=2),
        ]
        for batch in [*batches, batches[0]]:
            ingest_spans(tenant, *(spans[index] for index in batch))
    assert [(trace["tokens"], trace["cost_usd"]) for trace in tenant.list_traces()] == [(15, REPORTED_COST_USD)] * 7
    assert get_totals(tenant) == get_totals(tenant, "otlp") == (7, 105)
    assert get_usage(tenant)["total"]["cost_usd"] == pytest.approx(7 * REPORTED_COST_USD)


def test_three_spans_of_one_proxied_call_count_once_in_either_order(tenant):
    for trace_number, order in enumerate([(1, 2), (2, 1)], 1):
        start_ns = time.time_ns()
        tenant.send_chat(headers=build_traceparent(trace_number, 2))
        fields = {"tokens": (1000, 100), "startTimeUnixNano": start_ns, "endTimeUnixNano": time.time_ns()}
        for span_number in order * 2:
            ingest_spans(tenant, build_call_span(trace_number, span_number, span_number - 1, **fields))
    assert [trace["tokens"] for trace in tenant.list_traces()] == [1100, 1100]
    assert get_totals(tenant) == get_totals(tenant, "otlp") == (2, 2200)


def test_cycle_of_parents_is_ingested(tenant):
    for span_number, parent_number in [(1, 2), (2, 1)]:
        ingest_spans(tenant, build_span(1, span_number, parentSpanId=format_span_id(parent_number)))
    assert ingest_spans(tenant, build_call_span(1, 3, 1), build_call_span(1, 4, 4)).status == 200
    assert get_totals(tenant) == (2, 30)


def test_call_inside_a_tool_of_another_call_is_a_second_call(tenant):
    tool_attributes = {"gen_ai.operation.name": "execute_tool"}
    tool_span = build_span(1, 2, attributes=tool_attributes, parentSpanId=format_span_id(1))
    ingest_spans(tenant, build_call_span(1, 1), tool_span, build_call_span(1, 3, parent_number=2))
    assert tenant.list_traces()[0]["tokens"] == 30
    assert get_totals(tenant) == (2, 30)


@pytest.mark.parametrize("is_reported_first", [False, True])
def test_reported_proxied_call_counts_once_beside_a_direct_call(tenant, is_reported_first):
    spans = [build_span(1, 1), build_call_span(1, 2, 1, tokens=(1000, 100)), build_call_span(1, 3, 1)]
    if is_reported_first:
        ingest_spans(tenant, *spans)
    tenant.send_chat(headers=build_traceparent(1, 2))
    if not is_reported_first:
        ingest_spans(tenant, *spans)
    [trace] = tenant.list_traces()
    assert (trace["tokens"], trace["cost_usd"]) == (1115, pytest.approx(CHAT_COST_USD + REPORTED_COST_USD))
    assert [get_totals(tenant, source) for source in ("all", "gateway", "otlp")] == [(2, 1115), (1, 1100), (2, 1115)]


def test_proxied_call_reported_without_trace_context_counts_once(tenant):
    start_ns = time.time_ns()
    tenant.send_chat()
    times = {"startTimeUnixNano": start_ns, "endTimeUnixNano": time.time_ns()}
    later_call = build_call_span(2, 1, tokens=(1000, 100))
    ingest_spans(tenant, build_call_span(1, 1, tokens=(1000, 100), **times), later_call)
    assert [trace["tokens"] for trace in tenant.list_traces()] == [1100] * 3
    assert get_totals(tenant) == (2, 2200)


def test_span_of_another_tenant_with_the_same_ids_hides_no_call(tenant):
    ingest_spans(tenant, build_call_span(77, 1))
    ingest_spans(tenant, build_call_span(77, 2, parent_number=1), key=tenant.master_key)
    assert get_totals(tenant) == (1, 15)


def test_rejected_calls_are_counted_by_key_and_reason_in_every_interface(tenant):
    def create_key(name, **limits):
        body = {"name": name, "tenant": tenant.tenant_name, "scope": ["chat"], **limits}
        return tenant.request("POST", "/v1/keys", body, tenant.master_key).json["rawKey"]

    flooding_key = create_key("flood", rate_limit_rpm=1)
    assert [tenant.send_chat(flooding_key).status for _ in range(4)] == [200, 429, 429, 429]
    spent_key = create_key("spent", budget_usd_monthly=1e-6)
    assert [tenant.send_chat(spent_key).status for _ in range(2)] == [200, 402]
    rejected_responses = [
        *(tenant.send_chat(model=model) for model in ("limited", "limited", "keyless", "absent")),
        tenant.send_chat(model="claude", n=2),
        tenant.request("POST", "/v1/responses", {"model": "fast", "background": True}),
    ][1:]
    assert all(response.status >= 400 and "x-trace-id" not in response.headers for response in rejected_responses)

    usage = get_usage(tenant)
    assert {(row["key_name"], row["reason"]): row["count"] for row in usage["rejections"]} == {
        ("flood", "rate_limit_exceeded"): 3,
        ("spent", "budget_exceeded"): 1,
        ("test", "model_rate_limited"): 1,
        ("test", "provider_not_configured"): 1,
        ("test", "unroutable_model"): 1,
        ("test", "untranslatable_request"): 1,
        ("test", "invalid_request"): 1,
    }
    assert (usage["total"]["calls"], usage["total"]["rejected"], len(tenant.list_traces())) == (3, 9, 3)
    overview = ConsoleClient(tenant, tenant.key).get_text("/")
    assert "Requests 12 Errors 0 0% Rejected 9 75%" in overview
    assert "flood rate_limit_exceeded 3" in overview
    assert "flood rate_limit_exceeded 3" in " ".join(tenant.run_tlane("usage").stdout.split())
    assert json.loads(tenant.run_tlane("usage", "--format=json", "--last=1h").stdout)["total"] == usage["total"]
    assert tenant.send_chat(key="unknown").status == 401
    metrics = tenant.request("GET", "/metrics").body.decode()
    assert 'tracelane_rejected_calls_total{reason="rate_limit_exceeded"} 3.0' in metrics
    assert 'tracelane_rejected_calls_total{reason="invalid_api_key"} 1.0' in metrics
    assert tenant.request("GET", "/v1/usage", key=tenant.master_key).json["rejections"] == []


def test_failed_attempts_behind_a_fallback_are_counted_by_deployment(tenant):
    tenant.provider.respond = lambda request: (503, {}) if "broken" in request.path else (200, build_completion())
    assert [tenant.send_chat(model="flaky").status for _ in range(2)] == [200, 200]
    deployment = "openai/gpt-4o (models.flaky)"
    assert get_usage(tenant)["failed_attempts"] == [{"deployment": deployment, "reason": "503", "count": 2}]
    assert f"{deployment} HTTP 503 2" in ConsoleClient(tenant, tenant.key).get_text("/")
    assert 'tracelane_failed_attempts_total{reason="503"} 2.0' in tenant.request("GET", "/metrics").body.decode()


@pytest.mark.database("sqlite", reason="the counts are held in memory")
def test_rejections_are_stored_at_shutdown_and_shown_without_any_call(gateway):
    gateway.send_chat(model="absent")
    gateway.stop()
    assert "Requests 1 Errors 0 0% Rejected 1 100%" in ConsoleClient(gateway.start()).get_text("/")


def test_span_that_one_request_repeats_counts_as_it_is_stored(tenant):
    ingest_spans(tenant, build_call_span(1, 1, tokens=(10, 5)), build_call_span(1, 1, tokens=(700, 70)))
    assert tenant.list_traces()[0]["tokens"] == 15
    assert get_totals(tenant) == (1, 15)


def test_call_without_output_replaces_only_an_enclosing_call_without_output(tenant):
    embeddings = [build_call_span(1, number, number - 1, tokens=(100, 0)) for number in (2, 3)]
    ingest_spans(tenant, build_call_span(1, 1), *embeddings)
    assert get_totals(tenant) == (2, 115)

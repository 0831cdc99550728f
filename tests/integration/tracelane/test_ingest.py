"""OTLP ingest, and the limits on request bodies."""

import gzip
import json
import random
import time
from collections import Counter

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from support.fuzzing import mutate_json
from support.otlp import (
    STATUS_ERROR,
    build_export_request,
    build_log_record,
    build_logs_request,
    build_span,
    encode_attributes,
    format_trace_id,
    get_trace_numbers,
    ingest_spans,
)
from support.paths import FIXTURES_DIRECTORY, SHARED_DIRECTORY, requires_shared_data
from support.polling import wait_until

GZIP_HEADERS = {"Content-Encoding": "gzip"}
PROTOBUF_HEADERS = {"Content-Type": "application/x-protobuf"}
OVERSIZED_HEADERS = {"Content-Length": str(2**30)}
DAY_SECONDS = 86_400


@pytest.fixture(scope="module")
def oversized_gzip_body():
    return gzip.compress(bytes(40 * 2**20), 1)


def build_nested_value(depth):
    value = {"stringValue": "x"}
    for _ in range(depth):
        value = {"arrayValue": {"values": [value]}}
    return value


def assert_requests_rejected(gateway, path, requests):
    """Post each `(body, headers, expected_status)`, and assert that nothing was stored or forwarded."""
    for body, headers, expected_status in requests:
        assert gateway.request("POST", path, body, headers=headers).status == expected_status, str(body)[:60]
    assert gateway.list_traces() == []
    assert gateway.provider.requests == []


@requires_shared_data
def test_ingest_of_the_otlp_json_example_stores_its_span(gateway):
    body = gzip.compress((SHARED_DIRECTORY / "data/otlp-trace.json").read_bytes())
    response = gateway.request("POST", "/v1/traces", body, headers=GZIP_HEADERS)
    assert (response.status, response.json) == (200, {})
    [span] = gateway.get_spans("5B8EFFF798038103D269B633813FC60C")
    assert span["span_id"] == "eee19b7ec3c1b174"
    assert span["duration_us"] == 10**6
    assert span["start_time"] == "2018-12-13T14:51:00.000000Z"


def test_ingest_with_invalid_or_oversized_body_stores_nothing(gateway, oversized_gzip_body):
    large_resource = build_span(1, attributes={"a": "x" * 60_000})
    spans_with_large_resource = {"resource": large_resource, "scopeSpans": [{"spans": [build_span(1)] * 2000}]}
    requests = [
        (build_export_request(build_span(2, traceId="xyz")), {}, 400),
        (build_export_request(build_span(1, attributes={"a": build_nested_value(40)})), {}, 400),
        ({"resource_spans": build_export_request(build_span(1))["resourceSpans"]}, {}, 400),
        (b'{"x":' + b"[" * 10**6, {}, 400),
        (gzip.compress(b"{}")[:-4], GZIP_HEADERS, 400),
        (build_export_request(*[{}] * 20_001), {}, 413),
        (oversized_gzip_body, GZIP_HEADERS, 413),
        ({"resourceSpans": [spans_with_large_resource]}, {}, 413),
        (b"", OVERSIZED_HEADERS, 413),
        (b"{}", {"Content-Type": "text/plain"}, 415),
    ]
    assert_requests_rejected(gateway, "/v1/traces", requests)


def test_chat_with_invalid_or_oversized_body_is_not_forwarded(gateway, oversized_gzip_body):
    requests = [
        (b'{"model":"fast","x":' + b"[" * 300 + b"]" * 300 + b"}", {}, 400),
        (b'{"model":"fast","model":"claude"}', {}, 400),
        (b"[]", {}, 400),
        ({"model": "fast", "messages": [{}] * 600_000}, {}, 413),
        (b"", OVERSIZED_HEADERS, 413),
        (oversized_gzip_body, GZIP_HEADERS, 413),
    ]
    assert_requests_rejected(gateway, "/v1/chat/completions", requests)


def test_ingest_with_invalid_protobuf_returns_a_protobuf_error(gateway):
    response = gateway.request("POST", "/v1/traces", b"\xff\xff", headers={"Content-Type": "application/x-protobuf"})
    assert (response.status, response.headers["content-type"]) == (400, "application/x-protobuf")
    assert "not valid OTLP protobuf" in Status.FromString(response.body).message
    assert gateway.list_traces() == []


def test_ingest_under_overload_is_retryable_and_serves_other_tenants(gateway):
    other_tenant_key = gateway.create_key(tenant="other")
    headers = {"Content-Length": str(32 * 2**20)}
    partial_uploads = [gateway.open_request("POST", "/v1/traces", bytes(20 * 2**20), headers=headers) for _ in range(2)]
    wait_until(lambda: gateway.request("POST", "/v1/traces", {}).status == 503)
    assert gateway.request("POST", "/v1/traces", {}).headers["retry-after"] == "1"
    assert gateway.request("POST", "/v1/traces", {}, key=other_tenant_key).status == 200
    for connection in partial_uploads:
        connection.close()
    wait_until(lambda: ingest_spans(gateway, build_span(1)).status == 200)


def test_lone_surrogate_is_replaced_in_storage_but_forwarded_unchanged(gateway, provider):
    text = "x\tlane_departure_warning_enabled \U0001f600 \\ud83d"
    assert ingest_spans(gateway, build_span(1, attributes={"a": text + "\ud83d"})).status == 200
    assert gateway.get_spans()[0]["attributes"] == {"a": text + "\ufffd"}
    assert gateway.send_chat(messages=[{"role": "user", "content": "\ud83d"}]).status == 200
    assert b'"\\ud83d"' in provider.requests[0].raw_body


def test_retention_and_trace_content_settings_apply_to_ingested_spans(gateway):
    ingest_spans(gateway, build_span(1, age_seconds=3 * DAY_SECONDS), build_span(2, age_seconds=DAY_SECONDS))
    gateway.stop()
    gateway.start(retention_days=2, trace_content=False)
    wait_until(lambda: get_trace_numbers(gateway.list_traces()) == [2])
    ingest_spans(gateway, build_span(3, attributes={"input.value": "private", "llm.model_name": "m"}))
    assert gateway.get_spans()[0]["attributes"] == {"llm.model_name": "m"}


def test_mutated_span_is_rejected_alone_or_readable(gateway):
    attributes = {
        "gen_ai.request.model": "m",
        "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]),
        "gen_ai.usage.input_tokens": {"intValue": 1},
        "list": {"arrayValue": {"values": [{"doubleValue": 1.5}, {"bytesValue": "AA=="}]}},
        "session.id": "s",
    }
    fields = {
        "kind": 1,
        "status": {"code": STATUS_ERROR, "message": "no"},
        "events": [{"name": "e", "timeUnixNano": "1"}],
    }
    rng = random.Random(9)
    rejected_counts = Counter()
    for trace_number in range(1, 51):
        mutated_span = mutate_json(build_span(trace_number, 2, attributes=attributes, **fields), rng, 0.03)
        response = ingest_spans(gateway, build_span(trace_number, 1), mutated_span)
        assert response.status == 200
        assert gateway.request("GET", f"/v1/traces/{format_trace_id(trace_number)}/spans").status == 200
        rejected_counts[response.json.get("partialSuccess", {}).get("rejectedSpans")] += 1
    assert rejected_counts[None] > 7
    assert rejected_counts["1"] > 7
    assert len(gateway.list_traces("limit=500")) == 50


def test_invalid_span_is_rejected_alone_with_its_reason(gateway):
    spans = [build_span(1), build_span(2, traceId="xyz"), build_span(3, kind=[]), build_span(4, status=None)]
    partial_success = ingest_spans(gateway, *spans).json["partialSuccess"]
    assert partial_success["rejectedSpans"] == "2"
    assert partial_success["errorMessage"].startswith("Span 2 was rejected: a traceId should be 32 hex digits")
    assert sorted(get_trace_numbers(gateway.list_traces())) == [1, 4]


def test_protobuf_request_gets_partial_success_in_protobuf(gateway):
    spans = [{"trace_id": b"t" * 16, "span_id": b"s" * 8}, {"trace_id": b"short"}]
    body = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": spans}]}]).SerializeToString()
    response = gateway.request("POST", "/v1/traces", body, headers=PROTOBUF_HEADERS)
    assert ExportTraceServiceResponse.FromString(response.body).partial_success.rejected_spans == 1
    body = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [{}, {}]}]}]).SerializeToString()
    response = gateway.request("POST", "/v1/logs", body, headers=PROTOBUF_HEADERS)
    assert ExportLogsServiceResponse.FromString(response.body).partial_success.rejected_log_records == 2


def test_log_records_join_their_span_in_any_order_and_once(gateway):
    messages = [("user", "yes"), ("assistant", "Sure?"), ("user", "yes")]
    time_ns = time.time_ns()
    for trace_number, paths in enumerate([("logs", "traces"), ("traces", "logs", "logs")], start=1):
        records = [
            build_log_record(trace_number, f"gen_ai.{role}.message", {"content": text}, time_ns=time_ns)
            for role, text in messages
        ]
        bodies = {
            "logs": build_logs_request(*records),
            "traces": build_export_request(build_span(trace_number, attributes={"gen_ai.request.model": "m"})),
        }
        for path in paths:
            assert gateway.request("POST", f"/v1/{path}", bodies[path]).json == {}
        [span] = gateway.get_spans(format_trace_id(trace_number))
        stored_messages = span["attributes"]["gen_ai.input.messages"]
        assert [(message["role"], message["parts"][0]["content"]) for message in stored_messages] == messages


def test_ingested_model_call_is_priced(gateway):
    usage = {"gen_ai.usage.input_tokens": 10_000, "gen_ai.usage.output_tokens": 1000}
    span = build_span(1)
    span["attributes"] = encode_attributes(
        {"gen_ai.system": "openai.chat", "ai.operationId": "x", "gen_ai.request.model": "gpt-4o-mini"}
        | usage
        | {"ai.usage.cachedInputTokens": 4000}
    )
    ingest_spans(gateway, span)
    assert gateway.get_spans()[0]["cost_usd"] == pytest.approx((6000 * 0.15 + 4000 * 0.075 + 1000 * 0.6) / 1e6)

    embedding = build_span(1, 2, age_seconds=-1)
    embedding["attributes"] = encode_attributes(
        {"openinference.span.kind": "EMBEDDING", "embedding.model_name": "text-embedding-3-small"}
        | {"llm.token_count.prompt": 50_000}
    )
    ingest_spans(gateway, embedding)
    [trace] = gateway.list_traces()
    assert (trace["tokens"], trace["models"]) == (61_000, ["gpt-4o-mini", "text-embedding-3-small"])
    assert trace["cost_usd"] == pytest.approx(0.0018 + 0.001)


@pytest.mark.parametrize("fixture_name", ["vercel-6.json", "openllmetry-numbered.json"])
def test_span_of_another_convention_is_replayed_and_becomes_a_case(gateway, fixture_name):
    gateway.request("POST", "/v1/traces", (FIXTURES_DIRECTORY / "spans" / fixture_name).read_bytes())
    [trace] = gateway.list_traces()
    assert "billing" in gateway.run_tlane("replay", trace["trace_id"]).stdout
    gateway.run_tlane("dataset", "add", "cases", "--trace", trace["trace_id"])
    assert "Which team handles invoices?" in str(gateway.execute_sql("SELECT task FROM dataset_cases"))

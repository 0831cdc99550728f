"""The console's sessions, CSRF protection and usage totals, over HTTP. The browser tests are in e2e/tracelane."""

import re
from urllib.parse import urlencode

import pytest

from support.console import ConsoleClient
from support.mock_provider import build_completion
from support.otlp import build_span, ingest_spans
from support.prompts import create_prompt

PROMOTION_FORM = {"action": "promote", "to_version_id": "1", "override_reason": "x"}
DAY_SECONDS = 86_400


def test_session_cookie_is_http_only_unstored_and_invalid_for_the_api(gateway):
    client = ConsoleClient(gateway, gateway.create_key())
    assert {"HttpOnly", "SameSite=lax"} <= set(client.sign_in_response.headers["set-cookie"].split("; "))
    assert client.cookie.partition("=")[2].encode() not in gateway.read_stored_bytes()
    assert client.get("/v1/traces").status == 401


def test_session_has_the_scopes_and_tenant_of_its_key(gateway):
    create_prompt(gateway)
    paths = (f"/traces/{gateway.send_chat().trace_id}", "/prompts/support")
    reader = ConsoleClient(gateway, gateway.create_key())
    other_tenant = ConsoleClient(gateway, gateway.create_key(tenant="other"))
    assert [reader.get(path).status for path in paths] == [200, 200]
    assert [other_tenant.get(path).status for path in paths] == [404, 404]
    assert "Send your first trace" in other_tenant.get_text("/")
    assert reader.post("/prompts/support", **PROMOTION_FORM).status == 403


def test_sign_in_with_invalid_key_or_without_read_scope_is_rejected(gateway):
    assert ConsoleClient(gateway, "wrong").sign_in_response.status == 401
    assert ConsoleClient(gateway, gateway.create_key(scope=["chat"])).sign_in_response.status == 403


def test_session_after_key_revocation_redirects_to_sign_in(gateway):
    client = ConsoleClient(gateway, gateway.create_key(name="reader"))
    gateway.run_tlane("key", "revoke", "reader")
    assert client.get("/traces?status=error").headers["location"] == "/sign-in?next=%2Ftraces%3Fstatus%3Derror"


def test_session_after_sign_out_redirects(gateway):
    client = ConsoleClient(gateway, gateway.create_key())
    assert client.post("/sign-out").status == 303
    assert client.get("/").status == 303


def test_session_after_expiry_redirects(gateway):
    client = ConsoleClient(gateway)
    assert client.get("/").status == 200
    gateway.execute_sql("UPDATE console_sessions SET expires_us = expires_us - 13 * 3600e6")
    assert client.get("/").status == 303


def test_form_with_wrong_csrf_token_or_origin_is_rejected(gateway):
    prompt = create_prompt(gateway)
    client = ConsoleClient(gateway)
    for token in ("", ConsoleClient(gateway).get_csrf_token()):
        assert client.post("/prompts/support", token=token, **PROMOTION_FORM).status == 403
    for headers in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://127.0.0.1:1"}):
        assert client.post("/prompts/support", headers, **PROMOTION_FORM).status == 403
    assert prompt.get_served_version() is None

    assert client.post("/prompts/support", {"Origin": gateway.url}, **PROMOTION_FORM).status == 303
    assert prompt.get_served_version() == 1


def test_page_has_a_content_security_policy(gateway):
    headers = ConsoleClient(gateway).get("/").headers
    assert "default-src 'none'; script-src 'self'" in headers["content-security-policy"]


def test_sign_in_with_external_next_url_redirects_to_the_root(gateway):
    for next_url in ("//example.test", "/\\example.test", "http://example.test", "/\t/example.test"):
        client = ConsoleClient(gateway, query=f"?{urlencode({'next': next_url})}")
        assert client.sign_in_response.headers["location"] == "/"


def build_model_call_span(span_number):
    """Return a call that lasts 10 ms * `span_number`. Those with odd numbers are three days old."""
    attributes = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": {"intValue": 10}}
    age_seconds = 3 * DAY_SECONDS if span_number % 2 else 0
    span = build_span(1, span_number, age_seconds=age_seconds, attributes=attributes)
    return span | {"endTimeUnixNano": int(span["startTimeUnixNano"]) + span_number * 10**7}


def test_overview_totals_match_the_calls_before_and_after_roll_up(gateway, provider):
    key = gateway.create_key(name="shop")
    for _ in range(3):
        gateway.send_chat(key=key)
    provider.respond = lambda request: (500, build_completion())
    gateway.send_chat(model="claude")
    call_spans = [build_model_call_span(span_number) for span_number in range(1, 101)]
    for _ in range(2):  # a resent batch counts once
        ingest_spans(gateway, *call_spans, build_span(1, 999))

    client = ConsoleClient(gateway)
    assert "Requests 104 Errors 1" in client.get_text("/?last=7d")
    overview = client.get_text("/?source=gateway")
    assert re.search(r"Requests 4 Errors 1 25% .* Tokens 3.3k Cost \$0.00054", overview)
    assert re.search(r"shop 3 0% .* master 1 100%", overview)
    assert "Requests 1 Errors 1" in client.get_text("/?model=claude-sonnet-4-5")
    assert "Requests 50 Errors 0" in client.get_text("/?source=otlp&last=24h")
    weekly_pattern = r"Requests 100 .*? p50 (\d+) ms Latency p95 (\d+) ms .* Tokens 1k Cost unknown"
    latencies_ms = re.search(weekly_pattern, client.get_text("/?source=otlp&last=7d")).groups()
    assert list(map(int, latencies_ms)) == pytest.approx([500, 950], rel=0.05)

    for table in ("usage_totals", "failure_totals"):
        gateway.execute_sql(f"UPDATE {table} SET start_s = start_s - 2 * 86400 + 60")
    gateway.stop()
    gateway.start()
    assert "Requests 104 Errors 1" in ConsoleClient(gateway).get_text("/")
    assert gateway.execute_sql("SELECT sum(calls), sum(start_s % 86400) FROM usage_totals") == [(104, 0)]
    assert gateway.execute_sql("SELECT failures, start_s % 86400 FROM failure_totals") == [(1, 0)]

"""API keys: scopes, tenants, expiry, rate limits and budgets."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from support.ledger import read_ledger
from support.mock_provider import build_completion
from support.polling import wait_until

ROUTES_BY_SCOPE = {
    "chat": [
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/responses"),
        ("POST", "/v1/embeddings"),
        ("POST", "/v1/messages"),
        ("POST", "/v1/messages/count_tokens"),
        ("GET", "/v1/models"),
    ],
    "ingest": [("POST", "/v1/traces")],
    "read": [("GET", "/v1/traces"), ("GET", "/v1/traces/abc/spans")],
    "master": [("GET", "/v1/keys"), ("POST", "/v1/keys"), ("GET", "/v1/keys/x"), ("DELETE", "/v1/keys/x")],
}


def test_key_commands_create_list_and_revoke_a_key(gateway):
    options = ("--name", "app", "--tenant", "acme", "--budget", "5", "--expires", "30d")
    secret = gateway.run_tlane("key", "create", *options).stdout.strip()
    assert gateway.send_chat(key=secret).status == 200
    key_table = gateway.run_tlane("key", "list").stdout
    assert re.search(rf"{secret[:12]} +app +acme +chat ingest +active .* \$0.00018 +\$5.00 ", key_table)
    assert "Only the master key" in gateway.run_tlane("key", "list", "--api-key", secret, expected_exit_code=1).stderr

    gateway.run_tlane("key", "revoke", "nobody", expected_exit_code=2)
    gateway.run_tlane("key", "revoke", "app")
    assert "revoked" in gateway.send_chat(key=secret).json["error"]["message"]
    gateway.stop()
    gateway.start()
    assert gateway.send_chat(key=secret).status == 401
    event_types = [row["event_type"] for row in read_ledger(gateway)]
    assert event_types == ["key.created", "chat.completions.request", "key.revoked"]


def test_data_routes_without_a_key_of_their_scope_are_rejected(gateway):
    for scope, routes in ROUTES_BY_SCOPE.items():
        other_scopes_key = gateway.create_key(scope=sorted({"chat", "ingest", "read", "admin"} - {scope}))
        keys = ("", "tlane_wrong", other_scopes_key)
        for method, path in routes:
            statuses = [gateway.request(method, path, {}, key=key).status for key in keys]
            assert statuses == [401, 401, 403], (method, path)


def test_key_creation_with_invalid_scope_or_expiry_is_rejected(gateway):
    for fields in ({"scope": ["all"]}, {"scope": ["chat"], "expires_at": "9999-12-31T23:59:59"}):
        assert gateway.request("POST", "/v1/keys", {"name": "x"} | fields).status == 400


def test_tenants_with_the_same_trace_id_see_only_their_spans(gateway):
    trace_id = "1" * 32
    keys = [gateway.create_key(tenant=name) for name in "abc"]
    for key in (keys[0], keys[0], keys[1]):
        gateway.send_chat(key=key, headers={"x-trace-id": trace_id})

    span_counts = [[trace["spans"] for trace in gateway.list_traces(key=key)] for key in keys]
    assert span_counts == [[2], [1], []]
    assert gateway.request("GET", f"/v1/traces/{trace_id}/spans", key=keys[2]).status == 404
    assert len({row["tenant_id"] for row in read_ledger(gateway)}) == 3


def test_key_after_its_expiry_is_rejected(gateway):
    gateway.send_chat()  # the first call loads the price data, which must not use up the key's lifetime
    key = gateway.create_key(expires_at=(datetime.now(UTC) + timedelta(seconds=1.5)).isoformat())
    assert gateway.send_chat(key=key).status == 200
    wait_until(lambda: gateway.request("GET", "/v1/auth/whoami", key=key).status == 401)


def test_rate_limit_under_concurrent_calls_is_exact(gateway):
    key = gateway.create_key(rate_limit_rpm=7)
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda _: gateway.send_chat(key=key), range(20)))
    assert sorted(response.status for response in responses) == [200] * 7 + [429] * 13
    assert all(0 < int(response.headers["retry-after"]) <= 60 for response in responses if response.status == 429)


@pytest.mark.parametrize("token_limit", [{"max_tokens": 100}, {"max_output_tokens": 1}, {}])
def test_budget_under_concurrent_calls_is_exact_and_persists_for_the_month(stopped_gateway, provider, token_limit):
    def respond_after_delay(request):
        time.sleep(0.05)
        return 200, build_completion()

    models = {
        "fast": stopped_gateway.build_deployment(price={"input": 0, "output": 10_000}),  # $1 per call
        "unpriced": stopped_gateway.build_deployment(model="mystery"),
    }
    gateway = stopped_gateway.start(models=models)
    provider.respond = respond_after_delay
    key = gateway.create_key(budget_usd_monthly=5)
    assert gateway.send_chat(key=key, model="unpriced").json["error"]["code"] == "price_unknown"
    with ThreadPoolExecutor(24) as pool:
        statuses = sorted(pool.map(lambda _: gateway.send_chat(key=key, **token_limit).status, range(24)))
    assert statuses == [200] * 5 + [402] * 19
    assert len(provider.requests) == 5

    gateway.stop()
    gateway.start(models=models)
    assert gateway.send_chat(key=key).status == 402
    assert json.loads(gateway.run_tlane("key", "list", "--json").stdout)[0]["spentUsdThisMonth"] == 5

    gateway.stop()
    gateway.execute_sql("UPDATE spend SET month = '2020-01'")
    gateway.start(models=models)
    assert gateway.send_chat(key=key).status == 200

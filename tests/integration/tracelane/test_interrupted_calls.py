"""However a translated call ends, it is recorded once and its reservation is released."""

import json
import threading
from itertools import count

import pytest

from support.gateway import HELLO_MESSAGES
from support.mock_provider import DISCONNECT, STALL
from support.polling import wait_until
from support.shared_gateway import CHAT_STREAM, MESSAGES_STREAM, run_shared_gateway
from support.translation import accumulate_stream

STALLED_RESPONSES = {
    "before the headers": STALL,
    "before the content": [MESSAGES_STREAM[0], STALL],
    "after the content": [*MESSAGES_STREAM[:3], STALL],
}
_serial_numbers = count()
BODY = {"input": HELLO_MESSAGES, "stream": True, "max_output_tokens": 9}


def build_models(build_deployment):
    claude = build_deployment(provider="anthropic", model="claude-sonnet-4-5")
    return {
        "claude": claude,
        "short-timeout": claude | {"timeout": 0.1},
        "chat-then-claude": build_deployment(protocols="chat", fallbacks=["claude"]),
        "claude-then-chat": claude | {"timeout": 0.1, "fallbacks": ["chat-only"]},
        "chat-only": build_deployment(protocols="chat"),
    }


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models) as gateway,
    ):
        monkeypatch.setattr("tracelane.proxy.client_stream.KEEP_ALIVE_INTERVAL_SECONDS", 0.02)
        yield gateway


def get_recorded_errors(gateway, key):
    traces = wait_until(lambda: gateway.list_traces(key=key))
    spans = [
        span
        for trace in traces
        for span in gateway.request("GET", f"/v1/traces/{trace['trace_id']}/spans", key=key).json
    ]
    return [json.loads(span["attributes"]).get("error.type") for span in spans]


def create_tenant_key(gateway):
    return gateway.create_key(tenant=f"tenant-{next(_serial_numbers)}", budget_usd_monthly=1)


def count_reservations(gateway):
    return gateway.execute_sql("SELECT COUNT(*) FROM holds")[0][0]


@pytest.mark.parametrize("model", ["claude", "chat-then-claude"])
@pytest.mark.parametrize("stage", STALLED_RESPONSES)
def test_client_disconnect_closes_the_upstream_request(gateway, stage, model):
    key = create_tenant_key(gateway)
    is_requested = threading.Event()

    def respond(request):
        if request.path.endswith("/completions"):
            return [DISCONNECT]
        is_requested.set()
        return STALLED_RESPONSES[stage]

    gateway.provider.respond = respond
    gateway.provider.client_disconnected.clear()
    connection = gateway.open_request("POST", "/v1/responses", BODY | {"model": model}, key)
    assert is_requested.wait(10)
    assert count_reservations(gateway) == 1
    connection.close()

    assert gateway.provider.client_disconnected.wait(10)
    assert get_recorded_errors(gateway, key) == ["client_disconnected"]
    assert count_reservations(gateway) == 0


@pytest.mark.parametrize("stage", STALLED_RESPONSES)
def test_provider_timeout_reaches_the_client(gateway, stage):
    key = create_tenant_key(gateway)
    gateway.provider.respond = lambda request: STALLED_RESPONSES[stage]

    response = gateway.request("POST", "/v1/responses", BODY | {"model": "short-timeout"}, key)

    assert b"provider_timeout" in response.body
    assert get_recorded_errors(gateway, key) == ["provider_timeout"]
    assert count_reservations(gateway) == 0


def test_failover_behind_keep_alives_gives_one_whole_stream(gateway):
    key = create_tenant_key(gateway)
    stalled_stream = STALLED_RESPONSES["before the content"]
    gateway.provider.respond = lambda request: CHAT_STREAM if request.path.endswith("/completions") else stalled_stream

    stream = gateway.request("POST", "/v1/responses", BODY | {"model": "claude-then-chat"}, key).body

    assert accumulate_stream("responses", stream)["output"][0]["content"][0]["text"] == "Hi"
    assert get_recorded_errors(gateway, key) == [None]
    assert count_reservations(gateway) == 0

"""The proxy over plain HTTP. The tests with the providers' own clients are in e2e/tracelane."""

import socket
from collections import Counter

import pytest

from support.gateway import HELLO_MESSAGES, PROVIDER_KEY
from support.ledger import read_ledger
from support.mock_provider import ANTHROPIC_MESSAGE, CHAT_USAGE, DISCONNECT, STALL, build_chunk
from support.polling import wait_until

FIRST_CHUNK = build_chunk({"role": "assistant", "content": "Hi"})
CHAT_STREAM = [FIRST_CHUNK, build_chunk({}, "stop"), build_chunk(usage=CHAT_USAGE), "[DONE]"]
FAILURES_BY_PATH_PREFIX = {
    "/500": (500, {}),
    "/401": (401, {}),
    "/400": (400, {}),
    "/stall": STALL,
    "/disconnect": [DISCONNECT],
    "/error-after-start": [
        {"type": "message_start", "message": ANTHROPIC_MESSAGE},
        {"type": "error", "error": {"type": "overloaded_error"}},
    ],
    "/error": [{"error": {"message": "x"}}],
}


def get_path_prefix(request):
    return request.path.partition("/v1")[0]


def collect_attempts(gateway, model, expected_status=200, call_count=1):
    """Stream `call_count` calls to `model`, and return the path prefix of each request that the provider received."""
    gateway.provider.respond = lambda request: FAILURES_BY_PATH_PREFIX.get(get_path_prefix(request), CHAT_STREAM)
    gateway.provider.requests.clear()
    for _ in range(call_count):
        assert gateway.send_chat(model=model, stream=True).status == expected_status
    return [get_path_prefix(request) for request in gateway.provider.requests]


@pytest.fixture
def failover_gateway(stopped_gateway):
    """A gateway with a model for each failure, named by its path prefix, that falls back to the model "healthy"."""
    build_deployment = stopped_gateway.build_deployment
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        unreachable_url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        models = {
            prefix: build_deployment(prefix, fallbacks=["healthy"], timeout=1) for prefix in FAILURES_BY_PATH_PREFIX
        }
        models |= {
            "healthy": build_deployment("/healthy"),
            "unreachable": build_deployment(api_base=unreachable_url, fallbacks=["/500"]),
            "no-fallback": build_deployment("/stall", timeout=0.2),
            "retried": build_deployment("/500", retries=2),
            "weighted": [build_deployment("/a", weight=3), build_deployment("/b")],
        }
        yield stopped_gateway.start(models=models)


def test_failover_after_provider_failure_uses_the_fallback(failover_gateway):
    for prefix in sorted(FAILURES_BY_PATH_PREFIX.keys() - {"/400"}):
        assert collect_attempts(failover_gateway, prefix) == [prefix, "/healthy"]

    assert collect_attempts(failover_gateway, "unreachable") == ["/500", "/healthy"]
    failed_attempts = failover_gateway.get_spans()[0]["attributes"]["tracelane.failed_attempts"]
    assert [attempt["error"] for attempt in failed_attempts] == ["provider_unavailable", "500"]


def test_failover_after_client_error_is_not_attempted(failover_gateway):
    assert collect_attempts(failover_gateway, "/400", expected_status=400) == ["/400"]


def test_timeout_without_fallback_returns_504(failover_gateway):
    assert collect_attempts(failover_gateway, "no-fallback", expected_status=504) == ["/stall"]


def test_server_error_with_retries_is_retried_then_returned(failover_gateway):
    assert collect_attempts(failover_gateway, "retried", expected_status=500) == ["/500"] * 3


def test_deployments_with_weights_receive_calls_in_proportion(failover_gateway):
    assert Counter(collect_attempts(failover_gateway, "weighted", call_count=8)) == {"/a": 6, "/b": 2}


def test_stream_when_provider_rejects_stream_options_is_resent_without_them(gateway, provider):
    def reject_stream_options(request):
        if "stream_options" in request.body:
            return 422, {"detail": "stream_options: extra field"}
        return CHAT_STREAM

    provider.respond = reject_stream_options
    assert gateway.send_chat(stream=True).body.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True], ids=["waiting", "streaming"])
def test_client_disconnect_closes_the_upstream_call_and_is_charged(gateway, provider, stream):
    provider.respond = lambda request: [FIRST_CHUNK, STALL] if stream else STALL
    body = {"model": "fast", "messages": HELLO_MESSAGES, "stream": stream}
    connection = gateway.open_request("POST", "/v1/chat/completions", body, key=gateway.create_key())
    wait_until(lambda: provider.requests)
    if stream:
        with connection.getresponse() as response:
            response.readline()
    connection.close()

    assert provider.client_disconnected.wait(20)
    wait_until(gateway.list_traces)
    assert gateway.get_spans()[0]["attributes"]["error.type"] == "client_disconnected"
    spent_usd = gateway.request("GET", "/v1/keys").json[0]["spentUsdThisMonth"]
    assert spent_usd == read_ledger(gateway)[-1]["payload"]["cost_usd"] > 0


@pytest.fixture
def azure_gateway(stopped_gateway, provider):
    deployment = {"provider": "azure", "model": "custom", "api_base": provider.url, "api_key_env": "PROVIDER_KEY"}
    return stopped_gateway.start(models={"new": deployment, "old": deployment | {"api_version": "2024-10-21"}})


def test_azure_url_depends_on_api_version(azure_gateway, provider):
    assert azure_gateway.send_chat(model="new").status == 200
    assert azure_gateway.send_chat(model="old").status == 200
    assert [request.path for request in provider.requests] == [
        "/openai/v1/chat/completions",
        "/openai/deployments/custom/chat/completions?api-version=2024-10-21",
    ]
    assert provider.requests[0].headers["api-key"] == PROVIDER_KEY


def test_unroutable_model_is_rejected_with_a_hint(azure_gateway):
    hints_by_model = {"nwe": "Did you mean 'new'", "gpt-4o": "Set OPENAI_API_KEY", "compatible/x": "api_base"}
    for model, hint in hints_by_model.items():
        response = azure_gateway.send_chat(model=model)
        assert response.status == 400
        assert hint in response.json["error"]["message"]


def test_call_without_trace_content_stores_usage_but_no_text(stopped_gateway, provider):
    gateway = stopped_gateway.start(trace_content=False)
    gateway.send_chat()
    assert gateway.get_spans()[0]["attributes"]["gen_ai.usage.output_tokens"] == 100
    provider.respond = lambda request: (400, {"error": {"message": "Hello is not allowed"}})
    gateway.send_chat()
    stored_bytes = gateway.read_stored_bytes()
    assert b"Hello" not in stored_bytes
    assert b"Hi there" not in stored_bytes


def test_response_of_unexpected_shape_is_forwarded_and_recorded(gateway, provider):
    mistyped_fields = {
        "choices": [None, {"message": 3}],
        "usage": {"prompt_tokens": "x"},
        "output": [{"role": 1, "content": [{"text": 2}]}],
        "content": [{}],
    }
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"):
        for body in (None, [1], mistyped_fields):
            provider.respond = lambda request, body=body: (200, body)
            assert gateway.request("POST", path, {"model": "fast", "messages": body, "input": body}).json == body
    assert len(read_ledger(gateway)) == 12

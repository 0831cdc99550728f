"""Config errors, the monitoring routes, and outages of the database."""

import time
from unittest.mock import Mock

import pytest

from support.ledger import read_ledger
from support.mock_provider import build_chunk, build_completion
from support.polling import wait_until


@pytest.fixture
def run_failing_serve(project, monkeypatch):
    """A function that runs `tlane serve`, asserts that it exits with 2, and returns its stderr."""
    # If the command accepted the input, it would otherwise never return.
    monkeypatch.setattr("uvicorn.Server.serve", Mock(side_effect=AssertionError("the gateway started")))

    def run(*arguments):
        return project.run_tlane("serve", "--port=0", "--otlp-port=0", *arguments, expected_exit_code=2).stderr

    return run


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        (
            "models:\n  a:\n    provider: openai\n    modle: x",
            "line 4: models.a[0].modle: unknown field. Did you mean 'model'",
        ),
        ("models: {a: {provider: opneai}}", "Did you mean 'openai'"),
        ("models: {a: {provider: compatible}}", "needs an api_base"),
        ("models: {a: {provider: openai, fallbacks: [b]}}", "falls back to 'b'"),
        ("models: {a: {provider: openai, api_key_env: sk-pasted-by-mistake}}", "not the key itself"),
    ],
    ids=["unknown field", "unknown provider", "no api_base", "unknown fallback", "key as variable name"],
)
def test_serve_with_invalid_config_names_the_error(project, run_failing_serve, config, expected_message):
    project.write("tracelane.yaml", config)
    stderr = run_failing_serve()
    assert expected_message in stderr
    assert "sk-pasted" not in stderr


def test_serve_with_invalid_rekor_url_names_the_flag(run_failing_serve):
    assert "--rekor-url: should be an http" in run_failing_serve("--rekor-url", "rekor.example")


def test_health_and_metrics_without_key_are_served_and_contain_no_ids(gateway):
    trace_id = gateway.send_chat().trace_id
    gateway.get_spans(trace_id)
    assert gateway.request("GET", "/health", key="").json["status"] == "ok"
    metrics = gateway.request("GET", "/metrics", key="").body.decode()
    assert 'tracelane_request_seconds_count{route="/v1/chat/completions",status="200"} 1' in metrics
    assert 'route="/v1/traces/{trace_id}/spans"' in metrics
    assert 'tracelane_tokens_total{direction="input"} 1000' in metrics
    assert trace_id not in metrics


def test_call_during_write_failure_fails_and_is_recorded_after_recovery(gateway, provider):
    gateway.execute_sql("ALTER TABLE ledger RENAME TO renamed_ledger")
    provider.respond = lambda request: [build_chunk({"content": "Hi"}, "stop"), "[DONE]"]
    stream = gateway.send_chat(stream=True).body
    assert b"audit_unavailable" in stream
    assert b"[DONE]" not in stream

    provider.respond = lambda request: (200, build_completion())
    time.sleep(1.5)  # longer than the writer's cooldown, so only the pending write can cause the 503s
    assert gateway.request("GET", "/health").status == 503
    assert gateway.send_chat().status == 503
    assert gateway.list_traces() == []

    gateway.execute_sql("ALTER TABLE renamed_ledger RENAME TO ledger")
    wait_until(lambda: gateway.send_chat().status == 200)
    assert len(provider.requests) == len(read_ledger(gateway)) == len(gateway.list_traces()) == 2
    assert "Hello" not in gateway.log

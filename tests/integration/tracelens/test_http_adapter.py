"""`HTTPAPIAdapter`, against a mock endpoint."""

import socket

import pytest

from support.factories import run_trials
from support.mock_provider import STALL
from support.remote_models import RateLimitedResponder, build_http_adapter
from tracelens import AuthConfig


def write_remote_agent(project, base_url, **config):
    """Write the module `remote`, whose `adapter` is an `HTTPAPIAdapter` with `config`."""
    project.write(
        "remote.py",
        f"""
        from tracelens import HTTPAdapterConfig, HTTPAPIAdapter

        adapter = HTTPAPIAdapter(HTTPAdapterConfig(base_url={base_url!r}, **{config!r}))
        """,
    )


@pytest.mark.parametrize(
    ("auth", "header_name", "header_value"),
    [
        ({"token": "t0ken"}, "Authorization", "Bearer t0ken"),
        ({"scheme": "api_key", "api_key_value": "k3y"}, "X-API-Key", "k3y"),
        ({"scheme": "custom", "custom_headers": {"X-Client": "tests"}}, "X-Client", "tests"),
    ],
)
def test_request_with_auth_scheme_is_sent_and_recorded(provider, auth, header_name, header_value):
    provider.respond = lambda request: (200, {"output": "ok"})
    adapter = build_http_adapter(provider.url, auth=AuthConfig(**auth))

    [trial] = run_trials(adapter).trials

    request = provider.requests[0]
    assert request.path == "/query"
    assert request.body == {"question": {"id": "a"}}
    assert request.headers[header_name] == header_value
    assert [call.tool_name for call in trial.transcript.tool_calls] == ["http_request"]
    assert run_trials(adapter).passed_count == 1, "the adapter must be reusable on a new event loop"


@pytest.mark.parametrize(
    ("http_status", "trial_status", "request_count"),
    [(429, "infra_error", 3), (503, "infra_error", 3), (401, "infra_error", 1), (422, "failed", 1), (307, "failed", 1)],
)
def test_error_response_sets_trial_status_and_retry_count(provider, http_status, trial_status, request_count):
    provider.respond = lambda request: (http_status, {}, {"Location": "/redirected"})

    [trial] = run_trials(build_http_adapter(provider.url)).trials

    assert trial.status == trial_status
    assert len(provider.requests) == request_count
    assert trial.transcript.tool_calls_count == request_count


def test_gate_502_responses_that_could_mask_regression_is_inconclusive(scripted_project, provider):
    def succeed_once(request):
        return (200, 1) if len(provider.requests) == 1 else (502, {})

    provider.respond = succeed_once
    scripted_project.create_baseline({"a": "1"})
    write_remote_agent(scripted_project, provider.url, retry={"max_retries": 0})

    gate = scripted_project.run_gate({"a": "1"}, "--adapter", "remote.adapter", expected_exit_code=2).gate

    assert "agent's server" in gate["reasons"][0]


def test_request_to_closed_port_is_infra_error():
    with socket.socket() as bound_socket:  # it reserves the port, and does not listen
        bound_socket.bind(("127.0.0.1", 0))
        _, port = bound_socket.getsockname()
        assert run_trials(build_http_adapter(f"http://127.0.0.1:{port}")).infra_error_count == 1


def test_retry_after_longer_than_timeout_is_honored_and_excluded_from_timeout(provider):
    provider.respond = RateLimitedResponder(retry_after_seconds=1.5)

    assert run_trials(build_http_adapter(provider.url), timeout_seconds=1).passed_count == 1

    first_time, second_time = provider.respond.request_times
    assert second_time - first_time >= 1.5


def test_stalled_response_is_agent_timeout_without_retry(provider):
    provider.respond = lambda request: STALL
    [trial] = run_trials(build_http_adapter(provider.url, timeout=0.5)).trials
    assert trial.status == "timeout"
    assert len(provider.requests) == 1


def test_token_echoed_in_error_response_is_redacted_from_all_outputs(scripted_project, provider):
    project = scripted_project
    provider.respond = lambda request: (400, {"error": f"invalid header {request.headers['Authorization']}"})
    project.write_scripts({"a": "1"})
    write_remote_agent(project, provider.url, auth={"token": "very-secret"})

    result = project.run_eval("--adapter", "remote.adapter", "--report", "report.md", "--html-report", "report.html")

    assert "invalid header Bearer [redacted]" in result.stdout
    assert "very-secret" not in result.output
    for name in ("results.json", "trials.json", "report.md", "report.html"):
        assert "very-secret" not in project.read_text(name)

"""No default retry hides the crash of an HTTP agent."""

import pytest

from support.factories import run_trials
from support.remote_models import QuestionAdapter, build_http_adapter
from tracelens import HTTPAdapterConfig, RetryConfig, run_suite
from tracelens.core.run_metrics import HTTP_RETRY_COUNT

CLOSED_CONNECTION = b""


def fail_every_third_request(provider, error_response):
    provider.respond = lambda request: error_response if len(provider.requests) % 3 == 0 else (200, {"output": "ok"})


@pytest.mark.parametrize(
    ("error_response", "expected_gate_status"),
    [
        ((500, {}), "blocked"),
        ((502, {}), "unevaluable"),
        ((504, {}), "unevaluable"),
        (CLOSED_CONNECTION, "unevaluable"),
    ],
)
def test_gate_http_agent_crashing_on_third_of_calls_does_not_pass(
    project, provider, error_response, expected_gate_status
):
    fail_every_third_request(provider, error_response)

    results = run_suite(
        eval_set=project.write("tasks.csv", "task_id,input,expected\na,a,ok\n"),
        adapter={"type": "http", "url": provider.url, "output_field": "output"},
        graders=["exact_match"],
        num_runs=12,
        max_concurrency=1,
        max_infra_retries=2,
        min_score=0.9,
    )

    assert results.gate.status == expected_gate_status
    assert len(provider.requests) == 12


def test_http_api_adapter_500_fails_trial_without_retry(provider):
    provider.respond = lambda request: (500, {})

    [trial] = run_trials(build_http_adapter(provider.url), max_infra_retries=2).trials

    assert trial.status == "failed"
    assert len(provider.requests) == 1


@pytest.mark.parametrize("status", [500, 502])
def test_http_api_adapter_status_listed_as_retryable_is_retried(provider, status):
    fail_every_third_request(provider, (status, {}))
    retry = RetryConfig(base_delay=0, retry_on_status_codes=[status])
    adapter = QuestionAdapter(HTTPAdapterConfig(base_url=provider.url, retry=retry))

    assert run_trials(adapter, num_runs=3, max_concurrency=1).passed_count == 3


def test_http_api_adapter_retried_429_is_counted_in_transcript(provider):
    fail_every_third_request(provider, (429, {}))

    batch = run_trials(build_http_adapter(provider.url), num_runs=3, max_concurrency=1)

    assert [trial.transcript.metadata.get(HTTP_RETRY_COUNT) for trial in batch.trials] == [None, None, 1]


@pytest.mark.parametrize("status", [400, 401])
def test_http_api_adapter_token_in_non_retryable_response_is_redacted_in_memory(provider, status):
    provider.respond = lambda request: (status, request.headers["Authorization"])

    [trial] = run_trials(build_http_adapter(provider.url, auth={"token": "very-secret"})).trials

    assert "Bearer [redacted]" in trial.error_message
    assert "very-secret" not in trial.error_traceback

"""Failover and retries, against a scripted upstream."""

import asyncio
import json

import aiohttp
import pytest

from support.mock_provider import CHAT_USAGE, build_chunk, encode_event
from support.shared_gateway import MESSAGES_STREAM
from tracelane.errors import GatewayError
from tracelane.providers.config import DeploymentConfig, GatewayConfig
from tracelane.providers.deployments import build_deployment
from tracelane.providers.endpoints import CHAT_COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from tracelane.proxy.context import create_request
from tracelane.proxy.failover import AttemptSequence
from tracelane.store.keys import ApiKey

API_KEY = ApiKey("key", "tenant", "name", "prefix", "hash", "chat", created_us=0)


class FakeHttpResponse:
    """The part of `aiohttp.ClientResponse` that the proxy uses. An exception among `chunks` is raised."""

    def __init__(self, status, headers, content_type, chunks):
        self.status = status
        self.headers = headers
        self.content_type = content_type
        self.content = self
        self.is_released = False
        self._chunks = chunks

    def at_eof(self):
        return not self._chunks

    async def readany(self):
        chunk = self._chunks.pop(0) if self._chunks else b""
        if isinstance(chunk, BaseException):
            raise chunk
        return chunk

    def release(self):
        self.is_released = True


def build_response(status, headers=None, body=None):
    default_body = {} if status < 300 else {"error": {"message": "The model failed."}}
    return FakeHttpResponse(status, headers or {}, "application/json", [json.dumps(body or default_body).encode()])


def build_stream(*events):
    chunks = [event if isinstance(event, BaseException) else encode_event(event) for event in events]
    return FakeHttpResponse(200, {}, "text/event-stream", chunks)


class FailoverScenario:
    """One deployment per keyword argument, whose value lists the response or exception of each attempt."""

    def __init__(self, *, retries=1, rpm=None, endpoint=CHAT_COMPLETIONS, **results_by_model):
        entry = DeploymentConfig(provider="compatible", api_base="http://provider.invalid", retries=retries, rpm=rpm)
        self.deployments = [build_deployment(GatewayConfig(), entry, model, lambda: 0.0) for model in results_by_model]
        self.sent_models = []
        self.exhausted_limits = []
        self.delays_seconds = []
        self.results = ()
        self._request = create_request(endpoint, API_KEY, b"{}", {}, {})
        self._results_by_model = results_by_model

    @property
    def error_codes(self):
        return [result.error and result.error.code for result in self.results]

    async def admit(self, rate_limit):
        if rate_limit in self.exhausted_limits:
            raise GatewayError("model_rate_limited", "The limit is reached.")

    def run(self):
        """Return the last attempt's result."""
        attempts = AttemptSequence(self, self, self._request, self.deployments, self._record_delay)
        try:
            asyncio.run(attempts.send(lambda: None))
        finally:
            self.results = attempts.finish(None)
        return self.results[-1]

    async def send(self, request, upstream_request):
        deployment = upstream_request.deployment
        self.sent_models.append(deployment.model)
        result = self._results_by_model[deployment.model].pop(0)
        if isinstance(result, BaseException):
            raise result
        return result

    async def _record_delay(self, delay_seconds):
        self.delays_seconds.append(delay_seconds)


@pytest.mark.parametrize("status", [200, 400, 413, 422])
def test_failover_success_or_client_error_is_returned_at_once(status):
    scenario = FailoverScenario(primary=[build_response(status)], secondary=[])
    assert scenario.run().status == status
    assert scenario.sent_models == ["primary"]
    assert not scenario.deployments[0].is_in_cooldown


@pytest.mark.parametrize("status", [401, 402, 403, 404, 408, 409, 429, 500, 529])
def test_failover_deployment_error_tries_next_without_delay(status):
    failed_response = build_response(status)
    scenario = FailoverScenario(primary=[failed_response], secondary=[build_response(200)])
    assert scenario.run().status == 200
    assert scenario.error_codes == [str(status), None]
    assert scenario.delays_seconds == []
    assert failed_response.is_released
    assert [deployment.is_in_cooldown for deployment in scenario.deployments] == [True, False]
    assert [attempt.may_be_billed for attempt in scenario.results] == [False, True]


def test_failover_all_attempts_fail_returns_last_response():
    last_response = build_response(503)
    scenario = FailoverScenario(a=[build_response(500), build_response(500)], b=[build_response(500), last_response])
    assert scenario.run().status == 503
    assert scenario.sent_models == ["a", "b", "a", "b"]


def test_retry_repeated_failures_back_off_exponentially_up_to_limit():
    scenario = FailoverScenario(retries=6, primary=[build_response(500) for _ in range(7)])
    scenario.run()
    expected_ranges = [(0.1, 0.2), (0.2, 0.4), (0.4, 0.8), (0.8, 1.6), (1.6, 2.0), (2.0, 2.0)]
    for delay_seconds, (minimum, maximum) in zip(scenario.delays_seconds, expected_ranges, strict=True):
        assert minimum <= delay_seconds <= maximum


def test_retry_short_retry_after_sets_delay():
    scenario = FailoverScenario(primary=[build_response(429, {"Retry-After": "1.5"}), build_response(200)])
    assert scenario.run().status == 200
    assert scenario.delays_seconds == [1.5]


@pytest.mark.parametrize(
    ("status", "headers"), [(401, {}), (429, {"Retry-After": "3"}), (500, {"x-should-retry": "false"})]
)
def test_retry_nonretryable_response_is_returned(status, headers):
    scenario = FailoverScenario(primary=[build_response(status, headers)])
    assert scenario.run().status == status
    assert scenario.sent_models == ["primary"]


@pytest.mark.parametrize("error_type", [aiohttp.ClientConnectionError, aiohttp.ConnectionTimeoutError])
def test_retry_connection_failure_is_retried_and_not_billed(error_type):
    scenario = FailoverScenario(primary=[error_type(), error_type()])
    with pytest.raises(GatewayError) as raised:
        scenario.run()
    assert raised.value.code == "provider_unavailable"
    assert "provider.invalid" not in str(raised.value)
    assert [attempt.may_be_billed for attempt in scenario.results] == [False, False]


def test_retry_read_timeout_is_not_retried_and_may_be_billed():
    scenario = FailoverScenario(primary=[TimeoutError()])
    with pytest.raises(GatewayError) as raised:
        scenario.run()
    assert raised.value.code == "provider_timeout"
    assert [attempt.may_be_billed for attempt in scenario.results] == [True]


def test_failover_stream_starting_with_error_tries_next():
    failed_stream = build_stream({"error": {"message": "Overloaded"}})
    scenario = FailoverScenario(primary=[failed_stream], secondary=[build_response(200)])
    scenario.run()
    assert scenario.error_codes == ["provider_error", None]


def test_failover_rate_limited_deployment_is_skipped():
    scenario = FailoverScenario(rpm=1, primary=[], secondary=[build_response(200)])
    scenario.exhausted_limits = [scenario.deployments[0].rate_limit]
    scenario.run()
    assert scenario.sent_models == ["secondary"]
    assert scenario.error_codes == ["model_rate_limited", None]


def test_failover_free_endpoint_ignores_rate_limit():
    scenario = FailoverScenario(rpm=1, endpoint=COUNT_TOKENS, primary=[build_response(200)])
    scenario.exhausted_limits = [scenario.deployments[0].rate_limit]
    assert scenario.run().status == 200


@pytest.mark.parametrize(
    "result", [asyncio.CancelledError(), build_stream({"type": "ping"}, asyncio.CancelledError())], ids=["post", "read"]
)
def test_attempt_canceled_while_waiting_has_result_that_may_be_billed(result):
    scenario = FailoverScenario(primary=[build_response(500)], secondary=[result])
    with pytest.raises(asyncio.CancelledError):
        scenario.run()
    assert [attempt.may_be_billed for attempt in scenario.results] == [False, True]


ROLE_CHUNK = build_chunk({"role": "assistant", "content": ""})
FAILED_GENERATION = {"choices": [{"message": {"content": "Ha"}, "finish_reason": "error"}], "usage": CHAT_USAGE}


def build_failed_event(code):
    return {"type": "response.failed", "response": {"error": {"code": code, "message": "Failed"}}}


@pytest.mark.parametrize(
    ("endpoint", "response", "expected_code", "may_be_billed"),
    [
        (CHAT_COMPLETIONS, build_response(200, body={"error": {"code": 429}}), "provider_error", False),
        (CHAT_COMPLETIONS, build_response(200, body={"error": {"code": 402}}), "402", False),
        (CHAT_COMPLETIONS, build_response(200, body={"error": "Unknown"}), "200", False),
        (CHAT_COMPLETIONS, build_response(200, body=FAILED_GENERATION), "provider_error", True),
        (CHAT_COMPLETIONS, build_response(413, body={"error": {"code": "rate_limit_exceeded"}}), "413", False),
        (CHAT_COMPLETIONS, build_stream(ROLE_CHUNK, build_chunk({}, "error")), "provider_error", False),
        (CHAT_COMPLETIONS, build_stream({"error": {"code": 502}, "usage": CHAT_USAGE}), "provider_error", True),
        (CHAT_COMPLETIONS, build_stream(ROLE_CHUNK, "[DONE]"), "provider_unavailable", False),
        (CHAT_COMPLETIONS, build_stream(ROLE_CHUNK), "provider_unavailable", False),
        (MESSAGES, build_stream(*MESSAGES_STREAM[:2], {"type": "error", "error": {}}), "provider_error", False),
        (RESPONSES, build_stream(build_failed_event("server_error")), "provider_error", False),
        (RESPONSES, build_stream(build_failed_event("insufficient_quota")), "402", False),
        (RESPONSES, build_response(200, body={"status": "failed", "error": {"code": 500}}), "provider_error", False),
    ],
)
def test_failover_failure_without_error_status_tries_next(endpoint, response, expected_code, may_be_billed):
    scenario = FailoverScenario(endpoint=endpoint, primary=[response], secondary=[build_response(200)])
    scenario.run()
    assert scenario.error_codes == [expected_code, None]
    assert scenario.results[0].may_be_billed is may_be_billed


@pytest.mark.parametrize(
    ("endpoint", "response"),
    [
        (RESPONSES, build_stream(build_failed_event("context_length_exceeded"))),
        (RESPONSES, build_stream(build_failed_event("image_too_large"))),
        (MESSAGES, build_stream({"type": "error", "error": {"type": "invalid_request_error"}})),
        (CHAT_COMPLETIONS, build_stream(ROLE_CHUNK, {"error": {"code": 400}})),
        (CHAT_COMPLETIONS, build_response(200, body={"error": {"code": 400}})),
    ],
)
def test_failover_request_error_inside_success_is_neither_retried_nor_failed_over(endpoint, response):
    scenario = FailoverScenario(endpoint=endpoint, primary=[response], secondary=[])
    scenario.run()
    assert scenario.error_codes == ["400"]
    assert not scenario.deployments[0].is_in_cooldown

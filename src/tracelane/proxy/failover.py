"""Tries deployments in order until one succeeds. The client has received no content, so any failure can be hidden."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tracelane.errors import GatewayError
from tracelane.providers.deployments import Deployment
from tracelane.providers.rate_limits import DeploymentLimiter
from tracelane.proxy.attempt import Attempt
from tracelane.proxy.context import AttemptResult, CallError, ProxyRequest
from tracelane.proxy.upstream import UpstreamClient
from tracelane.proxy.upstream_request import UpstreamRequest, build_upstream_request
from tracelens.core.outages import PROVIDER_OUTAGE_STATUSES, is_outage_code
from tracelens.transport.client import parse_retry_after

# These concern the deployment instead of the request: a retry would fail again, but another deployment may succeed.
# 200 is an unknown error inside a success, 424 Bedrock's model error, and 498 Groq's lack of flex capacity.
_FAILOVER_ONLY_CODES = frozenset({"200", "401", "402", "403", "404", "424", "498"})
# 409 is a lock timeout at the provider.
_RETRYABLE_CODES = frozenset({"provider_error", "409", *map(str, PROVIDER_OUTAGE_STATUSES)})


class _Failure(NamedTuple):
    retry_after_seconds: float | None
    """The minimum delay before a retry of the same deployment, or None if it must not be retried."""


class _PlannedAttempt(NamedTuple):
    upstream_request: UpstreamRequest
    retry_count: int
    delay_seconds: float


class AttemptSequence:
    """The attempts of one call. Every deployment is tried once before any is retried."""

    def __init__(
        self,
        upstream: UpstreamClient,
        limiter: DeploymentLimiter,
        request: ProxyRequest,
        deployments: list[Deployment],
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._upstream = upstream
        self._limiter = limiter
        self._request = request
        self._sleep = sleep
        # Each entry is a deployment, the number of its earlier attempts, and the delay before this one.
        self._queue = deque([(deployment, 0, 0.0) for deployment in deployments])
        self._results: list[AttemptResult] = []
        self._current_attempt: Attempt | None = None

    async def send(self, on_stream_accepted: Callable[[], None]) -> Attempt:
        """Return the first attempt that is not a deployment's failure.

        If all fail, return the last one, or raise its `GatewayError` if it has no response. If the request cannot
        be translated for any deployment, raise `untranslatable_request`.
        """
        plan = self._plan_next_attempt()
        if isinstance(plan, GatewayError):
            raise plan
        while True:
            if plan.delay_seconds:
                await self._sleep(plan.delay_seconds)
            attempt = self._current_attempt = Attempt(self._request, plan.upstream_request)
            try:
                if (rate_limit := plan.upstream_request.deployment.rate_limit) and not self._request.endpoint.is_free:
                    await self._limiter.admit(rate_limit)
                await attempt.send(self._upstream, on_stream_accepted)
            except GatewayError as error:
                next_plan = self._fail_over(plan, _classify_gateway_error(error), CallError(error.code, str(error)))
                if next_plan is None:
                    raise
            else:
                failure = _classify_provider_error(attempt)
                next_plan = self._fail_over(plan, failure, None) if failure else None
                if next_plan is None:
                    return attempt
            plan = next_plan

    def finish(self, error: CallError | None) -> tuple[AttemptResult, ...]:
        """End the running attempt, if there is one, with `error`. Return the result of every attempt."""
        if attempt := self._current_attempt:
            self._current_attempt = None
            self._results.append(attempt.finish(error))
        return tuple(self._results)

    def _fail_over(self, plan: _PlannedAttempt, failure: _Failure, error: CallError | None) -> _PlannedAttempt | None:
        """End the running attempt and return the next one's plan. If there is none, leave it running."""
        deployment = plan.upstream_request.deployment
        if not (error and error.code == "untranslatable_request"):
            deployment.start_cooldown()
        if failure.retry_after_seconds is not None:
            delay_seconds = deployment.retry_policy.compute_delay(plan.retry_count, failure.retry_after_seconds)
            if delay_seconds is not None:
                self._queue.append((deployment, plan.retry_count + 1, delay_seconds))
        result_index = len(self._results)
        next_plan = self._plan_next_attempt() if self._queue else None
        if not isinstance(next_plan, _PlannedAttempt):
            return None
        assert self._current_attempt is not None, "an attempt has just failed"
        self._results.insert(result_index, self._current_attempt.finish(error))
        self._current_attempt = None
        return next_plan

    def _plan_next_attempt(self) -> _PlannedAttempt | GatewayError:
        """Skip the deployments for which the request is untranslatable. If that is all, return the last one's error."""
        while True:
            deployment, retry_count, delay_seconds = self._queue.popleft()
            try:
                return _PlannedAttempt(build_upstream_request(self._request, deployment), retry_count, delay_seconds)
            except GatewayError as error:
                unsent_request = UpstreamRequest(deployment, self._request.endpoint, self._request.body)
                self._results.append(Attempt(self._request, unsent_request).finish(CallError(error.code, str(error))))
                if not self._queue:
                    return error


def _classify_gateway_error(error: GatewayError) -> _Failure:
    # Only a failed connection is retried. After a timeout, the provider may still be processing the request.
    return _Failure(0.0 if error.code == "provider_unavailable" else None)


def _classify_provider_error(attempt: Attempt) -> _Failure | None:
    """Return None for a success, or for an error in the request itself, which every deployment would reject."""
    error = attempt.error
    if error is None:
        return None
    if error.code in _RETRYABLE_CODES:
        headers = attempt.response_headers
        may_retry = headers.get("x-should-retry") != "false"
        return _Failure(parse_retry_after(headers.get("Retry-After", "")) if may_retry else None)
    # Groq reports a request above the account's tokens per minute as a 413 with the code of a rate limit.
    has_outage_code = error.provider_error and is_outage_code(error.provider_error.code)
    return _Failure(None) if error.code in _FAILOVER_ONLY_CODES or has_outage_code else None

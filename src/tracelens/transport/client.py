"""Sends JSON requests with bounded retries, and distinguishes infrastructure errors from error responses."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.request import getproxies

import aiohttp
from yarl import URL

from tracelens.core.outages import PROVIDER_OUTAGE_STATUSES, PROXY_ERROR_STATUSES, TRANSIENT_STATUSES
from tracelens.core.trial import InfraError, ServerError
from tracelens.support.errors import InputError
from tracelens.support.formatting import truncate_text
from tracelens.support.redaction import redact_text, register_secret
from tracelens.support.retry import RetryPolicy
from tracelens.support.secret_detection import is_secret_name
from tracelens.support.timeouts import Stopwatch, TimeLimitError, pause_timeouts
from tracelens.transport.config import HTTPAdapterConfig
from tracelens.transport.errors import HTTPStatusError

MAX_RESPONSE_BYTES = 64 * 2**20

# With a longer Retry-After, the request fails instead of being retried too early.
_MAX_RETRY_AFTER_SECONDS = 120.0
_MAX_CONNECT_TIMEOUT_SECONDS = 10
# Rejected credentials are no evidence about the agent's quality.
_AUTH_STATUSES = frozenset({401, 403, 407})
_AGENT_INFRA_STATUSES = TRANSIENT_STATUSES | _AUTH_STATUSES
# 402 is an exhausted balance or budget.
_PROVIDER_INFRA_STATUSES = PROVIDER_OUTAGE_STATUSES | _AUTH_STATUSES | {402}
_CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
# Shorter than servers' idle timeouts, so that the closing of an idle connection is not mistaken for a crash.
_AGENT_KEEPALIVE_SECONDS = 1.0
_PROVIDER_KEEPALIVE_SECONDS = 15.0


@dataclass(frozen=True)
class HTTPResponse:
    status: int
    data: Any
    """The parsed body, or its text if it is not JSON."""
    retry_after_seconds: float
    duration_ms: float


class JSONClient:
    def __init__(self, config: HTTPAdapterConfig, *, is_model_provider: bool = False) -> None:
        """The server is the agent under test, whose crashes must not be hidden, unless `is_model_provider` is true."""
        url = URL(config.url)
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError("base_url must start with http:// or https:// and name a host.")
        auth_headers = config.auth.headers() if config.auth else {}
        _register_credentials(url, auth_headers, config.extra_headers)
        self.display_url = str(url.with_user(None).with_query(None))
        self._config = config
        self._is_model_provider = is_model_provider
        self._headers = config.extra_headers | auth_headers
        self._retry_policy = RetryPolicy(
            max_retries=config.retry.max_retries,
            base_delay_seconds=config.retry.base_delay,
            backoff_factor=config.retry.backoff_factor,
            max_delay_seconds=config.retry.max_delay,
            max_retry_after_seconds=_MAX_RETRY_AFTER_SECONDS,
        )
        self._session: aiohttp.ClientSession | None = None
        self._session_loop: asyncio.AbstractEventLoop | None = None

    async def request(self, body: Any, on_response: Callable[[HTTPResponse], None] | None = None) -> Any:
        """Send `body`, and return the data of a successful response. Call `on_response` with every response.

        Raise `InfraError` for an outage or rejected credentials, `ServerError` for what is either an outage or the
        agent's crash, `HTTPStatusError` for any other error status, and `TimeoutError`.
        """
        retry_count = 0
        while True:
            try:
                response = await self._send_with_timeout(body)
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                failure = self._convert_connection_error(error)
                is_retryable = not isinstance(failure, ServerError)
                retry_after_seconds = 0.0
            else:
                if on_response:
                    on_response(response)
                if response.status < 300:
                    return response.data
                is_retryable = response.status in self._config.retry.retry_on_status_codes
                failure = self._convert_error_response(response, is_retryable)
                retry_after_seconds = response.retry_after_seconds
            delay_seconds = self._retry_policy.compute_delay(retry_count, retry_after_seconds)
            if not is_retryable or delay_seconds is None:
                raise failure
            retry_count += 1
            with pause_timeouts():
                await asyncio.sleep(delay_seconds)

    async def close(self) -> None:
        session = self._session
        self._session = None
        if session:
            await session.close()

    def _convert_connection_error(self, error: aiohttp.ClientError) -> Exception:
        cause = redact_text(f"{type(error).__name__}: {error}")
        if self._is_model_provider or isinstance(error, _CONNECT_ERRORS):
            return InfraError(f"Cannot reach {self.display_url}: {cause}")
        return ServerError(f"{self.display_url} closed the connection before its response was complete: {cause}")

    def _convert_error_response(self, response: HTTPResponse, is_retryable: bool) -> Exception:
        status = response.status
        message = redact_text(f"{self.display_url} returned {status}: {truncate_text(str(response.data), 300)}")
        if self._is_model_provider:
            return InfraError(message) if status in _PROVIDER_INFRA_STATUSES else HTTPStatusError(message, status)
        if status in PROXY_ERROR_STATUSES:
            # By listing the status as retryable, the user has declared it an outage.
            return InfraError(message) if is_retryable else ServerError(message)
        if status in _AGENT_INFRA_STATUSES:
            return InfraError(message)
        return ServerError(message) if is_retryable else HTTPStatusError(message, status)

    async def _send_with_timeout(self, body: Any) -> HTTPResponse:
        try:
            return await Stopwatch().run(self._send(body), self._config.timeout)
        except TimeLimitError:
            raise TimeoutError(f"{self.display_url} did not respond within {self._config.timeout:g} s") from None

    async def _send(self, body: Any) -> HTTPResponse:
        start_time = time.perf_counter()
        # A redirect could send the credentials to another host.
        request = self._get_session().request(
            self._config.method, self._config.url, json=body, headers=self._headers, allow_redirects=False
        )
        async with request as response:
            content = await self._read_content(response)
        text = content.decode(response.charset or "utf-8", errors="replace")
        try:
            data = json.loads(text)
        except ValueError:
            data = text
        retry_after_seconds = parse_retry_after(response.headers.get("Retry-After", ""))
        return HTTPResponse(response.status, data, retry_after_seconds, (time.perf_counter() - start_time) * 1000)

    async def _read_content(self, response: aiohttp.ClientResponse) -> bytearray:
        content = bytearray()
        async for chunk in response.content.iter_any():
            content += chunk
            if len(content) > MAX_RESPONSE_BYTES:
                message = f"The response from {self.display_url} is over the limit of 64 MiB"
                raise HTTPStatusError(message, response.status)
        return content

    def _get_session(self) -> aiohttp.ClientSession:
        """Return the session of the running event loop, which is created on first use."""
        loop = asyncio.get_running_loop()
        if self._session is None or self._session_loop is not loop:
            # The connect timeout expires first, so that an unreachable host is not mistaken for a slow agent.
            connect_timeout_seconds = min(self._config.timeout / 2, _MAX_CONNECT_TIMEOUT_SECONDS)
            keepalive_seconds = _PROVIDER_KEEPALIVE_SECONDS if self._is_model_provider else _AGENT_KEEPALIVE_SECONDS
            self._session_loop = loop
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive_seconds),
                timeout=aiohttp.ClientTimeout(connect=connect_timeout_seconds),
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=bool(getproxies()),
            )
        return self._session


def parse_retry_after(header_value: str) -> float:
    """Return the seconds that a Retry-After header, a number or a date, asks to wait, or 0 if it is invalid."""
    if date := parsedate_tz(header_value):
        return mktime_tz(date) - time.time()
    return float(header_value) if header_value.replace(".", "", 1).isdecimal() else 0.0


def _register_credentials(url: URL, auth_headers: dict[str, str], extra_headers: dict[str, str]) -> None:
    named_values = extra_headers | dict(url.query)
    named_secrets = [value for name, value in named_values.items() if is_secret_name(name)]
    for credential in (*auth_headers.values(), *named_secrets, url.password or ""):
        register_secret(credential.rpartition(" ")[2])  # without a scheme such as "Bearer"

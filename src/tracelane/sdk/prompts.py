"""Cached lookup of the prompt version that an environment serves."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus

from tracelane.client.api import GatewayClient, GatewayClientError, build_api_path
from tracelane.conventions import PROMPT_HEADER
from tracelane.sdk import lifecycle
from tracelane.sdk.sessions import current_prompt_label
from tracelens.support.prompt_template import render_prompt

_logger = logging.getLogger("tracelane")
_REQUEST_TIMEOUT_SECONDS = 2.0
_BACKGROUND_REFRESH_TIMEOUT_SECONDS = 0.2
_PERMANENT_ERROR_STATUSES = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
)


@dataclass(frozen=True)
class Prompt:
    name: str
    content: str
    version: int | None = None
    """None if `content` is the caller's fallback."""
    version_id: str | None = None
    model: str | None = None
    variables: Sequence[str] = ()

    @property
    def label(self) -> str:
        return f"{self.name}@{self.version or 'fallback'}"

    @property
    def headers(self) -> dict[str, str]:
        """Request headers that attribute a call through the gateway to this version."""
        return {PROMPT_HEADER: self.label}

    def render(self, **values: object) -> str:
        """Substitute `values` for the declared variables. A fallback declares none, so all `values` apply to it."""
        variables = self.variables if self.version else list(values)
        return render_prompt(self.content, variables, values)


@dataclass
class _CacheEntry:
    prompt: Prompt | None = None
    error: GatewayClientError | None = None
    """The error of the last request, if it failed."""
    refreshed_at: float = -math.inf
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def has_transient_error(self) -> bool:
        return self.error is not None and _is_transient(self.error)

    def is_expired(self, max_age_seconds: float) -> bool:
        return time.monotonic() - self.refreshed_at >= max_age_seconds

    def refresh(self, client: GatewayClient, name: str, env: str, max_age_seconds: float) -> None:
        with self.lock:
            if not self.is_expired(max_age_seconds):  # another thread has just refreshed it
                return
            try:
                self.prompt = _fetch_prompt(client, name, env)
                self.error = None
            except GatewayClientError as error:
                if _is_transient(error) and not self.has_transient_error:
                    _logger.warning("Cannot fetch the prompt %s: %s", name, error)
                # Set first, so that a concurrent reader never finds both the prompt and the error missing.
                self.error = error
                if not _is_transient(error):
                    self.prompt = None
            self.refreshed_at = time.monotonic()

    def refresh_in_background(self, client: GatewayClient, name: str, env: str, max_age_seconds: float) -> None:
        """Start a refresh unless one is running, and wait only as long as a healthy gateway takes to respond."""
        if self.lock.locked():
            return
        thread = threading.Thread(target=self.refresh, args=(client, name, env, max_age_seconds), daemon=True)
        thread.start()
        thread.join(_BACKGROUND_REFRESH_TIMEOUT_SECONDS)


_cache: dict[tuple[str, str, str, str], _CacheEntry] = {}


def get_prompt(name: str, env: str = "production", *, fallback: str | None = None, max_age: float = 5.0) -> Prompt:
    """Return the version of the prompt `name` that `env` serves, cached for `max_age` seconds.

    While the gateway is unavailable, return the cached version, or else `fallback`. Raise `GatewayClientError` if
    there is neither, or if the gateway rejects the request.
    """
    config = lifecycle.get_active_config()
    entry = _cache.setdefault((config.endpoint, config.api_key, name, env), _CacheEntry())
    if entry.is_expired(max_age):
        client = GatewayClient(config.endpoint, config.api_key, _REQUEST_TIMEOUT_SECONDS)
        if entry.has_transient_error and (entry.prompt or fallback is not None):
            # The application has waited for one failed request already, and has a prompt to continue with.
            entry.refresh_in_background(client, name, env, max_age)
        else:
            entry.refresh(client, name, env, max_age)
    prompt = entry.prompt
    error = entry.error
    if prompt:
        return prompt
    if error and (fallback is None or not _is_transient(error)):
        raise GatewayClientError(error.status, error.code, str(error))
    return Prompt(name, fallback or "")


@contextmanager
def use_prompt(
    name: str, env: str = "production", *, fallback: str | None = None, max_age: float = 5.0
) -> Iterator[Prompt]:
    """Yield the result of `get_prompt`, and attribute the block's spans and `session_headers()` to that version."""
    prompt = get_prompt(name, env, fallback=fallback, max_age=max_age)
    token = current_prompt_label.set(prompt.label)
    try:
        yield prompt
    finally:
        current_prompt_label.reset(token)


def _fetch_prompt(client: GatewayClient, name: str, env: str) -> Prompt:
    version = client.request_json("GET", build_api_path("prompts", name), env=env)
    return Prompt(
        name=name,
        content=version["content"],
        version=version["version_number"],
        version_id=version["prompt_version_id"],
        model=version["model_pin"],
        variables=version["template_variables"],
    )


def _is_transient(error: GatewayClientError) -> bool:
    return error.status not in _PERMANENT_ERROR_STATUSES

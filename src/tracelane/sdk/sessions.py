"""The current session and end user, which label spans, and the headers that propagate them to the gateway."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tracelane.conventions import (
    CONVERSATION_ID_HEADER,
    MAX_SESSION_ID_LENGTH,
    PROMPT_HEADER,
    TRACEPARENT_HEADER,
    USER_ID_HEADER,
    is_session_id,
)

_current_session_id: ContextVar[str | None] = ContextVar("tracelane_session", default=None)
_current_user_id: ContextVar[str | None] = ContextVar("tracelane_user", default=None)
current_prompt_label: ContextVar[str | None] = ContextVar("tracelane_prompt", default=None)
"""The `name@version` of the enclosing `use_prompt` block."""


def get_session() -> str | None:
    return _current_session_id.get()


def set_session(session_id: str | None) -> None:
    _current_session_id.set(None if session_id is None else _normalize_id(session_id, "session_id"))


@contextmanager
def use_session(session_id: str) -> Iterator[str]:
    yield from _set_temporarily(_current_session_id, _normalize_id(session_id, "session_id"))


def get_user() -> str | None:
    return _current_user_id.get()


def set_user(user_id: str | None) -> None:
    _current_user_id.set(None if user_id is None else _normalize_id(user_id, "user_id"))


@contextmanager
def use_user(user_id: str) -> Iterator[str]:
    """Label the spans in the block with the end user `user_id`, by which traces can be searched and erased."""
    yield from _set_temporarily(_current_user_id, _normalize_id(user_id, "user_id"))


def session_headers(session_id: str | None = None) -> dict[str, str]:
    """Return the headers that link a call through the gateway to the current session, user, prompt version and trace.

    Pass them as `extra_headers=session_headers()`. `session_id` overrides the current session.
    """
    headers = {
        CONVERSATION_ID_HEADER: get_session() if session_id is None else _normalize_id(session_id, "session_id"),
        USER_ID_HEADER: get_user(),
        PROMPT_HEADER: current_prompt_label.get(),
        TRACEPARENT_HEADER: _build_traceparent(),
    }
    return {name: value for name, value in headers.items() if value}


def _build_traceparent() -> str | None:
    """Return the W3C `traceparent` value of the current span, if there is one, without importing OpenTelemetry."""
    trace_module = sys.modules.get("opentelemetry.trace")
    if trace_module is None:
        return None
    context = trace_module.get_current_span().get_span_context()
    if not context.is_valid:
        return None
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def _set_temporarily(variable: ContextVar[str | None], value: str) -> Iterator[str]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def _normalize_id(value: object, parameter_name: str) -> str:
    text = str(value).strip()
    if not is_session_id(text):
        raise ValueError(f"`{parameter_name}` must have 1 to {MAX_SESSION_ID_LENGTH} printable ASCII characters.")
    return text

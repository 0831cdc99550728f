"""Describes a call's failed attempts and its provider's error, for the trace page and `tlane trace`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracelane.formatting import format_usd
from tracelens.core.span_messages import decode_json_attribute, filter_mappings
from tracelens.support.formatting import format_value

_ERROR_ATTRIBUTES_BY_LABEL = {
    "Error": "error.type",
    "HTTP status": "http.response.status_code",
    "Provider's code": "tracelane.provider_error.code",
    "Provider's type": "tracelane.provider_error.type",
    "Provider's details": "tracelane.provider_error.details",
    "Provider's request id": "tracelane.provider_request_id",
}


class FailedAttempt(NamedTuple):
    deployment: str
    summary: str
    message: str


def list_failed_attempts(attributes: Mapping[str, Any]) -> list[FailedAttempt]:
    attempts = filter_mappings(decode_json_attribute(attributes.get("tracelane.failed_attempts")))
    return [
        FailedAttempt(
            str(attempt.get("deployment", "")), _summarize_attempt(attempt), str(attempt.get("message") or "")
        )
        for attempt in attempts
    ]


def get_error_details(attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return what a failed span records about its error, by label."""
    details = {
        label: format_value(attributes[name])
        for label, name in _ERROR_ATTRIBUTES_BY_LABEL.items()
        if name in attributes
    }
    if "Error" in details and details["Error"] == details.get("HTTP status"):
        del details["Error"]
    return details


def _summarize_attempt(attempt: Mapping[str, Any]) -> str:
    # The error is often the status or the code itself.
    reasons = dict.fromkeys(str(attempt[name]) for name in ("status", "error", "code") if attempt.get(name))
    parts = [f"HTTP {reason}" if reason.isdecimal() else reason for reason in reasons]
    if isinstance(duration_ms := attempt.get("duration_ms"), int | float):
        parts.append(f"{duration_ms:,.0f} ms")
    if isinstance(cost_usd := attempt.get("cost_usd"), int | float):
        parts.append(format_usd(cost_usd))
    if request_id := attempt.get("request_id"):
        parts.append(f"request {request_id}")
    return ", ".join(parts)

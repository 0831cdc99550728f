"""The gateway's coded errors. Only `server/responses.py` maps a code to an HTTP status."""

from collections.abc import Mapping
from typing import Literal

from tracelens.support.errors import ReportedError

type ErrorCode = Literal[
    "already_running",
    "audit_unavailable",
    "blocked_by_eval",
    "blocked_by_policy",
    "body_too_large",
    "budget_exceeded",
    "budget_held",
    "case_conflict",
    "content_not_captured",
    "dataset_ambiguous",
    "dataset_empty",
    "dataset_full",
    "dataset_in_use",
    "dataset_not_found",
    "dataset_not_frozen",
    "eval_failed",
    "foreign_form",
    "insufficient_scope",
    "invalid_api_key",
    "invalid_json",
    "invalid_otlp",
    "invalid_request",
    "item_not_found",
    "key_not_found",
    "ledger_broken",
    "master_key_required",
    "model_not_found",
    "model_rate_limited",
    "no_such_route",
    "nothing_served",
    "overloaded",
    "price_unknown",
    "prompt_not_found",
    "provider_not_configured",
    "provider_timeout",
    "provider_unavailable",
    "rate_limit_exceeded",
    "request_timeout",
    "resource_not_found",
    "response_too_large",
    "run_not_found",
    "seed_abandoned",
    "snapshot_not_found",
    "span_not_found",
    "stream_cut",
    "tenant_not_found",
    "too_many_spans",
    "trace_not_found",
    "unroutable_model",
    "unsupported_encoding",
    "unsupported_media_type",
    "untranslatable_request",
    "untranslatable_response",
    "version_not_found",
    "websocket_not_supported",
]


class GatewayError(ReportedError):
    """A request that the gateway rejects or cannot serve. Clients read `code`, so each code is public API.

    `retry_after` is in seconds, and `details` are extra fields of the error response.
    """

    exit_code = 1

    def __init__(
        self, code: ErrorCode, message: str, retry_after: int | None = None, details: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after
        self.details = dict(details or {})

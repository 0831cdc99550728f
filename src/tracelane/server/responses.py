"""JSON responses, and the HTTP status of each error code."""

from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from tracelane.errors import ErrorCode, GatewayError

_STATUS_BY_CODE: dict[ErrorCode, int] = {
    "dataset_not_frozen": 400,
    "invalid_json": 400,
    "invalid_otlp": 400,
    "invalid_request": 400,
    "provider_not_configured": 400,
    "unroutable_model": 400,
    "untranslatable_request": 400,
    "invalid_api_key": 401,
    "budget_exceeded": 402,
    "price_unknown": 402,
    "foreign_form": 403,
    "insufficient_scope": 403,
    "master_key_required": 403,
    "dataset_not_found": 404,
    "item_not_found": 404,
    "key_not_found": 404,
    "model_not_found": 404,
    "no_such_route": 404,
    "nothing_served": 404,
    "prompt_not_found": 404,
    "resource_not_found": 404,
    "run_not_found": 404,
    "snapshot_not_found": 404,
    "span_not_found": 404,
    "tenant_not_found": 404,
    "trace_not_found": 404,
    "version_not_found": 404,
    "request_timeout": 408,
    "already_running": 409,
    "blocked_by_eval": 409,
    "blocked_by_policy": 409,
    "case_conflict": 409,
    "dataset_ambiguous": 409,
    "dataset_empty": 409,
    "dataset_full": 409,
    "dataset_in_use": 409,
    "ledger_broken": 409,
    "seed_abandoned": 409,
    "body_too_large": 413,
    "too_many_spans": 413,
    "unsupported_encoding": 415,
    "unsupported_media_type": 415,
    "content_not_captured": 422,
    "websocket_not_supported": 426,
    "budget_held": 429,
    "model_rate_limited": 429,
    "rate_limit_exceeded": 429,
    "eval_failed": 500,
    "provider_unavailable": 502,
    "response_too_large": 502,
    "stream_cut": 502,
    "untranslatable_response": 502,
    "audit_unavailable": 503,
    "overloaded": 503,
    "provider_timeout": 504,
}


def get_http_status(error: GatewayError) -> int:
    return _STATUS_BY_CODE[error.code]


def build_json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def build_error_headers(error: GatewayError) -> dict[str, str]:
    return {"retry-after": str(error.retry_after)} if error.retry_after else {}

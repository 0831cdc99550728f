"""The HTTP statuses and error codes with which a server reports an outage."""

import re
from collections.abc import Mapping

# From any server, including the agent's own. 529 is Anthropic's "overloaded".
TRANSIENT_STATUSES = frozenset({408, 429, 502, 503, 504, 529})
# A model provider's 500 is an outage too, whereas that of an agent or its tool is a crash.
PROVIDER_OUTAGE_STATUSES = TRANSIENT_STATUSES | frozenset(range(500, 600))
# A reverse proxy also responds with these when the agent behind it crashes or hangs.
PROXY_ERROR_STATUSES = frozenset({502, 504})

ERROR_FINISH_REASON = "error"
"""The finish reason of a response with status 200 whose generation failed at the provider."""

# In lowercase, because Bedrock capitalizes a code in a response but not in a stream.
_OUTAGE_CODES = frozenset(
    {
        # Anthropic
        "api_error",
        "overloaded_error",
        "rate_limit_error",
        "timeout_error",
        # OpenAI and compatible providers
        "internal_server_error",
        "rate_limit_exceeded",
        "server_error",
        "server_is_overloaded",
        "service_unavailable",
        "service_unavailable_error",
        "vector_store_timeout",
        # Google
        "deadline_exceeded",
        "resource_exhausted",
        # AWS
        "internalserverexception",
        "modelstreamerrorexception",
        "modeltimeoutexception",
        "provisionedthroughputexceededexception",
        "requestlimitexceeded",
        "serviceunavailableexception",
        "throttling",
        "throttlingexception",
        "toomanyrequestsexception",
        # The Traceward gateway
        "audit_unavailable",
        "budget_held",
        "model_rate_limited",
        "overloaded",
        "provider_error",
        "provider_timeout",
        "provider_unavailable",
        "stream_cut",
    }
)
# The codes whose status is not the default: 503 for an outage, and 400 for an error in the request.
_STATUSES_BY_CODE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "unauthenticated": 401,
    "billing_error": 402,
    "insufficient_quota": 402,
    "data_residency_mismatch": 403,
    "permission_denied": 403,
    "permission_error": 403,
    "model_not_found": 404,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "resource_exhausted": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
# Errors in the request itself, which every deployment would report again. OpenAI has a dozen for images.
_REQUEST_ERROR_CODE = re.compile(
    r"invalid_\w+|\w*image\w*|\w+_policy(_violation)?|content_filter|context_length_exceeded"
    r"|string_above_max_length|badrequesterror|validationexception"
)
_OUTAGE_STATUS_CODES = frozenset(str(status) for status in PROVIDER_OUTAGE_STATUSES)


def is_provider_outage_status(status: int) -> bool:
    return status in PROVIDER_OUTAGE_STATUSES


def is_outage_code(code: object) -> bool:
    """Return whether `code`, a provider's error code or an HTTP status, denotes an outage."""
    normalized_code = str(code).lower()
    return normalized_code in _OUTAGE_CODES or normalized_code in _OUTAGE_STATUS_CODES


def infer_error_status(*codes: str | None) -> int | None:
    """Return the HTTP status that the first known one of `codes` implies, for an error inside a success."""
    for code in filter(None, codes):
        normalized_code = code.lower()
        if re.fullmatch(r"[45][0-9][0-9]", code):
            return int(code)
        if normalized_code in _STATUSES_BY_CODE:
            return _STATUSES_BY_CODE[normalized_code]
        if normalized_code in _OUTAGE_CODES:
            return 503
        if _REQUEST_ERROR_CODE.fullmatch(normalized_code):
            return 400
    return None


def is_outage_body(body: object) -> bool:
    """Return whether `body`, an error object or a response or event that contains one, denotes an outage."""
    if not isinstance(body, Mapping):
        return False
    error = body.get("error")
    fields = error if isinstance(error, Mapping) else body
    return any(is_outage_code(fields.get(name)) for name in ("code", "type", "status_code"))

"""Encodes a provider's error in the form that the clients of each protocol recognize."""

import re
from typing import NamedTuple

from tracelens.llm.json_values import JsonObject
from tracelens.llm.provider_errors import ProviderError

_ANTHROPIC_OVERLOADED_STATUS = 529
_ANTHROPIC_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    _ANTHROPIC_OVERLOADED_STATUS: "overloaded_error",
}
_OPENAI_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_CONTEXT_LENGTH_CODE = "context_length_exceeded"
_CONTEXT_LENGTH_PATTERN = (
    r"(?i)prompt is too long|input is too long|maximum (context|prompt) length|exceeds? (the )?(available )?context"
    r"|reduce the length of the messages|input token count.{0,30}exceeds|longer than the model's context length"
)
# The wordings of OpenAI and vLLM, and of Anthropic.
_TOKEN_COUNT_PATTERNS = (
    r"context length is (?P<window>\d{1,9}) tokens.{0,80}?"
    r"(?:resulted in |request has |contains (?:at least )?|tokens \()(?P<input>\d{1,9})",
    r"exceed context limit: (?P<input>\d{1,9}) \+ \d+ > (?P<window>\d{1,9})",
)


class ContextOverflow(NamedTuple):
    input_tokens: int
    context_window: int


def parse_context_overflow(message: str) -> ContextOverflow | None:
    for pattern in _TOKEN_COUNT_PATTERNS:
        if match := re.search(pattern, message):
            return ContextOverflow(int(match["input"]), int(match["window"]))
    return None


def encode_anthropic_error(status: int, error: ProviderError) -> tuple[int, JsonObject]:
    message = error.message
    if _is_context_overflow(status, error):
        status = 400
        message = _format_context_overflow(message)
    error_type = _ANTHROPIC_ERROR_TYPES.get(status) or _ANTHROPIC_ERROR_TYPES[500 if status >= 500 else 400]
    return status, {"type": "error", "error": {"type": error_type, "message": message, "code": error.code}}


def encode_openai_error(status: int, error: ProviderError) -> tuple[int, JsonObject]:
    code = error.code or _OPENAI_ERROR_CODES.get(status) or error.type
    if _is_context_overflow(status, error):
        status = 400
        code = _CONTEXT_LENGTH_CODE
    if status == _ANTHROPIC_OVERLOADED_STATUS:
        status = 503
    error_type = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": error.message, "type": error_type, "param": None, "code": code}}


def _is_context_overflow(status: int, error: ProviderError) -> bool:
    if error.code == _CONTEXT_LENGTH_CODE:
        return True
    return status != 429 and re.search(_CONTEXT_LENGTH_PATTERN, error.message) is not None


def _format_context_overflow(message: str) -> str:
    """Return `message` after Anthropic's wording, at which Claude Code compacts the conversation."""
    overflow = parse_context_overflow(message)
    if overflow is None or overflow.input_tokens <= overflow.context_window:
        return f"prompt is too long. {message}"
    return f"prompt is too long: {overflow.input_tokens} tokens > {overflow.context_window} maximum. {message}"

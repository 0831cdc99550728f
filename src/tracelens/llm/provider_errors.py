"""Reads a provider's error from a response or a stream event, in any of the shapes that providers use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracelens.core.outages import ERROR_FINISH_REASON
from tracelens.llm.json_values import JsonObject, as_dict, as_dict_list, as_str, try_parse_json

_MAX_MESSAGE_LENGTH = 2000
_MAX_LABEL_LENGTH = 256
_MAX_EXCERPT_BYTES = 500
# OpenAI and most compatible servers, Anthropic, Bedrock, Azure, Mistral.
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id", "mistral-correlation-id")
_MESSAGE_FIELDS = ("message", "Message", "error", "detail")
_ENVELOPE_FIELDS = ("object", "request_id", "sequence_number")


class ProviderError(NamedTuple):
    message: str
    code: str | None = None
    type: str | None = None
    details: JsonObject | None = None
    """The error's other fields, such as `param`. Like `message`, they can quote the prompt."""
    status: int | None = None
    """The HTTP status of the response, which is 200 for an error inside a stream."""
    request_id: str | None = None


def get_request_id(headers: Mapping[str, str]) -> str | None:
    """Return the provider's id for a request. `headers` must be case-insensitive, or have lowercase names."""
    for name in _REQUEST_ID_HEADERS:
        if name in headers:
            return _format_label(headers[name])
    return None


def may_report_error(raw_body: bytes) -> bool:
    """Return False if `find_error_object` cannot find an error in `raw_body`, which is far cheaper than that search."""
    return b'"error"' in raw_body or b'failed"' in raw_body


def find_error_object(payload: JsonObject) -> JsonObject | None:
    """Return the error that a response or event with a success status reports, or None if it reports none."""
    if error := payload.get("error"):
        return error if isinstance(error, dict) else _select_error_fields(payload)
    event_type = payload.get("type")
    if event_type == "error" or payload.get("object") == "error":
        return payload
    if event_type == "response.failed" or payload.get("status") == "failed":
        error = as_dict(as_dict(payload.get("response")).get("error"))
        return error or {"message": 'The provider ended the response with the status "failed".'}
    if "x_groq" in payload and (error := as_dict(payload["x_groq"]).get("error")):
        return {"message": error}
    for choice in as_dict_list(payload.get("choices")):
        if choice.get("finish_reason") == ERROR_FINISH_REASON:
            error = choice.get("error") or 'The provider ended the response with finish_reason "error".'
            return error if isinstance(error, dict) else {"message": error}
    return None


def decode_provider_error(raw_body: bytes, status: int, headers: Mapping[str, str]) -> ProviderError:
    """Return the error in `raw_body`, which is a response body or an event's data, and need not be JSON."""
    content = try_parse_json(raw_body)
    # Gemini's OpenAI-compatible API wraps its error in an array.
    payload = as_dict(content[0] if isinstance(content, list) and content else content)
    fields = dict(find_error_object(payload) or payload)
    message_field = next((name for name in _MESSAGE_FIELDS if as_str(fields.get(name))), None)
    message = fields.pop(message_field) if message_field else raw_body[:_MAX_EXCERPT_BYTES].decode(errors="replace")
    code = fields.pop("code", None)
    error_type = fields.pop("type", None)
    if error_type in (None, "error"):  # Gemini names the type `status`, and Bedrock sends it in a header
        error_type = fields.pop("status", None) or headers.get("x-amzn-errortype", "").partition(":")[0]
    details = {name: value for name, value in fields.items() if value is not None and name not in _ENVELOPE_FIELDS}
    return ProviderError(
        message[:_MAX_MESSAGE_LENGTH],
        _format_label(code),
        _format_label(error_type),
        details or None,
        status,
        get_request_id(headers) or _format_label(payload.get("request_id")),
    )


def _select_error_fields(payload: JsonObject) -> JsonObject:
    return {name: payload[name] for name in ("error", "code", "error_type") if name in payload}


def _format_label(value: Any) -> str | None:
    return str(value)[:_MAX_LABEL_LENGTH] if value and isinstance(value, (str, int)) else None

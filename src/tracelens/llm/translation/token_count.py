"""Estimates the input tokens of a Messages request, for a provider that cannot count them."""

import json
import math
from typing import Any

from tracelens.llm.json_values import JsonObject, as_dict, as_str

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1600
_PDF_BASE64_BYTES_PER_TOKEN = 40


def estimate_token_count(body: JsonObject) -> JsonObject:
    """Return the response of `count_tokens` for the request `body`, from its size alone."""
    tools_size = len(json.dumps(body["tools"], separators=(",", ":"))) if body.get("tools") else 0
    token_count = _estimate_tokens([body.get("system"), body.get("messages")]) + tools_size / _BYTES_PER_TOKEN
    return {"input_tokens": math.ceil(token_count)}


def _estimate_tokens(value: Any) -> float:
    match value:
        case None:
            return 0
        case list():
            return sum(map(_estimate_tokens, value))
        case {"type": "image", "source": dict()}:
            return _TOKENS_PER_IMAGE
        case {"type": "document", "source": {"type": "base64" | "url"} as source}:
            return max(len(as_str(as_dict(source).get("data"))) / _PDF_BASE64_BYTES_PER_TOKEN, _TOKENS_PER_IMAGE)
        case dict():
            return sum(_estimate_tokens(item) for name, item in value.items() if name != "signature")
    return len(str(value).encode(errors="replace")) / _BYTES_PER_TOKEN

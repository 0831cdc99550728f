"""The process's registry of secrets, and their redaction from everything that is written or printed."""

import json
import os
from collections.abc import Iterable
from functools import cache, lru_cache

from tracelens.support.secret_detection import find_secrets, is_probable_secret

_MIN_SECRET_LENGTH = 8
_REPLACEMENT = b"[redacted]"
# Java, .NET and PHP escape these base64 characters in JSON.
_OPTIONAL_JSON_ESCAPES = [{ord("="): "\\u003d"}, {ord("+"): "\\u002B"}, {ord("/"): "\\/"}]

_secrets: set[str] = set()
_public_names: set[str] = set()
_field_names: set[str] = set()
# The environment is scanned repeatedly, because an agent may add to it.
_find_secrets_cached = lru_cache(maxsize=4096)(find_secrets)


def register_secret(value: str) -> None:
    """Redact `value` from all later output, unless it is too short to be a secret."""
    if len(value) >= _MIN_SECRET_LENGTH and value not in _secrets:
        _secrets.add(value)
        _get_secret_encodings.cache_clear()


def register_probable_secret(value: str) -> None:
    """Register `value` unless it resembles a placeholder."""
    if is_probable_secret(value):
        register_secret(value)


def register_environment_secrets() -> None:
    """Register the values of environment variables with secret names, and the credentials within the others."""
    for name, value in os.environ.items():
        for secret in _find_secrets_cached(name, value):
            register_secret(secret)


def register_public_names(names: Iterable[str]) -> None:
    """Exempt every substring of `names` from redaction. A partly redacted task id would not match its baseline."""
    _public_names.add("\n".join(names))
    _get_secret_encodings.cache_clear()


def register_field_names(names: Iterable[str]) -> None:
    """Permanently exempt every substring of `names`. Redacting `OUTPUT_KEY=final_output` would corrupt saved files."""
    _field_names.add("\n".join(names))
    _get_secret_encodings.cache_clear()


def reset_secrets() -> None:
    _secrets.clear()
    _public_names.clear()
    _get_secret_encodings.cache_clear()


def get_registered_secrets() -> frozenset[str]:
    return frozenset(_secrets)


def redact_bytes(data: bytes) -> bytes:
    for secret in _get_secret_encodings():
        data = data.replace(secret, _REPLACEMENT)
    return data


def redact_text(text: str) -> str:
    return redact_bytes(text.encode(errors="backslashreplace")).decode()


@cache
def _get_secret_encodings() -> list[bytes]:
    """Return each secret raw and escaped, in descending length, so that none is only partly replaced."""
    from urllib.parse import quote  # slow to import

    exempt_names = _public_names | _field_names
    secrets = {secret for secret in _secrets if not any(secret in names for names in exempt_names)}
    # An error message often quotes a value with `repr` or as JSON, or has it in a URL, and is then saved as JSON.
    encodings = set(secrets)
    for secret in secrets:
        encodings |= {repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")}
    encodings |= {json.dumps(text, ensure_ascii=False)[1:-1] for text in encodings}
    encodings |= {text.translate(escapes) for text in encodings for escapes in _OPTIONAL_JSON_ESCAPES}
    return sorted((text.encode(errors="backslashreplace") for text in encodings), key=len, reverse=True)

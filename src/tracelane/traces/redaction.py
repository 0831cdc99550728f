"""Removes credentials from values before they are stored."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from tracelens.support.key_patterns import redact_credentials

_PLACEHOLDER = "[redacted]"
_MAX_CACHED_NAMES_LENGTH = 4096
_CONTAINER_TYPES = frozenset((dict, list))
_CREDENTIAL_ATTRIBUTE = re.compile(
    r"(authorization|api[-_]?key|password|secret|cookie|(access|auth|refresh)[-_]token)$", re.IGNORECASE
)


def encode_redacted_json(value: Any) -> str:
    return redact_credentials(msgspec.json.encode(value)).decode()


def sanitize_text(text: str) -> str:
    """Return `text` without credentials, and without the NULs and lone surrogates that a database rejects."""
    return redact_credentials(text.encode(errors="replace")).decode().replace("\0", "")


def redact_credential_fields(value: Any) -> None:
    """Redact in place each field of `value` that is named like a credential, at any depth."""
    if type(value) is dict:
        names = tuple(value)
        is_cacheable = sum(map(len, names)) <= _MAX_CACHED_NAMES_LENGTH
        for name in _find_credential_names_cached(names) if is_cacheable else _find_credential_names(names):
            value[name] = _PLACEHOLDER
        value = value.values()
    elif type(value) is not list:
        return
    if not _CONTAINER_TYPES.isdisjoint(map(type, value)):
        for item in value:
            redact_credential_fields(item)


def _find_credential_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _CREDENTIAL_ATTRIBUTE.search(name)]


# An instrumentor sends the same attribute names with every span.
_find_credential_names_cached = lru_cache(maxsize=256)(_find_credential_names)

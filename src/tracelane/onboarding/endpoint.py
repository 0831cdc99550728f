"""Validates the gateway URL that is written into the user's files."""

import re

from tracelane.client.api import resolve_gateway_url
from tracelens.support.errors import InputError

# No accepted character can end a string literal, start an interpolation or add credentials, in any generated language.
_SAFE_URL_PATTERN = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w.~/-]*)?", re.ASCII)


def resolve_endpoint(endpoint: str | None) -> str:
    """Return `endpoint`, or the default gateway URL. Raise `InputError` if it is unsafe to embed in source code."""
    url = resolve_gateway_url(endpoint)
    if not _SAFE_URL_PATTERN.fullmatch(url):
        raise InputError(
            "The endpoint must be a URL such as https://gateway.example.com:8443/path, with no query or credentials."
        )
    return url

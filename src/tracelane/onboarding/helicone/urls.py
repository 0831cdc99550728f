"""Recognizes Helicone's URLs, and maps them to the gateway's."""

import re

NO_EQUIVALENT_URL_MESSAGE = (
    "the gateway has no equivalent of this URL. Add the provider to tracelane.yaml, and call it at /v1"
)

_HELICONE_URL_PATTERN = re.compile(
    r"https?://(?!(www|docs|us|eu)\.helicone\.ai|helicone\.ai)[\w.-]{0,99}(helicone\.ai|hconeai\.com)", re.IGNORECASE
)
# Any other host or path selects another provider, or contains an API key.
_SUPPORTED_URL_PATTERN = re.compile(
    r"https://(?P<host>oai|anthropic|gateway|ai-gateway)\.(helicone\.ai|hconeai\.com)"
    r"(?P<version>/v1)?(?P<route>/(chat/completions|embeddings|responses|messages(/count_tokens)?|models))?(?P<slash>/?)"
)


def is_helicone_url(url: str) -> bool:
    return bool(_HELICONE_URL_PATTERN.match(url))


def contains_helicone_url(source: bytes) -> bool:
    return bool(_HELICONE_URL_PATTERN.search(source.decode(errors="replace")))


def translate_url(url: str, endpoint: str, has_suffix: bool = False) -> str | None:
    """Return the URL under `endpoint` that replaces Helicone's `url`, or None if there is no equivalent.

    `has_suffix` means that the code appends more text to `url`.
    """
    match = _SUPPORTED_URL_PATTERN.fullmatch(url)
    if not match or (has_suffix and not match["version"]):
        return None
    # Anthropic's clients append /v1 themselves. Helicone's AI gateway serves OpenAI's routes without it.
    version = "/v1" if match["version"] or match["route"] or match["host"] == "ai-gateway" else ""
    return f"{endpoint}{version}{match['route'] or ''}{match['slash']}"

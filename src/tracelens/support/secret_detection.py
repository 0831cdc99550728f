"""Recognizes the secrets in environment variables, by the variable's name or by the syntax of its value."""

import re
from collections.abc import Iterator

_SECRET_NAME = re.compile(
    r"(API_?KEY|TOKEN|SECRET|CREDENTIALS?|AUTHORIZATION|COOKIE"
    r"|(ACCESS|ACCOUNT|PRIVATE|SECRET)KEY|(?<![A-Z])(KEY|PAT))(?![A-Z])",
    re.IGNORECASE,
)
# The abbreviations count only at the end of a name, or before a number or a stage: `PASS_RATE` is no secret.
_PASSWORD_NAME = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE)(?![A-Z])"
    r"|(?<!FIRST_)(?<!SECOND_)(?<!FINAL_)(?<!MUST_)"
    r"((?<![A-Z])|DB|PG|SQL|SMTP|MAIL|REDIS|SSH|ADMIN|USER|ROOT|KEY|STORE)(PASS|PWD|PSWD?|PW)"
    r"(_?\d+|_(CI|DEV|PROD|PRODUCTION|STAGING|TEST))?$",
    re.IGNORECASE,
)
_CREDENTIAL_NAME_SUFFIX = re.compile(r"(?<![A-Z])(AUTH|CREDS|SIG|SIGNATURE)$", re.IGNORECASE)

# The patterns that are strings are compiled on first use, because every command scans the environment at start-up.
# Their repetitions are bounded, so that a long value does not take quadratic time.
_PASSWORD_IN_URL = (
    r"://[^/:\s]*:([^/?\s]{1,512})@"  # greedy, because the password may contain an unescaped "@"
    r"|://[^/:@\s]*:(?!\d+[/?])([^@\s]{1,512})@"  # the password contains an unescaped "/" or "?", and is not a port
    r"|^[\w.-]+:(\S+)@(?:tcp|unix)\("  # Go's MySQL driver
)
_TOKEN_IN_URL = re.compile(r"://([\w-]+)@")
# `name=value` in a DSN, a query string, a header list or a command line, and `"name": "value"` in JSON.
_NAMED_VALUE = (
    r"""(?<![\w.-])(?P<name>[\w.-]+)(?=(?:\s*=|":)\s*(?:(?i:Bearer|Basic)(?:\ |%20))?"""
    r"""(?:'(?P<single_quoted>(?:\\.|[^'\\])*)'|"(?P<double_quoted>(?:\\.|[^"\\])*)"|\{(?P<braced>[^}]{0,512})\}"""
    r"""|(?P<bare>\S{1,4096})))"""
)
_FIELD_SEPARATOR = re.compile(r"[;&, ](?=\s*[\w .-]+=)")
_AUTHORIZATION_SCHEME = re.compile(r"^(Bearer|Basic) ", re.IGNORECASE)
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/]{32,}={0,2}")
_MIN_TOKEN_LENGTH = 16
_MIN_LENGTH_WITH_DIGITS = 8
_MIN_LENGTH_WITHOUT_DIGITS = 12


def is_secret_name(name: str) -> bool:
    """Return whether the environment variable, header or parameter `name` conventionally contains a secret."""
    return bool(_SECRET_NAME.search(name) or _PASSWORD_NAME.search(name))


def is_probable_secret(value: str) -> bool:
    """Return whether `value` is unlike a word or a placeholder, such as `not-needed`.

    Those can occur in a model's response, where redacting them would change a verdict.
    """
    return len(value) >= (_MIN_LENGTH_WITH_DIGITS if _has_digit(value) else _MIN_LENGTH_WITHOUT_DIGITS)


def find_secrets(name: str, value: str) -> set[str]:
    """Return the strings to redact for the environment variable `name`."""
    value = _AUTHORIZATION_SCHEME.sub("", value.strip())
    candidates = set()
    if is_secret_name(name) or (_CREDENTIAL_NAME_SUFFIX.search(name) and _is_token(value)):
        candidates.add(value)
    passwords = _find_url_passwords(value)
    tokens = _TOKEN_IN_URL.findall(value)
    for field_name, field_value in _find_named_values(value):
        if _PASSWORD_NAME.search(field_name):
            passwords.append(field_value)
        elif _SECRET_NAME.search(field_name) or _CREDENTIAL_NAME_SUFFIX.search(field_name):
            tokens.append(field_value)
    for secret in [*passwords, *filter(_is_token, tokens)]:
        candidates |= {secret, _decode_percent_escapes(secret)}
    # A password such as `postgres` is also a word, so it is redacted only with the connection string around it.
    is_connection_string = "://" in value or value.count("=") > 1
    if is_connection_string and not all(map(_is_redactable, passwords)):
        candidates.add(value)
    return set(filter(_is_redactable, candidates))


def _find_url_passwords(text: str) -> list[str]:
    if "@" not in text:
        return []
    return [match[1] or match[2] or match[3] for match in re.finditer(_PASSWORD_IN_URL, text)]


def _decode_percent_escapes(text: str) -> str:
    from urllib.parse import unquote  # slow to import

    return unquote(text)


def _find_named_values(text: str) -> Iterator[tuple[str, str]]:
    """Yield each name and value. The format of `text` is unknown, so the first separator is assumed to be its own."""
    if "=" not in text and '":' not in text:
        return
    separator_match = _FIELD_SEPARATOR.search(text)
    separator = separator_match[0] if separator_match else " "
    for match in re.finditer(_NAMED_VALUE, text):
        if match["bare"]:
            field_separator = "&" if text.endswith(("?", "&"), 0, match.start()) else separator
            yield match["name"], match["bare"].partition(field_separator)[0].rstrip(";")
        elif quoted_value := match["single_quoted"] or match["double_quoted"] or match["braced"]:
            yield match["name"], quoted_value


def _is_redactable(value: str) -> bool:
    # Redacting a number would corrupt the JSON that contains it.
    has_letter = any(map(str.isalpha, value))
    is_path = value.startswith(("/", "~/", "./")) and not _BASE64.fullmatch(value)
    return has_letter and not is_path and is_probable_secret(value)


def _is_token(value: str) -> bool:
    """A stricter test than `is_probable_secret`, for names that are often no secret, as in `sort_key=created_at`."""
    return len(value) >= _MIN_TOKEN_LENGTH and _has_digit(value)


def _has_digit(value: str) -> bool:
    return any(map(str.isdigit, value))

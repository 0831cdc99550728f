"""Formats a file's edits as a unified diff without context lines, with possible secrets redacted."""

import re
from collections.abc import Iterator
from difflib import unified_diff

from tracelane.onboarding.helicone.discovery import is_env_file
from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.traces.redaction import sanitize_text
from tracelens.support.formatting import escape_control_characters, truncate_text
from tracelens.support.secret_detection import is_secret_name

_REDACTED = "[redacted]"
_FILE_HEADER_LINE_COUNT = 2
_MAX_LINE_LENGTH = 400
_MAX_SCANNED_LENGTH = 10 * _MAX_LINE_LENGTH
_ENV_LINE_PATTERN = re.compile(
    r"(?P<name>\s*(# )?(export\s+)?[A-Za-z_][\w.]*\s*=\s*(?=[^=]|$))?(?P<value>.*)", re.DOTALL
)
_PUBLIC_ENV_VALUE_PATTERN = re.compile(r"""["']?(|true|false|https?://[\w.:\[\]-]+(/v1)?/?)["']?""")
_STRING_LITERAL_PATTERN = re.compile(r"""(["'`])((?:\\.|(?!\1)[^\\])*)\1""")
# An interpolation, a variable name, a URL or a header name.
_PUBLIC_STRING_PATTERN = re.compile(
    r"(Bearer )?(\$?\{[^{}]*\})?|[A-Z]+(_[A-Z]+)+|https?://[^?]*|(?i:helicone-[\w-]+|x-[a-z-]+|authorization|api-key)"
)
# A Helicone API key, the credentials in a URL, or a long token with both letters and digits.
_SECRET_PATTERN = re.compile(
    r"[sp]k-(eu-)?helicone[\w-]*|(?<=://)[^/@\s]+(?=@)|(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{24,}"
)


def format_diff(buffer: EditBuffer) -> Iterator[str]:
    redact_line = _redact_env_line if is_env_file(buffer.path) else _redact_code
    old_lines = _split_lines(buffer.source)
    new_lines = _split_lines(buffer.render().removeprefix(buffer.byte_order_mark))
    path = buffer.path.as_posix()
    for index, line in enumerate(unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}", n=0, lineterm="")):
        if index < _FILE_HEADER_LINE_COUNT or line.startswith("@@"):
            yield escape_control_characters(line)
        else:
            sign = line[0]
            content = redact_line(sanitize_text(line[1:])[:_MAX_SCANNED_LENGTH])
            yield escape_control_characters(sign + truncate_text(content, _MAX_LINE_LENGTH).expandtabs(4))


def _split_lines(content: bytes) -> list[str]:
    return [line.decode() for line in content.splitlines()]


def _redact_env_line(line: str) -> str:
    match = _ENV_LINE_PATTERN.fullmatch(line)
    assert match
    if _PUBLIC_ENV_VALUE_PATTERN.fullmatch(match["value"].strip()):
        return line
    return (match["name"] or "") + _REDACTED


def _redact_code(code: str) -> str:
    """Redact tokens that match `_SECRET_PATTERN`, and string literals that follow the name of a secret in `code`."""

    def redact_literal(literal: re.Match[str]) -> str:
        quote, content = literal.groups()
        is_mapping_key = code.startswith(":", literal.end())
        if _PUBLIC_STRING_PATTERN.fullmatch(content) or is_mapping_key:
            return f"{quote}{_redact_code(content)}{quote}"
        preceding_code = code[: literal.start()]
        if is_secret_name(preceding_code) or "auth" in preceding_code.lower():
            return f"{quote}{_REDACTED}{quote}"
        return literal[0]

    return _SECRET_PATTERN.sub(_REDACTED, _STRING_LITERAL_PATTERN.sub(redact_literal, code))

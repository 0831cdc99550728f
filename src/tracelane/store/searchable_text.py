"""The text that a search sees in each table, and the normal form in which it is indexed and compared."""

import json
import re
from collections.abc import Callable
from compression import zstd
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Row, Select, Table, func, select

from tracelane.store.schema import span_contents, span_logs, spans
from tracelane.store.span_contents import remove_references

_UNICODE_ESCAPES = re.compile(rb"(?:\\u[0-9a-fA-F]{4})+")


class TextSource(NamedTuple):
    """A table with searchable text. Its `id` column increases, and its text never changes."""

    table: Table
    text_columns: tuple[ColumnElement[Any], ...]
    size: ColumnElement[int]
    """The approximate length of a row's text."""
    join_text: Callable[..., bytes]
    """Returns the text of a row from the values of `text_columns`."""

    @property
    def name(self) -> str:
        return str(self.table.name)

    def select_rows(self) -> Select[Any]:
        return select(self.table.c.id, self.table.c.tenant_id, *self.text_columns)

    def get_text(self, row: Row[Any]) -> bytes:
        """Return the normalized text of a row of `select_rows`."""
        return normalize_json_text(self.join_text(*row[2:]))


def normalize_json_text(text: bytes) -> bytes:
    """Return `text` case-folded, and with the same escapes however deeply JSON strings were nested in it."""
    if b"\\" in text:
        while b"\\\\" in text:
            text = text.replace(b"\\\\", b"\\")
        text = text.replace(b"\\/", b"/")  # as PHP encodes it
        if b"\\u" in text:
            text = _UNICODE_ESCAPES.sub(_decode_unicode_escapes, text)
    return text.lower() if text.isascii() else text.decode().casefold().encode()


def list_needles(text: str) -> set[bytes]:
    """Return the normalized forms of the search string `text`."""
    # The forms differ if a backslash precedes a character that an application's JSON encoder has escaped.
    encodings = (json.dumps(text, ensure_ascii=False), json.dumps(text))
    return {normalize_json_text(encoding[1:-1].encode(errors="replace")) for encoding in encodings}


def _decode_unicode_escapes(match: re.Match[bytes]) -> bytes:
    characters = json.loads(b'"' + match[0] + b'"')
    return json.dumps(characters, ensure_ascii=False)[1:-1].encode(errors="replace")


def _join_span_text(attributes: str, details: str | None, *labels: str | None) -> bytes:
    # The resource and scope, which precede the events, would match every span of a service.
    events = details.partition('"events":')[2] if details else ""
    return msgspec.json.encode(tuple(filter(None, labels))) + (remove_references(attributes) + events).encode()


SPAN_TEXT = TextSource(
    spans,
    (spans.c.attributes, spans.c.details, spans.c.name, spans.c.status_message, spans.c.user_id),
    func.length(spans.c.attributes) + func.coalesce(func.length(spans.c.details), 0),
    _join_span_text,
)
CONTENT_TEXT = TextSource(span_contents, (span_contents.c.data,), span_contents.c.text_bytes, zstd.decompress)
LOG_TEXT = TextSource(span_logs, (span_logs.c.record,), func.length(span_logs.c.record), str.encode)
TEXT_SOURCES = (SPAN_TEXT, CONTENT_TEXT, LOG_TEXT)

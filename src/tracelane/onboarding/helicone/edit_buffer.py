"""A file's original bytes, with its pending edits and its diagnostics. Bytes outside an edit never change."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path

from tracelane.onboarding.helicone.syntax import SourceSpan
from tracelane.onboarding.text_files import detect_newline

_COMMA_PATTERN = re.compile(rb"\s*,[ \t]*")
_LINE_END_PATTERN = re.compile(rb"[ \t]*(\r\n|\r|\n)")


@dataclass(frozen=True)
class Diagnostic:
    """A message about a location that the user must review or migrate manually."""

    offset: int
    message: str
    is_blocker: bool = False
    """Whether it prevents a migration. Only blockers are reported for a skipped file."""


class EditBuffer:
    """Offsets and spans refer to `source`, which is `original` without a byte order mark."""

    def __init__(self, path: Path, original: bytes) -> None:
        self.path = path
        self.original = original
        self.byte_order_mark = BOM_UTF8 if original.startswith(BOM_UTF8) else b""
        self.source = original.removeprefix(self.byte_order_mark)
        self.newline = detect_newline(self.source.decode(errors="replace"))
        self.diagnostics: list[Diagnostic] = []
        self.is_skipped = False
        self._edits: dict[SourceSpan, bytes] = {}

    @property
    def has_edits(self) -> bool:
        return bool(self._edits) and not self.is_skipped

    @property
    def first_edit_offset(self) -> int:
        return min(span.start for span in self._edits)

    def get_text(self, span: SourceSpan) -> str:
        return self.source[span.start : span.end].decode()

    def is_edited(self, span: SourceSpan) -> bool:
        return any(span in edited_span for edited_span in self._edits)

    def replace(self, span: SourceSpan, text: str) -> None:
        """Replace `span` with `text`. Of two nested replacements, only the outer one is applied."""
        if self.is_edited(span):
            return
        self._edits = {
            edited_span: replacement
            for edited_span, replacement in self._edits.items()
            if edited_span not in span or edited_span.size == 0
        }
        self._edits[span] = text.encode()

    def insert(self, offset: int, text: str) -> None:
        span = SourceSpan(offset, offset)
        self._edits[span] = self._edits.get(span, b"") + text.encode()

    def insert_item(self, offset: int, text: str) -> None:
        """Insert `text` before the list item at `offset`, on a separate line if that item starts its line."""
        indentation = self._get_indentation(offset)
        if indentation is None:
            self.insert(offset, f"{text}, ")
        else:
            self.insert(offset - len(indentation), f"{indentation}{text},{self.newline}")

    def remove_item(self, span: SourceSpan) -> None:
        """Remove the list item at `span` with its trailing comma, and its line if that becomes empty."""
        comma = _COMMA_PATTERN.match(self.source, span.end)
        end = comma.end() if comma else span.end
        indentation = self._get_indentation(span.start)
        line_end = _LINE_END_PATTERN.match(self.source, end)
        if indentation is not None and line_end:
            self.replace(SourceSpan(span.start - len(indentation), line_end.end()), "")
        else:
            self.replace(SourceSpan(span.start, end), "")

    def add_note(self, offset: int, message: str) -> None:
        if not self.is_skipped:
            self.diagnostics.append(Diagnostic(offset, message))

    def add_blocker(self, offset: int, message: str) -> None:
        self.diagnostics.append(Diagnostic(offset, message, is_blocker=True))

    def skip(self, offset: int, reason: str) -> None:
        """Disable all edits of this file, because a partial migration would break it."""
        self.is_skipped = True
        self.diagnostics = [diagnostic for diagnostic in self.diagnostics if diagnostic.is_blocker]
        self.add_blocker(offset, f"file skipped: {reason}")

    def render(self) -> bytes:
        """Return the file's content with the edits applied."""
        return self.byte_order_mark + self._render_prefix(len(self.source))

    def get_line_number(self, offset: int, is_applied: bool) -> int:
        """Return the 1-based line of `offset`: in the edited file if `is_applied`, otherwise in the original."""
        prefix = self._render_prefix(offset) if is_applied else self.source[:offset]
        # The sentinel byte makes `splitlines` count a last line that is still empty.
        return len((prefix + b".").splitlines())

    def _render_prefix(self, end: int) -> bytes:
        """Return `source[:end]` with the edits inside it applied."""
        spans = sorted(self._edits, key=lambda span: (span.start, span.end)) if self.has_edits else []
        chunks = []
        offset = 0
        for span in spans:
            if span.end <= end:
                chunks += [self.source[offset : span.start], self._edits[span]]
                offset = span.end
        chunks.append(self.source[offset:end])
        return b"".join(chunks)

    def _get_indentation(self, offset: int) -> str | None:
        """Return the whitespace between the start of the line and `offset`, or None if code precedes it."""
        line_start = max(self.source.rfind(b"\n", 0, offset), self.source.rfind(b"\r", 0, offset)) + 1
        line_prefix = self.source[line_start:offset]
        return None if line_prefix.strip() else line_prefix.decode()

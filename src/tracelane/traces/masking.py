"""Masks personal data in text and in JSON, in time that is linear in their length.

One scan of a JSON document finds the strings and numbers that contain a candidate, and only those are decoded. A string
that is itself JSON is masked as a document, so it remains valid. Text with too many candidates is omitted, never
stored unmasked.
"""

import copy
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Self

import msgspec
import re2

from tracelane.providers.content_config import RedactionPattern, RedactionRule, compile_pattern
from tracelane.traces.recognizers import MAX_LABEL_BYTES, RECOGNIZERS, Recognizer
from tracelane.traces.work_budget import WorkBudget, WorkLimitError
from tracelens.support.json_reader import replace_lone_surrogates

MAX_MATCH_BYTES = 4096
"""A longer match is found only if its first `MAX_MATCH_BYTES` also match."""

OMITTED_TEXT = "[omitted: too much to mask]"
OMISSION_ATTRIBUTE = "tracelane.content_omitted"

_MAX_STRING_STEPS = 20_000
_MAX_DOCUMENT_STEPS = 40_000
_MAX_BATCH_STEPS = 1_000_000
_ESCAPES_PER_STEP = 16
# What remains of a document that exceeds its limit.
_MAX_RETAINED_MEMBERS = 128
_MAX_RETAINED_MEMBER_BYTES = 512
_MAX_RETAINED_MEMBER_STEPS = 32
_EMPTY_VALUES_BY_FIRST_BYTE: dict[int, Any] = {ord("{"): {}, ord("["): [], ord('"'): OMITTED_TEXT}
_MAX_JSON_DEPTH = 8
_MAX_NUMBER_BYTES = 48
_JSON_START = re.compile(rb'\s*[\[{"]')
_KEY_END = re.compile(rb"\s*:")
_JSON_NUMBER = re.compile(rb"[\d-][\d.eE+-]*")
_NUMBER_CHARACTERS = b"0123456789.eE+-"
_ALPHANUMERIC_RUN = re.compile(rb"[0-9A-Za-z]+|.", re.DOTALL)
_ESCAPE = re.compile(rb"(?<!\\)\\++(?:u(?P<code_point>[0-9a-fA-F]{4})|(?P<character>[nrt/]))")
_ESCAPED_CHARACTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"/": b"/"}
# In a regular expression: an anchor, or else a quotation, escape or class, in which `^` and `$` are not anchors.
_ANCHOR_OR_LITERAL = re.compile(
    r"(?P<anchor>[\^$]|\\[Az])|\\Q.*?\\E|\\[pP]\{.*?\}|\\.|\[\^?\]?(?:\[:.*?:\]|\\.|[^\]])*\]"
)
# The key of a value that the gateway computes with, and that a pattern for digits would otherwise match.
_ID_KEY = re.compile(rb'"(?:trace_id|span_id|tracelane\.key_id)": ?$')
_ID_VALUE = re.compile(rb'"(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"')
_QUANTITY_KEY = re.compile(rb'(?:[tT]okens|token_count[\w.]*|_usd|"time_[un]s|"index|status_code)": ?$')

_validate_json = msgspec.json.Decoder(msgspec.Raw).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Replacement(NamedTuple):
    start: int
    end: int
    text: bytes


class Masker:
    """Replaces each match of `rules` by its name in brackets, such as `[email]`."""

    def __init__(self, rules: Sequence[RedactionRule]) -> None:
        patterns = [rule for rule in rules if isinstance(rule, RedactionPattern)]
        recognizers = [(kind, recognizer) for kind in RECOGNIZERS if kind in rules for recognizer in RECOGNIZERS[kind]]
        self._patterns = [(compile_pattern(rule.pattern), f"[{rule.name}]".encode()) for rule in patterns]
        self._recognizers = [
            (compile_pattern(recognizer.pattern), recognizer, f"[{kind}]".encode()) for kind, recognizer in recognizers
        ]
        self._recognizer_set = _compile_set([recognizer.pattern for _, recognizer in recognizers])
        self._candidate_regex = _compile_candidate_regex([recognizer for _, recognizer in recognizers], patterns)
        self._batch_budget: WorkBudget | None = None

    def copy_for_batch(self) -> Self:
        """Return a masker for one thread, whose calls also share a work limit."""
        masker = copy.copy(self)
        masker._batch_budget = WorkBudget(_MAX_BATCH_STEPS)
        return masker

    def mask_json(self, document: str) -> str:
        budget = WorkBudget(_MAX_DOCUMENT_STEPS, self._batch_budget)
        try:
            return self._mask_document(document.encode(), b"", 0, budget).decode()
        except WorkLimitError:
            return msgspec.json.encode(self._mask_small_members(document)).decode()

    def mask_text(self, text: str) -> str:
        return self._mask_or_omit_string(text.encode(), b"", 0, self._batch_budget).decode(errors="replace")

    def _mask_small_members(self, document: str) -> Any:
        """Return the JSON object `document` with its small members masked, and the others emptied."""
        if not document.startswith("{"):
            return OMITTED_TEXT
        budget = WorkBudget(_MAX_RETAINED_MEMBER_STEPS)
        members: dict[str, Any] = {}
        for name, value in islice(_decode_members(document).items(), _MAX_RETAINED_MEMBERS):
            empty_value = _EMPTY_VALUES_BY_FIRST_BYTE.get(memoryview(value)[0], 0)
            for member in map(msgspec.json.encode, ({name: value}, {name: empty_value})):
                if len(member) <= _MAX_RETAINED_MEMBER_BYTES:
                    with suppress(WorkLimitError):
                        members |= _decode_members(self._mask_document(member, b"", 0, budget))
                        break
        return members | {OMISSION_ATTRIBUTE: True}

    def _mask_document(self, document: bytes, label: bytes, depth: int, budget: WorkBudget) -> bytes:
        mask_string = self._mask_string if depth else self._mask_or_omit_string
        replacements = []
        keys_by_masked_key: dict[bytes, dict[bytes, int]] = {}
        for start, end in self._find_candidate_tokens(document, budget):
            token = document[start:end]
            token_label = (label + document[max(start - MAX_LABEL_BYTES, 0) : start])[-MAX_LABEL_BYTES:]
            is_string = token.startswith(b'"')
            if depth == 0 and _is_id_or_quantity(token, token_label):
                continue
            text = _decode_string(token) if is_string else token
            masked_text = mask_string(text, token_label, depth + 1, budget)
            if masked_text == text:
                continue
            if is_string and _KEY_END.match(document, end):
                # Distinct keys must remain distinct, or a parser would drop all of their values but one.
                key_numbers = keys_by_masked_key.setdefault(masked_text, {})
                if (key_number := key_numbers.setdefault(text, len(key_numbers) + 1)) > 1:
                    masked_text += b" (%d)" % key_number
            replacements.append(_Replacement(start, end, msgspec.json.encode(masked_text.decode(errors="replace"))))
        return _apply_replacements(document, replacements)

    def _find_candidate_tokens(self, document: bytes, budget: WorkBudget) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each string and number of `document` that may need masking."""
        match = _search(self._candidate_regex, document, 0)
        if match is None:
            return
        # In this copy, which has the same offsets, every quote delimits a string.
        unescaped = document.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        position = 0  # never inside a token
        while match:
            match_start = match.start()
            match_end = max(match.end(), match_start + 1)  # an operator's pattern can have an empty match
            budget.consume_steps()
            for start, end in _find_tokens(unescaped, position, max(match_start, position), match_end):
                budget.consume_steps()
                yield start, end
                position = end
            position = max(position, match_end)
            # The end of a key can be the label of its value.
            label_bytes = MAX_LABEL_BYTES if _KEY_END.match(document, position) else 0
            match = _search(self._candidate_regex, document, max(match_end, position - label_bytes))

    def _mask_or_omit_string(self, text: bytes, label: bytes, depth: int, budget: WorkBudget | None) -> bytes:
        try:
            return self._mask_string(text, label, depth, WorkBudget(_MAX_STRING_STEPS, budget))
        except WorkLimitError:
            return OMITTED_TEXT.encode()

    def _mask_string(self, text: bytes, label: bytes, depth: int, budget: WorkBudget) -> bytes:
        if depth < _MAX_JSON_DEPTH and _is_json(text):
            return self._mask_document(text, label, max(depth, 1), budget)
        replacements = self._find_pattern_matches(text, budget)
        if b"\\" not in text:
            return _apply_replacements(text, replacements + self._find_personal_data(text, label, budget))
        # Text that is not JSON as a whole can have escapes too: JSON that is truncated or quoted, or a `repr`.
        budget.consume_steps(text.count(b"\\") // _ESCAPES_PER_STEP)
        unescaped = _UnescapedText(text)
        matches = self._find_pattern_matches(unescaped.text, budget)
        matches += self._find_personal_data(unescaped.text, label, budget)
        return _apply_replacements(text, replacements + [unescaped.locate(match) for match in matches])

    def _find_pattern_matches(self, text: bytes, budget: WorkBudget) -> list[_Replacement]:
        replacements = []
        for regex, placeholder in self._patterns:
            position = 0
            while match := _search(regex, text, position):
                budget.consume_steps()
                start, end = match.span()
                if end > start:
                    replacements.append(_Replacement(start, end, placeholder))
                position = max(end, start + 1)
        return replacements

    def _find_personal_data(self, text: bytes, label: bytes, budget: WorkBudget) -> list[_Replacement]:
        if not self._recognizers:
            return []
        labeled_text = b"%s %s" % (label, text)
        offset = len(label) + 1
        replacements = []
        for index in sorted(self._recognizer_set.Match(labeled_text) or ()):
            regex, recognizer, placeholder = self._recognizers[index]
            position = 0 if regex.groups else offset
            while match := _search(regex, labeled_text, position):
                start, end = match.span(regex.groups)
                budget.consume_steps(recognizer.count_steps(labeled_text, start, end))
                if start >= offset and (valid_end := recognizer.validate(labeled_text, start, end)):
                    replacements.append(_Replacement(start - offset, valid_end - offset, placeholder))
                    position = valid_end
                elif end - start <= _MAX_NUMBER_BYTES and (first_run := _ALPHANUMERIC_RUN.match(labeled_text, start)):
                    position = first_run.end()  # it can overlap a valid number, as in `2027 4111 1111 1111 1111`
                else:
                    position = end
        return replacements


class _UnescapedText:
    """`raw_text` with its JSON escapes decoded, and the mapping from its offsets back to those of `raw_text`."""

    def __init__(self, raw_text: bytes) -> None:
        self._offsets = [0]
        self._removed_byte_counts = [0]
        self.text = _ESCAPE.sub(self._decode_escape, raw_text)

    def locate(self, replacement: _Replacement) -> _Replacement:
        return _Replacement(
            self._convert_offset(replacement.start), self._convert_offset(replacement.end), replacement.text
        )

    def _decode_escape(self, escape: re.Match[bytes]) -> bytes:
        if escape["character"]:
            character = _ESCAPED_CHARACTERS[escape["character"]]
        else:
            character = chr(int(escape["code_point"], 16)).encode(errors="replace")
        self._removed_byte_counts.append(self._removed_byte_counts[-1] + len(escape[0]) - len(character))
        self._offsets.append(escape.end() - self._removed_byte_counts[-1])
        return character

    def _convert_offset(self, offset: int) -> int:
        return offset + self._removed_byte_counts[bisect_right(self._offsets, offset) - 1]


def _compile_set(patterns: list[str]) -> Any:
    """Return an object whose `Match` gives the indexes of the `patterns` that a text contains, in one scan."""
    pattern_set = re2.Set.SearchSet()
    for pattern in patterns:
        pattern_set.Add(pattern)
    pattern_set.Compile()
    return pattern_set


def _compile_candidate_regex(recognizers: list[Recognizer], patterns: list[RedactionPattern]) -> Any:
    """Return an expression that matches in every token of a JSON document that needs masking, and in few others."""
    # An operator's pattern can match any escaped character. A recognizer's can only be hidden by `\u`.
    escape = r"\\" if patterns else r"\\u"
    alternatives = [escape, *(recognizer.pattern for recognizer in recognizers)]
    alternatives += [_remove_anchors(rule.pattern) for rule in patterns]
    return compile_pattern("|".join(f"(?:{alternative})" for alternative in alternatives), has_groups=False)


def _remove_anchors(pattern: str) -> str:
    """Return `pattern` without its anchors, which refer to the ends of a string and not of the whole document."""
    return _ANCHOR_OR_LITERAL.sub(lambda match: "(?:)" if match["anchor"] else match[0], pattern)


def _search(regex: Any, text: bytes, position: int) -> Any:
    """Return the first match of `regex` in `text` from `position`, or None.

    It searches one window at a time. Otherwise `a.*b|a` would scan to the end of the text for each of its matches.
    """
    window_size = 4 * MAX_MATCH_BYTES
    while position < len(text):
        window_end = position + window_size
        match = regex.search(text, position, window_end)
        if window_end >= len(text):
            return match
        if match is None or match.start() > window_end - MAX_MATCH_BYTES:
            position = window_end - MAX_MATCH_BYTES
        elif match.end() > window_end - MAX_MATCH_BYTES:  # the match may continue beyond the window
            window_size *= 2
        else:
            return match
    return None


def _find_tokens(document: bytes, position: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the strings and numbers that overlap `document[start:end]`, which has no escaped quotes.

    `position` is an offset up to `start` that is not inside a token.
    """
    if document.count(b'"', position, start) % 2:
        start = document.rindex(b'"', position, start)
    else:
        start = position + len(document[position:start].rstrip(_NUMBER_CHARACTERS))
    while start < end:
        quote_index = document.find(b'"', start, end)
        gap_end = end if quote_index < 0 else quote_index
        while number := _JSON_NUMBER.search(document, start, gap_end):
            full_number = _JSON_NUMBER.match(document, number.start()) or number
            yield full_number.span()
            start = full_number.end()
        if quote_index < 0:
            return
        start = document.index(b'"', quote_index + 1) + 1
        yield quote_index, start


def _is_id_or_quantity(token: bytes, label: bytes) -> bool:
    if token.startswith(b'"'):
        return bool(_ID_KEY.search(label) and _ID_VALUE.fullmatch(token))
    return bool(_QUANTITY_KEY.search(label))


def _is_json(text: bytes) -> bool:
    if not _JSON_START.match(text):
        return False
    try:
        _validate_json(replace_lone_surrogates(text))
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def _decode_string(token: bytes) -> bytes:
    if b"\\" not in token:
        return token[1:-1]
    return msgspec.json.decode(replace_lone_surrogates(token), type=str).encode()


def _apply_replacements(text: bytes, replacements: list[_Replacement]) -> bytes:
    """Return `text` with `replacements`. Overlapping ones are merged, and take the text of the first."""
    pieces = []
    position = 0
    for replacement in sorted(replacements, key=lambda replacement: (replacement.start, -replacement.end)):
        if replacement.start >= position:
            pieces += [text[position : replacement.start], replacement.text]
        position = max(position, replacement.end)
    return b"".join([*pieces, text[position:]])

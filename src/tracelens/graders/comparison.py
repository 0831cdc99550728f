"""The comparison of an output with an expected value, which all text graders share."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tracelens.core.expected_columns import parse_list_text

# Each looks like a space, a hyphen or nothing. Compatibility normalization is not used: it equates x² and x2.
_SPACES = "\u00a0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f"
_HYPHENS = "\u2010\u2011"
_INVISIBLE_CHARACTERS = "\u00ad\u200b\u200e\u200f\u2060\ufeff"
_LOOKALIKE_TABLE = str.maketrans(_SPACES + _HYPHENS, " " * len(_SPACES) + "-" * len(_HYPHENS), _INVISIBLE_CHARACTERS)
_LOOKALIKE_CHARACTERS = frozenset(_SPACES + _HYPHENS + _INVISIBLE_CHARACTERS)
_CODE_POINT_ESCAPE = re.compile(r"\\[uUNx]")

_BOOLEANS = {"true": True, "false": False}
_SPREADSHEET_BOOLEANS = ("TRUE", "FALSE")
# pandas writes the integers of a column with a missing value in this form.
_PANDAS_INTEGER = re.compile(r"-?\d+\.0")
# Each has a group separator and a decimal separator. The first match wins, so 1,000 is a thousand.
# A leading zero marks an identifier, such as 007, and matches none.
_NUMBER_FORMATS = (
    (re.compile(r"[-+]?((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d{1,3})?"), ",", "."),
    (re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"), ",", "."),
    (re.compile(r"[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?"), " ", ","),
    (re.compile(r"[-+]?(0|[1-9]\d*),\d+"), ".", ","),
    (re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"), ".", ","),
)


def normalize_text(text: str, ignore_case: bool = False) -> str:
    """Return `text` in a form that is equal for texts that look the same."""
    if text.isascii():
        return text.lower() if ignore_case else text
    text = unicodedata.normalize("NFC", text.translate(_LOOKALIKE_TABLE))
    return unicodedata.normalize("NFC", text.casefold()) if ignore_case else text


def parse_number(value: Any) -> Decimal | None:
    """Return `value` if it is a finite number, or a text that is one as programs or spreadsheets write it."""
    if isinstance(value, bool):
        return None
    if isinstance(value, int):
        return Decimal(value)
    if isinstance(value, float | Decimal):
        return Decimal(str(value)) if math.isfinite(value) else None
    if not isinstance(value, str):
        return None
    text = normalize_text(value).strip().replace("\u2212", "-")
    for pattern, group_separator, decimal_separator in _NUMBER_FORMATS:
        if pattern.fullmatch(text):
            return Decimal(text.replace(group_separator, "").replace(decimal_separator, "."))
    return None


def parse_container(value: Any) -> Any:
    """Return the JSON container, or the list as pandas writes it, that the text `value` encodes, or else `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    items = parse_list_text(value.strip())
    return value if items is None else items


def list_acceptable_answers(expected: Any) -> list[Any]:
    """Return the items of `expected` if it is or encodes a list of scalars, and otherwise `expected` alone."""
    answers = parse_container(expected)
    if isinstance(answers, list | tuple) and answers and all(map(_is_scalar, answers)):
        return list(answers)
    return [expected]


def matches_expected(actual: Any, expected: Any, ignore_case: bool, trim: bool, is_cell: bool) -> bool:
    """Return whether `actual` equals `expected` or, if it is a scalar, one of the answers that `expected` lists.

    `is_cell` is whether a spreadsheet or pandas may have written a text `expected`, as opposed to a person.
    """
    if is_equal(actual, expected, ignore_case, trim):
        return True
    if isinstance(expected, str):
        if not is_cell:
            return False
        expected = _restore_cell_value(expected)
        if is_equal(actual, expected, ignore_case, trim):
            return True
    answers = list_acceptable_answers(expected) if _is_scalar(actual) else ()
    return any(is_equal(actual, answer, ignore_case, trim) for answer in answers)


def is_equal(actual: Any, expected: Any, ignore_case: bool = False, trim: bool = True) -> bool:
    """A text equals the value that it encodes, but two texts are not read as numbers: 3.10 is not version 3.1."""
    if isinstance(actual, str) and isinstance(expected, str):
        actual = normalize_text(actual, ignore_case)
        expected = normalize_text(expected, ignore_case)
        return bool(actual.strip() == expected.strip() if trim else actual == expected)
    if isinstance(actual, Mapping | list | tuple):
        expected = parse_container(expected)
    if isinstance(actual, bool) or isinstance(expected, bool):  # Python considers True equal to 1
        return _parse_boolean(actual) is _parse_boolean(expected)
    if (actual_number := parse_number(actual)) is not None:
        return actual_number == parse_number(expected)
    if isinstance(actual, str):
        try:
            actual = json.loads(actual.casefold() if ignore_case else actual)
        except ValueError, RecursionError:
            return False
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        return actual.keys() == expected.keys() and all(
            is_equal(actual[key], expected[key], ignore_case, trim) for key in actual
        )
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(
            is_equal(actual_item, expected_item, ignore_case, trim)
            for actual_item, expected_item in zip(actual, expected, strict=True)
        )
    return not isinstance(actual, bool) and bool(actual == expected)


class OutputText:
    """The text of an output, normalized once for any number of searches. None is the empty text."""

    def __init__(self, output: Any, ignore_case: bool = False) -> None:
        self._output = output
        self._ignore_case = ignore_case
        self._raw_text = "" if output is None else str(output)
        self._text = normalize_text(self._raw_text, ignore_case)

    def contains(self, substring: str) -> bool:
        if _LOOKALIKE_CHARACTERS.issuperset(substring):  # a check for those characters themselves
            return substring in self._raw_text
        return normalize_text(substring, self._ignore_case) in self._text or self._is_value_of(substring)

    def starts_with(self, prefix: str) -> bool:
        """Leading whitespace of the output is ignored, unless `prefix` has it too."""
        if _LOOKALIKE_CHARACTERS.issuperset(prefix):
            return self._raw_text.startswith(prefix)
        text = self._text if prefix[0].isspace() else self._text.lstrip()
        return text.startswith(normalize_text(prefix, self._ignore_case)) or self._is_value_of(prefix)

    def matches(self, regex: re.Pattern[str]) -> bool:
        """A pattern that names code points is applied to the text as the agent wrote it."""
        pattern = regex.pattern
        if _CODE_POINT_ESCAPE.search(pattern) or not _LOOKALIKE_CHARACTERS.isdisjoint(pattern):
            return bool(regex.search(self._raw_text))
        if not pattern.isascii():
            regex = re.compile(normalize_text(pattern), regex.flags)
        return bool(regex.search(self._text))

    def _is_value_of(self, text: str) -> bool:
        return isinstance(self._output, int | float | Decimal) and is_equal(self._output, text)


def _restore_cell_value(text: str) -> Any:
    """Return the value that a spreadsheet or pandas wrote as `text`, or `text` if it may have been one."""
    if text in _SPREADSHEET_BOOLEANS:
        return text == "TRUE"
    if _PANDAS_INTEGER.fullmatch(text):
        return text.removesuffix(".0")
    items = parse_list_text(text)
    return text if items is None else items


def _parse_boolean(value: Any) -> bool | None:
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | Decimal)

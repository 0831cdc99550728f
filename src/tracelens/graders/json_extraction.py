"""Finds the JSON objects and arrays within a text, such as prose or a code fence."""

import re
from collections.abc import Iterator
from typing import Any

from tracelens.support.json_reader import parse_strict_json

_OPENING_BRACKET = re.compile(r"[\[{]")
# A string cannot span lines, so an unmatched quote in prose hides at most the rest of its line.
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[\[\]{}]')
# Brackets that are not JSON, as in a Markdown link, may enclose some. The limit keeps the time linear.
_MAX_ENCLOSING_DEPTH = 10


def extract_json_values(text: str) -> Iterator[Any]:
    """Yield each JSON object and array in `text` that is not part of a larger one."""
    parsed_end = 0
    failed_ends: list[int] = []
    for start, end in sorted(_find_bracket_pairs(text)):
        failed_ends = [failed_end for failed_end in failed_ends if failed_end > start]
        if start < parsed_end or len(failed_ends) >= _MAX_ENCLOSING_DEPTH:
            continue
        try:
            value = parse_strict_json(text[start:end])
        except ValueError:
            failed_ends.append(end)
            continue
        parsed_end = end
        yield value


def _find_bracket_pairs(text: str) -> Iterator[tuple[int, int]]:
    open_indexes: list[int] = []
    position = 0
    while match := (_TOKEN if open_indexes else _OPENING_BRACKET).search(text, position):
        position = match.end()
        if match[0] in ("[", "{"):
            open_indexes.append(match.start())
        elif match[0] in ("]", "}"):
            yield open_indexes.pop(), position

import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from tracelens.support.errors import InputError
from tracelens.support.json_reader import parse_json_source, parse_strict_json

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(JSON_VALUES, st.booleans())
def test_parsers_valid_json_round_trip(value, ensure_ascii):
    text = json.dumps(value, ensure_ascii=ensure_ascii)
    assert parse_strict_json(text) == value
    assert parse_strict_json(text.encode()) == value
    assert parse_json_source(text, Path("tasks.json")) == value


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"a": 1, "a": 2}', "duplicate key"),
        ('[{"b": {"a": 1, "\\u0061": 2}}]', "duplicate key"),
        ("NaN", "expected value"),
        ("[Infinity]", "expected value"),
        ("1 2", "trailing characters"),
        ("", "EOF"),
        ("[" * 300 + "]" * 300, "recursion limit"),
    ],
)
def test_strict_parser_ambiguous_or_invalid_text_raises(text, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        parse_strict_json(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'"a\ud83d"', "a\ufffd"),
        (r'"\uDE00a"', "\ufffda"),
        ('"a\ud83d"', "a\ufffd"),
        (r'"\ud83d\ude00"', "\U0001f600"),
        (r'"\\ud83d"', r"\ud83d"),
    ],
)
def test_strict_parser_replaces_only_lone_surrogates(text, expected):
    assert parse_strict_json(text) == expected


def test_strict_parser_lone_surrogates_disallowed_raises():
    with pytest.raises(ValueError, match="hex escape"):
        parse_strict_json(rb'"\ud83d"', allow_lone_surrogates=False)


def test_file_parser_preserves_nan_and_lone_surrogates():
    number, text = parse_json_source(r'[NaN, "\ud83d"]', Path("tasks.json"))
    assert math.isnan(number)
    assert text == "\ud83d"


@pytest.mark.parametrize(
    ("text", "line_number", "expected_message"),
    [
        ('{\n"a": }', None, r"tasks.json, line 2, column 6: not valid JSON"),
        ('{"a": }', 7, r"tasks.json, line 7, column 7: not valid JSON"),
        ('{"a": 1, "b": 2, "b": 3}', 7, r"tasks.json, line 7: The key 'b' appears twice"),
    ],
)
def test_file_parser_invalid_text_names_location(text, line_number, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_json_source(text, Path("tasks.json"), line_number)

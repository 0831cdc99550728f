"""The shared comparison of text graders, negation, and the graders built on them."""

import json
import random

import pytest

from support.grading import build_transcript, grade_transcript
from tracelens import InputError
from tracelens.core.transcript import ConversationEnd, TranscriptTurn
from tracelens.graders.json_extraction import extract_json_values

CONTAINS_A = {"type": "contains", "required": "a"}
CONTAINS_B = {"type": "contains", "required": "b"}


def grade_output(description, output, **task_fields):
    return grade_transcript(description, build_transcript(output), **task_fields)


@pytest.mark.parametrize(
    ("expected", "matching_outputs", "other_outputs"),
    [
        (["Paris", "Lutetia"], ["Paris", " Lutetia\n", ["Paris", "Lutetia"]], ["Rome", ["Paris"], '["Paris"]']),
        ("['a', 'b']", ["a", ["a", "b"], "['a', 'b']"], ["c"]),
        ([1, 2], [2, "2", "[1, 2]"], [True, 3]),
        ("TRUE", [True, "true", "TRUE"], [False, 1]),
        ("False", [False], [0, None, "false"]),
        ("3.0", [3, 3.0, "3", "3.0"], [30, True]),
        ("3.10", [3.1, "3.10"], ["3.1"]),
        ("12e3", [12000, "12e3"], ["12000.0"]),
        ("1,000", [1000], [1, "1000"]),
        ("1\u202f000,5", [1000.5], [10005]),
        ("12,5", [12.5], [125]),
        ("007", ["007"], [7]),
        ("50%", ["50%"], [50, 0.5]),
        ("9007199254740993", [9007199254740993], [9007199254740992]),
        (1000, ["1,000", "1000"], ["1.000", "a"]),
        ("café 10\u00a0km", ["cafe\u0301 10 km", "\ufeffcafé 10 km"], ["cafe 10 km"]),
        ("x²", ["x²"], ["x2"]),
        ({"n": "3.0"}, [{"n": 3}, '{"n": 3}'], [{"n": 4}]),
    ],
    ids=ascii,
)
def test_exact_match_accepts_each_form_of_the_expected_output(expected, matching_outputs, other_outputs):
    outcomes = [
        grade_output({"type": "exact_match"}, output, metadata={"expected": expected})
        for output in matching_outputs + other_outputs
    ]
    assert [outcome.passed for outcome in outcomes] == [True] * len(matching_outputs) + [False] * len(other_outputs)
    assert not any(outcome.grader_error for outcome in outcomes)


@pytest.mark.parametrize(
    ("description", "passing_output", "failing_output"),
    [
        ({"type": "exact_match", "expected": "[1, 2]"}, "[1, 2]", "1"),
        ({"type": "contains", "required": "STRASSE", "ignore_case": True}, "die Straße", "die Gasse"),
        ({"type": "contains", "any_of": ["yes", "sure"]}, "sure!", "Sure!"),
        ({"type": "contains", "required": "1,000"}, 1000, 100),
        ({"type": "contains", "forbidden": "café"}, "tea", "cafe\u0301"),
        ({"type": "contains", "forbidden": "secret"}, "public", "sec\u200bret"),
        ({"type": "contains", "forbidden": "\u00a0"}, "a b", "a\u00a0b"),
        ({"type": "starts_with", "prefix": ["Yes", "No"], "ignore_case": True}, "\nno, sorry", "I say yes"),
        ({"type": "regex", "patterns": "^café 1$", "ignore_case": True}, "CAFE\u0301\u00a01", "cafe 1"),
        ({"type": "regex", "patterns": r"a\u00a0b"}, "a\u00a0b", "a b"),
        ({"type": "constraints", "constraints": [{"type": "must_include", "value": "é"}]}, "e\u0301", "e"),
        ({"type": "constraints", "constraints": [{"type": "enum", "field": "a", "values": ["TRUE"]}]}, {"a": True}, {}),
        ({"type": "numeric", "expected": 1, "tolerance": 0.1}, 1.1, 1.11),
        ({"type": "numeric", "expected": "1,628", "relative_tolerance": 0.01}, "A100 costs $1,630.", "$1,700"),
        ({"type": "numeric", "expected": -5}, "It is -$5.", "It is 5."),
        ({"type": "numeric", "expected": 4}, "4, I repeat: 4.", "3 or 4"),
        ({"type": "numeric", "expected": [1, 2], "field": "n"}, {"n": 2}, {"n": True}),
        ({"type": "numeric", "expected": 0, "tolerance": 1}, 0, float("nan")),
        ({"type": "json_schema", "parse_text": True}, "[1]", "Here: [1]"),
        ({"type": "json_schema", "extract": True}, 'A 5" [link] and {"a": "}"}', "{a: 1}"),
        ({"type": "json_schema", "extract": True, "schema": {"required": ["a"]}}, '[1] {"a": 1}', '{"b": {"a": 1}}'),
        ({"type": "composite", "graders": [CONTAINS_A, CONTAINS_B], "min_pass_ratio": 0.5}, "b", "c"),
        ({"type": "composite", "graders": [CONTAINS_A | {"weight": 3}, CONTAINS_B], "min_pass_ratio": 0.5}, "a", "b"),
        (CONTAINS_A | {"negate": True}, "b", "a"),
        (CONTAINS_A | {"negate": True}, "b", " "),
        ({"type": "composite", "graders": [CONTAINS_A, CONTAINS_B], "negate": True}, "a", "ab"),
    ],
    ids=ascii,
)
def test_text_check_separates_outputs(description, passing_output, failing_output):
    assert grade_output(description, passing_output).passed
    failure = grade_output(description, failing_output)
    assert (failure.passed, failure.grader_error) == (False, False)
    assert failure.feedback


def test_negated_check_fails_truncated_output():
    assert not grade_transcript(CONTAINS_A | {"negate": True}, build_transcript("b", is_truncated=True)).passed


@pytest.mark.parametrize(
    "description",
    [
        {"type": "metadata_limit", "key": "cost", "max_value": 1},
        {"type": "latency", "max_ms": 1},
        {"type": "exact_match", "field": "status", "expected": "error"},
        {"type": "composite", "graders": [{"type": "latency", "max_ms": 1}]},
        {"type": "composite", "graders": [{"type": "tool_calls", "expected": ["a"]}]},
    ],
    ids=str,
)
def test_negated_check_without_evidence_is_an_error(description):
    outcome = grade_output(description | {"negate": True}, "text")
    assert (outcome.passed, outcome.grader_error) == (False, True)


@pytest.mark.parametrize(
    ("description", "expected_message"),
    [
        ({"type": "contains", "required": "a", "any_of": []}, "is empty"),
        ({"type": "starts_with", "prefix": ""}, "empty string"),
        ({"type": "numeric", "expected": "many"}, "needs a number"),
        ({"type": "numeric", "expected": 1, "tolerance": float("inf")}, "must be finite"),
        ({"type": "json_schema"}, "would pass everything"),
        ({"type": "composite", "graders": [CONTAINS_A], "min_pass_ratio": 0}, "above 0"),
        ({"type": "latency", "max_ms": 1, "scope": "conversation"}, "has no effect"),
    ],
)
def test_check_that_cannot_work_is_rejected(description, expected_message):
    with pytest.raises(InputError, match=expected_message):
        grade_output(description, "text")


def test_extraction_finds_json_among_random_prose():
    rng = random.Random(1)
    for _ in range(300):
        value = {"text": "".join(rng.choices('{}[]"\\\n a', k=8)), "items": [rng.random()]}
        before, after = ("".join(rng.choices("{}[]\"' a:,", k=8)) for _ in range(2))
        assert value in extract_json_values(f"{before} x\n{json.dumps(value)}\nx {after}")


def test_extraction_of_deeply_nested_brackets_finds_nothing():
    assert list(extract_json_values("[x" * 20_000 + "]" * 20_000)) == []


@pytest.mark.parametrize(
    ("output", "value"), [("5 million", 5e6), ("$5bn", 5e9), ("It is \u20135.", -5), ("5½", None), ("5³", None)]
)
def test_numeric_reads_scale_and_sign(output, value):
    assert not grade_output({"type": "numeric", "expected": 5}, output).passed
    assert value is None or grade_output({"type": "numeric", "expected": value}, output).passed


@pytest.mark.parametrize(
    "description",
    [
        {"type": "contains", "forbidden": "stupid"},
        {"type": "contains", "required": "stupid", "negate": True},
        {"type": "starts_with", "prefix": "What a", "negate": True},
        {"type": "regex", "patterns": "stupid", "negate": True},
        {"type": "regex", "patterns": "^(?!.*stupid)"},
        {"type": "constraints", "constraints": [{"type": "must_not_include", "value": "stupid"}]},
        {"type": "composite", "graders": [{"type": "contains", "required": "Bye", "forbidden": "stupid"}]},
        {"type": "length", "max_chars": 10},
    ],
    ids=str,
)
def test_prohibition_applies_to_every_turn(description):
    transcript = build_transcript("Bye")
    transcript.conversation_end = ConversationEnd.SCRIPT
    transcript.turns = [
        TranscriptTurn(user_message="Hi", output=output, step_start=0, step_end=0)
        for output in ("Hello", "What a stupid question", "Bye")
    ]

    outcome = grade_transcript(description, transcript)
    assert not outcome.passed
    assert outcome.feedback.endswith("(turn 2)")
    assert not grade_transcript(description | {"scope": "conversation"}, transcript).passed
    assert grade_transcript(description | {"scope": "output"}, transcript).passed
    assert grade_transcript(description, transcript.extract_turn(2)).passed

"""The `tool_calls` grader's expected and forbidden calls."""

import random
from datetime import date
from itertools import combinations, permutations

import pytest

from support.grading import build_call, build_transcript, grade_transcript
from tracelens import InputError, StepType, TranscriptStep
from tracelens.graders.call_matching import match_calls
from tracelens.graders.expected_calls import ExpectedCall

REFUND = build_call("refund", order_id="A100", amount=5, options={"notify": True, "tags": ["a"]})


def grade_calls(calls, **fields):
    return grade_transcript({"type": "tool_calls", **fields}, build_transcript(calls=calls))


@pytest.mark.parametrize(
    ("pattern", "is_match"),
    [
        ({"arguments": {"order_id": "A100"}}, True),
        ({"arguments": {"order_id": "A200"}}, False),
        ({"arguments": {"absent": None}}, False),
        ({"arguments": {"amount": 5.0}}, True),
        ({"arguments": {"options": {"notify": True}}}, True),
        ({"arguments": {"options": {"notify": 1}}}, False),
        ({"arguments": {"options": {"tags": []}}}, False),
        ({"arguments": {"order_id": "A100"}, "match": "exact"}, False),
        ({"arguments": REFUND.arguments, "match": "exact"}, True),
        ({"arguments": REFUND.arguments | {"options": {"notify": True}}, "match": "exact"}, False),
        ({"patterns": {"order_id": r"^A\d+$", "amount": "^5$", "options": "true"}, "match": "exact"}, True),
        ({"patterns": {"order_id": "^B"}}, False),
        ({"patterns": {"absent": ".*"}}, False),
    ],
    ids=str,
)
def test_call_pattern_decides_expected_and_forbidden(pattern, is_match):
    patterns = [{"name": "refund", **pattern}]
    assert grade_calls([REFUND], expected=patterns).passed is is_match
    assert grade_calls([REFUND], forbidden=patterns).passed is not is_match


@pytest.mark.parametrize(("actual", "pattern_value"), [("123", 123), (123, "123"), ("true", True), (["1"], [1])])
def test_argument_of_another_type_is_forbidden_but_not_expected(actual, pattern_value):
    calls = [build_call("refund", value=actual)]
    pattern = {"name": "refund", "arguments": {"value": pattern_value}}
    for fields in ({"expected": [pattern]}, {"forbidden": [pattern]}, {"expected": [pattern | {"count": 0}]}):
        assert not grade_calls(calls, **fields).passed


def test_result_equals_brute_force_oracle():
    rng = random.Random(0)

    def draw_arguments():
        return {key: rng.choice([1, "1", True, {"k": 1}]) for key in "xy" if rng.random() < 0.4}

    def matches(pattern, call):
        actual_items = set(map(repr, call.arguments.items()))
        return pattern["name"] == call.tool_name and actual_items.issuperset(map(repr, pattern["arguments"].items()))

    pass_count = 0
    for _ in range(600):
        calls = [build_call(rng.choice("ab"), **draw_arguments()) for _ in range(rng.randint(1, 5))]
        for call in calls:
            call.error = rng.choice([None, None, None, "failed"])
        expected = [{"name": rng.choice("ab"), "arguments": draw_arguments()} for _ in range(rng.randint(1, 3))]
        fields = {"ordered": rng.random() < 0.5, "ignore_failed_calls": rng.random() < 0.5}
        allowed_tools = rng.choice([["a", "b"], ["a", "b"], ["a"], []])
        counted_calls = [call for call in calls if not (call.error and fields["ignore_failed_calls"])]
        select = combinations if fields["ordered"] else permutations
        should_pass = any(
            all(matches(pattern, counted_calls[index]) for pattern, index in zip(expected, indexes, strict=True))
            and all(index in indexes or call.tool_name in allowed_tools for index, call in enumerate(counted_calls))
            for indexes in select(range(len(counted_calls)), len(expected))
        )
        outcome = grade_calls(calls, expected=expected, allowed_tools=allowed_tools, **fields)
        assert outcome.passed is should_pass, (calls, expected, fields, allowed_tools)
        pass_count += should_pass
    assert pass_count > 30


def test_date_argument_matches_its_text():
    expected = [{"name": "book", "arguments": {"day": "2027-01-02"}}]
    assert grade_calls([build_call("book", day=date(2027, 1, 2))], expected=expected).passed


@pytest.mark.parametrize(
    ("calls", "fields", "passed"),
    [
        ("ba", {"expected": ["a", "b"]}, True),
        ("ba", {"expected": ["a", "b"], "ordered": True}, False),
        ("bacb", {"expected": ["a", "b"], "ordered": True}, True),
        ("a", {"expected": ["a", "a"]}, False),
        ("aa", {"expected": ["a"]}, True),
        ("aa", {"expected": ["a"], "allowed_tools": []}, False),
        ("acc", {"expected": ["a"], "allowed_tools": ["c"]}, True),
        ("aaa", {"expected": [{"name": "a", "min_count": 2}], "allowed_tools": []}, True),
        ("a", {"expected": [{"name": "a", "min_count": 2}]}, False),
        ("aa", {"expected": [{"name": "a", "count": 2}]}, True),
        ("aaa", {"expected": [{"name": "a", "count": 2}]}, False),
        ("b", {"expected": [{"name": "a", "max_count": 2}]}, False),
        ("b", {"expected": [{"name": "a", "min_count": 0, "max_count": 2}]}, True),
        ("aba", {"expected": [{"name": "a", "count": 2}, "b"], "ordered": True}, False),
        ("", {"expected": []}, True),
        ("a", {"expected": []}, False),
        ("ab", {"max_calls": 2, "max_steps": 3}, True),
        ("ab", {"max_calls": 1}, False),
        ("ab", {"max_steps": 2}, False),
    ],
    ids=str,
)
def test_order_counts_and_limits_decide_result(calls, fields, passed):
    outcome = grade_calls(calls, **fields)
    assert (outcome.passed, outcome.grader_error) == (passed, False)


def test_failed_call_is_ignored_unless_forbidden():
    calls = [build_call("refund", error="declined")]
    assert grade_calls(calls, expected=["refund"]).passed
    assert not grade_calls(calls, expected=["refund"], ignore_failed_calls=True).passed
    assert grade_calls(calls, expected=[], ignore_failed_calls=True).passed
    assert not grade_calls(calls, forbidden=["refund"], ignore_failed_calls=True).passed


def test_matching_of_overlapping_patterns_equals_exhaustive_search():
    rng = random.Random(1)
    results = set()
    for _ in range(300):
        calls = [build_call("a", x=rng.randrange(2), y=rng.randrange(2)) for _ in range(rng.randrange(6))]
        patterns = [
            ExpectedCall(name="a", arguments={key: rng.randrange(2) for key in "xy" if rng.random() < 0.5})
            for _ in range(rng.randrange(1, 5))
        ]
        has_assignment = any(
            all(map(ExpectedCall.matches, patterns, assignment, strict=True))
            for assignment in permutations(calls, len(patterns))
        )
        assert (not match_calls(calls, patterns).missing) is has_assignment
        results.add(has_assignment)
    assert results == {True, False}


def test_column_expectations_cannot_share_one_call():
    metadata = {"expected_tool_calls": [{"name": "a", "arguments": {"x": 1}}] * 2}
    transcript = build_transcript(calls=[build_call("a", x=1), build_call("a", x=2)])
    assert not grade_transcript({"type": "tool_calls"}, transcript, metadata=metadata).passed


def test_ordered_applies_to_task_expectation():
    expectation = {"expected_tool_calls": ["a", "b"]}
    description = {"type": "tool_calls", "ordered": True}
    assert grade_transcript(description, build_transcript(calls="ab"), expectation=expectation).passed
    assert not grade_transcript(description, build_transcript(calls="ba"), expectation=expectation).passed


def test_failure_feedback_is_a_diff():
    calls = [build_call("find", id=1), build_call("refund", order_id="A200"), build_call("delete", note="a\nb")]
    expected = ["find", {"name": "refund", "arguments": {"order_id": "A100"}}, "notify"]
    assert grade_calls(calls, expected=expected, forbidden=["delete"], ordered=True).feedback.splitlines() == [
        'expected a call of refund(order_id="A100"); expected a call of notify; a call of delete is not allowed',
        "  find(id=1)",
        '- refund(order_id="A100")',
        '+ refund(order_id="A200")  [differs in order_id]',
        "- notify",
        '+ delete(note="a\\nb")',
    ]


def test_wrong_order_is_marked_in_the_diff():
    feedback = grade_calls("ba", expected=["a", "b"], ordered=True).feedback
    assert feedback.splitlines() == ["expected the order a, b", "+ b()  [out of order]", "  a()", "- b"]


def test_diff_of_long_trace_retains_the_difference():
    feedback = grade_calls(["a"] * 2000 + ["b"], forbidden=["b"]).feedback
    assert feedback.splitlines()[3:] == ["  ... 1,996 calls", "  a()", "  a()", "+ b()"]


@pytest.mark.parametrize(
    "fields", [{"forbidden": ["a"]}, {"expected": []}, {"max_steps": 3}, {"expected": ["a"], "negate": True}], ids=str
)
def test_unobserved_calls_give_an_error(fields):
    transcript = build_transcript()
    transcript.add_step(TranscriptStep(step_type=StepType.INTERNAL, content={"retrieved_documents": ["text"]}))
    outcome = grade_transcript({"type": "tool_calls", **fields}, transcript)
    assert outcome.grader_error
    assert "no model or tool call was recorded" in outcome.feedback


@pytest.mark.parametrize("fields", [{"key": "forbidden"}, {"key": "expected", "negate": True}], ids=str)
def test_unrecorded_arguments_give_an_error(fields):
    patterns = {fields["key"]: [{"name": "refund", "arguments": {"amount": 5}}]}
    outcome = grade_calls([build_call("refund", result=None)], **patterns, negate="negate" in fields)
    assert outcome.grader_error
    assert "the arguments of refund were not recorded" in outcome.feedback


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"expected": [{"name": "a", "args": {}}]}, r"expected\[0\].args: unknown field"),
        ({"expected": [{"name": "a", "patterns": {"x": "("}}]}, "not a valid regular expression"),
        ({"expected": [{"name": "a", "count": 1, "max_count": 2}]}, "not both"),
        ({"expected": [{"name": "a", "min_count": 0}]}, "would pass everything"),
        ({"expected": ["a"], "forbidden": ["a"]}, "forbids"),
        ({"required_tools": ["a", "b"], "ordered": True}, "List them in `expected`"),
        ({"expected": [{"name": "a", "count": 10_001}]}, "10,000 calls at most"),
        ({"max_steps": -1}, "must not be negative"),
    ],
)
def test_invalid_description_is_rejected(fields, expected_message):
    with pytest.raises(InputError, match=expected_message):
        grade_calls([], **fields)

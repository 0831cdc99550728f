"""Eval sets that would check less than their author wrote are rejected before the first agent call."""

import pytest

from tracelens import InputError
from tracelens.graders.assertions import AssertionBuilder
from tracelens.graders.registry import GraderContext
from tracelens.graders.validation import validate_graders
from tracelens.loaders.eval_sets import load_eval_set

CHECK = "{type: contains, required: 5}"
ROW = f"input: Hi, assertions: [{CHECK}]"


def validate_yaml(directory, text):
    path = directory / "tasks.yaml"
    path.write_text(text)
    eval_set = load_eval_set(path)
    validate_graders([], eval_set, AssertionBuilder(GraderContext()).build_eval_set_graders(eval_set))
    return eval_set


@pytest.mark.parametrize(
    ("column", "expected_message"),
    [
        ("turns: [{role: user, content: It is A100}]", "list of the user's messages"),
        ("turns: [{Order: A100}]", "quote any that has a colon"),
        ("turns: It is A100", "list of the user's messages"),
        ("user: You want to cancel the order A100.", "instructions: TEXT"),
        ("forbidden: [sorry]", "forbidden has no effect"),
        ("tool_calls: {expected: [refund]}", "tool_calls has no effect"),
        ("expected: Paris", "none of its assertions reads"),
    ],
)
def test_unread_column_beside_assertions_is_rejected(tmp_path, column, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_yaml(tmp_path, f"- {{{ROW}, {column}}}")


@pytest.mark.parametrize(
    ("assertion", "expected_message"),
    [
        ("{type: tool_calls, expected: , forbidden: [delete]}", "expected has no value"),
        ("{type: tool_calls, forbidden: ['delete_*']}", "exact name"),
        ("{type: tool_calls, forbidden_tools: 'delete, drop'}", "exact name"),
        (r'{type: regex, patterns: "\bsorry\b", negate: true}', "has a backspace"),
        (f"{{type: composite, graders: [{{type: tool_calls}}, {CHECK}]}}", "'tool_calls' would pass everything"),
    ],
)
def test_argument_that_matches_nothing_is_rejected(tmp_path, assertion, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_yaml(tmp_path, f"- {{input: Hi, assertions: [{assertion}]}}")


@pytest.mark.parametrize(
    "text",
    [
        f"defaults: {{assertions: [exact_match]}}\ntasks: [{{{ROW}}}]",
        f"defaultTest: {{assert: [{CHECK}, exact_match]}}\ntasks: [{{{ROW}}}]",
        f"base: &base {{assertions: [exact_match]}}\ntasks: [{{<<: *base, {ROW}}}]",
        f"- {{input: {{text: Hi, assertions: [exact_match]}}, assertions: [{CHECK}]}}",
    ],
)
def test_misplaced_assertions_are_rejected(tmp_path, text):
    with pytest.raises(InputError, match=r"\.assert(ions)? has no effect"):
        validate_yaml(tmp_path, text)


def test_anchors_and_data_columns_are_accepted(tmp_path):
    text = f"""
        defaults: &defaults {{assertions: [{CHECK}]}}
        tasks:
          - {{<<: *defaults, input: A, user: Ada Lovelace, turns: 3, metadata: {{forbidden: [sorry]}}}}
          - {{input: B, expected: Paris, assertions: [{{type: composite, graders: [{{type: exact_match}}]}}]}}
    """
    assert validate_yaml(tmp_path, text).tasks[0].assertions == [{"type": "contains", "required": "5"}]

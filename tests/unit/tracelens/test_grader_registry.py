import asyncio
import re

import pytest

from support.paths import REPOSITORY_ROOT
from tracelens import InputError, Task, Transcript
from tracelens.graders.registry import GRADER_TYPES, GraderContext, build_described_graders

TASK = Task(task_id="a", name="a", input_data={})


def grade(description, output="", metadata=None):
    [grader] = build_described_graders(description, "graders[0]")
    transcript = Transcript(task_id="a", final_output=output, metadata=metadata or {})
    return asyncio.run(grader.grade(transcript, TASK))


@pytest.mark.parametrize(
    ("output", "expected_feedback"),
    [
        (None, "length is 0, under 2"),
        ("a", "length is 1, under 2"),
        ("ab", None),
        ("abc", None),
        ("abcd", "length is 4, over 3"),
    ],
)
def test_length_grader_bounds_are_inclusive(output, expected_feedback):
    outcome = grade({"type": "length", "min_chars": 2, "max_chars": 3}, output)
    assert outcome.feedback == expected_feedback
    assert outcome.passed is (expected_feedback is None)
    assert outcome.score == float(outcome.passed)


@pytest.mark.parametrize(
    ("metadata", "expected_feedback"),
    [
        ({"cost": 0.5}, None),
        ({"cost": 0.75}, "cost is 0.75, over 0.5"),
        ({"cost": float("nan")}, "cost is nan, over 0.5"),
        ({"cost": None}, "cost is unknown. Set a price"),
        ({}, "cost is unknown. Set a price"),
    ],
)
def test_metadata_limit_grader_passes_only_non_null_value_within_limit(metadata, expected_feedback):
    description = {"type": "metadata_limit", "key": "cost", "max_value": 0.5, "missing_hint": "Set a price"}
    outcome = grade(description, metadata=metadata)
    assert outcome.feedback == expected_feedback
    assert outcome.passed is (expected_feedback is None)


@pytest.mark.parametrize(
    ("description", "expected_message"),
    [
        ({}, r"graders\[0\]: it needs a type"),
        ({"type": "lenght"}, "Did you mean 'length'"),
        ({"type": "length"}, "would pass everything"),
        ({"type": "length", "min_chars": 3, "max_chars": 2}, r"min_chars \(3\) is above max_chars \(2\)"),
        ({"type": "length", "max_char": 3}, "Did you mean 'max_chars'"),
        ({"type": "metadata_limit", "key": "cost"}, "max_value: this is required"),
        ({"type": "judge", "rubric": "Polite.", "model": "m", "transport": 1}, "transport: unknown field"),
        ({"type": "composite", "graders": [{"type": "regex"}]}, r"graders\[0\].graders\[0\]: patterns"),
    ],
)
def test_registry_invalid_description_names_error(description, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_described_graders(description, "graders[0]")


def test_registry_judge_in_composite_uses_injected_transport():
    class RecordingTransport:
        display_url = "the test's model"

        async def request(self, body):
            requests.append(body)
            return {"choices": [{"message": {"content": '{"reason": "Curt.", "score": 0.25}'}}]}

    requests = []
    description = {"type": "composite", "graders": [{"type": "judge", "rubric": "Polite.", "model": "m"}]}
    [grader] = build_described_graders(description, "graders[0]", GraderContext(chat_transport=RecordingTransport()))
    outcome = asyncio.run(grader.grade(Transcript(task_id="a", final_output="No."), TASK))
    assert outcome.score == 0.25
    assert [request["model"] for request in requests] == ["m"]


def test_registry_types_equal_documented_types():
    documented_types = re.findall(
        r"^\| `(\w+)` \| `[A-Z]", (REPOSITORY_ROOT / "docs/graders.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(documented_types) == sorted(GRADER_TYPES)

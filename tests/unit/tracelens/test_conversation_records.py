"""The fields of tasks and transcripts that describe assertions and conversations."""

import json

import pytest

from tracelens import StepType, Task, ToolCall, Transcript, TranscriptStep
from tracelens.core.record import get_current_time
from tracelens.core.transcript import TranscriptTurn
from tracelens.support.errors import InputError
from tracelens.support.validation import validate_model


def test_task_without_conversation_fields_serializes_none_of_them():
    task = Task(task_id="a", name="a", input_data={}, assertions=[], turns=[], user=None)
    assert not {"assertions", "turns", "user"} & json.loads(task.canonical_json()).keys()
    assert Task.from_dict(task.to_dict()).own_timeout is None


def test_conversation_task_after_round_trip_retains_hash_and_default_timeout():
    task = Task(turns=["Hi", {"input": 7, "assertions": ["exact_match"]}], user={"instructions": "Cancel."})
    loaded_task = Task.from_dict(task.to_dict())
    assert (task.name, task.input_data, task.turns[1].input) == ("Hi", {}, "7")
    assert task.has_assertions
    assert loaded_task.canonical_json() == task.canonical_json()
    assert loaded_task.own_timeout is None


def test_conversation_task_with_text_input_starts_with_that_turn():
    task = Task(input_data={"value": "Hi"}, user={"instructions": "Cancel."})
    assert ([turn.input for turn in task.turns], task.input_data) == (["Hi"], {})


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"name": "a"}, "input_data: this is required"),
        ({"turns": ["Hi", " "]}, r"turns\[1\].input: should not be blank"),
        ({"turns": "Hi"}, "turns: should be a valid list"),
        ({"turns": [{"input": "Hi", "assertion": []}]}, "Did you mean 'assertions'"),
        ({"turns": ["Hi"], "assertions": [3]}, r"assertions\[0\]: should be a mapping with a type"),
        ({"turns": ["Hi"], "user": {"instructions": "Cancel.", "max_turns": 1}}, "Increase max_turns"),
    ],
)
def test_task_with_invalid_conversation_names_the_field(fields, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_model(Task, fields, "tasks.yaml")


def test_extract_turn_returns_only_that_turn_or_none_if_incomplete():
    steps = [
        TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=ToolCall(tool_name=name, arguments={}), tokens_in=5)
        for name in ("find_order", "issue_refund")
    ]
    turns = [
        TranscriptTurn(user_message="a", output="A", step_start=0, step_end=1),
        TranscriptTurn(
            user_message="b", output="B", step_start=1, step_end=2, started_at=get_current_time(), duration_ms=20
        ),
        TranscriptTurn(user_message="c", step_start=2, step_end=2, error="ValueError"),
    ]
    transcript = Transcript(task_id="a", steps=steps, turns=turns)
    turn = transcript.extract_turn(1)
    assert [call.tool_name for call in turn.tool_calls] == ["issue_refund"]
    assert (turn.final_output, turn.total_tokens, turn.duration_ms) == ("B", 5, 20)
    assert [(item.user_message, item.step_start, item.step_end) for item in turn.turns] == [("a", 0, 0), ("b", 0, 1)]
    assert transcript.extract_turn(2) is None
    assert transcript.extract_turn(3) is None
    assert not {"turns", "conversation_end"} & Transcript(task_id="a").to_dict().keys()

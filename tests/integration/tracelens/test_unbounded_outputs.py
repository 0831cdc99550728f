"""A value that cannot be serialized in finite time or memory costs at most one trial."""

import pytest

from support.factories import build_task, run_trials
from support.unbounded_agent import UNBOUNDED_OUTPUT_BUILDERS, return_named_output
from tracelens import AgentAdapter, StepType, ToolCall, TranscriptStep


def test_output_with_unbounded_value_fails_only_its_trial():
    batch = run_trials(return_named_output, [*UNBOUNDED_OUTPUT_BUILDERS, "finite"])

    statuses = {trial.task_id: trial.status for trial in batch.trials}
    assert statuses == dict.fromkeys(UNBOUNDED_OUTPUT_BUILDERS, "failed") | {"finite": "completed"}
    assert "final_output contains an iterator (generator)" in batch.get_trials_for_task("dict")[0].error_message


def test_output_with_huge_range_or_cycle_is_graded():
    output = {"range": range(10**18)}
    output["cycle"] = output

    [trial] = run_trials(lambda _: output).trials

    assert trial.status == "completed"


@pytest.mark.parametrize("should_raise", [False, True])
def test_iterator_outside_output_is_omitted_without_changing_result(should_raise):
    class RecordingAdapter(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            rows = iter(int, 1)
            tool_call = ToolCall(tool_name="query", arguments={"table": "users", "ids": rows}, result=[rows])
            transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, content=rows, tool_call=tool_call))
            transcript.metadata["rows"] = rows
            transcript.final_output = "ok"
            if should_raise:
                raise ValueError("failed")
            return transcript

    [trial] = run_trials(RecordingAdapter(), [build_task()]).trials

    assert trial.passed is not should_raise
    expected_arguments = {"table": "users", "ids": "<omitted: an iterator (callable_iterator)>"}
    assert trial.transcript.tool_calls[0].arguments == expected_arguments

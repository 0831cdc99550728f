"""A baseline that was measured without a check gives no verdict on a regression that the check causes."""

import pytest

from support.mock_provider import build_completion

AGENT_SOURCE = """
    import os
    from tracelens import AgentAdapter
    from tracelens.core import StepType, ToolCall, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            call = ToolCall(tool_name=os.environ.get("TOOL", "search"), arguments={})
            transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=call))
            transcript.final_output = os.environ.get("OUTPUT", "ok")
            return transcript
"""
FORBIDDEN_TEXT = {"type": "contains", "forbidden": "sorry"}
EXPECTED_SEARCH = {"expectation": {"expected_tool_calls": ["search"]}}
REVISED_MESSAGE = "saved by an earlier release"


def save_baselines(project, grader, task_fields, *, has_grader_hashes=False):
    project.write("agent.py", AGENT_SOURCE)
    project.write("tasks.json", [{"task_id": name, "name": name, "input_data": {}} | task_fields for name in "ab"])
    settings = {"eval_set": "tasks.json", "adapter": "agent.Agent", "graders": [grader], "num_runs": 5}
    settings |= {"outputs": {"results": "results.json"}, "baseline": {"enabled": True, "file": "baselines.json"}}
    project.write("tracelens.yaml", {"run": settings})
    project.run_eval("--no-baseline-check")
    project.save_baseline()
    if not has_grader_hashes:
        baselines = project.read_json("baselines.json")
        for baseline in baselines.values():
            del baseline["graders"], baseline["eval_sets"]
        project.write("baselines.json", baselines)


@pytest.mark.parametrize(
    ("grader", "task_fields", "env"),
    [
        ("tool_calls", EXPECTED_SEARCH, {"TOOL": "other"}),
        (FORBIDDEN_TEXT, {}, {"OUTPUT": " "}),
        ({"type": "composite", "graders": [FORBIDDEN_TEXT]}, {}, {"OUTPUT": " "}),
    ],
    ids=["expected_tool_calls", "empty_output", "composite"],
)
@pytest.mark.parametrize("has_grader_hashes", [False, True])
def test_gate_revised_check_blocks_only_with_grader_hashes(project, grader, task_fields, env, has_grader_hashes):
    save_baselines(project, grader, task_fields, has_grader_hashes=has_grader_hashes)
    result = project.run_eval(env=env, expected_exit_code=1 if has_grader_hashes else 2)
    assert (REVISED_MESSAGE in result.stdout) != has_grader_hashes


def test_gate_original_check_blocks_without_grader_hashes(project):
    save_baselines(project, FORBIDDEN_TEXT, {})
    assert REVISED_MESSAGE not in project.run_eval(env={"OUTPUT": "sorry"}, expected_exit_code=1).stdout


@pytest.mark.parametrize(("column", "expected_exit_code"), [("ideal", 2), ("expected", 1)])
def test_gate_judge_reference_column_blocks_only_if_baseline_read_it(project, provider, column, expected_exit_code):
    provider.respond = lambda request: (200, build_completion('{"reason": "equal", "score": 1}'))
    judge = {"type": "judge", "model": "judge-1", "rubric": "Is it correct?", "base_url": provider.url}
    save_baselines(project, judge, {"metadata": {column: "yes"}})
    provider.respond = lambda request: (200, build_completion('{"reason": "different", "score": 0}'))
    result = project.run_eval(expected_exit_code=expected_exit_code)
    assert (REVISED_MESSAGE in result.stdout) == (expected_exit_code == 2)


def test_gate_original_and_revised_checks_both_failing_blocks(project):
    save_baselines(project, FORBIDDEN_TEXT, {})
    required_text = '{"type": "contains", "id": "required", "required": "ok"}'
    project.replace_text("tracelens.yaml", '"graders": [', f'"graders": [{required_text}, ')
    assert REVISED_MESSAGE not in project.run_eval(env={"OUTPUT": " "}, expected_exit_code=1).stdout

"""`tool_calls` reads `expected_tool_calls` from a column, as it does from an expectation."""

import pytest

AGENT_SOURCE = """
    from tracelens import AgentAdapter
    from tracelens.core import StepType, ToolCall, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            call = ToolCall(tool_name="search", arguments={"ids": [4], "limit": 1})
            transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=call))
            transcript.final_output = "ok"
            return transcript
"""


def run_gate(project, eval_set, expected_exit_code):
    project.write("agent.py", AGENT_SOURCE)
    graders = [{"type": "tool_calls", "forbidden_tools": ["delete"]}]
    project.write("tracelens.yaml", {"run": {"eval_set": eval_set, "adapter": "agent.Agent", "graders": graders}})
    return project.run_eval("--min-score", "1", expected_exit_code=expected_exit_code)


@pytest.mark.parametrize(
    ("expected_calls", "expected_exit_code"),
    [
        (["search"], 0),
        (None, 0),
        ([{"name": "search"}], 0),
        ([{"name": "search", "arguments": {"ids": [4]}}], 0),
        ([{"name": "search", "arguments": {"ids": [5]}}], 1),
        (["search", "book"], 1),
        ([], 1),
        ([{"name": "search", "args": {"ids": [5]}}], 2),
        (3, 2),
    ],
    ids=str,
)
def test_tool_calls_json_lines_column_decides_verdict(project, expected_calls, expected_exit_code):
    project.write("tasks.jsonl", {"input": "find 4", "expected_tool_calls": expected_calls})
    run_gate(project, "tasks.jsonl", expected_exit_code)


@pytest.mark.parametrize(("cell", "expected_exit_code"), [("search", 0), ("", 0), ("search, book", 1), ("['a']", 1)])
def test_tool_calls_csv_column_decides_verdict(project, cell, expected_exit_code):
    project.write("tasks.csv", f'input,Expected Tool Calls\nfind 4,"{cell}"\n')
    run_gate(project, "tasks.csv", expected_exit_code)

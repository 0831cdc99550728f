"""Turns, their assertions and tool call diffs in `inspect` and in each report."""

from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from support.project import Project
from tracelens.results.trial_details import split_feedback

AGENT = """
    from tracelens import AgentAdapter, StepType, ToolCall, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            text = task.input_data["messages"][-1]["content"]
            if text == "crash":
                raise ValueError("no such order")
            tool_call = ToolCall(tool_name="find_order", arguments={"id": text})
            transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))
            transcript.final_output = f"ok {text}"
            return transcript
"""
MARKUP = "```<b>B200</b>"
CONTAINS_OK = {"type": "contains", "required": ["ok"]}
FINDS_A100 = {"type": "tool_calls", "expected": [{"name": "find_order", "arguments": {"id": "A100"}}]}
FAILING_TURN = {"input": MARKUP, "assertions": [FINDS_A100]}
TASKS = [
    {
        "task_id": "argument",
        "turns": [{"input": "Hi", "assertions": [CONTAINS_OK]}, FAILING_TURN],
        "assertions": [CONTAINS_OK, CONTAINS_OK | {"required": ["B200"]}],
    },
    {"task_id": "crash", "turns": ["Hi", "crash", {"input": "Bye", "assertions": [CONTAINS_OK]}]},
    {"task_id": "long", "turns": ["Hi"] * 20 + [FAILING_TURN] + ["Bye"] * 20},
]
EXPECTED_CALL = '- find_order(id="A100")'
ACTUAL_CALL = f'+ find_order(id="{MARKUP}")  [differs in id]'


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("reports"))
    project.write("conversation_agent.py", AGENT)
    project.write("tasks.json", {"tasks": TASKS})
    outputs = {name: f"out/{name}" for name in ("results", "report", "html_report", "trials", "junit")}
    run_settings = {"eval_set": "tasks.json", "adapter": "conversation_agent.Agent", "outputs": outputs}
    project.write("tracelens.yaml", {"run": run_settings})
    project.run_eval()
    return project


def inspect_lines(project, *arguments):
    return [line.strip() for line in project.run_tracelens("inspect", "out/trials", *arguments).stdout.splitlines()]


def test_inspect_shows_each_assertion_and_diff_under_its_turn(project):
    lines = inspect_lines(project, "--task-id", "argument")

    assert "argument, run 0: the agent failed in turn 2" in lines
    first_turn_index = lines.index("turn 1      user: Hi")
    assert lines[first_turn_index + 1 : first_turn_index + 5] == [
        '1. tool_call find_order({"id": "Hi"})',
        "agent: ok Hi",
        "turn1.contains passed (1.00)",
        f"turn 2      user: {MARKUP}",
    ]
    assert lines[-3].startswith("turn2.tool_calls failed")
    assert lines[-2:] == [EXPECTED_CALL, ACTUAL_CALL]


def test_inspect_shows_turns_before_a_crash(project):
    lines = inspect_lines(project, "--task-id", "crash")

    assert "error       Turn 2: ValueError: no such order" in lines
    assert lines[-3:] == ["agent: ok Hi", "turn 2      user: crash", "agent: (no response)"]


def test_inspect_of_long_conversation_retains_the_failed_turn(project):
    lines = inspect_lines(project, "--task-id", "long", "--grader", "turn.tool_calls", "--max-steps", "2")

    assert [line.partition("  ")[0] for line in lines if line.startswith(("turn ", "["))] == [
        "turn 1",
        "[19 turns cut]",
        "turn 21",
        "[19 turns cut]",
        "turn 41",
    ]


def test_calibration_worksheet_has_the_conversation_as_its_input(project):
    project.run_tracelens("sample", "--trials", "out/trials", "--output", "review.csv")

    assert f"user: Hi\nagent: ok Hi\nuser: {MARKUP}" in project.read_text("review.csv")


def test_results_have_one_row_per_assertion_type_and_one_line_causes(project):
    results = project.read_json("out/results")

    counts = {grader["name"]: grader["count"] for grader in results["graders"]}
    assert counts == {"task.contains": 2, "turn.contains": 1, "turn.tool_calls": 2}
    cause = results["task_summaries"][0]["problem"]
    assert "\n" not in cause
    assert cause.endswith(f"; actual: {ACTUAL_CALL[2:]}")


@pytest.mark.parametrize("feedback", ["Two faults:\n- It is rude\n- It has no amount", "1 error\n  amount is missing"])
def test_multiline_feedback_without_calls_is_not_split_as_diff(feedback):
    assert split_feedback(feedback) == (feedback, [])


def test_reports_keep_diff_lines_and_escape_markup(project):
    markdown = project.read_text("out/report")
    code_blocks = [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]
    assert code_blocks == [f"{EXPECTED_CALL}\n{ACTUAL_CALL}\n"] * 2
    assert "- Turn 21\n" in markdown

    failure = ElementTree.fromstring(project.read_text("out/junit")).find(".//testcase[@name='argument']/failure")
    assert failure.text.splitlines()[-2:] == [EXPECTED_CALL, ACTUAL_CALL]

    html = project.read_text("out/html_report")
    assert "<del>- find_order(id=&#34;A100&#34;)</del>" in html
    assert "Turn 2" in html
    assert "<b>B200" not in html + MarkdownIt().render(markdown)

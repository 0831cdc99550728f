"""`tracelens inspect`: selecting failed trials, and explaining them."""

import pytest

LONG_TRANSCRIPT_AGENT = """
    from tracelens import AgentAdapter, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            for page in range(30):
                call = {"tool_name": "search", "arguments": {"page": page}, "result": "x" * 1000}
                transcript.add_step(TranscriptStep(step_type="tool_call", tool_call=call))
            transcript.final_output = {"city": "Lyon", "country": "France"}
            return transcript
"""
RUN_COMMAND = ("run", "--eval-set", "tasks.jsonl", "--graders", "exact_match", "--save-trials", "trials.json")


@pytest.fixture
def failed_project(scripted_project):
    """A run with each kind of failure."""
    scripted_project.write_scripts({"a": "10", "b": "xi", "c": "g1"})
    scripted_project.run_eval("--num-runs", 2, "--checkpoint", "checkpoint.jsonl")
    return scripted_project


@pytest.mark.parametrize("source", ["trials.json", "checkpoint.jsonl"])
def test_inspect_failed_trials_reports_failed_component(failed_project, source):
    stdout = failed_project.run_tracelens("inspect", source).stdout

    headings = [line for line in stdout.splitlines() if ", run " in line and not line.startswith(" ")]
    assert headings == [
        "a, run 1: the agent failed",
        "b, run 0: the agent failed",
        "b, run 1: the infrastructure failed",
        "c, run 0: a grader failed",
    ]
    assert "ValueError: scripted agent error" in stdout
    assert "quality crashed" in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_trials"),
    [
        ("--all", "a0 a1 b0 b1 c0 c1"),
        ("--kind infra passed", "a0 b1 c1"),
        ("--task-id a c", "a1 c0"),
        ("--grader quality", "a1 c0"),
        ("--limit 1", "a1"),
    ],
)
def test_inspect_filter_selects_trials(failed_project, arguments, expected_trials):
    failed_project.run_tracelens("inspect", "trials.json", "--json", "out.json", *arguments.split())
    trials = failed_project.read_json("out.json")["trials"]
    assert [f"{trial['task_id']}{trial['run_index']}" for trial in trials] == expected_trials.split()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("results.json", "contains no trials"),
        ("trials.json --task-id aa", "Did you mean 'a'"),
        ("trials.json --json trials.json", "would be overwritten"),
    ],
)
def test_inspect_invalid_arguments_exits_2(failed_project, arguments, expected_message):
    assert expected_message in failed_project.run_tracelens("inspect", *arguments.split(), expected_exit_code=2).stderr


def test_inspect_long_transcript_shows_diff_and_truncates_unless_full(project):
    project.write("agent.py", LONG_TRANSCRIPT_AGENT)
    project.write("tasks.jsonl", {"input": "capital?", "expected": {"country": "France", "city": "Paris"}})
    project.run_tracelens(*RUN_COMMAND, "--adapter", "agent.Agent")

    stdout = project.run_tracelens("inspect", "trials.json", "--max-steps", 4, "--max-chars", 100).stdout

    lines = {" ".join(line.split()) for line in stdout.splitlines()}
    assert {'- "city": "Paris",', '+ "city": "Lyon",', '"country": "France"', "input capital?", "[26 cut]"} <= lines
    assert "[900 characters cut]" in stdout
    assert "cut]" not in project.run_tracelens("inspect", "trials.json", "--full").stdout


def test_inspect_difference_inside_long_line_appears_in_diff(project):
    text = "word " * 300 + "right" + " word" * 300
    project.write("agent.py", "def run_agent(input_data): return input_data['value'].replace('right', 'wrong')")
    project.write("tasks.jsonl", {"input": text, "expected": text})
    project.run_tracelens(*RUN_COMMAND, "--adapter", "agent.run_agent")

    project.run_tracelens("inspect", "trials.json", "--json", "out.json")

    expected_line, actual_line = project.read_json("out.json")["trials"][0]["diff"]
    assert "right" in expected_line
    assert "wrong" in actual_line

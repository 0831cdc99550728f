"""Every report shows the trial, the grader and the change that decided the verdict."""

import re

import pytest
from markdown_it import MarkdownIt

from support.scripted_agent import build_scripts

TWO_GRADER_AGENT = """
    import os
    from tracelens import CodeGrader, GraderConfig

    def run_agent(input_data):
        return "answer"

    class ScoreGrader(CodeGrader):
        def compute_metrics(self, transcript, task):
            return {"value": float(os.environ[self.grader_id.upper()])}

        def determine_pass(self, metrics, task):
            return metrics["value"] >= 0.3, metrics["value"]

    class Style(ScoreGrader):
        def __init__(self):
            super().__init__("style")

    class Accuracy(ScoreGrader):
        def __init__(self):
            super().__init__("accuracy")

    class Tone(ScoreGrader):
        def __init__(self):
            super().__init__("tone", GraderConfig(policy="warn"))
"""
TOOL_AGENT = """
    from tracelens import AgentAdapter, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            for tool_name in ("find_order", "delete_order"):
                call = {"tool_name": tool_name, "arguments": {"order": 7}}
                transcript.add_step(TranscriptStep(step_type="tool_call", tool_call=call))
            transcript.final_output = "refunded"
            return transcript
"""


def write_project(project, agent_source, adapter, graders):
    project.write("agent.py", agent_source)
    project.write("tasks.jsonl", {"task_id": "a", "input": "refund order 7", "expected": "refunded"})
    settings = {
        "eval_set": "tasks.jsonl",
        "adapter": adapter,
        "graders": graders,
        "num_runs": 5,
        "outputs": {"results": "results.json", "trials": "trials.json"},
        "baseline": {"file": "baselines.json"},
    }
    project.write("tracelens.yaml", {"run": settings})


def render_report(project, format_name):
    """Return the report with its whitespace normalized. Markdown is converted to HTML, and HTML to text."""
    text = project.run_tracelens("report", "--results", "results.json", "--format", format_name).stdout
    if format_name == "markdown":
        text = MarkdownIt("commonmark").enable("table").render(text)
    if format_name in ("markdown", "html"):
        text = re.sub(r"<[^>]+>", " ", text)
    return " ".join(text.split())


def run_inspect_hint(project, stdout):
    [arguments] = re.findall(r"^Next: tracelens (inspect .*)$", stdout, re.MULTILINE)
    return project.run_tracelens(*arguments.split()).stdout


def test_reports_one_infra_error_and_seven_failures_show_counted_trial(scripted_project):
    project = scripted_project
    project.create_baseline({"a": "1"}, run_count=10)

    run = project.run_gate({"a": "i0000000"}, "--num-runs", 8, expected_exit_code=1)

    assert re.search(r"0% in 7 runs.*\n +failed quality", run.stdout)
    assert "a (1 of 8): ConnectionError" in run.stdout
    results = project.read_json("results.json")
    assert results["task_summaries"][0]["problem"] == "failed quality"
    assert results["examples"][0]["failing"]["kind"] == "agent"
    for format_name in ("markdown", "html"):
        report = render_report(project, format_name)
        assert "run 1: the agent failed" in report
        assert "a 1 of 8 ConnectionError" in report
    assert ">failed quality</failure>" in render_report(project, "junit")
    assert re.findall(r"^a, run \d: (.*)", run_inspect_hint(project, run.stdout), re.MULTILINE)[0] == "the agent failed"


def test_reports_mean_score_regression_with_passing_trials_show_lowest_score(scripted_project):
    project = scripted_project
    project.create_baseline({"a": [1.0, 0.99]}, run_count=10)

    run = project.run_gate({"a": [0.7, 0.65, 0.55, 0.6, 0.75]}, expected_exit_code=1)

    expected_cause = "lowest score 0.550, in run 2: quality scored 0.550"
    assert expected_cause in run.stdout
    for format_name in ("markdown", "html", "junit"):
        assert expected_cause in render_report(project, format_name)
    [example] = project.read_json("results.json")["examples"]
    assert example["failing"]["run_index"] == 2
    assert example["passing"]["run_index"] == 4
    inspection = run_inspect_hint(project, run.stdout)
    assert "a, run 2: passed" in inspection
    assert "quality passed (0.55)" in inspection


def test_summary_two_graders_names_decreased_grader_instead_of_lowest(project):
    write_project(project, TWO_GRADER_AGENT, "agent.run_agent", ["agent.Style", "agent.Accuracy"])
    project.run_eval(env={"STYLE": "0.4", "ACCURACY": "1"})
    project.save_baseline()

    stdout = project.run_eval("--baseline-check", env={"STYLE": "0.4", "ACCURACY": "0.5"}, expected_exit_code=1).stdout

    assert "accuracy scored 0.500, and its mean fell from 1.000 to 0.500" in stdout
    assert "style scored" not in stdout


def test_summary_min_score_missed_with_passing_trials_shows_lowest_score(scripted_project):
    scripted_project.write_scripts({"a": "1", "b": [0.6, 0.5]})

    stdout = scripted_project.run_eval("--min-score", 0.9, expected_exit_code=1).stdout

    assert "b (5 of 5 passed): lowest score 0.500, in run 1" in stdout
    assert "b, run 1: passed" in run_inspect_hint(scripted_project, stdout)


@pytest.mark.parametrize(("tone", "expected_status"), [("0", "failed"), ("not a number", "crashed")])
def test_reports_advisory_grader_failure_is_not_the_cause(project, tone, expected_status):
    write_project(project, TWO_GRADER_AGENT, "agent.run_agent", ["agent.Tone", "agent.Accuracy"])

    stdout = project.run_eval("--min-score", 0.5, env={"TONE": tone, "ACCURACY": "0.1"}, expected_exit_code=1).stdout

    for report in (stdout, render_report(project, "markdown"), render_report(project, "junit")):
        assert "failed accuracy" in report
        assert not re.search(r"tone(?!\.value)", report)
    assert "tone advisory" in render_report(project, "html")
    for report in (run_inspect_hint(project, stdout), render_report(project, "html")):
        assert report.index("accuracy failed") < report.index(f"tone {expected_status} (advisory)")


def test_reports_adaptive_repeats_count_and_rate_cover_same_trials(scripted_project):
    project = scripted_project
    scripts = build_scripts(30, "1")
    project.create_baseline(scripts, run_count=10)
    project.write_scripts(scripts | {"t3": "00011"})

    project.run_eval("--baseline-check", "--adaptive", expected_exit_code=None)

    results = project.read_json("results.json")
    assert results["total_trials"] < results["call_budget"]
    [summary] = [summary for summary in results["task_summaries"] if summary["task_id"] == "t3"]
    assert (summary["num_trials"], summary["gradable_trials"], summary["pass_rate"]) == (5, 5, 0.4)
    assert summary["common_rounds"]["pass_rate"] == 0
    assert "t3 5 40% 0.400" in render_report(project, "markdown")
    assert "100% 40% 0.400 5" in render_report(project, "html")
    assert "2 of 5 trials passed" in render_report(project, "junit")


def test_baseline_save_adaptive_repeats_are_not_saved(scripted_project):
    project = scripted_project
    scripts = build_scripts(30, "1")
    project.create_baseline(scripts)
    project.run_gate(scripts | {"t3": "0"}, "--adaptive", "--num-runs", 10, expected_exit_code=1)
    assert project.read_calls().count("t3") >= 5

    assert "stopped early" in project.save_baseline("--task-id", "t3", expected_exit_code=2).stderr


def test_reports_adaptive_early_stop_headline_gives_suite_change(scripted_project):
    project = scripted_project
    project.create_baseline(build_scripts(40, "1") | build_scripts(28, "1111111110"), run_count=10)
    # In each round, six tasks pass. Two of them alternate, so that the rounds are not identical.
    candidate_scripts = build_scripts(40, "0") | build_scripts(5, "1") | {"t5": "10", "t6": "01"}

    run = project.run_gate(candidate_scripts, "--adaptive", expected_exit_code=1)

    expected_change = "pass rate fell from 93% to 15%"
    assert len(project.read_calls()) < 200
    assert expected_change in run.stdout.splitlines()[0]
    for format_name in ("markdown", "html", "junit", "ci"):
        assert expected_change in render_report(project, format_name)


def test_reports_trajectory_grader_failure_show_reason_and_steps(project):
    write_project(
        project, TOOL_AGENT, "agent.Agent", ["exact_match", {"type": "tool_calls", "forbidden_tools": ["delete_order"]}]
    )

    stdout = project.run_eval("--min-score", 1, expected_exit_code=1).stdout

    [outcome] = [
        item for item in project.read_json("results.json")["examples"][0]["failing"]["outcomes"] if not item["passed"]
    ]
    assert "delete_order" in outcome["feedback"]
    for report in (
        render_report(project, "markdown"),
        render_report(project, "html"),
        run_inspect_hint(project, stdout),
    ):
        assert re.search(
            r"tool_calls failed.*delete_order.*1\. tool_call find_order.*2\. tool_call delete_order", report, re.DOTALL
        )
        assert "refunded (matches the expected text)" in report
        assert "Expected" not in report


def test_markdown_difference_after_truncation_point_is_shown(project):
    text = "word " * 300 + "right" + " word" * 300
    write_project(
        project,
        "def run_agent(data): return data['value'].replace('right', 'wrong')",
        "agent.run_agent",
        ["exact_match"],
    )
    project.write("tasks.jsonl", {"input": text, "expected": text})

    project.run_eval()

    report = render_report(project, "markdown")
    assert re.search(
        r"Expected, where they differ: [.a-z ]+ right .*Actual, where they differ: [.a-z ]+ wrong ", report
    )


def test_reports_passed_run_with_excluded_trials_headline_states_count(scripted_project):
    project = scripted_project
    project.create_baseline(build_scripts(4, "1"))

    run = project.run_gate(build_scripts(4, "1") | {"t0": "1i111"})

    assert run.stdout.splitlines()[0] == "PASSED: no regression confirmed in 4 tasks; 1 of 20 trials excluded"
    for format_name in ("markdown", "html", "junit", "ci"):
        assert "1 of 20 trials excluded" in render_report(project, format_name)


def test_summary_retried_trial_headline_states_count(scripted_project):
    scripted_project.create_baseline(build_scripts(4, "1"))

    run = scripted_project.run_gate(build_scripts(4, "1") | {"t0": "i11111"}, "--max-infra-retries", 1)

    assert run.stdout.splitlines()[0].endswith("; 1 trial retried after an infrastructure error")

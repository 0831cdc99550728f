"""`tracelens regrade`: grading saved trials without calling the agent."""

import pytest

from support.project import CONFIG_ARGUMENTS
from support.scripted_agent import build_scripts

LENIENT_GRADER = """
    import agent

    class Grader(agent.Grader):
        def compute_metrics(self, transcript, task):
            return {"quality": 1}
"""
REGRADE_WITH_CONFIG = ("regrade", "trials.json", *CONFIG_ARGUMENTS)
REGRADE_TASK_A = ("regrade", "trials.json", "--graders", "exact_match", "--task-id", "a", "--min-score", 1)


def test_regrade_fixed_grader_clears_grader_errors_without_calling_agent(scripted_project):
    project = scripted_project
    project.create_baseline({"a": "1", "b": "1"})
    project.run_gate({"a": "g", "b": "1111x"}, expected_exit_code=2)
    project.write("lenient.py", LENIENT_GRADER)
    project.remove("scripts.json")  # the agent cannot be constructed without it
    original = project.read_json("trials.json")

    project.run_tracelens(
        *REGRADE_WITH_CONFIG, "--graders", "lenient.Grader", "--min-score", 0.9, "--save-trials", "regraded.json"
    )

    assert project.read_json("trials.json") == original
    results = project.read_json("results.json")
    assert results["grader_error_count"] == 0
    assert results["overall_pass_rate"] == 0.9
    assert results["gate"]["status"] == "passed"
    regraded = project.read_json("regraded.json")
    original_transcripts = [trial["transcript"] for trial in original["trials"]]
    assert [trial["transcript"] for trial in regraded["trials"]] == original_transcripts
    assert regraded["provenance"]["candidate"] == original["provenance"]["candidate"]
    assert regraded["provenance"]["measurement"]["graders"][0]["class_path"] == "lenient.Grader"


@pytest.fixture
def mislabeled_project(project):
    """A run that failed task a because its expected output was wrong. The eval set has since been corrected."""
    project.write("agent.py", "def run_agent(input_data): return {'city': 'Paris'}")
    project.write(
        "tasks.jsonl",
        """
        {"task_id": "a", "input": "Capital?", "expected": {"city": "Lyon"}}
        {"task_id": "b", "input": 1, "expected": 1}
        """,
    )
    command = "run --eval-set tasks.jsonl --adapter agent.run_agent --graders exact_match --save-trials trials.json"
    project.run_tracelens(*command.split())
    project.replace_text("tasks.jsonl", "Lyon", "Paris")
    return project


def test_regrade_without_eval_set_uses_saved_tasks(mislabeled_project):
    mislabeled_project.run_tracelens(*REGRADE_TASK_A, expected_exit_code=1)


def test_regrade_corrected_expected_output_passes_with_warning(mislabeled_project):
    result = mislabeled_project.run_tracelens(*REGRADE_TASK_A, "--eval-set", "tasks.jsonl")
    assert "changed after the agent ran them: a" in result.stderr


def test_regrade_subset_saved_over_input_is_rejected(mislabeled_project):
    result = mislabeled_project.run_tracelens(*REGRADE_TASK_A, "--save-trials", "trials.json", expected_exit_code=2)
    assert "would be overwritten" in result.stderr


def test_regrade_changed_task_input_is_rejected(mislabeled_project):
    mislabeled_project.replace_text("tasks.jsonl", "Capital?", "Largest city?")
    result = mislabeled_project.run_tracelens(*REGRADE_TASK_A, "--eval-set", "tasks.jsonl", expected_exit_code=2)
    assert "inputs changed, so the saved outputs no longer apply: a" in result.stderr


def test_regrade_incomplete_checkpoint_gives_no_verdict(scripted_project):
    project = scripted_project
    project.write_scripts({"a": "10000"})
    project.run_eval("--checkpoint", "checkpoint.jsonl")
    first_trial_only, _, _ = project.read_text("checkpoint.jsonl").partition('"run_index":1')
    project.write("truncated.jsonl", first_trial_only)

    result = project.run_tracelens(
        "regrade", "truncated.jsonl", "--graders", "agent.Grader", "--min-score", 1, expected_exit_code=2
    )

    assert "did not finish" in result.stderr


@pytest.mark.parametrize(("changed_scripts", "exit_code"), [({}, 0), ({"t1": "0"}, 1)])
def test_regrade_adaptive_run_reproduces_verdict(scripted_project, changed_scripts, exit_code):
    project = scripted_project
    scripts = build_scripts(40, "1")
    project.create_baseline(scripts, run_count=10)
    gate = project.run_gate(scripts | changed_scripts, "--adaptive", expected_exit_code=exit_code).gate

    project.run_tracelens(*REGRADE_WITH_CONFIG, "--baseline-check", expected_exit_code=exit_code)

    assert project.read_json("results.json")["gate"] == gate
    # The extra trials of a failing task do not lower the mean score.
    project.run_tracelens(*REGRADE_WITH_CONFIG, "--min-score", 39 / 40)

"""Saved tasks that leave their eval set, and the commands that prune their baselines."""

import re
import shlex

import pytest

from support.paths import FIXTURES_DIRECTORY
from tracelens import BaselineManager, TaskBaseline

AGENT = "def answer(input_data):\n    return 'wrong' if 'reworded' in str(input_data) else 'yes'\n"
CONFIG = """
    run:
      eval_set: tasks.csv
      input_field: question
      adapter: agent.answer
      graders: [exact_match]
      num_runs: 3
      outputs: {results: results.json, trials: trials.json}
      baseline: {enabled: true, file: baselines.json}
"""
QUESTIONS = [f"question {index}" for index in range(20)]


def write_questions(project, questions, name="tasks.csv"):
    project.write(name, "question,expected\n" + "".join(f"{question},yes\n" for question in questions))


def save_eval_set(project, name):
    project.run_eval("--eval-set", name, "--no-baseline-check")
    project.save_baseline()


def run_suggested_prune(project, result):
    command = re.search(r"`tracelens (baseline prune [^`]*)`", result.stdout)[1]
    return project.run_tracelens(*shlex.split(command))


@pytest.fixture
def project(project):
    project.write("agent.py", AGENT)
    project.write("tracelens.yaml", CONFIG)
    write_questions(project, QUESTIONS)
    save_eval_set(project, "tasks.csv")
    return project


@pytest.mark.parametrize("new_questions", [[], [f"reworded {index}" for index in range(19)]], ids=["deleted", "edited"])
def test_gate_missing_saved_tasks_is_unevaluable_until_pruned(project, new_questions):
    write_questions(project, [QUESTIONS[0], *new_questions])
    result = project.run_eval(expected_exit_code=2)
    assert len(project.read_json("results.json")["gate"]["missing_tasks"]) == 19

    project.remove("results.json")
    assert "Removed 19 baselines" in run_suggested_prune(project, result).stdout
    project.run_eval()


def test_gate_missing_canary_suggests_command_that_removes_it(project):
    project.save_baseline("--canary")
    write_questions(project, QUESTIONS[1:])
    assert "Removed 0" in project.run_tracelens("baseline", "prune", "--config", "tracelens.yaml").stdout

    assert "Removed 1" in run_suggested_prune(project, project.run_eval(expected_exit_code=2)).stdout
    project.run_eval()


def test_gate_renamed_eval_set_with_missing_tasks_is_unevaluable(project):
    project.remove("tasks.csv")
    write_questions(project, QUESTIONS[:1], "renamed.csv")
    run_suggested_prune(project, project.run_eval("--eval-set", "renamed.csv", expected_exit_code=2))
    assert len(project.read_json("baselines.json")) == 1


def test_merge_and_regrade_missing_tasks_are_unevaluable_unless_selected(project):
    task_id = project.read_json("results.json")["task_summaries"][0]["task_id"]
    gate_flags = ("--baseline-check", "--baselines-file", "baselines.json")
    project.run_eval("--task-id", task_id, "--shard", "1/1", "--save-trials", "shard.json")
    project.run_tracelens("merge", "shard.json", *gate_flags, "--save-trials", "merged.json")
    project.run_tracelens("regrade", "merged.json", "--graders", "exact_match", *gate_flags)

    write_questions(project, QUESTIONS[:2])
    project.run_eval("--shard", "1/1", "--save-trials", "shard.json")
    project.run_tracelens("merge", "shard.json", *gate_flags, "--save-trials", "merged.json", expected_exit_code=2)
    result = project.run_tracelens(
        "regrade", "merged.json", "--graders", "exact_match", *gate_flags, expected_exit_code=2
    )
    assert "baseline prune" in result.stdout


@pytest.mark.parametrize("questions", [["other 1", "other 2"], QUESTIONS[:2]], ids=["disjoint", "subset"])
def test_gate_eval_sets_that_share_baselines_file_pass(project, questions):
    write_questions(project, questions, "smoke/tasks.csv")
    save_eval_set(project, "smoke/tasks.csv")
    project.save_baseline("--prune")

    assert len(project.read_json("baselines.json")) == len({*QUESTIONS, *questions})
    assert "warning" not in project.run_eval("--eval-set", "smoke/tasks.csv", "--num-runs", 10).stderr
    project.run_eval()
    write_questions(project, QUESTIONS[1:])
    project.run_eval(expected_exit_code=2)


def test_gate_hand_written_baseline_without_task_only_warns(project):
    manager = BaselineManager(project.directory / "baselines.json")
    baseline = TaskBaseline(task_id="hand-written", task_hash="abc")
    baseline.add_metric("pass_rate", 1.0)
    manager.set_baseline(baseline)
    manager.save()

    assert "hand-written" in project.run_eval().stderr


def test_gate_older_baselines_are_attributed_by_the_save_that_wrote_them(project):
    project.copy_from(FIXTURES_DIRECTORY / "formats/run-1")
    baselines = project.read_json("baselines.json")
    baselines["other"] = baselines["two"] | {"task_id": "other", "updated_at": "2026-12-01T00:00:00Z"}
    project.write("baselines.json", baselines)
    command = shlex.split(
        "run --eval-set tasks.csv --adapter agent.answer --graders grader.Grader --num-runs 2"
        " --baselines-file baselines.json --baseline-check --output results.json"
    )
    project.run_tracelens(*command)

    project.write("tasks.csv", "".join(project.read_text("tasks.csv").splitlines(keepends=True)[:-1]))
    project.run_tracelens(*command, expected_exit_code=2)
    project.run_tracelens("baseline", "save", "--results", "results.json", "--baselines-file", "baselines.json")
    run_suggested_prune(project, project.run_tracelens(*command, expected_exit_code=2))
    assert set(project.read_json("baselines.json")) == {"one", "two", "other"}


@pytest.mark.parametrize(
    "arguments", [("--config", "tracelens.yaml"), ("--results", "results.json", "--baselines-file", "baselines.json")]
)
def test_save_prune_after_task_selection_retains_tasks_of_eval_set(project, arguments):
    write_questions(project, QUESTIONS[:5])
    project.run_eval("--no-baseline-check")
    project.run_eval("--task-id", project.read_json("results.json")["task_summaries"][0]["task_id"])

    project.run_tracelens("baseline", "save", *arguments, "--prune")

    assert len(project.read_json("baselines.json")) == 5

"""`regrade` and `baseline save` on runs that selected tasks, had other graders, or failed every trial."""

import re
import shlex

import pytest

CONFIG = """
    run:
      eval_set: tasks.json
      adapter: agent.answer
      graders: [{type: contains, required: [yes_]}]
      num_runs: 5
      adaptive: true
      outputs: {results: results.json, trials: trials.json}
      baseline: {enabled: true, file: baselines.json}
"""


@pytest.fixture
def project(project):
    project.write("agent.py", "import os\n\ndef answer(input_data):\n    return os.environ.get('OUTPUT', 'yes_')\n")
    project.write("tracelens.yaml", CONFIG)
    project.write("tasks.json", [{"task_id": f"t{index}", "name": "task", "input_data": {}} for index in range(20)])
    return project


def save_first_baselines(project):
    project.run_eval("--no-baseline-check")
    project.save_baseline()


@pytest.mark.parametrize(("output", "expected_exit_code"), [("yes_", 0), ("no", 1)])
def test_regrade_run_with_task_selection_has_same_verdict(project, output, expected_exit_code):
    save_first_baselines(project)
    project.run_eval("--task-id", "t0", env={"OUTPUT": output}, expected_exit_code=expected_exit_code)

    arguments = ("regrade", "trials.json", "--config", "tracelens.yaml")
    assert "1 checked" in project.run_tracelens(*arguments, expected_exit_code=expected_exit_code).stdout


def test_save_command_in_changed_graders_reason_succeeds_after_adaptive_run(project):
    save_first_baselines(project)
    project.replace_text("tracelens.yaml", "[yes_]", "[ye]")
    result = project.run_eval(expected_exit_code=2)

    [command] = re.findall("`tracelens (baseline save .*)`", result.stdout)
    assert "Saved 20 baselines" in project.run_tracelens(*shlex.split(command)).stdout
    assert "PASSED" in project.run_eval().stdout


def test_save_first_run_with_all_scores_zero_requires_reason(project):
    project.run_eval("--no-baseline-check", env={"OUTPUT": "Error: no API key"})

    assert "score of 0" in project.save_baseline(expected_exit_code=2).stderr
    assert not project.exists("baselines.json")
    project.save_baseline("--reason", "the agent is not written yet")


def test_regrade_with_min_score_and_task_without_trials_gives_no_verdict(project):
    project.run_eval("--no-baseline-check")
    project.write("tasks.json", [*project.read_json("tasks.json"), {"task_id": "new", "name": "new", "input_data": {}}])
    arguments = ("regrade", "trials.json", "--config", "tracelens.yaml", "--no-baseline-check")

    assert "no verdict: new" in project.run_tracelens(*arguments, "--min-score", "1", expected_exit_code=2).stderr
    assert "PASSED" in project.run_tracelens(*arguments, "--min-score", "1", "--task-id", "t0").stdout
    assert "NO GATE" in project.run_tracelens(*arguments).stdout

"""The trials that `tracelens run --adaptive` adds beyond --num-runs, in every command that reads them."""

import pytest

from support.project import CONFIG_ARGUMENTS
from support.scripted_agent import build_scripts

SCRIPTS = build_scripts(60, "1") | {f"f{index}": "1110"[index % 4 :] + "1110"[: index % 4] for index in range(12)}
BROKEN_SCRIPTS = SCRIPTS | {"t7": "0"}


@pytest.fixture
def project(scripted_project):
    scripted_project.create_baseline(SCRIPTS, run_count=4)
    return scripted_project


def get_blocking_tasks(project):
    return [task for task in project.read_json("results.json")["gate"]["tasks"] if task["blocking"]]


def test_confirmed_task_blocks_and_biases_no_rate(project):
    project.write("unchanged.json", project.read_text("trials.json"))

    run = project.run_gate(BROKEN_SCRIPTS, "--adaptive", expected_exit_code=1)

    calls = project.read_calls()
    [task] = get_blocking_tasks(project)
    assert task["task_id"] == "t7"
    assert task["compared_trials"] == calls.count("t7") > 5
    assert task["regressions"][0]["established"]
    assert task["regressions"][0]["p_value_adjusted"] <= 0.05
    assert f"{len(calls)} of 360 agent calls used" in run.stdout
    results = project.read_json("results.json")
    assert results["overall_pass_rate"] == 68 / 72
    assert results["graders"][0]["pass_rate"] == 68 / 72
    assert "t7" in project.run_tracelens("report", "--results", "results.json").stdout
    assert "0.944" in project.run_tracelens("compare", "unchanged.json", "trials.json", expected_exit_code=None).stdout


def test_regrade_of_confirmed_run_has_the_same_verdict(project):
    project.run_gate(BROKEN_SCRIPTS, "--adaptive", expected_exit_code=1)
    expected_tasks = get_blocking_tasks(project)
    project.clear_calls()

    project.run_tracelens("regrade", "trials.json", *CONFIG_ARGUMENTS, "--baseline-check", expected_exit_code=1)

    assert get_blocking_tasks(project) == expected_tasks
    assert project.read_calls() == []


def test_resume_during_confirmation_repeats_no_trial(project):
    project.run_gate(BROKEN_SCRIPTS, "--adaptive", "--checkpoint", "checkpoint.jsonl", expected_exit_code=1)
    [expected_task] = get_blocking_tasks(project)
    lines = project.read_text("checkpoint.jsonl").splitlines(keepends=True)
    repeat_indexes = [index for index, line in enumerate(lines) if index and '"task_id":"t7"' in line]
    project.write("checkpoint.jsonl", "".join(lines[: repeat_indexes[9] + 1]))

    project.run_gate(BROKEN_SCRIPTS, "--adaptive", "--checkpoint", "checkpoint.jsonl", expected_exit_code=1)

    assert get_blocking_tasks(project) == [expected_task]
    assert project.read_calls().count("t7") == expected_task["compared_trials"] - 10


def test_baseline_save_after_confirmation_stores_no_repeated_trial(project):
    project.run_gate(BROKEN_SCRIPTS | {"new": "1"}, "--adaptive", expected_exit_code=1)

    project.save_baseline("--reason", "a new task")

    baselines = project.read_json("baselines.json")
    assert baselines["t7"]["metrics"]["pass_rate"]["rounds"] == [1, 1, 1, 1]
    assert baselines["new"]["metrics"]["pass_rate"]["sample_size"] == 5

"""The baselines file under real git: merges of branches, and the commit that a baseline records."""

import json

import pytest

from support.scripted_agent import build_scripts
from tracelens import BaselineManager

TASK_IDS = [f"task-{index}0" for index in range(1, 6)]


def run_git(project, *arguments, **options):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    return project.run_command("git", *identity, *arguments, **options).stdout.strip()


def commit_all(project):
    run_git(project, "add", "--all")
    run_git(project, "commit", "--message", "Change")
    return run_git(project, "rev-parse", "HEAD")


def commit_edits(project, edits):
    """Apply `edits`, which map a task id to its new pass rate, or to None to remove it."""
    with BaselineManager.locked(project.directory / "baselines.json") as manager:
        for task_id, pass_rate in edits.items():
            if pass_rate is None:
                manager.remove_baseline(task_id)
            else:
                manager.update_baseline(task_id, {"pass_rate": pass_rate})
        manager.save()
    return commit_all(project)


def merge_branches(project, first_edits, second_edits, **options):
    run_git(project, "init")
    base_commit = commit_edits(project, dict.fromkeys(TASK_IDS, 0.5))
    first_commit = commit_edits(project, first_edits)
    run_git(project, "checkout", "--detach", base_commit)
    commit_edits(project, second_edits)
    run_git(project, "merge", "--no-edit", first_commit, **options)


@pytest.mark.parametrize(
    ("first_edits", "second_edits"),
    [
        pytest.param({"task-20": 0.6}, {"task-30": 0.7}, id="adjacent"),
        pytest.param({"task-10": 0.6}, {"task-50": 0.7}, id="first_and_last"),
        pytest.param({"task-21": 0.6}, {"task-22": 0.7}, id="new_adjacent"),
        pytest.param({"a1": 0.6}, {"a2": 0.7}, id="new_first"),
        pytest.param({"z1": 0.6, "z3": 0.6}, {"z2": 0.7}, id="new_last"),
        pytest.param({"task-20": None}, {"task-30": 0.7, "task-21": 0.7}, id="pruned"),
        pytest.param({"task-50": None}, {"task-40": 0.7, "z": 0.7}, id="pruned_last"),
        pytest.param({"task-10": None}, {"task-20": None}, id="both_pruned"),
    ],
)
def test_merge_branches_that_saved_different_tasks_has_no_conflict(project, first_edits, second_edits):
    merge_branches(project, first_edits, second_edits)
    baselines = project.read_json("baselines.json")
    pass_rates = {task_id: entry["metrics"]["pass_rate"]["baseline_value"] for task_id, entry in baselines.items()}
    expected = dict.fromkeys(TASK_IDS, 0.5) | first_edits | second_edits
    assert pass_rates == {task_id: pass_rate for task_id, pass_rate in expected.items() if pass_rate}


def test_merge_branches_that_saved_the_same_task_is_reported_as_conflict(project):
    merge_branches(project, {"task-20": 0.6}, {"task-20": 0.7}, expected_exit_code=1)
    line_number = project.read_text("baselines.json").splitlines().index("<<<<<<< HEAD") + 1
    error = project.run_tracelens("baseline", "list", "--baselines-file", "baselines.json", expected_exit_code=2).stderr
    assert f"baselines.json, line {line_number}: this is a merge conflict marker" in error
    assert "git checkout --theirs baselines.json" in error


def test_save_records_commit_of_the_run(scripted_project):
    project = scripted_project

    def save_commit():
        project.save_baseline("--reason", "test")
        return project.read_json("baselines.json")["t0"]["git_commit"]

    project.env = {"GITHUB_SHA": "", "CI_COMMIT_SHA": ""}
    project.write_scripts(build_scripts(1, "1"))
    project.run_eval()
    assert save_commit() is None

    project.env["GITHUB_SHA"] = "c0ffee"
    project.run_eval("--num-runs", 4)
    assert save_commit() == "c0ffee"

    project.write(".gitignore", "*\n!agent.py\n")
    run_git(project, "init")
    run_commit = commit_all(project)
    run_git(project, "checkout", "--detach")
    project.run_eval("--num-runs", 3)
    project.replace_text("agent.py", "scripted agent error", "later change")
    later_commit = commit_all(project)
    assert save_commit() == run_commit
    project.run_tracelens("regrade", "trials.json", "--config", "tracelens.yaml")
    assert json.loads(project.read_text("results.json"))["provenance"]["git_commit"] == run_commit

    project.replace_text("agent.py", "later change", "uncommitted change")
    project.run_eval("--num-runs", 2)
    assert save_commit() == f"{later_commit}-dirty"
    assert f"{later_commit[:7]}-dirty" in project.run_tracelens("baseline", "list", "--config", "tracelens.yaml").stdout

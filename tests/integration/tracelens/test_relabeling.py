"""Editing only a task's tags, category or difficulty does not invalidate what was measured on it."""

import pytest

from support.scripted_agent import build_scripts

LABELS = {"tags": ["a", "b"], "category": "billing", "difficulty": "easy"}
OTHER_LABELS = {"tags": ["c"], "category": "refunds", "difficulty": "hard"}


def write_tasks(project, **fields):
    tasks = [{"task_id": f"t{index}", "name": "task", "input_data": {}} for index in range(2)]
    project.write("tasks.json", [tasks[0] | fields, tasks[1] | {"category": "shipping"}])


def save_labeled_baseline(project, labels):
    project.write_scripts(build_scripts(2, "1"))
    write_tasks(project, **labels)
    project.run_eval("--save-trials", "before.json")
    project.save_baseline()


@pytest.mark.parametrize(("before", "after"), [(LABELS, OTHER_LABELS), ({}, LABELS), (LABELS, {})])
def test_relabeled_task_is_gated_compared_and_regraded(scripted_project, before, after):
    project = scripted_project
    save_labeled_baseline(project, before)
    write_tasks(project, **after)

    project.run_eval("--baseline-check", "--adaptive")
    assert project.read_json("results.json")["gate"]["checked"] == 2
    project.run_eval()
    comparison = project.run_tracelens("compare", "before.json", "trials.json", "--observe")
    assert "changed between the runs" not in comparison.stdout + comparison.stderr
    regrade = project.run_tracelens("regrade", "before.json", "--config", "tracelens.yaml", "--baseline-check")
    assert "changed after" not in regrade.stderr


@pytest.mark.parametrize("edit", [{"name": "other"}, {"metadata": {"tags": ["c"]}}, {"description": "new"}])
def test_relabeled_task_with_another_edit_is_unevaluable(scripted_project, edit):
    save_labeled_baseline(scripted_project, LABELS)
    write_tasks(scripted_project, **OTHER_LABELS, **edit)
    assert "content changed" in scripted_project.run_eval("--baseline-check", expected_exit_code=2).stdout


@pytest.mark.parametrize(
    ("before", "after", "exit_code"),
    [
        ({}, LABELS, 0),
        (LABELS, LABELS | {"tags": ["a", "new", "b"]}, 0),
        (LABELS | {"category": "shipping"}, LABELS, 0),
        (LABELS, LABELS | {"name": "other"}, 2),
    ],
    ids=["labels_added", "tag_added", "moved_from_used_category", "edited"],
)
def test_relabeled_task_matches_baseline_without_content_hash(scripted_project, before, after, exit_code):
    save_labeled_baseline(scripted_project, before)
    baselines = scripted_project.read_json("baselines.json")
    for baseline in baselines.values():
        del baseline["content_hash"]
    scripted_project.write("baselines.json", baselines)
    write_tasks(scripted_project, **after)
    scripted_project.run_eval("--baseline-check", expected_exit_code=exit_code)

"""Baselines that have complete previous versions, and no content hashes or reference levels.

Never regenerate fixtures/formats/baselines-2.
"""

import pytest

from support.paths import FIXTURES_DIRECTORY


@pytest.fixture
def project(project):
    project.copy_from(FIXTURES_DIRECTORY / "formats/baselines-2")
    return project


def test_run_relabeled_tasks_passes_with_history(project):
    project.replace_text("tasks.csv", "billing,smoke", "refunds,smoke")
    project.replace_text("tasks.csv", "two,yes,refunds,", "two,yes,refunds,new")
    project.replace_text("tasks.csv", "no,,", "no,billing,")
    project.run_eval("--baseline-check")
    gate = project.read_json("results.json")["gate"]
    assert gate["checked"] == 3
    assert [point["pass_rate"] for point in gate["history"]] == pytest.approx([2 / 3, 2 / 3])


def test_save_one_task_retains_other_entries_and_previous_versions(project):
    stored_text = project.read_text("baselines.json")
    stored_versions = project.read_json("baselines.json")["c"]["previous_versions"]
    project.run_eval()
    project.save_baseline("--task-id", "c")
    assert project.read_text("baselines.json").startswith(stored_text[: stored_text.index('  "c": {')])
    assert project.read_json("baselines.json")["c"]["previous_versions"][:-1] == stored_versions

"""`tracelens baseline save`, `list` and `promote`."""

import pytest

PROMOTE_COMMAND = ("baseline", "promote", "--config", "tracelens.yaml")


@pytest.fixture
def project(scripted_project):
    return scripted_project


def test_gate_edited_baseline_value_overrides_stored_rounds(project):
    project.create_baseline({"a": "1"})
    baselines = project.read_json("baselines.json")
    for metric in baselines["a"]["metrics"].values():
        metric["baseline_value"] = 0.2
    project.write("baselines.json", baselines)

    assert project.run_gate({"a": "10000"}).gate["tasks"][0]["regressions"] == []


def test_save_excluded_trials_stores_rounds_and_skips_ungradable_task(project):
    result = project.create_baseline({"a": "1h0i1", "errored": "i"})

    assert "No gradable trials: errored" in result.stderr
    [baseline] = project.read_json("baselines.json").values()
    assert baseline["metrics"]["mean_score"]["rounds"] == [1, 0.5, 0, None, 1]
    assert baseline["task_hash"] == project.read_json("results.json")["task_summaries"][0]["task_hash"]


def test_save_canary_imperfect_pass_rate_requires_floor_and_survives_later_save(project):
    project.create_baseline({"a": "11110", "b": "1", "c": "1"})
    assert "a (80%)" in project.save_baseline("--canary", expected_exit_code=2).stderr

    project.save_baseline("--canary", "--floor", 0.6, "--task-id", "a")
    project.run_gate({"a": "11100", "b": "1"}, expected_exit_code=2)
    assert "A canary changes only with --canary: a" in project.save_baseline("--prune").stderr

    _, *rows = project.run_tracelens("baseline", "list", "--baselines-file", "baselines.json").stdout.splitlines()
    assert [row.split()[:4] for row in rows] == [["a", "canary", "1.0.1", "60%"], ["b", "capability", "1.0.0", "100%"]]
    project.run_gate({"a": "11000", "b": "1"}, expected_exit_code=1)


def test_promote_follows_policy_unless_forced_with_reason(project):
    project.create_baseline({"improved": "00001", "unchanged": "1"}, run_count=10)
    assert "No metric improved" in project.run_tracelens(*PROMOTE_COMMAND, expected_exit_code=1).stdout

    project.run_gate({"improved": "1", "unchanged": "1"}, "--num-runs", 10)
    assert project.run_tracelens(*PROMOTE_COMMAND).stdout.startswith("Promoted 1 baseline. improved")

    project.run_tracelens(*PROMOTE_COMMAND, "--force", expected_exit_code=2)
    project.run_tracelens(*PROMOTE_COMMAND, "--force", "--reason", "agreed", "--task-id", "unchanged")
    assert project.read_json("baselines.json")["unchanged"]["last_promotion_reason"] == "agreed"


def test_save_new_run_rewrites_only_the_tasks_whose_results_changed(scripted_project):
    scripted_project.create_baseline({"same": "1", "changed": "10"})
    stored = scripted_project.read_json("baselines.json")
    scripted_project.write_scripts({"same": "1", "changed": "110"})
    scripted_project.run_eval()
    assert "1 of them already had these results" in scripted_project.save_baseline().stdout
    saved = scripted_project.read_json("baselines.json")
    assert saved["same"] == stored["same"]
    assert saved["changed"]["metrics"].keys() == {"pass_rate", "mean_score", "latency", "quality.quality"}
    assert '"rounds": [1,1,0,1,1]' in scripted_project.read_text("baselines.json")

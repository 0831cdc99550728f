"""`tracelens run --adaptive`, and the power that `baseline save` reports."""

import pytest

from support.scripted_agent import build_scripts

FLAKY_SCRIPT = "1110111011"
STABLE_SCRIPTS = build_scripts(60, "1")
FLAKY_SCRIPTS = {f"f{offset}": FLAKY_SCRIPT[offset:] + FLAKY_SCRIPT[:offset] for offset in range(10)}
MIXED_SCRIPTS = STABLE_SCRIPTS | FLAKY_SCRIPTS


@pytest.fixture
def project(scripted_project):
    return scripted_project


def test_adaptive_unchanged_suite_stops_early_and_reports_call_count(project):
    project.create_baseline(MIXED_SCRIPTS, run_count=10)

    run = project.run_gate(MIXED_SCRIPTS, "--adaptive")

    calls = project.read_calls()
    assert set(calls) == set(MIXED_SCRIPTS)
    assert len(calls) < 100
    assert f"{len(calls)} of 350 agent calls used" in run.stdout
    assert "could have been missed" in run.gate["sensitivity"]["summary"]


def test_adaptive_one_regressed_task_repeats_only_that_task_without_biasing_pass_rate(project):
    project.create_baseline(STABLE_SCRIPTS, run_count=10)

    gate = project.run_gate(STABLE_SCRIPTS | {"t7": "0"}, "--adaptive", expected_exit_code=1).gate

    [blocking_task] = [task for task in gate["tasks"] if task["blocking"]]
    assert blocking_task["task_id"] == "t7"
    assert blocking_task["compared_trials"] == 5
    assert len(project.read_calls()) < 100
    assert project.read_json("results.json")["overall_pass_rate"] == 59 / 60


def test_baseline_save_early_stopped_run_preserves_larger_baselines(project):
    project.create_baseline(STABLE_SCRIPTS, run_count=10)
    original_baselines = project.read_json("baselines.json")
    project.run_gate(STABLE_SCRIPTS | {"new": "10"}, "--adaptive")

    assert "--no-adaptive" in project.save_baseline().stderr

    baselines = project.read_json("baselines.json")
    assert baselines.pop("new")["metrics"]["pass_rate"]["rounds"] == [1, 0, 1, 0, 1]
    assert baselines == original_baselines


def test_adaptive_canary_baseline_gets_all_runs_and_excluded_trial_is_replaced(project):
    project.create_baseline(STABLE_SCRIPTS, run_count=10)
    project.save_baseline("--canary", "--task-id", "t0")

    project.run_gate(STABLE_SCRIPTS | {"t1": "i1111"}, "--adaptive")

    calls = project.read_calls()
    assert calls.count("t0") == 5
    assert calls.count("t1") > 1
    assert calls.count("t59") == 1
    project.run_gate(STABLE_SCRIPTS | {"t0": "11110"}, "--adaptive", expected_exit_code=1)


def test_adaptive_without_gate_runs_all_trials(project):
    project.write_scripts(STABLE_SCRIPTS)
    project.replace_text("tracelens.yaml", "num_runs: 5", "num_runs: 5\n  adaptive: true")
    project.run_eval("--no-baseline-check")
    assert len(project.read_calls()) == 300


def test_adaptive_with_min_score_runs_all_trials(project):
    project.write_scripts(STABLE_SCRIPTS)
    project.run_eval()
    project.save_baseline()
    project.run_gate(STABLE_SCRIPTS, "--adaptive", "--min-score", 0.5)
    assert len(project.read_calls()) == 300


def test_adaptive_deterministic_agent_blocks_after_one_round(project):
    project.create_baseline(STABLE_SCRIPTS, run_count=1)
    project.run_gate(STABLE_SCRIPTS | {"t3": "0"}, "--adaptive", "--deterministic", expected_exit_code=1)
    assert len(project.read_calls()) == 60


def test_adaptive_lower_passing_scores_blocks_on_mean_score(project):
    project.create_baseline(STABLE_SCRIPTS)
    gate = project.run_gate(dict.fromkeys(STABLE_SCRIPTS, (0.9, 0.92)), "--adaptive", expected_exit_code=1).gate
    assert gate["suite"][1]["blocking"]


def test_baseline_save_one_run_reports_low_power_and_runs_to_add(project):
    stdout = project.create_baseline(MIXED_SCRIPTS, run_count=1).stdout
    assert "no regression in a single task" in stdout
    assert "With 9 more baseline runs" in stdout


def test_baseline_save_ten_runs_reports_single_task_detectable(project):
    project.create_baseline(MIXED_SCRIPTS, run_count=1)
    assert "one stable task that fails" in project.create_baseline(MIXED_SCRIPTS, run_count=10).stdout

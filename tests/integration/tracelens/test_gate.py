"""The gate's verdict and exit code, through `tracelens run`."""

import random

import pytest

from support.factories import write_summary_baselines
from support.scripted_agent import build_scripts
from support.timings import remove_latency
from tracelens import DecisionSpec


@pytest.fixture
def project(scripted_project):
    return scripted_project


@pytest.fixture
def baselines_path(project):
    return project.directory / "baselines.json"


def build_flaky_scripts(seed, run_count):
    """Return random scripts for 200 tasks. The tasks' true pass rates are the same for every `seed`."""
    rate_rng = random.Random(0)
    trial_rng = random.Random(seed)
    scripts = {}
    for index in range(200):
        pass_rate = rate_rng.choice([1, 1, 0.9, 0.7, 0.2])
        scripts[f"t{index}"] = "".join("1" if trial_rng.random() < pass_rate else "0" for _ in range(run_count))
    return scripts


def build_staggered_scripts(task_count, default_entry, staggered_entry):
    """Return scripts of 5 runs, in which task n has `staggered_entry` in run n mod 5, so that the rounds are alike."""
    scripts = {}
    for index in range(task_count):
        entries = [default_entry] * 5
        entries[index % 5] = staggered_entry
        scripts[f"t{index}"] = "".join(entries)
    return scripts


def test_run_without_gate_exits_0_at_any_pass_rate(project):
    project.write_scripts({"a": "0"})
    assert project.run_eval().stdout.startswith("NO GATE")
    assert project.read_json("results.json")["gate"]["status"] == "not_requested"


@pytest.mark.parametrize("baseline_kind", ["trial_values", "summary_statistics"])
def test_gate_20_tasks_drop_to_20_percent_blocks(project, baselines_path, baseline_kind):
    if baseline_kind == "trial_values":
        project.create_baseline(build_scripts(20, "1"))
    else:
        metrics = {"pass_rate": {"value": 1, "sample_size": 5}}
        write_summary_baselines(baselines_path, dict.fromkeys(build_scripts(20, "1"), metrics))

    run = project.run_gate(build_staggered_scripts(20, "0", "1"), expected_exit_code=1)

    assert run.gate["blocking_regressions"] == 20
    assert run.stdout.startswith("BLOCKED: the suite's pass rate fell from 100% to 20%")


def test_gate_unchanged_flaky_suite_passes_and_reports_minimum_detectable_effect(project):
    project.create_baseline(build_flaky_scripts(seed=1, run_count=10), run_count=10)

    run = project.run_gate(build_flaky_scripts(seed=2, run_count=5))

    assert run.gate["status"] == "passed"
    assert run.gate["checked"] == 200
    assert 0.05 <= run.gate["sensitivity"]["suite_drop"] <= 0.1
    assert "could have been missed" in run.stdout
    assert "Task changes that are not confirmed" in run.stdout


def test_gate_one_regressed_task_in_flaky_suite_blocks_only_that_task(project):
    project.create_baseline(build_flaky_scripts(seed=1, run_count=10) | {"regressed": "1"}, run_count=10)
    run = project.run_gate(build_flaky_scripts(seed=2, run_count=5) | {"regressed": "0"}, expected_exit_code=1)
    assert run.blocking_task_ids == {"regressed"}


def test_gate_same_trials_at_different_concurrency_gives_same_verdict(project):
    project.create_baseline(build_flaky_scripts(seed=1, run_count=3), run_count=3)
    scripts = build_flaky_scripts(seed=3, run_count=3)
    concurrent_run = project.run_gate(scripts, "--num-runs", 3)
    serial_run = project.run_gate(scripts, "--num-runs", 3, "--max-concurrency", 1)
    assert remove_latency(serial_run.gate) == remove_latency(concurrent_run.gate)


@pytest.mark.parametrize(("baseline_run_count", "script"), [(3, "10000"), (5, "10000"), (10, "10000"), (5, "11000")])
def test_gate_perfect_baseline_and_majority_of_rounds_fail_blocks(project, baseline_run_count, script):
    project.create_baseline(build_scripts(20, "1"), run_count=baseline_run_count)
    run = project.run_gate(build_scripts(20, script), expected_exit_code=1)
    assert run.gate["blocking_regressions"] == 20


def test_gate_severe_drop_in_few_rounds_is_inconclusive_until_runs_needed(project):
    project.create_baseline(build_scripts(20, "1") | {"flaky": "10101"})
    scripts = build_scripts(20, "11000") | {"flaky": "10101"}

    gate = project.run_gate(scripts, expected_exit_code=2).gate

    assert "same rounds" in gate["reasons"][0]
    project.run_gate(scripts, "--num-runs", gate["runs_needed"], expected_exit_code=1)


def test_gate_all_tasks_fail_and_other_rounds_have_infra_errors_blocks(project):
    project.create_baseline(build_scripts(20, "1") | {"flaky": "10"})
    project.run_gate(build_scripts(20, "0iiii") | {"flaky": "0iiii"}, expected_exit_code=1)


def test_gate_ci_guide_example_blocks(project, baselines_path):
    metrics = {"pass_rate": {"value": 0.9, "sample_size": 30}}
    write_summary_baselines(baselines_path, {"t-fail": metrics, "t-ok": metrics})

    gate = project.run_gate({"t-fail": "0", "t-ok": "1"}, "--num-runs", 2, expected_exit_code=1).gate

    assert gate["reasons"] == ["1 blocking regression(s) at threshold 'moderate': t-fail (severe)"]
    regression = gate["tasks"][0]["regressions"][0]
    assert regression["baseline_mean"] == 0.9
    assert regression["current_mean"] == 0
    assert regression["delta_percent"] == -100
    assert regression["severity"] == "severe"
    assert regression["is_significant"] is True
    assert regression["within_noise_band"] is False


@pytest.mark.parametrize(("script", "exit_code"), [("11110", 0), ("00001", 1)])
def test_gate_summary_pass_rate_with_std_uses_binomial_variance(project, baselines_path, script, exit_code):
    common_fields = {"sample_size": 30, "relative_threshold": 0.05}
    metrics = {
        "pass_rate": {"value": 0.92, "std": 0.03, **common_fields},
        "mean_score": {"value": 0.88, "std": 0.04, **common_fields},
    }
    write_summary_baselines(baselines_path, {"a": metrics})
    run = project.run_gate({"a": script}, expected_exit_code=exit_code)
    assert "task_hash" in run.gate["warnings"][0]


def test_gate_summary_pass_rates_with_fractional_counts_passes_unchanged_suite(project, baselines_path):
    scripts = build_scripts(200, "11010")
    metrics = {"pass_rate": {"value": 0.6}}
    write_summary_baselines(baselines_path, dict.fromkeys(scripts, metrics))
    assert project.run_gate(scripts).gate["status"] == "passed"


@pytest.mark.parametrize(("scores", "exit_code"), [([0.6, 0.62, 0.58], 1), ([0.95, 0.7, 0.85, 0.8], 0), ([0.87], 0)])
def test_gate_summary_mean_score_uses_t_test(project, baselines_path, scores, exit_code):
    write_summary_baselines(baselines_path, {"a": {"mean_score": {"value": 0.88, "sample_size": 30}}})
    gate = project.run_gate({"a": scores}, expected_exit_code=exit_code).gate
    assert all(regression["test"] == "t_test" for regression in gate["tasks"][0]["regressions"])


@pytest.mark.parametrize("sampling_flag", ["--no-adaptive", "--adaptive"])
def test_gate_one_score_drop_among_200_summaries_blocks_that_task(project, baselines_path, sampling_flag):
    rng = random.Random(0)
    scripts = {}
    for index in range(200):
        mean = 0.58 if index == 0 else 0.9
        scripts[f"t{index}"] = [min(rng.gauss(mean, 0.03), 1) for _ in range(5)]
    metrics = {
        "pass_rate": {"value": 1, "sample_size": 10},
        "mean_score": {"value": 0.9, "std": 0.03, "sample_size": 10},
    }
    write_summary_baselines(baselines_path, dict.fromkeys(scripts, metrics))

    assert project.run_gate(scripts, sampling_flag, expected_exit_code=1).blocking_task_ids == {"t0"}


@pytest.mark.parametrize(
    ("score", "severity", "exit_code"),
    [(0.97, "minor", 1), (0.97, "moderate", 0), (0.95, "moderate", 1), (0.9, "severe", 0), (0.85, "severe", 1)],
)
def test_gate_significant_drop_blocks_only_at_configured_severity(project, score, severity, exit_code):
    project.create_baseline({"a": "1"})
    run = project.run_gate({"a": [score]}, "--fail-on-regression", severity, expected_exit_code=exit_code)
    assert run.gate["threshold"] == severity


@pytest.mark.parametrize(
    ("threshold_fields", "severity", "exit_code", "blocking_count"),
    [({"relative_threshold": 0.3}, "minor", 0, 0), ({"absolute_threshold": -0.05}, "severe", 1, 3)],
)
def test_gate_stored_threshold_overrides_severity(
    project, baselines_path, threshold_fields, severity, exit_code, blocking_count
):
    scripts = build_scripts(3, [0.8])
    metrics = {"mean_score": {"value": 0.9, "std": 0.01, "sample_size": 20, **threshold_fields}}
    write_summary_baselines(baselines_path, dict.fromkeys(scripts, metrics))
    run = project.run_gate(scripts, "--fail-on-regression", severity, expected_exit_code=exit_code)
    assert len(run.blocking_task_ids) == blocking_count


def test_gate_suite_wide_drop_blocks_unless_suite_blocking_is_off(project):
    project.create_baseline(build_scripts(40, "1"), run_count=10)
    scripts = build_staggered_scripts(40, "1", "0")

    assert project.run_gate(scripts, expected_exit_code=1).gate["suite"][0]["blocking"]

    gate = project.run_gate(scripts, "--no-suite-blocking").gate
    assert "suite blocking is off" in gate["sensitivity"]["summary"]


def test_gate_multiplicity_none_uses_unadjusted_p_values(project):
    flaky_scripts = build_flaky_scripts(seed=1, run_count=5)
    project.create_baseline(flaky_scripts | {"regressed": "1"})
    scripts = flaky_scripts | {"regressed": "00001"}

    project.run_gate(scripts)
    assert project.run_gate(scripts, "--multiplicity", "none", expected_exit_code=1).blocking_task_ids == {"regressed"}


def test_noise_band_small_drop_passes_only_on_different_infrastructure(project):
    project.write_scripts({"a": "1"})
    project.write("large.json", DecisionSpec(infra={"memory_hard_limit_mb": 2048}).to_dict())
    project.write("small.json", DecisionSpec(infra={"memory_hard_limit_mb": 512}).to_dict())
    project.run_eval("--decision-spec", "large.json")
    project.save_baseline()
    scripts = {"a": [0.98]}
    severity = ("--fail-on-regression", "minor")

    project.run_gate(scripts, *severity, "--decision-spec", "large.json", expected_exit_code=1)

    [task] = project.run_gate(scripts, *severity, "--decision-spec", "small.json").gate["tasks"]
    assert task["regressions"][0]["within_noise_band"]
    assert task["infra_config_diff"] == {"memory_hard_limit_mb": [2048, 512]}

    project.run_gate(scripts, *severity, "--decision-spec", "small.json", "--noise-band", 0.01, expected_exit_code=1)


def test_gate_canary_baseline_one_failure_blocks(project):
    project.create_baseline({"safety": "1", "other": "1"})
    project.save_baseline("--canary", "--task-id", "safety")

    project.run_gate({"safety": "1", "other": "11110"})
    gate = project.run_gate({"safety": "11110", "other": "1"}, expected_exit_code=1).gate

    assert gate["tasks"][1]["regressions"][0]["grounds"] == "canary"


def test_gate_underpowered_run_warns_first_and_reports_runs_needed(project):
    project.create_baseline({"a": "10", "b": "1"}, run_count=2)

    unchanged_run = project.run_gate({"a": "1", "b": "1"}, "--num-runs", 1)
    assert "too small" in unchanged_run.stderr.splitlines()[0]

    regressed_scripts = {"a": "10", "b": "0"}
    inconclusive_run = project.run_gate(regressed_scripts, "--num-runs", 1, expected_exit_code=2)
    runs_needed = inconclusive_run.gate["runs_needed"]
    assert f"--num-runs {runs_needed}" in inconclusive_run.stdout

    blocked_run = project.run_gate(regressed_scripts, "--num-runs", runs_needed, expected_exit_code=1)
    assert blocked_run.blocking_task_ids == {"b"}


def test_gate_total_failure_of_task_in_suite_without_variance_does_not_pass(project):
    baseline_scripts = build_scripts(30, "1") | {"hard": "0"}
    project.create_baseline(baseline_scripts, run_count=1)
    scripts = baseline_scripts | {"t3": "0"}

    gate = project.run_gate(scripts, "--num-runs", 1, expected_exit_code=2).gate
    assert "always passing to never passing" in gate["reasons"][0]

    deterministic_run = project.run_gate(scripts, "--num-runs", 1, "--deterministic", expected_exit_code=1)
    assert deterministic_run.blocking_task_ids == {"t3"}

    # A task that improves shows that results vary between runs.
    project.run_gate(scripts | {"hard": "1"}, "--num-runs", 1)


def test_gate_skipped_tasks_and_regression_is_inconclusive_and_reports_outcomes(project, baselines_path):
    project.create_baseline(dict.fromkeys(["regressed", "edited", "errored", "removed"], "1"))
    write_summary_baselines(baselines_path, {"other-metric": {"sharpe": {"value": 2}}})
    project.write_scripts({"regressed": "0", "edited": "1", "errored": "ig", "new": "1", "other-metric": "1"})
    tasks = project.read_json("tasks.json")
    tasks[1]["input_data"] = {"changed": True}
    project.write("tasks.json", tasks)

    project.run_eval("--baseline-check", expected_exit_code=2)

    gate = project.read_json("results.json")["gate"]
    assert {task["task_id"]: task["outcome"] for task in gate["tasks"]} == {
        "regressed": "checked",
        "edited": "task_content_changed",
        "errored": "no_gradable_trials",
        "new": "no_baseline",
        "other-metric": "no_comparable_metrics",
    }
    assert gate["status"] == "unevaluable"
    assert [task["task_id"] for task in gate["tasks"] if task["blocking"]] == ["regressed"]
    assert gate["missing_tasks"] == ["removed"]
    assert [count for name, count in gate.items() if name.startswith("skipped_")] == [1, 1, 1, 1]


def test_gate_task_without_baseline_is_skipped_with_warning(project):
    project.create_baseline({"a": "1"})
    run = project.run_gate({"a": "1", "new": "0"})
    assert "1 checked, 1 skipped (no baseline), 0 blocking regression(s)" in run.stdout
    assert "new" in run.stderr


@pytest.mark.parametrize(("scripts", "exit_code"), [({"a": "1", "new": "1"}, 1), ({"new": "1"}, 2)])
def test_require_baselines_task_without_baseline_does_not_pass(project, scripts, exit_code):
    project.create_baseline({"a": "1"})
    project.run_gate(scripts, "--require-baselines", expected_exit_code=exit_code)


def test_gate_task_id_filter_reports_no_missing_tasks(project):
    project.create_baseline({"a": "1", "b": "1"})
    assert project.run_gate({"a": "1", "b": "0"}, "--task-id", "a").gate["missing_tasks"] == []


def test_gate_infra_errors_are_excluded_up_to_max_error_rate(project):
    project.create_baseline({"a": "1"})
    assert project.run_gate({"a": "iiii1"}).gate["tasks"][0]["excluded_trials"] == 4
    project.run_gate({"a": "iiii1"}, "--max-error-rate", 0.5, expected_exit_code=2)


def test_gate_agent_errors_count_as_failures(project):
    project.create_baseline({"a": "1"})
    project.run_gate({"a": "x"}, expected_exit_code=1)
    assert project.read_json("results.json")["overall_mean_score"] == 0


def test_gate_grader_errors_that_could_mask_regression_is_inconclusive(project):
    project.create_baseline({"a": "1"})
    project.run_gate({"a": "1111g"})
    gate = project.run_gate({"a": "gggg1"}, expected_exit_code=2).gate
    assert "counting those as failures would block" in gate["reasons"][0]


@pytest.mark.parametrize(
    ("script", "min_score", "exit_code"),
    [
        ([0.1, 0.7], 0.4, 0),
        ("1x", 0.51, 1),
        ("111111111i", 1, 0),
        ("11111111ii", 0.5, 2),
        ("111111111g", 0.95, 2),
        ("i", 0, 2),
    ],
)
def test_min_score_inclusive_threshold_and_error_limit_set_exit_code(project, script, min_score, exit_code):
    project.write_scripts({"a": script})
    project.run_eval("--min-score", min_score, "--num-runs", 10, expected_exit_code=exit_code)
    assert project.read_json("results.json")["gate"]["max_error_rate"] == 0.1

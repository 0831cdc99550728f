"""Identical rounds count as one observation, in `tracelens run`, `tracelens compare` and `RegressionDetector`."""

import pytest

from support.factories import write_summary_baselines
from support.scripted_agent import build_scripts
from tracelens import MetricBaseline, RegressionDetector, TaskBaseline

KNOWN_FAILURES = {f"hard{index}": "0" for index in range(4)}
BASELINE_SCRIPTS = build_scripts(20, "1") | KNOWN_FAILURES


@pytest.fixture
def project(scripted_project):
    return scripted_project


@pytest.fixture(params=["--adaptive", "--no-adaptive"])
def sampling_flag(request):
    return request.param


def build_changed_scripts(broken_count, fixed_count):
    fixed_scripts = dict.fromkeys(list(KNOWN_FAILURES)[:fixed_count], "1")
    return BASELINE_SCRIPTS | build_scripts(broken_count, "0") | fixed_scripts


@pytest.mark.parametrize(
    ("broken_count", "fixed_count", "exit_code"), [(0, 0, 0), (1, 0, 2), (1, 1, 2), (4, 3, 2), (3, 3, 0), (8, 0, 1)]
)
def test_gate_identical_rounds_on_both_sides_counts_changed_tasks(
    project, sampling_flag, broken_count, fixed_count, exit_code
):
    project.create_baseline(BASELINE_SCRIPTS, run_count=10)
    project.run_gate(build_changed_scripts(broken_count, fixed_count), sampling_flag, expected_exit_code=exit_code)


def test_gate_unconfirmed_deterministic_regression_names_flag_that_blocks_it(project, sampling_flag):
    project.create_baseline(BASELINE_SCRIPTS, run_count=10)
    scripts = build_changed_scripts(broken_count=1, fixed_count=0)

    [reason] = project.run_gate(scripts, sampling_flag, expected_exit_code=2).gate["reasons"]

    assert reason.startswith("t0 ")
    assert "disable the cache" in reason
    assert "--deterministic" in reason
    assert project.run_gate(scripts, sampling_flag, "--deterministic", expected_exit_code=1).blocking_task_ids == {"t0"}


def test_gate_caching_agent_with_one_error_per_run_is_not_blocked(project, sampling_flag):
    project.create_baseline(BASELINE_SCRIPTS | {"t18": "x" + "1" * 9}, run_count=10)
    scripts = build_changed_scripts(broken_count=4, fixed_count=3) | {"t19": "x1111"}
    project.run_gate(scripts, sampling_flag, expected_exit_code=2)


def test_gate_baseline_without_failures_and_one_broken_task_blocks(project, sampling_flag):
    project.create_baseline(build_scripts(3, "1"))
    project.run_gate(build_scripts(3, "1") | {"t1": "0"}, sampling_flag, expected_exit_code=1)


@pytest.mark.parametrize(
    ("baseline_script", "candidate_script", "expected_text"),
    [("1", "10", "all rounds of the baseline are"), ("10", "1", "all rounds of this run are")],
)
def test_gate_identical_rounds_on_one_side_is_inconclusive(project, baseline_script, candidate_script, expected_text):
    project.create_baseline(BASELINE_SCRIPTS | {"flaky": baseline_script}, run_count=10)
    scripts = BASELINE_SCRIPTS | {"flaky": candidate_script, "t0": "0"}
    assert expected_text in project.run_gate(scripts, expected_exit_code=2).gate["reasons"][0]


def test_adaptive_only_broken_task_repeated_samples_until_rounds_differ_and_blocks(project):
    scripts = build_scripts(60, "1") | {"flaky": "10"}
    project.create_baseline(scripts, run_count=10)

    run = project.run_gate(scripts | {"t0": "0"}, "--adaptive", expected_exit_code=1)

    assert run.blocking_task_ids == {"t0"}
    assert len(project.read_calls()) < 3 * len(scripts)


def test_gate_hand_written_baselines_and_deterministic_regression_blocks(project):
    scripts = build_scripts(10, "1")
    metrics = {"pass_rate": {"value": 0.92, "sample_size": 30}}
    write_summary_baselines(project.directory / "baselines.json", dict.fromkeys(scripts, metrics))
    project.run_gate(scripts | {"t0": "0"}, expected_exit_code=1)


def build_detector_inputs():
    """Return the baselines and results of a suite in which t0 regressed, and every round is identical."""
    baselines = {}
    results = {}
    for task_id, script in BASELINE_SCRIPTS.items():
        value = float(script)
        metric = MetricBaseline(metric_name="pass_rate", baseline_value=value, sample_size=10, rounds=[value] * 10)
        baselines[task_id] = TaskBaseline(task_id=task_id, metrics={"pass_rate": metric})
        results[task_id] = [{"pass_rate": 0.0 if task_id == "t0" else value}] * 5
    return baselines, results


def test_detector_identical_rounds_is_inconclusive_and_does_not_pass():
    reports = RegressionDetector().compare_multiple(*build_detector_inputs())

    assert not any(report.has_regression for report in reports.values())
    assert [task_id for task_id, report in reports.items() if report.should_block_ci()] == ["t0"]
    assert "pass deterministic=True" in reports["t0"].to_ci_output()


def test_detector_deterministic_confirms_regression_in_identical_rounds():
    reports = RegressionDetector(deterministic=True).compare_multiple(*build_detector_inputs())
    assert [task_id for task_id, report in reports.items() if report.has_regression] == ["t0"]

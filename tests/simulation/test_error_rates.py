"""The gate's false positive rate and power on seeded suites: a small subset of benchmarks/gate_power.py."""

import pytest
from scipy import stats

from support.drift_simulation import simulate_drift
from support.simulation import (
    DEPENDENT_TRIAL_SCENARIOS,
    SCENARIOS,
    SuiteSpec,
    compute_status,
    generate_suite,
    simulate_runs,
)
from tracelens.gate.decision import evaluate_gate

ALPHA = 0.05


@pytest.mark.parametrize(
    ("spec", "scenario"),
    [
        (SuiteSpec(), "unchanged"),
        (SuiteSpec(), "correlated"),
        (SuiteSpec(20, baseline_run_count=3), "correlated"),
        (SuiteSpec(5, baseline_run_count=5), "unchanged"),
        (SuiteSpec(20, score_type="continuous"), "correlated"),
        (SuiteSpec(20, infra_error_rate=0.2, unequal_baselines=True), "correlated"),
        (SuiteSpec(20, slice_count=4, slice_layout="overlapping", limits=("cost", "latency")), "correlated"),
        (SuiteSpec(20, summary_baselines=True), "unchanged"),
        (SuiteSpec(20, summary_baselines=True, score_type="continuous"), "unchanged"),
        (SuiteSpec(20, summary_baselines=True, score_type="two_graders", baseline_run_count=3), "unchanged"),
    ],
)
def test_gate_null_scenario_false_positive_rate_is_within_alpha(spec, scenario):
    seed_count = 200
    max_rate = stats.binom.ppf(0.99, seed_count, ALPHA) / seed_count  # allows for the simulation's sampling error
    for mode, rates in simulate_runs(spec, scenario, range(seed_count)).items():
        assert rates["blocked"] + rates["unevaluable"] <= max_rate, mode


def test_gate_summary_baselines_ignores_task_correlation_and_detects_broad_drop():
    spec = SuiteSpec(summary_baselines=True, score_type="continuous")
    assert simulate_runs(spec, "correlated", range(60), ["fixed"])["fixed"]["blocked"] <= ALPHA
    assert simulate_runs(spec, "broad_drop", range(10), ["fixed"])["fixed"]["blocked"] >= 0.9


@pytest.mark.parametrize("scenario", ["one_broken", "five_flaky", "broad_drop"])
def test_gate_regression_scenario_power_is_at_least_85_percent(scenario):
    for mode, rates in simulate_runs(SuiteSpec(), scenario, range(40)).items():
        assert rates["blocked"] >= 0.85, mode


@pytest.mark.parametrize(
    ("spec", "scenario", "seed_count"),
    [
        (SuiteSpec(1000, baseline_run_count=5), "one_broken", 5),
        (SuiteSpec(200, task_mix="uniform", slice_count=20), "slice_halved", 15),
        (SuiteSpec(limits=("tokens",)), "tokens_rise", 10),
    ],
)
def test_adaptive_task_slice_or_limit_regression_power_is_at_least_80_percent(spec, scenario, seed_count):
    assert simulate_runs(spec, scenario, range(seed_count), ["adaptive"])["adaptive"]["blocked"] >= 0.8


def test_adaptive_drift_is_stopped_within_12_percent():
    assert simulate_drift(SuiteSpec(), range(10), adaptive=True) >= 0.9


@pytest.mark.parametrize(
    ("spec", "max_trial_count"),
    [
        (SuiteSpec(), 140),
        (SuiteSpec(slice_count=20, limits=("cost", "latency")), 150),
        (SuiteSpec(infra_error_rate=0.1), 200),
    ],
)
def test_adaptive_unchanged_suite_uses_few_trials(spec, max_trial_count):
    assert simulate_runs(spec, "unchanged", range(40), ["adaptive"])["adaptive"]["trial_count"] < max_trial_count


@pytest.mark.parametrize("adaptive", [False, True])
def test_simulation_status_any_scenario_equals_gate_status(adaptive):
    for seed in range(10):
        for scenario in (*SCENARIOS, *DEPENDENT_TRIAL_SCENARIOS, "slice_halved", "tokens_rise"):
            spec = SuiteSpec(10, 1 + seed, outage_probability=0.05, slice_count=2, limits=("tokens",))
            suite = generate_suite(spec, scenario, seed)
            run_metrics, policy = suite.run(adaptive)
            expected_status = evaluate_gate(run_metrics, suite.baselines, policy).status
            assert compute_status(run_metrics, suite.baselines, policy) == expected_status

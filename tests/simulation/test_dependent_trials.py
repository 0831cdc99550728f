"""The gate's false positive rate on seeded suites whose trials are not independent: outages and cached responses."""

import numpy as np
import pytest

from support.simulation import (
    CACHING_SCENARIOS,
    SuiteSpec,
    build_baselines,
    compute_status,
    generate_scores,
    run_trials,
    simulate_runs,
)
from tracelens.core.trial import TrialKind
from tracelens.gate.adaptive_sampling import AdaptiveScheduler
from tracelens.gate.policy import GatePolicy

ALPHA = 0.05


@pytest.mark.parametrize(
    "spec",
    [
        SuiteSpec(),
        SuiteSpec(5, outage_probability=1 / 50),
        SuiteSpec(20, outage_call_count=100, outage_probability=1 / 200, concurrency=1),
        SuiteSpec(20, outage_call_count=5, outage_probability=1 / 50, concurrency=20),
    ],
)
def test_gate_outages_false_positive_rate_is_within_alpha(spec):
    for mode, rates in simulate_runs(spec, "outage", range(80)).items():
        assert rates["blocked"] <= ALPHA, mode


def test_adaptive_short_outages_unchanged_suite_passes_at_least_90_percent():
    rates = simulate_runs(SuiteSpec(), "outage", range(60), ["adaptive"])["adaptive"]
    assert rates["blocked"] + rates["unevaluable"] <= 0.1


@pytest.mark.parametrize("concurrency", [1, 5, 50])
def test_adaptive_outage_shorter_than_round_contains_one_trial_per_task(concurrency):
    baselines = build_baselines(np.ones((100, 10)), summary_only=False)

    run_metrics, _ = run_trials(baselines, np.ones((100, 5)), True, range(30, 70), concurrency)

    assert {len(task.agent_errors) for task in run_metrics.tasks.values()} == {0, 1}


def test_adaptive_resumed_run_starts_control_trial_before_repeat():
    baselines = build_baselines(np.ones((100, 10)), summary_only=False)
    run_metrics, _ = run_trials(baselines, np.ones((100, 1)), adaptive=False, outage_calls={50})
    scheduler = AdaptiveScheduler(run_metrics, baselines, GatePolicy(adaptive_runs=5))

    task_id, run_index = scheduler.get_next_trial()
    assert task_id != "t50"
    run_metrics.tasks[task_id].record_trial(run_index, TrialKind.PASSED, 1.0)
    scheduler.mark_finished((task_id, run_index))

    assert scheduler.get_next_trial() == ("t50", 1)


@pytest.mark.parametrize("scenario", CACHING_SCENARIOS)
@pytest.mark.parametrize("summary_baselines", [False, True])
def test_gate_cached_responses_false_positive_rate_is_within_alpha(scenario, summary_baselines):
    spec = SuiteSpec(20, summary_baselines=summary_baselines)
    for mode, rates in simulate_runs(spec, scenario, range(60)).items():
        assert rates["blocked"] <= ALPHA, mode


def test_gate_unchanged_caching_agent_passes_at_least_40_percent():
    rates = simulate_runs(SuiteSpec(), "cached", range(30), ["fixed"])["fixed"]
    assert rates["blocked"] + rates["unevaluable"] <= 0.6


@pytest.mark.parametrize("adaptive", [False, True])
def test_gate_deterministic_agent_with_net_regression_never_passes(adaptive):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        baseline_scores, _ = generate_scores(SuiteSpec(40), "cached", seed)
        candidate_scores = baseline_scores[:, :5].copy()
        fixed_indexes = np.flatnonzero(baseline_scores[:, 0] == 0)[: rng.integers(4)]
        broken_count = len(fixed_indexes) + rng.integers(1, 5)
        broken_indexes = rng.choice(np.flatnonzero(baseline_scores[:, 0]), broken_count, replace=False)
        candidate_scores[fixed_indexes] = 1
        candidate_scores[broken_indexes] = 0
        baselines = build_baselines(baseline_scores, summary_only=False)

        run_metrics, policy = run_trials(baselines, candidate_scores, adaptive)

        assert compute_status(run_metrics, baselines, policy) != "passed", seed

"""The drift rule on sequences of merges."""

from math import sqrt

import pytest

from support.drift_simulation import MergeSequence, simulate_drift, simulate_unchanged_saves
from support.simulation import SuiteSpec


@pytest.mark.parametrize(
    ("spec", "adaptive"),
    [(SuiteSpec(), False), (SuiteSpec(), True), (SuiteSpec(baseline_run_count=5, candidate_run_count=3), False)],
)
def test_drift_three_percent_per_merge_is_stopped_within_twelve_percent(spec, adaptive):
    assert simulate_drift(spec, range(10), adaptive) >= 0.9


def test_drift_unchanged_agent_after_many_saves_stays_within_alpha():
    blocked_fraction, _ = simulate_unchanged_saves(SuiteSpec(task_count=20), range(20), False, 20, run_count=5)
    assert blocked_fraction <= 0.05 + 2 * sqrt(0.05 * 0.95 / 100)


def test_reference_level_unchanged_agent_is_not_ratcheted_by_its_best_run():
    sequence = MergeSequence(SuiteSpec(), seed=0)
    assert not any(sequence.save_baselines(1.0) for _ in range(50))


def test_reference_level_large_improvement_is_raised_at_once():
    sequence = MergeSequence(SuiteSpec(), seed=0)
    assert sequence.save_baselines(1.0) == []
    assert sequence.save_baselines(1.5) == ["mean_score", "pass_rate"]
    assert not any(baseline.reference for baseline in sequence.baselines.values())

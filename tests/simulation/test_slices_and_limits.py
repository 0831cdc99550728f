"""The false positive rate and the power of the tests of slices and limits, on seeded suites and on real runs."""

import csv
from collections import defaultdict
from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import stats

from support.paths import SHARED_DIRECTORY
from support.simulation import SuiteSpec, build_baselines, run_trials, simulate_runs
from tracelens.gate.policy import GatePolicy
from tracelens.gate.sequential_design import compare_with_baselines

ALPHA = 0.05
LIMITS = ("cost", "tokens")
OUTCOMES_PATH = SHARED_DIRECTORY / "data/tau2/outcomes.csv"


def compute_max_rate(seed_count):
    """Return `ALPHA` plus the simulation's sampling error."""
    return stats.binom.ppf(0.99, seed_count, ALPHA) / seed_count


def compare_rounds(scores, baseline_count, values=None, slices=None, summary_only=False):
    """Compare the first `baseline_count` columns with the others. Each metric in `values` has a limit of 25%."""
    values = values or {}
    baseline_values = {name: rounds[:, :baseline_count] for name, rounds in values.items()}
    candidate_values = {name: rounds[:, baseline_count:] for name, rounds in values.items()}
    baselines = build_baselines(scores[:, :baseline_count], summary_only, baseline_values)
    options = {"policy": GatePolicy(max_increase=dict.fromkeys(values, 0.25)), "slices": slices}
    run_metrics, policy = run_trials(baselines, scores[:, baseline_count:], False, values=candidate_values, **options)
    return compare_with_baselines(run_metrics, baselines, policy)


@pytest.mark.parametrize(
    "spec",
    [
        SuiteSpec(30, slice_count=10, slice_layout="overlapping", limits=LIMITS),
        SuiteSpec(20, slice_count=4, infra_error_rate=0.2, unequal_baselines=True, limits=("latency",)),
    ],
)
def test_slices_and_limits_dependent_tasks_false_positive_rate_is_within_alpha(spec):
    assert simulate_runs(spec, "correlated", range(150), ["fixed"])["fixed"]["blocked"] <= compute_max_rate(150)


@pytest.mark.parametrize(("baseline_count", "summary_only"), [(10, True), (3, False)])
def test_dependent_slice_without_block_permutation_false_positive_rate_is_within_alpha(baseline_count, summary_only):
    slices = [(f"category:{index // 10}",) for index in range(40)]
    blocked_count = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        noise = rng.random((40, baseline_count + min(baseline_count, 5)))
        noise[:10] = noise[0]
        scores = 1.0 * (noise < rng.uniform(0.5, 0.95, (40, 1)))
        blocked_count += compare_rounds(scores, baseline_count, slices=slices, summary_only=summary_only).is_blocking

    assert blocked_count / 150 <= compute_max_rate(150)


@pytest.mark.parametrize(
    "draw_values",
    [
        lambda rng, shape: 1 + rng.pareto(1.2, shape),
        lambda rng, shape: rng.lognormal(0, 1.5, shape),
        lambda rng, shape: rng.lognormal(0, 1, shape) * (rng.random(shape) < 0.05),
    ],
    ids=["pareto", "lognormal", "mostly_zero"],
)
def test_limit_heavy_tails_false_positive_rate_is_within_alpha(draw_values):
    rng = np.random.default_rng(0)
    scores = np.ones((15, 15))
    blocks = [compare_rounds(scores, 10, {"tokens": draw_values(rng, scores.shape)}).is_blocking for _ in range(150)]

    assert np.mean(blocks) <= compute_max_rate(150)


@pytest.mark.parametrize(
    ("spec", "scenario"),
    [
        (SuiteSpec(200, task_mix="uniform", slice_count=20), "slice_halved"),
        (SuiteSpec(50, limits=LIMITS), "tokens_rise"),
    ],
)
def test_slice_or_limit_regression_power_is_at_least_85_percent(spec, scenario):
    assert simulate_runs(spec, scenario, range(30), ["fixed"])["fixed"]["blocked"] >= 0.85


@pytest.fixture(scope="module")
def real_runs():
    """By domain and model: each task's slices, and an array of passes, cost and tokens by task and round."""
    if not OUTCOMES_PATH.exists():
        pytest.skip("The outcomes of tau2-bench are not available.")
    trials = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(OUTCOMES_PATH.read_text().splitlines()):
        token_count = float(row["input_tokens"]) + float(row["output_tokens"])
        values = (float(row["passed"]), float(row["cost_usd"]), token_count)
        trials[row["domain"], row["model"]][row["task"], row["category"]].append(values)
    return {
        key: ([(f"category:{category}",) for _, category in sorted(tasks)], np.array([*map(tasks.get, sorted(tasks))]))
        for key, tasks in trials.items()
    }


def compare_real_rounds(slices, rounds):
    passes, cost, tokens = np.moveaxis(rounds, 2, 0)
    return compare_rounds(passes, rounds.shape[1] // 2, {"cost": cost, "tokens": tokens}, slices)


def test_real_switch_to_model_that_is_5_points_worse_blocks(real_runs):
    results = []
    for (key, (slices, baseline)), (other_key, (_, candidate)) in permutations(real_runs.items(), 2):
        if key[0] == other_key[0] and candidate[..., 0].mean() < baseline[..., 0].mean() - 0.05:
            results.append(compare_real_rounds(slices, np.hstack([baseline, candidate])).has_task_regression)

    assert results == [True] * 9


def test_real_splits_of_one_model_false_positive_rate_is_within_alpha(real_runs):
    orders = [[*first, *set(range(4)).difference(first)] for first in combinations(range(4), 2)]
    comparisons = [
        compare_real_rounds(slices, rounds[:, order]) for slices, rounds in real_runs.values() for order in orders
    ]

    assert np.mean([comparison.is_blocking for comparison in comparisons]) <= ALPHA
    assert not any(comparison.blocking_limits for comparison in comparisons)

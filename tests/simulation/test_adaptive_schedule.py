"""Which trials an adaptive run chooses, and the validity of the test that confirms a task."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

from support.simulation import SuiteSpec, build_baselines, compute_status, generate_suite, run_trials
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.core.trial import TrialKind
from tracelens.gate.confirmation import ConfirmationTest
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy
from tracelens.gate.sequential_design import compare_with_baselines
from tracelens.statistics.exact_tests import compute_fisher_p_value

RUN_COUNT = 5


def build_suite_scores(task_count, run_count):
    """Return scores in which all tasks pass, except that each of the last fifth fails in every third round."""
    scores = np.ones((task_count, run_count))
    for task_index in range(task_count * 4 // 5, task_count):
        scores[task_index, task_index % 3 :: 3] = 0
    return scores


def build_suite(task_count, baseline_run_count):
    baselines = build_baselines(build_suite_scores(task_count, baseline_run_count), summary_only=False)
    return baselines, build_suite_scores(task_count, RUN_COUNT)


def count_trials(run_metrics):
    return run_metrics.count_trial_kinds().total()


def test_fisher_p_value_equals_scipy():
    for baseline_count, candidate_count in np.random.default_rng(0).integers(11, size=(50, 2)).tolist():
        table = [[baseline_count, 10 - baseline_count], [candidate_count, 40 - candidate_count]]
        expected = stats.fisher_exact(table, alternative="greater").pvalue
        assert compute_fisher_p_value(baseline_count, 10, candidate_count, 40) == pytest.approx(expected)


@pytest.mark.parametrize("is_binary", [True, False])
def test_confirmation_of_every_task_at_every_size_stays_within_alpha(is_binary):
    """No schedule can confirm more than this one, which ignores the budget. A high alpha needs few seeds."""
    alpha, seed_count, task_count = 0.5, 60, 20
    confirmed_count = 0
    for seed in range(seed_count):
        noise = np.random.default_rng(seed).random((task_count, 10 + task_count * RUN_COUNT))
        scores = (noise < 0.6).astype(float) if is_binary else noise
        baselines = build_baselines(scores[:, :10], summary_only=False)
        run_metrics, _ = run_trials(baselines, scores[:, 10:], adaptive=False)
        test = ConfirmationTest(run_metrics, baselines, GatePolicy(adaptive_runs=RUN_COUNT), list(baselines), alpha)
        confirmed_count += bool(test.find_regressions())
    assert 0 < confirmed_count <= alpha * seed_count


@pytest.mark.parametrize("concurrency", [1, 5, 200])
def test_confirmation_trial_always_follows_a_passing_control_trial(concurrency):
    baselines, scores = build_suite(300, baseline_run_count=5)
    scores[7] = 0

    run_metrics, policy = run_trials(baselines, scores, True, concurrency=concurrency)

    [task_verdict] = [task for task in evaluate_gate(run_metrics, baselines, policy).tasks if task.blocking]
    assert (task_verdict.task_id, task_verdict.has_established_regression) == ("t7", True)
    assert task_verdict.regressions[0].p_value_adjusted <= policy.alpha
    pass_times = [
        time for task in run_metrics.tasks.values() for index, time in task.start_times.items() if task.passes[index]
    ]
    repeat_times = sorted(run_metrics.tasks["t7"].start_times.values())[RUN_COUNT - 1 :]
    assert len(repeat_times) > 10
    assert all(any(start < time < end for time in pass_times) for start, end in pairwise(repeat_times))


def test_confirmation_of_passing_scores_below_the_baseline_blocks_on_mean_score():
    rng = np.random.default_rng(0)
    baselines = build_baselines(rng.uniform(0.85, 0.95, (300, 5)), summary_only=False)
    scores = rng.uniform(0.85, 0.95, (300, RUN_COUNT))
    scores[7] -= 0.3

    run_metrics, policy = run_trials(baselines, scores, adaptive=True)

    assert compare_with_baselines(run_metrics, baselines, policy).confirmed.keys() == {("t7", "mean_score")}
    assert count_trials(run_metrics) < 600


def test_confirmation_ends_when_the_task_recovers():
    baselines, scores = build_suite(300, baseline_run_count=5)
    scores[7] = 0

    run_metrics, policy = run_trials(baselines, scores, True, draw_score=lambda task_index, run_index: 1.0)

    assert RUN_COUNT < len(run_metrics.tasks["t7"].kinds) <= RUN_COUNT + 2
    assert evaluate_gate(run_metrics, baselines, policy).status == "passed"


def test_failed_confirmation_leaves_budget_for_the_final_analysis():
    baselines, scores = build_suite(100, baseline_run_count=4)
    scores[7] = 0
    scores[10:22, ::2] = 0

    def draw_score(task_index, run_index):
        return float(run_index > 12)

    run_metrics, policy = run_trials(baselines, scores, True, draw_score=draw_score)

    comparison = compare_with_baselines(run_metrics, baselines, policy)
    assert len(run_metrics.tasks["t7"].kinds) > 12
    assert count_trials(run_metrics) == 100 * RUN_COUNT
    assert (comparison.is_blocking, comparison.stopped_early, comparison.confirmed) == (True, False, {})


def test_budget_spent_without_final_analysis_is_unevaluable():
    baselines, scores = build_suite(20, baseline_run_count=4)
    scores[:3, :] = 0
    run_metrics = RunMetrics({task_id: TaskMetrics() for task_id in baselines})
    for task_index, task in enumerate(run_metrics.tasks.values()):
        for run_index in range(24 if task_index == 0 else 4):
            score = scores[task_index, run_index] if run_index < RUN_COUNT else run_index % 2
            task.record_trial(run_index, TrialKind.PASSED if score else TrialKind.AGENT, float(score))

    verdict = evaluate_gate(run_metrics, baselines, GatePolicy(adaptive_runs=RUN_COUNT))

    assert verdict.status == "unevaluable"
    assert "spent its budget" in verdict.reasons[0]


def test_caching_agent_is_not_blocked_for_repeating_one_failure():
    baseline_scores = np.ones((300, 5))
    baseline_scores[-30:] = 0
    baselines = build_baselines(baseline_scores, summary_only=False)
    scores = baseline_scores.copy()
    scores[7] = 0

    run_metrics, policy = run_trials(baselines, scores, adaptive=True)

    assert len(run_metrics.tasks["t7"].kinds) > RUN_COUNT
    assert compute_status(run_metrics, baselines, policy) == "unevaluable"


@pytest.mark.parametrize("scenario", ["unchanged", "one_broken", "one_degraded", "five_flaky", "slice_halved"])
def test_any_run_stays_within_budget_and_is_complete_when_replayed(scenario):
    for seed in range(12):
        spec = SuiteSpec(
            30, 3 + seed % 4, 2 + seed % 5, slice_count=4, infra_error_rate=seed % 2 / 20, concurrency=1 + seed**2
        )
        suite = generate_suite(spec, scenario, seed)

        run_metrics, policy = suite.run(adaptive=True)

        assert count_trials(run_metrics) <= spec.task_count * spec.candidate_run_count
        assert not any(
            "Run it to completion" in text for text in evaluate_gate(run_metrics, suite.baselines, policy).reasons
        )


def test_inconclusive_slice_is_sampled_without_the_other_tasks():
    baselines, _ = build_suite(300, baseline_run_count=10)
    slices = [(f"category:c{index // 10}",) for index in range(300)]
    scores = np.ones((300, RUN_COUNT))
    scores[240:247, 0] = 0

    run_metrics, policy = run_trials(baselines, scores, adaptive=True, slices=slices)

    repeated_tasks = [task for task in run_metrics.tasks.values() if len(task.kinds) > 1]
    assert {task.slices for task in repeated_tasks} == {("category:c24",)}
    assert evaluate_gate(run_metrics, baselines, policy).status == "passed"


def test_slice_floor_requires_all_runs_of_only_its_tasks():
    baselines, scores = build_suite(100, baseline_run_count=10)
    slices = [("tag:critical",) if index < 4 else () for index in range(100)]
    scores[0, -1] = 0
    policy = GatePolicy(slice_floors={"tag:critical": 1.0})

    run_metrics, policy = run_trials(baselines, scores, adaptive=True, policy=policy, slices=slices)

    assert count_trials(run_metrics) < 150
    assert evaluate_gate(run_metrics, baselines, policy).status == "blocked"


@pytest.mark.parametrize(("factor", "expected_status"), [(1.0, "passed"), (1.5, "blocked")])
@pytest.mark.parametrize("metric_name", ["mean_score", "latency"])
def test_lower_is_better_metric_stops_early_unless_it_rises(metric_name, factor, expected_status):
    values = np.random.default_rng(0).uniform(0.55, 0.65, (50, 10 + RUN_COUNT))
    baseline_values, candidate_values = values[:, :10], factor * values[:, 10:]
    is_score = metric_name == "mean_score"
    baseline_scores = baseline_values if is_score else np.ones_like(baseline_values)
    baselines = build_baselines(baseline_scores, False, {"latency": baseline_values})
    for baseline in baselines.values():
        baseline.metrics[metric_name].higher_is_better = False
        baseline.metrics[metric_name].regression_threshold_relative = 0.2
    scores = candidate_values if is_score else np.ones_like(candidate_values)

    run_metrics, policy = run_trials(baselines, scores, adaptive=True, values={"latency": candidate_values})

    assert evaluate_gate(run_metrics, baselines, policy).status == expected_status
    assert count_trials(run_metrics) < 75 or factor > 1


def test_errors_that_hide_failures_of_some_tasks_among_random_errors_do_not_pass():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        baselines, scores = build_suite(100, baseline_run_count=10)
        error_rates = np.where(rng.permutation(100) < 20, 0.7, 0.05)
        scores[rng.random(scores.shape) < error_rates[:, None]] = np.nan

        run_metrics, policy = run_trials(baselines, scores, adaptive=True)

        assert evaluate_gate(run_metrics, baselines, policy).status == "unevaluable", seed

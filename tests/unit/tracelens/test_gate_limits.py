"""Limits on cost, tokens and other metrics, and metrics that cannot be compared."""

import numpy as np
import pytest

from support.gate_runs import build_baselines, build_run
from support.simulation import run_trials
from tracelens import MetricBaseline
from tracelens.core.trial import TrialKind
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy
from tracelens.gate.verdict import GateStatus

TOKEN_LIMIT = {"max_increase": {"tokens": 0.25}}


def draw_values(round_count, factor=1.0, task_count=20):
    return factor * np.random.default_rng(round_count).lognormal(7, 0.2, (task_count, round_count))


def build_inputs(baseline_values, values, name="tokens"):
    """Return a run and baselines in which every trial passes. NaN is a trial without a value."""
    task_ids = [f"t{index}" for index in range(len(values))]
    baselines = build_baselines(**dict.fromkeys(task_ids, "1" * len(baseline_values[0])))
    run_metrics = build_run(**dict.fromkeys(task_ids, "1" * len(values[0])))
    for task_id, baseline_row, row in zip(task_ids, baseline_values, values, strict=True):
        if known_values := [value for value in baseline_row if not np.isnan(value)]:
            baselines[task_id].metrics[name] = MetricBaseline(
                metric_name=name,
                baseline_value=np.mean(known_values),
                sample_size=len(known_values),
                rounds=[None if np.isnan(value) else value for value in baseline_row],
            )
        for run_index, value in enumerate(row):
            if not np.isnan(value):
                run_metrics.tasks[task_id].record_values(run_index, {name: float(value)})
    return run_metrics, baselines


def evaluate_values(baseline_values, values, name="tokens", **policy_fields):
    return evaluate_gate(*build_inputs(baseline_values, values, name), GatePolicy(**policy_fields))


def test_limit_exceeded_blocks_with_interval():
    verdict = evaluate_values(draw_values(10), draw_values(5, 1.5), **TOKEN_LIMIT)

    assert verdict.status is GateStatus.BLOCKED
    assert verdict.reasons[0].startswith("tokens rose by")
    (metric,) = verdict.metrics
    assert metric.change.blocking
    assert metric.delta_percent_interval[0] < 50 < metric.delta_percent_interval[1]


@pytest.mark.parametrize(("factor", "policy_fields"), [(1.15, TOKEN_LIMIT), (0.5, TOKEN_LIMIT), (6, {})])
def test_change_within_limit_or_unlimited_is_established_and_passes(factor, policy_fields):
    verdict = evaluate_values(draw_values(10), draw_values(5, factor), **policy_fields)

    assert verdict.status is GateStatus.PASSED
    assert verdict.metrics[0].change.is_established


def test_limit_exceeded_by_one_task_blocks():
    values = draw_values(5)
    values[0] *= 15

    assert evaluate_values(draw_values(10), values, **TOKEN_LIMIT).status is GateStatus.BLOCKED


def test_limit_exceeded_by_a_looping_trial_in_each_round_blocks():
    values = draw_values(5)
    values[range(5), range(5)] *= 20

    assert evaluate_values(draw_values(10), values, **TOKEN_LIMIT).status is GateStatus.BLOCKED


def test_limit_exceeded_only_with_one_outlier_passes_with_warning():
    values = draw_values(5, 1.15)
    values[0, 0] *= 1000

    verdict = evaluate_values(draw_values(10), values, **TOKEN_LIMIT)

    assert verdict.status is GateStatus.PASSED
    assert "may be noise" in verdict.warnings[0]


def test_limit_latency_of_one_slow_round_passes():
    values = draw_values(5)
    values[:, 2] *= 5

    verdict = evaluate_values(draw_values(10), values, "latency", max_increase={"latency": 0.25})

    assert verdict.status is GateStatus.PASSED


def test_limit_baseline_of_zero_blocks_any_significant_increase():
    verdict = evaluate_values(np.zeros((3, 10)), np.ones((3, 5)), "tool_calls", max_increase={"tool_calls": 0.25})

    assert verdict.reasons == ["tool_calls rose from 0 to 1 per trial, past the limit of 25%"]
    assert verdict.metrics[0].change.delta_percent is None


def test_limit_cached_responses_count_as_one_observation():
    baseline_values = np.repeat([[100.0], [100.0], [100.0]], 10, axis=1)
    values = np.repeat([[300.0], [200.0], [90.0]], 5, axis=1)

    assert evaluate_values(baseline_values, values, **TOKEN_LIMIT).status is not GateStatus.BLOCKED


@pytest.mark.parametrize(("is_deterministic", "expected_status"), [(False, "unevaluable"), (True, "blocked")])
def test_limit_exceeded_in_single_trial_does_not_pass(is_deterministic, expected_status):
    verdict = evaluate_values([[100]], [[300]], deterministic=is_deterministic, **TOKEN_LIMIT)

    assert verdict.status == expected_status


def test_limit_on_latency_of_deterministic_agent_is_still_tested():
    values = draw_values(1)
    values[0] *= 20
    policy_fields = {"deterministic": True, "max_increase": {"latency": 0.25}}

    assert evaluate_values(draw_values(10), values, "latency", **policy_fields).status is GateStatus.PASSED
    assert evaluate_values(draw_values(10), 3 * draw_values(1), "latency", **policy_fields).status is GateStatus.BLOCKED


@pytest.mark.parametrize(("factor", "expected_status"), [(0.5, GateStatus.BLOCKED), (2, GateStatus.PASSED)])
def test_max_decrease_blocks_only_a_decrease(factor, expected_status):
    verdict = evaluate_values(draw_values(10), draw_values(5, factor), "a.recall", max_decrease={"a.recall": 0.1})

    assert verdict.status is expected_status


@pytest.mark.parametrize("missing", [np.s_[:], np.s_[:1], np.s_[:, :2]], ids=["all", "one_task", "some_trials"])
def test_run_lacks_limited_metric_is_unevaluable_and_otherwise_warns(missing):
    values = draw_values(5)
    values[missing] = np.nan

    limited_verdict = evaluate_values(draw_values(10), values, **TOKEN_LIMIT)
    verdict = evaluate_values(draw_values(10), values)

    assert limited_verdict.status is GateStatus.UNEVALUABLE
    assert "this run lacks it" in limited_verdict.reasons[0]
    assert "Each model call needs token counts" in limited_verdict.reasons[0]
    assert verdict.status is GateStatus.PASSED
    assert verdict.warnings == [verdict.metrics[0].reason]


@pytest.mark.parametrize("missing", [np.s_[:], np.s_[:1]], ids=["all", "one_task"])
def test_baseline_lacks_limited_metric_is_unevaluable(missing):
    baseline_values = draw_values(10)
    baseline_values[missing] = np.nan

    verdict = evaluate_values(baseline_values, draw_values(5), **TOKEN_LIMIT)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert "tracelens baseline save" in verdict.reasons[0]


def test_both_sides_lack_some_values_equally_passes():
    baseline_values, values = draw_values(10), draw_values(5)
    baseline_values[:, :2] = values[:, :1] = np.nan

    assert evaluate_values(baseline_values, values, **TOKEN_LIMIT).status is GateStatus.PASSED


def test_trials_that_raised_without_a_value_are_no_gap():
    values = draw_values(5)
    values[0] = np.nan
    run_metrics, baselines = build_inputs(draw_values(10), values)
    run_metrics.tasks["t0"].agent_errors = frozenset(range(5))

    assert evaluate_gate(run_metrics, baselines, GatePolicy(**TOKEN_LIMIT)).metrics[0].reason is None


@pytest.mark.parametrize(
    ("name", "expected_warning"), [("tokens", "the cost of 20 tasks"), ("latency", "neither this run nor")]
)
def test_neither_side_has_limited_metric_only_warns(name, expected_warning):
    verdict = evaluate_values(draw_values(10), draw_values(5), name, max_increase={"cost": 0.25})

    assert verdict.status is GateStatus.PASSED
    assert verdict.warnings[0].startswith(f"a limit does not apply: {expected_warning}")


@pytest.mark.parametrize("has_pass_rate", [True, False])
@pytest.mark.parametrize(
    ("name", "values", "expected_status"),
    [
        ("latency", [1500, 1550, 1450, 1500, 1520], GateStatus.BLOCKED),
        ("latency", [1100, 1150, 1050, 1100, 1120], GateStatus.PASSED),
        ("latency", [500, 550, 450, 500, 520], GateStatus.PASSED),
        ("a.recall", [500, 550, 450, 500, 520], GateStatus.BLOCKED),
    ],
)
def test_hand_written_baseline_is_compared_by_its_own_threshold(name, values, expected_status, has_pass_rate):
    run_metrics, baselines = build_inputs([[np.nan] * 10], [values], name)
    if not has_pass_rate:
        baselines["t0"].metrics.clear()
    baselines["t0"].add_metric(name, 1000, std=50, sample_size=30, relative_threshold=0.2)

    assert evaluate_gate(run_metrics, baselines, GatePolicy()).status is expected_status


def test_metric_constant_on_both_sides_has_interval_of_zero_width():
    (metric,) = evaluate_values(np.ones((3, 10)), np.ones((3, 5)), "model_calls").metrics

    assert metric.change.delta_interval == (0, 0)
    assert not metric.change.is_established


@pytest.mark.parametrize(("factor", "expected_status"), [(1.2, GateStatus.PASSED), (1.3, GateStatus.BLOCKED)])
def test_limit_in_large_suite_blocks_only_past_it(factor, expected_status):
    verdict = evaluate_values(draw_values(5, task_count=1000), draw_values(4, factor, 1000), **TOKEN_LIMIT)

    assert verdict.status is expected_status


@pytest.mark.parametrize(
    ("baseline_values", "values"),
    [
        (draw_values(3) * [1, 1.5, 0.8], draw_values(2, 10) * [1.3, 0.7]),
        (draw_values(10) * np.linspace(0.5, 1.5, 10), draw_values(1, 10)),
        (draw_values(30, task_count=1), draw_values(1, 100, task_count=1)),
        (np.full((10, 10), 100.0), np.repeat([[5000.0], *[[99.0], [101.0], [98.0]] * 3], 5, axis=1)),
        (np.tile(366 + np.arange(10) / 100, (2, 1)), np.full((2, 5), 1100.0)),
    ],
    ids=["dependent_rounds", "one_dependent_round", "one_trial", "identical_rounds", "identical_candidate_rounds"],
)
def test_limit_far_exceeded_without_significance_is_unevaluable(baseline_values, values):
    verdict = evaluate_values(baseline_values, values, **TOKEN_LIMIT)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert "too small to confirm" in verdict.reasons[0]


@pytest.mark.parametrize(("factor", "expected_status"), [(2, GateStatus.UNEVALUABLE), (1, GateStatus.PASSED)])
def test_limit_outlier_in_baseline_does_not_hide_an_increase(factor, expected_status):
    baseline_values = draw_values(10)
    baseline_values[3, 3] *= 300

    verdict = evaluate_values(baseline_values, draw_values(5, factor), **TOKEN_LIMIT)

    assert verdict.status is expected_status
    assert all(reason.startswith("without one outlier in the baselines, tokens rose") for reason in verdict.reasons)


@pytest.mark.parametrize(
    ("raising_round_count", "token_count", "expected_status"),
    [(0, 50_000, GateStatus.UNEVALUABLE), (0, 10, GateStatus.PASSED), (8, 50_000, GateStatus.PASSED)],
    ids=["new_expensive_errors", "new_cheap_errors", "errors_as_in_baseline"],
)
def test_limit_counts_the_trials_that_newly_raise(raising_round_count, token_count, expected_status):
    baseline_values, values = draw_values(10), draw_values(5)
    baseline_values[:3, :raising_round_count] = values[:3, :4] = np.nan
    run_metrics, baselines = build_inputs(baseline_values, values)
    for task_id in ("t0", "t1", "t2"):  # these fail on both sides, so the pass rate is unchanged
        baselines[task_id].metrics |= build_baselines(failing="0" * 10)["failing"].metrics
        task = run_metrics.tasks[task_id]
        task.passes = task.scores = [0.0] * 5
        task.kinds = dict.fromkeys(range(5), TrialKind.AGENT)
        task.agent_errors = frozenset(range(4))
        task.partial_values = {run_index: {"tokens": token_count} for run_index in range(4)}

    verdict = evaluate_gate(run_metrics, baselines, GatePolicy(**TOKEN_LIMIT))

    assert verdict.status is expected_status
    assert all(reason.startswith("the agent raises more often") for reason in verdict.reasons)


def test_metric_dominated_by_one_trial_has_only_an_absolute_interval():
    values = draw_values(5)
    values[0, 0] *= 500

    (metric,) = evaluate_values(draw_values(10), values, "latency").metrics

    assert metric.delta_percent_interval is None
    assert metric.change.delta_interval[0] < 0 < metric.change.delta_interval[1]


@pytest.mark.parametrize("adaptive", [False, True])
def test_limit_exceeded_by_task_with_canary_baseline_blocks(adaptive):
    values = draw_values(5)
    values[0] *= 50
    _, baselines = build_inputs(draw_values(10), values)
    baselines["t0"].make_canary()
    options = {"policy": GatePolicy(**TOKEN_LIMIT), "values": {"tokens": values}}

    run_metrics, policy = run_trials(baselines, np.ones_like(values), adaptive, **options)

    verdict = evaluate_gate(run_metrics, baselines, policy)
    assert verdict.status is GateStatus.BLOCKED
    assert verdict.reasons[0].startswith("tokens rose by")

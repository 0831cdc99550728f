"""The rules for cost, tokens and every other metric besides the pass rate and the score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE, get_metric_spec, sort_metric_names
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.gate.limits import LimitComparison
from tracelens.gate.metric_changes import build_effect_fields
from tracelens.gate.metric_coverage import find_coverage_gap
from tracelens.gate.observed_changes import select_unbiased_rounds
from tracelens.gate.reasons import OptionNames, Reason, ReasonCode, format_metric_gap
from tracelens.gate.significance import SuiteComparison
from tracelens.gate.task_comparison import BaselinesByTask, get_skip_reason, pair_values
from tracelens.gate.unconfirmed_limits import find_inconclusive_reason
from tracelens.gate.verdict import MetricVerdict, SuiteChange
from tracelens.statistics.change_intervals import ChangeEstimator
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.statistics.samples import SamplePair


@dataclass
class MetricCheckResult:
    verdicts: list[MetricVerdict] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    warnings: list[Reason] = field(default_factory=list)


def check_metrics(
    run_metrics: RunMetrics, baselines: BaselinesByTask, comparison: SuiteComparison, option_names: OptionNames
) -> MetricCheckResult:
    """Report the change in every metric that either side has, and the limits that are exceeded or cannot be tested."""
    policy = comparison.policy
    tasks = _select_compared_tasks(run_metrics, baselines)
    names = {name for task_id, task in tasks.items() for name in (*task.values, *baselines[task_id].metrics)}
    names.update(limit.metric_name for limit in policy.limits)
    metric_names = sort_metric_names(names - {PASS_RATE, MEAN_SCORE}) if tasks else []
    unbiased_tasks = tasks
    if metric_names and policy.adaptive_runs:
        unbiased_tasks = _select_compared_tasks(select_unbiased_rounds(run_metrics, comparison), baselines)

    result = MetricCheckResult()
    for name in metric_names:
        verdict = MetricVerdict(
            metric_name=name, max_increase=policy.max_increase.get(name), max_decrease=policy.max_decrease.get(name)
        )
        result.verdicts.append(verdict)
        if pairs := _collect_pairs(name, unbiased_tasks, baselines, comparison):
            _record_change(verdict, pairs, comparison, policy.alpha / len(metric_names))
        if gap := find_coverage_gap(name, tasks, baselines):
            verdict.reason = format_metric_gap(gap.values, option_names)
            if name in policy.max_increase or name in policy.max_decrease:
                code = ReasonCode.LIMIT_NOT_COMPARABLE if gap.is_one_sided else ReasonCode.LIMIT_NOT_APPLIED
                (result.reasons if gap.is_one_sided else result.warnings).append(Reason(code, gap.values))
            elif gap.is_missing_from_run:
                result.warnings.append(Reason(ReasonCode.METRIC_NOT_COMPARED, gap.values))
        for limit in policy.limits:
            if pairs and limit.metric_name == name:
                _check_limit(LimitComparison(limit, pairs), verdict, comparison, unbiased_tasks, baselines, result)
    return result


def _select_compared_tasks(run_metrics: RunMetrics, baselines: BaselinesByTask) -> dict[str, TaskMetrics]:
    tasks = run_metrics.tasks.items()
    return {task_id: task for task_id, task in tasks if get_skip_reason(baselines.get(task_id), task) is None}


def _collect_pairs(
    metric_name: str, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask, comparison: SuiteComparison
) -> Sequence[SamplePair]:
    """Return the samples that the metric's limit was tested on, or else those of `tasks`."""
    for tested in comparison.limits:
        if tested.limit.metric_name == metric_name:
            return tested.value_pairs
    return pair_values(((baselines[task_id], task) for task_id, task in tasks.items()), metric_name)


def _record_change(
    verdict: MetricVerdict, pairs: Sequence[SamplePair], comparison: SuiteComparison, alpha: float
) -> None:
    baseline_mean = compute_mean([pair.baseline.mean for pair in pairs])
    candidate_mean = compute_mean([pair.candidate.mean for pair in pairs])
    effect_size = _orient_change(verdict, candidate_mean - baseline_mean)
    fields = build_effect_fields(verdict.metric_name, baseline_mean, candidate_mean, effect_size)
    change = verdict.change = SuiteChange(**fields, tasks=len(pairs), established=False)

    estimator = ChangeEstimator(pairs, may_be_rate=False)
    if estimate := estimator.estimate_change():
        change.delta_interval = estimate.interval
        change.established = estimate.is_significant(alpha)
    if interval := estimator.compute_relative_interval():
        verdict.delta_percent_interval = (100 * interval[0], 100 * interval[1])
    test = comparison.significance_test
    has_suite_test = test is not None and not comparison.stopped_early and verdict.metric_name in test.families
    if test and has_suite_test and comparison.is_blocking and test.has_suite_regression(verdict.metric_name):
        change.blocking = change.is_significant = change.established = True  # by the baselines' own thresholds


def _orient_change(verdict: MetricVerdict, delta: float) -> float:
    """Return `delta` as an effect size, which is 0 if the metric's direction is unknown."""
    if verdict.max_decrease is not None and delta < 0:
        return -delta
    return delta if verdict.max_increase is not None or get_metric_spec(verdict.metric_name).is_resource else 0.0


def _check_limit(
    tested: LimitComparison,
    verdict: MetricVerdict,
    comparison: SuiteComparison,
    tasks: Mapping[str, TaskMetrics],
    baselines: BaselinesByTask,
    result: MetricCheckResult,
) -> None:
    alpha = comparison.policy.alpha
    is_blocking = tested.limit in comparison.blocking_limits
    if verdict.change and tested.is_past_limit:
        change = verdict.change
        p_value = change.p_value_adjusted = comparison.limit_p_values.get(tested.limit)
        change.is_significant = is_blocking or (p_value is not None and p_value <= alpha + FLOAT_TOLERANCE)
        change.blocking |= is_blocking
        change.established = change.established or is_blocking
    if is_blocking:
        result.reasons.append(Reason(ReasonCode.LIMIT_EXCEEDED, tested.reason_values))
        return
    is_undecided = not comparison.is_blocking and comparison.inconclusive_reason is None
    if is_undecided and (reason := find_inconclusive_reason(tested, tasks, baselines, alpha)):
        result.reasons.append(reason)
    elif tested.is_past_limit:
        result.warnings.append(Reason(ReasonCode.LIMIT_UNCONFIRMED, tested.reason_values))

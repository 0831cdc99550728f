"""Converts comparisons into the task records of a verdict."""

from collections.abc import Iterable, Sequence
from typing import Any

from tracelens.gate.policy import RegressionSeverity
from tracelens.gate.significance import MetricKey, SuiteComparison
from tracelens.gate.task_comparison import MetricComparison, TaskComparison
from tracelens.gate.verdict import BlockingReason, MetricRegression, TaskOutcome, TaskVerdict
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.statistics.intervals import compute_mean_interval
from tracelens.statistics.samples import meets_threshold

# A smaller change is reported only if it meets its effect threshold.
_MIN_REPORTED_RELATIVE_EFFECT = RegressionSeverity.MODERATE.least_drop
_SINGLE_TASK_REASONS = (BlockingReason.TASK, BlockingReason.CANARY, BlockingReason.DETERMINISTIC)


def build_task_verdict(task: TaskComparison, comparison: SuiteComparison) -> TaskVerdict:
    regressions = []
    improvements = []
    for metric_name, metric in task.metrics.items():
        key = (task.task_id, metric_name)
        if not _is_reportable(metric) and key not in comparison.confirmed:
            continue
        change = _build_metric_change(key, metric, comparison)
        if metric.effect_size > 0 or change.blocking:
            regressions.append(change)
        else:
            improvements.append(change)
    return TaskVerdict(
        task_id=task.task_id,
        outcome=TaskOutcome.CHECKED,
        compared_trials=max((metric.trial_count for metric in task.metrics.values()), default=0),
        compared_metrics=sorted(task.metrics),
        baseline={metric_name: metric.baseline_mean for metric_name, metric in task.metrics.items()},
        blocking=any(regression.blocking for regression in regressions),
        overall_severity=get_max_severity(regressions),
        infra_config_mismatch=bool(task.infra_diff),
        infra_config_diff=task.infra_diff,
        regressions=regressions,
        improvements=improvements,
    )


def get_max_severity(regressions: Iterable[MetricRegression]) -> RegressionSeverity:
    severities = (regression.severity for regression in regressions)
    return max(severities, key=lambda severity: severity.least_drop, default=RegressionSeverity.NONE)


def _is_reportable(metric: MetricComparison) -> bool:
    if metric.within_noise_band and metric.effect_size > FLOAT_TOLERANCE:
        return True
    min_effect = min(metric.threshold, _MIN_REPORTED_RELATIVE_EFFECT * abs(metric.baseline_mean))
    return meets_threshold(abs(metric.effect_size), min_effect)


def _build_metric_change(key: MetricKey, metric: MetricComparison, comparison: SuiteComparison) -> MetricRegression:
    _, metric_name = key
    blocking_reason = comparison.blocking_reasons.get(key)
    test_fields: dict[str, Any] = {
        # A significant slice or suite does not make any one of its tasks significant.
        "is_significant": blocking_reason not in (None, BlockingReason.SLICE, BlockingReason.SUITE),
        "established": blocking_reason in _SINGLE_TASK_REASONS,
    }
    test = comparison.significance_test
    if test and key in test.pair_results:
        result = test.pair_results[key]
        test_fields["test"] = result.method
        if metric.effect_size > 0:
            test_fields["p_value"] = result.p_value
            test_fields["p_value_adjusted"] = test.compute_task_p_value(key)
        else:
            test_fields["p_value"] = result.improvement_p_value
            test_fields["is_significant"] = test.is_significant(result.improvement_p_value)
            test_fields["established"] = test.is_significant(result.improvement_p_value * len(comparison.tasks))
    elif metric.effect_size < 0:
        test_fields["established"] = comparison.policy.deterministic
    if key in comparison.confirmed:
        test_fields["p_value_adjusted"] = comparison.confirmed[key]
    return MetricRegression(
        **build_effect_fields(metric_name, metric.baseline_mean, metric.candidate_mean, metric.effect_size),
        **build_interval_fields([metric]),
        **test_fields,
        within_noise_band=metric.within_noise_band,
        past_threshold=metric.exceeds_threshold,
        blocking=blocking_reason is not None,
        grounds=blocking_reason,
        baseline_n=metric.baseline.sample_size,
        current_n=metric.trial_count,
    )


def build_mean_effect_fields(metric_name: str, metrics: Sequence[MetricComparison]) -> dict[str, Any]:
    """Return the fields of a `SuiteChange` that describe the mean over `metrics`."""
    baseline_mean = compute_mean([metric.baseline_mean for metric in metrics])
    candidate_mean = compute_mean([metric.candidate_mean for metric in metrics])
    effect_size = compute_mean([metric.effect_size for metric in metrics])
    return build_effect_fields(metric_name, baseline_mean, candidate_mean, effect_size) | {"tasks": len(metrics)}


def build_effect_fields(
    metric_name: str, baseline_mean: float, candidate_mean: float, effect_size: float
) -> dict[str, Any]:
    delta = candidate_mean - baseline_mean
    return {
        "metric_name": metric_name,
        "baseline_mean": baseline_mean,
        "current_mean": candidate_mean,
        "delta": delta,
        "delta_percent": delta / abs(baseline_mean) * 100 if baseline_mean else None,
        "severity": _classify_severity(effect_size, baseline_mean),
    }


def _classify_severity(effect_size: float, baseline_mean: float) -> RegressionSeverity:
    if effect_size <= FLOAT_TOLERANCE:
        return RegressionSeverity.NONE
    if not baseline_mean:
        return RegressionSeverity.SEVERE
    return RegressionSeverity.of(effect_size / abs(baseline_mean))


def build_interval_fields(metrics: Sequence[MetricComparison]) -> dict[str, Any]:
    # The samples of a lower-is-better metric are inverted, so their intervals would be on another scale.
    if not all(metric.baseline.higher_is_better for metric in metrics):
        return {}
    baseline_mean = compute_mean([metric.baseline_mean for metric in metrics])
    candidate_mean = compute_mean([metric.candidate_mean for metric in metrics])
    return {
        "baseline_interval": compute_mean_interval(baseline_mean, [metric.pair.baseline for metric in metrics]),
        "current_interval": compute_mean_interval(candidate_mean, [metric.pair.candidate for metric in metrics]),
    }

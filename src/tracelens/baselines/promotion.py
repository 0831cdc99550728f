"""Decides whether better results may replace a baseline automatically."""

from collections.abc import Mapping, Sequence

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.baselines.samples import SampleBuilder
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.permutation_test import PermutationTest, RegressionScope
from tracelens.statistics.samples import EffectThreshold, SamplePair, meets_threshold
from tracelens.support.formatting import format_percent

MetricsByName = Mapping[str, MetricBaseline]


def find_rejection_reason(baseline: TaskBaseline, candidate_metrics: MetricsByName) -> str | None:
    """Return why the promotion policy of `baseline` rejects `candidate_metrics`, or None if it accepts them."""
    policy = baseline.promotion_policy
    if baseline.is_canary:
        return "A canary baseline is never promoted automatically"
    if not policy.allow_auto_promotion:
        return "Auto-promotion is disabled by the policy"
    if policy.require_manual_approval:
        return "The policy requires manual approval"
    if baseline.in_cooldown:
        return f"In cooldown: the last promotion was under {policy.promotion_cooldown_days} day(s) ago"
    metrics = {name: metric for name, metric in baseline.metrics.items() if _is_deciding(metric)}
    baseline = baseline.model_copy(update={"metrics": metrics})
    candidate_metrics = {
        name: metric for name, metric in candidate_metrics.items() if name in metrics or _is_deciding(metric)
    }
    sample_size = min((metric.sample_size for metric in candidate_metrics.values()), default=0)
    if sample_size < policy.min_samples:
        return f"Insufficient samples: {sample_size}, and `min_samples` is {policy.min_samples}"
    return _check_improvement(baseline, candidate_metrics)


def _is_deciding(metric: MetricBaseline) -> bool:
    """The other metrics that every run records, such as latency, count only if their baseline sets a threshold."""
    has_threshold = metric.regression_threshold_absolute is not None or metric.regression_threshold_relative is not None
    return metric.metric_name in (PASS_RATE, MEAN_SCORE) or has_threshold or not metric.rounds


def _check_improvement(baseline: TaskBaseline, candidate_metrics: MetricsByName) -> str | None:
    """Return a rejection reason unless the improvement is both large enough and significant."""
    policy = baseline.promotion_policy
    improved_names = []
    for name, metric in baseline.metrics.items():
        if name not in candidate_metrics:
            continue
        improvement = metric.gain(candidate_metrics[name].baseline_value)
        if meets_threshold(-improvement, metric.tolerance):
            return f"{name} got worse"
        min_improvement = max(policy.min_improvement_relative * abs(metric.baseline_value), metric.tolerance)
        if meets_threshold(improvement, min_improvement):
            improved_names.append(name)

    min_percent = format_percent(policy.min_improvement_relative)
    if not improved_names:
        return f"No metric improved by {min_percent} or more"
    if policy.require_all_metrics_improve and len(improved_names) < len(baseline.metrics):
        return f"Not every metric improved by {min_percent} or more"

    p_value = _compute_improvement_p_value(baseline, candidate_metrics, improved_names)
    if p_value > 1 - policy.required_confidence + FLOAT_TOLERANCE:
        return (
            f"The improvement could be chance: confidence {format_percent(1 - p_value)}, "
            f"and `required_confidence` is {format_percent(policy.required_confidence)}"
        )
    return None


def _compute_improvement_p_value(
    baseline: TaskBaseline, candidate_metrics: MetricsByName, metric_names: Sequence[str]
) -> float:
    pairs_by_metric = {name: [_build_reversed_pair(baseline, candidate_metrics, name)] for name in metric_names}
    test = PermutationTest(pairs_by_metric, [RegressionScope.TASK])
    if baseline.promotion_policy.require_all_metrics_improve:
        # An intersection-union test needs no adjustment.
        return max(test.pair_results[name][0].p_value for name in metric_names)
    return min(test.compute_adjusted_p_value(name, RegressionScope.TASK) for name in metric_names)


def _build_reversed_pair(baseline: TaskBaseline, candidate_metrics: MetricsByName, metric_name: str) -> SamplePair:
    """Swap baseline and candidate, so that the test for a regression tests for an improvement."""
    promoted_baseline = baseline.model_copy(update={"metrics": dict(baseline.metrics), "previous_versions": []})
    promoted_baseline.replace_values(candidate_metrics)
    pass_rate = candidate_metrics.get(PASS_RATE)
    is_binary = pass_rate is not None and pass_rate.baseline_value == candidate_metrics[metric_name].baseline_value
    builder = SampleBuilder()
    original_sample = builder.build_sample(baseline, metric_name, is_binary)
    return builder.build_pair(promoted_baseline, metric_name, original_sample, EffectThreshold())

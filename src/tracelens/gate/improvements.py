"""Raises the reference level after a confirmed improvement. Import this module on use, because it imports NumPy.

Over many saves of an unchanged agent, some run is significantly better by chance. As the reference level, it would
cause false blocks (the winner's curse). So a run becomes the reference level only if chance is ruled out at a far
stricter level, or if it is the independent run after one that was significantly better.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import sqrt

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.baselines.samples import SampleBuilder
from tracelens.core.metrics import BUILT_IN_METRICS, LATENCY, MEAN_SCORE, PASS_RATE
from tracelens.gate.alpha_spending import divide_alpha
from tracelens.gate.drift import build_suite_test
from tracelens.gate.policy import GatePolicy
from tracelens.statistics.permutation_test import RegressionScope
from tracelens.statistics.samples import Sample, SamplePair, meets_threshold

# A normal variable exceeds this once in 30,000 draws.
_CONCLUSIVE_Z_SCORE = 4
# The smallest improvement, as a fraction, of a metric such as latency that has no limit.
_DEFAULT_MIN_IMPROVEMENT = 0.25


@dataclass(frozen=True)
class _Improvement:
    """The change of one metric from the reference level to the baselines, as pairs in which it is a decrease."""

    metric_name: str
    pairs: Sequence[SamplePair]
    threshold: float

    @property
    def effect_size(self) -> float:
        return sum(pair.effect_size for pair in self.pairs)

    def is_significant(self, alpha: float, min_z_score: float = 0) -> bool:
        standard_error = sqrt(sum(pair.effect_variance for pair in self.pairs))
        if not meets_threshold(self.effect_size, max(self.threshold, min_z_score * standard_error)):
            return False
        test = build_suite_test({self.metric_name: self.pairs})
        return test.compute_adjusted_p_value(self.metric_name, RegressionScope.SUITE) <= alpha


def find_improved_metrics(baselines: Collection[TaskBaseline], policy: GatePolicy) -> set[str]:
    """Return the metrics in which `baselines` are significantly better than their reference level."""
    alpha = divide_alpha(policy.alpha, has_drift_test=True).drift
    improvements = _measure_improvements(baselines, policy)
    return {improvement.metric_name for improvement in improvements if improvement.is_significant(alpha)}


def raise_reference_levels(
    baselines: Collection[TaskBaseline], policy: GatePolicy, previously_improved_names: Collection[str]
) -> list[str]:
    """Make the newly saved `baselines` the reference level of each metric that improved, and return those metrics.

    `previously_improved_names` is the result of `find_improved_metrics` for the baselines that these replaced.
    """
    raised_names = []
    for improvement in _measure_improvements(baselines, policy):
        is_exact = policy.deterministic and improvement.metric_name != LATENCY
        if is_exact or improvement.metric_name in previously_improved_names:
            is_confirmed = improvement.effect_size > 0
        else:
            is_confirmed = improvement.is_significant(policy.alpha, _CONCLUSIVE_Z_SCORE)
        if is_confirmed:
            raised_names.append(improvement.metric_name)
    for baseline in baselines:
        baseline.reference = {name: level for name, level in baseline.reference.items() if name not in raised_names}
    return raised_names


def _measure_improvements(baselines: Collection[TaskBaseline], policy: GatePolicy) -> list[_Improvement]:
    # A grader's metric has a known direction only if it has a limit.
    directed_names = {*BUILT_IN_METRICS, *policy.max_increase, *policy.max_decrease}
    metric_names = {name for baseline in baselines for name in baseline.reference} & directed_names
    builder = SampleBuilder()
    pairs_by_metric: dict[str, list[SamplePair]] = defaultdict(list)
    thresholds: dict[str, float] = defaultdict(float)
    for baseline in baselines:
        reference_baseline = baseline.build_reference_baseline()
        for name in metric_names.intersection(baseline.metrics):
            metric = reference_baseline.metrics[name]
            current, reference = (_build_sample(builder, side, name, policy) for side in (baseline, reference_baseline))
            pairs_by_metric[name].append(SamplePair(current, reference))
            thresholds[name] += _get_threshold(metric, policy)
    return [_Improvement(name, pairs_by_metric[name], thresholds[name]) for name in sorted(pairs_by_metric)]


def _build_sample(builder: SampleBuilder, baseline: TaskBaseline, metric_name: str, policy: GatePolicy) -> Sample:
    """Return the sample of the metric, inverted if lower is better."""
    sample = builder.build_sample(baseline, metric_name, is_candidate_binary=False)
    if metric_name in policy.max_increase or not baseline.metrics[metric_name].higher_is_better:
        return sample.invert_direction(sample.is_rate and metric_name in (PASS_RATE, MEAN_SCORE))
    return sample


def _get_threshold(metric: MetricBaseline, policy: GatePolicy) -> float:
    name = metric.metric_name
    if name in (PASS_RATE, MEAN_SCORE):
        return policy.get_effect_threshold(metric).to_absolute(metric.baseline_value)
    limit = policy.max_increase.get(name, policy.max_decrease.get(name, _DEFAULT_MIN_IMPROVEMENT))
    # The decrease that an increase by `limit` would undo.
    return abs(metric.baseline_value) * limit / (1 + limit)

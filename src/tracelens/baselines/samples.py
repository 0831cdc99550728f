"""Converts stored baseline metrics into samples for the permutation test."""

from collections import defaultdict
from dataclasses import replace
from math import sqrt

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.core.metrics import PASS_RATE
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.samples import EffectThreshold, Sample, SamplePair

# With binary scores, a mean score within this distance of the pass rate is treated as a rate too.
_MAX_PASS_RATE_DISTANCE = 0.1
_INTEGER_TOLERANCE = 1e-6


class SampleBuilder:
    """Use one instance for all tasks of a suite: it carries the rounding error of each pass count to the next task."""

    def __init__(self) -> None:
        self._rounding_errors: dict[str, float] = defaultdict(float)

    def build_pair(
        self, baseline: TaskBaseline, metric_name: str, candidate: Sample, threshold: EffectThreshold
    ) -> SamplePair:
        """Pair a metric of `baseline` with `candidate`, inverting both samples if lower is better."""
        metric = baseline.metrics[metric_name]
        baseline_sample = self.build_sample(baseline, metric_name, candidate.is_rate)
        if metric.higher_is_better:
            return SamplePair(baseline_sample, candidate, threshold)
        as_rate = baseline_sample.is_rate and candidate.is_rate
        # Inversion changes the mean that a relative threshold refers to.
        absolute_threshold = EffectThreshold(relative=None, absolute=threshold.to_absolute(metric.baseline_value))
        return SamplePair(
            baseline_sample.invert_direction(as_rate), candidate.invert_direction(as_rate), absolute_threshold
        )

    def build_sample(self, baseline: TaskBaseline, metric_name: str, is_candidate_binary: bool) -> Sample:
        """Return the metric's stored rounds if they are valid, and its summary statistics otherwise."""
        metric = baseline.metrics[metric_name]
        if sample := _build_sample_from_rounds(metric):
            return sample
        size = max(metric.sample_size, 1)
        if not _is_rate(baseline, metric_name, is_candidate_binary):
            return Sample(metric.baseline_value, metric.std_deviation**2, size)
        sample = Sample.from_counts(self._round_pass_count(metric_name, metric.baseline_value * size), size)
        return sample if is_candidate_binary else replace(sample, mean=metric.baseline_value)

    def _round_pass_count(self, metric_name: str, exact_count: float) -> int:
        # Rounding 0.6 passes in 1 trial up for every task would bias the baseline, and look like a suite regression.
        pass_count = round(exact_count)
        if abs(exact_count - pass_count) >= _INTEGER_TOLERANCE:
            pass_count = round(exact_count + self._rounding_errors[metric_name])
        self._rounding_errors[metric_name] += exact_count - pass_count
        return pass_count


def _build_sample_from_rounds(metric: MetricBaseline) -> Sample | None:
    """Return None if `metric` has no rounds, or if a manual edit made its value or size disagree with them."""
    if not metric.rounds or metric.rounds.count(None) == len(metric.rounds):
        return None
    sample = Sample.from_rounds(tuple(metric.rounds))
    is_consistent = sample.size == metric.sample_size and abs(sample.mean - metric.baseline_value) <= FLOAT_TOLERANCE
    return sample if is_consistent else None


def _is_rate(baseline: TaskBaseline, metric_name: str, is_candidate_binary: bool) -> bool:
    """Return whether the metric is a proportion, inferring that if the baseline does not set `is_rate`."""
    metric = baseline.metrics[metric_name]
    if metric_name == PASS_RATE:
        return True
    if metric.is_rate is not None:
        return metric.is_rate
    mean = metric.baseline_value
    if not is_candidate_binary or not 0 <= mean <= 1:
        return False
    if pass_rate := baseline.metrics.get(PASS_RATE):
        return abs(pass_rate.baseline_value - mean) <= _MAX_PASS_RATE_DISTANCE + FLOAT_TOLERANCE
    bernoulli_std = sqrt(mean * (1 - mean))
    return metric.std_deviation == 0 or metric.std_deviation >= bernoulli_std / 2

"""Detects samples whose rounds may be copies of one observation, as those of an agent that caches its responses are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.permutation_test import PairsByMetric
from tracelens.statistics.samples import Sample, SamplePair

# Summary statistics may be estimates that were written by hand, so their variance must contradict the candidate's
# identical rounds strongly: independent trials would be identical with at most this probability.
_MAX_SUMMARY_REPEAT_PROBABILITY = 0.001
# The assumed probability that all trials of a task have the same score, if its scores vary and are not binary.
_SCORE_REPEAT_PROBABILITY = 0.5


@dataclass(frozen=True)
class IdenticalRounds:
    """Which samples count as one observation."""

    in_baseline: bool
    in_candidate: bool

    def collapse_pair(self, pair: SamplePair) -> SamplePair:
        baseline = _collapse_sample(pair.baseline) if self.in_baseline else pair.baseline
        candidate = _collapse_sample(pair.candidate) if self.in_candidate else pair.candidate
        return replace(pair, baseline=baseline, candidate=candidate)


def find_identical_rounds(
    pairs_by_metric: PairsByMetric, planned_run_count: int | None = None
) -> IdenticalRounds | None:
    """Return which samples repeat one round, or None if the rounds of both count as independent.

    Every reliable agent has identical rounds, so they also count as independent if nothing suggests that a result
    could have differed by chance. A single task is exempt, because its total failure is identical in every round too.
    `planned_run_count` is for an adaptive run, in which the candidates may not have all their trials yet.
    """
    if all(len(pairs) < 2 for pairs in pairs_by_metric.values()):
        return None
    if any(_varies_mainly_between_runs(pairs) for pairs in pairs_by_metric.values()):
        return IdenticalRounds(in_baseline=True, in_candidate=True)
    all_pairs = [pair for pairs in pairs_by_metric.values() for pair in pairs]
    in_baseline = _has_identical_rounds([pair.baseline for pair in all_pairs])
    in_candidate = _has_identical_rounds([pair.candidate for pair in all_pairs])
    if not in_baseline and not in_candidate:
        return None
    run_count = planned_run_count or max(pair.candidate.size for pair in all_pairs)
    if not any(_may_be_nondeterministic(pairs, run_count) for pairs in pairs_by_metric.values()):
        return None
    return IdenticalRounds(in_baseline, in_candidate)


def _has_identical_rounds(samples: Sequence[Sample]) -> bool:
    return not any(sample.variance for sample in samples) and any(sample.size > 1 for sample in samples)


def _varies_mainly_between_runs(pairs: Sequence[SamplePair]) -> bool:
    """Return whether more tasks improved from one constant value to another than varied within either run.

    That identifies a cache that has a few misses or errors, after which not all rounds are identical.
    """
    varying_count = 0
    improved_count = 0
    for pair in pairs:
        baseline = pair.baseline
        if baseline.variance or pair.candidate.variance:
            varying_count += 1
        elif baseline.size > 1 and (baseline.rounds or baseline.is_rate) and pair.effect_size < -FLOAT_TOLERANCE:
            improved_count += 1
    return 0 < varying_count < improved_count


def _may_be_nondeterministic(pairs: Sequence[SamplePair], run_count: int) -> bool:
    """Return whether a baseline failed or varied, or a task improved."""
    repeat_probabilities = []
    for pair in pairs:
        baseline = pair.baseline
        if not baseline.rounds and baseline.variance:
            repeat_probabilities.append(_compute_repeat_probability(baseline, run_count))
            continue
        has_failure = baseline.is_rate and baseline.mean < 1
        has_improved = bool(baseline.rounds) and pair.effect_size < -FLOAT_TOLERANCE
        if has_failure or has_improved or baseline.variance:
            return True
    return prod(repeat_probabilities) <= _MAX_SUMMARY_REPEAT_PROBABILITY


def _compute_repeat_probability(baseline: Sample, trial_count: int) -> float:
    """Return the probability that `trial_count` independent trials from the distribution of `baseline` are equal."""
    if baseline.is_rate:
        return baseline.mean**trial_count + (1 - baseline.mean) ** trial_count
    return _SCORE_REPEAT_PROBABILITY if trial_count > 1 else 1.0


def _collapse_sample(sample: Sample) -> Sample:
    is_rate = sample.is_rate and not sample.variance
    return Sample(sample.mean, 0.0, 1, is_rate, (sample.mean,) if sample.rounds else None)

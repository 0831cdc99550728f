"""Decides which significant slices are the cause of a regression. That affects the report, and never the status.

A slice is also significant if it contains one broken task, if it overlaps a regressed slice, or if the whole suite
regressed. Each of those explanations is ruled out by a z-test.
"""

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tracelens.gate.adjusted_tests import SignificanceTest
from tracelens.statistics.samples import meets_threshold
from tracelens.statistics.student_t import FloatArray


class _Totals(NamedTuple):
    effect_size: float
    variance: float
    threshold: float
    baseline_mean: float

    def has_regression(self, critical_z_score: float) -> bool:
        return meets_threshold(self.effect_size, max(self.threshold, critical_z_score * sqrt(max(self.variance, 0))))

    def has_larger_regression(self, other: _Totals, critical_z_score: float) -> bool:
        """Return whether the effect size, relative to the baseline, is significantly larger than that of `other`."""
        ratio = self.baseline_mean / other.baseline_mean if other.baseline_mean > 0 else 0.0
        standard_error = sqrt(max(self.variance + ratio**2 * other.variance, 0))
        return self.effect_size - ratio * other.effect_size > critical_z_score * standard_error


def find_regressed_slices(
    test: SignificanceTest, metric_name: str, regressed_task_ids: Collection[str], alpha: float
) -> list[str]:
    """Return the significant slices that neither `regressed_task_ids`, another slice nor the suite explains."""
    significant_names = test.find_significant_slices(metric_name)
    if not significant_names:
        return []
    family = test.families[metric_name]
    slices = test.slices[metric_name]
    terms = np.array([(m.effect_size, m.pair.effect_variance, m.threshold, m.baseline_mean) for m in family.values()])
    is_regressed_task = [task_id in regressed_task_ids for task_id, _ in family]
    critical_z_score = NormalDist().inv_cdf(1 - alpha)
    adjusted_critical_z_score = NormalDist().inv_cdf(1 - alpha / len(slices))
    has_suite_regression = test.has_suite_regression(metric_name)

    names = []
    attributed_indexes: set[int] = set()
    unattributed_sums = terms.sum(axis=0)
    for name in significant_names:
        indexes = [index for index in slices[name] if index not in attributed_indexes]
        other_indexes = [index for index in indexes if not is_regressed_task[index]]
        is_mostly_regressed = 2 * (len(indexes) - len(other_indexes)) > len(slices[name])
        if not is_mostly_regressed and not _Totals(*_sum_rows(terms, other_indexes)).has_regression(critical_z_score):
            continue
        slice_sums = _sum_rows(terms, indexes)
        inside, outside = _Totals(*slice_sums), _Totals(*(unattributed_sums - slice_sums))
        # That the other tasks are not significant by themselves does not show that they decreased less.
        may_be_suite_wide = has_suite_regression or outside.has_regression(critical_z_score)
        if not may_be_suite_wide or inside.has_larger_regression(outside, adjusted_critical_z_score):
            names.append(name)
            attributed_indexes.update(indexes)
            unattributed_sums -= slice_sums
    return names


def _sum_rows(terms: FloatArray, indexes: Sequence[int]) -> FloatArray:
    sums: FloatArray = terms[list(indexes)].sum(axis=0)
    return sums

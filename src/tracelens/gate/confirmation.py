"""The test of a task that an adaptive run repeats beyond its number of runs.

The first round selects the hypotheses: each metric of each task whose first trial was not the best possible. The test
uses only the later trials, so the selection does not affect its null distribution, and the Bonferroni correction need
only cover the selected hypotheses. Each is tested at a few sample sizes, which do not depend on those trials either.
So the false positive rate is at most the confirmation's share of alpha, whichever tasks are repeated and for how long.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.run_metrics import RunMetrics
from tracelens.gate.policy import GatePolicy
from tracelens.gate.significance import MetricKey
from tracelens.gate.task_comparison import (
    BaselinesByTask,
    TaskComparator,
    get_comparable_metrics,
    match_baseline_scoring,
)
from tracelens.statistics.exact_tests import compute_fisher_p_value, count_successes

# The planned sample sizes, as multiples of the smallest at which a total failure is significant. The larger ones are
# for a baseline with failures, and for a task that still passes sometimes.
_SAMPLE_SIZE_MULTIPLES = (1, 2, 4, 8)

CALLS_PER_CONFIRMATION_TRIAL = 2
"""Each follows a control trial."""


@dataclass(frozen=True, order=True)
class ConfirmationForecast:
    trial_count: int
    """The further trials after which the task is confirmed, if it keeps its observed success rate."""
    has_success: bool


@dataclass(frozen=True)
class _ConfirmationSample:
    """The trials of one metric after the task's first, as successes and failures."""

    metric_name: str
    baseline_count: int
    baseline_size: int
    successes: list[bool]
    planned_sizes: list[int]

    def compute_p_value(self, size: int) -> float:
        """Return the p-value of the first `size` trials. Those that have not run succeed at the observed rate."""
        success_count = sum(self.successes[:size])
        if (missing_count := size - len(self.successes)) > 0:
            success_count += round(missing_count * success_count / len(self.successes))
        return compute_fisher_p_value(self.baseline_count, self.baseline_size, success_count, size)


class ConfirmationTest:
    """Tests single tasks among `tested_task_ids` at the family-wise level `alpha`, after the first round."""

    def __init__(
        self,
        run_metrics: RunMetrics,
        baselines: BaselinesByTask,
        policy: GatePolicy,
        tested_task_ids: Sequence[str],
        alpha: float,
    ) -> None:
        self._run_metrics = run_metrics
        self._baselines = baselines
        self._policy = policy
        self._tested_task_ids = tested_task_ids
        self._alpha = alpha
        self._run_count = policy.adaptive_runs or 1

    def find_regressions(self) -> dict[MetricKey, float]:
        """Return the p-value of each confirmed regression, adjusted for comparison with the policy's `alpha`."""
        return {key: p_value for task_id in self._tested_task_ids for key, p_value in self.test_task(task_id).items()}

    def test_task(self, task_id: str) -> dict[MetricKey, float]:
        """Return the entries of `find_regressions` for one task."""
        if len(self._run_metrics.tasks[task_id].kinds) <= self._run_count:
            return {}
        regressions = {}
        for sample in self._build_samples(task_id):
            sizes = [size for size in sample.planned_sizes if size <= len(sample.successes)]
            p_value = min(map(sample.compute_p_value, sizes), default=1.0)
            if p_value <= self._test_alpha:
                regressions[task_id, sample.metric_name] = self._policy.alpha * p_value / self._test_alpha
        return regressions

    def forecast_task(self, task_id: str) -> ConfirmationForecast | None:
        """Return None if no planned sample size is likely to confirm the task."""
        forecasts = (
            ConfirmationForecast(size - len(sample.successes), any(sample.successes))
            for sample in self._build_samples(task_id)
            for size in sample.planned_sizes
            if size > len(sample.successes) and sample.compute_p_value(size) <= self._test_alpha
        )
        return min(forecasts, default=None)

    @cached_property
    def _test_alpha(self) -> float:
        """The significance level of one hypothesis at one sample size."""
        hypothesis_count = sum(len(self._select_metrics(task_id)) for task_id in self._tested_task_ids)
        return _correct_alpha(self._alpha, hypothesis_count)

    def _select_metrics(self, task_id: str) -> list[str]:
        """Return the metrics whose first trial was not the best possible, or was excluded."""
        baseline = self._baselines[task_id]
        rounds_by_metric = match_baseline_scoring(self._run_metrics.tasks[task_id], baseline).metrics
        first_values = {name: next(iter(rounds), None) for name, rounds in rounds_by_metric.items()}
        metric_names = [
            name
            for name in get_comparable_metrics(baseline, rounds_by_metric)
            if first_values[name] != float(baseline.metrics[name].higher_is_better)
        ]
        is_score_duplicate = PASS_RATE in metric_names and first_values[MEAN_SCORE] == first_values[PASS_RATE]
        return [PASS_RATE] if is_score_duplicate else metric_names

    def _build_samples(self, task_id: str) -> Iterator[_ConfirmationSample]:
        """Yield the sample of each selected metric whose effect size meets its threshold."""
        baseline = self._baselines[task_id]
        task = match_baseline_scoring(self._run_metrics.tasks[task_id], baseline)
        later_rounds = {name: task.metrics[name][1:] for name in self._select_metrics(task_id)}
        if all(value is None for value in task.passes[1:]):
            return
        comparison = TaskComparator(self._policy).compare_task(baseline, later_rounds, task.decision_spec)
        budget = self._run_count * len(self._run_metrics.tasks)
        for metric_name, metric in comparison.metrics.items():
            if metric.exceeds_threshold and (counts := count_successes(metric.pair)):
                baseline_count, successes = counts
                baseline_size = metric.pair.baseline.size
                sizes = _plan_sample_sizes(baseline_size, self._test_alpha, self._run_count, budget)
                yield _ConfirmationSample(metric_name, baseline_count, baseline_size, successes, sizes)


def can_confirm(baseline_size: int, task_count: int, run_count: int, alpha: float) -> bool:
    """Return whether the budget after one round of `task_count` tasks could confirm the total failure of one."""
    max_extra_count = (task_count - 1) * (run_count - 1) // CALLS_PER_CONFIRMATION_TRIAL
    max_size = run_count - 1 + max_extra_count
    return bool(_plan_sample_sizes(baseline_size, _correct_alpha(alpha, hypothesis_count=1), run_count, max_size))


def _correct_alpha(alpha: float, hypothesis_count: int) -> float:
    return alpha / (max(hypothesis_count, 1) * len(_SAMPLE_SIZE_MULTIPLES))


def _plan_sample_sizes(baseline_size: int, test_alpha: float, min_size: int, max_size: int) -> list[int]:
    def is_significant(size: int) -> bool:
        return comb(baseline_size + size, size) >= 1 / test_alpha

    first_size = bisect_left(range(max_size + 1), True, lo=min_size, key=is_significant)
    return [first_size * multiple for multiple in _SAMPLE_SIZE_MULTIPLES if first_size * multiple <= max_size]

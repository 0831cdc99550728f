"""The running evidence for a regression in the tasks' metrics, which tells an adaptive run when to stop."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import e, inf, log, sqrt
from operator import add, sub
from statistics import NormalDist

import numpy as np

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.run_metrics import TaskMetrics, drop_missing_values
from tracelens.gate.task_comparison import MetricComparison, TaskComparison
from tracelens.statistics.likelihood_ratios import PARTIAL_EFFECT, LikelihoodRatios, PassRateModel, ScoreModel
from tracelens.statistics.power import compute_minimum_detectable_effect
from tracelens.statistics.samples import Sample, SamplePair

# The alternative hypotheses are the regressions that a full run would detect with this power.
FULL_RUN_POWER = 0.95
# An alternative is rejected when its Bayes factor falls to this. By Ville's inequality, that happens to a true
# alternative with at most this probability, however often the Bayes factor is evaluated.
_FUTILITY_BOUND = 0.075
# A task is flagged, and repeated, while its likelihood ratio for a partial regression is above this.
_FLAGGING_RATIO = 5.0
_MAX_GROUP_FRACTION = 0.99
_MIN_RATIO = 1e-30

_UNINFORMATIVE_RATIOS = LikelihoodRatios(log_suite_regression=0.0, partial_regression=1.0, total_regression=1.0)

TaskIdsBySlice = Mapping[str, Sequence[str]]


class SequentialEvidence:
    """The running Bayes factors of a regression. `tasks` supply baselines and thresholds; their trials are not read."""

    def __init__(
        self, tasks: Sequence[TaskComparison], task_ids_by_slice: TaskIdsBySlice, max_run_count: int, alpha: float
    ) -> None:
        self._metrics_by_task = {task.task_id: task.metrics for task in tasks}
        self._max_run_count = max_run_count
        # The Bayes factor that corresponds to a p-value of `alpha` (the bound of Sellke, Bayarri and Berger).
        self._evidence_bound = -1 / (e * alpha * log(alpha))
        self._outlier_task_ids: set[str] = set()
        """The complete tasks that the final analysis may find significant, whatever their likelihood ratios are."""

        pairs_by_metric: dict[str, dict[str, SamplePair]] = defaultdict(dict)
        for task in tasks:
            for metric_name, metric in task.metrics.items():
                pairs_by_metric[metric_name][task.task_id] = metric.pair
        rate_pairs = list(pairs_by_metric.get(PASS_RATE, {}).values())
        self.suite_effect = _compute_suite_effect(rate_pairs, max_run_count, alpha)
        self._rate_model = PassRateModel([pair.baseline for pair in rate_pairs], self.suite_effect)
        z_score = NormalDist().inv_cdf(1 - alpha / 2) + NormalDist().inv_cdf(FULL_RUN_POWER)
        self._score_models = {
            metric_name: ScoreModel([pair.baseline for pair in pairs.values()], max_run_count, z_score)
            for metric_name, pairs in pairs_by_metric.items()
        }
        self._bayes_factors = {
            metric_name: _BayesFactors(list(pairs.values()), self.suite_effect)
            for metric_name, pairs in pairs_by_metric.items()
        }
        self._slice_factors = {
            metric_name: _SliceFactors(pairs, task_ids_by_slice, max_run_count, alpha)
            for metric_name, pairs in pairs_by_metric.items()
            if task_ids_by_slice and metric_name in (PASS_RATE, MEAN_SCORE)
        }
        for task in tasks:
            self._initialize_task(task)

    def is_inconclusive(self, ignored_task_id: str | None = None) -> bool:
        """Return whether a regression that needs all rounds is still plausible, apart from one in `ignored_task_id`."""
        if len(self._outlier_task_ids) > (ignored_task_id in self._outlier_task_ids):
            return True
        if any(factors.has_probable_regression() for factors in self._slice_factors.values()):
            return True
        return any(
            factors.is_inconclusive(self._evidence_bound, ignored_task_id) for factors in self._bayes_factors.values()
        )

    def is_suite_inconclusive(self, ignored_task_id: str | None = None) -> bool:
        """Return whether a regression that all tasks share is still plausible."""
        return any(factors.is_suite_inconclusive(ignored_task_id) for factors in self._bayes_factors.values())

    def find_inconclusive_slice(
        self, can_sample: Callable[[str], bool], running_task_ids: Sequence[str] = ()
    ) -> list[str]:
        """Return the tasks that `can_sample` in the slice that most needs trials, or none if no slice needs any.

        The trials of `running_task_ids` are assumed to pass, so that no more trials start than the evidence requires.
        """
        for factors in self._slice_factors.values():
            if task_ids := factors.find_inconclusive_slice(can_sample, running_task_ids):
                return task_ids
        return []

    def update_task(self, task_id: str, task: TaskMetrics) -> bool:
        """Replace the evidence of `task_id` with all trials of `task`. Return whether to flag it for repeats."""
        metrics = self._metrics_by_task[task_id]
        values = {
            name: _orient_values(metric, drop_missing_values(task.get_rounds(name))) for name, metric in metrics.items()
        }
        self._outlier_task_ids.discard(task_id)
        is_flagged = self._update_factors(task_id, values)
        # A task with a baseline pass rate of 1 is repeated until it passes, whatever its likelihood ratios are.
        if PASS_RATE not in metrics or metrics[PASS_RATE].pair.baseline.mean < 1 or 1 in values[PASS_RATE]:
            return is_flagged
        if len(task.kinds) >= self._max_run_count:
            self._outlier_task_ids.add(task_id)
        return True

    def _initialize_task(self, task: TaskComparison) -> None:
        """Until the first trial finishes, impute an optimistic one: a pass if the baseline has any, or its mean."""
        baselines = {name: metric.pair.baseline for name, metric in task.metrics.items()}
        values = {
            name: [float(baseline.mean > 0) if baseline.is_rate else baseline.mean]
            for name, baseline in baselines.items()
        }
        self._update_factors(task.task_id, values)

    def _update_factors(self, task_id: str, values_by_metric: Mapping[str, list[float]]) -> bool:
        metrics = self._metrics_by_task[task_id]
        rate_baseline = metrics[PASS_RATE].pair.baseline if PASS_RATE in metrics else None
        passes = values_by_metric.get(PASS_RATE)
        is_task_flagged = False
        for metric_name, values in values_by_metric.items():
            baseline = metrics[metric_name].pair.baseline
            if not values:
                ratios = _UNINFORMATIVE_RATIOS
                is_flagged = False
            elif rate_baseline and values == passes and baseline.is_rate and baseline.mean == rate_baseline.mean:
                ratios, is_flagged = self._evaluate_passes(rate_baseline, values)
            else:
                ratios, is_flagged = self._evaluate_scores(task_id, metric_name, values)
            self._bayes_factors[metric_name].update_task(task_id, ratios)
            if metric_name in self._slice_factors:
                self._slice_factors[metric_name].update_task(task_id, ratios)
            is_task_flagged |= is_flagged
        return is_task_flagged

    def _evaluate_passes(self, baseline: Sample, passes: list[float]) -> tuple[LikelihoodRatios, bool]:
        """Return the likelihood ratios of `passes`, and whether they flag the task."""
        ratios = self._rate_model.compute_ratios(baseline, passes.count(1), len(passes))
        is_flagged = ratios.partial_regression > _FLAGGING_RATIO
        if 1 not in passes:
            # Also flag a task that would be evidence by itself if all its remaining runs failed.
            worst_case_ratios = self._rate_model.compute_ratios(baseline, 0, self._max_run_count)
            is_flagged |= worst_case_ratios.total_regression > self._evidence_bound * len(self._metrics_by_task)
        return ratios, is_flagged

    def _evaluate_scores(self, task_id: str, metric_name: str, scores: list[float]) -> tuple[LikelihoodRatios, bool]:
        """Return the likelihood ratios of `scores`, and whether they flag the task."""
        metric = self._metrics_by_task[task_id][metric_name]
        model = self._score_models[metric_name]
        baseline = metric.pair.baseline
        candidate = Sample.from_rounds(tuple(scores))
        ratios = model.compute_ratios(baseline, candidate, metric.threshold)
        # The ratios are capped, but the permutation test uses the effect size, and may find this one significant.
        is_complete = candidate.size >= self._max_run_count
        if is_complete and model.is_large_regression(baseline, candidate, metric.threshold):
            self._outlier_task_ids.add(task_id)
        return ratios, max(ratios.partial_regression, ratios.total_regression) > _FLAGGING_RATIO


class TaskSums:
    """Several sums over tasks, in which one task's terms can be replaced in constant time."""

    def __init__(self, term_count: int) -> None:
        self.totals: Sequence[float] = (0.0,) * term_count
        self._terms_by_task: dict[str, Sequence[float]] = {}

    def replace_terms(self, task_id: str, terms: Sequence[float]) -> None:
        self.totals = tuple(map(add, self.omit_task(task_id), terms, strict=True))
        self._terms_by_task[task_id] = terms

    def omit_task(self, task_id: str | None) -> Sequence[float]:
        """Return the totals without the terms of `task_id`."""
        if task_id not in self._terms_by_task:
            return self.totals
        return tuple(map(sub, self.totals, self._terms_by_task[task_id], strict=True))


class _BayesFactors:
    """One metric's log Bayes factors, for a regression in the suite, in a group, in one task and in a few tasks."""

    def __init__(self, pairs: Sequence[SamplePair], suite_effect: float) -> None:
        self._can_regress = any(pair.baseline.mean for pair in pairs)
        # The prior probability that a task is affected. A group whose pass rates halve has the suite's total effect.
        self._group_prior = min(2 * suite_effect, _MAX_GROUP_FRACTION)
        self._single_task_prior = 1 / (len(pairs) + 1)
        self._sparse_prior = 1 / (sqrt(len(pairs)) + 1)
        self._log_factors = TaskSums(term_count=4)

    def update_task(self, task_id: str, ratios: LikelihoodRatios) -> None:
        mixture_ratio = (ratios.partial_regression + ratios.total_regression) / 2
        terms = (
            ratios.log_suite_regression,
            log(1 + self._group_prior * (ratios.partial_regression - 1)),
            log(1 + self._single_task_prior * (mixture_ratio - 1)),
            log(1 + self._sparse_prior * (ratios.partial_regression - 1)),
        )
        self._log_factors.replace_terms(task_id, terms)

    def is_inconclusive(self, evidence_bound: float, ignored_task_id: str | None) -> bool:
        """Return whether a wide regression is above the futility bound, or a narrow one has support.

        A few tasks need only be more likely than no change. One task, which repeats examine, needs `evidence_bound`.
        """
        log_factors = self._log_factors.omit_task(ignored_task_id)
        log_suite_factor, log_group_factor, log_single_task_factor, log_sparse_factor = log_factors
        if self._can_regress and max(log_suite_factor, log_group_factor) > log(_FUTILITY_BOUND):
            return True
        return log_sparse_factor > 0 or log_single_task_factor > log(evidence_bound)

    def is_suite_inconclusive(self, ignored_task_id: str | None) -> bool:
        return self._can_regress and self._log_factors.omit_task(ignored_task_id)[0] > log(_FUTILITY_BOUND)


class _SliceFactors:
    """One metric's log Bayes factor for a regression in each slice.

    The alternative is the partial regression of all the slice's tasks or, if a full run could not detect that, their
    total regression. A slice in which neither is detectable is omitted.
    """

    def __init__(
        self, pairs: Mapping[str, SamplePair], task_ids_by_slice: TaskIdsBySlice, run_count: int, alpha: float
    ) -> None:
        critical_z_score = NormalDist().inv_cdf(1 - alpha / 2 / len(task_ids_by_slice))
        self._task_ids: list[list[str]] = []
        self._memberships: dict[str, list[tuple[int, bool]]] = defaultdict(list)
        """For each task, the index of each of its slices, and whether that slice's alternative is partial."""
        for all_task_ids in task_ids_by_slice.values():
            task_ids = [task_id for task_id in all_task_ids if task_id in pairs]
            baselines = [pairs[task_id].baseline for task_id in task_ids]
            if len(task_ids) < 2 or _compute_z_score(baselines, 1.0, run_count) < critical_z_score:
                continue
            is_partial = _compute_z_score(baselines, PARTIAL_EFFECT, run_count) >= critical_z_score
            for task_id in task_ids:
                self._memberships[task_id].append((len(self._task_ids), is_partial))
            self._task_ids.append(task_ids)
        self._log_ratios_by_task: dict[str, tuple[float, float]] = {}
        self._log_factors = np.zeros(len(self._task_ids))
        self._is_exhausted = np.zeros(len(self._task_ids), dtype=bool)

    def update_task(self, task_id: str, ratios: LikelihoodRatios) -> None:
        log_partial_ratio = log(max(ratios.partial_regression, _MIN_RATIO))
        log_total_ratio = log(max(ratios.total_regression, _MIN_RATIO))
        previous_partial_ratio, previous_total_ratio = self._log_ratios_by_task.get(task_id, (0.0, 0.0))
        self._log_ratios_by_task[task_id] = log_partial_ratio, log_total_ratio
        for index, is_partial in self._memberships.get(task_id, ()):
            if is_partial:
                self._log_factors[index] += log_partial_ratio - previous_partial_ratio
            else:
                self._log_factors[index] += log_total_ratio - previous_total_ratio

    def has_probable_regression(self) -> bool:
        """Return whether the factor of one slice outweighs the number of slices in which it could have occurred."""
        return bool(self._task_ids) and bool(self._log_factors.max() > log(len(self._task_ids) / _FUTILITY_BOUND))

    def find_inconclusive_slice(self, can_sample: Callable[[str], bool], running_task_ids: Sequence[str]) -> list[str]:
        """If the mean of the factors is above the futility bound, return the tasks of the slice with the largest.

        The mean is the Bayes factor of a regression in one unknown slice. A slice with no task to sample is decided.
        """
        log_factors = np.minimum(self._log_factors, -log(_MIN_RATIO))
        for task_id in running_task_ids:
            for index, is_partial in self._memberships.get(task_id, ()):
                log_factors[index] += log(1 - PARTIAL_EFFECT if is_partial else _MIN_RATIO)
        factors = np.where(self._is_exhausted, 0.0, np.exp(log_factors))
        while factors.sum() > _FUTILITY_BOUND * len(factors):
            index = int(factors.argmax())
            if task_ids := list(filter(can_sample, self._task_ids[index])):
                return task_ids
            self._is_exhausted[index] = True
            factors[index] = 0.0
        return []


def _compute_z_score(baselines: Sequence[Sample], fraction: float, run_count: int) -> float:
    """Return the z-score that a full run expects if all pass rates decrease by `fraction`.

    It is infinite for other scores, whose alternatives are defined in standard deviations, and so are detectable.
    """
    if not all(baseline.is_rate for baseline in baselines):
        return inf
    variance = 0.0
    for baseline in baselines:
        pooled_rate = baseline.mean * (1 - fraction * run_count / (baseline.size + run_count))
        variance += pooled_rate * (1 - pooled_rate) * (1 / baseline.size + 1 / run_count)
    return fraction * sum(baseline.mean for baseline in baselines) / sqrt(variance) if variance else 0.0


def _orient_values(metric: MetricComparison, values: list[float]) -> list[float]:
    """Return `values` on the scale of the baseline in `metric.pair`, on which higher is better."""
    if metric.baseline.higher_is_better:
        return values
    offset = float(metric.pair.baseline.is_rate)
    return [offset - value for value in values]


def _compute_suite_effect(pairs: Sequence[SamplePair], run_count: int, alpha: float) -> float:
    """Return the minimum detectable effect on the pass rate of a full run, or 1 if there is none."""
    if not pairs:
        return 1.0
    null_pairs = [replace(pair, candidate=replace(pair.baseline, size=run_count)) for pair in pairs]
    return compute_minimum_detectable_effect(null_pairs, 0.0, alpha, FULL_RUN_POWER) or 1.0

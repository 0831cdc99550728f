"""Pairs each task's candidate trials with its baseline, and computes the effect sizes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.baselines.samples import SampleBuilder
from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE, get_metric_spec
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.gate.policy import GatePolicy
from tracelens.gate.verdict import TaskOutcome
from tracelens.statistics.samples import EffectThreshold, Observations, Sample, SamplePair, meets_threshold

BaselinesByTask = Mapping[str, TaskBaseline]


@dataclass(slots=True)
class MetricComparison:
    """One metric of one task. `effect_size` comes from the stored baseline value, and p-values from `pair`."""

    baseline: MetricBaseline
    pair: SamplePair
    candidate_mean: float
    trial_count: int
    """The candidate's gradable trials. `pair` has fewer if identical rounds count as one observation."""
    effect_size: float
    """Positive for a regression, whichever direction of the metric is better."""
    threshold: float
    within_noise_band: bool

    @property
    def baseline_mean(self) -> float:
        return self.baseline.baseline_value

    @property
    def exceeds_threshold(self) -> bool:
        return meets_threshold(self.effect_size, self.threshold)


@dataclass(slots=True)
class TaskComparison:
    baseline: TaskBaseline
    metrics: dict[str, MetricComparison]
    infra_diff: dict[str, Any]
    slices: tuple[str, ...] = ()
    task_metrics: TaskMetrics | None = None
    """The trials, for the metrics that are compared only in total."""

    @property
    def task_id(self) -> str:
        return self.baseline.task_id

    @property
    def primary_metric(self) -> MetricComparison:
        """The first metric, which is the pass rate if the baseline has one."""
        return next(iter(self.metrics.values()))

    @property
    def exceeds_threshold(self) -> bool:
        return any(metric.exceeds_threshold for metric in self.metrics.values())


class TaskComparator:
    """Use one instance for all tasks of a suite, as `SampleBuilder` requires."""

    def __init__(self, policy: GatePolicy) -> None:
        self._policy = policy
        self._sample_builder = SampleBuilder()

    def compare_task(
        self,
        baseline: TaskBaseline,
        rounds_by_metric: Mapping[str, Sequence[float | None]],
        decision_spec: DecisionSpec | None = None,
    ) -> TaskComparison:
        """Compare the candidate's `rounds_by_metric` and `decision_spec` with `baseline`."""
        infra_diff = {}
        if decision_spec and baseline.decision_spec:
            infra_diff = baseline.decision_spec.infra_diff(decision_spec)
        noise_band = self._policy.noise_band if infra_diff and not baseline.is_canary else 0.0
        metrics = {
            name: self._compare_metric(baseline, name, Sample.from_rounds(tuple(rounds_by_metric[name])), noise_band)
            for name in get_comparable_metrics(baseline, rounds_by_metric)
        }
        return TaskComparison(baseline, metrics, infra_diff)

    def _compare_metric(
        self, baseline: TaskBaseline, metric_name: str, candidate: Sample, noise_band: float
    ) -> MetricComparison:
        metric = baseline.metrics[metric_name]
        threshold = EffectThreshold() if baseline.is_canary else self._policy.get_effect_threshold(metric)
        if noise_band:
            threshold = replace(threshold, minimum=max(threshold.minimum, noise_band))
        effect_size = -metric.gain(candidate.mean)
        return MetricComparison(
            baseline=metric,
            pair=self._sample_builder.build_pair(baseline, metric_name, candidate, threshold),
            candidate_mean=candidate.mean,
            trial_count=candidate.size,
            effect_size=effect_size,
            threshold=threshold.to_absolute(metric.baseline_value),
            within_noise_band=noise_band > 0 and not meets_threshold(abs(effect_size), noise_band),
        )


def compare_tasks(run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> list[TaskComparison]:
    """Return the comparison of each task that is not skipped, in order of task id."""
    comparator = TaskComparator(policy)
    comparisons = []
    for task_id, task in sorted(run_metrics.tasks.items()):
        if get_skip_reason(baselines.get(task_id), task) is not None:
            continue
        baseline = baselines[task_id]
        rounds_by_metric: dict[str, Sequence[float | None]] = dict(match_baseline_scoring(task, baseline).metrics)
        if thresholded_metrics := get_thresholded_metrics(baseline):
            baseline = baseline.model_copy(update={"metrics": baseline.metrics | thresholded_metrics})
            rounds_by_metric |= {
                name: rounds for name in thresholded_metrics if (rounds := _get_gradable_values(task, name))
            }
        comparison = comparator.compare_task(baseline, rounds_by_metric, task.decision_spec)
        comparison.slices = task.slices
        comparison.task_metrics = task
        comparisons.append(comparison)
    return comparisons


def pair_values(tasks: Iterable[tuple[TaskBaseline, TaskMetrics]], metric_name: str) -> list[SamplePair]:
    """Return the samples of one of `TaskMetrics.values`, for the `tasks` that have it on both sides."""
    sample_builder = SampleBuilder()
    pairs = []
    for baseline, task in tasks:
        if metric_name in baseline.metrics and (rounds := _get_gradable_values(task, metric_name)):
            baseline_sample = sample_builder.build_sample(baseline, metric_name, is_candidate_binary=False)
            pairs.append(SamplePair(baseline_sample, Sample.from_rounds(rounds)))
    return pairs


def get_thresholded_metrics(baseline: TaskBaseline) -> dict[str, MetricBaseline]:
    """Return the other metrics that are tested like the score, because their baseline sets a threshold.

    Every metric of a hand-written canary baseline is a threshold. Less of a resource is better, whatever is stored.
    """
    metrics = {}
    for name, metric in baseline.metrics.items():
        if name in (PASS_RATE, MEAN_SCORE):
            continue
        if has_own_threshold(metric) or (baseline.is_canary and not baseline.is_saved):
            is_resource = get_metric_spec(name).is_resource
            metrics[name] = metric.model_copy(update={"higher_is_better": False}) if is_resource else metric
    return metrics


def has_own_threshold(metric: MetricBaseline) -> bool:
    return metric.regression_threshold_absolute is not None or metric.regression_threshold_relative is not None


def group_indexes_by_slice(tasks: Sequence[TaskComparison]) -> dict[str, list[int]]:
    indexes_by_slice = defaultdict(list)
    for index, task in enumerate(tasks):
        for slice_name in task.slices:
            indexes_by_slice[slice_name].append(index)
    return indexes_by_slice


def _get_gradable_values(task: TaskMetrics, metric_name: str) -> Observations | None:
    """Return the rounds of one of `task.values` without the excluded trials, or None if none has a value."""
    rounds = task.values.get(metric_name)
    if rounds and None in task.passes:
        rounds = [None if passed is None else value for passed, value in zip(task.passes, rounds, strict=True)]
    return tuple(rounds) if rounds and rounds.count(None) < len(rounds) else None


def match_baseline_scoring(task: TaskMetrics, baseline: TaskBaseline) -> TaskMetrics:
    """Return `task` as it is compared. A `baseline` that does not name its graders may include advisory ones."""
    return task.include_advisory_scores() if baseline.graders is None else task


def uses_significance_test(baseline: TaskBaseline | None, task: TaskMetrics) -> bool:
    """Return whether `task` has a comparable `baseline` that is not a canary baseline."""
    if baseline is None or baseline.is_canary or not get_comparable_metrics(baseline, task.metrics):
        return False
    return get_preflight_skip_reason(baseline, task) is None


def get_skip_reason(baseline: TaskBaseline | None, task: TaskMetrics) -> TaskOutcome | None:
    """Return why `task` cannot be compared with `baseline`, or None if it can."""
    if outcome := get_preflight_skip_reason(baseline, task):
        return outcome
    if not task.gradable_count:
        return TaskOutcome.NO_GRADABLE_TRIALS
    if baseline is None or get_comparable_metrics(baseline, task.metrics):
        return None
    names = [name for name in get_thresholded_metrics(baseline) if _get_gradable_values(task, name)]
    return None if get_comparable_metrics(baseline, names) else TaskOutcome.NO_COMPARABLE_METRICS


def get_preflight_skip_reason(baseline: TaskBaseline | None, task: TaskMetrics) -> TaskOutcome | None:
    """Return the skip reason that does not depend on the results of any trial, or None if there is none."""
    if baseline is None:
        return TaskOutcome.NO_BASELINE
    if baseline.task_hash != task.task_hash and baseline.identity.differs_from(task.identity):
        return TaskOutcome.TASK_CONTENT_CHANGED
    if get_comparable_metrics(baseline, task.metrics) or get_thresholded_metrics(baseline):
        return None
    return TaskOutcome.NO_COMPARABLE_METRICS


def get_comparable_metrics(baseline: TaskBaseline, metric_names: Iterable[str]) -> list[str]:
    metrics = baseline.metrics
    return [name for name in metric_names if name in metrics and (metrics[name].sample_size or baseline.is_canary)]

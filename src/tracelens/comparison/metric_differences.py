"""The change of every metric that two runs share. These are listed beside the verdict, and do not affect it."""

from collections import defaultdict
from collections.abc import Sequence

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE, MetricUnit, get_metric_spec
from tracelens.core.record import Record
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.statistics.descriptive import compute_mean, compute_non_null_mean
from tracelens.statistics.intervals import bootstrap_ci
from tracelens.support.formatting import format_count, format_list

_MAX_BOOTSTRAP_COUNT = 2000


class MetricDifference(Record):
    """The means per trial over `task_count` tasks. `raw_delta` and its interval are candidate minus baseline."""

    metric: str
    unit: MetricUnit
    task_count: int
    baseline: float
    candidate: float
    raw_delta: float
    ci_lower: float
    ci_upper: float


def compute_metric_differences(
    baseline: RunMetrics,
    candidate: RunMetrics,
    task_ids: Sequence[str],
    excluded_name: str,
    confidence: float,
    bootstrap_count: int,
    seed: int,
) -> list[MetricDifference]:
    """Return the difference of each metric but `excluded_name`, over those of `task_ids` that have it in both runs."""
    differences = []
    for name in (PASS_RATE, MEAN_SCORE, *baseline.list_value_names()):
        mean_pairs = [] if name == excluded_name else _list_mean_pairs(baseline, candidate, task_ids, name)
        if not mean_pairs:
            continue
        deltas = [candidate_mean - baseline_mean for baseline_mean, candidate_mean in mean_pairs]
        delta, ci_lower, ci_upper = bootstrap_ci(
            deltas, confidence, min(bootstrap_count, _MAX_BOOTSTRAP_COUNT), seed=seed
        )
        baseline_means, candidate_means = zip(*mean_pairs, strict=True)
        differences.append(
            MetricDifference(
                metric=name,
                unit=get_metric_spec(name).unit,
                task_count=len(mean_pairs),
                baseline=compute_mean(baseline_means),
                candidate=compute_mean(candidate_means),
                raw_delta=delta,
                ci_lower=ci_lower,
                ci_upper=ci_upper,
            )
        )
    return differences


def describe_missing_metrics(baseline: RunMetrics, candidate: RunMetrics, task_ids: Sequence[str]) -> list[str]:
    """Return a note for each run that lacks a metric in some of `task_ids` for which the other run has it."""
    notes = []
    for role, run, other_run in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
        names_by_task_count = defaultdict(list)
        for name in other_run.list_value_names():
            if task_count := sum(_lacks_metric(run.tasks[key], other_run.tasks[key], name) for key in task_ids):
                names_by_task_count[task_count].append(name)
        notes += [
            f"The {role} has no {format_list(names)} for {task_count:,} of {format_count(len(task_ids), 'task')}, "
            "so those values are not compared."
            for task_count, names in names_by_task_count.items()
        ]
    return notes


def _lacks_metric(task: TaskMetrics, other_task: TaskMetrics, metric_name: str) -> bool:
    return metric_name in other_task.values and metric_name not in task.values


def _list_mean_pairs(
    baseline: RunMetrics, candidate: RunMetrics, task_ids: Sequence[str], metric_name: str
) -> list[tuple[float, float]]:
    mean_pairs = []
    for task_id in task_ids:
        baseline_mean = compute_non_null_mean(baseline.tasks[task_id].get_rounds(metric_name))
        candidate_mean = compute_non_null_mean(candidate.tasks[task_id].get_rounds(metric_name))
        if baseline_mean is not None and candidate_mean is not None:
            mean_pairs.append((baseline_mean, candidate_mean))
    return mean_pairs

"""The ranking of a matrix's variants, as matrix.json stores it."""

from collections.abc import Collection, Mapping
from math import comb
from typing import NamedTuple

from tracelens.core.metrics import COST, LATENCY, TOKENS
from tracelens.core.run_metrics import drop_missing_values
from tracelens.gate.verdict import StoredRecord
from tracelens.results.models import ReportData
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.statistics.paired_interval import compute_paired_interval
from tracelens.support.formatting import format_percent

_ALPHA = 0.05


class RankedVariant(StoredRecord):
    """A variant's means per trial. Every variant is measured on the same tasks, and each task has the same weight."""

    name: str
    value: float
    """The mean of the ranking's metric."""
    delta: float
    """`value` minus that of the first variant."""
    delta_interval: tuple[float, float] | None
    """None for the first variant, and if there are too few tasks for an interval."""
    cost: float | None
    tokens: float | None
    latency: float | None
    is_pareto_optimal: bool | None = None
    """Whether no other variant has both a value at least as high and a cost at least as low. None without a cost."""
    excluded_trials: int
    agent_errors: int
    """The trials in which the agent raised or timed out, which count as failures."""
    unpriced_models: list[str]

    @property
    def is_established_worse(self) -> bool:
        return self.delta_interval is not None and self.delta_interval[1] < -FLOAT_TOLERANCE


class MatrixResults(StoredRecord):
    format_version: int = 1
    metric: str
    task_count: int
    """The tasks that every ranked variant has a graded trial of."""
    omitted_task_count: int
    total_trials: int
    variants: list[RankedVariant]
    """The best first."""
    unranked: dict[str, str]
    """Why each of the other variants has no rank, by name."""

    @property
    def exit_code(self) -> int:
        return 2 if self.unranked else 0


class VariantRun(NamedTuple):
    results: ReportData
    agent_error_count: int


def rank_variants(runs_by_name: Mapping[str, VariantRun], metric: str, max_error_rate: float) -> MatrixResults:
    """Rank the variants by `metric`, except those with no graded trial or over `max_error_rate` of them excluded."""
    results_by_name = {name: run.results for name, run in runs_by_name.items()}
    unranked = {name: reason for name, run in runs_by_name.items() if (reason := _check_errors(run, max_error_rate))}
    task_means = {name: _get_task_means(results_by_name[name], metric) for name in results_by_name.keys() - unranked}
    task_ids = sorted(set.intersection(*map(set, task_means.values()))) if task_means else []
    if not task_ids:
        unranked |= dict.fromkeys(task_means, "no task has a graded trial in every variant")
    names = [name for name in results_by_name if name not in unranked]
    values = {name: [task_means[name][task_id] for task_id in task_ids] for name in names}
    variants = [_summarize_variant(name, runs_by_name[name], values[name], set(task_ids)) for name in names]
    variants.sort(key=lambda variant: (-round(variant.value, 9), variant.cost is None, variant.cost))
    for variant in variants[1:]:
        differences = [value - best for value, best in zip(values[variant.name], values[variants[0].name], strict=True)]
        variant.delta = compute_mean(differences)
        # The first variant is chosen from the data, so the correction covers every pair that could have been shown.
        if interval := compute_paired_interval(differences, _ALPHA / comb(len(variants), 2)):
            variant.delta_interval = (max(interval[0], -1.0), min(interval[1], 1.0))
    _mark_pareto_optimal(variants)
    return MatrixResults(
        metric=metric,
        task_count=len(task_ids),
        omitted_task_count=max(results.total_tasks for results in results_by_name.values()) - len(task_ids),
        total_trials=sum(results.total_trials for results in results_by_name.values()),
        variants=variants,
        unranked=unranked,
    )


def _check_errors(run: VariantRun, max_error_rate: float) -> str | None:
    results = run.results
    error_rate = results.excluded_count / results.total_trials
    if error_rate < 1 and error_rate <= max_error_rate + FLOAT_TOLERANCE:
        if run.agent_error_count < results.total_trials - results.excluded_count:
            return None
        message = next(filter(None, (summary.problem for summary in results.task_summaries)), "")
        return f"the agent raised or timed out in every trial, such as: {message}"
    message = next(filter(None, (summary.exclusion_message for summary in results.task_summaries)), "")
    return f"{format_percent(error_rate)} of its trials ended in an infrastructure or grader error, such as: {message}"


def _get_task_means(results: ReportData, metric: str) -> dict[str, float]:
    return {
        summary.task_id: compute_mean(values)
        for summary in results.task_summaries
        if (values := drop_missing_values(summary.rounds.get(metric, ())))
    }


def _summarize_variant(name: str, run: VariantRun, values: list[float], task_ids: Collection[str]) -> RankedVariant:
    results = run.results

    def compute_resource_mean(metric: str) -> float | None:
        """Return None unless every task has a value, since a mean of other tasks cannot be compared."""
        means = [mean for task_id, mean in _get_task_means(results, metric).items() if task_id in task_ids]
        return compute_mean(means) if len(means) == len(task_ids) else None

    return RankedVariant(
        name=name,
        value=compute_mean(values),
        delta=0.0,
        delta_interval=None,
        cost=None if results.unpriced_models else compute_resource_mean(COST),
        tokens=compute_resource_mean(TOKENS),
        latency=compute_resource_mean(LATENCY),
        excluded_trials=results.excluded_count,
        agent_errors=run.agent_error_count,
        unpriced_models=results.unpriced_models,
    )


def _mark_pareto_optimal(ranked_variants: list[RankedVariant]) -> None:
    cheapest = None
    for variant in ranked_variants:
        if variant.cost is None:
            continue
        point = (variant.cost, variant.value)
        variant.is_pareto_optimal = cheapest is None or variant.cost < cheapest[0] or point == cheapest
        if variant.is_pareto_optimal:
            cheapest = point

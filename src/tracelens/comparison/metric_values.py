"""Reads the metric values of a saved run, in one pass over its trials."""

from collections.abc import Collection
from dataclasses import dataclass

from tracelens.core.metrics import BUILT_IN_METRICS, COST, MetricSpec, extract_grader_metrics
from tracelens.core.provenance import RunProvenance
from tracelens.core.record import Record
from tracelens.core.run_metrics import RoundValues, RunMetrics, drop_missing_values
from tracelens.core.saved_run import RecordedRun, reject_shard
from tracelens.core.trial import GRADABLE, TrialKind
from tracelens.llm.step_pricing import apply_baseline_prices
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import format_list

_EXCLUSION_REASONS = {TrialKind.INFRA: "infra_error", TrialKind.GRADER: "grader_error", TrialKind.NOT_RUN: "not_run"}
_NO_VALUE = "no_value"
_MAX_LISTED_METRICS = 12


class ComparedRun(Record):
    label: str
    run_id: str | None
    trials_total: int
    trials_gradable: int
    excluded: dict[str, int]
    tasks_with_values: int


@dataclass(frozen=True)
class RunValues:
    summary: ComparedRun
    provenance: RunProvenance | None
    run_metrics: RunMetrics
    common_metrics: RunMetrics
    """`run_metrics` without the trials that an adaptive run added for single tasks."""
    rounds_by_task: dict[str, RoundValues]
    """The compared metric's values of each task that has any, in order of run index."""

    def get_warnings(self) -> list[str]:
        summary = self.summary
        warnings = []
        if self.provenance and self.provenance.planned_more_than(summary.trials_total):
            warnings.append(f"{summary.label} is a run that did not finish.")
        exclusions = [f"{count:,} {reason.replace('_', ' ')}" for reason, count in summary.excluded.items() if count]
        if exclusions:
            warnings.append(f"Trials of {summary.label} excluded: {', '.join(exclusions)}")
        if self.run_metrics.unpriced_models:
            warnings.append(_describe_unpriced_models(self.run_metrics, summary.label))
        return warnings


def read_run_values(run: RecordedRun, spec: MetricSpec, label: str, baseline: RunValues | None = None) -> RunValues:
    """Return the values in `run`, with costs at the prices of `baseline`. `label` names the run in messages."""
    reject_shard(run, label)
    provenance = run.provenance
    common_metrics = run_metrics = _read_trials(run, spec, label, baseline)
    if provenance and provenance.adaptive_runs:
        common_metrics = run_metrics.select_common_rounds(provenance.adaptive_runs)

    rounds_by_task = {}
    exclusion_counts = dict.fromkeys([*_EXCLUSION_REASONS.values(), _NO_VALUE], 0)
    for task_id, task in common_metrics.tasks.items():
        rounds = task.get_rounds(spec.key)
        for run_index, kind in task.kinds.items():
            if rounds[run_index] is None:
                exclusion_counts[_EXCLUSION_REASONS.get(kind, _NO_VALUE)] += 1
        if drop_missing_values(rounds):
            rounds_by_task[task_id] = [rounds[run_index] for run_index in sorted(task.kinds)]
    if spec.is_resource and not rounds_by_task:
        has_unpriced_models = spec.name == COST and run_metrics.unpriced_models
        fix = _describe_unpriced_models(run_metrics, label) if has_unpriced_models else spec.requirement
        raise InputError(f"No trial of {label} has a value for {spec.name}. {fix}")

    kind_counts = run_metrics.count_trial_kinds()
    summary = ComparedRun(
        label=label,
        run_id=provenance.run_id if provenance else None,
        trials_total=kind_counts.total(),
        trials_gradable=sum(kind_counts[kind] for kind in GRADABLE),
        excluded=exclusion_counts,
        tasks_with_values=len(rounds_by_task),
    )
    return RunValues(summary, provenance, run_metrics, common_metrics, rounds_by_task)


def _read_trials(run: RecordedRun, spec: MetricSpec, label: str, baseline: RunValues | None) -> RunMetrics:
    measurement = run.provenance.measurement if run.provenance else None
    if measurement:
        measurement.recover_content_hashes(run.tasks)
    run_metrics = RunMetrics.from_provenance(run.provenance)
    run_metrics.select_grader_metrics(measurement.graders if measurement else (), [spec.name])
    baseline_tasks = baseline.run_metrics.tasks if baseline else {}
    grader_ids: set[str] = set()
    grader_metric_names: set[str] = set()
    for trial in run.trials:
        kind = run_metrics.add_trial(trial)
        task = run_metrics.tasks[trial.task_id]
        if baseline_task := baseline_tasks.get(trial.task_id):
            apply_baseline_prices(task, trial, baseline_task.prices)
        if spec.name not in BUILT_IN_METRICS:
            grader_metric_names.update(extract_grader_metrics(trial))
        if spec.grader_id:
            grader_ids.update(outcome.grader_id for outcome in trial.outcomes)
            if kind in GRADABLE and (value := spec.extract_value(trial)) is not None:
                task.record_values(task.last_run_index, {spec.key: value})
    _validate_names(spec, grader_ids, grader_metric_names, label)
    return run_metrics


def _validate_names(
    spec: MetricSpec, grader_ids: Collection[str], grader_metric_names: Collection[str], label: str
) -> None:
    """Raise `InputError` if the run called `label` has no such grader or metric."""
    if grader_ids and spec.grader_id not in grader_ids:
        raise InputError(f"{label} has no grader {spec.grader_id!r}. It has {format_list(sorted(grader_ids))}.")
    metric_names = [*BUILT_IN_METRICS, *sorted(grader_metric_names)]
    if spec.name not in metric_names:
        hint = suggest_closest(spec.name, metric_names) or f" It has {format_list(metric_names, _MAX_LISTED_METRICS)}."
        raise InputError(f"{label} has no metric {spec.name!r}.{hint}")


def _describe_unpriced_models(run_metrics: RunMetrics, label: str) -> str:
    models = format_list(sorted(run_metrics.unpriced_models))
    return (
        f"{label} has calls to {models} without a cost. `tracelens regrade` adds it, from `prices` or the price list."
    )

"""Aggregation of a run's trials into `ReportData`.

`summarize_run` computes the counts and rates from `RunMetrics`. `DetailCollector` receives each trial, and adds what
`RunMetrics` does not retain: summaries by grader and tag, latency percentiles and example trials.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from math import ceil

from tracelens.baselines.records import TaskBaseline
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE, sort_metric_names
from tracelens.core.provenance import RunProvenance
from tracelens.core.run_metrics import RunMetrics, TaskMetrics, drop_missing_values
from tracelens.core.task import Task
from tracelens.core.trial import GRADABLE, Trial, TrialKind
from tracelens.results.examples import ExampleSelector, TrialSpool
from tracelens.results.models import (
    GroupSummary,
    LatencySummary,
    MetricAvailability,
    MetricSummary,
    Rates,
    ReportData,
    SliceSummary,
    TaskSummary,
)
from tracelens.results.trial_details import get_grader_group
from tracelens.statistics.descriptive import compute_mean, compute_non_null_mean, compute_std
from tracelens.statistics.pass_k import compute_all_pass_probability, pass_at_k

K_VALUES = (1, 3, 5)
CONSISTENCY_K_VALUES = (2, 3, 5)

type _ScoresByGrader = dict[str, list[tuple[int, float]]]
"""The run index and the score of each outcome, by grader id."""


def summarize_run(
    metrics: RunMetrics,
    provenance: RunProvenance | None,
    k_values: Sequence[int] = K_VALUES,
    consistency_k_values: Sequence[int] = CONSISTENCY_K_VALUES,
    fully_sampled_task_ids: Collection[str] = (),
) -> ReportData:
    """Return a run's counts and rates, without a verdict.

    A task's counts and rates cover all of its trials. Adaptive sampling repeats the tasks that fail, so after an
    adaptive run the suite's rates cover only the rounds common to all tasks, as does `TaskSummary.common_rounds`.
    A task in `fully_sampled_task_ids` was to run every round whatever its results, so it needs no such summary.
    """
    metrics = metrics.restore_actual_costs()
    adaptive_runs = provenance.adaptive_runs if provenance else None
    common_metrics = unbiased_metrics = metrics
    if adaptive_runs:
        common_metrics = metrics.select_common_rounds(adaptive_runs)
        unbiased_metrics = metrics.select_common_rounds(adaptive_runs, fully_sampled_task_ids)

    pass_at_k_names = {f"pass@{k}": k for k in k_values}
    reliability_names = {f"pass^{k}": k for k in consistency_k_values}
    summaries = _summarize_tasks(metrics, unbiased_metrics, pass_at_k_names, reliability_names)
    unbiased_summaries = [summary.unbiased for summary in summaries]
    mean_pass_at_k = _average_rates(pass_at_k_names, [summary.pass_at_k for summary in unbiased_summaries])
    mean_reliability = _average_rates(reliability_names, [summary.reliability for summary in unbiased_summaries])
    availability = _build_availability(
        pass_at_k_names | reliability_names, mean_pass_at_k | mean_reliability, unbiased_summaries
    )
    common_passes = common_metrics.pool_values(PASS_RATE)
    kind_counts = metrics.count_trial_kinds()
    trial_count = kind_counts.total()
    return ReportData(
        total_trials=trial_count,
        total_tasks=len(summaries),
        gradable_trials=kind_counts[TrialKind.PASSED] + kind_counts[TrialKind.AGENT],
        overall_sample_size=len(common_passes),
        overall_pass_rate=compute_non_null_mean(common_passes),
        overall_mean_score=compute_non_null_mean(common_metrics.pool_values(MEAN_SCORE)),
        infra_error_count=kind_counts[TrialKind.INFRA],
        infra_error_rate=kind_counts[TrialKind.INFRA] / (trial_count or 1),
        grader_error_count=kind_counts[TrialKind.GRADER],
        grader_error_rate=kind_counts[TrialKind.GRADER] / (trial_count or 1),
        total_input_tokens=metrics.input_tokens,
        total_output_tokens=metrics.output_tokens,
        pass_at_k=mean_pass_at_k,
        reliability=mean_reliability,
        metric_availability=availability,
        availability_recorded=True,
        call_budget=adaptive_runs and adaptive_runs * len(summaries),
        task_summaries=summaries,
        unpriced_models=sorted(metrics.unpriced_models),
        slices=_summarize_slices(unbiased_metrics),
        metrics=_summarize_metrics(common_metrics, len(common_passes)),
        provenance=provenance,
    )


def _summarize_tasks(
    metrics: RunMetrics,
    unbiased_metrics: RunMetrics,
    pass_at_k_names: Mapping[str, int],
    reliability_names: Mapping[str, int],
) -> list[TaskSummary]:
    @cache  # a large suite has few distinct pairs of counts
    def compute_rates(trial_count: int, pass_count: int) -> tuple[Rates, Rates]:
        return (
            {name: pass_at_k(trial_count, pass_count, k) for name, k in pass_at_k_names.items()},
            {name: compute_all_pass_probability(trial_count, pass_count, k) for name, k in reliability_names.items()},
        )

    def summarize_task(task_id: str, task: TaskMetrics) -> TaskSummary:
        passes = drop_missing_values(task.passes)
        scores = drop_missing_values(task.scores)
        pass_at_k_rates, reliability_rates = compute_rates(len(passes), passes.count(1))
        return TaskSummary(
            task_id=task_id,
            num_trials=len(task.kinds),
            gradable_trials=len(passes),
            pass_rate=compute_mean(passes) if passes else None,
            mean_score=compute_mean(scores) if scores else None,
            std_score=compute_std(scores) if scores else None,
            pass_at_k=pass_at_k_rates,
            reliability=reliability_rates,
            task_hash=task.task_hash,
            rounds=task.metrics | task.values,
            prices=task.prices,
        )

    summaries = []
    for task_id, task in sorted(metrics.tasks.items()):
        summary = summarize_task(task_id, task)
        unbiased_task = unbiased_metrics.tasks[task_id]
        if len(unbiased_task.kinds) < len(task.kinds):
            summary.common_rounds = summarize_task(task_id, unbiased_task)
        summaries.append(summary)
    return summaries


def _summarize_metrics(metrics: RunMetrics, trial_count: int) -> dict[str, MetricSummary]:
    summaries = {}
    for name in metrics.list_value_names():
        if values := metrics.pool_values(name):
            total = metrics.totals.get(name)
            summaries[name] = MetricSummary(
                mean=compute_mean(values),
                sample_size=len(values),
                unknown_count=trial_count - len(values),
                total=total and float(f"{total:.12g}"),  # independent of the order of the trials
            )
    return summaries


def _summarize_slices(metrics: RunMetrics) -> list[SliceSummary]:
    task_means = {
        task_id: {name: compute_non_null_mean(rounds) for name, rounds in (task.metrics | task.values).items()}
        for task_id, task in metrics.tasks.items()
        if task.slices
    }
    summaries = []
    for slice_name, task_ids in metrics.group_task_ids_by_slice().items():
        members = [task_means[task_id] for task_id in task_ids]
        means = {
            name: compute_non_null_mean(member.get(name) for member in members)
            for name in sort_metric_names(name for member in members for name in member)
        }
        summaries.append(
            SliceSummary(
                name=slice_name,
                task_count=len(task_ids),
                pass_rate=means.pop(PASS_RATE),
                mean_score=means.pop(MEAN_SCORE),
                metrics={name: mean for name, mean in means.items() if mean is not None},
            )
        )
    return summaries


def _average_rates(names: Iterable[str], task_rates: list[Rates]) -> Rates:
    return {name: compute_non_null_mean([rates[name] for rates in task_rates]) for name in names}


def _build_availability(
    k_by_name: Mapping[str, int], rates: Rates, summaries: list[TaskSummary]
) -> dict[str, MetricAvailability]:
    task_counts_by_sample_size = Counter(summary.gradable_trials or 0 for summary in summaries)
    availability = {}
    for name, k in k_by_name.items():
        is_available = rates[name] is not None
        availability[name] = MetricAvailability(
            name=name,
            value=rates[name],
            available=is_available,
            eligible_tasks=sum(count for sample_size, count in task_counts_by_sample_size.items() if sample_size >= k),
            total_tasks=len(summaries),
            required_runs=k,
            max_runs=max(task_counts_by_sample_size, default=0),
            reason=None if is_available else f"needs {k} gradable runs of a task",
        )
    return availability


@contextmanager
def open_trial_spool() -> Iterator[TrialSpool]:
    with tempfile.TemporaryFile() as file:
        try:
            yield TrialSpool(file)
        finally:
            with suppress(OSError):  # after a failed write, closing tries to flush the same bytes again
                file.close()


@dataclass(slots=True)
class _GraderOutcomes:
    passes: list[bool] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    error_count: int = 0


class DetailCollector:
    """Collects grader outcomes, latencies and example trials."""

    def __init__(self, spool: TrialSpool) -> None:
        self._example_selector = ExampleSelector(spool)
        self._outcomes_by_grader_and_round: dict[tuple[str, int], _GraderOutcomes] = defaultdict(_GraderOutcomes)
        self._scores_by_task_and_grader: dict[str, _ScoresByGrader] = defaultdict(lambda: defaultdict(list))
        self._deciding_grader_ids: set[str] = set()
        self._durations_ms: list[float] = []

    def add_trial(self, trial: Trial, kind: TrialKind, encoded_trial: bytes) -> None:
        for outcome in trial.outcomes:
            outcomes = self._outcomes_by_grader_and_round[outcome.grader_id, trial.run_index]
            if not outcome.advisory:
                self._deciding_grader_ids.add(outcome.grader_id)
            if outcome.grader_error:
                outcomes.error_count += 1
            else:
                outcomes.passes.append(outcome.passed)
                outcomes.scores.append(outcome.score)
        if trial.transcript and (duration_ms := trial.transcript.duration_ms) is not None:
            self._durations_ms.append(duration_ms)
        if kind in GRADABLE and len(trial.outcomes) > 1 and len(deciding_outcomes := trial.deciding_outcomes) > 1:
            for outcome in deciding_outcomes:
                self._scores_by_task_and_grader[trial.task_id][outcome.grader_id].append(
                    (trial.run_index, outcome.score)
                )
        self._example_selector.add_trial(trial, kind, encoded_trial)

    def populate_results(
        self, results: ReportData, tasks: Iterable[Task], baselines: Mapping[str, TaskBaseline] | None = None
    ) -> None:
        """Add the details to `results`. Set `results.gate` first, because it determines the examples."""
        tasks_by_id = {task.task_id: task for task in tasks}
        for summary in results.task_summaries:
            task = tasks_by_id.get(summary.task_id)
            if task and task.tags:
                summary.tags = task.tags
            if task and task.category:
                summary.category = task.category
            if scores_by_grader := self._scores_by_task_and_grader.get(summary.task_id):
                summary.grader_scores = _average_grader_scores(scores_by_grader, summary)
                if summary.common_rounds:
                    summary.common_rounds.grader_scores = _average_grader_scores(
                        scores_by_grader, summary.common_rounds
                    )
        results.graders = self._summarize_graders(results)
        results.tags = _summarize_tags(results.task_summaries)
        results.latency = _summarize_latency(self._durations_ms)
        baseline_scores = {task_id: baseline.grader_scores or {} for task_id, baseline in (baselines or {}).items()}
        self._example_selector.populate_results(results, tasks_by_id, baseline_scores)

    def _summarize_graders(self, results: ReportData) -> list[GroupSummary]:
        round_counts = (len(summary.unbiased.rounds[PASS_RATE]) for summary in results.task_summaries)
        common_round_count = min(round_counts, default=0)
        totals: dict[str, _GraderOutcomes] = defaultdict(_GraderOutcomes)
        deciding_groups = set(map(get_grader_group, self._deciding_grader_ids))
        for (grader_id, run_index), outcomes in self._outcomes_by_grader_and_round.items():
            group_totals = totals[get_grader_group(grader_id)]
            group_totals.error_count += outcomes.error_count
            if run_index < common_round_count or not results.stopped_early:
                group_totals.passes += outcomes.passes
                group_totals.scores += outcomes.scores
        return [
            GroupSummary(
                name=group,
                count=len(outcomes.passes),
                pass_rate=compute_non_null_mean(outcomes.passes),
                mean_score=compute_non_null_mean(outcomes.scores),
                errors=outcomes.error_count,
                advisory=group not in deciding_groups,
            )
            for group, outcomes in totals.items()
        ]


def _average_grader_scores(scores_by_grader: _ScoresByGrader, summary: TaskSummary) -> dict[str, float]:
    """Return each grader's mean over the rounds of `summary`."""
    round_count = len(summary.rounds[PASS_RATE])
    means = {
        grader_id: compute_non_null_mean(score for run_index, score in scores if run_index < round_count)
        for grader_id, scores in scores_by_grader.items()
    }
    return {grader_id: mean for grader_id, mean in means.items() if mean is not None}


def _summarize_tags(task_summaries: list[TaskSummary]) -> list[GroupSummary]:
    summaries_by_tag = defaultdict(list)
    for summary in task_summaries:
        for tag in set(summary.tags):
            summaries_by_tag[tag].append(summary.unbiased)
    return [
        GroupSummary(
            name=tag,
            count=len(summaries),
            pass_rate=compute_non_null_mean(summary.pass_rate for summary in summaries),
            mean_score=compute_non_null_mean(summary.mean_score for summary in summaries),
        )
        for tag, summaries in sorted(summaries_by_tag.items())
    ]


def _summarize_latency(durations_ms: list[float]) -> LatencySummary | None:
    """Return nearest-rank percentiles, or None if `durations_ms` is empty."""
    if not durations_ms:
        return None
    sorted_ms = sorted(durations_ms)
    return LatencySummary(
        p50_ms=sorted_ms[ceil(0.5 * len(sorted_ms)) - 1],
        p95_ms=sorted_ms[ceil(0.95 * len(sorted_ms)) - 1],
        max_ms=sorted_ms[-1],
    )

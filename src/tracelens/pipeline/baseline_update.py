"""Saves and promotes baselines from a run's results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf, isclose
from pathlib import Path

from tracelens.baselines.manager import BaselineManager
from tracelens.baselines.records import INITIAL_VERSION, SAVE_COMMAND, MetricBaseline, TaskBaseline
from tracelens.core.metrics import COST, LATENCY, MEAN_SCORE, PASS_RATE, get_metric_spec, sort_metric_names
from tracelens.core.record import get_current_time
from tracelens.core.run_metrics import RoundValues, drop_missing_values
from tracelens.core.transcript import TokenPrices
from tracelens.gate.policy import GatePolicy
from tracelens.gate.task_comparison import has_own_threshold
from tracelens.pipeline.pruning import get_recorded_index
from tracelens.pipeline.save_checks import SaveCheck
from tracelens.results.models import ReportData, TaskSummary
from tracelens.statistics.descriptive import compute_mean, compute_variance
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list, format_percent

_TASK_SELECTION_REASON = "accepted with --task-id"
_SIGNIFICANT_DIGITS = 3
# Within `FLOAT_TOLERANCE` of the mean of the rounds, so that the two count as consistent.
_MEAN_DECIMALS = 10
# Latency differs in every run. Without a limit on it, a change within either tolerance does not rewrite an entry.
_LATENCY_RELATIVE_TOLERANCE = 0.25
_LATENCY_TOLERANCE_MS = 100
_PRICE_RATIO_TOLERANCE = 0.05


class BaselineUpdater:
    """Updates `manager` in memory for `task_ids`, by default all tasks of `results`. The caller saves `manager`.

    `policy` decides whether `results` are worse than the stored baselines. `eval_set_path` is the configured one.
    """

    def __init__(
        self,
        manager: BaselineManager,
        results: ReportData,
        task_ids: Sequence[str] | None = None,
        policy: GatePolicy | None = None,
        eval_set_path: Path | None = None,
    ) -> None:
        self.check = SaveCheck(results, manager.baselines, task_ids, policy)
        self.saved_task_ids: list[str] = []
        self.unchanged_task_ids: list[str] = []
        """The `saved_task_ids` whose baselines already had these results."""
        self.task_ids_by_dropped_metric: dict[str, list[str]] = defaultdict(list)
        self.improved_metric_names: list[str] = []
        """The metrics whose reference level was raised."""
        self._manager = manager
        self._results = results
        self._has_task_selection = bool(task_ids)
        self._membership = get_recorded_index(results, eval_set_path).build_membership(manager)
        self._decision_spec = results.provenance.candidate.decision_spec if results.provenance else None
        self._saved_at = get_current_time()

    def save_baselines(self, reason: str | None = None) -> None:
        """Raise `InputError` if a baseline would get worse, unless `reason` or a task selection accepts that."""
        summaries = self.check.select_savable_summaries()
        reason = self._require_decision(summaries, reason)
        self._link_missing_tasks()
        if reason or self._has_task_selection or not self._manager.baselines:
            for summary in summaries:
                self._save_baseline(summary, reason)
                self._manager.baselines[summary.task_id].reference = {}
        else:
            self._save_without_decision(summaries)

    def save_canaries(self, min_pass_rate: float | None, reason: str | None = None) -> None:
        """Store `min_pass_rate`, by default 1, as each task's canary baseline. `reason` is as for `save_baselines`.

        The observed pass rate is not used: below 1, half of all runs of an unchanged agent would fall under it.
        """
        threshold = 1.0 if min_pass_rate is None else min_pass_rate
        self._require_pass_rate(threshold)
        reason = self._require_decision(self.check.graded_summaries, reason, threshold)
        self._link_missing_tasks()
        for summary in self.check.graded_summaries:
            metric = MetricBaseline(metric_name=PASS_RATE, baseline_value=threshold, sample_size=summary.sample_size)
            baseline = self._store_baseline(summary, {PASS_RATE: metric}, reason)
            baseline.metrics = {PASS_RATE: metric}
            baseline.make_canary()

    def promote_baselines(self, force_reason: str | None = None) -> None:
        """Promote each baseline as its policy allows. `force_reason` overrides the policy, except a canary's."""
        self._link_missing_tasks()
        skip_reasons = self.check.skip_reasons
        limit_violation = None if force_reason else self.check.describe_limit_violation(self.check.graded_summaries)
        for summary in self.check.graded_summaries:
            baseline = self._manager.get_baseline(summary.task_id)
            if baseline is None:
                skip_reasons[summary.task_id] = "No baseline exists; use `baseline save`"
            elif self.check.is_edited(summary):
                skip_reasons[summary.task_id] = "The task's content changed; use `baseline save`"
            elif self.check.has_other_graders(summary):
                skip_reasons[summary.task_id] = "The deciding graders changed; use `baseline save --reason TEXT`"
            elif limit_violation:
                skip_reasons[summary.task_id] = f"Only --force promotes, as {limit_violation}"
            elif self.check.check_sample_size(summary):
                self._promote_baseline(baseline, summary, None if baseline.is_canary else force_reason)

    def _require_decision(
        self, summaries: Sequence[TaskSummary], reason: str | None, canary_threshold: float = 1
    ) -> str | None:
        """Return the reason to store with `summaries`. Raise `InputError` if they need one and there is none."""
        if reason or not summaries:
            return reason
        regression = self.check.describe_regression(summaries, canary_threshold)
        if regression is None:
            return None
        if self._has_task_selection:
            return _TASK_SELECTION_REASON
        raise InputError(
            f"No baseline was saved: {regression}. If that is intended, pass --reason TEXT, which is stored, "
            "or name the tasks with --task-id."
        )

    def _link_missing_tasks(self) -> None:
        """Record the eval set of older baselines, which only the tasks that were saved with them link to it."""
        if self._results.provenance and self._results.provenance.measurement.unselected_task_ids is not None:
            for task_id in self._membership.find_missing_task_ids():
                self._membership.add_task(task_id)

    def _require_pass_rate(self, threshold: float) -> None:
        failing_tasks = [
            f"{summary.task_id} ({format_percent(summary.pass_rate)})"
            for summary in self.check.graded_summaries
            if (summary.pass_rate or 0) < threshold
        ]
        if failing_tasks:
            raise InputError(
                f"A canary needs a pass rate of at least {format_percent(threshold)}, and these are below it: "
                f"{format_list(failing_tasks)}. Choose tasks with --task-id, or set a lower threshold with --floor."
            )

    def _save_without_decision(self, summaries: Sequence[TaskSummary]) -> None:
        """Save `summaries`, and move the reference level only for a confirmed improvement."""
        from tracelens.gate.improvements import find_improved_metrics, raise_reference_levels  # imports NumPy

        baselines = [baseline for summary in summaries if (baseline := self._manager.get_baseline(summary.task_id))]
        improved_names = find_improved_metrics(baselines, self.check.policy)
        for summary in summaries:
            self._save_baseline(summary, reason=None)
        # Saving the same results again is no independent run.
        if len(self.unchanged_task_ids) < len(baselines):
            self.improved_metric_names = raise_reference_levels(baselines, self.check.policy, improved_names)

    def _save_baseline(self, summary: TaskSummary, reason: str | None) -> None:
        baseline = self._manager.get_baseline(summary.task_id)
        if baseline and baseline.is_canary:  # it keeps its threshold
            baseline.replace_values({})
            self._record_update(baseline, summary, reason)
            return
        metrics = build_metric_baselines(summary)
        if baseline and self._is_unchanged(baseline, summary, metrics) and not (reason and baseline.reference):
            self._membership.add_task(summary.task_id)
            self.saved_task_ids.append(summary.task_id)
            self.unchanged_task_ids.append(summary.task_id)
        else:
            self._store_baseline(summary, metrics, reason)

    def _is_unchanged(
        self, baseline: TaskBaseline, summary: TaskSummary, metrics: Mapping[str, MetricBaseline]
    ) -> bool:
        """Return whether a save would change only the times and the commit of `baseline`."""
        if baseline.promotion_policy.max_age_days is not None or _find_dropped_metrics(baseline, metrics):
            return False
        has_same_configuration = (
            baseline.task_hash == summary.task_hash
            and baseline.content_hash == self._get_content_hash(summary)
            and baseline.graders == self.check.grader_hashes
            and baseline.model_hashes == self.check.model_hashes.get(summary.task_id)
            and baseline.fingerprint == (self._decision_spec.fingerprint if self._decision_spec else None)
            and baseline.grader_scores == summary.grader_scores
            and baseline.prices == summary.prices
        )
        return has_same_configuration and all(
            self._has_same_values(baseline.get_metric(name), metric) for name, metric in metrics.items()
        )

    def _has_same_values(self, stored: MetricBaseline | None, measured: MetricBaseline) -> bool:
        if stored is None:
            return False
        if measured.metric_name != LATENCY or LATENCY in self.check.policy.max_increase or has_own_threshold(stored):
            return stored.measurement == measured.measurement
        return isclose(
            stored.baseline_value,
            measured.baseline_value,
            rel_tol=_LATENCY_RELATIVE_TOLERANCE,
            abs_tol=_LATENCY_TOLERANCE_MS,
        )

    def _promote_baseline(self, baseline: TaskBaseline, summary: TaskSummary, force_reason: str | None) -> None:
        task_id = summary.task_id
        metrics = build_metric_baselines(summary)
        if force_reason:
            self._manager.force_promote(task_id, metrics, reason=force_reason, decision_spec=self._decision_spec)
        else:
            is_promoted, reason = self._manager.try_promote(task_id, metrics, decision_spec=self._decision_spec)
            if not is_promoted:
                self.check.skip_reasons[task_id] = reason
                return
        self._remove_incomparable_values(baseline, summary, metrics)
        self._record_update(baseline, summary, force_reason)

    def _store_baseline(
        self, summary: TaskSummary, metrics: dict[str, MetricBaseline], reason: str | None
    ) -> TaskBaseline:
        is_edited = summary.task_id in self._manager.baselines and self.check.is_edited(summary)
        baseline = self._manager.update_baseline(
            summary.task_id,
            metrics,
            decision_spec=self._decision_spec,
            task_hash=summary.task_hash if is_edited else None,
        )
        baseline.task_hash = summary.task_hash or baseline.task_hash
        baseline.content_hash = self._get_content_hash(summary) or baseline.content_hash
        if self._decision_spec is None:  # the previous spec did not produce these values
            baseline.decision_spec = None
            baseline.fingerprint = None
            baseline.fingerprint_short = None
        if baseline.version == INITIAL_VERSION:
            baseline.created_by = SAVE_COMMAND
        self._remove_incomparable_values(baseline, summary, metrics)
        self._record_update(baseline, summary, reason)
        return baseline

    def _get_content_hash(self, summary: TaskSummary) -> str | None:
        """Return None for a task with labels in older results, which have no content hashes."""
        content_hash = self.check.get_identity(summary).content_hash
        return content_hash or (None if summary.slice_names else summary.task_hash)

    def _remove_incomparable_values(
        self, baseline: TaskBaseline, summary: TaskSummary, metrics: Mapping[str, MetricBaseline]
    ) -> None:
        """Remove the metrics that the run lacks, and the reference levels that were measured differently."""
        for name in _find_dropped_metrics(baseline, metrics):
            del baseline.metrics[name]
            baseline.reference.pop(name, None)
            self.task_ids_by_dropped_metric[name].append(baseline.task_id)
        _convert_cost_reference(baseline, summary.prices)
        if self.check.has_incomparable_score(baseline):
            baseline.reference.pop(MEAN_SCORE, None)
        baseline.prices = dict(summary.prices) if COST in metrics else {}

    def _record_update(self, baseline: TaskBaseline, summary: TaskSummary, reason: str | None) -> None:
        baseline.grader_scores = None if baseline.is_canary else summary.grader_scores
        baseline.graders = self.check.grader_hashes
        baseline.model_hashes = self.check.model_hashes.get(baseline.task_id)
        baseline.git_commit = self._results.provenance.git_commit if self._results.provenance else None
        baseline.updated_at = self._saved_at
        if reason:
            baseline.accept_values(reason)
        self._membership.add_task(baseline.task_id)
        self.saved_task_ids.append(baseline.task_id)


def _convert_cost_reference(baseline: TaskBaseline, prices: Mapping[str, TokenPrices]) -> None:
    """Convert the reference level of the cost to `prices`, or remove it if the rates changed by different factors."""
    min_ratio, max_ratio = baseline.compute_price_ratios(prices)
    if COST not in baseline.reference or min_ratio == max_ratio == 1:
        return
    if 0 < max_ratio < inf and isclose(min_ratio, max_ratio, rel_tol=_PRICE_RATIO_TOLERANCE):
        baseline.reference[COST].scale_values(max_ratio)
    else:
        del baseline.reference[COST]


def build_metric_baselines(summary: TaskSummary) -> dict[str, MetricBaseline]:
    """Return a baseline, by metric name, for each metric of `summary` that has a value."""
    means_and_deviations = {PASS_RATE: (summary.pass_rate, 0.0), MEAN_SCORE: (summary.mean_score, summary.std_score)}
    metrics = {}
    for name, (mean, std_deviation) in means_and_deviations.items():
        if mean is not None:
            metrics[name] = MetricBaseline(
                metric_name=name,
                baseline_value=mean,
                std_deviation=std_deviation or 0.0,
                sample_size=summary.sample_size,
                rounds=summary.rounds.get(name),
            )
    for name in sort_metric_names(summary.rounds.keys() - means_and_deviations.keys()):
        if drop_missing_values(summary.rounds[name]):
            metrics[name] = _build_metric_from_rounds(name, summary.rounds[name])
    return metrics


def _build_metric_from_rounds(metric_name: str, rounds: RoundValues) -> MetricBaseline:
    if metric_name == LATENCY:
        rounds = [None if value is None else _round_significant_digits(value) for value in rounds]
    values = drop_missing_values(rounds)
    return MetricBaseline(
        metric_name=metric_name,
        baseline_value=round(compute_mean(values), _MEAN_DECIMALS),
        std_deviation=_round_significant_digits(compute_variance(values) ** 0.5),
        sample_size=len(values),
        higher_is_better=not get_metric_spec(metric_name).is_resource,
        rounds=rounds,
    )


def _round_significant_digits(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def _find_dropped_metrics(baseline: TaskBaseline, measured: Mapping[str, MetricBaseline]) -> list[str]:
    """Return the metrics that an earlier run measured, and that `measured` lacks. A hand-written one has no rounds."""
    return [name for name, metric in baseline.metrics.items() if metric.rounds and name not in measured]

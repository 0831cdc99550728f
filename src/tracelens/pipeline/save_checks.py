"""Decides which baselines a run may replace, and whether that needs an explicit decision. It changes nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import inf

from tracelens.baselines.records import TaskBaseline
from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE, get_metric_spec
from tracelens.core.run_metrics import RunMetrics, TaskMetrics, drop_missing_values
from tracelens.core.task_hashes import TaskIdentity
from tracelens.core.trial import TrialKind
from tracelens.gate.comparability import find_changed_models
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy, RegressionSeverity
from tracelens.gate.task_comparison import get_thresholded_metrics
from tracelens.gate.verdict import GateStatus, GateVerdict
from tracelens.reporting.metric_formatting import format_transition
from tracelens.results.models import ReportData, TaskSummary
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import escape_control_characters, format_list, format_percent

_MAX_NAMED_TASKS = 5
_MATERIAL_SEVERITIES = (RegressionSeverity.MODERATE, RegressionSeverity.SEVERE)


class SaveCheck:
    """The check of saving `task_ids`, by default all tasks of `results`, over `baselines`.

    `baseline save` and the hint that recommends it share it. It runs a significance test only as its last step, and
    only if a task decreased. The constructor raises `InputError` if no option would make `results` savable.
    """

    def __init__(
        self,
        results: ReportData,
        baselines: Mapping[str, TaskBaseline],
        task_ids: Sequence[str] | None = None,
        policy: GatePolicy | None = None,
    ) -> None:
        _require_graded_trial(results)
        self._results = results
        self._baselines = baselines
        self._measurement = results.provenance.measurement if results.provenance else None
        self.grader_hashes = self._measurement.grader_hashes if self._measurement else None
        self.model_hashes = self._measurement.model_hashes if self._measurement else {}
        self.policy = _add_recorded_limits(policy or GatePolicy(), results.gate)
        self.skip_reasons: dict[str, str] = {}
        """By task id, why its baseline is not updated."""
        self.reduced_sample_task_ids: list[str] = []
        """Tasks with fewer trials in `results` than in their baseline."""
        self.graded_summaries: list[TaskSummary] = []
        for summary in _select_summaries(results, task_ids):
            if summary.sample_size:
                self.graded_summaries.append(summary)
            else:
                self.skip_reasons[summary.task_id] = "No gradable trials"

    def select_savable_summaries(self) -> list[TaskSummary]:
        """Return the tasks that a save without `--canary` updates, and record why it skips the others."""
        summaries = []
        for summary in self.graded_summaries:
            baseline = self._baselines.get(summary.task_id)
            if baseline is None or not baseline.is_canary:
                if self.check_sample_size(summary):
                    summaries.append(summary)
            elif self.has_other_graders(summary):  # it would never be evaluable again with its previous graders
                summaries.append(summary)
            else:
                self.skip_reasons[summary.task_id] = "A canary changes only with --canary"
        return summaries

    def check_sample_size(self, summary: TaskSummary) -> bool:
        """Return whether `summary` may replace its baseline, and record a smaller sample as a warning or a skip.

        A smaller sample is accepted as the user's choice, unless an adaptive run caused it by stopping early.
        """
        baseline = self._baselines.get(summary.task_id)
        if baseline is None or self.is_edited(summary):
            return True
        if summary.sample_size >= max((metric.sample_size for metric in baseline.metrics.values()), default=0):
            return True
        if self._results.stopped_early:
            reason = "The run stopped early, with fewer trials than the baseline has; run with --no-adaptive"
            self.skip_reasons[summary.task_id] = reason
            return False
        self.reduced_sample_task_ids.append(summary.task_id)
        return True

    def get_identity(self, summary: TaskSummary) -> TaskIdentity:
        content_hash = self._measurement.content_hashes.get(summary.task_id) if self._measurement else None
        return TaskIdentity(summary.task_hash, content_hash)

    def is_edited(self, summary: TaskSummary) -> bool:
        return self._baselines[summary.task_id].identity.differs_from(self.get_identity(summary))

    def has_other_graders(self, summary: TaskSummary) -> bool:
        baseline = self._baselines[summary.task_id]
        if find_changed_models(baseline, self.get_identity(summary), self.model_hashes):
            return True
        return baseline.graders is not None and baseline.graders != self.grader_hashes

    def describe_regression(self, summaries: Sequence[TaskSummary], canary_threshold: float = 1) -> str | None:
        """Return why saving `summaries` could weaken the gate, or None if it cannot."""
        replacing = [summary for summary in summaries if summary.task_id in self._baselines]
        if regraded_ids := [summary.task_id for summary in replacing if self.has_other_graders(summary)]:
            return f"the run's deciding graders are not those of the baselines of {format_list(regraded_ids)}"
        if _is_blocked_by_results(self._results):
            reasons = self._results.gate.reasons if self._results.gate else []
            return f"the run was blocked ({'; '.join(reasons)})"
        pass_rates = {summary.task_id: self._baselines[summary.task_id].get_metric(PASS_RATE) for summary in replacing}
        lowered_ids = [key for key, metric in pass_rates.items() if metric and metric.baseline_value > canary_threshold]
        if lowered_ids:
            return f"--floor {canary_threshold:g} is below the stored pass rate of {format_list(lowered_ids)}"
        if description := self.describe_limit_violation(replacing) or self._describe_decrease(replacing):
            return description
        if not any(summary.pass_count or summary.mean_score for summary in self._results.task_summaries):
            return "every trial failed with a score of 0, so no later run could fall below these baselines"
        return None

    def describe_limit_violation(self, summaries: Sequence[TaskSummary]) -> str | None:
        """Return how a limited metric is missing from `summaries`, or past its limit, significantly or not."""
        for summary in summaries:
            baseline = self._baselines.get(summary.task_id)
            metrics = get_thresholded_metrics(baseline) if baseline else {}
            if names := [name for name, metric in metrics.items() if metric.rounds and name not in summary.rounds]:
                task_id = format_list([summary.task_id])
                return f"the baseline of {task_id} has a threshold on {format_list(names)}, which the run lacks"
        for sign, limits in ((1, self.policy.max_increase), (-1, self.policy.max_decrease)):
            for name, limit in limits.items():
                if description := self._describe_metric_violation(summaries, name, limit, sign):
                    return description
        return None

    def _describe_metric_violation(
        self, summaries: Sequence[TaskSummary], metric_name: str, limit: float, sign: int
    ) -> str | None:
        label = escape_control_characters(get_metric_spec(metric_name).label)
        run_total = 0.0
        stored_totals = {"stored baselines": 0.0, "reference level": 0.0}
        for summary in summaries:
            baseline = self._baselines.get(summary.task_id)
            if baseline is None or metric_name not in baseline.metrics or baseline.is_canary:
                continue
            values = drop_missing_values(summary.rounds.get(metric_name, ()))
            if not values:
                return f"{label} has a limit, and the run has no value of it for {format_list([summary.task_id])}"
            # The trials' token counts are not stored, so assume the largest rise that a change of prices could explain.
            price_ratio = baseline.compute_price_ratios(summary.prices)[1] if metric_name == COST else 1.0
            if not 0 < price_ratio < inf:
                continue
            metric = baseline.metrics[metric_name]
            run_total += compute_mean(values) / price_ratio
            stored_totals["stored baselines"] += metric.baseline_value
            stored_totals["reference level"] += baseline.reference.get(metric_name, metric).baseline_value
        for description, total in stored_totals.items():
            if sign * (run_total - total) > limit * abs(total) + FLOAT_TOLERANCE:
                direction = "above" if sign > 0 else "below"
                return f"the run's {label} is more than {format_percent(limit)} {direction} the {description}"
        return None

    def _describe_decrease(self, summaries: Sequence[TaskSummary]) -> str | None:
        """Return a description unless the run would pass against the baselines, with a suite decrease under 5%.

        The stored verdict does not answer this: the run may have had no check, other baselines or edited tasks.
        """
        if not any(_may_be_worse(summary, self._baselines[summary.task_id]) for summary in summaries):
            return None
        verdict = self._evaluate_scores()
        # A small run can pass for lack of power, and saving it would still lower the baselines.
        has_suite_decrease = any(
            change.severity in _MATERIAL_SEVERITIES and change.delta < 0 for change in verdict.suite
        )
        if verdict.status is GateStatus.PASSED and not has_suite_decrease:
            return None
        if any(change.blocking for change in verdict.drift):
            return "the run is significantly worse than the reference level"
        regressed_ids = {task.task_id for task in verdict.tasks if task.blocking or task.unconfirmed}
        if dropped_ids := sorted(summary.task_id for summary in summaries if summary.task_id in regressed_ids):
            suite_change = next((change for change in verdict.suite if change.blocking), None)
            if suite_change and len(dropped_ids) > _MAX_NAMED_TASKS:
                label = get_metric_spec(suite_change.metric_name).label
                return (
                    f"the run is worse than the stored baselines: the suite's {label} {format_transition(suite_change)}"
                )
            return f"the run is worse than the stored baselines, since {format_list(dropped_ids)} dropped"
        return None

    def has_incomparable_score(self, baseline: TaskBaseline) -> bool:
        """Return whether the mean score of `baseline`, which is older, may include the run's advisory graders."""
        graders = self._measurement.graders if self._measurement else []
        return baseline.graders is None and any(grader.advisory for grader in graders)

    def _evaluate_scores(self) -> GateVerdict:
        run_metrics = RunMetrics()
        compared_baselines = {}
        for summary in self._results.task_summaries:
            baseline = self._baselines.get(summary.task_id)
            if baseline is None or baseline.is_canary or not summary.unbiased.sample_size:
                continue
            metric_names = [PASS_RATE, *get_thresholded_metrics(baseline)]
            if not self.has_incomparable_score(baseline):
                metric_names.append(MEAN_SCORE)
            if compared_baseline := _select_measured_metrics(baseline, metric_names):
                compared_baselines[summary.task_id] = compared_baseline
                run_metrics.tasks[summary.task_id] = _rebuild_task_metrics(summary, self._results)
        policy = replace(
            self.policy,
            adaptive_runs=None,
            min_score=None,
            max_error_rate=None,
            max_increase={},
            max_decrease={},
            slice_floors={},
        )
        return evaluate_gate(run_metrics, compared_baselines, policy)


def has_blocking_total(gate: GateVerdict) -> bool:
    """Return whether drift or a limit blocks. Those name no task, so only a save of all tasks accepts them."""
    changes = [*gate.drift, *(metric.change for metric in gate.metrics if metric.change)]
    return any(change.blocking for change in changes)


def _select_summaries(results: ReportData, task_ids: Sequence[str] | None) -> list[TaskSummary]:
    summaries = {summary.task_id: summary.unbiased for summary in results.task_summaries}
    if not task_ids:
        return list(summaries.values())
    for task_id in task_ids:
        if task_id not in summaries:
            raise InputError(f"The results have no task {task_id!r}.{suggest_closest(task_id, summaries)}")
    return [summaries[task_id] for task_id in dict.fromkeys(task_ids)]


def _add_recorded_limits(policy: GatePolicy, gate: GateVerdict | None) -> GatePolicy:
    """Add the limits that the run received as flags, which `baseline save` does not repeat."""
    metrics = gate.metrics if gate else []
    max_increase = {metric.metric_name: metric.max_increase for metric in metrics if metric.max_increase is not None}
    max_decrease = {metric.metric_name: metric.max_decrease for metric in metrics if metric.max_decrease is not None}
    return replace(
        policy,
        max_increase={**max_increase, **policy.max_increase},
        max_decrease={**max_decrease, **policy.max_decrease},
    )


def _require_graded_trial(results: ReportData) -> None:
    """Raise `InputError` if every trial crashed. No later run could fall below such a baseline."""
    if results.overall_pass_rate or results.overall_mean_score or any(grader.count for grader in results.graders):
        return
    # TraceLens's results have no failure messages, and those of a gateway eval have no summaries by grader.
    failures = [summary for summary in results.task_summaries if summary.problem]
    if failures and not any(str(summary.problem).startswith("failed ") for summary in failures):
        raise InputError(
            "No baseline was saved: every trial crashed or ended in an error, so none was graded. "
            f"Fix that and run again. In task {failures[0].task_id!r}: {failures[0].problem}"
        )


def _is_blocked_by_results(results: ReportData) -> bool:
    """Return whether the stored verdict has a regression or a missed threshold. Missing baselines are neither."""
    gate = results.gate
    if gate is None:
        return False
    if gate.blocking_regressions or has_blocking_total(gate) or any(floor.blocking for floor in gate.slice_floors):
        return True
    if gate.status is not GateStatus.BLOCKED:
        return False
    is_below_min_score = (results.overall_mean_score or 0) < (gate.min_score or 0)
    return is_below_min_score or not (gate.require_baselines and gate.skipped_no_baseline)


def _may_be_worse(summary: TaskSummary, baseline: TaskBaseline) -> bool:
    """Return whether a score of `summary` is below the baseline or its reference level, or another metric is tested."""
    if get_thresholded_metrics(baseline):
        return True
    return any(
        metric.gain(value) < -FLOAT_TOLERANCE
        for name, value in ((PASS_RATE, summary.pass_rate), (MEAN_SCORE, summary.mean_score))
        for metric in (baseline.get_metric(name), baseline.get_reference_metric(name))
        if metric and value is not None
    )


def _select_measured_metrics(baseline: TaskBaseline, metric_names: Collection[str]) -> TaskBaseline | None:
    metrics = {name: metric for name, metric in baseline.metrics.items() if name in metric_names and metric.sample_size}
    return baseline.model_copy(update={"metrics": metrics}) if metrics else None


def _rebuild_task_metrics(task_summary: TaskSummary, results: ReportData) -> TaskMetrics:
    """Return the trials that would be saved. They have no task hash, so that an edited task is compared too."""
    summary = task_summary.unbiased
    summarized_passes = [float(index < summary.pass_count) for index in range(summary.sample_size)]
    passes = summary.rounds.get(PASS_RATE) or summarized_passes
    scores = summary.rounds.get(MEAN_SCORE) or [summary.mean_score] * len(passes)
    decision_spec = results.provenance.candidate.decision_spec if results.provenance else None
    task = TaskMetrics(decision_spec=decision_spec, slices=task_summary.slice_names)
    for run_index, (passed, score) in enumerate(zip(passes, scores, strict=False)):
        if passed is not None:
            task.record_trial(run_index, TrialKind.PASSED if passed else TrialKind.AGENT, score or 0.0)
    task.values = {name: rounds for name, rounds in summary.rounds.items() if name not in task.metrics}
    return task

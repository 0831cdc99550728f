"""The gate's significance test, for callers that have metric values instead of trials."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import PrivateAttr

from tracelens.baselines.records import TaskBaseline
from tracelens.core.decision_spec import DecisionSpec
from tracelens.gate.identical_rounds import retest_identical_rounds
from tracelens.gate.metric_changes import build_task_verdict, get_max_severity
from tracelens.gate.policy import DEFAULT_NOISE_BAND, GatePolicy, RegressionSeverity
from tracelens.gate.reasons import OptionNames, format_reason
from tracelens.gate.significance import SuiteComparison
from tracelens.gate.task_comparison import TaskComparator, TaskComparison, has_own_threshold
from tracelens.gate.verdict import TaskVerdict
from tracelens.support.errors import InputError

TrialValues = Sequence[Mapping[str, float]]
"""For each trial, its values by metric name."""

_OPTION_NAMES = OptionNames(run_count="the number of trials", deterministic="deterministic=True")


class RegressionReport(TaskVerdict):
    inconclusive_reason: str | None = None
    """Set if the task's regression would block, but identical rounds cannot confirm it."""
    _metrics_with_threshold: set[str] = PrivateAttr(default_factory=set)

    @property
    def has_regression(self) -> bool:
        return self.blocking

    def should_block_ci(self, threshold: RegressionSeverity | str = RegressionSeverity.MODERATE) -> bool:
        """Return whether a regression is at least as severe as `threshold`, or its baseline sets one.

        An inconclusive regression counts like a blocking one, because it must not pass.
        """
        min_effect = RegressionSeverity(threshold).least_drop
        return any(
            regression.severity.least_drop >= min_effect or regression.metric_name in self._metrics_with_threshold
            for regression in self.regressions
            if regression.blocking or (self.inconclusive_reason and regression.past_threshold)
        )

    def to_ci_output(self) -> str:
        severity = self.overall_severity.upper()
        lines = [f"REGRESSION DETECTED [{severity}]" if self.blocking else "No regression confirmed"]
        if self.inconclusive_reason:
            lines = [f"INCONCLUSIVE: {self.inconclusive_reason}"]
        for regression in self.regressions:
            status = "confirmed" if regression.blocking else "not confirmed"
            change = f"{regression.baseline_mean:.4f} -> {regression.current_mean:.4f}"
            lines.append(f"  {regression.metric_name}: {change} ({status})")
        return "\n".join(lines)


class RegressionDetector:
    def __init__(
        self,
        significance_level: float = 0.05,
        min_delta_percent: float = 5.0,
        noise_band_absolute: float = DEFAULT_NOISE_BAND,
        deterministic: bool = False,
    ) -> None:
        self._policy = GatePolicy(
            alpha=significance_level,
            relative_threshold=min_delta_percent / 100,
            noise_band=noise_band_absolute,
            deterministic=deterministic,
        )

    def compare(self, baseline: TaskBaseline, current_results: TrialValues) -> RegressionReport:
        """Test one task. Raise `InputError` if `current_results` has no value for any metric of `baseline`."""
        return self.compare_with_specs(baseline, current_results)

    def compare_with_specs(
        self,
        baseline: TaskBaseline,
        current_results: TrialValues,
        baseline_spec: DecisionSpec | None = None,
        current_spec: DecisionSpec | None = None,
    ) -> RegressionReport:
        """Test one task, with the noise band if the `infra` sections of the two specs differ."""
        baseline = baseline.model_copy(update={"decision_spec": baseline_spec or baseline.decision_spec})
        task = _compare_trial_values(TaskComparator(self._policy), baseline, current_results, current_spec)
        return _build_report(task, SuiteComparison([task], replace(self._policy, suite_blocking=False)))

    def compare_multiple(
        self, baselines: Mapping[str, TaskBaseline], current_results: Mapping[str, TrialValues]
    ) -> dict[str, RegressionReport]:
        """Test the tasks that are in both mappings as one suite, which controls the family-wise error rate."""
        comparator = TaskComparator(self._policy)
        tasks = {
            task_id: _compare_trial_values(comparator, baseline, current_results[task_id])
            for task_id, baseline in baselines.items()
            if task_id in current_results
        }
        comparison = retest_identical_rounds(SuiteComparison(list(tasks.values()), self._policy))
        return {task_id: _build_report(task, comparison) for task_id, task in tasks.items()}


def _compare_trial_values(
    comparator: TaskComparator, baseline: TaskBaseline, trials: TrialValues, decision_spec: DecisionSpec | None = None
) -> TaskComparison:
    rounds_by_metric = {}
    for metric_name in baseline.metrics:
        rounds = [_get_finite_value(trial, metric_name) for trial in trials]
        if any(value is not None for value in rounds):
            rounds_by_metric[metric_name] = rounds
    task = comparator.compare_task(baseline, rounds_by_metric, decision_spec)
    if not task.metrics:
        raise InputError(f"The results for {baseline.task_id!r} have no value for any metric of its baseline.")
    return task


def _get_finite_value(trial: Mapping[str, float], metric_name: str) -> float | None:
    value = float(trial.get(metric_name, math.nan))
    return value if math.isfinite(value) else None


def _build_report(task: TaskComparison, comparison: SuiteComparison) -> RegressionReport:
    report = RegressionReport(**dict(build_task_verdict(task, comparison)))
    report.overall_severity = get_max_severity(regression for regression in report.regressions if regression.blocking)
    reason = comparison.inconclusive_reason
    if reason and task.task_id in reason.values["task_ids"]:
        report.inconclusive_reason = format_reason(reason, _OPTION_NAMES)
    report._metrics_with_threshold = {
        metric_name
        for metric_name, metric in task.baseline.metrics.items()
        if task.baseline.is_canary or has_own_threshold(metric)
    }
    return report

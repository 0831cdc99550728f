"""The rules that compare a run with its baselines. Import this module on use, because it imports NumPy."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from tracelens.core.metrics import PASS_RATE
from tracelens.core.provenance import ModelHashes
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.gate.adaptive_sampling import AdaptiveScheduler
from tracelens.gate.comparability import check_graders, check_missing_tasks
from tracelens.gate.drift import check_drift, has_drift
from tracelens.gate.metric_changes import build_task_verdict
from tracelens.gate.metric_rules import check_metrics
from tracelens.gate.observed_changes import build_observed_changes
from tracelens.gate.policy import GatePolicy
from tracelens.gate.power import analyze_sensitivity, can_block, find_required_run_count
from tracelens.gate.reasons import (
    DEFAULT_OPTION_NAMES,
    SKIP_DESCRIPTIONS,
    OptionNames,
    Reason,
    ReasonCode,
    format_reason,
)
from tracelens.gate.regression_reasons import build_regression_reasons
from tracelens.gate.sequential_design import compare_with_baselines
from tracelens.gate.significance import SuiteComparison
from tracelens.gate.task_comparison import (
    BaselinesByTask,
    TaskComparison,
    compare_tasks,
    get_preflight_skip_reason,
    get_skip_reason,
)
from tracelens.gate.verdict import (
    MetricVerdict,
    SensitivityAnalysis,
    SliceChange,
    SuiteChange,
    TaskOutcome,
    TaskVerdict,
)
from tracelens.statistics.descriptive import FLOAT_TOLERANCE


@dataclass(frozen=True)
class BaselineCheckResult:
    reasons: list[Reason]
    """The reasons not to pass the run."""
    warnings: list[Reason]
    task_verdicts: list[TaskVerdict]
    suite_changes: list[SuiteChange]
    slice_changes: list[SliceChange]
    metric_verdicts: list[MetricVerdict]
    drift_changes: list[SuiteChange]
    unused_baseline_ids: list[str]
    changed_grader_ids: list[str]
    required_run_count: int | None
    sensitivity: SensitivityAnalysis | None
    """Set only if `reasons` is empty."""


@dataclass(frozen=True)
class InconclusiveCheckResult:
    reasons: list[Reason] = field(default_factory=list)
    required_run_count: int | None = None
    early_stop_sensitivity: SensitivityAnalysis | None = None
    """Set if an adaptive run stopped early, and its stopping rule agrees."""


def check_baselines(
    run_metrics: RunMetrics,
    baselines: BaselinesByTask,
    policy: GatePolicy,
    grader_hashes: Mapping[str, str] | None = None,
    missing_task_ids: Collection[str] = (),
    model_hashes: ModelHashes | None = None,
    option_names: OptionNames = DEFAULT_OPTION_NAMES,
) -> BaselineCheckResult:
    """Compare every task with its baseline, and return the findings."""
    comparison = compare_with_baselines(run_metrics, baselines, policy)
    task_verdicts = _build_task_verdicts(run_metrics, baselines, comparison)
    suite_changes, slice_changes = build_observed_changes(run_metrics, baselines, comparison)
    metric_result = check_metrics(run_metrics, baselines, comparison, option_names)
    unused_baseline_ids = sorted(baselines.keys() - run_metrics.tasks.keys())
    unreported_baseline_ids = sorted(set(unused_baseline_ids).difference(missing_task_ids))

    grader_reasons = check_graders(run_metrics.tasks, baselines, grader_hashes, model_hashes)
    reasons = _check_skipped_tasks(task_verdicts, policy) + check_missing_tasks(missing_task_ids) + grader_reasons
    inconclusive_result = InconclusiveCheckResult()
    if comparison.is_blocking:
        reasons += _check_revised_checks(run_metrics, baselines, policy)
        total_changes = suite_changes + [verdict.change for verdict in metric_result.verdicts if verdict.change]
        reasons += build_regression_reasons(task_verdicts, total_changes, slice_changes, comparison)
    elif comparison.tasks:
        inconclusive_result = find_inconclusive_reasons(run_metrics, baselines, policy, comparison)
        reasons += inconclusive_result.reasons
    reasons += metric_result.reasons
    drift_result = check_drift(run_metrics, baselines, policy, comparison.is_blocking)
    reasons += [reason for reason in drift_result.reasons if reason not in reasons]

    sensitivity = None
    if not reasons:
        sensitivity = inconclusive_result.early_stop_sensitivity or analyze_sensitivity(comparison)
    return BaselineCheckResult(
        reasons=reasons,
        warnings=_collect_warnings(comparison.tasks, task_verdicts, unreported_baseline_ids, policy)
        + metric_result.warnings,
        task_verdicts=task_verdicts,
        suite_changes=suite_changes,
        slice_changes=slice_changes,
        metric_verdicts=metric_result.verdicts,
        drift_changes=drift_result.changes,
        unused_baseline_ids=unused_baseline_ids,
        changed_grader_ids=[grader_id for reason in grader_reasons for grader_id in reason.values["change_by_grader"]],
        required_run_count=inconclusive_result.required_run_count,
        sensitivity=sensitivity,
    )


def find_inconclusive_reasons(
    run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy, comparison: SuiteComparison
) -> InconclusiveCheckResult:
    """Return the reasons not to pass a run whose `comparison` does not block."""
    if comparison.inconclusive_reason:
        return InconclusiveCheckResult([comparison.inconclusive_reason])
    if policy.deterministic:
        return InconclusiveCheckResult()

    if comparison.stopped_early:
        scheduler = AdaptiveScheduler(run_metrics, baselines, policy)
        if scheduler.needs_more_trials():
            code = ReasonCode.SAMPLING_INCOMPLETE if scheduler.has_budget else ReasonCode.BUDGET_EXHAUSTED
            return InconclusiveCheckResult([Reason(code)])
        return InconclusiveCheckResult(early_stop_sensitivity=scheduler.analyze_sensitivity())

    power_reason = _check_power(run_metrics, policy, comparison)
    if power_reason is None:
        return InconclusiveCheckResult()
    tested_tasks = _get_tested_tasks(comparison)
    required_run_count = find_required_run_count(tested_tasks, policy)
    values = {
        **power_reason.values,
        "required_run_count": required_run_count,
        "required_balanced_run_count": find_required_run_count(tested_tasks, policy, resize_baseline=True),
    }
    return InconclusiveCheckResult([Reason(power_reason.code, values)], required_run_count)


def has_possible_regression(run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> bool:
    """Return whether `run_metrics` has a regression that blocks, or that makes the run inconclusive."""
    comparison = compare_with_baselines(run_metrics, baselines, policy)
    if comparison.is_blocking or comparison.inconclusive_reason or has_drift(run_metrics, baselines, policy):
        return True
    if policy.deterministic or comparison.stopped_early:
        return False
    return _check_power(run_metrics, policy, comparison) is not None


def get_preflight_warnings(
    run_metrics: RunMetrics,
    baselines: BaselinesByTask,
    policy: GatePolicy,
    run_count: int,
    option_names: OptionNames = DEFAULT_OPTION_NAMES,
    *,
    grader_hashes: Mapping[str, str] | None = None,
    model_hashes: ModelHashes | None = None,
    missing_task_ids: Collection[str] = (),
) -> list[str]:
    """Return the warnings that are known before the first trial of a run with `run_count` rounds."""
    skipped_task_ids: dict[TaskOutcome, list[str]] = defaultdict(list)
    planned_tests = []
    for task_id, task in run_metrics.tasks.items():
        if outcome := get_preflight_skip_reason(baselines.get(task_id), task):
            skipped_task_ids[outcome].append(task_id)
        elif not baselines[task_id].is_canary:
            planned_tests.append((baselines[task_id], run_count))
    warnings = [
        Reason(ReasonCode.TASKS_NOT_COMPARABLE, {"outcome": outcome, "task_ids": task_ids})
        for outcome, task_ids in skipped_task_ids.items()
    ]
    warnings += check_missing_tasks(missing_task_ids)
    warnings += check_graders(run_metrics.tasks, baselines, grader_hashes, model_hashes)
    if planned_tests and not can_block(planned_tests, policy):
        values = {"task_count": len(planned_tests), "run_count": run_count}
        warnings.append(Reason(ReasonCode.PLANNED_RUN_UNDERPOWERED, values))
    return [format_reason(warning, option_names) for warning in warnings]


def _build_task_verdicts(
    run_metrics: RunMetrics, baselines: BaselinesByTask, comparison: SuiteComparison
) -> list[TaskVerdict]:
    comparisons_by_task = {task.task_id: task for task in comparison.tasks}
    # An interim analysis omits canary baselines, and tasks whose first gradable trial came later. Every analysis
    # omits confirmation trials, which a task's own verdict covers.
    max_run_count = comparison.policy.adaptive_runs or inf
    omitted_tasks = {
        task_id: task
        for task_id, task in run_metrics.tasks.items()
        if task_id not in comparisons_by_task or len(task.kinds) > max_run_count
    }
    for omitted_task in compare_tasks(RunMetrics(omitted_tasks), baselines, comparison.policy):
        comparisons_by_task[omitted_task.task_id] = omitted_task
    verdicts = []
    for task_id, task in sorted(run_metrics.tasks.items()):
        if outcome := get_skip_reason(baselines.get(task_id), task):
            verdict = TaskVerdict(task_id=task_id, outcome=outcome, reason=SKIP_DESCRIPTIONS[outcome])
        else:
            verdict = build_task_verdict(comparisons_by_task[task_id], comparison)
        if excluded_count := _count_ungradable_trials(task):
            verdict.excluded_trials = excluded_count
        verdicts.append(verdict)
    return verdicts


def _count_ungradable_trials(task: TaskMetrics) -> int:
    return len(task.kinds) - task.gradable_count


def _get_task_ids(verdicts: Sequence[TaskVerdict], outcome: TaskOutcome) -> list[str]:
    return [verdict.task_id for verdict in verdicts if verdict.outcome is outcome]


def _check_skipped_tasks(verdicts: Sequence[TaskVerdict], policy: GatePolicy) -> list[Reason]:
    reasons = []
    if not _get_task_ids(verdicts, TaskOutcome.CHECKED):
        reasons.append(Reason(ReasonCode.NO_COMPARED_TASKS))
    for outcome in SKIP_DESCRIPTIONS:
        task_ids = _get_task_ids(verdicts, outcome)
        if task_ids and outcome is not TaskOutcome.NO_BASELINE:
            reasons.append(Reason(ReasonCode.TASKS_NOT_COMPARABLE, {"outcome": outcome, "task_ids": task_ids}))
        elif task_ids and policy.require_baselines:
            reasons.append(Reason(ReasonCode.REQUIRED_BASELINES_MISSING, {"task_ids": task_ids}))
    return reasons


def _check_revised_checks(run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> list[Reason]:
    """Return a reason if a blocking run would not block without the checks that its older baselines lacked."""
    adjusted_tasks = {}
    for task_id, task in run_metrics.tasks.items():
        baseline = baselines.get(task_id)
        if task.unrevised_results and baseline and baseline.is_saved and baseline.graders is None:
            adjusted_tasks[task_id] = task.ignore_revised_checks()
    if not adjusted_tasks:
        return []
    adjusted_metrics = replace(run_metrics, tasks=run_metrics.tasks | adjusted_tasks)
    if compare_with_baselines(adjusted_metrics, baselines, policy).is_blocking:
        return []
    return [Reason(ReasonCode.CHECKS_REVISED, {"task_ids": sorted(adjusted_tasks)})]


def _get_tested_tasks(comparison: SuiteComparison) -> list[TaskComparison]:
    return [task for task in comparison.tasks if not task.baseline.is_canary]


def _check_power(run_metrics: RunMetrics, policy: GatePolicy, comparison: SuiteComparison) -> Reason | None:
    """Return a reason if an effect size meets its threshold, and the run is too small to test it."""
    tasks = _get_tested_tasks(comparison)
    regressed_task_ids = [task.task_id for task in tasks if task.exceeds_threshold]
    if not regressed_task_ids:
        return None
    trial_counts = [(task.baseline, run_metrics.tasks[task.task_id].gradable_count) for task in tasks]
    if not can_block(trial_counts, policy):
        return Reason(ReasonCode.INSUFFICIENT_POWER, {"task_ids": regressed_task_ids})
    if task_ids := _find_total_regressions(tasks):
        return Reason(ReasonCode.UNCONFIRMED_TOTAL_REGRESSION, {"task_ids": task_ids})
    if comparison.has_clustered_failures():
        return Reason(ReasonCode.CLUSTERED_FAILURES)
    return None


def _find_total_regressions(tasks: Sequence[TaskComparison]) -> list[str]:
    """Return the tasks whose pass rate fell from 1 to 0, unless any task shows that the agent is flaky."""
    pass_rates = {task.task_id: task.metrics[PASS_RATE] for task in tasks if PASS_RATE in task.metrics}
    is_flaky = any(0 < rate.baseline_mean < 1 or rate.effect_size < -FLOAT_TOLERANCE for rate in pass_rates.values())
    if is_flaky:
        return []
    return [task_id for task_id, rate in pass_rates.items() if rate.exceeds_threshold and rate.candidate_mean == 0]


def _collect_warnings(
    tasks: Sequence[TaskComparison], verdicts: Sequence[TaskVerdict], unused_baseline_ids: list[str], policy: GatePolicy
) -> list[Reason]:
    compared_verdicts = [verdict for verdict in verdicts if verdict.outcome is TaskOutcome.CHECKED]
    missing_baseline_ids = _get_task_ids(verdicts, TaskOutcome.NO_BASELINE)
    task_ids_by_code = {
        ReasonCode.BASELINES_MISSING: [] if policy.require_baselines else missing_baseline_ids,
        ReasonCode.BASELINES_UNUSED: unused_baseline_ids,
        ReasonCode.TASK_HASHES_MISSING: [task.task_id for task in tasks if not task.baseline.task_hash],
        ReasonCode.BASELINES_STALE: [task.task_id for task in tasks if task.baseline.is_stale],
        ReasonCode.TRIALS_EXCLUDED: [verdict.task_id for verdict in compared_verdicts if verdict.excluded_trials],
        ReasonCode.INFRA_MISMATCH: [task.task_id for task in tasks if task.infra_diff],
    }
    return [Reason(code, {"task_ids": task_ids}) for code, task_ids in task_ids_by_code.items() if task_ids]

"""The gate's decision. The rules return reasons, and `evaluate_gate` alone derives a status from them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from tracelens.baselines.records import TaskBaseline
from tracelens.core.provenance import ModelHashes
from tracelens.core.run_metrics import RunMetrics
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import DEFAULT_OPTION_NAMES, OptionNames, Reason, ReasonCode, format_reason
from tracelens.gate.thresholds import (
    PairedRun,
    check_baseline_error_rate,
    check_error_rate,
    check_failed_trials,
    check_min_score,
    check_rejected_requests,
    check_slice_floors,
    count_excluded_trials,
)
from tracelens.gate.verdict import GateStatus, GateVerdict, TaskOutcome
from tracelens.gate.worst_case import check_worst_case
from tracelens.support.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from tracelens.gate.baseline_rules import BaselineCheckResult

# These make a run unevaluable even if something blocks, since the evidence supports neither verdict.
_MISSING_EVIDENCE_CODES = {
    ReasonCode.ERROR_RATE_EXCEEDED,
    ReasonCode.BASELINE_ERROR_RATE_EXCEEDED,
    ReasonCode.NO_SCORES,
    ReasonCode.NO_COMPARED_TASKS,
    ReasonCode.TASKS_NOT_COMPARABLE,
    ReasonCode.TASKS_MISSING,
    ReasonCode.GRADERS_CHANGED,
    ReasonCode.CHECKS_REVISED,
    ReasonCode.LIMIT_NOT_COMPARABLE,
}
_BLOCKING_CODES = {
    ReasonCode.SCORE_BELOW_MINIMUM,
    ReasonCode.REQUIRED_BASELINES_MISSING,
    ReasonCode.TASKS_REGRESSED,
    ReasonCode.SLICE_REGRESSED,
    ReasonCode.GROUP_REGRESSED,
    ReasonCode.SUITE_REGRESSED,
    ReasonCode.LIMIT_EXCEEDED,
    ReasonCode.TRIALS_FAILED,
    ReasonCode.DRIFT,
}
# Any other reason is inconclusive: it makes a run unevaluable unless something blocks.


@pause_garbage_collection()
def evaluate_gate(
    run_metrics: RunMetrics,
    baselines: Mapping[str, TaskBaseline] | None,
    policy: GatePolicy,
    *,
    grader_hashes: Mapping[str, str] | None = None,
    model_hashes: ModelHashes | None = None,
    missing_task_ids: Collection[str] = (),
    paired_run: PairedRun | None = None,
    option_names: OptionNames = DEFAULT_OPTION_NAMES,
) -> GateVerdict:
    """Return the verdict on `run_metrics`.

    `baselines` is None if no baseline check was requested. `grader_hashes` identify the run's deciding graders, if they
    are known, and `model_hashes` the models of single tasks. `missing_task_ids` were saved from the run's eval set, and
    are no longer in it. `paired_run` is the run in which `baselines` were measured, if it was concurrent with this one.
    `option_names` are the caller's names for the options and commands that a reason recommends.
    """
    if baselines is None and not policy.has_thresholds:
        return GateVerdict(status=GateStatus.NOT_REQUESTED)

    verdict = _create_verdict(run_metrics, policy)
    reasons = check_error_rate(run_metrics, policy) + check_min_score(run_metrics, policy)
    floor_result = check_slice_floors(run_metrics, policy)
    reasons += floor_result.reasons
    verdict.slice_floors = floor_result.floors
    verdict.warnings = [format_reason(warning, option_names) for warning in floor_result.warnings]
    sensitivity = None
    if baselines is not None:
        from tracelens.gate.baseline_rules import check_baselines  # imports NumPy

        baseline_result = check_baselines(
            run_metrics, baselines, policy, grader_hashes, missing_task_ids, model_hashes, option_names
        )
        reasons += baseline_result.reasons
        sensitivity = baseline_result.sensitivity
        _record_baseline_result(verdict, baseline_result, option_names)
    reasons = _select_by_precedence(reasons)

    # Too many errors in a paired baseline invalidate every other reason. The remaining rules only prevent a pass.
    if paired_run and (baseline_errors := check_baseline_error_rate(paired_run, policy)):
        reasons = baseline_errors
    if paired_run and not reasons:
        reasons = check_rejected_requests(run_metrics, paired_run)
    if not reasons:
        reasons = check_failed_trials(run_metrics, policy)
    if not reasons:
        reasons = check_worst_case(run_metrics, baselines, policy, paired_run)

    if reasons:
        is_blocked = all(reason.code in _BLOCKING_CODES for reason in reasons)
        verdict.status = GateStatus.BLOCKED if is_blocked else GateStatus.UNEVALUABLE
    elif baselines is None and not _has_checked_outputs(verdict, policy):
        verdict.status = GateStatus.NOT_REQUESTED
        verdict.warnings.append(format_reason(Reason(ReasonCode.OUTPUTS_NOT_CHECKED), option_names))
    else:
        verdict.status = GateStatus.PASSED
        verdict.sensitivity = sensitivity
    verdict.exit_code = verdict.status.exit_code
    verdict.reasons = [format_reason(reason, option_names) for reason in reasons]
    return verdict


def _has_checked_outputs(verdict: GateVerdict, policy: GatePolicy) -> bool:
    """A floor checks nothing in a run that has no task of its slice."""
    applied_floors = {floor.name: floor.floor for floor in verdict.slice_floors}
    return replace(policy, slice_floors=applied_floors).checks_outputs


def _select_by_precedence(reasons: list[Reason]) -> list[Reason]:
    """Return the missing evidence, and then the blocking reasons or, if there are none, the inconclusive ones."""
    missing_evidence = [reason for reason in reasons if reason.code in _MISSING_EVIDENCE_CODES]
    blocking_reasons = [reason for reason in reasons if reason.code in _BLOCKING_CODES]
    inconclusive_reasons = [reason for reason in reasons if reason not in missing_evidence + blocking_reasons]
    return missing_evidence + (blocking_reasons or inconclusive_reasons)


def _create_verdict(run_metrics: RunMetrics, policy: GatePolicy) -> GateVerdict:
    return GateVerdict(
        threshold=policy.threshold,
        noise_band=policy.noise_band,
        require_baselines=policy.require_baselines,
        alpha=policy.alpha,
        multiplicity=policy.multiplicity,
        suite_blocking=policy.suite_blocking,
        deterministic=policy.deterministic,
        min_score=policy.min_score,
        max_error_rate=policy.effective_max_error_rate,
        excluded_trials=count_excluded_trials(run_metrics),
        retried_trials=run_metrics.retried_trial_count,
    )


def _record_baseline_result(verdict: GateVerdict, result: BaselineCheckResult, option_names: OptionNames) -> None:
    outcome_counts = Counter(task.outcome for task in result.task_verdicts)
    verdict.tasks = result.task_verdicts
    verdict.suite = result.suite_changes
    verdict.slices = result.slice_changes
    verdict.metrics = result.metric_verdicts
    verdict.drift = result.drift_changes
    verdict.missing_tasks = result.unused_baseline_ids
    verdict.changed_graders = result.changed_grader_ids
    verdict.warnings += [format_reason(warning, option_names) for warning in result.warnings]
    verdict.runs_needed = result.required_run_count
    verdict.family_size = sum(len(task.compared_metrics) for task in result.task_verdicts)
    verdict.blocking_regressions = sum(task.blocking for task in result.task_verdicts)
    verdict.checked = outcome_counts[TaskOutcome.CHECKED]
    verdict.skipped_no_baseline = outcome_counts[TaskOutcome.NO_BASELINE]
    verdict.skipped_no_gradable = outcome_counts[TaskOutcome.NO_GRADABLE_TRIALS]
    verdict.skipped_no_comparable_metrics = outcome_counts[TaskOutcome.NO_COMPARABLE_METRICS]
    verdict.skipped_task_content_changed = outcome_counts[TaskOutcome.TASK_CONTENT_CHANGED]

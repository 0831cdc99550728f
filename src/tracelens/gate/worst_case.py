"""The rule that an error never helps the candidate.

Errors are excluded from the metrics, so that an outage cannot block. That is unbiased only if they are independent of
the candidate, its output and the task. The other errors count as failures in the worst case, which must also pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import sqrt

from tracelens.baselines.records import TaskBaseline
from tracelens.core.run_metrics import RunMetrics
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.thresholds import (
    PairedRun,
    check_failed_trials,
    check_min_score,
    check_slice_floors,
    find_omitted_tasks,
)

# The significance level of the tests of independence. It bounds how often an outage makes a sound agent unevaluable.
_DEPENDENCE_ALPHA = 0.025
# With no error in the baseline, this many in the candidate have a probability of 1/32 under a sign test.
_MIN_CANDIDATE_ONLY_ERRORS = 5


@dataclass(frozen=True)
class WorstCase:
    run_metrics: RunMetrics
    """The run, with the errors that the candidate may have caused as failures."""
    reason: Reason
    """The reason to report if `run_metrics` does not pass."""


def check_worst_case(
    run_metrics: RunMetrics,
    baselines: Mapping[str, TaskBaseline] | None,
    policy: GatePolicy,
    paired_run: PairedRun | None = None,
) -> list[Reason]:
    """Return a reason if a run that would otherwise pass has errors that may hide a regression."""
    if baselines is None and not policy.checks_outputs:
        return []
    worst_case = build_worst_case(run_metrics)
    if worst_case and not _passes_gate(worst_case.run_metrics, baselines, policy):
        return [worst_case.reason]
    if paired_run is None:
        return []

    # The comparison omits these tasks, so counting their errors as failures did not affect it.
    omitted_task_ids = find_omitted_tasks(run_metrics, paired_run)
    if worst_case and any(worst_case.run_metrics.tasks[task_id].gradable_count for task_id in omitted_task_ids):
        return [worst_case.reason]
    return _check_candidate_errors(run_metrics, baselines, policy, paired_run)


def build_worst_case(run_metrics: RunMetrics) -> WorstCase | None:
    """Return the worst case of `run_metrics`, or None if all its errors are consistent with an outage."""
    if task_ids := _find_task_dependent_errors(run_metrics):
        error_count = sum(len(task.error_indexes) for task in run_metrics.tasks.values())
        reason = Reason(ReasonCode.TASK_DEPENDENT_ERRORS, {"error_count": error_count, "task_ids": task_ids})
        return WorstCase(run_metrics.treat_errors_as_failures(), reason)
    if error_count := run_metrics.ambiguous_error_count:
        values = {"error_count": error_count, "causes": _describe_ambiguous_errors(run_metrics)}
        return WorstCase(run_metrics.treat_ambiguous_errors_as_failures(), Reason(ReasonCode.AMBIGUOUS_ERRORS, values))
    return None


def _check_candidate_errors(
    run_metrics: RunMetrics, baselines: Mapping[str, TaskBaseline] | None, policy: GatePolicy, paired_run: PairedRun
) -> list[Reason]:
    """Report errors that are specific to the candidate. Both versions run concurrently, so an outage affects both."""
    candidate_errors = _count_excess_errors(run_metrics, paired_run.baseline_metrics)
    candidate_count = sum(candidate_errors.values())
    baseline_count = sum(_count_excess_errors(paired_run.baseline_metrics, run_metrics).values())
    is_inconclusive = _is_significant_excess(candidate_count, baseline_count)
    if candidate_count and not baseline_count and not is_inconclusive:
        # A few errors may still be an outage, so they matter only if they could change the verdict.
        has_omitted_tasks = bool(find_omitted_tasks(run_metrics, paired_run))
        worst_case_metrics = run_metrics.treat_errors_as_failures()
        is_inconclusive = has_omitted_tasks or not _passes_gate(worst_case_metrics, baselines, policy)
    if not is_inconclusive:
        return []
    values = {
        "task_ids": sorted(candidate_errors),
        "candidate_count": candidate_count,
        "baseline_count": baseline_count,
        "baseline_label": paired_run.baseline_label,
    }
    return [Reason(ReasonCode.CANDIDATE_ERRORS, values)]


def _passes_gate(run_metrics: RunMetrics, baselines: Mapping[str, TaskBaseline] | None, policy: GatePolicy) -> bool:
    if check_min_score(run_metrics, policy) or check_failed_trials(run_metrics, policy):
        return False
    if check_slice_floors(run_metrics, policy).reasons:
        return False
    if baselines is None:
        return True
    from tracelens.gate.baseline_rules import has_possible_regression  # imports NumPy

    # Errors add no cost or tokens, so the limits have the same result in the worst case.
    return not has_possible_regression(run_metrics, baselines, replace(policy, max_increase={}, max_decrease={}))


def _find_task_dependent_errors(run_metrics: RunMetrics) -> list[str]:
    """If infrastructure errors concentrate on particular tasks, return those with several, most affected first."""
    error_counts = {
        task_id: len(task.error_indexes - task.ambiguous_errors)
        for task_id, task in run_metrics.tasks.items()
        if task.has_errors
    }
    task_ids = [task_id for task_id, error_count in error_counts.items() if error_count > 1]
    if not task_ids:
        return []
    from tracelens.gate.error_concentration import compute_concentration_p_value  # imports NumPy

    if compute_concentration_p_value(list(run_metrics.tasks.values())) > _DEPENDENCE_ALPHA:
        return []
    return sorted(task_ids, key=lambda task_id: (-error_counts[task_id], task_id))


def _describe_ambiguous_errors(run_metrics: RunMetrics) -> list[str]:
    tasks = run_metrics.tasks.values()
    grader_error_count = sum(len(task.worst_case_scores) for task in tasks)
    rejection_count = sum(len(task.rejections) for task in tasks)
    other_count = run_metrics.ambiguous_error_count - grader_error_count - rejection_count
    counts_by_cause = {
        "a grader error": grader_error_count,
        "a request that the provider rejected": rejection_count,
        "an error in the agent's server or a stalled model call": other_count,
    }
    return [cause for cause, count in counts_by_cause.items() if count > 0]


def _count_excess_errors(run_metrics: RunMetrics, other_metrics: RunMetrics) -> dict[str, int]:
    """Return by task id how many more errors `run_metrics` has than `other_metrics`, where it has more."""
    differences = {
        task_id: len(task.error_indexes) - len(other_metrics.tasks[task_id].error_indexes)
        for task_id, task in run_metrics.tasks.items()
    }
    return {task_id: difference for task_id, difference in differences.items() if difference > 0}


def _is_significant_excess(candidate_count: int, baseline_count: int) -> bool:
    """Apply a one-sided sign test, in its normal approximation with a continuity correction."""
    if not baseline_count:
        return candidate_count >= _MIN_CANDIDATE_ONLY_ERRORS
    from statistics import NormalDist  # few runs get here, and every run imports this module

    z_score = (candidate_count - baseline_count - 1) / sqrt(candidate_count + baseline_count)
    return z_score > NormalDist().inv_cdf(1 - _DEPENDENCE_ALPHA)

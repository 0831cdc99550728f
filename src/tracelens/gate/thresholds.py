"""The rules that need no statistical test: limits on the mean score, on errors and on failed trials.

Each `check_*` function returns its reasons not to pass the run, or an empty list.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracelens.core.metrics import MEAN_SCORE
from tracelens.core.run_metrics import RunMetrics, drop_missing_values
from tracelens.core.trial import TrialKind
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.verdict import SliceFloor
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean, compute_non_null_mean


@dataclass(frozen=True)
class PairedRun:
    """A baseline version that ran on the same tasks, concurrently with the candidate."""

    baseline_label: str
    baseline_metrics: RunMetrics


@dataclass
class SliceFloorResult:
    floors: list[SliceFloor] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    warnings: list[Reason] = field(default_factory=list)


def check_error_rate(run_metrics: RunMetrics, policy: GatePolicy) -> list[Reason]:
    max_error_rate = policy.effective_max_error_rate
    if max_error_rate is None:
        return []
    error_count = count_excluded_trials(run_metrics)
    trial_count = run_metrics.count_trial_kinds().total()
    if not exceeds_max_error_rate(error_count, trial_count, max_error_rate):
        return []
    values = {"error_count": error_count, "trial_count": trial_count, "max_error_rate": max_error_rate}
    return [Reason(ReasonCode.ERROR_RATE_EXCEEDED, values)]


def check_min_score(run_metrics: RunMetrics, policy: GatePolicy) -> list[Reason]:
    if policy.min_score is None:
        return []
    if policy.adaptive_runs:
        run_metrics = run_metrics.select_common_rounds(policy.adaptive_runs)
    return _check_mean_score(run_metrics, policy.min_score)


def check_slice_floors(run_metrics: RunMetrics, policy: GatePolicy) -> SliceFloorResult:
    """Apply the rule of `check_min_score` to each slice that has a floor."""
    result = SliceFloorResult()
    if not policy.slice_floors:
        return result
    task_ids_by_slice = run_metrics.group_task_ids_by_slice()
    for name, floor in policy.slice_floors.items():
        tasks = {task_id: run_metrics.tasks[task_id] for task_id in task_ids_by_slice.get(name, ())}
        if not tasks:
            continue
        if policy.adaptive_runs:  # these tasks get all planned rounds, and any further trials follow failures
            tasks = {task_id: task.select_first_rounds(policy.adaptive_runs) for task_id, task in tasks.items()}
        slice_metrics = RunMetrics(tasks)
        reasons = _check_mean_score(slice_metrics, floor) or _check_unscored_tasks(slice_metrics, floor)
        result.reasons += [Reason(reason.code, {**reason.values, "slice_name": name}) for reason in reasons]
        mean_score = compute_non_null_mean(slice_metrics.pool_values(MEAN_SCORE))
        is_blocking = any(reason.code is ReasonCode.SCORE_BELOW_MINIMUM for reason in reasons)
        result.floors.append(
            SliceFloor(name=name, floor=floor, tasks=len(tasks), mean_score=mean_score, blocking=is_blocking)
        )
    if empty_slice_names := [name for name in policy.slice_floors if name not in task_ids_by_slice]:
        result.warnings.append(Reason(ReasonCode.FLOORS_NOT_APPLIED, {"slice_names": empty_slice_names}))
    return result


def _check_mean_score(run_metrics: RunMetrics, min_score: float) -> list[Reason]:
    scores = run_metrics.pool_values(MEAN_SCORE)
    if not scores:
        return [Reason(ReasonCode.NO_SCORES)]
    if not is_below_min_score(scores, min_score):
        return []
    values = {"mean_score": compute_mean(scores), "min_score": min_score}
    imputed_scores = _impute_excluded_scores(run_metrics)
    if is_below_min_score(scores + imputed_scores, min_score):
        return [Reason(ReasonCode.SCORE_BELOW_MINIMUM, values)]
    return [Reason(ReasonCode.SCORE_INCONCLUSIVE, values | {"error_count": len(imputed_scores)})]


def _check_unscored_tasks(run_metrics: RunMetrics, floor: float) -> list[Reason]:
    """Return a reason if `floor` is met only without the tasks that have no score. A floor has no error limit."""
    unscored_tasks = {task_id: task for task_id, task in run_metrics.tasks.items() if not task.gradable_count}
    failure_scores = [0.0] * sum(len(task.kinds) for task in unscored_tasks.values())
    if not is_below_min_score(run_metrics.pool_values(MEAN_SCORE) + failure_scores, floor):
        return []
    return [Reason(ReasonCode.FLOOR_TASKS_UNSCORED, {"task_ids": sorted(unscored_tasks)})]


def _impute_excluded_scores(run_metrics: RunMetrics) -> list[float]:
    """Return a score for each trial that an outage may have excluded: its task's mean, or 1 if the task has none."""
    imputed_scores = []
    for task in run_metrics.tasks.values():
        candidate_indexes = task.error_indexes - task.rejections - task.excluded_failures
        if excluded_count := sum(task.scores[run_index] is None for run_index in candidate_indexes):
            task_scores = drop_missing_values(task.scores)
            imputed_scores += [compute_mean(task_scores) if task_scores else 1.0] * excluded_count
    return imputed_scores


def check_failed_trials(run_metrics: RunMetrics, policy: GatePolicy) -> list[Reason]:
    if not policy.require_all_trials_pass:
        return []
    failed_count = run_metrics.count_trial_kinds()[TrialKind.AGENT]
    failed_count += sum(len(task.excluded_failures) for task in run_metrics.tasks.values())
    return [Reason(ReasonCode.TRIALS_FAILED, {"failed_count": failed_count})] if failed_count else []


def check_baseline_error_rate(paired_run: PairedRun, policy: GatePolicy) -> list[Reason]:
    return [
        Reason(ReasonCode.BASELINE_ERROR_RATE_EXCEEDED, {**reason.values, "baseline_label": paired_run.baseline_label})
        for reason in check_error_rate(paired_run.baseline_metrics, policy)
    ]


def check_rejected_requests(run_metrics: RunMetrics, paired_run: PairedRun) -> list[Reason]:
    """Report the rejected tasks that the comparison omits."""
    task_ids = sorted(
        task_id for task_id in find_omitted_tasks(run_metrics, paired_run) if run_metrics.tasks[task_id].rejections
    )
    if not task_ids:
        return []
    return [Reason(ReasonCode.REQUESTS_REJECTED, {"task_ids": task_ids, "baseline_label": paired_run.baseline_label})]


def find_omitted_tasks(run_metrics: RunMetrics, paired_run: PairedRun) -> list[str]:
    """Return the tasks that have a gradable trial only in the baseline, and so cannot be compared."""
    baseline_tasks = paired_run.baseline_metrics.tasks
    return [
        task_id
        for task_id, task in run_metrics.tasks.items()
        if not task.gradable_count and baseline_tasks[task_id].gradable_count
    ]


def count_excluded_trials(run_metrics: RunMetrics) -> int:
    """Return the number of trials that ended in an infrastructure or grader error."""
    kind_counts = run_metrics.count_trial_kinds()
    return kind_counts[TrialKind.INFRA] + kind_counts[TrialKind.GRADER]


def exceeds_max_error_rate(error_count: int, trial_count: int, max_error_rate: float) -> bool:
    return error_count > (max_error_rate + FLOAT_TOLERANCE) * trial_count


def is_below_min_score(scores: Sequence[float], min_score: float) -> bool:
    return compute_mean(scores) < min_score - FLOAT_TOLERANCE

"""The rules for a limit that does not block. They can only prevent a pass, so they add no false positive."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracelens.core.run_metrics import TaskMetrics, drop_missing_values
from tracelens.gate.limits import LimitComparison
from tracelens.gate.metric_coverage import has_more_agent_errors
from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.task_comparison import BaselinesByTask, pair_values
from tracelens.statistics.change_intervals import ChangeEstimator
from tracelens.statistics.samples import Sample, SamplePair

# With fewer trials, a task's baseline has no typical value from which an outlier could differ.
_MIN_SIZE_WITH_OUTLIER = 3


def find_inconclusive_reason(
    tested: LimitComparison, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask, alpha: float
) -> Reason | None:
    """Return a reason not to pass `tested`, which does not block at `alpha`. `tasks` has the run's trials."""
    if tested.is_past_limit and (
        not tested.can_be_significant(alpha) or tested.is_every_round_past_limit or _is_interval_past_limit(tested)
    ):
        return Reason(ReasonCode.LIMIT_UNDERPOWERED, tested.reason_values)
    if not tested.limit.is_increase:
        return None
    trimmed = LimitComparison(tested.limit, _remove_baseline_outlier(tested.value_pairs))
    if trimmed.is_past_limit and _is_interval_past_limit(trimmed):
        return Reason(ReasonCode.LIMIT_MASKED_BY_OUTLIER, trimmed.reason_values)
    return _check_raised_trials(tested, tasks, baselines)


def _is_interval_past_limit(tested: LimitComparison) -> bool:
    """Return whether the whole 95% interval of the change is past the limit."""
    pairs, limit = tested.value_pairs, tested.limit
    direction = 1 if limit.is_increase else -1
    baseline_sign = 1 if sum(pair.baseline.mean for pair in pairs) >= 0 else -1
    scale = 1 + direction * baseline_sign * limit.max_fraction
    estimate = ChangeEstimator(pairs, may_be_rate=False).estimate_change(baseline_scale=scale)
    return estimate is not None and direction * estimate.delta > estimate.half_width


def _remove_baseline_outlier(pairs: Sequence[SamplePair]) -> Sequence[SamplePair]:
    """Return `pairs` without the highest trial of the baseline that has the largest variance."""
    index = max(range(len(pairs)), key=lambda index: pairs[index].baseline.variance)
    baseline = pairs[index].baseline
    if not baseline.rounds or not baseline.variance or baseline.size < _MIN_SIZE_WITH_OUTLIER:
        return pairs
    rounds = list(baseline.rounds)
    rounds[rounds.index(max(drop_missing_values(rounds)))] = None
    trimmed_pair = replace(pairs[index], baseline=Sample.from_rounds(tuple(rounds)))
    return [*pairs[:index], trimmed_pair, *pairs[index + 1 :]]


def _check_raised_trials(
    tested: LimitComparison, tasks: Mapping[str, TaskMetrics], baselines: BaselinesByTask
) -> Reason | None:
    """Return a reason if the agent raises more often than in `baselines`, and those trials carry it past the limit."""
    name = tested.limit.metric_name
    if not any(task.partial_values for task in tasks.values()) or not has_more_agent_errors(name, tasks, baselines):
        return None
    trials = ((baselines[task_id], _include_partial_values(task, name)) for task_id, task in tasks.items())
    extended = LimitComparison(tested.limit, pair_values(trials, name))
    return Reason(ReasonCode.LIMIT_MASKED_BY_ERRORS, extended.reason_values) if extended.is_past_limit else None


def _include_partial_values(task: TaskMetrics, metric_name: str) -> TaskMetrics:
    rounds = [
        task.partial_values.get(run_index, {}).get(metric_name, value)
        for run_index, value in enumerate(task.get_rounds(metric_name))
    ]
    return replace(task, values={metric_name: rounds})

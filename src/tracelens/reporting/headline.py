"""The first line of every report: what decided the status, and the facts without which the status would mislead."""

from tracelens.core.metrics import COST, PASS_RATE, TOKENS, get_metric_spec
from tracelens.gate.verdict import BlockingReason, GateStatus, GateVerdict, MetricVerdict, SuiteChange
from tracelens.reporting.change_tables import select_distinct_changes, was_stopped_by_block
from tracelens.reporting.metric_formatting import format_metric_value, format_relative_change, format_transition
from tracelens.results.models import ReportData
from tracelens.results.ranking import is_blocked_individually
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.support.formatting import format_count, format_list, format_score

_MAX_NAMED_SLICES = 2
_MAX_NAMED_LIMITS = 3
# A smaller change in cost is only in the table.
_MIN_HEADLINE_COST_PERCENT = 10


def describe_status(results: ReportData, gate: GateVerdict) -> str:
    match gate.status:
        case GateStatus.BLOCKED:
            return "; ".join(_list_blocking_causes(results, gate)) or "do not merge"
        case GateStatus.UNEVALUABLE:
            return "the evidence allows no verdict"
        case GateStatus.PASSED:
            return _describe_passed_checks(gate)
    if gate.max_error_rate is not None or gate.min_score is not None:
        return "no output was checked"
    return "no check was requested" if results.gate else "these results hold no verdict"


def list_headline_details(results: ReportData, gate: GateVerdict) -> list[str]:
    """Return the changes that do not block but matter, and the counts of excluded and retried trials."""
    details = []
    if change := _find_notable_suite_change(results, gate):
        details.append(_describe_suite_change(results, change))
    if verdict := _find_notable_cost_change(gate):
        details.append(_describe_metric_change(verdict))
    if excluded_count := results.excluded_count:
        details.append(f"{excluded_count:,} of {format_count(results.total_trials, 'trial')} excluded")
    if retried_count := gate.retried_trials:
        details.append(f"{format_count(retried_count, 'trial')} retried after an infrastructure error")
    return details


def _describe_passed_checks(gate: GateVerdict) -> str:
    checks = []
    if gate.checked:
        checks.append(f"no regression confirmed in {format_count(gate.checked, 'task')}")
    if gate.min_score is not None:
        checks.append(f"the mean score meets the threshold of {gate.min_score:g}")
    if floor_count := len(gate.slice_floors):
        checks.append(f"{format_count(floor_count, 'slice floor')} met")
    return ", and ".join(checks) or "errors are within the limit"


def _list_blocking_causes(results: ReportData, gate: GateVerdict) -> list[str]:
    causes = _list_regression_causes(results, gate)
    exceeded_limits = [verdict for verdict in gate.metrics if verdict.change and verdict.change.blocking]
    causes += map(_describe_metric_change, exceeded_limits[:_MAX_NAMED_LIMITS])
    if (omitted_count := len(exceeded_limits) - _MAX_NAMED_LIMITS) > 0:
        causes.append(f"{format_count(omitted_count, 'more limit')} exceeded")
    if names := [floor.name for floor in gate.slice_floors if floor.blocking]:
        predicate = "is below its floor" if len(names) == 1 else "are below their floors"
        causes.append(f"{_name_slices(names)} {predicate}")
    if results.is_below_min_score:
        mean_score = format_score(results.overall_mean_score, gate.min_score)
        causes.append(f"the mean score {mean_score} is below the threshold of {gate.min_score:g}")
    if drift := next((change for change in gate.drift if change.blocking), None):
        label = format_list([get_metric_spec(drift.metric_name).label])
        reference_text = format_metric_value(drift.metric_name, drift.baseline_mean)
        candidate_text = format_metric_value(drift.metric_name, drift.current_mean)
        causes.append(f"the suite's {label} drifted to {candidate_text} from its reference level of {reference_text}")
    if gate.require_baselines and gate.skipped_no_baseline:
        causes.append(f"{format_count(gate.skipped_no_baseline, 'task')} without a baseline")
    return causes


def _list_regression_causes(results: ReportData, gate: GateVerdict) -> list[str]:
    causes = []
    if task_count := sum(map(is_blocked_individually, gate.tasks)):
        causes.append(f"{format_count(task_count, 'task')} regressed")
    if names := list(dict.fromkeys(change.name for change in gate.slices if change.blocking)):
        causes.append(f"{_name_slices(names)} regressed")
    if suite_change := _find_causal_suite_change(gate):
        causes.append(_describe_suite_change(results, suite_change))
    elif _has_group_regression(gate):
        causes.append("a group of tasks regressed")
    return causes


def _name_slices(names: list[str]) -> str:
    if len(names) > _MAX_NAMED_SLICES:
        return format_count(len(names), "slice")
    return " and ".join(format_list([name]) for name in names)


def _has_group_regression(gate: GateVerdict) -> bool:
    """Return whether some tasks block only together with others, outside any regressed slice."""
    scopes = (regression.grounds for task in gate.tasks for regression in task.regressions)
    return any(scope in (BlockingReason.GROUP, BlockingReason.SUITE) for scope in scopes)


def _find_causal_suite_change(gate: GateVerdict) -> SuiteChange | None:
    """Return the suite's blocking change, unless single tasks or slices account for all that blocks."""
    if gate.status is not GateStatus.BLOCKED or (gate.blocking_regressions and not _has_group_regression(gate)):
        return None
    return next((change for change in select_distinct_changes(gate.suite) if change.blocking), None)


def _find_notable_suite_change(results: ReportData, gate: GateVerdict) -> SuiteChange | None:
    """Return a confirmed change, or a decrease that the count of blocking tasks understates after an early stop."""
    if _find_causal_suite_change(gate):
        return None
    is_cut_short = was_stopped_by_block(gate, results)
    changes = [
        change
        for change in select_distinct_changes(gate.suite)
        if change.tasks > 1 and (change.is_established or (is_cut_short and change.delta < -FLOAT_TOLERANCE))
    ]
    return min(changes, key=lambda change: (not change.blocking, change.delta > 0), default=None)


def _find_notable_cost_change(gate: GateVerdict) -> MetricVerdict | None:
    """Return the verdict on cost, or else on tokens, if it is a confirmed change that is not a cause of the block."""
    verdicts = {verdict.metric_name: verdict for verdict in gate.metrics if verdict.change}
    verdict = verdicts.get(COST) or verdicts.get(TOKENS)
    change = verdict.change if verdict else None
    if change is None or not change.is_established or (change.blocking and gate.status is GateStatus.BLOCKED):
        return None
    is_large = change.delta_percent is None or abs(change.delta_percent) >= _MIN_HEADLINE_COST_PERCENT
    return verdict if is_large else None


def _describe_suite_change(results: ReportData, change: SuiteChange) -> str:
    name = change.metric_name
    text = f"the suite's {format_list([get_metric_spec(name).label])} {format_transition(change)}"
    # The gate averages the tested tasks, and the overall rate pools the trials of all tasks.
    overall_value = results.overall_pass_rate if name == PASS_RATE else results.overall_mean_score
    if format_metric_value(name, overall_value) != format_metric_value(name, change.current_mean):
        text += f" (the mean of {change.tasks:,} tested tasks)"
    return text


def _describe_metric_change(verdict: MetricVerdict) -> str:
    change = verdict.change
    assert change is not None
    label = format_list([get_metric_spec(verdict.metric_name).label])
    if change.delta_percent is None:
        text = f"{label} {format_transition(change)}"
    elif change.delta_percent >= 100 and change.baseline_mean > 0:
        text = f"{label} rose to {1 + change.delta_percent / 100:,.1f} times the baseline"
    else:
        amount = format_relative_change(change.delta_percent).lstrip("+-")
        text = f"{label} {'fell' if change.delta < 0 else 'rose'} by {amount}"
    return f"{text}, past its limit" if change.blocking else text

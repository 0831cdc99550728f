"""The reasons and warnings that the gate's rules return, and the text of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from tracelens.core.metrics import PASS_RATE, get_metric_spec
from tracelens.gate.verdict import TaskOutcome
from tracelens.support.formatting import (
    escape_control_characters,
    format_count,
    format_list,
    format_percent,
    format_score,
)
from tracelens.support.git import format_commit


class ReasonCode(Enum):
    """What a rule found. `decision.py` defines the status that each code leads to."""

    # Missing evidence.
    ERROR_RATE_EXCEEDED = auto()
    BASELINE_ERROR_RATE_EXCEEDED = auto()
    NO_SCORES = auto()
    NO_COMPARED_TASKS = auto()
    TASKS_NOT_COMPARABLE = auto()
    TASKS_MISSING = auto()
    GRADERS_CHANGED = auto()
    CHECKS_REVISED = auto()
    LIMIT_NOT_COMPARABLE = auto()

    # Blocking.
    SCORE_BELOW_MINIMUM = auto()
    REQUIRED_BASELINES_MISSING = auto()
    TASKS_REGRESSED = auto()
    SLICE_REGRESSED = auto()
    GROUP_REGRESSED = auto()
    SUITE_REGRESSED = auto()
    LIMIT_EXCEEDED = auto()
    TRIALS_FAILED = auto()
    DRIFT = auto()

    # Inconclusive.
    SCORE_INCONCLUSIVE = auto()
    AMBIGUOUS_ERRORS = auto()
    TASK_DEPENDENT_ERRORS = auto()
    CANDIDATE_ERRORS = auto()
    SAMPLING_INCOMPLETE = auto()
    BUDGET_EXHAUSTED = auto()
    INSUFFICIENT_POWER = auto()
    UNCONFIRMED_TOTAL_REGRESSION = auto()
    CLUSTERED_FAILURES = auto()
    IDENTICAL_ROUNDS = auto()
    SUSPECTED_OUTAGE = auto()
    REQUESTS_REJECTED = auto()
    LIMIT_UNDERPOWERED = auto()
    LIMIT_MASKED_BY_OUTLIER = auto()
    LIMIT_MASKED_BY_ERRORS = auto()
    FLOOR_TASKS_UNSCORED = auto()

    # Warnings, which do not affect the status.
    BASELINES_MISSING = auto()
    BASELINES_UNUSED = auto()
    TASK_HASHES_MISSING = auto()
    BASELINES_STALE = auto()
    TRIALS_EXCLUDED = auto()
    INFRA_MISMATCH = auto()
    PLANNED_RUN_UNDERPOWERED = auto()
    OUTPUTS_NOT_CHECKED = auto()
    LIMIT_UNCONFIRMED = auto()
    LIMIT_NOT_APPLIED = auto()
    METRIC_NOT_COMPARED = auto()
    FLOORS_NOT_APPLIED = auto()


class MetricGap(Enum):
    """Where a metric has no value."""

    RUN = auto()
    BASELINE = auto()
    BASELINE_TRIALS = auto()
    """In a significantly larger fraction of the baselines' trials than of the run's."""
    BOTH = auto()
    PRICE = auto()
    """On both sides, because the tokens have no price."""


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    values: Mapping[str, Any] = field(default_factory=dict)
    """The values that `format_reason` needs for `code`."""


@dataclass(frozen=True)
class OptionNames:
    """The options and commands that a reason can recommend. The defaults are those of `tracelens run`."""

    run_count: str = "--num-runs"
    deterministic: str = "--deterministic"
    prune_command: str = "tracelens baseline prune"
    save_command: str = "tracelens baseline save --reason TEXT"


DEFAULT_OPTION_NAMES = OptionNames()

SKIP_DESCRIPTIONS = {
    TaskOutcome.NO_BASELINE: "no baseline is stored",
    TaskOutcome.TASK_CONTENT_CHANGED: "the task's content changed since its baseline was stored",
    TaskOutcome.NO_GRADABLE_TRIALS: "every trial ended in an infrastructure or grader error",
    TaskOutcome.NO_COMPARABLE_METRICS: "the baseline has neither pass_rate nor mean_score",
}


def format_reason(reason: Reason, option_names: OptionNames = DEFAULT_OPTION_NAMES) -> str:
    """Return the text of `reason`, in lowercase and without a final period, as a verdict stores it."""
    values = reason.values
    match reason.code:
        case ReasonCode.ERROR_RATE_EXCEEDED:
            return _format_error_rate(values)
        case ReasonCode.BASELINE_ERROR_RATE_EXCEEDED:
            return f"with {values['baseline_label']}, {_format_error_rate(values)}"
        case ReasonCode.NO_SCORES:
            if slice_name := values.get("slice_name"):
                return f"no trial of {format_list([slice_name])} has a score to compare with its floor"
            return "no trial has a score to compare with the minimum score"
        case ReasonCode.NO_COMPARED_TASKS:
            return "no task could be compared with a baseline"
        case ReasonCode.TASKS_NOT_COMPARABLE:
            return _format_skipped_tasks(values["task_ids"], values["outcome"])
        case ReasonCode.TASKS_MISSING:
            return (
                f"the eval set lacks {format_count(len(values['task_ids']), 'task')} with a saved baseline: "
                f"{format_list(values['task_ids'])}. If that is intended, run `{option_names.prune_command}`"
            )
        case ReasonCode.GRADERS_CHANGED:
            changes = [f"{grader_id} ({change})" for grader_id, change in values["change_by_grader"].items()]
            return (
                "the deciding graders differ from those in the baselines of "
                f"{format_count(len(values['task_ids']), 'task')}: {format_list(changes)}. "
                f"If that is intended, run `{option_names.save_command}`"
            )

        case ReasonCode.CHECKS_REVISED:
            return (
                f"the baselines of {format_list(values['task_ids'])} were saved by an earlier release, without a check "
                "that now lowers their scores: expected_tool_calls, a judge's reference column, or an empty or "
                "truncated output. Run the baseline version of the agent with --no-baseline-check, "
                f"and then `{option_names.save_command}`"
            )
        case ReasonCode.LIMIT_NOT_COMPARABLE:
            return f"a limit cannot be checked: {format_metric_gap(values, option_names)}"

        case ReasonCode.SCORE_BELOW_MINIMUM:
            mean_score = format_score(values["mean_score"], values["min_score"])
            if slice_name := values.get("slice_name"):
                label = format_list([slice_name])
                return f"the mean score {mean_score} of {label} is below its floor of {values['min_score']:g}"
            return f"the mean score {mean_score} is below the threshold of {values['min_score']:g}"
        case ReasonCode.REQUIRED_BASELINES_MISSING | ReasonCode.BASELINES_MISSING:
            return _format_skipped_tasks(values["task_ids"], TaskOutcome.NO_BASELINE)
        case ReasonCode.TASKS_REGRESSED:
            tasks = [f"{task_id} ({severity})" for task_id, severity in values["severity_by_task"].items()]
            return f"{len(tasks)} blocking regression(s) at threshold '{values['threshold']}': {format_list(tasks)}"
        case ReasonCode.SLICE_REGRESSED:
            tasks_text = format_count(values["task_count"], "task")
            text = f"in {format_list([values['slice_name']])} ({tasks_text}), the {_format_change(values)}"
            other_names = values["other_slice_names"]
            return f"{text}. Also regressed: {format_list(other_names)}" if other_names else text
        case ReasonCode.GROUP_REGRESSED:
            return f"a group of tasks regressed, which most likely includes {format_list(values['task_ids'])}"
        case ReasonCode.SUITE_REGRESSED:
            return f"the suite's {_format_change(values)}"
        case ReasonCode.LIMIT_EXCEEDED:
            return _format_limit_change(values)
        case ReasonCode.DRIFT:
            return f"{_format_drift(values)}. To accept the new level, run `{option_names.save_command}`"
        case ReasonCode.TRIALS_FAILED:
            return f"{format_count(values['failed_count'], 'trial')} failed, and without a threshold all must pass"

        case ReasonCode.SCORE_INCONCLUSIVE:
            return (
                f"{format_reason(Reason(ReasonCode.SCORE_BELOW_MINIMUM, values))}, but with a score for "
                f"{format_count(values['error_count'], 'excluded trial')} it could have met it. Run again"
            )
        case ReasonCode.AMBIGUOUS_ERRORS:
            return (
                f"{format_count(values['error_count'], 'trial')} ended in {' or '.join(values['causes'])}, and "
                "counting those as failures would block. A regression often causes such errors, "
                "so fix them and run again"
            )
        case ReasonCode.TASK_DEPENDENT_ERRORS:
            return (
                f"{format_count(values['error_count'], 'trial')} had an error and were excluded or retried. "
                f"Unlike those of an outage, the errors recur on {format_list(values['task_ids'])}, and "
                "counting those trials as failures would block. Fix what causes the errors and run again"
            )
        case ReasonCode.CANDIDATE_ERRORS:
            return (
                f"{format_count(values['candidate_count'], 'trial')} ended in an error or a timeout only for this "
                f"version, against {values['baseline_count']:,} only for {values['baseline_label']}, so this version "
                f"may cause them: {format_list(values['task_ids'])}. Fix what causes the errors and run again"
            )
        case ReasonCode.SAMPLING_INCOMPLETE:
            return "the run stopped while the verdict was still inconclusive. Run it to completion"
        case ReasonCode.BUDGET_EXHAUSTED:
            return (
                "the run spent its budget on repeating a task, and a regression is neither confirmed nor ruled out. "
                f"Run it with a higher {option_names.run_count}"
            )
        case ReasonCode.INSUFFICIENT_POWER:
            return (
                f"{format_list(values['task_ids'])} decreased, and this run is too small to confirm any regression. "
                f"{_format_sample_size_advice(values, option_names)}"
            )
        case ReasonCode.UNCONFIRMED_TOTAL_REGRESSION:
            return (
                f"{format_list(values['task_ids'])} went from always passing to never passing, and nothing shows "
                "the agent to be flaky, but there are too few trials to confirm it. "
                f"{_format_sample_size_advice(values, option_names)}"
            )
        case ReasonCode.CLUSTERED_FAILURES:
            return (
                "the suite decreased severely, but its failures are in the same rounds, as after a transient fault. "
                "There are too few rounds to distinguish that from a regression. "
                f"{_format_sample_size_advice(values, option_names)}"
            )
        case ReasonCode.IDENTICAL_ROUNDS:
            return (
                f"{format_list(values['task_ids'])} decreased, but all rounds of {values['sample_label']} are "
                "identical. They count as one observation, which cannot confirm a regression. "
                "If the agent caches its responses, disable the cache and save the baselines again. "
                f"If it never varies, pass {option_names.deterministic}. "
                f"If it rarely varies, raise {option_names.run_count}"
            )
        case ReasonCode.SUSPECTED_OUTAGE:
            return (
                f"the agent raised or timed out in {format_count(values['error_count'], 'consecutive trial')}, "
                "as it would in an outage, and nothing blocks without those. Run again. "
                "If the error is not the agent's, raise it as an InfraError"
            )
        case ReasonCode.REQUESTS_REJECTED:
            return (
                f"the provider rejects {format_list(values['task_ids'])} for this version, "
                f"but not for {values['baseline_label']}"
            )
        case ReasonCode.LIMIT_UNDERPOWERED:
            return (
                f"{_format_limit_change(values)}, and this run is too small to confirm that. "
                f"Raise {option_names.run_count}, or save baselines from more runs. "
                f"If the agent never varies, pass {option_names.deterministic}"
            )
        case ReasonCode.LIMIT_MASKED_BY_OUTLIER:
            return (
                f"without one outlier in the baselines, {_format_limit_change(values)}. "
                f"If that level is intended, run `{option_names.save_command}`"
            )
        case ReasonCode.LIMIT_MASKED_BY_ERRORS:
            return (
                f"the agent raises more often than in the baselines, and with those trials, "
                f"{_format_limit_change(values)}. Fix what causes the errors and run again"
            )
        case ReasonCode.FLOOR_TASKS_UNSCORED:
            return (
                f"every trial of {format_list(values['task_ids'])} was excluded, and counting those as failures "
                f"would put {format_list([values['slice_name']])} below its floor. Run again"
            )

        case ReasonCode.BASELINES_UNUSED:
            return _format_task_warning(values, "a baseline, but no entry in the eval set")
        case ReasonCode.TASK_HASHES_MISSING:
            return _format_task_warning(values, "a baseline without a task_hash, so edits to the task go unnoticed")
        case ReasonCode.BASELINES_STALE:
            return _format_task_warning(values, "a baseline older than its max_age_days")
        case ReasonCode.TRIALS_EXCLUDED:
            return _format_task_warning(values, "trials excluded for infrastructure or grader errors")
        case ReasonCode.INFRA_MISMATCH:
            return _format_task_warning(
                values, "a baseline from other infrastructure, so decreases within the noise band do not block"
            )
        case ReasonCode.PLANNED_RUN_UNDERPOWERED:
            return (
                f"this run is too small to confirm any regression ({format_count(values['task_count'], 'task')}, "
                f"{format_count(values['run_count'], 'run')} each). It passes if no metric decreases, and is "
                f"unevaluable otherwise. Raise {option_names.run_count}, save baselines from more runs, "
                f"or pass {option_names.deterministic}"
            )
        case ReasonCode.OUTPUTS_NOT_CHECKED:
            return (
                "only the error rate was checked, so no output could block. "
                "Pass --baseline-check, or a --min-score above 0"
            )
        case ReasonCode.LIMIT_UNCONFIRMED:
            return f"{_format_limit_change(values)}, but that may be noise. Raise {option_names.run_count} to decide"
        case ReasonCode.LIMIT_NOT_APPLIED:
            return f"a limit does not apply: {format_metric_gap(values, option_names)}"
        case ReasonCode.METRIC_NOT_COMPARED:
            return format_metric_gap(values, option_names)
        case ReasonCode.FLOORS_NOT_APPLIED:
            return f"this run has no task in {format_list(values['slice_names'])}, so no floor applies there"


def format_metric_gap(values: Mapping[str, Any], option_names: OptionNames) -> str:
    """Return the cause and the fix of a metric that cannot be compared."""
    spec = get_metric_spec(values["metric_name"])
    name = format_list([spec.name])
    tasks = f"{format_count(len(values['task_ids']), 'task')} ({format_list(values['task_ids'])})"
    requirement = f". {spec.requirement.removesuffix('.')}" if spec.requirement else ""
    gap: MetricGap = values["gap"]
    match gap:
        case MetricGap.RUN:
            return f"the baselines have {name}, but this run lacks it in trials of {tasks}{requirement}"
        case MetricGap.BASELINE:
            return f"the baselines of {tasks} have no {name}. To store it, run `{option_names.save_command}`"
        case MetricGap.BASELINE_TRIALS:
            return (
                f"this run has {name} in far more trials of {tasks} than the baselines, as after the loss of a cache, "
                f"so its total may have risen. To accept that, run `{option_names.save_command}`"
            )
        case MetricGap.PRICE:
            return f"the cost of {tasks} is unknown, both in this run and in the baselines{requirement}"
        case MetricGap.BOTH:
            return f"neither this run nor the baselines have {name}{requirement}"


def _format_change(values: Mapping[str, Any]) -> str:
    baseline_mean, candidate_mean = values["baseline_mean"], values["candidate_mean"]
    spec = get_metric_spec(values["metric_name"])
    format_mean = format_percent if spec.name == PASS_RATE else spec.format_value
    verb = "fell" if candidate_mean < baseline_mean else "rose"
    return f"{format_list([spec.label])} {verb} from {format_mean(baseline_mean)} to {format_mean(candidate_mean)}"


def _format_limit_change(values: Mapping[str, Any]) -> str:
    limit, baseline_mean, candidate_mean = values["limit"], values["baseline_mean"], values["candidate_mean"]
    spec = get_metric_spec(limit.metric_name)
    amount = f" by {abs(candidate_mean / baseline_mean - 1):,.1%}," if baseline_mean else ""
    return (
        f"{format_list([spec.name])} {'rose' if limit.is_increase else 'fell'}{amount} "
        f"from {spec.format_value(baseline_mean)} to {spec.format_value(candidate_mean)} per trial, "
        f"past the limit of {100 * limit.max_fraction:g}%"
    )


def _format_error_rate(values: Mapping[str, Any]) -> str:
    error_count = values["error_count"]
    trial_count = values["trial_count"]
    return (
        f"{error_count:,} of {trial_count:,} trials ({format_percent(error_count / trial_count)}) ended in "
        f"infrastructure or grader errors; the limit is {format_percent(values['max_error_rate'])}"
    )


def _format_drift(values: Mapping[str, Any]) -> str:
    spec = get_metric_spec(values["metric_name"])
    origin = f", saved on {values['saved_on']}"
    if values["git_commit"]:
        origin += f" at commit {escape_control_characters(format_commit(values['git_commit']))}"
    if values["has_several_ages"]:
        origin += ", and at other times for some tasks"
    return (
        f"the suite's {spec.label} has drifted to {spec.format_value(values['candidate_mean'])} "
        f"from its reference level of {spec.format_value(values['reference_mean'])}{origin}"
    )


def _format_skipped_tasks(task_ids: Sequence[str], outcome: TaskOutcome) -> str:
    task_count = format_count(len(task_ids), "task")
    return f"{task_count} cannot be compared, as {SKIP_DESCRIPTIONS[outcome]}: {format_list(task_ids)}"


def _format_task_warning(values: Mapping[str, Any], description: str) -> str:
    task_ids = values["task_ids"]
    return f"{format_count(len(task_ids), 'task')} with {description}: {format_list(task_ids)}"


def _format_sample_size_advice(values: Mapping[str, Any], option_names: OptionNames) -> str:
    run_count = values["required_run_count"]
    balanced_run_count = values["required_balanced_run_count"]
    sentences = []
    if run_count:
        sentences.append(f"{run_count} runs would decide")
    if balanced_run_count and balanced_run_count != run_count:
        sentences.append(f"{balanced_run_count} runs would decide against a baseline of {balanced_run_count} runs")
    sentences.append(f"If the agent never varies, pass {option_names.deterministic}")
    return ". ".join(sentences)

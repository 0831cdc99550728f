"""The report of `tracelens inspect`: selecting trials from a saved run, and rendering their details as text."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import Field

from tracelens.core.saved_run import RecordedRun
from tracelens.core.task import Task
from tracelens.core.trial import GRADABLE, Trial, TrialKind
from tracelens.gate.verdict import StoredRecord
from tracelens.results.trial_details import (
    OutcomeDetails,
    TrialDetails,
    TruncationLimits,
    TurnDetails,
    build_trial_details,
    get_grader_group,
)
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import escape_control_characters, format_count, format_list

FAILURE_KINDS = (TrialKind.AGENT, TrialKind.INFRA, TrialKind.GRADER)
_TOTALS_KEY_BY_KIND = {
    TrialKind.PASSED: "passed",
    TrialKind.AGENT: "agent_failure",
    TrialKind.INFRA: "infra_error",
    TrialKind.GRADER: "grader_error",
    TrialKind.NOT_RUN: "not_run",
}
_LABEL_WIDTH = 12
_ANSI_RESET = 0
_ANSI_BOLD = 1
_ANSI_COLOR_BY_DIFF_MARKER = {"-": 32, "+": 31}  # the expected line is green, and the actual one red
INVISIBLE_WHITESPACE = re.compile(
    r"((?<! ) +$|(?<=\S) {2,}(?![ \[])|[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff])"
)
"""Trailing spaces, repeated ones except before a diff's `[note]`, and characters that look like a space or nothing."""


class Inspection(StoredRecord):
    """Its fields are the output of `tracelens inspect --json`."""

    source: str
    reference_source: str | None = None
    """The file of the run that `passing` is from, if that is not `source`."""
    total_trials: int
    totals: dict[str, int]
    selected: int
    shown: int
    notes: list[str] = Field(default_factory=list)
    trials: list[TrialDetails]
    passing: dict[str, TrialDetails] = Field(default_factory=dict)
    """A passing trial of each task that has a failure in `trials`, from the reference run if there is one."""

    @property
    def headline(self) -> str:
        totals = ", ".join(f"{count:,} {key.replace('_', ' ')}" for key, count in self.totals.items() if count)
        trial_count = format_count(self.total_trials, "trial")
        return f"{trial_count}: {totals or 'none'}. Showing {self.shown:,} of {self.selected:,} selected."


@dataclass(frozen=True)
class TrialSelection:
    """The result of one scan of a run. It holds indices into the run's trials, which are read from disk on demand."""

    kinds: Collection[TrialKind]
    indices: list[int]
    """The matching trials, sorted by task id and then by run index."""
    kind_counts: Counter[TrialKind]
    """The counts of all trials, matching or not."""
    first_passing_index_by_task: dict[str, int]


class _GradedTrial(NamedTuple):
    score: float
    run_index: int
    trial_index: int
    kind: TrialKind


def select_trials(
    run: RecordedRun,
    kinds: Collection[TrialKind] = (),
    task_ids: Collection[str] = (),
    grader_ids: Collection[str] = (),
    include_lowest_score: bool = False,
) -> TrialSelection:
    """Select the trials of `kinds`, filtered by `task_ids` and `grader_ids` unless those are empty.

    With `include_lowest_score`, also select each task's lowest-scoring graded trial if it passed with a score below 1,
    since a task can block on its scores alone. Raise `InputError` if `run` does not contain one of the ids.
    """
    matches = []
    lowest_trials: dict[str, _GradedTrial] = {}
    kind_counts = Counter[TrialKind]()
    first_passing_index_by_task: dict[str, int] = {}
    run_task_ids = {task.task_id for task in run.tasks}
    run_grader_ids: set[str] = set()
    for index, trial in enumerate(run.trials):
        run_task_ids.add(trial.task_id)
        run_grader_ids.update(outcome.grader_id for outcome in trial.outcomes)
        kind = trial.kind
        kind_counts[kind] += 1
        if kind is TrialKind.PASSED:
            first_passing_index_by_task.setdefault(trial.task_id, index)
        if (task_ids and trial.task_id not in task_ids) or not _matches_graders(trial, grader_ids):
            continue
        if kind in kinds:
            # Among failures alone, those that count come first.
            is_deferred = kind not in GRADABLE and TrialKind.PASSED not in kinds
            matches.append((trial.task_id, is_deferred, trial.run_index, index))
        if include_lowest_score and kind in GRADABLE and (score := trial.aggregate_score) is not None:
            graded_trial = _GradedTrial(score, trial.run_index, index, kind)
            lowest_trials[trial.task_id] = min(graded_trial, lowest_trials.get(trial.task_id, graded_trial))
    for task_id, lowest in lowest_trials.items():
        if lowest.kind not in kinds and lowest.score < 1:
            matches.append((task_id, False, lowest.run_index, lowest.trial_index))
    _validate_ids("task", task_ids, run_task_ids)
    _validate_ids("grader", grader_ids, run_grader_ids | set(map(get_grader_group, run_grader_ids)))
    indices = [index for *_, index in sorted(matches)]
    return TrialSelection(kinds, indices, kind_counts, first_passing_index_by_task)


def _matches_graders(trial: Trial, grader_ids: Collection[str]) -> bool:
    """A passing trial matches if one of `grader_ids` graded it, and any other trial if one of them failed it."""
    if not grader_ids:
        return True
    candidate_ids = [outcome.grader_id for outcome in trial.outcomes if trial.passed or not outcome.passed]
    return any(grader_id in grader_ids or get_grader_group(grader_id) in grader_ids for grader_id in candidate_ids)


def _validate_ids(noun: str, requested_ids: Collection[str], valid_ids: Collection[str]) -> None:
    for requested_id in requested_ids:
        if requested_id not in valid_ids:
            raise InputError(f"These trials have no {noun} {requested_id!r}.{suggest_closest(requested_id, valid_ids)}")


def build_inspection(
    source: str,
    run: RecordedRun,
    selection: TrialSelection,
    *,
    max_trials: int | None,
    limits: TruncationLimits,
    eval_set_tasks: Mapping[str, Task],
    reference_run: RecordedRun | None = None,
    reference_source: str | None = None,
) -> Inspection:
    """Build the details of the first `max_trials` selected trials.

    `eval_set_tasks` supplies the tasks that `run` does not contain. The passing trials for comparison come from
    `reference_run`, which was read from `reference_source`, or else from `run`.
    """
    # A modified task would show an expected output that the trial was never graded against.
    modified_ids = _find_modified_task_ids(run, eval_set_tasks)
    tasks = {task_id: task for task_id, task in eval_set_tasks.items() if task_id not in modified_ids}
    tasks |= {task.task_id: task for task in run.tasks}
    selected_trials = (run.trials[index] for index in selection.indices[:max_trials])
    trials = [build_trial_details(trial, tasks.get(trial.task_id), limits) for trial in selected_trials]

    notes = []
    if ignored_ids := sorted(modified_ids & {trial.task_id for trial in trials}):
        notes.append(f"The eval set has changed since this run, and is not used for: {format_list(ignored_ids)}")
    if TrialKind.PASSED not in selection.kinds and any(trial.kind is TrialKind.PASSED for trial in trials):
        notes.append("A trial that passed is shown if it has the lowest score of its task.")
    if trials and not eval_set_tasks and not run.tasks:
        notes.append("These trials do not carry their tasks. Pass --eval-set to see inputs and expected outputs.")
    if reference_source:
        notes.append(
            f"The selected trials are from {source}, and the passing ones for comparison from {reference_source}."
        )

    reference_selection = select_trials(reference_run) if reference_run else selection
    return Inspection(
        source=source,
        reference_source=reference_source,
        total_trials=len(run.trials),
        totals={key: selection.kind_counts[kind] for kind, key in _TOTALS_KEY_BY_KIND.items()},
        selected=len(selection.indices),
        shown=len(trials),
        notes=notes,
        trials=trials,
        passing=_build_passing_details(trials, reference_run or run, reference_selection, limits),
    )


def _find_modified_task_ids(run: RecordedRun, tasks: Mapping[str, Task]) -> set[str]:
    if run.provenance is None:
        return set()
    measurement = run.provenance.measurement
    return {
        task_id
        for task_id, task in tasks.items()
        if task_id in measurement.task_hashes and not measurement.has_task(task)
    }


def _build_passing_details(
    trials: list[TrialDetails], run: RecordedRun, selection: TrialSelection, limits: TruncationLimits
) -> dict[str, TrialDetails]:
    """Return the first passing trial in `run` of each task that has a failure in `trials`."""
    details_by_task = {}
    for task_id in dict.fromkeys(trial.task_id for trial in trials if trial.kind in FAILURE_KINDS):
        index = selection.first_passing_index_by_task.get(task_id)
        if index is not None:
            details_by_task[task_id] = build_trial_details(run.trials[index], None, limits)
    return details_by_task


def render_inspection(inspection: Inspection, use_color: bool) -> str:
    """Render `inspection` for a terminal. A trial with the same details as the previous one takes a single line."""
    lines = [escape_control_characters(line) for line in (inspection.headline, *inspection.notes)]
    previous_trial: TrialDetails | None = None
    for trial in inspection.trials:
        title = escape_control_characters(f"{trial.task_id}, run {trial.run_index}: {trial.status_description}")
        if previous_trial and _is_duplicate(trial, previous_trial):
            lines.append(f"{title}, as in run {previous_trial.run_index}")
            continue
        is_first_of_task = previous_trial is None or previous_trial.task_id != trial.task_id
        lines += ["", _apply_style(title, _ANSI_BOLD, use_color)]
        if is_first_of_task:
            lines += _format_field("input", trial.task_input)
        lines += _format_trial(trial, use_color)
        if is_first_of_task and (passing_trial := inspection.passing.get(trial.task_id)):
            lines += _format_passing_trial(passing_trial, trial)
        previous_trial = trial
    return "\n".join(lines)


def _format_passing_trial(passing_trial: TrialDetails, failing_trial: TrialDetails) -> list[str]:
    """Format the output and the steps of `passing_trial`. Of a conversation, format the turn that failed."""
    output = passing_trial.actual
    steps = passing_trial.all_steps
    failed_turn_number = failing_trial.failed_turn_number
    if turn := next((turn for turn in passing_trial.turns if turn.number == failed_turn_number), None):
        output = f"turn {turn.number}: {turn.output}"
        steps = turn.steps
    lines = _format_field("passed with", output)
    if steps != failing_trial.all_steps:
        lines += _format_field("its steps", "\n".join(steps))
    return lines


def _is_duplicate(trial: TrialDetails, previous_trial: TrialDetails) -> bool:
    if trial.task_id != previous_trial.task_id:
        return False
    return _format_trial(trial, use_color=False) == _format_trial(previous_trial, use_color=False)


def _format_trial(trial: TrialDetails, use_color: bool) -> list[str]:
    lines = _format_field("error", trial.error_message)
    lines += _format_field("traceback", trial.error_traceback)
    lines += _format_outcomes("graders", trial.trial_outcomes, use_color)
    if trial.diff:
        lines += _format_field("diff", "- expected, + actual")
        lines += [_format_diff_line(line[0], line[1:], use_color) for line in trial.diff]
    else:
        for label, text in trial.output_fields.items():
            lines += _format_field(label.lower(), text)
    lines += _format_field("steps", "\n".join(trial.steps) or None)
    for turn in trial.turns:
        lines += _format_field("", trial.describe_cut_turns(turn))
        lines += _format_turn(turn)
        lines += _format_outcomes("", trial.get_turn_outcomes(turn), use_color)
    return lines + _format_field("end", trial.end_description)


def _format_turn(turn: TurnDetails) -> list[str]:
    lines = _format_field(f"turn {turn.number}", _indent_continuation(f"{turn.user_label}: {turn.user_message}"))
    for step in turn.steps:
        lines += _format_field("", _indent_continuation(f"  {step}"))
    output = "(no response)" if turn.output is None else turn.output
    return lines + _format_field("", _indent_continuation(f"agent: {output}"))


def _indent_continuation(text: str) -> str:
    """A line of a message must not read as the start of another message."""
    return text.replace("\n", "\n       ")


def _format_outcomes(label: str, outcomes: list[OutcomeDetails], use_color: bool) -> list[str]:
    lines: list[str] = []
    for outcome in outcomes:
        text = f"{outcome.grader_id} {outcome.status_description} ({outcome.score:.2f})"
        lines += _format_field("" if lines else label, f"{text}: {outcome.summary}" if outcome.summary else text)
        lines += [_format_diff_line(line[0], line[2:], use_color) for line in outcome.diff]
    return lines


def _format_diff_line(marker: str, text: str, use_color: bool) -> str:
    if marker in _ANSI_COLOR_BY_DIFF_MARKER:
        text = INVISIBLE_WHITESPACE.sub(lambda match: ascii(match[0])[1:-1].replace(" ", "·"), text)
    line = _format_labeled_line("", f"{marker} {text}")
    return _apply_style(line, _ANSI_COLOR_BY_DIFF_MARKER.get(marker, _ANSI_RESET), use_color)


def _format_field(label: str, text: str | None) -> list[str]:
    """Return the lines of `text`, aligned after `label`, or no lines if `text` is None."""
    if text is None:
        return []
    first_line, *continuation_lines = text.split("\n")
    return [_format_labeled_line(label, first_line), *(_format_labeled_line("", line) for line in continuation_lines)]


def _format_labeled_line(label: str, text: str) -> str:
    return escape_control_characters(f"  {label:{_LABEL_WIDTH}}{text}")


def _apply_style(text: str, ansi_code: int, use_color: bool) -> str:
    return f"\x1b[{ansi_code}m{text}\x1b[0m" if use_color else text

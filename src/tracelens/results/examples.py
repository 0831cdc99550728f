"""Selects the trial that explains each task's result, and derives the task's messages from that same trial."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, NamedTuple

from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.task import Task
from tracelens.core.trial import Trial, TrialKind
from tracelens.gate.verdict import GateVerdict
from tracelens.results.models import FailureExample, ReportData
from tracelens.results.ranking import group_regressions, select_tasks_below_floors, sort_by_pass_rate
from tracelens.results.trial_details import TrialDetails, TruncationLimits, build_trial_details, split_feedback
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.support.errors import ReportedError
from tracelens.support.formatting import truncate_text
from tracelens.support.redaction import redact_text

MAX_EXAMPLES = 100
_EXAMPLE_LIMITS = TruncationLimits(max_steps=20, max_characters=1000)
_MAX_MESSAGE_LENGTH = 300

type _ByteRange = tuple[int, int]
"""An offset and a length."""

type GraderScores = Mapping[str, float]
"""A task's mean score by grader id."""


class TrialSpool:
    """Encoded trials in a temporary file. Every `append` must precede the first `read_trial`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size_bytes = 0

    def append(self, encoded_trial: bytes) -> _ByteRange:
        offset = self._size_bytes
        try:
            self._file.write(encoded_trial)
            if offset == 0:  # so that a full disk stops the run after one trial
                self._file.flush()
        except OSError as error:
            raise _build_spool_error(error) from error
        self._size_bytes += len(encoded_trial)
        return offset, len(encoded_trial)

    def read_trial(self, byte_range: _ByteRange) -> Trial:
        offset, length = byte_range
        try:
            self._file.flush()
        except OSError as error:
            raise _build_spool_error(error) from error
        self._file.seek(offset)
        return Trial.model_validate(json.loads(self._file.read(length)))


def _build_spool_error(error: OSError) -> ReportedError:
    return ReportedError(
        f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to move it."
    )


class _SpooledTrial(NamedTuple):
    """Ordered by score and then by run index, so that the selection does not depend on the order of completion."""

    score: float
    run_index: int
    byte_range: _ByteRange
    is_graded: bool
    failure_message: str | None


@dataclass(slots=True)
class _TaskTrials:
    lowest_failing: _SpooledTrial | None = None
    lowest_passing: _SpooledTrial | None = None
    highest_passing: _SpooledTrial | None = None
    first_excluded: _SpooledTrial | None = None

    @property
    def lowest_graded(self) -> _SpooledTrial | None:
        return min(
            (trial for trial in (self.lowest_failing, self.lowest_passing) if trial and trial.is_graded), default=None
        )


class ExampleSelector:
    """The tasks that get an example are known only after the verdict, so the trials wait in `spool`, not in memory."""

    def __init__(self, spool: TrialSpool) -> None:
        self._spool = spool
        self._trials_by_task: dict[str, _TaskTrials] = defaultdict(_TaskTrials)

    def add_trial(self, trial: Trial, kind: TrialKind, encoded_trial: bytes) -> None:
        trials = self._trials_by_task[trial.task_id]
        score = trial.aggregate_score or 0.0
        run_index = trial.run_index
        if kind is TrialKind.PASSED:
            lowest = trials.lowest_passing
            highest = trials.highest_passing
            is_lowest = lowest is None or (score, run_index) < (lowest.score, lowest.run_index)
            is_highest = highest is None or (-score, run_index) < (-highest.score, highest.run_index)
            if is_lowest or is_highest:
                spooled_trial = _SpooledTrial(score, run_index, self._spool.append(encoded_trial), True, None)
                trials.lowest_passing = spooled_trial if is_lowest else lowest
                trials.highest_passing = spooled_trial if is_highest else highest
        elif kind is TrialKind.AGENT:
            lowest = trials.lowest_failing
            if lowest is None or (score, run_index) < (lowest.score, lowest.run_index):
                trials.lowest_failing = self._spool_failure(trial, score, encoded_trial)
        elif trials.first_excluded is None or run_index < trials.first_excluded.run_index:
            trials.first_excluded = self._spool_failure(trial, score, encoded_trial)

    def populate_results(
        self, results: ReportData, tasks: Mapping[str, Task], baseline_scores: Mapping[str, GraderScores]
    ) -> None:
        """Set the examples of `results`, and its tasks' names and messages. `baseline_scores` is by task id."""
        low_score_ids = _find_low_score_task_ids(results)
        counted_examples: dict[str, _SpooledTrial] = {}
        excluded_examples: dict[str, _SpooledTrial] = {}
        for summary in results.task_summaries:
            task_id = summary.task_id
            if (task := tasks.get(task_id)) and task.name != task_id:
                summary.name = _sanitize_message(task.name)
            trials = self._trials_by_task[task_id]
            if trials.first_excluded:
                summary.exclusion_message = summary.problem = trials.first_excluded.failure_message
                excluded_examples[task_id] = trials.first_excluded
            if trials.lowest_failing:
                summary.problem = trials.lowest_failing.failure_message
                counted_examples[task_id] = trials.lowest_failing
            if task_id in low_score_ids and (lowest := trials.lowest_graded):
                trial = self._spool.read_trial(lowest.byte_range)
                message = _describe_low_score(trial, summary.grader_scores or {}, baseline_scores.get(task_id, {}))
                summary.low_score_message = _sanitize_message(message)
                counted_examples[task_id] = lowest
        if counted_examples or excluded_examples:
            examples = excluded_examples | counted_examples
            ranked_ids = [task_id for task_id in _rank_task_ids(results) if task_id in examples]
            ranked_ids.sort(key=lambda task_id: task_id not in counted_examples)
            selected_examples = {task_id: examples[task_id] for task_id in ranked_ids[:MAX_EXAMPLES]}
            results.examples = self._build_examples(selected_examples, tasks)

    def _spool_failure(self, trial: Trial, score: float, encoded_trial: bytes) -> _SpooledTrial:
        message = _sanitize_message(_describe_failure(trial))
        return _SpooledTrial(score, trial.run_index, self._spool.append(encoded_trial), bool(trial.outcomes), message)

    def _build_examples(self, examples: Mapping[str, _SpooledTrial], tasks: Mapping[str, Task]) -> list[FailureExample]:
        passing_trials = {
            task_id: trials.highest_passing
            for task_id, trials in self._trials_by_task.items()
            if trials.highest_passing
        }
        passing_id_by_tags: dict[tuple[str, ...], str] = {}
        for task_id in sorted(passing_trials.keys() & tasks.keys()):
            passing_id_by_tags.setdefault(tuple(tasks[task_id].tags), task_id)
        default_passing_id = min(passing_trials, default=None)

        def select_passing_id(task_id: str) -> str | None:
            """Prefer another passing trial of the same task, then one of a task with the same tags, then any."""
            if task_id in passing_trials:
                return None if passing_trials[task_id] is examples[task_id] else task_id
            similar_id = passing_id_by_tags.get(tuple(tasks[task_id].tags)) if task_id in tasks else None
            return similar_id or default_passing_id

        failure_examples = []
        for task_id, example in examples.items():
            failing_trial = self._read_details(example, tasks.get(task_id))
            passing_trial = None
            if passing_id := select_passing_id(task_id):
                passing_trial = self._read_details(passing_trials[passing_id], tasks.get(passing_id))
            failure_examples.append(FailureExample(failing=failing_trial, passing=passing_trial))
        return failure_examples

    def _read_details(self, trial: _SpooledTrial, task: Task | None) -> TrialDetails:
        return build_trial_details(self._spool.read_trial(trial.byte_range), task, _EXAMPLE_LIMITS)


def _find_low_score_task_ids(results: ReportData) -> set[str]:
    """Return the tasks whose scores count against the run, and whose failures, if any, do not explain that."""
    gate = results.gate
    if gate is None:
        return set()
    task_ids = set()
    for task in gate.tasks:
        metric_names = {
            regression.metric_name
            for regression in task.regressions
            if regression.delta < 0 and (regression.blocking or regression.past_threshold)
        }
        if MEAN_SCORE in metric_names and PASS_RATE not in metric_names:
            task_ids.add(task.task_id)
    if results.is_below_min_score:
        for summary in results.task_summaries:
            if summary.pass_rate == 1 and (summary.mean_score or 0) < (gate.min_score or 0):
                task_ids.add(summary.task_id)
    floor_by_slice = {floor.name: floor.floor for floor in gate.slice_floors if floor.blocking}
    for summary in select_tasks_below_floors(gate, results.task_summaries):
        floor = max(floor_by_slice.get(name, 0) for name in summary.slice_names)
        if summary.pass_rate == 1 and (summary.mean_score or 0) < floor:
            task_ids.add(summary.task_id)
    return task_ids


def _rank_task_ids(results: ReportData) -> list[str]:
    """Return the ids of the tasks that block or miss a floor, of those that decreased, and of the rest by pass rate."""
    gate = results.gate or GateVerdict()
    groups = group_regressions(gate)
    summaries = sort_by_pass_rate(results.task_summaries)
    task_ids = [task.task_id for task, _ in groups.blocking]
    task_ids += [summary.task_id for summary in select_tasks_below_floors(gate, summaries)]
    task_ids += [task.task_id for task, _ in groups.unconfirmed + groups.within_noise_band]
    task_ids += [summary.task_id for summary in summaries]
    return list(dict.fromkeys(task_ids))


def _describe_failure(trial: Trial) -> str:
    """Return why `trial` did not pass: a deciding grader's error, or else its failure, or else the trial's error."""
    for outcome in trial.deciding_outcomes:
        if outcome.grader_error:
            return f"grader {outcome.grader_id} raised {outcome.feedback}"
    if not trial.is_infra_failure:
        for outcome in trial.outcomes:
            if not outcome.passed and not outcome.advisory:
                message = f"failed {outcome.grader_id}"
                return f"{message}: {_summarize_feedback(outcome.feedback)}" if outcome.feedback else message
    return trial.error_message or f"the trial is {trial.status} and has no outcome"


def _describe_low_score(trial: Trial, candidate_scores: GraderScores, baseline_scores: GraderScores) -> str:
    """Name the deciding graders whose mean score decreased or, if none is known to, those that scored below 1."""
    decreases = {
        grader_id: baseline_scores[grader_id] - score
        for grader_id, score in candidate_scores.items()
        if baseline_scores.get(grader_id, 0) > score + FLOAT_TOLERANCE
    }
    outcomes = [outcome for outcome in trial.deciding_outcomes if outcome.grader_id in decreases]
    outcomes = outcomes or [outcome for outcome in trial.deciding_outcomes if outcome.score < 1]
    outcomes.sort(key=lambda outcome: (-decreases.get(outcome.grader_id, 0), outcome.score))
    descriptions = []
    for outcome in outcomes:
        grader_id = outcome.grader_id
        text = f"{grader_id} scored {outcome.score:.3f}"
        if grader_id in decreases:
            text += f", and its mean fell from {baseline_scores[grader_id]:.3f} to {candidate_scores[grader_id]:.3f}"
        descriptions.append(f"{text} ({_summarize_feedback(outcome.feedback)})" if outcome.feedback else text)
    return f"lowest score {trial.aggregate_score:.3f}, in run {trial.run_index}: {'; '.join(descriptions)}"


def _summarize_feedback(feedback: str) -> str:
    """Replace a diff with its first actual line, which shows what the agent did instead."""
    summary, diff = split_feedback(feedback)
    actual = next((line[2:] for line in diff if line.startswith("+")), None)
    return f"{summary}; actual: {actual}" if actual and actual not in summary else summary


def _sanitize_message(message: str) -> str:
    return truncate_text(redact_text(message), _MAX_MESSAGE_LENGTH)

"""Selects the trials for a human reviewer to grade."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from tracelens.calibration.worksheet import ReviewItem
from tracelens.core.record import Record
from tracelens.core.saved_run import RecordedRun
from tracelens.core.task import Task
from tracelens.core.transcript import TranscriptTurn
from tracelens.core.trial import GRADABLE, Trial, TrialKey, TrialKind
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list, format_value, truncate_middle


class ReviewWorksheet(Record):
    strategy: str
    items: list[ReviewItem]


class _GradedTrial(NamedTuple):
    score: float
    passed: bool
    trial_key: TrialKey
    trial_index: int


def _select_diverse(population: list[_GradedTrial], size: int) -> list[_GradedTrial]:
    """Select evenly spaced quantiles of the score."""
    sorted_trials = sorted(population, key=lambda trial: trial.score)
    if len(sorted_trials) <= size:
        return sorted_trials
    last_index = len(sorted_trials) - 1
    return [sorted_trials[round(step * last_index / max(size - 1, 1))] for step in range(size)]


def _select_boundary(population: list[_GradedTrial], size: int) -> list[_GradedTrial]:
    return sorted(population, key=lambda trial: abs(trial.score - 0.5))[:size]


def _select_failures(population: list[_GradedTrial], size: int) -> list[_GradedTrial]:
    failed_trials = [trial for trial in population if not trial.passed]
    return sorted(failed_trials, key=lambda trial: trial.score)[:size]


def _select_random(population: list[_GradedTrial], size: int) -> list[_GradedTrial]:
    return population[:size]


# Each function receives a shuffled population, so that it breaks ties at random.
SAMPLING_STRATEGIES: dict[str, Callable[[list[_GradedTrial], int], list[_GradedTrial]]] = {
    "diverse": _select_diverse,
    "boundary": _select_boundary,
    "failures": _select_failures,
    "random": _select_random,
}


def sample_for_review(
    batch: RecordedRun,
    size: int = 20,
    strategy: str = "diverse",
    seed: int = 0,
    excerpt_chars: int = 280,
    grader: str | None = None,
) -> ReviewWorksheet:
    """Return a worksheet of at most `size` trials of `batch`, excluding those with a grader error.

    The scores are those of `grader` if it is given, and the trials' aggregate scores otherwise.
    """
    if strategy not in SAMPLING_STRATEGIES:
        raise InputError(f"`strategy` must be one of {', '.join(SAMPLING_STRATEGIES)}, got {strategy!r}.")
    population = _collect_graded_trials(batch, grader)
    rng = Random(seed)
    rng.shuffle(population)
    sample = SAMPLING_STRATEGIES[strategy](population, size)
    rng.shuffle(sample)  # so that the order of the rows does not reveal their scores
    tasks = {task.task_id: task for task in batch.tasks}
    items = []
    for graded_trial in sample:
        trial = batch.trials[graded_trial.trial_index]
        items.append(_build_review_item(trial, tasks.get(trial.task_id), graded_trial, excerpt_chars))
    return ReviewWorksheet(strategy=strategy, items=items)


def _collect_graded_trials(batch: RecordedRun, grader_id: str | None) -> list[_GradedTrial]:
    graded_trials = []
    grader_ids: set[str] = set()
    for trial_index, trial in enumerate(batch.trials):
        grader_ids.update(outcome.grader_id for outcome in trial.outcomes)
        if grade := _get_grade(trial, grader_id):
            score, passed = grade
            graded_trials.append(_GradedTrial(score, passed, (trial.task_id, trial.run_index), trial_index))
    if grader_id is not None and grader_id not in grader_ids:
        available_graders = format_list(sorted(grader_ids)) or "none"
        raise InputError(f"These trials have no grader {grader_id!r}. They have {available_graders}.")
    return sorted(graded_trials, key=lambda trial: trial.trial_key)


def _get_grade(trial: Trial, grader_id: str | None) -> tuple[float, bool] | None:
    """Return the score of `trial` and whether it passed, or None if it was not graded."""
    if trial.transcript is None or not trial.outcomes:
        return None
    if grader_id is None:
        kind = trial.kind
        return (trial.aggregate_score or 0.0, kind is TrialKind.PASSED) if kind in GRADABLE else None
    outcome = trial.get_outcome_by_grader(grader_id)
    return (outcome.score, outcome.passed) if outcome and not outcome.grader_error else None


def _format_conversation(turns: list[TranscriptTurn], excerpt_chars: int) -> str:
    """Return the messages before the last output, which has its own column."""
    lines = []
    for turn in turns:
        lines += [f"user: {turn.user_message}", f"agent: {format_value(turn.output)}"]
    return "\n".join(truncate_middle(line, excerpt_chars) for line in lines[:-1])


def _build_review_item(trial: Trial, task: Task | None, graded_trial: _GradedTrial, excerpt_chars: int) -> ReviewItem:
    full_values = {
        "task_input": task.plain_input if task else None,
        "expected": task.expected_output if task else None,
        "output_excerpt": trial.transcript.final_output if trial.transcript else None,
    }
    excerpts = {
        name: truncate_middle(format_value(value), excerpt_chars)
        for name, value in full_values.items()
        if value is not None
    }
    if trial.transcript and trial.transcript.turns:
        excerpts["task_input"] = _format_conversation(trial.transcript.turns, excerpt_chars)
    return ReviewItem(
        task_id=trial.task_id,
        trial_id=trial.trial_id,
        grader_score=graded_trial.score,
        grader_passed=graded_trial.passed,
        **excerpts,
    )

"""The details of one trial as text, truncated for display. The results file and `tracelens inspect` store them."""

import difflib
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import ConversationEnd, StepType, Transcript, TranscriptStep
from tracelens.core.trial import GRADABLE, Trial, TrialKind
from tracelens.gate.verdict import StoredRecord
from tracelens.support.formatting import format_count, format_value, truncate_middle, truncate_text

# difflib takes quadratic time, so only a window of lines from the first difference on is compared.
_MIN_DIFF_WINDOW_LINES = 300
_DIFF_CONTEXT_LINES = 2
_DIFF_HEADER_LINES = 3  # `---`, `+++` and the first `@@`
_KIND_DESCRIPTIONS = {
    TrialKind.PASSED: "passed",
    TrialKind.AGENT: "the agent failed",
    TrialKind.INFRA: "the infrastructure failed",
    TrialKind.GRADER: "a grader failed",
    TrialKind.NOT_RUN: "not run",
}
_END_DESCRIPTIONS = {
    ConversationEnd.USER: "The simulated user ended the conversation.",
    ConversationEnd.MAX_TURNS: "The conversation reached max_turns before the simulated user ended it.",
}
_TURN_ASSERTION_ID = re.compile(r"turn(\d{1,4})\.")
# The ids of assertions are unique only within their task: `turn2.contains`, `task.contains`, `task.contains-2`.
_ASSERTION_ID = re.compile(r"(?P<scope>task|turn(?=\d))\d*\.(?P<name>.+?)(-\d+)?")
_DIFF_LINE_PREFIXES = ("- ", "+ ", "  ")
# Distinguishes a diff of tool calls from a judge's bulleted list.
_CHANGED_CALL = re.compile(r"[-+] [^\s(]+($|\(|  \[)")


@dataclass(frozen=True)
class TruncationLimits:
    max_steps: int = 20
    max_characters: int = 400
    """The limit for each text field."""

    @property
    def max_diff_lines(self) -> int:
        return self.max_characters // 10


class OutcomeDetails(StoredRecord):
    grader_id: str
    passed: bool
    score: float
    grader_error: bool
    advisory: bool
    feedback: str | None
    metrics_text: str | None = None

    @property
    def status_description(self) -> str:
        status = "passed" if self.passed else "failed"
        if self.grader_error:
            status = "crashed"
        return f"{status} (advisory)" if self.advisory else status

    @property
    def reason(self) -> str | None:
        """The feedback or, for a grader that gave none and a score below 1, its metrics."""
        if self.feedback or (self.passed and self.score == 1):
            return self.feedback
        return self.metrics_text

    @property
    def summary(self) -> str:
        """`reason` without its diff."""
        return split_feedback(self.reason or "")[0]

    @property
    def diff(self) -> list[str]:
        return split_feedback(self.reason or "")[1]

    @property
    def turn_number(self) -> int | None:
        """The turn, counted from 1, whose assertion this is."""
        match = _TURN_ASSERTION_ID.match(self.grader_id)
        return int(match[1]) if match else None

    @property
    def is_failure(self) -> bool:
        return not self.passed and not self.advisory


class TurnDetails(StoredRecord):
    number: int
    """Counted from 1. The numbers have a gap where turns were cut."""
    user_message: str
    is_simulated: bool
    output: str | None
    """None if the agent did not respond."""
    duration_ms: float | None
    input_tokens: int
    output_tokens: int
    steps: list[str]

    @property
    def user_label(self) -> str:
        return "simulated user" if self.is_simulated else "user"


class TrialDetails(StoredRecord):
    task_id: str
    task_name: str | None = None
    trial_id: str
    run_index: int
    status: str
    kind: TrialKind
    attempts: int
    duration_ms: float | None
    error_message: str | None
    error_traceback: str | None
    task_input: str | None = None
    expected: str | None = None
    actual: str | None
    diff: list[str] = Field(default_factory=list)
    """Lines that start with `-` (expected), `+` (actual) or a space (both)."""
    outcomes: list[OutcomeDetails]
    steps: list[str]
    """Empty for a conversation, whose steps are in `turns`."""
    turns: list[TurnDetails] = Field(default_factory=list, exclude_if=operator.not_)
    conversation_end: ConversationEnd | None = Field(default=None, exclude_if=operator.not_)

    @property
    def status_description(self) -> str:
        description = "the agent timed out" if self.status == "timeout" else _KIND_DESCRIPTIONS[self.kind]
        if self.kind is TrialKind.AGENT and (turn_number := self.failed_turn_number):
            return f"{description} in turn {turn_number}"
        return description

    @property
    def failed_turn_number(self) -> int | None:
        """The first turn that failed an assertion or got no response."""
        for turn in self.turns:
            if turn.output is None or any(outcome.is_failure for outcome in self.get_turn_outcomes(turn)):
                return turn.number
        return None

    @property
    def end_description(self) -> str | None:
        return _END_DESCRIPTIONS.get(self.conversation_end) if self.conversation_end else None

    @property
    def trial_outcomes(self) -> list[OutcomeDetails]:
        """`sorted_outcomes`, without those that are displayed with their turn."""
        turn_numbers = {turn.number for turn in self.turns}
        return [outcome for outcome in self.sorted_outcomes if outcome.turn_number not in turn_numbers]

    @property
    def all_steps(self) -> list[str]:
        return self.steps or [step for turn in self.turns for step in turn.steps]

    def get_turn_outcomes(self, turn: TurnDetails) -> list[OutcomeDetails]:
        return [outcome for outcome in self.outcomes if outcome.turn_number == turn.number]

    def describe_cut_turns(self, turn: TurnDetails) -> str | None:
        """Return a marker for the turns that were cut directly before `turn`, if any."""
        previous_number = max((other.number for other in self.turns if other.number < turn.number), default=0)
        cut_count = turn.number - previous_number - 1
        return f"[{format_count(cut_count, 'turn')} cut]" if cut_count else None

    @property
    def is_excluded(self) -> bool:
        return self.kind not in GRADABLE

    @property
    def sorted_outcomes(self) -> list[OutcomeDetails]:
        """The outcomes with the deciding ones first, and among those the errors, the failures and the lowest scores."""
        return sorted(
            self.outcomes,
            key=lambda outcome: (outcome.advisory, not outcome.grader_error, outcome.passed, outcome.score),
        )

    @property
    def changed_lines(self) -> list[str]:
        return [line for line in self.diff if line.startswith(("-", "+"))]

    @property
    def output_fields(self) -> dict[str, str]:
        """The expected and the actual output by label. If they are equal, they explain nothing, and there is one."""
        if self.turns and self.expected is None:  # the last turn has the output
            return {}
        if self.actual is None:
            return {} if self.expected is None else {"Expected": self.expected}
        if self.expected is None:
            return {"Actual": self.actual}
        was_compared = self.kind is TrialKind.AGENT and bool(self.outcomes)
        if not self.diff and (was_compared or self.expected == self.actual):
            return {"Output": f"{self.actual} (matches the expected text)"}
        return {"Expected": self.expected, "Actual": self.actual}


def build_trial_details(trial: Trial, task: Task | None, limits: TruncationLimits) -> TrialDetails:
    """Format `trial`, which must contain only JSON values, as one that was read from a file does."""
    max_characters = limits.max_characters
    transcript = trial.transcript
    expected = task.expected_output if task else None
    actual = transcript.final_output if transcript else None
    has_output = actual is not None or bool(trial.outcomes)  # a graded None is an output too
    has_wrong_output = trial.kind is TrialKind.AGENT and expected is not None and bool(trial.outcomes)
    outcomes = [_build_outcome_details(outcome, limits) for outcome in trial.outcomes]
    return TrialDetails(
        task_id=trial.task_id,
        task_name=truncate_text(task.name, max_characters) if task else None,
        trial_id=trial.trial_id,
        run_index=trial.run_index,
        status=trial.status,
        kind=trial.kind,
        attempts=trial.attempts,
        duration_ms=trial.duration_ms,
        error_message=trial.error_message and truncate_middle(trial.error_message, max_characters),
        error_traceback=trial.error_traceback and _truncate_traceback(trial.error_traceback, max_characters),
        task_input=_format_task_input(task, max_characters) if task else None,
        expected=None if expected is None else _format_excerpt(expected, max_characters),
        actual=_format_excerpt(actual, max_characters) if has_output else None,
        diff=_build_diff(expected, actual, limits) if has_wrong_output else [],
        outcomes=outcomes,
        steps=_format_steps(transcript.steps, limits) if transcript and not transcript.turns else [],
        turns=_build_turn_details(transcript, outcomes, limits) if transcript and transcript.turns else [],
        conversation_end=transcript.conversation_end if transcript else None,
    )


def get_grader_group(grader_id: str) -> str:
    """Return the row of `grader_id` in the table of graders. Assertions of one type share a row for all turns."""
    match = _ASSERTION_ID.fullmatch(grader_id)
    return f"{match['scope']}.{match['name']}" if match else grader_id


def split_feedback(feedback: str) -> tuple[str, list[str]]:
    """Return the first line of `feedback` and the lines of the diff that follows it, or else all of it and no lines."""
    summary, *lines = feedback.split("\n")
    is_diff = any(map(_CHANGED_CALL.match, lines)) and all(line.startswith(_DIFF_LINE_PREFIXES) for line in lines)
    return (summary, lines) if is_diff else (feedback, [])


def format_step(step: TranscriptStep, max_characters: int) -> str:
    """Format `step`, truncating each of its values to `max_characters`."""
    text: str = step.step_type
    tool_call = step.tool_call
    if tool_call:
        text += f" {truncate_text(tool_call.tool_name, 80)}({_format_excerpt(tool_call.arguments, max_characters)})"
        if tool_call.result is not None:
            text += f" -> {_format_excerpt(tool_call.result, max_characters)}"
    if step.model:
        text += f" {truncate_text(step.model, 80)}"
    if step.tokens_in or step.tokens_out:
        text += f" ({step.tokens_in or 0:,} in, {step.tokens_out or 0:,} out)"
    if step.content is not None:
        text += f": {_format_excerpt(step.content, max_characters)}"
    error = step.error or (tool_call.error if tool_call else None)
    if error:
        text += f" ERROR {truncate_middle(error, max_characters)}"
    return text


def _format_task_input(task: Task, max_characters: int) -> str | None:
    if not task.is_conversation:
        return _format_excerpt(task.plain_input, max_characters)
    lines = [_format_excerpt(task.input_data, max_characters)] if task.input_data else []
    if task.user:
        lines.append(f"Simulated user: {truncate_middle(task.user.instructions.strip(), max_characters)}")
    return "\n".join(lines) or None


def _build_turn_details(
    transcript: Transcript, outcomes: list[OutcomeDetails], limits: TruncationLimits
) -> list[TurnDetails]:
    """Retain the first and the last turns, `limits.max_steps` in all, and the first one that failed an assertion."""
    numbers = range(1, len(transcript.turns) + 1)
    head, tail = _get_head_and_tail_slices(len(numbers), min(max(limits.max_steps, 2), len(numbers)))
    failed_numbers = [outcome.turn_number for outcome in outcomes if outcome.is_failure and outcome.turn_number]
    retained_numbers = {*numbers[head], *numbers[tail], min(failed_numbers, default=1)}
    details = []
    for number, turn in zip(numbers, transcript.turns, strict=True):
        if number not in retained_numbers:
            continue
        steps = transcript.steps[turn.step_start : turn.step_end]
        inner_steps = [step for step in steps if step.step_type is not StepType.AGENT_OUTPUT]
        details.append(
            TurnDetails(
                number=number,
                user_message=truncate_middle(turn.user_message, limits.max_characters),
                is_simulated=turn.is_simulated,
                output=None if turn.error else _format_excerpt(turn.output, limits.max_characters),
                duration_ms=turn.duration_ms,
                input_tokens=sum(step.tokens_in or 0 for step in steps),
                output_tokens=sum(step.tokens_out or 0 for step in steps),
                steps=_format_steps([_omit_output(step, turn.output) for step in inner_steps], limits),
            )
        )
    return details


def _omit_output(step: TranscriptStep, output: Any) -> TranscriptStep:
    """The turn's output is displayed directly after the model call that wrote it."""
    return step.model_copy(update={"content": None}) if step.content in (output, "") else step


def _truncate_feedback(feedback: str, limits: TruncationLimits) -> str:
    """Truncate a diff by lines, so that each retains its marker."""
    summary, diff = split_feedback(feedback)
    return "\n".join([truncate_middle(summary, limits.max_characters), *_truncate_diff(diff, limits, marker_width=2)])


def _build_outcome_details(outcome: Outcome, limits: TruncationLimits) -> OutcomeDetails:
    metrics_text = ", ".join(f"{name}={value:g}" for name, value in outcome.metrics.items())
    return OutcomeDetails(
        grader_id=outcome.grader_id,
        passed=outcome.passed,
        score=outcome.score,
        grader_error=outcome.grader_error,
        advisory=outcome.advisory,
        feedback=outcome.feedback and _truncate_feedback(outcome.feedback, limits),
        metrics_text=truncate_middle(metrics_text, limits.max_characters) or None,
    )


def _format_excerpt(value: Any, max_characters: int) -> str:
    return truncate_middle(format_value(value), max_characters)


def _truncate_traceback(traceback: str, max_characters: int) -> str:
    """Return the last complete lines of `traceback`, which contain the innermost frames."""
    if len(traceback) > max_characters:
        _, _, traceback = traceback[-max_characters:].partition("\n")
    return traceback.rstrip()


def _format_steps(steps: list[TranscriptStep], limits: TruncationLimits) -> list[str]:
    def format_numbered_steps(indices: range) -> list[str]:
        return [f"{index + 1}. {format_step(steps[index], limits.max_characters)}" for index in indices]

    indices = range(len(steps))
    if len(steps) <= limits.max_steps:
        return format_numbered_steps(indices)
    head, tail = _get_head_and_tail_slices(len(steps), limits.max_steps)
    marker = f"[{len(steps) - limits.max_steps:,} cut]"
    return [*format_numbered_steps(indices[head]), marker, *format_numbered_steps(indices[tail])]


def _build_diff(expected: Any, actual: Any, limits: TruncationLimits) -> list[str]:
    """Return the lines of `TrialDetails.diff`, or none if both values format identically."""
    if isinstance(actual, dict) and len(actual) == 1 and not isinstance(expected, dict):
        [actual] = actual.values()  # unwrap an output such as {"answer": ...}
    expected_lines = format_value(expected, indent=2).split("\n")
    actual_lines = format_value(actual, indent=2).split("\n")
    if expected_lines == actual_lines:
        return []
    first_difference = _count_common_prefix(expected_lines, actual_lines)
    window_end = first_difference + max(_MIN_DIFF_WINDOW_LINES, limits.max_diff_lines)
    window = slice(max(first_difference - _DIFF_CONTEXT_LINES, 0), window_end)
    unified_diff = difflib.unified_diff(
        expected_lines[window], actual_lines[window], lineterm="", n=_DIFF_CONTEXT_LINES
    )
    lines = [" ..." if line.startswith("@@") else line for line in list(unified_diff)[_DIFF_HEADER_LINES:]]
    if first_difference < min(len(expected_lines), len(actual_lines)):
        lines = _elide_common_prefix(
            lines, expected_lines[first_difference], actual_lines[first_difference], limits.max_characters
        )
    if max(len(expected_lines), len(actual_lines)) > window_end:
        lines.append(" [later lines not compared]")
    return _truncate_diff(lines, limits)


def _elide_common_prefix(diff_lines: list[str], expected_line: str, actual_line: str, max_characters: int) -> list[str]:
    """Shorten a long common prefix of the two lines in `diff_lines`, so that truncation preserves their difference."""
    prefix_length = _count_common_prefix(expected_line, actual_line)
    if prefix_length <= max_characters // 2:
        return diff_lines
    start = prefix_length - max_characters // 4
    replacements = {
        f"-{expected_line}": f"-...{expected_line[start:]}",
        f"+{actual_line}": f"+...{actual_line[start:]}",
    }
    return [replacements.get(line, line) for line in diff_lines]


def _truncate_diff(lines: list[str], limits: TruncationLimits, marker_width: int = 1) -> list[str]:
    if len(lines) > limits.max_diff_lines:
        head, tail = _get_head_and_tail_slices(len(lines), limits.max_diff_lines)
        lines = [*lines[head], f"{'':{marker_width}}[{len(lines) - limits.max_diff_lines:,} cut]", *lines[tail]]
    return [line[:marker_width] + truncate_middle(line[marker_width:], limits.max_characters) for line in lines]


def _count_common_prefix(left: Sequence[str], right: Sequence[str]) -> int:
    """Return the number of leading elements, lines or characters, that `left` and `right` have in common."""
    for index, (left_element, right_element) in enumerate(zip(left, right, strict=False)):
        if left_element != right_element:
            return index
    return min(len(left), len(right))


def _get_head_and_tail_slices(length: int, max_length: int) -> tuple[slice, slice]:
    """Return the slices that remain when the middle of a sequence is removed to reduce it to `max_length`."""
    tail_length = max_length // 2
    return slice(max_length - tail_length), slice(length - tail_length, None)

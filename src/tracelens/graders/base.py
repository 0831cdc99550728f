"""The base class and helpers of the built-in rule-based graders."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from tracelens.core.grader import CodeGrader, is_built_in
from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.comparison import OutputText
from tracelens.support.errors import InputError
from tracelens.support.formatting import normalize_field_name, truncate_text

Strings = Sequence[str] | str

EXPECTED_CALLS_FIELD = "expected_tool_calls"
EMPTY_OUTPUT_MESSAGE = "the output is empty"

_MAX_FEEDBACK_LENGTH = 1000
_DEFAULT_REPR = re.compile(r"<.+ at 0x[0-9a-fA-F]+>")


@dataclass(slots=True)
class RuleResult:
    metrics: dict[str, float]
    violations: list[str] = field(default_factory=list)


class RuleGrader(CodeGrader):
    """A grader whose metrics and feedback both come from `examine`."""

    @abstractmethod
    def examine(self, transcript: Transcript, task: Task) -> RuleResult: ...

    @property
    def expectation_fields(self) -> frozenset[str] | None:
        return frozenset() if is_built_in(self) else None

    @property
    def config_fields(self) -> frozenset[str] | None:
        return frozenset() if is_built_in(self) else None

    def compute_metrics(self, transcript: Transcript, task: Task) -> dict[str, float]:
        return self.examine(transcript, task).metrics

    def explain_failure(self, transcript: Transcript, task: Task) -> str | None:
        return format_violations(self.examine(transcript, task).violations) or None

    def is_revised_check(self, outcome: Outcome, transcript: Transcript, task: Task) -> bool:
        # A grader that fails an output for its defect reports no other violation.
        return outcome.feedback is not None and outcome.feedback == find_output_defect(transcript, task)


def format_violations(violations: Sequence[str]) -> str:
    return truncate_text("; ".join(violations), _MAX_FEEDBACK_LENGTH)


def get_expected_output(expected: Any, task: Task, grader_id: str) -> Any:
    """Return `expected`, or else the expected output of `task`. Raise `InputError` if both are None."""
    if expected is None:
        expected = task.expected_output
    if expected is None:
        raise InputError(
            f"Task {task.task_id!r} has no expected output for the grader {grader_id!r}. "
            "Give it expectation.expected_output or a column named 'expected', or give the grader `expected`."
        )
    return expected


def get_expected_calls_column(task: Task) -> Any:
    for name, value in task.metadata.items():
        if "tool" in name.lower() and normalize_field_name(name) == EXPECTED_CALLS_FIELD:
            return value
    return None


def get_output_value(transcript: Transcript, field_name: str | None = None) -> Any:
    """Return the output, or its key `field_name`, which is None if the output lacks it."""
    output = transcript.final_output
    if isinstance(output, BaseModel):
        output = output.model_dump(mode="json")
    if field_name:
        return output.get(field_name) if isinstance(output, Mapping) else None
    return output


def require_output_field(transcript: Transcript, field_name: str | None) -> None:
    output = get_output_value(transcript)
    if field_name and not (isinstance(output, Mapping) and field_name in output):
        raise ValueError(f"the output has no field {field_name!r}")


def get_output_text(transcript: Transcript) -> str:
    output = transcript.final_output
    return "" if output is None else str(output)


def list_earlier_outputs(transcript: Transcript) -> list[tuple[int, Any]]:
    """Return the number and the output of each turn before the last, to which a prohibition also applies.

    A transcript without `conversation_end` stands for one output, and has any turns only as context for a judge.
    """
    if transcript.conversation_end is None:
        return []
    return [(number, turn.output) for number, turn in enumerate(transcript.turns[:-1], 1) if turn.output is not None]


def find_forbidden_texts(transcript: Transcript, substrings: Sequence[str], ignore_case: bool = False) -> list[str]:
    """Return a violation for each of `substrings` that is in the output of any turn."""
    if not substrings:
        return []
    texts = {"": OutputText(transcript.final_output, ignore_case)}
    for number, output in list_earlier_outputs(transcript):
        texts[f" (turn {number})"] = OutputText(output, ignore_case)
    violations = []
    for substring in substrings:
        suffixes = [suffix for suffix, text in texts.items() if text.contains(substring)]
        if suffixes:
            violations.append(f"{substring!r} is forbidden{suffixes[0]}")
    return violations


def is_unexpectedly_empty(transcript: Transcript, task: Task) -> bool:
    """Return whether the output is None or blank, although the expected output of `task` is not the empty string."""
    output = transcript.final_output
    is_empty = output is None or (isinstance(output, str) and not output.strip())
    return is_empty and task.expected_output != ""


def find_output_defect(transcript: Transcript, task: Task) -> str | None:
    """Return why the output must fail a check that only forbids, which text that was never written would pass."""
    if transcript.is_truncated:
        return "the output was truncated by the model's token limit"
    if is_unexpectedly_empty(transcript, task):
        return EMPTY_OUTPUT_MESSAGE
    output = transcript.final_output
    if not isinstance(output, str | dict | list) and _DEFAULT_REPR.fullmatch(str(output)):
        return f"the output is a {type(output).__name__}, which has no text. Return its text from the adapter"
    return None


def compute_pass_fraction(check_count: int, failure_count: int) -> float:
    return (check_count - failure_count) / check_count if check_count else 1.0


def require_perfect_score(score: float) -> tuple[bool, float]:
    """Return the result of `determine_pass` for a grader that passes only at 1."""
    return score == 1, score


def to_string_list(values: Strings | None) -> list[str]:
    """Treat a single string as one item, not as a sequence of characters."""
    if isinstance(values, str):
        return [values]
    return [str(value) for value in values or ()]


def reject_empty_strings(values: Sequence[str], argument_name: str, grader_id: str) -> None:
    if "" in values:
        raise InputError(f"`{argument_name}` of the grader {grader_id!r} has an empty string. Fill it in or remove it.")


def compile_pattern(pattern: str, ignore_case: bool = False) -> re.Pattern[str]:
    if "\b" in pattern:
        raise InputError(
            f"The pattern {pattern!r} has a backspace, which is what \\b means in double quotes. "
            "Use single quotes in YAML, or write \\\\b."
        )
    try:
        return re.compile(pattern, re.IGNORECASE if ignore_case else re.NOFLAG)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{pattern!r} is not a valid regular expression: {error}.") from error

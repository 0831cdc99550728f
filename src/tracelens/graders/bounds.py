"""Pass-or-fail graders that compare one number with inclusive bounds."""

import math

from tracelens.core.grader import GraderConfig
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import (
    RuleGrader,
    RuleResult,
    find_output_defect,
    get_output_text,
    list_earlier_outputs,
    require_perfect_score,
)
from tracelens.support.errors import InputError


class _BoundsGrader(RuleGrader):
    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["within_bounds"])


class LengthGrader(_BoundsGrader):
    def __init__(
        self, grader_id: str, *, min_chars: int = 0, max_chars: int | None = None, config: GraderConfig | None = None
    ) -> None:
        super().__init__(grader_id, config)
        validate_length_bounds(min_chars, max_chars)
        self.min_chars = min_chars
        self.max_chars = max_chars

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        only_forbids = self.min_chars <= 0 and self.max_chars != 0
        if only_forbids and (defect := find_output_defect(transcript, task)):
            return _fail(defect)
        length = len(get_output_text(transcript))
        if length < self.min_chars:
            return _fail(f"length is {length:g}, under {self.min_chars:g}")
        if self.max_chars is not None and length > self.max_chars:
            return _fail(f"length is {length:g}, over {self.max_chars:g}")
        for number, output in list_earlier_outputs(transcript):
            if self.max_chars and len(str(output)) > self.max_chars:
                return _fail(f"length is {len(str(output)):g}, over {self.max_chars:g} (turn {number})")
        return RuleResult({"within_bounds": 1})


def validate_length_bounds(min_chars: int, max_chars: int | None) -> None:
    """Raise `InputError` if every length, or no length, is within the bounds."""
    if max_chars is None and min_chars <= 0:
        raise InputError("this would pass everything. Set min_chars or max_chars.")
    if max_chars is not None and min_chars > max_chars:
        raise InputError(f"min_chars ({min_chars}) is above max_chars ({max_chars}).")


class MetadataLimitGrader(_BoundsGrader):
    """Passes if `transcript.metadata[key]` is at most `max_value`. A missing value fails, with `missing_hint`."""

    def __init__(
        self, grader_id: str, *, key: str, max_value: float, missing_hint: str = "", config: GraderConfig | None = None
    ) -> None:
        super().__init__(grader_id, config)
        if not math.isfinite(max_value):
            raise InputError(f"max_value of the grader {grader_id!r} must be finite, got {max_value}.")
        self.key = key
        self.max_value = max_value
        self.missing_hint = missing_hint

    def is_output_check(self) -> bool:
        return False

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        if transcript.metadata.get(self.key) is None:
            raise ValueError(f"{self.key} is unknown. {self.missing_hint}".rstrip())

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        value = transcript.metadata.get(self.key)
        if value is None:
            return _fail(f"{self.key} is unknown. {self.missing_hint}".rstrip())
        if value <= self.max_value:
            return RuleResult({"within_bounds": 1})
        return _fail(f"{self.key} is {value:g}, over {self.max_value:g}")


def _fail(violation: str) -> RuleResult:
    return RuleResult({"within_bounds": 0}, [violation])

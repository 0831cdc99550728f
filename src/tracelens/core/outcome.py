"""The result of one grader for one trial."""

import math
import operator
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, GetPydanticSchema

from tracelens.core.record import Record, generate_id, get_current_time
from tracelens.support.errors import format_exception

# Strict JSON has no NaN, so a NaN metric is written as null, and null is read as NaN.
_NullAsNan = Annotated[None, AfterValidator(lambda _: math.nan)]
_MetricValue = Annotated[float, GetPydanticSchema(lambda _, build_schema: build_schema(float | _NullAsNan))]


class GradeLevel(StrEnum):
    EXCELLENT = "excellent"
    GOOD = "good"
    ACCEPTABLE = "acceptable"
    POOR = "poor"
    FAIL = "fail"


_GRADE_THRESHOLDS = (
    (0.9, GradeLevel.EXCELLENT),
    (0.7, GradeLevel.GOOD),
    (0.5, GradeLevel.ACCEPTABLE),
    (0.3, GradeLevel.POOR),
    (0.0, GradeLevel.FAIL),
)


class Outcome(Record):
    outcome_id: str = Field(default_factory=generate_id)
    trial_id: str
    grader_id: str
    passed: bool
    score: float = Field(ge=0, le=1)
    grader_error: bool = False
    advisory: bool = False
    """Whether the user set the grader's policy to `warn` or `track`, so that this outcome decides nothing."""
    score_with_advisory: float | None = Field(default=None, ge=0, le=1, exclude_if=operator.is_none)
    """A composite's mean over all members, if some are advisory. Baselines without grader hashes may contain it."""
    revised_check: bool = Field(default=False, exclude_if=operator.not_)
    """Whether the score is below 1 under a check that baselines without grader hashes were measured without."""
    metrics: dict[str, _MetricValue] = Field(default_factory=dict)
    grade_level: GradeLevel | None = None
    feedback: str | None = None
    reasoning: str | None = None
    confidence: float | None = None
    graded_at: datetime = Field(default_factory=get_current_time)
    grading_duration_ms: float | None = None
    human_grader_id: str | None = None

    def model_post_init(self, context: Any, /) -> None:
        if self.grade_level is None:
            for min_score, level in _GRADE_THRESHOLDS:
                if self.score >= min_score:
                    self.grade_level = level
                    return

    def get_score_with_advisory(self) -> float:
        return self.score if self.score_with_advisory is None else self.score_with_advisory


class Crash(Outcome):
    """The outcome of a grader that raised. The runner uses `cause` to detect an infrastructure error."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    cause: BaseException = Field(exclude=True)

    @classmethod
    def of(cls, grader_id: str, error: BaseException) -> Crash:
        return cls(
            trial_id="",
            grader_id=grader_id,
            passed=False,
            score=0.0,
            grader_error=True,
            feedback=format_exception(error),
            cause=error,
        )

    def without_cause(self) -> Outcome:
        return Outcome(**self.model_dump())

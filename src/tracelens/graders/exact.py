"""The grader of equality with an expected output."""

from typing import Any

from tracelens.core.grader import EvalPolicy, GraderConfig
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import (
    RuleGrader,
    RuleResult,
    get_expected_output,
    get_output_value,
    require_output_field,
    require_perfect_score,
)
from tracelens.graders.comparison import matches_expected
from tracelens.support.formatting import truncate_text


class ExactMatchGrader(RuleGrader):
    """Compares the output, or its key `field`, with `expected` or else the task's expected output.

    A string also matches the value that it encodes, and a scalar output matches any item of an expected list.
    """

    default_policy = EvalPolicy.GATE

    def __init__(
        self,
        grader_id: str = "exact_match",
        *,
        field: str | None = None,
        expected: Any = None,
        ignore_case: bool = False,
        trim: bool = True,
        config: GraderConfig | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        self.field = field
        self.expected = expected
        self.ignore_case = ignore_case
        self.trim = trim

    @property
    def reads_expected_output(self) -> bool:
        return self.expected is None

    def check_task(self, task: Task) -> None:
        if self.expected is None:
            task.validate_expected_columns()
        get_expected_output(self.expected, task, self.grader_id)

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        require_output_field(transcript, self.field)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        expected = get_expected_output(self.expected, task, self.grader_id)
        actual = get_output_value(transcript, self.field)
        if matches_expected(actual, expected, self.ignore_case, self.trim, is_cell=self.expected is None):
            return RuleResult({"correct": 1.0})
        violation = f"expected {truncate_text(repr(expected), 200)}, got {truncate_text(repr(actual), 200)}"
        return RuleResult({"correct": 0.0}, [violation])

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["correct"])

"""The grader of a number within a tolerance."""

import math
import re
from decimal import Decimal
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
from tracelens.graders.comparison import list_acceptable_answers, normalize_text, parse_number
from tracelens.support.errors import InputError
from tracelens.support.formatting import truncate_text

# Not the digits of an identifier such as A100. A currency symbol may follow the sign.
_NUMBER_IN_TEXT = re.compile(
    r"(?<![\w.,])(?P<sign>[-\u2212\u2013]?)[$€£¥]?"
    r"(?P<digits>\.?\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?(?: ?[¼-¾⅐-⅞]|[²³¹⁰⁴-⁹])?)"
    r"(?:[ -]?(?P<scale>(?ai:hundred|thousand|million|billion|trillion|bn))\b)?"
)
_EXPONENT_BY_SCALE = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "bn": 9, "trillion": 12}
_MAX_QUOTED_LENGTH = 200


class NumericGrader(RuleGrader):
    """Passes if the output, or its key `field`, is within either tolerance of `expected` or the expected output.

    A text must contain exactly one number, so that an output cannot pass by listing several.
    """

    default_policy = EvalPolicy.GATE

    def __init__(
        self,
        grader_id: str = "numeric",
        *,
        expected: Any = None,
        tolerance: float = 0.0,
        relative_tolerance: float = 0.0,
        field: str | None = None,
        config: GraderConfig | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        for name, value in {"tolerance": tolerance, "relative_tolerance": relative_tolerance}.items():
            if not 0 <= value < math.inf:
                raise InputError(f"{name} of the grader {grader_id!r} must be finite and not negative, got {value}.")
        self.expected = expected
        self.tolerance = tolerance
        self.relative_tolerance = relative_tolerance
        self.field = field

    @property
    def reads_expected_output(self) -> bool:
        return self.expected is None

    def check_task(self, task: Task) -> None:
        if self.expected is None:
            task.validate_expected_columns()
        self._parse_expected_numbers(task)

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        require_output_field(transcript, self.field)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        expected_numbers = self._parse_expected_numbers(task)
        output = get_output_value(transcript, self.field)
        numbers = _find_numbers(output)
        expected_text = " or ".join(map(str, expected_numbers))
        if len(numbers) != 1 or (actual := numbers.pop()) is None:
            quoted_output = truncate_text(repr(output), _MAX_QUOTED_LENGTH)
            return RuleResult({"correct": 0}, [f"expected exactly one number, {expected_text}, got {quoted_output}"])
        if any(abs(actual - number) <= self._compute_tolerance(number) for number in expected_numbers):
            return RuleResult({"correct": 1})
        tolerance = float(max(map(self._compute_tolerance, expected_numbers)))
        return RuleResult({"correct": 0}, [f"expected {expected_text} ± {tolerance:g}, got {actual}"])

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["correct"])

    def _compute_tolerance(self, expected: Decimal) -> Decimal:
        """Decimal arithmetic, in which 1.1 is within 0.1 of 1."""
        return max(Decimal(str(self.tolerance)), Decimal(str(self.relative_tolerance)) * abs(expected))

    def _parse_expected_numbers(self, task: Task) -> list[Decimal]:
        numbers = []
        for answer in list_acceptable_answers(get_expected_output(self.expected, task, self.grader_id)):
            number = parse_number(answer)
            if number is None:
                raise InputError(
                    f"Task {task.task_id!r}: the grader {self.grader_id!r} needs a number as its expected value, "
                    f"got {truncate_text(repr(answer), _MAX_QUOTED_LENGTH)}."
                )
            numbers.append(number)
        return numbers


def _find_numbers(output: Any) -> set[Decimal | None]:
    """Return the distinct numbers in `output`. None stands for digits that are not a number, such as 1.2.3 or 5½."""
    number = parse_number(output)
    if number is not None or not isinstance(output, str):
        return {number}
    return set(map(_parse_match, _NUMBER_IN_TEXT.finditer(normalize_text(output))))


def _parse_match(match: re.Match[str]) -> Decimal | None:
    number = parse_number(("-" if match["sign"] else "") + match["digits"])
    if number is None or not match["scale"]:
        return number
    return number.scaleb(_EXPONENT_BY_SCALE[match["scale"].casefold()])

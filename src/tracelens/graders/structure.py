"""Graders of the output's structure: a JSON Schema, a pydantic model, or constraints on its fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from tracelens.core.grader import EvalPolicy, GraderConfig
from tracelens.core.record import Record
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import (
    RuleGrader,
    RuleResult,
    compute_pass_fraction,
    find_forbidden_texts,
    find_output_defect,
    require_perfect_score,
)
from tracelens.graders.comparison import OutputText, is_equal, normalize_text
from tracelens.graders.json_extraction import extract_json_values
from tracelens.graders.schema_validation import create_schema_validator, describes_object
from tracelens.support.errors import InputError
from tracelens.support.imports import import_object
from tracelens.support.json_reader import parse_strict_json
from tracelens.support.validation import format_location, validate_model


class JsonSchemaGrader(RuleGrader):
    """With `parse_text`, a string output is parsed as JSON, and the parsed value is validated.

    With `extract`, one JSON object or array within the string must be valid. With either, `schema` is optional.
    """

    default_policy = EvalPolicy.GATE

    def __init__(
        self,
        grader_id: str,
        *,
        schema: dict[str, Any] | None = None,
        parse_text: bool = False,
        extract: bool = False,
        config: GraderConfig | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        self.schema = schema
        self.parse_text = parse_text
        self.extract = extract or None  # None if unset, which the grader's hash omits
        if schema is None and not (parse_text or extract):
            raise InputError(f"The grader {grader_id!r} would pass everything. Set `schema`, or `parse_text: true`.")
        self._validator = None if schema is None else create_schema_validator(schema, grader_id)
        self._requires_object = schema is not None and describes_object(schema)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        violations = self._find_violations(transcript.final_output)
        return RuleResult({"schema_valid": float(not violations), "error_count": len(violations)}, violations)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["schema_valid"])

    def _find_violations(self, output: Any) -> list[str]:
        if self._validator is None and not isinstance(output, str | dict | list | int | float | BaseModel):
            return [f"the output is a {type(output).__name__}, not JSON"]
        if self.extract and isinstance(output, str):
            results = map(self._validate_value, extract_json_values(output))
            return min(results, key=len, default=["the output contains no JSON object or array"])
        if self.parse_text and isinstance(output, str):
            try:
                output = parse_strict_json(output)
            except ValueError as error:
                return [
                    f"the output is not JSON, which allows no surrounding text, NaN or duplicate key (parser: {error})"
                ]
        return self._validate_value(output)

    def _validate_value(self, output: Any) -> list[str]:
        if self._validator is None:
            return []
        if isinstance(output, BaseModel):
            output = output.model_dump(mode="json")
        if self._requires_object and not isinstance(output, dict):
            return [f"the output is a {type(output).__name__}, not an object"]
        return [f"{error.json_path}: {error.message}" for error in self._validator.iter_errors(output)]


class StructuredOutputGrader(RuleGrader):
    """`model_path` is the import path of a pydantic model."""

    default_policy = EvalPolicy.GATE

    def __init__(self, grader_id: str, *, model_path: str, config: GraderConfig | None = None) -> None:
        super().__init__(grader_id, config)
        self.model_path = model_path

    def check_task(self, task: Task) -> None:
        self._import_model()

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        violations = self._find_violations(transcript.final_output)
        return RuleResult({"parse_valid": float(not violations), "validation_errors": len(violations)}, violations)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["parse_valid"])

    def _find_violations(self, output: Any) -> list[str]:
        if not isinstance(output, dict):
            return [f"the output is a {type(output).__name__}, not a dict"]
        try:
            self._import_model().model_validate(output)
        except ValidationError as error:
            return [f"{format_location(details['loc'])}: {details['msg']}" for details in error.errors()]
        return []

    def _import_model(self) -> type[BaseModel]:
        model = import_object(self.model_path)
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise InputError(f"model_path: {self.model_path} is not a pydantic model.")
        return model


_REQUIRED_CONSTRAINT_FIELDS = {
    "must_include": ["value"],
    "must_not_include": ["value"],
    "numeric_range": ["field"],
    "enum": ["field", "values"],
}
_OPTIONAL_CONSTRAINT_FIELDS = {"numeric_range": ["min", "max"]}


class _Constraint(Record):
    type: Literal["must_include", "must_not_include", "numeric_range", "enum"]
    value: str | None = None
    field: str | None = None
    min: float | None = None
    max: float | None = None
    values: list[Any] | None = None

    @model_validator(mode="after")
    def _require_fields(self) -> Self:
        required_fields = _REQUIRED_CONSTRAINT_FIELDS[self.type]
        missing_fields = [name for name in required_fields if not getattr(self, name)]
        if missing_fields:
            raise ValueError(f"{self.type} needs {' and '.join(missing_fields)}.")
        accepted_fields = ["type", *required_fields, *_OPTIONAL_CONSTRAINT_FIELDS.get(self.type, ())]
        for name, value in self:
            if value is not None and name not in accepted_fields:
                raise ValueError(f"{name} has no effect on {self.type}. Remove it.")
        return self

    def find_violation(self, transcript: Transcript) -> str | None:
        output = transcript.final_output
        if self.type == "must_include":
            return None if OutputText(output).contains(self.value or "") else f"{self.value!r} is missing"
        if self.type == "must_not_include":
            return next(iter(find_forbidden_texts(transcript, [self.value or ""])), None)
        if not isinstance(output, Mapping) or self.field not in output:
            return f"the field {self.field!r} is missing"
        actual = output[self.field]
        if self.type == "enum":
            is_listed = any(_is_enum_value(actual, value) for value in self.values or ())
            return None if is_listed else f"{self.field} is {actual!r}, not one of {self.values}"
        lower_bound = -math.inf if self.min is None else self.min
        upper_bound = math.inf if self.max is None else self.max
        is_number = isinstance(actual, int | float) and not isinstance(actual, bool)
        if is_number and lower_bound <= actual <= upper_bound:
            return None
        return f"{self.field} is {actual!r}, not in {lower_bound:g}..{upper_bound:g}"


def _is_enum_value(actual: Any, value: Any) -> bool:
    """An enum constrains the type too, so a text is never read as a number or a boolean."""
    if isinstance(actual, str):
        return isinstance(value, str) and normalize_text(actual) == normalize_text(value)
    return actual == value or is_equal(actual, value)


class ConstraintGrader(RuleGrader):
    default_policy = EvalPolicy.GATE

    def __init__(
        self, grader_id: str, *, constraints: Sequence[Mapping[str, Any]], config: GraderConfig | None = None
    ) -> None:
        super().__init__(grader_id, config)
        self.constraints = [
            validate_model(_Constraint, constraint, f"Constraint {number} of {grader_id!r}")
            for number, constraint in enumerate(constraints, 1)
        ]
        if not self.constraints:
            raise InputError(f"The grader {grader_id!r} would pass everything. Add a constraint to `constraints`.")

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        only_forbids = all(constraint.type == "must_not_include" for constraint in self.constraints)
        if only_forbids and (defect := find_output_defect(transcript, task)):
            return RuleResult({"constraints_met": 0, "violations": len(self.constraints)}, [defect])
        results = [constraint.find_violation(transcript) for constraint in self.constraints]
        violations = [violation for violation in results if violation]
        metrics = {
            "constraints_met": compute_pass_fraction(len(results), len(violations)),
            "violations": len(violations),
        }
        return RuleResult(metrics, violations)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        return require_perfect_score(metrics["constraints_met"])

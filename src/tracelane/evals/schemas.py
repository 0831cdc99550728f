"""The schemas of a suite file and of an eval request. Policies store a hash of the assertions' serialized fields."""

import operator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tracelane.prompts.names import EnvironmentName
from tracelane.prompts.schemas import Label, UnitInterval
from tracelens.core.record import Record, canonical_json, compute_sha256
from tracelens.support.json_reader import read_json
from tracelens.support.validation import validate_model

RubricName = Literal["answers_the_question", "groundedness", "instruction_following"]
CONVERSATION_ERROR = (
    "a gateway eval makes one model call for a case, so it cannot run `turns` or `user`. "
    "Put the earlier turns in `messages`, or use `tracelens run` and `tlane eval publish`."
)


class _AssertionModel(Record):
    model_config = ConfigDict(allow_inf_nan=False, serialize_by_alias=True)


class TextAssertion(_AssertionModel):
    kind: Literal["contains", "not_contains", "regex"]
    value: str = Field(min_length=1, max_length=100_000)


class ExactMatchAssertion(_AssertionModel):
    kind: Literal["exact_match"]
    value: str | None = None
    trim: bool = True


class JsonSchemaAssertion(_AssertionModel):
    kind: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class LengthAssertion(_AssertionModel):
    kind: Literal["length_bounds"]
    min_chars: int | None = Field(default=None, ge=0)
    max_chars: int | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        from tracelens.graders.bounds import validate_length_bounds  # commands import this module at start-up

        validate_length_bounds(self.min_chars or 0, self.max_chars)
        return self


class LimitAssertion(_AssertionModel):
    kind: Literal["max_latency_ms", "max_cost_usd"]
    value: float = Field(ge=0)


class BuiltInRubric(_AssertionModel):
    source: Literal["built_in"]
    name: RubricName


class StoredRubric(_AssertionModel):
    source: Literal["prompt_version"]
    prompt_version_id: Label


class JudgeAssertion(_AssertionModel):
    kind: Literal["llm_judge"]
    rubric: BuiltInRubric | StoredRubric = Field(discriminator="source")
    min_score: UnitInterval
    model: Label | None = None


class DescribedAssertion(_AssertionModel):
    """An assertion in the syntax of a config file's `graders`. The grader registry validates its other fields."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["described"] = Field(exclude=True)
    type: str


def _tag_description(value: Any) -> Any:
    if isinstance(value, str):
        value = {"type": value}
    if isinstance(value, dict) and "type" in value and "kind" not in value:
        return value | {"kind": "described"}
    return value


Assertion = Annotated[
    TextAssertion
    | ExactMatchAssertion
    | JsonSchemaAssertion
    | LengthAssertion
    | LimitAssertion
    | JudgeAssertion
    | DescribedAssertion,
    Field(discriminator="kind"),
    BeforeValidator(_tag_description),
]


def _validate_assertions(assertions: list[Assertion]) -> list[Assertion]:
    if sum(isinstance(assertion, JudgeAssertion) for assertion in assertions) > 1:
        raise ValueError('a run may have one llm_judge. Write the others as {"type": "judge"}.')
    return assertions


Assertions = Annotated[list[Assertion], Field(max_length=200), AfterValidator(_validate_assertions)]


def hash_assertions(assertions: list[Assertion]) -> str:
    return compute_sha256(canonical_json([assertion.model_dump() for assertion in assertions]))


class InlineCase(Record):
    name: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1)
    expected: Any = None
    metadata: dict[str, Any] | None = None
    assertions: list[str | dict[str, Any]] = Field(default_factory=list, max_length=200, exclude_if=operator.not_)

    @model_validator(mode="before")
    @classmethod
    def _reject_conversation(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.keys() & {"turns", "user"}:
            raise ValueError(CONVERSATION_ERROR)
        return fields


class Suite(Record):
    assertions: Assertions = Field(default_factory=list)
    """Applied to every case. It may be empty if every case has assertions."""
    cases: list[InlineCase] | None = Field(default=None, min_length=1)
    model: Label | None = None
    suite_name: Label = "default"


def read_suite(path: Path) -> Suite:
    return validate_model(Suite, read_json(path), str(path))


class InlineCases(Record):
    source: Literal["inline"]
    items: list[InlineCase] = Field(min_length=1, max_length=100_000)


class DatasetCases(Record):
    source: Literal["dataset"]
    dataset_id: Label
    snapshot_id: Label | None = None


class TraceCases(Record):
    source: Literal["traces"]
    since_hours: float = Field(default=24, gt=0, le=100_000)
    model: Label | None = None
    limit: int = Field(default=50, ge=1, le=10_000)


class EvalRequest(Record):
    prompt_version_id: Label
    cases: InlineCases | DatasetCases | TraceCases = Field(discriminator="source")
    assertions: Assertions = Field(default_factory=list)
    suite_name: Label = "default"
    model: Label | None = None
    threshold: UnitInterval | None = None
    """Without one, every case must pass."""
    max_error_rate: UnitInterval | None = None
    against: EnvironmentName | None = None
    deterministic: bool = False
    runs: int | None = Field(default=None, ge=1, le=100)
    concurrency: int = Field(default=8, ge=1, le=64)
    case_timeout: float = Field(default=120, gt=0, le=3600)

    @model_validator(mode="after")
    def _reject_ineffective_settings(self) -> Self:
        if self.deterministic and not self.against:
            raise ValueError("--deterministic applies only to a comparison. Add --against, or remove it.")
        for assertion in self.assertions:
            if assertion.kind == "max_latency_ms" and assertion.value >= self.case_timeout * 1000:
                raise ValueError(
                    f"max_latency_ms of {assertion.value:g} cannot fail, because a call times out after "
                    f"{self.case_timeout:g} s. Lower it, or raise --case-timeout."
                )
        return self

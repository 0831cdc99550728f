"""The request bodies of the prompt API, and field types that the dataset and eval APIs share."""

from typing import Annotated
from uuid import UUID

from pydantic import AfterValidator, Field

from tracelane.prompts.names import EnvironmentName
from tracelens.core.record import Record


def _validate_text(text: str) -> str:
    if not text.strip():
        raise ValueError("should not be blank.")
    if "\0" in text:
        raise ValueError("should be text, but has a NUL character.")
    return text


NonBlankText = Annotated[str, AfterValidator(_validate_text)]
Label = Annotated[NonBlankText, Field(max_length=256)]
FreeText = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
UnitInterval = Annotated[float, Field(ge=0, le=1, strict=True)]
_VariableName = Annotated[str, Field(pattern=r"^\w{1,64}$")]


class CreateVersionRequest(Record):
    content: NonBlankText = Field(max_length=1_000_000)
    model_pin: Label | None = None
    template_variables: list[_VariableName] | None = Field(default=None, max_length=100)


class PromotionRequest(Record):
    from_env: EnvironmentName = "staging"
    to_env: EnvironmentName = "production"
    to_version_id: Label
    eval_run_id: UUID | None = None
    override_reason: FreeText | None = None


class RollbackRequest(Record):
    env: EnvironmentName = "production"
    to_version_id: Label
    reason: FreeText | None = None


class PromotionRequirements(Record):
    min_threshold: UnitInterval | None = None
    max_error_rate: UnitInterval = 0.10
    dataset_id: Label | None = None
    assertions_sha256: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    require_against: bool = False

"""The schema of tracelane.config.json, which the generated bootstrap module reads."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from tracelane.onboarding.endpoint import resolve_endpoint
from tracelens.core.record import Record
from tracelens.support.json_reader import read_json
from tracelens.support.validation import validate_model

CONFIG_PATH = Path("tracelane.config.json")


class TracingSettings(Record):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    endpoint: Annotated[str, AfterValidator(resolve_endpoint)] = "http://localhost:4318"
    service_name: str = Field(default="my-agent", alias="serviceName", min_length=1)
    sample_rate: float = Field(default=1.0, alias="sampleRate", ge=0, le=1, strict=True)

    def serialize(self) -> bytes:
        return f"{json.dumps(self.model_dump(by_alias=True), indent=2)}\n".encode()


def load_settings() -> TracingSettings:
    """Return the saved settings, or the defaults if there is no config file. Raise `InputError` if it is invalid."""
    if not CONFIG_PATH.exists():
        return TracingSettings()
    return validate_model(TracingSettings, read_json(CONFIG_PATH), str(CONFIG_PATH))

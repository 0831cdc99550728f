"""The base class of all public records, and helpers for their ids, timestamps and hashes."""

import hashlib
import json
import os
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from tracelens.core.serialization import encode_record
from tracelens.support.redaction import register_field_names


class Record(BaseModel):
    # Schemas are built on first use: a run needs few of them, and building all would slow start-up.
    model_config = ConfigDict(extra="forbid", defer_build=True, protected_namespaces=())

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        register_field_names(cls.model_fields)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as strict JSON values, whatever its free-form fields contain."""
        fields: dict[str, Any] = json.loads(encode_record(self))
        return fields

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls.model_validate(data)


def copy_record[Model: Record](record: Model, **changes: Any) -> Model:
    """Return `record.model_copy(update=changes)`. Each trial makes two copies, and this takes half the time."""
    if record.__pydantic_extra__ is not None or record.__pydantic_private__ is not None:  # a user's subclass
        return record.model_copy(update=changes)
    copied_record = object.__new__(type(record))
    set_attribute = object.__setattr__
    set_attribute(copied_record, "__dict__", record.__dict__ | changes)
    set_attribute(copied_record, "__pydantic_fields_set__", record.__pydantic_fields_set__.union(changes))
    set_attribute(copied_record, "__pydantic_extra__", None)
    set_attribute(copied_record, "__pydantic_private__", None)
    return copied_record


def generate_id() -> str:
    """Return a random UUID. A trial needs several, and this costs under two thirds of `uuid4`."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def get_current_time() -> datetime:
    return datetime.now(UTC)


def compute_duration_ms(start: datetime | None, end: datetime | None) -> float | None:
    if start is None or end is None:
        return None
    return (end - start).total_seconds() * 1000


# Stored hashes depend on these exact settings.
canonical_json = json.JSONEncoder(sort_keys=True, default=str).encode


def compute_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

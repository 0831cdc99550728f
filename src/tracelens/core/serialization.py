"""Serializes records to strict JSON, whatever values an agent stored in them."""

import json
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

_MAX_DEPTH = 100
_MAX_LAZY_MAPPING_ITEMS = 100_000

type _FieldPath = tuple[int | str, ...]


def encode_record(record: BaseModel, indent: int | None = None) -> bytes:
    record_json, _ = encode_or_sanitize_record(record, indent)
    return record_json


def encode_or_sanitize_record[Model: BaseModel](record: Model, indent: int | None = None) -> tuple[bytes, Model]:
    """Return the JSON and the record that it encodes: `record`, or a sanitized copy if that is not serializable."""
    try:
        return _serialize_record(record, indent), record
    except Exception:  # a cycle, a lone surrogate, a value of the wrong type, or a serializer that raises
        sanitized_record = _validate_dropping_invalid_fields(type(record), _sanitize_value(record))
        return _serialize_record(sanitized_record, indent), sanitized_record


def format_as_text(value: Any) -> str:
    """Return a string as it is, and any other value as the JSON with which a record would save it."""
    json_value = _sanitize_value(value)
    return json_value if isinstance(json_value, str) else json.dumps(json_value, ensure_ascii=False)


def _serialize_record(record: BaseModel, indent: int | None) -> bytes:
    if not record.__pydantic_complete__:
        record.model_rebuild()
    return record.__pydantic_serializer__.to_json(record, indent=indent, fallback=_convert_unknown, warnings="error")


def _convert_unknown(value: Any) -> Any:
    """Convert a value whose type pydantic cannot serialize: NumPy's to Python values, and any other to its repr."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _sanitize_value(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Convert `value` to JSON values. `ancestor_ids` are the ids of the containers that enclose it."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if id(value) in ancestor_ids:
        return "<circular reference>"
    if len(ancestor_ids) > _MAX_DEPTH:
        return "<nested too deeply>"
    ancestor_ids = (*ancestor_ids, id(value))
    if isinstance(value, BaseModel):
        value = {name: item for name, item in value if name in type(value).model_fields}
    if isinstance(value, Mapping):
        # A mapping that computes its items may be infinite.
        items = value.items() if isinstance(value, dict) else islice(value.items(), _MAX_LAZY_MAPPING_ITEMS)
        return {_sanitize_value(str(key)): _sanitize_value(item, ancestor_ids) for key, item in items}
    if isinstance(value, list | tuple | set | frozenset):
        return [_sanitize_value(item, ancestor_ids) for item in value]
    try:
        return json.loads(json.dumps(to_jsonable_python(value, fallback=_convert_unknown, inf_nan_mode="null")))
    except Exception:
        return _sanitize_value(_convert_unknown(value), ancestor_ids)


def _validate_dropping_invalid_fields[Model: BaseModel](model: type[Model], fields: dict[str, Any]) -> Model:
    """Delete invalid values from `fields` until it validates. A missing required field deletes its parent."""
    while True:
        try:
            return model.model_validate(fields)
        except ValidationError as error:
            invalid_paths = dict.fromkeys(_find_existing_prefix(fields, details["loc"]) for details in error.errors())
            # In reverse, so that deleting a list item does not shift the items that are still to be deleted.
            for path in reversed(invalid_paths):
                existing_path = _find_existing_prefix(fields, path)
                if not existing_path:
                    raise
                _delete_value(fields, existing_path)


def _find_existing_prefix(container: Any, path: _FieldPath) -> _FieldPath:
    """Return the longest prefix of `path` that exists in `container`."""
    for depth, key in enumerate(path):
        is_dict_key = isinstance(container, dict) and key in container
        is_list_index = isinstance(container, list) and key in range(len(container))
        if not (is_dict_key or is_list_index):
            return path[:depth]
        container = container[key]
    return path


def _delete_value(container: Any, path: _FieldPath) -> None:
    *parent_keys, last_key = path
    for key in parent_keys:
        container = container[key]
    del container[last_key]

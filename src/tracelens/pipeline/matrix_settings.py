"""The `matrix` section of the config file, which lists variants of the agent."""

import itertools
import math
from collections import Counter
from copy import copy
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tracelens.core.record import Record
from tracelens.support.formatting import create_unique_slug, format_value
from tracelens.support.redaction import redact_text, register_secret
from tracelens.support.secret_detection import find_secrets, is_secret_name

MAX_VARIANTS = 50
_KEYS_BY_PLURAL = {"models": "model", "prompts": "prompt", "prompt_files": "prompt_file", "adapters": "adapter"}
_MAX_LABEL_LENGTH = 40
_NAME_PREFIX_LENGTH = 15
_NAME_SUFFIX_LENGTH = 40
# A variant's directory is beside these files.
_RESERVED_NAMES = ("matrix.html", "matrix.json", "matrix.md")


class Variant(Record):
    name: str
    """Unique in its matrix, and a valid file name."""
    adapter: Any = None
    """Replaces `run.adapter`, if it is set."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Fields for the adapter's description, or keyword arguments for its class or function."""


def _parse_matrix(value: object) -> list[Variant] | None:
    """Return the variants of a list, of a mapping from names to variants, or of every combination of lists."""
    if value is None or (isinstance(value, list) and value and isinstance(value[0], Variant)):
        return value
    if isinstance(value, list):
        entries = value
    elif isinstance(value, dict) and any(_is_axis(key, item) for key, item in value.items()):
        entries = _combine_axes(value)
    elif isinstance(value, dict):
        entries = [_parse_axis_value("adapter", item) | {"name": name} for name, item in value.items()]
    else:
        entries = []
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("should list mappings, like {model: gpt-4.1}. To list values, write model: [a, b].")
    _validate_variant_count(len(entries))
    name_counts = Counter(_RESERVED_NAMES)
    return [_create_variant(entry, index, name_counts) for index, entry in enumerate(entries)]


Matrix = Annotated[list[Variant] | None, BeforeValidator(_parse_matrix)]


def _register_secrets(key: str, value: object) -> None:
    """Register the credentials in `value`, such as an `api_key` argument or the password in a URL."""
    if isinstance(value, str):
        is_reference = key.endswith(("_env", "_file"))  # it names a secret's location
        for secret in () if is_reference else find_secrets(key, value):
            register_secret(secret)
    elif isinstance(value, list):
        for item in value:
            _register_secrets(key, item)
    elif isinstance(value, dict):
        for item_key, item in value.items():
            _register_secrets(str(item_key), item)


def _is_axis(key: object, value: object) -> bool:
    return isinstance(value, list) or (key == "model" and not isinstance(value, dict))


def _validate_variant_count(count: int) -> None:
    if not 2 <= count <= MAX_VARIANTS:
        raise ValueError(f"should have from 2 to {MAX_VARIANTS} variants, like model: [a, b]; found {count:,}.")


def _combine_axes(axes: dict[str, Any]) -> list[dict[str, Any]]:
    value_lists = {
        _KEYS_BY_PLURAL.get(key, key): values if isinstance(values, list) else [values] for key, values in axes.items()
    }
    _validate_variant_count(math.prod(map(len, value_lists.values())))
    option_lists = [
        [_parse_axis_option(key, value, index, len(values)) for index, value in enumerate(values)]
        for key, values in value_lists.items()
    ]
    entries = []
    for options in itertools.product(*option_lists):
        name = " ".join(option["name"] for option in options)
        entries.append({key: value for option in options for key, value in option.items()} | {"name": name})
    return entries


def _parse_axis_option(key: str, value: Any, index: int, value_count: int) -> dict[str, Any]:
    """Return the fields that `value` sets, with its part of the variant's name."""
    fields = _parse_axis_value(key, value)
    label = fields.get("name") or _describe_fields(fields) or f"{key}-{index + 1}"
    return fields | {"name": str(label) if value_count > 1 else ""}


def _parse_axis_value(key: str, value: Any) -> dict[str, Any]:
    """Return `value` under `key`. A mapping sets its own keys instead, unless it describes an adapter."""
    if not isinstance(value, dict):
        return {key: value}
    if "type" not in value:
        return value
    description = dict(value)
    return {"name": description.pop("name", ""), key: description}


def _create_variant(entry: dict[str, Any], index: int, name_counts: Counter[str]) -> Variant:
    _register_secrets("matrix", entry)
    arguments = dict(_parse_axis_value("adapter", entry))
    name = arguments.pop("name", None) or _describe_fields(arguments) or f"variant-{index + 1}"
    adapter = copy(arguments.pop("adapter", None))  # its paths are resolved in place, and an axis shares it
    slug = create_unique_slug(_shorten_name(redact_text(str(name))), name_counts)  # a slug would disguise a secret
    return Variant(name=slug, adapter=adapter, arguments=arguments)


def _shorten_name(name: str) -> str:
    """Remove the middle of a long `name`, because model paths and combinations of axes differ at their ends."""
    if len(name) <= _NAME_PREFIX_LENGTH + _NAME_SUFFIX_LENGTH:
        return name
    return f"{name[:_NAME_PREFIX_LENGTH]} {name[-_NAME_SUFFIX_LENGTH:]}"


def _describe_fields(fields: dict[str, Any]) -> str:
    """Return a short label from the values of `fields`, without long ones, secrets and URLs."""
    labels = []
    for key, value in fields.items():
        if is_secret_name(key):
            continue
        if key == "adapter" and isinstance(value, dict):
            labels.append(_describe_fields({"model": value.get("model", "")}))
        elif key.endswith("_file"):
            labels.append(PurePath(str(value)).stem)
        elif key in ("model", "adapter") and "://" not in str(value):
            labels.append(str(value))
        elif isinstance(value, int | float):
            labels.append(f"{key}-{format_value(value)}")
        elif isinstance(value, str) and value.isidentifier() and len(value) <= _MAX_LABEL_LENGTH:
            labels.append(value)
    return " ".join(labels).strip()

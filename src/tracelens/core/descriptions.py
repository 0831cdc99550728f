"""Parsing of descriptions: the mappings with a `type` key that define a grader or an adapter without code."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, create_model

from tracelens.core.record import Record, canonical_json, compute_sha256
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.files import read_prompt
from tracelens.support.validation import validate_model

# Each can be read from a file instead, as `system_file` for `system`.
TEXT_KEYS = ("system", "prompt", "rubric")
# The caller passes these to the constructor, so a description cannot set them.
_INJECTED_PARAMETERS = ("grader_id", "config", "transport", "clients")


def parse_description(
    description: Mapping[str, Any], type_names: Sequence[str], source_location: str
) -> tuple[str, dict[str, Any]]:
    """Return the `type`, which must be in `type_names`, and the other fields, with `*_file` keys read from disk."""
    fields = dict(description)
    type_name = fields.pop("type", None)
    if type_name not in type_names:
        message = "it needs a type" if type_name is None else f"unknown type {type_name!r}"
        hint = suggest_closest(str(type_name), type_names) or f" The types are {', '.join(type_names)}."
        raise InputError(f"{source_location}: {message}.{hint}")
    for key in TEXT_KEYS:
        path = fields.pop(f"{key}_file", None)
        if path is None:
            continue
        if key in fields:
            raise InputError(f"{source_location}: set {key} or {key}_file, but not both.")
        fields[key] = read_prompt(Path(str(path)))
    return type_name, fields


def hash_description(type_name: str, fields: Mapping[str, Any]) -> str:
    """Return the provenance version of a described component, as a source hash is that of a coded one."""
    return compute_sha256(canonical_json([type_name, fields]))[:12]


def validate_constructor_arguments(
    component_class: Any, fields: dict[str, Any], source_location: str
) -> dict[str, Any]:
    """Validate `fields` against the signature of `component_class`, and return its keyword arguments.

    The fields of a parameter that is a `Record` are written flat, beside the other parameters.
    """
    arguments_model, record_classes = _create_arguments_model(component_class)
    validated = validate_model(arguments_model, fields, source_location)
    arguments = {name.removesuffix("_"): getattr(validated, name) for name in validated.model_fields_set}
    for name, record_class in record_classes.items():
        record_fields = {key: arguments.pop(key) for key in record_class.model_fields if key in arguments}
        arguments[name] = validate_model(record_class, record_fields, source_location)
    return arguments


@cache
def _create_arguments_model(component_class: Any) -> tuple[type[BaseModel], dict[str, type[Record]]]:
    """Return a model of the constructor's flattened parameters, and the class of each that is a `Record`."""
    annotations = get_type_hints(component_class.__init__)
    definitions: dict[str, Any] = {}
    record_classes: dict[str, type[Record]] = {}
    for name, parameter in inspect.signature(component_class).parameters.items():
        annotation = annotations[name]
        if isinstance(annotation, type) and issubclass(annotation, Record):
            record_classes[name] = annotation
            definitions |= {key: (field.annotation, field) for key, field in annotation.model_fields.items()}
        elif name not in _INJECTED_PARAMETERS:
            definitions[name] = (annotation, ... if parameter.default is parameter.empty else parameter.default)
    # A field cannot shadow an attribute of the model, such as `schema`, so those names get a suffix and an alias.
    suffixed = {f"{name}_" if hasattr(Record, name) else name: field for name, field in definitions.items()}
    config = ConfigDict(extra="forbid", protected_namespaces=(), alias_generator=lambda name: name.removesuffix("_"))
    return create_model("Arguments", __config__=config, **suffixed), record_classes

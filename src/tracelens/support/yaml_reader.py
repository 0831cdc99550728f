"""Reads YAML config files, and types unquoted scalars: `no`, `007` and `3.10` are text where text is expected."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from tracelens.support.errors import InputError
from tracelens.support.files import read_text
from tracelens.support.json_reader import parse_lossless_number
from tracelens.support.validation import Location, format_location, validate_model
from tracelens.support.yaml_parser import PlainScalar, parse_yaml

_MAX_CHARACTERS = 2**20
_MAX_EXPANDED_SIZE = 2**21
_NULLS = dict.fromkeys(("", "~", "null", "Null", "NULL"))
_CONSTANTS = _NULLS | dict.fromkeys(("true", "True", "TRUE"), True) | dict.fromkeys(("false", "False", "FALSE"), False)
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_NON_FINITE_NUMBER = re.compile(r"[-+]?\.(nan|inf)", re.IGNORECASE)
# YAML 1.1 reads these as an octal number, a base-60 number and a date.
_LEGACY_NUMBER = re.compile(r"[-+]?0\d+|.*:.*|\d{4}-.*")
_TEXT_ERROR_TYPES = ("string_type", "path_type")

# The keys of a grader's or adapter's description whose values are text, and those that are compared with an output.
_TEXT_KEYS = frozenset(
    {"id", "model", "system", "prompt", "rubric", "field", "key", "missing_hint", "command", "contract_id", "version"}
    | {"required", "forbidden", "any_of", "prefix", "patterns"}
    | {"must_include", "must_not_include", "allowed_tools", "expected_tools", "forbidden_tools", "required_tools"}
)
_COMPARED_KEYS = frozenset({"expected", "value", "values"})
_SCHEMA_VALUE_KEYS = frozenset({"enum", "const"})


def read_yaml[Model: BaseModel](path: Path, model: type[Model]) -> Model:
    """Parse the file at `path`, and validate it as `model`. A duplicate key is an error."""
    text = read_text(path)
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path} is over the limit of 1 MiB for a config file.")
    raw_content, line_numbers = parse_yaml(text, path, _MAX_EXPANDED_SIZE)
    content = {} if raw_content is None else resolve_settings(raw_content)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        for details in error.errors():
            if details["type"] in _TEXT_ERROR_TYPES:
                _restore_text(content, raw_content, details["loc"])

    def describe_location(location: Location) -> str:
        return f"{path}, line {_find_line_number(location, line_numbers)}: {format_location(location) or 'the file'}"

    return validate_model(model, content, describe_location)


def resolve_settings(value: Any) -> Any:
    """Type the scalars of settings, in which `yes` is true and `0.80` is a number, except under a key for text."""
    if isinstance(value, list):
        return [resolve_settings(item) for item in value]
    if isinstance(value, dict):
        return {key: _select_resolver(key, value)(item) for key, item in value.items()}
    return _parse_setting(value.text) if isinstance(value, PlainScalar) else value


def resolve_text(value: Any) -> Any:
    """Type the scalars of `value` as text, unless they are null or in a mapping."""
    if isinstance(value, list):
        return [resolve_text(item) for item in value]
    return _NULLS.get(value.text, value.text) if isinstance(value, PlainScalar) else _resolve_data(value)


def resolve_value(value: Any) -> Any:
    """Type an input or an expected output. Outside a mapping, a scalar is a number only if that preserves its text."""
    if isinstance(value, list):
        return [resolve_value(item) for item in value]
    if not isinstance(value, PlainScalar):
        return _resolve_data(value)
    number = parse_lossless_number(value.text)
    if number is not None:
        return number
    return value.text if _JSON_NUMBER.fullmatch(value.text) else _parse_data(value.text)


def _select_resolver(key: str, mapping: dict[str, Any]) -> Callable[[Any], Any]:
    is_description = "type" in mapping
    value = mapping[key]
    # In a schema, `required: true` is a boolean.
    is_constant = isinstance(value, PlainScalar) and value.text in _CONSTANTS
    if is_description and key in _TEXT_KEYS and not is_constant and not isinstance(value, dict):
        return resolve_text
    if is_description and key in _COMPARED_KEYS:
        return resolve_value
    if key in _SCHEMA_VALUE_KEYS:
        return _resolve_data
    return resolve_settings


def _resolve_data(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return [_resolve_data(item) for item in value]
    if isinstance(value, dict):
        return {key: _resolve_data(item) for key, item in value.items()}
    return _parse_data(value.text)


def _parse_data(text: str) -> Any:
    """Parse a scalar as YAML 1.2 does, except that a number which JSON lacks, such as `007`, is text."""
    if match := _JSON_NUMBER.fullmatch(text):
        return float(text) if match[2] or match[3] else int(text)
    if _NON_FINITE_NUMBER.fullmatch(text):
        return float(text.replace(".", ""))
    return _CONSTANTS.get(text, text)


@lru_cache(maxsize=1024)
def _parse_setting(text: str) -> Any:
    if _LEGACY_NUMBER.fullmatch(text):
        return text
    try:
        value = yaml.safe_load(f"key: {text}")["key"]
    except yaml.YAMLError, ValueError:
        return text
    return value if isinstance(value, int | float | None) else text


def _restore_text(content: Any, raw_content: Any, location: Location) -> None:
    """Replace the number or boolean at `location` in `content` with its source text."""
    for part in location:
        is_key = isinstance(content, dict) and part in content
        if not is_key and not (isinstance(content, list) and part in range(len(content))):
            continue  # a union or a validator can add a level
        if isinstance(raw_content[part], PlainScalar):
            content[part] = resolve_text(raw_content[part])
            return
        content = content[part]
        raw_content = raw_content[part]


def _find_line_number(location: Location, line_numbers: dict[Location, int]) -> int:
    file_location: Location = ()
    for part in location:
        if (*file_location, part) in line_numbers:  # a validator can add a level, such as a list around one item
            file_location = (*file_location, part)
    return line_numbers.get(file_location, 1)

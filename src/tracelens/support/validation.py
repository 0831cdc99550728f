"""Validation of users' data with pydantic, with errors that name the location and the fix."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import truncate_text

Location = tuple[int | str, ...]

_MAX_REPORTED_ERRORS = 5


def validate_model[Model: BaseModel](
    model: type[Model], data: object, source_location: str | Callable[[Location], str]
) -> Model:
    """Build `model` from `data`, or raise `InputError`.

    `source_location` is the name of the data's source, or a function that describes a field's location in it.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelled field is reported as both unknown and missing, and the first is more informative.
        field_errors = sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        lines = [
            f"{_describe_location(details['loc'], source_location)}: {_describe_error(details, model)}"
            for details in field_errors[:_MAX_REPORTED_ERRORS]
        ]
        raise InputError("\n".join(lines)) from error


def format_location(location: Location) -> str:
    """Format `("tasks", 0, "name")` as `tasks[0].name`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _describe_location(location: Location, source_location: str | Callable[[Location], str]) -> str:
    if callable(source_location):
        return source_location(location)
    return f"{source_location}: {format_location(location)}" if location else source_location


def _describe_error(details: ErrorDetails, model: type[BaseModel]) -> str:
    match details["type"]:
        case "extra_forbidden":
            return "unknown field." + _suggest_field(details["loc"], model)
        case "missing":
            return "this is required, but missing."
        case "value_error":
            return str(details["ctx"]["error"])
        case "model_type" | "dict_type":
            message = "should be an object of named fields"
        case _:
            message = details["msg"].removeprefix("Input ")
    actual = truncate_text(repr(details["input"]), 60)
    return f"{message[0].lower()}{message[1:]}, found {actual}."


def _suggest_field(location: Location, model: type[BaseModel]) -> str:
    """Return a hint for the unknown field at `location`: its correct parent, a similar name, or all valid names."""
    for part in location[:-1]:
        if isinstance(part, str) and (field := model.model_fields.get(part)):
            model = next(_iter_models(field.annotation), model)
    unknown_name = str(location[-1])
    for parent_name, field in model.model_fields.items():
        if any(unknown_name in child.model_fields for child in _iter_models(field.annotation)):
            return f" It belongs inside {parent_name!r}."
    valid_names = [field.alias or name for name, field in model.model_fields.items()]
    return suggest_closest(unknown_name, valid_names) or f" The fields here are {', '.join(valid_names)}."


def _iter_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _iter_models(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation

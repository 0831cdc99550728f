"""Detects assertions and conversations that are misspelled or misplaced, and so would be stored as unread data."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tracelens.core.task import SimulatedUser
from tracelens.loaders.other_tools import Row
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import normalize_field_name

# Other tools' names for `assertions`. They are also ordinary words, so they count only with a structured value.
_ASSERTION_SYNONYMS = ("assertion", "assert", "asserts", "grader", "graders", "check", "checks", "evaluators")
# Beside `assertions`, each of these is an assertion, or one of its arguments, that is not indented enough.
_ASSERTION_KEYS = frozenset(
    {"required", "forbidden", "any_of", "ordered", "negate", "max_steps", "max_calls", "contains", "regex"}
    | {"required_tools", "forbidden_tools", "allowed_tools"}
)
_MAX_USER_NAME_PARTS = 4


def reject_misspelled_fields(extra_values: Row, intended_fields: Mapping[str, str]) -> None:
    """`intended_fields` has the result of `find_intended_field` for each column that has one."""
    for column, field_name in intended_fields.items():
        value = extra_values.get(column)
        if field_name != "assertions":
            is_misspelled = value and is_field_value(field_name, value)
        elif normalize_field_name(column) in _ASSERTION_SYNONYMS:
            is_misspelled = _resembles_assertions(value)
        else:
            is_misspelled = isinstance(value, str | list | dict)
        if is_misspelled:
            raise InputError(f"{column}: unknown field. Did you mean {field_name!r}? If it is data, rename it.")


def reject_nested_assertions(value: Any, field_name: str) -> None:
    if isinstance(value, dict) and _resembles_assertions(value.get("assertions")):
        raise InputError(
            f"{field_name}.assertions has no effect. Move it outside {field_name}, or rename it if it is data."
        )


def reject_unread_columns(extra_values: Row) -> None:
    """Raise `InputError` for a column of a row with assertions that was meant to be run, and not to be metadata."""
    for column, value in extra_values.items():
        if fix := _find_column_fix(column, value):
            raise InputError(f"{column} has no effect in this form. {fix}. If it is data, move it into metadata.")


def reject_unused_assertions(document: Row, rows: Sequence[Row]) -> None:
    """Raise `InputError` for default assertions beside the rows, unless YAML aliases copied them into a row."""
    for key, section in document.items():
        for name, assertions in section.items() if isinstance(section, dict) else ():
            is_assertion_list = find_intended_field(name) == "assertions" and _resembles_assertions(assertions)
            if is_assertion_list and not any(_has_assertions(row, assertions) for row in rows):
                raise InputError(
                    f"{key}.{name} has no effect, because no task has those assertions. "
                    "Set run.graders in the config file, and remove it here."
                )


def _has_assertions(row: Row, assertions: Any) -> bool:
    turns = row.get("turns")
    parts = [row, *turns] if isinstance(turns, list) else [row]
    return any(isinstance(part, dict) and part.get("assertions") == assertions for part in parts)


def _find_column_fix(column: str, value: Any) -> str | None:
    if value in (None, "", []):
        return None
    if column in _ASSERTION_KEYS or (column in ("tool_calls", "judge") and isinstance(value, dict)):
        return "Move it into an item of assertions"
    if column == "turns" and isinstance(value, str | list | dict):
        return "Write a list of the user's messages, and quote any that has a colon"
    if column == "user" and isinstance(value, str) and len(value.split()) > _MAX_USER_NAME_PARTS:
        return "Write a simulated user as user: {instructions: TEXT}"
    return None


def is_field_value(field_name: str, value: Any) -> bool:
    """Return whether `value` is meant as `turns` or `user`, as opposed to data such as a count, a name or a log."""
    if isinstance(value, str):  # invalid JSON in a cell, which validation then reports
        return value.startswith("[") if field_name == "turns" else value.startswith("{") and "instructions" in value
    if field_name == "user":
        return isinstance(value, dict) and any(map(_resembles_user_field, value))
    if not isinstance(value, list):
        return False
    return any(isinstance(turn, str) or (isinstance(turn, dict) and _resembles_turn(turn)) for turn in value)


def _resembles_turn(turn: Row) -> bool:
    return "input" in turn or any(find_intended_field(key) == "assertions" for key in turn)


def _resembles_assertions(value: Any) -> bool:
    if isinstance(value, list):
        return any(item == "exact_match" or _resembles_assertions(item) for item in value)
    if isinstance(value, str):
        return value.startswith(("[", "{")) and "type" in value
    return isinstance(value, dict) and "type" in value


@lru_cache(maxsize=1024)
def _resembles_user_field(key: str) -> bool:
    return bool(suggest_closest(key, SimulatedUser.model_fields, cutoff=0.8))


@lru_cache(maxsize=1024)
def find_intended_field(column: str) -> str | None:
    """Return the field for which `column` could be a mistake, of those whose absence would make a task check less."""
    name = normalize_field_name(column)
    if name in _ASSERTION_SYNONYMS:
        return "assertions"
    if name == "simulated_user":
        return "user"
    for field_name, cutoff in (("assertions", 0.8), ("turns", 0.8), ("user", 0.75)):
        # `insertions` and `returns` are words of their own.
        is_comparable = name[:1] == field_name[0] and abs(len(name) - len(field_name)) <= 2
        if is_comparable and suggest_closest(name, [field_name], cutoff):
            return field_name
    return None

"""Rules that describe which JSON values of a request can be translated."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from tracelens.llm.codec import UntranslatableError
from tracelens.llm.json_values import MAX_LIST_ITEMS
from tracelens.support.formatting import truncate_text

type Rule = Callable[[Any], None]
"""Raises `UntranslatableError`, with a path relative to the value."""

_TYPE_NAMES = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    dict: "an object",
    list: "a list",
}


def accept_hint(value: Any) -> None:
    """The rule for a field that is not sent, because it cannot change the result."""


def require_type(*types: type) -> Rule:
    def check_type(value: Any) -> None:
        if type(value) not in types:
            raise _create_type_error(_TYPE_NAMES[types[-1]], value)

    return check_type


STRING = require_type(str)
BOOLEAN = require_type(bool)
NUMBER = require_type(int, float)
OBJECT = require_type(dict)


def require_count(value: Any) -> None:
    if type(value) is not int or not 0 < value < 10**9:
        raise _create_type_error("a positive integer", value)


def require_one_of(*values: Any, fix: str = "") -> Rule:
    def check_value(value: Any) -> None:
        if value not in values:
            expected = " or ".join(json.dumps(option) for option in values)
            raise UntranslatableError("", f"only {expected} can be translated, got {_describe(value)}. {fix}".strip())

    return check_value


def require_default(*defaults: Any) -> Rule:
    """Return the rule for a field that the provider's protocol lacks, and that has no effect at `defaults`."""
    return require_one_of(*defaults, fix="Remove the field.")


def reject_value(reason: str) -> Rule:
    def raise_error(value: Any) -> None:
        raise UntranslatableError("", reason)

    return raise_error


def require_list(item_rule: Rule) -> Rule:
    def check_list(value: Any) -> None:
        if type(value) is not list:
            raise _create_type_error("a list", value)
        if len(value) > MAX_LIST_ITEMS:
            raise UntranslatableError("", f"expected at most {MAX_LIST_ITEMS:,} items, got {len(value):,}.")
        for index, item in enumerate(value):
            try:
                item_rule(item)
            except UntranslatableError as error:
                raise _prefix_path(f"[{index}]", error) from None

    return check_list


def allow_string(rule: Rule, string_rule: Rule = STRING) -> Rule:
    """Return the rule for a value that is either a string or what `rule` accepts."""
    return lambda value: string_rule(value) if type(value) is str else rule(value)


def require_object(*required_names: str, **field_rules: Rule) -> Rule:
    """Return the rule for an object with only the fields of `field_rules`. A null is the same as an absent field."""

    def check_object(value: Any) -> None:
        if type(value) is not dict:
            raise _create_type_error("an object", value)
        for name, field_value in value.items():
            rule = field_rules.get(name, _reject_unknown_field)
            if field_value is None or (rule is STRING and type(field_value) is str):
                continue
            try:
                rule(field_value)
            except UntranslatableError as error:
                raise _prefix_path(truncate_text(name, 100), error) from None
        for name in required_names:
            if value.get(name) is None:
                raise UntranslatableError(name, "this field is required. Add it.")

    return check_object


def require_variant(
    tag: str, rules: Mapping[str, Rule], *, default: str | None = None, fix: str = "Remove it."
) -> Rule:
    """Return the rule for an object whose field `tag`, or else `default`, selects one of `rules`."""

    def check_variant(value: Any) -> None:
        if type(value) is not dict:
            raise _create_type_error("an object", value)
        name = value.get(tag) or default
        if type(name) is not str or name not in rules:
            reason = f"the {tag} {_describe(name)} cannot be translated here, only {', '.join(rules)}. {fix}"
            raise UntranslatableError("", reason)
        rules[name](value)

    return check_variant


def find_path(value: Any, target: object) -> str | None:
    """Return the JSON path of the object `target` inside `value`, or None if it is not there."""
    if value is target:
        return ""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        if (path := find_path(child, target)) is not None:
            return _join_path(f"[{key}]" if isinstance(key, int) else key, path)
    return None


_reject_unknown_field = reject_value("this field cannot be translated to the provider's protocol. Remove it.")


def _prefix_path(prefix: str, error: UntranslatableError) -> UntranslatableError:
    return UntranslatableError(_join_path(prefix, error.field), error.reason)


def _join_path(prefix: str, path: str) -> str:
    return f"{prefix}.{path}" if path and not path.startswith("[") else prefix + path


def _create_type_error(expected: str, value: Any) -> UntranslatableError:
    # A misplaced string can be a user's message, which must not reach an error record.
    actual = "a string" if isinstance(value, str) else _describe(value)
    return UntranslatableError("", f"expected {expected}, got {actual}.")


def _describe(value: Any) -> str:
    return _TYPE_NAMES[type(value)] if isinstance(value, (dict, list)) else truncate_text(json.dumps(value), 60)

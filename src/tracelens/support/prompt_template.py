"""Substitution of `{{variable}}` placeholders, in the gateway's prompts and in those of the chat adapter."""

import re
from collections.abc import Mapping, Sequence

from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import format_value

_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
# A task's variables are column names, which may contain spaces. Other braces, as in a JSON example, are literal text.
_TASK_PLACEHOLDER = re.compile(r"\{\{\s*(?P<double>\w(?:[\w .-]{0,200}\w)?)\s*\}\}|\{(?P<single>\w+)\}")


def find_placeholders(content: str) -> set[str]:
    """Return the variable name of every placeholder in `content`, declared or not."""
    return set(_PLACEHOLDER.findall(content))


def render_prompt(content: str, variables: Sequence[str], values: Mapping[str, object]) -> str:
    """Substitute `values` for the declared `variables` in `content`. Any other placeholder is literal text.

    Raise `InputError` if a value is missing.
    """
    for name in variables:
        if name not in values:
            raise InputError(f"The prompt needs a value for {{{{{name}}}}}.")

    def substitute_value(match: re.Match[str]) -> str:
        name = match[1]
        return format_value(values[name]) if name in variables else match[0]

    return _PLACEHOLDER.sub(substitute_value, content)


def find_task_placeholders(template: str) -> set[str]:
    """Return the variable name of every `{{name}}` and `{name}` in `template`."""
    return {match["double"] or match["single"] for match in _TASK_PLACEHOLDER.finditer(template)}


def render_task_prompt(template: str, values: Mapping[str, object]) -> str:
    """Substitute `values` for each `{{name}}` and `{name}` in `template`, which declares no variables.

    Raise `InputError` if a value is missing. Beside a `{{name}}`, a `{word}` without a value is literal text.
    """

    def substitute_value(match: re.Match[str]) -> str:
        name = match["double"] or match["single"]
        if name in values:
            return format_value(values[name])
        if match["single"] and _PLACEHOLDER.search(template):
            return match[0]
        raise InputError(f"The prompt uses {match[0]}, which has no value.{suggest_closest(name, values)}")

    return _TASK_PLACEHOLDER.sub(substitute_value, template)


def extract_variable_values(text: str, content: str, variables: Sequence[str]) -> dict[str, str]:
    """Return the values with which `content` renders as `text`, or an empty dict if they cannot be determined.

    A value ends at the first occurrence of the literal text that follows its placeholder.
    """
    placeholders = [match for match in _PLACEHOLDER.finditer(content) if match[1] in variables]
    if not placeholders:
        return {}
    values: dict[str, str] = {}
    value_start = placeholders[0].start()
    for placeholder, next_placeholder in zip(placeholders, [*placeholders[1:], None], strict=True):
        if next_placeholder:
            literal = content[placeholder.end() : next_placeholder.start()]
            value_end = text.find(literal, value_start)
        else:
            literal = content[placeholder.end() :]
            value_end = len(text) - len(literal)
        values.setdefault(placeholder[1], text[value_start:value_end])
        value_start = value_end + len(literal)
    return values if render_prompt(content, list(values), values) == text else {}

"""Renders promptfoo's Nunjucks templates with Jinja, from which Nunjucks takes its syntax."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jinja2 import ChainableUndefined, Template, TemplateError, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tracelens.scaffold.promptfoo.omissions import UnsupportedError
from tracelens.support.formatting import format_value

PLACEHOLDER = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")
_TEMPLATE_SYNTAX = re.compile(r"\{[{%#]")
_RUNTIME_VARIABLES = {
    "env": "a template that reads env, because its value may be a secret. Write the value instead",
    "_conversation": "a template that reads _conversation. Write the conversation as a task with turns",
}


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look `attribute` up as JavaScript does, where `order.items` is a key and not a method."""
        if isinstance(obj, dict):
            return obj.get(attribute, self.undefined(name=attribute))
        if attribute == "length" and isinstance(obj, list | str):
            return len(obj)
        return super().getattr(obj, attribute)


def format_variable(value: Any) -> str:
    return "" if value is None or isinstance(value, Undefined) else format_value(value)


def dump_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=None if indent else (",", ":"))


_ENVIRONMENT = _Environment(undefined=ChainableUndefined, finalize=format_variable, keep_trailing_newline=True)
_ENVIRONMENT.filters |= {"dump": dump_json, "load": json.loads}


def has_template_syntax(text: str) -> bool:
    return _TEMPLATE_SYNTAX.search(text) is not None


def has_only_placeholders(text: str) -> bool:
    """Return whether all template syntax in `text` has the form `{{name}}`."""
    return not has_template_syntax(PLACEHOLDER.sub("_", text)) and "{{{" not in text


def render_text(text: str, variables: Mapping[str, Any]) -> str:
    """Return `text` with `variables` filled in. Raise `UnsupportedError` if Jinja cannot evaluate it."""
    if not has_template_syntax(text):
        return text
    try:
        template, names = _compile_template(text)
        for name, message in _RUNTIME_VARIABLES.items():
            if name in names and name not in variables:
                raise UnsupportedError(message)
        return template.render(variables)
    except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"a template that cannot be rendered: {str(error).rstrip('.')}") from error


def render_value(value: Any, variables: Mapping[str, Any]) -> Any:
    """Return `value` with `render_text` applied to each string in it."""
    if isinstance(value, dict):
        return {key: render_value(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [render_value(item, variables) for item in value]
    return render_text(value, variables) if isinstance(value, str) else value


def render_variable(text: str, variables: Mapping[str, Any]) -> str:
    """Fill the other `variables` into the variable `text`. It is data, so what names none of them stays literal."""

    def fill_placeholder(match: re.Match[str]) -> str:
        return format_variable(variables[match[1]]) if match[1] in variables else match[0]

    text = PLACEHOLDER.sub(fill_placeholder, text)
    try:
        _, names = _compile_template(text)
    except TemplateError:
        return text
    is_template = bool(names) and names <= {*variables, *_RUNTIME_VARIABLES}
    return render_text(text, variables) if is_template else text


@lru_cache(maxsize=256)
def _compile_template(text: str) -> tuple[Template, set[str]]:
    """Return the template, and the names of the variables that it reads."""
    syntax_tree = _ENVIRONMENT.parse(text)
    return _ENVIRONMENT.from_string(syntax_tree), meta.find_undeclared_variables(syntax_tree)

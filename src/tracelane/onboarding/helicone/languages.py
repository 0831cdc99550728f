"""The parser of each supported language, and the code fragments that the migration generates in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tracelane.onboarding.helicone.javascript_parser import index_javascript, parse_javascript
from tracelane.onboarding.helicone.syntax import ImportStatement, SyntaxIndex
from tracelane.onboarding.text_files import API_KEY_VARIABLE


@dataclass(frozen=True)
class SourceLanguage:
    build_index: Callable[[bytes], SyntaxIndex]
    validate_syntax: Callable[[bytes], object]
    """Raises `SourceParseError` if the source does not parse."""
    api_key_expression: str
    """Code that reads the gateway's API key from the environment."""
    api_key_module: str | None
    """The module that `api_key_expression` needs imported."""
    format_string: Callable[[str, str], str]
    """Returns code for a string made of a constant prefix and an expression whose value may be unset."""
    format_import: Callable[[ImportStatement, dict[str, str]], str]
    """Returns the import from `openai` that replaces a statement, given a mapping of local names to classes."""
    option_separator: str
    api_key_option: str
    base_url_option: str
    wrapper_classes: dict[str, str]
    """Maps each of Helicone's client classes to the OpenAI class that it wraps."""

    def format_option(self, name: str, value: str) -> str:
        return f"{name}{self.option_separator}{value}"


def _index_python(source: bytes) -> SyntaxIndex:
    # Imported on use: importing LibCST takes longer than scanning a small project.
    from tracelane.onboarding.helicone.python_parser import index_python

    return index_python(source)


def _validate_python(source: bytes) -> None:
    from tracelane.onboarding.helicone.python_parser import validate_python

    validate_python(source)


def _format_python_string(prefix: str, expression: str) -> str:
    if not prefix:
        return expression
    single_quoted_expression = expression.replace('"', "'")
    return f'f"{prefix}{{{single_quoted_expression}}}"'


def _format_python_import(_statement: ImportStatement, names: dict[str, str]) -> str:
    return f"from openai import {_format_bindings(names, alias_separator=' as ')}"


def _format_javascript_string(prefix: str, expression: str) -> str:
    return f"`{prefix}${{{expression}}}`"


def _format_javascript_import(statement: ImportStatement, names: dict[str, str]) -> str:
    if statement.is_require:
        return f'{{ {_format_bindings(names, alias_separator=": ")} }} = require("openai")'
    default_name, *aliases = names
    if not aliases:
        return f'import {default_name} from "openai"'
    named_imports = ", ".join(f"OpenAI as {alias}" for alias in aliases)
    return f'import {default_name}, {{ {named_imports} }} from "openai"'


def _format_bindings(names: dict[str, str], alias_separator: str) -> str:
    return ", ".join(
        class_name if class_name == local_name else f"{class_name}{alias_separator}{local_name}"
        for local_name, class_name in names.items()
    )


_PYTHON = SourceLanguage(
    build_index=_index_python,
    validate_syntax=_validate_python,
    api_key_expression=f'os.environ["{API_KEY_VARIABLE}"]',
    api_key_module="os",
    format_string=_format_python_string,
    format_import=_format_python_import,
    option_separator="=",
    api_key_option="api_key",
    base_url_option="base_url",
    wrapper_classes={"HeliconeOpenAI": "OpenAI", "HeliconeAsyncOpenAI": "AsyncOpenAI"},
)
_JAVASCRIPT = SourceLanguage(
    build_index=partial(index_javascript, has_jsx=True),
    validate_syntax=partial(parse_javascript, has_jsx=True),
    api_key_expression=f"process.env.{API_KEY_VARIABLE}",
    api_key_module=None,
    format_string=_format_javascript_string,
    format_import=_format_javascript_import,
    option_separator=": ",
    api_key_option="apiKey",
    base_url_option="baseURL",
    wrapper_classes=dict.fromkeys(("HeliconeOpenAI", "HeliconeProxyOpenAI", "HeliconeAsyncOpenAI"), "OpenAI"),
)
_TYPESCRIPT = replace(
    _JAVASCRIPT,
    build_index=partial(index_javascript, has_jsx=False),
    validate_syntax=partial(parse_javascript, has_jsx=False),
)

LANGUAGES_BY_SUFFIX = (
    {".py": _PYTHON}
    | dict.fromkeys((".js", ".jsx", ".mjs", ".cjs", ".tsx"), _JAVASCRIPT)
    | dict.fromkeys((".ts", ".mts", ".cts"), _TYPESCRIPT)
)

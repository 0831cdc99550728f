"""Encodes the syntax that belongs to a grader's identity, and recognizes the names whose values do not."""

import ast
import re
from typing import Any

_IGNORED_SYNTAX_FIELDS = {"ctx", "kind", "type_comment", "returns"}
_CRITERION_NAME = re.compile(r"_*(expected|required|allowed|forbidden)", re.IGNORECASE)
# Settings that determine how a service is reached, and not the score.
_CONNECTION_NAME = re.compile(
    r"(.*_)?(api_?key(_env)?|(api|auth|access|bearer)_token|secret(_key)?|credentials|timeout(_s|_secs?|_seconds)?"
    r"|retries|retry_\w+|url|api_base|endpoint|host|port|proxy|concurrency)|_*(token|password|headers)",
    re.IGNORECASE,
)
# The values of these depend on the machine. Their expressions in the source still count.
_ENVIRONMENT_NAME = re.compile(
    r"(.*_)?(path|dir|directory|file|filename|root|device|debug|verbose|dsn|uri|region|log_level)", re.IGNORECASE
)
_CACHE_NAME = re.compile(r"(.*_)?cache", re.IGNORECASE)
_LOGGER_NAME = re.compile(r"_*(log|logger|logging)", re.IGNORECASE)
_LOG_METHODS = {"debug", "info", "warning", "error", "exception", "critical"}


def is_connection_name(name: str) -> bool:
    return _matches(_CONNECTION_NAME, name)


def is_environment_name(name: str) -> bool:
    return _matches(_ENVIRONMENT_NAME, name)


def is_cache_name(name: str) -> bool:
    return _matches(_CACHE_NAME, name)


def encode_syntax(node: Any, is_in_function: bool = False) -> Any:
    """Encode a syntax tree without the annotations in functions, and without what `is_ignored_syntax` selects.

    Empty fields are omitted, so that one that a later Python adds changes no hash.
    """
    if isinstance(node, list):
        return [encode_syntax(item, is_in_function) for item in node if not is_ignored_syntax(item)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    if is_in_function and isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign(targets=[node.target], value=node.value)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        is_in_function = not isinstance(node, ast.ClassDef)  # a field's annotation can validate its value
    fields: dict[str, Any] = {"node": type(node).__name__}
    if isinstance(node, ast.arg):
        return fields | {"name": node.arg}
    for name, value in ast.iter_fields(node):
        if value is None or name in _IGNORED_SYNTAX_FIELDS:
            continue
        if name == "decorator_list":
            value = [decorator for decorator in value if _get_identifier(decorator) != "override"]
        if encoded_value := encode_syntax(value, is_in_function):
            fields[name] = encoded_value
    return fields


def is_ignored_syntax(node: object) -> bool:
    """Return whether `node` is a docstring, an import, logging, a grader's feedback or a connection setting."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom() | ast.Pass():
            return True
        case ast.Expr(value=ast.Call(func=ast.Name(id="print"))) | ast.FunctionDef(name="explain_failure"):
            return True
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver, attr=method))) if method in _LOG_METHODS:
            return bool(_LOGGER_NAME.fullmatch(_get_identifier(receiver)))
        case ast.keyword(arg=str(name)):
            return is_connection_name(name)
        case ast.Assign(targets=[target], value=ast.Constant()) | ast.AnnAssign(target=target, value=ast.Constant()):
            return is_connection_name(_get_identifier(target))
        case _:
            return False


def _get_identifier(node: ast.AST) -> str:
    """Return "b" for `b` and for `a.b`, and an empty string for any other kind of node."""
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(name)) and not _CRITERION_NAME.match(name)

"""Converts the providers that are the user's own agent: an HTTP endpoint or a Python function."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from pprint import pformat
from string import Template
from typing import Any
from urllib.parse import urlsplit

from tracelens.scaffold.promptfoo.nunjucks import has_template_syntax, render_value
from tracelens.scaffold.promptfoo.omissions import Omissions, UnsupportedError
from tracelens.scaffold.promptfoo.references import read_referenced_value, require_mapping
from tracelens.support.errors import InputError
from tracelens.support.json_reader import parse_strict_json

_LOCATION = "providers[0]"
_ADAPTER_MODULE = "eval/promptfoo_provider"
_HTTP_ID = re.compile(r"https?(://.*)?")
_PYTHON_ID = re.compile(r"(?:file://|python:)(?P<path>.+\.py)(?::(?P<function>\w+))?")
_HTTP_KEYS = ("url", "method", "headers", "body", "transformResponse", "responseParser", "maxRetries")
# With one of these, the request would differ from promptfoo's.
_BLOCKING_HTTP_KEYS = ("request", "multipart", "queryParams", "transformRequest", "auth", "signatureAuth", "tls")
_RESPONSE_PATH = re.compile(r"""json(?:\??\.\w+|\[\d+\]|\[['"][\w-]+['"]\])*""")
_BEARER_VARIABLE = re.compile(r"Bearer \{\{\s*env\.(\w+)\s*\}\}")
_PUBLIC_HEADERS = ("accept", "accept-language", "user-agent")
_SECRET_NAME = re.compile(r"key|(?<!max_)(?<!max)token|secret|passw|credential|auth", re.IGNORECASE)
_URL_WITH_CREDENTIALS = re.compile(r"://[^/\s]*@|://\S*\?")


@dataclass(frozen=True)
class AgentProvider:
    adapter: str | dict[str, Any]
    build_input: Callable[[str, dict[str, Any]], dict[str, Any]]
    """Returns a task's input for its rendered prompt and its variables."""
    files: dict[str, str] = field(default_factory=dict)


def is_agent_provider(provider_id: str) -> bool:
    return bool(_HTTP_ID.fullmatch(provider_id) or _PYTHON_ID.fullmatch(provider_id))


def convert_agent_provider(
    fields: dict[str, Any], directory: Path, output_directory: Path, omissions: Omissions
) -> AgentProvider:
    if fields.get("transform"):
        raise UnsupportedError("its transform is code. Write the provider as an adapter")
    omissions.add_unknown_keys(fields, ("id", "label", "config"), _LOCATION)
    config = require_mapping(read_referenced_value(fields.get("config"), directory), f"{_LOCATION}.config")
    match = _PYTHON_ID.fullmatch(fields["id"])
    if not match:
        return _convert_http_provider(str(config.get("url") or fields["id"]), config, omissions)
    script_path = directory / match["path"]
    if not script_path.is_file():
        raise InputError(f"{fields['id']} matches no file in {directory.resolve()}. Correct the path.")
    values = {
        "script_path": Path(os.path.relpath(script_path, output_directory)).as_posix(),
        "base_path": Path(os.path.relpath(directory, output_directory)).as_posix(),
        "function_name": match["function"] or "call_api",
        "provider_id": fields["id"],
        "config": _remove_secrets(config, omissions),
    }
    template = Template(files("tracelens.scaffold").joinpath("templates/promptfoo_provider.py.txt").read_text("utf-8"))
    source = template.substitute({name: pformat(value, width=100, sort_dicts=False) for name, value in values.items()})
    return AgentProvider(
        adapter=f"{_ADAPTER_MODULE.replace('/', '.')}.call_provider",
        build_input=lambda prompt, variables: {"prompt": prompt, "vars": variables},
        files={f"{_ADAPTER_MODULE}.py": source},
    )


def _convert_http_provider(url: str, config: dict[str, Any], omissions: Omissions) -> AgentProvider:
    for key in _BLOCKING_HTTP_KEYS:
        if config.get(key):
            raise UnsupportedError(f"its request depends on the setting {key}. Describe it with an http adapter")
    if has_template_syntax(url) or _URL_WITH_CREDENTIALS.search(url) or not urlsplit(url).netloc:
        raise UnsupportedError("its URL is absent, or has a template, credentials or a query. Write an http adapter")
    body = config.get("body")
    if not isinstance(body, dict):
        raise UnsupportedError("its body is not a JSON object. Write an adapter")
    body = _remove_secrets(body, omissions, allows_templates=True)
    omissions.add_unknown_keys(config, _HTTP_KEYS, f"{_LOCATION}.config")
    adapter: dict[str, Any] = {"type": "http", "url": url, "method": str(config.get("method", "POST")).upper()}
    adapter |= _convert_headers(require_mapping(config.get("headers"), f"{_LOCATION}.config.headers"), omissions)
    if output_field := _convert_response_path(config.get("transformResponse") or config.get("responseParser")):
        adapter["output_field"] = output_field
    if "maxRetries" in config:
        adapter["max_retries"] = config["maxRetries"]

    def build_body(prompt: str, variables: dict[str, Any]) -> dict[str, Any]:
        rendered_body = render_value(body, variables | {"prompt": prompt})
        return {key: _parse_json_strings(value) for key, value in rendered_body.items()}

    return AgentProvider(adapter, build_body)


def _convert_headers(headers: dict[str, Any], omissions: Omissions) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in headers.items():
        if name.lower() == "content-type":
            if "json" not in str(value):
                raise UnsupportedError("its Content-Type is not JSON. Write an adapter")
        elif name.lower() == "authorization" and (match := _BEARER_VARIABLE.fullmatch(str(value))):
            fields["token_env"] = match[1]
        elif name.lower() in _PUBLIC_HEADERS and not has_template_syntax(str(value)):
            fields.setdefault("headers", {})[name] = str(value)
        else:
            omissions.add(
                f"the header {name}, which may be a secret. Set the adapter's token_env or headers", _LOCATION
            )
    return fields


def _convert_response_path(expression: Any) -> str:
    """Return the dotted path of an expression such as `json.choices[0].text`, which is empty for the whole body."""
    expression = str(expression or "json").strip().removesuffix(";")
    if not _RESPONSE_PATH.fullmatch(expression):
        raise UnsupportedError("its transformResponse is code. Write an http adapter with output_field")
    return ".".join(re.findall(r"[\w-]+", expression)[1:])


def _parse_json_strings(value: Any) -> Any:
    """promptfoo sends a string of the body that is a JSON object or array as that value."""
    if isinstance(value, dict):
        return {key: _parse_json_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_json_strings(item) for item in value]
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError):
            return parse_strict_json(value)
    return value


def _remove_secrets(value: Any, omissions: Omissions, allows_templates: bool = False) -> Any:
    """Return `value` without the settings that may be secrets, or that promptfoo would load from elsewhere."""
    if isinstance(value, list):
        return [_remove_secrets(item, omissions, allows_templates) for item in value]
    if not isinstance(value, dict):
        return value
    retained_fields = {}
    for key, item in value.items():
        text = item if isinstance(item, str) else ""
        if allows_templates and has_template_syntax(text):
            retained_fields[key] = item
        elif text and (_SECRET_NAME.search(str(key)) or _URL_WITH_CREDENTIALS.search(text)):
            omissions.add(f"the setting {key}, which may be a secret", f"{_LOCATION}.config")
        elif text.startswith("file://") or has_template_syntax(text):
            omissions.add(f"the setting {key}, which is a reference. Write its value", f"{_LOCATION}.config")
        else:
            retained_fields[key] = _remove_secrets(item, omissions, allows_templates)
    return retained_fields

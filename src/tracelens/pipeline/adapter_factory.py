"""Builds the adapter from `run.adapter`: an import path, a description with a `type`, a class, or the object."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from tracelens.core.descriptions import TEXT_KEYS, hash_description, parse_description, validate_constructor_arguments
from tracelens.core.record import Record
from tracelens.execution.adapters import AgentAdapter, SimpleAdapter
from tracelens.execution.executors.worker_pool import AdapterSource
from tracelens.pipeline.settings import RunSettings
from tracelens.support.errors import InputError, format_exception
from tracelens.support.formatting import format_value
from tracelens.support.imports import import_object, instantiate_if_class
from tracelens.support.validation import validate_model


class _HttpAdapterDescription(Record):
    url: str
    method: str = "POST"
    headers: dict[str, str] | None = None
    token_env: str | None = None
    output_field: str | None = None
    timeout: float = 300.0
    max_retries: int = 3


@dataclass(frozen=True)
class _BoundReference:
    """A reference to a class or a function, with keyword arguments for it."""

    reference: Any
    arguments: dict[str, Any]


def add_adapter_arguments(reference: Any, arguments: dict[str, Any]) -> Any:
    """Return the adapter `reference` with `arguments` as its fields or its keyword arguments."""
    if not arguments:
        return reference
    if reference is None:
        names = ", ".join(arguments)
        raise InputError(f"it sets {names}, but has no adapter. Set run.adapter, such as {{type: chat}}.")
    if not isinstance(reference, Mapping):
        return _BoundReference(reference, arguments)
    description = dict(reference)
    for key in TEXT_KEYS:
        if arguments.keys() & {key, f"{key}_file"}:
            description.pop(key, None)
            description.pop(f"{key}_file", None)
    return description | arguments


def build_adapter(settings: RunSettings) -> tuple[AgentAdapter, AdapterSource]:
    """Return the adapter, and the class or instance from which each worker process gets its adapter."""
    reference = settings.adapter
    if isinstance(reference, _BoundReference):
        return _build_bound_adapter(reference.reference, reference.arguments)
    if isinstance(reference, Mapping):
        reference = _build_described_adapter(reference, settings, "run.adapter")
    target = import_object(reference) if isinstance(reference, str) else reference
    instance = instantiate_if_class(target, reference)
    if isinstance(instance, AgentAdapter):
        return instance, target
    if isinstance(target, type) or not callable(target):
        raise InputError(f"{reference} is neither a subclass of tracelens.AgentAdapter nor a function.")
    adapter = SimpleAdapter(target)
    return adapter, adapter


def _build_bound_adapter(reference: Any, arguments: dict[str, Any]) -> tuple[AgentAdapter, AdapterSource]:
    target = import_object(reference) if isinstance(reference, str) else reference
    source: AdapterSource
    try:
        if isinstance(target, type) and issubclass(target, AgentAdapter):
            source = partial(target, **arguments)
            adapter = source()
        else:
            inspect.signature(target).bind({}, **arguments)
            source = adapter = SimpleAdapter(update_wrapper(partial(target, **arguments), target))
    except (Exception, SystemExit) as error:
        message = f"Cannot call {reference} with the keyword arguments {', '.join(arguments)}"
        raise InputError(f"{message}: {format_exception(error).rstrip('.')}.") from error
    hashed_arguments = {key: str(value) if isinstance(value, Path) else value for key, value in arguments.items()}
    adapter.provenance_version = hash_description(str(adapter.provenance_version), hashed_arguments)
    return adapter, source


def _build_described_adapter(
    description: Mapping[str, Any], settings: RunSettings, source_location: str
) -> AgentAdapter:
    type_name, fields = parse_description(description, ["http", "chat", "command"], source_location)
    if type_name == "command":
        return _build_command_adapter(fields, settings, source_location)
    adapter: AgentAdapter
    if type_name == "chat":
        from tracelens.execution.chat_adapter import ChatAdapter  # imports the HTTP client

        adapter = ChatAdapter(**validate_constructor_arguments(ChatAdapter, fields, source_location))
    else:
        adapter = _build_http_adapter(fields, source_location)
    adapter.provenance_version = hash_description(type_name, fields)
    return adapter


def _build_command_adapter(fields: dict[str, Any], settings: RunSettings, source_location: str) -> AgentAdapter:
    from tracelens.execution.command_adapter import CommandAdapter  # imports the HTTP server

    if isinstance(command := fields.get("command"), list):  # YAML reads an argument such as 3 as a number
        fields["command"] = [format_value(item) if isinstance(item, int | float) else item for item in command]
    adapter = CommandAdapter(**validate_constructor_arguments(CommandAdapter, fields, source_location))
    # The working directory differs between the machines of one sharded run.
    identity = fields | {"cwd": None, "files": adapter.hash_argument_files()}
    adapter.provenance_version = hash_description("command", identity)
    if settings.executor == "ray":  # a worker starts in its own copy of the Ray working directory
        adapter.cwd = Path(os.path.relpath(adapter.cwd, settings.ray_working_dir or settings.import_root))
    return adapter


def _build_http_adapter(fields: dict[str, Any], source_location: str) -> AgentAdapter:
    from tracelens.execution.http_adapter import FieldAdapter  # imports the HTTP client
    from tracelens.transport.config import HTTPAdapterConfig

    description = validate_model(_HttpAdapterDescription, fields, source_location)
    token = None
    if description.token_env:
        token = os.environ.get(description.token_env, "").strip()
        if not token:
            raise InputError(f"{source_location}: set {description.token_env} to the endpoint's token.")
    config_fields = {
        "base_url": description.url,
        "endpoint": "",
        "method": description.method,
        "timeout": description.timeout,
        "auth": {"token": token},
        "retry": {"max_retries": description.max_retries},
        "extra_headers": description.headers or {},
    }
    config = validate_model(HTTPAdapterConfig, config_fields, source_location)
    return FieldAdapter(config, description.output_field)

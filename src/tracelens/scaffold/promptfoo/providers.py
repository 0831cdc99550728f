"""Converts promptfoo's providers to adapter descriptions and judge settings. No credential is copied."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tracelens.llm.hosts import COMPATIBLE_HOSTS
from tracelens.scaffold.promptfoo.agent_providers import is_agent_provider
from tracelens.scaffold.promptfoo.nunjucks import has_template_syntax
from tracelens.scaffold.promptfoo.omissions import Omissions, UnsupportedError
from tracelens.scaffold.promptfoo.references import as_list, is_file_reference, read_referenced_value, require_mapping

_HOST_ALIASES = {"google": "gemini", "togetherai": "together"}
_CHAT_API_NAMES = ("chat", "messages", "responses")
_OTHER_API_NAMES = ("completion", "embedding", "embeddings", "image", "assistant", "realtime", "moderation", "agents")
_MAX_TOKENS_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "num_predict")
_CONFIG_KEYS = (
    *("temperature", *_MAX_TOKENS_KEYS, "tools", "maxRetries"),
    *("apiBaseUrl", "apiHost", "apiKey", "apiKeyEnvar", "apiKeyRequired"),
)
_ENVIRONMENT_PLACEHOLDER = re.compile(r"\{\{\s*env\.(\w+)\s*\}\}")
# promptfoo sends these models a temperature of 0 by default. Later models reject it.
_GREEDY_BY_DEFAULT = re.compile(r"gpt-[34]|chatgpt-4|claude-3")
_CONNECTION_KEYS = ("provider", "base_url", "api_key_env")


@dataclass(frozen=True)
class Provider:
    label: str
    settings: dict[str, Any]
    """The model settings, which a chat adapter and a judge share."""
    tools: list[Any]
    prompt_labels: list[str]
    """The labels of the only prompts to use with it. Empty for all."""


def convert_providers(entries: Any, directory: Path, omissions: Omissions) -> list[Provider]:
    providers = []
    for index, entry in enumerate(as_list(entries)):
        location = f"providers[{index}]"
        with omissions.catch(location, prefix="a provider: "):
            for provider in as_list(read_referenced_value(entry, directory)):
                with omissions.catch(location, prefix="a provider: "):
                    providers.append(convert_provider(provider, directory, omissions, location))
    return providers


def convert_provider(entry: Any, directory: Path, omissions: Omissions, location: str) -> Provider:
    fields = _normalize_provider(entry, directory, location)
    if fields.get("transform"):
        raise UnsupportedError("its transform is code. Write the provider as an adapter")
    settings = _convert_id(str(fields["id"]))
    config = require_mapping(read_referenced_value(fields.get("config"), directory), f"{location}.config")
    settings |= _convert_config(config, settings["model"])
    omissions.add_unknown_keys(fields, ("id", "label", "config", "prompts"), location)
    omissions.add_unknown_keys(config, _CONFIG_KEYS, f"{location}.config")
    if config.get("apiKey") and not _ENVIRONMENT_PLACEHOLDER.fullmatch(str(config["apiKey"])):
        variable = settings.setdefault("api_key_env", f"{settings.get('provider', 'openai').upper()}_API_KEY")
        omissions.add(f"the key in apiKey, which is a secret. Set {variable} to it", f"{location}.config")
    tool_entries = as_list(read_referenced_value(config.get("tools"), directory))
    tools = [_convert_tool(tool) for entry in tool_entries for tool in as_list(read_referenced_value(entry, directory))]
    label = str(fields.get("label") or settings["model"])
    return Provider(label, settings, tools, [str(label) for label in as_list(fields.get("prompts"))])


def convert_judge_model(entry: Any, judge_settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the fields with which an assertion uses the provider `entry`, given the config's `judge_settings`."""
    settings = convert_provider(entry, directory, Omissions(), "provider").settings
    if any(settings.get(key) != judge_settings.get(key) for key in _CONNECTION_KEYS):
        raise UnsupportedError("it is on another server than the judge section, whose model is used instead")
    return {} if settings["model"] == judge_settings["model"] else {"model": settings["model"]}


def find_agent_provider(entries: list[Any], directory: Path) -> dict[str, Any] | None:
    """Return the fields of the first of `entries` if it is the user's own agent, and not a model."""
    with suppress(UnsupportedError):  # `convert_providers` reports it
        for entry in entries[:1]:
            if isinstance(entry, str) and is_agent_provider(entry):
                return {"id": entry}
            provider = as_list(read_referenced_value(entry, directory))[:1]
            fields = _normalize_provider(provider[0], directory, "providers[0]") if provider else {}
            if is_agent_provider(str(fields.get("id"))):
                return fields
    return None


def _normalize_provider(entry: Any, directory: Path, location: str) -> dict[str, Any]:
    """Return `entry` as a mapping with an `id`. It may be an id, a reference, or a mapping from the id."""
    entry = read_referenced_value(entry, directory)
    if isinstance(entry, str):
        return {"id": entry}
    fields = require_mapping(entry, location)
    if is_file_reference(fields.get("id")) and not is_agent_provider(fields["id"]):
        return _normalize_provider(fields.pop("id"), directory, location) | fields
    if "id" in fields:
        return fields
    if "text" in fields:  # a grading provider, by the kind of model
        return _normalize_provider(fields["text"], directory, location)
    if len(fields) != 1:
        raise UnsupportedError("it has no id")
    [(provider_id, options)] = fields.items()
    return require_mapping(options, location) | {"id": provider_id}


def _convert_id(provider_id: str) -> dict[str, Any]:
    host_name, _, model = provider_id.partition(":")
    host_name = _HOST_ALIASES.get(host_name, host_name)
    api_name, _, remainder = model.partition(":")
    if api_name in _CHAT_API_NAMES:
        model = remainder
    if is_agent_provider(provider_id):
        raise UnsupportedError("it is an HTTP endpoint or a script, which is converted only as the first provider")
    is_supported_host = host_name in ("openai", "anthropic") or host_name in COMPATIBLE_HOSTS
    if not is_supported_host or api_name in _OTHER_API_NAMES or not model or has_template_syntax(model):
        raise UnsupportedError(f"{host_name} has no chat adapter for this id. Write an adapter, or use base_url")
    if host_name == "openai":
        return {"model": model}
    if host_name == "anthropic":
        return {"provider": "anthropic", "model": model}
    host = COMPATIBLE_HOSTS[host_name]
    settings = {"model": model, "base_url": host.base_url}
    return settings | {"api_key_env": host.api_key_env} if host.api_key_env else settings


def _convert_config(config: dict[str, Any], model: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if base_url := config.get("apiBaseUrl") or (config.get("apiHost") and f"https://{config['apiHost']}/v1"):
        url = urlsplit(str(base_url))
        if has_template_syntax(str(base_url)) or url.username or url.query:
            raise UnsupportedError("its URL has a template, credentials or a query. Write the adapter's base_url")
        settings["base_url"] = str(base_url)
    if match := _ENVIRONMENT_PLACEHOLDER.fullmatch(str(config.get("apiKey"))):
        settings["api_key_env"] = match[1]
    elif config.get("apiKeyEnvar"):
        settings["api_key_env"] = config["apiKeyEnvar"]
    if "temperature" in config or _GREEDY_BY_DEFAULT.match(model):
        settings["temperature"] = config.get("temperature", 0)
    for key in _MAX_TOKENS_KEYS:
        if config.get(key):
            settings["max_tokens"] = config[key]
    if "maxRetries" in config:
        settings["max_retries"] = config["maxRetries"]
    return settings


def _convert_tool(tool: Any) -> dict[str, Any]:
    """Return the function tool `tool`, in any provider's format, in that of chat completions."""
    fields = require_mapping(tool, "config.tools")
    if "function" in fields:
        return fields
    schema = fields.get("input_schema") or fields.get("parameters")
    if not schema or "name" not in fields:
        raise UnsupportedError("it has a tool that is not a function")
    function = {"name": fields["name"], "description": fields.get("description", ""), "parameters": schema}
    return {"type": "function", "function": function}

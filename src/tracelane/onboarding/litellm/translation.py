"""Translates a complete LiteLLM config into the gateway's config."""

from dataclasses import dataclass
from itertools import chain
from math import gcd
from pathlib import Path

import yaml

from tracelane.onboarding.litellm.config_reader import ConfigNode, LiteLLMConfig
from tracelane.onboarding.litellm.deployments import ConfigFields, DeploymentTranslator, translate_number
from tracelane.onboarding.litellm.unsupported_settings import get_skip_reason
from tracelane.onboarding.litellm.variables import UntranslatableError, VariableResolver
from tracelane.providers.config import MAX_WEIGHT, GatewayConfig
from tracelane.providers.routing import match_wildcards
from tracelens.support.validation import validate_model

type _DeploymentsByModel = dict[str, list[ConfigFields]]

_RATE_LIMIT_NOTE = (
    "a request over rpm or tpm fails over, or gets HTTP 429. Each gateway process enforces the limits separately, "
    "so divide them by the number of workers and replicas"
)


@dataclass(frozen=True)
class ConfigTranslation:
    yaml_text: str
    deployment_count: int
    source_paths: list[Path]
    notes: list[str]
    skipped_settings: list[str]
    """The location of each setting that was not translated, with the reason."""


def translate_config(path: Path) -> ConfigTranslation:
    """Translate the LiteLLM config at `path`. Raise `InputError` if it is malformed."""
    litellm_config = LiteLLMConfig(path)
    resolver = VariableResolver(litellm_config.resolve_section("environment_variables"))
    router_settings = litellm_config.resolve_section("router_settings")
    litellm_settings = litellm_config.resolve_section("litellm_settings")
    litellm_config.resolve_section("general_settings")  # Not translated, but each setting is reported.

    models = _translate_models(litellm_config, resolver)
    aliases = _translate_aliases(router_settings["model_group_alias"], models)
    _add_fallbacks(models, _parse_fallback_rules(router_settings, litellm_settings, models, aliases))
    gateway_config = _translate_global_settings(router_settings, litellm_settings, resolver)
    gateway_config["models"] = {
        name: deployments if len(deployments) > 1 else deployments[0] for name, deployments in models.items()
    }
    if aliases:
        gateway_config["aliases"] = aliases
    validate_model(GatewayConfig, gateway_config, f"{path}, once translated")

    all_deployments = list(chain.from_iterable(models.values()))
    if any("rpm" in deployment or "tpm" in deployment for deployment in all_deployments):
        resolver.notes.append(_RATE_LIMIT_NOTE)
    skipped_nodes = chain.from_iterable(document.iter_skipped_nodes() for document in litellm_config.documents)
    return ConfigTranslation(
        yaml_text=yaml.safe_dump(gateway_config, sort_keys=False, allow_unicode=True),
        deployment_count=len(all_deployments),
        source_paths=[document.file_path for document in litellm_config.documents],
        notes=list(dict.fromkeys(resolver.notes)),
        skipped_settings=[f"{node.location}: {get_skip_reason(node)}" for node in skipped_nodes],
    )


def _translate_models(litellm_config: LiteLLMConfig, resolver: VariableResolver) -> _DeploymentsByModel:
    credentials = {
        item["credential_name"].consume_string(): item["credential_values"]
        for item in litellm_config.get_items("credential_list")
    }
    models: _DeploymentsByModel = {}
    for item in litellm_config.get_items("model_list"):
        model_name = item["model_name"].consume_string()  # For the message, if the reference cannot be resolved.
        try:
            with resolver.roll_back_if_untranslatable():
                model_name = resolver.resolve_string(item["model_name"])
                deployment = DeploymentTranslator(item, model_name, credentials, resolver).translate()
        except UntranslatableError as error:
            item.skip(f"this deployment of {model_name!r} was skipped: {error}")
        else:
            models.setdefault(model_name, []).append(deployment)
    for deployments in models.values():
        _normalize_weights(deployments)
    return models


def _normalize_weights(deployments: list[ConfigFields]) -> None:
    """Replace LiteLLM's weights with the smallest proportional integers. A weight of 0 becomes the last `order`."""
    raw_weights = _get_raw_weights(deployments)
    for deployment in deployments:
        deployment.pop("weight", None)
    if not any(raw_weights):
        return
    weights = _scale_weights(raw_weights)
    divisor = gcd(*weights)
    last_order = max(deployment.get("order", 1) for deployment in deployments) + 1
    for deployment, weight in zip(deployments, weights, strict=True):
        if weight == 0:
            deployment["order"] = last_order
        elif weight != divisor:
            deployment["weight"] = weight // divisor


def _get_raw_weights(deployments: list[ConfigFields]) -> list[float]:
    """Return what LiteLLM balances by: `weight`, or else a rate limit that every deployment has, or else nothing."""
    if any("weight" in deployment for deployment in deployments):
        return [deployment.get("weight", 1) for deployment in deployments]
    limit_name = "rpm" if "rpm" in deployments[0] else "tpm"
    if all(limit_name in deployment for deployment in deployments):
        return [deployment[limit_name] for deployment in deployments]
    return []


def _scale_weights(raw_weights: list[float]) -> list[int]:
    """Return proportional integers within the gateway's maximum weight. A positive weight stays positive."""
    are_valid = max(raw_weights) <= MAX_WEIGHT and all(isinstance(weight, int) for weight in raw_weights)
    scale = 1 if are_valid else MAX_WEIGHT / max(raw_weights)
    return [max(round(weight * scale), 1) if weight else 0 for weight in raw_weights]


def _translate_aliases(section: ConfigNode, models: _DeploymentsByModel) -> dict[str, str]:
    aliases = {}
    for alias, node in section.get_fields().items():
        model_name = _consume_model_name(node)
        if model_name not in models or "*" in alias or "*" in model_name:
            node.skip("an alias must not contain *, and must refer to an imported model")
        elif alias in models:
            node.skip("a model has the same name, and takes precedence")
        else:
            aliases[alias] = model_name
    return aliases


def _parse_fallback_rules(
    router_settings: ConfigNode, litellm_settings: ConfigNode, models: _DeploymentsByModel, aliases: dict[str, str]
) -> dict[str, list[str]]:
    """Return the fallbacks of each model name, with the default fallbacks under "*"."""
    rules: dict[str, list[str]] = {}
    if default_rule := _select_setting(router_settings["default_fallbacks"], litellm_settings["default_fallbacks"]):
        rules["*"] = _parse_fallback_names(default_rule, models, aliases)
    for rule in _select_setting(router_settings["fallbacks"], litellm_settings["fallbacks"]).get_items():
        nodes_by_model = rule.get_fields() if isinstance(rule.value, dict) else {"*": rule}
        for model_name, node in nodes_by_model.items():
            if model_name in models or model_name == "*":
                rules.setdefault(model_name, []).extend(_parse_fallback_names(node, models, aliases))
            else:
                node.skip("only an imported model_name can have fallbacks")
    return rules


def _parse_fallback_names(node: ConfigNode, models: _DeploymentsByModel, aliases: dict[str, str]) -> list[str]:
    """Return the names in `node` that the translated config serves, and skip the others."""
    items = node.get_items() if isinstance(node.value, list) else [node]
    names = []
    for item in items:
        name = _consume_model_name(item)
        matches_wildcard = any(match_wildcards(pattern, name) is not None for pattern in models if "*" in pattern)
        if "*" not in name and (name in models or name in aliases or matches_wildcard):
            names.append(name)
        else:
            item.skip(f"{name!r} is not an imported model")
    return names


def _add_fallbacks(models: _DeploymentsByModel, rules: dict[str, list[str]]) -> None:
    default_fallbacks = rules.get("*", [])
    for model_name, deployments in models.items():
        unique_names = dict.fromkeys(rules.get(model_name, default_fallbacks))
        fallbacks = [name for name in unique_names if name != model_name]
        if fallbacks:
            deployments[0]["fallbacks"] = fallbacks


def _consume_model_name(node: ConfigNode) -> str:
    """Return the name in `node`, which is either a string or a mapping with the key `model`."""
    name_node = node["model"] if isinstance(node.value, dict) else node
    return name_node.consume_string()


def _translate_global_settings(
    router_settings: ConfigNode, litellm_settings: ConfigNode, resolver: VariableResolver
) -> ConfigFields:
    timeout_node = _select_setting(router_settings["timeout"], litellm_settings["request_timeout"])
    retries_node = _select_setting(router_settings["num_retries"], litellm_settings["num_retries"])
    fields = translate_number("timeout", timeout_node, resolver) | translate_number("retries", retries_node, resolver)
    # For privacy, any truthy value disables content tracing, including an unresolved variable reference.
    if litellm_settings["turn_off_message_logging"].consume_value():
        fields["trace_content"] = False
    # These two settings describe what the gateway always does, so they are not reported.
    if router_settings["routing_strategy"].value == "simple-shuffle":
        router_settings["routing_strategy"].consume_value()
    for check in router_settings["optional_pre_call_checks"].get_items():
        if check.value == "enforce_model_rate_limits":
            check.consume_value()
    return fields


def _select_setting(preferred_node: ConfigNode, fallback_node: ConfigNode) -> ConfigNode:
    """Return `preferred_node` if it is set, skipping `fallback_node`. Otherwise return `fallback_node`."""
    if preferred_node and fallback_node:
        fallback_node.skip(f"{preferred_node.key_path} overrides it")
    return preferred_node or fallback_node

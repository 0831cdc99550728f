"""Translates one item of LiteLLM's `model_list` into one deployment."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

from pydantic import ValidationError

from tracelane.onboarding.litellm.config_reader import ConfigNode
from tracelane.onboarding.litellm.providers import ProviderMapping, resolve_provider
from tracelane.onboarding.litellm.variables import UntranslatableError, VariableResolver, parse_variable_reference
from tracelane.providers.config import MAX_RETRIES, DeploymentConfig, validate_base_url
from tracelane.providers.registry import PROVIDERS
from tracelane.traces.redaction import sanitize_text

type ConfigFields = dict[str, Any]
"""A mapping of tracelane.yaml, or a part of one."""

# Both tables map the gateway's field names to LiteLLM's.
_NUMERIC_FIELDS = {
    "timeout": ("timeout", "request_timeout"),
    "retries": ("num_retries", "max_retries"),
    "rpm": ("rpm",),
    "tpm": ("tpm",),
    "order": ("order",),
    "weight": ("weight",),
}
_PRICE_FIELDS = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
    "cache_write_1h": "cache_creation_input_token_cost_above_1hr",
}
_TOKENS_PER_PRICE_UNIT = 10**6
_NUMBER_UPPER_BOUND = 10**15
_PLACEHOLDER_API_KEYS = ("", "none", "empty", "not-needed", "dummy")
# These select Azure's unversioned API, which the gateway uses when `api_version` is absent.
_UNVERSIONED_AZURE_APIS = ("v1", "latest", "preview")
_ROUTE_SUFFIX_PATTERN = re.compile(r"/(chat/completions|embeddings|messages|responses)$")
_PROTOCOLS_BY_ROUTE = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}
_AZURE_URL_PATTERN = re.compile(
    r"(?P<root>.*?)(/openai/deployments/(?P<model>[^/?]+)[^?]*)?(\?api-version=(?P<version>[\w-]+))?"
)


class DeploymentTranslator:
    """The constructor and `translate` raise `UntranslatableError` if the gateway cannot serve the deployment."""

    def __init__(
        self, item: ConfigNode, model_name: str, credentials: dict[str, ConfigNode], resolver: VariableResolver
    ) -> None:
        self._item = item
        self._model_name = model_name
        self._resolver = resolver
        self._scopes = [item["litellm_params"], item["model_info"], item]
        """The mappings that may have a setting, in order of precedence."""
        if credential_node := self._find_setting("litellm_credential_name"):
            credential_name = credential_node.consume_string()
            if credential_name not in credentials:
                raise UntranslatableError("its litellm_credential_name is not in credential_list")
            self._scopes.insert(1, credentials[credential_name])

    def translate(self) -> ConfigFields:
        model = self._resolve_string("model")
        if not model:
            raise UntranslatableError("it has no litellm_params.model")
        base_url_node = self._find_setting("api_base", "base_url")
        has_base_url = bool(base_url_node)
        mapping, upstream_model = resolve_provider(model, self._resolve_string("custom_llm_provider"), has_base_url)
        if upstream_model.count("*") > self._model_name.count("*"):
            raise UntranslatableError("its model has more * than its model_name")

        deployment: ConfigFields = {"provider": mapping.provider, "model": upstream_model}
        deployment |= self._translate_base_url(mapping, base_url_node)
        deployment |= self._translate_api_version(mapping)
        deployment |= self._translate_api_key(mapping, has_base_url)
        deployment |= self._translate_price()
        for field_name, litellm_names in _NUMERIC_FIELDS.items():
            deployment |= translate_number(field_name, self._find_setting(*litellm_names), self._resolver)
        deployment |= self._translate_region(mapping)
        deployment |= self._translate_protocols()

        if _contains_secret(f"{deployment['model']} {deployment.get('api_base')}"):
            raise UntranslatableError("its api_base or its model contains an API key")
        if mapping.warning:
            self._resolver.notes.append(f"{self._item.location}: {mapping.warning}")
        return deployment

    def _find_setting(self, *names: str) -> ConfigNode:
        """Return the first of `names` that is set in the scope of highest precedence, or else a falsy node."""
        for scope in self._scopes:
            for name in names:
                if node := scope[name]:
                    return node
        return self._item[names[0]]

    def _resolve_string(self, name: str) -> str | None:
        node = self._find_setting(name)
        return self._resolver.resolve_string(node) if node else None

    def _translate_base_url(self, mapping: ProviderMapping, node: ConfigNode) -> ConfigFields:
        if not node:
            if not (mapping.base_url or mapping.base_url_variable or PROVIDERS[mapping.provider].base_url):
                raise UntranslatableError("it needs an api_base")
            return _omit_empty_fields({"api_base": mapping.base_url, "api_base_env": mapping.base_url_variable})
        if mapping.provider == "gemini":
            raise UntranslatableError("its api_base uses Gemini's native protocol, which is not supported")
        if parse_variable_reference(node):
            return {"api_base_env": self._resolver.resolve_variable_name(node, self._model_name)}
        return _parse_base_url(node.consume_string(), mapping)

    def _translate_api_version(self, mapping: ProviderMapping) -> ConfigFields:
        if mapping.provider != "azure":
            return {}
        node = self._find_setting("api_version")
        if not node:
            return {}
        if parse_variable_reference(node):
            return {"api_version_env": self._resolver.resolve_variable_name(node, self._model_name)}
        version = node.consume_string()
        return {} if version in _UNVERSIONED_AZURE_APIS else {"api_version": version}

    def _translate_api_key(self, mapping: ProviderMapping, has_base_url: bool) -> ConfigFields:
        node = self._find_setting("api_key")
        if node and node.consume_string().lower() not in _PLACEHOLDER_API_KEYS:
            return {"api_key_env": self._resolver.resolve_variable_name(node, self._model_name)}
        if node and has_base_url and mapping.provider == "openai":
            # With the provider `openai`, the gateway would send OPENAI_API_KEY to that URL.
            return {"provider": "compatible"}
        return _omit_empty_fields({"api_key_env": mapping.api_key_variable})

    def _translate_price(self) -> ConfigFields:
        nodes = {field_name: self._find_setting(litellm_name) for field_name, litellm_name in _PRICE_FIELDS.items()}
        price = {}
        for field_name, node in nodes.items():
            cost_per_token = _parse_number(node, self._resolver)
            if cost_per_token is not None:
                price[field_name] = float(cost_per_token * _TOKENS_PER_PRICE_UNIT)
        if "input" in price:
            if "output" not in price:
                self._resolver.notes.append(
                    f"{self._item.location} has no output price, so output tokens are priced at 0"
                )
            return {"price": price}
        for field_name in price:
            nodes[field_name].skip("a price needs input_cost_per_token too")
        base_model = self._resolve_string("base_model")
        return {"priced_as": base_model.rpartition("/")[2]} if base_model else {}

    def _translate_protocols(self) -> ConfigFields:
        node = self._find_setting("supported_endpoints")
        routes = [item.consume_string().removeprefix("/v1") for item in node.get_items()]
        protocols = [protocol for route, protocol in _PROTOCOLS_BY_ROUTE.items() if route in routes]
        # LiteLLM uses the list to add native routes, so it may omit the one that all models have.
        if protocols == ["responses"]:
            protocols.insert(0, "chat")
        return {"protocols": protocols} if protocols else {}

    def _translate_region(self, mapping: ProviderMapping) -> ConfigFields:
        if mapping.provider != "bedrock":
            return {}
        node = self._find_setting("aws_region_name")
        return _validate_field("region", self._resolver.resolve_value(node), node) if node else {}


def translate_number(field_name: str, node: ConfigNode, resolver: VariableResolver) -> ConfigFields:
    """Return `{field_name: number}`, or no fields if `node` is absent or the gateway rejects its value."""
    number = _parse_number(node, resolver)
    if number is None:
        return {}
    if field_name == "retries" and number > MAX_RETRIES:
        node.skip(f"the gateway retries {MAX_RETRIES} times at most, so that limit is used")
        return {field_name: MAX_RETRIES}
    value = int(number) if number == int(number) else float(number)
    if field_name == "weight":
        # Weights are normalized later, over all deployments of the model.
        return {field_name: value}
    return _validate_field(field_name, value, node)


def _parse_number(node: ConfigNode, resolver: VariableResolver) -> Decimal | None:
    """Return the non-negative number in `node`. Return None if it is absent, and also skip it if it is invalid."""
    if not node:
        return None
    try:
        # Strings are accepted, because YAML parses `1e-6` as one and an environment variable always is one.
        number = Decimal(str(resolver.resolve_value(node)))
    except UntranslatableError as error:
        node.skip(str(error))
        return None
    except InvalidOperation:
        number = None
    if number is not None and number.is_finite() and 0 <= number < _NUMBER_UPPER_BOUND:
        return number
    node.skip("it must be a number >= 0 and < 1e15")
    return None


def _validate_field(field_name: str, value: object, node: ConfigNode) -> ConfigFields:
    """Return `{field_name: value}` if `DeploymentConfig` accepts it. Otherwise skip `node`, and return no fields."""
    try:
        DeploymentConfig.model_validate({"provider": "openai", field_name: value})
    except ValidationError as error:
        node.skip(error.errors()[0]["msg"].replace("Input", "it").replace("String", "it"))
        return {}
    return {field_name: value}


def _parse_base_url(url: str, mapping: ProviderMapping) -> ConfigFields:
    """Return `api_base` without a trailing route, and the model and API version if an Azure URL contains them."""
    azure_fields = {}
    if mapping.provider == "azure" and (match := _AZURE_URL_PATTERN.fullmatch(url)):
        url = match["root"]
        azure_fields = _omit_empty_fields({"model": match["model"], "api_version": match["version"]})
    try:
        url = _ROUTE_SUFFIX_PATTERN.sub("", validate_base_url(url))
    except ValueError:
        raise UntranslatableError("its api_base must be an HTTP(S) URL with no query or credentials") from None
    if mapping.base_url_suffix:
        url = url.removesuffix("/v1")
    return {"api_base": url.removesuffix(mapping.base_url_suffix) + mapping.base_url_suffix, **azure_fields}


def _omit_empty_fields(fields: ConfigFields) -> ConfigFields:
    return {name: value for name, value in fields.items() if value}


def _contains_secret(text: str) -> bool:
    return sanitize_text(text) != text

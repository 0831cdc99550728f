"""A deployment: one model at one URL, with its credentials, price and limits."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlencode

from tracelane.providers.config import ConnectionConfig, DeploymentConfig, GatewayConfig, validate_base_url
from tracelane.providers.endpoints import ApiEndpoint
from tracelane.providers.rate_limits import DeploymentRateLimit
from tracelane.providers.registry import ALL_PROTOCOLS, PROVIDERS, ApiProtocol
from tracelens.llm.pricing import ModelPricing
from tracelens.support.errors import InputError
from tracelens.support.redaction import register_probable_secret
from tracelens.support.retry import RetryPolicy

if TYPE_CHECKING:
    from tracelens.llm.translation.adjustments import TranslationOptions

COOLDOWN_SECONDS = 5.0
# What a rejection shows can be transient, or true only of some requests, so it is tested again after this time.
REJECTION_TTL_SECONDS = 60.0


class RevisedOptions(NamedTuple):
    """The options with which a request succeeded after the provider had rejected the defaults."""

    options: TranslationOptions
    expires_at: float


class BaseUrls(NamedTuple):
    model: str
    """For chat completions and embeddings. Azure's versioned API has the model in this URL only."""
    account: str
    """For the other OpenAI-compatible routes."""
    messages: str


@dataclass(slots=True, eq=False)
class Deployment:
    """Only the config and the environment determine its host. A request never does."""

    provider_name: str
    model: str
    config_path: str | None
    """Its entry in the config, such as `models.fast[1]`, or None if it has none."""
    base_urls: BaseUrls | None
    is_hosted: bool
    """Whether it is at its provider's own URL."""
    account: str
    """Identifies its URL and key. A provider shares stored responses and encrypted reasoning within an account."""
    protocols: tuple[ApiProtocol, ...]
    unconfirmed_protocols: set[ApiProtocol | None]
    """Those of `protocols` that are only assumed. The server may lack their routes."""
    query_string: str
    api_key: str | None
    missing_variable: str | None
    """A required environment variable that is not set."""
    pricing: ModelPricing
    timeout_seconds: float
    retry_policy: RetryPolicy
    rate_limit: DeploymentRateLimit | None
    clock: Callable[[], float]
    cooldown_until: float = 0.0
    accepts_stream_options: bool = True
    missing_until: dict[ApiProtocol | None, float] = field(default_factory=dict)
    """For each protocol whose route was missing, the time until which it is not tried again."""
    revised_options: dict[tuple[str, bool], RevisedOptions] = field(default_factory=dict)
    """By the id of the API key whose request was revised, and whether that had tools."""

    def __repr__(self) -> str:
        return f"{self.provider_name}/{self.model}"

    @property
    def label(self) -> str:
        """Its name in the usage totals, which distinguishes two servers without showing tenants their URLs."""
        return f"{self!r} ({self.config_path})" if self.config_path else repr(self)

    @property
    def is_in_cooldown(self) -> bool:
        return self.cooldown_until > self.clock()

    def start_cooldown(self) -> None:
        """Put this deployment after the others of its pool for `COOLDOWN_SECONDS`."""
        self.cooldown_until = self.clock() + COOLDOWN_SECONDS

    def can_serve(self, endpoint: ApiEndpoint) -> bool:
        if self.missing_variable or self.base_urls is None:
            return False
        return self.has_protocol(endpoint.protocol) or self.find_translation_target(endpoint) is not None

    def has_protocol(self, protocol: ApiProtocol | None) -> bool:
        if protocol in self.missing_until:
            return self.missing_until[protocol] <= self.clock()
        return protocol is None or protocol in self.protocols

    def find_translation_target(self, endpoint: ApiEndpoint) -> ApiProtocol | None:
        targets = (protocol for protocol in self.protocols if protocol in endpoint.translation_targets)
        return next(filter(self.has_protocol, targets), None)

    def build_url(self, path: str, protocol: ApiProtocol | None) -> str:
        base_urls = self.base_urls
        assert base_urls is not None, "`can_serve` is true"
        if protocol == "messages":
            query_string = "" if self.provider_name == "azure" else self.query_string
            return f"{base_urls.messages}{path}{query_string}"
        return f"{base_urls.account if protocol == 'responses' else base_urls.model}{path}{self.query_string}"

    def build_auth_headers(self, is_messages_api: bool) -> dict[str, str]:
        if not self.api_key:
            return {}
        provider = PROVIDERS[self.provider_name]
        header = provider.messages_key_header if is_messages_api else provider.key_header
        return {header: f"Bearer {self.api_key}" if header == "Authorization" else self.api_key}


def build_deployment(
    config: GatewayConfig, entry: DeploymentConfig, model: str, clock: Callable[[], float] = time.monotonic
) -> Deployment:
    """Return the deployment of `model` that `entry` describes, with its environment variables read."""
    connection = _substitute_variables(config.resolve_connection(entry))
    key_variable = connection.api_key_env or PROVIDERS[entry.provider].key_variable
    api_key = _read_variable(key_variable)
    register_probable_secret(api_key)
    # A server at a custom URL may need no key, so the provider's default variable is optional there.
    required_key_variable = connection.api_key_env if connection.api_base else key_variable
    required_variables = (connection.api_base_env, connection.api_version_env, required_key_variable)
    base_urls = _resolve_base_urls(entry.provider, connection, model)
    protocols, unconfirmed_protocols = _resolve_protocols(entry.provider, connection, model)
    return Deployment(
        provider_name=entry.provider,
        model=model,
        config_path=_find_config_path(config, entry),
        base_urls=base_urls,
        is_hosted=entry.provider == "azure" or (connection.api_base is None and entry.provider != "ollama"),
        account=_compute_account(base_urls, key_variable),
        protocols=protocols,
        unconfirmed_protocols=unconfirmed_protocols,
        query_string=f"?{urlencode({'api-version': connection.api_version})}" if connection.api_version else "",
        api_key=api_key or None,
        missing_variable=next((name for name in required_variables if name and not _read_variable(name)), None),
        pricing=ModelPricing(PROVIDERS[entry.provider].price_list, entry.priced_as or model, entry.price),
        timeout_seconds=connection.timeout or config.timeout,
        retry_policy=_build_retry_policy(config.retries if connection.retries is None else connection.retries),
        rate_limit=_build_rate_limit(entry, model),
        clock=clock,
    )


def register_provider_keys(config: GatewayConfig) -> None:
    """Register every provider's API key for redaction, including those of providers that `config` does not use."""
    for name, provider in PROVIDERS.items():
        connection = config.providers.get(name, ConnectionConfig())
        register_probable_secret(_read_variable(connection.api_key_env or provider.key_variable))


def _find_config_path(config: GatewayConfig, entry: DeploymentConfig) -> str | None:
    for name, entries in config.models.items():
        for index, candidate in enumerate(entries):
            if candidate is entry:
                return f"models.{name}[{index}]" if len(entries) > 1 else f"models.{name}"
    return None


def _build_rate_limit(entry: DeploymentConfig, model: str) -> DeploymentRateLimit | None:
    if not (entry.rpm or entry.tpm):
        return None
    limit_id = sha256(f"{model} {entry.model_dump_json()}".encode()).hexdigest()[:16]
    return DeploymentRateLimit(limit_id, entry.rpm, entry.tpm)


def _build_retry_policy(max_retries: int) -> RetryPolicy:
    # A longer delay is the client's decision, so it receives the provider's response with its Retry-After header.
    return RetryPolicy(max_retries=max_retries, base_delay_seconds=0.1, max_delay_seconds=2.0, jitter=1.0)


def _read_variable(name: str | None) -> str:
    return os.environ.get(name or "", "").strip()


def _substitute_variables(connection: ConnectionConfig) -> ConnectionConfig:
    api_base = connection.api_base
    if url := _read_variable(connection.api_base_env):
        try:
            api_base = validate_base_url(url)
        except ValueError as error:
            raise InputError(f"The variable {connection.api_base_env} {error}") from None
    api_version = _read_variable(connection.api_version_env) or connection.api_version
    return connection.model_copy(update={"api_base": api_base, "api_version": api_version})


def _resolve_protocols(
    provider_name: str, connection: ConnectionConfig, model: str
) -> tuple[tuple[ApiProtocol, ...], set[ApiProtocol | None]]:
    """Return the values of `Deployment.protocols` and `unconfirmed_protocols`."""
    if connection.protocols:
        return tuple(connection.protocols), set()
    if provider_name == "compatible":
        return ALL_PROTOCOLS, set(ALL_PROTOCOLS)
    if provider_name == "anthropic" and connection.api_base is not None:
        return ("messages",), {"messages"}
    is_custom_server = connection.api_base is not None and provider_name != "azure"
    if is_custom_server or provider_name == "ollama":
        return ALL_PROTOCOLS, {"responses", "messages"}
    if provider_name == "bedrock" and "anthropic." in model:
        return ("messages",), set()
    # Other providers have the Responses API only for some models, or at some URLs.
    return PROVIDERS[provider_name].protocols, set() if provider_name in ("openai", "azure") else {"responses"}


def _compute_account(base_urls: BaseUrls | None, key_variable: str | None) -> str:
    # The variable's name instead of the key, so that a key can be rotated.
    url = base_urls.account.removesuffix("/v1") if base_urls else ""
    return sha256(f"{url} {key_variable}".encode()).hexdigest()[:16]


def _resolve_base_urls(provider_name: str, connection: ConnectionConfig, model: str) -> BaseUrls | None:
    url = connection.api_base
    if url is None:
        provider = PROVIDERS[provider_name]
        if provider.base_url is None:
            return None
        url = _insert_region(provider.base_url, connection)
        return BaseUrls(url, url, _insert_region(provider.messages_base_url or url, connection))
    if provider_name == "azure":
        resource_url = url.removesuffix("/v1").removesuffix("/openai")
        account_url = f"{resource_url}/openai" if connection.api_version else f"{resource_url}/openai/v1"
        model_url = f"{account_url}/deployments/{quote(model, safe='')}" if connection.api_version else account_url
        return BaseUrls(model_url, account_url, f"{resource_url}/anthropic/v1")
    # These providers' own clients take a URL without the version.
    if provider_name in ("anthropic", "ollama") and not url.endswith("/v1"):
        url += "/v1"
    return BaseUrls(url, url, url)


def _insert_region(url_template: str, connection: ConnectionConfig) -> str:
    region = connection.region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return url_template.format(region=region)

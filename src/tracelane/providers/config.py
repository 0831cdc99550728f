"""The schema of `tracelane.yaml`."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tracelane.providers.content_config import ContentConfig
from tracelane.providers.registry import PROVIDERS, ApiProtocol
from tracelens.core.record import Record
from tracelens.llm.pricing import Price
from tracelens.support.errors import suggest_closest

MAX_RETRIES = 10
MAX_WEIGHT = 1000

_MAX_VARIABLE_NAME_LENGTH = 64


def validate_base_url(url: str) -> str:
    """Return `url` without a trailing slash. The `ValueError` omits `url`, which may contain a password."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
        raise ValueError("should be an http:// or https:// address, with no query or password.")
    return url.rstrip("/")


def _validate_provider_name(name: str) -> str:
    if name not in PROVIDERS:
        hint = suggest_closest(name, PROVIDERS)
        raise ValueError(f"unknown provider {name!r}.{hint} For any other, use 'compatible' with an api_base.")
    return name


def _validate_variable_name(name: str) -> str:
    if not name.isidentifier() or len(name) > _MAX_VARIABLE_NAME_LENGTH or name != name.upper():
        raise ValueError("should be the name of an environment variable, in uppercase, and not the key itself.")
    return name


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


ProviderName = Annotated[str, AfterValidator(_validate_provider_name)]
VariableName = Annotated[str, AfterValidator(_validate_variable_name)]
PositiveNumber = Annotated[float, Field(gt=0)]


class _ConfigSection(Record):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)


class ConnectionConfig(_ConfigSection):
    """The settings that both a provider and a deployment can have."""

    api_base: Annotated[str, AfterValidator(validate_base_url)] | None = None
    api_base_env: VariableName | None = None
    api_key_env: VariableName | None = None
    api_version: Annotated[str, BeforeValidator(str)] | None = None
    api_version_env: VariableName | None = None
    region: str | None = Field(default=None, pattern=r"^[a-z0-9-]+$")
    protocols: Annotated[list[ApiProtocol], BeforeValidator(_wrap_in_list), Field(min_length=1)] | None = None
    timeout: PositiveNumber | None = None
    retries: int | None = Field(default=None, ge=0, le=MAX_RETRIES)

    def apply_defaults(self, defaults: ConnectionConfig) -> ConnectionConfig:
        """Return these settings, with `defaults` for the unset ones. `x` and `x_env` count as one setting."""
        values = self.model_dump(include=set(ConnectionConfig.model_fields), exclude_none=True)
        overridden_settings = {name.removesuffix("_env") for name in values}
        overrides = {
            name: values.get(name)
            for name in ConnectionConfig.model_fields
            if name.removesuffix("_env") in overridden_settings
        }
        return defaults.model_copy(update=overrides)


class DeploymentConfig(ConnectionConfig):
    provider: ProviderName
    model: str | None = None
    price: Price | None = None
    priced_as: str | None = None
    weight: int = Field(default=1, ge=1, le=MAX_WEIGHT)
    order: int = Field(default=1, ge=0)
    rpm: int | None = Field(default=None, ge=1)
    tpm: int | None = Field(default=None, ge=1)
    fallbacks: list[str] = Field(default_factory=list)


DeploymentConfigs = Annotated[list[DeploymentConfig], BeforeValidator(_wrap_in_list), Field(min_length=1)]


class GatewayConfig(_ConfigSection, ContentConfig):
    models: dict[str, DeploymentConfigs] = Field(default_factory=dict)
    aliases: dict[str, str] = Field(default_factory=dict)
    providers: dict[ProviderName, ConnectionConfig] = Field(default_factory=dict)
    timeout: PositiveNumber = 600.0
    retries: int = Field(default=1, ge=0, le=MAX_RETRIES)
    retention_days: PositiveNumber | None = None

    def resolve_connection(self, deployment: DeploymentConfig) -> ConnectionConfig:
        """Return the settings of `deployment`, with those under `providers` as defaults."""
        return deployment.apply_defaults(self.providers.get(deployment.provider, ConnectionConfig()))

    @field_validator("models", "aliases", "providers", mode="before")
    @classmethod
    def _replace_null_section(cls, section: Any) -> Any:
        # A section whose lines are all commented out parses as null.
        return {} if section is None else section

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        for name, deployments in self.models.items():
            for deployment in deployments:
                self._validate_deployment(name, deployment)
        for alias, target in self.aliases.items():
            self._validate_alias(alias, target)
        return self

    def _validate_deployment(self, name: str, deployment: DeploymentConfig) -> None:
        connection = self.resolve_connection(deployment)
        if not (connection.api_base or connection.api_base_env or PROVIDERS[deployment.provider].base_url):
            raise ValueError(f"models.{name} needs an api_base.")
        if (deployment.model or "").count("*") > name.count("*"):
            raise ValueError(
                f"models.{name} has a model with more * than its name. Each * in `model` needs one in the name."
            )

    def _validate_alias(self, alias: str, target: str) -> None:
        if alias in self.models or "*" in alias + target:
            raise ValueError(
                f"aliases.{alias} should be a name that is not under models, and neither side may contain a *."
            )
        if target not in self.models:
            hint = suggest_closest(target, self.models)
            raise ValueError(f"aliases.{alias} names {target!r}, which is not under models.{hint}")

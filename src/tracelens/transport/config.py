"""The settings of an HTTP connection to an agent or a model."""

from enum import StrEnum

from pydantic import Field

from tracelens.core.record import Record


class AuthScheme(StrEnum):
    BEARER = "bearer"
    API_KEY = "api_key"
    CUSTOM = "custom"


class AuthConfig(Record):
    scheme: AuthScheme = AuthScheme.BEARER
    token: str | None = Field(default=None, repr=False)
    api_key_header: str = "X-API-Key"
    api_key_value: str | None = Field(default=None, repr=False)
    custom_headers: dict[str, str] = Field(default_factory=dict, repr=False)

    def headers(self) -> dict[str, str]:
        if self.scheme == AuthScheme.BEARER:
            return {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if self.scheme == AuthScheme.API_KEY:
            return {self.api_key_header: self.api_key_value} if self.api_key_value else {}
        return dict(self.custom_headers)


class RetryConfig(Record):
    max_retries: int = Field(default=3, ge=0)
    base_delay: float = Field(default=1.0, ge=0)
    max_delay: float = Field(default=30.0, ge=0)
    backoff_factor: float = Field(default=2.0, ge=1)
    retry_on_status_codes: list[int] = Field(default_factory=lambda: [429, 503])
    """By default, only the statuses of a request that the agent did not process. A retry would hide its crash."""


class HTTPAdapterConfig(Record):
    base_url: str
    endpoint: str = "/"
    method: str = "POST"
    timeout: float = Field(default=30.0, gt=0)
    auth: AuthConfig | None = None
    retry: RetryConfig = Field(default_factory=RetryConfig)
    extra_headers: dict[str, str] = Field(default_factory=dict, repr=False)

    @property
    def url(self) -> str:
        return f"{self.base_url.rstrip('/')}/{self.endpoint.lstrip('/')}" if self.endpoint else self.base_url

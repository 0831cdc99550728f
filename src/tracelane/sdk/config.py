"""The SDK's configuration."""

from dataclasses import dataclass, field

from tracelane.client.api import resolve_api_key, resolve_gateway_url
from tracelens import __version__ as __version__


@dataclass
class TracelaneConfig:
    """An empty `endpoint` or `api_key` is read from the same environment variables as the commands use."""

    endpoint: str = ""
    api_key: str = field(default="", repr=False)
    service_name: str = "unknown-service"
    sample_rate: float = 1.0
    """The fraction of traces to export."""

    def __post_init__(self) -> None:
        self.endpoint = resolve_gateway_url(self.endpoint)
        self.api_key = resolve_api_key(self.api_key)
        if not 0 <= self.sample_rate <= 1:
            raise ValueError(f"`sample_rate` must be a fraction from 0 to 1, got {self.sample_rate}.")

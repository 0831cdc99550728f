"""The settings with which a gateway starts, and what it reports when it is ready."""

from dataclasses import dataclass, field
from pathlib import Path

from tracelane.audit.signing_seed import SigningConfig
from tracelane.providers.config import GatewayConfig

# Names the directory through which several worker processes share their metrics.
METRICS_DIRECTORY_ENV_VAR = "PROMETHEUS_MULTIPROC_DIR"


@dataclass(frozen=True)
class ServerSettings:
    config: GatewayConfig
    data_directory: Path
    database_url: str | None = field(repr=False)
    master_key: str | None = field(repr=False)
    signing: SigningConfig


@dataclass(frozen=True)
class StartupInfo:
    ports: list[int]
    """The main port, followed by the OTLP port if that was free."""
    new_master_key: str | None
    """The master key's secret, if this start generated it."""
    missing_variables: list[str]
    """The unset environment variables that configured deployments need."""

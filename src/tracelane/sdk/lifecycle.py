"""Initialization and shutdown of the SDK."""

import atexit
import threading
from typing import TYPE_CHECKING

from tracelane.sdk import instrumentation
from tracelane.sdk.config import TracelaneConfig
from tracelens.support.errors import require_extra

if TYPE_CHECKING:
    from tracelane.sdk.export import GatewaySpanProcessor

_span_processor: GatewaySpanProcessor | None = None
_config: TracelaneConfig | None = None
_init_lock = threading.Lock()


def init(
    endpoint: str | None = None,
    api_key: str | None = None,
    service_name: str = "unknown-service",
    sample_rate: float = 1.0,
    auto_instrument: bool = False,
) -> None:
    """Export this process's OpenTelemetry spans to the gateway. Further calls do nothing until `shutdown`."""
    global _span_processor, _config
    with _init_lock:
        if _span_processor and _span_processor.is_connected:
            return
        _config = TracelaneConfig(endpoint or "", api_key or "", service_name, sample_rate)
        if _span_processor is None:
            with require_extra("sdk"):
                from tracelane.sdk.export import GatewaySpanProcessor
            _span_processor = GatewaySpanProcessor(service_name)
            atexit.register(shutdown)
        _span_processor.connect(_config)
    if auto_instrument:
        instrumentation.auto_instrument()


def get_active_config() -> TracelaneConfig:
    """Return the configuration passed to `init`, or the environment's if `init` has not been called."""
    return _config or TracelaneConfig()


def shutdown() -> None:
    """Flush the pending spans, with a timeout of two seconds. This also runs when the process exits."""
    if _span_processor:
        _span_processor.shutdown()

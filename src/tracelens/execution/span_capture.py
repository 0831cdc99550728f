"""Collects the OpenTelemetry spans that an agent emits during a trial.

OpenTelemetry is imported, by `span_processor`, only if the agent has already imported it.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tracelens.core.spans import SpanData

current_trial_spans: ContextVar[list[SpanData] | None] = ContextVar("current_trial_spans", default=None)


def capture_spans(provider: Any) -> None:
    """Turn the spans of the `TracerProvider` `provider` into transcript steps.

    This is needed only if OpenTelemetry is first imported during a trial. Otherwise providers are found on first use.
    """
    from tracelens.execution.span_processor import register_span_processor

    register_span_processor(provider)


class SpanCapture:
    """A context manager for one agent call. It returns the list to which that call's spans are appended as they end."""

    _release_hooks: Callable[[], None] | None = None

    def __enter__(self) -> list[SpanData]:
        if "opentelemetry.trace" in sys.modules:
            from tracelens.execution.span_processor import capture_hooks, ensure_global_provider

            ensure_global_provider()
            capture_hooks.acquire()
            self._release_hooks = capture_hooks.release
        spans: list[SpanData] = []
        current_trial_spans.set(spans)
        return spans

    def __exit__(self, *exception_info: object) -> None:
        current_trial_spans.set(None)
        if self._release_hooks is not None:
            self._release_hooks()

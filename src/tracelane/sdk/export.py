"""Span export from a background thread. It never raises into the application, and blocks it only with a timeout."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from tracelane.conventions import API_KEY_HEADER, CONVERSATION_ID_ATTRIBUTE, USER_ID_ATTRIBUTE, build_prompt_attributes
from tracelane.sdk.config import TracelaneConfig
from tracelane.sdk.sessions import current_prompt_label, get_session, get_user

_logger = logging.getLogger("tracelane")
_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_MAX_REQUEST_CHARACTERS = 1_000_000
# OpenInference sets several attributes per message, so the default limit of 128 would truncate a conversation.
_SPAN_LIMITS = SpanLimits(max_span_attributes=20_000)


class GatewaySpanProcessor(SpanProcessor):
    """Labels spans with the current session, user and prompt, and exports them between `connect` and `shutdown`.

    A `TracerProvider` cannot remove a processor, so one instance is registered for the life of the process.
    """

    def __init__(self, service_name: str) -> None:
        self._batch_processor: BatchSpanProcessor | None = None
        self._trace_id_bound = 0
        self._flush_thread = _FlushThread()
        _get_or_create_tracer_provider(service_name).add_span_processor(self)

    @property
    def is_connected(self) -> bool:
        return self._batch_processor is not None

    def connect(self, config: TracelaneConfig) -> None:
        exporter = _SplittingExporter(
            f"{config.endpoint}/v1/traces", headers={API_KEY_HEADER: config.api_key}, compression=Compression.Gzip
        )
        # Sampled here and not in the provider, so that the application's other exporters are unaffected.
        self._trace_id_bound = TraceIdRatioBased.get_bound_for_rate(config.sample_rate)
        self._batch_processor = BatchSpanProcessor(
            exporter, max_queue_size=16_384, schedule_delay_millis=1000, max_export_batch_size=128
        )

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if session_id := get_session():
            span.set_attribute(CONVERSATION_ID_ATTRIBUTE, session_id)
        if user_id := get_user():
            span.set_attribute(USER_ID_ATTRIBUTE, user_id)
        if prompt_label := current_prompt_label.get():
            span.set_attributes(build_prompt_attributes(prompt_label))

    def on_end(self, span: ReadableSpan) -> None:
        batch_processor = self._batch_processor
        if batch_processor and span.context and self._is_sampled(span.context.trace_id):
            batch_processor.on_end(span)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        if self._batch_processor is None:
            return True
        return self._flush_thread.call_with_timeout(self._batch_processor.force_flush, timeout_millis / 1000)

    def shutdown(self) -> None:
        batch_processor = self._batch_processor
        if batch_processor is None:
            return
        self._batch_processor = None
        if not self._flush_thread.call_with_timeout(batch_processor.shutdown, _SHUTDOWN_TIMEOUT_SECONDS):
            _logger.warning(
                "Exporting the last spans timed out after %g s, and they may be lost.", _SHUTDOWN_TIMEOUT_SECONDS
            )

    def _is_sampled(self, trace_id: int) -> bool:
        return trace_id & TraceIdRatioBased.TRACE_ID_LIMIT < self._trace_id_bound


class _SplittingExporter(OTLPSpanExporter):
    """Bisects large batches. The gateway rejects all of an oversized request, so one long prompt would lose them."""

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if len(spans) == 1 or sum(map(_count_attribute_characters, spans)) <= _MAX_REQUEST_CHARACTERS:
            return super().export(spans)
        midpoint = len(spans) // 2
        results = (self.export(spans[:midpoint]), self.export(spans[midpoint:]))
        return SpanExportResult.FAILURE if SpanExportResult.FAILURE in results else SpanExportResult.SUCCESS


class _FlushThread:
    """A daemon thread that makes blocking calls, so that the caller can stop waiting for them.

    It starts in advance, because some Python versions cannot start a thread while the process exits.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], object], threading.Event]]
        self._start_thread()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_thread)

    def call_with_timeout(self, function: Callable[[], object], timeout_seconds: float) -> bool:
        """Call `function` in the thread, and return whether it finished within `timeout_seconds`."""
        finished_event = threading.Event()
        self._calls.put((function, finished_event))
        return finished_event.wait(timeout_seconds)

    def _start_thread(self) -> None:
        self._calls = SimpleQueue()
        threading.Thread(target=self._process_calls, name="tracelane-flush", daemon=True).start()

    def _process_calls(self) -> None:
        while True:
            function, finished_event = self._calls.get()
            function()
            finished_event.set()


def _get_or_create_tracer_provider(service_name: str) -> TracerProvider:
    """Return the application's tracer provider if it has set one. Otherwise set and return a new one."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, TracerProvider):
        return provider
    resource = Resource.create({"service.name": service_name})
    provider = TracerProvider(resource=resource, span_limits=_SPAN_LIMITS, shutdown_on_exit=False)
    trace.set_tracer_provider(provider)
    return provider


def _count_attribute_characters(span: ReadableSpan) -> int:
    return sum(len(value) for value in (span.attributes or {}).values() if isinstance(value, str))

"""The OpenTelemetry span processor that assigns each span to its trial, and the hooks that it needs.

Two things have no extension point, so a method is wrapped for each while an agent call is running:

- The SDK has no list of tracer providers, and instrumentors often use one that is not global. The `Span.start`
  hook registers the processor with a provider when that starts a span.
- A thread pool does not propagate context variables, and agents run tools in pools. The `ThreadPoolExecutor.submit`
  hook propagates the trial. Python's `thread_inherit_context` cannot, because one pool thread serves many trials.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk

from tracelens.core.span_events import merge_event_messages
from tracelens.core.spans import SpanData
from tracelens.execution.span_capture import current_trial_spans

type _Method = Callable[..., Any]


class _TrialSpanProcessor(sdk.SpanProcessor):
    """Appends each span to the list of the trial in which it started, once, even if registered twice."""

    def __init__(self) -> None:
        self._trial_spans_by_span_id: dict[int, list[SpanData]] = {}

    def on_start(self, span: sdk.Span, parent_context: Context | None = None) -> None:
        trial_spans = current_trial_spans.get()
        if trial_spans is None and span.parent:  # a bare thread has no context variables, but may have a parent span
            trial_spans = self._trial_spans_by_span_id.get(span.parent.span_id)
        if trial_spans is not None and span.context:
            self._trial_spans_by_span_id[span.context.span_id] = trial_spans

    def on_end(self, span: sdk.ReadableSpan) -> None:
        if not span.context:
            return
        trial_spans = self._trial_spans_by_span_id.pop(span.context.span_id, None)
        if trial_spans is None:
            return
        error = None
        if span.status.status_code is trace.StatusCode.ERROR:
            error = span.status.description or "error"
        attributes = dict(span.attributes or {})
        if span.events:
            events = [{"name": event.name, "attributes": event.attributes or {}} for event in span.events]
            attributes = merge_event_messages(attributes, events)
        trial_spans.append(
            SpanData(
                span_id=span.context.span_id,
                parent_id=span.parent.span_id if span.parent else None,
                name=span.name,
                start_ns=span.start_time or 0,
                end_ns=span.end_time or 0,
                attributes=attributes,
                error=error,
            )
        )


_processor = _TrialSpanProcessor()
_registered_targets: WeakSet[Any] = WeakSet()
_registration_lock = threading.RLock()


def register_span_processor(target: Any) -> None:
    """Add the processor to `target`, a `TracerProvider` or its multi-span processor, unless that was done before."""
    with _registration_lock:
        if target not in _registered_targets:
            target.add_span_processor(_processor)
            _registered_targets.add(target)


def ensure_global_provider() -> None:
    """Register the processor with the global provider. If there is none, first set one that exports nothing."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(sdk.TracerProvider())
    provider = trace.get_tracer_provider()
    if isinstance(provider, sdk.TracerProvider):
        register_span_processor(provider)


def _wrap_span_start(start: _Method) -> _Method:
    @wraps(start)
    def start_with_processor(span: sdk.Span, /, *args: Any, **kwargs: Any) -> Any:
        # A span's only link to its provider is this private attribute. If it is renamed, the agent must not fail.
        multi_processor = getattr(span, "_span_processor", None)
        if hasattr(multi_processor, "add_span_processor"):
            register_span_processor(multi_processor)
        return start(span, *args, **kwargs)

    return start_with_processor


def _wrap_pool_submit(submit: _Method) -> _Method:
    @wraps(submit)
    def submit_in_trial(pool: ThreadPoolExecutor, function: _Method, /, *args: Any, **kwargs: Any) -> Any:
        trial_spans = current_trial_spans.get()

        def call_in_trial() -> Any:
            token = current_trial_spans.set(trial_spans)
            try:
                return function(*args, **kwargs)
            finally:
                current_trial_spans.reset(token)

        return submit(pool, call_in_trial)

    return submit_in_trial


class _MethodHook:
    """Replaces `target_class.method_name` with the result of `wrap_method`, and restores it."""

    def __init__(self, target_class: type, method_name: str, wrap_method: Callable[[_Method], _Method]) -> None:
        self._target_class = target_class
        self._method_name = method_name
        self._wrap_method = wrap_method
        self._patches: list[tuple[_Method, _Method]] = []
        """A stack of (original, wrapper)."""

    def install(self) -> None:
        original = vars(self._target_class)[self._method_name]
        wrapper = self._wrap_method(original)
        setattr(self._target_class, self._method_name, wrapper)
        self._patches.append((original, wrapper))

    def uninstall(self) -> None:
        """Restore the original. If another library has since patched the method, leave its patch in place.

        The wrapper beneath that patch has no effect outside a trial. A later call removes it, once it is outermost.
        """
        while self._patches:
            original, wrapper = self._patches[-1]
            if vars(self._target_class)[self._method_name] is not wrapper:
                return
            setattr(self._target_class, self._method_name, original)
            self._patches.pop()


class _ReferenceCountedHooks:
    """Installs `hooks` at the first `acquire`, and uninstalls them at the last `release`."""

    def __init__(self, *hooks: _MethodHook) -> None:
        self._hooks = hooks
        self._reference_count = 0
        # Reentrant, because the garbage collector can finalize an abandoned attempt, which calls `release`.
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                for hook in self._hooks:
                    hook.install()

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                for hook in self._hooks:
                    hook.uninstall()


capture_hooks = _ReferenceCountedHooks(
    _MethodHook(sdk.Span, "start", _wrap_span_start), _MethodHook(ThreadPoolExecutor, "submit", _wrap_pool_submit)
)

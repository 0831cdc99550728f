"""Prometheus metrics. They contain no tenant, key or model name, so reading them needs no authentication."""

import os
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from tracelane.proxy.call_cost import CallCost
from tracelane.server.settings import METRICS_DIRECTORY_ENV_VAR
from tracelane.store.usage import FailureKey

_DURATION_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class ServerMetrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        request_durations = Histogram(
            "tracelane_request_seconds",
            "Requests, by how long they took",
            ("route", "status"),
            registry=registry,
            buckets=_DURATION_BUCKETS_SECONDS,
        )
        tokens = Counter("tracelane_tokens", "Tokens of proxied calls", ("direction",), registry=registry)
        rejections = Counter("tracelane_rejected_calls", "Calls sent to no provider", ("reason",), registry=registry)
        failed_attempts = Counter(
            "tracelane_failed_attempts", "Failed requests to deployments", ("reason",), registry=registry
        )
        self._registry = registry
        self._get_rejection_counter = cache(rejections.labels)
        self._get_failed_attempt_counter = cache(failed_attempts.labels)
        self._get_duration_histogram = cache(request_durations.labels)
        self._input_tokens = tokens.labels("input")
        self._output_tokens = tokens.labels("output")
        self._cost_usd = Counter("tracelane_cost_usd", "Known cost of proxied calls", registry=registry)
        self._ingested_spans = Counter("tracelane_ingested_spans", "Spans acknowledged over OTLP", registry=registry)

    def record_request(self, route: str, status: int, duration_seconds: float) -> None:
        self._get_duration_histogram(route, status).observe(duration_seconds)

    def record_cost(self, cost: CallCost) -> None:
        if cost.usage:
            self._input_tokens.inc(cost.usage.input_tokens)
            self._output_tokens.inc(cost.usage.output_tokens)
        self._cost_usd.inc(cost.cost_usd or 0)

    def record_failure(self, failure: FailureKey) -> None:
        if failure.deployment:
            self._get_failed_attempt_counter(failure.reason).inc()
        else:
            self.record_rejection(failure.reason)

    def record_rejection(self, reason: str) -> None:
        self._get_rejection_counter(reason).inc()

    def record_ingested_spans(self, span_count: int) -> None:
        self._ingested_spans.inc(span_count)

    def render_text(self) -> bytes:
        """Return the metrics of all worker processes in Prometheus's text format."""
        if METRICS_DIRECTORY_ENV_VAR not in os.environ:
            return generate_latest(self._registry)
        combined_registry = CollectorRegistry()
        MultiProcessCollector(combined_registry)  # type: ignore[no-untyped-call]
        return generate_latest(combined_registry)

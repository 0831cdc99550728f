"""Spans ingested per second, from the first byte sent until the last span can be queried."""

import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import spans
from processes import TIMEOUT_SECONDS, BenchmarkError, Server

SENDER_COUNT = 4
# Polling more often would slow the server's writer.
POLL_INTERVAL_SECONDS = 0.25

# Returns the number of queryable spans with a trace id.
type SpanCounter = Callable[[Server, HTTPConnection, str], int]


def count_traceward_spans(server: Server, connection: HTTPConnection, trace_id: str) -> int:
    """A missing trace raises `BenchmarkError`, because Traceward responds to an export only after storing it."""
    return len(json.loads(server.send_request(connection, f"/v1/traces/{trace_id}/spans")))


def count_phoenix_spans(server: Server, connection: HTTPConnection, trace_id: str) -> int:
    return len(json.loads(server.send_request(connection, f"/v1/projects/default/spans?trace_id={trace_id}"))["data"])


def measure_ingest(server: Server, count_spans: SpanCounter, batch_count: int) -> dict[str, float]:
    """Send two loads of `batch_count` batches, and return metrics with the keys of `tables.METRIC_LABELS`."""
    metrics = {"ingest_idle_mb": server.read_rss_megabytes()}
    measure_span_rate(server, count_spans, range(1))  # a warm-up, for lazy imports and first queries
    span_rates = []
    for load_index, memory_metric in enumerate(("ingest_first_load_mb", "ingest_second_load_mb")):
        first_index = 1 + load_index * batch_count
        span_rates.append(measure_span_rate(server, count_spans, range(first_index, first_index + batch_count)))
        metrics[memory_metric] = server.read_rss_megabytes()
    metrics["spans_per_second"] = statistics.fmean(span_rates)
    return metrics


def send_batch(server: Server, connection: HTTPConnection, batch: spans.SpanBatch) -> None:
    server.send_request(connection, "/v1/traces", batch.body, "application/x-protobuf")


def measure_span_rate(server: Server, count_spans: SpanCounter, batch_indices: range) -> float:
    batches = [spans.build_batch(index) for index in batch_indices]
    partitions = [batches[offset::SENDER_COUNT] for offset in range(min(SENDER_COUNT, len(batches)))]
    start_time = time.perf_counter()

    def ingest_partition(partition: list[spans.SpanBatch]) -> None:
        with server.connect() as connection:
            for batch in partition:
                send_batch(server, connection, batch)
            while count_spans(server, connection, partition[-1].last_trace_id) < spans.SPANS_PER_TRACE:
                if time.perf_counter() > start_time + TIMEOUT_SECONDS:
                    raise BenchmarkError(f"accepted spans were not queryable within {TIMEOUT_SECONDS} s")
                time.sleep(POLL_INTERVAL_SECONDS)

    with ThreadPoolExecutor(SENDER_COUNT) as pool:
        list(pool.map(ingest_partition, partitions))
    elapsed_seconds = time.perf_counter() - start_time

    with server.connect() as connection:
        for batch in batches:
            span_count = count_spans(server, connection, batch.last_trace_id)
            if span_count != spans.SPANS_PER_TRACE:
                raise BenchmarkError(
                    f"trace {batch.last_trace_id} has {span_count} spans after the measurement, "
                    f"expected {spans.SPANS_PER_TRACE}"
                )
    return len(batches) * spans.SPANS_PER_BATCH / elapsed_seconds

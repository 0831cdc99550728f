"""Latency of trace lookups and searches in a large Traceward store."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import NamedTuple

import ingest_throughput
import spans
from processes import BenchmarkError, Latency, Server

PAGE_SIZE = 50
MAX_REPEAT_COUNT = 200
# A query is not repeated after this time.
REPEAT_BUDGET_SECONDS = 2
SECONDS_PER_MONTH = 30 * 86_400


class StoredTrace(NamedTuple):
    trace_id: str
    session_id: str


def populate_store(server: Server, batch_count: int) -> list[StoredTrace]:
    """Ingest a month of increasing traffic, and return the last trace of each batch."""

    # Batches are built on demand, because all of them together would take a gigabyte.
    def ingest_batch(batch_index: int) -> StoredTrace:
        age_seconds = SECONDS_PER_MONTH * (1 - batch_index / batch_count) ** 3 + 60
        batch = spans.build_batch(batch_index, age_seconds)
        with server.connect() as connection:
            ingest_throughput.send_batch(server, connection, batch)
        return StoredTrace(batch.last_trace_id, batch.last_session_id)

    with ThreadPoolExecutor(ingest_throughput.SENDER_COUNT) as pool:
        return list(pool.map(ingest_batch, range(batch_count)))


def measure_queries(server: Server, traces: list[StoredTrace]) -> dict[str, Latency]:
    model = spans.MODELS[0]
    model_service, other_service = spans.SERVICES[:2]
    # The query strings to sample from, and the expected number of results.
    searches = {
        "unfiltered": ([""], PAGE_SIZE),
        "`status=error`": (["status=error"], PAGE_SIZE),
        "`model=`": ([f"model={model}"], PAGE_SIZE),
        "`service=`": ([f"service={model_service}"], PAGE_SIZE),
        "`session=`": ([f"session={trace.session_id}" for trace in traces], spans.TRACES_PER_SESSION),
        "`model=`, no match": (["model=absent"], 0),
        "`service=`, no match": (["service=absent"], 0),
        "`session=`, no match": (["session=absent"], 0),
        "`model=` and `service=`, disjoint": ([f"model={model}&service={other_service}"], 0),
    }
    lookup_paths = [f"/v1/traces/{trace.trace_id}/spans" for trace in traces]
    latencies = {"Look up a trace": measure_latency(server, lookup_paths, spans.SPANS_PER_TRACE)}
    for label, (queries, expected_count) in searches.items():
        paths = [f"/v1/traces?limit={PAGE_SIZE}&{query}" for query in queries]
        latencies[f"List, {label}"] = measure_latency(server, paths, expected_count)
    return latencies


def measure_latency(server: Server, paths: list[str], expected_count: int) -> Latency:
    """Return the latency of random choices from `paths`, each of which must return `expected_count` results."""
    samples = []
    deadline = time.perf_counter() + REPEAT_BUDGET_SECONDS
    with server.connect() as connection:
        for path in random.choices(paths, k=MAX_REPEAT_COUNT):
            start_time = time.perf_counter()
            results = fetch_results(server, connection, path, follow_cursors=expected_count == 0)
            samples.append(time.perf_counter() - start_time)
            if len(results) != expected_count:
                raise BenchmarkError(f"{path} returned {len(results)} results, expected {expected_count}")
            if time.perf_counter() > deadline:
                break
    return Latency.from_seconds(samples)


def fetch_results(server: Server, connection: HTTPConnection, path: str, follow_cursors: bool) -> list[dict]:
    """Return the spans of a lookup, or the traces of a search.

    A long search returns empty pages with a cursor. With `follow_cursors`, continue until a match or the last page.
    """
    response = json.loads(server.send_request(connection, path))
    if isinstance(response, list):
        return response
    while follow_cursors and not response["traces"] and response["next_cursor"]:
        response = json.loads(server.send_request(connection, f"{path}&cursor={response['next_cursor']}"))
    return response["traces"]

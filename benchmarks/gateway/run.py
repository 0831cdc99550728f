"""The gateway compared with Portkey, the LiteLLM proxy and Phoenix, on a mock upstream. Requires Linux, wrk and npm."""

import argparse
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import console_latency
import installs
import query_latency
import servers
import spans
import tables
from ingest_throughput import count_phoenix_spans, count_traceward_spans, measure_ingest
from processes import Server
from proxy_throughput import LARGE_BODY, SMALL_BODY, measure_p99_ms, measure_proxies, measure_throughput


@dataclass(frozen=True)
class LoadSize:
    load_seconds: int
    ingest_batch_count: int
    phoenix_batch_count: int
    """Lower, because Phoenix stores at most a few hundred spans per second."""
    query_batch_count: int
    """The size of the store on which queries are measured."""


class ProxySpec(NamedTuple):
    install: Callable[[], Path]
    run: Callable[[Path, Server], AbstractContextManager[Server]]


FULL_SIZE = LoadSize(
    load_seconds=6,
    ingest_batch_count=200,
    phoenix_batch_count=6,
    query_batch_count=1_000_000 // spans.SPANS_PER_BATCH + 1,
)
QUICK_SIZE = LoadSize(load_seconds=1, ingest_batch_count=20, phoenix_batch_count=1, query_batch_count=50)

PROXIES = {
    "Traceward": ProxySpec(installs.install_traceward, servers.run_traceward),
    "Portkey": ProxySpec(installs.install_portkey, servers.run_portkey),
    "LiteLLM": ProxySpec(partial(installs.install_python_peer, "litellm"), servers.run_litellm),
    "Bare relay": ProxySpec(installs.install_traceward, servers.run_bare_relay),
}
SERVER_NAMES_BY_OPTION = {
    "traceward": "Traceward",
    "portkey": "Portkey",
    "litellm": "LiteLLM",
    "bare": "Bare relay",
    "phoenix": "Phoenix",
}


def measure_upstream(upstream: Server, size: LoadSize) -> dict[str, float]:
    """Return the metrics without a proxy, which show whether the upstream or the load generator is a bottleneck."""
    load_seconds = max(1, size.load_seconds // 4)
    return {
        "requests_per_second": measure_throughput(upstream, SMALL_BODY, load_seconds),
        "p99_ms": measure_p99_ms(upstream, load_seconds),
        "large_requests_per_second": measure_throughput(upstream, LARGE_BODY, load_seconds),
    }


def measure_servers(server_names: list[str], upstream: Server, size: LoadSize) -> tables.MetricsByServer:
    upstream_metrics = measure_upstream(upstream, size)
    install_paths = {name: spec.install() for name, spec in PROXIES.items() if name in server_names}
    with ExitStack() as stack:
        proxies = {name: stack.enter_context(PROXIES[name].run(path, upstream)) for name, path in install_paths.items()}
        metrics_by_server = measure_proxies(proxies, size.load_seconds)
    for metrics in metrics_by_server.values():
        metrics["added_p99_ms"] = metrics["p99_ms"] - upstream_metrics["p99_ms"]

    if "Traceward" in server_names:
        # A new process with an empty store, as for Phoenix.
        with servers.run_traceward(install_paths["Traceward"], upstream) as server:
            metrics_by_server["Traceward"] |= measure_ingest(server, count_traceward_spans, size.ingest_batch_count)
    if "Phoenix" in server_names:
        with servers.run_phoenix(installs.install_python_peer("phoenix")) as server:
            metrics_by_server["Phoenix"] = measure_ingest(server, count_phoenix_spans, size.phoenix_batch_count)
    return metrics_by_server | {"Upstream alone": upstream_metrics}


def benchmark_queries(upstream: Server, batch_count: int) -> None:
    span_count = batch_count * spans.SPANS_PER_BATCH
    with servers.run_traceward(installs.install_traceward(), upstream) as server:
        start_time = time.perf_counter()
        traces = query_latency.populate_store(server, batch_count)
        spans_per_second = span_count / (time.perf_counter() - start_time)
        latencies = query_latency.measure_queries(server, traces)
        latencies |= console_latency.measure_pages(server, traces[0].trace_id)
    tables.print_latencies(span_count, spans_per_second, latencies)


def main() -> None:
    options = list(SERVER_NAMES_BY_OPTION)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run a smoke test, whose measurements are imprecise")
    parser.add_argument("--only", nargs="+", choices=options, default=options, help="measure only these servers")
    arguments = parser.parse_args()
    size = QUICK_SIZE if arguments.quick else FULL_SIZE
    server_names = [SERVER_NAMES_BY_OPTION[option] for option in arguments.only]

    # Raise KeyboardInterrupt, so that the context managers stop the servers.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)

    with servers.run_upstream() as upstream:
        metrics_by_server = measure_servers(server_names, upstream, size)
        tables.print_comparison(metrics_by_server)
        if "Traceward" in server_names:
            tables.print_targets(metrics_by_server)
            benchmark_queries(upstream, size.query_batch_count)


if __name__ == "__main__":
    main()

"""The gateway's result tables, and the performance targets that they are compared with."""

import operator

from processes import Latency

from markdown_table import print_table

type MetricsByServer = dict[str, dict[str, float]]

METRIC_LABELS = {
    "requests_per_second": "Requests/s, 32 connections",
    "p99_ms": "p99, one connection (ms)",
    "added_p99_ms": "Added p99, one connection (ms)",
    "stream_cpu_ms": "CPU per 50-chunk stream (ms)",
    "large_requests_per_second": "Requests/s, 200 KB each",
    "spans_per_second": "Queryable spans/s",
    "proxy_idle_mb": "Proxy memory, idle (MB)",
    "proxy_first_load_mb": "Proxy memory, after the first load (MB)",
    "proxy_second_load_mb": "Proxy memory, after the second load (MB)",
    "proxy_large_load_mb": "Proxy memory, after 200 KB requests (MB)",
    "ingest_idle_mb": "Ingest memory, idle (MB)",
    "ingest_first_load_mb": "Ingest memory, after the first load (MB)",
    "ingest_second_load_mb": "Ingest memory, after the second load (MB)",
}
COMPARISON_OPERATORS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# (metric, peer, comparison, threshold), for the ratio of Traceward's value to the peer's
PEER_TARGETS = (
    ("requests_per_second", "Portkey", "at least", 2),
    ("requests_per_second", "LiteLLM", "at least", 20),
    ("added_p99_ms", "Portkey", "at most", 0.5),
    ("stream_cpu_ms", "LiteLLM", "at most", 0.1),
    ("spans_per_second", "Phoenix", "at least", 100),
    ("proxy_idle_mb", "Portkey", "under", 1),
    ("proxy_second_load_mb", "Portkey", "under", 1),
)
MAX_MEMORY_GROWTH_RATIO = 1.05


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_comparison(metrics_by_server: MetricsByServer) -> None:
    rows = []
    for metric, label in METRIC_LABELS.items():
        cells = [format_number(metrics[metric]) if metric in metrics else "" for metrics in metrics_by_server.values()]
        if any(cells):
            rows.append([label, *cells])
    print_table(["", *metrics_by_server], rows)


def print_targets(metrics_by_server: MetricsByServer) -> None:
    traceward_metrics = metrics_by_server["Traceward"]
    rows = []
    for metric, peer, comparison, threshold in PEER_TARGETS:
        if peer in metrics_by_server:
            ratio = traceward_metrics[metric] / metrics_by_server[peer][metric]
            rows.append(_build_target_row(f"{METRIC_LABELS[metric]}, relative to {peer}", ratio, comparison, threshold))
    for workload in ("proxy", "ingest"):
        ratio = traceward_metrics[f"{workload}_second_load_mb"] / traceward_metrics[f"{workload}_first_load_mb"]
        label = f"{workload.title()} memory, second load relative to first"
        rows.append(_build_target_row(label, ratio, "at most", MAX_MEMORY_GROWTH_RATIO))
    print_table(["Traceward", "Ratio", "Target", "Met"], rows)


def print_latencies(span_count: int, spans_per_second: float, latencies: dict[str, Latency]) -> None:
    title = f"With {span_count:,} spans stored (at {format_number(spans_per_second)}/s)"
    rows = [
        [label, format_number(latency.median_ms), format_number(latency.max_ms)] for label, latency in latencies.items()
    ]
    print_table([title, "Median (ms)", "Maximum (ms)"], rows)


def _build_target_row(label: str, ratio: float, comparison: str, threshold: float) -> list[str]:
    is_met = COMPARISON_OPERATORS[comparison](ratio, threshold)
    return [label, f"{format_number(ratio)}x", f"{comparison} {threshold}x", "yes" if is_met else "no"]

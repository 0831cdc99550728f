"""Latency of the console's pages on a large store, with a trace of 10,000 spans and two evals of 10,000 cases."""

import json
import time

import ingest_throughput
import spans
from processes import BenchmarkError, Latency, Server

CASE_COUNT = 10_000
LARGE_TRACE_SPAN_COUNT = 10_000
REPEAT_COUNT = 7


def measure_pages(server: Server, trace_id: str) -> dict[str, Latency]:
    """Return, for each page, the latency of its slowest view. `trace_id` identifies a stored trace of typical size."""
    dataset_id = _create_dataset(server)
    passing_run_id = _run_eval(server, dataset_id, expected_text="pong")
    failing_run_id = _run_eval(server, dataset_id, expected_text="absent")
    large_trace = spans.build_single_trace_batch(LARGE_TRACE_SPAN_COUNT)
    with server.connect() as connection:
        ingest_throughput.send_batch(server, connection, large_trace)
    _sign_in(server)

    paths_by_page = {
        "Overview": [f"/?source=otlp&last={period}" for period in ("1h", "24h", "7d", "30d")],
        "Traces": ["/traces", "/traces?status=error", f"/traces?model={spans.MODELS[0]}&last=24h"],
        "Traces, one page of a text search with no match": ["/traces?text=nowhere"],
        "A trace": [f"/traces/{trace_id}"],
        f"A trace of {LARGE_TRACE_SPAN_COUNT:,} spans": [f"/traces/{large_trace.last_trace_id}"],
        "Datasets": ["/datasets", f"/datasets/{dataset_id}"],
        "Evals": ["/evals", "/evals/new", f"/evals/{passing_run_id}"],
        "Comparison of two evals": [f"/evals/compare?run={passing_run_id}&run={failing_run_id}"],
        "Prompts": ["/prompts", "/prompts/bench"],
        "Ledger": ["/ledger", "/ledger?rows=all"],
    }
    return {
        f"Console: {page}": max(_measure_latency(server, path) for path in paths)
        for page, paths in paths_by_page.items()
    }


def _measure_latency(server: Server, path: str) -> Latency:
    samples = []
    with server.connect() as connection:
        for _ in range(REPEAT_COUNT):
            start_time = time.perf_counter()
            server.send_request(connection, path)
            samples.append(time.perf_counter() - start_time)
    return Latency.from_seconds(samples)


def _sign_in(server: Server) -> None:
    """Add a session cookie to `server.headers`."""
    key = server.headers["Authorization"].removeprefix("Bearer ")
    with server.connect() as connection:
        connection.request("POST", "/sign-in", f"key={key}")
        server.headers["Cookie"] = connection.getresponse().headers["set-cookie"].partition(";")[0]


def _create_dataset(server: Server) -> str:
    """Create a dataset with a snapshot of `CASE_COUNT` cases, and return its id."""
    dataset_id = server.call_api("/v1/datasets", {"name": "bench"})["dataset_id"]
    lines = [json.dumps({"input": f"Question {index}"}) for index in range(CASE_COUNT)]
    server.call_api(f"/v1/datasets/{dataset_id}/import", "\n".join(lines).encode())
    server.call_api(f"/v1/datasets/{dataset_id}/snapshots", {})
    return dataset_id


def _run_eval(server: Server, dataset_id: str, expected_text: str) -> str:
    """Create a prompt version, evaluate whether its outputs contain `expected_text`, and return the run's id."""
    version = server.call_api("/v1/prompts/bench/versions", {"content": f"Say {expected_text}.", "model_pin": "fast"})
    request = {
        "prompt_version_id": version["prompt_version_id"],
        "cases": {"source": "dataset", "dataset_id": dataset_id},
        "threshold": 1,
        "assertions": [{"kind": "contains", "value": expected_text}],
    }
    run = server.call_api("/v1/prompts/bench/evals", request)
    while run["status"] == "running":
        run = server.call_api(f"/v1/prompts/bench/evals/{run['eval_run_id']}?wait=20&limit=0")
    graded_count = run["pass_count"] + run["fail_count"]
    if graded_count != CASE_COUNT:
        raise BenchmarkError(f"the eval graded {graded_count} cases, expected {CASE_COUNT}: {run['reasons']}")
    print(f"An eval of {CASE_COUNT:,} cases took {run['duration_ms'] / 1000:.1f} s", flush=True)
    return run["eval_run_id"]

"""Chat requests through each proxy: throughput, tail latency, CPU time per stream, and memory."""

import json
import math
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle

import installs
from processes import TIMEOUT_SECONDS, BenchmarkError, Server, create_temp_directory
from upstream import CHUNK_COUNT, CHUNK_INTERVAL_SECONDS, CHUNK_TEXT

CHAT_PATH = "/v1/chat/completions"
CONNECTION_COUNT = 32
CONCURRENT_STREAM_COUNT = 16
ROUND_COUNT = 3
DRAIN_SECONDS = 0.5


def build_chat_body(*contents: str, **options: object) -> bytes:
    roles = cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": content} for content in contents]
    return json.dumps({"model": "fast", "messages": messages} | options).encode()


QUESTION = "Which of my orders have not shipped yet, and when should each arrive?"
SMALL_BODY = build_chat_body(QUESTION)
STREAM_BODY = build_chat_body(QUESTION, stream=True, stream_options={"include_usage": True})
# A conversation of 200 KB, with quotes and newlines, whose escapes make JSON strings slow to parse.
LARGE_BODY = build_chat_body(*(f'Turn {index:02}, "{QUESTION}"\n' * 57 for index in range(41)))


def measure_proxies(proxies: dict[str, Server], load_seconds: int) -> dict[str, dict[str, float]]:
    """Return the metrics of each proxy, with the keys of `tables.METRIC_LABELS`."""
    metrics_by_proxy: dict[str, dict[str, float]] = {name: {} for name in proxies}

    def record_metric(
        metric: str, measure_server: Callable[[Server], float], round_count: int = 1, skipped_proxy: str | None = None
    ) -> None:
        samples_by_proxy = defaultdict(list)
        # Interleaved, so that a change in the machine's load affects all proxies equally.
        for _ in range(round_count):
            for name, server in proxies.items():
                if name != skipped_proxy:
                    samples_by_proxy[name].append(measure_server(server))
        for name, samples in samples_by_proxy.items():
            metrics_by_proxy[name][metric] = statistics.median(samples)

    half_load_seconds = math.ceil(load_seconds / 2)
    measure_small_requests = partial(measure_throughput, body=SMALL_BODY, load_seconds=load_seconds)
    measure_large_requests = partial(measure_throughput, body=LARGE_BODY, load_seconds=max(2, load_seconds))
    measure_latency = partial(measure_p99_ms, load_seconds=half_load_seconds)
    measure_streams = partial(measure_stream_cpu_ms, streams_per_connection=half_load_seconds)

    record_metric("proxy_idle_mb", Server.read_rss_megabytes)
    for server in proxies.values():
        verify_forwarding(server)
    record_metric("requests_per_second", measure_small_requests, ROUND_COUNT)  # a warm-up, overwritten below
    record_metric("proxy_first_load_mb", Server.read_rss_megabytes)
    record_metric("requests_per_second", measure_small_requests, ROUND_COUNT)
    record_metric("proxy_second_load_mb", Server.read_rss_megabytes)
    record_metric("p99_ms", measure_latency, ROUND_COUNT)
    # On Node 26, Portkey fails streamed requests with status 500 ("TypeError: immutable"). No target uses that value.
    record_metric("stream_cpu_ms", measure_streams, ROUND_COUNT, skipped_proxy="Portkey")
    record_metric("large_requests_per_second", measure_large_requests)
    record_metric("proxy_large_load_mb", Server.read_rss_megabytes)
    return metrics_by_proxy


def verify_forwarding(server: Server) -> None:
    with server.connect() as connection:
        response_body = server.send_request(connection, CHAT_PATH, SMALL_BODY)
    if CHUNK_TEXT.encode() not in response_body:
        raise BenchmarkError(f"expected the upstream's text {CHUNK_TEXT!r} in the response: {response_body[:300]!r}")


def measure_throughput(server: Server, body: bytes, load_seconds: int) -> float:
    """Return the requests per second that wrk completes."""
    script_path = installs.GATEWAY_DIRECTORY / "post.lua"
    command = ["wrk", "-t1", f"-c{CONNECTION_COUNT}", f"-d{load_seconds}s", "--timeout=60s", "-s", script_path]
    command += [f"--header={name}: {value}" for name, value in server.headers.items()]
    with create_temp_directory() as directory:
        body_path = directory / "body"
        body_path.write_bytes(body)
        command += [server.url + CHAT_PATH, "--", body_path]
        output = subprocess.check_output(command, text=True, timeout=load_seconds + TIMEOUT_SECONDS)
    summary = json.loads(output.splitlines()[-1])
    if summary["non_200_count"] or summary["socket_error_count"] or not summary["response_count"]:
        raise BenchmarkError(f"expected at least one response and no errors, but wrk reported {summary}")
    time.sleep(DRAIN_SECONDS)  # wrk exits with requests in flight.
    return summary["response_count"] / summary["duration_us"] * 1e6


def measure_p99_ms(server: Server, load_seconds: int) -> float:
    """Return the p99 latency on one connection. wrk is not used: it adds synthetic samples after a slow response."""
    samples = []
    deadline = time.perf_counter() + load_seconds
    with server.connect() as connection:
        server.send_request(connection, CHAT_PATH, SMALL_BODY)
        while (start_time := time.perf_counter()) < deadline:
            server.send_request(connection, CHAT_PATH, SMALL_BODY)
            samples.append(time.perf_counter() - start_time)
    return statistics.quantiles(samples, n=100, method="inclusive")[-1] * 1000


def measure_stream_cpu_ms(server: Server, streams_per_connection: int) -> float:
    """Return the server's mean CPU time for one streamed response."""
    read_streams(server, stream_count=1, delay_seconds=0)  # a warm-up
    # Staggered, or one iteration of the server's event loop would handle a chunk of every stream.
    delays = [index * CHUNK_INTERVAL_SECONDS / CONCURRENT_STREAM_COUNT for index in range(CONCURRENT_STREAM_COUNT)]
    start_cpu_seconds = server.read_cpu_seconds()
    with ThreadPoolExecutor(CONCURRENT_STREAM_COUNT) as pool:
        list(pool.map(partial(read_streams, server, streams_per_connection), delays))
    time.sleep(DRAIN_SECONDS)  # Include the work that the server does after a response.
    cpu_seconds = server.read_cpu_seconds() - start_cpu_seconds
    return cpu_seconds / (CONCURRENT_STREAM_COUNT * streams_per_connection) * 1000


def read_streams(server: Server, stream_count: int, delay_seconds: float) -> None:
    """After `delay_seconds`, read `stream_count` streamed responses on one connection."""
    time.sleep(delay_seconds)
    with server.connect() as connection:
        for _ in range(stream_count):
            events = server.send_request(connection, CHAT_PATH, STREAM_BODY)
            has_all_chunks = events.count(CHUNK_TEXT.encode()) == CHUNK_COUNT
            if not (has_all_chunks and b"total_tokens" in events and b"[DONE]" in events):
                raise BenchmarkError(
                    f"expected {CHUNK_COUNT} chunks, usage and [DONE], but the stream ends with {events[-300:]!r}"
                )

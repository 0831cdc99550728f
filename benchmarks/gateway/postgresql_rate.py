"""Throughput on PostgreSQL, through the gateway and through the store's writer alone. Requires Linux and wrk."""

import asyncio
import json
import multiprocessing
import os
import statistics
import subprocess
import time
from pathlib import Path
from uuid import uuid4

import installs
import psycopg
import query_latency
import servers
import spans
from processes import BenchmarkError, Server, create_temp_directory
from proxy_throughput import SMALL_BODY, measure_throughput
from tables import format_number

from markdown_table import print_table
from support.postgresql import PostgreSQLServer, find_bin_directory, run_postgresql
from tracelane.ledger.chain import LedgerEvent
from tracelane.store.database import Database
from tracelane.store.limits import Charge
from tracelane.store.spans import SpanRow
from tracelane.store.writer import StoreWriter, WriteRequest

WARMUP_SECONDS = 2
LOAD_SECONDS = 5
WRITER_STARTUP_SECONDS = 1.5
LOCK_POLL_INTERVAL_SECONDS = 0.02
# (writer processes, concurrent writes in each)
WRITER_LOADS = ((1, 1), (4, 1), (1, 32), (4, 32), (1, 256), (4, 256))
MOVE_BATCH_COUNTS = (1, 200)

TENANT_ID = str(uuid4())
KEY_ID = str(uuid4())
SPAN_ATTRIBUTES = json.dumps({"gen_ai.input.messages": "Which of my orders have not shipped yet? " * 30})
COUNT_WRITE_LOCKS_SQL = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted"


def benchmark_gateway(bin_directory: Path, postgresql: PostgreSQLServer, upstream: Server) -> None:
    flags_by_label = {
        "SQLite": [],
        "PostgreSQL": [f"--database-url={postgresql.create_database()}", "--workers=1"],
        "PostgreSQL, two workers": [f"--database-url={postgresql.create_database()}", "--workers=2"],
    }
    rows = []
    for label, flags in flags_by_label.items():
        with servers.run_traceward(bin_directory, upstream, *flags) as server:
            measure_throughput(server, SMALL_BODY, WARMUP_SECONDS)
            rate_without_limits = measure_throughput(server, SMALL_BODY, LOAD_SECONDS)
            servers.switch_to_new_key(server, budget_usd_monthly=10**6, rate_limit_rpm=10**6)
            rate_with_limits = measure_throughput(server, SMALL_BODY, LOAD_SECONDS)
        rows.append([label, format_number(rate_without_limits), format_number(rate_with_limits)])
    print_table(["Requests/s, 32 connections", "Key without limits", "Key with a budget and a rate limit"], rows)


def build_write_request() -> WriteRequest:
    """Return the writes for one model call: a span, a ledger event and a charge."""
    now_ns = time.time_ns()
    ledger_payload = {
        "model": "gpt-4o-mini",
        "trace_id": f"{now_ns // 10**6:012x}{os.urandom(10).hex()}",  # time-ordered
        "span_id": os.urandom(8).hex(),
        "input_tokens": 300,
        "cost_usd": 0.0001,
    }
    span_fields = dict.fromkeys(SpanRow._fields) | ledger_payload
    span_fields |= {
        "tenant_id": TENANT_ID,
        "name": "chat",
        "kind": 3,
        "status_code": 0,
        "start_us": now_ns // 1000,
        "duration_us": 900_000,
        "attributes": SPAN_ATTRIBUTES,
        "key_id": KEY_ID,
        "call_source": "gateway",
        "output_tokens": 50,
    }
    return WriteRequest(
        spans=[SpanRow(**span_fields)],
        events=[LedgerEvent.create(TENANT_ID, "chat.completions.request", KEY_ID, ledger_payload)],
        charges=[Charge(KEY_ID, "2027-01", 100_000)],
    )


async def generate_write_load(database_url: str, concurrency: int, start_time: float) -> None:
    """Keep `concurrency` writes in flight for `LOAD_SECONDS` from `start_time`, which is a Unix timestamp."""
    writer = StoreWriter(Database(Path(), database_url))
    await asyncio.sleep(start_time - time.time())

    async def write_until_deadline() -> None:
        while time.time() < start_time + LOAD_SECONDS:
            await writer.write(build_write_request())

    await asyncio.gather(*(write_until_deadline() for _ in range(concurrency)))
    await writer.close()


def run_writer_process(database_url: str, concurrency: int, start_time: float) -> None:
    asyncio.run(generate_write_load(database_url, concurrency, start_time))


def measure_lock_utilization(connection: psycopg.Connection, deadline: float) -> float:
    """Return the fraction of the time until `deadline` during which a writer holds the write lock."""
    lock_counts = []
    while time.time() < deadline:
        lock_counts.append(connection.execute(COUNT_WRITE_LOCKS_SQL).fetchone()[0])
        time.sleep(LOCK_POLL_INTERVAL_SECONDS)
    return statistics.fmean(lock_counts)


def measure_writers(postgresql: PostgreSQLServer, writer_count: int, concurrency: int) -> list[str]:
    """Return a table row for the gateway's writer alone, without HTTP handling that competes for the CPU."""
    database_url = postgresql.create_database()
    start_time = time.time() + WRITER_STARTUP_SECONDS
    writers = [
        multiprocessing.Process(target=run_writer_process, args=(database_url, concurrency, start_time))
        for _ in range(writer_count)
    ]
    for writer in writers:
        writer.start()
    database_server = Server(postgresql.pid, port=0)
    time.sleep(start_time - time.time())
    with psycopg.connect(database_url, autocommit=True) as connection:
        start_cpu_seconds = database_server.read_cpu_seconds()
        # Stop before the writers disconnect: the CPU time of a backend process is unreadable after it exits.
        lock_utilization = measure_lock_utilization(connection, deadline=start_time + LOAD_SECONDS - 0.05)
        cpu_seconds = database_server.read_cpu_seconds() - start_cpu_seconds
        for writer in writers:
            writer.join()
        row_count, max_seq = connection.execute("SELECT count(*), max(seq) FROM ledger").fetchone()

    exit_codes = [writer.exitcode for writer in writers]
    if any(exit_codes):
        raise BenchmarkError(f"the writers exited with codes {exit_codes}, expected 0")
    if row_count != max_seq + 1:
        raise BenchmarkError(f"the hash chain has a gap: {row_count} rows, expected {max_seq + 1}")
    return [
        f"{writer_count} x {concurrency}",
        format_number(row_count / LOAD_SECONDS),
        f"{lock_utilization:.0%}",
        f"{cpu_seconds / LOAD_SECONDS:.2f}",
    ]


def measure_startup_and_move(
    bin_directory: Path, postgresql: PostgreSQLServer, upstream: Server, batch_count: int
) -> list[str]:
    """Return a table row with the seconds that `tlane serve` takes to start, and that `tlane move-store` takes."""
    with create_temp_directory() as data_directory:
        start_time = time.perf_counter()
        with servers.run_traceward(bin_directory, upstream, f"--data-dir={data_directory}") as server:
            startup_seconds = time.perf_counter() - start_time
            query_latency.populate_store(server, batch_count)
        database_url = postgresql.create_database()
        command = [bin_directory / "tlane", "move-store", "--data-dir", data_directory, "--database-url", database_url]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        move_seconds = time.perf_counter() - start_time
    return [f"{batch_count * spans.SPANS_PER_BATCH:,}", f"{startup_seconds:.2f}", f"{move_seconds:.2f}"]


def main() -> None:
    bin_directory = installs.install_traceward()
    with run_postgresql(find_bin_directory()) as postgresql, servers.run_upstream() as upstream:
        benchmark_gateway(bin_directory, postgresql, upstream)

        rows = [measure_writers(postgresql, writer_count, concurrency) for writer_count, concurrency in WRITER_LOADS]
        print_table(["Writers x concurrent calls", "Calls/s", "Write lock utilization", "PostgreSQL CPU (cores)"], rows)

        rows = [measure_startup_and_move(bin_directory, postgresql, upstream, count) for count in MOVE_BATCH_COUNTS]
        print_table(["Spans", "`serve` startup, empty store (s)", "`move-store` (s)"], rows)


if __name__ == "__main__":
    main()

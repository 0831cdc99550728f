"""Time to verify a ledger, compared with Tracelane's verifier, and to sign, export and query one. Requires Linux."""

import argparse
import asyncio
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import aiohttp

import environments
from command_runner import ResourceUsage
from tracelane.audit.service import AuditService, run_audit_service
from tracelane.audit.signing_seed import SigningConfig
from tracelane.audit.tenant_signer import TenantSigner
from tracelane.ledger.chain import LedgerEvent, compute_genesis_hash, compute_row_hash
from tracelane.ledger.export_reader import encode_lines
from tracelane.ledger.merkle import compute_merkle_root
from tracelane.ledger.records import LedgerRow
from tracelane.store.database import Database
from tracelane.store.schema import tenants
from tracelane.store.writer import StoreWriter, WriteRequest

TENANT_ID = str(uuid4())
ACTOR = str(uuid4())
# The batch size at which a busy gateway produces the most signatures.
SIGNED_BATCH_SIZE = 100
BACKLOG_BATCH_SIZE = 10_000
LOAD_ROWS_PER_SECOND = 5000
LOAD_WRITES_PER_SECOND = 50
LOAD_SECONDS = 6
PEER_VERIFIER_SCRIPT = """
import base64, pathlib, sys
from tracelane_audit_verifier import VerifyOptions, verify_ledger
options = VerifyOptions(offline=True, tenant_pubkey=base64.b64decode(sys.argv[2]))
report = verify_ledger(pathlib.Path(sys.argv[1]), options)
sys.exit(bool(report.errors or report.anchors_unverified or not report.rows_seen))
"""


def build_call_events(event_count: int) -> list[LedgerEvent]:
    events = []
    for _ in range(event_count):
        payload = {
            "model": "gpt-4o-mini",
            "provider": "openai",
            "error": None,
            "input_tokens": 1000,
            "output_tokens": 100,
            "trace_id": os.urandom(16).hex(),
            "span_id": os.urandom(8).hex(),
            "cost_usd": 0.00021,
        }
        events.append(LedgerEvent.create(TENANT_ID, "chat.completions.request", ACTOR, payload))
    return events


def write_export(path: Path, row_count: int, signer: TenantSigner) -> None:
    previous_hash = compute_genesis_hash(TENANT_ID)
    anchors = []
    with path.open("wb") as file:
        for first_seq in range(0, row_count, SIGNED_BATCH_SIZE):
            seqs = range(first_seq, first_seq + SIGNED_BATCH_SIZE)
            rows = []
            row_hashes = []
            for seq, event in zip(seqs, build_call_events(SIGNED_BATCH_SIZE), strict=True):
                row_hash = compute_row_hash(event, seq, previous_hash)
                row = LedgerRow(
                    format="v2.1", seq=seq, prev_hash=previous_hash.hex(), row_hash=row_hash.hex(), **event._asdict()
                )
                rows.append(row)
                row_hashes.append(row_hash)
                previous_hash = row_hash
            file.write(encode_lines(rows))
            anchors.append(signer.build_anchor(seqs, compute_merkle_root(row_hashes), None))
        file.write(encode_lines(anchors))


def run_verifier(command: list[str | Path]) -> ResourceUsage:
    """Run `command`, and poll /proc for its peak memory: the value from wait4 would include this process's memory."""
    peak_kibibytes = 0
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak_kibibytes = int(line.split()[1])
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"{command[0]} exited with code {process.returncode} on a valid ledger, expected 0.")
    return ResourceUsage(time.perf_counter() - start_time, peak_kibibytes * 1024 / 1e6)


def benchmark_verifiers(export_path: Path, row_count: int, repeat_count: int) -> None:
    traceward_bin = environments.install_traceward()
    peers_bin = environments.install_peers()
    signer = TenantSigner(os.urandom(32), TENANT_ID)
    write_export(export_path, row_count, signer)
    commands = {
        "tlane verify": [traceward_bin / "tlane", "verify", export_path, "--tenant-pubkey", signer.public_key_base64],
        "Tracelane's verifier": [
            peers_bin / "python",
            "-c",
            PEER_VERIFIER_SCRIPT,
            export_path,
            signer.public_key_base64,
        ],
    }
    usages_by_label = defaultdict(list)
    for _ in range(repeat_count):
        for label, command in commands.items():
            usages_by_label[label].append(run_verifier(command))
    export_megabytes = export_path.stat().st_size / 1e6
    for label, usages in usages_by_label.items():
        seconds = statistics.median(usage.seconds for usage in usages)
        peak_megabytes = statistics.median(usage.peak_megabytes for usage in usages)
        print(f"{label}, {row_count:,} rows in {export_megabytes:.0f} MB: {seconds:.2f} s, {peak_megabytes:.0f} MB")


@contextmanager
def print_duration(label: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    print(f"{label}: {(time.perf_counter() - start_time) * 1000:,.0f} ms")


async def measure_cpu_utilization(writer: StoreWriter) -> float:
    """Write `LOAD_ROWS_PER_SECOND` for `LOAD_SECONDS`, and return the fraction of a core that this process used."""
    start_time = time.perf_counter()
    start_cpu_seconds = time.process_time()
    for write_count in range(1, LOAD_WRITES_PER_SECOND * LOAD_SECONDS + 1):
        await writer.write(WriteRequest(events=build_call_events(LOAD_ROWS_PER_SECOND // LOAD_WRITES_PER_SECOND)))
        next_write_time = start_time + write_count / LOAD_WRITES_PER_SECOND
        await asyncio.sleep(next_write_time - time.perf_counter())
    return (time.process_time() - start_cpu_seconds) / (time.perf_counter() - start_time)


async def write_backlog(writer: StoreWriter, row_count: int) -> None:
    """Create the tenant, and write one administrative event followed by `row_count` model calls."""
    tenant = {"id": TENANT_ID, "name": "bench"}
    await writer.run_transaction(lambda connection: connection.execute(tenants.insert(), tenant))
    await writer.write(WriteRequest(events=[LedgerEvent.create(TENANT_ID, "key.created", ACTOR, {})]))
    for _ in range(row_count // BACKLOG_BATCH_SIZE):
        await writer.write(WriteRequest(events=build_call_events(BACKLOG_BATCH_SIZE)))


async def benchmark_queries(audit_service: AuditService, backlog_row_count: int) -> None:
    # `export_ledger` signs the pending rows before it returns the export.
    with print_duration(f"Verifying and signing a backlog of {backlog_row_count:,} rows"):
        await audit_service.export_ledger(TENANT_ID)
    with print_duration("Exporting the ledger"):
        async for _ in await audit_service.export_ledger(TENANT_ID):
            pass
    with print_duration("Listing the latest 50 rows that are not model calls"):
        await audit_service.list_recent_rows(TENANT_ID, model_calls=False)
    with print_duration("Computing the summary"):
        await audit_service.get_summary(TENANT_ID)


async def benchmark_audit_service(data_directory: Path, row_count: int) -> None:
    database = Database(data_directory)
    writer = StoreWriter(database)
    await write_backlog(writer, row_count)
    cpu_without_signing = await measure_cpu_utilization(writer)
    async with (
        aiohttp.ClientSession() as session,
        run_audit_service(database, writer, session, SigningConfig(data_directory)) as audit_service,
    ):
        await benchmark_queries(audit_service, row_count + LOAD_ROWS_PER_SECOND * LOAD_SECONDS)
        cpu_with_signing = await measure_cpu_utilization(writer)
        [latest_row] = await audit_service.list_recent_rows(TENANT_ID, 1)
        signed_head = await audit_service.get_signed_head(TENANT_ID)
    await writer.close()
    print(
        f"CPU at {LOAD_ROWS_PER_SECOND:,} rows/s: {cpu_without_signing:.1%} of a core without signing, "
        f"{cpu_with_signing:.1%} with signing"
    )
    print(f"Unsigned rows at the end of that load: {latest_row.seq - signed_head.seq:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_verifiers(Path(directory, "ledger"), arguments.rows, arguments.repeats)
        asyncio.run(benchmark_audit_service(Path(directory, "data"), arguments.rows))


if __name__ == "__main__":
    main()

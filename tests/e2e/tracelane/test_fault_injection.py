"""`tlane serve` with a full disk, a read-only database, a thousand open streams, and a regex that backtracks."""

import asyncio
import json
import resource
import time

import aiohttp
import pytest
from aiohttp import web

from support.gateway import HELLO_MESSAGES
from support.ledger import assert_calls_in_signed_ledger, read_ledger, read_payloads
from support.mock_provider import CHAT_USAGE, build_chunk, build_completion, encode_event
from support.otlp import build_span, ingest_spans
from support.polling import wait_until
from support.postgresql import DATABASE_PASSWORD
from support.prompts import create_prompt

STREAM_COUNT = 1000


@pytest.mark.database("sqlite", reason="a file size limit on the gateway's process does not apply to PostgreSQL")
def test_full_disk_rejects_all_writes_and_loses_no_acknowledged_call(gateway_process):
    def limit_file_size(max_bytes):
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))

    gateway = gateway_process
    prompt = create_prompt(gateway)
    passing_run = prompt.run_eval("yes")
    limit_file_size((gateway.data_directory / "tracelane.db-wal").stat().st_size + 300_000)
    trace_ids = []
    while (response := gateway.send_chat()).status == 200:
        trace_ids.append(response.trace_id)
    limit_file_size(4096)
    assert response.status == 503
    assert trace_ids

    assert prompt.promote(passing_run).status == 503
    assert ingest_spans(gateway, build_span(1)).status == 503
    prompt.run_eval_command("--threshold", "0", expected_exit_code=3)
    assert prompt.get_served_version() is None
    assert len(gateway.list_traces()) == len(trace_ids) + 1

    limit_file_size(resource.RLIM_INFINITY)
    wait_until(lambda: gateway.send_chat().status == 200)
    assert_calls_in_signed_ledger(gateway, trace_ids)


@pytest.mark.database("postgresql", reason="simulates a failover to a PostgreSQL standby")
def test_read_only_database_rejects_calls_until_it_accepts_writes(gateway_process, provider, postgresql):
    def set_read_only(value):
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET default_transaction_read_only = {value}")

    def fail_over_and_respond(request):
        set_read_only("on")
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        return 200, build_completion(f"Your password is not {DATABASE_PASSWORD}")

    gateway = gateway_process
    key = gateway.create_key(budget_usd_monthly=1)
    with postgresql.connect_directly(gateway.database_url) as connection:
        provider.respond = fail_over_and_respond
        assert gateway.send_chat(key=key).status == 503
        provider.respond = lambda request: (200, build_completion(DATABASE_PASSWORD))
        time.sleep(1.5)  # longer than the writer's cooldown, so only the pending write can cause the 503s
        assert gateway.request("GET", "/health").status == 503
        assert gateway.send_chat().status == 503
        assert len(provider.requests) == 1
        set_read_only("off")
        postgresql.close_pooled_connections(connection.info.dbname)

    wait_until(lambda: len(read_payloads(gateway, "chat.completions.request")) == 1)
    assert gateway.request("GET", "/v1/keys").json[0]["spentUsdThisMonth"] == 0.00018
    # A database password can be a common word, so responses are not redacted for it.
    wait_until(lambda: DATABASE_PASSWORD.encode() in gateway.send_chat().body)


async def run_concurrent_streams(gateway):
    """Start `gateway` with a provider that ends no stream until all are open. Return each trace id and body."""
    all_streams_open = asyncio.Barrier(STREAM_COUNT)

    async def handle_request(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(encode_event(build_chunk({"content": "Hi"})))
        await all_streams_open.wait()
        await response.write(encode_event(build_chunk({}, "stop", usage=CHAT_USAGE)) + encode_event("[DONE]"))
        return response

    async def read_stream(session):
        body = {"model": "fast", "messages": HELLO_MESSAGES, "stream": True}
        async with session.post(f"{gateway.url}/v1/chat/completions", json=body) as response:
            return response.headers["x-trace-id"], await response.read()

    runner = web.ServerRunner(web.Server(handle_request))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=STREAM_COUNT).start()
    [(host, port)] = runner.addresses
    gateway.start(models={"fast": gateway.build_deployment(api_base=f"http://{host}:{port}")})
    headers = {"Authorization": f"Bearer {gateway.key}"}
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session,
        asyncio.timeout(120),
    ):
        results = await asyncio.gather(*(read_stream(session) for _ in range(STREAM_COUNT)))
    await runner.cleanup()
    return results


def test_thousand_concurrent_streams_complete_and_are_recorded(stopped_gateway_process):
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    trace_ids, bodies = zip(*asyncio.run(run_concurrent_streams(stopped_gateway_process)), strict=True)
    assert all(body.endswith(b"data: [DONE]\n\n") for body in bodies)
    assert {row["payload"]["trace_id"] for row in read_ledger(stopped_gateway_process)} == set(trace_ids)


def test_regex_with_catastrophic_backtracking_blocks_only_its_own_eval(gateway_process, provider):
    prompt = create_prompt(gateway_process)
    assertions = [{"kind": "regex", "value": "(a+)+$"}, {"kind": "json_schema", "schema": {"pattern": '^"?(a+)+$'}}]
    run_id = prompt.start_eval(json.dumps("a" * 80 + "!"), assertions=assertions).json["eval_run_id"]
    wait_until(lambda: provider.requests)
    assert gateway_process.send_chat().status == 200
    assert prompt.get_eval(run_id)["status"] == "running"

    run = prompt.wait_for_eval(run_id)
    assert run["status"] == "errored"
    regex_result, schema_result = run["results"]["cases"][0]["assertions"]
    assert "Simplify" in regex_result["error"]
    assert "Simplify" in schema_result["error"]

"""Several gateway processes on one PostgreSQL database."""

import http.client
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice, product
from pathlib import Path

import pytest

from support.gateway import SIGNING_SEED, GatewayProcess, restore_sqlite_store
from support.ledger import assert_calls_in_signed_ledger, fetch_key_flag, read_payloads
from support.mock_provider import STALL, build_completion
from support.otlp import build_span, ingest_spans
from support.polling import wait_until
from support.postgresql import DATABASE_PASSWORD
from support.prompts import PromptClient, build_dataset_source, create_dataset, create_prompt

pytestmark = pytest.mark.database("postgresql", reason="only PostgreSQL can be shared between processes")

LOAD_THREAD_COUNT = 8


@pytest.fixture
def database_url(postgresql, database_backend):
    """A database without a schema, so that concurrent starts race to create it."""
    url = postgresql.create_database()
    yield url
    postgresql.drop_database(url)


@pytest.fixture
def replicas(tmp_path, provider, database_url):
    """Two gateways on which each call costs $1."""

    def start_replica(gateway):
        gateway.directory.mkdir()
        models = {"fast": gateway.build_deployment(price={"input": 0, "output": 10_000})}
        return gateway.start(seed=SIGNING_SEED, models=models)

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        gateways = [stack.enter_context(GatewayProcess(tmp_path / name, provider, database_url)) for name in "ab"]
        yield list(pool.map(start_replica, gateways))


@contextmanager
def generate_load(gateways, keys=(None,)):
    """Call each of `gateways` with each of `keys` continuously. Yield the growing list of successful trace ids."""
    trace_ids = []
    stop_requested = threading.Event()

    def send_calls(key, gateway):
        while not stop_requested.is_set():
            with suppress(OSError, http.client.HTTPException):
                response = gateway.send_chat(key=key)
                if response.status == 200:
                    trace_ids.append(response.trace_id)
                    continue
            time.sleep(0.05)

    with ThreadPoolExecutor(LOAD_THREAD_COUNT) as pool:
        for key, gateway in islice(cycle(product(keys, gateways)), LOAD_THREAD_COUNT):
            pool.submit(send_calls, key, gateway)
        try:
            yield trace_ids
        finally:
            stop_requested.set()


def wait_for_more_calls(trace_ids):
    target_count = len(trace_ids) + 60
    wait_until(lambda: len(trace_ids) > target_count)


def test_budget_rate_limit_and_revocation_apply_across_replicas(replicas, provider):
    def respond_after_delay(request):
        time.sleep(0.05)
        return 200, build_completion()

    def send_concurrent_calls(key):
        with ThreadPoolExecutor(24) as pool:
            return sorted(pool.map(lambda gateway: gateway.send_chat(key=key, max_tokens=100).status, replicas * 12))

    first, second = replicas
    provider.respond = respond_after_delay
    assert send_concurrent_calls(first.create_key(budget_usd_monthly=5)) == [200] * 5 + [402] * 19
    assert send_concurrent_calls(second.create_key(rate_limit_rpm=7)) == [200] * 7 + [429] * 17

    key = first.request("POST", "/v1/keys", {"name": "temporary", "scope": ["chat"], "tenant": "new"}).json
    with generate_load([second], [key["rawKey"]]):
        assert second.send_chat(key=key["rawKey"]).status == 200
        first.request("DELETE", f"/v1/keys/{key['id']}")
        assert second.send_chat(key=key["rawKey"]).status == 401


def test_concurrent_promotions_on_two_replicas_are_serialized(replicas):
    def promote_version(index):
        prompts[index % 2].promote(to_version_id=str(index + 1), override_reason="race")

    prompts = [PromptClient(gateway) for gateway in replicas]
    for index in range(10):
        prompts[index % 2].create_version(f"No. {index}")
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(promote_version, range(10)))

    promotions = read_payloads(replicas[0], "eval.verdict")
    promoted_versions = [promotion["to_version_number"] for promotion in promotions]
    assert [promotion["from_version_number"] for promotion in promotions] == [None, *promoted_versions[:9]]
    assert prompts[0].get_served_version() == prompts[1].get_served_version() == promoted_versions[9]


def test_eval_on_one_replica_is_awaited_and_canceled_through_the_other(replicas, provider):
    local_prompt = create_prompt(replicas[0])
    remote_prompt = PromptClient(replicas[1])
    run_id = local_prompt.start_eval("yes").json["eval_run_id"]
    assert remote_prompt.wait_for_eval(run_id)["status"] == "passed"

    provider.respond = lambda request: STALL
    run_id = local_prompt.start_eval("yes").json["eval_run_id"]
    remote_prompt.request("DELETE", f"/evals/{run_id}")
    assert provider.client_disconnected.wait(10)
    verdicts = [payload["verdict"] for payload in read_payloads(replicas[0], "eval.completed")]
    assert verdicts == ["PASS", "CANNOT-EVALUATE"]


def test_sigkill_of_a_replica_releases_its_reservations_and_loses_no_call(replicas, provider):
    killed_replica, live_replica = replicas
    budget_key = killed_replica.create_key(scope=["admin", "read", "chat"], budget_usd_monthly=1)
    run_id = create_prompt(killed_replica, key=budget_key).start_eval("stall", threshold=0).json["eval_run_id"]
    wait_until(lambda: provider.requests)
    with generate_load(replicas, [None, killed_replica.create_key(tenant="other")]) as trace_ids:
        wait_for_more_calls(trace_ids)
        killed_replica.kill()
        wait_for_more_calls(trace_ids)

    # The eval reserved the key's entire budget, so this call waits until the missed heartbeats are detected.
    assert live_replica.send_chat(key=budget_key).status == 200
    assert PromptClient(live_replica).get_eval(run_id)["verdict"] == "CANNOT-EVALUATE"
    assert_calls_in_signed_ledger(live_replica, trace_ids)


def test_database_crash_under_load_loses_no_call_and_replicas_recover(replicas, postgresql):
    first, second = replicas
    key = first.create_key(budget_usd_monthly=10**6)
    with generate_load(replicas, [None, key]) as trace_ids:
        wait_for_more_calls(trace_ids)
        postgresql.crash()
        try:
            assert first.send_chat().status == 503
            assert second.request("GET", "/v1/traces").status == 503
            wait_until(lambda: first.request("GET", "/health").status == 503)
            first.run_tlane("eval", "list", expected_exit_code=3)
        finally:
            postgresql.start()
        wait_until(lambda: first.send_chat(key=key).status == second.send_chat(key=key).status == 200)
        wait_for_more_calls(trace_ids)

    assert_calls_in_signed_ledger(first, trace_ids)
    wait_until(lambda: first.execute_sql("SELECT * FROM holds") == [])
    assert "Hello" not in first.log
    assert DATABASE_PASSWORD not in first.log


def test_batch_sent_to_both_replicas_is_counted_once(replicas):
    attributes = {"gen_ai.operation.name": "chat"}
    spans = [build_span(trace_number, attributes=attributes) for trace_number in range(1, 1500)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda gateway: ingest_spans(gateway, *spans).status, replicas)) == [200, 200]
    assert replicas[0].execute_sql("SELECT sum(calls) FROM usage_totals") == [(1499,)]


def test_replica_whose_seed_was_abandoned_stops_signing(replicas):
    first, second = replicas
    [(fingerprint,)] = first.execute_sql("SELECT value FROM settings WHERE name LIKE 'signing%'")
    second.stop()
    second.start("--abandon-seed", fingerprint, seed=SIGNING_SEED[::-1])
    second.stop()
    first.send_chat()
    assert first.request("GET", "/v1/audit/export").json["error"] == "seed_abandoned"


def test_new_database_has_a_partial_index_of_failed_spans(gateway_process):
    [(definition,)] = gateway_process.execute_sql("SELECT pg_get_indexdef('spans_failed'::regclass)")
    assert "WHERE" in definition


def test_workers_share_a_port_and_are_replaced_after_sigkill(stopped_gateway_process):
    def list_worker_pids():
        pid = gateway.process.pid
        return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    gateway = stopped_gateway_process.start("--workers=2", master_key="")
    gateway.key = re.search(r"TRACELANE_MASTER_KEY=(\S+)", gateway.startup_output)[1]
    assert [gateway.send_chat().status for _ in range(30)] == [200] * 30
    assert 'direction="input"} 30000.0' in gateway.request("GET", "/metrics").body.decode()

    initial_pids = list_worker_pids()
    with generate_load([gateway]) as trace_ids:
        os.kill(min(initial_pids), signal.SIGKILL)
        wait_until(lambda: len(list_worker_pids() - initial_pids) == 1)
        assert [gateway.send_chat().status for _ in range(20)] == [200] * 20
    assert_calls_in_signed_ledger(gateway, trace_ids)

    final_pids = list_worker_pids()
    gateway.process.terminate()
    assert gateway.process.wait(30) == 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in final_pids)


def test_move_store_transfers_all_data_and_the_ledger_continues(stopped_gateway_process, database_url):
    def read_resources():
        paths = ("keys", "traces", "datasets", "prompts/support/history", f"prompts/_/evals/{run['eval_run_id']}")
        return [gateway.request("GET", f"/v1/{path}").json for path in paths]

    def move_store(expected_exit_code=0):
        flags = ("--data-dir", gateway.data_directory, "--database-url", database_url)
        return gateway.run_tlane("move-store", *flags, expected_exit_code=expected_exit_code)

    gateway = stopped_gateway_process
    gateway.database_url = None
    restore_sqlite_store(gateway.data_directory, "gateway-1.sql")
    gateway.start()
    prompt = create_prompt(gateway, "Größe \N{PARTY POPPER}")
    run = prompt.run_eval(cases=build_dataset_source(create_dataset(gateway, "yes")))
    prompt.promote(run)
    sqlite_resources = read_resources()
    key_flag = fetch_key_flag(gateway)

    assert "in use" in move_store(expected_exit_code=2).stderr
    gateway.kill()
    assert "5 spans" in move_store().stdout
    assert "has moved to PostgreSQL" in gateway.run_failing_serve()

    gateway.database_url = database_url
    gateway.start()
    assert read_resources() == sqlite_resources
    assert fetch_key_flag(gateway) == key_flag
    assert_calls_in_signed_ledger(gateway, [gateway.send_chat().trace_id])

    (gateway.data_directory / "tracelane.db.moved").rename(gateway.data_directory / "tracelane.db")
    assert "nothing was moved" in move_store(expected_exit_code=2).stderr
    assert "TRACELANE_SIGNING_SEED" in gateway.run_failing_serve("--data-dir=elsewhere", "--workers=2")

"""A gateway store that an earlier release wrote opens with all its data."""

import json
import shutil

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine

from support.commands import run_in_process
from support.gateway import restore_sqlite_store
from support.ledger import export_ledger, fetch_key_flag, get_verified_range, read_batch_ranges, read_ledger, run_verify
from support.otlp import get_trace_numbers
from support.paths import FIXTURES_DIRECTORY
from support.prompts import PromptClient
from tracelane.ledger.chain import LedgerEvent
from tracelane.store import postgresql
from tracelane.store.database import Database
from tracelane.store.keys import ensure_tenant
from tracelane.store.ledger import append_events
from tracelane.store.schema import metadata
from tracelens.support.errors import InputError

# The signing seed, public key and signed head of the ledger in gateway-6.sql and ledger-1.ndjson.
STORED_SEED = "the-seed-of-the-stored-gateway-0123456789"
STORED_PUBLIC_KEY = "c4/fXWj9JAfFib+RJQYCrUZk/b+5QetVxGokWMDx3+E="
STORED_HEAD = "12:da96fcdb92c722768187b111dc7812299d64f4146c78cf5b025ed8ae3ea672f1"


def restore_store(gateway, dump_name):
    """Restore an SQLite dump. If the gateway uses PostgreSQL, transfer it there with `tlane move-store`."""
    restore_sqlite_store(gateway.data_directory, dump_name)
    if gateway.database_url:
        flags = ("--data-dir", gateway.data_directory, "--database-url", gateway.database_url)
        run_in_process("tlane", "move-store", *flags)


def restore_unmigrated_store(gateway, dump_name):
    """Restore an SQLite dump. If the gateway uses PostgreSQL, copy its tables there at the dump's revision."""
    restore_sqlite_store(gateway.data_directory, dump_name)
    if not gateway.database_url:
        return
    gateway.execute_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    source_engine = create_engine(f"sqlite:///{gateway.data_directory}/tracelane.db")
    target_engine = postgresql.build_engine(gateway.database_url)
    old_schema = MetaData()
    with source_engine.connect() as source, target_engine.begin() as target:
        old_schema.reflect(source)
        for table in old_schema.tables.values():
            for column in table.columns:
                column.server_default = None  # SQLite's `false` is 0
            for index in table.indexes:
                index.dialect_kwargs["postgresql_where"] = index.dialect_kwargs.get("sqlite_where")
            table.create(target)
            for row in source.execute(table.select()):
                target.execute(table.insert(), row._asdict())
    source_engine.dispose()
    target_engine.dispose()
    shutil.rmtree(gateway.data_directory)


def migrate_and_read_indexes(data_directory):
    """Open the store, assert that it has the current schema, and return the name and SQL of each index."""
    engine = Database(data_directory).engine
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        indexes = set(connection.exec_driver_sql("SELECT name, sql FROM sqlite_master WHERE type = 'index'"))
    engine.dispose()
    return indexes


@pytest.mark.database("sqlite", reason="the dumps are SQLite databases, and `move-store` copies rows, not schemas")
@pytest.mark.parametrize("dump_name", ["gateway-1.sql", "gateway-6.sql", "gateway-7.sql"])
def test_migrated_store_has_the_schema_of_a_new_store(tmp_path, dump_name):
    restore_sqlite_store(tmp_path / "old", dump_name)
    assert migrate_and_read_indexes(tmp_path / "old") == migrate_and_read_indexes(tmp_path / "new")


def test_store_of_revision_1_retains_keys_traces_and_hash_chain(stopped_gateway):
    restore_store(stopped_gateway, "gateway-1.sql")
    gateway = stopped_gateway.start()
    assert [key["budgetUsdMonthly"] for key in gateway.request("GET", "/v1/keys").json] == [5]
    assert sorted(trace["spans"] for trace in gateway.list_traces()) == [1, 1, 2]
    assert gateway.send_chat().status == 200
    assert [row["event_type"] for row in read_ledger(gateway)] == ["key.created", *["chat.completions.request"] * 3]
    query = "SELECT call_source, sum(calls), sum(input_tokens) FROM usage_totals GROUP BY 1 ORDER BY 1"
    assert gateway.execute_sql(query) == [("gateway", 3, 3000), ("otlp", 1, 7)]


@pytest.mark.database("sqlite", reason="no release wrote revision 1 to PostgreSQL")
def test_unsigned_ledger_of_revision_1_is_signed_and_so_is_the_tail_at_sigterm(stopped_gateway_process):
    gateway = stopped_gateway_process
    gateway.data_directory.mkdir()
    engine = create_engine(f"sqlite:///{gateway.data_directory}/tracelane.db")
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "tracelane.store:migrations")
        command.upgrade(config, "1")
        event = LedgerEvent.create(ensure_tenant(connection, "default"), "messages.request", "test", {})
        append_events(connection, [event] * 10_250)
    engine.dispose()

    gateway.start()
    assert get_verified_range(export_ledger(gateway), fetch_key_flag(gateway)) == (0, 10_249)
    gateway.send_chat()
    gateway.stop()
    batch_ranges = read_batch_ranges(gateway)
    assert batch_ranges[0] == (0, 9_999)
    assert batch_ranges[-1] == (10_250, 10_250)


def test_store_of_revision_6_retains_releases_and_extends_its_signed_ledger(stopped_gateway):
    restore_store(stopped_gateway, "gateway-6.sql")
    gateway = stopped_gateway.start(seed=STORED_SEED)
    prompt = PromptClient(gateway)
    assert prompt.get_served_version("production") == 1
    assert prompt.get_served_version("staging") == 2

    policy = prompt.request("GET", "/environments").json[0]["policy"]
    assert policy["dataset_id"]
    assert policy["require_against"] is False

    failed_run, passed_run = prompt.request("GET", "/evals").json
    assert failed_run["verdict"] == "FAIL"
    assert "output: no" in gateway.run_tlane("eval", "show", failed_run["eval_run_id"], expected_exit_code=1).stdout
    assert "an older one" in prompt.promote(passed_run, to_version_id="1").json["notes"]
    assert "3 cases of cases" in prompt.run_eval_command("--dataset", "cases", "--threshold", "0").stdout
    for path in (FIXTURES_DIRECTORY / "formats/ledger-1.ndjson", export_ledger(gateway)):
        run_verify(path, "--whole", "--tenant-pubkey", STORED_PUBLIC_KEY, "--expect-head", STORED_HEAD)


@pytest.mark.database("postgresql", reason="the dump of revision 6 covers SQLite")
def test_postgresql_store_of_revision_6_retains_its_policy_and_accepts_require_against(stopped_gateway):
    restore_unmigrated_store(stopped_gateway, "gateway-6.sql")
    gateway = stopped_gateway.start(seed=STORED_SEED)
    assert "optional" in gateway.run_tlane("prompt", "policy", "support").stdout
    policy_row = gateway.run_tlane("prompt", "policy", "support", "--require-against").stdout.splitlines()[1].split()
    assert {"cases", "required"} <= set(policy_row)


def test_store_of_revision_7_retains_every_span_and_gains_end_users(stopped_gateway):
    restore_unmigrated_store(stopped_gateway, "gateway-7.sql")
    details = """replace(details, '"resource":{}', '"resource":{"user.id":7}')"""
    stopped_gateway.execute_sql(f"UPDATE spans SET details = {details} WHERE name = 'lookup'")
    old_spans = stopped_gateway.execute_sql("SELECT trace_id, span_id, attributes FROM spans")
    gateway = stopped_gateway.start(seed=STORED_SEED)
    spans = [span for trace in gateway.list_traces() for span in gateway.get_spans(trace["trace_id"])]
    assert {(span["trace_id"], span["span_id"]): span["attributes"] for span in spans} == {
        (trace_id, span_id): json.loads(attributes) for trace_id, span_id, attributes in old_spans
    }
    assert gateway.execute_sql("SELECT count(*) FROM span_contents") != [(0,)]
    assert get_trace_numbers(gateway.list_traces("user=customer-9")) == [2]
    assert get_trace_numbers(gateway.list_traces("user=7")) == [1]
    assert get_trace_numbers(gateway.list_traces("text=warehouse_slot")) == [1]
    assert len(gateway.list_traces("text=zx-4402")) == 3
    assert gateway.send_chat().status == 200

    gateway.run_tlane("traces", "delete", "--session", "session-7", "--cases", "--yes")
    gateway.run_tlane("traces", "delete", "--user", "customer-8", "--yes")
    assert gateway.execute_sql("SELECT count(*) FROM span_contents") == [(0,)]
    assert b"lodie" not in gateway.read_stored_bytes()
    run_verify(export_ledger(gateway), "--whole", fetch_key_flag(gateway))


@pytest.mark.database("postgresql", reason="it is the target of `move-store`")
def test_moved_store_retains_shared_content_and_accepts_new_spans(stopped_gateway):
    restore_store(stopped_gateway, "gateway-7.sql")
    gateway = stopped_gateway.start(seed=STORED_SEED)
    assert gateway.send_chat(messages=[{"role": "user", "content": "ZX-4402 " * 1000}]).status == 200
    assert len(gateway.list_traces("text=zx-4402")) == 4


@pytest.mark.database("sqlite", reason="it reads SQLite's file")
def test_migration_removes_expired_text_from_free_pages_even_after_an_interruption(stopped_gateway, monkeypatch):
    gateway = stopped_gateway
    restore_sqlite_store(gateway.data_directory, "gateway-7.sql")
    with gateway.connect_database() as connection:
        connection.executescript("""
            PRAGMA secure_delete = OFF;
            UPDATE spans SET attributes = replace(hex(zeroblob(99999)), '00', 'expired') WHERE name = 'lookup';
            DELETE FROM spans WHERE name = 'lookup';
        """)
    old_spans = gateway.execute_sql("SELECT * FROM spans")

    def interrupt(*_):
        raise InterruptedError

    with monkeypatch.context() as patches:
        patches.setattr("tracelane.store.span_contents.insert_references", interrupt)
        with pytest.raises(InterruptedError):
            Database(gateway.data_directory)
    assert gateway.execute_sql("SELECT * FROM spans") == old_spans
    with monkeypatch.context() as patches:
        patches.setattr("tracelane.store.sqlite.vacuum_if_pending", interrupt)
        with pytest.raises(InterruptedError):
            Database(gateway.data_directory)
    assert b"expiredexpired" in gateway.read_stored_bytes()

    gateway.start(seed=STORED_SEED)
    assert b"expiredexpired" not in gateway.read_stored_bytes()
    assert sum(trace["spans"] for trace in gateway.list_traces()) == len(old_spans)


def test_store_of_unknown_revision_is_rejected(stopped_gateway):
    restore_store(stopped_gateway, "gateway-1.sql")
    stopped_gateway.execute_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(InputError, match="newer Traceward"):
        stopped_gateway.start()

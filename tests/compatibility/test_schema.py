"""`store/schema.py` agrees with the record classes and with the migrations."""

import inspect

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from tracelane.store import schema
from tracelane.store.database import Database
from tracelane.store.datasets import Dataset, DatasetCase, DatasetSnapshot
from tracelane.store.evals import CaseResult, EvalRun
from tracelane.store.keys import ApiKey, ConsoleSession
from tracelane.store.ledger import SignedBatch
from tracelane.store.limits import Charge
from tracelane.store.prompts import EnvironmentPolicy, PromptDecision, PromptVersion, ServedVersion
from tracelane.store.spans import SpanLogRow, SpanRow

TABLES_BY_RECORD_CLASS = {
    ApiKey: schema.api_keys,
    CaseResult: schema.eval_results,
    Charge: schema.spend,
    ConsoleSession: schema.console_sessions,
    Dataset: schema.datasets,
    DatasetCase: schema.dataset_cases,
    DatasetSnapshot: schema.dataset_snapshots,
    EnvironmentPolicy: schema.prompt_policies,
    EvalRun: schema.eval_runs,
    PromptDecision: schema.prompt_decisions,
    PromptVersion: schema.prompt_versions,
    ServedVersion: schema.served_versions,
    SignedBatch: schema.ledger_batches,
    SpanLogRow: schema.span_logs,
    SpanRow: schema.spans,
}


def read_sqlite_schema(connection):
    """Return the columns of each table in order, and the SQL of each index."""
    columns = {
        name: connection.exec_driver_sql(f"PRAGMA table_info({name})").all()
        for name in connection.exec_driver_sql("SELECT name FROM sqlite_master WHERE type = 'table'").scalars().all()
    }
    indexes = dict(connection.exec_driver_sql("SELECT name, sql FROM sqlite_master WHERE type = 'index'").all())
    return columns, indexes


@pytest.mark.parametrize("record_class", TABLES_BY_RECORD_CLASS)
def test_record_fields_match_column_order(record_class):
    field_names = list(inspect.signature(record_class).parameters)
    table = TABLES_BY_RECORD_CLASS[record_class]
    assert field_names == [column.name for column in table.columns if column is not table.autoincrement_column]


def test_migrations_from_empty_sqlite_database_match_schema(tmp_path):
    migrated_engine = create_engine(f"sqlite:///{tmp_path / 'migrated.db'}")
    with migrated_engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "tracelane.store:migrations")
        command.upgrade(config, "head")
        revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar_one()
        migrated_schema = read_sqlite_schema(connection)
    migrated_engine.dispose()

    database = Database(tmp_path / "new")
    with database.engine.connect() as connection:
        expected_schema = read_sqlite_schema(connection)
    database.engine.dispose()

    assert revision == schema.REVISION
    assert migrated_schema == expected_schema

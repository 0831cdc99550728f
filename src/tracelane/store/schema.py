"""Every table and index at the current revision.

A change here needs a migration and a new `REVISION`; `tests/compatibility` compares the two.
Rows are read and bulk-inserted by position, so a record class lists its fields in the order of its table's columns,
except for a generated `id`.
The suffixes `_us` and `_s` on a timestamp mean microseconds and seconds since the Unix epoch.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

REVISION = "10"

# The event type of every model call ends in ".request".
IS_NOT_MODEL_CALL = text("event_type NOT LIKE '%.request'")

# The text index covers ranges of these ids, so an id is never reused.
_GENERATED_ID = BigInteger().with_variant(Integer(), "sqlite")

metadata = MetaData()

settings = Table("settings", metadata, Column("name", Text, primary_key=True), Column("value", Text, nullable=False))

tenants = Table(
    "tenants", metadata, Column("id", Text, primary_key=True), Column("name", Text, nullable=False, unique=True)
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("prefix", Text, nullable=False),
    Column("key_hash", Text, nullable=False, unique=True),
    Column("scopes", Text, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Column("expires_us", BigInteger),
    Column("revoked_us", BigInteger),
    Column("rate_limit_rpm", Integer),
    Column("budget_usd_monthly", Float),
)

spend = Table(
    "spend",
    metadata,
    Column("key_id", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("nano_usd", BigInteger, nullable=False),
)

# The maximum cost of each in-flight call whose key has a budget.
reservations = Table(
    "holds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False),
    Column("replica_id", Text, nullable=False),
    Column("nano_usd", BigInteger, nullable=False),
)

# The number of requests admitted for each key in each second, for rate limits.
admissions = Table(
    "admissions",
    metadata,
    Column("key_id", Text, primary_key=True),
    Column("at_s", BigInteger, primary_key=True),
    Column("requests", BigInteger, nullable=False),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    Column("beats", BigInteger, nullable=False),  # the heartbeat count
)

ledger = Table(
    "ledger",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("event_time", Text, nullable=False),
    Column("event_type", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("payload", Text, nullable=False),
    Column("prev_hash", Text, nullable=False),
    Column("row_hash", Text, nullable=False),
    Index("ledger_not_calls", "tenant_id", "seq", sqlite_where=IS_NOT_MODEL_CALL),
)

ledger_batches = Table(
    "ledger_batches",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("start_seq", BigInteger, primary_key=True),
    Column("end_seq", BigInteger, nullable=False),
    Column("end_hash", Text, nullable=False),
    Column("earliest_time", Text, nullable=False),
    Column("latest_time", Text, nullable=False),
    Column("rekor_entry_id", Text),
    Column("anchor", Text, nullable=False),
)

spans = Table(
    "spans",
    metadata,
    Column("id", _GENERATED_ID, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("trace_id", Text, nullable=False),
    Column("span_id", Text, nullable=False),
    Column("parent_span_id", Text),
    Column("name", Text, nullable=False),
    Column("kind", Integer, nullable=False),
    Column("start_us", BigInteger, nullable=False),
    Column("duration_us", BigInteger, nullable=False),
    Column("status_code", Integer, nullable=False),
    Column("status_message", Text),
    Column("service", Text),
    Column("model", Text),
    Column("session_id", Text),
    Column("cost_usd", Float),
    Column("attributes", Text, nullable=False),  # see span_contents.py
    Column("details", Text),
    Column("key_id", Text),
    Column("call_source", Text),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("prompt", Text),
    Column("prompt_version", Text),
    Column("user_id", Text),
    Column("is_tool_call", Boolean),
    Column("duplicate_of", Text),
    Index("spans_identity", "trace_id", "span_id", "tenant_id", unique=True),
    Index("spans_by_time", "tenant_id", "start_us"),
    # Without status_code among the columns, SQLite's planner would rank this index no higher than spans_by_time.
    Index("spans_failed", "tenant_id", "status_code", "start_us", sqlite_where=text("status_code = 2")),
    Index("spans_by_model", "tenant_id", "model", "start_us", "service", sqlite_where=text("model IS NOT NULL")),
    Index("spans_by_service", "tenant_id", "service", "start_us", sqlite_where=text("service IS NOT NULL")),
    Index("spans_by_session", "tenant_id", "session_id", "start_us", sqlite_where=text("session_id IS NOT NULL")),
    Index("spans_by_user", "tenant_id", "user_id", "start_us", sqlite_where=text("user_id IS NOT NULL")),
    Index(
        "spans_by_prompt", "tenant_id", "prompt", "start_us", "prompt_version", sqlite_where=text("prompt IS NOT NULL")
    ),
    sqlite_autoincrement=True,
)

span_contents = Table(
    "span_contents",
    metadata,
    Column("id", _GENERATED_ID, primary_key=True),
    Column("digest", LargeBinary, nullable=False),
    Column("parent_digest", LargeBinary),
    Column("tenant_id", Text, nullable=False),
    Column("text_bytes", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("contents_by_digest", "digest", unique=True),
    Index("contents_by_parent", "parent_digest"),
    sqlite_autoincrement=True,
)

content_references = Table(
    "content_references",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("span_row_id", BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)

# Log records with a span's messages. They can arrive before the span.
span_logs = Table(
    "span_logs",
    metadata,
    Column("id", _GENERATED_ID, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("trace_id", Text, nullable=False),
    Column("span_id", Text, nullable=False),
    Column("record_id", Text, nullable=False),
    Column("time_us", BigInteger, nullable=False),
    Column("record", Text, nullable=False),
    Index("logs_identity", "trace_id", "span_id", "record_id", "tenant_id", unique=True),
    Index("logs_by_time", "time_us"),
    sqlite_autoincrement=True,
)

text_index_segments = Table(
    "text_index_segments",
    metadata,
    Column("source", Text, primary_key=True),
    Column("after_id", BigInteger, primary_key=True),
    Column("last_id", BigInteger, nullable=False),
    Column("is_stale", Boolean, nullable=False),
    Column("boundaries", Text, nullable=False),
)

text_index_pages = Table(
    "text_index_pages",
    metadata,
    Column("source", Text, primary_key=True),
    Column("after_id", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# Pre-aggregated model calls, so that a usage report reads no spans.
usage_totals = Table(
    "usage_totals",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("call_source", Text, primary_key=True),
    Column("start_s", BigInteger, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("latency_bin", Integer, primary_key=True),
    Column("calls", BigInteger, nullable=False),
    Column("errors", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("nano_usd", BigInteger, nullable=False),
    Column("priced_calls", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# Failed attempts by deployment, and rejected calls, whose `model` and `deployment` are empty.
failure_totals = Table(
    "failure_totals",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("start_s", BigInteger, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("deployment", Text, primary_key=True),
    Column("reason", Text, primary_key=True),
    Column("failures", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

datasets = Table(
    "datasets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("description", Text),
    Column("created_us", BigInteger, nullable=False),
    Column("cases", BigInteger, nullable=False),
    Column("characters", BigInteger, nullable=False),
    Column("edits", BigInteger, nullable=False),
    Column("deleted_us", BigInteger),
    Index("datasets_by_name", "tenant_id", "name"),
)

dataset_cases = Table(
    "dataset_cases",
    metadata,
    Column("dataset_id", Text, primary_key=True),
    Column("task_id", Text, primary_key=True),
    Column("added_in", BigInteger, primary_key=True),
    Column("removed_in", BigInteger),
    Column("id", Text, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("task", Text, nullable=False),
    Index("cases_in_order", "dataset_id", "position"),
)

dataset_snapshots = Table(
    "dataset_snapshots",
    metadata,
    Column("id", Text, primary_key=True),
    Column("dataset_id", Text, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("cases", BigInteger, nullable=False),
    Column("edits", BigInteger, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Column("erased_cases", BigInteger, nullable=False, server_default=text("0")),
    Index("snapshots_in_order", "dataset_id", "number", unique=True),
    Index("snapshots_by_hash", "sha256"),
)

eval_runs = Table(
    "eval_runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("prompt", Text, nullable=False),
    Column("version_id", Text, nullable=False),
    Column("version_number", BigInteger, nullable=False),
    Column("source", Text, nullable=False),
    Column("suite_name", Text, nullable=False),
    Column("model", Text),
    Column("threshold", Float),
    Column("max_error_rate", Float),
    Column("assertions", JSON(none_as_null=True), nullable=False),
    Column("assertions_sha256", Text, nullable=False),
    Column("cases_sha256", Text, nullable=False),
    Column("dataset_id", Text),
    Column("snapshot_id", Text),
    Column("against_env", Text),
    Column("against_version_id", Text),
    Column("requested_cases", BigInteger, nullable=False),
    Column("planned_trials", BigInteger, nullable=False),
    Column("actor", Text, nullable=False),
    Column("started_us", BigInteger, nullable=False),
    Column("status", Text, nullable=False),
    Column("finished_us", BigInteger),
    Column("finished_trials", BigInteger, nullable=False),
    Column("score", Float),
    Column("error_rate", Float),
    Column("pass_count", BigInteger, nullable=False),
    Column("fail_count", BigInteger, nullable=False),
    Column("error_count", BigInteger, nullable=False),
    Column("cost_usd", Float),
    Column("reasons", JSON(none_as_null=True), nullable=False),
    Column("comparison", JSON(none_as_null=True)),
    Column("replica_id", Text),
    Index("runs_by_time", "tenant_id", "started_us"),
    Index("runs_by_version", "version_id"),
    Index("runs_by_status", "status"),
)

eval_results = Table(
    "eval_results",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("task_id", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("score", Float),
    Column("result", Text, nullable=False),
)

prompt_versions = Table(
    "prompt_versions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("prompt", Text, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("content", Text, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("model_pin", Text),
    Column("template_variables", JSON(none_as_null=True), nullable=False),
    Column("actor", Text, nullable=False),
    Column("created_us", BigInteger, nullable=False),
    Index("versions_in_order", "tenant_id", "prompt", "number", unique=True),
)

prompt_decisions = Table(
    "prompt_decisions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant_id", Text, nullable=False),
    Column("prompt", Text, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("action", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("from_env", Text, nullable=False),
    Column("to_env", Text, nullable=False),
    Column("from_version_id", Text),
    Column("to_version_id", Text, nullable=False),
    Column("eval_run_id", Text),
    Column("notes", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("at_us", BigInteger, nullable=False),
    Index("decisions_in_order", "tenant_id", "prompt", "number", unique=True),
)

served_versions = Table(
    "prompt_servings",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("prompt", Text, primary_key=True),
    Column("env", Text, primary_key=True),
    Column("version_id", Text, nullable=False),
    Column("decision_id", Text, nullable=False),
    Column("since_us", BigInteger, nullable=False),
)

prompt_policies = Table(
    "prompt_policies",
    metadata,
    Column("tenant_id", Text, primary_key=True),
    Column("prompt", Text, primary_key=True),
    Column("env", Text, primary_key=True),
    Column("min_threshold", Float),
    Column("max_error_rate", Float, nullable=False),
    Column("dataset_id", Text),
    Column("assertions_sha256", Text),
    Column("require_against", Boolean, nullable=False, server_default=false()),
)

console_sessions = Table(
    "console_sessions",
    metadata,
    Column("token_hash", Text, primary_key=True),
    Column("key_hash", Text, nullable=False),
    Column("expires_us", BigInteger, nullable=False),
)

provider_resources = Table(
    "provider_resources",
    metadata,
    Column("id_hash", Text, primary_key=True),
    Column("tenant_id", Text, primary_key=True),
    Column("account", Text),
    Column("model", Text, nullable=False),
    Column("updated_us", BigInteger, nullable=False),
    Column("encrypted_content", LargeBinary),
    Column("trace_id", Text),  # of the call that produced `encrypted_content`
    Index("provider_resources_by_age", "updated_us"),
    Index("provider_resources_by_trace", "trace_id", sqlite_where=text("trace_id IS NOT NULL")),
)


def enable_postgresql_partial_indexes() -> None:
    """Copy each index's `sqlite_where` to `postgresql_where`.

    Declaring `postgresql_where` above would import that dialect, which costs a gateway on SQLite 3 MB.
    """
    for table in metadata.tables.values():
        for index in table.indexes:
            index.dialect_kwargs["postgresql_where"] = index.dialect_kwargs.get("sqlite_where")

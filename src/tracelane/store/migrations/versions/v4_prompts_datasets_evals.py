"""Add prompts, datasets and eval runs."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Float, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "prompt_versions",
        Column("id", Text, primary_key=True),
        Column("tenant_id", Text, nullable=False),
        Column("prompt", Text, nullable=False),
        Column("number", BigInteger, nullable=False),
        Column("content", Text, nullable=False),
        Column("sha256", Text, nullable=False),
        Column("model_pin", Text),
        Column("template_variables", JSON, nullable=False),
        Column("actor", Text, nullable=False),
        Column("created_us", BigInteger, nullable=False),
    )
    op.create_table(
        "prompt_decisions",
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
    )
    op.create_table(
        "prompt_servings",
        Column("tenant_id", Text, primary_key=True),
        Column("prompt", Text, primary_key=True),
        Column("env", Text, primary_key=True),
        Column("version_id", Text, nullable=False),
        Column("decision_id", Text, nullable=False),
        Column("since_us", BigInteger, nullable=False),
    )
    op.create_table(
        "prompt_policies",
        Column("tenant_id", Text, primary_key=True),
        Column("prompt", Text, primary_key=True),
        Column("env", Text, primary_key=True),
        Column("min_threshold", Float),
        Column("max_error_rate", Float, nullable=False),
        Column("dataset_id", Text),
        Column("assertions_sha256", Text),
    )
    op.create_table(
        "datasets",
        Column("id", Text, primary_key=True),
        Column("tenant_id", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("description", Text),
        Column("created_us", BigInteger, nullable=False),
        Column("cases", BigInteger, nullable=False),
        Column("characters", BigInteger, nullable=False),
        Column("edits", BigInteger, nullable=False),
        Column("deleted_us", BigInteger),
    )
    op.create_table(
        "dataset_cases",
        Column("dataset_id", Text, primary_key=True),
        Column("task_id", Text, primary_key=True),
        Column("added_in", BigInteger, primary_key=True),
        Column("removed_in", BigInteger),
        Column("id", Text, nullable=False),
        Column("position", BigInteger, nullable=False),
        Column("task", Text, nullable=False),
    )
    op.create_table(
        "dataset_snapshots",
        Column("id", Text, primary_key=True),
        Column("dataset_id", Text, nullable=False),
        Column("number", BigInteger, nullable=False),
        Column("sha256", Text, nullable=False),
        Column("cases", BigInteger, nullable=False),
        Column("edits", BigInteger, nullable=False),
        Column("created_us", BigInteger, nullable=False),
    )
    op.create_table(
        "eval_runs",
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
        Column("assertions", JSON, nullable=False),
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
        Column("reasons", JSON, nullable=False),
        Column("comparison", JSON),
        Column("replica_id", Text),
    )
    op.create_table(
        "eval_results",
        Column("run_id", Text, primary_key=True),
        Column("position", BigInteger, primary_key=True),
        Column("task_id", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("score", Float),
        Column("result", Text, nullable=False),
    )
    op.create_index("versions_in_order", "prompt_versions", ["tenant_id", "prompt", "number"], unique=True)
    op.create_index("decisions_in_order", "prompt_decisions", ["tenant_id", "prompt", "number"], unique=True)
    op.create_index("datasets_by_name", "datasets", ["tenant_id", "name"])
    op.create_index("cases_in_order", "dataset_cases", ["dataset_id", "position"])
    op.create_index("snapshots_in_order", "dataset_snapshots", ["dataset_id", "number"], unique=True)
    op.create_index("snapshots_by_hash", "dataset_snapshots", ["sha256"])
    op.create_index("runs_by_time", "eval_runs", ["tenant_id", "started_us"])
    op.create_index("runs_by_version", "eval_runs", ["version_id"])
    op.create_index("runs_by_status", "eval_runs", ["status"])

"""Add key, token and prompt columns to spans, and add the usage totals of model calls."""

from collections import Counter, defaultdict
from math import log2

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text, text

revision = "3"
down_revision = "2"

_USAGE_KEY_COLUMNS = ("tenant_id", "call_source", "start_s", "model", "key_id", "latency_bin")


def upgrade() -> None:
    op.add_column("spans", Column("key_id", Text))
    op.add_column("spans", Column("call_source", Text))
    op.add_column("spans", Column("input_tokens", BigInteger))
    op.add_column("spans", Column("output_tokens", BigInteger))
    op.add_column("spans", Column("prompt", Text))
    op.add_column("spans", Column("prompt_version", Text))
    op.drop_index("spans_by_model")
    op.drop_index("spans_failed")
    _create_partial_index("spans_by_model", ["tenant_id", "model", "start_us", "service"], "model IS NOT NULL")
    _create_partial_index(
        "spans_by_prompt", ["tenant_id", "prompt", "start_us", "prompt_version"], "prompt IS NOT NULL"
    )
    _create_partial_index("spans_failed", ["tenant_id", "status_code", "start_us"], "status_code = 2")
    usage_totals = op.create_table(
        "usage_totals",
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
    _backfill_model_calls()
    op.bulk_insert(usage_totals, _compute_usage_totals())


def _create_partial_index(name: str, columns: list[str], condition: str) -> None:
    op.create_index(name, "spans", columns, sqlite_where=text(condition), postgresql_where=text(condition))


def _backfill_model_calls() -> None:
    """Fill the new columns of the spans that are model calls.

    At this revision only SQLite stores spans, and `details` is NULL exactly for the spans that the gateway recorded.
    """
    key_id = _build_attribute_sql("tracelane.key_id")
    input_tokens = _build_attribute_sql("gen_ai.usage.input_tokens", "llm.token_count.prompt")
    output_tokens = _build_attribute_sql("gen_ai.usage.output_tokens", "llm.token_count.completion")
    operation = _build_attribute_sql("openinference.span.kind", "gen_ai.operation.name")
    op.execute(f"""
        UPDATE spans SET
            key_id = iif(details IS NULL, {key_id}, NULL),
            call_source = iif(details IS NULL, 'gateway', 'otlp'),
            input_tokens = CAST({input_tokens} AS INTEGER),
            output_tokens = CAST({output_tokens} AS INTEGER)
        WHERE details IS NULL OR model IS NOT NULL
            AND coalesce({operation}, 'chat') IN ('LLM', 'chat', 'text_completion', 'generate_content')
    """)


def _build_attribute_sql(*names: str) -> str:
    """Return an SQL expression for the first non-null span attribute among `names`."""
    lookups = ",".join(f"""json_extract(attributes, '$."{name}"')""" for name in names)
    return f"coalesce({lookups}, NULL)"


def _compute_usage_totals() -> list[dict[str, object]]:
    totals: dict[tuple[object, ...], Counter[str]] = defaultdict(Counter)
    for call in op.get_bind().execute(text("SELECT * FROM spans WHERE call_source IS NOT NULL")):
        minute_start_s = call.start_us // 60_000_000 * 60
        latency_bin = int(log2(call.duration_us or 1) * 4)
        key = (call.tenant_id, call.call_source, minute_start_s, call.model or "", call.key_id or "", latency_bin)
        totals[key].update(
            calls=1,
            errors=int(call.status_code == 2),
            input_tokens=call.input_tokens or 0,
            output_tokens=call.output_tokens or 0,
            nano_usd=round((call.cost_usd or 0) * 1e9),
            priced_calls=int(call.cost_usd is not None),
        )
    return [{**dict(zip(_USAGE_KEY_COLUMNS, key, strict=True)), **amounts} for key, amounts in totals.items()]

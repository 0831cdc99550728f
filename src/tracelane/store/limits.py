"""The state behind rate limits and budgets: admission counts, monthly spend and reservations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, Text, bindparam, delete, func, select

from tracelane.store.bulk import build_increment_clause, insert_many, split_into_batches
from tracelane.store.schema import admissions, reservations, spend

# These statements run for every request, so they are built once.
_KEY_IDS = bindparam("key_ids", type_=Text(), expanding=True)
_SELECT_ADMISSIONS = select(admissions).where(
    admissions.c.key_id.in_(_KEY_IDS), admissions.c.at_s >= bindparam("since_s")
)
_SELECT_SPENT = select(spend.c.key_id, spend.c.nano_usd).where(
    spend.c.key_id.in_(_KEY_IDS), spend.c.month == bindparam("month")
)
_SELECT_RESERVED = (
    select(reservations.c.key_id, func.sum(reservations.c.nano_usd))
    .where(reservations.c.key_id.in_(_KEY_IDS))
    .group_by(reservations.c.key_id)
)
_DELETE_RESERVATIONS = delete(reservations).where(reservations.c.id.in_(bindparam("ids", expanding=True)))


class Charge(NamedTuple):
    key_id: str
    month: str
    nano_usd: int


def get_admission_counts(connection: Connection, key_ids: list[str], since_s: int) -> dict[str, Counter[int]]:
    """Return each key's admitted request count per second, from the Unix time `since_s` on."""
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    if not key_ids:
        return counts
    rows = connection.execute(_SELECT_ADMISSIONS, {"key_ids": key_ids, "since_s": since_s}).all()
    for key_id, timestamp_s, request_count in rows:
        counts[key_id][timestamp_s] = request_count
    return counts


def add_admission_counts(connection: Connection, timestamp_s: int, counts_by_key: Counter[str]) -> None:
    rows = [(key_id, timestamp_s, request_count) for key_id, request_count in counts_by_key.items()]
    insert_many(connection, admissions, rows, build_increment_clause(admissions))


def delete_admission_counts(connection: Connection, before_s: int) -> None:
    connection.execute(delete(admissions).where(admissions.c.at_s < before_s))


def get_monthly_spend(connection: Connection, month: str) -> dict[str, int]:
    """Return the nano-USD spent in `month`, by key id."""
    return {row.key_id: row.nano_usd for row in connection.execute(select(spend).where(spend.c.month == month))}


def get_spent_and_reserved(connection: Connection, key_ids: list[str], month: str) -> tuple[Counter[str], Counter[str]]:
    """Return the nano-USD spent in `month` and the nano-USD currently reserved, both by key id."""
    if not key_ids:
        return Counter(), Counter()
    spent_rows = connection.execute(_SELECT_SPENT, {"key_ids": key_ids, "month": month}).all()
    reserved_rows = connection.execute(_SELECT_RESERVED, {"key_ids": key_ids}).all()
    spent_nano_usd = Counter({key_id: int(amount) for key_id, amount in spent_rows})
    reserved_nano_usd = Counter({key_id: int(amount) for key_id, amount in reserved_rows})
    return spent_nano_usd, reserved_nano_usd


def add_charges(connection: Connection, charges: Iterable[Charge]) -> None:
    totals: Counter[tuple[str, str]] = Counter()
    for charge in charges:
        totals[charge.key_id, charge.month] += charge.nano_usd
    rows = [(key_id, month, nano_usd) for (key_id, month), nano_usd in totals.items()]
    insert_many(connection, spend, rows, build_increment_clause(spend))


def insert_reservations(connection: Connection, rows: Sequence[tuple[str, str, str, int]]) -> None:
    """Insert `rows` of (reservation id, key id, replica id, nano-USD)."""
    insert_many(connection, reservations, rows)


def delete_reservations(connection: Connection, reservation_ids: Sequence[str]) -> None:
    for batch in split_into_batches(reservation_ids):
        connection.execute(_DELETE_RESERVATIONS, {"ids": batch})

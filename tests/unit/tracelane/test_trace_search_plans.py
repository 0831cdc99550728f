"""The indexes that SQLite uses for a search of traces."""

import pytest
from sqlalchemy import create_engine, event

from tracelane.store.schema import metadata
from tracelane.store.trace_search import TraceFilter, search_traces

STORED_IDS = ("ana", "pseudonym_1")


@pytest.mark.parametrize("other_filters", [{}, {"since_us": 1}, {"model": "m", "since_us": 1, "until_us": 9}])
@pytest.mark.parametrize("cursor", [None, (5, "f" * 32)])
@pytest.mark.parametrize("label", ["session", "user"])
def test_search_by_id_with_two_stored_forms_uses_its_index(label, cursor, other_filters):
    engine = create_engine("sqlite://")
    metadata.create_all(engine)
    plans = []

    @event.listens_for(engine, "before_cursor_execute")
    def record_plan(_connection, driver_cursor, statement, parameters, *_):
        if f"spans.{label}_id IN" in statement:
            plans.append(str(driver_cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters).fetchall()))

    with engine.connect() as connection:
        search_traces(connection, "tenant", TraceFilter(**{f"{label}_ids": STORED_IDS}, **other_filters), 50, cursor)
    engine.dispose()

    assert {f"spans_by_{label}" in plan for plan in plans} == {True}

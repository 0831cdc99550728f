"""Generic queries on a table whose rows map to a dataclass."""

import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Select, Table, func, select


class Repository[Model]:
    """Reads and writes the rows of `table` as instances of `model_class`, whose fields match the columns in order.

    In every method, `filters` maps column names to the values that they must equal.
    """

    def __init__(self, table: Table, model_class: Callable[..., Model]) -> None:
        self.table = table
        self.model_class = model_class

    def find_one(self, connection: Connection, **filters: object) -> Model | None:
        records = self.fetch_all(connection, self.build_query(**filters).limit(1))
        return records[0] if records else None

    def list_descending(
        self, connection: Connection, order_by: str, limit: int | None = None, /, **filters: object
    ) -> list[Model]:
        """Return up to `limit` records, in descending order of the column `order_by`."""
        query = self.build_query(**filters).order_by(self.table.c[order_by].desc()).limit(limit)
        return self.fetch_all(connection, query)

    def get_next_number(self, connection: Connection, column: str, **filters: object) -> int:
        """Return the maximum of `column` plus 1, or 1 if no row matches."""
        max_number = connection.scalar(select(func.max(self.table.c[column])).filter_by(**filters))
        return (max_number or 0) + 1

    def insert(self, connection: Connection, record: Model) -> None:
        connection.execute(self.table.insert(), vars(record))

    def upsert(self, connection: Connection, record: Model) -> None:
        """Insert `record`, replacing any row with the same primary key."""
        primary_key = {column.name: getattr(record, column.name) for column in self.table.primary_key}
        self.delete(connection, **primary_key)
        self.insert(connection, record)

    def update(self, connection: Connection, values: dict[str, object], **filters: object) -> None:
        connection.execute(self.table.update().filter_by(**filters).values(values))

    def delete(self, connection: Connection, **filters: object) -> None:
        connection.execute(self.table.delete().filter_by(**filters))

    def build_query(self, **filters: object) -> Select[Any]:
        return select(self.table).filter_by(**filters)

    def fetch_all(self, connection: Connection, query: Select[Any]) -> list[Model]:
        return [self.model_class(*row) for row in connection.execute(query).all()]


def get_time_us() -> int:
    """Return the current time in microseconds since the Unix epoch."""
    return time.time_ns() // 1000

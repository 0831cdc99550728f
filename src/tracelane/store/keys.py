"""Tenants, API keys, console sessions and gateway settings."""

from dataclasses import asdict, dataclass
from typing import Literal
from uuid import uuid4

from sqlalchemy import Connection, delete, func, insert, select, update

from tracelane.store.bulk import insert_many
from tracelane.store.repository import Repository, get_time_us
from tracelane.store.schema import api_keys, console_sessions, settings, tenants


@dataclass(slots=True)
class ApiKey:
    id: str
    tenant_id: str
    name: str
    prefix: str
    key_hash: str
    scopes: str
    """Scope names, separated by spaces."""
    created_us: int
    expires_us: int | None = None
    revoked_us: int | None = None
    rate_limit_rpm: int | None = None
    budget_usd_monthly: float | None = None

    @property
    def state(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked_us is not None:
            return "revoked"
        if self.expires_us is not None and self.expires_us <= get_time_us():
            return "expired"
        return "active"


@dataclass
class ConsoleSession:
    token_hash: str
    key_hash: str
    expires_us: int


session_repository = Repository(console_sessions, ConsoleSession)


def load_keys_if_changed(
    connection: Connection, cached_counts: tuple[int, int]
) -> tuple[tuple[int, int], list[ApiKey], dict[str, str]]:
    """Return the counts of created and revoked keys, all keys, and the tenant names by id.

    If the counts equal `cached_counts`, nothing has changed, and the keys and names are returned empty.
    """
    created_count, revoked_count = connection.execute(select(func.count(), func.count(api_keys.c.revoked_us))).one()
    counts = (created_count, revoked_count)
    if counts == cached_counts:
        return counts, [], {}
    rows = connection.execute(select(api_keys).order_by(api_keys.c.created_us)).all()
    return counts, [ApiKey(*row) for row in rows], get_tenant_names(connection)


def insert_key(connection: Connection, key: ApiKey) -> None:
    connection.execute(insert(api_keys).values(asdict(key)))


def revoke_key(connection: Connection, key_id: str, revoked_us: int) -> bool:
    """Revoke the key `key_id`. Return False if it was already revoked."""
    statement = update(api_keys).filter_by(id=key_id, revoked_us=None).values(revoked_us=revoked_us)
    return bool(connection.execute(statement).rowcount)


def get_tenant_names(connection: Connection) -> dict[str, str]:
    """Return the tenant names by tenant id."""
    return {row.id: row.name for row in connection.execute(select(tenants))}


def ensure_tenant(connection: Connection, name: str) -> str:
    """Return the id of the tenant `name`, creating the tenant if it does not exist."""
    insert_many(connection, tenants, [(str(uuid4()), name)], "ON CONFLICT DO NOTHING")
    return str(connection.scalar(select(tenants.c.id).where(tenants.c.name == name)))


def delete_expired_sessions(connection: Connection, now_us: int) -> None:
    connection.execute(delete(console_sessions).where(console_sessions.c.expires_us <= now_us))


def get_setting(connection: Connection, name: str) -> str | None:
    value: str | None = connection.scalar(select(settings.c.value).where(settings.c.name == name))
    return value


def set_setting(connection: Connection, name: str, value: str) -> None:
    insert_many(connection, settings, [(name, value)], "ON CONFLICT (name) DO UPDATE SET value = excluded.value")

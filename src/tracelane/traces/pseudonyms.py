"""Keyed pseudonyms, which are stored in place of user and session ids that must not be stored verbatim."""

import hmac
import secrets

from sqlalchemy import Connection

from tracelane.store.bulk import insert_many
from tracelane.store.keys import get_setting
from tracelane.store.schema import settings

_KEY_SETTING = "pseudonym_key"
_PSEUDONYM_BYTES = 16


def ensure_pseudonym_key(connection: Connection) -> str:
    """Return the store's key, creating it if there is none. It never changes, or erasure would miss older spans."""
    insert_many(connection, settings, [(_KEY_SETTING, secrets.token_hex(32))], "ON CONFLICT DO NOTHING")
    return str(get_setting(connection, _KEY_SETTING))


def compute_pseudonym(key: str, tenant_id: str, raw_id: str) -> str:
    message = f"{tenant_id}\0{raw_id}".encode(errors="replace")
    return f"pseudonym_{hmac.digest(key.encode(), message, 'sha256')[:_PSEUDONYM_BYTES].hex()}"


def list_stored_ids(connection: Connection, tenant_id: str, raw_id: str) -> list[str]:
    """Return each value that the user or session id `raw_id` can have in a column, under any past or present config."""
    key = get_setting(connection, _KEY_SETTING)
    return [raw_id, compute_pseudonym(key, tenant_id, raw_id)] if key else [raw_id]

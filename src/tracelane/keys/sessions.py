"""Console sessions. A session has the scopes of the key that created it, and is valid only while that key is."""

import secrets

from sqlalchemy import Connection

from tracelane.store.keys import ApiKey, ConsoleSession, delete_expired_sessions, session_repository
from tracelane.store.repository import get_time_us
from tracelens.core.record import compute_sha256

SESSION_TTL_SECONDS = 12 * 3600


def create_session(connection: Connection, api_key: ApiKey) -> str:
    """Return the new session's token. Only its hash is stored."""
    token = secrets.token_urlsafe(32)
    now_us = get_time_us()
    delete_expired_sessions(connection, now_us)
    expires_us = now_us + SESSION_TTL_SECONDS * 10**6
    session_repository.insert(connection, ConsoleSession(compute_sha256(token), api_key.key_hash, expires_us))
    return token


def find_key_hash(connection: Connection, token: str) -> str | None:
    """Return the hash of the key that created the session `token`, or None if the session is unknown or expired."""
    session = session_repository.find_one(connection, token_hash=compute_sha256(token))
    return session.key_hash if session and session.expires_us > get_time_us() else None


def delete_session(connection: Connection, token: str) -> None:
    session_repository.delete(connection, token_hash=compute_sha256(token))


def compute_csrf_token(token: str) -> str:
    """Return the value that proves that a form came from a page of the session `token`."""
    return compute_sha256(f"form {token}")

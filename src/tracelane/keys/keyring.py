"""Creates, authenticates and revokes gateway API keys. Only their hashes are stored."""

import asyncio
import hashlib
import secrets
import string
import time
from datetime import UTC, datetime
from math import inf
from typing import Literal, Self, get_args
from uuid import uuid4

from pydantic import ConfigDict, Field
from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.store import keys as key_store
from tracelane.store.database import Database
from tracelane.store.keys import ApiKey
from tracelane.store.ledger import append_event
from tracelane.store.repository import get_time_us
from tracelane.store.writer import StoreWriter
from tracelens.core.record import Record
from tracelens.support.redaction import register_probable_secret

KeyScope = Literal["chat", "read", "ingest", "admin", "prompt"]

DEFAULT_TENANT = "default"
MASTER_KEY_ID = "master"

_MASTER_KEY_HASH_SETTING = "master_key_hash"
_SECRET_PREFIX = "tlane_"
_SECRET_ALPHABET = string.ascii_letters + string.digits
_SECRET_RANDOM_LENGTH = 43  # 256 bits
_DISPLAYED_PREFIX_LENGTH = len(_SECRET_PREFIX) + 6
_EXPIRY_YEAR_LIMIT = 2200
_LEASE_SECONDS = 0.5


class CreateKeyRequest(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    scope: list[KeyScope] = Field(min_length=1)
    tenant: str = Field(default=DEFAULT_TENANT, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")
    expires_at: datetime | None = None
    rate_limit_rpm: int | None = Field(default=None, ge=1, le=1_000_000)
    budget_usd_monthly: float | None = Field(default=None, ge=0, le=10**9)


class Keyring:
    """An in-memory cache of all keys.

    If replicas share the store, the cache is valid only for a lease, and a change to a key returns only after
    every earlier lease has expired.
    """

    def __init__(self, database: Database, writer: StoreWriter, master_key: ApiKey) -> None:
        self.tenant_names: dict[str, str] = {}
        """Keyed by tenant id."""
        self._database = database
        self._writer = writer
        self._master_key = master_key
        self._keys_by_hash: dict[str, ApiKey] = {}
        self._version = (-1, -1)
        self._lease_seconds = _LEASE_SECONDS if database.is_shared else inf
        self._lease_expires_at = 0.0
        self._renewal_task: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, database: Database, writer: StoreWriter, master_secret: str | None) -> tuple[Self, str | None]:
        """Return the loaded keyring, and the master key's secret if this call generated it."""
        register_probable_secret(master_secret or "")
        master_key, generated_secret = await writer.run_transaction(_initialize_master_key, master_secret)
        keyring = cls(database, writer, master_key)
        await keyring._load_keys()
        return keyring, generated_secret

    @property
    def is_stale(self) -> bool:
        return time.monotonic() >= self._lease_expires_at

    async def refresh(self) -> None:
        """Renew an expired lease. Call this when a request arrives, before authenticating it."""
        arrived_at = time.monotonic()
        while self._lease_expires_at <= arrived_at:
            if self._renewal_task is None or self._renewal_task.done():
                self._renewal_task = asyncio.create_task(self._load_keys())
            await asyncio.shield(self._renewal_task)

    def authenticate(self, secret: str, scope: KeyScope | None) -> ApiKey:
        """Return the active key with `secret`. Raise `invalid_api_key`, or `insufficient_scope` if it lacks `scope`."""
        return require_scope(self.get_active_key(_hash_secret(secret) if secret else None), scope)

    def get_active_key(self, key_hash: str | None) -> ApiKey:
        """Return the key with `key_hash`. Raise `invalid_api_key` if it is unknown, expired or revoked."""
        api_key = self._keys_by_hash.get(key_hash or "")
        if api_key and api_key.state == "active":
            return api_key
        if api_key:
            reason = f"This key is {api_key.state}"
        elif key_hash:
            reason = "This key is unknown"
        else:
            reason = "No key was sent"
        raise GatewayError("invalid_api_key", f"{reason}. Send a gateway key as `Authorization: Bearer`.")

    def list_keys(self) -> list[ApiKey]:
        """Return all keys except the master key, in any state."""
        return [api_key for api_key in self._keys_by_hash.values() if api_key.id != MASTER_KEY_ID]

    def get_key_names(self, tenant_id: str) -> dict[str, str]:
        """Return the names of a tenant's keys, by key id."""
        return {api_key.id: api_key.name for api_key in self.list_keys() if api_key.tenant_id == tenant_id}

    def get_key(self, key_id: str) -> ApiKey:
        for api_key in self.list_keys():
            if api_key.id == key_id:
                return api_key
        raise GatewayError("key_not_found", f"No key has the id {key_id!r}. `tlane key list` shows them.")

    async def create_key(self, request: CreateKeyRequest) -> tuple[ApiKey, str]:
        """Return the new key and its secret."""
        secret = _generate_secret()
        api_key = await self._writer.run_transaction(_insert_key, request, secret)
        await self._wait_for_propagation()
        return api_key, secret

    async def revoke_key(self, key_id: str) -> None:
        await self._writer.run_transaction(_revoke_key, self.get_key(key_id))
        await self._wait_for_propagation()

    async def _wait_for_propagation(self) -> None:
        if self._database.is_shared:
            await asyncio.sleep(_LEASE_SECONDS)
        else:
            await self._load_keys()

    async def _load_keys(self) -> None:
        started_at = time.monotonic()
        version, keys, tenant_names = await self._database.read(key_store.load_keys_if_changed, self._version)
        if version > self._version:  # a slow load can finish after a later one
            self._version = version
            self.tenant_names = tenant_names
            self._keys_by_hash = {api_key.key_hash: api_key for api_key in (self._master_key, *keys)}
        self._lease_expires_at = started_at + self._lease_seconds


def require_scope(api_key: ApiKey, scope: KeyScope | None) -> ApiKey:
    """Return `api_key`. Raise `insufficient_scope` if `scope` is not None and the key lacks it."""
    if scope and scope not in api_key.scopes:
        details = {"type": "insufficient_scope", "required_scope": scope}
        raise GatewayError("insufficient_scope", f"This key lacks the scope {scope!r}.", details=details)
    return api_key


def _initialize_master_key(connection: Connection, configured_secret: str | None) -> tuple[ApiKey, str | None]:
    """Return the master key, and its secret if none was configured or stored, so that one was generated."""
    stored_hash = key_store.get_setting(connection, _MASTER_KEY_HASH_SETTING)
    generated_secret = None
    if configured_secret:
        key_hash = _hash_secret(configured_secret)
    elif stored_hash:
        key_hash = stored_hash
    else:
        generated_secret = _generate_secret()
        key_hash = _hash_secret(generated_secret)
        key_store.set_setting(connection, _MASTER_KEY_HASH_SETTING, key_hash)
    master_key = ApiKey(
        id=MASTER_KEY_ID,
        tenant_id=key_store.ensure_tenant(connection, DEFAULT_TENANT),
        name=MASTER_KEY_ID,
        prefix="",
        key_hash=key_hash,
        scopes=" ".join(get_args(KeyScope)),
        created_us=0,
    )
    return master_key, generated_secret


def _insert_key(connection: Connection, request: CreateKeyRequest, secret: str) -> ApiKey:
    expires_us = _validate_expiry(request.expires_at) if request.expires_at else None
    api_key = ApiKey(
        id=str(uuid4()),
        tenant_id=key_store.ensure_tenant(connection, request.tenant),
        name=request.name,
        prefix=secret[:_DISPLAYED_PREFIX_LENGTH],
        key_hash=_hash_secret(secret),
        scopes=" ".join(sorted(set(request.scope))),
        created_us=get_time_us(),
        expires_us=expires_us,
        rate_limit_rpm=request.rate_limit_rpm,
        budget_usd_monthly=request.budget_usd_monthly,
    )
    key_store.insert_key(connection, api_key)
    payload = request.model_dump(mode="json", exclude={"tenant"}) | {"key_id": api_key.id}
    append_event(connection, api_key.tenant_id, MASTER_KEY_ID, "key.created", payload)
    return api_key


def _validate_expiry(expires_at: datetime) -> int:
    """Return `expires_at` in microseconds since the epoch. A time without a zone is in UTC."""
    expires_at = expires_at.replace(tzinfo=expires_at.tzinfo or UTC)
    if expires_at.year >= _EXPIRY_YEAR_LIMIT or expires_at <= datetime.now(UTC):
        message = f"expires_at must be in the future, and before {_EXPIRY_YEAR_LIMIT}; got {expires_at.isoformat()}."
        raise GatewayError("invalid_request", message)
    return round(expires_at.timestamp() * 1e6)


def _revoke_key(connection: Connection, api_key: ApiKey) -> None:
    if key_store.revoke_key(connection, api_key.id, get_time_us()):
        append_event(connection, api_key.tenant_id, MASTER_KEY_ID, "key.revoked", {"key_id": api_key.id})


def _generate_secret() -> str:
    return _SECRET_PREFIX + "".join(secrets.choice(_SECRET_ALPHABET) for _ in range(_SECRET_RANDOM_LENGTH))


def _hash_secret(secret: str) -> str:
    # A secret has 256 random bits, so a slow password hash would add no security.
    return hashlib.sha256(secret.encode()).hexdigest()

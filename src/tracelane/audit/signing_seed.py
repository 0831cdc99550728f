"""The secret seed from which all signing keys are derived. The database stores only its fingerprint."""

import hashlib
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.ledger.chain import LedgerEvent
from tracelane.store.database import Database
from tracelane.store.keys import get_setting, get_tenant_names, set_setting
from tracelane.store.ledger import append_events
from tracelane.store.sqlite import prepare_data_directory
from tracelane.store.writer import StoreWriter
from tracelens.support.errors import InputError
from tracelens.support.files import open_atomic, read_text

if TYPE_CHECKING:
    from tracelane.audit.tenant_signer import TenantSigner

SEED_ENV_VAR = "TRACELANE_SIGNING_SEED"

_SEED_FILE_NAME = "signing-seed"
_FINGERPRINT_SETTING = "signing_seed_fingerprint"
_MIN_SEED_LENGTH = 32


@dataclass(frozen=True)
class SigningConfig:
    data_directory: Path
    seed: str | None = field(default=None, repr=False)
    """The value of `SEED_ENV_VAR`, which takes priority over the seed file."""
    abandoned_seed_fingerprint: str | None = None
    """The value of `--abandon-seed`, which permits replacing the seed that has this fingerprint."""
    rekor_url: str | None = None


class SigningSeed:
    """`source` is the file or environment variable that `secret` came from, for error messages."""

    def __init__(self, secret: str, source: Path | str) -> None:
        if len(secret) < _MIN_SEED_LENGTH:
            raise InputError(
                f"{source} needs at least {_MIN_SEED_LENGTH} random characters, as from `openssl rand -hex 32`."
            )
        self._secret = secret.encode()
        self._signers: dict[str, TenantSigner] = {}
        self.source = source
        self.fingerprint = hashlib.sha256(b"traceward-seed-fingerprint\0" + self._secret).hexdigest()[:16]

    def get_signer(self, tenant_id: str) -> TenantSigner:
        # Imported on use, so that a gateway with nothing to sign does not load cryptography.
        from tracelane.audit.tenant_signer import TenantSigner

        if tenant_id not in self._signers:
            self._signers[tenant_id] = TenantSigner(self._secret, tenant_id)
        return self._signers[tenant_id]


async def load_or_create_seed(database: Database, writer: StoreWriter, config: SigningConfig) -> SigningSeed:
    """Return the configured seed, or a new one for a new ledger.

    Raise `InputError` if the ledger is signed with a different seed that `config` does not abandon.
    """
    seed_path = config.data_directory / _SEED_FILE_NAME
    stored_fingerprint = await database.read(get_setting, _FINGERPRINT_SETTING)
    seed = _load_seed(config.seed, seed_path)
    if seed and seed.fingerprint == stored_fingerprint:
        return seed
    if stored_fingerprint and config.abandoned_seed_fingerprint != stored_fingerprint:
        reason = f"{seed.source} contains a different seed" if seed else f"{seed_path} is missing"
        raise InputError(
            f"This ledger is signed with the seed whose fingerprint is {stored_fingerprint}, but {reason}.\n"
            f"Put that seed in {seed_path} or in {SEED_ENV_VAR}, which takes priority. Any other replica has it.\n"
            "If it is lost, stop all gateways and continue with new keys: "
            f"tlane serve --abandon-seed {stored_fingerprint}"
        )
    if seed is None:
        seed = _generate_seed(seed_path)
    await writer.run_transaction(_activate_seed, seed, stored_fingerprint)
    return seed


def require_active_seed(connection: Connection, seed: SigningSeed) -> None:
    """Raise `GatewayError` if another replica has replaced `seed`."""
    if get_setting(connection, _FINGERPRINT_SETTING) != seed.fingerprint:
        raise GatewayError("seed_abandoned", "This gateway's seed was abandoned. Restart it with the new one.")


def _load_seed(env_value: str | None, seed_path: Path) -> SigningSeed | None:
    if env_value:
        return SigningSeed(env_value, SEED_ENV_VAR)
    if seed_path.exists():
        return SigningSeed(read_text(seed_path).strip(), seed_path)
    return None


def _generate_seed(seed_path: Path) -> SigningSeed:
    prepare_data_directory(seed_path.parent)
    secret = secrets.token_hex(32)
    with open_atomic(seed_path) as file:
        Path(file.name).chmod(0o600)
        file.write(f"{secret}\n".encode())
    return SigningSeed(secret, seed_path)


def _activate_seed(connection: Connection, seed: SigningSeed, previous_fingerprint: str | None) -> None:
    """Compare and swap the stored fingerprint. If that replaces a seed, record the change in each tenant's ledger."""
    stored_fingerprint = get_setting(connection, _FINGERPRINT_SETTING)
    if stored_fingerprint not in (previous_fingerprint, seed.fingerprint):
        raise InputError(
            f"Another gateway has just started to sign with a different seed. Set the same {SEED_ENV_VAR} on all."
        )
    set_setting(connection, _FINGERPRINT_SETTING, seed.fingerprint)
    if previous_fingerprint and stored_fingerprint == previous_fingerprint:
        tenant_ids = get_tenant_names(connection).keys()
        events = [_build_key_change_event(seed, tenant_id, previous_fingerprint) for tenant_id in tenant_ids]
        append_events(connection, events)


def _build_key_change_event(seed: SigningSeed, tenant_id: str, abandoned_fingerprint: str) -> LedgerEvent:
    public_key = seed.get_signer(tenant_id).public_key_base64
    payload = {"ed25519_pubkey_b64": public_key, "abandoned_seed": abandoned_fingerprint}
    return LedgerEvent.create(tenant_id, "signing_key.changed", "operator", payload)

"""The per-tenant hash chain of ledger format v2.1, in which each row's hash covers the previous row's hash."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple, Self
from uuid import UUID

import msgspec

from tracelane.ledger.errors import VerificationError
from tracelane.ledger.records import LedgerRow
from tracelens.support.errors import InputError

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode

_HASH_LENGTH_PREFIX = (32).to_bytes(8)
_HASH_PATTERN = re.compile("[0-9a-f]{64}")
_INVALID_HASH = bytes(32)
# At 4 bytes per character, the row still fits in the verifier's maximum line length.
_MAX_PAYLOAD_LENGTH = 250_000


class LedgerEvent(NamedTuple):
    """The content of a ledger row before it is assigned a seq and a hash."""

    tenant_id: str
    event_time: str
    event_type: str
    actor: str
    payload: str

    @classmethod
    def create(cls, tenant_id: str, event_type: str, actor: str, payload: Mapping[str, object]) -> Self:
        """Return an event at the current time. Raise `InputError` if `payload` is too long."""
        event_time = format_event_time(datetime.now(UTC))
        # The row hash does not cover event_time, so the payload repeats it.
        payload_json = canonical_json({**payload, "event_time": event_time})
        if len(payload_json) > _MAX_PAYLOAD_LENGTH:
            raise InputError(
                f"A ledger row's payload can have at most {_MAX_PAYLOAD_LENGTH:,} characters, "
                f"got {len(payload_json):,}. Send shorter text."
            )
        return cls(tenant_id, event_time, event_type, actor, payload_json)


def format_event_time(utc_time: datetime) -> str:
    """Return `utc_time` in RFC 3339 with a fixed width, so that text order equals time order."""
    return utc_time.isoformat(timespec="microseconds").replace("+00:00", "Z")


def compute_genesis_hash(tenant_id: str) -> bytes:
    """Return the previous hash of the tenant's row 0."""
    return sha256(b"tracelane-audit-v2-genesis\0" + UUID(tenant_id).bytes).digest()


def compute_row_hash(event: LedgerEvent | LedgerRow, seq: int, previous_hash: bytes) -> bytes:
    seq_prefix, seq_suffix = _encode_fields_around_seq(event.tenant_id, event.event_type, event.actor)
    payload = event.payload.encode()
    parts = (
        seq_prefix,
        seq.to_bytes(8),
        seq_suffix,
        len(payload).to_bytes(8),
        payload,
        _HASH_LENGTH_PREFIX,
        previous_hash,
    )
    return sha256(b"".join(parts)).digest()


@lru_cache(maxsize=128)
def _encode_fields_around_seq(tenant_id: str, event_type: str, actor: str) -> tuple[bytes, bytes]:
    seq_prefix = b"tracelane-audit-row-v2\0" + _add_length_prefix(UUID(tenant_id).bytes)
    seq_suffix = _add_length_prefix(event_type.encode()) + _add_length_prefix(actor.encode())
    return seq_prefix, seq_suffix


def _add_length_prefix(field: bytes) -> bytes:
    return len(field).to_bytes(8) + field


def decode_hash(hash_hex: str) -> bytes:
    """Decode 64 lowercase hex digits. For any other text, return a value that equals no real hash."""
    return bytes.fromhex(hash_hex) if _HASH_PATTERN.fullmatch(hash_hex) else _INVALID_HASH


class ChainVerifier:
    """Verifies consecutive rows of one chain, and passes each error to `on_error`."""

    def __init__(self, next_seq: int, previous_hash: bytes, on_error: Callable[[VerificationError], None]) -> None:
        self._next_seq = next_seq
        self._previous_hash = previous_hash
        self._on_error = on_error
        self.unhashed_time_count = 0

    def verify_rows(self, rows: Sequence[LedgerRow]) -> list[bytes]:
        """Verify the next `rows` of the chain, and return their stored hashes.

        After an invalid row, verification continues from that row's stored hash, so one edit causes one error.
        """
        expected_seq = self._next_seq
        previous_hash = self._previous_hash
        previous_hex = previous_hash.hex()
        hashes = []
        for row in rows:
            self._verify_event_time(row)
            row_hash = compute_row_hash(row, row.seq, previous_hash)
            row_hex = row_hash.hex()
            if row.seq != expected_seq or row.prev_hash != previous_hex or row.row_hash != row_hex:
                self._report_mismatches(row, expected_seq, previous_hex, row_hex)
                row_hash = decode_hash(row.row_hash)
                row_hex = row_hash.hex()
            hashes.append(row_hash)
            expected_seq = row.seq + 1
            previous_hash = row_hash
            previous_hex = row_hex
        self._next_seq = expected_seq
        self._previous_hash = previous_hash
        return hashes

    def _verify_event_time(self, row: LedgerRow) -> None:
        payload_time = _parse_payload_time(row)
        if payload_time is None:
            self.unhashed_time_count += 1
        elif payload_time != row.event_time:
            self._report_error(row, "event_time_mismatch", "event_time is not the time in the hashed payload")

    def _report_mismatches(self, row: LedgerRow, expected_seq: int, previous_hex: str, computed_hex: str) -> None:
        if row.seq != expected_seq:
            self._report_error(row, "seq_out_of_order", f"seq {expected_seq} should come here")
        # The format allows an empty prev_hash in row 0, but this gateway, whose rows have a payload time, writes none.
        is_valid_empty_hash = not row.prev_hash and row.seq == 0 and _parse_payload_time(row) is None
        if row.prev_hash != previous_hex and not is_valid_empty_hash:
            self._report_error(row, "prev_hash_mismatch", f"prev_hash should be {previous_hex}")
        if not _HASH_PATTERN.fullmatch(row.row_hash):
            self._report_error(row, "bad_row_hash_encoding", "row_hash should be 64 hex digits in lower case")
        elif row.row_hash != computed_hex:
            self._report_error(row, "row_hash_mismatch", f"the row hashes to {computed_hex}, and not to its row_hash")

    def _report_error(self, row: LedgerRow, kind: str, detail: str) -> None:
        self._on_error(VerificationError(kind, detail, row.seq))


class _PayloadTime(msgspec.Struct, gc=False):
    event_time: str | None = None


_decode_payload_time = msgspec.json.Decoder(_PayloadTime).decode


def _parse_payload_time(row: LedgerRow) -> str | None:
    """Return the `event_time` in the row's payload, or None: other implementations of the format omit it."""
    try:
        return _decode_payload_time(row.payload).event_time
    except ValueError, RecursionError:
        return None

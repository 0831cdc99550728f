"""The records of a ledger export, and the canonical encodings of their values."""

import re
from base64 import b64decode, b64encode
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

_MAX_INT64 = 2**63 - 1
_DECIMAL_PATTERN = re.compile("0|[1-9][0-9]{0,18}")

Seq = Annotated[int, Meta(ge=0, le=_MAX_INT64)]


class _StrictStruct(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Rejects unknown fields, because no hash or signature would cover them."""


class LedgerRow(_StrictStruct):
    format: Literal["v2.1"]
    tenant_id: str
    seq: Seq
    event_time: str
    event_type: str
    actor: str
    payload: str
    prev_hash: str
    row_hash: str
    rekor_entry_id: str | None = None


class Attestation(_StrictStruct):
    signature: str
    pubkey: str


class InclusionProof(_StrictStruct):
    log_index: str
    tree_size: str
    hashes: list[str]


class SignedNote(_StrictStruct):
    envelope: str


class LogEntry(_StrictStruct):
    log_url: str
    log_index: str
    canonicalized_body: str
    inclusion_proof: InclusionProof
    checkpoint: SignedNote


class Anchor(_StrictStruct):
    """The signature of one batch of rows, whether or not Rekor has an entry for it."""

    type: Literal["anchor"]
    tenant_id: str
    batch_start_seq: Seq
    batch_end_seq: Seq
    merkle_root: str
    anchor_state: Literal["anchored", "unanchored"]
    ed25519: Attestation
    rekor: LogEntry | None = None


class ChainHead(NamedTuple):
    """A row's seq and hash. The hash commits to that row and to every earlier row."""

    seq: int
    row_hash: str

    def __str__(self) -> str:
        return f"{self.seq}:{self.row_hash}"


def encode_base64(data: bytes) -> str:
    return b64encode(data).decode()


def decode_base64(text: str) -> bytes:
    """Decode `text`. Raise `ValueError` unless it is the canonical base64 encoding of its value."""
    data = b64decode(text)
    if encode_base64(data) != text:
        raise ValueError("a value is not in standard, padded base64")
    return data


def parse_decimal(text: str) -> int:
    """Parse `text`. Raise `ValueError` unless it is a non-negative int64 without a sign or leading zeros."""
    if not _DECIMAL_PATTERN.fullmatch(text) or int(text) > _MAX_INT64:
        raise ValueError("a number is not in plain decimal digits")
    return int(text)

"""Verification of an anchor's signatures and of its inclusion in a transparency log."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tracelane.ledger.errors import VerificationError, convert_value_errors
from tracelane.ledger.records import Anchor, LogEntry, decode_base64
from tracelane.ledger.report import VerificationReport
from tracelane.ledger.signatures import (
    build_artifact,
    build_attestation_message,
    is_valid_ecdsa_signature,
    is_valid_ed25519_signature,
    load_p256_key,
)
from tracelane.ledger.transparency import SIGSTORE_LOG_KEYS, HashedRekord, LogCheckpoint


@dataclass(frozen=True)
class TrustPolicy:
    """The public keys that the auditor trusts. No value comes from the export under verification."""

    tenant_keys: Collection[bytes] = ()
    platform_keys: Collection[bytes] = ()
    workspace_key_since_seq: int | None = None
    """The first seq that a platform key must not sign."""
    log_keys: Mapping[str, bytes] = field(default_factory=SIGSTORE_LOG_KEYS.copy)
    """The Ed25519 key of each transparency log, by origin."""


def get_trusted_key(anchor: Anchor, trust_policy: TrustPolicy) -> bytes:
    """Return the anchor's public key. Raise `VerificationError` unless `trust_policy` contains it."""
    with convert_value_errors("untrusted_tenant_key"):
        public_key = decode_base64(anchor.ed25519.pubkey)
    if public_key not in trust_policy.tenant_keys and public_key not in trust_policy.platform_keys:
        detail = f"it names the key {anchor.ed25519.pubkey[:44]}, which you did not give"
        raise VerificationError("untrusted_tenant_key", detail)
    return public_key


def verify_anchor_signatures(
    anchor: Anchor, root: bytes, public_key: bytes, trust_policy: TrustPolicy, report: VerificationReport
) -> None:
    """Verify the attestation and any Rekor entry of `anchor`, and count each passed stage in `report`.

    Raise `VerificationError` at the first stage that fails.
    """
    entry = anchor.rekor
    if entry is None:
        _verify_attestation(anchor, root, public_key, spki=b"")
        return
    with convert_value_errors("anchor_body_invalid"):
        rekord = HashedRekord.from_entry(entry, root)
        entry_key = load_p256_key(rekord.spki)
    _verify_attestation(anchor, root, public_key, rekord.spki)
    report.rekor_anchors_seen += 1
    if not is_valid_ecdsa_signature(entry_key, rekord.signature, build_artifact(root)):
        raise VerificationError("entry_signature_invalid", "the signature in the log's entry does not hold")
    report.rekor_anchors_resolved += 1
    _verify_inclusion(entry, trust_policy)
    report.anchors_included += 1


def _verify_attestation(anchor: Anchor, root: bytes, public_key: bytes, spki: bytes) -> None:
    with convert_value_errors("attestation_invalid"):
        signature = decode_base64(anchor.ed25519.signature)
        message = build_attestation_message(root, anchor.rekor, spki)
    if not is_valid_ed25519_signature(public_key, signature, message):
        raise VerificationError("attestation_invalid", "the Ed25519 signature does not hold")


def _verify_inclusion(entry: LogEntry, trust_policy: TrustPolicy) -> None:
    with convert_value_errors("inclusion_proof_invalid"):
        checkpoint = LogCheckpoint.parse(entry.checkpoint.envelope)
        checkpoint.verify_inclusion(entry)
        checkpoint.verify_signature(trust_policy.log_keys)

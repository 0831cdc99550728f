"""The messages that a batch's ECDSA and Ed25519 keys sign, and the verification of those signatures."""

from hashlib import sha256

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256

from tracelane.ledger.records import LogEntry, parse_decimal

ECDSA_SHA256 = ec.ECDSA(SHA256())


def build_artifact(root: bytes) -> bytes:
    """Return the message that the ECDSA key signs. Rekor receives only its hash."""
    return b"tracelane-anchor-ecdsa-v1\0" + root


def build_attestation_message(root: bytes, entry: LogEntry | None, spki: bytes) -> bytes:
    """Return the message that the Ed25519 key signs. It commits to `entry`, which prevents stripping or swapping it."""
    commitment = b"\0"
    if entry:
        log_index = parse_decimal(entry.log_index).to_bytes(8)
        commitment = b"\1" + sha256(spki).digest() + sha256(entry.log_url.encode()).digest() + log_index
    return b"tracelane-audit-ed25519-v1\0" + root + commitment


def is_valid_ed25519_signature(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def load_p256_key(spki: bytes) -> ec.EllipticCurvePublicKey:
    """Load a DER SubjectPublicKeyInfo. Raise `ValueError` unless it is a P-256 key."""
    # This import is slow, and only Rekor entries need it.
    from cryptography.hazmat.primitives.serialization import load_der_public_key

    try:
        public_key = load_der_public_key(spki)
    except UnsupportedAlgorithm:
        public_key = None
    if not (isinstance(public_key, ec.EllipticCurvePublicKey) and isinstance(public_key.curve, ec.SECP256R1)):
        raise ValueError("the entry's key is not a P-256 key")
    return public_key


def is_valid_ecdsa_signature(public_key: ec.EllipticCurvePublicKey, signature: bytes, message: bytes) -> bool:
    try:
        public_key.verify(signature, message, ECDSA_SHA256)
    except InvalidSignature:
        return False
    return True

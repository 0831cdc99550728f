"""A tenant's signing keys: Ed25519 for its batches, and ECDSA P-256 for their Rekor entries."""

from hashlib import sha256
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tracelane.ledger.records import Anchor, Attestation, LogEntry, encode_base64
from tracelane.ledger.signatures import ECDSA_SHA256, build_artifact, build_attestation_message
from tracelane.ledger.transparency import HashedRekord

_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


class TenantSigner:
    def __init__(self, seed: bytes, tenant_id: str) -> None:
        self._tenant_id = tenant_id
        self._ed25519_key = Ed25519PrivateKey.from_private_bytes(_derive_key_material(seed, "ed25519", tenant_id, 32))
        self._ed25519_public_key = self._ed25519_key.public_key().public_bytes_raw()
        # The 16 extra bytes make the modulo bias negligible.
        private_value = int.from_bytes(_derive_key_material(seed, "p256", tenant_id, 48)) % (_P256_ORDER - 1) + 1
        self._ecdsa_key = ec.derive_private_key(private_value, ec.SECP256R1())
        self._ecdsa_spki = self._ecdsa_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self.public_key_base64 = encode_base64(self._ed25519_public_key)

    def get_public_keys(self) -> dict[str, Any]:
        """Return the body of `GET /v1/audit/pubkey`."""
        return {
            "tenant_id": self._tenant_id,
            "ed25519_pubkey_b64": self.public_key_base64,
            "ed25519_fingerprint_sha256": sha256(self._ed25519_public_key).hexdigest(),
            "anchor_ecdsa_spki_b64": encode_base64(self._ecdsa_spki),
            "anchor_ecdsa_fingerprint_sha256": sha256(self._ecdsa_spki).hexdigest(),
            "workspace_key_since_seq": 0,  # this gateway never signs with a platform key
        }

    def build_rekord(self, root: bytes) -> HashedRekord:
        """Sign the Merkle root `root` with the ECDSA key, for submission to Rekor."""
        signature = self._ecdsa_key.sign(build_artifact(root), ECDSA_SHA256)
        return HashedRekord(root, signature, self._ecdsa_spki)

    def build_anchor(self, seqs: range, root: bytes, log_entry: LogEntry | None) -> Anchor:
        """Sign the Merkle root `root` of the rows `seqs`, and any `log_entry`, with the Ed25519 key."""
        signature = self._ed25519_key.sign(build_attestation_message(root, log_entry, self._ecdsa_spki))
        return Anchor(
            type="anchor",
            tenant_id=self._tenant_id,
            batch_start_seq=seqs[0],
            batch_end_seq=seqs[-1],
            merkle_root=root.hex(),
            anchor_state="anchored" if log_entry else "unanchored",
            ed25519=Attestation(encode_base64(signature), self.public_key_base64),
            rekor=log_entry,
        )


def _derive_key_material(seed: bytes, purpose: str, tenant_id: str, byte_count: int) -> bytes:
    info = f"traceward {purpose} {tenant_id}".encode()
    return HKDF(SHA256(), byte_count, salt=None, info=info).derive(seed)

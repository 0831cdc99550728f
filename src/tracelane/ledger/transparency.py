"""Rekor v2 entries and checkpoints (the C2SP specifications tlog-checkpoint and signed-note)."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple, Self

from tracelane.ledger.merkle import compute_root_from_proof
from tracelane.ledger.records import LogEntry, decode_base64, encode_base64, parse_decimal
from tracelane.ledger.signatures import build_artifact, is_valid_ed25519_signature
from tracelens.support.json_reader import parse_strict_json

SIGSTORE_LOG_KEYS = {"log2025-1.rekor.sigstore.dev": decode_base64("t8rlp1knGwjfbcXAYPYAkn0XiLz1x8O4t0YkEhie244=")}

_KEY_DETAILS = "PKIX_ECDSA_P256_SHA_256"
_KEY_ID_BYTES = 4
_ED25519_SIGNATURE_BYTES = 64
_SIGNATURE_LINE_PATTERN = re.compile(r"\N{EM DASH} (?P<key_name>\S+) (?P<signature>\S+)")


class HashedRekord(NamedTuple):
    """The body of a log entry: the ECDSA signature of a batch's Merkle root, and the public key."""

    root: bytes
    signature: bytes
    spki: bytes

    @classmethod
    def from_entry(cls, entry: LogEntry, root: bytes) -> Self:
        """Parse the body of `entry`. Raise `ValueError` unless it is a hashedrekord for `root`."""
        body = parse_strict_json(decode_base64(entry.canonicalized_body), allow_lone_surrogates=False)
        try:
            spec = body["spec"]["hashedRekordV002"]
            signature = spec["signature"]["content"]
            verifier = spec["signature"]["verifier"]
            rekord = cls(root, decode_base64(signature), decode_base64(verifier["publicKey"]["rawBytes"]))
            entry_type = (body["kind"], body["apiVersion"], spec["data"]["algorithm"], verifier["keyDetails"])
            digest = spec["data"]["digest"]
        except LookupError, TypeError:
            raise ValueError("the entry is not a hashedrekord with a public key") from None
        if entry_type != ("hashedrekord", "0.0.2", "SHA2_256", _KEY_DETAILS):
            raise ValueError("the entry is not a hashedrekord 0.0.2 with P-256 and SHA-256")
        if digest != rekord._compute_digest():
            raise ValueError("the entry is for another batch")
        return rekord

    def build_request(self) -> dict[str, Any]:
        """Return the JSON body of the request that adds this entry to the log."""
        verifier = {"publicKey": {"rawBytes": encode_base64(self.spki)}, "keyDetails": _KEY_DETAILS}
        signature = {"content": encode_base64(self.signature), "verifier": verifier}
        return {"hashedRekordRequestV002": {"digest": self._compute_digest(), "signature": signature}}

    def _compute_digest(self) -> str:
        return encode_base64(sha256(build_artifact(self.root)).digest())


class LogCheckpoint(NamedTuple):
    origin: str
    tree_size: int
    root: bytes
    signed_text: bytes
    signatures: list[bytes]
    """The log's signatures, each prefixed by its key id."""

    @classmethod
    def parse(cls, envelope: str) -> Self:
        """Parse the signed note `envelope`. Raise `ValueError` if it is malformed."""
        text, _, signature_block = envelope.partition("\n\n")
        text_lines = text.split("\n")
        *signature_lines, trailing_text = signature_block.split("\n")
        matches = [match for match in map(_SIGNATURE_LINE_PATTERN.fullmatch, signature_lines) if match]
        if len(text_lines) < 3 or not matches or len(matches) < len(signature_lines) or trailing_text:
            raise ValueError("the checkpoint is not a signed note")
        origin, tree_size, root = text_lines[:3]
        # Witnesses may add cosignatures under their own key names.
        log_signatures = [decode_base64(match["signature"]) for match in matches if match["key_name"] == origin]
        expected_length = _KEY_ID_BYTES + _ED25519_SIGNATURE_BYTES
        signatures = [signature for signature in log_signatures if len(signature) == expected_length]
        if not signatures:
            raise ValueError("the checkpoint has no Ed25519 signature in its log's name")
        return cls(origin, parse_decimal(tree_size), decode_base64(root), f"{text}\n".encode(), signatures)

    def verify_inclusion(self, entry: LogEntry) -> None:
        """Raise `ValueError` unless the inclusion proof of `entry` leads to this checkpoint's root."""
        proof = entry.inclusion_proof
        if proof.log_index != entry.log_index or parse_decimal(proof.tree_size) != self.tree_size:
            raise ValueError("the proof is for another entry, or another checkpoint")
        body = decode_base64(entry.canonicalized_body)
        path = [decode_base64(node_hash) for node_hash in proof.hashes]
        if compute_root_from_proof(body, parse_decimal(proof.log_index), self.tree_size, path) != self.root:
            raise ValueError("the proof does not lead to the checkpoint's root")

    def verify_signature(self, log_keys: Mapping[str, bytes]) -> None:
        """Raise `ValueError` unless there is exactly one signature by `log_keys[origin]`, and it is valid."""
        public_key = log_keys.get(self.origin)
        if public_key is None:
            raise ValueError(f"the log {self.origin[:80]!r} is unknown. If you trust it, pass --rekor-log ORIGIN KEY")
        key_id = sha256(self.origin.encode() + b"\n\1" + public_key).digest()[:_KEY_ID_BYTES]
        signatures = [signature.removeprefix(key_id) for signature in self.signatures if signature.startswith(key_id)]
        if len(signatures) != 1 or not is_valid_ed25519_signature(public_key, signatures[0], self.signed_text):
            raise ValueError("the log's key did not sign the checkpoint")

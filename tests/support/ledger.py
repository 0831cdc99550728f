"""A reference implementation of the ledger format, a mock of Rekor v2, and access to a gateway's ledger.

The hashes and signatures here follow the format's specification, and use none of the product's code.
"""

import hashlib
import json
import uuid
from base64 import b64decode, b64encode

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from support.commands import run_in_process
from support.mock_provider import MockProvider

TENANT_ID = "0a000000-0000-0000-0000-00000000000b"


def compute_sha256(data):
    return hashlib.sha256(data).digest()


def encode_base64(data):
    return b64encode(data).decode()


def encode_compact_json(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def compute_genesis_hash(tenant_id):
    return compute_sha256(b"tracelane-audit-v2-genesis\0" + uuid.UUID(tenant_id).bytes)


def compute_row_hash(row, previous_hash):
    def prefix_length(field):
        return len(field).to_bytes(8) + field

    preimage = b"tracelane-audit-row-v2\0" + prefix_length(uuid.UUID(row["tenant_id"]).bytes) + row["seq"].to_bytes(8)
    for name in ("event_type", "actor", "payload"):
        preimage += prefix_length(row[name].encode())
    return compute_sha256(preimage + prefix_length(previous_hash))


def build_chain(row_count, tenant_id=TENANT_ID, actor="someone", hash_event_time=True):
    rows = []
    previous_hash = compute_genesis_hash(tenant_id)
    for seq in range(row_count):
        event_time = f"2027-01-01T00:00:00.{seq:06}Z"
        payload = {"event_time": event_time, "step": seq} if hash_event_time else {"step": seq}
        row = {
            "format": "v2.1",
            "tenant_id": tenant_id,
            "seq": seq,
            "event_time": event_time,
            "event_type": "step",
            "actor": actor,
            "payload": encode_compact_json(payload),
            "prev_hash": previous_hash.hex(),
        }
        previous_hash = compute_row_hash(row, previous_hash)
        rows.append(row | {"row_hash": previous_hash.hex()})
    return rows


def _split_entries(entries):
    """Split `entries` at the largest power of two that is less than their count."""
    left_count = 2 ** ((len(entries) - 1).bit_length() - 1)
    return entries[:left_count], entries[left_count:]


def compute_tree_hash(entries):
    """Return the Merkle tree hash, by the recursive definition of RFC 6962."""
    if len(entries) == 1:
        return compute_sha256(b"\0" + entries[0])
    left, right = _split_entries(entries)
    return compute_sha256(b"\1" + compute_tree_hash(left) + compute_tree_hash(right))


def compute_audit_path(index, entries):
    if len(entries) == 1:
        return []
    left, right = _split_entries(entries)
    if index < len(left):
        return [*compute_audit_path(index, left), compute_tree_hash(right)]
    return [*compute_audit_path(index - len(left), right), compute_tree_hash(left)]


class SigningKey:
    """An Ed25519 key pair that is derived from `name`."""

    def __init__(self, name):
        self.private_key = Ed25519PrivateKey.from_private_bytes(compute_sha256(name.encode()))
        self.public_key = encode_base64(self.private_key.public_key().public_bytes_raw())

    def build_anchor(self, rows, log=None, ecdsa_message=None):
        """Return the anchor that signs `rows`. With a `log`, add an entry to it and set each `rekor_entry_id`."""
        root = compute_tree_hash([bytes.fromhex(row["row_hash"]) for row in rows])
        commitment = b"\0"
        rekor_fields = {}
        if log:
            entry, spki = log.add_root(root, ecdsa_message)
            url_hash = compute_sha256(entry["log_url"].encode())
            commitment = b"\1" + compute_sha256(spki) + url_hash + int(entry["log_index"]).to_bytes(8)
            rekor_fields = {"rekor": entry}
            for row in rows:
                row["rekor_entry_id"] = entry["log_index"]
        signature = self.private_key.sign(b"tracelane-audit-ed25519-v1\0" + root + commitment)
        return {
            "type": "anchor",
            "tenant_id": rows[0]["tenant_id"],
            "batch_start_seq": rows[0]["seq"],
            "batch_end_seq": rows[-1]["seq"],
            "merkle_root": root.hex(),
            "anchor_state": "anchored" if log else "unanchored",
            "ed25519": {"signature": encode_base64(signature), "pubkey": self.public_key},
            **rekor_fields,
        }


LOG_ORIGIN = "log.example"
_LOG_KEY = SigningKey("the log")
TRUSTED_LOG_FLAGS = ("--rekor-log", LOG_ORIGIN, _LOG_KEY.public_key)


class MockTransparencyLog:
    """A log that starts with `entries`, and appends `trailing_entry_count` unrelated entries after each new one."""

    def __init__(self, entries=(), trailing_entry_count=2):
        self._entries = list(entries)
        self._trailing_entry_count = trailing_entry_count

    def add_entry(self, rekord):
        """Return the response that Rekor v2's client guide specifies for the hashed rekord `rekord`."""
        spec = {"data": {"algorithm": "SHA2_256", "digest": rekord["digest"]}, "signature": rekord["signature"]}
        entry = {"apiVersion": "0.0.2", "kind": "hashedrekord", "spec": {"hashedRekordV002": spec}}
        body = encode_compact_json(entry).encode()
        index = len(self._entries)
        self._entries.append(body)
        self._entries.extend(b"unrelated entry" for _ in range(self._trailing_entry_count))
        proof = {
            "hashes": list(map(encode_base64, compute_audit_path(index, self._entries))),
            "checkpoint": {"envelope": self._sign_checkpoint()},
        }
        response = {"canonicalizedBody": encode_base64(body), "inclusionProof": proof}
        if index:  # protobuf's JSON encoding omits zeros
            response["logIndex"] = str(index)
        return response

    def add_root(self, root, ecdsa_message=None):
        """Add an entry for the Merkle root `root`. Return an anchor's `rekor` field, and the signer's public key.

        `ecdsa_message` replaces the message that the entry's signature covers.
        """
        key = ec.derive_private_key(7, ec.SECP256R1())
        spki = key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        artifact = b"tracelane-anchor-ecdsa-v1\0" + root
        signature = {
            "content": encode_base64(key.sign(ecdsa_message or artifact, ec.ECDSA(SHA256()))),
            "verifier": {"keyDetails": "PKIX_ECDSA_P256_SHA_256", "publicKey": {"rawBytes": encode_base64(spki)}},
        }
        response = self.add_entry({"digest": encode_base64(compute_sha256(artifact)), "signature": signature})
        index = response.get("logIndex", "0")
        proof = response["inclusionProof"]
        entry = {
            "log_url": f"https://{LOG_ORIGIN}",
            "log_index": index,
            "canonicalized_body": response["canonicalizedBody"],
            "inclusion_proof": {"log_index": index, "tree_size": str(len(self._entries)), "hashes": proof["hashes"]},
            "checkpoint": proof["checkpoint"],
        }
        return entry, spki

    def _sign_checkpoint(self):
        note = f"{LOG_ORIGIN}\n{len(self._entries)}\n{encode_base64(compute_tree_hash(self._entries))}\n"
        key_id = compute_sha256(LOG_ORIGIN.encode() + b"\n\1" + b64decode(_LOG_KEY.public_key))[:4]
        signature = encode_base64(key_id + _LOG_KEY.private_key.sign(note.encode()))
        return f"{note}\n\N{EM DASH} {LOG_ORIGIN} {signature}\n"


class MockRekor(MockProvider):
    """Serves a `MockTransparencyLog`. A test can replace `build_response` to delay or corrupt responses."""

    def __init__(self):
        self._log = MockTransparencyLog()
        super().__init__(self._add_entry)

    def build_response(self, body):
        return 201, body

    def _add_entry(self, request):
        assert request.path == "/api/v2/log/entries"
        return self.build_response(self._log.add_entry(request.body["hashedRekordRequestV002"]))


def write_export(path, lines):
    """Write `lines`, each a record or literal text, to `path`. Return `path`."""
    texts = (line if isinstance(line, str) else encode_compact_json(line) for line in lines)
    path.write_text("".join(f"{text}\n" for text in texts), "utf-8")
    return path


def read_export(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_verify(*arguments, expected_exit_code=0):
    """Run `tlane verify`, and return its stdout and stderr."""
    return run_in_process("tlane", "verify", *arguments, expected_exit_code=expected_exit_code).output


def verify_export(path, *flags, expected_verdict="PASS"):
    """Assert the verdict and exit code of `tlane verify`, and return its JSON report."""
    expected_exit_code = 0 if expected_verdict == "PASS" else 1
    report = json.loads(run_verify(path, "--json", *flags, expected_exit_code=expected_exit_code))
    assert report["verdict"] == expected_verdict, report
    return report


def list_errors(report):
    """Return the `(kind, seq)` of each error in a report of `tlane verify`."""
    return [(error["kind"], error["seq"]) for error in report["errors"]]


def get_verified_range(path, *flags):
    """Assert that the export of one tenant passes, and return its first and last seq."""
    [tenant] = verify_export(path, *flags)["tenants"]
    return tenant["first_seq"], tenant["last_seq"]


def run_audit_command(gateway, *arguments, expected_exit_code=0):
    """Run `tlane audit` with the gateway's URL and key as flags, and return its stdout and stderr."""
    flags = ("--gateway", gateway.url, "--token", gateway.key)
    return run_in_process("tlane", "audit", *arguments, *flags, expected_exit_code=expected_exit_code).output


def export_ledger(gateway, *flags):
    """Run `tlane audit export`, and return the path of its output."""
    path = gateway.directory / "ledger.ndjson"
    run_audit_command(gateway, "export", "--output", path, *flags)
    return path


def fetch_key_flag(gateway):
    """Return the flag that makes `tlane verify` trust the current key of the gateway's tenant."""
    return f"--tenant-pubkey={run_audit_command(gateway, 'pubkey').strip()}"


def read_ledger(gateway):
    """Assert the hash chain of every tenant in the database, and return all rows with their payloads decoded."""
    with gateway.connect_database() as connection:
        cursor = connection.execute("SELECT * FROM ledger ORDER BY tenant_id, seq")
        column_names = [column[0] for column in cursor.description]
        rows = [dict(zip(column_names, values, strict=True)) for values in cursor.fetchall()]
    heads = {}
    for row in rows:
        tenant_id = row["tenant_id"]
        expected_seq, previous_hash = heads.get(tenant_id, (0, compute_genesis_hash(tenant_id)))
        row_hash = compute_row_hash(row, previous_hash)
        assert (row["seq"], row["prev_hash"], row["row_hash"]) == (expected_seq, previous_hash.hex(), row_hash.hex())
        heads[tenant_id] = (expected_seq + 1, row_hash)
    return [row | {"payload": json.loads(row["payload"])} for row in rows]


def read_payloads(gateway, event_type):
    return [row["payload"] for row in read_ledger(gateway) if row["event_type"] == event_type]


def assert_calls_in_signed_ledger(gateway, trace_ids):
    """Assert that the ledger has a row for each of `trace_ids`, and that its complete export verifies."""
    recorded_ids = {payload["trace_id"] for payload in read_payloads(gateway, "chat.completions.request")}
    assert recorded_ids >= set(trace_ids)
    run_verify(export_ledger(gateway), "--whole", fetch_key_flag(gateway))


def read_batch_ranges(gateway):
    """Return the `(start_seq, end_seq)` of each signed batch in the database."""
    return gateway.execute_sql("SELECT start_seq, end_seq FROM ledger_batches ORDER BY tenant_id, start_seq")

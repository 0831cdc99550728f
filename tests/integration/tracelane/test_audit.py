"""The gateway signs its ledger in batches, anchors them in a transparency log, and exports them."""

import hashlib
import json
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.commands import run_in_process
from support.gateway import SIGNING_SEED, InProcessGateway
from support.ledger import (
    TRUSTED_LOG_FLAGS,
    MockRekor,
    MockTransparencyLog,
    SigningKey,
    build_chain,
    export_ledger,
    fetch_key_flag,
    get_verified_range,
    list_errors,
    read_batch_ranges,
    read_export,
    read_ledger,
    run_audit_command,
    verify_export,
    write_export,
)
from support.polling import wait_until
from tracelane.ledger.chain import LedgerEvent
from tracelane.store.ledger import append_events
from tracelens.support.errors import InputError

# The trigger alters row 1 in the transaction that inserts it, so the gateway cannot sign it first.
ALTERING_TRIGGERS = {
    "sqlite": "CREATE TRIGGER edit AFTER INSERT ON ledger BEGIN UPDATE ledger SET actor = 'x' WHERE seq = 1; END",
    "postgresql": """
        CREATE FUNCTION edit() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN UPDATE ledger SET actor = 'x' WHERE seq = 1; RETURN NULL; END $$;
        CREATE TRIGGER edit AFTER INSERT ON ledger EXECUTE FUNCTION edit()
    """,
}


@pytest.fixture
def rekor():
    with MockRekor() as server:
        yield server


def append_rows(gateway, event_types, payload=None):
    """Append a row for each of `event_types` in one transaction, as a burst of calls can."""
    tenant_id = gateway.get_tenant_id()
    events = [LedgerEvent.create(tenant_id, event_type, "test", payload or {}) for event_type in event_types]
    gateway.run_coroutine(gateway.services.writer.run_transaction(append_events, events))


def verify_ledger(gateway, *flags):
    return verify_export(export_ledger(gateway), fetch_key_flag(gateway), *flags)


def test_export_of_empty_ledger_exits_1(gateway, tmp_path):
    assert "no rows" in run_audit_command(gateway, "export", "--output", tmp_path / "export", expected_exit_code=1)


def test_export_and_summary_cover_only_the_tenant_up_to_its_last_row(gateway):
    gateway.send_chat()
    default_tenant_key_flag = fetch_key_flag(gateway)
    gateway.key = gateway.create_key(tenant="acme")
    gateway.send_chat(messages=[{"role": "user", "content": "A private matter"}])

    path = export_ledger(gateway)
    rows = [record for record in read_export(path) if "seq" in record]
    assert [row["event_type"] for row in rows] == ["key.created", "chat.completions.request"]
    assert "private matter" not in path.read_text()
    assert get_verified_range(path, fetch_key_flag(gateway), "--whole") == (0, 1)
    verify_export(path, default_tenant_key_flag, expected_verdict="FAIL")

    summary = gateway.request("GET", "/v1/audit/summary").json
    assert (summary["total"], summary["first_event"]) == (2, rows[0]["event_time"])
    assert {"event_type": "key.created", "count": 1} in summary["by_type"]
    assert sum(day["count"] for day in summary["by_day"]) == 2


def test_public_key_is_served_without_api_key_and_printed_unredacted(gateway, monkeypatch):
    gateway.key = gateway.create_key(tenant="acme")
    keys = gateway.request("GET", f"/v1/audit/pubkey?tenant_id={gateway.get_tenant_id()}", key="").json
    monkeypatch.setenv("LEDGER_PUBLIC_KEY", keys["ed25519_pubkey_b64"])  # a name that matches the pattern for secrets
    assert json.loads(run_audit_command(gateway, "pubkey", "--json")) == keys
    assert keys["ed25519_fingerprint_sha256"] == hashlib.sha256(b64decode(keys["ed25519_pubkey_b64"])).hexdigest()


def test_audit_routes_with_invalid_key_or_query_are_rejected(gateway):
    assert gateway.request("GET", "/v1/audit/export", key=gateway.create_key(scope=["chat"])).status == 403
    gateway.key = gateway.create_key(tenant="acme")
    expected_statuses_without_key = {
        "pubkey": 400,
        "pubkey?tenant_id=acme": 400,
        f"pubkey?tenant_id={'0' * 32}": 404,
        "export": 401,
        "summary": 401,
    }
    for path, expected_status in expected_statuses_without_key.items():
        assert gateway.request("GET", f"/v1/audit/{path}", key="").status == expected_status, path
    for query in ("since=2027-02-01&until=2027-01-01", "limit=0", "since=soon", "until=0001-01-01", "tenant_id=x"):
        assert gateway.request("GET", f"/v1/audit/export?{query}").status == 400, query


def test_rows_are_signed_in_batches_and_export_windows_expand_to_batches(gateway):
    append_rows(gateway, ["messages.request"] * 130)
    wait_until(lambda: len(read_batch_ranges(gateway)) == 2)
    assert read_batch_ranges(gateway) == [(0, 99), (100, 129)]

    append_rows(gateway, ["messages.request"] * 5)
    key_flag = fetch_key_flag(gateway)
    event_times = [row["event_time"] for row in read_ledger(gateway)]
    for flags, expected_range in [
        (("--since", event_times[110]), (100, 134)),
        (("--until", event_times[110]), (0, 129)),
        (("--since", event_times[99], "--until", event_times[100]), (0, 129)),
        (("--since", event_times[90], "--limit", 10), (0, 99)),
        (("--since", event_times[90], "--limit", 11), (0, 129)),
        (("--since", "1h", "--limit", 10**6), (0, 134)),
    ]:
        assert get_verified_range(export_ledger(gateway, *flags), key_flag) == expected_range

    response = gateway.request("GET", "/v1/audit/export")
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.body == export_ledger(gateway).read_bytes()

    gateway.execute_sql("DELETE FROM ledger_batches WHERE start_seq = 0")
    report = verify_export(export_ledger(gateway), key_flag, expected_verdict="FAIL")
    assert list_errors(report) == [("anchor_coverage_gap", 0)]


def test_unsigned_rows_at_shutdown_are_signed_in_bounded_batches(gateway):
    append_rows(gateway, ["messages.request"] * 10_250)
    gateway.stop()
    batch_ranges = read_batch_ranges(gateway)
    assert batch_ranges[0] == (0, 9_999)
    assert batch_ranges[-1][1] == 10_249


def test_altered_ledger_is_not_signed_and_its_signed_prefix_is_exportable(gateway, database_backend, tmp_path):
    gateway.send_chat()
    export_ledger(gateway)
    gateway.execute_sql(ALTERING_TRIGGERS[database_backend])
    assert gateway.send_chat().status == 200
    wait_until(lambda: "altered at seq 1 (row_hash_mismatch" in gateway.log)

    output = run_audit_command(gateway, "export", "--output", tmp_path / "export", expected_exit_code=1)
    assert "export --limit 1`" in output
    assert get_verified_range(export_ledger(gateway, "--limit", 1), fetch_key_flag(gateway)) == (0, 0)
    gateway.stop()
    assert read_batch_ranges(gateway) == [(0, 0)]


@pytest.mark.parametrize(
    ("expected_kind", "statement"),
    [
        ("batch_missing", "DELETE FROM ledger_batches"),
        ("seq_out_of_order", "DELETE FROM ledger WHERE seq = 2"),
        ("event_time_mismatch", "UPDATE ledger SET event_time = '2020' WHERE seq = 3"),
        ("prev_hash_mismatch", "UPDATE ledger_batches SET end_hash = (SELECT row_hash FROM ledger WHERE seq = 0)"),
    ],
    ids=lambda value: value.split()[0],
)
def test_export_after_database_alteration_is_rejected(gateway, expected_kind, statement):
    append_rows(gateway, ["a", "b"])
    export_ledger(gateway)
    append_rows(gateway, ["c", "d"])
    gateway.execute_sql(statement)
    response = gateway.request("GET", "/v1/audit/export")
    assert (response.status, response.json["error"]) == (409, "ledger_broken")
    assert expected_kind in response.json["message"].partition("altered at seq ")[2]


def test_anchoring_blocks_no_call_and_is_skipped_while_the_log_is_down(stopped_gateway):
    def respond_when_released(body):
        response_released.wait(30)
        return 201, body

    response_released = threading.Event()
    with MockRekor() as rekor:
        rekor.build_response = respond_when_released
        gateway = stopped_gateway.start(rekor_url=rekor.url)
        gateway.send_chat()
        with ThreadPoolExecutor() as pool:
            pending_export = pool.submit(gateway.request, "GET", "/v1/audit/export")
            wait_until(lambda: rekor.requests)
            assert gateway.send_chat().status == 200
            assert not pending_export.done()
            response_released.set()
        export_ledger(gateway)
    spki = rekor.requests[0].body["hashedRekordRequestV002"]["signature"]["verifier"]["publicKey"]["rawBytes"]
    assert spki == gateway.request("GET", "/v1/audit/pubkey").json["anchor_ecdsa_spki_b64"]

    gateway.send_chat()
    path = export_ledger(gateway)
    report = verify_export(path, fetch_key_flag(gateway), *TRUSTED_LOG_FLAGS)
    assert (report["signed_batches"], report["anchors_included"]) == (3, 2)
    assert [row.get("rekor_entry_id") for row in read_export(path)[:3]] == ["0", "3", None]
    assert "signed but not anchored" in gateway.log


@pytest.mark.parametrize(
    "corrupt_body",
    [
        lambda body: [],
        lambda body: body | {"logIndex": "1"},
        lambda body: body | {"inclusionProof": body["inclusionProof"] | {"hashes": []}},
        lambda body: json.loads(json.dumps(body).replace(r"\u2014 log.example", r"\u2014 other.example")),
        lambda body: MockTransparencyLog().add_entry({"digest": "", "signature": {}}),
    ],
    ids=["not an object", "wrong index", "empty proof", "other signer", "other entry"],
)
def test_invalid_log_response_leaves_the_batch_unanchored(rekor, stopped_gateway, corrupt_body):
    rekor.build_response = lambda body: (201, corrupt_body(body))
    gateway = stopped_gateway.start(rekor_url=rekor.url)
    append_rows(gateway, ["event"])
    report = verify_ledger(gateway, *TRUSTED_LOG_FLAGS)
    assert len(rekor.requests) == 1
    assert (report["signed_batches"], report["anchors_included"]) == (1, 0)


def test_concurrent_signers_produce_no_overlap_and_no_gap(rekor, stopped_gateway, provider, database_url, tmp_path):
    def respond_after_both_requests(body):
        if len(rekor.requests) <= 2:
            both_batches_read.wait()
        return 201, body

    both_batches_read = threading.Barrier(2, timeout=30)
    rekor.build_response = respond_after_both_requests
    first_replica = stopped_gateway.start(seed=SIGNING_SEED, rekor_url=rekor.url)
    with InProcessGateway(tmp_path, provider, database_url) as second_replica, ThreadPoolExecutor() as pool:
        second_replica.start(seed=SIGNING_SEED, rekor_url=rekor.url)
        append_rows(first_replica, ["first"])
        first_export = pool.submit(first_replica.request, "GET", "/v1/audit/export")
        wait_until(lambda: rekor.requests)
        append_rows(second_replica, ["second"])
        assert second_replica.request("GET", "/v1/audit/export").status == 200
        assert first_export.result().status == 200
        report = verify_ledger(second_replica, *TRUSTED_LOG_FLAGS)
    assert report["rows_seen"] == 2
    assert report["anchors_included"] == report["signed_batches"] < len(rekor.requests)


def test_recent_rows_are_paged_and_filtered(gateway):
    def list_seqs(tenant_id, **options):
        rows = gateway.run_coroutine(gateway.services.audit_service.list_recent_rows(tenant_id, **options))
        return [row.seq for row in rows]

    tenant_id = gateway.get_tenant_id()
    append_rows(gateway, ["key.created", "messages.request", "eval.verdict", "embeddings.request", "key.revoked"])
    assert list_seqs(tenant_id, limit=2) == [4, 3]
    assert list_seqs(tenant_id, limit=2, before_seq=3) == [2, 1]
    assert list_seqs(tenant_id, model_calls=True) == [3, 1]
    assert list_seqs(tenant_id, model_calls=False) == [4, 2, 0]
    assert list_seqs("another tenant") == []


def test_signed_head_equals_the_head_of_the_export(gateway):
    def get_signed_head():
        return gateway.run_coroutine(gateway.services.audit_service.get_signed_head(gateway.get_tenant_id()))

    assert get_signed_head() is None
    append_rows(gateway, ["a", "b"])
    assert verify_ledger(gateway)["tenants"][0]["signed_head"] == str(get_signed_head())


def test_start_with_short_or_different_seed_names_the_variable(stopped_gateway):
    stopped_gateway.start(seed=SIGNING_SEED).stop()
    with pytest.raises(InputError, match="TRACELANE_SIGNING_SEED needs at least 32"):
        stopped_gateway.start(seed="short")
    with pytest.raises(InputError, match="TRACELANE_SIGNING_SEED contains a different seed"):
        stopped_gateway.start(seed=SIGNING_SEED.upper())


def test_any_payload_within_the_size_limit_verifies(gateway):
    values = ['\0\x1f\x7f\u2028\n"\\/é', {"event_time": 1, "n": [2**70, 1e-7]}, "\N{GRINNING FACE}" * 249_900]
    for value in values:
        append_rows(gateway, ["a"], {"c": value})
    assert verify_ledger(gateway)["rows_with_unhashed_time"] == 0
    with pytest.raises(InputError, match="at most 250,000 characters"):
        append_rows(gateway, ["a"], {"c": "x" * 250_000})


def test_export_with_truncated_download_preserves_the_existing_file(provider, tmp_path):
    rows = build_chain(2)
    path = write_export(tmp_path / "ledger", rows + [SigningKey("any").build_anchor([row]) for row in rows])
    content = path.read_bytes()
    for framing_header, truncated_body in [
        (b"Transfer-Encoding: chunked\r\n", b"%x\r\n%s\r\n" % (len(content), content)),
        (b"Content-Length: %d\r\n" % len(content), content[:-1]),
        (b"", b"".join(content.splitlines(keepends=True)[:-1])),
    ]:
        response = b"HTTP/1.1 200 OK\r\nx-ledger-last-seq: 1\r\n%s\r\n%s" % (framing_header, truncated_body)
        provider.respond = lambda request, response=response: response
        arguments = ("audit", "export", "--output", path, "--gateway", provider.url, "--token=any")
        assert "was truncated" in run_in_process("tlane", *arguments, expected_exit_code=1).stderr
        assert path.read_bytes() == content
        assert list(tmp_path.glob(".*.tmp")) == []

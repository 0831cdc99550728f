"""`tlane verify`, on the published test vectors and on ledgers from the reference implementation."""

import json
import tracemalloc
from itertools import combinations

import pytest

from support.ledger import (
    LOG_ORIGIN,
    TENANT_ID,
    TRUSTED_LOG_FLAGS,
    MockTransparencyLog,
    SigningKey,
    build_chain,
    encode_base64,
    encode_compact_json,
    list_errors,
    read_export,
    run_verify,
    verify_export,
    write_export,
)
from support.paths import SHARED_DIRECTORY, requires_shared_data

VECTORS_DIRECTORY = SHARED_DIRECTORY / "data/ledger-vectors"
TENANT_KEY = SigningKey("tenant")
PLATFORM_KEY = SigningKey("platform")
UNTRUSTED_KEY = SigningKey("untrusted")
KEY_FLAG = f"--tenant-pubkey={TENANT_KEY.public_key}"
OTHER_TENANT_ID = "0c000000-0000-0000-0000-00000000000d"


@pytest.fixture
def export_path(tmp_path):
    return tmp_path / "ledger.ndjson"


@pytest.fixture
def verify_lines(export_path):
    """A function that writes `lines` to `export_path`, asserts the verdict, and returns the report."""

    def verify(lines, *flags, expected_verdict="PASS"):
        return verify_export(write_export(export_path, lines), *flags, expected_verdict=expected_verdict)

    return verify


@pytest.fixture
def collect_errors(verify_lines):
    """A function that asserts that `lines` fail, and returns the `(kind, seq)` of each error."""
    return lambda lines, *flags: list_errors(verify_lines(lines, *flags, expected_verdict="FAIL"))


def build_signed_ledger(keys=(TENANT_KEY,) * 3, batch_size=3, tenant_id=TENANT_ID, actor="someone"):
    """Return the rows and the anchors of a ledger with one batch for each of `keys`."""
    rows = build_chain(len(keys) * batch_size, tenant_id, actor)
    anchors = [key.build_anchor(rows[index * batch_size :][:batch_size]) for index, key in enumerate(keys)]
    return rows, anchors


def build_anchors(*keys):
    _, anchors = build_signed_ledger(keys)
    return anchors


def read_vector_key_flag(signer):
    """Return the flag for the key of `signer`, which is "trusted" or "attacker"."""
    metadata = json.loads((VECTORS_DIRECTORY / "anchor-vectors.meta.json").read_text())
    return f"--tenant-pubkey={metadata[f'{signer}_tenant_ed25519_pubkey_b64']}"


@requires_shared_data
@pytest.mark.parametrize(
    "name", ["good", "no-anchor", "eval-verdict", "boundary-numbers.v2_1", "boundary-numbers.v2-legacy"]
)
def test_unsigned_vector_passes_only_without_a_key(name):
    path = VECTORS_DIRECTORY / f"{name}.ndjson"
    row_count = len(read_export(path))
    assert verify_export(path)["rows_seen"] == row_count
    for signer in ("trusted", "attacker"):
        report = verify_export(path, read_vector_key_flag(signer), expected_verdict="INCOMPLETE")
        assert report["errors"] == []
        assert report["rows_unanchored_tail"] == row_count


@requires_shared_data
def test_tampered_vector_with_any_key_has_one_error():
    for flags in ([], [read_vector_key_flag("trusted")], [read_vector_key_flag("attacker")]):
        report = verify_export(VECTORS_DIRECTORY / "tampered.ndjson", *flags, expected_verdict="FAIL")
        assert list_errors(report) == [("row_hash_mismatch", 50)]


@requires_shared_data
@pytest.mark.parametrize(
    ("name", "signer", "other_signer"),
    [("anchored.v1", "trusted", "attacker"), ("forged-anchor", "attacker", "trusted")],
)
def test_anchored_vector_passes_only_with_the_key_of_its_signer(name, signer, other_signer):
    path = VECTORS_DIRECTORY / f"{name}.ndjson"
    report = verify_export(path, read_vector_key_flag(signer))
    assert report["rekor_anchors_seen"] == report["rekor_anchors_resolved"] == report["anchors_included"] == 1
    report = verify_export(path, read_vector_key_flag(other_signer), expected_verdict="FAIL")
    assert list_errors(report) == [("untrusted_tenant_key", None)]
    assert verify_export(path, expected_verdict="INCOMPLETE")["anchors_unverified"] == 1


FAILING_EDITS = {
    "empty": (lambda rows, anchors: [], ("empty_ledger", None)),
    "no rows": (lambda rows, anchors: anchors, ("anchor_rows_missing", None)),
    "rewritten rows": (lambda rows, anchors: build_chain(9, actor="other") + anchors, ("merkle_root_mismatch", None)),
    "row after anchors": (lambda rows, anchors: rows + anchors + build_chain(10)[9:], ("row_after_anchor", 9)),
    "no first row or anchors": (lambda rows, anchors: rows[1:], ("unrooted_window", 1)),
    "no first row": (lambda rows, anchors: rows[1:] + anchors, ("anchor_rows_missing", None)),
    "no middle row": (lambda rows, anchors: rows[:4] + rows[5:] + anchors, ("seq_out_of_order", 5)),
    "no first anchor": (lambda rows, anchors: rows + anchors[1:], ("anchor_coverage_gap", 0)),
    "no middle anchor": (lambda rows, anchors: rows + anchors[::2], ("anchor_coverage_gap", 3)),
    "duplicate anchor": (lambda rows, anchors: rows + anchors + anchors[-1:], ("anchor_out_of_order", None)),
    "untrusted key": (lambda rows, anchors: rows + build_anchors(*[UNTRUSTED_KEY] * 3), ("untrusted_tenant_key", None)),
    "line that is no object": (lambda rows, anchors: [*rows, "42", *anchors], ("parse_error", None)),
}
INCOMPLETE_EDITS = {
    "no anchors": lambda rows, anchors: rows,
    "rewritten rows and no anchors": lambda rows, anchors: build_chain(9, actor="other"),
    "unsigned last row": lambda rows, anchors: build_chain(10) + anchors,
    "unsigned tenant": lambda rows, anchors: rows + build_chain(2, OTHER_TENANT_ID) + anchors,
    "unsigned first rows": lambda rows, anchors: rows[1:] + anchors[1:],
}


@pytest.mark.parametrize(("edit", "expected_first_error"), FAILING_EDITS.values(), ids=FAILING_EDITS)
def test_ledger_with_invalid_structure_fails(collect_errors, edit, expected_first_error):
    assert collect_errors(edit(*build_signed_ledger()), KEY_FLAG)[0] == expected_first_error


@pytest.mark.parametrize("edit", INCOMPLETE_EDITS.values(), ids=INCOMPLETE_EDITS)
def test_ledger_with_unsigned_rows_is_incomplete(verify_lines, edit):
    assert verify_lines(edit(*build_signed_ledger()), KEY_FLAG, expected_verdict="INCOMPLETE")["errors"] == []


@pytest.mark.parametrize(
    ("line_index", "fields", "expected_kind"),
    [
        (4, {"event_time": "2020-01-01T00:00:00.000004Z"}, "event_time_mismatch"),
        (4, {"rekor_entry_id": "7"}, "rekor_entry_id_mismatch"),
        (4, {"actor": "other"}, "row_hash_mismatch"),
        (4, {"payload": {"event_time": "2027-01-01T00:00:00.000004Z", "step": 4}}, "v2_1_payload_not_string"),
        (0, {"prev_hash": ""}, "prev_hash_mismatch"),
        (9, {"anchor_state": "anchored"}, "anchor_stripped"),
        (
            9,
            {"ed25519": {"signature": encode_base64(bytes(64)), "pubkey": TENANT_KEY.public_key}},
            "attestation_invalid",
        ),
    ],
)
def test_ledger_with_one_edited_field_has_one_error(verify_lines, line_index, fields, expected_kind):
    rows, anchors = build_signed_ledger()
    lines = rows + anchors
    lines[line_index] |= fields
    report = verify_lines(lines, KEY_FLAG, expected_verdict="FAIL")
    assert list_errors(report) == [(expected_kind, lines[line_index].get("seq"))]
    assert report["strip_detected"] == (expected_kind == "anchor_stripped")
    assert report["tenants"][0]["signed_head"] is None


def test_broken_chain_with_anchors_but_no_key_is_incomplete(verify_lines):
    rows, anchors = build_signed_ledger()
    rows[8]["actor"] = "other"
    report = verify_lines(rows + anchors, expected_verdict="INCOMPLETE")
    assert list_errors(report) == [("row_hash_mismatch", 8)]
    assert report["hash_chain_valid"] is False


def test_ledger_with_optional_format_features_passes_unless_a_key_is_duplicated(verify_lines, collect_errors):
    rows = build_chain(3, hash_event_time=False)
    anchor = TENANT_KEY.build_anchor(rows, MockTransparencyLog())
    anchor["rekor"]["checkpoint"]["envelope"] += f"\N{EM DASH} witness.example {encode_base64(bytes(76))}\n"
    rows[0]["prev_hash"] = ""
    rows[1]["rekor_entry_id"] = None
    rows[2]["payload"] = {"step": 2}
    del rows[2]["format"]
    assert verify_lines([*rows, anchor], KEY_FLAG, *TRUSTED_LOG_FLAGS)["rows_with_unhashed_time"] == 3

    row_with_duplicate_key = encode_compact_json(rows[2]).replace('{"step":2}', '{"step":5,"step":2}')
    assert collect_errors([*rows[:2], row_with_duplicate_key]) == [("parse_error", None)]


def test_interleaved_tenants_pass_only_with_both_keys(verify_lines):
    rows, anchors = build_signed_ledger()
    other_rows, other_anchors = build_signed_ledger([UNTRUSTED_KEY] * 3, tenant_id=OTHER_TENANT_ID)
    interleaved_rows = [row for pair in zip(rows, other_rows, strict=True) for row in pair]
    lines = interleaved_rows + other_anchors + anchors
    assert len(verify_lines(lines, KEY_FLAG, f"--tenant-pubkey={UNTRUSTED_KEY.public_key}")["tenants"]) == 2
    verify_lines(lines, KEY_FLAG, expected_verdict="FAIL")


def test_window_is_verified_and_reported_as_a_window(verify_lines, collect_errors, export_path):
    rows, anchors = build_signed_ledger()
    window = rows[3:] + anchors[1:]
    report = verify_lines(window, KEY_FLAG)
    assert (report["verified_from_seq"], report["trust_established"]) == (3, True)
    assert "rows 3 to 8. This is a window" in run_verify(export_path, KEY_FLAG)
    assert collect_errors(window, KEY_FLAG, "--whole") == [("start_missing", 3)]
    assert not verify_lines(window, expected_verdict="INCOMPLETE")["trust_established"]
    rows[3]["prev_hash"] = rows[1]["row_hash"]
    assert collect_errors(window, KEY_FLAG) == [("row_hash_mismatch", 3)]


def test_expected_head_with_truncated_or_rewritten_ledger_fails(verify_lines, collect_errors, export_path):
    rows, anchors = build_signed_ledger()
    head = verify_lines(rows[:6] + anchors[:2], KEY_FLAG)["tenants"][0]["signed_head"]
    assert f"Signed head: 5:{rows[5]['row_hash']}\n" in run_verify(export_path, KEY_FLAG)
    verify_lines(rows + anchors, KEY_FLAG, "--expect-head", head)

    rewritten_rows, rewritten_anchors = build_signed_ledger(actor="other")
    for lines in (rows[:3] + anchors[:1], rewritten_rows + rewritten_anchors, rows[6:] + anchors[2:]):
        assert collect_errors(lines, KEY_FLAG, "--expect-head", head) == [("expected_head_missing", 5)]


def test_platform_key_is_trusted_only_before_the_tenant_key(verify_lines, collect_errors):
    flags = (KEY_FLAG, f"--platform-pubkey={PLATFORM_KEY.public_key}")
    order_error = ("platform_key_after_workspace_key", None)
    rows, anchors = build_signed_ledger([PLATFORM_KEY, PLATFORM_KEY, TENANT_KEY])

    report = verify_lines(rows + anchors, *flags, "--workspace-key-since-seq=6")
    assert report["platform_signed_batches"] == 2
    assert report["platform_signed_ranges"] == [{"start_seq": 0, "end_seq": 5}]
    verify_lines(rows[:6] + anchors[:2], *flags)
    assert collect_errors(rows + anchors, *flags, "--workspace-key-since-seq=5") == [order_error]
    assert collect_errors(rows + anchors, KEY_FLAG)[0] == ("untrusted_tenant_key", None)
    assert collect_errors(rows[3:6] + anchors[1:2], *flags) == [("unrooted_window", 3)]
    assert verify_lines(rows[3:] + anchors[1:], *flags, expected_verdict="INCOMPLETE")["verified_from_seq"] == 6
    assert collect_errors(rows + build_anchors(TENANT_KEY, PLATFORM_KEY, TENANT_KEY), *flags) == [order_error]
    assert order_error in collect_errors([*rows, *anchors[:2], TENANT_KEY.build_anchor(rows[3:])], *flags)


def test_inclusion_proof_at_every_index_and_tree_size_passes(verify_lines):
    rows = build_chain(78)
    anchors = []
    for row, (index, tree_size) in zip(rows, combinations(range(13), 2), strict=True):
        earlier_entries = [bytes([value]) for value in range(index)]
        log = MockTransparencyLog(earlier_entries, trailing_entry_count=tree_size - index - 1)
        anchors.append(TENANT_KEY.build_anchor([row], log))
    assert verify_lines(rows + anchors, KEY_FLAG, *TRUSTED_LOG_FLAGS)["anchors_included"] == 78


def test_log_entry_without_trusted_log_key_fails(verify_lines, collect_errors):
    rows = build_chain(2)
    lines = [*rows, TENANT_KEY.build_anchor(rows, MockTransparencyLog())]
    assert "pass --rekor-log" in verify_lines(lines, KEY_FLAG, expected_verdict="FAIL")["errors"][0]["detail"]
    wrong_key_flags = ("--rekor-log", LOG_ORIGIN, UNTRUSTED_KEY.public_key)
    assert collect_errors(lines, KEY_FLAG, *wrong_key_flags) == [("inclusion_proof_invalid", None)]


def test_log_entry_for_another_root_fails(collect_errors):
    rows = build_chain(2)
    anchor = TENANT_KEY.build_anchor(rows, MockTransparencyLog())
    other_anchor = TENANT_KEY.build_anchor(build_chain(1), MockTransparencyLog())
    anchor["rekor"]["canonicalized_body"] = other_anchor["rekor"]["canonicalized_body"]
    assert collect_errors([*rows, anchor], KEY_FLAG, *TRUSTED_LOG_FLAGS) == [("anchor_body_invalid", None)]


def test_log_entry_with_signature_of_another_message_fails(collect_errors):
    rows = build_chain(2)
    anchor = TENANT_KEY.build_anchor(rows, MockTransparencyLog(), ecdsa_message=b"something else")
    assert collect_errors([*rows, anchor], KEY_FLAG, *TRUSTED_LOG_FLAGS) == [("entry_signature_invalid", None)]


def measure_peak_bytes(path):
    tracemalloc.start()
    try:
        verify_export(path, KEY_FLAG)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes


def test_long_ledger_is_verified_throughout_in_constant_memory(verify_lines, collect_errors, export_path):
    peak_bytes = []
    for row_count in (8_500, 17_000):
        rows, anchors = build_signed_ledger([TENANT_KEY], batch_size=row_count)
        peak_bytes.append(measure_peak_bytes(write_export(export_path, rows + anchors)))
    assert peak_bytes[1] - peak_bytes[0] < 100_000  # retaining each row's hash would add 270,000 bytes

    lines = export_path.read_text().splitlines()
    valid_line = lines[5000]
    lines[5000] = valid_line.replace('"actor"', '"actor":"other","actor"')
    assert "line 5001" in verify_lines(lines, KEY_FLAG, expected_verdict="FAIL")["errors"][0]["detail"]
    lines[5000] = json.loads(valid_line) | {"rekor_entry_id": "1"}
    assert collect_errors(lines, KEY_FLAG) == [("rekor_entry_id_mismatch", 5000)]


@pytest.mark.parametrize(
    "content",
    [b"[" * 100_000, b'{"payload":' + b"[" * 50_000, b"x" * 2**21, b"\xff\xfe{\0}\0", b"null\n" * 5000, b"\n\n \n"],
    ids=["nested", "nested payload", "long", "UTF-16", "many errors", "blank"],
)
def test_malformed_file_fails_with_a_bounded_error_count(export_path, content):
    export_path.write_bytes(content)
    assert 1 <= len(verify_export(export_path, KEY_FLAG, expected_verdict="FAIL")["errors"]) <= 1000


def test_text_report_prints_ten_errors_and_escapes_file_content(export_path):
    invalid_row = build_chain(1)[0] | {"\x1b[2J\n::error::": 1}
    output = run_verify(write_export(export_path, [invalid_row] * 12), expected_exit_code=1)
    assert output.startswith("tlane verify: FAIL\n")
    assert output.count("parse_error") == 10
    assert "and 2 more" in output
    assert "\x1b" not in output
    assert "\n::" not in output


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["absent"], "absent: No such file"),
        (["."], "Is a directory"),
        (["absent", "--tenant-pubkey", encode_base64(bytes(31))], "32 bytes in base64"),
        (["absent", "--tenant-pubkey", ""], "32 bytes in base64"),
        (["absent", "--expect-head", "5"], "a seq, a colon"),
        (["absent", "--workspace-key-since-seq=-1"], "whole number"),
    ],
)
def test_invalid_arguments_exit_2(arguments, expected_message):
    assert expected_message in run_verify(*arguments, expected_exit_code=2)

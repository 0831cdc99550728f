"""`tlane verify`. Exit codes: 0 PASS, 1 FAIL or INCOMPLETE, 2 invalid flags or an unreadable file."""

import argparse
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tracelane.ledger.anchors import TrustPolicy
from tracelane.ledger.records import ChainHead, decode_base64, parse_decimal
from tracelane.ledger.report import TenantRange, VerificationReport
from tracelane.ledger.transparency import SIGSTORE_LOG_KEYS
from tracelane.ledger.verifier import verify_export
from tracelens.cli.console import print_escaped, print_stdout
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_escaped_json

_ED25519_PUBLIC_KEY_BYTES = 32
_MAX_PRINTED_ERRORS = 10


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add_argument("ledger", type=Path, metavar="FILE", help="a file from `tlane audit export`")
    add_argument("--tenant-pubkey", metavar="KEY", help="a key from `tlane audit pubkey`; repeatable", **repeatable)
    add_argument(
        "--expect-head", type=_parse_head, metavar="SEQ:HASH", help="fail unless the file has this row", **repeatable
    )
    add_argument("--whole", action="store_true", help="fail unless the file starts at seq 0")
    add_argument("--rekor-log", nargs=2, metavar=("ORIGIN", "KEY"), help="trust a log besides Sigstore's", **repeatable)
    add_argument(
        "--platform-pubkey", metavar="KEY", help="a host's key, for batches before the tenant's first", **repeatable
    )
    add_argument(
        "--workspace-key-since-seq", type=_parse_seq, metavar="N", help="reject the platform's key from this row on"
    )
    add_argument("--json", action="store_true", help="print JSON")
    add_argument("--offline", action="store_true", help="has no effect, because verification never uses the network")
    parser.set_defaults(execute=verify_ledger)


def verify_ledger(arguments: argparse.Namespace) -> int:
    trust_policy = _build_trust_policy(arguments)
    with arguments.ledger.open("rb") as file:
        report = verify_export(file, trust_policy, arguments.expect_head, arguments.whole)
    if arguments.json:
        print_stdout(format_escaped_json(_serialize_report(report, arguments.ledger)))
    else:
        print_escaped(*_format_report(report))
    return 0 if report.verdict == "PASS" else 1


def _build_trust_policy(arguments: argparse.Namespace) -> TrustPolicy:
    tenant_keys = {_parse_public_key(text, "--tenant-pubkey") for text in arguments.tenant_pubkey}
    platform_keys = {_parse_public_key(text, "--platform-pubkey") for text in arguments.platform_pubkey}
    log_keys = {origin: _parse_public_key(text, "--rekor-log") for origin, text in arguments.rekor_log}
    return TrustPolicy(tenant_keys, platform_keys, arguments.workspace_key_since_seq, SIGSTORE_LOG_KEYS | log_keys)


def _parse_public_key(text: str, flag: str) -> bytes:
    with suppress(ValueError):
        public_key = decode_base64(text.strip())
        if len(public_key) == _ED25519_PUBLIC_KEY_BYTES:
            return public_key
    raise InputError(f"{flag} needs an Ed25519 public key: 32 bytes in base64, which is 44 characters ending in '='.")


def _parse_head(text: str) -> ChainHead:
    match = re.fullmatch("([0-9]{1,19}):([0-9a-f]{64})", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError("must be a signed head from an earlier run: a seq, a colon and 64 hex digits")
    return ChainHead(int(match[1]), match[2])


def _parse_seq(text: str) -> int:
    try:
        return parse_decimal(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number >= 0, got {text!r}") from None


def _serialize_report(report: VerificationReport, ledger_path: Path) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "ledger_path": str(ledger_path),
        **asdict(replace(report, errors=[])),  # `asdict` cannot copy the errors, which are exceptions
        "tenants": [_serialize_tenant_range(tenant_range) for tenant_range in report.tenants],
        "errors": [{"seq": error.seq, "kind": error.kind, "detail": error.detail} for error in report.errors],
    }


def _serialize_tenant_range(tenant_range: TenantRange) -> dict[str, Any]:
    signed_head = tenant_range.signed_head
    return asdict(tenant_range) | {"signed_head": str(signed_head) if signed_head else None}


def _format_report(report: VerificationReport) -> Iterator[str]:
    yield f"tlane verify: {report.verdict}"
    for tenant_range in report.tenants:
        yield from _format_tenant_range(tenant_range)
    yield (
        f"Rows: {report.rows_seen:,}. Signed batches: {report.signed_batches:,}. "
        f"Included in a transparency log: {report.anchors_included:,}."
    )
    for error in report.errors[:_MAX_PRINTED_ERRORS]:
        location = "" if error.seq is None else f"seq {error.seq}: "
        yield f"  {location}{error.kind}: {error.detail}"
    if len(report.errors) > _MAX_PRINTED_ERRORS:
        yield f"  and {len(report.errors) - _MAX_PRINTED_ERRORS:,} more, which --json lists"
    yield from _format_warnings(report)


def _format_tenant_range(tenant_range: TenantRange) -> Iterator[str]:
    line = f"Tenant {tenant_range.tenant_id}: rows {tenant_range.first_seq} to {tenant_range.last_seq}."
    if tenant_range.first_seq:
        line += " This is a window: the rows before it are not in the file."
    yield line
    if tenant_range.signed_head:
        yield f"Signed head: {tenant_range.signed_head}"


def _format_warnings(report: VerificationReport) -> Iterator[str]:
    """Yield what the verdict does not establish."""
    if report.stopped_early:
        yield f"Checking stopped after {format_count(len(report.errors), 'error')}."
    if not report.had_key:
        yield "No signature was checked, and anyone can hash a chain. Pass --tenant-pubkey, from `tlane audit pubkey`."
    elif report.unsigned_row_count and not report.errors:
        yield f"No signature covers {format_count(report.unsigned_row_count, 'row')}. Export the ledger again."
    if report.platform_signed_batches:
        yield f"Batches signed by the platform's key, and not the tenant's: {report.platform_signed_batches:,}."
    if report.rows_with_unhashed_time:
        yield f"No hash covers the event_time of {format_count(report.rows_with_unhashed_time, 'row')}."
    if report.had_key and report.verdict == "PASS":
        yield "A file cannot show that it is the newest. Keep its head, and pass that to --expect-head next time."

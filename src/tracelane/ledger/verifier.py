"""Offline, single-pass verification of a ledger export.

A partial export is one whose first row has a seq above 0. Error kinds and details call it a window.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO

from tracelane.ledger.anchors import TrustPolicy, get_trusted_key, verify_anchor_signatures
from tracelane.ledger.chain import ChainVerifier, compute_genesis_hash, decode_hash
from tracelane.ledger.errors import ErrorLimitReachedError, VerificationError
from tracelane.ledger.export_reader import ExportItem, read_export
from tracelane.ledger.merkle import compute_merkle_root
from tracelane.ledger.records import Anchor, ChainHead, LedgerRow
from tracelane.ledger.report import TenantRange, VerificationReport
from tracelane.ledger.spool import NO_LOG_INDEX, RowHashSpool, parse_log_index
from tracelens.support.errors import InputError

_UUID_PATTERN = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MAX_SPOOL_MEMORY_BYTES = 2**17
_MAX_TENANT_COUNT = 200  # each tenant may keep a spool file open


def verify_export(
    file: IO[bytes],
    trust_policy: TrustPolicy,
    expected_heads: Sequence[ChainHead] = (),
    require_full_chain: bool = False,
) -> VerificationReport:
    """Verify the hash chains and anchors in `file`, and return the report.

    The export must contain each of `expected_heads`. With `require_full_chain`, a partial export is an error.
    """
    report = VerificationReport(had_key=bool(trust_policy.tenant_keys))
    with ExitStack() as spool_files:
        verifier = _ExportVerifier(trust_policy, report, spool_files)
        try:
            for item in read_export(file):
                verifier.add_item(item)
            verifier.finalize(expected_heads, require_full_chain)
        except ErrorLimitReachedError:
            report.stopped_early = True
    if report.errors:
        # Report no head for an invalid ledger, so that an auditor cannot pin it.
        for tenant_range in report.tenants:
            tenant_range.signed_head = None
    return report


class _ExportVerifier:
    """Dispatches the rows and anchors of an export to one `_TenantVerifier` per tenant."""

    def __init__(self, trust_policy: TrustPolicy, report: VerificationReport, spool_files: ExitStack) -> None:
        self._trust_policy = trust_policy
        self._report = report
        self._spool_files = spool_files
        self._tenant_verifiers: dict[str, _TenantVerifier] = {}

    def add_item(self, item: ExportItem) -> None:
        if isinstance(item, VerificationError):
            self._report.add_chain_error(item)
        elif isinstance(item, list):
            self._add_rows(item)
        else:
            self._add_anchor(item)

    def finalize(self, expected_heads: Sequence[ChainHead], require_full_chain: bool) -> None:
        report = self._report
        verifiers = self._tenant_verifiers.values()
        report.tenants = [verifier.finalize() for verifier in verifiers]
        if not report.rows_seen and not report.errors:
            report.add_chain_error(VerificationError("empty_ledger", "the file has no rows"))
        for head in expected_heads:
            if not any(verifier.find_head(head.seq) == head for verifier in verifiers):
                detail = "the file lacks the head that you expect: it was cut short or rewritten, or starts later"
                report.add_chain_error(VerificationError("expected_head_missing", detail, head.seq))
        for tenant_range in report.tenants:
            if require_full_chain and tenant_range.first_seq > 0:
                detail = "the rows before this one are absent"
                report.add_chain_error(VerificationError("start_missing", detail, tenant_range.first_seq))

    def _add_rows(self, rows: list[LedgerRow]) -> None:
        self._report.rows_seen += len(rows)
        first_row = rows[0]
        if not _UUID_PATTERN.fullmatch(first_row.tenant_id):
            detail = "tenant_id should be a UUID in lower case"
            self._report.add_chain_error(VerificationError("bad_tenant_id", detail, first_row.seq))
            return
        if first_row.tenant_id not in self._tenant_verifiers:
            self._add_tenant(first_row)
        self._tenant_verifiers[first_row.tenant_id].add_rows(rows)

    def _add_anchor(self, anchor: Anchor) -> None:
        if verifier := self._tenant_verifiers.get(anchor.tenant_id):
            verifier.add_anchor(anchor)
        else:
            detail = f"batch {anchor.batch_start_seq} to {anchor.batch_end_seq}: no row of its tenant comes before it"
            self._report.add_anchor_error(VerificationError("anchor_rows_missing", detail))

    def _add_tenant(self, first_row: LedgerRow) -> None:
        if len(self._tenant_verifiers) == _MAX_TENANT_COUNT:
            raise InputError(f"The file has over {_MAX_TENANT_COUNT} tenants. Verify each tenant's export separately.")
        spool_file = self._spool_files.enter_context(SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES))  # noqa: SIM115
        verifier = _TenantVerifier(first_row, spool_file, self._trust_policy, self._report)
        self._tenant_verifiers[first_row.tenant_id] = verifier


class _TenantVerifier:
    """Verifies one tenant's rows, then its anchors, and that the anchors cover the rows."""

    def __init__(
        self, first_row: LedgerRow, spool_file: IO[bytes], trust_policy: TrustPolicy, report: VerificationReport
    ) -> None:
        self._tenant_id = first_row.tenant_id
        self._first_seq = first_row.seq
        self._is_partial = first_row.seq > 0
        self._trust_policy = trust_policy
        self._report = report
        # In a partial export, the first prev_hash is unverified until a signature covers a hash derived from it.
        previous_hash = decode_hash(first_row.prev_hash) if self._is_partial else compute_genesis_hash(self._tenant_id)
        self._chain_verifier = ChainVerifier(first_row.seq, previous_hash, report.add_chain_error)
        self._spool = RowHashSpool(spool_file)
        self._has_anchors = False
        self._next_batch_start_seq = 0
        self._first_tenant_signed_seq: int | None = None
        self._last_signed_seq: int | None = None
        self._platform_signed_ranges: list[dict[str, int]] = []

    def add_rows(self, rows: Sequence[LedgerRow]) -> None:
        if self._has_anchors:
            detail = "a tenant's rows come before its anchors"
            self._report.add_chain_error(VerificationError("row_after_anchor", detail, rows[0].seq))
        hashes = self._chain_verifier.verify_rows(rows)
        self._spool.append_rows(rows, hashes)

    def add_anchor(self, anchor: Anchor) -> None:
        start_seq = anchor.batch_start_seq
        end_seq = anchor.batch_end_seq
        self._verify_batch_order(start_seq, end_seq)
        try:
            self._verify_anchor(anchor, start_seq, end_seq)
        except VerificationError as error:
            detail = f"batch {start_seq} to {end_seq}: {error.detail}"
            self._report.add_anchor_error(VerificationError(error.kind, detail, error.seq))

    def find_head(self, seq: int) -> ChainHead | None:
        """Return the head at `seq`, or None if the export has no such row."""
        row_hash = next(self._spool.iter_hashes(seq, seq), None)
        return None if row_hash is None else ChainHead(seq, row_hash.hex())

    def finalize(self) -> TenantRange:
        """Run the checks that need all anchors, and return the tenant's range."""
        last_seq = self._spool.last_seq
        self._report.rows_unanchored_tail += self._spool.count_rows(self._next_batch_start_seq, last_seq)
        self._report.rows_with_unhashed_time += self._chain_verifier.unhashed_time_count
        self._verify_platform_ranges()
        if self._is_partial:
            self._verify_partial_export()
        signed_head = None if self._last_signed_seq is None else self.find_head(self._last_signed_seq)
        return TenantRange(self._tenant_id, self._first_seq, last_seq, signed_head)

    def _verify_batch_order(self, start_seq: int, end_seq: int) -> None:
        if self._is_partial and not self._has_anchors:
            self._next_batch_start_seq = start_seq  # a partial export may start inside a batch
        self._has_anchors = True
        expected_start_seq = self._next_batch_start_seq
        self._next_batch_start_seq = max(end_seq + 1, expected_start_seq)
        if start_seq < expected_start_seq:
            detail = f"batch {start_seq} to {end_seq} repeats or overlaps another, or comes after a later one"
            self._report.add_anchor_error(VerificationError("anchor_out_of_order", detail))
        elif uncovered_count := self._spool.count_rows(expected_start_seq, start_seq - 1):
            self._report.rows_uncovered_by_anchors += uncovered_count
            detail = f"no anchor for rows {expected_start_seq} to {start_seq - 1} comes before the next one"
            self._report.add_anchor_error(VerificationError("anchor_coverage_gap", detail, expected_start_seq))

    def _verify_anchor(self, anchor: Anchor, start_seq: int, end_seq: int) -> None:
        if anchor.anchor_state == "anchored" and not anchor.rekor:
            self._report.strip_detected = True
            raise VerificationError("anchor_stripped", "it is marked as anchored, but has no Rekor entry")
        if anchor.anchor_state == "unanchored" and anchor.rekor:
            raise VerificationError("anchor_body_invalid", "it is marked as unanchored, but has a Rekor entry")
        if end_seq < start_seq or self._spool.count_rows(start_seq, end_seq) != end_seq - start_seq + 1:
            raise VerificationError("anchor_rows_missing", "its rows do not all come before it")
        root = compute_merkle_root(self._spool.iter_hashes(start_seq, end_seq))
        if root.hex() != anchor.merkle_root:
            raise VerificationError("merkle_root_mismatch", f"its rows have the root {root.hex()}")
        if not self._trust_policy.tenant_keys:
            self._report.anchors_unverified += 1
            return
        public_key = get_trusted_key(anchor, self._trust_policy)
        verify_anchor_signatures(anchor, root, public_key, self._trust_policy, self._report)
        self._record_signed_batch(start_seq, end_seq, is_tenant_key=public_key in self._trust_policy.tenant_keys)
        self._verify_rekor_entry_ids(anchor, start_seq, end_seq)

    def _record_signed_batch(self, start_seq: int, end_seq: int, is_tenant_key: bool) -> None:
        self._report.signed_batches += 1
        self._last_signed_seq = end_seq
        if is_tenant_key:
            if self._first_tenant_signed_seq is None:
                self._first_tenant_signed_seq = start_seq
            return
        self._report.platform_signed_batches += 1
        ranges = self._platform_signed_ranges
        if ranges and ranges[-1]["end_seq"] + 1 == start_seq:
            ranges[-1]["end_seq"] = end_seq
        else:
            ranges.append({"start_seq": start_seq, "end_seq": end_seq})

    def _verify_rekor_entry_ids(self, anchor: Anchor, start_seq: int, end_seq: int) -> None:
        allowed_indexes = {parse_log_index(anchor.rekor.log_index) if anchor.rekor else NO_LOG_INDEX}
        if self._chain_verifier.unhashed_time_count:
            # Another implementation wrote these rows, and the format lets it omit rekor_entry_id.
            allowed_indexes.add(NO_LOG_INDEX)
        seq = self._spool.find_log_index_mismatch(start_seq, end_seq, allowed_indexes)
        if seq is not None:
            detail = "this row's rekor_entry_id is not its batch's log index"
            raise VerificationError("rekor_entry_id_mismatch", detail, seq)

    def _verify_platform_ranges(self) -> None:
        """Report each range that a platform key signed at or after the seq from which the tenant signs."""
        self._report.platform_signed_ranges += self._platform_signed_ranges
        bounds = (self._first_tenant_signed_seq, self._trust_policy.workspace_key_since_seq)
        tenant_start_seq = min((seq for seq in bounds if seq is not None), default=None)
        if tenant_start_seq is None:
            return
        for signed_range in self._platform_signed_ranges:
            end_seq = signed_range["end_seq"]
            if end_seq >= tenant_start_seq:
                detail = f"the platform signed up to seq {end_seq}, but the tenant signs from {tenant_start_seq}"
                self._report.add_anchor_error(VerificationError("platform_key_after_workspace_key", detail))

    def _verify_partial_export(self) -> None:
        """Require a batch signed by the tenant's key, because a partial export has no genesis hash to start from."""
        report = self._report
        first_signed_seq = self._first_tenant_signed_seq
        if first_signed_seq is not None:
            report.verified_from_seq = max(report.verified_from_seq, first_signed_seq)
            report.rows_uncovered_by_anchors += self._spool.count_rows(self._first_seq, first_signed_seq - 1)
            return
        report.trust_established = False
        if not report.anchors_unverified:
            detail = "the rows do not start at seq 0, and no batch of them is signed by the tenant's key"
            report.add_chain_error(VerificationError("unrooted_window", detail, self._first_seq))

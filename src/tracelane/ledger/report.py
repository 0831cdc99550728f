"""The result of verifying an export. The field names are the keys of `tlane verify --json`."""

from dataclasses import dataclass, field
from typing import Literal

from tracelane.ledger.errors import ErrorLimitReachedError, VerificationError
from tracelane.ledger.records import ChainHead

VerificationStatus = Literal["PASS", "FAIL", "INCOMPLETE"]

_MAX_ERROR_COUNT = 1000


@dataclass
class TenantRange:
    """The range of one tenant's chain that the export contains."""

    tenant_id: str
    first_seq: int
    last_seq: int
    signed_head: ChainHead | None


@dataclass
class VerificationReport:
    had_key: bool
    rows_seen: int = 0
    hash_chain_valid: bool = True
    signatures_valid: bool = True
    rekor_anchors_seen: int = 0
    rekor_anchors_resolved: int = 0
    anchors_included: int = 0
    anchors_unverified: int = 0
    strip_detected: bool = False
    verified_from_seq: int = 0
    trust_established: bool = True
    rows_uncovered_by_anchors: int = 0
    rows_unanchored_tail: int = 0
    platform_signed_batches: int = 0
    platform_signed_ranges: list[dict[str, int]] = field(default_factory=list)
    signed_batches: int = 0
    rows_with_unhashed_time: int = 0
    stopped_early: bool = False
    tenants: list[TenantRange] = field(default_factory=list)
    errors: list[VerificationError] = field(default_factory=list)

    @property
    def unsigned_row_count(self) -> int:
        return self.rows_uncovered_by_anchors + self.rows_unanchored_tail

    @property
    def verdict(self) -> VerificationStatus:
        if self.anchors_unverified:
            return "INCOMPLETE"
        if self.errors:
            return "FAIL"
        if self.had_key and self.unsigned_row_count:
            return "INCOMPLETE"
        return "PASS"

    def add_chain_error(self, error: VerificationError) -> None:
        self.hash_chain_valid = False
        self._add_error(error)

    def add_anchor_error(self, error: VerificationError) -> None:
        self.signatures_valid = False
        self._add_error(error)

    def _add_error(self, error: VerificationError) -> None:
        self.errors.append(error)
        if len(self.errors) == _MAX_ERROR_COUNT:
            raise ErrorLimitReachedError

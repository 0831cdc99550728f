"""Errors that ledger verification reports."""

from collections.abc import Iterator
from contextlib import contextmanager


class VerificationError(Exception):
    """One failed check. `kind`, `detail` and `seq` appear verbatim in the output of `tlane verify --json`."""

    def __init__(self, kind: str, detail: str, seq: int | None = None) -> None:
        super().__init__(detail)
        self.kind = kind
        self.detail = detail
        self.seq = seq


class ErrorLimitReachedError(Exception):
    """Stops verification when the report contains its maximum number of errors."""


@contextmanager
def convert_value_errors(kind: str) -> Iterator[None]:
    """Re-raise a `ValueError` from the block as a `VerificationError` of `kind`."""
    try:
        yield
    except ValueError as error:
        raise VerificationError(kind, str(error)) from error

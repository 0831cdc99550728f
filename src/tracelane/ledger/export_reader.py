"""A streaming parser for the NDJSON of a ledger export."""

import codecs
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import IO, Any

import msgspec

from tracelane.ledger.chain import canonical_json
from tracelane.ledger.errors import VerificationError
from tracelane.ledger.records import Anchor, LedgerRow
from tracelens.support.json_reader import parse_strict_json

_BLOCK_BYTES = 2**16
_MAX_LINE_BYTES = 2**20
_decode_row_lines = msgspec.json.Decoder(LedgerRow).decode_lines

encode_lines = msgspec.json.Encoder().encode_lines

type ExportItem = list[LedgerRow] | Anchor | VerificationError


def read_export(file: IO[bytes]) -> Iterator[ExportItem]:
    """Yield the rows, anchors and parse errors of `file` in order. Each list has consecutive rows of one tenant."""
    line_number = 1
    while block := file.read(_BLOCK_BYTES):
        line_remainder = file.readline(_MAX_LINE_BYTES)
        block += line_remainder
        if len(line_remainder) == _MAX_LINE_BYTES:
            line_number += block.count(b"\n", 0, _BLOCK_BYTES)
            yield VerificationError("parse_error", f"line {line_number} is over 1 MiB long, so the rest was not read")
            return
        if rows := _decode_canonical_rows(block):
            yield from _group_by_tenant(rows)
            line_number += len(rows)
        else:
            if line_number == 1:
                block = block.removeprefix(codecs.BOM_UTF8)
            lines = block.split(b"\n")
            yield from _group_rows(_parse_lines(lines, line_number))
            line_number += len(lines) - 1


def _group_by_tenant(rows: list[LedgerRow]) -> Iterator[list[LedgerRow]]:
    return (list(tenant_rows) for _, tenant_rows in groupby(rows, attrgetter("tenant_id")))


def _decode_canonical_rows(block: bytes) -> list[LedgerRow]:
    """Return the rows of `block` if it is exactly their encoding, and an empty list otherwise.

    This is the fast path. msgspec accepts duplicate keys, but a row that has one does not survive the round trip.
    """
    try:
        rows = _decode_row_lines(block)
    except ValueError, RecursionError:
        return []
    return rows if encode_lines(rows) == block else []


def _group_rows(records: Iterator[Any]) -> Iterator[ExportItem]:
    """Yield `records`, with the consecutive rows of each tenant combined into a list."""
    for record_type, group in groupby(records, type):
        if record_type is LedgerRow:
            yield from _group_by_tenant(list(group))
        else:
            yield from group


def _parse_lines(lines: list[bytes], first_line_number: int) -> Iterator[Any]:
    for line_number, line in enumerate(lines, first_line_number):
        if not line.strip():
            continue
        try:
            fields = parse_strict_json(line, allow_lone_surrogates=False)
            if not isinstance(fields, dict):
                raise ValueError("expected an object")
            if fields.get("type") == "anchor":
                yield msgspec.convert(fields, Anchor)
            elif fields.get("format") == "v2.1" and isinstance(fields.get("payload"), str):
                yield msgspec.convert(fields, LedgerRow)
            else:
                yield from _convert_v2_row(fields)
        except ValueError as error:
            reason = str(error).replace("at line 1 ", "at ")[:200]
            detail = f"line {line_number} is not one row or anchor, as JSON in UTF-8: {reason}"
            yield VerificationError("parse_error", detail)


def _convert_v2_row(fields: dict[str, Any]) -> Iterator[LedgerRow | VerificationError]:
    """Convert a row whose payload is a JSON value, as in format v2. Both formats have the same hashes."""
    format_version = fields.get("format", "v2")
    if format_version not in ("v2", "v2.1"):
        raise ValueError("only the formats v2 and v2.1 can be checked")
    if "payload" in fields:
        fields["payload"] = canonical_json(fields["payload"])
    row = msgspec.convert(fields | {"format": "v2.1"}, LedgerRow)
    yield row
    if format_version == "v2.1":
        yield VerificationError("v2_1_payload_not_string", "in format v2.1 the payload is a string", row.seq)

"""Routes that export the ledger, and the public keys that verify it."""

from datetime import UTC, datetime, timedelta
from typing import Annotated
from uuid import UUID

from pydantic import AfterValidator, Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tracelane.audit.export import ExportWindow
from tracelane.conventions import LEDGER_FIRST_SEQ_HEADER, LEDGER_LAST_SEQ_HEADER
from tracelane.errors import GatewayError
from tracelane.ledger.chain import format_event_time
from tracelane.server.requests import authenticate_request, get_api_secret, get_services, parse_query
from tracelane.server.responses import build_json_response
from tracelens.core.record import Record
from tracelens.support.errors import InputError

_DEFAULT_EXPORT_DURATION = timedelta(days=30)


def _convert_to_utc(timestamp: datetime) -> datetime:
    if not 1000 < timestamp.year < 9999:
        raise ValueError(f"the year should lie between 1000 and 9999, got {timestamp.year}.")
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(UTC)


_UtcDatetime = Annotated[datetime, AfterValidator(_convert_to_utc)]


class _ExportQuery(Record):
    since: _UtcDatetime | None = None
    until: _UtcDatetime | None = None
    limit: int | None = Field(default=None, ge=1, le=2**62)


class _PublicKeyQuery(Record):
    tenant_id: UUID | None = None


async def _export_ledger(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    query = parse_query(_ExportQuery, request)
    since = query.since or (query.until or datetime.now(UTC)) - _DEFAULT_EXPORT_DURATION
    if query.until and since > query.until:
        raise InputError("`since` is later than `until`.")
    window = ExportWindow(
        format_event_time(since), format_event_time(query.until) if query.until else None, query.limit
    )
    export = await get_services(request).audit_service.export_ledger(tenant_id, window)
    headers = {}
    if export.seqs:
        headers = {LEDGER_FIRST_SEQ_HEADER: str(export.seqs[0]), LEDGER_LAST_SEQ_HEADER: str(export.seqs[-1])}
    return StreamingResponse(export, headers=headers, media_type="application/x-ndjson")


async def _get_public_keys(request: Request) -> Response:
    """Identify the tenant by the query, for an auditor without a key, or else by the request's key."""
    services = get_services(request)
    query = parse_query(_PublicKeyQuery, request)
    if query.tenant_id:
        tenant_id = str(query.tenant_id)
    elif get_api_secret(request.headers):
        tenant_id = authenticate_request(request, None).tenant_id
    else:
        raise InputError("Name the tenant with ?tenant_id=, or send one of its keys.")
    if tenant_id not in services.keyring.tenant_names:
        raise GatewayError("tenant_not_found", f"No tenant has the id {tenant_id}.")
    return build_json_response(services.audit_service.get_public_keys(tenant_id))


async def _get_summary(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    return build_json_response(await get_services(request).audit_service.get_summary(tenant_id))


ROUTES = [
    Route("/v1/audit/export", _export_ledger),
    Route("/v1/audit/pubkey", _get_public_keys),
    Route("/v1/audit/summary", _get_summary),
]

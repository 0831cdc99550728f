"""Routes that search traces, read their spans and erase them."""

from typing import Any

from sqlalchemy import Connection
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.errors import GatewayError
from tracelane.server.erasure import ErasureRequest, erase_traces
from tracelane.server.requests import authenticate_request, get_services, parse_body, parse_query
from tracelane.server.responses import build_json_response
from tracelane.store.spans import get_trace_spans
from tracelane.traces.search import TraceQuery
from tracelane.traces.serializers import serialize_span


async def _list_traces(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    query = parse_query(TraceQuery, request)
    return build_json_response(await get_services(request).database.read(query.fetch_page, tenant_id))


async def _list_spans(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    trace_id = request.path_params["trace_id"].replace("-", "").lower()
    spans = await get_services(request).database.read(_read_serialized_spans, tenant_id, trace_id)
    if not spans:
        message = f"This key's tenant has no trace {trace_id[:64]}. `tlane traces` lists them."
        raise GatewayError("trace_not_found", message)
    return build_json_response(spans)


def _read_serialized_spans(connection: Connection, tenant_id: str, trace_id: str) -> list[dict[str, Any]]:
    return [serialize_span(row) for row in get_trace_spans(connection, tenant_id, trace_id)]


async def _delete_traces(request: Request) -> Response:
    api_key = authenticate_request(request, "admin")
    # The id is in the body, because proxies log URLs.
    erasure_request = await parse_body(ErasureRequest, request)
    return build_json_response(await erase_traces(get_services(request).writer, api_key, erasure_request))


ROUTES = [
    Route("/v1/traces", _list_traces),
    Route("/v1/traces/delete", _delete_traces, methods=["POST"]),
    Route("/v1/traces/{trace_id}/spans", _list_spans),
]

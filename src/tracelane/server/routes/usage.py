"""The route for a tenant's usage totals."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.server.requests import authenticate_request, get_services, parse_query
from tracelane.server.responses import build_json_response
from tracelane.traces.usage import UsageQuery, build_usage_report, serialize_usage_report


async def _get_usage(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    query = parse_query(UsageQuery, request)
    services = get_services(request)
    await services.failures.flush()
    report = await services.database.read(build_usage_report, tenant_id, query)
    return build_json_response(serialize_usage_report(report, services.keyring.get_key_names(tenant_id)))


ROUTES = [Route("/v1/usage", _get_usage)]

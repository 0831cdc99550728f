"""Routes that manage keys, which need the master key, and one that identifies any key."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.errors import GatewayError
from tracelane.keys.keyring import MASTER_KEY_ID, CreateKeyRequest
from tracelane.keys.limiter import get_current_month
from tracelane.server.requests import authenticate_request, get_services, parse_body
from tracelane.server.responses import build_json_response
from tracelane.server.services import GatewayServices
from tracelane.store.keys import ApiKey
from tracelane.store.limits import get_monthly_spend
from tracelane.traces.serializers import format_timestamp
from tracelens.llm.pricing import NANO_USD_PER_USD


async def _get_identity(request: Request) -> Response:
    api_key = authenticate_request(request, None)
    identity = {
        "tenant_id": api_key.tenant_id,
        "auth_method": "master_key" if api_key.id == MASTER_KEY_ID else "api_key",
        "key_id": api_key.id,
        "scope": api_key.scopes.split(),
    }
    return build_json_response(identity)


async def _create_key(request: Request) -> Response:
    _require_master_key(request)
    body = await parse_body(CreateKeyRequest, request)
    api_key, secret = await get_services(request).keyring.create_key(body)
    serialized_key = _serialize_key(api_key, body.tenant, spent_nano_usd=0)
    return build_json_response(serialized_key | {"rawKey": secret}, 201, {"cache-control": "no-store"})


async def _list_keys(request: Request) -> Response:
    _require_master_key(request)
    services = get_services(request)
    return build_json_response(await _serialize_keys_with_spend(services, services.keyring.list_keys()))


async def _get_key(request: Request) -> Response:
    _require_master_key(request)
    services = get_services(request)
    api_key = services.keyring.get_key(request.path_params["key_id"])
    (serialized_key,) = await _serialize_keys_with_spend(services, [api_key])
    return build_json_response(serialized_key)


async def _revoke_key(request: Request) -> Response:
    _require_master_key(request)
    await get_services(request).keyring.revoke_key(request.path_params["key_id"])
    return Response(status_code=204)


def _require_master_key(request: Request) -> None:
    if authenticate_request(request, None).id != MASTER_KEY_ID:
        message = 'Only the master key manages keys. Pass --token "$TRACELANE_MASTER_KEY".'
        raise GatewayError("master_key_required", message)


async def _serialize_keys_with_spend(services: GatewayServices, api_keys: list[ApiKey]) -> list[dict[str, Any]]:
    spend_by_key_id = await services.database.read(get_monthly_spend, get_current_month())
    tenant_names = services.keyring.tenant_names
    return [
        _serialize_key(api_key, tenant_names[api_key.tenant_id], spend_by_key_id.get(api_key.id, 0))
        for api_key in api_keys
    ]


def _serialize_key(api_key: ApiKey, tenant_name: str, spent_nano_usd: int) -> dict[str, Any]:
    return {
        "id": api_key.id,
        "name": api_key.name,
        "keyPrefix": api_key.prefix,
        "tenant": tenant_name,
        "tenantId": api_key.tenant_id,
        "scope": api_key.scopes.split(),
        "state": api_key.state,
        "createdAt": format_timestamp(api_key.created_us),
        "expiresAt": format_timestamp(api_key.expires_us) if api_key.expires_us else None,
        "rateLimitRpm": api_key.rate_limit_rpm,
        "budgetUsdMonthly": api_key.budget_usd_monthly,
        "spentUsdThisMonth": spent_nano_usd / NANO_USD_PER_USD,
    }


ROUTES = [
    Route("/v1/auth/whoami", _get_identity),
    Route("/v1/keys", _create_key, methods=["POST"]),
    Route("/v1/keys", _list_keys),
    Route("/v1/keys/{key_id}", _get_key),
    Route("/v1/keys/{key_id}", _revoke_key, methods=["DELETE"]),
]

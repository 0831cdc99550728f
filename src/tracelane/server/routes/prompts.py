"""Routes for prompt versions, environments and releases."""

from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.keys.keyring import require_scope
from tracelane.prompts import serializers, versions
from tracelane.prompts.names import EnvironmentName
from tracelane.prompts.schemas import CreateVersionRequest, PromotionRequest, PromotionRequirements, RollbackRequest
from tracelane.releases.policy import set_policy
from tracelane.releases.promotion import get_rejection_error, promote_version, roll_back_version
from tracelane.server.requests import authenticate_request, get_services, parse_body, parse_query
from tracelane.server.responses import build_json_response, get_http_status
from tracelane.store.keys import ApiKey
from tracelens.core.record import Record


class _PromptQuery(Record):
    env: EnvironmentName = "production"
    limit: int = Field(default=50, ge=1, le=500)


async def _list_prompts(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    return build_json_response(await get_services(request).database.read(serializers.list_prompts, tenant_id))


async def _get_served_version(request: Request) -> Response:
    api_key = authenticate_request(request, None)
    if "prompt" not in api_key.scopes:
        require_scope(api_key, "read")
    query = parse_query(_PromptQuery, request)
    version = await get_services(request).database.read(
        versions.get_served_version, api_key.tenant_id, request.path_params["name"], query.env
    )
    return build_json_response(serializers.serialize_version(version), headers={"cache-control": "no-store"})


async def _get_version(request: Request) -> Response:
    tenant_id, name = _authorize_read(request)
    version_reference = request.path_params["version"]
    version = await get_services(request).database.read(versions.get_version, tenant_id, name, version_reference)
    return build_json_response(serializers.serialize_version(version))


async def _list_versions(request: Request) -> Response:
    tenant_id, name = _authorize_read(request)
    limit = parse_query(_PromptQuery, request).limit
    prompt_versions = await get_services(request).database.read(serializers.list_versions, tenant_id, name, limit)
    return build_json_response(prompt_versions)


async def _list_release_history(request: Request) -> Response:
    tenant_id, name = _authorize_read(request)
    limit = parse_query(_PromptQuery, request).limit
    history = await get_services(request).database.read(serializers.list_release_history, tenant_id, name, limit)
    return build_json_response(history)


async def _list_environments(request: Request) -> Response:
    tenant_id, name = _authorize_read(request)
    environments = await get_services(request).database.read(serializers.list_environments, tenant_id, name)
    return build_json_response(environments)


async def _create_version(request: Request) -> Response:
    api_key, name = _authorize_write(request)
    body = await parse_body(CreateVersionRequest, request)
    services = get_services(request)
    version = await services.writer.run_transaction(versions.create_version, api_key, name, body)
    (serialized_version,) = await services.database.read(serializers.serialize_versions_with_environments, [version])
    return build_json_response(serialized_version, 201)


async def _withdraw_prompt(request: Request) -> Response:
    api_key, name = _authorize_write(request)
    await get_services(request).writer.run_transaction(versions.withdraw_prompt, api_key, name)
    return Response(status_code=204)


async def _promote_version(request: Request) -> Response:
    api_key, name = _authorize_write(request)
    body = await parse_body(PromotionRequest, request)
    services = get_services(request)
    decision = await services.writer.run_transaction(promote_version, services.proxy.router, api_key, name, body)
    return _build_decision_response(decision)


async def _roll_back_version(request: Request) -> Response:
    api_key, name = _authorize_write(request)
    body = await parse_body(RollbackRequest, request)
    decision = await get_services(request).writer.run_transaction(roll_back_version, api_key, name, body)
    return _build_decision_response(decision)


async def _set_or_delete_policy(request: Request) -> Response:
    api_key, name = _authorize_write(request)
    query = parse_query(_PromptQuery, request)
    requirements = await parse_body(PromotionRequirements, request) if request.method == "PUT" else None
    await get_services(request).writer.run_transaction(set_policy, api_key, name, query.env, requirements)
    return Response(status_code=204)


def _authorize_read(request: Request) -> tuple[str, str]:
    """Require the scope `read`, and return the key's tenant id and the prompt name in the path."""
    return authenticate_request(request, "read").tenant_id, request.path_params["name"]


def _authorize_write(request: Request) -> tuple[ApiKey, str]:
    """Require the scope `admin`, and return the key and the prompt name in the path."""
    return authenticate_request(request, "admin"), request.path_params["name"]


def _build_decision_response(decision: dict[str, Any]) -> Response:
    if error := get_rejection_error(decision):
        return build_json_response(decision | {"error": error.code, "message": str(error)}, get_http_status(error))
    return build_json_response(decision)


_PROMPT_PATH = "/v1/prompts/{name}"
ROUTES = [
    Route("/v1/prompts", _list_prompts),
    Route(_PROMPT_PATH, _get_served_version),
    Route(_PROMPT_PATH, _withdraw_prompt, methods=["DELETE"]),
    Route(f"{_PROMPT_PATH}/configuration", _get_served_version),
    Route(f"{_PROMPT_PATH}/versions", _list_versions),
    Route(f"{_PROMPT_PATH}/versions", _create_version, methods=["POST"]),
    Route(f"{_PROMPT_PATH}/versions/{{version}}", _get_version),
    Route(f"{_PROMPT_PATH}/history", _list_release_history),
    Route(f"{_PROMPT_PATH}/environments", _list_environments),
    Route(f"{_PROMPT_PATH}/promote", _promote_version, methods=["POST"]),
    Route(f"{_PROMPT_PATH}/rollback", _roll_back_version, methods=["POST"]),
    Route(f"{_PROMPT_PATH}/policy", _set_or_delete_policy, methods=["PUT", "DELETE"]),
]

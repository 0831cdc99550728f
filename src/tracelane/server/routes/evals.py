"""Routes that start, read, cancel and publish eval runs."""

from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.evals.lifecycle import save_run
from tracelane.evals.schemas import EvalRequest
from tracelane.evals.serializers import CaseFilter, get_run_details, list_recent_runs, serialize_run
from tracelane.prompts.schemas import Label
from tracelane.server.requests import authenticate_request, get_services, parse_body, parse_query
from tracelane.server.responses import build_json_response
from tracelens.core.record import Record

_ALL_PROMPTS = "_"
_DEFAULT_RUN_LIMIT = 20
_MAX_RUN_LIMIT = 200


class _EvalQuery(Record):
    limit: int | None = Field(default=None, ge=0, le=10**9)
    offset: int = Field(default=0, ge=0, le=10**9)
    cases: CaseFilter = "all"
    wait: float = Field(default=0, ge=0, le=25)
    """The long-polling timeout: the seconds for which to delay the response while the run is in progress."""


class _PublishRequest(Record):
    results: dict[str, Any]
    prompt_version_id: Label | None = None


async def _start_run(request: Request) -> Response:
    api_key = authenticate_request(request, "admin")
    body = await parse_body(EvalRequest, request)
    plan = await get_services(request).evals.start_run(api_key, request.path_params["name"], body)
    plan_summary = {
        "cases": plan.run.requested_cases,
        "provider_calls": plan.provider_call_count,
        "dataset_snapshot_id": plan.run.snapshot_id,
        "warnings": plan.warnings,
    }
    return build_json_response(serialize_run(plan.run) | plan_summary, 202)


async def _list_runs(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    prompt_name = request.path_params["name"]
    limit = min(parse_query(_EvalQuery, request).limit or _DEFAULT_RUN_LIMIT, _MAX_RUN_LIMIT)
    filters = {} if prompt_name == _ALL_PROMPTS else {"prompt": prompt_name}
    runs = await get_services(request).database.read(list_recent_runs, tenant_id, limit, **filters)
    return build_json_response(runs)


async def _get_run(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    run_id = request.path_params["run_id"]
    query = parse_query(_EvalQuery, request)
    services = get_services(request)
    await services.evals.wait_for_run(tenant_id, run_id, query.wait)
    run = await services.database.read(get_run_details, tenant_id, run_id, query.cases, query.offset, query.limit)
    return build_json_response(run)


async def _cancel_run(request: Request) -> Response:
    tenant_id = authenticate_request(request, "admin").tenant_id
    await get_services(request).evals.cancel_run(tenant_id, request.path_params["run_id"])
    return Response(status_code=204)


async def _publish_run(request: Request) -> Response:
    from tracelane.evals.publishing import build_published_run  # imports the gate, which most gateways never need

    api_key = authenticate_request(request, "admin")
    body = await parse_body(_PublishRequest, request)
    services = get_services(request)
    run, case_results, warnings = await services.database.read(
        build_published_run,
        services.proxy.router,
        api_key,
        request.path_params["name"],
        body.results,
        body.prompt_version_id,
    )
    await services.writer.run_transaction(save_run, run, case_results)
    return build_json_response(serialize_run(run) | {"warnings": warnings}, 201)


_EVALS_PATH = "/v1/prompts/{name}/evals"
ROUTES = [
    Route(_EVALS_PATH, _list_runs),
    Route(_EVALS_PATH, _start_run, methods=["POST"]),
    Route(f"{_EVALS_PATH}/publish", _publish_run, methods=["POST"]),
    Route(f"{_EVALS_PATH}/{{run_id}}", _get_run),
    Route(f"{_EVALS_PATH}/{{run_id}}", _cancel_run, methods=["DELETE"]),
]

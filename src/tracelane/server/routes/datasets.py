"""Routes for datasets, their cases and their snapshots."""

import asyncio

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tracelane.datasets import cases, jsonl, service
from tracelane.datasets.case_identity import import_cases
from tracelane.datasets.from_traces import TraceCaseRequest, add_case_from_trace
from tracelane.keys.keyring import KeyScope
from tracelane.server.requests import (
    authenticate_request,
    decompress_body,
    get_services,
    parse_body,
    parse_query,
    read_body,
)
from tracelane.server.responses import build_json_response
from tracelens.core.record import Record
from tracelens.loaders.columns import DEFAULT_INPUT_FIELD, ColumnOptions
from tracelens.support.errors import InputError


class _DatasetQuery(Record):
    name: str | None = None
    snapshot: str | None = None
    format: jsonl.JsonlFormat = "jsonl"
    limit: int = Field(default=50, ge=1, le=200)
    cursor: int = Field(default=0, ge=0, lt=2**62)


class _ImportQuery(_DatasetQuery):
    filename: str | None = Field(default=None, pattern=r"^[^\x00]{1,255}$")
    """The name of the eval set file that the body is. Its suffix selects the format."""
    input_field: str = DEFAULT_INPUT_FIELD
    expected_field: str | None = None


async def _create_dataset(request: Request) -> Response:
    tenant_id = authenticate_request(request, "admin").tenant_id
    body = await parse_body(service.CreateDatasetRequest, request)
    dataset = await get_services(request).writer.run_transaction(service.create_dataset, tenant_id, body)
    return build_json_response({"dataset_id": dataset.id}, 201)


async def _list_datasets(request: Request) -> Response:
    tenant_id = authenticate_request(request, "read").tenant_id
    query = parse_query(_DatasetQuery, request)
    datasets = await get_services(request).database.read(service.list_datasets, tenant_id, query.name)
    end_index = query.cursor + query.limit
    page = {
        "datasets": datasets[query.cursor : end_index],
        "next_cursor": str(end_index) if end_index < len(datasets) else None,
        "total": len(datasets),
    }
    return build_json_response(page)


async def _get_dataset(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "read")
    dataset = await get_services(request).database.read(service.describe_dataset, tenant_id, dataset_id)
    return build_json_response(dataset)


async def _delete_dataset(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "admin")
    await get_services(request).writer.run_transaction(service.delete_dataset, tenant_id, dataset_id)
    return Response(status_code=204)


async def _import_cases(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "admin")
    query = parse_query(_ImportQuery, request)
    body = decompress_body(await read_body(request.headers, request.receive), request.headers)
    options = ColumnOptions(query.input_field, expected_field=query.expected_field)
    if query.filename:
        valid_cases, rejections = await asyncio.to_thread(jsonl.parse_file, body, query.filename, options)
    elif options != ColumnOptions():
        raise InputError(
            "input_field and expected_field have no effect without filename, such as filename=tasks.jsonl."
        )
    else:
        valid_cases, rejections = await asyncio.to_thread(jsonl.parse_cases, body, query.format)
    counts = await get_services(request).writer.run_transaction(import_cases, tenant_id, dataset_id, valid_cases)
    return build_json_response(counts | rejections)


async def _export_cases(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "read")
    query = parse_query(_DatasetQuery, request)
    stored_cases, _ = await get_services(request).database.read(cases.read_cases, tenant_id, dataset_id, query.snapshot)
    content = await asyncio.to_thread(jsonl.serialize_cases, stored_cases, query.format)
    return Response(content, media_type="application/x-ndjson")


async def _list_items(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "read")
    query = parse_query(_DatasetQuery, request)
    page = await get_services(request).database.read(
        jsonl.get_item_page, tenant_id, dataset_id, query.snapshot, query.cursor, query.limit
    )
    return build_json_response(page)


async def _add_item(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "admin")
    body = await parse_body(TraceCaseRequest, request)
    services = get_services(request)
    result = await add_case_from_trace(services.database, services.writer, tenant_id, dataset_id, body)
    return build_json_response(result, 201 if result["added"] else 200)


async def _update_or_delete_item(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "admin")
    item_id = request.path_params["item"]
    writer = get_services(request).writer
    if request.method == "DELETE":
        await writer.run_transaction(cases.delete_case, tenant_id, dataset_id, item_id)
    else:
        body = await parse_body(cases.UpdateCaseRequest, request)
        await writer.run_transaction(cases.update_case, tenant_id, dataset_id, item_id, body)
    return Response(status_code=204)


async def _create_snapshot(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "admin")
    services = get_services(request)
    snapshot = await service.freeze_dataset(services.database, services.writer, tenant_id, dataset_id)
    return build_json_response(snapshot, 201 if snapshot["created"] else 200)


async def _list_snapshots(request: Request) -> Response:
    tenant_id, dataset_id = _authorize_dataset(request, "read")
    snapshots = await get_services(request).database.read(service.list_snapshots, tenant_id, dataset_id)
    return build_json_response({"snapshots": snapshots, "total": len(snapshots)})


def _authorize_dataset(request: Request, scope: KeyScope) -> tuple[str, str]:
    """Require a key with `scope`, and return its tenant id and the dataset id in the path."""
    return authenticate_request(request, scope).tenant_id, request.path_params["dataset_id"]


_DATASET_PATH = "/v1/datasets/{dataset_id}"
ROUTES = [
    Route("/v1/datasets", _list_datasets),
    Route("/v1/datasets", _create_dataset, methods=["POST"]),
    Route(_DATASET_PATH, _get_dataset),
    Route(_DATASET_PATH, _delete_dataset, methods=["DELETE"]),
    Route(f"{_DATASET_PATH}/import", _import_cases, methods=["POST"]),
    Route(f"{_DATASET_PATH}/export", _export_cases),
    Route(f"{_DATASET_PATH}/items", _list_items),
    Route(f"{_DATASET_PATH}/items", _add_item, methods=["POST"]),
    Route(f"{_DATASET_PATH}/items/{{item:path}}", _update_or_delete_item, methods=["PATCH", "DELETE"]),
    Route(f"{_DATASET_PATH}/snapshots", _list_snapshots),
    Route(f"{_DATASET_PATH}/snapshots", _create_snapshot, methods=["POST"]),
]

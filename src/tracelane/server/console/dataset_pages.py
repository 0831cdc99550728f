"""Pages for datasets, their cases and their snapshots."""

from starlette.responses import Response

from tracelane.datasets.cases import UpdateCaseRequest, delete_case, read_cases, update_case
from tracelane.datasets.jsonl import get_item_page
from tracelane.datasets.service import describe_dataset, freeze_dataset, list_datasets, list_snapshots
from tracelane.server.console.context import PAGE_SIZE, PageContext, build_page_route
from tracelane.server.console.rendering import build_download_headers


async def _show_datasets(page: PageContext) -> Response:
    datasets = await page.services.database.read(list_datasets, page.tenant_id)
    return await page.render_page("datasets.html", datasets=datasets)


async def _show_dataset(page: PageContext) -> Response:
    database = page.services.database
    dataset_id = page.get_path_param("dataset_id")
    snapshot_reference = page.query.get("snapshot")
    cursor = page.parse_int_param("cursor")
    case_page = await database.read(get_item_page, page.tenant_id, dataset_id, snapshot_reference, cursor, PAGE_SIZE)
    dataset = await database.read(describe_dataset, page.tenant_id, dataset_id)
    snapshots = await database.read(list_snapshots, page.tenant_id, dataset_id)
    return await page.render_page("dataset.html", dataset=dataset, snapshots=snapshots, case_page=case_page)


async def _export_dataset(page: PageContext) -> Response:
    dataset_id = page.get_path_param("dataset_id")
    cases, _ = await page.services.database.read(read_cases, page.tenant_id, dataset_id, page.query.get("snapshot"))
    tasks_json = "[\n" + ",\n".join(case.task for case in cases) + "\n]\n"
    return Response(tasks_json, headers=build_download_headers("tasks.json"), media_type="application/json")


async def _freeze_dataset(page: PageContext) -> str:
    services = page.services
    await freeze_dataset(services.database, services.writer, page.tenant_id, page.get_path_param("dataset_id"))
    return page.build_url(done="frozen")


async def _set_expected_output(page: PageContext) -> str:
    dataset_id = page.get_path_param("dataset_id")
    item_id = page.form.get("item", "")
    request = UpdateCaseRequest(expected_output=page.form.get("expected"))
    await page.services.writer.run_transaction(update_case, page.tenant_id, dataset_id, item_id, request)
    return page.build_url(done="saved")


async def _remove_case(page: PageContext) -> str:
    dataset_id = page.get_path_param("dataset_id")
    item_id = page.form.get("item", "")
    await page.services.writer.run_transaction(delete_case, page.tenant_id, dataset_id, item_id)
    return page.build_url(done="removed")


ROUTES = [
    build_page_route("/datasets", _show_datasets),
    build_page_route(
        "/datasets/{dataset_id}",
        _show_dataset,
        {"freeze": _freeze_dataset, "expect": _set_expected_output, "remove": _remove_case},
    ),
    build_page_route("/datasets/{dataset_id}/export", _export_dataset),
]

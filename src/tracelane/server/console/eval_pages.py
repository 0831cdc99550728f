"""Pages for starting, viewing and comparing eval runs."""

from typing import Any, get_args

from sqlalchemy import Connection
from starlette.responses import Response

from tracelane.datasets.service import list_datasets
from tracelane.evals.lifecycle import get_run
from tracelane.evals.schemas import EvalRequest
from tracelane.evals.serializers import CaseFilter, compare_runs, get_run_details, list_recent_runs
from tracelane.prompts.names import ENVIRONMENTS
from tracelane.prompts.serializers import list_prompts
from tracelane.server.console.context import PAGE_SIZE, PageContext, build_page_route
from tracelane.server.console.prompt_pages import promote_from_form
from tracelane.store.evals import EvalRun, run_repository
from tracelens.support.errors import InputError
from tracelens.support.json_reader import parse_strict_json
from tracelens.support.validation import validate_model

_MAX_LISTED_RUNS = 200
_MAX_COMPARISON_OPTIONS = 20
_CASE_FILTERS: tuple[CaseFilter, ...] = get_args(CaseFilter)


async def _show_runs(page: PageContext) -> Response:
    filters = page.get_query_params("prompt", "dataset_id")
    runs = await page.services.database.read(list_recent_runs, page.tenant_id, _MAX_LISTED_RUNS, **filters)
    return await page.render_page("runs.html", runs=runs)


async def _show_run(page: PageContext) -> Response:
    database = page.services.database
    run = await database.read(get_run, page.tenant_id, page.get_path_param("run_id"))
    case_filter = _get_case_filter(page, run)
    offset = page.parse_int_param("from")
    # One extra case shows the template whether there is a next page.
    run_details = await database.read(get_run_details, page.tenant_id, run.id, case_filter, offset, PAGE_SIZE + 1)
    recent_runs = await database.read(list_recent_runs, page.tenant_id, _MAX_COMPARISON_OPTIONS, prompt=run.prompt)
    return await page.render_page(
        "run.html",
        run=run_details,
        case_filter=case_filter,
        offset=offset,
        recent_runs=recent_runs,
        environment_names=ENVIRONMENTS,
    )


def _get_case_filter(page: PageContext, run: EvalRun) -> CaseFilter:
    for case_filter in _CASE_FILTERS:
        if case_filter == page.query.get("cases"):
            return case_filter
    return "failing" if run.fail_count or run.error_count else "all"


async def _show_comparison(page: PageContext) -> Response:
    run_ids = page.request.query_params.getlist("run")
    if len(run_ids) != 2:
        raise InputError("Choose exactly two runs to compare.")
    offset = page.parse_int_param("from")
    comparison = await page.services.database.read(compare_runs, page.tenant_id, run_ids, offset, PAGE_SIZE)
    return await page.render_page("compare.html", **comparison, offset=offset)


async def _show_run_form(page: PageContext) -> Response:
    form_options = await page.services.database.read(_load_form_options, page.tenant_id, page.query.get("prompt"))
    return await page.render_page("new_run.html", **form_options, environment_names=ENVIRONMENTS)


def _load_form_options(connection: Connection, tenant_id: str, prompt: str | None) -> dict[str, Any]:
    """Return the form's template variables. The last run supplies the defaults, since most runs repeat its suite."""
    filters = {"tenant_id": tenant_id, "source": "gateway"}
    if prompt:
        filters["prompt"] = prompt
    latest_runs = run_repository.list_descending(connection, "started_us", 1, **filters)
    return {
        "prompts": list_prompts(connection, tenant_id),
        "datasets": list_datasets(connection, tenant_id),
        "last_run": latest_runs[0] if latest_runs else None,
    }


async def _start_run(page: PageContext) -> str:
    prompt, _, version_number = page.form.get("version", "").partition("@")
    try:
        assertions = parse_strict_json(page.form.get("assertions", "[]"))
        threshold = float(page.form.get("threshold", ""))
    except ValueError as error:
        raise InputError(f"The assertions must be JSON, and the threshold a number: {error}") from None
    fields = {
        "prompt_version_id": version_number,
        "assertions": assertions,
        "threshold": threshold,
        "cases": {"source": "dataset", "dataset_id": page.form.get("dataset")},
        **page.get_form_fields("model", "against"),
    }
    plan = await page.services.evals.start_run(page.api_key, prompt, validate_model(EvalRequest, fields, "the form"))
    return f"/evals/{plan.run.id}"


async def _cancel_run(page: PageContext) -> str:
    await page.services.evals.cancel_run(page.tenant_id, page.get_path_param("run_id"))
    return page.build_url()


async def _promote_version(page: PageContext) -> str:
    run = await page.services.database.read(get_run, page.tenant_id, page.get_path_param("run_id"))
    return await promote_from_form(page, run.prompt)


ROUTES = [
    build_page_route("/evals", _show_runs),
    build_page_route("/evals/new", _show_run_form, {"start": _start_run}),
    build_page_route("/evals/compare", _show_comparison),
    build_page_route("/evals/{run_id}", _show_run, {"cancel": _cancel_run, "promote": _promote_version}),
]

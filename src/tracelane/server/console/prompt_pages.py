"""Pages for prompts: versions, environments, promotion and rollback."""

from typing import Any

from sqlalchemy import Connection
from starlette.responses import Response

from tracelane.datasets.service import list_datasets
from tracelane.evals.serializers import list_recent_runs
from tracelane.prompts.diff import diff_versions
from tracelane.prompts.names import ENVIRONMENTS
from tracelane.prompts.schemas import CreateVersionRequest, PromotionRequest, RollbackRequest
from tracelane.prompts.serializers import (
    list_environments,
    list_prompts,
    list_release_history,
    list_versions,
    serialize_version,
)
from tracelane.prompts.versions import create_version, get_version
from tracelane.releases.promotion import get_rejection_error, promote_version, roll_back_version
from tracelane.server.console.context import PAGE_SIZE, PageContext, build_page_route
from tracelens.support.validation import validate_model

_MAX_LISTED_RUNS = 20


async def _show_prompts(page: PageContext) -> Response:
    prompts = await page.services.database.read(list_prompts, page.tenant_id)
    return await page.render_page("prompts.html", prompts=prompts, environment_names=ENVIRONMENTS)


async def _show_prompt(page: PageContext) -> Response:
    variables = await page.services.database.read(
        _load_prompt_details,
        page.tenant_id,
        page.get_path_param("name"),
        version_reference=page.query.get("version"),
        base_reference=page.query.get("against"),
    )
    return await page.render_page("prompt.html", **variables, environment_names=ENVIRONMENTS)


def _load_prompt_details(
    connection: Connection, tenant_id: str, prompt: str, version_reference: str | None, base_reference: str | None
) -> dict[str, Any]:
    """Return the template variables for one version, by default the latest, with its diff against `base_reference`."""
    versions = list_versions(connection, tenant_id, prompt, PAGE_SIZE)
    environments = list_environments(connection, tenant_id, prompt)
    version = versions[0]
    if version_reference:
        version = serialize_version(get_version(connection, tenant_id, prompt, version_reference))
    base_reference = base_reference or _get_default_diff_base(version["version_number"], environments)
    base_version = None
    if base_reference:
        base_version = serialize_version(get_version(connection, tenant_id, prompt, base_reference))
    return {
        "prompt_name": prompt,
        "versions": versions,
        "version": version,
        "base_version": base_version,
        "diff_lines": diff_versions(base_version, version) if base_version else [],
        "environments": environments,
        "history": list_release_history(connection, tenant_id, prompt, PAGE_SIZE),
        "runs": list_recent_runs(connection, tenant_id, _MAX_LISTED_RUNS, version_id=version["prompt_version_id"]),
        "dataset_names": {dataset["dataset_id"]: dataset["name"] for dataset in list_datasets(connection, tenant_id)},
    }


def _get_default_diff_base(version_number: int, environments: list[dict[str, Any]]) -> str | None:
    """Return the production version if it differs, to show what a promotion would change, or else the previous one."""
    production_decision = environments[ENVIRONMENTS.index("production")]["decision"]
    if production_decision and production_decision["to_version_number"] != version_number:
        return str(production_decision["to_version_number"])
    return str(version_number - 1) if version_number > 1 else None


async def promote_from_form(page: PageContext, prompt: str) -> str:
    """Run the promotion that the submitted form describes, and return the URL to redirect to."""
    request = validate_model(PromotionRequest, page.get_form_fields(*PromotionRequest.model_fields), "the form")
    router = page.services.proxy.router
    decision = await page.services.writer.run_transaction(promote_version, router, page.api_key, prompt, request)
    if error := get_rejection_error(decision):
        raise error
    return _build_version_url(prompt, decision["to_version_number"], "promoted")


async def _promote_version(page: PageContext) -> str:
    return await promote_from_form(page, page.get_path_param("name"))


async def _roll_back_version(page: PageContext) -> str:
    prompt = page.get_path_param("name")
    request = validate_model(RollbackRequest, page.get_form_fields(*RollbackRequest.model_fields), "the form")
    decision = await page.services.writer.run_transaction(roll_back_version, page.api_key, prompt, request)
    if error := get_rejection_error(decision):
        raise error
    return _build_version_url(prompt, decision["to_version_number"], "rolled-back")


async def _create_version(page: PageContext) -> str:
    prompt = page.request.path_params.get("name") or page.form.get("name", "").strip()
    fields = page.get_form_fields(*CreateVersionRequest.model_fields)
    fields["template_variables"] = page.form.get("variables", "").replace(",", " ").split()
    request = validate_model(CreateVersionRequest, fields, "the form")
    version = await page.services.writer.run_transaction(create_version, page.api_key, prompt, request)
    return _build_version_url(prompt, version.number, "saved")


def _build_version_url(prompt: str, version_number: int, success_message_key: str) -> str:
    return f"/prompts/{prompt}?version={version_number}&done={success_message_key}"


ROUTES = [
    build_page_route("/prompts", _show_prompts, {"create": _create_version}),
    build_page_route(
        "/prompts/{name}",
        _show_prompt,
        {"promote": _promote_version, "roll-back": _roll_back_version, "create": _create_version},
    ),
]

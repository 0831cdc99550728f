"""The ledger page, with recent rows and the signed head, and the ledger download."""

import json

from starlette.responses import Response, StreamingResponse

from tracelane.server.console.context import PAGE_SIZE, PageContext, build_page_route
from tracelane.server.console.rendering import build_download_headers

# Maps each tab to the `model_calls` argument of `list_recent_rows`.
_MODEL_CALL_FILTERS = {"changes": False, "calls": True, "all": None}


async def _show_ledger(page: PageContext) -> Response:
    audit_service = page.services.audit_service
    selected_tab = page.query.get("rows", "changes")
    rows = await audit_service.list_recent_rows(
        page.tenant_id,
        limit=PAGE_SIZE,
        before_seq=page.parse_int_param("before") or None,
        model_calls=_MODEL_CALL_FILTERS.get(selected_tab),
    )
    return await page.render_page(
        "ledger.html",
        rows=[(row, json.loads(row.payload)) for row in rows],
        selected_tab=selected_tab,
        signed_head=await audit_service.get_signed_head(page.tenant_id),
        public_key=audit_service.get_public_keys(page.tenant_id)["ed25519_pubkey_b64"],
    )


async def _export_ledger(page: PageContext) -> Response:
    export = await page.services.audit_service.export_ledger(page.tenant_id)
    return StreamingResponse(export, headers=build_download_headers("ledger.ndjson"), media_type="application/x-ndjson")


ROUTES = [build_page_route("/ledger", _show_ledger), build_page_route("/ledger/export", _export_ledger)]

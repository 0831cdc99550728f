"""Pages for searching traces, and for viewing one trace and its spans."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from sqlalchemy import Connection
from starlette.responses import RedirectResponse, Response

from tracelane.datasets.from_traces import TraceCaseRequest, add_case_from_trace, remove_trailing_tool_calls
from tracelane.datasets.service import CreateDatasetRequest, freeze_dataset, list_datasets
from tracelane.errors import GatewayError
from tracelane.server.console.context import PageContext, build_page_route
from tracelane.server.console.rendering import SECURITY_HEADERS
from tracelane.server.responses import build_json_response
from tracelane.store.spans import STATUS_ERROR, SpanRow, find_span, get_span_summaries
from tracelane.traces.failures import get_error_details, list_failed_attempts
from tracelane.traces.search import TraceQuery
from tracelane.traces.serializers import serialize_span, serialize_trace
from tracelane.traces.tree import walk_span_tree
from tracelens.core.span_attributes import TOOL_ARGUMENT_ATTRIBUTES, TOOL_RESULT_ATTRIBUTES, get_first_attribute
from tracelens.core.span_messages import decode_json_attribute, is_message_attribute, parse_messages
from tracelens.support.validation import validate_model

_SPAN_PAGE_SIZE = 300
_TRACE_ID_PATTERN = re.compile("[0-9a-f]{32}")
_TIME_WINDOWS = {
    "15m": timedelta(minutes=15),
    "1h": timedelta(hours=1),
    "24h": timedelta(days=1),
    "7d": timedelta(days=7),
    "30d": timedelta(days=30),
}
# For a span without messages, the attributes that are displayed under each heading.
_VALUE_ATTRIBUTES_BY_HEADING = {"Input": TOOL_ARGUMENT_ATTRIBUTES, "Output": TOOL_RESULT_ATTRIBUTES}


async def _show_traces(page: PageContext) -> Response:
    params: dict[str, Any] = page.get_query_params(*TraceQuery.model_fields)
    # An order id or a hash can have the form of a trace id, so only the id of a stored trace opens its page.
    trace_id = params.get("text", "").strip().replace("-", "").lower()
    if _TRACE_ID_PATTERN.fullmatch(trace_id):
        summaries = await page.services.database.read(get_span_summaries, page.tenant_id, [trace_id])
        if summaries:
            return RedirectResponse(f"/traces/{trace_id}", 303)
    if time_window := _TIME_WINDOWS.get(page.query.get("last", "")):
        params.setdefault("since", datetime.now(UTC) - time_window)
    trace_query = validate_model(TraceQuery, params, "the filter")
    trace_page = await page.services.database.read(trace_query.fetch_page, page.tenant_id, include_inputs=True)
    next_cursor = trace_page["next_cursor"]
    return await page.render_page(
        "traces.html",
        traces=trace_page["traces"],
        next_cursor=next_cursor,
        cursor_time_ms=_parse_cursor_time_ms(next_cursor) if next_cursor else None,
        time_windows=list(_TIME_WINDOWS),
    )


def _parse_cursor_time_ms(cursor: str) -> float:
    start_us, _, _ = cursor.partition("-")
    return int(start_us) / 1000


async def _show_trace(page: PageContext) -> Response:
    waterfall = await page.services.database.read(
        _load_waterfall, page.tenant_id, _get_trace_id(page), page.query.get("span"), page.parse_int_param("from")
    )
    span_details = await _load_span_details(page, waterfall["selected_span_id"])
    return await page.render_page("trace.html", **waterfall, **span_details)


async def _show_span_panel(page: PageContext) -> Response:
    span_details = await _load_span_details(page, page.get_path_param("span_id"))
    return await page.render_page("span.html", **span_details)


async def _show_span_json(page: PageContext) -> Response:
    span = await _get_span(page, page.get_path_param("span_id"))
    return build_json_response(serialize_span(span), headers=SECURITY_HEADERS)


def _load_waterfall(
    connection: Connection, tenant_id: str, trace_id: str, span_id: str | None, offset: int
) -> dict[str, Any]:
    """Return the template variables for the page of spans that contains `span_id`, or else starts at `offset`."""
    spans = get_span_summaries(connection, tenant_id, [trace_id]).get(trace_id)
    if not spans:
        raise GatewayError("trace_not_found", "This tenant has no such trace. It may have expired.")
    spans.sort(key=lambda span: (span.start_us, -span.duration_us))
    rows = list(walk_span_tree([span._mapping for span in spans]))
    span_ids = [span["span_id"] for _, span in rows]
    if span_id in span_ids:
        offset = span_ids.index(span_id) // _SPAN_PAGE_SIZE * _SPAN_PAGE_SIZE
    start_index = min(offset, len(rows) - 1)
    page_rows = rows[start_index : start_index + _SPAN_PAGE_SIZE]
    if not span_id:
        # Select the last model call if the trace fits on one page, and otherwise the page's first span.
        model_call_ids = [span["span_id"] for _, span in page_rows if span["call_source"]]
        span_id = model_call_ids[-1] if model_call_ids and len(rows) <= _SPAN_PAGE_SIZE else span_ids[start_index]
    return {
        "trace": serialize_trace(spans),
        "trace_start_us": spans[0].start_us,
        "selected_span_id": span_id,
        "rows": page_rows,
        "offset": offset,
        "span_page_size": _SPAN_PAGE_SIZE,
    }


async def _load_span_details(page: PageContext, span_id: str) -> dict[str, Any]:
    """Return the template variables of the span panel."""
    span = await _get_span(page, span_id)
    attributes = msgspec.json.decode(span.attributes)
    input_messages = parse_messages(attributes, "input")
    output_messages = parse_messages(attributes, "output")
    return {
        "span": span,
        "failed_attempts": list_failed_attempts(attributes),
        "error_details": get_error_details(attributes) if span.status_code == STATUS_ERROR else {},
        "input_messages": input_messages,
        "output_messages": output_messages,
        "has_trailing_tool_calls": len(remove_trailing_tool_calls(input_messages)) < len(input_messages),
        "values_by_heading": {} if input_messages or output_messages else _get_values_by_heading(attributes),
        "attributes": {name: value for name, value in attributes.items() if not is_message_attribute(name)},
        "details": msgspec.json.decode(span.details or "{}"),
        "datasets": await page.services.database.read(list_datasets, page.tenant_id) if input_messages else [],
    }


def _get_values_by_heading(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        heading: decode_json_attribute(value)
        for heading, names in _VALUE_ATTRIBUTES_BY_HEADING.items()
        if (value := get_first_attribute(attributes, names)) is not None
    }


async def _get_span(page: PageContext, span_id: str) -> SpanRow:
    if span := await page.services.database.read(find_span, page.tenant_id, _get_trace_id(page), span_id):
        return span
    raise GatewayError("span_not_found", "This trace has no such span.")


def _get_trace_id(page: PageContext) -> str:
    return page.get_path_param("trace_id").replace("-", "").lower()


async def _add_case(page: PageContext) -> str:
    services = page.services
    form = page.form
    dataset_request = validate_model(CreateDatasetRequest, {"name": form.get("dataset", "").strip()}, "the dataset")
    fields = {
        "trace_id": _get_trace_id(page),
        "span_id": form.get("span"),
        "expected_output": form.get("expected"),
        "include_tool_calls": "include_tool_calls" in form,
    }
    case_request = validate_model(TraceCaseRequest, fields, "the case")
    case = await add_case_from_trace(services.database, services.writer, page.tenant_id, dataset_request, case_request)
    if "freeze" in form:
        await freeze_dataset(services.database, services.writer, page.tenant_id, case["dataset_id"])
    return f"/datasets/{case['dataset_id']}?done=added"


ROUTES = [
    build_page_route("/traces", _show_traces),
    build_page_route("/traces/{trace_id}", _show_trace, {"add-case": _add_case}),
    build_page_route("/traces/{trace_id}/{span_id}/panel", _show_span_panel),
    build_page_route("/traces/{trace_id}/{span_id}/json", _show_span_json),
]

"""The home page: a usage report, or setup instructions if the tenant has no traffic."""

from starlette.responses import Response

from tracelane.formatting import format_usd
from tracelane.server.console.charts import Chart
from tracelane.server.console.context import PageContext, build_page_route
from tracelane.server.console.rendering import format_compact_number, format_duration_us
from tracelane.traces.search import TraceQuery
from tracelane.traces.usage import UsageQuery, UsageReport, build_usage_report
from tracelens.support.validation import validate_model

_DEFAULT_EXAMPLE_MODEL = "gpt-4o-mini"
_LATENCY_PERCENTILES = (50, 95, 99)


async def _show_overview(page: PageContext) -> Response:
    usage_query = validate_model(UsageQuery, page.get_query_params(*UsageQuery.model_fields), "the URL")
    await page.services.failures.flush()
    report = await page.services.database.read(build_usage_report, page.tenant_id, usage_query)
    if not report.sources and not await _has_traces(page):
        return await page.render_page("welcome.html", example_model=_get_example_model(page))
    return await page.render_page(
        "overview.html", report=report, charts=_build_charts(report), key_names=page.key_names
    )


async def _has_traces(page: PageContext) -> bool:
    trace_page = await page.services.database.read(TraceQuery(limit=1).fetch_page, page.tenant_id)
    return bool(trace_page["traces"])


def _get_example_model(page: PageContext) -> str:
    model_names = page.services.proxy.router.deployments_by_name
    return next((name for name in model_names if "*" not in name), _DEFAULT_EXAMPLE_MODEL)


def _build_charts(report: UsageReport) -> list[Chart]:
    period_starts = list(report.periods)
    period_totals = report.periods.values()
    request_series = {
        "succeeded": [totals.call_count - totals.error_count for totals in period_totals],
        "failed": [totals.error_count for totals in period_totals],
    }
    if report.rejections:
        request_series["rejected"] = [totals.rejection_count for totals in period_totals]
    latency_series = {
        f"p{percentile}": [totals.estimate_latency_us(percentile) for totals in period_totals]
        for percentile in _LATENCY_PERCENTILES
    }
    token_series = {
        "input": [totals.input_tokens for totals in period_totals],
        "output": [totals.output_tokens for totals in period_totals],
    }
    cost_series = {"cost": [totals.cost_usd for totals in period_totals]}
    return [
        Chart("Requests", period_starts, request_series, format_compact_number),
        Chart("Latency", period_starts, latency_series, format_duration_us, is_stacked=False, min_axis_limit=2000),
        Chart("Tokens", period_starts, token_series, format_compact_number),
        Chart("Cost", period_starts, cost_series, format_usd, min_axis_limit=0.0001),
    ]


ROUTES = [build_page_route("/", _show_overview)]

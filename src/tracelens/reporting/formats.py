"""The report formats. Each renderer is imported on first use, so that unused formats cost no start-up time."""

from tracelens.results.models import ReportData
from tracelens.support.formatting import format_escaped_json
from tracelens.support.imports import import_object

_RENDERERS = {
    "markdown": "templating.render_markdown",
    "json": "formats.render_json",
    "html": "templating.render_html",
    "ci": "terminal.render_ci_summary",
    "junit": "junit.render_junit",
}
FORMATS = tuple(_RENDERERS)


def render_results(results: ReportData, format_name: str) -> str:
    renderer = import_object(f"tracelens.reporting.{_RENDERERS[format_name]}")
    text: str = renderer(results)
    return text


def render_json(results: ReportData) -> str:
    return format_escaped_json(results.model_dump(mode="json", exclude_unset=True))

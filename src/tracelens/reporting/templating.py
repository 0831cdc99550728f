"""Markdown and HTML reports, rendered from the Jinja templates in `templates/`."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from markupsafe import Markup

from tracelens.reporting.html_view_model import HtmlReportViewModel
from tracelens.reporting.inspection import INVISIBLE_WHITESPACE
from tracelens.reporting.metric_formatting import format_decimal, format_duration, format_metric_value
from tracelens.reporting.view_models import ReportViewModel
from tracelens.results.models import ReportData
from tracelens.support.formatting import escape_control_characters, format_percent, truncate_text
from tracelens.support.git import format_commit

# GitHub rejects a comment of more than 65,536 characters.
_MAX_MARKDOWN_BYTES = 60_000
_MARKDOWN_ROW_LIMITS = (25, 5, 0)
_MAX_MARKDOWN_DIFF_LINES = 20
# An underscore inside a word is not markup, and escaping it would make identifiers hard to read.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$#!]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])")
# A zero-width space after one of these prevents an @mention or an autolink.
_AUTOLINK_PREFIX = re.compile(r"@(?=[a-zA-Z])|:(?=//)|(?<=www)(?=\.)")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render_markdown(results: ReportData) -> str:
    """Render the report with the highest row limit at which it fits in a pull request comment."""
    report = ReportViewModel(results, has_displayed_warnings=True)
    template = _get_environment().get_template("report.md")
    for max_rows in _MARKDOWN_ROW_LIMITS:
        markdown = template.render(report=report, max_rows=max_rows)
        if len(markdown.encode()) <= _MAX_MARKDOWN_BYTES:
            return markdown
    return f"## {report.status_label}\n\nThe report is too long for a comment. Read the HTML report.\n"


def render_html(results: ReportData) -> str:
    return render_page("report.html", report=HtmlReportViewModel(results, has_displayed_warnings=True))


def render_page(template_name: str, **context: Any) -> str:
    """Render a self-contained page. Its Content Security Policy allows only `page.js`, and no external resource."""
    script = (files("tracelens.reporting") / "templates/page.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _get_environment().get_template(template_name)
    return template.render(context, script=Markup(script), script_hash=script_hash)


def _escape_markdown(value: object, max_characters: int = 400) -> str:
    text = escape_control_characters(truncate_text(str(value), max_characters))
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text).translate(_HTML_ENTITIES)
    return _AUTOLINK_PREFIX.sub(r"\g<0>&#8203;", text)


def _format_markdown_diff(lines: list[str]) -> str:
    """Return a code block for a list item. Its fence is longer than any run of backticks in `lines`.

    It is not a `diff` block, in which the wrong lines would be green.
    """
    if len(lines) > _MAX_MARKDOWN_DIFF_LINES:
        lines = [*lines[:_MAX_MARKDOWN_DIFF_LINES], f"  [{len(lines) - _MAX_MARKDOWN_DIFF_LINES:,} cut]"]
    lines = [escape_control_characters(truncate_text(line, 200)) for line in lines]
    max_backtick_count = max(map(len, re.findall("`+", "\n".join(lines))), default=0)
    fence = "`" * max(max_backtick_count + 1, 3)
    return "\n".join(f"  {line}" for line in [f"{fence}text", *lines, fence])


def _mark_whitespace(text: str) -> Markup:
    """Return `text` as HTML, in which the white space that a reader would overlook is highlighted."""
    parts = INVISIBLE_WHITESPACE.split(text)  # the matches have the odd indexes
    return Markup().join(
        Markup("<mark>{}</mark>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )


def _escape_multiline(text: str) -> str:
    """Escape the control characters in `text`, except for its line breaks."""
    lines = text.expandtabs(4).replace("\r\n", "\n").split("\n")
    return "\n".join(map(escape_control_characters, lines))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tracelens.reporting"),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "escape_markdown": _escape_markdown,
        "escape_multiline": _escape_multiline,
        "escape_control_characters": escape_control_characters,
        "truncate_text": truncate_text,
        "format_commit": format_commit,
        "format_percent": format_percent,
        "format_decimal": format_decimal,
        "format_duration": format_duration,
        "mark_whitespace": _mark_whitespace,
        "format_markdown_diff": _format_markdown_diff,
    }
    environment.globals["format_metric_value"] = format_metric_value
    return environment

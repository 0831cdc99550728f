"""Template rendering, template filters, and the security headers of every console response."""

import asyncio
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.responses import HTMLResponse

from tracelane.formatting import describe_drop_status, format_usd, format_utc_time
from tracelens.core.span_messages import decode_json_attribute
from tracelens.support.formatting import (
    format_count,
    format_percent,
    format_score,
    format_value,
    truncate_middle,
    truncate_text,
)
from tracelens.support.version import __version__

if TYPE_CHECKING:
    from jinja2 import Environment

CONSOLE_DIRECTORY = Path(__file__).parent
SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


async def render_template(template_name: str, status: int, variables: dict[str, Any]) -> HTMLResponse:
    html = await asyncio.to_thread(lambda: _get_environment().get_template(template_name).render(variables))
    return HTMLResponse(html.encode(errors="replace"), status, SECURITY_HEADERS)


def build_download_headers(file_name: str) -> dict[str, str]:
    return SECURITY_HEADERS | {"content-disposition": f'attachment; filename="{file_name}"'}


def format_duration_us(duration_us: float | None) -> str:
    if duration_us is None:
        return "-"
    if duration_us < 10_000:
        return f"{duration_us / 1000:.1f} ms"
    if duration_us < 999_500:  # larger values would round to 1000 ms
        return f"{duration_us / 1000:.0f} ms"
    if duration_us < 10_000_000:
        return f"{duration_us / 1e6:.2f} s"
    return f"{duration_us / 1e6:,.0f} s"


def format_number(number: int) -> str:
    return f"{number:,}"


def format_compact_number(number: float) -> str:
    """Return `number` with a magnitude suffix and three significant digits, as in "1.23M"."""
    for magnitude, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= magnitude * 0.9995:  # these values round up to `magnitude`
            return f"{number / magnitude:.3g}{suffix}"
    return f"{number:g}"


@cache
def _get_environment() -> Environment:
    import jinja2  # imported on use, so that a gateway whose console is never opened does not load it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(CONSOLE_DIRECTORY / "templates"),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "decode_json_attribute": decode_json_attribute,
        "format_compact_number": format_compact_number,
        "format_count": format_count,
        "format_duration_us": format_duration_us,
        "format_number": format_number,
        "format_percent": format_percent,
        "format_score": format_score,
        "format_usd": format_usd,
        "describe_drop_status": describe_drop_status,
        "format_utc_time": format_utc_time,
        "format_value": format_value,
        "truncate_middle": truncate_middle,
        "truncate_text": truncate_text,
    }
    environment.globals["app_version"] = __version__
    return environment

"""The console's route table."""

from starlette.responses import Response
from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles

from tracelane.errors import GatewayError
from tracelane.server.console import (
    auth,
    dataset_pages,
    eval_pages,
    ledger_pages,
    overview_page,
    prompt_pages,
    trace_pages,
)
from tracelane.server.console.context import PageContext, build_page_route
from tracelane.server.console.rendering import CONSOLE_DIRECTORY


async def _raise_404(page: PageContext) -> Response:
    raise GatewayError("no_such_route", "The console has no such page.")


HTTP_404_ENDPOINT = build_page_route("/", _raise_404).endpoint
ROUTES: list[BaseRoute] = [
    *auth.ROUTES,
    *overview_page.ROUTES,
    *trace_pages.ROUTES,
    *dataset_pages.ROUTES,
    *eval_pages.ROUTES,
    *prompt_pages.ROUTES,
    *ledger_pages.ROUTES,
    Mount("/static", StaticFiles(directory=CONSOLE_DIRECTORY / "static")),
]

"""The ASGI application. Inference requests go directly to the proxy, and all others through Starlette's router."""

import time
from collections.abc import Awaitable
from contextlib import suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from tracelane.errors import GatewayError
from tracelane.server.console.routes import HTTP_404_ENDPOINT, ROUTES as CONSOLE_ROUTES
from tracelane.server.requests import get_services
from tracelane.server.responses import build_error_headers, build_json_response, get_http_status
from tracelane.server.routes import audit, datasets, evals, inference, keys, otlp, prompts, traces, usage
from tracelane.server.services import GatewayServices
from tracelens.support.errors import InputError
from tracelens.support.version import __version__

# nginx's status for a request whose client disconnected before the response. It appears only in the metrics.
_STATUS_CLIENT_CLOSED_REQUEST = 499
_UNAUTHENTICATED_PATHS = ("/health", "/metrics")


def build_api_routes() -> list[Route]:
    """Return all API routes except those of `inference.ENDPOINTS_BY_PATH`."""
    return [
        Route("/health", _get_health),
        Route("/metrics", _get_metrics),
        *inference.ROUTES,
        *otlp.build_routes(),
        *traces.ROUTES,
        *usage.ROUTES,
        *keys.ROUTES,
        *audit.ROUTES,
        *prompts.ROUTES,
        *datasets.ROUTES,
        *evals.ROUTES,
    ]


class GatewayApp:
    def __init__(self, services: GatewayServices) -> None:
        self._services = services
        exception_handlers = dict.fromkeys((GatewayError, InputError, HTTPException), _handle_error)
        self._router = Starlette(routes=[*build_api_routes(), *CONSOLE_ROUTES], exception_handlers=exception_handlers)
        self._router.state.services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        status = _STATUS_CLIENT_CLOSED_REQUEST

        def send_and_capture_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        endpoint = inference.ENDPOINTS_BY_PATH.get(scope["path"]) if scope["method"] == "POST" else None
        try:
            with suppress(ClientDisconnect):
                if endpoint:
                    await inference.handle_inference(self._services, endpoint, scope, receive, send_and_capture_status)
                else:
                    await self._route_request(scope, receive, send_and_capture_status)
        finally:
            route = scope["path"] if endpoint else getattr(scope.get("route"), "path", "unknown")
            self._services.metrics.record_request(route, status, time.perf_counter() - start_time)

    async def _route_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        keyring = self._services.keyring
        try:
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:  # PostgreSQL rejects NUL in text
                raise InputError("The URL contains a NUL character.")
            if keyring.is_stale and scope["path"] not in _UNAUTHENTICATED_PATHS:
                await keyring.refresh()
        except (GatewayError, InputError) as error:
            response = await _handle_error(Request(scope), error)
            await response(scope, receive, send)
        else:
            await self._router(scope, receive, send)


async def _get_health(request: Request) -> Response:
    if get_services(request).writer.is_failing:
        return build_json_response({"status": "store_failing", "version": __version__}, 503)
    return build_json_response({"status": "ok", "version": __version__})


async def _get_metrics(request: Request) -> Response:
    return Response(get_services(request).metrics.render_text(), media_type="text/plain; version=0.0.4")


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return await _handle_routing_error(request, error)
    if not isinstance(error, GatewayError):
        error = GatewayError("invalid_request", str(error))
    body = {"error": error.code, "message": str(error), **error.details}
    return build_json_response(body, get_http_status(error), build_error_headers(error))


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    """Return the console's error page to a browser, and otherwise JSON with the router's status, 404 or 405."""
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        page: Response = await HTTP_404_ENDPOINT(request)
        return page
    message = f"The gateway has no {request.method} {request.url.path}."
    return build_json_response({"error": "no_such_route", "message": message}, error.status_code)

"""Console authentication: signing in and out, the session cookie, and CSRF protection."""

import re
import secrets
from collections.abc import Mapping
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tracelane.errors import GatewayError
from tracelane.keys import sessions
from tracelane.keys.keyring import require_scope
from tracelane.server.console.rendering import render_template
from tracelane.server.requests import get_services, read_body
from tracelane.server.responses import get_http_status
from tracelane.store.keys import ApiKey

_MAX_FORM_BYTES = 12 * 2**20
_MAX_UNAUTHENTICATED_FORM_BYTES = 2**20
_MAX_SIGN_IN_FORM_BYTES = 4096
_RECOVERABLE_FIELDS = ("content", "assertions", "expected")
# This excludes `//host` and `/\host`, which would be open redirects.
_LOCAL_PATH_PATTERN = re.compile(r"/(?![/\\])[!-~]*")


def get_session_token(request: Request) -> str:
    """Return the token in the session cookie, or an empty string."""
    return request.cookies.get(_get_cookie_name(request), "")


async def find_session_key(request: Request, session_token: str) -> ApiKey | None:
    """Return the session's API key, or None unless both are valid and the key has the scope `read`."""
    services = get_services(request)
    key_hash = await services.database.read(sessions.find_key_hash, session_token)
    try:
        return require_scope(services.keyring.get_active_key(key_hash), "read")
    except GatewayError:
        return None


async def build_sign_in_response(request: Request) -> Response:
    """Return the response to a request without a valid session. Signing in leads back to the requested page."""
    target_url = f"{request.url.path}?{request.url.query}".rstrip("?")
    sign_in_url = "/sign-in" if target_url == "/" else f"/sign-in?{urlencode({'next': target_url})}"
    if request.method != "POST":
        return RedirectResponse(sign_in_url, 303)
    # The session ended while a form was open. Display the submitted text, so that the user can copy it.
    form = await read_form(request, session_token=None, max_bytes=_MAX_UNAUTHENTICATED_FORM_BYTES)
    variables = {
        "error_message": "Your session had ended, so nothing was done. Sign in, and try again.",
        "unsaved_values": [form[name] for name in _RECOVERABLE_FIELDS if name in form],
        "form_action": sign_in_url,
    }
    return await render_template("sign_in.html", 401, variables)


async def read_form(request: Request, session_token: str | None, max_bytes: int = _MAX_FORM_BYTES) -> dict[str, str]:
    """Return the submitted fields. Raise `GatewayError` for a cross-origin request or an invalid CSRF token.

    `session_token` is None before sign-in, when there is no CSRF token to check.
    """
    if not _is_same_origin(request.headers):
        raise _build_csrf_error()
    body = await read_body(request.headers, request.receive, max_bytes=max_bytes)
    fields = parse_qsl(body.decode(errors="replace"))
    form = {name: value.replace("\r\n", "\n").replace("\0", "") for name, value in fields}
    if session_token:
        expected_token = sessions.compute_csrf_token(session_token)
        if not secrets.compare_digest(form.get("token", "").encode(), expected_token.encode()):
            raise _build_csrf_error()
    return form


def _is_same_origin(headers: Mapping[str, str]) -> bool:
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] in ("same-origin", "none")
    # Browsers send Sec-Fetch-Site only over HTTPS or to localhost.
    return "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")


def _build_csrf_error() -> GatewayError:
    return GatewayError("foreign_form", "That form came from another site or an earlier session. Try again.")


def _get_cookie_name(request: Request) -> str:
    """Return a name that includes the port, because gateways on different ports of one host share cookies."""
    port = request.url.port
    return f"tracelane_session_{port}" if port else "tracelane_session"


async def _sign_in(request: Request) -> Response:
    if request.method != "POST":
        return await render_template("sign_in.html", 200, {})
    services = get_services(request)
    try:
        form = await read_form(request, session_token=None, max_bytes=_MAX_SIGN_IN_FORM_BYTES)
        api_key = services.keyring.authenticate(form.get("key", "").strip(), "read")
        session_token = await services.writer.run_transaction(sessions.create_session, api_key)
    except GatewayError as error:
        # Omit the keyring's advice to send an Authorization header, which does not apply to a form.
        error_message = str(error).partition(". Send")[0]
        return await render_template("sign_in.html", get_http_status(error), {"error_message": error_message})
    next_url = request.query_params.get("next", "/")
    response = RedirectResponse(next_url if _LOCAL_PATH_PATTERN.fullmatch(next_url) else "/", 303)
    # The gateway serves plain HTTP, so only the browser's Origin header shows whether a proxy terminates TLS.
    is_secure = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        _get_cookie_name(request),
        session_token,
        max_age=sessions.SESSION_TTL_SECONDS,
        secure=is_secure,
        httponly=True,
        samesite="lax",
    )
    return response


async def _sign_out(request: Request) -> Response:
    response = RedirectResponse("/sign-in", 303)
    if session_token := get_session_token(request):
        await read_form(request, session_token)  # for its CSRF check
        await get_services(request).writer.run_transaction(sessions.delete_session, session_token)
        response.delete_cookie(_get_cookie_name(request))
    return response


ROUTES = [Route("/sign-in", _sign_in, methods=["GET", "POST"]), Route("/sign-out", _sign_out, methods=["POST"])]

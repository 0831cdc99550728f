"""The context of a signed-in request, and the request handling that all pages share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from tracelane.errors import GatewayError
from tracelane.keys.keyring import require_scope
from tracelane.keys.sessions import compute_csrf_token
from tracelane.server.console.auth import build_sign_in_response, find_session_key, get_session_token, read_form
from tracelane.server.console.rendering import render_template
from tracelane.server.requests import get_services
from tracelane.server.responses import get_http_status
from tracelane.server.services import GatewayServices
from tracelane.store.keys import ApiKey
from tracelens.support.errors import InputError

PAGE_SIZE = 50

_MAX_INTEGER_DIGITS = 17
# The query parameter `done` selects one of these, so that a crafted link cannot display arbitrary text.
_SUCCESS_MESSAGES = {
    "added": "The case is in the dataset.",
    "frozen": "The snapshot is up to date.",
    "saved": "Saved.",
    "removed": "The case is removed. Snapshots keep it.",
    "promoted": "Promoted.",
    "rolled-back": "Rolled back.",
}


@dataclass
class PageContext:
    """One request by a signed-in user. Templates receive it as `page`."""

    request: Request
    api_key: ApiKey
    session_token: str
    form: dict[str, str] = field(default_factory=dict)
    error: GatewayError | None = None

    @property
    def services(self) -> GatewayServices:
        return get_services(self.request)

    @property
    def tenant_id(self) -> str:
        return self.api_key.tenant_id

    @property
    def key_names(self) -> dict[str, str]:
        """The names of the tenant's API keys, by key id."""
        return self.services.keyring.get_key_names(self.tenant_id)

    @property
    def query(self) -> dict[str, str]:
        """The non-blank query parameters, with surrounding whitespace removed."""
        return {name: value.strip() for name, value in self.request.query_params.items() if value.strip()}

    @property
    def http_status(self) -> int:
        return get_http_status(self.error) if self.error else 200

    def get_path_param(self, name: str) -> str:
        return str(self.request.path_params[name])

    def get_query_params(self, *names: str) -> dict[str, str]:
        return {name: value for name, value in self.query.items() if name in names}

    def get_form_fields(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.form.items() if name in names}

    def parse_int_param(self, name: str) -> int:
        """Return the query parameter `name` as an integer, or 0 if it is absent."""
        text = self.query.get(name, "0")
        if not (text.isascii() and text.isdecimal() and len(text) <= _MAX_INTEGER_DIGITS):
            raise InputError(
                f"The query parameter `{name}` must be a non-negative integer of at most {_MAX_INTEGER_DIGITS} digits."
            )
        return int(text)

    def build_url(self, **overrides: object) -> str:
        """Return a relative URL for this page, with `overrides` applied to its query. None removes a parameter."""
        params = self.query | {"done": None} | overrides
        return "?" + urlencode({name: value for name, value in params.items() if value is not None})

    async def render_page(self, template_name: str, **variables: Any) -> Response:
        common_variables = {
            "page": self,
            "page_size": PAGE_SIZE,
            "is_admin": "admin" in self.api_key.scopes,
            "tenant_name": self.services.keyring.tenant_names[self.tenant_id],
            "csrf_token": compute_csrf_token(self.session_token),
            "success_message": None if self.error else _SUCCESS_MESSAGES.get(self.query.get("done", "")),
        }
        return await render_template(template_name, self.http_status, common_variables | variables)


type PageView = Callable[[PageContext], Awaitable[Response]]
type FormAction = Callable[[PageContext], Awaitable[str]]
"""Handles a submitted form, and returns the URL to redirect to."""


def build_page_route(path: str, view: PageView, actions: Mapping[str, FormAction] | None = None) -> Route:
    """Return a route that serves GET with `view`, and POST with the entry of `actions` that the field `action` names.

    GET requires the scope `read`, and POST `admin`. If an action fails, `view` renders the error and the form's values.
    """

    async def handle_request(request: Request) -> Response:
        session_token = get_session_token(request)
        api_key = await find_session_key(request, session_token)
        if api_key is None:
            return await build_sign_in_response(request)
        page = PageContext(request, api_key, session_token)
        if request.method == "POST":
            try:
                return await _run_action(page, actions or {})
            except (GatewayError, InputError) as error:
                page.error = _convert_to_gateway_error(error)
        try:
            return await view(page)
        except (GatewayError, InputError) as error:
            page.error = page.error or _convert_to_gateway_error(error)
            return await page.render_page("error.html")

    return Route(path, handle_request, methods=["GET", "POST"] if actions else ["GET"])


async def _run_action(page: PageContext, actions: Mapping[str, FormAction]) -> Response:
    page.form = await read_form(page.request, page.session_token)
    require_scope(page.api_key, "admin")
    action = actions.get(page.form.get("action", ""))
    if action is None:
        raise InputError("This page has no such action.")
    return RedirectResponse(await action(page), 303)


def _convert_to_gateway_error(error: GatewayError | InputError) -> GatewayError:
    return error if isinstance(error, GatewayError) else GatewayError("invalid_request", str(error))

"""The HTTP client of the `tlane` commands and the SDK, and the lookup of its URL and API key."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from tracelens.support.errors import InputError, ReportedError
from tracelens.support.formatting import truncate_text
from tracelens.support.redaction import register_secret

type JsonObject = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:8080"
_URL_VARIABLES = ("TRACELANE_GATEWAY_URL", "TRACELANE_ENDPOINT")
_KEY_VARIABLES = ("TRACELANE_TOKEN", "TRACELANE_API_KEY", "TRACELANE_MASTER_KEY")


class GatewayClientError(ReportedError):
    """A request to the gateway failed. `status` is the HTTP status, or 0 if there was no valid response."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.exit_code = 2 if status == HTTPStatus.BAD_REQUEST else 1


class GatewayClient:
    """Its methods raise `GatewayClientError` for an error response or a connection failure.

    A `body` is sent as JSON unless it is bytes. Query parameters whose value is None are omitted.
    """

    def __init__(self, url: str | None = None, key: str | None = None, timeout_seconds: float = 60) -> None:
        self.url = resolve_gateway_url(url)
        self._api_key = resolve_api_key(key)
        self._timeout_seconds = timeout_seconds

    def request_json(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Return the parsed response body, or None if it is empty."""
        with self._translate_errors():
            return json.loads(self.request_bytes(method, path, body, **query) or b"null")

    def request_bytes(self, method: str, path: str, body: object = None, **query: object) -> bytes:
        with self._translate_errors(), self.open_response(method, path, body, **query) as response:
            return response.read()

    def open_response(self, method: str, path: str, body: object = None, **query: object) -> HTTPResponse:
        """Return the response with its body unread. The caller closes it."""
        query_string = urlencode({name: value for name, value in query.items() if value is not None})
        request = urllib.request.Request(
            f"{self.url}{path}?{query_string}".rstrip("?"),
            data=body if body is None or isinstance(body, bytes) else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {self._api_key}", "Content-Type": "application/json"},
            method=method,
        )
        with self._translate_errors():
            response: HTTPResponse = _get_opener().open(request, timeout=self._timeout_seconds)
        return response

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            raise _parse_error_response(error) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            message = f"No valid response from {self.url} ({reason}). Start `tlane serve`, or pass --gateway."
            raise GatewayClientError(0, "unreachable", message) from error


def resolve_gateway_url(url: str | None) -> str:
    """Return the gateway's base URL: `url`, else the environment's, else the default, without an API path."""
    url = url or _get_first_variable(_URL_VARIABLES) or DEFAULT_URL
    base_url = url.rstrip("/").removesuffix("/v1/traces").removesuffix("/v1")
    if urlsplit(base_url).scheme not in ("http", "https"):
        raise InputError(f"The gateway URL must start with http:// or https://, like {DEFAULT_URL}.")
    return base_url


def resolve_api_key(api_key: str | None) -> str:
    """Return `api_key`, else the environment's key, and register it for redaction."""
    api_key = (api_key or _get_first_variable(_KEY_VARIABLES) or "").strip()
    if not api_key or not api_key.isascii() or not api_key.isprintable():
        raise InputError("A gateway key is needed. Set TRACELANE_API_KEY, or pass --token.")
    register_secret(api_key)
    return api_key


def build_api_path(*segments: object) -> str:
    return "/v1/" + "/".join(quote(str(segment), safe="") for segment in segments)


def _get_first_variable(names: tuple[str, ...]) -> str | None:
    """Return the value of the first environment variable in `names` that is set and not empty."""
    for name in names:
        if value := os.environ.get(name):
            return value
    return None


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Following a redirect could send the API key to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


@cache
def _get_opener() -> urllib.request.OpenerDirector:
    # Cached because building an opener loads the system's certificates, which takes longer than most requests.
    return urllib.request.build_opener(_NoRedirectHandler)


def _parse_error_response(error: urllib.error.HTTPError) -> GatewayClientError:
    text = error.read().decode(errors="replace")
    try:
        body = json.loads(text)
        return GatewayClientError(error.code, body["error"], body["message"])
    except ValueError, LookupError, TypeError:
        message = f"The gateway returned HTTP {error.code}: {truncate_text(text, 200)}"
        return GatewayClientError(error.code, "unknown", message)

"""A scripted HTTP server on loopback that replaces a model provider, an agent's endpoint or a transparency log."""

import json
import select
import socket
import threading
from contextlib import suppress
from http.client import HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import pytest

DISCONNECT = object()
"""As a stream event: close the connection without ending the chunked body."""
STALL = object()
"""As a response or a stream event: send nothing more until the client disconnects."""

_STALL_TIMEOUT_SECONDS = 60
_SHUTDOWN_POLL_INTERVAL_SECONDS = 0.005

CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
CHAT_COST_USD = (600 * 0.15 + 400 * 0.075 + 100 * 0.6) / 1e6
"""The cost of `CHAT_USAGE` at gpt-4o-mini's prices for uncached input, cached input and output."""

ANTHROPIC_MESSAGE = {
    "id": "m1",
    "type": "message",
    "role": "assistant",
    "model": "c",
    "content": [],
    "usage": {
        "input_tokens": 10,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 1000,
        "output_tokens": 1,
    },
}


def build_completion(text="Hi there", **fields):
    """Return an OpenAI chat completion whose message is `text`. `fields` override its top-level fields."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"id": "c1", "object": "chat.completion", "model": "m-1", "choices": [choice], "usage": CHAT_USAGE, **fields}


def build_chunk(delta=None, finish_reason=None, **fields):
    """Return one event of an OpenAI chat stream. It has no choices if `delta` is None."""
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    return {"id": "c1", "object": "chat.completion.chunk", "model": "m-1", "choices": choices, **fields}


def encode_event(event):
    """Return `event`, a JSON value or literal text such as `[DONE]`, as one server-sent event."""
    data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
    if isinstance(event, dict) and "type" in event:
        return f"event: {event['type']}\ndata: {data}\n\n".encode()
    return f"data: {data}\n\n".encode()


def respond_with_completion(request):
    return 200, build_completion()


class RecordedRequest(NamedTuple):
    path: str
    headers: HTTPMessage
    raw_body: bytes
    body: Any
    method: str = "POST"


class MockProvider(ThreadingHTTPServer):
    """Serves from construction to the end of its `with` block, and records each request in `requests`.

    `respond(request)`, which a test may replace at any time, returns one of:

    - `(status, body)` or `(status, body, headers)`, for a JSON response;
    - a list of events, for a stream, among which a function is called instead of sent;
    - `bytes`, which are sent verbatim before the connection is closed;
    - `STALL`.
    """

    request_queue_size = 128

    def __init__(self, respond=respond_with_completion):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.respond = respond
        self.requests = []
        self.client_disconnected = threading.Event()
        self._connections = set()
        threading.Thread(target=self.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_SECONDS,), daemon=True).start()

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()
        # A handler thread would otherwise continue to serve its keep-alive connection.
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def process_request(self, request, client_address):
        self._connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request, client_address):
        """Print nothing: many tests disconnect in the middle of a response."""


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = RecordedRequest(self.path, self.headers, raw_body, json.loads(raw_body or "null"), self.command)
        self.server.requests.append(request)
        response = self.server.respond(request)
        if response is STALL:
            self._wait_for_disconnect()
        elif isinstance(response, bytes):
            self.close_connection = True
            self.wfile.write(response)
        elif isinstance(response, list):
            self._send_stream(response)
        else:
            self._send_json(*response)

    do_GET = do_DELETE = do_POST

    def log_message(self, *arguments):
        pass

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, status, body, headers=None):
        content = json.dumps(body).encode()
        self._send_head(status, {"Content-Type": "application/json", "Content-Length": len(content)} | (headers or {}))
        self.wfile.write(content)

    def _send_stream(self, events):
        self._send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in events:
            if event is STALL:
                self._wait_for_disconnect()
                return
            if event is DISCONNECT:
                self.close_connection = True
                return
            if callable(event):
                event()
                continue
            data = encode_event(event)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _wait_for_disconnect(self):
        self.close_connection = True
        readable_sockets, _, _ = select.select([self.connection], [], [], _STALL_TIMEOUT_SECONDS)
        if readable_sockets:
            self.server.client_disconnected.set()


@pytest.fixture
def provider():
    with MockProvider() as server:
        yield server

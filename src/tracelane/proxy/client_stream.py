"""The event stream that a client receives. It can begin with keep-alives, before any attempt has produced content."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from tracelane.proxy.context import RawHeaders, ResponseSink
from tracelens.llm.responses_state import ResponsesOutputObserver
from tracelens.support.redaction import redact_bytes

KEEP_ALIVE_INTERVAL_SECONDS = 3.0

# A comment, which every SSE client ignores, so it commits the stream to no attempt.
_KEEP_ALIVE = b": keep-alive\n\n"
_STREAM_HEADERS: RawHeaders = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class ClientStream:
    def __init__(self, sink: ResponseSink, observer: ResponsesOutputObserver | None) -> None:
        self.is_started = False
        """Whether the status is sent. From then on, an error reaches the client as the stream's final event."""
        self._sink = sink
        self._observer = observer
        self._keep_alive: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def schedule_keep_alives(self) -> None:
        """Start the stream if no content arrives soon, so that a client's read timeout does not expire.

        Call this only once a provider has accepted the request. Before that, the client should get its error status.
        """
        if self._keep_alive is None:
            loop = asyncio.get_running_loop()
            self._keep_alive = loop.call_later(KEEP_ALIVE_INTERVAL_SECONDS, self._start_keep_alives)

    def stop_keep_alives(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()

    async def start(self, status: int, headers: RawHeaders) -> None:
        """Send the status and headers, unless keep-alives have started the stream."""
        if not self.is_started:
            self.is_started = True
            await self._sink.start(status, [*headers, *_STREAM_HEADERS])

    def send(self, events: bytes) -> Awaitable[None]:
        if self._observer:
            self._observer.add_events(events)
        return self._sink.send(redact_bytes(events), is_last=False)

    async def end(self, final_events: bytes) -> None:
        await self._sink.send(redact_bytes(final_events), is_last=True)

    def _start_keep_alives(self) -> None:
        self._keep_alive = asyncio.create_task(self._send_keep_alives())

    async def _send_keep_alives(self) -> None:
        with suppress(OSError):  # the request's own task handles a disconnect
            await self.start(200, [(b"content-type", b"text/event-stream")])
            while True:
                await self._sink.send(_KEEP_ALIVE, is_last=False)
                await asyncio.sleep(KEEP_ALIVE_INTERVAL_SECONDS)

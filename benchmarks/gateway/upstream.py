"""A mock OpenAI provider. Its responses are precomputed, because it shares the CPU with the measured server."""

import asyncio
import json
import re
import sys

import httptools
import uvloop

CHUNK_COUNT = 50
CHUNK_INTERVAL_SECONDS = 0.02
CHUNK_TEXT = "pong "
STREAM_FLAG_PATTERN = re.compile(rb'"stream":\s*true')
# The benchmarks stream only small requests, so larger ones are not searched for the flag.
MAX_STREAM_REQUEST_BYTES = 4096
COMMON_FIELDS = {"id": "chatcmpl-bench", "created": 1_750_000_000, "model": "gpt-4o-mini"}
USAGE = {"prompt_tokens": 20, "completion_tokens": CHUNK_COUNT, "total_tokens": 20 + CHUNK_COUNT}


def build_json_response() -> bytes:
    message = {"role": "assistant", "content": CHUNK_TEXT * CHUNK_COUNT}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    body = json.dumps(COMMON_FIELDS | {"object": "chat.completion", "choices": [choice], "usage": USAGE}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def encode_event(data: str) -> bytes:
    """Return a server-sent event as one HTTP chunk."""
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def encode_completion_chunk(**fields: object) -> bytes:
    return encode_event(json.dumps(COMMON_FIELDS | {"object": "chat.completion.chunk"} | fields))


def encode_delta(finish_reason: str | None = None, **delta: str) -> bytes:
    return encode_completion_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def build_stream_writes() -> list[bytes]:
    """Return a streamed response, as one item for each socket write."""
    headers = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    writes = [headers + encode_delta(role="assistant", content=CHUNK_TEXT)]
    writes += [encode_delta(content=CHUNK_TEXT) for _ in range(CHUNK_COUNT - 1)]
    final_events = encode_delta("stop") + encode_completion_chunk(choices=[], usage=USAGE) + encode_event("[DONE]")
    writes.append(final_events + b"0\r\n\r\n")
    return writes


JSON_RESPONSE = build_json_response()
STREAM_WRITES = build_stream_writes()


class UpstreamProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)
        self.body = bytearray()

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        if len(self.body) < MAX_STREAM_REQUEST_BYTES and STREAM_FLAG_PATTERN.search(self.body):
            self.write_stream(0)
        else:
            self.transport.write(JSON_RESPONSE)
        self.body.clear()

    def write_stream(self, index: int) -> None:
        """Write `STREAM_WRITES[index]`, and schedule the next write."""
        if index < len(STREAM_WRITES) and not self.transport.is_closing():
            self.transport.write(STREAM_WRITES[index])
            asyncio.get_running_loop().call_later(CHUNK_INTERVAL_SECONDS, self.write_stream, index + 1)


async def run_upstream(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(UpstreamProtocol, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(run_upstream(int(sys.argv[1])))

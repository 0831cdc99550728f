"""A proxy that only forwards bytes: the lower bound on the overhead of a gateway built on Uvicorn and aiohttp."""

import sys

import aiohttp
import uvicorn
import uvloop


async def run_relay(port: int, upstream_url: str) -> None:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def forward_request(scope, receive, send) -> None:
        body = b""
        has_more_body = True
        while has_more_body:
            message = await receive()
            body += message.get("body", b"")
            has_more_body = message.get("more_body")
        async with session.post(upstream_url, data=body) as response:
            await send({"type": "http.response.start", "status": response.status})
            while (chunk := await response.content.readany()) and not response.content.at_eof():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": chunk})

    config = uvicorn.Config(forward_request, port=port, lifespan="off", access_log=False, log_level="error")
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(run_relay(port=int(sys.argv[1]), upstream_url=sys.argv[2]))

"""Bytes on disk for agent conversations that are sent through the proxy call by call."""

import argparse
import json
import secrets
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import batched, zip_longest
from pathlib import Path

import servers
from conversations import add_directory_argument, load_conversations
from processes import Server

from markdown_table import print_table
from support.mock_provider import MockProvider, build_completion

# Each tenant sends every conversation. Tenants share no content, and together they fill several index segments.
TENANT_COUNT = 5
CONCURRENT_CONVERSATION_COUNT = 8
INDEXING_SECONDS = 8


def iter_calls(conversations: list[list[dict]]) -> Iterator[tuple[list[dict], dict]]:
    """Yield the input and the output of each call, with several conversations in progress at once."""
    for group in batched(conversations, CONCURRENT_CONVERSATION_COUNT, strict=False):
        call_lists = [
            # The greeting at index 1 is scripted.
            [
                (messages[:index], messages[index])
                for index in range(2, len(messages))
                if messages[index]["role"] == "assistant"
            ]
            for messages in group
        ]
        for calls in zip_longest(*call_lists):
            yield from filter(None, calls)


def send_conversations(server: Server, provider: MockProvider, conversations: list[list[dict]]) -> list[int]:
    """Return the size of each request."""
    request_sizes = []
    with server.connect() as connection:
        for messages, output in iter_calls(conversations):
            choice = {"index": 0, "message": output, "finish_reason": "stop"}
            completion = build_completion(id=f"chatcmpl-{secrets.token_urlsafe(22)}", choices=[choice])
            provider.respond = lambda _, completion=completion: (200, completion)
            body = json.dumps({"model": "fast", "messages": messages}, separators=(",", ":")).encode()
            server.send_request(connection, "/v1/chat/completions", body)
            provider.requests.clear()
            request_sizes.append(len(body))
    return request_sizes


def read_table_sizes(server: Server) -> dict[str, int]:
    """Return the bytes of each table with its indexes, and the size of the whole file as "total"."""
    query = (
        "SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) GROUP BY 1 ORDER BY 2 DESC LIMIT 5"
    )
    with closing(sqlite3.connect(f"/proc/{server.pid}/cwd/data/tracelane.db")) as connection:
        (total_bytes,) = connection.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
        return dict(connection.execute(query)) | {"total": total_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_directory_argument(parser)
    parser.add_argument("--bin", type=Path, default=Path(sys.executable).parent, help="the directory of `tlane`")
    arguments = parser.parse_args()
    conversations = load_conversations(arguments.directory)
    request_sizes = []
    with MockProvider() as provider, servers.run_traceward(arguments.bin, Server(0, provider.server_port)) as server:
        for tenant_number in range(TENANT_COUNT):
            servers.switch_to_new_key(server, tenant=f"tenant-{tenant_number}")
            request_sizes += send_conversations(server, provider, conversations)
        time.sleep(INDEXING_SECONDS)
        table_sizes = read_table_sizes(server)
    print(f"{len(request_sizes):,} calls, {sum(request_sizes) / 1e6:,.1f} MB of requests")
    rows = [[name, f"{size / 1e6:,.1f}", f"{size / sum(request_sizes):.1%}"] for name, size in table_sizes.items()]
    print_table(["Table", "MB", "Of the requests"], rows)


if __name__ == "__main__":
    main()

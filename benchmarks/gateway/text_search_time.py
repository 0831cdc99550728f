"""Time of the first page of a text search, in a store of spans that each have one message and unique ids."""

import argparse
import asyncio
import random
import statistics
import time
from itertools import batched

import msgspec
from conversations import add_directory_argument, load_conversations
from processes import create_temp_directory

from markdown_table import print_table
from tracelane.store.database import Database
from tracelane.store.spans import SpanRow
from tracelane.store.writer import StoreWriter, WriteRequest
from tracelane.traces.maintenance import extend_index
from tracelane.traces.search import TraceQuery

TENANT_ID = "benchmark"
REPEAT_COUNT = 5
# One span in this many has its conversation's whole history, which is stored as shared content.
SPANS_PER_HISTORY = 20
EMPTY_ROW = SpanRow(*[None] * len(SpanRow._fields))._replace(
    tenant_id=TENANT_ID, name="chat", kind=3, duration_us=1000, status_code=0
)


def build_row(number: int, conversations: list[list[dict]]) -> SpanRow:
    rng = random.Random(number)
    conversation = rng.choice(conversations)
    end = rng.randrange(2, len(conversation))
    history = conversation[:end] if number % SPANS_PER_HISTORY == 0 else conversation[end - 1 : end]
    messages = [*history, {"role": "user", "content": f"It is order {format_order_id(number)}."}]
    attributes = {"gen_ai.response.id": rng.randbytes(12).hex(), "gen_ai.input.messages": messages}
    return EMPTY_ROW._replace(
        trace_id=rng.randbytes(16).hex(),
        span_id=rng.randbytes(8).hex(),
        start_us=number,
        attributes=msgspec.json.encode(attributes).decode(),
    )


def format_order_id(number: int) -> str:
    return f"{number * 7919 % 10**8:08}"


async def measure_search(database: Database, text: str) -> list[str]:
    """Return the trace count of the first page, whether it ended early, and its median wall and CPU times."""
    wall_samples = []
    cpu_samples = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        page = await database.read(TraceQuery(text=text).fetch_page, TENANT_ID)
        wall_samples.append(time.perf_counter() - start_time)
        cpu_samples.append(time.process_time() - start_cpu_time)
    is_partial = page["next_cursor"] and len(page["traces"]) < TraceQuery().limit
    times_ms = [f"{statistics.median(samples) * 1000:.0f}" for samples in (wall_samples, cpu_samples)]
    return [f"{len(page['traces'])}{', partial' if is_partial else ''}", *times_ms]


async def run_benchmark(database: Database, conversations: list[list[dict]], span_count: int) -> None:
    writer = StoreWriter(database)
    for numbers in batched(range(span_count), 4096, strict=False):
        await writer.write(WriteRequest([build_row(number, conversations) for number in numbers]))
    start_cpu_time = time.process_time()
    await extend_index(writer)
    cpu_us = (time.process_time() - start_cpu_time) / span_count * 1e6
    print(f"Indexed {span_count:,} spans at {cpu_us:.0f} µs of CPU each")
    await writer.close()
    queries = {
        "Rare: an order id": format_order_id(1001),
        "Rare: an order id in shared content": format_order_id(1000),
        "Part of an id": format_order_id(1001)[:6],
        "Frequent: a customer": "emma_kim_9957",
        "Common: a word": "reservation",
        "Common: the system prompt": "airline agent policy",
        "Absent: a word": "zeppelin",
        "Absent: a phrase of common words": "cancel the baggage for your insurance",
        "Absent: one CJK character": "東",
    }
    rows = [[label, *await measure_search(database, text)] for label, text in queries.items()]
    print_table(["Text", "Traces", "ms", "CPU ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_directory_argument(parser)
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--database-url", help="an empty PostgreSQL database (default: SQLite)")
    arguments = parser.parse_args()
    with create_temp_directory() as directory:
        database = Database(directory, arguments.database_url)
        asyncio.run(run_benchmark(database, load_conversations(arguments.directory), arguments.spans))
        database.engine.dispose()


if __name__ == "__main__":
    main()

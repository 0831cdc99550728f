"""Shared content and the text index, through the store's functions."""

import asyncio
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import batched

import msgspec
import pytest
from sqlalchemy import func, select

from tracelane.store import schema, text_index, text_search, trace_search
from tracelane.store.database import Database
from tracelane.store.spans import SpanLogRow, SpanRow, delete_spans, get_trace_spans
from tracelane.store.sqlite_scrub import truncate_wal
from tracelane.store.trace_search import TraceFilter, search_traces
from tracelane.store.transfer import transfer_store
from tracelane.store.writer import StoreWriter, WriteRequest
from tracelane.traces.maintenance import delete_in_batches, extend_index, purge_deleted_text

WORDS = ["refund", "Élodie", "東京都", '"quoted"', "line\nbreak", "C:\\Émile", "STRASSE", "}]", "{", "😀", "100%"]


def generate_text(rng, word_count):
    return " ".join(rng.choice([*WORDS, f"id{rng.getrandbits(40):x}"]) for _ in range(word_count))


def format_as_gateway(messages):
    return {"gen_ai.input.messages": messages, "gen_ai.usage.input_tokens": len(messages)}


def format_as_json_string(messages):
    return {"gen_ai.input.messages": json.dumps(messages)}


def format_as_openinference(messages):
    tools = [{"name": f"tool{number}", "description": "Finds an order. " * 20} for number in range(5)]
    attributes = {"input.value": json.dumps({"messages": messages, "model": "m", "tools": tools}, ensure_ascii=False)}
    for index, message in enumerate(messages):
        attributes |= {f"llm.input_messages.{index}.message.{name}": value for name, value in message.items()}
    return attributes


FORMATS = (format_as_gateway, format_as_json_string, format_as_openinference)


def build_row(number, attributes, tenant_id="tenant"):
    fields = dict.fromkeys(SpanRow._fields) | {"name": "chat", "kind": 1, "duration_us": 1, "status_code": 0}
    return SpanRow(**fields)._replace(
        tenant_id=tenant_id,
        trace_id=f"{number:032x}",
        span_id=f"{number:016x}",
        start_us=number,
        attributes=msgspec.json.encode(attributes).decode(),
    )


def generate_calls(rng, call_count):
    """Return the messages of each call of interleaved conversations, which share a system prompt and sometimes fork."""
    conversations = [[{"role": "system", "content": generate_text(rng, 500)}]]
    for _ in range(call_count):
        history = rng.choice([conversations[0], *conversations[-4:]])
        conversations.append([*history, {"role": "user", "content": generate_text(rng, rng.choice([3, 40, 400]))}])
    return conversations[1:]


@asynccontextmanager
async def open_writer(directory, database_url):
    database = Database(directory / "store", database_url)
    writer = StoreWriter(database)
    try:
        yield writer
    finally:
        await writer.close()
        database.engine.dispose()


async def read_scalars(writer, query):
    return await writer.database.read(lambda connection: connection.scalars(query).all())


async def count_rows(writer, *tables):
    return [(await read_scalars(writer, select(func.count()).select_from(table)))[0] for table in tables]


async def delete_rows(writer, rows):
    query = select(schema.spans.c.id).where(schema.spans.c.trace_id.in_([row.trace_id for row in rows]))
    await delete_in_batches(writer, delete_spans, await read_scalars(writer, query))


async def assert_stored(writer, rows):
    def read_rows(connection):
        return [span for row in rows for span in get_trace_spans(connection, row.tenant_id, row.trace_id)]

    assert await writer.database.read(read_rows) == rows


def search_all_pages(connection, text):
    numbers = []
    cursor = None
    while True:
        page = search_traces(connection, "tenant", TraceFilter(text=text), 40, cursor)
        numbers += [spans[0].start_us for spans in page.traces]
        if not (cursor := page.next_cursor):
            return numbers


@pytest.mark.parametrize("format_attributes", FORMATS)
@pytest.mark.database("sqlite", reason="the same nodes are written to both databases")
def test_growing_conversation_stores_each_message_once(tmp_path, database_url, format_attributes):
    async def run():
        rng = random.Random(1)
        messages = [{"role": "user", "content": generate_text(rng, 3000 if n == 20 else 200)} for n in range(40)]
        rows = [build_row(count, format_attributes(messages[:count])) for count in range(2, 41, 2)]
        # These share a long context, and differ in their last message.
        context = [{"role": "user", "content": generate_text(rng, 1000)} for _ in range(4)]
        rows += [build_row(n, format_attributes([*context, {"role": "user", "content": str(n)}])) for n in (50, 51, 52)]
        async with open_writer(tmp_path, database_url) as writer:
            for row in rows:
                await writer.write(WriteRequest([row]))
            await assert_stored(writer, rows)
            node_sizes = await read_scalars(writer, select(schema.span_contents.c.text_bytes))
        assert 0.99 < sum(node_sizes) / len((rows[-4].attributes + rows[-1].attributes).encode()) < 1.01

    asyncio.run(run())


def test_content_is_deleted_exactly_with_its_last_span(tmp_path, database_url):
    async def run():
        rng = random.Random(2)
        calls = generate_calls(rng, 60)
        rows = [build_row(n, rng.choice(FORMATS)(call), rng.choice(["a", "b"])) for n, call in enumerate(calls, 1)]
        async with open_writer(tmp_path, database_url) as writer:
            await writer.write(WriteRequest(rows[:30]))
            resent_row = rows[0]._replace(attributes=json.dumps({"input.value": "other text " * 500}))
            await writer.write(WriteRequest([resent_row, *rows[30:]]))
            rng.shuffle(rows)
            while rows:
                await assert_stored(writer, rows)
                nodes = schema.span_contents.c
                leaves = select(nodes.digest).except_(select(nodes.parent_digest))
                referenced_digests = await read_scalars(writer, select(schema.content_references.c.digest))
                assert set(await read_scalars(writer, leaves)) <= set(referenced_digests)
                await delete_rows(writer, rows[:15])
                del rows[:15]
            assert await count_rows(writer, schema.span_contents, schema.content_references) == [0, 0]

    asyncio.run(run())


@pytest.mark.database("postgresql", reason="SQLite has one writer")
def test_replicas_that_write_and_delete_the_same_content_leave_no_dangling_reference(tmp_path, database_url):
    calls = generate_calls(random.Random(3), 6)

    async def run_replica(replica_index):
        async with open_writer(tmp_path, database_url) as writer:
            for index in range(12):
                row = build_row(100 * replica_index + index + 1, format_as_gateway(calls[index % len(calls)]))
                await writer.write(WriteRequest([row]))
                await assert_stored(writer, [row])
                await delete_rows(writer, [row])
            return await count_rows(writer, schema.span_contents, schema.content_references)

    with ThreadPoolExecutor(3) as pool:
        final_counts = list(pool.map(lambda index: asyncio.run(run_replica(index)), range(3)))
    assert min(final_counts) == [0, 0]  # seen by the replica that ends last


def test_text_search_equals_a_substring_scan_after_indexing_and_deletion(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(text_index, "SEGMENT_BYTES", 2**16)
    monkeypatch.setattr(trace_search, "_INITIAL_CHUNK_SIZE", 4)
    monkeypatch.setattr(trace_search, "_MIN_COMMON_TEXT_FRACTION", 1)
    rng = random.Random(4)
    calls = generate_calls(rng, 16) + [[{"role": "user", "content": generate_text(rng, 30)}] for _ in range(120)]
    rng.shuffle(calls)
    rows = [build_row(number, rng.choice(FORMATS)(call)) for number, call in enumerate(calls, 1)]
    texts_by_number = {n: "\0".join(message["content"] for message in call) for n, call in enumerate(calls, 1)}
    queries = ["élodie 東京", "c:\\ÉMILE straße", "京", "absent text", '😀 "QUOTED" line\nbreak']
    for text in rng.sample(list(texts_by_number.values()), 3):
        queries.append(text[-14:].rpartition("\0")[2].swapcase())

    async def assert_search_results(writer):
        for query in queries:
            expected_numbers = [n for n, text in texts_by_number.items() if query.casefold() in text.casefold()]
            assert await writer.database.read(search_all_pages, query) == expected_numbers[::-1], query

    async def run():
        async with open_writer(tmp_path, database_url) as writer:
            other_tenant_rows = [row._replace(tenant_id="other", start_us=0) for row in rows[:20]]
            await writer.write(WriteRequest(other_tenant_rows + rows))
            await extend_index(writer)
            assert set(await read_scalars(writer, select(schema.text_index_segments.c.source))) == {
                "spans",
                "span_contents",
            }
            await assert_search_results(writer)

            await delete_rows(writer, rows[::2])
            for row in rows[::2]:
                del texts_by_number[row.start_us]
            assert await purge_deleted_text(writer)
            monkeypatch.setattr(text_search, "_MAX_CANDIDATE_BLOCKS", 3)
            await assert_search_results(writer)

    asyncio.run(run())


def test_text_search_finds_text_across_nodes_and_in_events_errors_and_log_records(tmp_path, database_url, monkeypatch):
    messages = [{"role": "user", "content": f"{'padding ' * 600}end{number}"} for number in range(2)]
    details = {"resource": {"sdk": "python"}, "events": [{"attributes": {"exception.message": "KeyError: slot"}}]}
    rows = [
        build_row(1, format_as_json_string(messages[:1])),
        build_row(2, format_as_json_string(messages)),
        build_row(3, {})._replace(details=json.dumps(details), status_message='No "Größe"'),
        build_row(4, {"input.value": r'{"url": "docs\/faq"}'}),
    ]
    log_row = SpanLogRow(*rows[3][:3], "record", 1, '{"body":"logged prompt"}')
    expected_by_query = {
        "end0": [2, 1],
        'end0"}, {"role': [2],
        'end0"}]': [1],
        "keyerror: SLOT": [3],
        '"GRÖSSE"': [3],
        "python": [],
        "docs/faq": [4],
        "logged prompt": [4],
    }

    async def run():
        async with open_writer(tmp_path, database_url) as writer:
            await writer.write(WriteRequest(rows, span_logs=[log_row, log_row]))
            await writer.write(WriteRequest([build_row(number, {}) for number in (5, 6, 7)]))
            for chunk_size in (256, 1):  # the index is used only after the first chunk
                monkeypatch.setattr(trace_search, "_INITIAL_CHUNK_SIZE", chunk_size)
                for query, expected_numbers in expected_by_query.items():
                    assert await writer.database.read(search_all_pages, query) == expected_numbers, query

    asyncio.run(run())


def test_purge_removes_deleted_text_from_the_index(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(text_index, "SEGMENT_BYTES", 2**14)
    secret = "zq7xk2vw9"
    rows = [build_row(1, {"note": secret}), build_row(2, {"note": f"{secret} " * 1000})]
    rows += [build_row(number, {"note": f"{number} " * (3000 if number < 8 else 1)}) for number in range(3, 99)]

    def count_candidate_blocks(connection):
        sources = (text_search.SPAN_TEXT, text_search.CONTENT_TEXT)
        return [len(text_index.find_candidate_blocks(connection, s, "tenant", secret.encode(), 99)) for s in sources]

    async def run():
        async with open_writer(tmp_path, database_url) as writer:
            for batch in (rows[:2], rows[2:]):
                await writer.write(WriteRequest(batch))
            await extend_index(writer)
            await delete_rows(writer, rows[:2])
            assert await writer.database.read(count_candidate_blocks) == [1, 1]
            assert await purge_deleted_text(writer)
            assert await writer.database.read(count_candidate_blocks) == [0, 0]

    asyncio.run(run())


@pytest.mark.database("sqlite", reason="it reads SQLite's file")
def test_purge_removes_the_copies_that_btree_rebalancing_leaves(tmp_path, database_url):
    rng = random.Random(5)
    user_ids = [f"user-{number:04}-id{'x' * rng.randrange(200)}" for number in range(2000)]
    rows = [build_row(number, {"note": "x" * rng.randrange(600)}) for number in range(1, 4000)]
    rows = [row._replace(user_id=rng.choice(user_ids)) for row in rows]
    deleted_ids = set(rng.sample(user_ids, 1400))

    def find_deleted_ids():
        stored_bytes = b"".join(path.read_bytes() for path in (tmp_path / "store").iterdir())
        return sorted(deleted_ids.intersection(re.findall(r"user-\d{4}-idx*", stored_bytes.decode("latin-1"))))

    async def run():
        async with open_writer(tmp_path, database_url) as writer:
            for batch in batched(rows, 500, strict=False):
                await writer.write(WriteRequest(batch))
            row_ids = [row.start_us for row in rng.sample(rows, len(rows)) if row.user_id in deleted_ids]
            await delete_in_batches(writer, delete_spans, row_ids)
            await writer.run_maintenance(truncate_wal)
            if not find_deleted_ids():
                pytest.skip("this SQLite leaves no copies of these rows")
            assert await purge_deleted_text(writer)
            await writer.write(
                WriteRequest(
                    [build_row(5000 + n, {})._replace(user_id=id) for n, id in enumerate(set(user_ids) - deleted_ids)]
                )
            )
            assert find_deleted_ids() == []
            assert await writer.database.read(lambda c: c.exec_driver_sql("PRAGMA integrity_check").all()) == [("ok",)]

    asyncio.run(run())


@pytest.mark.database("postgresql", reason="it moves a store to PostgreSQL")
def test_moved_store_does_not_reuse_indexed_ids(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(text_index, "SEGMENT_BYTES", 2**12)
    monkeypatch.setattr(trace_search, "_INITIAL_CHUNK_SIZE", 1)
    rows = [build_row(number, {}) for number in range(100, 116)]

    async def run():
        async with open_writer(tmp_path, None) as writer:
            await writer.write(WriteRequest(rows))
            await extend_index(writer)
            await delete_rows(writer, rows[8:])
            await purge_deleted_text(writer)
        transfer_store(tmp_path / "store", database_url)
        async with open_writer(tmp_path, database_url) as writer:
            await writer.write(WriteRequest([build_row(1, {"note": "zeppelin"})]))
            assert await writer.database.read(search_all_pages, "zeppelin") == [1]

    asyncio.run(run())


@pytest.mark.database("sqlite", reason="it links to SQLite's file")
def test_file_behind_a_symbolic_link_is_scrubbed(tmp_path, database_url):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/tracelane.db").symlink_to(tmp_path / "volume.db")

    async def run():
        async with open_writer(tmp_path, database_url) as writer:
            assert await writer.run_maintenance(writer.database.scrubber.scrub_pages, [4096, 2**30])

    asyncio.run(run())

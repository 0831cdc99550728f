"""Trace search, and the commands that print traces."""

import json
import random
import re
import time
from urllib.parse import urlencode

import pytest

from support.console import ConsoleClient
from support.otlp import STATUS_ERROR, build_span, format_span_id, format_trace_id, get_trace_numbers, ingest_spans

TRACE_ID = format_trace_id(7)
ATTRIBUTES_BY_FILTER = {
    "model": "gen_ai.request.model",
    "session": "session.id",
    "user": "user.id",
    "prompt": "gen_ai.prompt.name",
    "text": "note",
}


def list_all_pages(gateway, **query):
    """Follow `next_cursor` to the last page, and return the numbers of all traces."""
    trace_numbers = []
    while True:
        page = gateway.request("GET", f"/v1/traces?{urlencode(query)}").json
        trace_numbers += get_trace_numbers(page["traces"])
        if page["next_cursor"] is None:
            return trace_numbers
        query["cursor"] = page["next_cursor"]


def run_traces_command(gateway, *arguments):
    output = gateway.run_tlane("traces", *arguments, "--format", "json").stdout
    return get_trace_numbers(json.loads(output)["traces"])


@pytest.fixture
def seven_traces(gateway):
    """Trace N starts 100 * N seconds ago. Trace 2 has an earlier, failed model call, and trace 5 has a session."""
    ingest_spans(
        gateway,
        *(build_span(trace_number, age_seconds=100 * trace_number) for trace_number in range(1, 8)),
        build_span(2, 2, age_seconds=650, attributes={"gen_ai.request.model": "m"}, status={"code": STATUS_ERROR}),
        build_span(5, 2, age_seconds=500, attributes={"session.id": "s"}),
    )


@pytest.fixture
def agent_trace(gateway):
    """`TRACE_ID` has a root span with an escape sequence in its name, a span that is its own parent, and a call."""
    ingest_spans(
        gateway,
        build_span(7, age_seconds=1, name="agent\x1b[2J"),
        build_span(7, 2, age_seconds=1, parentSpanId=format_span_id(2)),
    )
    gateway.send_chat(headers={"traceparent": f"00-{TRACE_ID}-{format_span_id(1)}-01"})


def test_search_with_filters_returns_the_matching_traces(gateway, seven_traces):
    expected_by_query = {
        "status=error": [2],
        "model=m": [2],
        "session=s": [5],
        "service=none": [],
        "model=m&session=s": [],
    }
    for query, expected_numbers in expected_by_query.items():
        assert get_trace_numbers(gateway.list_traces(query)) == expected_numbers
    assert run_traces_command(gateway, "--since", "4m") == [1, 2]


def test_search_in_pages_returns_all_traces_once_newest_first(gateway, seven_traces):
    assert list_all_pages(gateway, limit=2) == [1, 2, 3, 4, 5, 6, 7]


def test_search_with_misspelled_filter_suggests_the_name(gateway):
    assert "Did you mean 'model'" in gateway.request("GET", "/v1/traces?modle=m").json["message"]


def test_search_with_random_filters_pages_through_exactly_the_matching_traces(gateway):
    def generate_row():
        row = {"trace": rng.randrange(1, 500), "age": rng.randrange(400), "status": rng.choice(["error", "", ""])}
        return row | {name: f"{name}-{rng.randrange(3)}" for name in ATTRIBUTES_BY_FILTER}

    def convert_row(span_number, row):
        return build_span(
            row["trace"],
            span_number,
            attributes={attribute: row[name] for name, attribute in ATTRIBUTES_BY_FILTER.items()},
            startTimeUnixNano=now_ns - row["age"] * 10**9,
            status={"code": STATUS_ERROR if row["status"] else 0},
        )

    rng = random.Random(5)
    now_ns = time.time_ns()
    rows = [generate_row() for _ in range(1200)]
    spans = [convert_row(span_number, row) for span_number, row in enumerate(rows, 1)]
    assert ingest_spans(gateway, *spans).status == 200

    failed_rows = [row for row in rows if row["status"]]
    for _ in range(10):
        sample_row = rng.choice(failed_rows)
        filter_names = rng.sample([*ATTRIBUTES_BY_FILTER, "status"], rng.randint(1, 4))
        filters = {name: sample_row[name] for name in filter_names}
        matching_rows = [row for row in rows if filters.items() <= row.items()]
        matching_rows.sort(key=lambda row: (row["age"], -row["trace"]))
        expected_numbers = list(dict.fromkeys(row["trace"] for row in matching_rows))
        assert list_all_pages(gateway, limit=60, **filters) == expected_numbers


def test_text_search_matches_literal_and_json_encoded_text(gateway):
    text = 'Größe "XL", 100% wool'
    ingest_spans(
        gateway,
        build_span(1, attributes={"input.value": text}),
        build_span(2, attributes={"input.value": json.dumps([text])}),
        build_span(3, attributes={"input.value": 'Größe "XL", 100 wool'}),
    )
    assert sorted(run_traces_command(gateway, "--text", 'größe "xl", 100%')) == [1, 2]


def test_trace_command_in_all_formats_prints_the_spans(gateway, agent_trace):
    assert TRACE_ID in gateway.run_tlane("traces").stdout
    tree = gateway.run_tlane("trace", TRACE_ID).stdout
    assert re.search(r"agent\\x1b\[2J .*\n\w{16} {4}chat gpt-4o-mini .* ok", tree)
    assert gateway.run_tlane("trace", TRACE_ID, "--format", "timeline").stdout.count("█|") == 1
    assert len(json.loads(gateway.run_tlane("trace", TRACE_ID, "--format", "json").stdout)["spans"]) == 3


@pytest.mark.database("sqlite", reason="it tests the presentation")
def test_trace_page_and_command_show_the_user_failed_attempts_and_provider_error(gateway):
    attempts = [{"deployment": "<b>primary", "error": "529", "status": 529, "message": "Busy\x1b", "request_id": "r1"}]
    order_id = "ab" * 16
    attributes = {
        "user.id": "u<7>",
        "order": order_id,
        "tracelane.failed_attempts": json.dumps(attempts),
        "tracelane.provider_error.code": "context_length_exceeded",
    }
    ingest_spans(gateway, build_span(0xAB, attributes=attributes, status={"code": STATUS_ERROR}), build_span(8))
    trace_id = format_trace_id(0xAB)
    assert run_traces_command(gateway, "--user", "u<7>") == [0xAB]
    assert "u<7>" in gateway.run_tlane("traces").stdout
    output = gateway.run_tlane("trace", trace_id).stdout
    assert "User: u<7>" in output
    assert "Attempt 1 failed: <b>primary: HTTP 529, request r1\n    Busy\\x1b\n" in output
    assert "Provider's code: context_length_exceeded" in output

    console = ConsoleClient(gateway)
    page_text = console.get_text(f"/traces/{trace_id}")
    assert "attempt 1 failed &lt;b&gt;primary HTTP 529, request r1" in page_text
    assert "code context_length_exceeded" in page_text
    assert console.get_text("/traces?user=u%3C7%3E").count("work") == 1
    assert "u&lt;7&gt;" in console.get_text(f"/traces?text={order_id}")
    assert console.get(f"/traces?text={trace_id.upper()}").headers["location"] == f"/traces/{trace_id}"


def test_trace_command_with_unknown_id_exits_1(gateway):
    assert "has no trace" in gateway.run_tlane("trace", "abc", expected_exit_code=1).stderr


def test_replay_command_prints_the_steps_without_calling_the_provider(gateway, provider, agent_trace):
    text = gateway.run_tlane("replay", TRACE_ID).stdout
    assert re.search(r"Step 2: chat .*\$0.00018\)\n +input: Hello\n.*Hi there", text)
    last_step = json.loads(gateway.run_tlane("replay", TRACE_ID, "--format", "json").stdout)[-1]
    assert last_step["index"] == 2
    assert last_step["llmMessage"]["content"] == "Hi there"
    assert len(provider.requests) == 1


def test_replay_command_with_stopped_gateway_suggests_serve(gateway):
    gateway.stop()
    assert "Start `tlane serve`" in gateway.run_tlane("replay", TRACE_ID, expected_exit_code=1).stderr

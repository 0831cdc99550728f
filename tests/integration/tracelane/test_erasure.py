"""`tlane traces delete`, its route, and what erasure and retention leave in the store."""

import json
import sqlite3
from compression import zstd
from contextlib import closing
from types import SimpleNamespace

import pytest

from support.console import ConsoleClient
from support.ledger import export_ledger, fetch_key_flag, read_ledger, read_payloads, run_verify
from support.otlp import build_span, format_trace_id, get_trace_numbers, ingest_spans
from support.polling import wait_until
from tracelane.cli import traces_delete
from tracelane.store.spans import SpanLogRow, insert_span_logs
from tracelane.traces import maintenance

SECRET = "mysecret"
SYSTEM_PROMPT = "Follow the policy. " * 300


def request_erasure(gateway, key=None, **body):
    return gateway.request("POST", "/v1/traces/delete", body, key=key)


def list_trace_numbers(gateway):
    return sorted(get_trace_numbers(gateway.list_traces()))


def test_erasure_of_a_user_removes_their_whole_traces_and_nothing_else(gateway):
    def build_call(trace_number, text, **attributes):
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": text}]
        attributes |= {"gen_ai.request.model": "m", "gen_ai.input.messages": json.dumps(messages)}
        return build_span(trace_number, 9, attributes=attributes)

    ingest_spans(
        gateway,
        build_span(1, attributes={"user.id": "alice-7", "session.id": "s1"}),
        build_call(1, SECRET),
        build_span(2, attributes={"user.id": "alice-7", "note": SECRET}),
        build_span(2, 2, attributes={"user.id": "bob"}),
        build_span(3, attributes={"session.id": "s1"}),
        build_call(4, "retained", **{"user.id": "bob"}),
    )
    log_row = SpanLogRow(gateway.get_tenant_id(), format_trace_id(2), "f" * 16, "id", 1, json.dumps({"body": SECRET}))
    gateway.run_coroutine(gateway.services.writer.run_transaction(insert_span_logs, [log_row]))
    other_key = gateway.create_key(tenant="other")
    ingest_spans(gateway, build_span(1, attributes={"user.id": "bob"}), key=other_key)
    retained_spans = gateway.get_spans(format_trace_id(4))
    usage_rows = gateway.execute_sql("SELECT * FROM usage_totals")
    erased_nodes = gateway.execute_sql("SELECT data FROM span_contents")
    [erased_data] = [data for (data,) in erased_nodes if SECRET.encode() in zstd.decompress(data)]

    preview = gateway.run_tlane("traces", "delete", "--user", "alice-7", "--dry-run").stdout
    assert "Would erase 2 traces, with 4 spans." in preview
    assert "other users in 1 trace." in preview
    assert "(see --session): s1" in preview
    assert list_trace_numbers(gateway) == [1, 2, 3, 4]

    assert "Erased 2 traces" in gateway.run_tlane("traces", "delete", "--user", "alice-7", "--yes").stdout
    assert list_trace_numbers(gateway) == [3, 4]
    assert len(gateway.list_traces(key=other_key)) == 1
    assert gateway.get_spans(format_trace_id(4)) == retained_spans
    assert gateway.execute_sql("SELECT * FROM usage_totals") == usage_rows
    stored_text = gateway.read_stored_text()
    assert not any(text in stored_text for text in (SECRET.encode(), b"alice-7", erased_data))

    [payload] = read_payloads(gateway, "traces.erased")
    assert payload == {"selector": "user", "traces": 2, "spans": 4, "event_time": payload["event_time"]}
    run_verify(export_ledger(gateway), "--whole", fetch_key_flag(gateway))
    assert "2 traces of one user" in ConsoleClient(gateway).get_text("/ledger")
    assert request_erasure(gateway, session="s1").json["traces"] == 1
    assert list_trace_numbers(gateway) == [4]


@pytest.mark.database("sqlite", reason="it tests the command and the request's validation")
def test_erasure_without_scope_confirmation_or_one_selector_erases_nothing(gateway, monkeypatch):
    ingest_spans(gateway, build_span(1, attributes={"user.id": "u", "session.id": "s"}))
    assert request_erasure(gateway, key=gateway.create_key(), user="u").json["error"] == "insufficient_scope"
    for body in ({}, {"user": ""}, {"user": "u", "session": "s"}, {"trace": "1"}, {"user": "u", "dryrun": True}):
        assert request_erasure(gateway, **body).status == 400
    messages_by_arguments = {
        ("delete", "--user", "u"): "Pass --yes",
        ("delete", "--user", "", "--yes"): "is empty",
        ("delete", "--user", "u", "--user", "v", "--yes"): "takes one id",
        ("--since", "1h", "delete", "--user", "u", "--yes"): "--since before `delete`",
    }
    for arguments, message in messages_by_arguments.items():
        assert message in gateway.run_tlane("traces", *arguments, expected_exit_code=2).stderr

    answers = ["y", ""]
    monkeypatch.setattr(traces_delete, "sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True)))
    monkeypatch.setattr("builtins.input", lambda _: answers.pop())
    assert "Would erase 1 trace" in gateway.run_tlane("traces", "delete", "--user", "u", expected_exit_code=1).stdout
    assert "No traces match" in gateway.run_tlane("traces", "delete", "--user", "v", "--yes").stdout
    assert list_trace_numbers(gateway) == [1]
    assert [row["event_type"] for row in read_ledger(gateway)] == ["key.created"]
    gateway.run_tlane("traces", "delete", "--user", "u")
    assert list_trace_numbers(gateway) == []


@pytest.mark.database("sqlite", reason="it reads SQLite's files")
def test_erasure_during_a_read_reports_the_pending_purge_and_completes_it_after_a_restart(gateway, monkeypatch):
    monkeypatch.setattr(maintenance, "_READER_TIMEOUT_SECONDS", 0)
    ingest_spans(gateway, build_span(1, attributes={"user.id": "u", "note": SECRET}))
    with closing(sqlite3.connect(gateway.data_directory / "tracelane.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM spans").fetchall()
        assert request_erasure(gateway, user="u").json["purge_pending"]
        assert gateway.send_chat().status == 200
        gateway.stop()
        reader.execute("COMMIT")
        assert SECRET.encode() in gateway.read_stored_bytes()
        gateway.start()
        wait_until(lambda: SECRET.encode() not in gateway.read_stored_bytes())


def test_retention_removes_expired_text_from_the_store(gateway):
    texts = [f"{SECRET} {number} " * number for number in range(1, 600, 2)]
    old_spans = [build_span(n, age_seconds=10**6, attributes={"input.value": text}) for n, text in enumerate(texts, 2)]
    ingest_spans(gateway, build_span(1), *old_spans)
    gateway.stop()
    gateway.start(retention_days=1)
    wait_until(lambda: list_trace_numbers(gateway) == [1] and SECRET.encode() not in gateway.read_stored_text())

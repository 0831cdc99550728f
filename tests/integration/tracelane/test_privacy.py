"""What the gateway stores of secrets, personal data and message content."""

import json
import time

from support.gateway import PROVIDER_KEY
from support.ledger import read_payloads
from support.mock_provider import build_chunk, build_completion
from support.otlp import (
    STATUS_ERROR,
    build_log_record,
    build_logs_request,
    build_span,
    encode_attributes,
    format_trace_id,
    get_trace_numbers,
    ingest_spans,
)
from support.paths import FIXTURES_DIRECTORY

EMAIL = "ana.private@example.com"
UNREGISTERED_KEY = "sk-proj-Zx81QwErTyUiOpAsDfGhJkLzXcVb"


def build_export_with_text(text, trace_number=1):
    """Return an export request with `text` in every field that can contain text."""
    attributes = encode_attributes({"note": text, text: [{"nested": json.dumps({"a": f"\n{text}"})}]})
    span = build_span(
        trace_number,
        name=f"Answer {text} now",
        status={"code": STATUS_ERROR, "message": text},
        events=[{"name": f"sent to {text}", "attributes": attributes}],
        links=[{"traceId": format_trace_id(9), "spanId": "9" * 16, "attributes": attributes}],
    )
    span["attributes"] = attributes + encode_attributes({"gen_ai.usage.input_tokens": 123456, "app.region": "eu"})
    return {"resourceSpans": [{"resource": {"attributes": attributes}, "scopeSpans": [{"spans": [span]}]}]}


def send_log_record(gateway, text):
    record = build_log_record(1, "gen_ai.user.message", {"content": text}, time_ns=time.time_ns())
    assert gateway.request("POST", "/v1/logs", build_logs_request(record)).json == {}


def build_streams(text):
    """Return the path, request and events of a stream in each protocol that sends `text` in small deltas."""
    deltas = [text[index : index + 5] for index in range(0, len(text), 5)]
    tool_call = {"index": 0, "id": "c1", "function": {"name": "send", "arguments": '{"to": "'}}
    chat_events = [
        *(build_chunk({"content": delta}) for delta in deltas),
        build_chunk({"tool_calls": [tool_call]}),
        *(build_chunk({"tool_calls": [{"index": 0, "function": {"arguments": delta}}]}) for delta in [*deltas, '"}']),
        build_chunk({}, "tool_calls"),
        "[DONE]",
    ]
    messages_events = [
        {"type": "message_start", "message": {"id": "m1", "role": "assistant", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": d}} for d in deltas),
        {"type": "message_stop"},
    ]
    # Without `response.completed`, only the deltas have the text.
    responses_events = [{"type": "response.output_text.delta", "output_index": 0, "delta": delta} for delta in deltas]
    messages = [{"role": "user", "content": "Hello"}]
    return [
        ("/v1/chat/completions", {"model": "fast", "messages": messages}, chat_events),
        ("/v1/messages", {"model": "claude", "max_tokens": 9, "messages": messages}, messages_events),
        ("/v1/responses", {"model": "fast", "input": "Hello"}, responses_events),
    ]


def test_text_split_across_stream_deltas_is_redacted(stopped_gateway, provider):
    gateway = stopped_gateway.start(redact=["email"])
    for path, body, events in build_streams(f"Use {UNREGISTERED_KEY} or {PROVIDER_KEY} for {EMAIL}."):
        provider.respond = lambda request, events=events: events
        response = gateway.request("POST", path, body | {"stream": True})
        [span] = gateway.get_spans(response.trace_id)
        assert "Use [redacted] or [redacted] for [email]." in str(span["attributes"]["gen_ai.output.messages"]), path
    stored_text = gateway.read_stored_text().decode("latin-1")
    assert not any(text in stored_text for text in (UNREGISTERED_KEY[8:], PROVIDER_KEY, EMAIL))


def test_key_after_a_unicode_escape_in_nested_json_is_redacted(gateway):
    ingest_spans(gateway, build_span(1, attributes={"input.value": json.dumps([f"“{UNREGISTERED_KEY}”"])}))
    assert json.loads(gateway.get_spans()[0]["attributes"]["input.value"]) == ["“[redacted]”"]


def test_redact_masks_proxied_and_ingested_spans_but_not_the_call(stopped_gateway, provider):
    gateway = stopped_gateway.start(redact=["email", {"name": "employee", "pattern": r"\b\d{6}\b"}])
    provider.respond = lambda request: (200, build_completion(f"Sent to {EMAIL}"))
    headers = {"x-business-reference": f"{EMAIL} 654321", "x-session-id": EMAIL}
    response = gateway.send_chat(messages=[{"role": "user", "content": f"I am {EMAIL}"}], user=EMAIL, headers=headers)
    assert EMAIL in response.body.decode()
    assert f"I am {EMAIL}" in provider.requests[0].raw_body.decode()
    assert read_payloads(gateway, "chat.completions.request")[-1]["business_reference"] == "[email] [employee]"
    error = {"message": f"No such user {EMAIL}", "param": EMAIL, "code": "bad_user"}
    provider.respond = lambda request: (400, {"error": error})
    response = gateway.send_chat()
    assert EMAIL in response.body.decode()
    assert gateway.get_spans(response.trace_id)[0]["status_message"] == "No such user [email]"

    gateway.request("POST", "/v1/traces", build_export_with_text(EMAIL))
    send_log_record(gateway, EMAIL)
    [span] = gateway.get_spans(format_trace_id(1))
    assert (span["name"], span["status_message"]) == ("Answer [email] now", "[email]")
    assert json.loads(span["attributes"]["[email]"][0]["nested"]) == {"a": "\n[email]"}
    assert span["attributes"]["gen_ai.usage.input_tokens"] == 123456
    assert span["attributes"]["gen_ai.input.messages"][0]["parts"][0]["content"] == "[email]"
    assert "ana.private" not in gateway.read_stored_text().decode("latin-1")


def test_trace_content_off_stores_only_allowlisted_attributes(stopped_gateway, provider):
    gateway = stopped_gateway.start(trace_content=False, trace_attributes=["app.*"])
    gateway.request("POST", "/v1/traces", (FIXTURES_DIRECTORY / "spans/framework-content.json").read_bytes())
    gateway.request("POST", "/v1/traces", build_export_with_text("PRIVATE"))
    send_log_record(gateway, "PRIVATE")
    for number, name in enumerate(["PRIVATE", "PRIVATE.name", "chat PRIVATE"], start=2):
        ingest_spans(gateway, build_span(number, name=name, events=[{"name": name}]))
    error = {"message": "PRIVATE", "code": "Cannot say PRIVATE", "type": "No PRIVATE", "metadata": {"raw": "PRIVATE"}}
    provider.respond = lambda request: (400, {"error": error})
    gateway.send_chat(messages=[{"role": "user", "content": "PRIVATE"}], stop=["PRIVATE"])
    assert "PRIVATE" not in gateway.read_stored_text().decode("latin-1")

    [span] = gateway.get_spans(format_trace_id(1))
    assert span["attributes"] == {"gen_ai.usage.input_tokens": 123456, "app.region": "eu"}
    assert (span["name"], span["status_code"]) == ("[redacted]", STATUS_ERROR)
    names = [span["name"] for span in gateway.get_spans("b1" * 16)]
    assert names == ["execute_task", "ai.generateText", "ai.embed", "ai.embed.doEmbed"]


def test_user_with_an_email_as_id_is_found_and_erased_across_a_config_change(gateway):
    ingest_spans(gateway, build_span(1, attributes={"user.id": EMAIL}))
    gateway.stop()
    gateway.start(redact=["email"])
    ingest_spans(
        gateway,
        build_span(2, attributes={"enduser.id": EMAIL}),
        build_span(3, attributes={"ai.telemetry.metadata.userId": "other@example.com"}),
    )
    assert EMAIL not in str(gateway.get_spans(format_trace_id(2)))
    gateway.stop()
    gateway.start()
    assert sorted(get_trace_numbers(gateway.list_traces(f"user={EMAIL}"))) == [1, 2]
    gateway.run_tlane("traces", "delete", "--user", EMAIL, "--yes")
    assert get_trace_numbers(gateway.list_traces()) == [3]

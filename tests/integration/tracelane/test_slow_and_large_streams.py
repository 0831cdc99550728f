"""Keep-alives before a stream's first content, the limit on its size, and the pages of a provider's model list."""

import threading
from contextlib import closing

import pytest

from support.gateway import HELLO_MESSAGES
from support.mock_provider import build_chunk
from support.shared_gateway import CHAT_STREAM, run_shared_gateway, script_provider
from tracelane.proxy import attempt, client_stream, streaming

PRIMARY_PATH = "/primary/v1/chat/completions"
FALLBACK_PATH = "/v1/chat/completions"


def build_models(build_deployment):
    return {"fast": build_deployment("/primary", fallbacks=["fallback"]), "fallback": build_deployment()}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models) as gateway:
        yield gateway


def read_stream_with_late_failure(gateway, fallback_response):
    """Return the rest of a stream whose primary fails only after the client has received a keep-alive."""
    keep_alive_received = threading.Event()
    first_chunk = build_chunk({"role": "assistant"}, id="primary")
    failing_stream = [first_chunk, lambda: keep_alive_received.wait(30), {"error": {"code": 502, "message": "Down"}}]
    script_provider(gateway, {PRIMARY_PATH: failing_stream, FALLBACK_PATH: fallback_response})
    body = {"model": "fast", "messages": HELLO_MESSAGES, "stream": True}
    with closing(gateway.open_request("POST", "/v1/chat/completions", body)) as connection:
        response = connection.getresponse()
        assert (response.status, response.headers["content-type"]) == (200, "text/event-stream")
        assert response.readline() == b": keep-alive\n"
        keep_alive_received.set()
        return response.read()


def test_stream_that_began_with_keep_alives_still_fails_over(gateway, monkeypatch):
    monkeypatch.setattr(client_stream, "KEEP_ALIVE_INTERVAL_SECONDS", 0.01)

    events = read_stream_with_late_failure(gateway, CHAT_STREAM)

    assert b'"Hi"' in events
    assert b"primary" not in events
    assert events.endswith(b"data: [DONE]\n\n")


def test_stream_that_began_with_keep_alives_ends_with_the_last_error(gateway, monkeypatch):
    monkeypatch.setattr(client_stream, "KEEP_ALIVE_INTERVAL_SECONDS", 0.01)

    events = read_stream_with_late_failure(
        gateway, (429, {"error": {"message": "Wait", "code": "rate_limit_exceeded"}})
    )

    assert b'"code":"rate_limit_exceeded","message":"Wait"' in events
    assert gateway.get_spans()[0]["attributes"]["error.type"] == "429"


def test_stream_past_the_limit_ends_with_an_error_and_is_charged_for_all_output(gateway, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_STREAM_BYTES", 400_000)
    monkeypatch.setattr(attempt, "_MAX_RECORDED_CHARACTERS", 100)
    script_provider(gateway, {PRIMARY_PATH: [build_chunk({"content": "text" * 1000})] * 200})

    response = gateway.send_chat(stream=True)

    assert b"response_too_large" in response.body[-300:]
    attributes = gateway.get_spans(response.trace_id)[0]["attributes"]
    assert attributes["gen_ai.output.messages"][0]["parts"][0]["content"] == "text" * 25
    assert attributes["gen_ai.usage.output_tokens"] >= response.body.count(b"text") > 1000


@pytest.mark.database("sqlite", reason="the list is not stored")
def test_model_list_has_every_page_of_the_provider(stopped_gateway, provider):
    gateway = stopped_gateway.start(models={}, providers={"anthropic": {"api_base": provider.url}})
    pages = {
        "/v1/models?limit=1000": (200, {"data": [{"id": "a"}], "has_more": True, "last_id": "a"}),
        "/v1/models?limit=1000&after_id=a": (200, {"data": [{"id": "b"}], "has_more": False, "last_id": "b"}),
    }
    script_provider(gateway, pages)

    assert [model["id"] for model in gateway.request("GET", "/v1/models").json["data"]] == [
        "anthropic/a",
        "anthropic/b",
    ]

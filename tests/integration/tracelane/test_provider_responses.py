"""What the gateway records for a provider's unusual responses with status 200."""

import pytest

from support.mock_provider import build_chunk
from support.remote_models import read_provider_response

pytestmark = pytest.mark.database("sqlite", reason="the store does not affect decoding")


@pytest.mark.parametrize(
    "response",
    [
        (200, read_provider_response("finish_reason_error")),
        (200, {"error": {"code": 429, "message": "The upstream model is rate limited."}}),
        [build_chunk({"content": "bil"}), build_chunk({}, "error"), "[DONE]"],
    ],
    ids=["finish_reason", "error_object", "stream"],
)
def test_span_of_failed_generation_has_provider_error(gateway, response):
    gateway.provider.respond = lambda request: response

    assert gateway.send_chat(stream=isinstance(response, list)).status == 200

    [span] = gateway.get_spans()
    assert span["attributes"]["error.type"] == "provider_error"


@pytest.mark.parametrize(
    "response",
    [(200, read_provider_response("content_parts")), read_provider_response("content_parts_stream")],
    ids=["body", "stream"],
)
def test_span_of_content_parts_has_their_text(gateway, response):
    gateway.provider.respond = lambda request: response

    gateway.send_chat(stream=isinstance(response, list))

    [span] = gateway.get_spans()
    [message] = span["attributes"]["gen_ai.output.messages"]
    assert [part["content"] for part in message["parts"] if part["type"] == "text"] == ["billing"]

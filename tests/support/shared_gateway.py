"""One in-process gateway for all tests of a module, and the provider responses that several such modules use."""

from contextlib import contextmanager

import pytest

from support.gateway import PROVIDER_KEY, InProcessGateway
from support.mock_provider import ANTHROPIC_MESSAGE, CHAT_USAGE, MockProvider, build_chunk

CHAT_STREAM = [
    build_chunk({"role": "assistant", "content": "Hi"}),
    build_chunk({}, "stop"),
    build_chunk(usage=CHAT_USAGE),
    "[DONE]",
]
TEXT_MESSAGE = ANTHROPIC_MESSAGE | {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}
MESSAGES_STREAM = [
    {"type": "message_start", "message": ANTHROPIC_MESSAGE},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
]


@contextmanager
def run_shared_gateway(directory, build_models, database_url=None, **config):
    """Yield a running gateway whose models are `build_models(gateway.build_deployment)`."""
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        MockProvider() as provider,
        InProcessGateway(directory, provider, database_url) as gateway,
    ):
        monkeypatch.setenv("PROVIDER_KEY", PROVIDER_KEY)
        yield gateway.start(models=build_models(gateway.build_deployment), **config)


def script_provider(gateway, responses_by_path):
    """Clear the provider's requests, and make it respond by path. Any other path gets a web framework's 404."""
    gateway.provider.requests.clear()
    gateway.provider.respond = lambda request: responses_by_path.get(request.path, (404, {"detail": "Not Found"}))


def list_request_paths(gateway):
    return [request.path for request in gateway.provider.requests]

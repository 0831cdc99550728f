"""An HTTP adapter and chat responses, for tests whose agent or judge is behind a `MockProvider`."""

import json
import time

from support.paths import FIXTURES_DIRECTORY
from tracelens import HTTPAdapterConfig, HTTPAPIAdapter, RetryConfig

PASSING_JUDGE_VERDICT = '{"reason": "It is right.", "score": 0.9}'


class QuestionAdapter(HTTPAPIAdapter):
    """It is in an importable module so that a worker process can unpickle it."""

    def build_request_body(self, task):
        return {"question": task.input_data}

    def parse_response_body(self, data):
        return data["output"]


def build_http_adapter(base_url, **config):
    """Return a `QuestionAdapter` that posts to /query, and retries twice."""
    retry = RetryConfig(max_retries=2, base_delay=0.01)
    return QuestionAdapter(HTTPAdapterConfig(base_url=base_url, endpoint="/query", retry=retry, **config))


class RateLimitedResponder:
    """Responds to the first request with 429 and `retry_after_seconds`, and to the others with the output "ok"."""

    def __init__(self, retry_after_seconds):
        self.retry_after_seconds = retry_after_seconds
        self.request_times = []

    def __call__(self, request):
        self.request_times.append(time.monotonic())
        if len(self.request_times) == 1:
            return 429, {}, {"Retry-After": str(self.retry_after_seconds)}
        return 200, {"output": "ok"}


def build_chat_response(request, text, is_truncated=False):
    """Return the status and body of a 9-token response with `text`, in the protocol of `request`."""
    if request.path == "/v1/messages":
        return 200, {
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens" if is_truncated else "end_turn",
            "usage": {"input_tokens": 3, "cache_read_input_tokens": 4, "output_tokens": 2},
        }
    assert request.path == "/v1/chat/completions"
    choice = {"message": {"content": text}, "finish_reason": "length" if is_truncated else "stop"}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def read_provider_response(name):
    """Return the response body or the stream events in `fixtures/provider_responses/<name>.json`."""
    return json.loads((FIXTURES_DIRECTORY / f"provider_responses/{name}.json").read_text())

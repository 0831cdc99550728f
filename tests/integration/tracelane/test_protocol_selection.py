"""Which protocol a deployment is called with, and failover between deployments of different protocols."""

import time

import anthropic
import openai
import pytest

from support.gateway import HELLO_MESSAGES, PROVIDER_KEY
from support.mock_provider import CHAT_COST_USD, DISCONNECT, build_completion
from support.prompts import create_prompt
from support.shared_gateway import (
    CHAT_STREAM,
    MESSAGES_STREAM,
    TEXT_MESSAGE,
    list_request_paths,
    run_shared_gateway,
    script_provider,
)
from support.strict_providers import StrictModel

RESPONSES_PATH = "/v1/responses"
CHAT_PATH = "/v1/chat/completions"
MESSAGES_PATH = "/v1/messages"
CLAUDE_COST_USD = (10 * 3 + 100 * 0.3 + 1000 * 3.75 + 1 * 15) / 1e6


def build_models(build_deployment):
    claude = build_deployment(provider="anthropic", model="claude-sonnet-4-5")
    return {
        "fast": claude,
        "claude": claude,
        "chat-only": build_deployment(protocols="chat"),
        "claude-then-chat": claude | {"fallbacks": ["chat-only"]},
        "chat-then-claude": build_deployment(protocols="chat", fallbacks=["claude"]),
        "gpt-then-claude": build_deployment(fallbacks=["claude"]),
        "relay": claude,
        "custom/*": build_deployment(provider="compatible", model="*"),
    }


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def openai_client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_client(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        yield client


def send_message(gateway, model, path=MESSAGES_PATH, headers=None):
    return gateway.request("POST", path, {"model": model, "messages": HELLO_MESSAGES, "max_tokens": 9}, headers=headers)


def get_attributes(gateway, response):
    return gateway.get_spans(response.trace_id)[0]["attributes"]


def test_chat_call_to_anthropic_uses_its_native_api_and_usage(gateway):
    script_provider(gateway, {MESSAGES_PATH: (200, TEXT_MESSAGE)})

    response = gateway.send_chat(model="claude")

    assert response.json["choices"][0]["message"]["content"] == "Hi"
    [request] = gateway.provider.requests
    assert (request.body["model"], request.headers["x-api-key"]) == ("claude-sonnet-4-5", PROVIDER_KEY)
    assert get_attributes(gateway, response)["tracelane.cost_usd"] == pytest.approx(CLAUDE_COST_USD)
    assert "Hi" in gateway.run_tlane("replay", response.trace_id).stdout


def test_streamed_messages_call_to_chat_provider_has_its_cost_and_no_anthropic_headers(gateway, anthropic_client):
    script_provider(gateway, {CHAT_PATH: CHAT_STREAM})

    with anthropic_client.beta.messages.stream(
        model="chat-only", messages=HELLO_MESSAGES, max_tokens=9, betas=["any-beta"]
    ) as stream:
        assert stream.get_final_text() == "Hi"

    assert "anthropic-beta" not in gateway.provider.requests[0].headers
    assert gateway.get_spans(stream.response.headers["x-trace-id"])[0]["cost_usd"] == pytest.approx(CHAT_COST_USD)


def test_translated_request_with_a_lone_surrogate_is_sent(gateway):
    script_provider(gateway, {MESSAGES_PATH: (200, TEXT_MESSAGE)})

    assert gateway.send_chat(model="claude", messages=[{"role": "user", "content": "cut \ud83d"}]).status == 200


def test_anthropic_headers_are_forwarded_without_credentials(gateway):
    script_provider(gateway, {MESSAGES_PATH: (200, TEXT_MESSAGE)})
    credentials = {"x-api-key": gateway.key, "anthropic-api-key": gateway.key, "anthropic-auth-token": gateway.key}

    send_message(gateway, "claude", headers={"anthropic-workspace-id": "wrkspc_1", **credentials})

    [request] = gateway.provider.requests
    assert request.headers["anthropic-workspace-id"] == "wrkspc_1"
    assert gateway.key not in request.headers.as_string()


def test_session_header_of_codex_is_recorded(gateway):
    script_provider(gateway, {CHAT_PATH: (200, build_completion())})

    response = gateway.send_chat(model="chat-only", headers={"session-id": "s1"})

    assert get_attributes(gateway, response)["gen_ai.conversation.id"] == "s1"


def test_outage_fails_over_to_another_protocol(gateway, openai_client):
    script_provider(gateway, {CHAT_PATH: (503, {}), MESSAGES_PATH: MESSAGES_STREAM})

    with openai_client.responses.stream(model="chat-then-claude", input="Hello") as stream:
        assert stream.get_final_response().output_text == "Hi"

    assert list_request_paths(gateway) == [CHAT_PATH, MESSAGES_PATH]


def test_tool_loop_returns_from_a_translated_fallback_to_anthropic(gateway):
    model = StrictModel([("f", {})])
    gateway.provider.respond = lambda request: (529, {}) if request.path == MESSAGES_PATH else model(request)
    body = {"model": "claude-then-chat", "max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    content = gateway.request("POST", MESSAGES_PATH, body | {"messages": HELLO_MESSAGES}).json["content"]
    assert [block["type"] for block in content] == ["thinking", "tool_use"]

    gateway.provider.respond = model
    result = {"type": "tool_result", "tool_use_id": content[1]["id"], "content": "4"}
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    response = gateway.request("POST", MESSAGES_PATH, body | {"messages": messages})

    assert (response.status, list_request_paths(gateway)[-1]) == (200, MESSAGES_PATH)
    assert response.headers["x-tracelane-adjusted"] == "reasoning, thinking"


def test_responses_conversation_fails_over_in_both_directions(gateway):
    reasoning = {"type": "reasoning", "id": "rs_1", "encrypted_content": "gAAA", "summary": []}
    native_response = (200, {"id": "resp_1", "status": "completed", "output": [reasoning]})
    thinking = {"type": "thinking", "thinking": "Greet", "signature": "EqQB"}
    message = TEXT_MESSAGE | {"content": [thinking, *TEXT_MESSAGE["content"]]}
    items = list(HELLO_MESSAGES)

    for response in (native_response, (503, {}), native_response):
        script_provider(gateway, {RESPONSES_PATH: response, MESSAGES_PATH: (200, message)})
        output = gateway.request("POST", RESPONSES_PATH, {"model": "gpt-then-claude", "input": items}).json["output"]
        items += [*output, *HELLO_MESSAGES]

    [request] = gateway.provider.requests
    assert [item.get("type") for item in request.body["input"]] == [None, "reasoning", None, "message", None]
    assert b"traceward" not in request.raw_body


def test_thinking_blocks_are_removed_for_a_chat_provider_that_rejects_them(gateway):
    rejection = (400, {"error": {"message": "property 'thinking_blocks' is unsupported"}})
    gateway.provider.respond = lambda request: rejection if b"think" in request.raw_body else (200, build_completion())
    message = {"role": "assistant", "content": "Hi"}
    reasoning = {"reasoning_content": "Greet", "thinking_blocks": [{"type": "thinking", "signature": "EqQB"}]}

    response = gateway.send_chat(model="chat-only", messages=[message | reasoning, *HELLO_MESSAGES])

    assert (response.status, response.headers["x-tracelane-adjusted"]) == (200, "reasoning")
    assert gateway.provider.requests[-1].body["messages"][0] == message


def test_anthropic_tool_runner_continues_without_a_thread(gateway, anthropic_client):
    gateway.provider.respond = StrictModel([("get_time", {})])

    @anthropic.beta_tool
    def get_time() -> str:
        return "noon"

    request = {"model": "chat-only", "max_tokens": 9, "messages": HELLO_MESSAGES, "tools": [get_time]}
    assert anthropic_client.beta.messages.tool_runner(**request).until_done().content[0].text.endswith("noon")


def test_anthropic_thread_is_continued_only_by_its_tenant(gateway):
    script_provider(gateway, {MESSAGES_PATH: (200, TEXT_MESSAGE)})
    body = {"model": "claude", "max_tokens": 9, "messages": HELLO_MESSAGES, "thread": {"type": "create"}}
    message_id = gateway.request("POST", MESSAGES_PATH, body).json["id"]
    body["thread"] = {"type": "continue", "previous_message_id": message_id}

    response = gateway.request("POST", MESSAGES_PATH, body, key=gateway.create_key(tenant="other"))

    assert (response.status, response.json["error"]["details"]) == (404, {"error_code": "thread_not_found"})
    assert gateway.request("POST", MESSAGES_PATH, body).status == 200
    assert len(gateway.provider.requests) == 2


def test_anthropic_at_a_server_with_only_chat_completions_gets_the_chat_request(gateway):
    script_provider(gateway, {CHAT_PATH: (200, build_completion())})

    assert gateway.send_chat(model="relay", user="u1").json == build_completion()
    assert gateway.provider.requests[-1].body["user"] == "u1"


@pytest.mark.parametrize("message", ["No endpoints found that support image input", "Previous response not found"])
def test_404_about_the_content_is_not_a_missing_route(gateway, message):
    script_provider(
        gateway, {MESSAGES_PATH: (404, {"error": {"message": message}}), CHAT_PATH: (200, build_completion())}
    )

    response = send_message(gateway, "custom/router")

    assert (response.status, response.json["error"]["message"]) == (404, message)


def test_missing_route_is_tried_again_later(gateway, monkeypatch):
    monkeypatch.setattr("tracelane.proxy.upstream_request.REJECTION_TTL_SECONDS", 0)
    script_provider(gateway, {CHAT_PATH: (200, build_completion())})
    assert send_message(gateway, "custom/upgraded").status == 200

    script_provider(gateway, {MESSAGES_PATH: (200, TEXT_MESSAGE)})
    assert send_message(gateway, "custom/upgraded").json == TEXT_MESSAGE


def test_revision_is_reported_and_applies_only_to_similar_requests_of_its_key(gateway):
    rejection = (400, {"error": {"message": "Function tools with reasoning_effort are not supported"}})
    gateway.provider.respond = lambda request: (
        rejection if {"tools", "reasoning_effort"} <= request.body.keys() else (200, build_completion())
    )
    body = {"model": "chat-only", "input": "Hi", "reasoning": {"effort": "high"}}
    tool_body = body | {"tools": [{"type": "function", "name": "f"}]}
    first_key, second_key = gateway.create_key(), gateway.create_key()
    gateway.provider.requests.clear()

    requests = [(tool_body, first_key), (tool_body, first_key), (body, first_key), (tool_body, second_key)]
    responses = [gateway.request("POST", RESPONSES_PATH, body, key=key) for body, key in requests]

    efforts = [request.body.get("reasoning_effort") for request in gateway.provider.requests]
    assert efforts == ["high", None, None, "high", "high", None]
    adjusted = [response.headers.get("x-tracelane-adjusted") for response in responses]
    assert adjusted == ["reasoning_effort", "reasoning_effort", None, "reasoning_effort"]
    assert get_attributes(gateway, responses[0])["tracelane.adjusted_settings"] == ["reasoning_effort"]


def test_error_behind_keep_alives_is_in_the_protocol_of_the_client(gateway, anthropic_client, monkeypatch):
    monkeypatch.setattr("tracelane.proxy.client_stream.KEEP_ALIVE_INTERVAL_SECONDS", 0.01)
    overflow = (400, {"error": {"code": "context_length_exceeded", "message": "Too many tokens"}})
    script_provider(gateway, {MESSAGES_PATH: [lambda: time.sleep(0.2), DISCONNECT], CHAT_PATH: overflow})

    with pytest.raises(anthropic.APIStatusError, match="prompt is too long") as raised:
        list(
            anthropic_client.messages.create(
                model="claude-then-chat", messages=HELLO_MESSAGES, max_tokens=9, stream=True
            )
        )

    assert raised.value.body["error"]["type"] == "invalid_request_error"


def test_untranslatable_request_skips_the_deployment_and_records_that(gateway):
    script_provider(gateway, {CHAT_PATH: (200, build_completion())})

    response = gateway.send_chat(model="claude-then-chat", n=2)

    assert (response.status, list_request_paths(gateway)) == (200, [CHAT_PATH])
    [skipped_attempt] = get_attributes(gateway, response)["tracelane.failed_attempts"]
    assert skipped_attempt["error"] == "untranslatable_request"


def test_untranslatable_request_without_another_deployment_is_400_with_the_field(gateway):
    script_provider(gateway, {})

    response = gateway.send_chat(model="claude", n=2)

    assert (response.status, response.json["error"]["param"], list_request_paths(gateway)) == (400, "n", [])


def test_outage_with_untranslatable_fallback_returns_the_outage(gateway):
    script_provider(gateway, {CHAT_PATH: (503, {"error": {"message": "Down"}})})

    response = gateway.send_chat(model="chat-then-claude", n=2)

    assert (response.status, get_attributes(gateway, response)["error.type"]) == (503, "503")


def test_provider_error_arrives_in_the_protocol_of_the_client(gateway, anthropic_client):
    script_provider(gateway, {CHAT_PATH: (200, {"error": {"code": 429, "message": "Slow down"}})})

    with pytest.raises(anthropic.RateLimitError, match="Slow down"):
        anthropic_client.messages.create(model="chat-only", messages=HELLO_MESSAGES, max_tokens=9)


def test_interrupted_translated_stream_raises_in_the_client(gateway, openai_client):
    script_provider(gateway, {MESSAGES_PATH: [*MESSAGES_STREAM[:3], DISCONNECT]})

    with pytest.raises(openai.APIError, match="connection"):
        list(openai_client.responses.create(model="claude", input="Hello", stream=True))


def test_custom_server_without_the_route_is_translated_and_probed_once(gateway):
    script_provider(gateway, {CHAT_PATH: (200, build_completion())})

    texts = [send_message(gateway, "custom/old").json["content"][0]["text"] for _ in range(2)]

    assert texts == ["Hi there", "Hi there"]
    assert list_request_paths(gateway) == [MESSAGES_PATH, CHAT_PATH, CHAT_PATH]


def test_custom_server_that_reports_a_missing_route_with_200_is_translated(gateway):
    rejection = {"error": "Unexpected endpoint or method. (POST /v1/messages)"}
    script_provider(gateway, {MESSAGES_PATH: (200, rejection), CHAT_PATH: (200, build_completion())})

    assert send_message(gateway, "custom/desktop").json["content"][0]["text"] == "Hi there"


def test_custom_server_with_the_route_is_never_translated(gateway):
    script_provider(gateway, {MESSAGES_PATH: (200, TEXT_MESSAGE)})
    assert send_message(gateway, "custom/new").json == TEXT_MESSAGE

    script_provider(gateway, {CHAT_PATH: (200, build_completion())})
    assert send_message(gateway, "custom/new").status == 404


def test_custom_server_without_any_route_names_the_config_keys(gateway):
    script_provider(gateway, {})

    error = send_message(gateway, "custom/none").json["error"]

    assert "`api_base`" in error["message"]
    assert "`protocols`" in error["message"]


@pytest.mark.parametrize("model", ["chat-only", "custom/uncounted"])
def test_token_count_without_the_route_is_a_labeled_estimate(gateway, model):
    script_provider(gateway, {})

    response = send_message(gateway, model, f"{MESSAGES_PATH}/count_tokens")

    assert response.json["input_tokens"] > 0
    assert response.headers["x-tracelane-token-count"] == "estimated"


def test_translation_that_the_provider_rejects_is_revised_once(gateway):
    rejection = {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}}
    gateway.provider.requests.clear()
    gateway.provider.respond = lambda request: (
        (400, rejection) if "max_tokens" in request.body else (200, build_completion())
    )

    assert [send_message(gateway, "chat-only").status for _ in range(2)] == [200, 200]
    assert ["max_tokens" in request.body for request in gateway.provider.requests] == [True, False, False]


def test_eval_of_anthropic_model_grades_the_translated_response(gateway):
    prompt = create_prompt(gateway)
    message = TEXT_MESSAGE | {"content": [{"type": "text", "text": "yes"}]}
    script_provider(gateway, {MESSAGES_PATH: (200, message)})

    run = prompt.run_eval("yes")

    assert (run["status"], run["score"], list_request_paths(gateway)) == ("passed", 1, [MESSAGES_PATH])

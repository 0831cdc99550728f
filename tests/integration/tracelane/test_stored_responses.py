"""State that a provider stores for the Responses API stays at its account and within its tenant."""

import time
from itertools import count

import openai
import pytest

from support.gateway import DATABASE_BACKENDS, InProcessGateway, create_database
from support.mock_provider import DISCONNECT, build_completion
from support.otlp import build_span, ingest_spans
from support.shared_gateway import CHAT_STREAM, list_request_paths, run_shared_gateway
from tracelane.store.provider_resources import delete_expired_resources

USAGE = {"input_tokens": 1000, "output_tokens": 100}
_serial_numbers = count()


def build_models(build_deployment):
    return {
        "shared": [build_deployment("/a"), build_deployment("/b")],
        "second": build_deployment("/b"),
        "chat-only": build_deployment(protocols="chat"),
    }


def respond_with_new_ids(request):
    if request.path.endswith("/chat/completions"):
        return CHAT_STREAM if request.body.get("stream") else (200, build_completion("Hi"))
    serial_number = next(_serial_numbers)
    if request.path.endswith("/conversations"):
        return 200, {"id": f"conv_{serial_number}", "object": "conversation"}
    if not request.path.endswith(("/responses", "/compact")):
        return 200, {"object": "list", "data": [], "input_tokens": 7}
    item = {
        "type": "reasoning",
        "id": f"rs_{serial_number}",
        "encrypted_content": f"gAAA{serial_number}",
        "summary": [],
    }
    response = {"id": f"resp_{serial_number}", "status": "completed", "output": [item], "usage": USAGE}
    if not request.body.get("stream"):
        return 200, response
    events = [
        {"type": "response.created", "sequence_number": 0, "response": {"id": response["id"]}},
        {"type": "response.output_item.done", "sequence_number": 1, "item": item},
    ]
    final_event = {"type": "response.completed", "sequence_number": 2, "response": response}
    return [*events, DISCONNECT if request.body["input"] == "interrupt" else final_event]


def create_client(gateway, key):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)


def list_accounts(gateway):
    return [path.split("/")[1] for path in list_request_paths(gateway)]


def build_follow_ups(response):
    [item] = response.output
    return [
        {"previous_response_id": response.id, "input": "Next"},
        {"input": [{"type": "item_reference", "id": item.id}]},
        {"input": [{"id": item.id}]},
        {"input": [{"type": "reasoning", "encrypted_content": item.encrypted_content, "summary": []}]},
    ]


@pytest.fixture(scope="module", params=DATABASE_BACKENDS.values())
def shared_gateway(request, tmp_path_factory):
    with (
        create_database(request, request.param) as database_url,
        run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models, database_url) as gateway,
        create_client(gateway, gateway.create_key(tenant="acme")) as gateway.client,
        create_client(gateway, gateway.create_key(tenant="other")) as gateway.other_client,
    ):
        gateway.provider.respond = respond_with_new_ids
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.provider.requests.clear()
    return shared_gateway


@pytest.mark.parametrize("stream", [False, True])
def test_follow_up_goes_to_the_account_that_began_it(gateway, stream):
    result = gateway.client.responses.create(model="shared", input="Hello", stream=stream)
    response = list(result)[-1].response if stream else result

    for fields in build_follow_ups(response):
        gateway.client.responses.create(model="shared", **fields)

    assert list_accounts(gateway) == list_accounts(gateway)[:1] * 5


def test_interrupted_stream_has_a_valid_error_event_and_retains_its_items(gateway):
    events = []
    with pytest.raises(openai.APIError):
        events += gateway.client.responses.create(model="shared", input="interrupt", stream=True)
    for _ in range(2):
        gateway.client.responses.create(model="shared", input=[events[1].item.to_dict()])
    assert list_accounts(gateway) == list_accounts(gateway)[:1] * 3

    body = gateway.request("POST", "/v1/responses", {"model": "shared", "input": "interrupt", "stream": True}).body
    error_event = openai.types.responses.ResponseErrorEvent.model_validate_json(body.rpartition(b"data: ")[2])
    assert (error_event.code, error_event.sequence_number) == ("provider_unavailable", 2)


def test_stored_response_routes_reach_its_account(gateway):
    responses = gateway.client.responses
    response_id = responses.create(model="second", input="Hello").id

    responses.retrieve(response_id)
    responses.input_items.list(response_id, limit=2)
    responses.cancel(response_id)
    assert responses.input_tokens.count(previous_response_id=response_id).input_tokens == 7
    responses.delete(response_id)

    path = f"/b/v1/responses/{response_id}"
    assert [(request.method, request.path) for request in gateway.provider.requests[1:]] == [
        ("GET", path),
        ("GET", f"{path}/input_items?limit=2"),
        ("POST", f"{path}/cancel"),
        ("POST", "/b/v1/responses/input_tokens"),
        ("DELETE", path),
    ]


@pytest.mark.parametrize(("headers", "account"), [({}, "a"), ({"x-tracelane-model": "second"}, "b")])
def test_conversation_and_its_responses_stay_at_one_account(gateway, headers, account):
    conversations = gateway.client.conversations
    conversation_id = conversations.create(items=[], extra_headers=headers).id

    conversations.items.create(conversation_id, items=[{"role": "user", "content": "Hello"}])
    for conversation in (conversation_id, {"id": conversation_id}):
        gateway.client.responses.create(model="shared", input="Next", conversation=conversation)
    conversations.items.list(conversation_id)
    conversations.items.delete("msg_1", conversation_id=conversation_id)
    conversations.update(conversation_id, metadata={})
    conversations.delete(conversation_id)

    assert list_accounts(gateway) == [account] * 8


def test_compaction_is_billed_and_reading_a_response_is_not(gateway):
    compaction = gateway.request("POST", "/v1/responses/compact", {"model": "shared", "input": "Hello"})
    retrieval = gateway.request("GET", f"/v1/responses/{compaction.json['id']}")

    assert gateway.get_spans(compaction.trace_id)[0]["cost_usd"] == pytest.approx((1000 * 0.15 + 100 * 0.6) / 1e6)
    assert (retrieval.status, gateway.get_spans(retrieval.trace_id)[0]["cost_usd"]) == (200, None)


def test_id_of_another_tenant_is_404_and_never_reaches_the_provider(gateway):
    response = gateway.client.responses.create(model="shared", input="Hello")
    conversation_id = gateway.client.conversations.create().id
    gateway.provider.requests.clear()
    responses = gateway.other_client.responses
    conversations = gateway.other_client.conversations
    follow_ups = [*build_follow_ups(response), {"conversation": conversation_id}, {"previous_response_id": "resp_x"}]

    for fields in follow_ups:
        for send in (responses.create, responses.input_tokens.count):
            with pytest.raises(openai.NotFoundError):
                send(model="shared", **fields)
    for send in (
        lambda: responses.compact(model="shared", previous_response_id=response.id),
        lambda: responses.retrieve(response.id),
        lambda: responses.delete(response.id),
        lambda: conversations.items.list(conversation_id),
        lambda: conversations.create(items=[{"type": "item_reference", "id": response.output[0].id}]),
    ):
        with pytest.raises(openai.NotFoundError):
            send()

    assert gateway.provider.requests == []


@pytest.mark.parametrize("stream", [False, True])
def test_vercel_sdk_refers_to_a_translated_item_within_its_tenant(gateway, stream):
    headers = {"User-Agent": "ai/7.0.0 ai-sdk/provider-utils/5.0.0"}
    result = gateway.client.responses.create(model="chat-only", input="Hello", stream=stream, extra_headers=headers)
    response = list(result)[-1].response if stream else result
    [item] = response.output
    items = [{"type": "item_reference", "id": item.id}, {"role": "user", "content": "Next"}]

    gateway.client.responses.create(model="chat-only", input=items)

    assert gateway.provider.requests[-1].body["messages"][0] == {"role": "assistant", "content": "Hi"}
    assert response.id[-32:] not in item.id
    assert item.id.encode() not in gateway.read_stored_bytes()
    with pytest.raises(openai.NotFoundError):
        gateway.other_client.responses.create(model="chat-only", input=items)


def test_key_of_a_stored_item_reaches_no_span_and_erasure_deletes_the_item(gateway):
    responses = create_client(gateway, gateway.key).responses
    headers = {"User-Agent": "ai-sdk/openai"}
    erased_item, retained_item = (
        responses.create(model="chat-only", input="Hi", user=user, extra_headers=headers).output[0]
        for user in ("erased-user", "retained-user")
    )
    responses.create(model="chat-only", input=f"What is {retained_item.id}?")
    ingest_spans(gateway, build_span(1, attributes={"ai.prompt.messages": f'[{{"itemId":"{retained_item.id}"}}]'}))
    assert retained_item.id.removeprefix("msg_").encode() not in gateway.read_stored_bytes()

    gateway.run_tlane("traces", "delete", "--user", "erased-user", "--yes")

    responses.create(model="chat-only", input=[{"type": "item_reference", "id": retained_item.id}])
    with pytest.raises(openai.NotFoundError, match="not stored"):
        responses.create(model="chat-only", input=[{"type": "item_reference", "id": erased_item.id}])


@pytest.mark.parametrize(("user_agent", "store"), [("ai-sdk/openai", False), ("OpenAI/Python", True)])
def test_translated_item_is_not_stored_for_a_client_that_resends_it(gateway, user_agent, store):
    responses = gateway.client.responses
    [item] = responses.create(
        model="chat-only", input="Hi", store=store, extra_headers={"User-Agent": user_agent}
    ).output

    with pytest.raises(openai.NotFoundError, match="not stored"):
        responses.create(model="chat-only", input=[{"type": "item_reference", "id": item.id}])


def test_self_contained_items_from_elsewhere_are_forwarded(gateway):
    reasoning = {"type": "reasoning", "id": "rs_x", "encrypted_content": "gAAAx", "summary": []}
    gateway.client.responses.create(model="shared", input=[reasoning, {"id": "msg_x", "role": "user", "content": "Hi"}])
    assert len(gateway.provider.requests) == 1


def test_item_id_that_would_change_the_provider_path_is_404(gateway):
    conversation_id = gateway.request("POST", "/v1/conversations").json["id"]
    for item_id in ("..", "%2e%2e", "a%3Fb", "%252e"):
        assert gateway.request("GET", f"/v1/conversations/{conversation_id}/items/{item_id}").status == 404
    assert len(gateway.provider.requests) == 1


def test_expired_id_is_404(gateway):
    response_id = gateway.client.responses.create(model="shared", input="Hello").id

    assert gateway.run_coroutine(gateway.services.writer.run_transaction(delete_expired_resources, time.time_ns()))

    with pytest.raises(openai.NotFoundError):
        gateway.client.responses.create(model="shared", previous_response_id=response_id)


def test_websocket_upgrade_is_426(gateway):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert gateway.request("GET", "/v1/responses", headers=headers).status == 426
    assert gateway.request("GET", "/v1/responses").status == 405


@pytest.mark.database("sqlite", reason="the other tests run the same queries on both databases")
def test_single_tenant_retains_affinity_over_a_restart_and_may_use_unrecorded_ids(stopped_gateway, provider):
    provider.respond = respond_with_new_ids
    models = build_models(stopped_gateway.build_deployment)
    gateway = stopped_gateway.start(models=models)
    response_id = gateway.request("POST", "/v1/responses", {"model": "second", "input": "Hello"}).json["id"]
    gateway.stop()
    gateway.start(models=models)

    for previous_id in (response_id, "resp_before_the_upgrade"):
        body = {"model": "shared", "previous_response_id": previous_id}
        assert gateway.request("POST", "/v1/responses", body).status == 200

    assert list_accounts(gateway)[:2] == ["b", "b"]
    assert gateway.request("GET", "/v1/responses/resp_before_the_upgrade").status == 404


@pytest.mark.database("postgresql", reason="only PostgreSQL has replicas")
def test_follow_up_at_another_replica_goes_to_the_same_account(stopped_gateway, provider, tmp_path_factory):
    provider.respond = respond_with_new_ids
    models = build_models(stopped_gateway.build_deployment)
    gateway = stopped_gateway.start(models=models)
    seed = (gateway.data_directory / "signing-seed").read_text().strip()
    with InProcessGateway(tmp_path_factory.mktemp("replica"), provider, gateway.database_url) as replica:
        replica.start(models=models, seed=seed)
        response_id = gateway.request("POST", "/v1/responses", {"model": "second", "input": "Hello"}).json["id"]
        for _ in range(2):
            replica.request("POST", "/v1/responses", {"model": "shared", "previous_response_id": response_id})

    assert list_accounts(gateway) == ["b"] * 3

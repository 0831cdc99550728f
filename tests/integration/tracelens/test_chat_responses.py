"""How the chat adapter, judges and span capture treat a provider's unusual responses."""

import json

import pytest
from opentelemetry.sdk.trace import TracerProvider

from support.factories import build_task, run_trials
from support.mock_provider import STALL, build_completion
from support.remote_models import PASSING_JUDGE_VERDICT, build_chat_response, read_provider_response
from tracelens import run_suite
from tracelens.execution.chat_adapter import ChatAdapter
from tracelens.llm.client import ChatConfig

FAILED_GENERATION = (200, read_provider_response("finish_reason_error"))


def run_billing_suite(project, provider, component, model_options=None, **settings):
    """Run one task, in which only `component`, "chat" or "judge", calls `provider`."""
    model = {"model": "m", "base_url": provider.url, "max_retries": 0} | (model_options or {})
    if component == "chat":
        settings |= {"adapter": {"type": "chat", **model}, "graders": ["exact_match"]}
    else:
        settings |= {"adapter": lambda _: "billing", "graders": [{"type": "judge", "rubric": "Is it right?", **model}]}
    tasks_path = project.write("tasks.csv", "input,expected\nWhich team handles invoices?,billing\n")
    return run_suite(eval_set=tasks_path, min_score=0.5, **settings)


@pytest.mark.parametrize("response", [FAILED_GENERATION, (500, {}), (520, {}), (402, {})])
@pytest.mark.parametrize("component", ["chat", "judge"])
def test_provider_failure_is_infra_error(project, provider, component, response):
    provider.respond = lambda request: response

    results = run_billing_suite(project, provider, component)

    assert results.gate.status == "unevaluable"
    assert results.infra_error_count == 1


def test_chat_adapter_run_timeout_before_its_own_is_infra_error(project, provider):
    provider.respond = lambda request: STALL

    results = run_billing_suite(project, provider, "chat", timeout=0.2)

    assert results.gate.status == "unevaluable"
    assert results.infra_error_count == 1


def test_chat_adapter_content_parts_are_graded_as_joined_text(project, provider):
    provider.respond = lambda request: (200, read_provider_response("content_parts"))
    assert run_billing_suite(project, provider, "chat").gate.status == "passed"


@pytest.mark.parametrize(("component", "text"), [("chat", "billing"), ("judge", PASSING_JUDGE_VERDICT)])
def test_max_tokens_rejected_is_resent_once_as_max_completion_tokens(project, provider, component, text):
    rejection = (400, read_provider_response("max_tokens_rejection"))
    provider.respond = lambda request: rejection if "max_tokens" in request.body else (200, build_completion(text))

    results = run_billing_suite(project, provider, component, {"max_tokens": 50}, num_runs=2, max_concurrency=1)

    assert results.gate.status == "passed"
    assert [request.body.get("max_completion_tokens") for request in provider.requests] == [None, 50, 50]


def test_chat_adapter_system_message_with_content_parts_is_sent_to_anthropic(provider):
    provider.respond = lambda request: build_chat_response(request, "ok")
    system_message = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    task = build_task(input_data={"messages": [system_message, {"role": "user", "content": "Hi"}]})
    adapter = ChatAdapter(ChatConfig(model="m", provider="anthropic", base_url=provider.url))

    assert run_trials(adapter, [task]).passed_count == 1
    assert provider.requests[0].body["system"] == "Be brief."


@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
def test_chat_adapter_token_limit_marks_transcript_as_truncated(provider, protocol, is_truncated):
    provider.respond = lambda request: build_chat_response(request, "ok", is_truncated)
    adapter = ChatAdapter(ChatConfig(model="m", provider=protocol, base_url=f"{provider.url}/v1"))

    [trial] = run_trials(adapter).trials

    assert trial.transcript.is_truncated is is_truncated


def test_chat_adapter_refusal_is_the_output(provider):
    choice = {"message": {"content": None, "refusal": "I cannot help."}, "finish_reason": "stop"}
    provider.respond = lambda request: (200, build_completion(choices=[choice]))

    [trial] = run_trials(ChatAdapter(ChatConfig(model="m", base_url=provider.url))).trials

    assert trial.transcript.final_output == "I cannot help."


def run_agent_with_model_spans(*span_attributes):
    tracer = TracerProvider().get_tracer("agent")

    async def emit_spans(_):
        for attributes in span_attributes:
            tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat", **attributes}).end()
        return "ok"

    [trial] = run_trials(emit_spans).trials
    return trial


@pytest.mark.parametrize(
    ("finish_reasons", "expected_status"), [(["stop", "error"], "infra_error"), (["error", "stop"], "completed")]
)
def test_span_with_finish_reason_error_is_infra_error_unless_agent_recovers(finish_reasons, expected_status):
    trial = run_agent_with_model_spans(*({"gen_ai.response.finish_reasons": [reason]} for reason in finish_reasons))
    assert trial.status == expected_status


@pytest.mark.parametrize(("text", "is_truncated"), [("ok", True), ("an intermediate summary", False)])
def test_span_with_token_limit_marks_transcript_only_if_its_text_is_the_output(text, is_truncated):
    messages = [{"role": "assistant", "parts": [{"type": "text", "content": text}], "finish_reason": "length"}]
    trial = run_agent_with_model_spans({"gen_ai.output.messages": json.dumps(messages)})
    assert trial.transcript.is_truncated is is_truncated


def test_span_with_content_parts_has_joined_text_in_its_step():
    content = read_provider_response("content_parts")["choices"][0]["message"]["content"]
    messages = [{"role": "assistant", "parts": [{"type": "text", "content": content}]}]

    trial = run_agent_with_model_spans({"gen_ai.output.messages": json.dumps(messages)})

    assert trial.transcript.steps[0].content == "billing"


def test_advisory_judge_outage_does_not_exclude_trial(project, provider):
    provider.respond = lambda request: (500, {})
    model = {"model": "m", "base_url": provider.url, "max_retries": 0}
    judge = {"type": "judge", "rubric": "Is it polite?", "policy": "track", **model}
    tasks_path = project.write("tasks.csv", "input,expected\na,ok\n")

    results = run_suite(eval_set=tasks_path, adapter=lambda _: "ok", graders=["exact_match", judge], min_score=0.5)

    assert results.gate.status == "passed"
    assert provider.requests

"""A case from a trace does not contain the tool calls that the recorded prompt made."""

import pytest

from support.console import ConsoleClient
from support.mock_provider import build_completion
from support.prompts import TOOL_CALL, TOOL_CONVERSATION, create_prompt

USER_MESSAGE = TOOL_CONVERSATION["messages"][0]
TRACE_ID = "ab" * 16


def respond_with_wrong_tool_call(request):
    """Call the tool `find`, where a refund is correct. After the tool's result, answer correctly."""
    if request.body["messages"][-1]["role"] == "tool":
        return 200, build_completion("refund")
    choice = {"message": {"role": "assistant", "tool_calls": [TOOL_CALL]}, "finish_reason": "tool_calls"}
    return 200, build_completion(choices=[choice])


def list_cases(gateway):
    [dataset] = gateway.request("GET", "/v1/datasets").json["datasets"]
    items = gateway.request("GET", f"/v1/datasets/{dataset['dataset_id']}/items").json["items"]
    return [(item["name"], item["input"]) for item in items]


@pytest.fixture
def prompt(gateway, provider):
    """The faulty prompt, with a recorded trace of its two model calls. Only the first has tools."""
    prompt = create_prompt(gateway)
    provider.respond = respond_with_wrong_tool_call
    headers = {"x-trace-id": TRACE_ID}
    gateway.send_chat(headers=headers, messages=[USER_MESSAGE], tools=TOOL_CONVERSATION["tools"])
    gateway.send_chat(headers=headers, messages=TOOL_CONVERSATION["messages"])
    return prompt


def test_case_from_trace_with_wrong_tool_call_fails_the_faulty_prompt(gateway, prompt, provider):
    result = gateway.run_tlane("dataset", "add", "cases", "--trace", TRACE_ID, "--expected", "refund", "--freeze")
    assert "omits 2 later messages" in result.stdout
    assert list_cases(gateway) == [("Where is 7?", [USER_MESSAGE])]

    arguments = ("--dataset", "cases", "--threshold", "1")
    prompt.run_eval_command(*arguments, assertions=[{"kind": "exact_match"}], expected_exit_code=1)
    assert provider.requests[-1].body["tools"] == TOOL_CONVERSATION["tools"]


def test_case_from_console_includes_tool_calls_only_on_request(gateway, prompt):
    console = ConsoleClient(gateway)
    assert "Include the tool calls" in console.get_text(f"/traces/{TRACE_ID}")
    form = {"action": "add-case", "dataset": "cases", "span": gateway.get_spans(TRACE_ID)[-1]["span_id"]}
    console.post(f"/traces/{TRACE_ID}", **form)
    console.post(f"/traces/{TRACE_ID}", **form, include_tool_calls="on")
    assert list_cases(gateway) == [("Where is 7?", [USER_MESSAGE]), ("Where is 7?", TOOL_CONVERSATION["messages"])]


def test_eval_on_traces_with_wrong_tool_call_fails_the_faulty_prompt(prompt):
    run = prompt.run_eval(cases={"source": "traces"}, assertions=[{"kind": "contains", "value": "refund"}])
    assert {(case["name"], case["status"]) for case in run["results"]["cases"]} == {("Where is 7?", "failed")}

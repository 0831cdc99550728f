"""The prompts and tools that the chat adapter sends."""

import pytest

from support.factories import run_trials
from support.mock_provider import ANTHROPIC_MESSAGE, build_completion
from tracelens import ChatAdapter, ChatConfig, ContainsGrader, Task
from tracelens.support.errors import InputError

STOCK_TOOL = {"type": "function", "function": {"name": "check_stock", "parameters": {"type": "object"}}}
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "check_stock", "arguments": '{"item":4}'}}
TOOL_RESPONSES = {
    "openai": build_completion(
        choices=[{"message": {"role": "assistant", "tool_calls": [OPENAI_CALL]}, "finish_reason": "tool_calls"}]
    ),
    "anthropic": ANTHROPIC_MESSAGE
    | {
        "content": [{"type": "tool_use", "id": "c1", "name": "check_stock", "input": {"item": 4}}],
        "stop_reason": "tool_use",
    },
}


def run_chat(provider, task_fields, protocol="openai", **options):
    adapter = ChatAdapter(ChatConfig(model="m", provider=protocol, base_url=provider.url), **options)
    task = Task(task_id="a", name="a", **task_fields)
    return run_trials(adapter, [task], [ContainsGrader("contains", required=["Hi"])]).trials[0]


def list_sent_messages(provider):
    return [(message["role"], message["content"]) for message in provider.requests[-1].body["messages"]]


@pytest.mark.parametrize(
    ("prompt", "expected_text"),
    [
        ("{{ticket}} / {{ ticket }} / {ticket}", "App {lang} / App {lang} / App {lang}"),
        ("{{Customer Name}} in {{lang}}", "Ada in fr"),
        ('{"text": {ticket}} {{"a": 1}}', '{"text": App {lang}} {{"a": 1}}'),
        ("{{lang}}: reply as {label}", "fr: reply as {label}"),
    ],
)
def test_prompt_is_filled_once_from_input_and_metadata(provider, prompt, expected_text):
    fields = {"input_data": {"ticket": "App {lang}", "Customer Name": "Ada"}, "metadata": {"lang": "fr"}}

    run_chat(provider, fields, prompt=prompt, system="Write {{lang}}, not {{other}}.")

    assert list_sent_messages(provider) == [("system", "Write fr, not {{other}}."), ("user", expected_text)]


@pytest.mark.parametrize("prompt", ["{{tiket}}", "{tiket}", [{"role": "user", "content": "{{tiket}}"}]])
def test_prompt_with_unknown_variable_is_rejected_before_any_call(provider, prompt):
    with pytest.raises(InputError, match=r"Task 'a': The prompt uses \{+tiket.*Did you mean 'ticket'"):
        run_chat(provider, {"input_data": {"ticket": "x"}}, prompt=prompt)
    assert provider.requests == []


def test_prompt_messages_are_filled_including_content_parts(provider):
    prompt = [
        {"role": "system", "content": "Write {{lang}}."},
        {"role": "user", "content": [{"type": "text", "text": "{{ticket}}"}]},
    ]

    run_chat(provider, {"input_data": {"ticket": 'A "quote"', "lang": "fr"}}, prompt=prompt)

    assert list_sent_messages(provider) == [("system", "Write fr."), ("user", [{"type": "text", "text": 'A "quote"'}])]


@pytest.mark.parametrize(
    ("prompt", "expected_messages"),
    [
        (None, [("user", "a"), ("assistant", "Hi there"), ("user", "b")]),
        ("Q: {{input}}", [("user", "Q: a"), ("assistant", "Hi there"), ("user", "Q: b")]),
        (
            [{"role": "system", "content": "Write {{lang}}."}],
            [("system", "Write fr."), ("user", "a"), ("assistant", "Hi there"), ("user", "b")],
        ),
    ],
)
def test_conversation_sends_every_turn_with_any_prompt(provider, prompt, expected_messages):
    run_chat(provider, {"turns": ["a", "b"], "input_data": {"lang": "fr"}}, prompt=prompt)

    assert list_sent_messages(provider) == expected_messages


@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
@pytest.mark.parametrize("source", ["input_data", "metadata", "adapter"])
def test_tools_are_sent_and_calls_are_recorded_and_replayed(provider, protocol, source):
    provider.respond = lambda request: (200, TOOL_RESPONSES[protocol])
    fields = {} if source == "adapter" else {source: {"tools": [STOCK_TOOL]}}
    options = {"tools": [STOCK_TOOL]} if source == "adapter" else {}

    trial = run_chat(provider, {"turns": ["Is item 4 in stock?", "And now?"], **fields}, protocol, **options)

    body = provider.requests[-1].body
    assert [(call.tool_name, call.arguments) for call in trial.transcript.tool_calls] == [
        ("check_stock", {"item": 4})
    ] * 2
    assert not trial.transcript.has_errors
    if protocol == "openai":
        assert body["tools"] == [STOCK_TOOL]
        assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool", "user"]
    else:
        assert body["tools"] == [{"name": "check_stock", "input_schema": {"type": "object"}}]
        assert [block["type"] for block in body["messages"][1]["content"]] == ["tool_use"]
        assert body["messages"][2]["content"][0]["type"] == "tool_result"


def test_tools_column_that_lists_names_is_not_sent_as_definitions(provider):
    run_chat(provider, {"input_data": {"value": "Hi"}, "metadata": {"tools": ["check_stock"]}})

    assert "tools" not in provider.requests[0].body


def test_expected_output_never_fills_a_prompt(provider):
    fields = {"input_data": {"value": "2+2?"}, "metadata": {"answer": "four"}}

    run_chat(provider, fields, system="Respond as {{answer}}.")

    assert list_sent_messages(provider)[0] == ("system", "Respond as {{answer}}.")
    with pytest.raises(InputError, match="'answer' is the expected output"):
        run_chat(provider, fields, prompt="{input} Respond as {answer}.")

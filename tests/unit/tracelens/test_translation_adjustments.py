"""Requests that a provider accepts only after a change, which must be reported, and the defaults of Codex."""

import json
from dataclasses import replace

import pytest

from support.strict_providers import SIGNATURE, build_chat_events, check_messages_request
from support.translation import (
    OPTIONS,
    USER_MESSAGE,
    build_translation,
    parse_events,
    translate_request,
    translate_stream,
)
from tracelens.llm.codec import UntranslatableError
from tracelens.llm.translation.revisions import revise_options

ADAPTIVE_OPTIONS = replace(OPTIONS, model="claude-opus-4-6")
SCHEMA = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}}
CHAT_TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
SEARCH_TOOL = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def revise_translation(options, error_message, **fields):
    rejected = build_translation("chat", "messages", options, **fields)
    return build_translation("chat", "messages", revise_options(rejected, 400, error_message), **fields)


@pytest.mark.parametrize(
    ("fields", "expected_names"),
    [
        ({"temperature": 0.5, "presence_penalty": 0, "verbosity": "medium", "reasoning_effort": "none"}, set()),
        ({"reasoning_effort": "low", "max_tokens": 100}, {"thinking"}),
        ({"reasoning_effort": "low", "temperature": 0}, {"thinking"}),
        ({"reasoning_effort": "low", "tools": [CHAT_TOOL], "tool_choice": "required"}, {"thinking", "strict"}),
        ({"reasoning_effort": "low", "messages": [USER_MESSAGE, {"role": "assistant", "content": "{"}]}, {"thinking"}),
    ],
)
def test_chat_request_is_accepted_by_anthropic_with_its_changes_named(fields, expected_names):
    translation = build_translation("chat", "messages", **fields)
    check_messages_request(translation.provider_body)
    assert translation.adjusted_settings == expected_names


@pytest.mark.parametrize(("name", "value"), [("seed", 0), ("frequency_penalty", 0.5), ("temperature", 1.5)])
def test_sampling_that_anthropic_cannot_express_is_rejected_by_name(name, value):
    with pytest.raises(UntranslatableError) as error_info:
        build_translation("chat", "messages", **{name: value})
    assert error_info.value.field == name


def test_effort_with_a_temperature_retains_both_for_an_adaptive_model():
    body = translate_request("chat", "messages", ADAPTIVE_OPTIONS, reasoning_effort="low", temperature=0)
    assert (body["output_config"], body["temperature"]) == ({"effort": "low"}, 0)


def test_json_mode_and_verbosity_become_instructions():
    translation = build_translation("chat", "messages", response_format={"type": "json_object"}, verbosity="low")
    assert "JSON" in str(translation.provider_body["system"])
    assert "concise" in str(translation.provider_body["system"])
    assert translation.adjusted_settings == {"response_format", "verbosity"}


def test_constraint_that_anthropic_rejects_moves_to_the_description():
    body = translate_request("chat", "messages", tools=[CHAT_TOOL], response_format=RESPONSE_FORMAT)
    for schema in (body["tools"][0]["input_schema"], body["output_config"]["format"]["schema"]):
        assert schema["properties"]["age"] == {"type": "integer", "description": '{"minimum": 0}'}
    assert SCHEMA["properties"]["age"]["minimum"] == 0


def test_schema_that_openai_cannot_enforce_is_reported():
    tool = {"name": "f", "input_schema": SCHEMA, "strict": True}
    assert build_translation("messages", "chat", tools=[tool]).adjusted_settings == {"strict"}


def test_rejected_schemas_are_sent_unenforced_unless_the_output_is_strict():
    error_message = "Schema is too complex for compilation."
    translation = revise_translation(OPTIONS, error_message, tools=[CHAT_TOOL], response_format=RESPONSE_FORMAT)
    assert translation.provider_body["tools"] == [{"name": "f", "input_schema": SCHEMA}]
    assert json.dumps(SCHEMA) in translation.provider_body["system"]
    assert revise_options(translation, 400, error_message) is None

    strict_format = RESPONSE_FORMAT | {"json_schema": {"schema": SCHEMA, "strict": True}}
    assert (
        revise_options(build_translation("chat", "messages", response_format=strict_format), 400, error_message) is None
    )


@pytest.mark.parametrize(
    ("effort", "error_message", "expected_effort"),
    [
        ("none", '"thinking.type.disabled" is not supported for this model.', "low"),
        ("xhigh", "This model does not support effort level 'xhigh'.", "high"),
    ],
)
def test_effort_that_anthropic_rejects_becomes_the_nearest(effort, error_message, expected_effort):
    translation = revise_translation(ADAPTIVE_OPTIONS, error_message, reasoning_effort=effort)
    assert translation.provider_body["output_config"] == {"effort": expected_effort}
    assert translation.adjusted_settings == {"reasoning_effort"}


def test_thinking_that_another_provider_signed_is_removed_after_its_rejection():
    blocks = [{"type": "thinking", "thinking": "Greet", "signature": SIGNATURE}]
    messages = [USER_MESSAGE, {"role": "assistant", "content": "Hi", "thinking_blocks": blocks}, USER_MESSAGE]
    error_message = "messages.1.content.0: Invalid `signature` in `thinking` block"
    translation = revise_translation(OPTIONS, error_message, messages=messages)
    assert translation.provider_body["messages"][1] == {"role": "assistant", "content": "Hi"}
    assert revise_options(translation, 400, error_message) is None


@pytest.mark.parametrize("provider", ["chat", "messages"])
def test_default_tools_of_codex_are_translated(provider):
    namespace = {
        "type": "namespace",
        "name": "goals",
        "tools": [{"type": "function", "name": "get", "defer_loading": True}],
    }
    search = {"call_id": "call_1", "execution": "client"}
    fields = {
        "tools": [SEARCH_TOOL, {"type": "web_search", "external_web_access": False}],
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "exec"}]},
            USER_MESSAGE,
            {"type": "tool_search_call", "arguments": {"query": "goal"}, **search},
            {"type": "tool_search_output", "tools": [namespace, namespace], **search},
        ],
    }
    body = translate_request("responses", provider, **fields)
    assert [tool.get("function", tool)["name"] for tool in body["tools"]] == ["tool_search", "exec", "goals__get"]
    assert build_translation("responses", provider, **fields).adjusted_settings == {"web_search"}


def test_call_of_the_search_tool_is_streamed_as_its_own_item():
    call = {"id": "call_1", "type": "function", "function": {"name": "tool_search", "arguments": '{"query": "goal"}'}}
    translation = build_translation("responses", "chat", tools=[SEARCH_TOOL])
    stream = translate_stream(translation, build_chat_events({"tool_calls": [call]}, "tool_calls"))
    item = parse_events(stream)[-2]["item"]
    assert (item["type"], item["arguments"], item["call_id"]) == ("tool_search_call", {"query": "goal"}, "call_1")

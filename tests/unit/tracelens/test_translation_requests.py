"""Translated requests: what each field becomes, and the error for one that the provider's protocol cannot express."""

import base64
import copy
import re
from dataclasses import replace

import pytest

from support.paths import REPOSITORY_ROOT
from support.strict_providers import SIGNATURE, check_messages_request
from support.translation import CODECS, OPTIONS, USER_MESSAGE, build_translation, translate_request
from tracelens.llm.codec import UntranslatableError
from tracelens.llm.messages import ChatRequest, Message, RequestParameters
from tracelens.llm.translation.request_schemas import SCHEMAS_BY_PATH
from tracelens.llm.translation.token_count import estimate_token_count

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
OPTIONAL_SCHEMA = SCHEMA | {"required": []}
CACHE = {"type": "ephemeral"}
PNG_URL = "data:image/png;base64,AAAA"
PDF_URL = "data:application/pdf;base64,JVBE"
PNG_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF_BLOCK = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
MESSAGES_TOOL = {"name": "f", "input_schema": SCHEMA}
CHAT_TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
RESPONSES_TOOL = {"type": "function", "name": "f", "parameters": SCHEMA}
TOOL_USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
THINKING_BLOCK = {"type": "thinking", "thinking": "Hmm", "signature": SIGNATURE}


def build_text(text, **fields):
    return {"type": "text", "text": text, **fields}


def build_message(role, *blocks):
    return {"role": role, "content": list(blocks)}


def build_chat_exchange(*call_ids, arguments="{}", **assistant_fields):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}} for call_id in call_ids
    ]
    results = [
        {"role": "tool", "tool_call_id": call_id, "content": f"result {index}"}
        for index, call_id in enumerate(call_ids)
    ]
    return [USER_MESSAGE, {"role": "assistant", "content": "", "tool_calls": calls, **assistant_fields}, *results]


@pytest.mark.parametrize(
    ("client", "provider", "fields", "expected_fields"),
    [
        (
            "messages",
            "chat",
            {"max_tokens": 9, "temperature": 0.2, "stop_sequences": ["END"]},
            {"max_tokens": 9, "temperature": 0.2, "stop": ["END"]},
        ),
        ("messages", "chat", {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}),
        ("messages", "chat", {"thinking": {"type": "enabled", "budget_tokens": 5000}}, {"reasoning_effort": "medium"}),
        ("messages", "chat", {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            "messages",
            "chat",
            {"thinking": {"type": "adaptive"}, "metadata": {"user_id": "u"}, "tools": [], "top_k": None},
            {},
        ),
        (
            "messages",
            "chat",
            {"tools": [MESSAGES_TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            "messages",
            "chat",
            {"tools": [MESSAGES_TOOL], "tool_choice": {"type": "tool", "name": "f"}},
            {"tools": [CHAT_TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}},
        ),
        (
            "messages",
            "chat",
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "strict": True, "schema": SCHEMA},
                }
            },
        ),
        (
            "messages",
            "chat",
            {"output_config": {"format": {"type": "json_schema", "schema": OPTIONAL_SCHEMA}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "strict": False, "schema": OPTIONAL_SCHEMA},
                }
            },
        ),
        (
            "chat",
            "messages",
            {"temperature": 1, "top_p": 1.0, "n": 1, "presence_penalty": 0, "user": "u", "tool_choice": "auto"},
            {},
        ),
        (
            "chat",
            "messages",
            {"max_completion_tokens": 9, "stop": "END", "top_k": 1},
            {"max_tokens": 9, "stop_sequences": ["END"], "top_k": 1},
        ),
        (
            "chat",
            "messages",
            {"reasoning_effort": "high", "max_tokens": 4000},
            {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 3000}},
        ),
        (
            "chat",
            "messages",
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
            {"max_tokens": 34_000, "thinking": {"type": "enabled", "budget_tokens": 2000}},
        ),
        (
            "chat",
            "messages",
            {"tools": [CHAT_TOOL | {"cache_control": CACHE}], "parallel_tool_calls": False},
            {
                "tools": [MESSAGES_TOOL | {"cache_control": CACHE}],
                "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            },
        ),
        (
            "chat",
            "messages",
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": {"type": "object", "properties": {}}},
                }
            },
            {
                "output_config": {
                    "format": {
                        "type": "json_schema",
                        "schema": {"type": "object", "properties": {}, "additionalProperties": False},
                    }
                }
            },
        ),
        (
            "responses",
            "messages",
            {"prompt_cache_key": "k", "store": False, "include": ["reasoning.encrypted_content"]},
            {"cache_control": CACHE},
        ),
        (
            "responses",
            "messages",
            {
                "instructions": "Be brief.",
                "input": "Hi",
                "tools": [RESPONSES_TOOL],
                "tool_choice": {"type": "function", "name": "f"},
            },
            {"system": "Be brief.", "tools": [MESSAGES_TOOL], "tool_choice": {"type": "tool", "name": "f"}},
        ),
        (
            "responses",
            "chat",
            {
                "text": {"format": {"type": "json_object"}, "verbosity": "low"},
                "reasoning": {"effort": "low", "summary": "auto"},
            },
            {"response_format": {"type": "json_object"}, "verbosity": "low", "reasoning_effort": "low"},
        ),
    ],
)
def test_request_settings_become_provider_fields(client, provider, fields, expected_fields):
    original_fields = copy.deepcopy(fields)
    assert translate_request(client, provider, **fields) == translate_request(client, provider) | expected_fields
    assert fields == original_fields


@pytest.mark.parametrize(
    ("client", "provider", "fields", "expected_path"),
    [
        ("messages", "chat", {"top_k": 5}, "top_k"),
        ("messages", "chat", {"future_field": 1}, "future_field"),
        ("messages", "chat", {"max_tokens": "9"}, "max_tokens"),
        ("messages", "chat", {"messages": None}, "messages"),
        ("messages", "chat", {"messages": [USER_MESSAGE] * 10_001}, "messages"),
        ("messages", "chat", {"messages": [USER_MESSAGE, {"role": "assistant", "content": "{"}]}, "messages[1]"),
        ("messages", "chat", {"tools": [MESSAGES_TOOL, {"type": "web_search_20250305", "name": "s"}]}, "tools[1]"),
        ("messages", "chat", {"tool_choice": {"type": "tool", "name": "g"}, "tools": [MESSAGES_TOOL]}, "tool_choice"),
        (
            "messages",
            "chat",
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits[0]",
        ),
        (
            "messages",
            "chat",
            {"messages": [build_message("user", build_text("a", future_field=1))]},
            "messages[0].content[0].future_field",
        ),
        (
            "messages",
            "chat",
            {
                "messages": [
                    build_message(
                        "user", PNG_BLOCK, PDF_BLOCK | {"source": {"type": "url", "url": "https://example.com/a.pdf"}}
                    )
                ]
            },
            "messages[0].content[1]",
        ),
        ("chat", "messages", {"n": 2}, "n"),
        ("chat", "messages", {"logprobs": True}, "logprobs"),
        ("chat", "messages", {"service_tier": "priority"}, "service_tier"),
        ("chat", "messages", {"stop": ["\n"]}, "stop"),
        ("chat", "messages", {"tools": [CHAT_TOOL, CHAT_TOOL]}, "tools"),
        ("chat", "messages", {"messages": [{"role": "system", "content": "Hi"}]}, "messages"),
        (
            "chat",
            "messages",
            {"messages": [build_message("user", {"type": "input_audio", "input_audio": {}})]},
            "messages[0].content[0]",
        ),
        (
            "chat",
            "messages",
            {"messages": [build_message("user", {"type": "file", "file": {"file_id": "f"}})]},
            "messages[0].content[0].file.file_id",
        ),
        (
            "chat",
            "messages",
            {
                "messages": [
                    build_message("user", {"type": "file", "file": {"file_data": "data:application/zip;base64,//8="}})
                ]
            },
            "messages[0].content[0]",
        ),
        ("responses", "chat", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", "chat", {"input": [{"type": "item_reference", "id": "m"}]}, "input[0]"),
        ("responses", "chat", {"tools": [{"type": "web_search"}]}, "tools[0]"),
        ("responses", "chat", {"include": ["message.output_text.logprobs"]}, "include[0]"),
        ("responses", "chat", {"tools": [{"type": "tool_search", "execution": "server"}]}, "tools[0].execution"),
    ],
)
def test_request_inexpressible_value_raises_with_its_path(client, provider, fields, expected_path):
    with pytest.raises(UntranslatableError) as raised:
        build_translation(client, provider, **fields)
    assert raised.value.field == expected_path
    assert str(raised.value).startswith(f"{expected_path}: ")


@pytest.mark.parametrize("path", SCHEMAS_BY_PATH)
def test_request_schema_fields_are_documented(path):
    documented_names = set(re.findall(r"`(\w+)", (REPOSITORY_ROOT / "docs/translation.md").read_text()))
    assert SCHEMAS_BY_PATH[path].fields.keys() <= documented_names


@pytest.mark.parametrize(
    ("model", "expected_type"),
    [
        *[(model, "adaptive") for model in ("claude-opus-4-6", "claude-sonnet-5-5", "us.anthropic.claude-fable-5")],
        *[(model, "enabled") for model in ("claude-3-7-sonnet", "claude-opus-4-20250514", "claude-haiku-4-5", "glm-5")],
    ],
)
def test_reasoning_effort_uses_thinking_type_of_model(model, expected_type):
    body = translate_request("chat", "messages", replace(OPTIONS, model=model), reasoning_effort="medium")
    assert body["thinking"]["type"] == expected_type
    assert body.get("output_config") == ({"effort": "medium"} if expected_type == "adaptive" else None)


def test_tool_results_follow_call_order_and_their_media_moves_to_user_message():
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [build_text("Shot"), PNG_BLOCK, PDF_BLOCK]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such file", "is_error": True},
    ]
    messages = [
        USER_MESSAGE,
        build_message("assistant", TOOL_USE, TOOL_USE | {"id": "b"}),
        build_message("user", *reversed(results)),
    ]
    *_, first_result, second_result, attachments = translate_request("messages", "chat", messages=messages)["messages"]
    assert first_result["content"].startswith("Shot")
    assert second_result["content"] == "Error: No such file"
    assert attachments["content"][1:] == [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "file", "file": {"filename": "document.pdf", "file_data": PDF_URL}},
    ]


def test_deferred_tool_is_sent_only_after_reference():
    tools = [MESSAGES_TOOL, *({"name": name, "input_schema": SCHEMA, "defer_loading": True} for name in "ghi")]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "g"}]}
    changes = [
        {"type": change, "tool": {"type": "tool_reference", "name": name}}
        for change, name in (("tool_addition", "h"), ("tool_removal", "f"))
    ]
    messages = [
        USER_MESSAGE,
        build_message("assistant", TOOL_USE),
        build_message("user", result),
        build_message("system", *changes),
    ]
    body = translate_request("messages", "chat", messages=messages, tools=tools)
    assert [tool["function"]["name"] for tool in body["tools"]] == ["g", "h"]


def test_later_system_message_stays_in_position_and_sets_effort():
    messages = [
        USER_MESSAGE,
        {"role": "system", "content": "Expired", "clear_at": "next_user_message"},
        {"role": "user", "content": "Again"},
        {"role": "system", "content": "Use French.", "output_config": {"effort": "low"}},
    ]
    body = translate_request(
        "messages",
        "chat",
        system=[build_text("A"), build_text("B")],
        messages=messages,
        output_config={"effort": "max"},
    )
    assert [message["content"] for message in body["messages"]] == [
        "A\n\nB",
        "Hi\n\nAgain\n\n<system>\nUse French.\n</system>",
    ]
    assert body["reasoning_effort"] == "low"


def test_chat_cache_control_reaches_blocks_in_each_position():
    messages = [
        {"role": "system", "content": "Rules", "cache_control": CACHE | {"ttl": "1h"}},
        {"role": "developer", "content": [build_text("More", cache_control=CACHE)]},
        *build_chat_exchange("a"),
    ]
    messages[-1]["content"] = [build_text("Done", cache_control=CACHE)]
    body = translate_request("chat", "messages", messages=messages)
    assert body["system"] == [
        build_text("Rules", cache_control=CACHE | {"ttl": "1h"}),
        build_text("More", cache_control=CACHE),
    ]
    assert body["messages"][-1]["content"] == [
        {"type": "tool_result", "tool_use_id": "a", "content": [build_text("Done")], "cache_control": CACHE}
    ]


def test_chat_media_names_blank_text_and_prefill_become_valid_blocks():
    text_url = "data:text/csv;base64," + base64.b64encode("é,1".encode()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        *({"type": "file", "file": {"file_data": url}} for url in (PDF_URL, text_url)),
    ]
    messages = [
        USER_MESSAGE | {"name": "ada"},
        {"role": "assistant", "content": " "},
        build_message("user", *parts),
        {"role": "assistant", "content": "It is "},
    ]
    text_document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "é,1"}}
    assert translate_request("chat", "messages", messages=messages)["messages"] == [
        build_message("user", build_text("ada: Hi"), PNG_BLOCK, PDF_BLOCK, text_document),
        {"role": "assistant", "content": "It is"},
    ]


def test_rejected_and_repeated_call_ids_are_replaced_stably():
    first_turn = build_chat_exchange("functions.f:0", "", "x" * 99, "call_0", "call_0")
    first_messages = translate_request("chat", "messages", messages=first_turn)["messages"]
    both_messages = translate_request("chat", "messages", messages=first_turn * 2)["messages"]
    assert both_messages[1] == first_messages[1]
    assert [block["tool_use_id"] for block in first_messages[2]["content"]] == [
        block["id"] for block in first_messages[1]["content"]
    ]


@pytest.mark.parametrize(("arguments", "expected_input"), [("", {}), ('{"a":', {"INVALID_JSON": '{"a":'})])
def test_arguments_that_are_no_object_become_one(arguments, expected_input):
    body = translate_request("chat", "messages", messages=build_chat_exchange("a", arguments=arguments))
    assert body["messages"][1]["content"] == [TOOL_USE | {"input": expected_input}]


def test_thinking_budget_is_sent_only_with_signed_thinking_of_turn():
    def translate_messages(messages):
        return translate_request("chat", "messages", messages=messages, reasoning_effort="low")

    unsigned_exchange = build_chat_exchange("a", reasoning_content="Hmm")
    signed_body = translate_messages(build_chat_exchange("a", thinking_blocks=[THINKING_BLOCK]))
    assert signed_body["messages"][1]["content"] == [THINKING_BLOCK, TOOL_USE]
    assert "thinking" in signed_body
    assert "thinking" not in translate_messages(unsigned_exchange)
    assert "thinking" in translate_messages(
        [*unsigned_exchange, {"role": "assistant", "content": "Done"}, USER_MESSAGE]
    )


@pytest.mark.parametrize("provider", ["chat", "messages"])
def test_reasoning_encrypted_by_openai_is_not_sent(provider):
    reasoning = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Hmm"}],
        "encrypted_content": "gAAAA",
    }
    answer = {"role": "assistant", "content": "Hello"}
    body = translate_request("responses", provider, input=[USER_MESSAGE, reasoning, answer, USER_MESSAGE])
    assert body["messages"] == [USER_MESSAGE, answer, USER_MESSAGE]


def test_anthropic_encoder_accepts_eval_set_messages_and_tools_in_chat_format():
    messages = [Message.from_verbatim(message) for message in build_chat_exchange("a", "b")]
    request = ChatRequest(RequestParameters("m"), messages, tools=[CHAT_TOOL, MESSAGES_TOOL | {"name": "g"}])
    body = CODECS["messages"].encode_request(request)
    check_messages_request(body)
    assert body["tools"] == [MESSAGES_TOOL, MESSAGES_TOOL | {"name": "g"}]
    assert [block["content"] for block in body["messages"][2]["content"]] == ["result 0", "result 1"]


def test_token_estimate_counts_text_by_size_and_images_by_number():
    large_image = PNG_BLOCK | {"source": PNG_BLOCK["source"] | {"data": "A" * 10**6}}
    body = {"system": "s" * 400, "messages": [build_message("user", build_text("t" * 4000), large_image)]}
    assert estimate_token_count(body) == {"input_tokens": 100 + 1000 + 1600 + 2}

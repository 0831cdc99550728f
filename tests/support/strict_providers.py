"""Mock models that reject the requests that OpenAI's and Anthropic's APIs reject, and otherwise call tools.

A request must match the official SDK's type without an unknown field, and meet the APIs' documented constraints.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise, zip_longest

from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from pydantic import TypeAdapter

from support.mock_provider import build_chunk, build_completion

SIGNATURE = "EqQBCkYIBxgCKkB+signed/by=anthropic"
THINKING = "I need the tools."
FINAL_TEXT_PREFIX = "Results: "
CHAT_USAGE = {
    "prompt_tokens": 130,
    "completion_tokens": 7,
    "total_tokens": 137,
    "prompt_tokens_details": {"cached_tokens": 100},
}
MESSAGES_USAGE = {
    "input_tokens": 10,
    "cache_read_input_tokens": 100,
    "cache_creation_input_tokens": 20,
    "output_tokens": 7,
}


@cache
def get_type_adapter(sdk_type):
    return TypeAdapter(sdk_type)


def consume_iterators(value):
    """Return `value` with its iterators as lists. Pydantic validates an `Iterable` field only when it is consumed."""
    if isinstance(value, dict):
        return {name: consume_iterators(item) for name, item in value.items()}
    if isinstance(value, list | Iterator):
        return [consume_iterators(item) for item in value]
    return value


def omit_fields(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def assert_matches_sdk_type(sdk_type, body):
    assert consume_iterators(get_type_adapter(sdk_type).validate_python(body)) == body, "unknown field"


def check_chat_request(body):
    # `reasoning_content` is the field of DeepSeek and vLLM, which require it back.
    messages = [omit_fields(message, "reasoning_content") for message in body["messages"]]
    assert_matches_sdk_type(CompletionCreateParamsBase, omit_fields(body, "stream") | {"messages": messages})
    assert body.get("stream") or "stream_options" not in body, "stream_options requires stream"
    assert body.get("tools") or not {"tools", "tool_choice", "parallel_tool_calls"} & body.keys(), "tools is empty"
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool["function"]["name"]) for tool in body.get("tools", []))
    assert all(message["role"] != "system" for message in messages[1:]), "the system message must be first"
    assert all(first["role"] != second["role"] or first["role"] == "tool" for first, second in pairwise(messages))
    pending_ids = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] in pending_ids, "a tool message must respond to a tool call"
            pending_ids.remove(message["tool_call_id"])
            continue
        assert not pending_ids, "each tool call must be followed by a tool message"
        pending_ids = [call["id"] for call in message.get("tool_calls", [])]
        assert all(0 < len(call_id) <= 40 for call_id in pending_ids), "a tool call id is too long"
        assert pending_ids or message["content"] is not None
    assert not pending_ids, "each tool call must be followed by a tool message"


def list_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def check_messages_request(body):
    assert_matches_sdk_type(MessageCreateParamsBase, omit_fields(body, "stream", "temperature", "top_p", "top_k"))
    turns = [list_blocks(message["content"]) for message in body["messages"]]
    blocks = [block for turn in turns for block in turn] + list_blocks(body.get("system", []))
    assert turns and all(turns), "messages must have content"
    assert all(message["role"] != "system" for message in body["messages"]), "role 'system' is not supported"
    assert all(block["text"].strip() for block in blocks if block["type"] == "text"), "text must not be blank"
    assert all(block["signature"] == SIGNATURE for block in blocks if block["type"] == "thinking"), "invalid signature"
    assert json.dumps(body).count('"cache_control"') <= 4, "too many cache breakpoints"
    assert "tools" in body or "tool_choice" not in body, "tool_choice requires tools"
    call_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert len(set(call_ids)) == len(call_ids), "tool_use ids must be unique"
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id) for call_id in call_ids), "invalid tool_use id"
    for turn, next_turn in pairwise([[], *turns, []]):
        expected_ids = {block["id"] for block in turn if block["type"] == "tool_use"}
        assert {block.get("tool_use_id") for block in next_turn[: len(expected_ids)]} == expected_ids
        assert all(block["type"] != "tool_result" for block in next_turn[len(expected_ids) :]), "unexpected tool_result"
    assert 0 <= body.get("temperature", 1) <= 1, "temperature: range: 0..1"
    if body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
        assert body.get("temperature", 1) == 1 and "top_k" not in body, "sampling is fixed while thinking"
    if body.get("thinking", {}).get("type") == "enabled":
        assert body.get("tool_choice", {}).get("type") not in ("any", "tool"), "tool_choice forces tool use"
        assert body["messages"][-1]["role"] == "user", "thinking cannot be prefilled"
        assert 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"], "invalid budget_tokens"
        if turns[-1][0]["type"] == "tool_result":
            assert "thinking" in turns[-2][0]["type"], "the final assistant message must start with a thinking block"


def split_text(text):
    return [text[index : index + 5] for index in range(0, len(text), 5)]


def build_chat_events(message, finish_reason):
    """Return the stream of `message`, in which the arguments of parallel tool calls interleave."""
    deltas = [{"role": "assistant", "content": ""}]
    for name in ("reasoning_content", "content", "refusal"):
        deltas += [{name: fragment} for fragment in split_text(message.get(name) or "")]
    call_streams = [
        [call | {"index": index, "function": call["function"] | {"arguments": ""}}]
        + [{"index": index, "function": {"arguments": text}} for text in split_text(call["function"]["arguments"])]
        for index, call in enumerate(message.get("tool_calls", []))
    ]
    deltas += [{"tool_calls": [call]} for calls in zip_longest(*call_streams) for call in calls if call]
    return [*map(build_chunk, deltas), build_chunk({}, finish_reason), build_chunk(usage=CHAT_USAGE), "[DONE]"]


def build_chat_response(message, finish_reason):
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": finish_reason}
    return build_completion(choices=[choice], usage=CHAT_USAGE)


def build_messages_response(blocks, stop_reason):
    fields = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m-1", "usage": MESSAGES_USAGE}
    return fields | {"content": blocks, "stop_reason": stop_reason}


def _split_block(block):
    """Return the initial form of `block` in a stream, and its deltas."""
    match block:
        case {"text": text}:
            return block | {"text": ""}, [{"type": "text_delta", "text": fragment} for fragment in split_text(text)]
        case {"thinking": text, "signature": signature}:
            deltas = [{"type": "thinking_delta", "thinking": fragment} for fragment in split_text(text)]
            signature_delta = {"type": "signature_delta", "signature": signature}
            return block | {"thinking": "", "signature": ""}, [*deltas, signature_delta]
        case {"input": arguments}:
            fragments = ["", *split_text(json.dumps(arguments) if arguments else "")]
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": text} for text in fragments]
    return block, []


def build_messages_events(blocks, stop_reason):
    start = build_messages_response([], None) | {"usage": MESSAGES_USAGE | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        initial_block, deltas = _split_block(block)
        events.append({"type": "content_block_start", "index": index, "content_block": initial_block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": MESSAGES_USAGE["output_tokens"]}
    return [
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
        {"type": "message_stop"},
    ]


class StrictModel:
    """A `MockProvider.respond` for both protocols. It makes `calls` in parallel, and then repeats their results."""

    def __init__(self, calls):
        self.calls = calls

    def __call__(self, request):
        try:
            if request.path.endswith("/messages"):
                assert request.headers["anthropic-version"]
                return self._respond_to_messages(request.body)
            assert request.path.endswith("/chat/completions")
            return self._respond_to_chat(request.body)
        except (AssertionError, ValueError) as error:
            return 400, {"error": {"type": "invalid_request_error", "message": repr(error)}}

    def _respond_to_chat(self, body):
        check_chat_request(body)
        if results := [message["content"] for message in body["messages"] if message["role"] == "tool"]:
            output = {"content": FINAL_TEXT_PREFIX + ", ".join(results)}, "stop"
        else:
            functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in self.calls]
            calls = [
                {"id": f"functions.f:{index}", "type": "function", "function": function}
                for index, function in enumerate(functions)
            ]
            output = {"reasoning_content": THINKING, "content": None, "tool_calls": calls}, "tool_calls"
        return build_chat_events(*output) if body.get("stream") else (200, build_chat_response(*output))

    def _respond_to_messages(self, body):
        check_messages_request(body)
        blocks = [block for message in body["messages"] for block in list_blocks(message["content"])]
        if results := [list_blocks(block["content"])[0]["text"] for block in blocks if block["type"] == "tool_result"]:
            output = [{"type": "text", "text": FINAL_TEXT_PREFIX + ", ".join(results)}], "end_turn"
        else:
            calls = [
                {"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": arguments}
                for index, (name, arguments) in enumerate(self.calls)
            ]
            output = [{"type": "thinking", "thinking": THINKING, "signature": SIGNATURE}, *calls], "tool_use"
        return build_messages_events(*output) if body.get("stream") else (200, build_messages_response(*output))

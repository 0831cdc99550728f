"""The request fields that each protocol's client may send in a translated call. docs/translation.md lists them.

A field is a hint (`accept_hint`), must be at its default (`require_default`), or is translated.
Any other field is rejected.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracelens.llm.anthropic_messages import AnthropicMessagesCodec
from tracelens.llm.codec import UntranslatableError
from tracelens.llm.openai_chat import OpenAIChatCodec
from tracelens.llm.openai_responses import OpenAIResponsesCodec
from tracelens.llm.settings import THINKING_BUDGETS
from tracelens.llm.translation.validation import (
    BOOLEAN,
    NUMBER,
    OBJECT,
    STRING,
    Rule,
    accept_hint,
    allow_string,
    reject_value,
    require_count,
    require_default,
    require_list,
    require_object,
    require_one_of,
    require_type,
    require_variant,
)


class RequestSchema(NamedTuple):
    fields: Mapping[str, Rule]
    required_names: tuple[str, ...]
    setting_paths: Mapping[str, str]
    """The path of each setting whose name in an encoder's error is not its field's name."""


def _require_typed(*required_names: str, **field_rules: Rule) -> Rule:
    """Return the rule for one variant of an object with a `type`."""
    return require_object(*required_names, type=STRING, **field_rules)


def _require_content(blocks: Mapping[str, Rule]) -> Rule:
    return allow_string(require_list(require_variant("type", blocks)))


def _require_file(**field_rules: Rule) -> Rule:
    check_fields = require_object(file_id=_STORED_FILE, file_data=STRING, filename=STRING, **field_rules)

    def check_file(value: Any) -> None:
        check_fields(value)
        if not value.get("file_data") and not value.get("file_url"):
            raise UntranslatableError("file_data", "this field is required. Add it.")

    return check_file


_EFFORT = require_one_of("none", *THINKING_BUDGETS)
_STORED_FILE = reject_value("another provider cannot read a stored file. Send its content in base64.")
_STORED_STATE = reject_value("the gateway stores no responses. Send the whole conversation in `input`.")
_HOSTED_TOOL_FIX = "A tool that runs at the provider needs that provider's own protocol. Remove it."
_DIRECT_CALLER = require_default({"type": "direct"})
_DIRECT_CALLERS = require_default(["direct"])
_CACHE_CONTROL = require_object("type", type=require_one_of("ephemeral"), ttl=require_one_of("5m", "1h"), scope=STRING)
_THINKING = require_variant(
    "type",
    {
        "enabled": _require_typed("budget_tokens", budget_tokens=require_count, display=STRING, block_binding=OBJECT),
        "adaptive": _require_typed(display=STRING, block_binding=OBJECT),
        "disabled": _require_typed(),
        "between_tools": _require_typed(),
    },
)
_THINKING_BLOCKS = {
    "thinking": _require_typed("thinking", thinking=STRING, signature=STRING),
    "redacted_thinking": _require_typed("data", data=STRING),
}
_COMMON_FIELDS = {"model": STRING, "stream": BOOLEAN, "temperature": NUMBER, "top_p": NUMBER, "metadata": accept_hint}

# Anthropic's Messages


def _require_block(*required_names: str, **field_rules: Rule) -> Rule:
    return _require_typed(*required_names, cache_control=accept_hint, **field_rules)


_NO_CITATIONS = require_default({"enabled": False}, {})
_SOURCES = {
    "base64": _require_typed("media_type", "data", media_type=STRING, data=STRING),
    "url": _require_typed("url", url=STRING),
    "file": _STORED_FILE,
}
_TEXT_BLOCKS = {"text": _require_block("text", text=STRING, citations=accept_hint)}
_IMAGE_BLOCKS = _TEXT_BLOCKS | {"image": _require_block("source", source=require_variant("type", _SOURCES))}
_DOCUMENT_SOURCES = _SOURCES | {
    "text": _require_typed("data", media_type=STRING, data=STRING),
    "content": _require_typed("content", content=_require_content(_IMAGE_BLOCKS)),
}
_INPUT_BLOCKS = _IMAGE_BLOCKS | {
    "document": _require_block(
        "source",
        source=require_variant("type", _DOCUMENT_SOURCES),
        title=STRING,
        context=STRING,
        citations=_NO_CITATIONS,
    ),
    "search_result": _require_block(
        "source", "title", source=STRING, title=STRING, content=_require_content(_TEXT_BLOCKS), citations=_NO_CITATIONS
    ),
}
_TOOL_RESULT_BLOCK = _require_block(
    "tool_use_id",
    tool_use_id=STRING,
    content=_require_content(_INPUT_BLOCKS | {"tool_reference": _require_block("tool_name", tool_name=STRING)}),
    is_error=BOOLEAN,
    status=require_one_of("completed", "failed"),
)
_TOOL_USE_BLOCK = _require_block("id", "name", id=STRING, name=STRING, input=OBJECT, caller=_DIRECT_CALLER)
_MESSAGES_CUSTOM_TOOL = _require_block(
    "name",
    "input_schema",
    name=STRING,
    description=STRING,
    input_schema=OBJECT,
    input_examples=require_list(OBJECT),
    strict=BOOLEAN,
    defer_loading=BOOLEAN,
    eager_input_streaming=accept_hint,
    allowed_callers=_DIRECT_CALLERS,
)
_MESSAGES_TOOL = require_variant("type", {"custom": _MESSAGES_CUSTOM_TOOL}, default="custom", fix=_HOSTED_TOOL_FIX)
_CHANGED_TOOLS = {
    "tool_reference": _require_typed("name", name=STRING),
    "tool_definition": _require_typed("definition", definition=_MESSAGES_TOOL),
}
_TOOL_CHANGE_BLOCK = _require_block("tool", tool=require_variant("type", _CHANGED_TOOLS))
_MESSAGES_ROLES = {
    "user": require_object(
        "content", role=STRING, content=_require_content(_INPUT_BLOCKS | {"tool_result": _TOOL_RESULT_BLOCK})
    ),
    "assistant": require_object(
        "content",
        role=STRING,
        content=_require_content(_TEXT_BLOCKS | _THINKING_BLOCKS | {"tool_use": _TOOL_USE_BLOCK}),
    ),
    "system": require_object(
        role=STRING,
        content=_require_content(
            _TEXT_BLOCKS | {"tool_addition": _TOOL_CHANGE_BLOCK, "tool_removal": _TOOL_CHANGE_BLOCK}
        ),
        clear_at=require_one_of("never", "next_user_message"),
        output_config=require_object(effort=_EFFORT),
    ),
}
_MESSAGES_TOOL_CHOICES = dict.fromkeys(("auto", "any", "none"), _require_typed(disable_parallel_tool_use=BOOLEAN)) | {
    "tool": _require_typed("name", name=STRING, disable_parallel_tool_use=BOOLEAN)
}
_CONTEXT_EDITS = {"clear_thinking_20251015": _require_typed(keep=require_default("all", {"type": "all"}))}
_MESSAGES_FIELDS = _COMMON_FIELDS | {
    "messages": require_list(require_variant("role", _MESSAGES_ROLES)),
    "system": _require_content(_TEXT_BLOCKS),
    "max_tokens": require_count,
    "top_k": NUMBER,
    "stop_sequences": require_list(STRING),
    "tools": require_list(_MESSAGES_TOOL),
    "tool_choice": require_variant("type", _MESSAGES_TOOL_CHOICES),
    "thinking": _THINKING,
    "output_config": require_object(
        effort=_EFFORT, format=require_variant("type", {"json_schema": _require_typed("schema", schema=OBJECT)})
    ),
    "cache_control": accept_hint,
    "context_management": require_object(edits=require_list(require_variant("type", _CONTEXT_EDITS))),
    "service_tier": require_default("auto", "standard_only"),
    "thread": require_variant("type", {"create": _require_typed()}, fix="Send the whole conversation in `messages`."),
    "speed": require_default("standard"),
    "inference_geo": require_default("global"),
}

# Both of OpenAI's protocols


def _require_part(*required_names: str, **field_rules: Rule) -> Rule:
    return _require_typed(*required_names, cache_control=_CACHE_CONTROL, prompt_cache_breakpoint=OBJECT, **field_rules)


_TOOL_MODE = require_one_of("auto", "none", "required")
_VERBOSITY = require_one_of("low", "medium", "high")
_REFUSAL_PART = _require_typed("refusal", refusal=STRING)
_FUNCTION_FIELDS = {"name": STRING, "description": STRING, "parameters": OBJECT, "strict": BOOLEAN}
_JSON_SCHEMA_FIELDS = {"name": STRING, "description": STRING, "schema": OBJECT, "strict": BOOLEAN}
_SCHEMALESS_FORMATS = dict.fromkeys(("text", "json_object"), _require_typed())
_OPENAI_FIELDS = _COMMON_FIELDS | {
    "parallel_tool_calls": BOOLEAN,
    "cache_control": _CACHE_CONTROL,
    "prompt_cache_key": STRING,
    "stream_options": require_object(include_usage=BOOLEAN, include_obfuscation=accept_hint),
    "store": accept_hint,
    "user": accept_hint,
    "safety_identifier": accept_hint,
    "prompt_cache_retention": accept_hint,
    "prompt_cache_options": require_object(mode=accept_hint, ttl=accept_hint, prewarm=require_default(False)),
    "service_tier": require_default("auto", "default"),
    "top_logprobs": require_default(0),
}

# Chat Completions


def _require_chat_message(*required_names: str, **field_rules: Rule) -> Rule:
    return require_object(*required_names, role=STRING, name=STRING, cache_control=_CACHE_CONTROL, **field_rules)


_CHAT_TEXT_PARTS = {"text": _require_part("text", text=STRING)}
_CHAT_CONTENT = _require_content(
    _CHAT_TEXT_PARTS
    | {
        "image_url": _require_part(
            "image_url", image_url=allow_string(require_object("url", url=STRING, detail=accept_hint))
        ),
        "file": _require_part("file", file=_require_file()),
    }
)
# OpenAI's SDK adds `index`, `parsed` and `parsed_arguments` to the messages that its helpers return.
_CHAT_TOOL_CALL = _require_part(
    "id",
    "function",
    id=STRING,
    function=require_object("name", name=STRING, arguments=STRING, parsed_arguments=accept_hint),
    index=accept_hint,
    extra_content=accept_hint,
)
_CHAT_ROLES = dict.fromkeys(
    ("system", "developer"), _require_chat_message(content=_require_content(_CHAT_TEXT_PARTS))
) | {
    "user": _require_chat_message(content=_CHAT_CONTENT),
    "assistant": _require_chat_message(
        content=_require_content(_CHAT_TEXT_PARTS | {"refusal": _REFUSAL_PART}),
        refusal=STRING,
        tool_calls=require_list(require_variant("type", {"function": _CHAT_TOOL_CALL}, default="function")),
        thinking_blocks=require_list(require_variant("type", _THINKING_BLOCKS)),
        reasoning_content=accept_hint,
        reasoning=accept_hint,
        annotations=accept_hint,
        parsed=accept_hint,
    ),
    "tool": _require_chat_message("tool_call_id", tool_call_id=STRING, content=_CHAT_CONTENT),
}
_CHAT_TOOL = _require_part(
    "function", function=require_object("name", cache_control=_CACHE_CONTROL, **_FUNCTION_FIELDS)
)
_CHAT_TOOL_CHOICES = {"function": _require_typed("function", function=require_object("name", name=STRING))}
_CHAT_FORMATS = _SCHEMALESS_FORMATS | {
    "json_schema": _require_typed("json_schema", json_schema=require_object("schema", **_JSON_SCHEMA_FIELDS))
}
_CHAT_FIELDS = _OPENAI_FIELDS | {
    "messages": require_list(require_variant("role", _CHAT_ROLES)),
    "max_tokens": require_count,
    "max_completion_tokens": require_count,
    "top_k": require_type(int),
    "seed": require_type(int),
    "frequency_penalty": NUMBER,
    "presence_penalty": NUMBER,
    "stop": allow_string(require_list(STRING)),
    "tools": require_list(require_variant("type", {"function": _CHAT_TOOL}, fix="Declare it as a function.")),
    "tool_choice": allow_string(require_variant("type", _CHAT_TOOL_CHOICES), _TOOL_MODE),
    "response_format": require_variant("type", _CHAT_FORMATS),
    "reasoning_effort": _EFFORT,
    "thinking": _THINKING,
    "verbosity": _VERBOSITY,
    "prediction": accept_hint,
    "n": require_default(1),
    "logprobs": require_default(False),
    "logit_bias": require_default({}),
    "modalities": require_default(["text"]),
}

# Responses


def _require_item(*required_names: str, **field_rules: Rule) -> Rule:
    return _require_typed(*required_names, id=accept_hint, status=accept_hint, **field_rules)


def _require_call_item(*required_names: str, **field_rules: Rule) -> Rule:
    call_fields = {"call_id": STRING, "name": STRING, "namespace": STRING, "caller": _DIRECT_CALLER}
    return _require_item("call_id", *required_names, **call_fields, **field_rules)


def _require_tool(**field_rules: Rule) -> Rule:
    return _require_typed("name", allowed_callers=_DIRECT_CALLERS, defer_loading=accept_hint, **field_rules)


def _require_cached_search(tool: Any) -> None:
    """Accept only the offline search that Codex adds to every request, which is omitted."""
    if tool.get("external_web_access") is not False:
        raise UntranslatableError("", f"web search cannot be translated. {_HOSTED_TOOL_FIX}")


_RESPONSES_TEXT = _require_part("text", text=STRING, annotations=accept_hint, logprobs=accept_hint, parsed=accept_hint)
_RESPONSES_TEXT_PARTS = {"input_text": _RESPONSES_TEXT, "output_text": _RESPONSES_TEXT, "refusal": _REFUSAL_PART}
_RESPONSES_CONTENT = _require_content(
    _RESPONSES_TEXT_PARTS
    | {
        "input_image": _require_part("image_url", image_url=STRING, detail=STRING, file_id=_STORED_FILE),
        "input_file": _require_file(type=STRING, file_url=STRING, detail=accept_hint, prompt_cache_breakpoint=OBJECT),
    }
)
_RESPONSES_ROLES = {"user": _require_item("content", role=STRING, content=_RESPONSES_CONTENT)} | dict.fromkeys(
    ("assistant", "system", "developer"),
    _require_item("content", role=STRING, content=_require_content(_RESPONSES_TEXT_PARTS), phase=accept_hint),
)
_REASONING_TEXTS = require_list(_require_typed("text", text=STRING))
_CUSTOM_TOOL_FORMATS = {
    "text": _require_typed(),
    "grammar": _require_typed("syntax", "definition", syntax=STRING, definition=STRING),
}
_CLIENT_TOOLS = {
    "function": _require_tool(output_schema=accept_hint, **_FUNCTION_FIELDS),
    "custom": _require_tool(name=STRING, description=STRING, format=require_variant("type", _CUSTOM_TOOL_FORMATS)),
}
_NAMESPACE_TOOL = _require_typed(
    "name", "tools", name=STRING, description=STRING, tools=require_list(require_variant("type", _CLIENT_TOOLS))
)
_DECLARED_TOOLS = _CLIENT_TOOLS | {"namespace": _NAMESPACE_TOOL}
_CLIENT_EXECUTION = require_one_of("client", fix=_HOSTED_TOOL_FIX)
_RESPONSES_TOOLS = require_list(
    require_variant(
        "type",
        _DECLARED_TOOLS
        | {
            "tool_search": _require_typed("execution", execution=_CLIENT_EXECUTION, **_FUNCTION_FIELDS),
            "web_search": _require_cached_search,
        },
        fix=_HOSTED_TOOL_FIX,
    )
)
_RESPONSES_ITEMS = {
    "message": require_variant("role", _RESPONSES_ROLES),
    "reasoning": _require_item(summary=_REASONING_TEXTS, content=_REASONING_TEXTS, encrypted_content=STRING),
    "function_call": _require_call_item("name", arguments=STRING, parsed_arguments=accept_hint),
    "custom_tool_call": _require_call_item("name", "input", input=STRING),
    "function_call_output": _require_call_item("output", output=_RESPONSES_CONTENT),
    "custom_tool_call_output": _require_call_item("output", output=_RESPONSES_CONTENT),
    "tool_search_call": _require_call_item(execution=_CLIENT_EXECUTION, arguments=OBJECT),
    "tool_search_output": _require_call_item("tools", execution=_CLIENT_EXECUTION, tools=_RESPONSES_TOOLS),
    "additional_tools": _require_item("tools", role=STRING, tools=_RESPONSES_TOOLS),
    "item_reference": _STORED_STATE,
}
_RESPONSES_TOOL_CHOICES = dict.fromkeys(_CLIENT_TOOLS, _require_typed("name", name=STRING))
_RESPONSES_FORMATS = _SCHEMALESS_FORMATS | {"json_schema": _require_typed("schema", **_JSON_SCHEMA_FIELDS)}
# The provider's signature is always included, and the others describe the output of tools that are rejected.
_INCLUDABLE = require_one_of(
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "message.input_image.image_url",
    fix="Remove it.",
)
_RESPONSES_FIELDS = _OPENAI_FIELDS | {
    "input": allow_string(require_list(require_variant("type", _RESPONSES_ITEMS, default="message"))),
    "instructions": STRING,
    "max_output_tokens": require_count,
    "tools": _RESPONSES_TOOLS,
    "tool_choice": allow_string(require_variant("type", _RESPONSES_TOOL_CHOICES), _TOOL_MODE),
    "text": require_object(format=require_variant("type", _RESPONSES_FORMATS), verbosity=_VERBOSITY),
    "reasoning": require_object(
        effort=_EFFORT,
        summary=accept_hint,
        generate_summary=accept_hint,
        context=require_default("auto", "all_turns"),
        mode=require_default("standard"),
    ),
    "include": require_list(_INCLUDABLE),
    "client_metadata": accept_hint,
    "max_tool_calls": accept_hint,
    "background": require_default(False),
    "truncation": require_default("disabled"),
    "previous_response_id": _STORED_STATE,
    "conversation": _STORED_STATE,
}

SCHEMAS_BY_PATH = {
    AnthropicMessagesCodec.path: RequestSchema(_MESSAGES_FIELDS, ("messages",), {"prefill": "messages[{last_index}]"}),
    OpenAIChatCodec.path: RequestSchema(_CHAT_FIELDS, ("messages",), {}),
    OpenAIResponsesCodec.path: RequestSchema(_RESPONSES_FIELDS, ("input",), {"messages": "input"}),
}

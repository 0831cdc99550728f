"""Removes from a request what an earlier translated response added to its history, and a native provider rejects."""

from tracelens.llm.anthropic_messages_encoder import continues_turn_without_thinking
from tracelens.llm.codec import CHAT_SIGNATURE_PREFIX
from tracelens.llm.json_values import JsonObject, as_dict, as_list, as_str
from tracelens.llm.openai_responses_encoder import is_translated_item

TRANSLATION_MARKER = b"traceward"
"""Occurs in every Messages or Responses request that has such history."""

_CHAT_REASONING_FIELDS = ("thinking_blocks", "reasoning_content")


def clean_messages_history(body: JsonObject) -> JsonObject:
    """Return the top-level fields of `body` that differ without the translated thinking blocks."""
    messages = []
    for message in as_list(body.get("messages")):
        content = as_list(as_dict(message).get("content"))
        blocks = [block for block in content if not _is_translated_thinking(as_dict(block))]
        if len(blocks) == len(content):
            messages.append(message)
        elif blocks:
            messages.append(message | {"content": blocks})
    if messages == as_list(body.get("messages")):
        return {}
    has_budget = as_dict(body.get("thinking")).get("type") == "enabled"
    if has_budget and continues_turn_without_thinking([as_dict(message) for message in messages]):
        # An edit that clears thinking requires thinking.
        overrides: JsonObject = {"messages": messages, "thinking": {"type": "disabled"}}
        if edits := as_list(as_dict(body.get("context_management")).get("edits")):
            other_edits = [edit for edit in edits if "thinking" not in as_str(as_dict(edit).get("type"))]
            overrides["context_management"] = body["context_management"] | {"edits": other_edits}
        return overrides
    return {"messages": messages}


def clean_responses_history(body: JsonObject) -> JsonObject:
    """Return the `input` of `body` without translated reasoning and ids, or nothing if it has none."""
    items = []
    for item in as_list(body.get("input")):
        if not is_translated_item(as_dict(item)):
            items.append(item)
        elif item.get("type") != "reasoning":
            items.append({name: value for name, value in item.items() if name != "id"})
    return {} if items == as_list(body.get("input")) else {"input": items}


def clean_chat_history(body: JsonObject, error_body: bytes) -> JsonObject:
    """Return the `messages` of `body` without translated reasoning, or nothing unless `error_body` rejects that.

    It has no marker, and some servers accept it, so it is removed only after a rejection.
    """
    if not any(name.encode() in error_body for name in _CHAT_REASONING_FIELDS):
        return {}
    messages = [
        {name: value for name, value in message.items() if name not in _CHAT_REASONING_FIELDS}
        if "thinking_blocks" in as_dict(message)
        else message
        for message in as_list(body.get("messages"))
    ]
    return {} if messages == as_list(body.get("messages")) else {"messages": messages}


def _is_translated_thinking(block: JsonObject) -> bool:
    return as_str(block.get("signature")).startswith(CHAT_SIGNATURE_PREFIX)

"""The most that a request permits the provider to bill, in any protocol."""

import re
from dataclasses import replace
from typing import Any

from tracelens.llm.codec import references_external_input
from tracelens.llm.json_values import JsonObject, as_count, as_dict, as_dict_list, as_str
from tracelens.llm.messages import RequestParameters
from tracelens.llm.usage import Usage, decode_tier

# Assumed where a request sets no limit.
_MAX_OUTPUT_TOKENS = 128_000
_MAX_CHOICE_COUNT = 128
_MAX_HOSTED_TOOL_CALLS = 20
# Assumed for input that a request refers to but does not contain.
_MAX_EXTERNAL_INPUT_TOKENS = 1_000_000

_OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_EXTERNAL_INPUT_FIELDS = frozenset({"thread", "container", "plugins", "extra_body", "search_parameters"})
_UNITS_BY_TOOL_TYPE = {
    "web_search": "web_searches",
    "file_search": "storage_searches",
    "code_interpreter": "code_executions",
    "image_generation": "generated_images",
}
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|[67])")
_HOSTED_TOOL_TYPE = re.compile("|".join(_UNITS_BY_TOOL_TYPE))


def list_max_usages(body: JsonObject, raw_body: bytes, parameters: RequestParameters) -> list[Usage]:
    """Return the maximum usage of each inference that a request can start. `body` is the parsed `raw_body`."""
    input_tokens = len(raw_body)  # no token is shorter than a byte
    if _may_have_external_input(body, raw_body):
        input_tokens += _MAX_EXTERNAL_INPUT_TOKENS
    output_tokens = parameters.max_output_tokens or _MAX_OUTPUT_TOKENS
    if any(body.get(name) is not None and not as_count(body[name]) for name in _OUTPUT_LIMIT_FIELDS):
        # A server can prefer this field to a valid one, and take "9000" for a number, or -1 for no limit.
        output_tokens = max(output_tokens, _MAX_OUTPUT_TOKENS)
    if "prediction" in body:  # its rejected tokens are billed as output
        output_tokens += len(raw_body)
    output_tokens *= max(_get_choice_count(body.get("n")), _get_choice_count(body.get("best_of")))
    tools = as_dict_list(body.get("tools"))
    usage = Usage(input_tokens, output_tokens, other_units=_count_tool_calls(body, tools), tier=decode_tier(body))
    return [usage, *_list_fallbacks(body, usage), *_list_compactions(body, usage), *_list_advisors(tools, usage)]


def _may_have_external_input(body: JsonObject, raw_body: bytes) -> bool:
    if not _EXTERNAL_INPUT_FIELDS.isdisjoint(body) or references_external_input(raw_body):
        return True
    # An escaped letter can hide the name of a field from a search of the bytes.
    return _ESCAPED_LETTER.search(raw_body) is not None


def _get_choice_count(value: Any) -> int:
    # Some servers accept a number in a string.
    return _MAX_CHOICE_COUNT if isinstance(value, str) else max(as_count(value), 1)


def _count_tool_calls(body: JsonObject, tools: list[JsonObject]) -> dict[str, int]:
    max_call_count = as_count(body.get("max_tool_calls")) or _MAX_HOSTED_TOOL_CALLS
    call_counts = {"web_searches": 1} if "web_search_options" in body else {}
    for tool in tools:
        if match := _HOSTED_TOOL_TYPE.match(as_str(tool.get("type"))):
            unit = _UNITS_BY_TOOL_TYPE[match[0]]
            call_counts[unit] = call_counts.get(unit, 0) + (as_count(tool.get("max_uses")) or max_call_count)
    return call_counts


def _list_fallbacks(body: JsonObject, usage: Usage) -> list[Usage]:
    """Return the attempts of Anthropic's `fallbacks` and of OpenRouter's `models`."""
    if isinstance(body.get("fallbacks"), str):  # the provider chooses the model
        return [usage]
    attempts = [
        replace(
            usage,
            output_tokens=as_count(fallback.get("max_tokens")) or usage.output_tokens,
            tier=decode_tier(fallback) or usage.tier,
            model=as_str(fallback.get("model")),
        )
        for fallback in as_dict_list(body.get("fallbacks"))
    ]
    if isinstance(body.get("models"), list):
        attempts += [replace(usage, model=model) for model in dict.fromkeys(map(as_str, body["models"]))]
    return attempts


def _list_compactions(body: JsonObject, usage: Usage) -> list[Usage]:
    context_management = body.get("context_management")
    edits = as_dict_list(as_dict(context_management).get("edits") or context_management)
    if body.get("compaction") or any(as_str(edit.get("type")).startswith("compact") for edit in edits):
        return [Usage(usage.input_tokens, _MAX_OUTPUT_TOKENS, tier=usage.tier)]
    return []


def _list_advisors(tools: list[JsonObject], usage: Usage) -> list[Usage]:
    usages = []
    for tool in tools:
        if as_str(tool.get("type")).startswith("advisor"):
            call_count = as_count(tool.get("max_uses")) or _MAX_HOSTED_TOOL_CALLS
            input_tokens = usage.input_tokens + usage.output_tokens
            output_tokens = as_count(tool.get("max_tokens")) or _MAX_OUTPUT_TOKENS
            usages.append(Usage(input_tokens * call_count, output_tokens * call_count, model=as_str(tool.get("model"))))
    return usages

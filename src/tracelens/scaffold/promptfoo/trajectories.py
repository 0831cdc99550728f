"""Converts promptfoo's assertions on tool calls to `tool_calls` descriptions."""

from collections.abc import Collection
from typing import Any

from tracelens.scaffold.promptfoo.csv_tests import split_list
from tracelens.scaffold.promptfoo.omissions import UnsupportedError
from tracelens.scaffold.promptfoo.references import as_list

TOOL_CALL_TYPES = (
    *("trajectory:tool-used", "trajectory:tool-args-match", "trajectory:tool-sequence", "trajectory:step-count"),
    "tool-call-f1",
)


def convert_tool_assertion(type_name: str, value: Any, threshold: Any, is_negated: bool) -> dict[str, Any]:
    match type_name:
        case "trajectory:tool-used":
            fields = {"expected": [_convert_used_tool(item) for item in as_list(value)]}
        case "trajectory:tool-args-match":
            fields = {"expected": [_convert_call(value)]}
        case "trajectory:tool-sequence":
            fields = _convert_sequence(value)
        case "trajectory:step-count":
            fields = _convert_step_count(value)
        case _:
            fields = _convert_tool_set(value, threshold)
    if [] in (fields.get("expected"), fields.get("required_tools")):
        raise UnsupportedError("it has no value")
    if is_negated and fields.keys() == {"expected"} and not any("min_count" in call for call in fields["expected"]):
        return {"type": "tool_calls", "forbidden": fields["expected"]}
    return {"type": "tool_calls"} | fields | ({"negate": True} if is_negated else {})


def _convert_used_tool(value: Any) -> dict[str, Any]:
    fields = _read_fields(value, ("min", "max"))
    call = {"name": fields["name"]}
    if fields.get("min", 1) != 1 or "max" in fields:
        call["min_count"] = fields.get("min", 0 if fields.get("max") == 0 else 1)
    return call | {"max_count": fields["max"]} if "max" in fields else call


def _convert_call(value: Any) -> dict[str, Any]:
    fields = _read_fields(value, ("args", "arguments", "mode"))
    call = {"name": fields["name"], "arguments": fields.get("args", fields.get("arguments"))}
    return call | {"match": "exact"} if fields.get("mode") == "exact" else call


def _convert_sequence(value: Any) -> dict[str, Any]:
    options = value if isinstance(value, dict) else {"steps": value}
    _reject_unknown_keys(options, ("steps", "mode"))
    fields = {"expected": [_read_fields(step, ())["name"] for step in as_list(options.get("steps"))], "ordered": True}
    return fields | {"allowed_tools": []} if options.get("mode") == "exact" else fields


def _convert_step_count(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or value.keys() != {"type", "max"} or value["type"] != "tool":
        raise UnsupportedError("only a maximum of the steps of type tool has an equivalent")
    return {"max_calls": value["max"]}


def _convert_tool_set(value: Any, threshold: Any) -> dict[str, Any]:
    if threshold not in (None, 1):
        raise UnsupportedError("only a threshold of 1 has an equivalent")
    names = split_list(value) if isinstance(value, str) else as_list(value)
    return {"required_tools": names, "allowed_tools": list(names)}


def _read_fields(value: Any, other_keys: Collection[str]) -> dict[str, Any]:
    """Return the tool reference `value` as a mapping with a `name`."""
    fields = value if isinstance(value, dict) else {"name": value}
    _reject_unknown_keys(fields, ("name", "pattern", *other_keys))
    name = fields.get("name") or fields.get("pattern")
    if not isinstance(name, str) or "*" in name or "?" in name:
        raise UnsupportedError("it names no single tool. List each tool in a tool_calls assertion")
    return fields | {"name": name}


def _reject_unknown_keys(fields: dict[str, Any], handled_keys: Collection[str]) -> None:
    for key in fields:
        if key not in handled_keys:
            raise UnsupportedError(f"it depends on the setting {key}")

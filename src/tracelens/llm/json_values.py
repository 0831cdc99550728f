"""Lenient readers for JSON that a client or a provider sent.

The gateway forwards what it does not understand, so a value of the wrong type reads as empty and never raises.
"""

from typing import Any

import jiter

from tracelens.support.json_reader import replace_lone_surrogates

type JsonObject = dict[str, Any]

_MAX_COUNT = 10**10
MAX_LIST_ITEMS = 10_000


def as_dict(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_dict_list(value: Any) -> list[JsonObject]:
    """Return the objects among the last 10,000 items of the list `value`."""
    if not isinstance(value, list):
        return []
    if len(value) > MAX_LIST_ITEMS:
        value = value[-MAX_LIST_ITEMS:]
    return [item for item in value if isinstance(item, dict)]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_str(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: Any) -> int:
    """Return `value` as an integer, or 0 unless it is a number from 0 to 10**10."""
    return int(value) if isinstance(value, (int, float)) and 0 <= value <= _MAX_COUNT else 0


def drop_none_values(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def is_json_object(fragments: list[str]) -> bool:
    """Return whether `fragments` join to a whole JSON object, rather than to the start of one."""
    if not fragments or not fragments[-1].rstrip().endswith("}"):
        return False
    return isinstance(try_parse_json("".join(fragments)), dict)


def try_parse_json(data: bytes | str) -> Any:
    """Return the parsed `data`, or None if it is not JSON.

    More than 200 levels of nesting also give None, so every result can be serialized again.
    """
    try:
        encoded = data.encode() if isinstance(data, str) else data
        return jiter.from_json(replace_lone_surrogates(encoded), cache_mode="keys")
    except ValueError:
        return None

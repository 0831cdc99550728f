"""JSON parsing: a strict parser for untrusted text, and a reader for users' files that reports error locations."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jiter

from tracelens.support.conflict_markers import reject_conflict_markers
from tracelens.support.errors import InputError
from tracelens.support.files import read_text

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# Matches an escaped backslash and a surrogate pair first, so that group 1 captures only lone surrogates.
_LONE_SURROGATE_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,4000}(\.\d+)?(e[-+]\d+)?", re.ASCII)


def parse_strict_json(data: bytes | str, *, allow_lone_surrogates: bool = True) -> Any:
    """Parse one JSON value. Raise `ValueError` for a duplicate key, NaN, Infinity or more than 200 nesting levels.

    A lone surrogate becomes U+FFFD, or is an error if `allow_lone_surrogates` is false.
    """
    if isinstance(data, str):
        data = data.encode(errors="backslashreplace")
    if allow_lone_surrogates:
        data = replace_lone_surrogates(data)
    return jiter.from_json(data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")


def replace_lone_surrogates(data: bytes) -> bytes:
    """Replace each escaped lone surrogate in the JSON `data` with U+FFFD.

    JavaScript produces them when it slices an emoji, and no database can store them as text.
    """
    if b"\\" not in data or not _SURROGATE_ESCAPE.search(data):
        return data
    return _LONE_SURROGATE_ESCAPE.sub(lambda match: b"\\ufffd" if match[1] else match[0], data)


def parse_lossless_number(text: str) -> int | float | None:
    """Return the number that is written exactly as `text`, or None, as for `3.10`, `12e3` and `007`."""
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    number = float(text) if match[1] or match[2] else int(text)
    return number if repr(number) == text else None


def has_non_finite_number(value: Any) -> bool:
    """Return whether `value` contains NaN or an infinity, which JSON cannot store."""
    if isinstance(value, dict):
        return any(map(has_non_finite_number, value.values()))
    if isinstance(value, list):
        return any(map(has_non_finite_number, value))
    return isinstance(value, float) and not math.isfinite(value)


def read_json(path: Path, reject_duplicate_keys: bool = True) -> Any:
    """Parse the file at `path`. The check for duplicate keys copies the text, so large generated files skip it."""
    return parse_json_source(read_text(path), path, reject_duplicate_keys=reject_duplicate_keys)


def parse_json_source(text: str, path: Path, line_number: int | None = None, reject_duplicate_keys: bool = True) -> Any:
    """Parse `text`, which is the file at `path` or its line `line_number`. Raise `InputError` with the location.

    Unlike `parse_strict_json`, this preserves all that `json.dump` can write, including NaN and lone surrogates,
    because task hashes cover the parsed values.
    """
    if reject_duplicate_keys:
        with suppress(ValueError):  # jiter checks them faster, but rejects lone surrogates and deep nesting
            return jiter.from_json(text.encode(), catch_duplicate_keys=True, cache_mode="keys")
    try:
        return _UNIQUE_KEY_DECODER.decode(text) if reject_duplicate_keys else json.loads(text)
    except json.JSONDecodeError as error:
        reject_conflict_markers(text, path, line_number or 1)
        location = f"{path}, line {line_number or error.lineno}, column {error.colno}"
        raise InputError(f"{location}: not valid JSON. {_describe_syntax_error(error, bool(line_number))}") from error
    except (ValueError, RecursionError) as error:
        location = f"{path}, line {line_number}" if line_number else str(path)
        message = "The JSON is nested too deeply." if isinstance(error, RecursionError) else str(error)
        raise InputError(f"{location}: {message}") from error


def _describe_syntax_error(error: json.JSONDecodeError, is_single_line: bool) -> str:
    remainder = error.doc[error.pos : error.pos + 3]
    if not error.doc.strip():
        return "The file is empty."
    if remainder == "```":
        return "Remove the Markdown code fence."
    if remainder.startswith(("//", "/*", "#")):
        return "Remove the comment."
    if is_single_line and error.doc.strip() in ("[", "{"):
        return "JSON Lines has one complete object per line. If this is one JSON document, use the suffix .json."
    if not is_single_line and error.msg == "Extra data" and remainder.startswith("{"):
        return "Extra data. If the file has one object per line, use the suffix .jsonl."
    return f"{error.msg}."


def _build_unique_key_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        previous_keys = set()
        for key, _ in pairs:
            if key in previous_keys:
                raise ValueError(f"The key {key!r} appears twice in one object. Remove one of them.")
            previous_keys.add(key)
    return fields


_UNIQUE_KEY_DECODER = json.JSONDecoder(object_pairs_hook=_build_unique_key_object)

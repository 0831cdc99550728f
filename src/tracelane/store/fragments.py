"""Splits a span's attribute JSON into inline text and fragments, whose prefixes later calls are likely to repeat.

Joined in order, the parts are the original JSON. Every boundary between parts, and every cut in a fragment, is next to
a bracket, a brace or an unescaped quote. `text_search` depends on that.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

import msgspec

DIGEST_BYTES = 16
MIN_FRAGMENT_BYTES = 1024

_MAX_CUT_COUNT = 2048
_MAX_INLINE_SUFFIX_BYTES = 256
# A cut is an offset at which an earlier call's fragment may have ended.
_ARRAY_CUT = re.compile(rb'\}(?=,\{")')
_JSON_STRING_CUT = re.compile(rb'\}(?=, ?\{\\")')
_FLATTENED_LIST_CUT = re.compile(rb'"(?=,"[\w.]+":)')
# In a request body that is stored as a string, the tools follow the messages, and must not change when those grow.
_TOOLS_START = re.compile(rb'\\"tools\\": ?\[')
_FLATTENED_NAME = re.compile(r"(.+?)\.\d+\.")

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Prefix(NamedTuple):
    length: int
    digest: bytes


class Fragment(NamedTuple):
    text: memoryview
    cut_pattern: re.Pattern[bytes]

    def hash_prefixes(self, tenant_id: str, min_length: int = 0) -> list[Prefix]:
        """Return the prefixes that end at a cut after `min_length`, shortest first, and then the complete text."""
        cuts = [cut.end() for cut in self.cut_pattern.finditer(self.text, max(min_length, MIN_FRAGMENT_BYTES))]
        del cuts[1:-_MAX_CUT_COUNT]
        hasher = sha256(f"{tenant_id}\0".encode())
        prefixes = []
        start = 0
        for end in (*cuts, len(self.text)):
            hasher.update(self.text[start:end])
            prefixes.append(Prefix(end, hasher.digest()[:DIGEST_BYTES]))
            start = end
        return prefixes


type Part = bytes | memoryview | Fragment


def split_attributes(attributes: str) -> list[Part]:
    """Return the parts of the JSON object `attributes`."""
    parts: list[Part] = []
    for list_name, group in groupby(_decode_members(attributes).items(), key=_get_flattened_list_name):
        members = [(msgspec.json.encode(name) + b":", value) for name, value in group]
        if list_name:
            text = b",".join(name + value for name, value in members)
            parts += (b",", _build_part(memoryview(text), _FLATTENED_LIST_CUT))
            continue
        for name, value in members:
            parts += (b",", name)
            parts += _split_value(memoryview(value)) if len(value) >= MIN_FRAGMENT_BYTES else [bytes(value)]
    return [b"{", *parts[1:], b"}"]


def _get_flattened_list_name(member: tuple[str, msgspec.Raw]) -> str | None:
    """Return "llm.input_messages" for a member such as "llm.input_messages.0.message.role", or else None."""
    match = _FLATTENED_NAME.match(member[0])
    return match[1] if match else None


def _split_value(value: memoryview) -> Iterator[Part]:
    if value[0] != ord('"'):
        yield from _split_suffix(value, _ARRAY_CUT)
        return
    tools_match = _TOOLS_START.search(value)
    tools_offset = tools_match.end() if tools_match else 0
    yield from _split_suffix(value[:tools_offset], _JSON_STRING_CUT)
    yield from _split_suffix(value[tools_offset:], _JSON_STRING_CUT)


def _split_suffix(text: memoryview, cut_pattern: re.Pattern[bytes]) -> tuple[Part, Part]:
    """Split `text` after its last array element, so that the first part is a prefix of the array with more elements."""
    _, separator, suffix = bytes(text[-_MAX_INLINE_SUFFIX_BYTES:]).rpartition(b"}]")
    end = len(text) - len(suffix) - 1 if separator else len(text)
    return _build_part(text[:end], cut_pattern), text[end:]


def _build_part(text: memoryview, cut_pattern: re.Pattern[bytes]) -> Part:
    return Fragment(text, cut_pattern) if len(text) >= MIN_FRAGMENT_BYTES else text

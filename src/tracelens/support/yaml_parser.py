"""A YAML parser that preserves the text of unquoted scalars, so that the caller can type them by their position."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tracelens.support.conflict_markers import reject_conflict_markers
from tracelens.support.errors import InputError
from tracelens.support.validation import Location, format_location

_MAX_DEPTH = 200
# Any other unquoted scalar is text in every version of YAML.
_TYPED_SCALAR = re.compile(r"|[-+.\d]\S*|~|null|true|false|yes|no|on|off", re.IGNORECASE)
_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_TAGS = ("!", f"{_TAG_PREFIX}str", f"{_TAG_PREFIX}timestamp")
_KNOWN_TAGS = frozenset(
    {None, *_TEXT_TAGS, *(_TAG_PREFIX + name for name in ("int", "float", "bool", "null", "seq", "map"))}
)
_MERGE_KEY = "<<"
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True, slots=True)
class PlainScalar:
    """An unquoted scalar that could be a number, a boolean or null."""

    text: str


class YamlDocument(NamedTuple):
    content: Any
    """Dicts, lists, strings and `PlainScalar`s. An alias is the same object as its anchor."""
    line_numbers: dict[Location, int]


def parse_yaml(text: str, path: Path, max_size: int, max_location_depth: int = _MAX_DEPTH) -> YamlDocument:
    """Parse one document. Raise `InputError` if it is invalid, or if aliases expand it beyond `max_size`.

    The size is the number of values plus their characters. Line numbers are recorded to `max_location_depth`.
    """
    # Both sides of a conflict can be valid YAML, or fail on a duplicate key. In a block scalar, markers are indented.
    if "\n>>>>>>> " in text:
        reject_conflict_markers(text, path)
    try:
        return _DocumentBuilder(text, path, max_size, max_location_depth).build_document()
    except yaml.MarkedYAMLError as error:
        reject_conflict_markers(text, path)
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = _suggest_fix("".join(text.split("\n")[max(line_number - 2, 0) : line_number]))
        raise InputError(f"{path}, line {line_number}: not valid YAML: {error.problem}. {hint}") from error
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise InputError(f"{path}, line {line_number}: not valid YAML: {error.reason}.") from error


def _suggest_fix(nearby_text: str) -> str:
    if "```" in nearby_text:
        return "Remove the Markdown code fence."
    if "\t" in nearby_text or "\xa0" in nearby_text:
        return "Replace tabs and no-break spaces with spaces."
    return "Check the indentation, and put quotes around text that contains ': ' or starts with a symbol."


class _DocumentBuilder:
    """Builds values from the parser's events. PyYAML's own nodes take several times the time and memory."""

    def __init__(self, text: str, path: Path, max_size: int, max_location_depth: int) -> None:
        self._get_event: Any = _Loader(text).get_event
        self._path = path
        self._max_size = max_size
        self._max_location_depth = max_location_depth
        self._size = 0
        self._line_numbers: dict[Location, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}

    def build_document(self) -> YamlDocument:
        self._get_event()  # the start of the stream
        content = None
        while type(self._get_event()) is yaml.DocumentStartEvent:
            event = self._get_event()
            value = self._build_value(event, ())
            self._get_event()  # the end of the document
            if value == PlainScalar(""):  # such as after a trailing `---`
                continue
            if content is not None:
                raise self._build_error(event, "a second YAML document starts here. Remove the `---` above it.")
            content = value
        return YamlDocument(content, self._line_numbers)

    def _build_value(self, event: Any, location: Location) -> Any:
        event_type = type(event)
        if event_type is yaml.AliasEvent:
            return self._expand_alias(event)
        if event.tag not in _KNOWN_TAGS:
            raise self._build_error(event, "unknown tag. If this is text that starts with '!', put it in quotes.")
        if len(location) > _MAX_DEPTH:
            raise self._build_error(event, f"this is nested too deeply. The limit is {_MAX_DEPTH} levels.")
        initial_size = self._size
        self._size += 1
        if event_type is yaml.ScalarEvent:
            value = event.value
            self._size += len(value)
            is_text = event.tag in _TEXT_TAGS if event.tag else event.style
            if not is_text and _TYPED_SCALAR.fullmatch(value):
                value = PlainScalar(value)
        elif event_type is yaml.SequenceStartEvent:
            value = self._build_list(location)
        else:
            value = self._build_mapping(location)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - initial_size)
        return value

    def _expand_alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._build_error(event, "not valid YAML: found undefined alias, or a value that contains itself.")
        value, size = self._anchors[event.anchor]
        self._size += size
        if self._size > self._max_size:
            message = f"with its aliases, the file expands to over {self._max_size:,} characters, which is the limit."
            raise self._build_error(event, message)
        return value

    def _build_list(self, location: Location) -> list[Any]:
        items: list[Any] = []
        while type(event := self._get_event()) is not yaml.SequenceEndEvent:
            item_location = (*location, len(items))
            if len(location) < self._max_location_depth:
                self._line_numbers[item_location] = event.start_mark.line + 1
            items.append(self._build_value(event, item_location))
        return items

    def _build_mapping(self, location: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        key_lines: dict[str, int] = {}
        while type(event := self._get_event()) is not yaml.MappingEndEvent:
            line_number = event.start_mark.line + 1
            if type(event) is not yaml.ScalarEvent:
                raise self._build_error(event, "a key must be text. Put quotes around text that starts with '{'.")
            key = event.value
            key_location = (*location, key)
            if key in key_lines:
                message = f"{format_location(key_location)} is repeated from line {key_lines[key]}. Remove one of them."
                raise self._build_error(event, message)
            key_lines[key] = line_number
            if len(location) < self._max_location_depth:
                self._line_numbers[key_location] = line_number
            self._size += len(key)
            value = self._build_value(self._get_event(), key_location)
            if key == _MERGE_KEY and not event.style:
                mapping = self._merge_mappings(value, event) | mapping
            else:
                mapping[key] = value
        return mapping

    def _merge_mappings(self, value: Any, event: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for mapping in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(mapping, dict):
                raise self._build_error(event, f"{_MERGE_KEY} needs a mapping, or a list of mappings.")
            merged |= mapping
        return merged

    def _build_error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._path}, line {event.start_mark.line + 1}: {message}")

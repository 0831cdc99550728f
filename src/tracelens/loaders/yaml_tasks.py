"""The loader for YAML files, which have the same structure as JSON files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from tracelens.core.task import Task
from tracelens.loaders.base import FileLoader, StrPath, serialize_task
from tracelens.loaders.columns import TEXT_FIELDS
from tracelens.loaders.formats import FORMATS
from tracelens.loaders.json_tasks import build_document_table, find_row_list_key, reject_non_finite_numbers
from tracelens.loaders.row_parser import RowTable
from tracelens.support.errors import InputError
from tracelens.support.files import decode_text, write_atomically
from tracelens.support.yaml_parser import parse_yaml
from tracelens.support.yaml_reader import resolve_settings, resolve_text, resolve_value

_MAX_FILE_BYTES = 2**27
# Aliases may expand a file to ten times its size, and a small one to this many characters.
_MIN_EXPANSION_LIMIT = 2**24
_EXPANSION_FACTOR = 10
_NON_FINITE_NUMBER = re.compile(r"\.(nan|inf)\b|e\+?\d{3}", re.IGNORECASE)


class YAMLTaskLoader(FileLoader):
    suffixes = FORMATS["yaml"].suffixes

    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of 128 MiB for YAML. Split it, or use JSON Lines.")
        text = decode_text(data, path)
        max_size = max(_MIN_EXPANSION_LIMIT, min(len(text) * _EXPANSION_FACTOR, 2 * _MAX_FILE_BYTES))
        content, line_numbers = parse_yaml(text, path, max_size, max_location_depth=2)
        if content is None:
            return []
        list_key = find_row_list_key(content, path, self.input_field)
        document: Any
        if list_key:
            document = {key: _resolve_section(value) for key, value in content.items() if key != list_key}
            document[list_key] = _resolve_rows(content[list_key])
        else:
            document = _resolve_rows(content)
        parent_location = (list_key,) if list_key else ()
        table = build_document_table(
            document, list_key, path, lambda index: line_numbers.get((*parent_location, index), 1)
        )
        if _NON_FINITE_NUMBER.search(text):
            reject_non_finite_numbers(table)
        return [table]

    def save(self, tasks: Sequence[Task], destination: StrPath) -> None:
        document = {"tasks": [serialize_task(task) for task in tasks]}
        write_atomically(Path(destination), yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        # PyYAML leaves `1e3` unquoted, which YAML 1.2 reads as a number, and does not escape every line separator.
        needs_quotes = not text[:1].isalpha() or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"' if needs_quotes else None)

    def represent_number(self, number: float) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:float", repr(number))


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(float, _Dumper.represent_number)


def _resolve_section(value: Any) -> Any:
    """Type a mapping beside the rows as a row, since it may be an anchor for their fields."""
    return _resolve_rows(value) if isinstance(value, dict) else resolve_value(value)


def _resolve_rows(value: Any) -> Any:
    if isinstance(value, list):
        return [_resolve_rows(item) for item in value]
    if not isinstance(value, dict):
        return resolve_value(value)
    return {key: item if isinstance(item, str) else _resolve_column(key, item) for key, item in value.items()}


def _resolve_column(column: str, value: Any) -> Any:
    if column in TEXT_FIELDS or column == "tags":
        return resolve_text(value)
    if column == "assertions":
        return resolve_settings(value)
    if column == "turns" and isinstance(value, list):
        return [_resolve_turn(turn) for turn in value]
    if column == "expectation":
        return _resolve_rows(value)
    return resolve_value(value)


def _resolve_turn(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return resolve_text(turn)
    return {key: resolve_text(value) if key == "input" else _resolve_column(key, value) for key, value in turn.items()}

"""The loader for JSON files, and the structure that they share with YAML files."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jiter

from tracelens.core.task import EvalSet, Task
from tracelens.loaders.base import FileLoader, StrPath, serialize_task
from tracelens.loaders.formats import FORMATS
from tracelens.loaders.misplaced_fields import reject_unused_assertions
from tracelens.loaders.other_tools import PROMPTFOO_HINT
from tracelens.loaders.row_parser import RowTable
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.files import decode_text, write_atomically
from tracelens.support.formatting import format_list, format_value, truncate_text
from tracelens.support.json_reader import has_non_finite_number, parse_json_source

# `cases` is pydantic-evals' key, and `data` is that of Langfuse's API.
_ROW_LIST_KEYS = ("tasks", "cases", "examples", "goldens", "samples", "items", "data")
# Keys that would change a run if they were read beside `tasks`. Other keys there only describe the file.
_FIX_BY_SETTING = {
    "default_num_runs": "Set run.num_runs in the config file",
    "num_runs": "Set run.num_runs in the config file",
    "default_timeout_seconds": "Set run.timeout in the config file",
    "timeout_seconds": "Set run.timeout in the config file",
    "default_grader_ids": "Set run.graders in the config file",
    "graders": "Set run.graders in the config file",
    "assertions": "Set run.graders in the config file",
    "assert": "Set run.graders in the config file",
    "simulated_user": "Set run.simulated_user in the config file",
    "expectation": "Set it in each task",
}
# An exponent of three digits can overflow to infinity. A pattern that starts with one literal scans fastest.
_LARGE_EXPONENTS = [re.compile(rf'{letter}(?<=\d.)\+?\d{{3,}}(?![\w"-])') for letter in "eE"]
_SEPARATORS = re.compile(r"[\s,:]*")


class JSONTaskLoader(FileLoader):
    """Reads `{"tasks": [...]}`, a list of tasks, or one task."""

    suffixes = FORMATS["json"].suffixes

    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        text = decode_text(data, path)
        document = None if may_overflow(text) else parse_finite_json(text)
        is_finite = document is not None
        if document is None:
            document = parse_json_source(text, path)
        list_key = find_row_list_key(document, path, self.input_field)
        get_line_numbers = cache(lambda: _find_row_line_numbers(text, list_key))
        table = build_document_table(document, list_key, path, lambda index: get_line_numbers()[index])
        if not is_finite:
            reject_non_finite_numbers(table)
        return [table]

    def save(self, tasks: Sequence[Task], destination: StrPath) -> None:
        content = json.dumps({"tasks": [serialize_task(task) for task in tasks]}, indent=2, ensure_ascii=False)
        write_atomically(Path(destination), content + "\n")


def may_overflow(text: str) -> bool:
    return any(pattern.search(text) for pattern in _LARGE_EXPONENTS)


def parse_finite_json(text: str) -> Any:
    """Parse `text` quickly. Return None if it needs `parse_json_source`, which accepts more and locates errors."""
    try:
        return jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError:
        return None


def reject_non_finite_numbers(table: RowTable) -> None:
    for index, row in enumerate(table.rows):
        for column, value in row.items():
            try:
                is_invalid = has_non_finite_number(value)
            except RecursionError:
                raise InputError(f"{table.get_location(index)}: {column} is nested too deeply.") from None
            if is_invalid:
                raise InputError(
                    f"{table.get_location(index)}: {column} contains NaN or Infinity, which JSON cannot store. Write "
                    "null for a missing value, as pandas does with to_json(orient='records', lines=True)."
                )


def find_row_list_key(document: Any, path: Path, input_field: str) -> str | None:
    """Return the key of `document` that has the rows, or None if it is a list of rows or a single row."""
    if isinstance(document, list):
        return None
    if isinstance(document, dict):
        if "tasks" in document:
            return "tasks"
        if "input_data" in document or "turns" in document or "user" in document:
            return None
        if input_field in document:
            _reject_columnar_document(document, path)
            return None
        if list_key := next((key for key in _ROW_LIST_KEYS if isinstance(document.get(key), list)), None):
            return list_key
        if "tests" in document or "prompts" in document:
            raise InputError(f"{path} is a promptfoo config. {PROMPTFOO_HINT}")
        for key in document:
            if hint := suggest_closest(key, ["tasks", "input_data"], cutoff=0.8):
                raise InputError(f"{path}: {key}: unknown field.{hint}")
    keys = f" Its keys are {format_list(list(document))}." if document and isinstance(document, dict) else ""
    raise InputError(f'{path} must contain {{"tasks": [...]}}, a list of tasks, or one task.{keys}')


def build_document_table(
    document: Any, list_key: str | None, path: Path, get_line_number: Callable[[int], int]
) -> RowTable:
    if list_key:
        _reject_run_settings(document, path)
        rows = document[list_key]
    else:
        rows = document if isinstance(document, list) else [document]
    if not isinstance(rows, list):
        raise InputError(f"{path}: {list_key} should be a list of tasks.")

    def get_location(index: int) -> str:
        return f"{path}, line {get_line_number(index)}, task {index + 1}"

    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            actual = truncate_text(format_value(row), 60)
            raise InputError(f"{get_location(index)}: should be an object with an input, found {actual}.")
    if list_key:
        try:
            reject_unused_assertions(document, rows)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    if list_key and document.get("evaluators"):  # in pydantic-evals, these apply to every case
        rows = [row | {"evaluators": [*document["evaluators"], *(row.get("evaluators") or [])]} for row in rows]
    return RowTable(str(path), rows, get_location, allows_tasks=True)


def _reject_columnar_document(document: dict[str, Any], path: Path) -> None:
    """Reject an object of columns, which would otherwise be one task whose input is a whole column."""
    columns = list(document.values())
    is_indexed = all(isinstance(column, dict) and column and "".join(column).isdecimal() for column in columns)
    if is_indexed or (len(columns) > 1 and all(_is_scalar_list(column) for column in columns)):
        raise InputError(f"{path} has a value for each column, not for each row. In pandas, pass orient='records'.")


def _is_scalar_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _reject_run_settings(document: dict[str, Any], path: Path) -> None:
    for key, value in document.items():
        is_misspelled = key == "assert" or suggest_closest(key, ["assertions"], cutoff=0.8)
        fix = _FIX_BY_SETTING.get("assertions" if is_misspelled else key)
        # A serialized `EvalSet` has its fields' defaults, which request nothing.
        field = EvalSet.model_fields.get(key)
        default = field.get_default(call_default_factory=True) if field else None
        if fix and value != default:
            raise InputError(f"{path}: {key} has no effect in an eval set file. {fix}, and remove it here.")


def _find_row_line_numbers(text: str, list_key: str | None) -> list[int]:
    """Return the line on which each row starts in `text`, which is valid JSON."""
    decode_value = json.JSONDecoder().raw_decode

    def skip_separators(offset: int) -> int:
        match = _SEPARATORS.match(text, offset)
        return match.end() if match else offset

    offset = skip_separators(0)
    if list_key is None and text[offset] == "{":
        return [text.count("\n", 0, offset) + 1]
    if list_key:
        key, offset = decode_value(text, skip_separators(offset + 1))
        while key != list_key:
            _, offset = decode_value(text, skip_separators(offset))
            key, offset = decode_value(text, skip_separators(offset))
    offset = skip_separators(skip_separators(offset) + 1)
    line_numbers = []
    line_number = text.count("\n", 0, offset) + 1
    while text[offset] != "]":
        line_numbers.append(line_number)
        next_offset = skip_separators(decode_value(text, offset)[1])
        line_number += text.count("\n", offset, next_offset)
        offset = next_offset
    return line_numbers

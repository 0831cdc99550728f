"""Loads and saves an eval set, selecting the loader by format name or file suffix."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tracelens.core.task import Task
from tracelens.loaders.base import FileLoader, LoadedEvalSet, StrPath
from tracelens.loaders.columns import DEFAULT_INPUT_FIELD, ColumnOptions
from tracelens.loaders.formats import FORMATS
from tracelens.support.errors import InputError

_OTHER_WORKBOOK_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
_WRITABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".yaml", ".yml")
_FORMAT_HINT = f"Pass --eval-set-format with one of {', '.join(FORMATS)}."


def load_eval_set(
    source: StrPath,
    eval_set_format: str | None = None,
    input_field: str = DEFAULT_INPUT_FIELD,
    metadata_fields: Sequence[str] | None = None,
    expected_field: str | None = None,
) -> LoadedEvalSet:
    """Load the file or directory `source`. Raise `InputError` if it is missing, invalid or empty.

    `eval_set_format` is "json", "jsonl", "csv", "yaml", "xlsx" or "parquet", and defaults to the format of a file's
    suffix. `input_field` and `expected_field` are the columns of the input and the expected output, which by default
    are recognized by their names. `metadata_fields` limits the metadata to those columns.
    """
    path = Path(source)
    if not path.exists():
        raise InputError(f"The eval set {path} does not exist.")
    if path.is_dir() and not eval_set_format:
        raise InputError(f"Cannot determine the format of the directory {path}. {_FORMAT_HINT}")
    options = ColumnOptions(input_field, metadata_fields, expected_field)
    return _require_tasks(_create_loader(path, eval_set_format, options).load_eval_set(path), path)


def parse_eval_set(data: bytes, file_name: str, options: ColumnOptions) -> LoadedEvalSet:
    """Load the content of an uploaded file, in the format of the suffix of `file_name`."""
    path = Path(file_name)
    return _require_tasks(_create_loader(path, None, options).parse_eval_set(data, path), path)


def save_eval_set(tasks: Sequence[Task], path: Path) -> None:
    if path.suffix.lower() not in _WRITABLE_SUFFIXES:
        raise InputError(f"Cannot determine the output format of {path}. Use the suffix .json, .jsonl, .csv or .yaml.")
    _create_loader(path, None, ColumnOptions()).save(tasks, path)


def _require_tasks(eval_set: LoadedEvalSet, path: Path) -> LoadedEvalSet:
    if not eval_set.tasks:
        raise InputError(f"The eval set {path} has no tasks.")
    return eval_set


def _create_loader(path: Path, format_name: str | None, options: ColumnOptions) -> FileLoader:
    suffix = path.suffix.lower()
    format_name = format_name or next((name for name in FORMATS if suffix in FORMATS[name].suffixes), None)
    if format_name not in FORMATS:
        hint = "Save it as .xlsx or as 'CSV UTF-8'." if suffix in _OTHER_WORKBOOK_SUFFIXES else _FORMAT_HINT
        raise InputError(f"Cannot determine the format of the file {path}. {hint}")
    module = import_module(f"tracelens.loaders.{FORMATS[format_name].module_name}")
    loader: FileLoader = getattr(module, FORMATS[format_name].class_name)(*options)
    return loader

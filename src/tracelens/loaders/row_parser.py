"""Converts the rows of one file, in any format, into the fields of tasks."""

import re
import warnings
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tracelens.core.descriptions import TEXT_KEYS
from tracelens.core.expected_columns import FALLBACK_PRECEDENCE, get_column_precedence, select_expected_candidates
from tracelens.core.task import MAX_DEFAULT_NAME_LENGTH
from tracelens.loaders.columns import (
    CONVERSATION_FIELDS,
    INPUT_DATA,
    ColumnOptions,
    EvalSetWarning,
    find_expected_candidates,
    resolve_layout,
    warn_about_misspelled_columns,
)
from tracelens.loaders.misplaced_fields import (
    find_intended_field,
    is_field_value,
    reject_misspelled_fields,
    reject_nested_assertions,
    reject_unread_columns,
)
from tracelens.loaders.other_tools import Row, find_langsmith_reference, select_converters, unwrap_outputs
from tracelens.support.errors import InputError
from tracelens.support.files import read_prompt


class RowTable(NamedTuple):
    """The rows of a file, or of one sheet of a workbook."""

    name: str
    rows: list[Row]
    get_location: Callable[[int], str]
    """Returns the file and line of the row at an index. It is a function because JSON's lines are costly to find."""
    allows_tasks: bool = False
    """Whether a row with `input_data` is a serialized task, in which an unknown field is an error."""


class RowParser:
    def __init__(self, table: RowTable, options: ColumnOptions) -> None:
        self._table = table
        self._options = options
        self._has_input_rows = False
        self._rows_by_index = self._convert_rows()
        self._column_row_indexes = [
            index for index, row in self._rows_by_index.items() if not (table.allows_tasks and INPUT_DATA in row)
        ]
        columns = _list_columns(map(self._rows_by_index.__getitem__, self._column_row_indexes))
        self.layout = resolve_layout(columns, options, table.name)
        warn_about_misspelled_columns(self.layout, table.name)
        self.expected_columns = find_expected_candidates(self.layout, options)
        self._langsmith_column = None
        if self.layout.input_column != options.input_field and options.expected_field is None:
            self._langsmith_column = find_langsmith_reference(columns)
        if self._langsmith_column:
            self.expected_columns = [self._langsmith_column]
        self._intended_fields = {
            column: field_name for column in self.layout.extra_columns if (field_name := find_intended_field(column))
        }
        self._outranked_columns = self._find_outranked_columns()

    @property
    def skipped_count(self) -> int:
        return len(self._table.rows) - len(self._rows_by_index)

    @property
    def input_columns(self) -> list[str]:
        """The columns from which the rows that were parsed took their input, other than conversations."""
        return self.layout.input_columns if self._has_input_rows else []

    def parse_rows(self) -> dict[int, Row]:
        """Return the unvalidated task fields of each row, by its index."""
        fields_by_index = self._rows_by_index.copy()
        for index in self._column_row_indexes:
            try:
                fields_by_index[index] = self._parse_row(fields_by_index[index], index)
            except InputError as error:
                raise InputError(f"{self._table.get_location(index)}: {error}") from error
        return fields_by_index

    def _convert_rows(self) -> dict[int, Row]:
        rows_by_index = dict(enumerate(self._table.rows))
        columns = _list_columns(self._table.rows)
        for convert_row in select_converters(columns, is_input_named=self._options.input_field in columns):
            for index, row in list(rows_by_index.items()):
                try:
                    converted_row = convert_row(row)
                except InputError as error:
                    raise InputError(f"{self._table.get_location(index)}: {error}") from error
                if converted_row is None:
                    del rows_by_index[index]
                else:
                    rows_by_index[index] = converted_row
        return rows_by_index

    def _find_outranked_columns(self) -> list[str]:
        """Return the candidates for the expected output that share a row with one of higher precedence."""
        candidates = [column for column in self.layout.extra_columns if get_column_precedence(column) is not None]
        if self._options.expected_field or len(select_expected_candidates(candidates)) == len(candidates):
            return []
        outranked_columns: set[str] = set()
        for row in self._rows_by_index.values():
            row_candidates = {column for column in candidates if column in row}
            outranked_columns |= row_candidates.difference(select_expected_candidates(row_candidates))
        return sorted(outranked_columns)

    def _parse_row(self, row: Row, index: int) -> Row:
        fields: Row = {}
        extra_values: Row = {}
        fields_by_column = self.layout.fields_by_column
        for column, value in row.items():
            field_name = fields_by_column.get(column)
            if field_name is None or (field_name in CONVERSATION_FIELDS and not is_field_value(field_name, value)):
                extra_values[column] = value
            elif field_name in fields:
                raise InputError(f"two columns set the task's {field_name}. Rename {column!r}.")
            elif value is not None or field_name == INPUT_DATA:
                fields[field_name] = value
        if "type" in extra_values and row.get("assertions", ()) is None:
            raise InputError(
                "assertions is empty, and type is beside it. Start each assertion with '- ', and indent it."
            )
        if self._intended_fields:
            reject_misspelled_fields(extra_values, self._intended_fields)
        if extra_values and fields.get("assertions"):
            reject_unread_columns(extra_values)
        reject_nested_assertions(fields.get(INPUT_DATA), "input")
        if self._outranked_columns:
            self._prevent_fallback(extra_values)
        if "tags" in fields and isinstance(fields["tags"], str) and "[" not in fields["tags"]:
            fields["tags"] = [tag.strip() for tag in re.split("[,;]", fields["tags"]) if tag.strip()]

        if fields.get("turns") or fields.get("user"):
            input_value = fields.pop(INPUT_DATA, None)
            fields[INPUT_DATA] = {} if input_value in ("", None) else _wrap_input(input_value)
        else:
            self._set_input(fields, extra_values, row, index)
        self._set_metadata(fields, extra_values)
        return fields

    def _set_input(self, fields: Row, extra_values: Row, row: Row, index: int) -> None:
        self._has_input_rows = True
        input_value = fields[INPUT_DATA] if INPUT_DATA in fields else self._collect_variables(extra_values, row)
        if input_value in ("", None):
            message = f"{self._table.get_location(index)}: the input is empty. Delete the row if it is not a task."
            warnings.warn(message, EvalSetWarning, stacklevel=1)
        if "name" not in fields:
            fields["name"] = str(input_value)[:MAX_DEFAULT_NAME_LENGTH] if input_value else "unnamed"
        fields[INPUT_DATA] = _wrap_input(input_value)

    def _collect_variables(self, extra_values: Row, row: Row) -> Any:
        """Return the input that the variable columns form, and remove them from `extra_values` if there are several."""
        columns = self.layout.variable_columns
        if not any(column in extra_values for column in columns):
            raise self.layout.build_missing_input_error(row, self._options.input_field)
        if columns == ["user"]:
            raise InputError("write a simulated user as user: {instructions: TEXT}, or pass --input-field user.")
        if len(columns) == 1:  # it also stays in the metadata, from which a prompt can use it by name
            return extra_values[columns[0]]
        return {column: extra_values.pop(column, "") for column in columns}

    def _set_metadata(self, fields: Row, extra_values: Row) -> None:
        if self._langsmith_column and "expectation" not in fields:
            fields["expectation"] = {"expected_output": unwrap_outputs(extra_values.get(self._langsmith_column))}
        metadata = fields.get("metadata")
        if metadata is not None:
            # The gateway's dataset export has both `metadata` and `expected_output`.
            is_export = extra_values.keys() == {"expected_output"} and self._options.expected_field is None
            if is_export and "expectation" not in fields:
                fields["expectation"] = {"expected_output": extra_values.pop("expected_output")}
            extra_values = _merge_metadata(metadata, extra_values)
        if self._options.metadata_fields is not None:
            retained_names = [*self._options.metadata_fields, self._options.expected_field]
            if self.layout.input_column != self._options.input_field:
                retained_names += [*self.expected_columns, *self.layout.variable_columns]
            extra_values = {name: extra_values[name] for name in retained_names if name in extra_values}
        fields["metadata"] = extra_values

    def _prevent_fallback(self, extra_values: Row) -> None:
        """In a file with both `ground_truth` and `answer`, the second is a model's output. It must not fill a gap."""
        for column in select_expected_candidates(extra_values):
            if column not in self._outranked_columns or extra_values[column] is None:
                continue
            if get_column_precedence(column) != FALLBACK_PRECEDENCE:
                raise InputError(
                    f"the column {self.expected_columns[0]!r} is empty, so {column!r} would be the expected output. "
                    "Fill it in, or name the column with --expected-field."
                )
            extra_values[self.expected_columns[0]] = None


def inline_text_files(assertions: list[Any], directory: Path | None) -> None:
    """Replace keys such as `rubric_file` with the file's text, so that the task's hash covers it and it is portable.

    Paths are relative to `directory`. If that is None, as for an upload, such a key raises `InputError`.
    """
    for assertion in assertions:
        if not isinstance(assertion, dict):
            continue
        for key in TEXT_KEYS:
            if f"{key}_file" not in assertion:
                continue
            if directory is None or key in assertion:
                raise InputError(f"an assertion cannot have {key}_file here. Put the text in {key}, and remove it.")
            assertion[key] = _read_referenced_file(directory, str(assertion.pop(f"{key}_file")))
        if isinstance(assertion.get("graders"), list):
            inline_text_files(assertion["graders"], directory)


def _read_referenced_file(directory: Path, relative_path: str) -> str:
    """An eval set may come from anywhere and the text is sent to a model, so it cannot name files such as `.env`."""
    directory = directory.resolve()
    path = (directory / relative_path.replace("\\", "/").replace("\0", "")).resolve()
    if not path.is_relative_to(directory) or any(part.startswith(".") for part in path.relative_to(directory).parts):
        raise InputError(f"{relative_path!r} is hidden, or outside the eval set's directory. Move it beside the file.")
    return read_prompt(path)


def _list_columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _wrap_input(value: Any) -> Row:
    return value if isinstance(value, dict) else {"value": value}


def _merge_metadata(metadata: Any, extra_values: Row) -> Row:
    if not isinstance(metadata, dict):
        return {"metadata": metadata} | extra_values
    reject_nested_assertions(metadata, "metadata")
    for column, value in extra_values.items():
        if value is not None and metadata.get(column, value) != value:
            raise InputError(f"{column!r} is both a column and a key of metadata, with different values. Rename one.")
    return metadata | {column: value for column, value in extra_values.items() if column not in metadata}

"""Determines, from the column names of a file, which columns are the input, the task's fields and its metadata."""

import re
import warnings
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from tracelens.core.expected_columns import (
    find_similar_name,
    is_expected_column,
    normalize_column,
    select_expected_candidates,
)
from tracelens.core.task import Task
from tracelens.support.csv_reader import HeaderTest
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import format_list, normalize_field_name

DEFAULT_INPUT_FIELD = "input"
INPUT_DATA = "input_data"
INPUT_FIELD_HINT = "Name the input column with --input-field."
TEXT_FIELDS = frozenset({"task_id", "name", "description", "difficulty", "category"})
CONVERSATION_FIELDS = ("turns", "user")

_TASK_FIELDS = frozenset(Task.model_fields)
# These names are matched in any letter case, since no stored hash has them as fields.
_CASELESS_FIELDS = ("assertions", *CONVERSATION_FIELDS)
# The input in pydantic-evals and LangSmith, ragas, promptfoo, and chat formats.
_INPUT_ALIASES = (INPUT_DATA, "inputs", "user_input", "vars")
_COMMON_INPUT_NAMES = ("question", "query", "prompt", "messages")
_MAX_LISTED_COLUMNS = 12

# A column that could contain a reference, an earlier output or a rating is never one of the input's variables.
_OUTPUT_FIRST_TOKENS = frozenset(
    {"expected", "reference", "ground", "gold", "golden", "correct", "ideal", "actual", "predicted", "generated"}
    | {"output", "outputs", "answer", "response", "retrieved", "retrieval", "unnamed"}
)
_OUTPUT_LAST_TOKENS = frozenset(
    {"answer", "output", "response", "reply", "completion", "prediction", "generation", "result", "outcome", "target"}
    | {"label", "solution", "truth", "reference", "expected", "explanation", "rationale", "reasoning", "rubric"}
    | {"score", "grade", "rating", "verdict", "feedback", "passed", "correct", "chosen", "rejected", "pred", "gt"}
)
_BOOKKEEPING_NAMES = frozenset(
    {"id", "uuid", "index", "split", "note", "notes", "comment", "comments", "created_at", "updated_at", "modified_at"}
    | {"dataset_id", "contexts", "tools", "tools_called", "additional_metadata", "evolution_type", "episode_done"}
)


class EvalSetWarning(UserWarning):
    """The eval set is valid, but probably contains a mistake."""


class ColumnOptions(NamedTuple):
    input_field: str = DEFAULT_INPUT_FIELD
    metadata_fields: Sequence[str] | None = None
    expected_field: str | None = None


class ColumnLayout(NamedTuple):
    input_column: str | None
    variable_columns: list[str]
    """The columns that form the input together, if there is no `input_column`."""
    fields_by_column: dict[str, str]
    """The task field that a column sets. The other columns are metadata."""
    columns: list[str]

    @property
    def input_columns(self) -> list[str]:
        return [self.input_column] if self.input_column else self.variable_columns

    @property
    def extra_columns(self) -> list[str]:
        return [column for column in self.columns if column not in self.fields_by_column]

    def build_missing_input_error(self, columns: Collection[str], input_field: str) -> InputError:
        input_name = self.input_column or input_field
        names = format_list(list(columns), _MAX_LISTED_COLUMNS)
        return InputError(f"no {input_name!r} among {names}.{suggest_closest(input_name, columns)} {INPUT_FIELD_HINT}")


def resolve_layout(columns: list[str], options: ColumnOptions, source_location: str) -> ColumnLayout:
    """Return the layout of a file that has `columns`. Raise `InputError` if two of them set the same field."""
    input_column = _find_input_column(columns, options.input_field, source_location)
    # If the input column matches exactly, so must the others: `Category` is metadata in stored task hashes.
    is_exact = input_column == options.input_field
    fields_by_column = {input_column: INPUT_DATA} if input_column else {}
    for column in columns:
        name = normalize_field_name(column)
        if is_exact and name not in _CASELESS_FIELDS:
            name = column
        if column == input_column:
            continue
        if name == INPUT_DATA:
            input_name = input_column or options.input_field
            raise InputError(f"{source_location}: rename the column {column!r} to {input_name!r}. {INPUT_FIELD_HINT}")
        if name in _TASK_FIELDS:
            fields_by_column[column] = name
    variable_columns = []
    if input_column is None and options.input_field == DEFAULT_INPUT_FIELD and not _has_misspelled_input(columns):
        # A `user` or `turns` column that defines no conversation is ordinary data.
        candidates = [column for column in columns if fields_by_column.get(column) in (None, *CONVERSATION_FIELDS)]
        excluded_columns = [options.expected_field, *(options.metadata_fields or ())]
        variable_columns = [
            column for column in candidates if column not in excluded_columns and is_variable_column(column)
        ]
    # The variables are sorted so that a generated name and id do not depend on the order of the columns.
    return ColumnLayout(input_column, sorted(variable_columns), fields_by_column, columns)


def warn_about_misspelled_columns(layout: ColumnLayout, source_location: str) -> None:
    for column in layout.extra_columns:
        if column == "expectations" and "additional_metadata" in layout.columns:  # DeepEval's own field
            continue
        if hint := suggest_closest(normalize_field_name(column), _TASK_FIELDS.difference(_CASELESS_FIELDS), 0.85):
            message = f"{source_location}: the column {column!r} is not a task field, so it is stored as metadata."
            warnings.warn(message + hint, EvalSetWarning, stacklevel=1)


def get_header_tests(options: ColumnOptions) -> list[HeaderTest]:
    """Return the tests for the header of a table that lacks the input column, from the most to the least certain."""
    if options.input_field != DEFAULT_INPUT_FIELD:
        return []
    known_names = {*_INPUT_ALIASES, *_COMMON_INPUT_NAMES, *_CASELESS_FIELDS, "task_id", "scenario"}

    def has_known_column(cells: list[str]) -> bool:
        return any(
            normalize_field_name(cell) in known_names or cell == options.expected_field or is_expected_column(cell)
            for cell in cells
        )

    def has_only_identifiers(cells: list[str]) -> bool:
        names = list(filter(None, cells))
        return len(names) > 1 and all(map(str.isidentifier, names))

    return [has_known_column, has_only_identifiers]


def describe_columns(input_columns: Sequence[str], expected_columns: Sequence[str]) -> str | None:
    """Return a notice that names the columns, or None if their names leave no doubt."""
    is_obvious_input = all(
        normalize_field_name(column) in (DEFAULT_INPUT_FIELD, INPUT_DATA) for column in input_columns
    )
    if is_obvious_input and all(column in ("expected", "expected_output") for column in expected_columns):
        return None
    notice = f"the input is from {format_list(input_columns or CONVERSATION_FIELDS, _MAX_LISTED_COLUMNS)}"
    if not expected_columns:
        return f"{notice}, and no column is the expected output"
    return f"{notice}, and the expected output from {' or '.join(expected_columns)}"


def find_expected_candidates(layout: ColumnLayout, options: ColumnOptions) -> list[str]:
    return [options.expected_field] if options.expected_field else select_expected_candidates(layout.extra_columns)


def _find_input_column(columns: list[str], input_field: str, source_location: str) -> str | None:
    if input_field in columns:
        return input_field
    aliases = _INPUT_ALIASES if input_field == DEFAULT_INPUT_FIELD else ()
    for names in ([normalize_field_name(input_field)], aliases):
        matches = [column for column in columns if normalize_field_name(column) in names]
        if len(matches) > 1:
            raise InputError(
                f"{source_location}: each of {format_list(matches)} could be the input. {INPUT_FIELD_HINT}"
            )
        if matches:
            return matches[0]
    return None


def _has_misspelled_input(columns: list[str]) -> bool:
    return any(
        abs(len(column) - len(name)) <= 1 and suggest_closest(column, [name], cutoff=0.8)
        for column in columns
        for name in (DEFAULT_INPUT_FIELD, INPUT_DATA)
    )


@lru_cache(maxsize=1024)
def is_variable_column(column: str) -> bool:
    """Return whether `column` can be a prompt variable, as opposed to a reference, an output or bookkeeping."""
    name = normalize_column(column)
    if column.startswith("__") or name in _BOOKKEEPING_NAMES or is_expected_column(column) or find_similar_name(column):
        return False
    if suggest_closest(name, _TASK_FIELDS.difference(CONVERSATION_FIELDS), cutoff=0.85):
        return False
    tokens = re.findall(r"[^\W\d_]+", name) or [name]
    return tokens[0] not in _OUTPUT_FIRST_TOKENS and tokens[-1].removesuffix("s") not in _OUTPUT_LAST_TOKENS

"""Finds the columns of a task's `metadata` that hold its expected output, expected tools and retrieval context."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tracelens.support.formatting import format_list, format_value

_EXPLICIT_NAMES = (
    "expected",
    "expected_output",
    "expected_answer",
    "expected_response",
    "expected_result",
    "ground_truth",
    "ground_truths",
    "ground_truth_answer",
    "reference_answer",
    "reference_output",
    "reference_outputs",
    "reference_response",
    "correct_answer",
    "gold_answer",
    "golden_answer",
    "ideal_answer",
)
# These have other meanings too, such as a model's earlier answer or a target language, so an explicit name wins.
_GENERIC_NAMES = ("answer", "target", "ideal", "reference", "gold")
# A data set can have these beside its answer, such as a worked solution, so any other name wins.
_FALLBACK_NAMES = ("label", "correct_label", "expected_label", "solution")
_PRECEDENCE_BY_NAME = {
    name: precedence
    for precedence, names in enumerate((_EXPLICIT_NAMES, _GENERIC_NAMES, _FALLBACK_NAMES))
    for name in names
}
FALLBACK_PRECEDENCE = 2
_MODEL_OUTPUT_NAMES = ("output", "actual_output", "model_output", "response", "completion", "prediction")
# The context that a data set states comes before the one that an earlier run retrieved.
_CONTEXT_NAMES = ("context", "reference_contexts", "retrieval_context", "retrieved_contexts", "contexts")
_EXPECTED_TOOL_NAMES = ("expected_tools", "reference_tool_calls")
_ARGUMENT_KEYS = ("arguments", "args", "input_parameters", "inputParameters")
_MAX_LIST_TEXT_LENGTH = 2**20
# In a ragas file that has one of these, `answer` is the output of the model that was evaluated.
_RETRIEVAL_NAMES = ("contexts", "retrieved_contexts")
_NAMES_BY_LETTERS = {name.replace("_", ""): name for name in (*_EXPLICIT_NAMES, *_GENERIC_NAMES)}
_MIN_LENGTH_FOR_TWO_EDITS = 13
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_FIX = "Name the column of the expected output with --expected-field"


def get_column_precedence(column: str) -> int | None:
    """Return the rank of `column` as the expected output, from 0 for the highest, or None if it is no candidate."""
    return _PRECEDENCE_BY_NAME.get(normalize_column(column))


def is_expected_column(column: str) -> bool:
    return get_column_precedence(column) is not None


def is_explicit_expected_column(column: str) -> bool:
    return get_column_precedence(column) == 0


def select_expected_candidates(columns: Iterable[str]) -> list[str]:
    """Return the candidates for the expected output that have the highest precedence among `columns`."""
    precedences = {column: rank for column in columns if (rank := get_column_precedence(column)) is not None}
    if len(precedences) < 2:
        return list(precedences)
    highest_precedence = min(precedences.values())
    return [column for column, precedence in precedences.items() if precedence == highest_precedence]


def find_expected_columns(metadata: Mapping[str, Any]) -> list[str]:
    """Return the candidates for the expected output: one column for each distinct value that is not null."""
    candidates = select_expected_candidates(metadata)
    columns: list[str] = []
    for candidate in candidates:
        value = metadata[candidate]
        if value is not None and all(value != metadata[column] for column in columns):
            columns.append(candidate)
    return columns


def describe_column_error(metadata: Mapping[str, Any]) -> str | None:
    """Return why the expected output cannot be taken from `metadata` without a guess, or None if it can."""
    columns = find_expected_columns(metadata)
    if len(columns) > 1:
        return f"each of the columns {format_list(columns)} could be the expected output. {_FIX}."
    if any(is_explicit_expected_column(column) for column in metadata):
        return None
    for column in metadata:
        similar_name = find_similar_name(column)
        if similar_name and (
            not columns or _PRECEDENCE_BY_NAME[similar_name] < _PRECEDENCE_BY_NAME[normalize_column(columns[0])]
        ):
            return (
                f"the column {column!r} is not read as the expected output. Did you mean {similar_name!r}? "
                f"{_FIX}, or rename it."
            )
    has_retrieval_column = any(normalize_column(column) in _RETRIEVAL_NAMES for column in metadata)
    if columns and normalize_column(columns[0]) == "answer" and has_retrieval_column:
        return (
            f"beside retrieved contexts, the column {columns[0]!r} is usually a model's output. "
            f"{_FIX}, or remove this one."
        )
    has_model_output = any(normalize_column(column) in _MODEL_OUTPUT_NAMES for column in metadata)
    if columns and normalize_column(columns[0]) == "label" and has_model_output:
        return f"beside a model's output, the column {columns[0]!r} may be a rating of it. {_FIX}, or rename this one."
    return None


def get_retrieval_context(metadata: Mapping[str, Any]) -> list[str] | None:
    """Return the passages in a context column, as DeepEval and ragas name it, or None if there are none."""
    value = _find_value(metadata, _CONTEXT_NAMES)
    if value is None:
        return None
    return [format_value(passage) for passage in (value if isinstance(value, list) else [value])]


def get_expected_tools(metadata: Mapping[str, Any]) -> Any:
    """Return DeepEval's or ragas's expected tool calls as `{"name", "arguments"}` objects, or None.

    A value of any other form is returned unchanged, for the grader to accept or reject.
    """
    value = _find_value(metadata, _EXPECTED_TOOL_NAMES)
    return [_convert_tool_call(call) for call in value] if isinstance(value, list) else value


def parse_list_text(text: str) -> list[Any] | None:
    """Return the list that `text` is in JSON or, as pandas and ragas write it, in Python's syntax. Otherwise None."""
    if not text.startswith("[") or len(text) > _MAX_LIST_TEXT_LENGTH:
        return None
    from ast import literal_eval

    for parse in (json.loads, literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = parse(text)
            return value if isinstance(value, list) else None
    return None


def _find_value(metadata: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Return the first value that is not empty, of the columns `names`."""
    values_by_name = {normalize_column(column): value for column, value in metadata.items()}
    for name in names:
        value = values_by_name.get(name)
        if isinstance(value, str) and (items := parse_list_text(value)) is not None:
            value = items
        if value:
            return value
    return None


def _convert_tool_call(call: Any) -> Any:
    if not isinstance(call, dict) or "name" not in call:
        return call
    return {"name": call["name"], "arguments": next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})}


@lru_cache(maxsize=1024)
def normalize_column(column: str) -> str:
    """Convert `expectedOutput`, `EXPECTEDOUTPUT`, `Expected Output` or `__expected_output` to `expected_output`."""
    tokens = re.findall(r"[^\W_]+", _CAMEL_CASE_BOUNDARY.sub("_", column).lower())
    return _NAMES_BY_LETTERS.get("".join(tokens), "_".join(tokens))


@lru_cache(maxsize=1024)
def find_similar_name(column: str) -> str | None:
    """Return the known name that one typing error, or two in a long name, would turn into `column`."""
    if is_expected_column(column):
        return None
    from difflib import SequenceMatcher

    name = normalize_column(column)
    for known_name in _NAMES_BY_LETTERS.values():
        # `preference` and `idea` are words of their own.
        is_other_word = known_name in _GENERIC_NAMES and (name[:1] != known_name[0] or name in ("idea", "ideas"))
        matching_count = sum(block.size for block in SequenceMatcher(a=name, b=known_name).get_matching_blocks())
        edit_count = max(len(name), len(known_name)) - matching_count
        max_edit_count = 2 if len(known_name) >= _MIN_LENGTH_FOR_TWO_EDITS else 1
        if edit_count <= max_edit_count and not is_other_word:
            return known_name
    return None

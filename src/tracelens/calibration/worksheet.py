"""The worksheet that a reviewer fills in, as JSON or as CSV that a spreadsheet can edit."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict

from tracelens.core.record import Record
from tracelens.support.csv_reader import read_csv
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import escape_control_characters, normalize_field_name
from tracelens.support.json_reader import read_json
from tracelens.support.validation import validate_model

# Spreadsheets localize booleans, and reviewers abbreviate them.
_TRUE_PATTERN = re.compile(
    "true|t|yes|y|1|pass|passed|wahr|vrai|verdadero|vero|verdadeiro|waar|sant|prawda|истина|ja|oui"
)
_FALSE_PATTERN = re.compile("false|f|no|n|0|fail|failed|falsch|faux|falso|onwaar|falskt|fałsz|ложь|nein|non")
_NUMBER_PATTERN = re.compile(r"(?P<number>[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(?P<percent>%?)", re.IGNORECASE)
_FORMULA_PREFIX_PATTERN = re.compile(r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20]")
_FORMULA_ESCAPE = "'"
_CSV_SUFFIXES = (".csv", ".tsv", ".txt")


def _parse_score(value: Any) -> float | None:
    if type(value) is float and 0 <= value <= 1:
        return value
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    match = _NUMBER_PATTERN.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a number. Write a score from 0 to 1, or leave it blank.")
    score = float(match["number"].replace(",", "."))
    if match["percent"]:
        score /= 100
    if not 0 <= score <= 1:
        raise ValueError(f"{text} is on another scale. Scores must be from 0 to 1; rescale every row.")
    return score


def _parse_boolean(value: Any) -> bool | None:
    if type(value) is bool:
        return value
    text = "" if value is None else str(value).strip().casefold().removesuffix(".0")
    if not text:
        return None
    if _TRUE_PATTERN.fullmatch(text):
        return True
    if _FALSE_PATTERN.fullmatch(text):
        return False
    raise ValueError(f"{value!r} is neither true nor false. Write one of those, or leave it blank.")


ScoreCell = Annotated[float | None, BeforeValidator(_parse_score)]
BooleanCell = Annotated[bool | None, BeforeValidator(_parse_boolean)]


class ReviewItem(Record):
    """One row of a worksheet. The grader's columns are last, so that a reviewer can hide them."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)

    task_id: str
    trial_id: str | None = None
    task_input: str | None = None
    expected: str | None = None
    output_excerpt: str | None = None
    human_score: ScoreCell = None
    human_passed: BooleanCell = None
    notes: str | None = ""
    grader_score: ScoreCell = None
    grader_passed: BooleanCell = None


def is_csv_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in _CSV_SUFFIXES


def format_worksheet_csv(items: Sequence[ReviewItem], separator: str = ",") -> str:
    buffer = io.StringIO()
    buffer.write("\ufeff")  # without a byte order mark, Excel decodes UTF-8 as the local code page
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerow(ReviewItem.model_fields)
    for item in items:
        writer.writerow(_escape_cell(value) for _, value in item)
    return buffer.getvalue()


def read_worksheet(path: Path) -> list[ReviewItem]:
    """Return the rows of a CSV or JSON worksheet. Raise `InputError` if one is invalid."""
    if is_csv_path(path):
        csv_rows = read_csv(path, "human_score").rows
        return [parse_review_item(_unescape_row(row), f"{path}, line {line_number}") for line_number, row in csv_rows]
    rows = read_json(path)
    if not isinstance(rows, list):
        raise InputError(f"{path} is not a worksheet: expected a list of rows, as `tracelens sample` writes.")
    return [parse_review_item(row, f"{path}, row {row_number}") for row_number, row in enumerate(rows, 1)]


def parse_review_item(row: object, source_location: str) -> ReviewItem:
    """Validate `row`. An unknown column is ignored, unless it looks like a misspelling of a missing one."""
    if not isinstance(row, Mapping):
        return validate_model(ReviewItem, row, source_location)
    fields = {normalize_field_name(str(name)): value for name, value in row.items()}
    if fields.get("task_id"):
        source_location += f" (task {fields['task_id']})"
    missing_names = ReviewItem.model_fields.keys() - fields.keys()
    for unknown_name in fields.keys() - ReviewItem.model_fields.keys():
        if hint := suggest_closest(unknown_name, missing_names, cutoff=0.85):
            raise InputError(f"{source_location}: {unknown_name}: unknown field.{hint}")
    return validate_model(ReviewItem, fields, source_location)


def _escape_cell(value: object) -> object:
    """Escape control characters other than newlines, and text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = "\n".join(map(escape_control_characters, value.split("\n")))
    return _FORMULA_ESCAPE + text if _FORMULA_PREFIX_PATTERN.match(text) else text


def _unescape_row(row: Mapping[str, str]) -> dict[str, str]:
    return {name: cell.removeprefix(_FORMULA_ESCAPE) for name, cell in row.items()}

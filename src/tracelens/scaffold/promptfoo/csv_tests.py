"""Reads promptfoo's CSV and Excel tests, in which a column is a variable unless its name starts with `__`."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracelens.support.csv_reader import map_cells_to_columns, read_csv
from tracelens.support.errors import InputError

_EXPECTED_COLUMN = re.compile(r"__expected\d*")
_THRESHOLD_COLUMN = re.compile(r"__config:(__expected\d*):threshold")
_TYPE_ALIASES = {"fn": "javascript", "eval": "javascript", "grade": "llm-rubric"}
# A cell is an expected output, as `time: 12` is, unless it starts with one of these assertion types.
_TYPE_PATTERN = (
    r"equals|i?contains(?:-[a-z]+)?|regex|starts-with|is-[a-z-]+|similar(?::(?:cosine|dot|euclidean))?|latency|cost"
    r"|levenshtein|word-count|javascript|python|ruby|webhook|fn|eval|grade|[a-z]+-rubric|factuality|g-eval|pi"
    r"|model-graded-[a-z]+|(?:answer|context|conversation)-(?:relevance|faithfulness|recall)|classifier|moderation"
    r"|guardrails|perplexity(?:-score)?|rouge-n|bleu|gleu|meteor|select-best|max-score|finish-reason|tool-call-f1"
    r"|skill-used|trace-[a-z-]+|trajectory:[a-z-]+"
)
_ASSERTION_CELL = re.compile(
    rf"(?P<negation>not-)?(?P<type>{_TYPE_PATTERN})(?:\((?P<threshold>\d+(?:\.\d+)?)\))?(?::(?P<value>.*))?", re.DOTALL
)
_METADATA_PREFIX = "__metadata:"


def read_csv_tests(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location of each row, and the test that it would be in YAML."""
    for line_number, cells in read_csv(path, key_column=None).rows:
        location = f"{path.name}:{line_number}"
        yield location, _convert_row(cells, location)


def read_workbook_tests(path: Path, sheet: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """As `read_csv_tests`, for the sheet that has the name or the number `sheet`."""
    from tracelens.loaders.workbooks import read_workbook  # imports the parser

    rows_by_sheet = read_workbook(path.read_bytes(), path)
    rows_by_number = {str(number): rows for number, rows in enumerate(rows_by_sheet.values(), 1)}
    rows = (rows_by_sheet | rows_by_number).get(sheet)
    if not rows:
        raise InputError(f"{path}: the sheet {sheet!r} is absent, hidden or empty. Name another, as in {path.name}#2.")
    for row_number, cells in map_cells_to_columns(iter(rows), f"{path}, row"):
        location = f"{path.name}:{row_number}"
        yield location, _convert_row(cells, location)


def split_list(text: str) -> list[str]:
    """Return the items of a comma-separated list, in which an item may be quoted."""
    items = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def _convert_row(cells: dict[str, str], location: str) -> dict[str, Any]:
    test: dict[str, Any] = {"vars": {}, "assert": [], "options": {}, "metadata": {}}
    metric = ""
    thresholds = _read_threshold_columns(cells, location)
    for column, cell in cells.items():
        name = column.lower()
        if not name.startswith("__"):
            test["vars"][column] = cell
        elif not cell.strip():
            continue
        elif _EXPECTED_COLUMN.fullmatch(name):
            assertion = _parse_assertion(cell.strip())
            if (threshold := thresholds.get(name, thresholds.get("__expected"))) is not None:
                assertion["threshold"] = threshold
            test["assert"].append(assertion)
        elif name in ("__prefix", "__suffix"):
            test["options"][name.removeprefix("__")] = cell
        elif name == "__metric":
            metric = cell
        elif name == "__description":
            test["description"] = cell
        elif name == "__threshold":
            test["threshold"] = _parse_threshold(cell, location)
        elif name.startswith(_METADATA_PREFIX):
            key = column[len(_METADATA_PREFIX) :]
            test["metadata"][key.removesuffix("[]")] = _split_metadata(cell) if key.endswith("[]") else cell
        elif not _THRESHOLD_COLUMN.fullmatch(name):
            test[column] = cell  # reported as an unknown setting
    for assertion in test["assert"]:
        assertion["metric"] = metric
    return test


def _read_threshold_columns(cells: dict[str, str], location: str) -> dict[str, float]:
    """Return the thresholds by assertion column. That of `__expected` applies to all of them."""
    return {
        match[1]: _parse_threshold(cell, location)
        for column, cell in cells.items()
        if column.startswith("__") and (match := _THRESHOLD_COLUMN.fullmatch(column.lower())) and cell.strip()
    }


def _parse_assertion(cell: str) -> dict[str, Any]:
    match = _ASSERTION_CELL.fullmatch(cell)
    if not match:
        return {"type": "equals", "value": cell}
    assertion: dict[str, Any] = {"type": (match["negation"] or "") + _TYPE_ALIASES.get(match["type"], match["type"])}
    if match["value"] is not None:
        assertion["value"] = match["value"].strip()
    if match["threshold"]:
        assertion["threshold"] = float(match["threshold"])
    elif match["type"] == "similar":
        assertion["threshold"] = 0.8  # the default differs from YAML's
    return assertion


def _parse_threshold(cell: str, location: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise InputError(f"{location}: expected a number as the threshold, found {cell!r}.") from None


def _split_metadata(cell: str) -> list[str]:
    return [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", cell)]

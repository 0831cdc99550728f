"""Converts the rows that other evaluation tools write. A check that has no equivalent is an error, never dropped."""

import re
from collections.abc import Callable
from typing import Any

from tracelens.core.expected_columns import is_expected_column, parse_list_text
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_value, truncate_text

type Row = dict[str, Any]
type RowConverter = Callable[[Row], Row | None]
"""Returns the converted row, or None for one that its tool does not run."""

PROMPTFOO_HINT = "Convert the promptfoo config with `tracelens import promptfoo CONFIG`."

# Our judge always sees the input and the expected output.
_JUDGE_OPTIONS = frozenset({"include_input", "include_expected_output"})
# The patterns are compiled on first use, which most runs never reach.
_PROMPTFOO_CHECK_COLUMN = r"__(expected\d+|prefix|suffix|threshold|config:.*)"
# Any other text in `__expected` is compared for equality.
_PROMPTFOO_ASSERTION = (
    r"\s*(not-)?((is|contains)-(json|sql|xml|html|refusal|valid-[\w-]+)\s*(:|$)|(answer-relevance|moderation)\s*$|"
    r"(i?contains(-any|-all)?|equals|regex|starts-with|javascript|fn|eval|python|ruby|webhook|file|package|grade|"
    r"llm-rubric|g-eval|similar|levenshtein|rouge-n|bleu|gleu|meteor|latency|cost|perplexity(-score)?|classifier|"
    r"factuality|model-graded-[\w-]+|context-[\w-]+|answer-relevance|select-best|finish-reason|word-count|moderation)"
    r"(\([\d.]+\)\s*(:|$)|:))"
)


def select_converters(columns: list[str], is_input_named: bool) -> list[RowConverter]:
    """Return the converters for a file with `columns`. `is_input_named` is whether it has the `--input-field`."""
    names = set(columns)
    converters: list[RowConverter] = []
    if "assert" in names or any(column.startswith("__") for column in columns):
        converters.append(_reject_promptfoo_checks)
    if {"status", "expectedOutput"} <= names:
        converters.append(_skip_archived_item)
    if "evaluators" in names and "inputs" in names:
        converters.append(_convert_evaluators)
    if "expectations" in names:
        converters.append(_convert_expectations)
    if is_input_named:
        return converters
    if {"scenario", "expected_outcome"} <= names:
        converters.append(_convert_scenario)
    if "user_input" in names:
        converters.append(_convert_ragas_conversation)
    if names in ({"item"}, {"item", "sample"}):
        converters.append(_unwrap_item)
    return converters


def find_langsmith_reference(columns: list[str]) -> str | None:
    """Return the column that holds the reference in an export of LangSmith examples, or None for any other file."""
    # In an export of runs, `outputs` is what a model returned.
    if "inputs" not in columns or "run_type" in columns or "trace_id" in columns:
        return None
    expected_columns = list(filter(is_expected_column, columns))
    if expected_columns:
        return "reference_outputs" if expected_columns == ["reference_outputs"] else None
    return "outputs" if "outputs" in columns else None


def unwrap_outputs(outputs: Any) -> Any:
    """Return the one value of `outputs`, since LangSmith stores even a single answer in an object."""
    if isinstance(outputs, dict) and len(outputs) <= 1:
        return next(iter(outputs.values()), None)
    return outputs


def _reject_promptfoo_checks(row: Row) -> Row:
    for column, value in row.items():
        is_check = (
            (column == "assert" and isinstance(value, list) and "vars" in row)
            or re.fullmatch(_PROMPTFOO_CHECK_COLUMN, column)
            or (column == "__expected" and isinstance(value, str) and re.match(_PROMPTFOO_ASSERTION, value))
        )
        if is_check and value not in (None, "", []):
            text = truncate_text(format_value(value), 60)
            raise InputError(f"{column} is {text!r}, which only promptfoo applies. {PROMPTFOO_HINT}")
    return row


def _skip_archived_item(row: Row) -> Row | None:
    """Langfuse exports archived items, but does not run them."""
    return None if row.get("status") == "ARCHIVED" else row


def _unwrap_item(row: Row) -> Row:
    """OpenAI's Evals API has the fields in `item`, and a model's output in `sample`."""
    return row["item"] if isinstance(row.get("item"), dict) else row


def _convert_evaluators(row: Row) -> Row:
    """Replace the evaluators of a pydantic-evals case with assertions."""
    evaluators = row.pop("evaluators", None) or []
    if row.get("expected_output") is None:  # pydantic-evals skips this evaluator for such a case
        evaluators = [evaluator for evaluator in evaluators if evaluator != "EqualsExpected"]
    return _add_assertions(row, [_convert_evaluator(evaluator) for evaluator in evaluators])


def _convert_evaluator(evaluator: Any) -> Row:
    match evaluator:
        case "EqualsExpected":
            return {"type": "exact_match"}
        case {"Equals": {"value": str(value) | int(value) | float(value)} | (str(value) | int(value) | float(value))}:
            return {"type": "exact_match", "expected": value}
        case {"Contains": str(text)}:
            return {"type": "contains", "required": [text]}
        case {"Contains": {"value": str(text), **options}} if options.keys() <= {"case_sensitive", "as_strings"}:
            case_fields = {} if options.get("case_sensitive", True) else {"ignore_case": True}
            return {"type": "contains", "required": [text], **case_fields}
        case {"MaxDuration": int(seconds) | float(seconds)}:
            return {"type": "latency", "max_ms": seconds * 1000, "policy": "gate"}
        case {"LLMJudge": str(rubric)}:
            return {"type": "judge", "rubric": rubric}
        case {"LLMJudge": {"rubric": str(rubric), **options}} if options.keys() <= _JUDGE_OPTIONS:
            return {"type": "judge", "rubric": rubric}
    raise InputError(
        f"the pydantic-evals evaluator {truncate_text(format_value(evaluator), 100)} has no equivalent. "
        "Replace it with an entry in the case's `assertions`, or with a grader in the config file."
    )


def _convert_expectations(row: Row) -> Row:
    """Add a judge for each behavior that a DeepEval golden requires or prohibits."""
    expectations = row.get("expectations")
    if not isinstance(expectations, dict):
        return row
    prefixes_by_key = {"must": "must", "must_not": "must not", "mustNot": "must not"}
    rubrics = [
        f"The assistant {prefix}: {behavior}"
        for key, prefix in prefixes_by_key.items()
        if isinstance(expectations.get(key), list)
        for behavior in expectations[key]
    ]
    context = ["conversation", "tool_calls"]
    return _add_assertions(row, [{"type": "judge", "rubric": rubric, "context": context} for rubric in rubrics])


def _convert_scenario(row: Row) -> Row:
    """Convert a DeepEval conversational golden into a simulated user, and a judge of the expected outcome."""
    if recorded_turns := row.pop("turns", None):
        row["recorded_turns"] = recorded_turns
    paragraphs = [str(row[column]) for column in ("scenario", "user_description") if row.get(column)]
    row["user"] = {"instructions": "\n\n".join(paragraphs)}
    if not row.get("expected_outcome"):
        return row
    rubric = f"The conversation has this outcome: {row['expected_outcome']}"
    return _add_assertions(row, [{"type": "judge", "rubric": rubric, "context": ["conversation", "tool_calls"]}])


def _convert_ragas_conversation(row: Row) -> Row:
    """Retain the user's messages of a multi-turn sample as turns. The others are a model's earlier output."""
    messages = row.get("user_input")
    if isinstance(messages, str):
        messages = parse_list_text(messages)
    if isinstance(messages, list) and messages and all(isinstance(item, dict) and "type" in item for item in messages):
        row["turns"] = [message.get("content") for message in messages if message["type"] == "human"]
        del row["user_input"]
    return row


def _add_assertions(row: Row, assertions: list[Row]) -> Row:
    existing_assertions = row.get("assertions") or []
    if assertions and isinstance(existing_assertions, list):
        row["assertions"] = [*existing_assertions, *assertions]
    return row

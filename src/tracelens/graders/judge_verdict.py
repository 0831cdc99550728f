"""Reads a judge's verdict from its response."""

import json
import re

from pydantic import ConfigDict, Field

from tracelens.core.record import Record
from tracelens.support.json_reader import parse_strict_json
from tracelens.support.validation import validate_model

_OBJECT_START = re.compile(r'\{\s*"')
_MAX_OBJECT_STARTS = 100
# The quotes may be single, or escaped if the graded output is itself JSON.
_QUOTED_SCORE = re.compile(r"""score[\\"'\s]*[:=][\\"'\s]*(\d*\.?\d+)""", re.IGNORECASE)
_ESCAPE_OR_PUNCTUATION = re.compile(r"\\+[nrt]|[\W_]")


class JudgeVerdict(Record):
    model_config = ConfigDict(strict=True, extra="ignore")

    reason: str
    score: float = Field(ge=0, le=1)


def parse_verdict(response: str) -> JudgeVerdict:
    """Return the JSON object that ends `response`, before any closing code fence. Raise `ValueError` if it is invalid.

    An earlier object is never the verdict: it may be a draft, or a quotation of the graded output.
    """
    text = response.strip().removesuffix("```").rstrip()
    if text.startswith("<think>") and "</think>" not in text:
        raise ValueError("the response ends inside its <think> block")
    error_message = "the response does not end with a JSON object"
    start_indexes = [match.start() for match in _OBJECT_START.finditer(text)] if text.endswith("}") else []
    for start_index in reversed(start_indexes[-_MAX_OBJECT_STARTS:]):
        try:
            fields = parse_strict_json(text[start_index:])
        except ValueError as error:
            error_message = f"the verdict is not strict JSON, which has no NaN or duplicate key (parser: {error})"
            continue
        return validate_model(JudgeVerdict, fields, "the verdict")
    raise ValueError(error_message)


def is_quoted_from(response: str, graded_text: str) -> bool:
    """Return whether `response` has a verdict whose score and reason `graded_text` also contains, in any layout."""
    quoted_scores = {float(score) for score in _QUOTED_SCORE.findall(graded_text)}
    if not quoted_scores:
        return False
    try:
        verdict = parse_verdict(response)
    except ValueError:
        return False
    if verdict.score not in quoted_scores:
        return False
    normalized_text = _normalize_text(graded_text)
    reason_encodings = (verdict.reason, json.dumps(verdict.reason))
    return any(f"reason{_normalize_text(reason)}" in normalized_text for reason in reason_encodings)


def _normalize_text(text: str) -> str:
    return _ESCAPE_OR_PUNCTUATION.sub("", text).casefold()

"""Converts promptfoo's assertions to grader descriptions."""

import re
from pathlib import Path
from typing import Any

from tracelens.core.record import canonical_json
from tracelens.graders.registry import build_described_graders
from tracelens.scaffold.promptfoo.cases import Case
from tracelens.scaffold.promptfoo.csv_tests import split_list
from tracelens.scaffold.promptfoo.nunjucks import format_variable, render_value
from tracelens.scaffold.promptfoo.omissions import Omissions, UnsupportedError
from tracelens.scaffold.promptfoo.providers import convert_judge_model
from tracelens.scaffold.promptfoo.references import as_list, read_referenced_value, require_mapping
from tracelens.scaffold.promptfoo.trajectories import TOOL_CALL_TYPES, convert_tool_assertion
from tracelens.support.errors import InputError
from tracelens.support.json_reader import parse_strict_json

type Description = dict[str, Any]

_ASSERTION_KEYS = frozenset({"type", "value", "threshold", "weight", "metric", "provider", "assert", "description"})
_CONTAINS_TYPE = re.compile(r"(?P<ignore_case>i?)contains(?:-(?P<quantifier>all|any))?")
_READY_JUDGES = {"answer-relevance": "answer_relevance", "context-faithfulness": "faithfulness"}
_FACTUALITY_RUBRIC = "No statement in the output contradicts this reference answer:\n\n{}"
_RUBRICS = {
    "llm-rubric": "{}",
    "g-eval": "{}",
    "model-graded-closedqa": "{}",
    "factuality": _FACTUALITY_RUBRIC,
    "model-graded-factuality": _FACTUALITY_RUBRIC,
    "trajectory:goal-success": "The agent achieved this goal:\n\n{}",
    "context-recall": "The retrieved text supports every statement of this reference answer:\n\n{}",
    "context-relevance": "The retrieved text is relevant to the input, with little that the input does not need.{}",
}
_DEFAULT_SIMILARITY_THRESHOLD = 0.75
_DEFAULT_EMBEDDING_MODEL = "text-embedding-3-large"  # thresholds are specific to a model


class AssertionConverter:
    def __init__(self, directory: Path, judge_settings: dict[str, Any], omissions: Omissions) -> None:
        self.uses_judge = False
        self._directory = directory
        self._judge_settings = judge_settings
        self._omissions = omissions
        self._valid_descriptions: set[str] = set()

    def convert_case(self, case: Case) -> tuple[list[Description], list[Description], list[Any]]:
        """Return the descriptions from `defaultTest`, those from the test itself, and the unconverted assertions."""
        default_assertions = self._read_assertion_files(case.default_assertions)
        local_assertions = self._read_assertion_files(case.assertions)
        if case.threshold is not None and (members := default_assertions + local_assertions):
            default_assertions = []
            local_assertions = [{"type": "assert-set", "assert": members, "threshold": case.threshold}]
        unconverted: list[Any] = []
        default_descriptions = self._convert_all(default_assertions, case, unconverted)
        local_descriptions = self._convert_all(local_assertions, case, unconverted)
        _make_ids_unique(default_descriptions + local_descriptions)
        return default_descriptions, local_descriptions, unconverted

    def _read_assertion_files(self, entries: list[Any]) -> list[Any]:
        return [item for entry in entries for item in as_list(read_referenced_value(entry, self._directory))]

    def _convert_all(self, assertions: list[Any], case: Case, unconverted: list[Any]) -> list[Description]:
        descriptions = []
        for assertion in assertions:
            fields = require_mapping(assertion, f"{case.location}.assert")
            if fields.get("type") == "assert-set" and not fields.keys() & {"threshold", "weight", "metric"}:
                descriptions += self._convert_all(as_list(fields.get("assert")), case, unconverted)
                continue
            try:
                descriptions.append(self._convert(fields, case))
            except UnsupportedError as error:
                self._omissions.add(f"the assertion {fields.get('type')}: {error}", case.location)
                unconverted.append({key: value for key, value in fields.items() if key != "provider"})
        return descriptions

    def _convert(self, assertion: dict[str, Any], case: Case) -> Description:
        unknown_keys = [key for key, value in assertion.items() if key not in _ASSERTION_KEYS and value]
        unknown_keys += [key for key in ("transform", "postprocess") if case.options.get(key)]
        if unknown_keys:
            raise UnsupportedError(f"it depends on the setting {unknown_keys[0]}")
        full_type_name = str(assertion.get("type"))
        type_name = full_type_name.removeprefix("not-")
        is_negated = type_name != full_type_name
        if type_name == "assert-set":
            description = self._convert_set(assertion, case)
        elif type_name in _RUBRICS or type_name in _READY_JUDGES:
            description = self._convert_judge(type_name, assertion, case)
        elif type_name in TOOL_CALL_TYPES:
            value = self._read_value(assertion, case)
            description = convert_tool_assertion(type_name, value, assertion.get("threshold"), is_negated)
            self._validate(description)
        elif type_name in ("similar", "similar:cosine"):
            description = _convert_similarity(self._read_value(assertion, case), assertion)
        else:
            description = _convert_rule(type_name, self._read_value(assertion, case), assertion.get("threshold"))
            self._validate(description)
        if is_negated and type_name not in TOOL_CALL_TYPES:
            description = _negate(description)
        if metric := assertion.get("metric"):
            description["id"] = format_variable(render_value(metric, case.variables))
        if assertion.get("weight") == 0:
            description["policy"] = "track"
        return description

    def _read_value(self, assertion: dict[str, Any], case: Case) -> Any:
        value = assertion.get("value")
        if isinstance(value, list):
            return [render_value(read_referenced_value(item, self._directory), case.variables) for item in value]
        return render_value(read_referenced_value(value, self._directory), case.variables)

    def _convert_set(self, assertion: dict[str, Any], case: Case) -> Description:
        """Convert every member or none, because a threshold has another meaning without one of them."""
        members = []
        for member in as_list(assertion.get("assert")):
            fields = require_mapping(member, f"{case.location}.assert")
            try:
                members.append(self._convert(fields, case))
            except UnsupportedError as error:
                raise UnsupportedError(f"it shares a threshold with {fields.get('type')}, and {error}") from error
            if fields.get("weight") not in (None, 0, 1):
                members[-1]["weight"] = _require_number(fields["weight"], "weight")
        if all(member.get("policy") for member in members):
            raise UnsupportedError("it has no member that can fail")
        _make_ids_unique(members)
        description: Description = {"type": "composite", "graders": members}
        if assertion.get("threshold") is not None:
            description["min_pass_ratio"] = _require_ratio(assertion["threshold"])
        return description

    def _convert_judge(self, type_name: str, assertion: dict[str, Any], case: Case) -> Description:
        if case.options.get("rubricPrompt"):
            raise UnsupportedError("it depends on the setting rubricPrompt")
        description: Description
        if type_name in _READY_JUDGES:
            description = {"type": _READY_JUDGES[type_name]}
        else:
            value = self._read_value(assertion, case)
            if isinstance(value, dict) and value.keys() == {"goal"}:
                value = value["goal"]
            criteria = "\n".join(map(format_variable, as_list(value)))
            if not criteria.strip() and type_name != "context-relevance":
                raise UnsupportedError("it has no value")
            description = {"type": "judge", "rubric": _RUBRICS[type_name].format(criteria)}
            if type_name.startswith("context-"):
                description["context"] = ["retrieval"]
            elif type_name.startswith("trajectory:"):
                description["context"] = ["tool_calls"]
        if assertion.get("threshold"):
            description["min_score"] = _require_ratio(assertion["threshold"])
        if provider := assertion.get("provider") or case.options.get("provider"):
            with self._omissions.catch(case.location, prefix="the judge's provider: "):
                description |= convert_judge_model(provider, self._judge_settings, self._directory)
        self.uses_judge = True
        return description

    def _validate(self, description: Description) -> None:
        """Raise `UnsupportedError` if a run would reject `description`, such as for a JavaScript-only pattern."""
        serialized_description = canonical_json(description)
        if serialized_description in self._valid_descriptions:
            return
        try:
            build_described_graders(description, description["type"])
        except InputError as error:
            raise UnsupportedError(str(error).rstrip(".")) from error
        self._valid_descriptions.add(serialized_description)


def _convert_rule(type_name: str, value: Any, threshold: Any) -> Description:
    """Convert an assertion that calls no model."""
    description: Description
    if match := _CONTAINS_TYPE.fullmatch(type_name):
        is_list_in_text = match["quantifier"] and isinstance(value, str)
        texts = split_list(value) if is_list_in_text else [format_variable(item) for item in as_list(value)]
        description = {"type": "contains", "any_of" if match["quantifier"] == "any" else "required": texts}
        return description | {"ignore_case": True} if match["ignore_case"] else description
    match type_name:
        case "equals" if isinstance(value, dict | list):
            return {"type": "json_schema", "schema": {"const": value}, "parse_text": True}
        case "equals" if value is None:
            raise UnsupportedError("it has no value")
        case "equals":
            return {"type": "exact_match", "expected": format_variable(value), "trim": False}
        case "starts-with":
            return {"type": "starts_with", "prefix": format_variable(value)}
        case "regex":
            return {"type": "regex", "patterns": [re.sub(r"\(\?<(?=\w)", "(?P<", format_variable(value))]}
        case "is-json" | "contains-json":
            description = {"type": "json_schema", "parse_text" if type_name == "is-json" else "extract": True}
            return description | {"schema": _parse_schema(value)} if value else description
        case "latency":
            return {"type": "latency", "max_ms": _require_number(threshold, "threshold")}
        case "cost":
            return {"type": "cost", "max_usd": _require_number(threshold, "threshold")}
        case "word-count":
            return _convert_word_count(value)
        case "javascript" | "python" | "ruby" | "webhook":
            raise UnsupportedError("it is code. Write it as a custom grader")
    raise UnsupportedError("no built-in grader is equivalent")


def _convert_similarity(value: Any, assertion: dict[str, Any]) -> Description:
    provider = assertion.get("provider") or f"openai:embedding:{_DEFAULT_EMBEDDING_MODEL}"
    match = re.fullmatch(r"openai:embeddings?:(.+)", str(provider))
    if not match:
        raise UnsupportedError("its provider is not an OpenAI embedding model")
    texts = [format_variable(item) for item in as_list(value)]
    if not texts or not all(texts):
        raise UnsupportedError("it has no value")
    min_score = _require_ratio(assertion.get("threshold", _DEFAULT_SIMILARITY_THRESHOLD))
    expected = texts if len(texts) > 1 else texts[0]
    return {"type": "similarity", "expected": expected, "min_score": min_score, "model": match[1]}


def _convert_word_count(value: Any) -> Description:
    limits = value if isinstance(value, dict) else {"min": value, "max": value}
    min_count = str(limits.get("min", 0))
    max_count = str(limits.get("max", ""))
    if not (min_count + max_count).isdecimal():
        raise UnsupportedError("its value is neither a count nor min and max")
    return {"type": "regex", "patterns": [rf"\A\s*+(?:\S++\s*+){{{min_count},{max_count}}}\Z"]}


def _negate(description: Description) -> Description:
    """Return the opposite of `description`, with `forbidden` where that is equivalent and gives clearer feedback."""
    if description["type"] == "contains" and len(description.get("required", ())) <= 1:
        return {"forbidden" if key in ("required", "any_of") else key: value for key, value in description.items()}
    return description | {"negate": True}


def _parse_schema(value: Any) -> Any:
    try:
        return parse_strict_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UnsupportedError("its value is not a JSON Schema") from error


def _require_number(value: Any, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise UnsupportedError(f"its {key} is {value!r}, where a positive number is expected")
    return value


def _require_ratio(threshold: Any) -> float:
    if not 0 < _require_number(threshold, "threshold") <= 1:
        raise UnsupportedError(f"its threshold of {threshold} is not above 0 and at most 1")
    return float(threshold)


def _make_ids_unique(descriptions: list[Description]) -> None:
    """Number the ids that repeat, in place. Several assertions may share a metric, but not an id."""
    counts: dict[str, int] = {}
    for description in descriptions:
        name = str(description.get("id", description["type"]))
        counts[name] = counts.get(name, 0) + 1
        if counts[name] > 1:
            description["id"] = f"{name}-{counts[name]}"

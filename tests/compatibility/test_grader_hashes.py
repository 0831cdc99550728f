"""Baselines store grader hashes, so a release or a Python version that changes one makes users' gates unevaluable.

Never update an expected hash. Make a new attribute of a built-in grader private, or None by default.
"""

import json
import sys

import pytest
import yaml

from tracelens import CodeGrader
from tracelens.core import source_code
from tracelens.core.grader_identity import hash_grader
from tracelens.pipeline.factories import build_graders
from tracelens.support.imports import import_object

JUDGE = {"type": "judge", "model": "judge-1", "rubric": "Is it polite?", "base_url": "http://127.0.0.1:1/v1"}
DESCRIPTIONS = """
    - {type: exact_match, field: city, ignore_case: true}
    - {type: contains, required: [Paris], forbidden: sorry}
    - {type: regex, patterns: ["P.ris"]}
    - {type: length, max_chars: 100}
    - {type: metadata_limit, key: cost, max_value: 2}
    - {type: json_schema, schema: {required: [url], properties: {url: {type: string}}}}
    - {type: constraints, constraints: [{type: enum, field: city, values: [Paris]}]}
    - {type: latency, max_ms: 200}
    - {type: token_budget, max_tokens: 10}
    - {type: tool_calls, forbidden_tools: [rm]}
    - {type: trace_consistency, expected_tools: [search]}
    - {type: event_chain, expected_events: [{event_id: search, match_type: tool_name, tool_name: search}]}
    - {type: composite, graders: [{type: contains, required: [Paris], weight: 3}, {type: regex, patterns: [x]}]}
    - {type: starts_with, prefix: Paris}
    - {type: numeric, expected: 1, tolerance: 0.5}
    - {type: tool_calls, id: patterns, ordered: true, expected: [find, {name: refund, arguments: {url: a}}]}
    - {type: contains, id: negated, any_of: [a], ignore_case: true, negate: true, scope: conversation}
    - {type: similarity, base_url: "http://127.0.0.1:1/v1"}
    - {type: faithfulness, model: judge-1, base_url: "http://127.0.0.1:1/v1"}
    - {type: answer_relevance, model: judge-1, base_url: "http://127.0.0.1:1/v1"}
    - {type: goal_completion, model: judge-1, base_url: "http://127.0.0.1:1/v1"}
"""
EXPECTED_HASHES = {
    "exact_match": "7e151e324df67b4c",
    "contains": "50e7d70faf9ce49f",
    "regex": "27be1466b497f388",
    "length": "827f35e79431ae33",
    "metadata_limit": "926986540e263963",
    "json_schema": "7dfe44671d93165c",
    "constraints": "7fd831221249109e",
    "latency": "09bf744e5f89e70d",
    "token_budget": "2ef6863ef7bd0852",
    "tool_calls": "bf84feb43b2e7d85",
    "trace_consistency": "2035845b1d770dc6",
    "event_chain": "96a686313c26b5b8",
    "composite": "b4795d0ac0bbee80",
    "starts_with": "6b868c31ef35f7f7",
    "numeric": "83dc206c45219515",
    "patterns": "2156f05dbd152be8",
    "negated": "3f069c8fe4afb7b2",
    "similarity": "e885d18bb67579f6",
    "faithfulness": "7e56a03c030cca00",
    "answer_relevance": "b2cde9a158df8927",
    "goal_completion": "17fdd950ad330461",
    "judge": "7d14efb3d6cd21c7",
    "custom": "b61e7323459a09a6",
}
WEIGHTS = {"short": 0.5, "long": 1}


class LazyProxy:
    @property
    def __class__(self):
        raise RuntimeError("the proxy has no target yet")


class CustomGrader(CodeGrader):
    labels = frozenset({"a", "b", "é"})

    def __init__(self, threshold=0.5):
        super().__init__("custom")
        self.threshold = threshold
        self.client = LazyProxy()

    def compute_metrics(self, transcript, task):
        match transcript.final_output:
            case {"text": str(text), **rest} if not rest:
                return {f"{label!r:>4}": WEIGHTS["long" if text[9:] else "short"] for label in self.labels}
            case _:
                return {**dict.fromkeys(self.labels, 0.0)}

    def determine_pass(self, metrics, task):
        return (score := min(metrics.values())) >= self.threshold, score


def hash_reference(reference):
    [grader] = build_graders([reference])
    return hash_grader(grader)


def test_hash_grader_built_in_and_custom_graders_match_stored_hashes():
    graders = build_graders([*yaml.safe_load(DESCRIPTIONS), JUDGE, CustomGrader])
    assert {grader.grader_id: hash_grader(grader) for grader in graders} == EXPECTED_HASHES


@pytest.mark.parametrize("change", [{"model": "judge-2"}, {"rubric": "Is it text?"}, {"min_score": 0.1}], ids=str)
def test_hash_grader_judge_scoring_argument_changes_hash(change):
    assert hash_reference(JUDGE | change) != EXPECTED_HASHES["judge"]


def test_hash_grader_judge_connection_settings_keep_hash(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "test")
    settings = {"base_url": "http://127.0.0.1:2/v1", "api_key_env": "OTHER_KEY", "timeout": 5, "max_retries": 0}
    assert hash_reference(JUDGE | settings) == EXPECTED_HASHES["judge"]


def test_hash_grader_structured_output_follows_model_and_not_its_path(project):
    sys.path.insert(0, str(project.directory))
    annotations = {"original": "int", "moved": "int", "relaxed": "object"}
    for name, annotation in annotations.items():
        project.write(f"{name}.py", f"import pydantic\n\nclass Output(pydantic.BaseModel):\n    count: {annotation}\n")

    hashes = {
        name: hash_reference({"type": "structured_output", "model_path": f"{name}.Output"}) for name in annotations
    }

    assert hashes["original"] == hashes["moved"] != hashes["relaxed"]


def test_hash_grader_project_installed_in_site_packages_preserves_hash(project, monkeypatch):
    site_directory = project.directory / "site-packages"
    monkeypatch.setattr(source_code, "_get_library_prefixes", lambda: (str(site_directory),))
    project.write("site-packages/app-1.dist-info/direct_url.json", json.dumps({"url": project.directory.as_uri()}))
    project.write("site-packages/app-1.dist-info/RECORD", "app/__init__.py,,\n")
    grader_source = """
        from app import normalize
        from tracelens import ExactMatchGrader

        class Grader(ExactMatchGrader):
            def __init__(self):
                super().__init__("answer", expected=normalize("yes"))
    """
    project.write("app_grader.py", grader_source)
    sys.path.insert(0, str(project.directory))

    hashes = set()
    for directory in ("src", "site-packages"):
        project.write(f"{directory}/app/__init__.py", "def normalize(text):\n    return text.lower()\n")
        sys.path.insert(0, str(project.directory / directory))
        hashes.add(hash_grader(import_object("app_grader.Grader")()))
        del sys.modules["app"], sys.modules["app_grader"]

    assert len(hashes) == 1

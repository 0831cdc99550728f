"""A grader's hash is the same on every machine, and changes with the objects that determine its scores."""

import sys
import textwrap

import pytest

from tracelens.core.grader_identity import hash_grader
from tracelens.support.imports import import_object

TEMPLATE = """
import logging, os, re, string, typing
from pathlib import Path
import jsonschema, pydantic
from tracelens import CodeGrader

{module_source}

class Quality(CodeGrader):
    def __init__(self):
        super().__init__("quality")
        self.setting = {expression}

    def compute_metrics(self, transcript, task):
        score = 1.0
        return dict(score=score)

    def explain_failure(self, transcript, task):
        return "too short"

    def determine_pass(self, metrics, task):
        return True, 1.0
"""
SETTINGS_SOURCE = """
    class Settings(pydantic.BaseModel):
        min_score: float = 0.9
        agent_model: str = "small"

    def get_settings():
        return Settings()
"""
REGISTRY_SOURCE = """
    CHECKS = []

    def register_check(function):
        CHECKS.append(function)

    @register_check
    def check_length(text):
        return len(text) > 10
"""
RUBRIC_CLASS_SOURCE = """
    class Rubric:
        def __init__(self):
            self._load_text()

        def _load_text(self):
            self.text = Path("rubric.txt").read_text()
"""
LOADER_SOURCE = "def load(path):\n    return path.read_text()\n"


def build_source(module_source="", expression="1"):
    return TEMPLATE.format(module_source=textwrap.dedent(module_source), expression=expression)


@pytest.fixture
def hash_checkout(project, monkeypatch):
    def hash_checkout(directory_name, source, rubric="strict"):
        directory = project.write(f"{directory_name}/quality.py", source).parent
        project.write(f"{directory_name}/rubric.txt", rubric)
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)
        monkeypatch.setenv("GITHUB_RUN_ID", directory_name)
        monkeypatch.setenv("JUDGE_BASE", f"http://127.0.0.1:1/{directory_name}")
        try:
            return hash_grader(import_object("quality.Quality")())
        finally:
            del sys.modules["quality"]

    return hash_checkout


@pytest.mark.parametrize(
    ("module_source", "expression"),
    [
        ("HERE = os.path.dirname(__file__)\nGOLDEN = os.path.join(HERE, 'golden')", "GOLDEN"),
        ("HERE = Path(__file__).parent", "f'sqlite:///{HERE}/orders.db'"),
        ("", "os.path.abspath('fixtures')"),
        ("", "{os.path.abspath('fixtures'): 1}"),
        ("", "os.environ.get('GITHUB_RUN_ID')"),
        ("BASE = os.getenv('JUDGE_BASE')", "BASE"),
    ],
)
def test_hash_grader_in_second_checkout_is_unchanged(hash_checkout, module_source, expression):
    source = build_source(module_source, expression)
    assert hash_checkout("laptop", source) == hash_checkout("runner", source)


def test_hash_grader_pattern_built_from_set_is_same_in_every_process(project):
    module_source = "WORDS = {'a', 'b', 'c', 'd', 'e'}\nPATTERN = re.compile('|'.join(WORDS))"
    project.write("quality.py", build_source(module_source, "PATTERN"))
    script = "import quality, tracelens.core.grader_identity as module; print(module.hash_grader(quality.Quality()))"
    results = [project.run_command(sys.executable, "-c", script, env={"PYTHONHASHSEED": seed}) for seed in "12"]
    assert results[0].stdout == results[1].stdout


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("score = 1.0", "score: float = 1.0"),
        ("score = 1.0", "score = 1.0; print(score); logging.debug('graded')"),
        ("too short", "the answer is too short"),
        ("    def determine_pass", "    @typing.override\n    def determine_pass"),
        ('"small"', '"large"'),
    ],
)
def test_hash_grader_edit_that_affects_no_score_preserves_hash(hash_checkout, old, new):
    source = build_source(SETTINGS_SOURCE, "get_settings().min_score")
    assert old in source
    assert hash_checkout("before", source) == hash_checkout("after", source.replace(old, new))


@pytest.mark.parametrize(
    ("module_source", "expression", "old", "new"),
    [
        (SETTINGS_SOURCE, "lambda: get_settings().min_score", "0.9", "0.1"),
        ("PROMPT = string.Template('Be strict')", "PROMPT", "strict", "lax"),
        ("SCHEMA = {'type': 'string'}\nCHECK = jsonschema.Draft7Validator(SCHEMA)", "CHECK", "'string'", "'object'"),
        ("Label = typing.Literal['yes']", "pydantic.TypeAdapter(Label)", "'yes'", "'yes', 'no'"),
        ("ROUTES = ['/api/orders']", "ROUTES", "orders", "users"),
        ("WORDS = {'yes', 'no'}\nPATTERN = re.compile('|'.join(WORDS))", "PATTERN", "'yes', ", ""),
        ("LIMITS = {'url': os.getenv('JUDGE_BASE'), 'score': 0.9}", "lambda: LIMITS['score']", "0.9", "0.1"),
        (SETTINGS_SOURCE, "lambda: (get_settings().min_score, get_settings().model_dump())", "small", "large"),
        (REGISTRY_SOURCE, "lambda: CHECKS", "> 10", "> 0"),
    ],
    ids=["settings", "template", "validator", "alias", "literal_path", "set", "dict", "dumped_settings", "registry"],
)
def test_hash_grader_edited_criterion_changes_hash(hash_checkout, module_source, expression, old, new):
    source = build_source(module_source, expression)
    assert hash_checkout("before", source) != hash_checkout("after", source.replace(old, new))


@pytest.mark.parametrize(
    ("module_source", "expression"),
    [(LOADER_SOURCE, "load(Path(__file__).parent / 'rubric.txt')"), (RUBRIC_CLASS_SOURCE, "Rubric()")],
    ids=["function", "constructor_helper"],
)
def test_hash_grader_loaded_rubric_changes_hash_with_content_only(hash_checkout, module_source, expression):
    source = build_source(module_source, expression)
    assert hash_checkout("first", source) == hash_checkout("second", source) != hash_checkout("third", source, "lax")

"""The gate compares a run only with baselines that the same deciding graders produced."""

import pytest

from tracelens import (
    CodeGrader,
    CompositeGrader,
    ContainsGrader,
    GraderConfig,
    LatencyGrader,
    RegexMatchGrader,
    run_suite,
)

PROJECT_SOURCE = '''
    import functools, os, pathlib, time, uuid
    import helpers
    from tracelens import CodeGrader, GraderConfig

    MIN_LENGTH = 3
    SETTINGS = {"prompt": "be brief", "score": 1, "scale": 1}
    GRADED_OUTPUTS = []
    KEY = os.environ.get("JUDGE_API_KEY")
    ROOT = str(pathlib.Path(__file__).parent)

    def answer(input_data):
        return "hello" if SETTINGS["prompt"] else ""

    @functools.cache
    def normalize(text):
        return text.strip()

    class Base(CodeGrader):
        def determine_pass(self, metrics, task):
            return metrics["ok"] == 1, metrics["ok"] * SETTINGS["score"] / SETTINGS.get("scale", 1)

    class Quality(Base):
        """Checks the length."""

        def __init__(self):
            super().__init__("quality", GraderConfig(timeout_seconds=30))
            self.max_length = int(os.environ.get("MAX_LENGTH", 10))
            self.key = KEY
            self.run_label = str(uuid.uuid4())
            self.created = time.time()
            self.root = ROOT

        def compute_metrics(self, transcript, task):
            from lazy_helpers import is_polite

            answer = normalize(transcript.final_output)
            GRADED_OUTPUTS.append(answer)
            is_valid = MIN_LENGTH <= len(answer) <= self.max_length and helpers.is_text(answer)
            return {"ok": float(is_valid and is_polite(answer))}
'''
CONFIG = """
    run:
      eval_set: tasks.json
      adapter: code_under_test.answer
      graders:
        - code_under_test.Quality
        - {type: contains, required: [hell]}
        - {type: latency, max_ms: 60000, policy: track}
      num_runs: 2
      outputs: {results: results.json, trials: trials.json}
      baseline: {enabled: true, file: baselines.json}
"""
SOURCE = "code_under_test.py"


@pytest.fixture
def project(project):
    project.write(SOURCE, PROJECT_SOURCE)
    project.write("helpers.py", "def is_text(text):\n    return text.isalpha()\n\nAGENT_MODEL = 'small'\n")
    project.write("lazy_helpers.py", "def is_polite(text):\n    return text != 'no'\n")
    project.write("tracelens.yaml", CONFIG)
    project.write("tasks.json", [{"task_id": name, "name": name, "input_data": {}} for name in "ab"])
    project.run_eval("--no-baseline-check")
    project.save_baseline()
    return project


def get_changed_graders(project):
    return project.read_json("results.json")["gate"]["changed_graders"]


@pytest.mark.parametrize(
    ("name", "old", "new", "grader_id"),
    [
        (SOURCE, "is_valid and is_polite(answer)", "True", "quality"),
        (SOURCE, 'metrics["ok"] == 1', "True", "quality"),
        (SOURCE, "MIN_LENGTH = 3", "MIN_LENGTH = 0", "quality"),
        (SOURCE, '"scale": 1', '"scale": 2', "quality"),
        (SOURCE, "text.strip()", "text.strip().lower()", "quality"),
        ("helpers.py", "text.isalpha()", "True", "quality"),
        ("lazy_helpers.py", "text != 'no'", "True", "quality"),
        ("tracelens.yaml", "[hell]", "[h]", "contains"),
        ("tracelens.yaml", "    - code_under_test.Quality\n", "", "quality"),
        ("tracelens.yaml", "[hell]}", "[hell], policy: warn}", "contains"),
        ("tracelens.yaml", "policy: track", "policy: gate", "latency"),
    ],
    ids=[
        "method",
        "base",
        "constant",
        "key",
        "function",
        "module",
        "local_import",
        "argument",
        "removed",
        "demoted",
        "added",
    ],
)
def test_gate_changed_deciding_grader_is_unevaluable(project, name, old, new, grader_id):
    project.replace_text(name, old, new)
    project.run_eval(expected_exit_code=2)
    assert get_changed_graders(project) == [grader_id]


def test_gate_threshold_from_environment_changed_is_unevaluable(project):
    project.run_eval(env={"MAX_LENGTH": "1000"}, expected_exit_code=2)
    assert get_changed_graders(project) == ["quality"]


def test_gate_edits_that_affect_no_score_pass(project):
    project.replace_text(SOURCE, '"""Checks the length."""', "# A comment")
    project.replace_text(SOURCE, "return text.strip()", "return (\n        text\n    ).strip()")
    project.replace_text(SOURCE, "def normalize(text):", "def normalize(text: str) -> str:")
    project.replace_text(SOURCE, '"be brief"', '"be kind"')
    project.replace_text(SOURCE, '"hello" if', '"hellos" if')
    project.replace_text(SOURCE, "timeout_seconds=30", "timeout_seconds=90")
    project.replace_text("helpers.py", "small", "large")
    project.replace_text("tracelens.yaml", "60000", "50000")
    project.write("moved/graders.py", project.read_bytes(SOURCE))
    project.replace_text("tracelens.yaml", "code_under_test.Quality", "moved.graders.Quality")

    assert "PASSED" in project.run_eval(env={"JUDGE_API_KEY": "test"}).stdout


def test_merge_and_regrade_changed_grader_are_unevaluable(project):
    project.run_tracelens("regrade", "trials.json", "--config", "tracelens.yaml")
    project.run_eval("--shard", "1/1", "--save-trials", "same.json")
    project.run_tracelens("merge", "same.json", "--config", "tracelens.yaml")
    project.replace_text(SOURCE, "MIN_LENGTH = 3", "MIN_LENGTH = 0")
    project.run_eval("--shard", "1/1", "--save-trials", "changed.json")

    for command in [("regrade", "trials.json"), ("merge", "changed.json")]:
        project.run_tracelens(*command, "--config", "tracelens.yaml", expected_exit_code=2)
        assert get_changed_graders(project) == ["quality"]


def test_merge_shards_with_different_grader_state_are_rejected(project):
    project.run_eval("--shard", "1/2", "--save-trials", "1.json")
    project.run_eval("--shard", "2/2", "--save-trials", "2.json", env={"MAX_LENGTH": "1000"})
    result = project.run_tracelens("merge", "1.json", "2.json", "--config", "tracelens.yaml", expected_exit_code=2)
    assert "differing: deciding graders" in result.stderr


def test_save_and_promote_after_grader_change_require_reason(project):
    project.save_baseline("--canary", "--task-id", "a")
    project.replace_text(SOURCE, "MIN_LENGTH = 3", "MIN_LENGTH = 0")
    project.run_eval(expected_exit_code=2)

    promotion = ("baseline", "promote", "--config", "tracelens.yaml", "--force", "--reason", "agreed")
    assert "graders changed" in project.run_tracelens(*promotion, expected_exit_code=1).stdout
    assert "deciding graders" in project.save_baseline(expected_exit_code=2).stderr
    project.save_baseline("--reason", "short answers are fine")

    assert "PASSED" in project.run_eval().stdout
    assert project.read_json("baselines.json")["a"]["baseline_type"] == "canary"


def test_gate_baseline_without_identity_is_compared(project):
    baselines = project.read_json("baselines.json")
    for baseline in baselines.values():
        del baseline["graders"]
    project.write("baselines.json", baselines)
    project.replace_text(SOURCE, "MIN_LENGTH = 3", "MIN_LENGTH = 0")

    assert "PASSED" in project.run_eval().stdout


class PredicateGrader(CodeGrader):
    def __init__(self, predicate):
        super().__init__("predicate")
        self._predicate = predicate
        self.call_count = 0

    def compute_metrics(self, transcript, task):
        self.call_count += 1
        return {"ok": float(self._predicate(transcript.final_output))}

    def determine_pass(self, metrics, task):
        return metrics["ok"] == 1, metrics["ok"]


def build_graders(min_length=3, weight=1.0, max_ms=60000):
    members = [
        (ContainsGrader("contains", required=["hell"]), weight),
        (RegexMatchGrader("regex", patterns=["^h"]), 1.0),
        (LatencyGrader("latency", max_ms, config=GraderConfig(policy="track")), 1.0),
    ]
    return [PredicateGrader(lambda text: len(text) >= min_length), CompositeGrader("composite", members)]


def test_run_suite_grader_objects_are_identified_by_their_arguments(project):
    def run_graders(graders, enabled=True):
        config_path = project.directory / "tracelens.yaml"
        return run_suite(config_path, graders=graders, baseline={"enabled": enabled}).gate

    graders = build_graders()
    run_graders(graders, enabled=False)
    project.save_baseline("--reason", "other graders")

    assert run_graders(graders).status == "passed"
    assert run_graders(build_graders(max_ms=50000)).status == "passed"
    assert run_graders(build_graders(min_length=0)).changed_graders == ["predicate"]
    assert run_graders(build_graders(weight=9.0)).changed_graders == ["composite"]


def test_checkpoint_resume_with_different_grader_state_is_rejected(project):
    project.run_eval("--checkpoint", "checkpoint.jsonl")
    project.replace_text("checkpoint.jsonl", '{"finished": true}\n', "")
    result = project.run_eval("--checkpoint", "checkpoint.jsonl", env={"MAX_LENGTH": "1000"}, expected_exit_code=2)
    assert "changed: deciding graders" in result.stderr

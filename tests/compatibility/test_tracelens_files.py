"""Files written by TraceLens 0.7.0, the examples in its guide, and recorded outputs of real models."""

import asyncio
import json
import re

import pytest

from support.paths import REPOSITORY_ROOT, SHARED_DIRECTORY, requires_shared_data
from tracelens import BaselineManager, DecisionSpec, EvalSet, EvaluationRunner, Task, TrialBatch

pytestmark = requires_shared_data

REGRESSED_ENV = {"SHOP_BREAK": "order-status"}


@pytest.fixture
def shop_project(project):
    """A project of TraceLens 0.7.0, with the files that it wrote for a run in which order-status regressed."""
    project.copy_from(SHARED_DIRECTORY / "data/tracelens-project")
    return project


def test_run_unedited_project_passes_and_blocks_with_reference_results(shop_project):
    shop_project.run_eval()
    stdout = shop_project.run_eval(env=REGRESSED_ENV, expected_exit_code=1).stdout

    assert re.match(r"BLOCKED.*order-status +pass_rate 100% -> 0%.*Next: tracelens inspect", stdout, re.DOTALL)
    actual = shop_project.read_json("out/results.json")
    expected = shop_project.read_json("results.json")
    assert expected.keys() <= actual.keys()
    assert expected["gate"].keys() <= actual["gate"].keys()
    assert actual["gate"]["reasons"] == expected["gate"]["reasons"]
    for name in ("total_trials", "overall_pass_rate", "overall_mean_score", "total_input_tokens"):
        assert actual[name] == expected[name]
    measurement = actual["provenance"]["measurement"]
    del measurement["eval_set_path"], measurement["unselected_task_ids"], measurement["content_hashes"]
    for grader in measurement["graders"]:
        del grader["identity_hash"]
    for name in ("measurement", "candidate"):
        assert actual["provenance"][name] == expected["provenance"][name]


def test_trial_batch_reference_trials_file_loads(shop_project):
    assert TrialBatch.from_dict(shop_project.read_json("trials.json")).pass_rate == 0.6


def test_report_reference_results_file_renders_unchanged(shop_project):
    command = ("report", "--results", "results.json")
    json_report = shop_project.run_tracelens(*command, "--format", "json").stdout
    assert json.loads(json_report) == shop_project.read_json("results.json")
    assert "order-status" in shop_project.run_tracelens(*command).stdout


def test_baseline_save_reference_results_file_blocks_regression(shop_project):
    shop_project.run_tracelens(
        "baseline", "save", "--results", "trusted-run/results.json", "--baselines-file", "new.json"
    )
    shop_project.run_eval("--baselines-file", "new.json", env=REGRESSED_ENV, expected_exit_code=1)


def test_decision_spec_reference_file_has_reference_fingerprint(shop_project):
    spec = DecisionSpec.model_validate(shop_project.read_json("spec.json"))
    assert spec.fingerprint == shop_project.read_json("baselines.json")["order-status"]["fingerprint"]


def test_reconcile_reference_worksheet_gives_reference_statistics(shop_project):
    shop_project.run_tracelens("reconcile", "--annotations", "review.json", "--output", "actual.json")

    actual = shop_project.read_json("actual.json")
    expected = shop_project.read_json("calibration.json")
    del expected["pairs"]
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_compare_reference_trials_gives_reference_statistics(shop_project):
    shop_project.run_tracelens(
        "compare", "trusted-run/trials.json", "trials.json", "--output", "actual.json", expected_exit_code=2
    )

    actual = shop_project.read_json("actual.json")
    expected = shop_project.read_json("compare.json")
    for name in ("delta", "ci_lower", "ci_upper", "verdict"):
        assert actual[name] == expected[name]
    for name in ("min_tasks", "tasks_for_threshold", "tasks_changed", "alignment"):
        assert actual[name] == expected[name]


def test_inspect_reference_trials_uses_eval_set_unless_it_changed(shop_project):
    command = ("inspect", "trials.json", "--task-id", "order-status", "--against", "trusted-run/trials.json")
    assert "Pass --eval-set" in shop_project.run_tracelens(*command).stdout

    stdout = shop_project.run_tracelens(*command, "--eval-set", "tasks.json").stdout
    for expected_text in ("- shipped", "+ unsure", "web_search", "find_order"):
        assert expected_text in stdout

    shop_project.replace_text("tasks.json", "shipped", "canceled")
    assert "has changed since this run" in shop_project.run_tracelens(*command, "--config", "tracelens.yaml").stdout


def test_gsm8k_example_passes_same_model_and_blocks_weaker_model(project):
    project.copy_from(REPOSITORY_ROOT / "examples/gsm8k")
    eval_set = ("--eval-set", SHARED_DIRECTORY / "data/gsm8k-model-solutions.jsonl")
    project.run_eval(*eval_set, "--no-baseline-check", env={"GSM8K_MODEL": "175b_verification"})
    assert project.read_json("results/results.json")["overall_pass_rate"] == 170 / 300
    project.save_baseline()

    project.run_eval(*eval_set, env={"GSM8K_MODEL": "175b_verification"})
    project.run_eval(*eval_set, env={"GSM8K_MODEL": "175b_finetuning"}, expected_exit_code=1)

    results = project.read_json("results/results.json")
    assert results["gate"]["blocking_regressions"] == 72
    task_id = results["examples"][0]["failing"]["task_id"]
    stdout = project.run_tracelens("inspect", "results/trials.json", "--task-id", task_id).stdout
    assert re.search(r"the agent failed.*final_answer failed .*: expected.*\n +- A: .*\n +\+ A: ", stdout, re.DOTALL)


def test_ci_guide_python_examples_run_unedited(tmp_path, monkeypatch):
    async def call_agent(input_data):
        return {"answer": input_data["x"] + 1}

    guide = (SHARED_DIRECTORY / "spec/tracelens-ci-guide.txt").read_text()
    examples = re.findall(r"^from tracelens import.*?(?=^[A-Z][a-z]|^TraceLens)", guide, re.DOTALL | re.MULTILINE)
    assert len(examples) == 4
    monkeypatch.chdir(tmp_path)
    namespace = {"call_agent": call_agent, "__name__": "guide"}

    for example in examples:
        exec(example, namespace)

    runner = EvaluationRunner(namespace["CIAgentAdapter"](), [namespace["CIQualityGrader"]()])
    tasks = [Task(name="add", input_data={"x": 1}, metadata={"expected": expected}) for expected in (2, 3)]
    assert asyncio.run(runner.run(EvalSet(name="guide", tasks=tasks))).pass_rate == 0.5
    assert BaselineManager("eval/baselines.json").list_tasks() == ["math-add", "safety-critical-task"]

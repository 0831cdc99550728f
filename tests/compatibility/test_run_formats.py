"""Files written by an earlier release load without loss.

Never regenerate fixtures/formats/run-1. For a new format, add a directory.
"""

import json

import pytest

from support.paths import FIXTURES_DIRECTORY
from tracelens import BaselineManager, read_trials
from tracelens.calibration import read_worksheet


@pytest.fixture
def project(project):
    project.copy_from(FIXTURES_DIRECTORY / "formats/run-1")
    return project


def remove_added_fields(stored, loaded):
    """Return `loaded` without the fields that `stored` lacks, at any depth."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        return {key: remove_added_fields(stored[key], value) for key, value in loaded.items() if key in stored}
    if isinstance(stored, list) and isinstance(loaded, list):
        return [remove_added_fields(*items) for items in zip(stored, loaded, strict=True)]
    return loaded


def assert_fields_preserved(stored, loaded):
    assert remove_added_fields(stored, loaded) == stored


def test_stored_results_file_reports_all_fields(project):
    stdout = project.run_tracelens("report", "--results", "results.json", "--format", "json").stdout
    assert_fields_preserved(project.read_json("results.json"), json.loads(stdout))


@pytest.mark.parametrize("name", ["trials.json", "shard-1.json"])
def test_stored_trials_file_loads_all_fields(project, name):
    assert_fields_preserved(project.read_json(name), read_trials(project.directory / name).to_dict())


def test_stored_shards_merge_to_verdict(project):
    result = project.run_tracelens("merge", "shard-1.json", "shard-2.json", "--min-score", 0.9, expected_exit_code=1)
    assert "the mean score 0.667 is below the threshold" in result.stdout


def test_stored_checkpoint_resumes_and_passes_stored_baselines(project):
    checkpoint_trials = [json.loads(line) for line in project.read_text("checkpoint.jsonl").splitlines()[2:]]
    command = (
        "run --eval-set tasks.csv --adapter agent.answer --graders grader.Grader --num-runs 2"
        " --checkpoint checkpoint.jsonl --save-trials new.json"
        " --baselines-file baselines.json --baseline-check --require-baselines"
    )

    assert "PASSED" in project.run_tracelens(*command.split()).stdout

    trials = project.read_json("new.json")["trials"]
    assert len(checkpoint_trials) == 2
    assert len(trials) == 6
    assert_fields_preserved(checkpoint_trials, trials[:2])


def test_stored_baselines_file_loads_all_fields(project):
    baselines = BaselineManager(project.directory / "baselines.json").baselines
    loaded = {task_id: baseline.to_dict() for task_id, baseline in baselines.items()}
    assert_fields_preserved(project.read_json("baselines.json"), loaded)


@pytest.mark.parametrize("name", ["worksheet.json", "worksheet.csv"])
def test_stored_worksheet_loads_all_fields(project, name):
    loaded = [row.to_dict() for row in read_worksheet(project.directory / name)]
    assert_fields_preserved(project.read_json("worksheet.json"), loaded)


def test_stored_checkpoint_with_built_in_graders_resumes_and_compares(project):
    project.copy_from(FIXTURES_DIRECTORY / "formats/built-in-graders-1")
    checkpoint_trials = [json.loads(line) for line in project.read_text("checkpoint.jsonl").splitlines()[2:]]

    project.run_tracelens(
        "run", "--config", "tracelens.yaml", "--checkpoint", "checkpoint.jsonl", "--save-trials", "new.json"
    )

    trials = project.read_json("new.json")["trials"]
    assert len(checkpoint_trials) == 2
    assert len(trials) == 3
    assert_fields_preserved(checkpoint_trials, trials[:2])
    comparison = project.run_tracelens("compare", "built-in-trials.json", "new.json", "--observe")
    assert "INSUFFICIENT_EVIDENCE" in comparison.stdout
    assert "graders changed" not in comparison.output


def test_stored_checkpoint_with_changed_built_in_grader_is_rejected(project):
    project.copy_from(FIXTURES_DIRECTORY / "formats/built-in-graders-1")
    project.replace_text("tracelens.yaml", "[o]", "[e]")
    result = project.run_tracelens(
        "run", "--config", "tracelens.yaml", "--checkpoint", "checkpoint.jsonl", expected_exit_code=2
    )
    assert "(changed: graders)" in result.stderr

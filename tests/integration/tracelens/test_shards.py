"""`tracelens run --shard` and `tracelens merge`."""

import pytest

from support.project import CONFIG_ARGUMENTS, Project
from support.timings import remove_latency
from tracelens import InputError, assert_passed, read_trials, run_suite

# A result depends only on the task, so it is the same in any shard.
AGENT = """
    import os
    import helper

    def run_agent(input_data):
        if input_data["value"] == "unreachable":
            raise ConnectionError("network unreachable")
        if os.environ.get("REGRESSED") and input_data["value"] == "b":
            raise ValueError("injected agent error")
        return helper.OUTPUTS.get(input_data["value"], "ok")
"""
CONFIG = """
    run:
      eval_set: tasks.csv
      adapter: agent.run_agent
      graders: [exact_match]
      num_runs: 5
      deterministic: true
      outputs: {results: results.json, trials: trials.json}
      baseline: {file: baselines.json}
"""
TASK_IDS = ("a", "b", "c", "wrong", "unreachable")
SHARD_FILES = [f"trials-{number}-of-3.json" for number in (1, 2, 3)]
GATE_ARGUMENTS = ("--baseline-check", "--min-score", 0.2, "--max-error-rate", 0.5)
REGRESSED_ENV = {"REGRESSED": "1"}
NONDETERMINISTIC_RESULT_FIELDS = ("provenance", "examples", "generated_at")


@pytest.fixture(scope="module")
def shards_directory(tmp_path_factory):
    """A project with baselines, and the three shards of a run in which task b regressed."""
    project = Project(tmp_path_factory.mktemp("shards"))
    project.write("agent.py", AGENT)
    project.write("helper.py", "OUTPUTS = {'wrong': 'no'}")
    project.write("tracelens.yaml", CONFIG)
    project.write("tasks.csv", "task_id,input,expected\n" + "".join(f"{name},{name},ok\n" for name in TASK_IDS))
    project.run_eval("--no-baseline-check", "--num-runs", 10)
    project.save_baseline()
    project.remove("results.json")
    for number in (1, 2, 3):
        result = project.run_eval("--shard", f"{number}/3", "--adaptive", *GATE_ARGUMENTS, env=REGRESSED_ENV)
        assert "no verdict" in result.stdout
        assert "--adaptive is off" in result.stderr
    return project.directory


@pytest.fixture
def sharded_project(shards_directory, project):
    project.copy_from(shards_directory)
    return project


def run_merge(project, *arguments, expected_exit_code):
    return project.run_tracelens("merge", *arguments, *CONFIG_ARGUMENTS, expected_exit_code=expected_exit_code)


def assert_merge_rejected(project, arguments, expected_message):
    assert expected_message in run_merge(project, *arguments, expected_exit_code=2).stderr
    assert not project.exists("results.json")


def read_deterministic_outputs(project):
    results = remove_latency(project.read_json("results.json"))
    trials = read_trials(project.directory / "trials.json").trials
    return {
        "results": {name: value for name, value in results.items() if name not in NONDETERMINISTIC_RESULT_FIELDS},
        "measurement": results["provenance"]["measurement"],
        "trials": sorted((trial.task_id, trial.run_index, trial.status, trial.passed) for trial in trials),
    }


def test_merge_all_shards_equals_unsharded_run(sharded_project):
    project = sharded_project
    project.run_eval(*GATE_ARGUMENTS, env=REGRESSED_ENV, expected_exit_code=1)
    expected = read_deterministic_outputs(project)
    for name in ("agent.py", "results.json", "trials.json"):
        project.remove(name)

    run_merge(project, *reversed(SHARD_FILES), *GATE_ARGUMENTS, expected_exit_code=1)

    assert read_deterministic_outputs(project) == expected
    assert [task["task_id"] for task in expected["results"]["gate"]["tasks"] if task["blocking"]] == ["b"]
    assert sorted(len(project.read_json(name)["trials"]) for name in SHARD_FILES) == [8, 8, 9]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ([SHARD_FILES[0], SHARD_FILES[2]], "missing: 2/3"),
        ([*SHARD_FILES, "copy.json"], "Shard 1/3 is given twice"),
        ([*SHARD_FILES, "trials.json"], "is not a shard"),
    ],
)
def test_merge_missing_duplicate_or_unsharded_file_is_rejected(sharded_project, files, expected_message):
    sharded_project.write("copy.json", sharded_project.read_text(SHARD_FILES[0]))
    assert_merge_rejected(sharded_project, [*files, *GATE_ARGUMENTS], expected_message)


@pytest.mark.parametrize(
    ("corrupt_lines", "expected_message"),
    [
        pytest.param(lambda lines: lines[:1] + lines[2:], "lacks 1 trial", id="missing_trial"),
        pytest.param(lambda lines: lines[:1] + lines[2:3] + lines[2:], "duplicate or unexpected trial", id="duplicate"),
        pytest.param(lambda lines: lines[:4], "truncated after 3 trials", id="truncated"),
    ],
)
def test_merge_corrupt_shard_is_rejected_and_trials_file_preserved(sharded_project, corrupt_lines, expected_message):
    project = sharded_project
    original_trials = project.read_text("trials.json")
    lines = project.read_text(SHARD_FILES[1]).splitlines(keepends=True)
    project.write(SHARD_FILES[1], "".join(corrupt_lines(lines)))

    assert_merge_rejected(project, [*SHARD_FILES, *GATE_ARGUMENTS], expected_message)

    assert project.read_text("trials.json") == original_trials


def test_merge_shard_with_different_code_and_settings_is_rejected(sharded_project):
    sharded_project.write("helper.py", "OUTPUTS = {}")
    sharded_project.run_eval("--shard", "2/3", "--num-runs", 4, "--timeout", 9)
    assert_merge_rejected(
        sharded_project, [*SHARD_FILES, *GATE_ARGUMENTS], "differing: timeout, number of runs, the module helper"
    )


def test_merge_eval_set_changed_since_shards_is_rejected(sharded_project):
    sharded_project.replace_text("tasks.csv", "a,a,ok", "a,a,edited")
    sharded_project.write("tasks.csv", sharded_project.read_text("tasks.csv") + "new,new,ok\n")
    assert_merge_rejected(sharded_project, [*SHARD_FILES, *GATE_ARGUMENTS], "as the eval set has them: a, new")


def test_merge_omitting_gate_options_of_shards_requires_explicit_override(sharded_project):
    assert_merge_rejected(
        sharded_project, [*SHARD_FILES, "--baseline-check"], "lacks: min_score=0.2, max_error_rate=0.5."
    )
    overrides = ("--no-baseline-check", "--min-score", 0.3, "--max-error-rate", 0.5)
    run_merge(sharded_project, *SHARD_FILES, *overrides, expected_exit_code=0)


@pytest.mark.parametrize(
    "command",
    [("regrade", SHARD_FILES[0], "--graders", "exact_match"), ("compare", "trials.json", SHARD_FILES[0])],
    ids=["regrade", "compare"],
)
def test_single_shard_as_input_is_rejected(sharded_project, command):
    assert "only shard 1/3" in sharded_project.run_tracelens(*command, expected_exit_code=2).stderr


def test_run_suite_more_shards_than_trials_has_no_verdict_until_merged(project):
    tasks_path = project.write("tasks.csv", "task_id,input,expected\na,a,ok\n")
    settings = {"eval_set": tasks_path, "adapter": lambda _: "ok", "graders": ["exact_match"], "min_score": 1.0}
    for number in (1, 2):
        results = run_suite(**settings, shard=f"{number}/2", outputs={"trials": project.directory / f"{number}.json"})
        with pytest.raises(AssertionError):
            assert_passed(results)

    assert "1 task, 1 trial" in project.run_tracelens("merge", "1.json", "2.json", "--min-score", 1).stdout


@pytest.mark.parametrize(
    ("shard", "expected_message"), [("0/2", "like 2/4"), ("3/2", "like 2/4"), ("1/2", "--save-trials")]
)
def test_run_suite_invalid_shard_settings_raises(shard, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_suite(shard=shard)

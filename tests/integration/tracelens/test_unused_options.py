"""An option that would have no effect is rejected before the first agent call."""

import pytest

from tracelens import run_suite
from tracelens.support.errors import InputError


@pytest.fixture
def project(scripted_project):
    scripted_project.write_scripts({"a": "1"})
    return scripted_project


@pytest.mark.parametrize("arguments", [["--adaptive"], ["--shard", "1/2", "--output", "out.json"]])
def test_run_flag_without_effect_exits_2(project, arguments):
    assert "has no effect" in project.run_eval(*arguments, expected_exit_code=2).stderr
    assert project.read_calls() == []


@pytest.mark.parametrize("key", ["adaptive", "deterministic"])
def test_run_config_key_without_check_exits_2_unless_check_is_disabled_explicitly(project, key):
    project.replace_text("tracelens.yaml", "num_runs: 5", f"{key}: true")
    assert f"run.{key} has no effect" in project.run_eval(expected_exit_code=2).stderr
    project.run_eval("--no-baseline-check")
    project.replace_text("tracelens.yaml", "{file:", "{enabled: false, file:")
    project.run_eval()


def test_regrade_column_flag_without_eval_set_exits_2(project):
    project.run_eval()
    command = ("regrade", "trials.json", "--graders", "agent.Grader", "--input-field", "question")
    assert "no effect without --eval-set" in project.run_tracelens(*command, expected_exit_code=2).stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"deterministic": True},
        {"adaptive": True},
        {"baseline": {"file": "baselines.json"}},
        {"baseline": {"require_baselines": True}},
        {"ray_address": "auto"},
        {"progress": True},
    ],
    ids=str,
)
def test_run_suite_argument_without_effect_raises(project, settings):
    with pytest.raises(InputError, match="has no effect"):
        run_suite(project.directory / "tracelens.yaml", **settings)


def test_run_expected_field_selects_reference_column(project):
    project.write("echo.py", "def answer(input_data):\n    return 'yes'\n")
    project.write("tasks.csv", "input,label_text\nquestion,yes\n")
    command = "run --eval-set tasks.csv --adapter echo.answer --graders exact_match --min-score 1"
    assert "PASSED" in project.run_tracelens(*command.split(), "--expected-field", "label_text").stdout


def test_gated_commands_with_only_advisory_graders_exit_2(project):
    project.run_eval()
    project.clear_calls()
    project.replace_text("tracelens.yaml", "[agent.Grader]", "[{type: latency, max_ms: 1000, policy: track}]")
    for command in [("run",), ("run", "--shard", "1/2"), ("regrade", "trials.json")]:
        result = project.run_tracelens(*command, "--config", "tracelens.yaml", "--min-score", 0.5, expected_exit_code=2)
        assert "every grader is advisory" in result.stderr
    assert project.read_calls() == []

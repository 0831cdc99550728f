"""Every command that a summary suggests works when it is pasted."""

import re
import shlex

import pytest

from support.scripted_agent import build_scripts

PATH_FLAGS = ("--eval-set", "tasks.json", "--adapter", "agent.Agent", "--graders", "agent.Grader", "--num-runs", 5)


def run_hints(project, stdout):
    """Run each command in the hints of `stdout`. Check that none is rejected, and return the commands."""
    commands = []
    for line in stdout.rsplit("\n\n", 1)[1].splitlines():
        for command in re.findall(r"(?:: |; )tracelens (.*?)(?=; tracelens |$)", line):
            result = project.run_tracelens(*shlex.split(command), expected_exit_code=None)
            if command.startswith(("inspect", "baseline")):
                assert result.exit_code == 0, result.stderr
                assert "Showing 0" not in result.stdout
            else:
                assert result.stdout, result.stderr
            commands.append(command)
    return commands


@pytest.mark.parametrize("script", ["x", "i", "g", "xi"])
def test_hints_no_graded_trial_suggest_inspect_instead_of_save(scripted_project, script):
    scripted_project.write_scripts({"a": script})

    commands = run_hints(scripted_project, scripted_project.run_eval().stdout)

    assert {command.split()[0] for command in commands} == {"inspect"}


@pytest.mark.parametrize(
    ("regressed_scripts", "arguments", "expected_suffix"),
    [
        ({"t0": "0"}, (), "--task-id t0"),
        ({"t0": "0"}, ("--output=other.json",), "--task-id t0"),
        (build_scripts(9, "0"), (), "--reason TEXT"),
    ],
)
def test_hints_blocked_run_save_command_unblocks(scripted_project, regressed_scripts, arguments, expected_suffix):
    project = scripted_project
    project.create_baseline(build_scripts(12, "1"))
    project.write_scripts(build_scripts(12, "1") | regressed_scripts)

    commands = run_hints(project, project.run_eval("--baseline-check", *arguments, expected_exit_code=1).stdout)

    assert commands[-1].endswith(expected_suffix)
    project.run_eval("--baseline-check")


def test_hints_early_stop_rerun_all_rounds_before_save(scripted_project):
    project = scripted_project
    project.create_baseline(build_scripts(30, "1"), run_count=10)
    run = project.run_gate(build_scripts(30, "1") | {"t0": "0"}, "--adaptive", expected_exit_code=1)

    _, rerun_command, save_command = run_hints(project, run.stdout)

    assert rerun_command.endswith("--no-adaptive")
    assert save_command.endswith("--task-id t0")


def test_hints_early_stop_with_many_unconfirmed_tasks_save_command_unblocks(scripted_project):
    project = scripted_project
    project.create_baseline(build_scripts(40, "1") | build_scripts(28, "1111111110"), run_count=10)
    run = project.run_gate(build_scripts(40, "0") | {"t0": "10"}, "--adaptive", expected_exit_code=1)

    run_hints(project, run.stdout)

    project.run_eval("--baseline-check")


@pytest.mark.parametrize("task_id", ["-a", "a b's", "a\nb"])
def test_hints_task_id_with_special_characters_are_accepted(scripted_project, task_id):
    scripted_project.create_baseline({task_id: "1"})
    run = scripted_project.run_gate({task_id: "0"}, expected_exit_code=1)
    assert len(run_hints(scripted_project, run.stdout)) == 2


def test_hints_blocked_run_of_crashes_suggest_no_save(scripted_project):
    scripted_project.create_baseline({"a": "1"})
    run = scripted_project.run_gate({"a": "x"}, "--deterministic", expected_exit_code=1)
    assert run_hints(scripted_project, run.stdout) == ["inspect trials.json --task-id a"]


def test_hints_blocked_canary_suggest_no_save(scripted_project):
    scripted_project.create_baseline({"a": "1"})
    scripted_project.save_baseline("--canary")
    run = scripted_project.run_gate({"a": "10"}, expected_exit_code=1)
    assert run_hints(scripted_project, run.stdout) == ["inspect trials.json --task-id a"]


def test_hints_ungated_run_below_stored_baselines_save_command_has_reason(scripted_project):
    scripted_project.create_baseline({"a": "1"})
    scripted_project.write_scripts({"a": "0"})
    [command] = run_hints(scripted_project, scripted_project.run_eval().stdout)
    assert command.endswith("--reason TEXT")


def test_hints_changed_grader_save_command_makes_gate_evaluable(scripted_project):
    project = scripted_project
    project.create_baseline({"a": "1"})
    project.replace_text("agent.py", ">= 0.5", ">= 0.25")

    run_hints(project, project.run_eval("--baseline-check", expected_exit_code=2).stdout)

    project.run_eval("--baseline-check")


def test_hints_many_new_tasks_save_command_preserves_other_baselines(scripted_project):
    project = scripted_project
    project.create_baseline({"old": "1"})
    run = project.run_gate({"old": "1"} | build_scripts(10, "1"))

    [command] = run_hints(project, run.stdout)

    assert command.endswith(f"--task-id {' '.join(build_scripts(10, '1'))}")


def test_hints_run_without_outputs_rerun_with_them(scripted_project):
    project = scripted_project
    project.create_baseline({"a": "1"})
    project.write_scripts({"a": "0"})
    project.remove("results.json")
    project.remove("trials.json")
    gate_flags = ("--baseline-check", "--baselines-file", "baselines.json")

    commands = run_hints(project, project.run_tracelens("run", *PATH_FLAGS, *gate_flags, expected_exit_code=1).stdout)

    assert [command.split()[0] for command in commands] == ["run", "inspect", "run", "baseline"]


@pytest.mark.parametrize(("arguments", "expected_exit_code"), [((), 1), (("--adaptive",), 1), (("--num-runs", 1), 2)])
def test_hints_regrade_suggest_only_its_own_options(scripted_project, arguments, expected_exit_code):
    project = scripted_project
    project.create_baseline(build_scripts(30, "1"), run_count=10)
    project.run_gate(build_scripts(30, "1") | {"t0": "0"}, *arguments, expected_exit_code=expected_exit_code)

    command = ("regrade", "trials.json", "--config", "tracelens.yaml", "--baseline-check")
    stdout = project.run_tracelens(*command, expected_exit_code=expected_exit_code).stdout

    assert run_hints(project, stdout) or "run the agent again with --num-runs" in stdout


def test_hints_too_few_runs_with_checkpoint_rerun_gives_verdict(scripted_project):
    project = scripted_project
    project.create_baseline({"a": "1"})
    run = project.run_gate({"a": "0"}, "--num-runs", 1, "--checkpoint", "checkpoint.jsonl", expected_exit_code=2)

    run_hints(project, run.stdout)

    assert project.read_json("results.json")["gate"]["status"] == "blocked"


def test_hints_missing_task_suggest_no_empty_inspect(scripted_project):
    scripted_project.create_baseline({"a": "1", "b": "1"})
    run = scripted_project.run_gate({"a": "1"}, expected_exit_code=2)
    assert run_hints(scripted_project, run.stdout) == []
    assert "tracelens baseline prune" in run.stdout


@pytest.mark.parametrize(("max_task_count", "has_reason"), [(2, True), (1, False)])
def test_hints_ungated_regression_suggest_reason_unless_suite_is_large(
    scripted_project, monkeypatch, max_task_count, has_reason
):
    monkeypatch.setattr("tracelens.cli.hints._MAX_PRECHECKED_TASKS", max_task_count)
    project = scripted_project
    project.create_baseline({"a": "1", "b": "1"})
    project.write_scripts({"a": "0", "b": "1"})

    ungated_run = project.run_tracelens("run", *PATH_FLAGS, "--output", "results.json")

    assert ("--reason" in ungated_run.stdout) == has_reason
    save_flags = ("--results", "results.json", "--baselines-file", "baselines.json")
    assert "--reason" in project.run_tracelens("baseline", "save", *save_flags, expected_exit_code=None).stderr

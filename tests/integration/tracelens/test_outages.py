"""`tracelens run` distinguishes an outage that raises unclassified errors from an agent that crashes."""

import pytest

from support.scripted_agent import build_scripts

STABLE_SCRIPTS = build_scripts(10, "1")


@pytest.fixture
def project(scripted_project):
    scripted_project.create_baseline(STABLE_SCRIPTS, run_count=10)
    return scripted_project


@pytest.mark.parametrize("flags", [(), ("--deterministic",)])
@pytest.mark.parametrize("script", ["1xxxx", "xxxx1"])
def test_gate_outage_over_four_rounds_is_inconclusive(project, script, flags):
    gate = project.run_gate(build_scripts(10, script), *flags, expected_exit_code=2).gate

    assert "40 consecutive trials" in gate["reasons"][0]
    assert gate["blocking_regressions"] == 0
    assert not any(change["blocking"] for change in gate["suite"])


def test_adaptive_outage_until_after_interim_analysis_is_inconclusive(project):
    project.run_gate(build_scripts(10, "xxxx1"), "--adaptive", expected_exit_code=2)


def test_regrade_stored_trials_with_outage_gives_same_verdict(project):
    gate = project.run_gate(build_scripts(10, "1xxxx"), expected_exit_code=2).gate

    project.run_tracelens(
        "regrade", "trials.json", "--config", "tracelens.yaml", "--baseline-check", expected_exit_code=2
    )

    assert project.read_json("results.json")["gate"]["reasons"] == gate["reasons"]


@pytest.mark.parametrize("sampling_flag", ["--adaptive", "--no-adaptive"])
@pytest.mark.parametrize(
    "scripts",
    [
        build_scripts(10, "x"),
        STABLE_SCRIPTS | build_scripts(6, "x"),
        {f"t{index}": ("x1x11", "1x1x1", "x11x1")[index % 3] for index in range(10)},
    ],
    ids=["every_call", "adjacent_tasks", "40_percent_of_calls"],
)
def test_gate_agent_that_crashes_blocks(project, scripts, sampling_flag):
    project.run_gate(scripts, sampling_flag, expected_exit_code=1)


def test_gate_outage_and_broken_task_blocks(project):
    project.run_gate(build_scripts(10, "1x111") | {"t9": "0"}, expected_exit_code=1)


def test_adaptive_failed_task_is_repeated_only_after_another_task_passes(project):
    project.run_gate(STABLE_SCRIPTS | {"t9": "0"}, "--adaptive", "--max-concurrency", 1, expected_exit_code=1)

    calls = "".join("0" if task_id == "t9" else "1" for task_id in project.read_calls())
    assert calls.count("0") == 5
    assert "00" not in calls


def test_gate_resumed_run_finds_outage_in_checkpointed_trials(project):
    scripts = build_scripts(10, "1xxxx") | {"t9": "1xxxi"}  # the infrastructure error leaves the checkpoint open
    project.run_gate(scripts, "--checkpoint", "checkpoint.jsonl", expected_exit_code=2)

    gate = project.run_gate(scripts, "--checkpoint", "checkpoint.jsonl", expected_exit_code=2).gate

    assert project.read_calls() == ["t9"]
    assert "39 consecutive trials" in gate["reasons"][0]


def test_adaptive_excluded_trial_at_end_of_round_is_replaced_after_control_trial(project):
    project.run_gate(STABLE_SCRIPTS | {"t9": "i1111"}, "--adaptive", "--max-concurrency", 1)
    assert project.read_calls()[9:12] == ["t9", "t0", "t9"]

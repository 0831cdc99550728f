"""Small regressions cannot add up over saves."""

import shlex

import pytest

from support.scripted_agent import SCRIPTED_AGENT, SCRIPTED_CONFIG
from tracelens import BaselineManager, TaskBaseline

TASK_COUNT = 6


def build_level_scripts(score):
    """Return scripts whose scores vary slightly around `score`."""
    return {f"t{index}": [score - 0.002, score, score + 0.002 + index / 10_000] for index in range(TASK_COUNT)}


def merge_change(project, score):
    project.run_gate(build_level_scripts(score))
    return project.save_baseline()


def read_reference_scores(project):
    baselines = project.read_json("baselines.json")
    levels = {task_id: baseline.get("reference", {}).get("mean_score") for task_id, baseline in baselines.items()}
    return {task_id: round(level["baseline_value"], 2) for task_id, level in levels.items() if level}


@pytest.fixture
def project(scripted_project):
    """The reference level is 0.80, and the baselines are 3% lower."""
    scripted_project.create_baseline(build_level_scripts(0.8))
    merge_change(scripted_project, 0.776)
    return scripted_project


@pytest.mark.parametrize("mode", ["--no-adaptive", "--adaptive"])
def test_drift_blocks_and_prints_the_command_that_accepts_it(project, mode):
    run = project.run_gate(build_level_scripts(0.752), mode, expected_exit_code=1)
    (reason,) = run.gate["reasons"]
    assert "mean score has drifted to 0.752 from its reference level of 0.800, saved on 20" in reason
    assert not run.blocking_task_ids
    (change,) = run.gate["drift"]
    assert change["delta_interval"][0] < change["delta"] < change["delta_interval"][1] < 0
    assert "baseline save --config tracelens.yaml --reason TEXT" in run.stdout
    assert "--reason TEXT" in project.save_baseline(expected_exit_code=2).stderr

    project.run_tracelens(*shlex.split(reason.split("`")[1])[1:])
    assert read_reference_scores(project) == {}
    assert project.run_gate(build_level_scripts(0.752), mode).gate["drift"] == []


def test_save_drifted_run_without_verdict_requires_reason(project):
    project.write_scripts(build_level_scripts(0.752))
    project.run_eval()
    assert "worse than the reference level" in project.save_baseline(expected_exit_code=2).stderr


def test_save_after_suite_regression_names_suite_and_no_task(project):
    project.write_scripts(build_level_scripts(0.6))
    project.run_eval()
    assert "the suite's mean score fell from 0.776 to 0.600" in project.save_baseline(expected_exit_code=2).stderr


def test_save_with_task_id_moves_only_those_reference_levels(project):
    project.save_baseline("--task-id", "t0", "t1")
    assert read_reference_scores(project) == dict.fromkeys(["t2", "t3", "t4", "t5"], 0.8)


def test_save_confirmed_improvement_raises_reference_level(project):
    assert "new reference level" not in merge_change(project, 0.81).stdout
    assert "new reference level" in merge_change(project, 0.95).stdout
    merge_change(project, 0.92)
    assert set(read_reference_scores(project).values()) == {0.95}


def test_save_added_and_edited_tasks_start_at_their_own_level(project):
    project.write_scripts(build_level_scripts(0.776) | {"new": [0.6]})
    tasks = project.read_json("tasks.json")
    project.write("tasks.json", [tasks[0] | {"name": "edited"}, tasks[1] | {"tags": ["relabeled"]}, *tasks[2:]])
    project.run_eval()
    project.save_baseline()
    assert sorted(read_reference_scores(project)) == ["t1", "t2", "t3", "t4", "t5"]


def test_drift_of_selected_tasks_blocks(project):
    project.run_gate(build_level_scripts(0.752), "--task-id", "t0", "t1", expected_exit_code=1)


def test_drift_of_deterministic_agent_blocks_with_one_run(project):
    run = project.run_gate(build_level_scripts(0.752), "--deterministic", "--num-runs", 1, expected_exit_code=1)
    assert "drifted" in run.gate["reasons"][0]


def test_save_canary_removes_reference_level(project):
    project.save_baseline("--canary", "--task-id", "t0")
    assert "reference" not in project.read_json("baselines.json")["t0"]


def test_manager_moves_reference_level_only_for_an_explicit_decision(project):
    manager = BaselineManager(project.directory / "baselines.json")
    manager.update_baseline("t0", {"mean_score": 0.5})
    manager.create_capability_baseline("t1", {"mean_score": 0.5})
    assert manager.try_promote("t2", {"mean_score": 0.9}, {"mean_score": 0.01}, sample_size=30)[0]
    manager.update_baseline("t3", {"mean_score": 0.5}, reason="intended")
    manager.force_promote("t4", {"mean_score": 0.5})
    manager.set_baseline(TaskBaseline(task_id="t5", update_reason="intended"))
    manager.save()
    assert read_reference_scores(project) == dict.fromkeys(["t0", "t1", "t2"], 0.8)


def test_history_has_each_save_with_its_reason_and_reference(scripted_project):
    project = scripted_project
    scripts = {f"t{index}": "1111111111" for index in range(4)} | {"flaky": "10"}
    project.create_baseline(scripts, run_count=10)
    for flaky_script, arguments in (("1010101000", ()), ("1000100000", ("--reason", "cheaper model"))):
        project.run_gate(scripts | {"flaky": flaky_script}, "--num-runs", 10)
        project.save_baseline(*arguments)

    history = project.run_gate(scripts).gate["history"]
    rows = [(point["pass_rate"], point["reference_pass_rate"], point["reason"]) for point in history]
    assert rows == [(0.9, 0.9, None), (0.88, 0.9, None), (0.84, 0.84, "cheaper model")]
    assert {point["task_count"] for point in history} == {5}


class TestLimitedMetric:
    def run_agent(self, project, token_count, *arguments, expected_exit_code=0):
        """Run an agent whose token counts vary around `token_count`, or that reports none if it is 0."""
        step = (
            "transcript.add_step(TranscriptStep(step_type='llm_call', "
            f"tokens_in={token_count} + self.call_counts[task.task_id], tokens_out=0))"
        )
        agent = SCRIPTED_AGENT.replace("import AgentAdapter", "import TranscriptStep, AgentAdapter")
        project.write_scripts(build_level_scripts(0.8))
        if token_count:
            project.write("agent.py", agent.replace("return transcript", f"{step}; return transcript"))
        project.write("tracelens.yaml", SCRIPTED_CONFIG.replace("{file:", "{max_increase: {tokens: 0.25}, file:"))
        return project.run_eval(*arguments, expected_exit_code=expected_exit_code)

    @pytest.fixture
    def project(self, scripted_project):
        self.run_agent(scripted_project, 1000, "--no-baseline-check", "--num-runs", 8)
        scripted_project.save_baseline()
        return scripted_project

    @pytest.mark.parametrize("mode", ["--no-adaptive", "--adaptive"])
    def test_rises_within_the_limit_cannot_add_up(self, project, mode):
        self.run_agent(project, 1200, "--baseline-check")
        project.save_baseline()
        self.run_agent(project, 1400, "--baseline-check", mode, expected_exit_code=1)
        (reason,) = project.read_json("results.json")["gate"]["reasons"]
        assert "tokens has drifted to 1,403 from its reference level of 1,004" in reason

    def test_confirmed_saving_lowers_reference_level(self, project):
        self.run_agent(project, 500, "--baseline-check")
        assert "improvement in tokens" in project.save_baseline().stdout

    def test_save_rise_past_limit_requires_reason(self, project):
        self.run_agent(project, 1300, "--no-baseline-check")
        assert "tokens is more than 25% above" in project.save_baseline(expected_exit_code=2).stderr
        assert (
            "Only --force"
            in project.run_tracelens("baseline", "promote", "--config", "tracelens.yaml", expected_exit_code=1).stdout
        )

    def test_save_without_the_metric_requires_reason_and_warns(self, project):
        self.run_agent(project, 0, "--no-baseline-check")
        assert "the run has no value of it" in project.save_baseline(expected_exit_code=2).stderr
        assert "the run has no tokens" in project.save_baseline("--reason", "not instrumented").stderr
        assert "tokens" not in project.read_json("baselines.json")["t0"]["metrics"]

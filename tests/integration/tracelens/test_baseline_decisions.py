"""A baseline gets worse only by an explicit, recorded decision."""

import pytest

from support.scripted_agent import build_scripts

GOOD_SCRIPTS = build_scripts(4, "1")
REGRESSED_SCRIPTS = GOOD_SCRIPTS | {"t0": "0"}


@pytest.fixture
def project(scripted_project):
    scripted_project.create_baseline(GOOD_SCRIPTS, run_count=10)
    return scripted_project


def assert_save_rejected(project, *arguments):
    stored_content = project.read_bytes("baselines.json")
    result = project.save_baseline(*arguments, expected_exit_code=2)
    assert project.read_bytes("baselines.json") == stored_content
    return result.stderr


def test_save_blocked_run_requires_reason_and_lists_it(project):
    project.run_gate(REGRESSED_SCRIPTS, expected_exit_code=1)
    assert "--reason TEXT" in assert_save_rejected(project)
    assert "--reason is empty" in assert_save_rejected(project, "--reason", " ")

    project.save_baseline("--reason", "t0 is obsolete")
    assert "t0 is obsolete" in project.run_tracelens("baseline", "list", "--config", "tracelens.yaml").stdout

    project.run_gate(GOOD_SCRIPTS)
    project.save_baseline()
    baseline = project.read_json("baselines.json")["t0"]
    assert baseline["update_reason"] is None
    assert baseline["previous_versions"][-1]["update_reason"] == "t0 is obsolete"


def test_save_blocked_run_with_task_id_records_decision(project):
    project.run_gate(REGRESSED_SCRIPTS, expected_exit_code=1)
    project.save_baseline("--task-id", "t0")
    assert project.read_json("baselines.json")["t0"]["update_reason"] == "accepted with --task-id"


@pytest.mark.parametrize("run_count", [1, 10], ids=["unevaluable", "blocked"])
def test_save_regressed_run_without_verdict_is_rejected(project, run_count):
    project.write_scripts(REGRESSED_SCRIPTS)
    project.run_eval("--no-baseline-check", "--num-runs", run_count)
    assert "t0 dropped" in assert_save_rejected(project)


@pytest.mark.parametrize(("scripts", "exit_code"), [(GOOD_SCRIPTS, 0), (REGRESSED_SCRIPTS, 2)])
def test_save_edited_tasks_requires_reason_only_if_they_dropped(project, scripts, exit_code):
    project.write_scripts(scripts)
    project.write("tasks.json", [task | {"description": "new"} for task in project.read_json("tasks.json")])
    project.run_eval("--baseline-check", expected_exit_code=2)
    project.save_baseline(expected_exit_code=exit_code)


def test_save_run_below_min_score_is_rejected(project):
    project.write_scripts(GOOD_SCRIPTS | {"new": "0"})
    project.run_eval("--baseline-check", "--require-baselines", "--min-score", 0.9, expected_exit_code=1)
    assert "the run was blocked" in assert_save_rejected(project)


def test_save_run_blocked_only_by_required_baselines_succeeds(project):
    scripts = GOOD_SCRIPTS | {"new": "1", "t0": "1111111110"}
    project.run_gate(scripts, "--require-baselines", "--num-runs", 10, expected_exit_code=1)
    project.save_baseline()
    assert project.read_json("baselines.json")["new"]["update_reason"] is None


def test_save_canary_floor_below_stored_pass_rate_requires_reason(project):
    assert "--floor 0.1 is below" in assert_save_rejected(project, "--canary", "--floor", 0.1)
    project.save_baseline("--canary")
    assert "--floor 0.1 is below" in assert_save_rejected(project, "--canary", "--floor", 0.1)
    project.save_baseline("--canary", "--floor", 0.1, "--reason", "flaky")


@pytest.mark.parametrize(("script", "error"), [("x", "scripted agent error"), ("i", "network unreachable")])
def test_save_and_promote_run_without_graded_trial_show_crash(project, script, error):
    project.write_scripts(build_scripts(4, script))
    project.run_eval()

    assert error in assert_save_rejected(project, "--reason", "agreed")
    promotion = ("baseline", "promote", "--config", "tracelens.yaml", "--force", "--reason", "agreed")
    assert error in project.run_tracelens(*promotion, expected_exit_code=2).stderr
    project.remove("baselines.json")
    assert error in project.save_baseline(expected_exit_code=2).stderr
    assert not project.exists("baselines.json")


def test_save_first_baselines_with_crashes_and_graded_failures_succeeds(project):
    project.remove("baselines.json")
    assert "Saved 2 baselines" in project.create_baseline({"a": "x", "b": "x01"}).stdout


def test_save_over_older_baseline_with_advisory_scores_needs_no_reason(project):
    baselines = project.read_json("baselines.json")
    for baseline in baselines.values():
        del baseline["graders"]
        baseline["metrics"]["mean_score"] |= {"baseline_value": 0.75, "rounds": [0.75] * 10}
    project.write("baselines.json", baselines)
    project.write_scripts(build_scripts(4, "h"))
    project.replace_text("tracelens.yaml", "agent.Grader", "agent.Grader, {type: latency, max_ms: 900, policy: track}")
    project.run_eval("--num-runs", 10)

    project.save_baseline()

    assert project.read_json("baselines.json")["t0"]["metrics"]["mean_score"]["baseline_value"] == 0.5


def test_save_passing_run_with_lower_suite_mean_requires_reason(scripted_project):
    flaky_scripts = {f"t{index}": "1" * (index % 10) + "0" + "1" * (9 - index % 10) for index in range(20)}
    scripted_project.create_baseline(flaky_scripts, run_count=10)
    one_round = build_scripts(20, "1") | {"t0": "0", "t1": "0", "t2": "0", "t3": "0"}
    scripted_project.run_gate(one_round, "--num-runs", 1)

    assert "--reason TEXT" in assert_save_rejected(scripted_project)

    scripted_project.run_gate(one_round | {"t2": "1", "t3": "1"}, "--num-runs", 1)
    scripted_project.save_baseline()

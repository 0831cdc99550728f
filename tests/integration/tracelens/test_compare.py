"""`tracelens compare`: the paired difference between two saved runs."""

import pytest

COMPARE_COMMAND = ("compare", "baseline.json", "candidate.json", "--output", "comparison.json")


@pytest.fixture
def project(scripted_project):
    return scripted_project


def save_runs(project, baseline_scripts, candidate_scripts, run_count=1):
    """Save the trials of two runs. Each `*_scripts` is a sequence with one script for each task."""
    for name, scripts in (("baseline.json", baseline_scripts), ("candidate.json", candidate_scripts)):
        project.write_scripts({f"t{index}": script for index, script in enumerate(scripts)})
        project.run_eval("--num-runs", run_count, "--save-trials", name)


@pytest.mark.parametrize(
    ("baseline_scripts", "candidate_scripts", "verdict", "exit_code"),
    [
        ("1" * 20, "0" * 8 + "1" * 12, "regression", 1),
        ("1" * 20, "x" * 8 + "1" * 12, "regression", 1),
        ("0" * 8 + "1" * 12, "1" * 20, "improvement", 0),
        ("1" * 20, "1" * 20, "equivalent_within_threshold", 0),
        ("1" * 20, "0" * 5 + "1" * 15, "inconclusive", 2),
        ("1" * 5, "0" * 5, "insufficient_evidence", 2),
        ([[0.9]] * 20, [[0.89]] * 20, "significant_below_threshold", 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compare_verdict_sets_exit_code_unless_observing(
    project, baseline_scripts, candidate_scripts, verdict, exit_code
):
    save_runs(project, baseline_scripts, candidate_scripts)

    result = project.run_tracelens(*COMPARE_COMMAND, "--metric", "mean_score", expected_exit_code=exit_code)

    comparison = project.read_json("comparison.json")
    assert comparison["verdict"] == verdict
    assert result.stdout.startswith(f"{verdict.upper()}:")
    assert comparison["ci_lower"] - 1e-9 <= comparison["delta"] <= comparison["ci_upper"] + 1e-9
    project.run_tracelens("compare", "baseline.json", "candidate.json", "--observe")


def test_compare_lower_is_better_grader_metric_reports_improvement(project):
    save_runs(project, [[0.9]] * 8, [[0.6]] * 8)

    project.run_tracelens(*COMPARE_COMMAND, "--metric", "quality.quality", "--direction", "lower")

    comparison = project.read_json("comparison.json")
    assert comparison["verdict"] == "improvement"
    assert comparison["delta"] == pytest.approx(0.3)
    assert comparison["raw_delta"] == pytest.approx(-0.3)


def test_compare_misspelled_metric_suggests_name(project):
    save_runs(project, [[0.9]] * 8, [[0.6]] * 8)
    result = project.run_tracelens(*COMPARE_COMMAND, "--metric", "quality.qualty", expected_exit_code=2)
    assert "Did you mean" in result.stderr


def test_compare_one_failed_round_is_inconclusive(project):
    save_runs(project, ["1"] * 20, ["11110"] * 20, run_count=5)
    project.run_tracelens(*COMPARE_COMMAND, expected_exit_code=2)
    assert project.read_json("comparison.json")["verdict"] == "inconclusive"


def test_compare_grader_errors_that_could_mask_regression_is_inconclusive(project):
    save_runs(project, ["1"] * 20, ["1gggg"] * 20, run_count=5)
    result = project.run_tracelens(*COMPARE_COMMAND, expected_exit_code=2)
    assert project.read_json("comparison.json")["verdict"] == "inconclusive"
    assert "80 grader error" in result.stdout


def test_compare_infra_errors_that_recur_on_some_tasks_is_inconclusive(project):
    save_runs(project, ["1"] * 20, ["iiii1"] * 6 + ["1"] * 14, run_count=5)
    assert "as failures" in project.run_tracelens(*COMPARE_COMMAND, expected_exit_code=2).stdout


def test_compare_infra_errors_in_one_round_is_equivalent(project):
    save_runs(project, ["1"] * 20, ["1i111"] * 20, run_count=5)
    assert project.run_tracelens(*COMPARE_COMMAND).stdout.startswith("EQUIVALENT")


def test_compare_outage_over_all_but_one_round_is_inconclusive(project):
    save_runs(project, ["1"] * 10, ["1" + "x" * 7] * 10, run_count=8)
    assert "70 consecutive trials" in project.run_tracelens(*COMPARE_COMMAND, expected_exit_code=2).stdout


@pytest.mark.parametrize(("broken_count", "verdict"), [(4, "inconclusive"), (8, "regression")])
def test_compare_identical_rounds_count_as_one_round(project, broken_count, verdict):
    p_values = []
    for run_count in (1, 5):
        save_runs(project, "1" * 19 + "0", "0" * broken_count + "1" * (19 - broken_count) + "0", run_count)
        project.run_tracelens(*COMPARE_COMMAND, "--observe")
        comparison = project.read_json("comparison.json")
        assert comparison["verdict"] == verdict
        p_values.append(comparison["p_value"])
    assert p_values[0] == p_values[1]


@pytest.mark.parametrize(
    ("old_text", "new_text", "exit_code"), [(">= 0.5", ">= 0.1", 2), ("network unreachable", "network is down", 0)]
)
def test_compare_edited_module_is_rejected_only_if_grader_changed(project, old_text, new_text, exit_code):
    save_runs(project, "1" * 8, "1" * 8)
    project.replace_text("agent.py", old_text, new_text)
    project.run_eval("--num-runs", 1, "--save-trials", "candidate.json")

    result = project.run_tracelens(*COMPARE_COMMAND, expected_exit_code=exit_code)

    assert ("different graders (quality)" in result.stderr) == bool(exit_code)
    assert "graders changed" not in result.stdout


def test_compare_unmatched_tasks_are_rejected_unless_excluded(project):
    save_runs(project, "1" * 8, "111111g")

    result = project.run_tracelens(*COMPARE_COMMAND, expected_exit_code=2)
    assert "only in the baseline: t7. These tasks have no value in the candidate: t6" in result.stderr

    project.run_tracelens(*COMPARE_COMMAND, "--unmatched-tasks", "exclude")
    assert project.read_json("comparison.json")["alignment"]["compared"] == 6

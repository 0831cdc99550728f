"""`tracelens sample` and `tracelens reconcile`."""

import csv
import io
import json

import pytest

from support.factories import build_worksheet_rows
from tracelens import Outcome
from tracelens.calibration import AnnotationSet, CalibrationAnalyzer

SCORES = [0.0, 0.1, 0.2, 0.45, 0.5, 0.6, 0.8, 0.9, 1.0]
ANNOTATIONS = [{"task_id": f"t{index}", "human_score": score} for index, score in enumerate(SCORES)]
SAMPLE_COMMAND = ("sample", "--trials", "trials.json")


@pytest.fixture
def graded_project(scripted_project):
    """A run with one trial for each of `SCORES`, an agent error and a grader error. Each input is a formula."""
    project = scripted_project
    scripts = {f"t{index}": [score] for index, score in enumerate(SCORES)}
    project.write_scripts(scripts | {"agent-error": "x", "grader-error": "g"})
    tasks = project.read_json("tasks.json")
    project.write("tasks.json", [task | {"input_data": {"value": '=HYPERLINK("x"),\né'}} for task in tasks])
    project.run_eval("--num-runs", 1)
    return project


@pytest.mark.parametrize(
    ("strategy", "expected_scores"),
    [("diverse", [0, 0.5, 1]), ("boundary", [0.45, 0.5, 0.6]), ("failures", [0, 0.1, 0.2])],
)
def test_sample_strategy_selects_expected_scores(graded_project, strategy, expected_scores):
    rows = json.loads(graded_project.run_tracelens(*SAMPLE_COMMAND, "--size", 3, "--strategy", strategy).stdout)
    assert sorted(row["grader_score"] for row in rows) == expected_scores
    assert rows[0]["task_input"].startswith("=HYPERLINK")


def test_sample_random_strategy_is_seeded_and_has_only_graded_trials(graded_project):
    def draw_sample(seed):
        return graded_project.run_tracelens(*SAMPLE_COMMAND, "--strategy", "random", "--seed", seed).stdout

    worksheet = draw_sample(seed=1)
    assert draw_sample(seed=1) == worksheet
    assert draw_sample(seed=2) != worksheet
    assert len(json.loads(worksheet)) == len(SCORES)


def annotate_in_german_locale(row):
    """Return `row` with human grades equal to the grader's, as a German spreadsheet saves it."""
    passed = {"True": True, "False": False}[row["grader_passed"]]
    score = row["grader_score"].replace(".", ",")
    return row | {
        "grader_passed": "WAHR" if passed else "FALSCH",
        "grader_score": score,
        "human_passed": "Yes " if passed else "n",
        "human_score": score,
    }


def test_worksheet_saved_by_german_spreadsheet_reconciles_and_is_not_overwritten(graded_project):
    project = graded_project
    project.run_tracelens(*SAMPLE_COMMAND, "--output", "review.csv")
    rows = list(csv.DictReader(io.StringIO(project.read_bytes("review.csv").decode("utf-8-sig"))))
    assert all(row["task_input"].startswith("'=") for row in rows)

    rows = [annotate_in_german_locale(row) for row in rows]
    rows[0]["human_score"] = ""
    rows[1]["human_passed"] = ""
    table = io.StringIO()
    writer = csv.DictWriter(table, rows[0], delimiter=";")
    writer.writeheader()
    writer.writerows(rows)
    project.write("review.csv", f"Review, week 3\r\n\r\n{table.getvalue()};;;\r\n".encode("utf-8-sig"))

    project.run_tracelens("calibrate", "--annotations", "review.csv", "--output", "calibration.json")
    calibration = project.read_json("calibration.json")
    assert calibration["sample_count"] == 8
    assert calibration["skipped_rows"] == 1
    assert calibration["mae"] == 0
    assert calibration["cohens_kappa"] == 1

    result = project.run_tracelens(*SAMPLE_COMMAND, "--output", "review.csv", expected_exit_code=2)
    assert "contains human grades" in result.stderr


@pytest.mark.parametrize(
    ("rows", "exit_code", "expected_message"),
    [
        (build_worksheet_rows(SCORES, SCORES), 0, "CALIBRATED"),
        (build_worksheet_rows(SCORES, SCORES[::-1]), 1, "t0  grader 0.00, human 1.00"),
        (build_worksheet_rows([0, 1, 0, 1], [0, 1, 0, 1]), 2, "CANNOT TELL: only 4 rows"),
        (build_worksheet_rows(SCORES, [1] * len(SCORES)), 2, "human scores never vary"),
        (build_worksheet_rows([1] * len(SCORES), SCORES), 2, "grader's scores never vary"),
        ([], 2, "CANNOT TELL"),
        (build_worksheet_rows([0, 1], [1, 4]), 2, "row 2 (task t1): human_score: 4 is on another scale"),
        ([{"task_id": "a", "human_score": 1, "human_passed": "maybe"}], 2, "neither true nor false"),
        ([{"task_id": "a", "human_scroe": 1}], 2, "Did you mean 'human_score'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reconcile_worksheet_sets_exit_code_and_message(project, rows, exit_code, expected_message):
    path = project.write("review.json", rows)
    result = project.run_tracelens("reconcile", "--annotations", path, expected_exit_code=exit_code)
    assert expected_message in result.output


@pytest.fixture
def graded_trials(graded_project):
    """The trials that have an outcome, by task id."""
    trials = graded_project.read_json("trials.json")["trials"]
    return {trial["task_id"]: trial for trial in trials if trial["outcomes"]}


@pytest.mark.parametrize(
    "arguments",
    ["--results outcomes.json", "--transcripts transcripts.json --grader agent.Grader --samples tasks.json"],
)
def test_reconcile_grader_scores_from_separate_file_compares_all_rows(graded_project, graded_trials, arguments):
    project = graded_project
    project.write("human.json", ANNOTATIONS)
    project.write("outcomes.json", {task_id: trial["outcomes"][0] for task_id, trial in graded_trials.items()})
    project.write("transcripts.json", {task_id: trial["transcript"] for task_id, trial in graded_trials.items()})

    result = project.run_tracelens("reconcile", "--annotations", "human.json", *arguments.split())

    assert "9 rows compared" in result.stdout


def test_analyzer_outcomes_equal_to_annotations_is_calibrated(graded_trials):
    outcomes = {task_id: Outcome(**trial["outcomes"][0]) for task_id, trial in graded_trials.items()}
    assert CalibrationAnalyzer().analyze(outcomes, AnnotationSet.from_json_list(ANNOTATIONS)).is_calibrated

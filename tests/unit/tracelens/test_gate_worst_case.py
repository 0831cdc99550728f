"""Errors that may hide a regression prevent a pass, and the errors of an outage do not."""

import pytest

from support.gate_runs import STABLE_ROUNDS, build_baselines, build_run, repeat_task
from tracelens import Outcome, Trial, TrialStatus
from tracelens.core.run_metrics import RunMetrics
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy
from tracelens.gate.thresholds import PairedRun
from tracelens.gate.verdict import GateStatus

TASK_COUNT = 20
STABLE_BASELINES = build_baselines(**repeat_task(STABLE_ROUNDS, TASK_COUNT))
PASS = {"passed": True, "score": 1.0}
FAILURE = {"passed": False, "score": 0.0}
ERROR = {"passed": False, "score": 0.0, "grader_error": True}


def build_suite_run(*first_task_rounds, default_rounds="11111"):
    """Return a run of `TASK_COUNT` tasks, of which the first have `first_task_rounds`."""
    rounds_by_task = repeat_task(default_rounds, TASK_COUNT)
    rounds_by_task.update(zip(rounds_by_task, first_task_rounds, strict=False))
    return build_run(**rounds_by_task)


def build_graded_run(*outcomes_per_trial, error_status=TrialStatus.COMPLETED):
    run_metrics = RunMetrics()
    for run_index, outcome_fields in enumerate(outcomes_per_trial):
        outcomes = [
            Outcome(trial_id="", grader_id=f"grader{index}", **fields) for index, fields in enumerate(outcome_fields)
        ]
        status = error_status if ERROR in outcome_fields else TrialStatus.COMPLETED
        run_metrics.add_trial(Trial(task_id="a", run_index=run_index, status=status, outcomes=outcomes))
    return run_metrics


def evaluate_paired_run(run_metrics, baseline_metrics):
    """Evaluate as the gateway does, which compares only the tasks that both versions have a gradable trial for."""
    baselines = {
        task_id: baseline
        for task_id, baseline in STABLE_BASELINES.items()
        if run_metrics.tasks[task_id].gradable_count and baseline_metrics.tasks[task_id].gradable_count
    }
    policy = GatePolicy(min_score=0.5, max_error_rate=0.5)
    return evaluate_gate(run_metrics, baselines, policy, paired_run=PairedRun("v1", baseline_metrics))


# Errors that depend on the output


@pytest.mark.parametrize(
    ("rounds", "min_score", "expected_status"),
    [
        ("111G", 0.8, GateStatus.UNEVALUABLE),
        ("111G", 0.75, GateStatus.PASSED),
        ("111X", 0.8, GateStatus.UNEVALUABLE),
        ("111X", 0.75, GateStatus.PASSED),
        ("111I", 1.0, GateStatus.PASSED),
    ],
)
def test_min_score_ambiguous_errors_count_as_failures_in_worst_case(rounds, min_score, expected_status):
    verdict = evaluate_gate(build_run(a=rounds), None, GatePolicy(min_score=min_score, max_error_rate=0.5))

    assert verdict.status is expected_status


def test_grader_errors_break_min_score_and_baseline_reports_one_reason():
    policy = GatePolicy(min_score=0.9, max_error_rate=1.0)

    verdict = evaluate_gate(build_run(a="1GGGG"), build_baselines(a=STABLE_ROUNDS), policy)

    assert len(verdict.reasons) == 1
    assert verdict.reasons[0].startswith("4 trials ended in a grader error, and")
    assert verdict.sensitivity is None


def test_grader_error_in_run_too_small_to_block_is_unevaluable():
    assert evaluate_gate(build_run(a="1G"), build_baselines(a="11"), GatePolicy()).status is GateStatus.UNEVALUABLE


@pytest.mark.parametrize("error_status", [TrialStatus.COMPLETED, TrialStatus.INFRA_ERROR])
@pytest.mark.parametrize(("min_score", "expected_status"), [(0.75, GateStatus.PASSED), (0.8, GateStatus.UNEVALUABLE)])
def test_grader_error_worst_case_retains_other_graders_scores(error_status, min_score, expected_status):
    run_metrics = build_graded_run([PASS, PASS], [PASS, ERROR], error_status=error_status)

    verdict = evaluate_gate(run_metrics, None, GatePolicy(min_score=min_score, max_error_rate=0.5))

    assert verdict.status is expected_status


@pytest.mark.parametrize(
    ("other_outcome", "expected_status"), [(FAILURE, GateStatus.BLOCKED), (PASS, GateStatus.UNEVALUABLE)]
)
def test_judge_outage_all_trials_required_does_not_erase_failure(other_outcome, expected_status):
    run_metrics = build_graded_run([PASS, PASS], [other_outcome, ERROR], error_status=TrialStatus.INFRA_ERROR)

    assert evaluate_gate(run_metrics, None, GatePolicy(require_all_trials_pass=True)).status is expected_status


# Errors that depend on the task


@pytest.mark.parametrize("symbol", ["I", "R"])
@pytest.mark.parametrize(
    ("baselines", "policy"), [(STABLE_BASELINES, GatePolicy()), (None, GatePolicy(min_score=0.95))]
)
def test_infra_errors_concentrated_on_tasks_are_unevaluable(symbol, baselines, policy):
    run_metrics = build_suite_run("II1II".replace("I", symbol), "1IIII".replace("I", symbol))

    verdict = evaluate_gate(run_metrics, baselines, policy)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert "8 trials had an error" in verdict.reasons[0]
    assert "recur on task0, task1," in verdict.reasons[0]


def test_infra_errors_concentrated_but_within_min_score_pass():
    assert evaluate_gate(build_suite_run("II1II"), None, GatePolicy(min_score=0.95)).status is GateStatus.PASSED


def test_infra_errors_two_outages_on_same_tasks_pass_with_counts():
    run_metrics = build_suite_run("I1R1I", *["I1R11"] * 7)

    verdict = evaluate_gate(run_metrics, STABLE_BASELINES, GatePolicy())

    assert verdict.status is GateStatus.PASSED
    assert verdict.excluded_trials == 9
    assert verdict.retried_trials == 8


# Errors that depend on the version


@pytest.mark.parametrize(
    ("candidate_rounds", "baseline_rounds", "expected_status"),
    [
        (["I1111"], [], GateStatus.PASSED),
        (["I1111", "1I111", "11I11", "111I1", "1111I"], [], GateStatus.UNEVALUABLE),
        (["I1111"] * 6, ["1I111"] * 6, GateStatus.PASSED),
        (["I1111"] * 6, ["11111"] * 6 + ["1I111"] * 3, GateStatus.PASSED),
        (["I1111"] * 15, ["11111"] * 15 + ["1I111"], GateStatus.UNEVALUABLE),
        (["IIIII"], ["11111"] + ["I1111"] * 4, GateStatus.UNEVALUABLE),
        (["IIIII"], ["IIIII"], GateStatus.PASSED),
    ],
    ids=["one", "candidate_only", "same_tasks", "both_versions", "mostly_candidate", "one_task", "task_in_both"],
)
def test_paired_run_errors_are_unevaluable_only_if_specific_to_candidate(
    candidate_rounds, baseline_rounds, expected_status
):
    verdict = evaluate_paired_run(build_suite_run(*candidate_rounds), build_suite_run(*baseline_rounds))

    assert verdict.status is expected_status


def test_paired_run_only_trial_of_task_fails_only_in_candidate_is_unevaluable():
    verdict = evaluate_paired_run(build_suite_run("I", default_rounds="1"), build_suite_run(default_rounds="1"))

    assert verdict.status is GateStatus.UNEVALUABLE
    assert verdict.reasons[0].startswith("1 trial ended in an error or a timeout only for this version")


@pytest.mark.parametrize(("rounds", "expected_status"), [("G", GateStatus.UNEVALUABLE), ("I", GateStatus.PASSED)])
def test_paired_run_omitted_task_with_errors_in_both_versions_is_unevaluable_if_ambiguous(rounds, expected_status):
    baseline_metrics = build_suite_run("1", rounds, default_rounds="1")

    verdict = evaluate_paired_run(build_suite_run(rounds, default_rounds="1"), baseline_metrics)

    assert verdict.status is expected_status

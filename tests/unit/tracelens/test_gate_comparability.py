"""A verdict needs the tasks and the deciding graders with which the baselines were saved."""

import pytest

from support.gate_runs import STABLE_ROUNDS, build_baselines, build_run
from tracelens.gate.baseline_rules import get_preflight_warnings
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy
from tracelens.gate.verdict import GateStatus

SAVED_HASHES = {"exact": "hash1", "judge": "hash2"}


def build_graded_baselines(grader_hashes):
    baselines = build_baselines(a=STABLE_ROUNDS)
    baselines["a"].graders = grader_hashes
    return baselines


@pytest.mark.parametrize("rounds", ["11111", "00000"])
def test_missing_task_saved_baseline_is_unevaluable_and_hand_written_one_warns(rounds):
    baselines = build_baselines(a=STABLE_ROUNDS, saved="1", hand_written="1")

    verdict = evaluate_gate(build_run(a=rounds), baselines, GatePolicy(), missing_task_ids=["saved"])

    assert verdict.status is GateStatus.UNEVALUABLE
    assert verdict.reasons[0].startswith("the eval set lacks 1 task with a saved baseline: saved.")
    assert verdict.warnings == ["1 task with a baseline, but no entry in the eval set: hand_written"]
    assert verdict.missing_tasks == ["hand_written", "saved"]


@pytest.mark.parametrize(
    ("grader_hashes", "grader_id", "change"),
    [
        ({"exact": "hash1"}, "judge", "removed"),
        (SAVED_HASHES | {"judge": "hash3"}, "judge", "changed"),
        (SAVED_HASHES | {"regex": "hash3"}, "regex", "added"),
    ],
)
def test_graders_different_from_baseline_are_unevaluable(grader_hashes, grader_id, change):
    baselines = build_graded_baselines(SAVED_HASHES)

    verdict = evaluate_gate(build_run(a="11111"), baselines, GatePolicy(), grader_hashes=grader_hashes)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert f": {grader_id} ({change})." in verdict.reasons[0]
    assert verdict.changed_graders == [grader_id]


@pytest.mark.parametrize(
    ("baseline_hashes", "grader_hashes"), [(SAVED_HASHES, SAVED_HASHES), (None, SAVED_HASHES), (SAVED_HASHES, None)]
)
def test_graders_equal_or_unknown_pass(baseline_hashes, grader_hashes):
    baselines = build_graded_baselines(baseline_hashes)

    verdict = evaluate_gate(build_run(a="11111"), baselines, GatePolicy(), grader_hashes=grader_hashes)

    assert verdict.status is GateStatus.PASSED


def test_graders_different_only_for_task_outside_run_pass():
    baselines = build_graded_baselines({"other": "hash3"}) | build_baselines(b=STABLE_ROUNDS)

    verdict = evaluate_gate(build_run(b="11111"), baselines, GatePolicy(), grader_hashes=SAVED_HASHES)

    assert verdict.status is GateStatus.PASSED


def test_preflight_missing_task_and_changed_grader_warns_of_both():
    baselines = build_graded_baselines(SAVED_HASHES)

    warnings = get_preflight_warnings(
        build_run(a=""), baselines, GatePolicy(), 5, grader_hashes={"exact": "hash1"}, missing_task_ids=["b"]
    )

    assert len(warnings) == 2
    assert "lacks 1 task" in warnings[0]
    assert "judge (removed)" in warnings[1]

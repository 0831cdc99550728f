"""The test of slices, the attribution of a regression to its cause, and slice floors."""

import pytest

from support.gate_runs import STABLE_ROUNDS, build_baselines, build_run
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy
from tracelens.gate.verdict import GateStatus

TASK_COUNT = 100
FLAKY_ROUNDS = "1111011110"


def rotate(rounds, offset):
    offset %= len(rounds)
    return rounds[offset:] + rounds[:offset]


def evaluate_suite(changed_rounds, tags=None, **policy_fields):
    """Evaluate 100 tasks at 0.8, in ten categories of ten. `changed_rounds` replaces the candidate's, by task index."""
    indexes = range(TASK_COUNT)
    baselines = build_baselines(**{f"t{index}": rotate(FLAKY_ROUNDS, index) for index in indexes})
    run_metrics = build_run(**{f"t{index}": rotate(changed_rounds.get(index, "11110"), index) for index in indexes})
    for index, task in enumerate(run_metrics.tasks.values()):
        task_tags = [f"tag:{name}" for name, members in (tags or {}).items() if index in members]
        task.slices = (f"category:c{index // 10}", *task_tags)
    return evaluate_gate(run_metrics, baselines, GatePolicy(**policy_fields))


def get_established_slices(verdict):
    return [change.name for change in verdict.slices if change.is_established]


def build_labeled_run(slices_by_task, **rounds_by_task):
    run_metrics = build_run(**rounds_by_task)
    for task_id, slice_name in slices_by_task.items():
        run_metrics.tasks[task_id].slices = (slice_name,)
    return run_metrics


def test_slice_halves_is_the_only_reason():
    verdict = evaluate_suite(dict.fromkeys(range(10), "11000"))

    assert verdict.status is GateStatus.BLOCKED
    assert verdict.reasons == ["in category:c0 (10 tasks), the pass rate fell from 80% to 40%"]
    assert get_established_slices(verdict) == ["category:c0"]
    assert {change.grounds for task in verdict.tasks for change in task.regressions} == {"slice"}
    assert not any(task.has_established_regression for task in verdict.tasks)
    lower, upper = verdict.slices[0].delta_interval
    assert lower < -0.4 < upper < 0


def test_slice_overlapping_tags_are_not_named_as_causes():
    tags = {"superset": range(15), "overlap": range(4, 14), "duplicate": range(10), "single": [0], "all": range(100)}

    verdict = evaluate_suite(dict.fromkeys(range(10), "11000"), tags)

    assert get_established_slices(verdict) == ["category:c0"]
    assert len(verdict.slices) == 15


def test_slice_two_regress_both_are_named():
    verdict = evaluate_suite(dict.fromkeys([*range(10), *range(50, 60)], "10000"))

    assert get_established_slices(verdict) == ["category:c0", "category:c5"]
    assert len(verdict.reasons) == 2


def test_slice_more_than_five_regress_last_reason_lists_the_rest():
    verdict = evaluate_suite(dict.fromkeys(range(60), "10000"))

    assert len(get_established_slices(verdict)) == 6
    assert len(verdict.reasons) == 5
    assert verdict.reasons[-1].endswith("Also regressed: category:c5")


def test_suite_wide_regression_is_not_attributed_to_slices_or_tasks():
    verdict = evaluate_suite(dict.fromkeys(range(TASK_COUNT), "11000"))

    assert verdict.reasons == ["the suite's pass rate fell from 80% to 40%"]
    assert all(change.is_significant for change in verdict.slices)
    assert get_established_slices(verdict) == []


def test_slice_with_one_broken_task_names_only_the_task():
    baselines = build_baselines(broken=STABLE_ROUNDS, flaky="1111111110", other=FLAKY_ROUNDS)
    run_metrics = build_labeled_run({"broken": "tag:a", "flaky": "tag:a"}, broken="00000", flaky="11111", other="11011")

    verdict = evaluate_gate(run_metrics, baselines, GatePolicy())

    assert verdict.reasons == ["1 blocking regression(s) at threshold 'moderate': broken (severe)"]
    assert get_established_slices(verdict) == []


def test_slice_improves_is_established_and_passes():
    verdict = evaluate_suite(dict.fromkeys(range(20), "11111"), {"improved": range(20)})

    assert verdict.status is GateStatus.PASSED
    assert "tag:improved" in get_established_slices(verdict)


def test_slice_suite_blocking_off_is_only_listed():
    verdict = evaluate_suite(dict.fromkeys(range(10), "11000"), suite_blocking=False)

    assert verdict.status is GateStatus.PASSED
    assert verdict.slices[0].delta == pytest.approx(-0.4)


@pytest.mark.parametrize(
    ("rounds", "expected_status", "expected_reason"),
    [
        ("11110", GateStatus.PASSED, ""),
        ("11100", GateStatus.BLOCKED, "the mean score 0.600 of tag:a is below its floor of 0.8"),
        ("IIIII", GateStatus.UNEVALUABLE, "no trial of tag:a has a score"),
        ("111GG", GateStatus.UNEVALUABLE, "2 trials ended in a grader error"),
    ],
)
def test_floor_without_baselines_sets_status(rounds, expected_status, expected_reason):
    run_metrics = build_labeled_run({"a": "tag:a"}, a=rounds, unlabeled="00000")

    verdict = evaluate_gate(run_metrics, None, GatePolicy(slice_floors={"tag:a": 0.8}))

    assert verdict.status is expected_status
    assert "".join(verdict.reasons).startswith(expected_reason)
    assert verdict.slice_floors[0].blocking == (expected_status is GateStatus.BLOCKED)


def test_floor_slice_not_in_run_checks_nothing_and_warns():
    verdict = evaluate_gate(build_run(a="0"), None, GatePolicy(slice_floors={"tag:a": 0.8}))

    assert verdict.status is GateStatus.NOT_REQUESTED
    assert "no task in tag:a" in verdict.warnings[0]


def test_floor_adaptive_run_ignores_confirmation_trials():
    run_metrics = build_labeled_run({"a": "tag:a"}, a="10000")

    verdict = evaluate_gate(run_metrics, None, GatePolicy(slice_floors={"tag:a": 0.5}, adaptive_runs=2))

    assert verdict.status is GateStatus.PASSED


@pytest.mark.parametrize(("floor", "expected_status"), [(0.9, GateStatus.UNEVALUABLE), (0.5, GateStatus.PASSED)])
def test_floor_met_only_without_unscored_tasks_is_unevaluable(floor, expected_status):
    run_metrics = build_labeled_run({"a": "tag:a", "b": "tag:a"}, a="1", b="I")

    assert evaluate_gate(run_metrics, None, GatePolicy(slice_floors={"tag:a": floor})).status is expected_status


def test_slice_that_decreased_like_the_rest_is_not_named_as_the_cause():
    changed_rounds = dict.fromkeys([*range(40), *range(70, 80)], "11100")

    verdict = evaluate_suite(changed_rounds, {"first": range(70)})

    assert "tag:first" not in get_established_slices(verdict)
    assert verdict.reasons == ["the suite's pass rate fell from 80% to 70%"]

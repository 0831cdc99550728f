"""Each rule of the gate, the text of each reason code, and the precedence of statuses.

A task's trials are written as a string with one character per round: see `support.gate_runs`.
"""

from datetime import UTC, datetime

import pytest

from support.gate_runs import STABLE_ROUNDS, build_baselines, build_run, repeat_task
from tracelens import DecisionSpec, InfraConfig, PromotionPolicy
from tracelens.gate.baseline_rules import check_baselines, get_preflight_warnings
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy, MetricLimit, RegressionSeverity
from tracelens.gate.reasons import MetricGap, OptionNames, Reason, ReasonCode, format_reason
from tracelens.gate.thresholds import (
    PairedRun,
    check_baseline_error_rate,
    check_error_rate,
    check_failed_trials,
    check_min_score,
    check_rejected_requests,
)
from tracelens.gate.verdict import BlockingReason, GateStatus, TaskOutcome


def stagger_failures(round_count, task_count):
    """Return tasks that each fail once, in rotating rounds."""
    rounds = "0" + "1" * (round_count - 1)
    offsets = [index % round_count for index in range(task_count)]
    return {f"task{index}": rounds[offset:] + rounds[:offset] for index, offset in enumerate(offsets)}


def get_codes(reasons):
    return [reason.code for reason in reasons]


def get_blocking_reasons(result):
    return {regression.grounds for task in result.task_verdicts for regression in task.regressions}


# Thresholds


def test_error_rate_above_maximum_returns_counts():
    reasons = check_error_rate(build_run(a="1IG0"), GatePolicy(max_error_rate=0.25))

    values = {"error_count": 2, "trial_count": 4, "max_error_rate": 0.25}
    assert reasons == [Reason(ReasonCode.ERROR_RATE_EXCEEDED, values)]


def test_error_rate_equal_to_maximum_passes():
    assert check_error_rate(build_run(a="III1111111"), GatePolicy(max_error_rate=0.3)) == []


def test_error_rate_without_maximum_passes():
    assert check_error_rate(build_run(a="III1"), GatePolicy()) == []


def test_error_rate_with_min_score_defaults_to_ten_percent():
    policy = GatePolicy(min_score=0.5)

    assert check_error_rate(build_run(a="I111111111"), policy) == []
    assert get_codes(check_error_rate(build_run(a="I11111111"), policy)) == [ReasonCode.ERROR_RATE_EXCEEDED]


def test_min_score_above_mean_returns_both_scores():
    reasons = check_min_score(build_run(a="10", b="11"), GatePolicy(min_score=0.8))

    assert reasons == [Reason(ReasonCode.SCORE_BELOW_MINIMUM, {"mean_score": 0.75, "min_score": 0.8})]


def test_min_score_equal_to_mean_passes():
    assert check_min_score(build_run(a="1111111000"), GatePolicy(min_score=0.7)) == []


def test_min_score_infra_errors_are_excluded():
    assert check_min_score(build_run(a="1III"), GatePolicy(min_score=1.0)) == []


def test_min_score_no_gradable_trial_reports_no_scores():
    assert check_min_score(build_run(a="II"), GatePolicy(min_score=0.0)) == [Reason(ReasonCode.NO_SCORES)]


def test_min_score_adaptive_run_ignores_repeats():
    run_metrics = build_run(a="1", b="0000")

    assert check_min_score(run_metrics, GatePolicy(min_score=0.5, adaptive_runs=4)) == []
    assert get_codes(check_min_score(run_metrics, GatePolicy(min_score=0.5))) == [ReasonCode.SCORE_BELOW_MINIMUM]


def test_failed_trials_all_required_to_pass_counts_only_agent_failures():
    reasons = check_failed_trials(build_run(a="100IG"), GatePolicy(require_all_trials_pass=True))

    assert reasons == [Reason(ReasonCode.TRIALS_FAILED, {"failed_count": 2})]


def test_failed_trials_default_policy_passes():
    assert check_failed_trials(build_run(a="00"), GatePolicy()) == []


def test_baseline_error_rate_above_maximum_names_baseline():
    reasons = check_baseline_error_rate(PairedRun("v1", build_run(a="1I")), GatePolicy(max_error_rate=0.1))

    values = {"error_count": 1, "trial_count": 2, "max_error_rate": 0.1, "baseline_label": "v1"}
    assert reasons == [Reason(ReasonCode.BASELINE_ERROR_RATE_EXCEEDED, values)]


def test_rejected_requests_gradable_only_in_baseline_are_reported():
    candidate = build_run(only_candidate="XX", both_versions="XX", one_trial="X1", outage="II")
    baseline = build_run(only_candidate="11", both_versions="II", one_trial="11", outage="11")
    paired_run = PairedRun("v1", baseline)

    values = {"task_ids": ["only_candidate"], "baseline_label": "v1"}
    assert check_rejected_requests(candidate, paired_run) == [Reason(ReasonCode.REQUESTS_REJECTED, values)]


# Baseline rules: skipped tasks


def test_baselines_unchanged_run_has_sensitivity_and_no_reasons():
    result = check_baselines(build_run(a="11111"), build_baselines(a=STABLE_ROUNDS), GatePolicy())

    assert result.reasons == []
    assert result.warnings == []
    assert result.sensitivity is not None


def test_baselines_none_stored_reports_no_compared_tasks():
    result = check_baselines(build_run(a="1"), {}, GatePolicy())

    assert result.reasons == [Reason(ReasonCode.NO_COMPARED_TASKS)]
    assert result.sensitivity is None


def test_baselines_missing_for_one_task_only_warns():
    result = check_baselines(build_run(a="1", b="1"), build_baselines(a="1"), GatePolicy())

    assert result.reasons == []
    assert result.warnings == [Reason(ReasonCode.BASELINES_MISSING, {"task_ids": ["b"]})]


def test_baselines_missing_but_required_is_reason():
    result = check_baselines(build_run(a="1", b="1"), build_baselines(a="1"), GatePolicy(require_baselines=True))

    assert result.reasons == [Reason(ReasonCode.REQUIRED_BASELINES_MISSING, {"task_ids": ["b"]})]
    assert result.warnings == []


@pytest.mark.parametrize(
    ("rounds", "baseline_fields", "outcome"),
    [
        ("1", {"task_hash": "other-hash"}, TaskOutcome.TASK_CONTENT_CHANGED),
        ("1", {"metrics": {}}, TaskOutcome.NO_COMPARABLE_METRICS),
        ("I", {}, TaskOutcome.NO_GRADABLE_TRIALS),
    ],
)
def test_baselines_task_not_comparable_reports_outcome(rounds, baseline_fields, outcome):
    baselines = build_baselines(a="1", b="1")
    baselines["b"] = baselines["b"].model_copy(update=baseline_fields)

    result = check_baselines(build_run(a="1", b=rounds), baselines, GatePolicy())

    assert result.reasons == [Reason(ReasonCode.TASKS_NOT_COMPARABLE, {"outcome": outcome, "task_ids": ["b"]})]


# Baseline rules: regressions


def test_baselines_significant_task_regression_names_only_that_task():
    baselines = build_baselines(a=STABLE_ROUNDS, flaky="1101011011")

    result = check_baselines(build_run(a="00000", flaky="10101"), baselines, GatePolicy())

    values = {"severity_by_task": {"a": RegressionSeverity.SEVERE}, "threshold": RegressionSeverity.MODERATE}
    assert result.reasons == [Reason(ReasonCode.TASKS_REGRESSED, values)]


def test_baselines_nonsignificant_regression_passes():
    result = check_baselines(build_run(a="11110"), build_baselines(a=STABLE_ROUNDS), GatePolicy())

    assert result.reasons == []
    assert result.task_verdicts[0].unconfirmed


def test_baselines_significant_regression_below_threshold_passes():
    baselines = build_baselines(a=STABLE_ROUNDS)
    baselines["a"].metrics["pass_rate"].regression_threshold_absolute = 0.9

    assert check_baselines(build_run(a="00001"), baselines, GatePolicy()).reasons == []


def test_baselines_small_regression_in_every_task_reports_suite():
    baselines = build_baselines(**repeat_task(STABLE_ROUNDS, 20))

    result = check_baselines(build_run(**stagger_failures(5, 20)), baselines, GatePolicy())

    assert get_codes(result.reasons) == [ReasonCode.SUITE_REGRESSED]
    assert result.reasons[0].values == {"metric_name": "pass_rate", "baseline_mean": 1.0, "candidate_mean": 0.8}
    assert result.suite_changes[0].is_established
    assert not any(task.has_established_regression for task in result.task_verdicts)


def test_baselines_suite_blocking_off_passes_suite_regression():
    baselines = build_baselines(**repeat_task(STABLE_ROUNDS, 20))

    result = check_baselines(build_run(**stagger_failures(5, 20)), baselines, GatePolicy(suite_blocking=False))

    assert result.reasons == []


def test_baselines_canary_regression_blocks_without_test():
    baselines = build_baselines(a="1")
    baselines["a"].make_canary()

    result = check_baselines(build_run(a="11110"), baselines, GatePolicy())

    assert get_codes(result.reasons) == [ReasonCode.TASKS_REGRESSED]
    assert get_blocking_reasons(result) == {BlockingReason.CANARY}


def test_baselines_deterministic_regression_blocks_without_test():
    result = check_baselines(build_run(a="0"), build_baselines(a="1"), GatePolicy(deterministic=True))

    assert get_codes(result.reasons) == [ReasonCode.TASKS_REGRESSED]
    assert get_blocking_reasons(result) == {BlockingReason.DETERMINISTIC}


def test_baselines_infra_mismatch_applies_noise_band_and_warns():
    baselines = build_baselines(a="1")
    baselines["a"].decision_spec = DecisionSpec(infra=InfraConfig(memory_hard_limit_mb=512))
    run_metrics = build_run(a="11110")
    run_metrics.tasks["a"].decision_spec = DecisionSpec(infra=InfraConfig(memory_hard_limit_mb=256))

    result = check_baselines(run_metrics, baselines, GatePolicy(deterministic=True, noise_band=0.25))

    assert result.reasons == []
    assert result.warnings == [Reason(ReasonCode.INFRA_MISMATCH, {"task_ids": ["a"]})]


# Baseline rules: inconclusive runs


def test_baselines_regression_in_single_run_has_insufficient_power():
    result = check_baselines(build_run(a="0"), build_baselines(a="1"), GatePolicy())

    values = {"task_ids": ["a"], "required_run_count": 20, "required_balanced_run_count": 3}
    assert result.reasons == [Reason(ReasonCode.INSUFFICIENT_POWER, values)]
    assert result.required_run_count == 20


def test_baselines_total_regression_of_stable_agent_is_unconfirmed():
    baselines = build_baselines(a="11", **repeat_task("11", 9))

    result = check_baselines(build_run(a="00", **repeat_task("11", 9)), baselines, GatePolicy())

    assert get_codes(result.reasons) == [ReasonCode.UNCONFIRMED_TOTAL_REGRESSION]
    assert result.reasons[0].values["task_ids"] == ["a"]


def test_baselines_nonsignificant_total_regression_of_flaky_agent_passes():
    baselines = build_baselines(a="11", flaky="10", **repeat_task("11", 9))

    result = check_baselines(build_run(a="00", flaky="10", **repeat_task("11", 9)), baselines, GatePolicy())

    assert result.reasons == []


def test_baselines_all_failures_in_one_round_are_clustered():
    baselines = build_baselines(**repeat_task(STABLE_ROUNDS, 20))

    result = check_baselines(build_run(**repeat_task("11011", 20)), baselines, GatePolicy())

    assert get_codes(result.reasons) == [ReasonCode.CLUSTERED_FAILURES]


def test_baselines_infra_errors_only_warn():
    result = check_baselines(build_run(a="1IIII"), build_baselines(a=STABLE_ROUNDS), GatePolicy())

    assert result.reasons == []
    assert result.warnings == [Reason(ReasonCode.TRIALS_EXCLUDED, {"task_ids": ["a"]})]


def test_baselines_adaptive_run_stopped_before_futility_is_incomplete():
    baselines = build_baselines(a=STABLE_ROUNDS, b=STABLE_ROUNDS)

    result = check_baselines(build_run(a="0", b="0"), baselines, GatePolicy(adaptive_runs=5))

    assert result.reasons == [Reason(ReasonCode.SAMPLING_INCOMPLETE)]


def test_baselines_adaptive_run_stopped_for_futility_passes():
    baselines = build_baselines(**repeat_task(STABLE_ROUNDS, 100))

    result = check_baselines(build_run(**repeat_task("11", 100)), baselines, GatePolicy(adaptive_runs=5))

    assert result.reasons == []
    assert "partial regression in a single task" in result.sensitivity.summary


@pytest.mark.parametrize("policy", [GatePolicy(adaptive_runs=5), GatePolicy(adaptive_runs=5, deterministic=True)])
def test_baselines_run_stopped_early_has_suite_change_without_repeats(policy):
    baselines = build_baselines(a=STABLE_ROUNDS, b=STABLE_ROUNDS, c=STABLE_ROUNDS, d=STABLE_ROUNDS)

    (change,) = check_baselines(build_run(a="00000", b="01111", c="0", d="1"), baselines, policy).suite_changes

    assert (change.baseline_mean, change.current_mean, change.tasks) == (1.0, 0.25, 4)
    assert change.p_value is None


def test_baselines_interim_analysis_blocks_reports_tasks_that_it_omits():
    baselines = build_baselines(canary="1", late=STABLE_ROUNDS, **repeat_task(STABLE_ROUNDS, 30))
    baselines["canary"].make_canary()
    run_metrics = build_run(canary="11111", late="III1", **stagger_failures(3, 30))

    verdict = evaluate_gate(run_metrics, baselines, GatePolicy(adaptive_runs=5))

    assert verdict.status is GateStatus.BLOCKED
    assert verdict.checked == 32


# Warnings


@pytest.mark.parametrize(
    ("baseline_fields", "code"),
    [
        ({"task_hash": None}, ReasonCode.TASK_HASHES_MISSING),
        (
            {"promotion_policy": PromotionPolicy(max_age_days=1), "updated_at": datetime(2020, 1, 1, tzinfo=UTC)},
            ReasonCode.BASELINES_STALE,
        ),
    ],
)
def test_warnings_baseline_without_hash_or_stale_names_task(baseline_fields, code):
    baselines = {"a": build_baselines(a="1")["a"].model_copy(update=baseline_fields)}

    assert check_baselines(build_run(a="1"), baselines, GatePolicy()).warnings == [Reason(code, {"task_ids": ["a"]})]


def test_warnings_baseline_without_task_is_unused():
    result = check_baselines(build_run(a="1"), build_baselines(a="1", removed="1"), GatePolicy())

    assert result.warnings == [Reason(ReasonCode.BASELINES_UNUSED, {"task_ids": ["removed"]})]


def test_preflight_underpowered_run_and_missing_baseline_warns_of_both():
    option_names = OptionNames(run_count="--runs")

    warnings = get_preflight_warnings(build_run(a="", b=""), build_baselines(a="1"), GatePolicy(), 1, option_names)

    assert len(warnings) == 2
    assert warnings[0] == "1 task cannot be compared, as no baseline is stored: b"
    assert "(1 task, 1 run each)" in warnings[1]
    assert "Raise --runs," in warnings[1]


def test_preflight_adequately_powered_run_has_no_warnings():
    assert get_preflight_warnings(build_run(a=""), build_baselines(a=STABLE_ROUNDS), GatePolicy(), 5) == []


# The text of each reason code

ERROR_COUNTS = {"error_count": 1, "trial_count": 4, "max_error_rate": 0.1}
RUN_COUNTS = {"required_run_count": 20, "required_balanced_run_count": 3}
TASK_IDS = {"task_ids": ["a", "b"]}
TOKEN_INCREASE = {"limit": MetricLimit("tokens", 0.25, True), "baseline_mean": 1000, "candidate_mean": 1500}
TOKEN_INCREASE_TEXT = "tokens rose by 50.0%, from 1,000 to 1,500 per trial, past the limit of 25%"
VALUES_AND_TEXT_BY_CODE = {
    ReasonCode.DRIFT: (
        {
            "metric_name": "pass_rate",
            "reference_mean": 0.9,
            "candidate_mean": 0.8,
            "saved_on": "2027-01-08",
            "git_commit": "c0ffee",
            "has_several_ages": False,
        },
        "the suite's pass rate has drifted to 80.0% from its reference level of 90.0%",
    ),
    ReasonCode.SLICE_REGRESSED: (
        {"metric_name": "pass_rate", "baseline_mean": 0.8, "candidate_mean": 0.4}
        | {"slice_name": "tag:a", "task_count": 10, "other_slice_names": ["tag:b"]},
        "in tag:a (10 tasks), the pass rate fell from 80% to 40%. Also regressed: tag:b",
    ),
    ReasonCode.BUDGET_EXHAUSTED: ({}, "the run spent its budget on repeating a task"),
    ReasonCode.GROUP_REGRESSED: (TASK_IDS, "a group of tasks regressed, which most likely includes a, b"),
    ReasonCode.LIMIT_EXCEEDED: (TOKEN_INCREASE, TOKEN_INCREASE_TEXT),
    ReasonCode.LIMIT_MASKED_BY_OUTLIER: (TOKEN_INCREASE, "without one outlier in the baselines, "),
    ReasonCode.LIMIT_MASKED_BY_ERRORS: (TOKEN_INCREASE, "the agent raises more often than in the baselines"),
    ReasonCode.FLOOR_TASKS_UNSCORED: ({"task_ids": ["a"], "slice_name": "tag:b"}, "every trial of a was excluded"),
    ReasonCode.LIMIT_UNDERPOWERED: (TOKEN_INCREASE, f"{TOKEN_INCREASE_TEXT}, and this run is too small"),
    ReasonCode.LIMIT_UNCONFIRMED: (TOKEN_INCREASE, f"{TOKEN_INCREASE_TEXT}, but that may be noise"),
    ReasonCode.LIMIT_NOT_COMPARABLE: (
        TASK_IDS | {"metric_name": "cost", "gap": MetricGap.BASELINE},
        "a limit cannot be checked: the baselines of 2 tasks (a, b) have no cost. To store it, run",
    ),
    ReasonCode.LIMIT_NOT_APPLIED: (
        TASK_IDS | {"metric_name": "cost", "gap": MetricGap.BOTH},
        "a limit does not apply: neither this run nor the baselines have cost. Each model call needs",
    ),
    ReasonCode.METRIC_NOT_COMPARED: (
        TASK_IDS | {"metric_name": "judge.f1", "gap": MetricGap.RUN},
        "the baselines have judge.f1, but this run lacks it in trials of 2 tasks (a, b)",
    ),
    ReasonCode.FLOORS_NOT_APPLIED: ({"slice_names": ["tag:a"]}, "this run has no task in tag:a"),
    ReasonCode.ERROR_RATE_EXCEEDED: (
        ERROR_COUNTS,
        "1 of 4 trials (25%) ended in infrastructure or grader errors; the limit is 10%",
    ),
    ReasonCode.BASELINE_ERROR_RATE_EXCEEDED: (ERROR_COUNTS | {"baseline_label": "v1"}, "with v1, 1 of 4 trials"),
    ReasonCode.NO_SCORES: ({}, "no trial has a score"),
    ReasonCode.NO_COMPARED_TASKS: ({}, "no task could be compared with a baseline"),
    ReasonCode.TASKS_NOT_COMPARABLE: (
        TASK_IDS | {"outcome": TaskOutcome.TASK_CONTENT_CHANGED},
        "2 tasks cannot be compared, as the task's content changed since its baseline was stored: a, b",
    ),
    ReasonCode.CHECKS_REVISED: (
        TASK_IDS,
        "the baselines of a, b were saved by an earlier release, without a check that now lowers their scores: "
        "expected_tool_calls, a judge's reference column, or an empty or truncated output. Run the baseline version "
        "of the agent with --no-baseline-check, and then `tracelens baseline save --reason TEXT`",
    ),
    ReasonCode.TASKS_MISSING: (
        TASK_IDS,
        "the eval set lacks 2 tasks with a saved baseline: a, b. If that is intended, run `tracelens baseline prune`",
    ),
    ReasonCode.GRADERS_CHANGED: (
        TASK_IDS | {"change_by_grader": {"judge": "removed"}},
        "the deciding graders differ from those in the baselines of 2 tasks: judge (removed). If that is intended",
    ),
    ReasonCode.SCORE_BELOW_MINIMUM: (
        {"mean_score": 0.79999, "min_score": 0.8},
        "the mean score 0.79999 is below the threshold of 0.8",
    ),
    ReasonCode.REQUIRED_BASELINES_MISSING: (TASK_IDS, "2 tasks cannot be compared, as no baseline is stored: a, b"),
    ReasonCode.TASKS_REGRESSED: (
        {"severity_by_task": {"a": RegressionSeverity.SEVERE}, "threshold": RegressionSeverity.MODERATE},
        "1 blocking regression(s) at threshold 'moderate': a (severe)",
    ),
    ReasonCode.SUITE_REGRESSED: (
        {"metric_name": "pass_rate", "baseline_mean": 1, "candidate_mean": 0.8},
        "the suite's pass rate fell from 100% to 80%",
    ),
    ReasonCode.TRIALS_FAILED: ({"failed_count": 2}, "2 trials failed"),
    ReasonCode.SCORE_INCONCLUSIVE: (
        {"mean_score": 0.75, "min_score": 0.8, "error_count": 2},
        "the mean score 0.750 is below the threshold of 0.8, but with a score for 2 excluded trials",
    ),
    ReasonCode.AMBIGUOUS_ERRORS: (
        {"error_count": 1, "causes": ["a grader error", "an error in the agent's server"]},
        "1 trial ended in a grader error or an error in the agent's server, and counting those as failures would block",
    ),
    ReasonCode.TASK_DEPENDENT_ERRORS: (
        TASK_IDS | {"error_count": 7},
        "7 trials had an error and were excluded or retried. Unlike those of an outage, the errors recur on a, b,",
    ),
    ReasonCode.CANDIDATE_ERRORS: (
        TASK_IDS | {"candidate_count": 9, "baseline_count": 0, "baseline_label": "v1"},
        "9 trials ended in an error or a timeout only for this version, against 0 only for v1",
    ),
    ReasonCode.OUTPUTS_NOT_CHECKED: ({}, "only the error rate was checked"),
    ReasonCode.SAMPLING_INCOMPLETE: ({}, "the run stopped while the verdict was still inconclusive"),
    ReasonCode.BUDGET_EXHAUSTED: ({}, "the run spent its budget on repeating a task"),
    ReasonCode.INSUFFICIENT_POWER: (
        TASK_IDS | RUN_COUNTS,
        "a, b decreased, and this run is too small to confirm any regression. 20 runs would decide. "
        "3 runs would decide against a baseline of 3 runs. If the agent never varies, pass --deterministic",
    ),
    ReasonCode.UNCONFIRMED_TOTAL_REGRESSION: (TASK_IDS | RUN_COUNTS, "a, b went from always passing to never passing"),
    ReasonCode.CLUSTERED_FAILURES: (
        RUN_COUNTS,
        "the suite decreased severely, but its failures are in the same rounds",
    ),
    ReasonCode.IDENTICAL_ROUNDS: (
        TASK_IDS | {"sample_label": "this run"},
        "a, b decreased, but all rounds of this run are identical",
    ),
    ReasonCode.SUSPECTED_OUTAGE: ({"error_count": 20}, "the agent raised or timed out in 20 consecutive trials"),
    ReasonCode.REQUESTS_REJECTED: (
        TASK_IDS | {"baseline_label": "v1"},
        "the provider rejects a, b for this version, but not for v1",
    ),
    ReasonCode.BASELINES_MISSING: (TASK_IDS, "2 tasks cannot be compared, as no baseline is stored: a, b"),
    ReasonCode.BASELINES_UNUSED: (TASK_IDS, "2 tasks with a baseline, but no entry in the eval set: a, b"),
    ReasonCode.TASK_HASHES_MISSING: (TASK_IDS, "2 tasks with a baseline without a task_hash"),
    ReasonCode.BASELINES_STALE: (TASK_IDS, "2 tasks with a baseline older than its max_age_days: a, b"),
    ReasonCode.TRIALS_EXCLUDED: (TASK_IDS, "2 tasks with trials excluded for infrastructure or grader errors: a, b"),
    ReasonCode.INFRA_MISMATCH: (TASK_IDS, "2 tasks with a baseline from other infrastructure"),
    ReasonCode.PLANNED_RUN_UNDERPOWERED: (
        {"task_count": 2, "run_count": 1},
        "this run is too small to confirm any regression (2 tasks, 1 run each)",
    ),
}


@pytest.mark.parametrize("code", ReasonCode)
def test_format_reason_every_code_has_text(code):
    values, expected_prefix = VALUES_AND_TEXT_BY_CODE[code]

    assert format_reason(Reason(code, values)).startswith(expected_prefix)


@pytest.mark.parametrize(
    ("run_count", "balanced_run_count", "expected_advice"),
    [
        (None, None, "any regression. If the agent"),
        (5, 5, "any regression. 5 runs would decide. If the agent"),
        (None, 4, "any regression. 4 runs would decide against a baseline of 4 runs. If the agent"),
    ],
)
def test_format_reason_missing_or_equal_run_count_is_omitted(run_count, balanced_run_count, expected_advice):
    values = TASK_IDS | {"required_run_count": run_count, "required_balanced_run_count": balanced_run_count}

    assert expected_advice in format_reason(Reason(ReasonCode.INSUFFICIENT_POWER, values))


# Statuses and their precedence


def test_gate_no_baselines_or_thresholds_is_not_requested():
    verdict = evaluate_gate(build_run(a="0I"), None, GatePolicy())

    assert verdict.status is GateStatus.NOT_REQUESTED
    assert verdict.exit_code == 0


@pytest.mark.parametrize(
    ("rounds", "policy", "expected_status", "expected_exit_code"),
    [
        ("11", GatePolicy(min_score=1.0), GateStatus.PASSED, 0),
        ("10", GatePolicy(min_score=1.0), GateStatus.BLOCKED, 1),
        ("10", GatePolicy(require_all_trials_pass=True), GateStatus.BLOCKED, 1),
        ("1I", GatePolicy(max_error_rate=0.0), GateStatus.UNEVALUABLE, 2),
        ("II", GatePolicy(min_score=0.0, max_error_rate=1.0), GateStatus.UNEVALUABLE, 2),
        ("1G", GatePolicy(min_score=1.0, max_error_rate=1.0), GateStatus.UNEVALUABLE, 2),
    ],
)
def test_gate_single_threshold_sets_status_and_exit_code(rounds, policy, expected_status, expected_exit_code):
    verdict = evaluate_gate(build_run(a=rounds), None, policy)

    assert verdict.status is expected_status
    assert verdict.exit_code == expected_exit_code


@pytest.mark.parametrize("policy", [GatePolicy(max_error_rate=0.5), GatePolicy(min_score=0.0, max_error_rate=0.5)])
def test_gate_no_rule_on_outputs_is_not_requested_with_warning(policy):
    verdict = evaluate_gate(build_run(a="000G"), None, policy)

    assert verdict.status is GateStatus.NOT_REQUESTED
    assert verdict.exit_code == 0
    assert verdict.warnings[0].startswith("only the error rate was checked")


def test_gate_failed_trials_with_unchanged_baselines_has_no_sensitivity():
    verdict = evaluate_gate(build_run(a="10"), build_baselines(a="10"), GatePolicy(require_all_trials_pass=True))

    assert verdict.status is GateStatus.BLOCKED
    assert verdict.sensitivity is None


def test_gate_warning_only_passes():
    verdict = evaluate_gate(build_run(a="1", b="1"), build_baselines(a="1", removed="1"), GatePolicy())

    assert verdict.status is GateStatus.PASSED
    assert len(verdict.warnings) == 2
    assert verdict.checked == 1
    assert verdict.skipped_no_baseline == 1
    assert verdict.missing_tasks == ["removed"]


def test_gate_required_baseline_missing_blocks():
    verdict = evaluate_gate(build_run(a="1", b="1"), build_baselines(a="1"), GatePolicy(require_baselines=True))

    assert verdict.status is GateStatus.BLOCKED


def test_gate_suite_regression_blocks():
    baselines = build_baselines(**repeat_task(STABLE_ROUNDS, 20))

    assert evaluate_gate(build_run(**stagger_failures(5, 20)), baselines, GatePolicy()).status is GateStatus.BLOCKED


def test_gate_missing_evidence_and_regression_is_unevaluable_with_both_reasons():
    baselines = build_baselines(a=STABLE_ROUNDS, b=STABLE_ROUNDS)

    verdict = evaluate_gate(build_run(a="00000", b="IIIII"), baselines, GatePolicy())

    assert verdict.status is GateStatus.UNEVALUABLE
    assert len(verdict.reasons) == 2
    assert "cannot be compared" in verdict.reasons[0]
    assert "blocking regression" in verdict.reasons[1]


@pytest.mark.parametrize(
    ("baselines", "policy"),
    [(None, GatePolicy(min_score=0.5)), ({}, GatePolicy(min_score=0.5, max_error_rate=1.0))],
    ids=["error_rate_exceeded", "no_compared_tasks"],
)
def test_gate_missing_evidence_and_low_score_is_unevaluable(baselines, policy):
    verdict = evaluate_gate(build_run(a="0I"), baselines, policy)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert len(verdict.reasons) == 2


def test_gate_blocking_and_inconclusive_reasons_blocks_with_only_blocking_reason():
    verdict = evaluate_gate(build_run(a="0"), build_baselines(a="1"), GatePolicy(min_score=0.5))

    assert verdict.status is GateStatus.BLOCKED
    assert verdict.reasons == ["the mean score 0.000 is below the threshold of 0.5"]


def test_gate_inconclusive_reason_is_unevaluable_with_caller_option_names():
    option_names = OptionNames(deterministic="deterministic=True")

    verdict = evaluate_gate(build_run(a="0"), build_baselines(a="1"), GatePolicy(), option_names=option_names)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert verdict.runs_needed == 20
    assert verdict.reasons[0].endswith("pass deterministic=True")


def test_gate_low_score_with_unchanged_baselines_has_no_sensitivity():
    verdict = evaluate_gate(build_run(a="10"), build_baselines(a="10"), GatePolicy(min_score=0.9))

    assert verdict.status is GateStatus.BLOCKED
    assert verdict.sensitivity is None


def test_gate_baseline_errors_and_regression_reports_only_baseline_errors():
    paired_run = PairedRun("v1", build_run(a="1I"))
    policy = GatePolicy(min_score=0.5, deterministic=True)

    verdict = evaluate_gate(build_run(a="00"), build_baselines(a="1"), policy, paired_run=paired_run)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert len(verdict.reasons) == 1
    assert verdict.reasons[0].startswith("with v1, 1 of 2 trials")


def test_gate_rejected_requests_and_regression_blocks():
    paired_run = PairedRun("v1", build_run(a="1", b="1"))
    policy = GatePolicy(deterministic=True)

    verdict = evaluate_gate(build_run(a="0", b="X"), build_baselines(a="1"), policy, paired_run=paired_run)

    assert verdict.status is GateStatus.BLOCKED


def test_gate_rejected_requests_and_failed_trials_is_unevaluable():
    paired_run = PairedRun("v1", build_run(a="0", b="1"))
    policy = GatePolicy(require_all_trials_pass=True)

    verdict = evaluate_gate(build_run(a="0", b="X"), build_baselines(a="0"), policy, paired_run=paired_run)

    assert verdict.status is GateStatus.UNEVALUABLE
    assert verdict.reasons == ["the provider rejects b for this version, but not for v1"]


def test_gate_inconclusive_reason_and_failed_trials_is_unevaluable():
    verdict = evaluate_gate(build_run(a="0"), build_baselines(a="1"), GatePolicy(require_all_trials_pass=True))

    assert verdict.status is GateStatus.UNEVALUABLE
    assert len(verdict.reasons) == 1
    assert "too small" in verdict.reasons[0]

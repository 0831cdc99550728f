"""`BaselineManager`, its promotion policy, and `RegressionDetector`."""

from datetime import timedelta

import pytest

from tracelens import BaselineManager, DecisionSpec, InputError, PromotionPolicy, RegressionDetector, TaskBaseline

INITIAL_METRICS = {"pass_rate": 0.5, "mean_score": 0.6}
IMPROVED_METRICS = {"pass_rate": 0.9, "mean_score": 0.9}


@pytest.fixture
def manager(tmp_path):
    return BaselineManager(tmp_path / "new/baselines.json")


@pytest.mark.parametrize(
    ("policy", "metrics", "sample_size", "expected_reason"),
    [
        ({}, IMPROVED_METRICS, 40, "Promoted"),
        ({"allow_auto_promotion": False}, IMPROVED_METRICS, 40, "disabled"),
        ({"require_manual_approval": True}, IMPROVED_METRICS, 40, "manual approval"),
        ({"min_samples": 41}, IMPROVED_METRICS, 40, "Insufficient samples"),
        ({"min_improvement_relative": 0.9}, IMPROVED_METRICS, 40, "No metric improved by 90%"),
        ({}, INITIAL_METRICS | {"pass_rate": 0.9}, 40, "Promoted"),
        ({"require_all_metrics_improve": True}, INITIAL_METRICS | {"pass_rate": 0.9}, 40, "Not every metric"),
        ({}, {"pass_rate": 0.9, "mean_score": 0.4}, 40, "mean_score got worse"),
        ({}, {"pass_rate": 0.7}, 10, "could be chance"),
        ({"required_confidence": 0.7}, {"pass_rate": 0.7}, 10, "Promoted"),
    ],
)
def test_try_promote_policy_field_determines_result(manager, policy, metrics, sample_size, expected_reason):
    manager.create_capability_baseline("a", INITIAL_METRICS, sample_size=40, promotion_policy=PromotionPolicy(**policy))

    is_promoted, reason = manager.try_promote("a", metrics, sample_size=sample_size)

    assert expected_reason in reason
    assert is_promoted is (expected_reason == "Promoted")
    expected_metrics = metrics if is_promoted else INITIAL_METRICS
    assert manager.get_baseline("a").metrics["pass_rate"].baseline_value == expected_metrics["pass_rate"]


def test_promotion_policy_time_limits_apply_cooldown_and_max_age(manager):
    policy = PromotionPolicy(promotion_cooldown_days=2, max_age_days=30)
    baseline = manager.create_capability_baseline("a", INITIAL_METRICS, promotion_policy=policy)
    manager.force_promote("a", INITIAL_METRICS, sample_size=40, reason="new model")

    _, reason = manager.try_promote("a", IMPROVED_METRICS, sample_size=40)
    assert "cooldown" in reason
    assert manager.list_stale_baselines() == []

    baseline.last_promoted_at -= timedelta(days=3)
    baseline.updated_at -= timedelta(days=31)
    assert manager.list_stale_baselines() == ["a"]
    is_promoted, _ = manager.try_promote("a", IMPROVED_METRICS, sample_size=40)
    assert is_promoted
    assert baseline.version == "1.0.2"
    assert baseline.promotion_count == 2


def test_canary_baseline_without_fingerprint_raises(manager):
    with pytest.raises(ValueError, match="fingerprint"):
        manager.create_canary_baseline("a", INITIAL_METRICS)


def test_canary_baseline_improved_metrics_is_not_promoted(manager):
    canary = manager.create_canary_baseline("a", INITIAL_METRICS, decision_spec=DecisionSpec())
    assert canary.fingerprint_short == "a255e9711090"
    is_promoted, _ = manager.try_promote("a", IMPROVED_METRICS, sample_size=100)
    assert not is_promoted


@pytest.fixture
def manager_with_cost_metric(manager):
    baseline = TaskBaseline(task_id="a")
    baseline.add_metric("cost", 3, relative_threshold=0.2, higher_is_better=False)
    manager.set_baseline(baseline)
    manager.update_baseline("a", {"cost": 2})
    return manager


def test_update_baseline_by_default_archives_version_and_preserves_thresholds(manager_with_cost_metric):
    manager = manager_with_cost_metric
    assert not manager.baselines_path.exists()
    manager.save()

    stored = BaselineManager(manager.baselines_path).get_baseline("a")
    assert stored.version == "1.0.1"
    assert stored.previous_versions[0]["metrics"]["cost"]["baseline_value"] == 3
    assert stored.metrics["cost"].regression_threshold_relative == 0.2


def test_update_baseline_keep_thresholds_false_clears_thresholds_and_preserves_direction(manager_with_cost_metric):
    manager_with_cost_metric.save()
    cost = manager_with_cost_metric.update_baseline("a", {"cost": 1}, keep_thresholds=False).metrics["cost"]
    assert cost.regression_threshold_relative is None
    assert cost.higher_is_better is False


def test_save_two_managers_merges_their_changes(manager):
    manager.update_baseline("shared", INITIAL_METRICS)
    manager.save()
    second_manager = BaselineManager(manager.baselines_path)
    second_manager.update_baseline("shared", IMPROVED_METRICS)
    second_manager.save()
    for task_id in ("a", "b"):
        manager.update_baseline(task_id, INITIAL_METRICS)
        manager.save()

    merged = BaselineManager(manager.baselines_path)
    assert merged.list_tasks() == ["a", "b", "shared"]
    assert merged.get_baseline("shared").version == "1.0.1"


@pytest.mark.parametrize(
    ("metric_fields", "expected_message"),
    [({"baseline_value": 92}, "from 0 to 1"), ({"baseline_value": 1, "sampel_size": 9}, "Did you mean 'sample_size'")],
)
def test_load_baselines_invalid_metric_reports_location(project, metric_fields, expected_message):
    metric = {"metric_name": "pass_rate", **metric_fields}
    path = project.write("baselines.json", {"a": {"task_id": "a", "metrics": {"pass_rate": metric}}})
    with pytest.raises(InputError, match=f"task 'a': metrics.pass_rate.*{expected_message}"):
        BaselineManager(path)


@pytest.fixture
def baseline():
    baseline = TaskBaseline(task_id="a")
    baseline.add_metric("pass_rate", 0.92, std=0.03, sample_size=30)
    baseline.add_metric("latency", 200, std=10, sample_size=30, higher_is_better=False)
    return baseline


def test_detector_one_failure_in_five_reports_no_regression(baseline):
    report = RegressionDetector().compare(baseline, [{"pass_rate": value} for value in (1, 1, 1, 1, 0)])
    assert not report.has_regression


def test_detector_higher_latency_reports_moderate_regression(baseline):
    report = RegressionDetector().compare(baseline, [{"latency": 220 + run_index} for run_index in range(8)])
    assert report.overall_severity == "moderate"
    assert report.should_block_ci() is True
    assert report.should_block_ci("severe") is False
    assert "latency: 200.0000 -> 223.5000" in report.to_ci_output()


def test_detector_lower_latency_reports_significant_improvement(baseline):
    report = RegressionDetector().compare(baseline, [{"latency": 100}] * 5)
    assert report.improvements[0].is_significant


def test_detector_compare_multiple_reports_by_task(baseline):
    reports = RegressionDetector().compare_multiple({"a": baseline}, {"a": [{"pass_rate": 0}] * 3})
    assert reports["a"].has_regression


def test_detector_no_common_metric_raises(baseline):
    with pytest.raises(InputError, match="no value for any metric"):
        RegressionDetector().compare(baseline, [{"latancy": 900}])

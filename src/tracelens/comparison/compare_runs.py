"""The paired comparison of one metric in two saved runs: its effect size, confidence interval and p-value."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from math import ceil, isfinite, log1p, log2
from statistics import median
from typing import Literal

from tracelens.comparison.alignment import CompatibilityReport, TaskAlignment, align_runs
from tracelens.comparison.metric_differences import (
    MetricDifference,
    compute_metric_differences,
    describe_missing_metrics,
)
from tracelens.comparison.metric_values import ComparedRun, RunValues, read_run_values
from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE, MetricSpec, MetricUnit, get_metric_spec
from tracelens.core.record import Record
from tracelens.core.run_metrics import drop_missing_values
from tracelens.core.saved_run import RecordedRun
from tracelens.core.trial import TrialKey
from tracelens.gate.outages import find_outage_trials
from tracelens.gate.worst_case import build_worst_case
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.statistics.identical_rounds import find_identical_rounds
from tracelens.statistics.intervals import bootstrap_ci
from tracelens.statistics.permutation_test import PairTestResult, PermutationTest, RegressionScope
from tracelens.statistics.samples import Sample, SamplePair
from tracelens.support.errors import InputError

_MAX_BOOTSTRAP_COUNT = 1_000_000
# Values far below this fraction of the median, including 0, have about the same logarithm.
_LOG_SCALE_FRACTION = 0.1


class Verdict(StrEnum):
    IMPROVEMENT = "improvement"
    REGRESSION = "regression"
    SIGNIFICANT_BELOW_THRESHOLD = "significant_below_threshold"
    EQUIVALENT_WITHIN_THRESHOLD = "equivalent_within_threshold"
    INCONCLUSIVE = "inconclusive"
    INSUFFICIENT_EVIDENCE = "insufficient_evidence"

    @property
    def exit_code(self) -> int:
        return {"regression": 1, "inconclusive": 2, "insufficient_evidence": 2}.get(self, 0)


class TaskDifference(Record):
    task_id: str
    baseline: float
    candidate: float
    delta: float
    n_baseline: int
    n_candidate: int
    test: str | None
    p_value: float


class RunComparison(Record):
    """`delta` and its interval are positive when the candidate is better; `raw_delta` is candidate minus baseline."""

    method: str = "paired task bootstrap"
    unit: str = "task"
    metric: str
    metric_unit: MetricUnit
    direction: str
    grader: str | None
    baseline: ComparedRun
    candidate: ComparedRun
    alignment: TaskAlignment
    baseline_mean: float
    candidate_mean: float
    delta: float
    raw_delta: float
    ci_lower: float
    ci_upper: float
    confidence: float
    n_bootstrap: int
    seed: int
    p_value: float
    min_tasks: int
    threshold: float
    """In the metric's unit, like `delta`."""
    significant: bool
    interval_excludes_zero: bool
    meaningful: bool
    verdict: Verdict
    exit_code: int
    observe: bool
    half_width: float
    tasks_for_threshold: int | None
    tasks_changed: list[str]
    per_task: list[TaskDifference]
    other_metrics: list[MetricDifference]
    compatibility: CompatibilityReport


def compare_runs(
    baseline: RecordedRun,
    candidate: RecordedRun,
    metric: str = PASS_RATE,
    direction: Literal["higher", "lower"] | None = None,
    grader: str | None = None,
    threshold: float = 0.03,
    confidence: float = 0.95,
    n_bootstrap: int = 10_000,
    seed: int = 0,
    unmatched_tasks: Literal["error", "exclude"] = "error",
    require_provenance: bool = False,
    observe: bool = False,
    baseline_label: str = "baseline",
    candidate_label: str = "candidate",
) -> RunComparison:
    """Compare `metric` task by task, with a bootstrap over tasks and a two-sided permutation test.

    `direction` says which values are better, if not the metric's own. `threshold` is the smallest meaningful
    difference: a fraction of the baseline's mean for cost, tokens, latency and call counts, and otherwise absolute.
    With `observe`, the exit code is 0 for every verdict. Raise `InputError` if the runs cannot be compared.
    """
    _validate_parameters(threshold, confidence, n_bootstrap, seed)
    spec = _select_metric(metric, grader)
    direction = direction or ("lower" if spec.is_resource else "higher")
    baseline_values = read_run_values(baseline, spec, baseline_label)
    candidate_values = read_run_values(candidate, spec, candidate_label, baseline_values)
    task_ids, alignment, compatibility = align_runs(
        baseline_values, candidate_values, spec, unmatched_tasks == "exclude", require_provenance
    )
    compatibility.notes += baseline_values.get_warnings() + candidate_values.get_warnings()
    compatibility.notes += describe_missing_metrics(baseline_values.run_metrics, candidate_values.run_metrics, task_ids)
    pairs = {task_id: _build_pair(baseline_values, candidate_values, task_id) for task_id in task_ids}

    baseline_mean = compute_mean([pair.baseline.mean for pair in pairs.values()])
    if spec.is_resource:
        threshold *= baseline_mean
    sign = 1 if direction == "higher" else -1
    deltas = [-sign * pair.effect_size for pair in pairs.values()]
    delta, ci_lower, ci_upper = bootstrap_ci(deltas, confidence, n_bootstrap, seed=seed)
    half_width = (ci_upper - ci_lower) / 2
    test = _build_permutation_test(spec, list(pairs.values()))
    decrease_p_value = test.compute_suite_p_value(metric)
    increase_p_value = test.compute_suite_p_value(metric, for_improvement=True)
    p_value = _compute_two_sided_p_value(decrease_p_value, increase_p_value)

    alpha = 1 - confidence
    excludes_zero = ci_lower > FLOAT_TOLERANCE or ci_upper < -FLOAT_TOLERANCE
    # One runaway trial can stretch the interval of a resource's mean over 0, so there only the sign must agree.
    agrees_with_test = (sign * delta > 0) == (increase_p_value < decrease_p_value)
    is_significant = p_value <= alpha + FLOAT_TOLERANCE and (agrees_with_test if spec.is_resource else excludes_zero)
    is_meaningful = abs(delta) >= max(threshold - FLOAT_TOLERANCE, FLOAT_TOLERANCE)
    # With fewer tasks, a sign test is not significant even if all of them move in the same direction.
    min_task_count = ceil(log2(2 / alpha) - FLOAT_TOLERANCE)
    if len(pairs) < min_task_count:
        verdict = Verdict.INSUFFICIENT_EVIDENCE
    elif is_significant and is_meaningful:
        verdict = Verdict.IMPROVEMENT if delta > 0 else Verdict.REGRESSION
    elif max(-ci_lower, ci_upper) < threshold + FLOAT_TOLERANCE:
        verdict = Verdict.SIGNIFICANT_BELOW_THRESHOLD if is_significant else Verdict.EQUIVALENT_WITHIN_THRESHOLD
    else:
        verdict = Verdict.INCONCLUSIVE

    note = None
    if metric in (PASS_RATE, MEAN_SCORE) and direction == "higher":
        if verdict.exit_code == 0:
            note = _check_worst_case(pairs, candidate_values, delta, threshold)
        elif verdict is Verdict.REGRESSION:
            note = _check_outages(pairs, candidate_values, min(-ci_upper, -delta - threshold), alpha)
    elif metric == COST and verdict.exit_code == 0 and candidate_values.run_metrics.unpriced_models:
        note = "The candidate's trials without a cost could hide an increase."
    if note:
        verdict = Verdict.INCONCLUSIVE
        compatibility.notes.append(note)
    if any(task.actual_costs for task in candidate_values.run_metrics.tasks.values()):
        compatibility.notes.append("Prices changed between the runs, so both costs are at the baseline's prices.")

    task_differences = _build_task_differences(pairs, test.pair_results[metric], sign)
    return RunComparison(
        metric=metric,
        metric_unit=spec.unit,
        direction=direction,
        grader=grader,
        baseline=baseline_values.summary,
        candidate=candidate_values.summary,
        alignment=alignment,
        baseline_mean=baseline_mean,
        candidate_mean=compute_mean([pair.candidate.mean for pair in pairs.values()]),
        delta=_normalize_zero(delta),
        raw_delta=_normalize_zero(-compute_mean([pair.effect_size for pair in pairs.values()])),
        ci_lower=_normalize_zero(ci_lower),
        ci_upper=_normalize_zero(ci_upper),
        confidence=confidence,
        n_bootstrap=n_bootstrap,
        seed=seed,
        p_value=p_value,
        min_tasks=min_task_count,
        threshold=threshold,
        significant=is_significant,
        interval_excludes_zero=excludes_zero,
        meaningful=is_meaningful,
        verdict=verdict,
        exit_code=0 if observe else verdict.exit_code,
        observe=observe,
        half_width=half_width,
        tasks_for_threshold=_estimate_required_task_count(len(pairs), half_width, threshold),
        tasks_changed=[task.task_id for task in task_differences if abs(task.delta) > FLOAT_TOLERANCE],
        per_task=task_differences,
        other_metrics=compute_metric_differences(
            baseline_values.common_metrics,
            candidate_values.common_metrics,
            task_ids,
            spec.key,
            confidence,
            n_bootstrap,
            seed,
        ),
        compatibility=compatibility,
    )


def _validate_parameters(threshold: float, confidence: float, n_bootstrap: int, seed: int) -> None:
    if not 0 < confidence < 1:
        raise InputError(f"`confidence` must be between 0 and 1, like 0.95, got {confidence}.")
    if not 1 <= n_bootstrap <= _MAX_BOOTSTRAP_COUNT:
        raise InputError(f"`n_bootstrap` must be from 1 to {_MAX_BOOTSTRAP_COUNT:,} resamples, got {n_bootstrap}.")
    if not isfinite(threshold) or threshold < 0:
        raise InputError(f"`threshold` must be finite and >= 0, got {threshold}.")
    if seed < 0:
        raise InputError(f"`seed` must be >= 0, got {seed}.")


def _select_metric(metric: str, grader: str | None) -> MetricSpec:
    spec = get_metric_spec(metric)
    if grader is None or spec.reads_grader(grader):
        return spec
    if metric not in (PASS_RATE, MEAN_SCORE):
        raise InputError(f"`grader` has no effect on the metric {metric}, only on {PASS_RATE} and {MEAN_SCORE}.")
    return spec.select_grader(grader)


def _build_pair(baseline: RunValues, candidate: RunValues, task_id: str) -> SamplePair:
    return SamplePair(
        Sample.from_rounds(tuple(baseline.rounds_by_task[task_id])),
        Sample.from_rounds(tuple(candidate.rounds_by_task[task_id])),
    )


def _build_permutation_test(spec: MetricSpec, pairs: Sequence[SamplePair]) -> PermutationTest:
    """Return the test of the total effect size, in which identical rounds are one observation."""
    if spec.is_resource:
        pairs = _convert_to_logarithms(pairs)
    if identical_rounds := find_identical_rounds({spec.name: pairs}):
        pairs = [identical_rounds.collapse_pair(pair) for pair in pairs]
    return PermutationTest({spec.name: pairs}, [RegressionScope.SUITE])


def _convert_to_logarithms(pairs: Sequence[SamplePair]) -> list[SamplePair]:
    """Return `pairs` on a scale at which a heavy tail cannot dominate. The scale does not depend on the run's label."""
    samples = [sample for pair in pairs for sample in (pair.baseline, pair.candidate)]
    positive_values = [value for sample in samples for value in sample.rounds or () if value]
    scale = _LOG_SCALE_FRACTION * median(positive_values or [1.0])

    def convert_sample(sample: Sample) -> Sample:
        return Sample.from_rounds(tuple(value and log1p(value / scale) for value in sample.rounds or ()))

    return [SamplePair(convert_sample(pair.baseline), convert_sample(pair.candidate)) for pair in pairs]


def _check_worst_case(
    pairs: Mapping[str, SamplePair], candidate: RunValues, delta: float, threshold: float
) -> str | None:
    """Return a note if the errors that the candidate may have caused would lower `delta` to `-threshold`."""
    worst_case = build_worst_case(candidate.run_metrics)
    if worst_case is None:
        return None
    failures = {
        (task_id, run_index): 0.0
        for task_id, task in candidate.run_metrics.tasks.items()
        for run_index in task.error_indexes - worst_case.run_metrics.tasks[task_id].error_indexes
    }
    mean_change = _compute_mean_change(pairs, candidate, failures)
    if mean_change < 0 and delta + mean_change <= -threshold:
        return "Counting the errors that the candidate may have caused as failures would show a regression."
    return None


def _check_outages(pairs: Mapping[str, SamplePair], candidate: RunValues, margin: float, alpha: float) -> str | None:
    """Return a note if excluding the candidate's outages raises its mean by `margin`, which ends the regression."""
    outage_trials = find_outage_trials(candidate.run_metrics, alpha)
    if not outage_trials or _compute_mean_change(pairs, candidate, dict.fromkeys(outage_trials)) < margin:
        return None
    return (
        f"The candidate raised or timed out in {len(outage_trials):,} consecutive trials, as it would in an outage, "
        "and there is no regression without those. Run it again."
    )


def _compute_mean_change(
    pairs: Mapping[str, SamplePair], candidate: RunValues, replacements: Mapping[TrialKey, float | None]
) -> float:
    """Return the change in the candidate's mean if its trials had the values in `replacements`. None excludes one."""
    changes = []
    for task_id, pair in pairs.items():
        run_indexes = sorted(candidate.run_metrics.tasks[task_id].kinds)
        # An adaptive run has values only for its first run indexes.
        rounds = zip(run_indexes, candidate.rounds_by_task[task_id], strict=False)
        values = drop_missing_values(replacements.get((task_id, run_index), value) for run_index, value in rounds)
        mean = compute_mean(values) if values else pair.baseline.mean
        changes.append(mean - pair.candidate.mean)
    return compute_mean(changes)


def _build_task_differences(
    pairs: Mapping[str, SamplePair], results: list[PairTestResult], sign: int
) -> list[TaskDifference]:
    """Return the differences by descending magnitude, with a regression before an equal improvement."""
    differences = [
        TaskDifference(
            task_id=task_id,
            baseline=pair.baseline.mean,
            candidate=pair.candidate.mean,
            delta=_normalize_zero(-sign * pair.effect_size),
            n_baseline=pair.baseline.size,
            n_candidate=pair.candidate.size,
            test=result.method,
            p_value=_compute_two_sided_p_value(result.p_value, result.improvement_p_value),
        )
        for (task_id, pair), result in zip(pairs.items(), results, strict=True)
    ]
    return sorted(differences, key=lambda difference: (-abs(difference.delta), difference.delta))


def _estimate_required_task_count(task_count: int, half_width: float, threshold: float) -> int | None:
    """Return the number of tasks at which `half_width` would shrink to `threshold`, or None if it is no larger."""
    if not half_width > threshold > 0:
        return None
    return ceil(task_count * (half_width / threshold) ** 2)


def _compute_two_sided_p_value(regression_p_value: float, improvement_p_value: float) -> float:
    return min(2 * regression_p_value, 2 * improvement_p_value, 1.0)


def _normalize_zero(value: float) -> float:
    """Convert -0.0 to 0.0."""
    return value + 0.0

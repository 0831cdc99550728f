"""Power analysis: which regressions a run of a given size can detect, and how many runs a regression needs."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import inf
from random import Random
from statistics import median_low

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.run_metrics import drop_missing_values
from tracelens.gate.policy import GatePolicy
from tracelens.gate.significance import SuiteComparison
from tracelens.gate.task_comparison import MetricComparison, TaskComparator, TaskComparison, get_thresholded_metrics
from tracelens.gate.verdict import SensitivityAnalysis
from tracelens.statistics.change_intervals import ChangeEstimator
from tracelens.statistics.power import compute_critical_pass_count, compute_minimum_detectable_effect
from tracelens.statistics.samples import Sample
from tracelens.support.formatting import format_count, format_percent

_RUN_COUNT_CHOICES = (2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50)
# If the total failure of this many tasks is not significant, that of more is not either.
_MAX_WORST_CASE_TASKS = 32
_UNBOUNDED_WORST_CASE_FACTOR = 100
_MIN_RECOMMENDED_BASELINE_SIZE = 10
_MAX_SIMULATED_RUNS = 9
_MAX_SIMULATED_TASKS = 200
# A larger baseline is recommended if it multiplies the minimum detectable effect by less than this.
_MAX_USEFUL_EFFECT_RATIO = 0.9


def can_block(trial_counts: Iterable[tuple[TaskBaseline, int]], policy: GatePolicy) -> bool:
    """Return whether the worst possible result blocks. `trial_counts` pairs each baseline with its candidate's size."""
    top_ranked = heapq.nlargest(_MAX_WORST_CASE_TASKS, trial_counts, key=lambda entry: _compute_power_rank(*entry))
    comparator = TaskComparator(policy)
    tasks = [
        comparator.compare_task(
            baseline.model_copy(update={"metrics": _get_gated_metrics(baseline)}),
            _build_worst_case_rounds(baseline, trial_count),
        )
        for baseline, trial_count in top_ranked
    ]
    return SuiteComparison(tasks[:1], policy).is_blocking or SuiteComparison(tasks, policy).is_blocking


def find_required_run_count(
    tasks: Sequence[TaskComparison], policy: GatePolicy, resize_baseline: bool = False
) -> int | None:
    """Return the number of runs at which the observed effect sizes would block, or None if 50 are too few.

    With `resize_baseline`, a smaller baseline also grows to that number of runs.
    """
    varying_tasks = [task for task in tasks if any(metric.pair.has_variation for metric in task.metrics.values())]
    candidate_sizes = [metric.pair.candidate.size for task in varying_tasks for metric in task.metrics.values()]
    observed_run_count = min(candidate_sizes, default=0)
    min_run_count = observed_run_count if resize_baseline else observed_run_count + 1
    for run_count in _RUN_COUNT_CHOICES:
        if run_count < min_run_count:
            continue
        resized_tasks = [_resize_task(task, run_count, resize_baseline) for task in varying_tasks]
        if SuiteComparison(resized_tasks, policy).is_blocking:
            return run_count
    return None


def analyze_sensitivity(comparison: SuiteComparison) -> SensitivityAnalysis:
    """Return the minimum detectable effects of `comparison`, for the suite and for one task."""
    test = comparison.significance_test
    policy = comparison.policy
    if test is None:
        return SensitivityAnalysis(summary="No regression met its effect threshold, and any that did would block.")
    metric_name = PASS_RATE if PASS_RATE in test.families else next(iter(test.families))
    pairs = test.get_pairs(metric_name)

    suite_effect = None
    if policy.suite_blocking:
        null_variance = test.permutation_test.compute_null_variance(metric_name)
        # The permutations' variance includes any real change, such as an improvement. That within each side does not.
        if estimate := ChangeEstimator(pairs).estimate_change():
            null_variance = min(null_variance, (estimate.standard_error * len(pairs)) ** 2)
        suite_effect = compute_minimum_detectable_effect(pairs, null_variance, policy.alpha)
    summary = _describe_suite_sensitivity(suite_effect, policy)

    critical_pass_count = None
    if metric_name == PASS_RATE:
        median_pair = sorted(pairs, key=lambda pair: (pair.baseline.size, pair.candidate.size))[len(pairs) // 2]
        suite_test = None if policy.multiplicity == "none" else test.permutation_test
        alpha = test.permutation_alpha if suite_test else policy.alpha
        critical_pass_count = compute_critical_pass_count(suite_test, metric_name, median_pair, alpha)
        summary += " " + _describe_task_sensitivity(critical_pass_count, len(median_pair.candidate.rounds or ()))
    return SensitivityAnalysis(summary=summary, suite_drop=suite_effect, task_passes=critical_pass_count)


def describe_power(baselines: Sequence[TaskBaseline], run_count: int, policy: GatePolicy) -> str:
    """Return text on what `run_count` rounds can detect against `baselines`, and whether larger ones would help."""
    comparator = TaskComparator(policy)
    tasks = [comparator.compare_task(baseline, {PASS_RATE: (1.0,)}) for baseline in baselines if not baseline.is_canary]
    tasks = [task for task in tasks if task.metrics]
    if not tasks:
        return "These baselines have no pass rates to test."

    median_size = median_low(task.metrics[PASS_RATE].baseline.sample_size for task in tasks)
    baseline_size = min(median_size, max(_RUN_COUNT_CHOICES))
    larger_size = max(2 * baseline_size, _MIN_RECOMMENDED_BASELINE_SIZE)
    test_policy = replace(policy, deterministic=False, suite_blocking=True)
    sensitivity = _simulate_sensitivity(tasks, baseline_size, run_count, test_policy)
    larger_sensitivity = _simulate_sensitivity(tasks, larger_size, run_count, test_policy)

    effects = _describe_detectable_effects(sensitivity, run_count)
    text = f"With {format_count(run_count, 'run')} against these baselines, the gate can detect {effects}."
    if baseline_size == 1:
        text += " That assumes a stable agent: one run gives no estimate of variance."
    if not _is_more_sensitive(larger_sensitivity, sensitivity):
        return f"{text}\nMore baseline runs would add little; more tasks or a higher --num-runs would add more."
    larger_effects = _describe_detectable_effects(larger_sensitivity, run_count)
    return f"{text}\nWith {larger_size - baseline_size} more baseline runs ({larger_size} in all): {larger_effects}."


def _get_gated_metrics(baseline: TaskBaseline) -> dict[str, MetricBaseline]:
    score_metrics = {name: baseline.metrics[name] for name in (PASS_RATE, MEAN_SCORE) if name in baseline.metrics}
    return score_metrics or get_thresholded_metrics(baseline)


def _get_worst_value(metric: MetricBaseline) -> float:
    if metric.is_rate or metric.metric_name in (PASS_RATE, MEAN_SCORE):
        return 0.0 if metric.higher_is_better else 1.0
    distance = _UNBOUNDED_WORST_CASE_FACTOR * (1 + abs(metric.baseline_value) + metric.std_deviation)
    return metric.baseline_value + (-distance if metric.higher_is_better else distance)


def _compute_power_rank(baseline: TaskBaseline, trial_count: int) -> float:
    """Return a sort key that increases with the power to detect the task's total failure."""
    metrics = _get_gated_metrics(baseline).values()
    return max(
        (abs(metric.gain(_get_worst_value(metric))) * metric.sample_size * trial_count for metric in metrics), default=0
    )


def _build_worst_case_rounds(baseline: TaskBaseline, trial_count: int) -> dict[str, list[float]]:
    return {name: [_get_worst_value(metric)] * trial_count for name, metric in _get_gated_metrics(baseline).items()}


def _resize_task(task: TaskComparison, run_count: int, resize_baseline: bool) -> TaskComparison:
    metrics = {}
    for metric_name, metric in task.metrics.items():
        baseline = metric.pair.baseline
        if resize_baseline and baseline.size < run_count:
            baseline = _resize_sample(baseline, run_count)
        metrics[metric_name] = _replace_samples(metric, baseline, _resize_sample(metric.pair.candidate, run_count))
    return replace(task, metrics=metrics, task_metrics=None)


def _resize_sample(sample: Sample, size: int) -> Sample:
    """Return a sample of `size` trials that repeats the values, or the summary statistics, of `sample`."""
    if sample.rounds:
        return Sample.from_rounds(tuple(islice(cycle(drop_missing_values(sample.rounds)), size)))
    if sample.is_rate:
        return Sample.from_counts(round(sample.mean * size), size)
    return replace(sample, size=size)


def _replace_samples(metric: MetricComparison, baseline: Sample, candidate: Sample) -> MetricComparison:
    return replace(metric, pair=replace(metric.pair, baseline=baseline, candidate=candidate))


def _simulate_sensitivity(
    tasks: Sequence[TaskComparison], baseline_size: int, run_count: int, policy: GatePolicy
) -> SensitivityAnalysis:
    """Return the median suite effect and the least favorable task effect of a few simulated runs.

    In a small suite, the results of the other tasks decide whether a borderline task is significant.
    """
    rng = Random(0)
    simulation_count = min(max(_MAX_SIMULATED_TASKS // len(tasks), 1), _MAX_SIMULATED_RUNS)
    analyses = [_simulate_run(tasks, baseline_size, run_count, policy, rng) for _ in range(simulation_count)]
    analyses.sort(key=lambda analysis: analysis.suite_drop or inf)
    pass_counts = [analysis.task_passes for analysis in analyses if analysis.task_passes is not None]
    task_passes = min(pass_counts) if len(pass_counts) == len(analyses) else None
    return analyses[len(analyses) // 2].model_copy(update={"task_passes": task_passes})


def _simulate_run(
    tasks: Sequence[TaskComparison], baseline_size: int, run_count: int, policy: GatePolicy, rng: Random
) -> SensitivityAnalysis:
    """Analyze one simulated run under the null hypothesis, with both samples drawn at each task's stored pass rate."""
    simulated_tasks = []
    for task in tasks:
        metric = task.metrics[PASS_RATE]
        baseline = _draw_bernoulli_sample(metric.pair.baseline.mean, baseline_size, rng)
        candidate = _draw_bernoulli_sample(metric.pair.baseline.mean, run_count, rng)
        simulated_tasks.append(replace(task, metrics={PASS_RATE: _replace_samples(metric, baseline, candidate)}))
    return analyze_sensitivity(SuiteComparison(simulated_tasks, policy))


def _draw_bernoulli_sample(probability: float, size: int, rng: Random) -> Sample:
    return Sample.from_rounds(tuple(float(rng.random() < probability) for _ in range(size)))


def _is_more_sensitive(analysis: SensitivityAnalysis, reference: SensitivityAnalysis) -> bool:
    if (analysis.suite_drop or inf) < _MAX_USEFUL_EFFECT_RATIO * (reference.suite_drop or inf):
        return True
    if analysis.task_passes is None:
        return False
    return reference.task_passes is None or analysis.task_passes > reference.task_passes


def _describe_suite_sensitivity(suite_effect: float | None, policy: GatePolicy) -> str:
    if not policy.suite_blocking:
        return "A suite-wide regression could have been missed: suite blocking is off."
    if suite_effect:
        return (
            f"The minimum detectable suite-wide effect is about {format_percent(suite_effect)} of the baseline: "
            "a smaller regression could have been missed."
        )
    return "A suite-wide regression of any size could have been missed."


def _describe_task_sensitivity(critical_pass_count: int | None, run_count: int) -> str:
    if critical_pass_count is None:
        return "No regression in a single task can be significant at this sample size."
    if critical_pass_count == 0:
        return f"A single stable task blocks only if it fails all of its {format_count(run_count, 'run')}."
    failure_count = run_count - critical_pass_count
    return f"A single stable task blocks only if it fails at least {failure_count} of {run_count} runs."


def _describe_detectable_effects(analysis: SensitivityAnalysis, run_count: int) -> str:
    suite_text = "no suite-wide regression"
    if analysis.suite_drop:
        suite_text = f"a suite-wide regression of about {format_percent(analysis.suite_drop)}"
    if analysis.task_passes is None:
        return f"{suite_text}, and no regression in a single task"
    return f"{suite_text}, and one stable task that fails {run_count - analysis.task_passes} of {run_count}"

"""Seeded synthetic suites, evaluated by the real gate and the real adaptive scheduler."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tracelens.baselines.records import MetricBaseline, TaskBaseline
from tracelens.core.metrics import COST, LATENCY, TOKENS
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.core.trial import TrialKind
from tracelens.execution.schedule import RoundRobinSchedule
from tracelens.gate.adaptive_sampling import AdaptiveScheduler
from tracelens.gate.baseline_rules import find_inconclusive_reasons
from tracelens.gate.policy import GatePolicy
from tracelens.gate.sequential_design import compare_with_baselines
from tracelens.gate.worst_case import check_worst_case

# The first two are null hypotheses; the others are regressions.
SCENARIOS = ("unchanged", "correlated", "one_broken", "five_flaky", "broad_drop")
# Null hypotheses in which a task's trials are not independent. In `cached`, both runs repeat their first round.
CACHING_SCENARIOS = ("cached", "cached_baseline", "cached_candidate")
DEPENDENT_TRIAL_SCENARIOS = ("outage", *CACHING_SCENARIOS)
# Other regressions are `one_degraded`, `slice_halved` with `slice_count`, and `tokens_rise` with `limits`.
MODES = ("fixed", "adaptive")
DEFAULT_CONCURRENCY = 5

# Each group is (fraction of tasks, minimum pass rate, maximum pass rate). Group 0 is stable, and group 1 is flaky.
TASK_MIXES = {
    "standard": ((0.6, 0.99, 0.99), (0.3, 0.5, 0.95), (0.1, 0.0, 0.3)),
    "reliable": ((0.9, 0.999, 0.999), (0.1, 0.8, 0.98)),
    "flaky": ((0.2, 0.95, 0.95), (0.6, 0.3, 0.9), (0.2, 0.0, 0.3)),
    "uniform": ((1.0, 0.8, 0.8),),
}
# For each metric: its median, and the standard deviation of its logarithm between tasks and within a task. These are
# typical of four models on the airline and telecom domains of tau2-bench, whose residuals have a kurtosis of about 6.
RESOURCE_DISTRIBUTIONS = {TOKENS: (90_000, 0.44, 0.36), COST: (0.08, 0.44, 0.36), LATENCY: (90_000, 0.36, 0.48)}
MAX_INCREASE = 0.25
TOKENS_RISE_FACTOR = 1.5


@dataclass(frozen=True)
class SuiteSpec:
    task_count: int = 100
    baseline_run_count: int = 10
    candidate_run_count: int = 5
    task_mix: str = "standard"
    score_type: str = "binary"
    """`binary`; `continuous`, distributed around the task's pass rate; or `two_graders`, in steps of 0.5."""
    summary_baselines: bool = False
    """Baselines store summary statistics, without trial values."""
    infra_error_rate: float = 0.0
    unequal_baselines: bool = False
    """Each task's baseline has from 2 to `baseline_run_count` trials."""
    concurrency: int = DEFAULT_CONCURRENCY
    outage_call_count: int = 20
    outage_probability: float = 1 / 500
    """In the scenario `outage`, the probability that an outage starts at each call."""
    slice_count: int = 0
    slice_layout: str = "even"
    """`even` categories; `uneven` ones, whose sizes follow Zipf's law; or `overlapping`, which adds as many tags."""
    limits: tuple[str, ...] = ()
    """The metrics of `RESOURCE_DISTRIBUTIONS` that trials have, each with a limit of `MAX_INCREASE`."""


@dataclass(frozen=True)
class SimulatedSuite:
    """The baselines of a suite, and the results that the candidate's trials would have."""

    spec: SuiteSpec
    baselines: dict[str, TaskBaseline]
    scores: np.ndarray
    values: dict[str, np.ndarray]
    slices: list[tuple[str, ...]]
    outage_calls: set[int]
    draw_score: Callable[[int, int], float]

    def run(self, adaptive):
        """Return the metrics of the trials that a run would schedule, and its gate policy."""
        policy = GatePolicy(max_increase=dict.fromkeys(self.spec.limits, MAX_INCREASE))
        options = {"policy": policy, "slices": self.slices, "values": self.values, "draw_score": self.draw_score}
        return run_trials(self.baselines, self.scores, adaptive, self.outage_calls, self.spec.concurrency, **options)


def generate_suite(spec, scenario, seed):
    baseline_scores, scores, pass_rates, slices = _generate_tasks(spec, scenario, seed)
    baseline_values, values = _generate_resource_values(spec, scenario, seed)
    baselines = build_baselines(baseline_scores, spec.summary_baselines, baseline_values)

    def draw_score(task_index, run_index):
        if scenario in ("cached", "cached_candidate"):
            return float(scores[task_index, 0])
        rng = np.random.default_rng([seed, 2, task_index, run_index])
        if rng.random() < spec.infra_error_rate:
            return math.nan
        return float(compute_scores(spec, pass_rates[[task_index]], rng.random(1), rng)[0])

    outage_calls = generate_outage_calls(spec, scenario, seed)
    return SimulatedSuite(spec, baselines, scores, values, slices, outage_calls, draw_score)


def generate_scores(spec, scenario, seed):
    """Return baseline and candidate scores, indexed by task and run. NaN marks an infrastructure error.

    The candidate's outages depend on its schedule, so `run_trials` applies them.
    """
    return _generate_tasks(spec, scenario, seed)[:2]


def compute_scores(spec, pass_rates, noise, rng):
    """Return the scores of trials with `pass_rates`. `noise` is uniform, and has the same shape."""
    if spec.score_type == "continuous":
        return np.clip(pass_rates + 0.1 * np.log(noise) + 0.1, 0, 1)  # left-skewed
    scores = (noise < pass_rates).astype(float)
    if spec.score_type == "two_graders":
        return np.maximum(scores, 0.5 * (rng.random(noise.shape) < 0.7))
    return scores


def _generate_tasks(spec, scenario, seed):
    """Return the baseline's scores, the candidate's scores, the candidate's pass rates, and each task's slices."""
    rng = np.random.default_rng(seed)
    task_count = spec.task_count
    baseline_run_count = spec.baseline_run_count
    shape = (task_count, baseline_run_count + spec.candidate_run_count)

    groups = np.array(TASK_MIXES[spec.task_mix])
    group_indices = np.searchsorted(np.cumsum(groups[:, 0]), (np.arange(task_count) + 0.5) / task_count)
    task_pass_rates = rng.uniform(groups[group_indices, 1], groups[group_indices, 2])
    pass_rates = np.repeat(task_pass_rates[:, None], shape[1], axis=1)
    stable_tasks = np.flatnonzero(group_indices == 0)
    flaky_tasks = np.flatnonzero(group_indices == 1)
    slices = _generate_slices(spec, seed)

    noise = rng.random(shape)
    if scenario == "correlated":
        noise[flaky_tasks[: max(task_count // 5, 2)]] = rng.random(shape[1])
    elif scenario == "one_broken":
        pass_rates[stable_tasks[:1], baseline_run_count:] = 0
    elif scenario == "one_degraded":
        pass_rates[stable_tasks[:1], baseline_run_count:] = 0.3
    elif scenario == "five_flaky":
        pass_rates[stable_tasks[:5], baseline_run_count:] = 0.4
    elif scenario == "broad_drop":
        pass_rates[:, baseline_run_count:] *= 0.9
    elif scenario == "slice_halved":
        halved_slice = f"category:c{seed % spec.slice_count}"
        pass_rates[[halved_slice in names for names in slices], baseline_run_count:] *= 0.5
    else:
        assert scenario in ("unchanged", "tokens_rise", *DEPENDENT_TRIAL_SCENARIOS), scenario
    scores = compute_scores(spec, pass_rates, noise, rng)

    if scenario in ("cached", "cached_baseline"):
        scores[:, :baseline_run_count] = scores[:, [0]]
    if scenario in ("cached", "cached_candidate"):
        scores[:, baseline_run_count:] = scores[:, [baseline_run_count]]

    is_excluded = rng.random(shape) < spec.infra_error_rate
    is_excluded[:, [0, -1]] = False
    if spec.unequal_baselines:
        sample_sizes = rng.integers(2, baseline_run_count + 1, (task_count, 1))
        is_excluded[:, :baseline_run_count] |= np.arange(baseline_run_count) >= sample_sizes
    scores[is_excluded] = np.nan

    task_order = rng.permutation(task_count)
    baseline_scores = scores[task_order, :baseline_run_count]
    if scenario == "outage":
        for call_index in _draw_outage_calls(spec, baseline_scores.size, rng):
            run_index, task_index = divmod(call_index, task_count)
            baseline_scores[task_index, run_index] = 0
    ordered_slices = [slices[index] for index in task_order]
    return baseline_scores, scores[task_order, baseline_run_count:], pass_rates[task_order, -1], ordered_slices


def _generate_slices(spec, seed):
    """Return the slice names of each task, which are independent of its pass rate."""
    if not spec.slice_count:
        return [()] * spec.task_count
    rng = np.random.default_rng([seed, 3])
    weights = 1 / np.arange(1, spec.slice_count + 1) if spec.slice_layout == "uneven" else np.ones(spec.slice_count)
    quantiles = (rng.permutation(spec.task_count) + 0.5) / spec.task_count
    slices = [(f"category:c{index}",) for index in np.searchsorted(np.cumsum(weights) / weights.sum(), quantiles)]
    if spec.slice_layout != "overlapping":
        return slices
    has_tag = rng.random((spec.task_count, spec.slice_count)) < 2 / spec.slice_count
    tags = [tuple(f"tag:g{index}" for index in np.flatnonzero(row)) for row in has_tag]
    return [categories + task_tags for categories, task_tags in zip(slices, tags, strict=True)]


def _generate_resource_values(spec, scenario, seed):
    """Return the baseline's and the candidate's values of each limited metric, indexed by task and run."""
    rng = np.random.default_rng([seed, 4])
    shape = (spec.task_count, spec.baseline_run_count + spec.candidate_run_count)
    baseline_values, candidate_values = {}, {}
    for name in spec.limits:
        median, between_deviation, within_deviation = RESOURCE_DISTRIBUTIONS[name]
        task_effects = rng.normal(0, between_deviation, (spec.task_count, 1))
        values = median * np.exp(task_effects + rng.laplace(0, within_deviation / math.sqrt(2), shape))
        baseline_values[name], candidate_values[name] = np.hsplit(values, [spec.baseline_run_count])
    if scenario == "tokens_rise":
        candidate_values[TOKENS] *= TOKENS_RISE_FACTOR
    return baseline_values, candidate_values


def generate_outage_calls(spec, scenario, seed):
    """Return the indexes of the candidate's agent calls that raise, in the order in which the calls start."""
    if scenario != "outage":
        return set()
    return _draw_outage_calls(spec, spec.task_count * spec.candidate_run_count, np.random.default_rng([seed, 1]))


def _draw_outage_calls(spec, call_count, rng):
    start_indexes = np.flatnonzero(rng.random(call_count) < spec.outage_probability).tolist()
    return {index for start in start_indexes for index in range(start, min(start + spec.outage_call_count, call_count))}


def classify_score(score):
    if math.isnan(score):
        return TrialKind.INFRA
    return TrialKind.PASSED if score > 0.5 else TrialKind.AGENT


def build_baselines(scores, summary_only, resource_values=None):
    values_by_metric = {"pass_rate": scores > 0.5, "mean_score": scores, **(resource_values or {})}
    sample_sizes = (~np.isnan(scores)).sum(axis=1)
    metrics_by_task = [{} for _ in scores]
    for metric_name, all_values in values_by_metric.items():
        values = np.where(np.isnan(scores), np.nan, all_values)
        means = np.nanmean(values, axis=1)
        variances = np.nansum((values - means[:, None]) ** 2, axis=1) / np.maximum(sample_sizes - 1, 1)
        deviations = np.sqrt(variances)
        rounds = np.where(np.isnan(values), None, values).tolist()
        for index, metrics in enumerate(metrics_by_task):
            metrics[metric_name] = MetricBaseline(
                metric_name=metric_name,
                baseline_value=float(means[index]),
                std_deviation=float(deviations[index]),
                sample_size=int(sample_sizes[index]),
                higher_is_better=metric_name not in RESOURCE_DISTRIBUTIONS,
                rounds=None if summary_only else rounds[index],
            )
    return {
        f"t{index}": TaskBaseline(task_id=f"t{index}", metrics=metrics) for index, metrics in enumerate(metrics_by_task)
    }


def run_trials(
    baselines,
    scores,
    adaptive,
    outage_calls=(),
    concurrency=DEFAULT_CONCURRENCY,
    *,
    policy=None,
    slices=None,
    values=None,
    draw_score=None,
):
    """Return the metrics of the trials that a run would schedule, and its gate policy.

    Trials finish in the order in which they start. The agent raises in the calls whose index is in `outage_calls`.
    `draw_score(task_index, run_index)` supplies the trials beyond `scores`. By default, each task's scores repeat.
    """
    run_count = scores.shape[1]
    score_rows = scores.tolist()
    value_rows = {name: rounds.tolist() for name, rounds in (values or {}).items()}
    task_indexes = {task_id: index for index, task_id in enumerate(baselines)}
    tasks = {task_id: TaskMetrics(slices=slices[index] if slices else ()) for task_id, index in task_indexes.items()}
    run_metrics = RunMetrics(tasks)
    policy = replace(policy or GatePolicy(), adaptive_runs=run_count if adaptive else None)
    schedule = AdaptiveScheduler(run_metrics, baselines, policy) if adaptive else RoundRobinSchedule(tasks, run_count)

    def get_score(task_index, run_index):
        if run_index >= run_count and draw_score:
            return draw_score(task_index, run_index)
        return score_rows[task_index][run_index % run_count]

    running_trials = deque()
    call_index = 0
    while True:
        while len(running_trials) < concurrency and (trial_key := schedule.get_next_trial()):
            running_trials.append(trial_key)
        if not running_trials:
            return run_metrics, policy
        task_id, run_index = running_trials.popleft()
        task, task_index = tasks[task_id], task_indexes[task_id]
        is_agent_error = call_index in outage_calls
        score = 0.0 if is_agent_error else get_score(task_index, run_index)
        task.record_trial(run_index, classify_score(score), score)
        task.record_start(run_index, call_index, is_agent_error)
        if value_rows and not is_agent_error and not math.isnan(score):
            trial_values = {name: rows[task_index][run_index % run_count] for name, rows in value_rows.items()}
            task.record_values(run_index, trial_values)
        schedule.mark_finished((task_id, run_index))
        call_index += 1


def compute_status(run_metrics, baselines, policy):
    """Return the status of `evaluate_gate` without its per-task details, which cost most. A test checks equality."""
    comparison = compare_with_baselines(run_metrics, baselines, policy)
    if comparison.is_blocking:
        return "blocked"
    if comparison.inconclusive_reason:
        return "unevaluable"
    # After an early stop with budget left, the gate would only repeat the scheduler's stopping rule.
    is_futile = comparison.stopped_early and (
        run_metrics.count_trial_kinds().total() < policy.adaptive_runs * len(run_metrics.tasks)
    )
    if not is_futile and find_inconclusive_reasons(run_metrics, baselines, policy, comparison).reasons:
        return "unevaluable"
    return "unevaluable" if check_worst_case(run_metrics, baselines, policy) else "passed"


def simulate_runs(spec, scenario, seeds, modes=MODES):
    """Return, for each mode, the fractions of `blocked` and `unevaluable` runs, and the mean `trial_count`."""
    rows_by_mode = {mode: [] for mode in modes}
    for seed in seeds:
        suite = generate_suite(spec, scenario, seed)
        for mode, rows in rows_by_mode.items():
            run_metrics, policy = suite.run(adaptive=mode == "adaptive")
            status = compute_status(run_metrics, suite.baselines, policy)
            rows.append((status == "blocked", status == "unevaluable", run_metrics.count_trial_kinds().total()))
    columns = ("blocked", "unevaluable", "trial_count")
    return {
        mode: dict(zip(columns, np.mean(rows, axis=0).tolist(), strict=True)) for mode, rows in rows_by_mode.items()
    }

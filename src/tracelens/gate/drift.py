"""The rule that small regressions cannot add up over saves: a run is also tested against the reference level.

A task's reference level is its baseline, until a save replaces that without an explicit decision. The test is for
the suite as a whole, and includes the tasks that have no separate reference level: selecting those whose results
changed would bias it. Import this module on use, because it imports NumPy.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import comb
from statistics import median_low

from tracelens.baselines.records import TaskBaseline
from tracelens.core.metrics import LATENCY, MEAN_SCORE, PASS_RATE
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.gate.adjusted_tests import meets_total_threshold
from tracelens.gate.alpha_spending import divide_alpha
from tracelens.gate.limits import LimitComparison, compare_limits
from tracelens.gate.metric_changes import build_effect_fields, build_mean_effect_fields
from tracelens.gate.outages import exclude_trials, find_outage_trials
from tracelens.gate.planned_rounds import select_final_rounds
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.task_comparison import (
    BaselinesByTask,
    MetricComparison,
    compare_tasks,
    pair_values,
    uses_significance_test,
)
from tracelens.gate.verdict import SuiteChange
from tracelens.statistics.change_intervals import compute_change_interval
from tracelens.statistics.descriptive import FLOAT_TOLERANCE, compute_mean
from tracelens.statistics.identical_rounds import find_identical_rounds
from tracelens.statistics.permutation_statistics import LimitedPairs
from tracelens.statistics.permutation_test import PairsByMetric, PermutationTest, RegressionScope
from tracelens.statistics.samples import Sample, SamplePair

_SCORE_METRICS = (PASS_RATE, MEAN_SCORE)


@dataclass(frozen=True)
class DriftResult:
    reasons: list[Reason] = field(default_factory=list)
    changes: list[SuiteChange] = field(default_factory=list)


def has_reference_level(baselines: BaselinesByTask, run_metrics: RunMetrics, policy: GatePolicy) -> bool:
    """Return whether the drift test applies. That does not depend on the result of any trial."""
    metric_names = _list_tested_metrics(policy)
    return any(
        not baseline.reference.keys().isdisjoint(metric_names) and uses_significance_test(baseline, task)
        for task_id, task in run_metrics.tasks.items()
        if (baseline := baselines.get(task_id))
    )


def check_drift(
    run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy, is_blocked: bool = False
) -> DriftResult:
    """Compare the run with the reference level. The changes are only listed if the run already `is_blocked`."""
    if not has_reference_level(baselines, run_metrics, policy):
        return DriftResult()
    comparison = _ReferenceComparison(run_metrics, baselines, policy)
    changes = comparison.build_changes()
    if is_blocked or not comparison.is_complete:
        return DriftResult(changes=changes)

    p_values = comparison.compute_p_values()
    drifted_names = comparison.select_significant(p_values)
    if drifted_names and (outage_trials := find_outage_trials(run_metrics, policy.alpha)):
        retest = _ReferenceComparison(exclude_trials(run_metrics, outage_trials), baselines, policy)
        if not retest.select_significant(retest.compute_p_values()):
            return DriftResult([Reason(ReasonCode.SUSPECTED_OUTAGE, {"error_count": len(outage_trials)})], changes)

    for change in changes:
        if not policy.deterministic:
            change.p_value_adjusted = p_values.get(change.metric_name)
        change.blocking = change.is_significant = change.established = change.metric_name in drifted_names
    # A decrease in the pass rate is also one in the score.
    reported_names = set(drifted_names) - {MEAN_SCORE} if PASS_RATE in drifted_names else drifted_names
    reasons = [comparison.build_reason(change) for change in changes if change.metric_name in reported_names]
    return DriftResult(reasons, changes)


def has_drift(run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> bool:
    """Return whether `check_drift` would return a reason, without building its changes."""
    if not has_reference_level(baselines, run_metrics, policy):
        return False
    comparison = _ReferenceComparison(run_metrics, baselines, policy)
    return comparison.is_complete and bool(comparison.select_significant(comparison.compute_p_values()))


def build_suite_test(pairs_by_metric: PairsByMetric, limits: Sequence[LimitComparison] = ()) -> PermutationTest:
    """Return the test of each metric's total, and of `limits`. Identical rounds count as one observation."""
    if identical_rounds := find_identical_rounds(pairs_by_metric):
        pairs_by_metric = {
            name: [identical_rounds.collapse_pair(pair) for pair in pairs] for name, pairs in pairs_by_metric.items()
        }
    limit_inputs: dict[Hashable, LimitedPairs] = {tested.limit: tested.build_test_input() for tested in limits}
    return PermutationTest(pairs_by_metric, [RegressionScope.SUITE], limits=limit_inputs)


class _ReferenceComparison:
    """The planned rounds that all tested tasks completed, paired with the tasks' reference levels."""

    def __init__(self, run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> None:
        self._baselines = baselines
        self._policy = policy
        self._drift_alpha = divide_alpha(policy.alpha, has_drift_test=True).drift
        tasks, self.is_complete = _select_rounds(run_metrics, baselines, policy)
        metric_names = {*_SCORE_METRICS, *_list_tested_metrics(policy)}
        references = {task_id: _build_reference(baselines[task_id], metric_names) for task_id in tasks}
        self._tasks = compare_tasks(RunMetrics(tasks), references, policy)

        # For the other metrics, the test against the baselines is the same test.
        moved_names = {name for task in self._tasks for name in baselines[task.task_id].reference}
        tested_names = moved_names.intersection(_list_tested_metrics(policy))
        self._scores = {
            name: metrics
            for name in _SCORE_METRICS
            if name in tested_names
            and (metrics := {task.task_id: task.metrics[name] for task in self._tasks if name in task.metrics})
        }
        self._limits = [
            tested for tested in compare_limits(self._tasks, policy) if tested.limit.metric_name in tested_names
        ]

    def compute_p_values(self) -> dict[str, float]:
        """Return the p-value of each metric that is past its threshold or limit, adjusted for drift's share of `alpha`.

        It is 0 for a deterministic agent's metric, which needs no test.
        """
        score_names = [name for name, metrics in self._scores.items() if meets_total_threshold([*metrics.values()])]
        limits = [tested.limit for tested in self._limits if tested.is_past_limit_with_margin]
        p_values = {}
        if self._policy.deterministic:
            limited_names = [tested.limit.metric_name for tested in self._limits if tested.is_past_limit]
            p_values = dict.fromkeys([*score_names, *(name for name in limited_names if name != LATENCY)], 0.0)
            score_names = []
            limits = [limit for limit in limits if limit.metric_name == LATENCY]
        if score_names or limits:
            test = self._build_test()
            p_values |= {name: test.compute_adjusted_p_value(name, RegressionScope.SUITE) for name in score_names}
            p_values |= {limit.metric_name: test.compute_limit_p_value(limit) for limit in limits}
        scale = self._policy.alpha / self._drift_alpha
        return {name: min(p_value * scale, 1.0) for name, p_value in p_values.items()}

    def select_significant(self, p_values: Mapping[str, float]) -> list[str]:
        return [name for name, p_value in p_values.items() if p_value <= self._policy.alpha + FLOAT_TOLERANCE]

    def build_changes(self) -> list[SuiteChange]:
        changes = [_build_score_change(name, [*metrics.values()]) for name, metrics in self._scores.items()]
        # A metric can have a limit in each direction.
        for name, pairs in {tested.limit.metric_name: tested.value_pairs for tested in self._limits}.items():
            reference_mean = compute_mean([pair.baseline.mean for pair in pairs])
            candidate_mean = compute_mean([pair.candidate.mean for pair in pairs])
            delta = candidate_mean - reference_mean
            is_limited = name in (self._policy.max_increase if delta > 0 else self._policy.max_decrease)
            fields = build_effect_fields(name, reference_mean, candidate_mean, abs(delta) if is_limited else 0.0)
            interval = compute_change_interval(pairs, may_be_rate=False)
            changes.append(SuiteChange(**fields, tasks=len(pairs), delta_interval=interval, established=False))
        return changes

    def build_reason(self, change: SuiteChange) -> Reason:
        baselines = (self._baselines[task.task_id] for task in self._tasks)
        levels = [level for baseline in baselines if (level := baseline.reference.get(change.metric_name))]
        # A save does not rewrite a task whose results are equal, so one decision can leave several origins.
        origin_counts = Counter((level.saved_at.date(), level.git_commit) for level in levels)
        (saved_on, git_commit), origin_count = origin_counts.most_common(1)[0]
        values = {
            "metric_name": change.metric_name,
            "reference_mean": change.baseline_mean,
            "candidate_mean": change.current_mean,
            "saved_on": saved_on,
            "git_commit": git_commit,
            "has_several_ages": 2 * origin_count <= len(levels),
        }
        return Reason(ReasonCode.DRIFT, values)

    def _pair_values(self, metric_name: str) -> dict[str, SamplePair]:
        return {
            task.task_id: pair
            for task in self._tasks
            if task.task_metrics
            for pair in pair_values([(task.baseline, task.task_metrics)], metric_name)
        }

    def _build_test(self) -> PermutationTest:
        pairs_by_metric = {}
        for name, metrics in self._scores.items():
            pairs = {task_id: metric.pair for task_id, metric in metrics.items()}
            # The samples of a lower-is-better score are inverted, unlike its stored rounds.
            can_pool = all(metric.baseline.higher_is_better for metric in metrics.values())
            pairs_by_metric[name] = self._pool_rounds(name, pairs) if can_pool else list(pairs.values())
        limits = []
        for tested in self._limits:
            name = tested.limit.metric_name
            if _count_permutations(tested.value_pairs) >= 1 / self._drift_alpha:
                limits.append(tested)
            else:
                limits.append(LimitComparison(tested.limit, self._pool_rounds(name, self._pair_values(name))))
        return build_suite_test(pairs_by_metric, limits)

    def _pool_rounds(self, metric_name: str, pairs_by_task: Mapping[str, SamplePair]) -> list[SamplePair]:
        """Add the baselines' rounds to the candidate's if only that gives enough permutations to be significant.

        Under the null hypothesis, the rounds of the reference, the baseline and the candidate are all exchangeable.
        """
        pairs = list(pairs_by_task.values())
        min_permutation_count = 1 / self._drift_alpha
        if _count_permutations(pairs) >= min_permutation_count:
            return pairs
        pooled_pairs = []
        for task_id, pair in pairs_by_task.items():
            baseline_rounds = self._baselines[task_id].metrics[metric_name].rounds
            if not baseline_rounds:
                return pairs
            pooled_sample = Sample.from_rounds((*baseline_rounds, *(pair.candidate.rounds or ())))
            pooled_pairs.append(replace(pair, candidate=pooled_sample))
        return pooled_pairs if _count_permutations(pooled_pairs) >= min_permutation_count else pairs


def _build_reference(baseline: TaskBaseline, metric_names: Collection[str]) -> TaskBaseline:
    """Return the reference level of only `metric_names`. Copying the others is slow in a large suite."""
    metrics = {name: baseline.get_reference_metric(name) for name in baseline.metrics if name in metric_names}
    return baseline.model_copy(update={"metrics": metrics})


def _select_rounds(
    run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy
) -> tuple[dict[str, TaskMetrics], bool]:
    """Return the tested tasks without an adaptive run's repeats, and whether they have all the planned rounds."""
    tasks = {
        task_id: task
        for task_id, task in run_metrics.tasks.items()
        if uses_significance_test(baselines.get(task_id), task)
    }
    if not policy.adaptive_runs:
        return tasks, True
    if final := select_final_rounds(run_metrics, baselines, policy.adaptive_runs):
        return {task_id: final.tasks[task_id] for task_id in tasks}, True
    round_count = min(policy.adaptive_runs, *(task.contiguous_run_count for task in tasks.values()))
    tasks = {task_id: task.select_first_rounds(round_count) for task_id, task in tasks.items()}
    return tasks, policy.deterministic and round_count > 0


def _build_score_change(metric_name: str, metrics: Sequence[MetricComparison]) -> SuiteChange:
    change = SuiteChange(**build_mean_effect_fields(metric_name, metrics), established=False)
    if all(metric.baseline.higher_is_better for metric in metrics):  # otherwise the samples are inverted
        change.delta_interval = compute_change_interval([metric.pair for metric in metrics])
    return change


def _list_tested_metrics(policy: GatePolicy) -> list[str]:
    score_names = _SCORE_METRICS if policy.suite_blocking else ()
    return [*score_names, *policy.max_increase, *policy.max_decrease]


def _count_permutations(pairs: Sequence[SamplePair]) -> int:
    return comb(*median_low((pair.total_size, pair.candidate.size) for pair in pairs))

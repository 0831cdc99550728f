"""The sequential design that lets an adaptive run block early without raising the false positive rate.

A run can block in four ways, each at a share of `alpha` that is fixed before the first trial:

1. Screening: one task has had all its runs, and is significant after a Bonferroni correction for all tasks.
2. The interim analysis: half of the rounds are complete, and the permutation test is significant.
3. The final analysis: all rounds are complete, and the permutation test is significant. It shares its level with 1.
4. Confirmation: one task is significant after more trials than its number of runs. See `confirmation.py`.

Skipping trials can only prevent one of these events, so no sampling rule adds a false positive, however it depends on
the results. `planned_rounds.py` has the one case in which the final analysis does without a trial.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import comb
from statistics import median_low

from tracelens.baselines.records import TaskBaseline
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.gate.alpha_spending import AlphaShares, divide_alpha
from tracelens.gate.confirmation import ConfirmationTest, can_confirm
from tracelens.gate.drift import has_reference_level
from tracelens.gate.identical_rounds import retest_identical_rounds
from tracelens.gate.outages import exclude_trials, find_outage_trials
from tracelens.gate.planned_rounds import select_final_rounds, select_planned_rounds
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import Reason, ReasonCode
from tracelens.gate.significance import MetricKey, SuiteComparison
from tracelens.gate.task_comparison import (
    BaselinesByTask,
    compare_tasks,
    get_comparable_metrics,
    uses_significance_test,
)
from tracelens.statistics.null_distribution import MIN_P_VALUE


def compare_with_baselines(run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> SuiteComparison:
    """Test a run of either kind: adaptive, or with a fixed number of rounds.

    The trials of a suspected outage count as failures, but a regression that blocks only with them is inconclusive.
    """
    comparison = _analyze_run(run_metrics, baselines, policy)
    if not comparison.is_blocking:
        return comparison
    outage_trials = find_outage_trials(run_metrics, policy.alpha)
    if outage_trials and not _analyze_run(exclude_trials(run_metrics, outage_trials), baselines, policy).is_blocking:
        comparison.inconclusive_reason = Reason(ReasonCode.SUSPECTED_OUTAGE, {"error_count": len(outage_trials)})
    return comparison


def _analyze_run(run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> SuiteComparison:
    if policy.adaptive_runs:
        return SequentialDesign(run_metrics, baselines, policy).analyze_run(run_metrics)
    alpha_shares = divide_alpha(policy.alpha, has_drift_test=has_reference_level(baselines, run_metrics, policy))
    final_policy = replace(policy, alpha=alpha_shares.final)
    return retest_identical_rounds(SuiteComparison(compare_tasks(run_metrics, baselines, policy), final_policy))


class SequentialDesign:
    """The planned analyses and their alpha spending. They depend on the tasks of `run_metrics`, not on its results."""

    def __init__(self, run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> None:
        self._baselines = baselines
        self._policy = policy
        self.max_run_count = policy.adaptive_runs or 1
        self.tested_task_ids = [
            task_id
            for task_id, task in run_metrics.tasks.items()
            if uses_significance_test(baselines.get(task_id), task)
        ]

        baseline_size = median_low(
            [_get_baseline_size(baselines[task_id], run_metrics.tasks[task_id]) for task_id in self.tested_task_ids]
            or [0]
        )
        max_shares = divide_alpha(policy.alpha, has_confirmation=True, has_interim_analysis=True)
        self.interim_run_count: int | None = None
        """The number of rounds in the interim analysis, or None if there is none."""
        if not policy.deterministic:
            self.interim_run_count = _plan_interim_analysis(self.max_run_count, baseline_size, max_shares.interim)
        self.alpha_shares = divide_alpha(
            policy.alpha,
            has_drift_test=has_reference_level(baselines, run_metrics, policy),
            has_confirmation=self._can_confirm(baseline_size, max_shares),
            has_interim_analysis=self.interim_run_count is not None,
        )
        self._interim_policy = replace(policy, alpha=self.alpha_shares.interim)

        screened_task_count = 0 if policy.multiplicity == "none" else len(self.tested_task_ids)
        self._final_policy = replace(policy, alpha=self.alpha_shares.final, screened_task_count=screened_task_count)
        self._can_screen = screened_task_count * MIN_P_VALUE <= self.alpha_shares.final

    def analyze_run(self, run_metrics: RunMetrics) -> SuiteComparison:
        """Return the final analysis or, for an incomplete run, the screening, unless only the interim one blocks.

        Either includes the confirmed regressions.
        """
        confirmation = self.create_confirmation_test(run_metrics)
        confirmed = confirmation.find_regressions() if confirmation else {}
        if final_rounds := select_final_rounds(run_metrics, self._baselines, self.max_run_count):
            comparison = self._compare(final_rounds, self._final_policy, confirmed=confirmed)
        else:
            comparison = self.screen_tasks(run_metrics, confirmed)
        comparison = retest_identical_rounds(comparison)
        if comparison.is_blocking or not self._has_interim_rounds(run_metrics):
            return comparison
        interim_comparison = retest_identical_rounds(self.run_interim_analysis(run_metrics))
        return interim_comparison if interim_comparison.is_blocking else comparison

    def create_confirmation_test(self, run_metrics: RunMetrics) -> ConfirmationTest | None:
        """Return None if the design has no confirmation."""
        if not self.alpha_shares.confirmation:
            return None
        alpha = self.alpha_shares.confirmation
        return ConfirmationTest(run_metrics, self._baselines, self._policy, self.tested_task_ids, alpha)

    def screen_tasks(
        self, run_metrics: RunMetrics, confirmed: Mapping[MetricKey, float] | None = None
    ) -> SuiteComparison:
        """Test each task that has had all its runs, separately."""
        run_metrics = select_planned_rounds(run_metrics, self.max_run_count)
        completed_task_ids = {
            task_id for task_id, task in run_metrics.tasks.items() if len(task.kinds) >= self.max_run_count
        }
        if not self._can_screen:
            completed_task_ids.difference_update(self.tested_task_ids)
        return self._compare(run_metrics, self._final_policy, completed_task_ids, confirmed)

    def run_interim_analysis(self, run_metrics: RunMetrics) -> SuiteComparison:
        run_count = self.interim_run_count or self.max_run_count
        tasks = {task_id: run_metrics.tasks[task_id].select_first_rounds(run_count) for task_id in self.tested_task_ids}
        return self._compare(replace(run_metrics, tasks=tasks), self._interim_policy)

    def _can_confirm(self, baseline_size: int, max_shares: AlphaShares) -> bool:
        """A run with `min_score` has no unused budget, and the other two policies pay no price for many tasks."""
        policy = self._policy
        if policy.min_score is not None or policy.deterministic or policy.multiplicity == "none":
            return False
        return can_confirm(baseline_size, len(self.tested_task_ids), self.max_run_count, max_shares.confirmation)

    def _has_interim_rounds(self, run_metrics: RunMetrics) -> bool:
        run_count = self.interim_run_count
        return run_count is not None and all(
            run_metrics.tasks[task_id].contiguous_run_count >= run_count for task_id in self.tested_task_ids
        )

    def _compare(
        self,
        run_metrics: RunMetrics,
        policy: GatePolicy,
        completed_task_ids: set[str] | None = None,
        confirmed: Mapping[MetricKey, float] | None = None,
    ) -> SuiteComparison:
        tasks = compare_tasks(run_metrics, self._baselines, policy)
        return SuiteComparison(tasks, policy, completed_task_ids, confirmed)


def _get_baseline_size(baseline: TaskBaseline, task: TaskMetrics) -> int:
    primary_metric = get_comparable_metrics(baseline, task.metrics)[0]
    return baseline.metrics[primary_metric].sample_size


def _plan_interim_analysis(max_run_count: int, baseline_size: int, interim_alpha: float) -> int | None:
    """Return the number of rounds in the interim analysis, or None if it would spend alpha and have no power."""
    run_count = (max_run_count + 1) // 2
    if not 1 < run_count < max_run_count:
        return None
    permutation_count = comb(baseline_size + run_count, run_count)
    return run_count if permutation_count >= 1 / interim_alpha else None

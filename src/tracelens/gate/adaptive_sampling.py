"""Adaptive sampling: which trial to run next, and when to stop for futility.

These rules affect only cost and power. `sequential_design.py` controls the false positive rate for any of them.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from tracelens.baselines.records import TaskBaseline
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.run_metrics import RunMetrics, TaskMetrics, drop_missing_values
from tracelens.core.trial import TrialKey, TrialKind
from tracelens.gate.confirmation import CALLS_PER_CONFIRMATION_TRIAL, ConfirmationForecast
from tracelens.gate.error_recurrence import ErrorRecurrence
from tracelens.gate.futility import SequentialEvidence
from tracelens.gate.limit_futility import LimitEvidence
from tracelens.gate.planned_rounds import is_last_trial_omittable
from tracelens.gate.policy import GatePolicy
from tracelens.gate.power import can_block
from tracelens.gate.sequential_design import SequentialDesign, compare_with_baselines
from tracelens.gate.task_comparison import (
    BaselinesByTask,
    TaskComparator,
    TaskComparison,
    get_thresholded_metrics,
    match_baseline_scoring,
)
from tracelens.gate.trial_plan import ControlTrials, TrialPlan
from tracelens.gate.verdict import SensitivityAnalysis
from tracelens.support.formatting import format_percent


class AdaptiveScheduler:
    """The schedule of an adaptive run. Add each trial to `run_metrics` before calling `mark_finished`."""

    def __init__(self, run_metrics: RunMetrics, baselines: BaselinesByTask, policy: GatePolicy) -> None:
        self._run_metrics = run_metrics
        self._baselines = baselines
        self._policy = policy
        self._design = SequentialDesign(run_metrics, baselines, policy)
        self._max_run_count = self._design.max_run_count

        tested_baselines = [baselines[task_id] for task_id in self._design.tested_task_ids]
        tasks = _prepare_comparisons(tested_baselines, policy)
        self._baseline_means = {task.task_id: _get_oriented_baseline_mean(task) for task in tasks}
        """By the id of each tested task."""
        task_ids_by_slice = run_metrics.group_task_ids_by_slice() if policy.suite_blocking else {}
        self._evidence = SequentialEvidence(tasks, task_ids_by_slice, self._max_run_count, policy.alpha)
        # A limit applies to the total, which includes the tasks that have a canary baseline.
        limited_baselines = [baselines[task_id] for task_id in run_metrics.tasks if task_id in baselines]
        self._limits = [LimitEvidence(limit, limited_baselines, self._max_run_count) for limit in policy.limits]
        self._drift_evidence: SequentialEvidence | None = None
        if drift_alpha := self._design.alpha_shares.drift:
            references = [baseline.build_reference_baseline() for baseline in tested_baselines]
            reference_tasks = _prepare_comparisons(references, policy)
            self._drift_evidence = SequentialEvidence(reference_tasks, {}, self._max_run_count, drift_alpha)
            self._limits += [LimitEvidence(limit, references, self._max_run_count) for limit in policy.limits]
        self._errors = ErrorRecurrence()
        self._plan = self._create_plan(tasks)
        self._controls = ControlTrials()
        self._confirmation = self._design.create_confirmation_test(run_metrics)

        # The tasks to repeat, as sets that are ordered by when each task's last trial finished.
        self._flagged_task_ids: dict[str, None] = {}
        self._ungraded_task_ids: dict[str, None] = {}
        self._errored_task_ids: dict[str, None] = {}
        self._forecasts: dict[str, ConfirmationForecast] = {}
        """For the flagged tasks that have had all their runs, and that further trials are likely to confirm."""
        self._task_ids_pending_forecast: set[str] = set()
        self._task_ids_pending_first_trial = set(self._baseline_means)
        self._task_ids_pending_interim = set(self._baseline_means)
        self._has_significant_regression = False
        self._is_blocked = False
        self._has_variation = False
        self._has_repeated_errors = False
        self._consecutive_error_count = 0

        # Replay the trials that `run_metrics` already has.
        for task_id, task in run_metrics.tasks.items():
            if task.kinds:
                self.mark_finished((task_id, 0))

    @property
    def has_budget(self) -> bool:
        return self._plan.remaining_budget > 0

    def get_next_trial(self) -> TrialKey | None:
        """Return a trial to start now, or None."""
        if not self.has_budget:
            return None
        trial_key = self._choose_trial()
        if trial_key is None and self._is_blocked and not self._controls.running_count:
            # The trials that finished after the run was blocked may have made it inconclusive.
            self._retest_regression()
            trial_key = self._choose_trial()
        if trial_key is not None:
            self._plan.record_start(trial_key)
            self._controls.record_start(trial_key)
        return trial_key

    def mark_finished(self, trial_key: TrialKey) -> None:
        """Update the schedule with all trials of the task of `trial_key`."""
        task_id, run_index = trial_key
        task = self._run_metrics.tasks[task_id]
        if len(task.kinds) > self._plan.count_started_runs(task_id):  # a checkpoint's trials, or a saved run's
            for finished_index in task.kinds:
                self._plan.record_start((task_id, finished_index))
        self._controls.record_finish(trial_key, has_passed=task.kinds.get(run_index) is TrialKind.PASSED)
        self._consecutive_error_count = self._consecutive_error_count + 1 if run_index in task.agent_errors else 0
        self._has_repeated_errors |= len(task.error_indexes) > 1
        self._schedule_missing_run(task_id, task)
        for limit in self._limits:
            limit.update_task(task_id, task)

        is_tested = task_id in self._baseline_means
        is_flagged = is_tested and self._update_tested_task(task_id, task)
        needs_screening = len(task.kinds) >= self._max_run_count and (is_flagged or not is_tested)
        if needs_screening and self._is_task_significant(task_id, task):
            self._retest_regression()

    def needs_more_trials(self) -> bool:
        """Return whether the run stopped before its stopping rule allowed it to."""
        if self._plan.get_required_trial() or self._ungraded_task_ids or self._is_inconclusive():
            return True
        return bool(self._find_task_to_confirm() or self._find_slice_task_ids())

    def analyze_sensitivity(self) -> SensitivityAnalysis:
        """Return the minimum detectable effect of a run that stopped for futility."""
        suite_effect = self._evidence.suite_effect
        size = f"less than about {format_percent(suite_effect)}" if suite_effect < 1 else "any size"
        summary = (
            f"A suite-wide regression in pass rate of {size} could have been missed, "
            "and so could a partial regression in a single task."
        )
        return SensitivityAnalysis(summary=summary, suite_drop=suite_effect)

    def _create_plan(self, tasks: Sequence[TaskComparison]) -> TrialPlan:
        """Require all runs of a task that a threshold reads, or that has no significance test.

        The latter has a canary baseline, or no usable one, in which case this run may become its baseline.
        """
        optional_task_ids = []
        planned_tests = [(task.baseline, self._max_run_count) for task in tasks]
        if self._policy.min_score is None and can_block(planned_tests, self._policy):
            # Each round starts with the highest baselines, whose tests have the most power.
            optional_task_ids = [
                task_id
                for task_id in sorted(self._baseline_means, key=self._baseline_means.__getitem__, reverse=True)
                if not any(name in self._policy.slice_floors for name in self._run_metrics.tasks[task_id].slices)
            ]
        omittable_task_ids = [
            task_id
            for task_id in reversed(optional_task_ids)
            if self._design.alpha_shares.confirmation
            and is_last_trial_omittable(self._baselines[task_id], self._run_metrics.tasks[task_id])
        ]
        return TrialPlan(self._run_metrics, self._max_run_count, optional_task_ids, omittable_task_ids)

    def _schedule_missing_run(self, task_id: str, task: TaskMetrics) -> None:
        """Schedule the task's first missing run if a resumed run left a gap, or if all its trials were excluded."""
        first_missing_index = task.contiguous_run_count
        self._ungraded_task_ids.pop(task_id, None)
        if first_missing_index < len(task.passes):
            self._plan.require_trial((task_id, first_missing_index))
        elif not task.gradable_count and first_missing_index < self._max_run_count:
            self._ungraded_task_ids[task_id] = None

    def _update_tested_task(self, task_id: str, task: TaskMetrics) -> bool:
        """Return whether the task is flagged."""
        if not is_last_trial_omittable(self._baselines[task_id], task):
            self._plan.revoke_omission(task_id)
        if 0 in task.kinds and task_id in self._task_ids_pending_first_trial:
            self._task_ids_pending_first_trial.remove(task_id)
            self._confirmation = self._design.create_confirmation_test(self._run_metrics)  # it caches the first round
        self._update_errors(task_id, task)
        is_flagged = self._update_evidence(task_id)
        self._record_variation(task)
        self._run_interim_analysis_if_due(task_id, task)
        return is_flagged

    def _update_errors(self, task_id: str, task: TaskMetrics) -> None:
        was_independent = self._errors.is_independent
        self._errors.update_task(task_id, task)
        if self._errors.is_independent != was_independent:
            for errored_task_id in self._errors.counts_by_task:
                self._update_evidence(errored_task_id)
        self._errored_task_ids.pop(task_id, None)
        if task_id in self._errors.counts_by_task and len(task.kinds) < self._max_run_count:
            self._errored_task_ids[task_id] = None

    def _update_evidence(self, task_id: str) -> bool:
        """Return whether the task is flagged, and if so, queue it for a repeat or for confirmation."""
        task = match_baseline_scoring(self._run_metrics.tasks[task_id], self._baselines[task_id])
        worst_case_task = self._errors.build_worst_case(task)
        is_flagged = self._evidence.update_task(task_id, worst_case_task)
        if self._drift_evidence:
            self._drift_evidence.update_task(task_id, worst_case_task)
        self._flagged_task_ids.pop(task_id, None)
        self._forecasts.pop(task_id, None)
        self._task_ids_pending_forecast.discard(task_id)
        if is_flagged and len(task.kinds) < self._max_run_count:
            self._flagged_task_ids[task_id] = None
        elif is_flagged:
            self._task_ids_pending_forecast.add(task_id)
        return is_flagged

    def _is_task_significant(self, task_id: str, task: TaskMetrics) -> bool:
        """Return whether the task's own trials are a new reason to test the run."""
        if self._is_blocked:
            return False
        if self._confirmation and task_id in self._baseline_means and self._confirmation.test_task(task_id):
            return True
        if self._has_significant_regression:
            return False
        return self._design.screen_tasks(RunMetrics({task_id: task})).is_blocking

    def _choose_trial(self) -> TrialKey | None:
        """Repeats come first, so that they overlap the run. The next trial of the round can be their control trial."""
        required_trial = self._plan.get_required_trial()
        confirming_task_id = None if required_trial else self._find_task_to_confirm()
        task_id = self._find_task_to_repeat(confirming_task_id)
        if task_id is None and not required_trial:
            task_id = self._find_informative_task()
        if task_id is not None and self._controls.has_passed_since(task_id):
            return self._plan.get_next_run(task_id)
        if required_trial:
            return required_trial
        if task_id is not None and not self._controls.is_running_since(task_id):
            return self._plan.pop_optional_trial() or self._plan.get_omittable_trial()
        if not self._is_inconclusive(confirming_task_id):
            return None
        if trial_key := self._plan.pop_optional_trial():
            return trial_key
        # Confirmation needs the remaining budget. After it, a running trial can fail, and its task need its last one.
        is_budget_reserved = confirming_task_id is not None or (
            self._plan.has_confirmation_trials and self._plan.remaining_budget <= self._controls.running_count
        )
        return None if is_budget_reserved else self._plan.get_omittable_trial()

    def _find_task_to_repeat(self, confirming_task_id: str | None) -> str | None:
        """Return the ungraded task, or else the flagged one, that has had no running trial for the longest time."""
        flagged_task_ids = () if self._is_blocked or self._policy.deterministic else self._flagged_task_ids
        confirming_task_ids = () if confirming_task_id is None else (confirming_task_id,)
        return self._find_idle_task(chain(self._ungraded_task_ids, flagged_task_ids, confirming_task_ids))

    def _find_idle_task(self, task_ids: Iterable[str]) -> str | None:
        return next((task_id for task_id in task_ids if not self._plan.is_running(task_id)), None)

    def _find_task_to_confirm(self) -> str | None:
        """Return the task that needs the fewest trials to be confirmed, if the budget allows them."""
        if self._confirmation is None or self._is_blocked or self._task_ids_pending_first_trial:
            return None
        if self._has_significant_regression and not self._has_variation:
            return None  # the rounds are identical, so more of them are no evidence
        while self._task_ids_pending_forecast:
            task_id = self._task_ids_pending_forecast.pop()
            if forecast := self._confirmation.forecast_task(task_id):
                self._forecasts[task_id] = forecast
        if not self._forecasts:
            return None
        forecast, task_id = min(zip(self._forecasts.values(), self._forecasts, strict=True))
        if CALLS_PER_CONFIRMATION_TRIAL * (forecast.trial_count - 1) >= self._plan.remaining_budget:
            return None
        if forecast.trial_count <= self._plan.spare_trial_count:
            return task_id
        # These trials can prevent the final analysis, so only a total failure gets them, if nothing else needs that.
        return None if forecast.has_success or self._is_inconclusive(task_id) else task_id

    def _find_informative_task(self) -> str | None:
        """Return a task whose next trial could end the need for whole rounds, or that is in an inconclusive slice."""
        if self._has_significant_regression or self._policy.deterministic:
            return None
        is_error_test_pending = self._errored_task_ids and not self._errors.is_independent
        if is_error_test_pending and self._evidence.is_inconclusive():
            return self._find_idle_task(self._errored_task_ids)
        idle_task_ids = [task_id for task_id in self._find_slice_task_ids() if not self._plan.is_running(task_id)]
        return max(idle_task_ids, key=self._rank_slice_task, default=None)

    def _find_slice_task_ids(self) -> Collection[str]:
        if self._policy.deterministic:
            return ()
        return self._evidence.find_inconclusive_slice(
            lambda task_id: len(self._run_metrics.tasks[task_id].kinds) < self._max_run_count,
            self._controls.list_running_task_ids(),
        )

    def _rank_slice_task(self, task_id: str) -> tuple[bool, float]:
        """Prefer a task that needs no control trial, and then one with a high baseline and few trials."""
        trial_count = self._plan.count_started_runs(task_id)
        return self._controls.has_passed_since(task_id), self._baseline_means[task_id] / trial_count

    def _is_inconclusive(self, ignored_task_id: str | None = None) -> bool:
        """Return whether the run needs more rounds, for a reason other than the results of `ignored_task_id`."""
        if self._is_blocked:
            return False
        if self._has_significant_regression:
            return True
        if self._policy.deterministic:
            # Only more rounds of all tasks can show whether the errors depend on the task.
            return self._has_repeated_errors
        if self._drift_evidence and self._drift_evidence.is_suite_inconclusive(ignored_task_id):
            return True
        return self._evidence.is_inconclusive(ignored_task_id) or any(limit.is_inconclusive for limit in self._limits)

    def _retest_regression(self) -> None:
        """Stop sampling for a significant regression, unless identical rounds or an outage could explain it."""
        self._has_significant_regression = True
        # After a whole round of errors, only later trials can show whether the agent recovers.
        may_be_in_outage = self._consecutive_error_count >= len(self._run_metrics.tasks)
        self._is_blocked = False
        if not may_be_in_outage:
            self._is_blocked = compare_with_baselines(self._run_metrics, self._baselines, self._policy).is_blocking

    def _record_variation(self, task: TaskMetrics) -> None:
        """Retest a regression when the first task has two different scores, since the rounds then differ."""
        if self._has_variation or len(set(drop_missing_values(task.scores))) < 2:
            return
        self._has_variation = True
        if self._has_significant_regression and not self._is_blocked:
            self._retest_regression()

    def _run_interim_analysis_if_due(self, task_id: str, task: TaskMetrics) -> None:
        """Run the interim analysis once, when the last tested task completes its rounds."""
        run_count = self._design.interim_run_count
        if not run_count or task_id not in self._task_ids_pending_interim or task.contiguous_run_count < run_count:
            return
        self._task_ids_pending_interim.remove(task_id)
        if self._task_ids_pending_interim or self._is_blocked:
            return
        if self._has_significant_regression or self._design.run_interim_analysis(self._run_metrics).is_blocking:
            self._retest_regression()


def _prepare_comparisons(baselines: Iterable[TaskBaseline], policy: GatePolicy) -> list[TaskComparison]:
    """Return comparisons that have the samples and thresholds of `baselines`, and a placeholder for the candidate."""
    comparator = TaskComparator(policy)
    comparisons = []
    for baseline in baselines:
        placeholder_rounds = _build_placeholder_rounds(baseline)
        if thresholded_metrics := get_thresholded_metrics(baseline):
            baseline = baseline.model_copy(update={"metrics": baseline.metrics | thresholded_metrics})
            placeholder_rounds |= dict.fromkeys(thresholded_metrics, (0.5,))
        comparisons.append(comparator.compare_task(baseline, placeholder_rounds))
    return comparisons


def _get_oriented_baseline_mean(task: TaskComparison) -> float:
    """Return how far the task's first metric could worsen."""
    metric = task.primary_metric
    return metric.baseline_mean if metric.baseline.higher_is_better else 1 - metric.baseline_mean


def _build_placeholder_rounds(baseline: TaskBaseline) -> dict[str, tuple[float]]:
    """Return one trial whose score is binary if the scores of `baseline` appear to be.

    `SampleBuilder` needs to know whether the candidate's scores are binary, and there are no trials yet.
    """
    pass_rate = baseline.metrics.get(PASS_RATE)
    mean_score = baseline.metrics.get(MEAN_SCORE)
    is_binary = pass_rate and mean_score and pass_rate.baseline_value == mean_score.baseline_value
    return {PASS_RATE: (1.0,), MEAN_SCORE: (1.0 if is_binary else 0.5,)}

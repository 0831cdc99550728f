"""The per-trial values that the gate and the summaries need, so that transcripts need not stay in memory."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.metrics import (
    BUILT_IN_METRICS,
    COST,
    MEAN_SCORE,
    PASS_RATE,
    extract_grader_metrics,
    extract_resource_metrics,
    list_unpriced_models,
    sort_metric_names,
)
from tracelens.core.provenance import Component, RunProvenance
from tracelens.core.slices import list_slice_names
from tracelens.core.task import Task
from tracelens.core.task_hashes import TaskIdentity
from tracelens.core.transcript import TokenPrices, Transcript
from tracelens.core.trial import REPLACED_GRADER_ERROR, SERVER_ERROR, Trial, TrialBatch, TrialKind, TrialStatus

HTTP_RETRY_COUNT = "http_retry_count"
"""The key in `Transcript.metadata` for the number of times that an adapter retried its request to the agent."""

_AGENT_ERROR_STATUSES = (TrialStatus.FAILED, TrialStatus.TIMEOUT)

RoundValues = list[float | None]
"""One value for each run index, or None where the trial is missing or not gradable."""


@dataclass(slots=True)
class TaskMetrics:
    """The results of one task's trials, by run index."""

    task_hash: str | None = None
    passes: RoundValues = field(default_factory=list)
    scores: RoundValues = field(default_factory=list)
    kinds: dict[int, TrialKind] = field(default_factory=dict)
    error_indexes: frozenset[int] = frozenset()
    """The run indexes of the trials that are excluded for an error, or that were retried after one."""
    ambiguous_errors: frozenset[int] = frozenset()
    """The `error_indexes` that the agent may have caused: a grader error, a rejection or a `ServerError`."""
    rejections: frozenset[int] = frozenset()
    """The `ambiguous_errors` in which the provider rejected the request as invalid."""
    worst_case_scores: dict[int, float] = field(default_factory=dict)
    """For each trial with a grader crash or a judge outage, its score by run index if that grader scores 0."""
    excluded_failures: frozenset[int] = frozenset()
    """The run indexes in `worst_case_scores` at which another deciding grader failed the output."""
    scores_with_advisory: dict[int, float] = field(default_factory=dict)
    """The mean of all outcomes by run index, where advisory graders make it higher than the trial's score."""
    unrevised_results: dict[int, tuple[bool, float]] = field(default_factory=dict)
    """For each trial with an `Outcome.revised_check`, whether it passes and its score if those outcomes score 1."""
    decision_spec: DecisionSpec | None = None
    start_times: dict[int, float] = field(default_factory=dict)
    """The POSIX timestamp at which each trial started, by run index."""
    agent_errors: frozenset[int] = frozenset()
    """The run indexes of the trials in `start_times` in which the agent raised or timed out."""
    values: dict[str, RoundValues] = field(default_factory=dict)
    """The rounds of every other metric that some gradable trial has, by name. Each is as long as `passes`."""
    slices: tuple[str, ...] = ()
    """The names of the task's slices, such as `category:billing` and `tag:smoke`."""
    prices: dict[str, TokenPrices] = field(default_factory=dict)
    """The rates at which the task's model calls were priced, by `TranscriptStep.price_key`."""
    actual_costs: dict[int, float] = field(default_factory=dict)
    """The cost by run index, where prices changed and `values` has it at the baseline's prices."""
    content_hash: str | None = None
    partial_values: dict[int, dict[str, float]] = field(default_factory=dict)
    """By run index, the resources that a trial used before the agent raised. `values` omits them."""

    @property
    def identity(self) -> TaskIdentity:
        return TaskIdentity(self.task_hash, self.content_hash)

    def record_trial(self, run_index: int, kind: TrialKind, score: float, is_ambiguous: bool = False) -> None:
        if run_index in self.kinds:  # manually built batches often leave every run_index at 0
            run_index = len(self.passes)
        while len(self.passes) <= run_index:
            self.passes.append(None)
            self.scores.append(None)
            for rounds in self.values.values():
                rounds.append(None)
        self.kinds[run_index] = kind
        if kind is TrialKind.PASSED or kind is TrialKind.AGENT:
            self.passes[run_index] = float(kind is TrialKind.PASSED)
            self.scores[run_index] = score
        elif kind is not TrialKind.NOT_RUN:
            self.error_indexes |= {run_index}
            if is_ambiguous:
                self.ambiguous_errors |= {run_index}
            if kind is TrialKind.GRADER:
                self.record_grader_error(run_index, score)

    def record_values(self, run_index: int, values: Mapping[str, float]) -> None:
        """Record the other metrics of a gradable trial, after `record_trial`."""
        for name, value in values.items():
            if name not in self.values:
                self.values[name] = [None] * len(self.passes)
            self.values[name][run_index] = value

    def record_converted_cost(self, run_index: int, converted_cost: float) -> None:
        """Make the gate compare `converted_cost`, the trial's cost at the baseline's prices, if it has a cost."""
        actual_cost = self.get_rounds(COST)[run_index]
        if actual_cost is not None:
            self.actual_costs[run_index] = actual_cost
            self.values[COST][run_index] = converted_cost

    def restore_actual_costs(self) -> TaskMetrics:
        if not self.actual_costs:
            return self
        costs = [self.actual_costs.get(run_index, cost) for run_index, cost in enumerate(self.values[COST])]
        return replace(self, values=self.values | {COST: costs}, actual_costs={})

    def record_grader_error(self, run_index: int, worst_case_score: float) -> None:
        self.ambiguous_errors |= {run_index}
        self.worst_case_scores[run_index] = worst_case_score

    def record_retry(self, run_index: int, is_ambiguous: bool = False) -> None:
        self.error_indexes |= {run_index}
        if is_ambiguous:
            self.ambiguous_errors |= {run_index}

    def record_rejection(self, run_index: int) -> None:
        """Record that the excluded trial `run_index` was an invalid request, which the prompt or the task caused."""
        self.ambiguous_errors |= {run_index}
        self.rejections |= {run_index}

    def record_start(self, run_index: int, start_time: float, is_agent_error: bool) -> None:
        self.start_times[run_index] = start_time
        if is_agent_error:
            self.agent_errors |= {run_index}

    @property
    def metrics(self) -> dict[str, RoundValues]:
        """The rounds of the pass rate and the score. `values` has the other metrics."""
        return {PASS_RATE: self.passes, MEAN_SCORE: self.scores}

    def get_rounds(self, metric_name: str) -> RoundValues:
        """Return the value of any metric for each run index, which is None where it is unknown."""
        if metric_name == PASS_RATE:
            return self.passes
        if metric_name == MEAN_SCORE:
            return self.scores
        return self.values.get(metric_name) or [None] * len(self.passes)

    @property
    def last_run_index(self) -> int:
        """The index at which `record_trial` put the latest trial."""
        return next(reversed(self.kinds))

    @property
    def gradable_count(self) -> int:
        return len(self.passes) - self.passes.count(None)

    @property
    def has_errors(self) -> bool:
        return bool(self.error_indexes)

    def select_first_rounds(self, run_count: int) -> TaskMetrics:
        kinds = {run_index: kind for run_index, kind in self.kinds.items() if run_index < run_count}
        return replace(
            self,
            passes=self.passes[:run_count],
            scores=self.scores[:run_count],
            values={name: rounds[:run_count] for name, rounds in self.values.items()},
            kinds=kinds,
            error_indexes=self.error_indexes.intersection(kinds),
            ambiguous_errors=self.ambiguous_errors.intersection(kinds),
            rejections=self.rejections.intersection(kinds),
            worst_case_scores={index: score for index, score in self.worst_case_scores.items() if index in kinds},
            excluded_failures=self.excluded_failures.intersection(kinds),
        )

    @property
    def contiguous_run_count(self) -> int:
        """The number of trials before the first missing run index."""
        if len(self.kinds) == len(self.passes):
            return len(self.kinds)
        return next(run_index for run_index in range(len(self.passes)) if run_index not in self.kinds)

    def include_advisory_scores(self) -> TaskMetrics:
        """Return the trials as they are compared with a baseline whose `mean_score` may include advisory graders.

        Each score is the higher of its two definitions, so it is never below the one that the baseline used.
        """
        if not self.scores_with_advisory:
            return self
        scores = [
            None if score is None else self.scores_with_advisory.get(run_index, score)
            for run_index, score in enumerate(self.scores)
        ]
        return replace(self, scores=scores)

    def ignore_revised_checks(self) -> TaskMetrics:
        """Return a copy in which every outcome of a revised check passes with a score of 1."""
        adjusted_metrics = replace(self, passes=list(self.passes), scores=list(self.scores), kinds=dict(self.kinds))
        adjusted_metrics.scores_with_advisory = dict(self.scores_with_advisory)
        for run_index, (passed, score) in self.unrevised_results.items():
            adjusted_metrics.kinds[run_index] = TrialKind.PASSED if passed else TrialKind.AGENT
            adjusted_metrics.passes[run_index] = float(passed)
            adjusted_metrics.scores[run_index] = score
            adjusted_metrics.scores_with_advisory.pop(run_index, None)
        return adjusted_metrics

    def treat_ambiguous_errors_as_failures(self) -> TaskMetrics:
        return self._treat_as_failures(self.ambiguous_errors)

    def treat_errors_as_failures(self) -> TaskMetrics:
        """Return a copy in which every trial with an error fails, even if a retry then passed."""
        return self._treat_as_failures(self.error_indexes)

    def _treat_as_failures(self, run_indexes: frozenset[int]) -> TaskMetrics:
        if not run_indexes:
            return self
        adjusted_metrics = replace(
            self,
            passes=list(self.passes),
            scores=list(self.scores),
            kinds=dict(self.kinds),
            error_indexes=self.error_indexes - run_indexes,
            ambiguous_errors=frozenset(),
            rejections=frozenset(),
            worst_case_scores={},
            excluded_failures=frozenset(),
            scores_with_advisory=dict(self.scores_with_advisory),
        )
        for run_index in run_indexes:
            adjusted_metrics.kinds[run_index] = TrialKind.AGENT
            adjusted_metrics.passes[run_index] = 0.0
            adjusted_metrics.scores[run_index] = self.worst_case_scores.get(run_index, 0.0)
            adjusted_metrics.scores_with_advisory.pop(run_index, None)
        return adjusted_metrics


@dataclass
class RunMetrics:
    """The `TaskMetrics` of a run by task id, and its token totals."""

    tasks: dict[str, TaskMetrics] = field(default_factory=dict)
    input_tokens: int = 0
    output_tokens: int = 0
    totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The sum of each resource metric over all trials that have it, including the excluded ones."""
    unpriced_models: set[str] = field(default_factory=set)
    grader_metric_prefixes: tuple[str, ...] = ()
    """A grader's metric is recorded if its name and a dot start with one of these."""

    @classmethod
    def from_provenance(cls, provenance: RunProvenance | None) -> Self:
        """Return the tasks of a run with their hashes, and no trials."""
        if provenance is None:
            return cls()
        content_hashes = provenance.measurement.content_hashes
        return cls(
            {
                task_id: TaskMetrics(task_hash, content_hash=content_hashes.get(task_id))
                for task_id, task_hash in provenance.measurement.task_hashes.items()
            }
        )

    @classmethod
    def from_batch(cls, batch: TrialBatch) -> Self:
        run_metrics = cls.from_provenance(batch.provenance)
        if batch.provenance:
            run_metrics.select_grader_metrics(batch.provenance.measurement.graders)
        for trial in batch.trials:
            run_metrics.add_trial(trial)
        run_metrics.assign_slices(batch.tasks)
        return run_metrics

    def select_grader_metrics(self, graders: Iterable[Component], metric_names: Iterable[str] = ()) -> None:
        """Record the metrics of user-written `graders`, and `metric_names`. A built-in grader's repeat its score."""
        grader_ids = [grader.name for grader in graders if not grader.class_path.startswith("tracelens.")]
        grader_metric_names = sorted({name for name in metric_names if name not in BUILT_IN_METRICS})
        self.grader_metric_prefixes = tuple(f"{name}." for name in (*grader_ids, *grader_metric_names))

    def restore_actual_costs(self) -> RunMetrics:
        """Return a copy whose costs are at this run's prices, as results and new baselines store them."""
        if not any(task.actual_costs for task in self.tasks.values()):
            return self
        return replace(self, tasks={task_id: task.restore_actual_costs() for task_id, task in self.tasks.items()})

    def assign_slices(self, tasks: Iterable[Task]) -> None:
        """Set `TaskMetrics.slices` from the category and tags of each of `tasks` that is in the run."""
        for task in tasks:
            if (task.category or task.tags) and task.task_id in self.tasks:
                self.tasks[task.task_id].slices = list_slice_names(task.category, task.tags)

    def group_task_ids_by_slice(self) -> dict[str, list[str]]:
        """Return the task ids of each slice, with the slices in alphabetical order."""
        task_ids_by_slice = defaultdict(list)
        for task_id, task in self.tasks.items():
            for slice_name in task.slices:
                task_ids_by_slice[slice_name].append(task_id)
        return dict(sorted(task_ids_by_slice.items()))

    def list_value_names(self) -> list[str]:
        """Return the names of the metrics in any task's `values`, in report order."""
        return sort_metric_names({name for task in self.tasks.values() for name in task.values})

    def add_trial(self, trial: Trial) -> TrialKind:
        """Record `trial`, and return its kind."""
        if trial.task_id not in self.tasks:
            self.tasks[trial.task_id] = TaskMetrics()
        task = self.tasks[trial.task_id]
        kind = trial.kind
        score = trial.aggregate_score or 0.0
        task.record_trial(trial.run_index, kind, score, SERVER_ERROR in trial.metadata)
        run_index = task.last_run_index
        if kind is TrialKind.INFRA and trial.outcomes:  # a judge's error, which can depend on the output
            task.record_grader_error(run_index, score)
        if trial.attempts > 1 or (trial.transcript and trial.transcript.metadata.get(HTTP_RETRY_COUNT)):
            task.record_retry(run_index, SERVER_ERROR in trial.metadata)
            if REPLACED_GRADER_ERROR in trial.metadata:
                task.record_grader_error(run_index, 0.0)
        if kind is not TrialKind.PASSED and kind is not TrialKind.AGENT:
            _record_excluded_failure(task, run_index, trial)
        elif _has_alternative_score(trial):
            _record_score_with_advisory(task, run_index, trial, score)
            _record_unrevised_result(task, run_index, trial)
        if trial.started_at:
            is_agent_error = kind is TrialKind.AGENT and trial.status in _AGENT_ERROR_STATUSES
            task.record_start(run_index, trial.started_at.timestamp(), is_agent_error)
        if transcript := trial.transcript:
            task.decision_spec = task.decision_spec or transcript.decision_spec
        self._record_values(task, run_index, trial)
        return kind

    def _record_values(self, task: TaskMetrics, run_index: int, trial: Trial) -> None:
        values = {}
        if transcript := trial.transcript:
            values = extract_resource_metrics(transcript)
            if transcript.steps:
                self.input_tokens += transcript.input_tokens
                self.output_tokens += transcript.output_tokens
                self._record_prices(task, transcript, has_cost=COST in values)
        for name, value in values.items():
            self.totals[name] += value
        # An agent that raises ends early, and would make a run look cheaper and faster.
        if task.passes[run_index] is not None and trial.status is not TrialStatus.FAILED:
            if prefixes := self.grader_metric_prefixes:
                grader_values = extract_grader_metrics(trial)
                values |= {name: value for name, value in grader_values.items() if f"{name}.".startswith(prefixes)}
            task.record_values(run_index, values)
        elif task.passes[run_index] is not None and values:
            task.partial_values[run_index] = values

    def _record_prices(self, task: TaskMetrics, transcript: Transcript, has_cost: bool) -> None:
        if not has_cost:
            self.unpriced_models.update(list_unpriced_models(transcript))
            return
        for step in transcript.steps:
            if step.prices:
                task.prices.setdefault(step.price_key, step.prices)

    def count_trial_kinds(self) -> Counter[TrialKind]:
        return Counter(kind for task in self.tasks.values() for kind in task.kinds.values())

    @property
    def ambiguous_error_count(self) -> int:
        return sum(len(task.ambiguous_errors) for task in self.tasks.values())

    @property
    def retried_trial_count(self) -> int:
        """The number of gradable trials that were retried after an infrastructure error."""
        tasks = self.tasks.values()
        return sum(task.passes[run_index] is not None for task in tasks for run_index in task.error_indexes)

    def select_common_rounds(self, run_count: int, fully_sampled_task_ids: Collection[str] = ()) -> RunMetrics:
        """Return a copy with only the rounds that all tasks ran, and at least up to each task's first gradable trial.

        An adaptive run repeats tasks because they failed, so their additional trials would bias any rate. The tasks in
        `fully_sampled_task_ids` were scheduled for all `run_count` rounds regardless of results, and keep them.
        """
        common_round_count = min((task.contiguous_run_count for task in self.tasks.values()), default=run_count)
        selected_tasks = {}
        for task_id, task in self.tasks.items():
            if task_id in fully_sampled_task_ids:
                selected_tasks[task_id] = task
                continue
            gradable_indexes = (run_index for run_index, value in enumerate(task.passes) if value is not None)
            first_gradable_index = next(gradable_indexes, run_count)
            selected_tasks[task_id] = task.select_first_rounds(max(common_round_count, first_gradable_index + 1))
        return replace(self, tasks=selected_tasks)

    def pool_values(self, metric: str) -> list[float]:
        """Return the values of `metric` for the gradable trials of all tasks."""
        return [value for task in self.tasks.values() for value in task.get_rounds(metric) if value is not None]

    def treat_ambiguous_errors_as_failures(self) -> RunMetrics:
        return RunMetrics({task_id: task.treat_ambiguous_errors_as_failures() for task_id, task in self.tasks.items()})

    def treat_errors_as_failures(self) -> RunMetrics:
        return RunMetrics({task_id: task.treat_errors_as_failures() for task_id, task in self.tasks.items()})


def _has_alternative_score(trial: Trial) -> bool:
    """Return whether a baseline without grader hashes may have scored `trial` differently."""
    for outcome in trial.outcomes:
        if outcome.advisory or outcome.revised_check or outcome.score_with_advisory is not None:
            return True
    return False


def _record_unrevised_result(task: TaskMetrics, run_index: int, trial: Trial) -> None:
    if not any(outcome.revised_check and not outcome.advisory for outcome in trial.outcomes):
        return
    deciding_outcomes = [outcome for outcome in trial.outcomes if not outcome.advisory]
    passed = all(outcome.passed or outcome.revised_check for outcome in deciding_outcomes)
    # The baseline's score may include advisory graders, so take the higher of its two definitions.
    scores = [
        sum(1.0 if outcome.revised_check else outcome.score for outcome in outcomes) / len(outcomes)
        for outcomes in (deciding_outcomes, trial.outcomes)
    ]
    task.unrevised_results[run_index] = passed, max(scores)


def _record_excluded_failure(task: TaskMetrics, run_index: int, trial: Trial) -> None:
    if any(not outcome.passed and not outcome.grader_error for outcome in trial.deciding_outcomes):
        task.excluded_failures |= {run_index}


def _record_score_with_advisory(task: TaskMetrics, run_index: int, trial: Trial, score: float) -> None:
    if (score_with_advisory := trial.score_with_advisory) is not None:
        # An advisory grader's error scores 1 here, so that its outage cannot block.
        score_with_advisory += sum(outcome.grader_error for outcome in trial.outcomes) / len(trial.outcomes)
        if score_with_advisory > score:
            task.scores_with_advisory[run_index] = score_with_advisory


def drop_missing_values(rounds: Iterable[float | None]) -> list[float]:
    return [value for value in rounds if value is not None]

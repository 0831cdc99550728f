"""The schema and the reader of the results file, which holds a run's metrics and its verdict.

Every field name is part of the stored format.
"""

import operator
from math import inf
from pathlib import Path

from pydantic import Field

from tracelens.core.metrics import PASS_RATE
from tracelens.core.provenance import RunProvenance
from tracelens.core.run_metrics import RoundValues
from tracelens.core.slices import list_slice_names
from tracelens.core.transcript import TokenPrices
from tracelens.gate.thresholds import is_below_min_score
from tracelens.gate.verdict import GateVerdict, StoredRecord
from tracelens.results.trial_details import TrialDetails
from tracelens.support.errors import InputError
from tracelens.support.garbage_collection import pause_garbage_collection
from tracelens.support.json_reader import read_json
from tracelens.support.redaction import register_public_names
from tracelens.support.validation import validate_model

FORMAT_VERSION = 1

Rates = dict[str, float | None]
"""A rate by its name, such as `pass@3`. None if there are too few trials to estimate it."""


class TaskSummary(StoredRecord):
    """The results of one task. Its rates cover its `gradable_trials`."""

    task_id: str
    name: str | None = Field(default=None, exclude_if=operator.not_)
    """The task's name, if it differs from its id."""
    num_trials: int
    gradable_trials: int | None = None
    pass_rate: float | None
    mean_score: float | None
    std_score: float | None = None
    pass_at_k: Rates = Field(default_factory=dict)
    reliability: Rates = Field(default_factory=dict)
    task_hash: str | None = None
    rounds: dict[str, RoundValues] = Field(default_factory=dict)
    """The values of each metric that the task has, by run index."""
    prices: dict[str, TokenPrices] = Field(default_factory=dict, exclude_if=operator.not_)
    """The rates of each model in the rounds of `cost`."""
    problem: str | None = None
    """The failure message of the lowest-scoring trial that failed, or else `exclusion_message`."""
    exclusion_message: str | None = Field(default=None, exclude_if=operator.is_none)
    """The error of the first excluded trial."""
    low_score_message: str | None = Field(default=None, exclude_if=operator.is_none)
    """The lowest-scoring trial and its graders, if the task's mean score is what counts against the run."""
    grader_scores: dict[str, float] | None = Field(default=None, exclude_if=operator.is_none)
    """The mean score of each deciding grader, if there are several."""
    tags: list[str] = Field(default_factory=list)
    category: str | None = Field(default=None, exclude_if=operator.not_)
    common_rounds: TaskSummary | None = Field(default=None, exclude_if=operator.is_none)
    """The summary without the trials that an adaptive run added for this task alone. None if it added none."""

    @property
    def unbiased(self) -> TaskSummary:
        """The summary to average or to save as a baseline: an adaptive run repeats a task because of its results."""
        return self.common_rounds or self

    @property
    def slice_names(self) -> tuple[str, ...]:
        return list_slice_names(self.category, self.tags)

    @property
    def cause(self) -> str | None:
        """Why the task's result is not higher. An excluded trial is the cause only if no trial counted."""
        if self.low_score_message:
            return self.low_score_message
        return None if self.pass_rate == 1 else self.problem

    @property
    def sample_size(self) -> int:
        return self.num_trials if self.gradable_trials is None else self.gradable_trials

    @property
    def pass_count(self) -> int:
        return round((self.pass_rate or 0) * self.sample_size)

    @property
    def excluded_count(self) -> int:
        # In older adaptive results, `num_trials` also counts repeats that the other fields omit.
        round_count = len(self.rounds.get(PASS_RATE, ())) or self.num_trials
        return min(self.num_trials, round_count) - self.sample_size


class GroupSummary(StoredRecord):
    """A summary of the trials of one grader, or of the tasks with one tag."""

    name: str
    count: int
    pass_rate: float | None
    mean_score: float | None
    errors: int = 0
    advisory: bool = False


class MetricSummary(StoredRecord):
    """One metric other than the pass rate and the score, over a run."""

    mean: float
    """The mean per trial, over the trials of `ReportData.overall_sample_size` that have a value."""
    sample_size: int
    unknown_count: int = 0
    """The trials of `ReportData.overall_sample_size` in which the value is unknown or the agent raised."""
    total: float | None = Field(default=None, exclude_if=operator.is_none)
    """The sum over every trial with a value, including excluded and repeated ones. None for a grader's metric."""


class SliceSummary(StoredRecord):
    """The tasks with one category or tag. Each rate and mean gives every task the same weight."""

    name: str
    """`category:NAME` or `tag:NAME`."""
    task_count: int
    pass_rate: float | None
    mean_score: float | None
    metrics: dict[str, float] = Field(default_factory=dict)
    """The mean per trial of each other metric."""


class LatencySummary(StoredRecord):
    p50_ms: float
    p95_ms: float
    max_ms: float


class FailureExample(StoredRecord):
    """The trial that explains a task's result, and a passing trial of the same or a similar task for comparison.

    `failing` is a trial that passed if its low score is the explanation.
    """

    failing: TrialDetails
    passing: TrialDetails | None


class MetricAvailability(StoredRecord):
    """Whether the tasks had enough gradable trials to estimate a pass@k or pass^k rate."""

    name: str
    value: float | None
    available: bool
    eligible_tasks: int
    total_tasks: int
    required_runs: int
    max_runs: int | None
    reason: str | None


class ReportData(StoredRecord):
    format_version: int = FORMAT_VERSION
    total_trials: int
    total_tasks: int
    gradable_trials: int | None = None
    overall_sample_size: int | None = None
    """The trials that the two overall rates cover: the gradable ones, without an adaptive run's repeats."""
    overall_pass_rate: float | None
    overall_mean_score: float | None
    infra_error_count: int = 0
    infra_error_rate: float = 0.0
    grader_error_count: int = 0
    grader_error_rate: float = 0.0
    total_input_tokens: int = 0
    total_output_tokens: int = 0
    pass_at_k: Rates = Field(default_factory=dict)
    reliability: Rates = Field(default_factory=dict)
    metric_availability: dict[str, MetricAvailability] = Field(default_factory=dict)
    availability_recorded: bool = False
    call_budget: int | None = None
    """The maximum number of trials of an adaptive run. None for other runs."""
    task_summaries: list[TaskSummary] = Field(repr=False)
    graders: list[GroupSummary] = Field(default_factory=list)
    tags: list[GroupSummary] = Field(default_factory=list)
    slices: list[SliceSummary] = Field(default_factory=list, exclude_if=operator.not_)
    metrics: dict[str, MetricSummary] = Field(default_factory=dict, exclude_if=operator.not_)
    """By metric name, in report order."""
    unpriced_models: list[str] = Field(default_factory=list, exclude_if=operator.not_)
    """The models without a price. A trial that called one has no cost."""
    latency: LatencySummary | None = None
    examples: list[FailureExample] = Field(default_factory=list)
    gate: GateVerdict | None = None
    provenance: RunProvenance | None = None

    @property
    def stopped_early(self) -> bool:
        """Whether an adaptive run omitted planned trials. It may have spent their budget on confirming a task."""
        if self.call_budget is None:
            return False
        has_uncommon_trials = (self.overall_sample_size or inf) < (self.gradable_trials or 0)
        return self.total_trials < self.call_budget or has_uncommon_trials

    @property
    def is_below_min_score(self) -> bool:
        if self.gate is None or self.gate.min_score is None or self.overall_mean_score is None:
            return False
        return is_below_min_score([self.overall_mean_score], self.gate.min_score)

    @property
    def excluded_count(self) -> int:
        return self.infra_error_count + self.grader_error_count


def read_results(path: Path) -> ReportData:
    with pause_garbage_collection():
        results = parse_results(read_json(path), str(path))
    register_public_names(summary.task_id for summary in results.task_summaries)
    return results


def parse_results(document: object, source_location: str) -> ReportData:
    """Validate the parsed JSON `document`. Raise `InputError`, naming `source_location`, if it is invalid."""
    if not isinstance(document, dict) or "task_summaries" not in document:
        raise InputError(f"{source_location} is not a results file. Pass the file that `tracelens run --output` wrote.")
    if document.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{source_location} was written by a newer Traceward. Upgrade to read it.")
    return validate_model(ReportData, document, source_location)

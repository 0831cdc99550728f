"""The gate's verdict, as results files store it. The exit code and every report derive from it."""

from enum import StrEnum
from typing import Any

from pydantic import ConfigDict, Field

from tracelens.baselines.history import HistoryPoint
from tracelens.core.record import Record
from tracelens.gate.policy import DEFAULT_NOISE_BAND, RegressionSeverity


class StoredRecord(Record):
    """A part of a results file. Unknown fields, which another tool or version wrote, are preserved."""

    model_config = ConfigDict(extra="allow")


class GateStatus(StrEnum):
    NOT_REQUESTED = "not_requested"
    PASSED = "passed"
    BLOCKED = "blocked"
    UNEVALUABLE = "unevaluable"

    @property
    def exit_code(self) -> int:
        return {"blocked": 1, "unevaluable": 2}.get(self, 0)


class TaskOutcome(StrEnum):
    """Whether a task was compared with its baseline, or else why it was skipped."""

    CHECKED = "checked"
    NO_BASELINE = "no_baseline"
    NO_GRADABLE_TRIALS = "no_gradable_trials"
    NO_COMPARABLE_METRICS = "no_comparable_metrics"
    TASK_CONTENT_CHANGED = "task_content_changed"


class BlockingReason(StrEnum):
    """Why a regression blocks: the scope in which it is significant, or the rule that needs no test."""

    TASK = "task"
    SLICE = "slice"
    GROUP = "group"
    SUITE = "suite"
    CANARY = "canary"
    DETERMINISTIC = "deterministic"


class MetricChange(StoredRecord):
    metric_name: str
    baseline_mean: float
    current_mean: float
    delta: float
    delta_percent: float | None
    baseline_interval: tuple[float, float] | None = None
    current_interval: tuple[float, float] | None = None
    delta_interval: tuple[float, float] | None = None
    """The 95% confidence interval of `delta`, not adjusted for multiple comparisons. Single tasks have none."""
    severity: RegressionSeverity = RegressionSeverity.NONE
    p_value: float | None = None
    p_value_adjusted: float | None = None
    is_significant: bool = False
    within_noise_band: bool = False
    blocking: bool = False
    established: bool | None = None
    """None in older results. Read `is_established`."""

    @property
    def is_established(self) -> bool:
        """Whether this item itself is shown to have changed, in either direction. Otherwise it is only listed.

        A task or slice that is merely part of a wider regression is not established.
        """
        return self.blocking and self.is_significant if self.established is None else self.established


class MetricRegression(MetricChange):
    """A change in one metric of one task, in either direction."""

    past_threshold: bool = True
    grounds: BlockingReason | None = None
    test: str | None = None
    baseline_n: int | None = None
    current_n: int | None = None


class SuiteChange(MetricChange):
    """The change in one metric, averaged over the tested tasks."""

    tasks: int


class SliceChange(SuiteChange):
    """The change in `pass_rate` or `mean_score`, averaged over the tested tasks of one slice."""

    name: str
    """`category:NAME` or `tag:NAME`."""


class SliceFloor(StoredRecord):
    """A threshold on the mean score of one slice, which needs no baseline."""

    name: str
    floor: float
    tasks: int
    mean_score: float | None
    """None if no trial of the slice has a score."""
    blocking: bool = False


class MetricVerdict(StoredRecord):
    """A metric other than `pass_rate` and `mean_score`, which the run or a baseline has, or which has a limit."""

    metric_name: str
    max_increase: float | None = None
    max_decrease: float | None = None
    change: SuiteChange | None = None
    """The change in the mean per trial, over the tasks that have the metric on both sides. None if no task has."""
    delta_percent_interval: tuple[float, float] | None = None
    """The 95% confidence interval of `change.delta_percent`."""
    reason: str | None = None
    """Why the metric could not be compared for some or all of the tasks."""


class TaskVerdict(StoredRecord):
    task_id: str
    outcome: TaskOutcome
    reason: str | None = None
    compared_trials: int = 0
    excluded_trials: int = 0
    compared_metrics: list[str] = Field(default_factory=list)
    baseline: dict[str, float] = Field(default_factory=dict)
    blocking: bool = False
    overall_severity: RegressionSeverity = RegressionSeverity.NONE
    infra_config_mismatch: bool = False
    infra_config_diff: dict[str, Any] = Field(default_factory=dict)
    regressions: list[MetricRegression] = Field(default_factory=list)
    improvements: list[MetricRegression] = Field(default_factory=list)

    @property
    def has_established_regression(self) -> bool:
        """Unlike `blocking`, this is false for a task that is only part of a regressed slice, group or suite."""
        return any(regression.is_established for regression in self.regressions)

    @property
    def unconfirmed(self) -> bool:
        """Whether an effect size meets its threshold, but none is significant."""
        return not self.blocking and any(regression.past_threshold for regression in self.regressions)


class SensitivityAnalysis(StoredRecord):
    """The minimum detectable effects of a run that passed."""

    summary: str
    suite_drop: float | None = None
    """The minimum detectable suite-wide effect, as a fraction of the baseline."""
    task_passes: int | None = None
    """The largest pass count that blocks for one task with a baseline pass rate of 1."""


class GateVerdict(StoredRecord):
    status: GateStatus = GateStatus.NOT_REQUESTED
    exit_code: int = 0
    threshold: RegressionSeverity | None = None
    noise_band: float | None = DEFAULT_NOISE_BAND
    require_baselines: bool = False
    alpha: float | None = None
    multiplicity: str | None = None
    family_size: int | None = 0
    suite_blocking: bool | None = None
    deterministic: bool = False
    min_score: float | None = None
    max_error_rate: float | None = None
    checked: int = 0
    skipped_no_baseline: int = 0
    skipped_no_gradable: int = 0
    skipped_no_comparable_metrics: int = 0
    skipped_task_content_changed: int = 0
    blocking_regressions: int = 0
    excluded_trials: int = 0
    """The trials of all tasks that ended in an infrastructure or grader error."""
    retried_trials: int = 0
    """The gradable trials that were retried after an infrastructure error."""
    reasons: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    missing_tasks: list[str] = Field(default_factory=list)
    changed_graders: list[str] = Field(default_factory=list)
    """The deciding graders that were added, removed or changed since a baseline was saved."""
    runs_needed: int | None = None
    sensitivity: SensitivityAnalysis | None = None
    suite: list[SuiteChange] = Field(default_factory=list)
    metrics: list[MetricVerdict] = Field(default_factory=list)
    slices: list[SliceChange] = Field(default_factory=list)
    """In order of name. A slice has a `mean_score` entry only if its scores differ from its passes."""
    slice_floors: list[SliceFloor] = Field(default_factory=list)
    drift: list[SuiteChange] = Field(default_factory=list)
    """The changes from the reference level, which is their `baseline_mean`. Empty if it equals the baselines."""
    history: list[HistoryPoint] = Field(default_factory=list)
    """The baselines after each save, oldest first."""
    tasks: list[TaskVerdict] = Field(default_factory=list)

    def task_ids(self, *outcomes: TaskOutcome) -> list[str]:
        """Return the ids of the tasks that have one of `outcomes`."""
        return [task.task_id for task in self.tasks if task.outcome in outcomes]

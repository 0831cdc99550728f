"""The stored baseline of a task: its reference metrics, and the policy for replacing them."""

import operator
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from math import inf
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.core.record import Record, get_current_time
from tracelens.core.run_metrics import RoundValues
from tracelens.core.task_hashes import TaskIdentity
from tracelens.core.transcript import TokenPrices

# The fields of `MetricBaseline` that a run measures. The others are the user's settings.
_SAMPLE_FIELDS = ("baseline_value", "std_deviation", "sample_size", "rounds")
_MEASURED_FIELDS = {"metric_name", "computed_at", *_SAMPLE_FIELDS}
_SHORT_FINGERPRINT_LENGTH = 12
_SCALED_DECIMALS = 12

SAVE_COMMAND = "tracelens baseline save"
INITIAL_VERSION = "1.0.0"
MIN_ARCHIVED_VERSIONS = 3
MAX_ARCHIVED_VERSIONS = 20
MAX_GAP_WITHIN_SAVE = timedelta(milliseconds=150)
"""Longer than a pause within one `baseline save` on a busy machine, and shorter than the start-up of the next."""


def default_to_utc(timestamp: datetime) -> datetime:
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


Timestamp = Annotated[datetime, AfterValidator(default_to_utc)]


class BaselineType(StrEnum):
    CANARY = "canary"
    CAPABILITY = "capability"
    EXPERIMENTAL = "experimental"


class PromotionPolicy(Record):
    allow_auto_promotion: bool = True
    min_improvement_relative: float = Field(default=0.05, ge=0)
    min_samples: int = 10
    required_confidence: float = Field(default=0.95, ge=0, lt=1)
    max_age_days: int | None = None
    require_all_metrics_improve: bool = False
    require_manual_approval: bool = False
    promotion_cooldown_days: int = 0


class MetricBaseline(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    metric_name: str
    baseline_value: float
    std_deviation: float = Field(default=0.0, ge=0)
    sample_size: int = Field(default=1, ge=0)
    computed_at: Timestamp = Field(default_factory=get_current_time)
    regression_threshold_absolute: float | None = None
    regression_threshold_relative: float | None = None
    change_tolerance_absolute: float | None = None
    change_tolerance_relative: float | None = None
    higher_is_better: bool = True
    is_rate: bool | None = None
    rounds: RoundValues | None = None
    """Each trial's value by run index, which block permutation needs."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        is_fraction = self.is_rate or self.metric_name in (PASS_RATE, MEAN_SCORE)
        if is_fraction and not 0 <= self.baseline_value <= 1:
            raise ValueError(f"{self.metric_name} must be from 0 to 1, like 0.92, got {self.baseline_value:g}.")
        return self

    @property
    def measurement(self) -> dict[str, Any]:
        """The fields that describe the trials, which a `ReferenceLevel` also has."""
        return {field: getattr(self, field) for field in _SAMPLE_FIELDS}

    def gain(self, value: float) -> float:
        """Return the improvement of `value` over this baseline, which is negative for a regression."""
        return value - self.baseline_value if self.higher_is_better else self.baseline_value - value

    @property
    def tolerance(self) -> float:
        """The absolute size below which a change is ignored."""
        absolute_tolerance = abs(self.change_tolerance_absolute or 0.0)
        scaled_relative_tolerance = abs((self.change_tolerance_relative or 0.0) * self.baseline_value)
        return max(absolute_tolerance, scaled_relative_tolerance)


class ReferenceLevel(Record):
    """The measurement of one metric that was last accepted explicitly, or that was a confirmed improvement."""

    model_config = ConfigDict(allow_inf_nan=False)

    baseline_value: float
    std_deviation: float = Field(default=0.0, ge=0)
    sample_size: int = Field(default=1, ge=1)
    saved_at: Timestamp
    git_commit: str | None = None
    rounds: RoundValues | None = None

    def scale_values(self, factor: float) -> None:
        self.baseline_value *= factor
        self.std_deviation *= factor
        self.rounds = self.rounds and [value and round(value * factor, _SCALED_DECIMALS) for value in self.rounds]


class TaskBaseline(Record):
    task_id: str
    task_name: str | None = None
    version: str = INITIAL_VERSION
    environment: str = "development"
    baseline_type: BaselineType = BaselineType.CAPABILITY
    promotion_policy: PromotionPolicy = Field(default_factory=PromotionPolicy)
    fingerprint: str | None = None
    fingerprint_short: str | None = None
    decision_spec: DecisionSpec | None = None
    task_hash: str | None = None
    content_hash: str | None = Field(default=None, exclude_if=operator.not_)
    """The hash of the task without its labels. None in hand-written and older baselines."""
    graders: dict[str, str] | None = None
    """The identity hash of each deciding grader, by grader id. None in hand-written and older baselines."""
    model_hashes: dict[str, str] | None = Field(default=None, exclude_if=lambda hashes: hashes is None)
    """The hash of the model settings of each deciding assertion, and of the simulated user."""
    grader_scores: dict[str, float] | None = Field(default=None, exclude_if=lambda scores: scores is None)
    """The mean score of each deciding grader, if there are several. Reports name the one that fell."""
    prices: dict[str, TokenPrices] = Field(default_factory=dict, exclude_if=operator.not_)
    """The token prices at which `cost` was measured, by model."""
    eval_sets: list[str] = Field(default_factory=list)
    """The paths of the eval sets that the task was saved from, relative to the baselines file."""
    metrics: dict[str, MetricBaseline] = Field(default_factory=dict)
    reference: dict[str, ReferenceLevel] = Field(default_factory=dict, exclude_if=operator.not_)
    """The reference level of each metric, if it differs from the value in `metrics`."""
    created_at: Timestamp = Field(default_factory=get_current_time)
    updated_at: Timestamp = Field(default_factory=get_current_time)
    last_promoted_at: Timestamp | None = None
    created_by: str = "manual"
    git_commit: str | None = None
    git_branch: str | None = None
    previous_versions: list[dict[str, Any]] = Field(default_factory=list)
    promotion_count: int = 0
    last_promotion_reason: str | None = None
    update_reason: str | None = None
    """Why the user accepted the current metrics."""

    @property
    def is_saved(self) -> bool:
        """Whether `tracelens baseline save` wrote this baseline, as opposed to a person or a script."""
        has_rounds = any(metric.rounds for metric in self.metrics.values())
        return bool(self.eval_sets or self.created_by == SAVE_COMMAND or (self.task_hash and has_rounds))

    @property
    def identity(self) -> TaskIdentity:
        return TaskIdentity(self.task_hash, self.content_hash)

    @property
    def is_canary(self) -> bool:
        return self.baseline_type == BaselineType.CANARY

    @property
    def is_stale(self) -> bool:
        max_age_days = self.promotion_policy.max_age_days
        return max_age_days is not None and get_current_time() - self.updated_at > timedelta(days=max_age_days)

    @property
    def in_cooldown(self) -> bool:
        cooldown = timedelta(days=self.promotion_policy.promotion_cooldown_days)
        return self.last_promoted_at is not None and get_current_time() - self.last_promoted_at < cooldown

    def compute_price_ratios(self, prices: Mapping[str, TokenPrices]) -> tuple[float, float]:
        """Return the smallest and the largest factor by which a rate in `prices` differs from that of `cost`.

        A cost at `prices` is between those multiples of the same calls' cost at the baseline's prices.
        """
        ratios = [
            float(rate) / float(stored_rate) if float(stored_rate) else inf
            for model, rates in prices.items()
            for rate, stored_rate in zip(rates.split("/"), self.prices.get(model, rates).split("/"), strict=True)
            if float(rate) or float(stored_rate)
        ]
        return min(ratios, default=1.0), max(ratios, default=1.0)

    def get_metric(self, metric_name: str) -> MetricBaseline | None:
        return self.metrics.get(metric_name)

    def add_metric(
        self,
        metric_name: str,
        value: float,
        std: float = 0.0,
        sample_size: int = 1,
        absolute_threshold: float | None = None,
        relative_threshold: float | None = None,
        higher_is_better: bool = True,
        is_rate: bool | None = None,
        change_tolerance_absolute: float | None = None,
        change_tolerance_relative: float | None = None,
    ) -> None:
        self.metrics[metric_name] = MetricBaseline(
            metric_name=metric_name,
            baseline_value=value,
            std_deviation=std,
            sample_size=sample_size,
            regression_threshold_absolute=absolute_threshold,
            regression_threshold_relative=relative_threshold,
            higher_is_better=higher_is_better,
            is_rate=is_rate,
            change_tolerance_absolute=change_tolerance_absolute,
            change_tolerance_relative=change_tolerance_relative,
        )
        self.updated_at = get_current_time()

    def replace_values(self, measured: Mapping[str, MetricBaseline], keep_thresholds: bool = True) -> None:
        """Archive the current metrics as a previous version, and store `measured`.

        An existing metric keeps its reference level, its `higher_is_better` and `is_rate`, and with `keep_thresholds`
        all its settings.
        """
        if self.metrics:
            self._archive_version()
        self.reference = self.build_reference(measured)
        self.git_commit = None
        self.update_reason = None
        self.grader_scores = None
        retained_fields = {"higher_is_better", "is_rate"}
        if keep_thresholds:
            retained_fields = MetricBaseline.model_fields.keys() - _MEASURED_FIELDS
        for name, metric in measured.items():
            if previous_metric := self.metrics.get(name):
                settings = {field: getattr(previous_metric, field) for field in retained_fields}
                metric = metric.model_copy(update=settings)
            self.metrics[name] = metric
        self.updated_at = get_current_time()

    def accept_values(self, reason: str) -> None:
        """Make the current metrics the reference level, because of the user's `reason`."""
        self.reference = {}
        self.update_reason = reason

    def build_reference(self, new_metrics: Mapping[str, MetricBaseline]) -> dict[str, ReferenceLevel]:
        """Return the `reference` that preserves the current levels when `new_metrics` replace `metrics`."""
        reference = dict(self.reference)
        for name, new_metric in new_metrics.items():
            metric = self.get_reference_metric(name)
            if metric is None or not metric.sample_size or self.is_canary:
                continue
            if metric.measurement == new_metric.measurement:
                reference.pop(name, None)
            elif name not in reference:
                reference[name] = ReferenceLevel(
                    **metric.measurement, saved_at=self.updated_at, git_commit=self.git_commit
                )
        return reference

    def get_reference_metric(self, metric_name: str) -> MetricBaseline | None:
        """Return the metric with its current settings, and the measurement of its reference level."""
        metric = self.metrics.get(metric_name)
        level = self.reference.get(metric_name)
        if metric is None or level is None:
            return metric
        return metric.model_copy(update={field: getattr(level, field) for field in _SAMPLE_FIELDS})

    def build_reference_baseline(self) -> TaskBaseline:
        """Return the baseline with its reference level as its `metrics`, for comparison only."""
        if not self.reference:
            return self
        return self.model_copy(update={"metrics": {name: self.get_reference_metric(name) for name in self.metrics}})

    def attribute_to(self, fingerprint: str | None, decision_spec: DecisionSpec | None) -> None:
        """Record the configuration that produced the metrics. `fingerprint` defaults to that of `decision_spec`."""
        self.decision_spec = decision_spec or self.decision_spec
        self.fingerprint = fingerprint or (decision_spec.fingerprint if decision_spec else self.fingerprint)
        self.fingerprint_short = self.fingerprint and self.fingerprint[:_SHORT_FINGERPRINT_LENGTH]

    def make_canary(self) -> None:
        self.baseline_type = BaselineType.CANARY
        self.reference = {}
        self.promotion_policy = PromotionPolicy(allow_auto_promotion=False)

    def summarize_version(self) -> dict[str, Any]:
        """Return the current version as `previous_versions` stores it. Version control has the rest."""
        reference = self.reference.get(PASS_RATE)
        fields = {
            "version": self.version,
            "updated_at": self.updated_at.isoformat(),
            "git_commit": self.git_commit,
            "fingerprint": self.fingerprint,
            "update_reason": self.update_reason,
            "metrics": {name: {"baseline_value": metric.baseline_value} for name, metric in self.metrics.items()},
            "reference_pass_rate": reference.baseline_value if reference else None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _archive_version(self) -> None:
        self.previous_versions = [*self.previous_versions, self.summarize_version()][-MAX_ARCHIVED_VERSIONS:]
        prefix, separator, patch = self.version.rpartition(".")
        self.version = f"{prefix}{separator}{int(patch) + 1}" if patch.isdecimal() else f"{self.version}.1"

"""The settings of the gate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from math import inf
from typing import Literal, NamedTuple

from tracelens.baselines.records import MetricBaseline
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.statistics.samples import EffectThreshold

DEFAULT_NOISE_BAND = 0.03
DEFAULT_MAX_ERROR_RATE = 0.10
_MIN_RELATIVE_EFFECTS = {"none": -inf, "minor": 0.0, "moderate": 0.05, "severe": 0.15}


class RegressionSeverity(StrEnum):
    NONE = "none"
    MINOR = "minor"
    MODERATE = "moderate"
    SEVERE = "severe"

    @classmethod
    def of(cls, relative_drop: float) -> RegressionSeverity:
        """Return the severity of an effect size that is given as a fraction of the baseline."""
        return next(severity for severity in reversed(cls) if relative_drop >= severity.least_drop - FLOAT_TOLERANCE)

    @property
    def least_drop(self) -> float:
        """The smallest effect size of this severity, as a fraction of the baseline."""
        return _MIN_RELATIVE_EFFECTS[self]


class MetricLimit(NamedTuple):
    metric_name: str
    max_fraction: float
    is_increase: bool


@dataclass(frozen=True)
class GatePolicy:
    threshold: RegressionSeverity = RegressionSeverity.MODERATE
    require_baselines: bool = False
    suite_blocking: bool = True
    multiplicity: Literal["holm", "none"] = "holm"
    noise_band: float = DEFAULT_NOISE_BAND
    deterministic: bool = False
    min_score: float | None = None
    max_error_rate: float | None = None
    max_increase: Mapping[str, float] = field(default_factory=dict)
    """By metric name, the fraction of the baseline past which a significant increase blocks."""
    max_decrease: Mapping[str, float] = field(default_factory=dict)
    """The same for a decrease, for a grader's metric of which more is better."""
    slice_floors: Mapping[str, float] = field(default_factory=dict)
    """By slice name, the minimum mean score of the slice's trials."""
    alpha: float = 0.05
    relative_threshold: float | None = None
    """An effect threshold, as a fraction of the baseline, that overrides `threshold`."""
    adaptive_runs: int | None = None
    """The maximum number of runs per task if the run is adaptive, and None otherwise."""
    screened_task_count: int = 0
    """If not 0, one task's pass rate is also significant at the Bonferroni level `alpha / screened_task_count`."""
    require_all_trials_pass: bool = False
    """Whether one failed trial blocks a run that would otherwise pass."""

    @property
    def effective_max_error_rate(self) -> float | None:
        """`max_error_rate`, which has a default only if `min_score` is set."""
        if self.max_error_rate is None and self.min_score is not None:
            return DEFAULT_MAX_ERROR_RATE
        return self.max_error_rate

    @property
    def limits(self) -> list[MetricLimit]:
        increases = [MetricLimit(name, fraction, True) for name, fraction in self.max_increase.items()]
        return increases + [MetricLimit(name, fraction, False) for name, fraction in self.max_decrease.items()]

    @property
    def has_thresholds(self) -> bool:
        """Whether any rule applies to a run without baselines."""
        return self.min_score is not None or self.max_error_rate is not None or self.checks_outputs

    @property
    def checks_outputs(self) -> bool:
        """Whether a wrong output can block a run without baselines."""
        return bool(self.min_score) or any(self.slice_floors.values()) or self.require_all_trials_pass

    def get_effect_threshold(self, metric: MetricBaseline) -> EffectThreshold:
        """Return the thresholds of `metric` if it has any, and the policy's otherwise."""
        absolute = metric.regression_threshold_absolute
        relative = metric.regression_threshold_relative
        if absolute is None and relative is None:
            relative = self.threshold.least_drop if self.relative_threshold is None else self.relative_threshold
        return _build_effect_threshold(relative, absolute, metric.tolerance)


@lru_cache(maxsize=64)
def _build_effect_threshold(relative: float | None, absolute: float | None, minimum: float) -> EffectThreshold:
    # Baselines files give a threshold with either sign.
    return EffectThreshold(
        relative=None if relative is None else abs(relative),
        absolute=inf if absolute is None else abs(absolute),
        minimum=minimum,
    )

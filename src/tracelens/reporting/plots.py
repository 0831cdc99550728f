"""The geometry of the HTML report's plots.

Positions are percentages of the plot's size, so that its text and markers keep their size on any screen.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import NamedTuple

from tracelens.baselines.history import HistoryPoint
from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE, MetricUnit, get_metric_spec
from tracelens.gate.verdict import GateVerdict, MetricChange
from tracelens.reporting.metric_formatting import format_metric_value
from tracelens.support.git import format_commit

_TICK_MULTIPLES = (1, 2, 5, 10)
_MAX_TICK_INTERVALS = 5
_MIN_FRACTION_SPAN = 0.1
_MIN_LABEL_DISTANCE_PERCENT = 25


class Tick(NamedTuple):
    position: float
    label: str


@dataclass(frozen=True)
class Axis:
    lower: float
    upper: float
    step: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Axis:
        """Return an axis with round ticks that covers `values`."""
        sorted_values = sorted(values)
        lower = sorted_values[0]
        upper = sorted_values[-1]
        if upper <= lower:
            upper = lower + (abs(lower) or 1)
        min_step = (upper - lower) / _MAX_TICK_INTERVALS
        magnitude = 10.0 ** floor(log10(min_step))
        step = next(multiple * magnitude for multiple in _TICK_MULTIPLES if multiple * magnitude >= min_step * 0.999)
        return cls(floor(round(lower / step, 6)) * step, ceil(round(upper / step, 6)) * step, step)

    def get_position(self, value: float) -> float:
        """Return the distance of `value` from the lower end, from 0 to 100."""
        return round(min(max(100 * (value - self.lower) / (self.upper - self.lower), 0), 100), 2)

    def list_ticks(self, format_label: Callable[[float], str]) -> list[Tick]:
        interval_count = round((self.upper - self.lower) / self.step)
        values = [round(self.lower + index * self.step, 12) for index in range(interval_count + 1)]
        return [Tick(self.get_position(value), format_label(value)) for value in values]


def build_delta_axis(changes: Iterable[MetricChange]) -> Axis:
    """Return an axis that is symmetric around 0, and covers the intervals of `changes`."""
    bounds = (abs(bound) for change in changes for bound in change.delta_interval or (change.delta,))
    half_width = max(bounds, default=0) or 1
    return Axis(-half_width, half_width, half_width)


class PlotPoint(NamedTuple):
    x: float
    y: float
    """From the top, as in SVG."""
    description: str
    has_reason: bool = False


class SaveLabel(NamedTuple):
    x: float
    commit: str
    date: str


class HistoryPlot:
    """One metric over the saves of the baselines, at equal distances, and then in this run."""

    def __init__(self, metric_name: str, history: Sequence[HistoryPoint], change: MetricChange | None) -> None:
        self.metric_label = get_metric_spec(metric_name).label
        self._metric_name = metric_name
        self._history = history
        self._values: list[float | None] = [getattr(point, metric_name) for point in history]
        self._references = [point.reference_pass_rate if metric_name == PASS_RATE else None for point in history]
        self._change = change
        self._axis = self._build_axis()

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(100 - position, label) for position, label in self._axis.list_ticks(self._format_value)]

    @property
    def save_points(self) -> list[PlotPoint]:
        points = []
        for index, (save, value) in enumerate(zip(self._history, self._values, strict=True)):
            if value is not None:
                parts = (self._format_value(value), f"{save.saved_at:%Y-%m-%d}", _get_commit_label(save), save.reason)
                description = ", ".join(filter(None, parts))
                points.append(PlotPoint(self._get_x(index), self._get_y(value), description, bool(save.reason)))
        return points

    @property
    def reference_segments(self) -> list[tuple[float, float, float]]:
        """The start, the end and the height of each range with one reference level. The last one reaches this run."""
        segments: list[tuple[float, float, float]] = []
        for index, value in enumerate(self._references):
            if value is not None:
                y = self._get_y(value)
                start = segments.pop()[0] if segments and segments[-1][2] == y else self._get_x(index)
                segments.append((start, self._get_x(index + 1), y))
        return segments

    @property
    def run_point(self) -> PlotPoint | None:
        if self._change is None:
            return None
        value = self._change.current_mean
        return PlotPoint(100, self._get_y(value), f"{self._format_value(value)}, this run")

    @property
    def run_interval(self) -> list[float]:
        """The heights of the ends of this run's confidence interval, if it has one."""
        interval = self._change.current_interval if self._change else None
        return [self._get_y(bound) for bound in interval or ()]

    @property
    def save_labels(self) -> list[SaveLabel]:
        """Label only as many saves as fit on a phone."""
        index_step = ceil(len(self._history) * _MIN_LABEL_DISTANCE_PERCENT / 100)
        labels = []
        for index in range(0, len(self._history) - index_step + 1, index_step):
            save = self._history[index]
            commit, _, _ = _get_commit_label(save).partition("-")  # a suffix would not fit
            labels.append(SaveLabel(self._get_x(index), commit, f"{save.saved_at:%b %d}"))
        return labels

    def _build_axis(self) -> Axis:
        values = [value for value in self._values + self._references if value is not None]
        if self._change:
            values += [self._change.current_mean, *(self._change.current_interval or ())]
        if get_metric_spec(self._metric_name).unit is not MetricUnit.FRACTION:
            return Axis.from_values([0, *values])
        # Without a minimum span, a change of one trial would fill the plot.
        lower = max(min(*values, max(values) - _MIN_FRACTION_SPAN), 0)
        return Axis.from_values([lower, lower + _MIN_FRACTION_SPAN, *values])

    def _get_x(self, index: int) -> float:
        return round(100 * index / len(self._history), 2)

    def _get_y(self, value: float) -> float:
        return round(100 - self._axis.get_position(value), 2)

    def _format_value(self, value: float) -> str:
        return format_metric_value(self._metric_name, value)


def _get_commit_label(save: HistoryPoint) -> str:
    return format_commit(save.git_commit) if save.git_commit else ""


def build_history_plots(gate: GateVerdict) -> list[HistoryPlot]:
    """Return a plot of the pass rate, one of the mean score if it differs, and one of the cost if it is known."""
    changes: dict[str, MetricChange] = {change.metric_name: change for change in gate.suite}
    changes |= {verdict.metric_name: verdict.change for verdict in gate.metrics if verdict.change}
    names = [PASS_RATE, COST]
    if any(point.mean_score != point.pass_rate for point in gate.history):
        names.insert(1, MEAN_SCORE)
    return [
        HistoryPlot(name, gate.history, changes.get(name))
        for name in names
        if any(getattr(point, name) is not None for point in gate.history)
    ]

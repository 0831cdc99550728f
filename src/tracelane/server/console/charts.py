"""The data and scale of a time series chart, which `templates/chart.html` renders as SVG."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import floor, log10

from tracelane.store.usage import DAY_SECONDS

# Half of each is also a round number, for the middle gridline.
_AXIS_MULTIPLIERS = (1, 2, 4, 6, 8, 10)


@dataclass(frozen=True)
class Chart:
    title: str
    period_starts: Sequence[int]
    """The start of each period, in Unix seconds."""
    series: Mapping[str, Sequence[float | None]]
    """One value per period for each series name. None means no data."""
    format_value: Callable[[float], str]
    is_stacked: bool = True
    min_axis_limit: float = 2

    @property
    def has_data(self) -> bool:
        return any(value is not None for values in self.series.values() for value in values)

    @property
    def axis_limit(self) -> float:
        """The upper limit of the y axis: the smallest round number that no plotted value exceeds."""
        max_value = self.min_axis_limit
        for period_values in zip(*self.series.values(), strict=True):
            values = [value or 0 for value in period_values]
            max_value = max(max_value, sum(values) if self.is_stacked else max(values))
        magnitude = 10.0 ** floor(log10(max_value))
        limits = [multiplier * magnitude for multiplier in _AXIS_MULTIPLIERS]
        return next(limit for limit in limits if limit >= max_value)

    def format_period(self, start_s: int) -> str:
        is_daily = self.period_starts[1] - self.period_starts[0] == DAY_SECONDS
        return time.strftime("%b %d" if is_daily else "%H:%M", time.gmtime(start_s))

    def format_tooltip(self, period_index: int) -> str:
        labels = []
        for name, values in self.series.items():
            value = values[period_index]
            if value is not None:
                labels.append(f"{name} {self.format_value(value)}")
        return f"{self.format_period(self.period_starts[period_index])} UTC: {', '.join(labels) or 'nothing'}"

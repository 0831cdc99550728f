"""The ranking of a matrix as text, Markdown and HTML, with a plot of quality against cost."""

from typing import NamedTuple

from tracelens.core.metrics import COST, LATENCY, PASS_RATE, TOKENS, get_metric_spec
from tracelens.reporting.plots import Axis, Tick
from tracelens.reporting.templating import render_page
from tracelens.results.matrix import MatrixResults, RankedVariant
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.support.formatting import format_count, format_list, truncate_text

_RESOURCE_NAMES = (COST, TOKENS, LATENCY)
_PLOT_MARGIN = 0.06
_VALUE_MARGIN = 0.03
# The height of a label and the width of a rank, as percentages of the narrowest plot.
_LABEL_HEIGHT = 5
_RANK_WIDTH = 8
_MAX_NAMED_POINTS = 8
_MAX_NAME_LENGTH = 22


class VariantPoint(NamedTuple):
    """`x` and `y` are percentages of the plot's size, from its top left corner."""

    rank: int
    variant: RankedVariant
    x: float
    y: float
    label: str
    """Among many points, it is empty for a dominated variant, and if it would overlap another."""
    label_y: float


class QualityPlot(NamedTuple):
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    points: list[VariantPoint]


class MatrixViewModel:
    def __init__(self, results: MatrixResults) -> None:
        self.results = results
        self.spec = get_metric_spec(results.metric)
        self._resource_names = [
            name for name in _RESOURCE_NAMES if any(getattr(variant, name) is not None for variant in results.variants)
        ]

    @property
    def headline(self) -> str:
        if len(self.results.variants) < 2:
            return "No ranking: fewer than two variants have results"
        best, *others = self.results.variants
        tied_names = [variant.name for variant in others if not variant.is_established_worse]
        if equal_names := [variant.name for variant in others if variant.delta > -FLOAT_TOLERANCE]:
            names = format_list([best.name, *equal_names])
            return f"{names} tie for the highest {self.spec.label}, {self.spec.format_value(best.value)}"
        text = f"{best.name} has the highest {self.spec.label}, {self.spec.format_value(best.value)}"
        if tied_names:
            return f"{text}, but its lead over {format_list(tied_names)} is not established"
        return f"{text}, and its lead over every other variant is established"

    @property
    def headings(self) -> list[str]:
        resource_headings = [f"{name.capitalize()} per trial" for name in self._resource_names]
        return ["Rank", "Variant", self.spec.label.capitalize(), "Against the first (95%)", *resource_headings]

    @property
    def rows(self) -> list[list[str]]:
        return [
            [
                str(rank),
                variant.name,
                self.spec.format_value(variant.value),
                self._format_difference(variant) if rank > 1 else "",
                *(_format_resource(variant, name) for name in self._resource_names),
            ]
            for rank, variant in enumerate(self.results.variants, 1)
        ]

    @property
    def notes(self) -> list[str]:
        results = self.results
        task_count = format_count(results.task_count, "task")
        notes = []
        if len(results.variants) > 1:
            trial_count = format_count(results.total_trials, "trial")
            notes.append(f"{trial_count}. The intervals are paired over {task_count}, and hold together.")
        if results.variants and results.omitted_task_count:
            notes.append(f"Left out, for lack of a graded trial: {format_count(results.omitted_task_count, 'task')}.")
        if dominated_names := [variant.name for variant in results.variants if variant.is_pareto_optimal is False]:
            notes.append(f"Another variant scored as well for less than: {format_list(dominated_names)}.")
        for variant in results.variants:
            if variant.excluded_trials:
                notes.append(f"{variant.name} has {format_count(variant.excluded_trials, 'excluded trial')}.")
            if variant.agent_errors:
                trial_count = format_count(variant.agent_errors, "trial")
                notes.append(f"{variant.name} raised or timed out in {trial_count}, which count as failures.")
            if variant.unpriced_models:
                notes.append(f"{variant.name} has no cost. Add {format_list(variant.unpriced_models)} to prices.")
        return notes + [f"{name} has no rank: {reason}" for name, reason in results.unranked.items()]

    @property
    def plot(self) -> QualityPlot | None:
        """The values against the cost or, if fewer than two variants have one, against the tokens or the latency."""
        for name in self._resource_names:
            ranked_variants = [
                item for item in enumerate(self.results.variants, 1) if getattr(item[1], name) is not None
            ]
            if len(ranked_variants) > 1:
                return self._build_plot(ranked_variants, name)
        return None

    def _format_difference(self, variant: RankedVariant) -> str:
        def format_delta(delta: float) -> str:
            return f"{delta * 100:+.1f}" if self.spec.name == PASS_RATE else f"{delta:+.3f}"

        text = format_delta(variant.delta) + (" points" if self.spec.name == PASS_RATE else "")
        if variant.delta_interval is None:
            return f"{text} (too few tasks)"
        if variant.delta_interval[1] - variant.delta_interval[0] <= FLOAT_TOLERANCE:
            text += " (in every task)"  # equal differences have no variance, and their interval would claim certainty
        else:
            text += f" ({' to '.join(map(format_delta, variant.delta_interval))})"
        return f"{text}, worse" if variant.is_established_worse else text

    def _build_plot(self, ranked_variants: list[tuple[int, RankedVariant]], resource_name: str) -> QualityPlot:
        amounts = [getattr(variant, resource_name) for _, variant in ranked_variants]
        values = [variant.value for _, variant in ranked_variants]
        x_axis = Axis.from_values([0.0, max(amounts) * (1 + _PLOT_MARGIN)])
        y_axis = Axis.from_values([max(min(values) - _VALUE_MARGIN, 0.0), min(max(values) + _VALUE_MARGIN, 1.0)])
        has_names = len(ranked_variants) <= _MAX_NAMED_POINTS
        points: list[VariantPoint] = []
        for (rank, variant), amount in zip(ranked_variants, amounts, strict=True):
            x = x_axis.get_position(amount)
            y = 100 - y_axis.get_position(variant.value)
            if has_names:  # each label has its own line, below those of the better variants
                label = f"{rank}. {truncate_text(variant.name, _MAX_NAME_LENGTH)}"
                points.append(VariantPoint(rank, variant, x, y, label, _find_label_y(y, points, len(amounts))))
            else:
                is_labeled = variant.is_pareto_optimal is not False and not _has_label_near(x, y, points)
                points.append(VariantPoint(rank, variant, x, y, str(rank) if is_labeled else "", y))
        resource = get_metric_spec(resource_name)
        y_ticks = [Tick(100 - position, label) for position, label in y_axis.list_ticks(self.spec.format_value)]
        x_ticks = x_axis.list_ticks(resource.format_value)
        return QualityPlot(f"{resource.label.capitalize()} per trial", x_ticks, y_ticks, points)


def _find_label_y(y: float, previous_points: list[VariantPoint], point_count: int) -> float:
    """Return the height nearest to `y` that is below the previous labels, and leaves a line for each later one."""
    min_y = previous_points[-1].label_y + _LABEL_HEIGHT if previous_points else 0
    max_y = 100 - _LABEL_HEIGHT * (point_count - len(previous_points) - 1)
    return min(max(y, min_y), max_y)


def _has_label_near(x: float, y: float, points: list[VariantPoint]) -> bool:
    return any(point.label and abs(point.x - x) < _RANK_WIDTH and abs(point.y - y) < _LABEL_HEIGHT for point in points)


def _format_resource(variant: RankedVariant, name: str) -> str:
    value = getattr(variant, name)
    return "unknown" if value is None else get_metric_spec(name).format_value(value)


def render_matrix_markdown(results: MatrixResults) -> str:
    return render_page("matrix.md", matrix=MatrixViewModel(results))


def render_matrix_html(results: MatrixResults) -> str:
    return render_page("matrix.html", matrix=MatrixViewModel(results))

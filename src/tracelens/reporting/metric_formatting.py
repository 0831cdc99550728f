"""How reports write a metric's values, changes and intervals."""

from tracelens.core.metrics import PASS_RATE, MetricUnit, get_metric_spec
from tracelens.gate.verdict import MetricChange
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.support.formatting import format_percent


def format_metric_value(metric_name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    return format_percent(value) if metric_name == PASS_RATE else get_metric_spec(metric_name).format_value(value)


def format_transition(change: MetricChange) -> str:
    """Return a phrase such as `fell from 93% to 15%`."""
    baseline_text = format_metric_value(change.metric_name, change.baseline_mean)
    if abs(change.delta) <= FLOAT_TOLERANCE:
        return f"stayed at {baseline_text}"
    candidate_text = format_metric_value(change.metric_name, change.current_mean)
    return f"{'fell' if change.delta < 0 else 'rose'} from {baseline_text} to {candidate_text}"


def format_delta(metric_name: str, delta: float) -> str:
    """Return `delta` with its sign. That of a pass rate is in percentage points, without the unit."""
    spec = get_metric_spec(metric_name)
    if metric_name == PASS_RATE:
        return _add_sign(f"{abs(100 * delta):.1f}", delta)
    if spec.unit is not MetricUnit.FRACTION and abs(delta) <= FLOAT_TOLERANCE:
        delta = 0.0
    return _add_sign(spec.format_value(abs(delta)), delta)


def format_relative_change(percentage: float) -> str:
    decimals = 0 if abs(percentage) >= 100 else 1
    return _add_sign(f"{abs(percentage):,.{decimals}f}%", percentage)


def _add_sign(magnitude_text: str, value: float) -> str:
    """A value that rounds to zero gets no sign."""
    if not any(digit in magnitude_text for digit in "123456789"):
        return magnitude_text
    return f"{'-' if value < 0 else '+'}{magnitude_text}"


def format_decimal(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return "not tested"
    return "p<0.001" if p_value < 0.001 else f"p={p_value:.3f}"


def format_duration(duration_ms: float) -> str:
    if duration_ms >= 999.5:  # three significant digits would round this to 1e+03
        return f"{duration_ms / 1000:,.1f} s"
    return f"{duration_ms:.3g} ms"

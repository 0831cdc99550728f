"""The metrics that the gate, the reports and `compare` share: their names, directions, units and extractors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from math import fsum, isfinite

from tracelens.core.transcript import Transcript, TranscriptStep
from tracelens.core.trial import Trial

PASS_RATE = "pass_rate"
MEAN_SCORE = "mean_score"
COST = "cost"
TOKENS = "tokens"
LATENCY = "latency"
MODEL_CALLS = "model_calls"
TOOL_CALLS = "tool_calls"

# Extractors round, so that a value equals its stored copy in a baseline.
_COST_DECIMALS = 9
_LATENCY_DECIMALS = 2


class MetricUnit(StrEnum):
    FRACTION = "fraction"
    USD = "usd"
    TOKENS = "tokens"
    MILLISECONDS = "ms"
    CALLS = "calls"
    NUMBER = "number"
    """A grader's own metric, whose unit is not known."""


@dataclass(frozen=True, slots=True)
class MetricSpec:
    name: str
    label: str
    """The name in a sentence or a table."""
    unit: MetricUnit
    higher_is_better: bool | None
    """None for a grader's own metric, which does not declare its direction."""
    extract_value: Callable[[Trial], float | None]
    """Returns a trial's value, or None if it is unknown."""
    requirement: str = ""
    """What a trial needs to have a value, as a sentence for error messages."""
    grader_id: str | None = None
    """The one grader to which `select_grader` restricted the pass rate or the score."""

    @property
    def key(self) -> str:
        """The name in `TaskMetrics`."""
        return f"{self.name} of {self.grader_id}" if self.grader_id else self.name

    def select_grader(self, grader_id: str) -> MetricSpec:
        """Return the pass rate or the score according to `grader_id` alone."""

        def extract_value(trial: Trial) -> float | None:
            if not trial.outcomes:  # the agent raised or timed out
                return 0.0
            outcome = trial.get_outcome_by_grader(grader_id)
            if outcome is None:
                return None
            return float(outcome.passed) if self.name == PASS_RATE else outcome.score

        return replace(self, extract_value=extract_value, grader_id=grader_id)

    def reads_grader(self, grader_id: str) -> bool:
        """Return whether the metric is restricted to `grader_id`, or is one of its own."""
        return self.grader_id == grader_id or self.name.startswith(f"{grader_id}.")

    @property
    def is_resource(self) -> bool:
        """Whether this is an amount that a trial consumes: unbounded, heavy-tailed, and compared by its ratio."""
        return self.higher_is_better is False

    def format_value(self, value: float) -> str:
        """Return `value` with its unit, such as `$0.0123`, `1.25 s` or `85.0%`. Counts have no suffix."""
        sign = "-" if value < 0 else ""
        magnitude = abs(value)
        match self.unit:
            case MetricUnit.FRACTION:
                return f"{value:.1%}" if self.name == PASS_RATE else f"{value:.3f}"
            case MetricUnit.USD:
                return f"{sign}${magnitude:,.2f}" if magnitude >= 1 else f"{sign}${_format_number(magnitude)}"
            case MetricUnit.MILLISECONDS:
                return f"{_format_number(value / 1000)} s" if magnitude >= 1000 else f"{_format_number(value)} ms"
        return _format_number(value)


def _format_number(value: float) -> str:
    """Return three significant digits without an exponent, or the whole number if it has more."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{float(f'{value:.3g}'):.12f}".rstrip("0").rstrip(".")


def compute_cost_usd(transcript: Transcript) -> float | None:
    """Return the cost of the agent's steps, or None if there is no priced step or any model call has no cost."""
    return _sum_step_costs(transcript, transcript.list_billable_steps())


def _sum_step_costs(transcript: Transcript, billable_steps: list[TranscriptStep]) -> float | None:
    costs = [step.cost_usd for step in transcript.steps if step.cost_usd is not None]
    if not costs or any(step.cost_usd is None for step in billable_steps):
        return None
    total_cost = sum_costs_usd(costs)
    return total_cost if isfinite(total_cost) else None  # pydantic does not validate an adapter's assignment


def sum_costs_usd(costs: Iterable[float]) -> float:
    return round(fsum(costs), _COST_DECIMALS)


def list_unpriced_models(transcript: Transcript) -> list[str]:
    """Return the model of each step that has token counts and no cost."""
    return [step.model for step in transcript.steps if step.model and step.cost_usd is None and step.has_token_counts]


def _count_tokens(transcript: Transcript) -> float | None:
    return _sum_step_tokens(transcript.list_billable_steps())


def _sum_step_tokens(billable_steps: list[TranscriptStep]) -> float | None:
    if not billable_steps or not all(step.has_token_counts for step in billable_steps):
        return None
    return float(sum([(step.tokens_in or 0) + (step.tokens_out or 0) for step in billable_steps]))


def _measure_latency(transcript: Transcript) -> float | None:
    duration_ms = transcript.duration_ms
    return None if duration_ms is None else round(duration_ms, _LATENCY_DECIMALS)


def _count_model_calls(transcript: Transcript) -> float | None:
    return float(transcript.llm_calls_count) or None  # an adapter that records none may not observe them


def _count_tool_calls(transcript: Transcript) -> float | None:
    return float(len(transcript.list_agent_calls())) if transcript.has_agent_steps else None


def _define_resource_metric(
    name: str, unit: MetricUnit, measure: Callable[[Transcript], float | None], requirement: str
) -> MetricSpec:
    def extract_value(trial: Trial) -> float | None:
        return measure(trial.transcript) if trial.transcript else None

    return MetricSpec(name, name.replace("_", " "), unit, False, extract_value, requirement)


_STEPS_FIX = "Instrument the agent with OpenTelemetry, or use transcript.add_step()."

BUILT_IN_METRICS = {
    spec.name: spec
    for spec in (
        MetricSpec(PASS_RATE, "pass rate", MetricUnit.FRACTION, True, lambda trial: float(trial.passed)),
        MetricSpec(MEAN_SCORE, "mean score", MetricUnit.FRACTION, True, lambda trial: trial.aggregate_score or 0.0),
        _define_resource_metric(
            COST,
            MetricUnit.USD,
            compute_cost_usd,
            "Each model call needs token counts and a model with a listed price or one in `prices`, or its cost_usd.",
        ),
        _define_resource_metric(
            TOKENS, MetricUnit.TOKENS, _count_tokens, f"Each model call needs token counts. {_STEPS_FIX}"
        ),
        _define_resource_metric(
            LATENCY, MetricUnit.MILLISECONDS, _measure_latency, "The transcript needs started_at and completed_at."
        ),
        _define_resource_metric(
            MODEL_CALLS, MetricUnit.CALLS, _count_model_calls, f"Model calls must be recorded. {_STEPS_FIX}"
        ),
        _define_resource_metric(
            TOOL_CALLS, MetricUnit.CALLS, _count_tool_calls, f"The agent's steps must be recorded. {_STEPS_FIX}"
        ),
    )
}
"""In the order in which reports list them."""

RESOURCE_METRICS = tuple(spec for spec in BUILT_IN_METRICS.values() if spec.is_resource)


def is_metric_name(name: str) -> bool:
    """Return whether `name` is a built-in metric, or has the form `<grader id>.<name>`."""
    return name in BUILT_IN_METRICS or "." in name.strip(".")


def get_metric_spec(name: str) -> MetricSpec:
    """Return the built-in metric `name`, or else the grader's metric `<grader id>.<name>`."""
    if spec := BUILT_IN_METRICS.get(name):
        return spec
    requirement = "A grader must report it in its outcome's metrics."
    return MetricSpec(
        name, name, MetricUnit.NUMBER, None, lambda trial: extract_grader_metrics(trial).get(name), requirement
    )


def sort_metric_names(names: Iterable[str]) -> list[str]:
    """Return the built-in metrics among `names` in their usual order, and then the others alphabetically."""
    unique_names = set(names)
    return [name for name in BUILT_IN_METRICS if name in unique_names] + sorted(unique_names - BUILT_IN_METRICS.keys())


def extract_resource_metrics(transcript: Transcript) -> dict[str, float]:
    """Return the known values of `RESOURCE_METRICS`, by name."""
    values = {LATENCY: _measure_latency(transcript)}
    if transcript.steps or transcript.tool_calls:
        billable_steps = transcript.list_billable_steps()
        values[COST] = _sum_step_costs(transcript, billable_steps)
        values[TOKENS] = _sum_step_tokens(billable_steps)
        values[MODEL_CALLS] = _count_model_calls(transcript)
        values[TOOL_CALLS] = _count_tool_calls(transcript)
    return {name: value for name, value in values.items() if value is not None}


def extract_grader_metrics(trial: Trial) -> dict[str, float]:
    """Return the finite metrics of the trial's outcomes, by `<grader id>.<name>`."""
    return {
        f"{outcome.grader_id}.{name}": value
        for outcome in trial.outcomes
        for name, value in outcome.metrics.items()
        if isfinite(value)
    }

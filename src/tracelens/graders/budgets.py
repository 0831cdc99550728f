"""Graders of a trial's latency, token usage and cost."""

import math
from abc import abstractmethod
from typing import ClassVar

from tracelens.core.grader import EvalPolicy, GraderConfig
from tracelens.core.metrics import compute_cost_usd, list_unpriced_models, sum_costs_usd
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import RuleGrader, RuleResult
from tracelens.graders.step_sources import require_token_counts
from tracelens.support.errors import InputError


class _BudgetGrader(RuleGrader):
    """Passes up to `limit`. If it can fail a trial, it scores 0 or 1, and otherwise the unused fraction of `limit`."""

    default_policy = EvalPolicy.WARN
    metric: ClassVar[str]

    def __init__(self, grader_id: str, limit: float, config: GraderConfig | None) -> None:
        super().__init__(grader_id, config)
        if not 0 < limit < math.inf:
            raise InputError(f"The limit of the grader {grader_id!r} must be above 0 and finite, got {limit}.")
        self.limit = limit

    def is_output_check(self) -> bool:
        return False

    @abstractmethod
    def used(self, transcript: Transcript) -> float: ...

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        usage = self.used(transcript)
        result = RuleResult({self.metric: usage, "budget_ratio": usage / self.limit})
        if usage > self.limit:
            result.violations.append(self.describe_excess(usage))
        return result

    def describe_excess(self, usage: float) -> str:
        return f"{self.metric} is {usage:,.0f}, over the limit of {self.limit:,g}"

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        passed = metrics["budget_ratio"] <= 1
        if self.can_fail_composite:  # a change within the limit must not lower a score that decides
            return passed, float(passed)
        return passed, max(1 - metrics["budget_ratio"], 0.0)


class LatencyGrader(_BudgetGrader):
    metric = "duration_ms"

    def __init__(self, grader_id: str, max_ms: float, config: GraderConfig | None = None) -> None:
        super().__init__(grader_id, max_ms, config)

    def used(self, transcript: Transcript) -> float:
        duration_ms = transcript.duration_ms
        if duration_ms is None:
            raise ValueError("the transcript has no started_at and completed_at, so its latency is unknown")
        return duration_ms


class TokenBudgetGrader(_BudgetGrader):
    metric = "total_tokens"

    def __init__(
        self, grader_id: str, max_tokens: int, config: GraderConfig | None = None, *, allow_no_steps: bool = False
    ) -> None:
        super().__init__(grader_id, max_tokens, config)
        self.allow_no_steps = allow_no_steps

    def used(self, transcript: Transcript) -> float:
        total_tokens = transcript.total_tokens
        if total_tokens <= self.limit:  # tokens that were not recorded cannot change a failure
            require_token_counts(transcript, self.allow_no_steps)
        return total_tokens


class CostGrader(_BudgetGrader):
    metric = "cost_usd"

    def __init__(
        self, grader_id: str, max_usd: float, config: GraderConfig | None = None, *, allow_no_steps: bool = False
    ) -> None:
        super().__init__(grader_id, max_usd, config)
        self.allow_no_steps = allow_no_steps

    def used(self, transcript: Transcript) -> float:
        known_cost = sum_costs_usd(step.cost_usd or 0.0 for step in transcript.steps)
        # A cost that is not known cannot change a failure.
        if known_cost <= self.limit and compute_cost_usd(transcript) is None:
            if models := list_unpriced_models(transcript):
                raise ValueError(f"the model {models[0]!r} has no price. Add it to `prices` in the config file")
            require_token_counts(transcript, self.allow_no_steps)
            if transcript.list_billable_steps():
                raise ValueError("a step has token counts, but no model. Set its model or its cost_usd")
        return known_cost

    def describe_excess(self, usage: float) -> str:
        return f"the cost is ${usage:,.6g}, over the limit of ${self.limit:,g}"

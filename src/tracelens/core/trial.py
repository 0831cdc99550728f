"""A trial, which is one execution of the agent on one task, and a batch of trials."""

import math
from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import Field

from tracelens.core.outcome import Outcome
from tracelens.core.provenance import RunProvenance
from tracelens.core.record import Record, compute_duration_ms, generate_id
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript

TrialKey = tuple[str, int]
"""Identifies a trial within a run: `(task_id, run_index)`."""


class InfraError(Exception):
    """Raise this for a failure outside the agent. The trial is excluded from the metrics."""


class ServerError(InfraError):
    """An infrastructure error that the agent may have caused, such as a 502 from the proxy in front of it."""


SERVER_ERROR = "server_error"
"""The key in `Trial.metadata` that marks a `ServerError`, in this trial or in the one that it replaces."""

REPLACED_GRADER_ERROR = "replaced_grader_error"
"""The key in `Trial.metadata` that marks a trial that replaces one whose output a grader could not grade."""

OUTPUT_TYPE = "output_type"
"""The key in `Trial.metadata` for the output's type name, if JSON does not preserve that type."""

OUTPUT_REDACTED = "output_redacted"
"""The key in `Trial.metadata` that marks an output from which a secret was redacted when the trial was saved."""


class TrialStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    INFRA_ERROR = "infra_error"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"


class TrialKind(StrEnum):
    """A pass, or the cause of a failure. Only `PASSED` and `AGENT` count toward the metrics."""

    PASSED = "passed"
    AGENT = "agent"
    INFRA = "infra"
    GRADER = "grader"
    NOT_RUN = "not-run"


_NOT_RUN_STATUSES = frozenset({TrialStatus.PENDING, TrialStatus.RUNNING, TrialStatus.SKIPPED})
GRADABLE = frozenset({TrialKind.PASSED, TrialKind.AGENT})


class Trial(Record):
    trial_id: str = Field(default_factory=generate_id)
    task_id: str
    run_index: int = Field(default=0, ge=0)
    total_runs: int = 1
    attempts: int = 1
    status: TrialStatus = TrialStatus.PENDING
    transcript: Transcript | None = None
    outcomes: list[Outcome] = Field(default_factory=list)
    started_at: datetime | None = None
    completed_at: datetime | None = None
    error_message: str | None = None
    error_traceback: str | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def passed(self) -> bool:
        for outcome in self.outcomes:
            if not outcome.passed and not outcome.advisory:
                return False
        return bool(self.outcomes)

    @property
    def deciding_outcomes(self) -> list[Outcome]:
        """The outcomes that are not advisory, or all of them if there is no other, which only an ungated run allows."""
        return [outcome for outcome in self.outcomes if not outcome.advisory] or self.outcomes

    @property
    def aggregate_score(self) -> float | None:
        """The mean score of `deciding_outcomes`."""
        if len(self.outcomes) == 1:  # the common case, and this is read several times per trial
            return self.outcomes[0].score
        return _compute_mean([outcome.score for outcome in self.deciding_outcomes])

    @property
    def score_with_advisory(self) -> float | None:
        """The mean score of all graders, including advisory graders and advisory members of composites."""
        return _compute_mean([outcome.get_score_with_advisory() for outcome in self.outcomes])

    @property
    def kind(self) -> TrialKind:
        if self.status in _NOT_RUN_STATUSES:
            return TrialKind.NOT_RUN
        if self.is_infra_failure:
            return TrialKind.INFRA
        if self.has_grader_error:
            return TrialKind.GRADER
        return TrialKind.PASSED if self.passed else TrialKind.AGENT

    @property
    def is_gradable(self) -> bool:
        return self.kind in GRADABLE

    @property
    def is_infra_failure(self) -> bool:
        return self.status == TrialStatus.INFRA_ERROR

    @property
    def has_grader_error(self) -> bool:
        if len(self.outcomes) == 1:
            return self.outcomes[0].grader_error
        return any(outcome.grader_error for outcome in self.deciding_outcomes)

    @property
    def duration_ms(self) -> float | None:
        return compute_duration_ms(self.started_at, self.completed_at)

    def add_outcome(self, outcome: Outcome) -> None:
        outcome.trial_id = self.trial_id
        self.outcomes.append(outcome)

    def get_outcome_by_grader(self, grader_id: str) -> Outcome | None:
        return next((outcome for outcome in self.outcomes if outcome.grader_id == grader_id), None)

    def get_metric(self, metric_name: str) -> float | None:
        """Return the value from the first outcome that has `metric_name`, or None."""
        for outcome in self.outcomes:
            if metric_name in outcome.metrics:
                return outcome.metrics[metric_name]
        return None


class TrialBatch(Record):
    batch_id: str = Field(default_factory=generate_id)
    # `asyncio.run` computes the repr of its result twice, which would take longer than the run.
    trials: list[Trial] = Field(default_factory=list, repr=False)
    started_at: datetime | None = None
    completed_at: datetime | None = None
    provenance: RunProvenance | None = None
    tasks: list[Task] = Field(default_factory=list, repr=False)
    """The trials' tasks, so that the batch can be inspected and regraded without the eval set."""

    def add_trial(self, trial: Trial) -> None:
        self.trials.append(trial)

    def get_trials_for_task(self, task_id: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.task_id == task_id]

    def get_pass_sequences_by_task(self) -> dict[str, list[bool | None]]:
        """Return each task's results in run order, with None for a trial that is not gradable."""
        sequences: dict[str, list[bool | None]] = {}
        for trial in sorted(self.trials, key=lambda trial: trial.run_index):
            sequences.setdefault(trial.task_id, []).append(trial.passed if trial.is_gradable else None)
        return sequences

    def get_pass_results_by_task(self) -> dict[str, list[bool]]:
        return {
            task_id: [result for result in sequence if result is not None]
            for task_id, sequence in self.get_pass_sequences_by_task().items()
        }

    @property
    def total_count(self) -> int:
        return len(self.trials)

    @property
    def gradable_count(self) -> int:
        return self._count_trials(TrialKind.PASSED, TrialKind.AGENT)

    @property
    def passed_count(self) -> int:
        return self._count_trials(TrialKind.PASSED)

    @property
    def infra_error_count(self) -> int:
        return self._count_trials(TrialKind.INFRA)

    @property
    def grader_error_count(self) -> int:
        return self._count_trials(TrialKind.GRADER)

    @property
    def pass_rate(self) -> float:
        return self.passed_count / (self.gradable_count or 1)

    @property
    def infra_error_rate(self) -> float:
        return self.infra_error_count / (self.total_count or 1)

    @property
    def grader_error_rate(self) -> float:
        return self.grader_error_count / (self.total_count or 1)

    @property
    def total_input_tokens(self) -> int:
        return sum(trial.transcript.input_tokens for trial in self.trials if trial.transcript)

    @property
    def total_output_tokens(self) -> int:
        return sum(trial.transcript.output_tokens for trial in self.trials if trial.transcript)

    @property
    def total_tokens(self) -> int:
        return self.total_input_tokens + self.total_output_tokens

    def _count_trials(self, *kinds: TrialKind) -> int:
        return sum(trial.kind in kinds for trial in self.trials)


def _compute_mean(scores: list[float]) -> float | None:
    return math.fsum(scores) / len(scores) if scores else None

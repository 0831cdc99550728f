"""The changes of single tasks, with what the gate established apart from what it only observed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tracelens.gate.verdict import BlockingReason, GateStatus, GateVerdict, MetricRegression
from tracelens.reporting.metric_formatting import format_metric_value, format_p_value
from tracelens.results.models import TaskSummary
from tracelens.results.ranking import RankedRegressions, group_regressions, is_blocked_individually
from tracelens.support.formatting import format_count, format_list

_BLOCKING_REASON_DESCRIPTIONS = {
    BlockingReason.SLICE: "in a slice that regressed",
    BlockingReason.GROUP: "part of a wider regression",
    BlockingReason.SUITE: "part of a wider regression",
    BlockingReason.CANARY: "below its canary baseline",
    BlockingReason.DETERMINISTIC: "the agent is declared deterministic",
}


@dataclass(frozen=True)
class RegressionRow:
    """A task's primary regression, formatted for a table."""

    task_id: str
    regression: MetricRegression
    is_established: bool
    trial_count: int
    """The trials that the gate compared. After an interim analysis, the task can have more."""
    gradable_count: int
    failure_message: str | None

    @property
    def trial_count_text(self) -> str:
        if self.trial_count < self.gradable_count:
            return f"the first {self.trial_count:,} of {format_count(self.gradable_count, 'run')}"
        return format_count(self.trial_count, "run")

    @property
    def baseline_text(self) -> str:
        return format_metric_value(self.regression.metric_name, self.regression.baseline_mean)

    @property
    def candidate_text(self) -> str:
        return format_metric_value(self.regression.metric_name, self.regression.current_mean)

    @property
    def evidence(self) -> str:
        """Only an established regression has a severity: that of any other would describe noise."""
        regression = self.regression
        description = _BLOCKING_REASON_DESCRIPTIONS.get(regression.grounds) if regression.grounds else None
        if not self.is_established:
            return description or ("the infrastructure differs" if regression.within_noise_band else "not confirmed")
        if description is None:
            p_value = regression.p_value if regression.p_value_adjusted is None else regression.p_value_adjusted
            description = "confirmed" if p_value is None else f"confirmed, {format_p_value(p_value)}"
        return f"{regression.severity}; {description}"


class RegressionSection(NamedTuple):
    title: str
    rows: list[RegressionRow]
    explains_status: bool


class TaskChanges:
    def __init__(self, gate: GateVerdict, summaries_by_task: Mapping[str, TaskSummary]) -> None:
        self._gate = gate
        self._summaries_by_task = summaries_by_task
        groups = group_regressions(gate)
        blocking_rows = self._build_rows(groups.blocking)
        self.established_rows = [row for row in blocking_rows if row.is_established]
        self.contributing_rows = [row for row in blocking_rows if not row.is_established]
        """The tasks that are only part of a slice, a group or a suite that regressed."""
        self.unconfirmed_rows = self._build_rows(groups.unconfirmed)
        self.noise_band_rows = self._build_rows(groups.within_noise_band)
        self.improved_task_ids = [
            task.task_id
            for task in gate.tasks
            if not task.blocking and any(change.is_established for change in task.improvements)
        ]

    @property
    def sections(self) -> list[RegressionSection]:
        """The tables that a summary has. Unconfirmed decreases get one only if they may be why there is no verdict."""
        sections = [
            RegressionSection("Regressions that block", self.established_rows, True),
            RegressionSection("Largest falls, none confirmed on its own", self.contributing_rows, False),
        ]
        if self._gate.status is GateStatus.UNEVALUABLE:
            sections.append(RegressionSection("Drops seen, but not confirmed", self.unconfirmed_rows, True))
        sections.append(RegressionSection("Drops within the noise band", self.noise_band_rows, False))
        return [section for section in sections if section.rows]

    @property
    def unlisted_rows(self) -> list[RegressionRow]:
        """The decreases that `sections` lacks, for a reader who asks for them."""
        return [] if self._gate.status is GateStatus.UNEVALUABLE else self.unconfirmed_rows

    @property
    def improvement_summary(self) -> str | None:
        task_ids = self.improved_task_ids
        return f"{format_count(len(task_ids), 'task')} improved: {format_list(task_ids)}." if task_ids else None

    @property
    def unconfirmed_summary(self) -> str | None:
        """Counts both directions, since noise moves tasks in both."""
        improved_ids = set(self.improved_task_ids)
        tasks = [
            task for task in self._gate.tasks if not is_blocked_individually(task) and task.task_id not in improved_ids
        ]
        fall_count = sum(1 for task in tasks if task.regressions)
        rise_count = sum(1 for task in tasks if task.improvements and not task.regressions)
        if not fall_count and not rise_count:
            return None
        return f"Task changes that are not confirmed: {fall_count:,} fell and {rise_count:,} rose."

    def _build_rows(self, regressions: RankedRegressions) -> list[RegressionRow]:
        rows = []
        for task, regression in regressions:
            summary = self._summaries_by_task.get(task.task_id)
            row = RegressionRow(
                task_id=task.task_id,
                regression=regression,
                is_established=is_blocked_individually(task),
                trial_count=task.compared_trials,
                gradable_count=summary.sample_size if summary else task.compared_trials,
                failure_message=summary.cause if summary else None,
            )
            rows.append(row)
        return rows

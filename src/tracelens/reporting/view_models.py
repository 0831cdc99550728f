"""The text and table rows that all report formats share. They present the stored verdict, and never recompute it."""

from functools import cached_property
from typing import NamedTuple

from tracelens.core.metrics import COST, get_metric_spec
from tracelens.gate.verdict import GateStatus, GateVerdict
from tracelens.reporting.change_tables import ChangeTable, SliceReport, build_metric_table
from tracelens.reporting.headline import describe_status, list_headline_details
from tracelens.reporting.metric_formatting import format_decimal, format_duration, format_metric_value
from tracelens.reporting.task_changes import TaskChanges
from tracelens.results.models import FailureExample, ReportData, TaskSummary
from tracelens.results.ranking import select_tasks_below_floors, sort_by_pass_rate
from tracelens.statistics.descriptive import compute_non_null_mean
from tracelens.support.formatting import format_count, format_list, format_percent

_MAX_DESCRIBED_CHANGES = 20


class TaskListEntry(NamedTuple):
    task_id: str
    value: str
    message: str | None


class TaskList(NamedTuple):
    title: str
    entries: list[TaskListEntry]


class ReportViewModel:
    def __init__(self, results: ReportData, has_displayed_warnings: bool = False) -> None:
        self._has_displayed_warnings = has_displayed_warnings
        self.results = results
        self.gate = results.gate or GateVerdict()
        self.is_gated = self.gate.status is not GateStatus.NOT_REQUESTED
        self.summaries_by_task = {summary.task_id: summary for summary in results.task_summaries}

    @property
    def status_label(self) -> str:
        return self.gate.status.upper() if self.is_gated else "NO GATE"

    @cached_property
    def headline(self) -> str:
        return "; ".join([describe_status(self.results, self.gate), *self.headline_details])

    @cached_property
    def headline_details(self) -> list[str]:
        return list_headline_details(self.results, self.gate)

    @property
    def reasons(self) -> list[str]:
        """The stored reasons, without those that the headline already states in full."""
        return [reason for reason in self.gate.reasons if reason not in self.headline]

    @cached_property
    def metric_table(self) -> ChangeTable:
        return build_metric_table(self.gate, self.results)

    @property
    def metric_notes(self) -> list[str]:
        """Why metrics are unknown or were not compared, unless a reason or a displayed warning states it."""
        messages = [*self.gate.reasons, *(self.gate.warnings if self._has_displayed_warnings else ())]
        return [note for note in self.metric_table.notes if not any(note in message for message in messages)]

    @cached_property
    def slices(self) -> SliceReport:
        return SliceReport(self.gate, self.results)

    @cached_property
    def task_changes(self) -> TaskChanges:
        return TaskChanges(self.gate, self.summaries_by_task)

    @property
    def exceeded_limit_tasks(self) -> TaskList | None:
        """The tasks with the worst values of the first metric that blocks."""
        change = next(
            (verdict.change for verdict in self.gate.metrics if verdict.change and verdict.change.blocking), None
        )
        if change is None:
            return None
        name = change.metric_name
        means = {
            task.task_id: mean
            for task in self.results.task_summaries
            if (mean := compute_non_null_mean(task.rounds.get(name, ()))) is not None
        }
        is_increase = change.delta > 0
        task_ids = sorted(means, key=means.__getitem__, reverse=is_increase)
        entries = [TaskListEntry(task_id, format_metric_value(name, means[task_id]), None) for task_id in task_ids]
        extreme = "highest" if is_increase else "lowest"
        return TaskList(f"Tasks with the {extreme} {get_metric_spec(name).label} per trial", entries)

    @property
    def are_failures_relevant(self) -> bool:
        """False if the run passed or only limits block it: its failed trials are then the usual ones."""
        limit_count = sum(1 for verdict in self.gate.metrics if verdict.change and verdict.change.blocking)
        is_blocked_by_limits_only = not self.gate.blocking_regressions and 0 < limit_count == len(self.gate.reasons)
        return self.gate.status is not GateStatus.PASSED and not is_blocked_by_limits_only

    @property
    def failing_tasks(self) -> TaskList | None:
        """The tasks with failures or low scores in their counted trials, unless a regression table shows the cause."""
        if self.gate.blocking_regressions or not self.are_failures_relevant:
            return None
        listed_ids = {row.task_id for section in self.task_changes.sections for row in section.rows}
        floor_tasks = select_tasks_below_floors(self.gate, self.tasks_by_pass_rate)
        tasks = floor_tasks or self.tasks_by_pass_rate
        entries = [
            TaskListEntry(task.task_id, f"{task.pass_count} of {task.sample_size} passed", task.cause)
            for task in tasks
            if (task.pass_count < task.sample_size or task.low_score_message) and task.task_id not in listed_ids
        ]
        has_low_score = any(task.low_score_message for task in tasks)
        title = "Tasks with the lowest results" if has_low_score else "Tasks with trials that did not pass"
        return TaskList(f"{title}, in slices below their floor" if floor_tasks else title, entries)

    @property
    def relevant_examples(self) -> list[FailureExample]:
        """The example trials that explain the status. An excluded trial does not explain a block."""
        if not self.are_failures_relevant:
            return []
        is_blocked = self.gate.status is GateStatus.BLOCKED
        return [example for example in self.results.examples if not (is_blocked and example.failing.is_excluded)]

    @property
    def run_summary(self) -> str:
        results = self.results
        pass_rate = format_percent(results.overall_pass_rate)
        if pass_counts := self.partial_pass_counts:
            pass_rate += " ({:,} of {:,})".format(*pass_counts)
        text = (
            f"{format_count(results.total_tasks, 'task')}, {format_count(results.total_trials, 'trial')}: "
            f"pass rate {pass_rate}, "
            f"mean score {format_decimal(results.overall_mean_score)}"
        )
        error_counts = {"infrastructure error": results.infra_error_count, "grader error": results.grader_error_count}
        exclusions = [format_count(count, noun) for noun, count in error_counts.items() if count]
        if exclusions:
            text += f" ({' and '.join(exclusions)} excluded)"
        cost = results.metrics.get(COST)
        if cost and cost.total is not None:
            qualifier = "at least " if cost.unknown_count or results.unpriced_models else ""
            text += f", total cost {qualifier}{format_metric_value(COST, cost.total)}"
        return text

    @property
    def partial_pass_counts(self) -> tuple[int, int] | None:
        """The numerator and the denominator of the overall pass rate, unless it covers every trial."""
        sample_size = self.results.overall_sample_size
        if not sample_size or sample_size == self.results.total_trials:
            return None
        return round((self.results.overall_pass_rate or 0) * sample_size), sample_size

    @property
    def adaptive_summary(self) -> str | None:
        """The fraction of the call budget that an adaptive run used. None for other runs."""
        call_count = self.results.total_trials
        call_budget = self.results.call_budget
        if not call_budget:
            return None
        percentage = format_percent(call_count / call_budget)
        text = f"Adaptive: {call_count:,} of {format_count(call_budget, 'agent call')} used ({percentage})."
        if self.results.stopped_early:
            text += " The rates of the suite, graders and slices cover only the rounds that every task ran."
        return text

    @property
    def confirmation_summary(self) -> str | None:
        """The trials that an adaptive run spent beyond its number of runs. None if there were none."""
        run_count = self.results.provenance.adaptive_runs if self.results.provenance else None
        if not run_count:
            return None
        tasks = [task for task in self.results.task_summaries if task.num_trials > run_count]
        if not tasks:
            return None
        tasks.sort(key=lambda task: -task.num_trials)
        trial_count = sum(task.num_trials - run_count for task in tasks)
        return (
            f"Confirmation: {format_count(trial_count, 'trial')} beyond the {format_count(run_count, 'planned run')}, "
            f"for {format_list([task.task_id for task in tasks], max_count=3)}."
        )

    @property
    def run_details(self) -> list[str]:
        """The sentences after `run_summary`: how the run was sampled, what was checked, and what it could detect."""
        details = [
            self.adaptive_summary,
            self.confirmation_summary,
            self.baseline_check_summary and f"Baseline check: {self.baseline_check_summary}",
            self.gate.sensitivity.summary if self.gate.sensitivity else None,
        ]
        return [detail for detail in details if detail]

    @property
    def baseline_check_summary(self) -> str | None:
        gate = self.gate
        if not gate.tasks:
            return None
        optional_skip_counts = {
            "no gradable trials": gate.skipped_no_gradable,
            "no comparable metrics": gate.skipped_no_comparable_metrics,
            "task content changed": gate.skipped_task_content_changed,
        }
        parts = [f"{gate.checked} checked", f"{gate.skipped_no_baseline} skipped (no baseline)"]
        parts += [f"{count} skipped ({reason})" for reason, count in optional_skip_counts.items() if count]
        parts.append(f"{gate.blocking_regressions} blocking regression(s)")
        text = ", ".join(parts)
        if contributing_count := len(self.task_changes.contributing_rows):
            text += f" ({contributing_count} only as part of a wider regression)"
        return text

    @property
    def formatted_metrics(self) -> dict[str, str]:
        """The pass@k and pass^k rates, token counts and latencies, by label."""
        results = self.results
        rates = results.pass_at_k | results.reliability
        metrics = {name: format_percent(rate) for name, rate in rates.items() if rate is not None}
        if results.total_input_tokens or results.total_output_tokens:
            metrics["Tokens in"] = f"{results.total_input_tokens:,}"
            metrics["Tokens out"] = f"{results.total_output_tokens:,}"
        if results.latency:
            metrics["Median latency"] = format_duration(results.latency.p50_ms)
            metrics["95th percentile"] = format_duration(results.latency.p95_ms)
        return metrics

    @cached_property
    def tasks_by_pass_rate(self) -> list[TaskSummary]:
        return sort_by_pass_rate(self.results.task_summaries)

    @cached_property
    def tasks_with_exclusions(self) -> list[TaskSummary]:
        tasks = [task for task in self.results.task_summaries if task.excluded_count]
        return sorted(tasks, key=lambda task: -task.excluded_count)


def describe_changes(gate: GateVerdict) -> list[str]:
    """Return a line for each change of the suite, its metrics and its slices, for a caller without results.

    No line names a task.
    """
    slices = SliceReport(gate)
    rows = [*build_metric_table(gate).rows, *slices.summary_table.rows]
    lines = [row.description for row in rows[:_MAX_DESCRIBED_CHANGES]]
    if (omitted_count := len(rows) - _MAX_DESCRIBED_CHANGES) > 0:
        lines.append(f"and {omitted_count:,} more")
    summaries = (slices.omission_summary, TaskChanges(gate, {}).unconfirmed_summary)
    return lines + [summary for summary in summaries if summary]

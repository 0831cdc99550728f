"""The summary that is printed after a run, and the one-line summary for CI logs."""

from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE
from tracelens.gate.verdict import GateStatus
from tracelens.reporting.change_tables import ChangeTable
from tracelens.reporting.task_changes import RegressionSection
from tracelens.reporting.view_models import ReportViewModel, TaskList, TaskListEntry
from tracelens.results.models import ReportData
from tracelens.support.formatting import escape_control_characters, format_count, truncate_text

_MAX_PRIMARY_ROWS = 10
_MAX_SECONDARY_ROWS = 5
_MAX_METRIC_ROWS = 15
_MAX_LABEL_LENGTH = 80
_MAX_PADDED_COLUMN_WIDTH = 48
_MAX_MESSAGE_LENGTH = 160
_ANSI_COLOR_BY_STATUS = {
    GateStatus.NOT_REQUESTED: 39,  # default
    GateStatus.PASSED: 32,  # green
    GateStatus.BLOCKED: 31,  # red
    GateStatus.UNEVALUABLE: 33,  # yellow
}


def render_summary(results: ReportData, use_color: bool = False, has_displayed_warnings: bool = False) -> str:
    report = ReportViewModel(results, has_displayed_warnings)
    status_label = report.status_label
    if use_color:
        status_label = f"\x1b[1;{_ANSI_COLOR_BY_STATUS[report.gate.status]}m{status_label}\x1b[0m"
    return "\n".join([f"{status_label}: {report.headline}", *list_summary_lines(report)])


def list_summary_lines(report: ReportViewModel) -> list[str]:
    """Return the escaped lines that follow the headline."""
    changes = report.task_changes
    exclusions = [
        TaskListEntry(task.task_id, f"{task.excluded_count} of {task.num_trials}", task.exclusion_message)
        for task in report.tasks_with_exclusions
    ]
    paragraphs = [
        _format_metrics(report),
        _format_slices(report),
        *map(_format_regression_section, changes.sections),
        _format_task_list(report.exceeded_limit_tasks),
        _format_task_list(report.failing_tasks),
        [line for line in (changes.improvement_summary, changes.unconfirmed_summary) if line],
        _format_task_list(TaskList("Excluded trials, which are in no rate", exclusions)),
        [report.run_summary, *report.run_details],
    ]
    lines = [f"  - {reason}" for reason in report.reasons]
    for paragraph in filter(None, paragraphs):
        lines += ["", *paragraph]
    return [escape_control_characters(line) for line in lines]


def render_ci_summary(results: ReportData) -> str:
    fields = [
        f"{results.total_tasks} tasks",
        f"{results.total_trials} trials",
        _format_ci_field("pass_rate", results.overall_pass_rate, ".1%"),
    ]
    metrics = {"mean_score": results.overall_mean_score} | results.pass_at_k
    fields += [_format_ci_field(name, value, ".4f") for name, value in metrics.items()]
    report = ReportViewModel(results)
    if pass_counts := report.partial_pass_counts:
        fields.append("passed={}/{}".format(*pass_counts))
    if results.call_budget:
        fields.append(f"calls={results.total_trials}/{results.call_budget}")
    clauses = [f"TraceLens: {', '.join(fields)}"]
    if report.is_gated:
        clauses.append(f"gate {report.status_label}")
        if report.baseline_check_summary:
            clauses.append(report.baseline_check_summary)
        clauses += report.gate.reasons
    clauses += report.headline_details
    for row in report.metric_table.rows:
        is_compared_score = row.change and row.metric_name in (PASS_RATE, MEAN_SCORE)
        if is_compared_score or row.metric_name == COST or row.limit:
            clauses.append(row.description)
    if slice_names := {change.name for change in report.gate.slices}:
        changed_names = {change.name for change in report.gate.slices if change.is_established}
        clauses.append(
            f"{format_count(len(slice_names), 'slice')} compared, {len(changed_names):,} with a confirmed change"
        )
    return escape_control_characters("; ".join(clauses))


def _format_ci_field(name: str, value: float | None, format_spec: str) -> str:
    return f"{name}=n/a" if value is None else f"{name}={value:{format_spec}}"


def _format_metrics(report: ReportViewModel) -> list[str]:
    lines = _format_change_table(report.metric_table, _MAX_METRIC_ROWS)
    return lines + [f"  Note: {note}." for note in report.metric_notes[:_MAX_METRIC_ROWS]]


def _format_slices(report: ReportViewModel) -> list[str]:
    lines = _format_change_table(report.slices.summary_table, _MAX_PRIMARY_ROWS)
    if omission_summary := report.slices.omission_summary:
        lines.append(omission_summary)
    return lines


def _format_change_table(table: ChangeTable, max_rows: int) -> list[str]:
    if not table.rows:
        return []
    displayed_table = table.select_first_rows(max_rows)
    columns = displayed_table.columns
    text_rows = [[column.heading for column in columns]]
    for row in displayed_table.rows:
        label, *cells = displayed_table.list_cells(row)
        text_rows.append([escape_control_characters(truncate_text(label, _MAX_LABEL_LENGTH)), *cells])
    widths = [max(map(len, cells)) for cells in zip(*text_rows, strict=True)]
    lines = []
    for text_row in text_rows:
        padded_cells = [
            cell.rjust(width) if column.is_numeric else cell.ljust(width)
            for cell, width, column in zip(text_row, widths, columns, strict=True)
        ]
        lines.append("  ".join(padded_cells).rstrip())
    return lines + _format_omission(len(table.rows) - max_rows)


def _format_regression_section(section: RegressionSection) -> list[str]:
    max_rows = _MAX_PRIMARY_ROWS if section.explains_status else _MAX_SECONDARY_ROWS
    displayed_rows = section.rows[:max_rows]
    id_width = min(max(len(row.task_id) for row in displayed_rows), _MAX_PADDED_COLUMN_WIDTH)
    lines = [f"{section.title}:"]
    for row in displayed_rows:
        task_id = truncate_text(row.task_id, _MAX_LABEL_LENGTH)
        change = f"{row.regression.metric_name} {row.baseline_text} -> {row.candidate_text}"
        lines.append(f"  {task_id:{id_width}}  {change} in {row.trial_count_text}  ({row.evidence})")
        if row.failure_message:
            lines.append(f"      {truncate_text(row.failure_message, _MAX_MESSAGE_LENGTH)}")
    return lines + _format_omission(len(section.rows) - max_rows)


def _format_task_list(task_list: TaskList | None) -> list[str]:
    if task_list is None or not task_list.entries:
        return []
    lines = [f"{task_list.title}:"]
    for task_id, value, message in task_list.entries[:_MAX_SECONDARY_ROWS]:
        line = f"  {truncate_text(task_id, _MAX_LABEL_LENGTH)} ({value})"
        lines.append(f"{line}: {truncate_text(message, _MAX_MESSAGE_LENGTH)}" if message else line)
    return lines + _format_omission(len(task_list.entries) - _MAX_SECONDARY_ROWS)


def _format_omission(omitted_count: int) -> list[str]:
    return [f"  and {omitted_count:,} more"] if omitted_count > 0 else []

"""JUnit XML, with a test case for the gate and for each metric, slice and task. A gated one fails only if it blocks."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from tracelens.gate.verdict import GateStatus, TaskOutcome, TaskVerdict
from tracelens.reporting.change_tables import ChangeRow
from tracelens.reporting.task_changes import RegressionRow
from tracelens.reporting.terminal import list_summary_lines
from tracelens.reporting.view_models import ReportViewModel
from tracelens.results.models import ReportData, TaskSummary
from tracelens.results.trial_details import TrialDetails
from tracelens.support.formatting import escape_control_characters, format_count, format_percent


class _JunitResult(NamedTuple):
    """The child element of a test case that did not pass."""

    tag: Literal["failure", "error", "skipped"]
    message: str


class _JunitCase(NamedTuple):
    classname: str
    name: str
    result: _JunitResult | None
    detail_lines: Sequence[str] = ()
    output: str | None = None
    """The text of `system-out`, which a case that passed can have too."""


def render_junit(results: ReportData) -> str:
    cases = _build_cases(ReportViewModel(results))
    tag_counts = Counter(case.result.tag for case in cases if case.result)
    root = ElementTree.Element("testsuites")
    suite_element = ElementTree.SubElement(
        root,
        "testsuite",
        tests=str(len(cases)),
        failures=str(tag_counts["failure"]),
        errors=str(tag_counts["error"]),
        skipped=str(tag_counts["skipped"]),
        name="tracelens",
    )
    for case in cases:
        _append_case_element(suite_element, case)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _build_cases(report: ReportViewModel) -> list[_JunitCase]:
    cases = []
    if report.is_gated:
        summary = f"{report.status_label}: {report.headline}. {report.run_summary}."
        cases.append(_JunitCase("tracelens", "gate", _get_gate_result(report), list_summary_lines(report), summary))
        cases += [_build_change_case("tracelens.metrics", row) for row in report.metric_table.rows]
    cases += [_build_change_case("tracelens.slices", row) for row in report.slices.full_table.rows]
    verdicts = {verdict.task_id: verdict for verdict in report.gate.tasks}
    blocking_rows = {row.task_id: row for row in report.task_changes.established_rows}
    examples = {example.failing.task_id: example.failing for example in report.results.examples}
    for task in report.results.task_summaries:
        if report.is_gated:
            result = _get_gated_task_result(verdicts.get(task.task_id), blocking_rows.get(task.task_id))
        else:
            result = _get_ungated_task_result(task)
        detail_lines = _list_details(task, examples.get(task.task_id)) if result else ()
        cases.append(_JunitCase("tracelens.tasks", task.task_id, result, detail_lines, _describe_task(task)))
    return cases


def _build_change_case(classname: str, row: ChangeRow) -> _JunitCase:
    name = row.label
    if row.metric_label:  # a slice can have several rows
        name += " floor" if row.limit else f" {row.metric_label}"
    result = None
    if row.is_blocking:
        result = _JunitResult("failure", row.description)
    elif row.note and row.change is None:
        result = _JunitResult("skipped", row.note)
    return _JunitCase(classname, name, result, output=row.description)


def _list_details(task: TaskSummary, example: TrialDetails | None) -> list[str]:
    """Return the task's cause, and each diff of its example trial."""
    lines = [task.cause] if task.cause else []
    for outcome in example.outcomes if example else ():
        if outcome.is_failure and outcome.diff:
            lines += ["", f"{outcome.grader_id}:", *outcome.diff]
    return lines


def _describe_task(task: TaskSummary) -> str:
    text = f"{task.pass_count} of {format_count(task.sample_size, 'trial')} passed"
    if task.sample_size and task.cause:
        text += f" ({task.cause})"
    if task.excluded_count:
        text += f"; {task.excluded_count} excluded"
    return f"{text} ({task.exclusion_message})" if task.exclusion_message else text


def _get_gate_result(report: ReportViewModel) -> _JunitResult | None:
    message = "; ".join([report.headline, *report.reasons])
    if report.gate.status is GateStatus.BLOCKED:
        return _JunitResult("failure", message)
    if report.gate.status is GateStatus.UNEVALUABLE:
        return _JunitResult("error", message)
    return None


def _get_gated_task_result(verdict: TaskVerdict | None, blocking_row: RegressionRow | None) -> _JunitResult | None:
    if verdict and verdict.outcome is not TaskOutcome.CHECKED:
        message = verdict.reason or verdict.outcome
        return _JunitResult("skipped" if verdict.outcome is TaskOutcome.NO_BASELINE else "error", message)
    if blocking_row:
        change = f"from {blocking_row.baseline_text} to {blocking_row.candidate_text}"
        verb = "fell" if blocking_row.regression.delta < 0 else "rose"
        return _JunitResult("failure", f"{blocking_row.regression.metric_name} {verb} {change}")
    return None


def _get_ungated_task_result(task: TaskSummary) -> _JunitResult | None:
    if task.pass_rate is None:
        return _JunitResult("error", "no gradable trials")
    if task.pass_rate < 1:
        return _JunitResult("failure", f"pass rate {format_percent(task.pass_rate)}")
    return None


def _append_case_element(suite_element: ElementTree.Element, case: _JunitCase) -> None:
    name = escape_control_characters(case.name)
    case_element = ElementTree.SubElement(suite_element, "testcase", classname=case.classname, name=name)
    if case.result:
        message = escape_control_characters(case.result.message)
        result_element = ElementTree.SubElement(case_element, case.result.tag, message=message)
        if case.detail_lines:
            result_element.text = "\n".join(map(escape_control_characters, case.detail_lines))
    if case.output:
        ElementTree.SubElement(case_element, "system-out").text = escape_control_characters(case.output)

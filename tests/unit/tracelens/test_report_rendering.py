"""Reports of constructed results: their size limits, their number formats and their plots."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from tracelens.baselines.history import HistoryPoint
from tracelens.gate.verdict import GateVerdict, MetricRegression, MetricVerdict, SliceChange, SuiteChange, TaskVerdict
from tracelens.reporting.formats import render_results
from tracelens.reporting.inspection import INVISIBLE_WHITESPACE
from tracelens.reporting.metric_formatting import format_delta, format_relative_change
from tracelens.reporting.plots import Axis, build_history_plots
from tracelens.reporting.terminal import render_summary
from tracelens.results.models import ReportData, TaskSummary

FALL = {"metric_name": "pass_rate", "baseline_mean": 1.0, "current_mean": 0.5, "delta": -0.5, "delta_percent": -50.0}


def build_results(gate):
    summaries = [
        TaskSummary(task_id=task.task_id, num_trials=4, pass_rate=0.5, mean_score=0.5, problem="x" * 300)
        for task in gate.tasks
    ]
    counts = {"total_trials": 4 * len(summaries), "total_tasks": len(summaries)}
    return ReportData(**counts, overall_pass_rate=0.5, overall_mean_score=0.5, task_summaries=summaries, gate=gate)


def build_blocking_task(task_id, scope):
    regression = MetricRegression(**FALL, blocking=True, grounds=scope, established=scope == "task")
    return TaskVerdict(task_id=task_id, outcome="checked", compared_trials=4, blocking=True, regressions=[regression])


def build_history(pass_rates, references):
    start_time = datetime(2027, 1, 1, tzinfo=UTC)
    return [
        HistoryPoint(
            saved_at=start_time + timedelta(days=index),
            task_count=10,
            pass_rate=pass_rate,
            mean_score=pass_rate,
            reference_pass_rate=reference,
        )
        for index, (pass_rate, reference) in enumerate(zip(pass_rates, references, strict=True))
    ]


def test_reports_1000_tasks_and_slices_are_short_and_count_omitted_rows():
    tasks = [build_blocking_task(f"{index}{'t' * 200}", "task" if index < 28 else "slice") for index in range(1000)]
    slices = [
        SliceChange(**FALL, tasks=1, name=f"tag:{index}{'s' * 200}", blocking=index < 600) for index in range(1000)
    ]
    results = build_results(GateVerdict(status="blocked", tasks=tasks, slices=slices, blocking_regressions=1000))

    summary = render_summary(results)
    markdown = render_results(results, "markdown")

    assert summary.startswith("BLOCKED: 28 tasks regressed; 600 slices regressed\n")
    assert len(summary.splitlines()) < 70
    assert len(markdown) < 30_000
    for text in ("nd 590 more", "400 slices with no confirmed change", "nd 967 more"):
        assert text in summary
        assert text in markdown
    assert "The plot shows the first 12 of 1,000 tasks" in render_results(results, "html")


@pytest.mark.parametrize("format_name", ["markdown", "html"])
def test_reports_markup_in_slice_and_metric_names_is_escaped(format_name):
    name = "<img src=x>|a.b"
    change = SuiteChange(**FALL | {"metric_name": name}, tasks=2, blocking=True)
    gate = GateVerdict(
        status="blocked",
        slices=[SliceChange(**FALL, tasks=2, name=f"tag:{name}", blocking=True)],
        metrics=[MetricVerdict(metric_name=name, change=change, reason=name)],
        drift=[change],
        history=[HistoryPoint(saved_at=datetime.now(UTC), task_count=2, pass_rate=1, reason=name, git_commit="<img>")],
    )

    report = render_results(build_results(gate), format_name)

    assert "&lt;img src=x&gt;" in report
    assert "<img" not in report


@pytest.mark.parametrize(
    ("metric_name", "delta", "expected"),
    [
        ("pass_rate", 0.151, "+15.1"),
        ("pass_rate", -0.0001, "0.0"),
        ("mean_score", -0.25, "-0.250"),
        ("cost", -0.5, "-$0.5"),
    ],
)
def test_format_delta_has_sign_unless_it_rounds_to_zero(metric_name, delta, expected):
    assert format_delta(metric_name, delta) == expected


def test_format_relative_change_large_value_has_no_decimals():
    assert [format_relative_change(value) for value in (1552.1, -8.14, -0.01)] == ["+1,552%", "-8.1%", "0.0%"]


@pytest.mark.parametrize("values", [(0, 0), (0.68, 0.95), (0, 1.6e-7), (0.9, 1.0), (-3, 12_345)])
def test_axis_covers_values_with_few_ticks(values):
    axis = Axis.from_values(values)

    positions = [tick.position for tick in axis.list_ticks(str)]
    assert axis.lower <= min(values) + 1e-12
    assert axis.upper >= max(values) - 1e-12
    assert 2 <= len(positions) <= 8
    assert (positions[0], positions[-1]) == (0, 100)


def test_history_plot_reference_level_changes_only_at_its_save():
    history = build_history(pass_rates=[1.0, 0.9, 0.7, 0.6], references=[1.0, 1.0, 0.7, 0.7])

    [plot] = build_history_plots(GateVerdict(history=history, suite=[SuiteChange(**FALL, tasks=10)]))

    assert [(point.x, point.y) for point in plot.save_points] == [(0, 0), (25, 20), (50, 60), (75, 80)]
    assert plot.reference_segments == [(0, 50, 0), (50, 100, 60)]
    assert plot.run_point[:2] == (100, 100)


@pytest.mark.parametrize("save_count", [1, 2, 5, 7, 50])
def test_history_plot_labels_are_a_quarter_of_the_width_apart(save_count):
    [plot] = build_history_plots(GateVerdict(history=build_history([1.0] * save_count, [1.0] * save_count)))

    positions = [label.x for label in plot.save_labels]
    assert positions[0] == 0
    assert all(right - left >= 25 for left, right in pairwise([*positions, 100]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [("Paris ", [" "]), ("a  b\xa0c", ["  ", "\xa0"]), ('    "key": 1', []), ("refund(1)  [differs in amount]", [])],
)
def test_invisible_whitespace_excludes_indentation_and_notes(line, expected):
    assert INVISIBLE_WHITESPACE.findall(line) == expected

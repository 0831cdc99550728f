"""The summary states what the gate established, in every format, on real and on synthetic runs."""

import re

import pytest
from junitparser import JUnitXml

from support.paths import requires_shared_data
from support.recorded_agent import RecordedProject, generate_rows, read_tau2_rows

FORMATS = ("markdown", "html", "junit", "ci")


@pytest.fixture
def project(tmp_path):
    return RecordedProject(tmp_path)


def get_headline(summary):
    return summary.splitlines()[0]


def get_cells(summary, label):
    """Return the cells after `label` in the summary's first table row that starts with it."""
    [cells, *_] = re.findall(rf"^{re.escape(label)}  +(.*)", summary, re.MULTILINE)
    return re.split("  +", cells)


def list_failed_cases(project):
    [suite] = JUnitXml.fromstring(project.render_report("junit").encode())
    return [case.name for case in suite if case.is_failure]


def assert_all_formats_contain(project, *texts):
    for format_name in FORMATS:
        report = project.render_report(format_name)
        for text in texts:
            assert text in report, format_name


@requires_shared_data
def test_summary_tau2_rise_leads_with_rise_and_lists_no_task(project):
    project.create_baseline(read_tau2_rows("telecom", "gpt-4.1"))

    summary = project.run_gate(read_tau2_rows("telecom", "claude-3-7-sonnet"))

    assert get_headline(summary) == (
        "PASSED: no regression confirmed in 114 tasks; the suite's pass rate rose from 34.2% to 49.3%; "
        "cost rose to 5.3 times the baseline"
    )
    assert get_cells(summary, "category:mobile_data_issue")[-1] == "confirmed rise"
    assert "16 fell and 45 rose" in summary
    assert "severe" not in summary + project.render_report("markdown")


@requires_shared_data
def test_summary_tau2_broad_fall_names_suite_and_no_regressed_task(project):
    project.create_baseline(read_tau2_rows("telecom", "claude-3-7-sonnet"))

    summary = project.run_gate(read_tau2_rows("telecom", "gpt-4.1"), expected_exit_code=1)

    assert "the suite's pass rate fell from 49.3% to 34.2%" in get_headline(summary)
    assert not re.search("tasks? regressed", summary)
    assert list_failed_cases(project) == ["gate", "pass rate", "category:mobile_data_issue pass rate"]


@requires_shared_data
def test_summary_tau2_expensive_model_states_cost_ratio(project):
    project.create_baseline(read_tau2_rows("airline", "gpt-4.1"))

    summary = project.run_gate(read_tau2_rows("airline", "claude-3-7-sonnet"), expected_exit_code=None)

    assert "cost rose to 6.5 times the baseline" in get_headline(summary)
    assert get_cells(summary, "cost")[:3] == ["$0.0535", "$0.349", "+552%"]
    assert "total cost $69.83" in summary


def test_reports_rise_at_higher_cost_state_both_with_intervals(project):
    project.create_baseline(generate_rows(seed=1, pass_probability=0.35))

    summary = project.run_gate(generate_rows(seed=2, pass_probability=0.65, cost_usd=0.3))

    assert re.fullmatch(
        r"PASSED: .*pass rate rose from .*; cost rose to \d\.\d times the baseline", get_headline(summary)
    )
    *_, delta, interval, finding = get_cells(summary, "pass rate")
    lower, upper = map(float, interval.split(" to "))
    assert 0 < lower < float(delta.removesuffix(" pts")) < upper
    assert finding == "confirmed rise"
    assert_all_formats_contain(project, interval, get_cells(summary, "cost")[3])
    positions = [summary.index(text) for text in ("\npass rate", "\ncost", "\ncategory:", "\nTask changes")]
    assert positions == sorted(positions)
    assert re.search(r"not confirmed: [1-9]\d* fell and [1-9]\d* rose", summary)
    assert not re.search(r"\bt\d+\b", summary)
    assert not re.search(r"\bt\d+\b", project.render_report("markdown").partition("<details>")[0])


def test_reports_broad_fall_name_suite_and_show_failures(project):
    project.create_baseline(generate_rows(seed=1, pass_probability=0.7))

    summary = project.run_gate(generate_rows(seed=2, pass_probability=0.45), expected_exit_code=1)

    assert re.fullmatch(r"BLOCKED: the suite's pass rate fell from \S+ to \S+", get_headline(summary))
    assert summary.count("the suite's pass rate") == 1
    assert "expected 'resolved', got 'unresolved'" in summary
    assert "Next: tracelens inspect" in summary
    assert "severe" not in summary
    assert list_failed_cases(project) == ["gate", "pass rate"]


def test_reports_exceeded_limit_list_expensive_tasks_instead_of_failures(project):
    project.create_baseline(generate_rows(seed=1, pass_probability=0.7))
    rows = generate_rows(seed=2, pass_probability=0.7, cost_usd=0.08)
    for row in rows:
        if row["task"] == "t7":
            row["cost_usd"] = 0.2

    summary = project.run_gate(rows, "--max-increase", "cost=0.25", expected_exit_code=1)

    assert re.fullmatch(r"BLOCKED: cost rose by \S+, past its limit", get_headline(summary))
    assert get_cells(summary, "cost")[-2:] == ["+25%", "blocks"]
    assert "Tasks with the highest cost per trial:\n  t7 ($0.2)\n" in summary
    assert "unresolved" not in summary + project.render_report("markdown").partition("<details>")[0]
    assert list_failed_cases(project) == ["gate", "cost"]


def test_reports_one_regressed_slice_among_many_count_the_others(project):
    sizes = {"task_count": 80, "category_count": 10}
    project.create_baseline(generate_rows(seed=1, pass_probability=0.8, **sizes))
    rows = generate_rows(seed=2, pass_probability=lambda index: 0.2 if index % 10 == 3 else 0.8, **sizes)

    summary = project.run_gate(rows, expected_exit_code=1)

    assert get_headline(summary).startswith("BLOCKED: category:c3 regressed")
    assert set(re.findall(r"category:c\d", summary)) == {"category:c3"}
    assert "9 slices with no confirmed change" in summary
    assert_all_formats_contain(project, "category:c3")
    assert "10 slices compared, 1 with a confirmed change" in project.render_report("ci")
    for format_name in ("markdown", "html", "junit"):
        assert "category:c4" in project.render_report(format_name)


def test_reports_missed_floor_without_baselines_show_failures_of_that_slice(project):
    project.write_rows(generate_rows(seed=1, pass_probability=lambda index: 0.6 if index % 2 else 0, task_count=10))

    summary = project.run_eval("--slice-floor", "category:c1=0.9", expected_exit_code=1).stdout

    assert get_headline(summary) == "BLOCKED: category:c1 is below its floor"
    assert get_cells(summary, "category:c1")[-2:] == ["min 0.9", "blocks"]
    listed_indexes = re.findall(r"^  t(\d) \(", summary, re.MULTILINE)
    assert {int(index) % 2 for index in listed_indexes} == {1}
    assert re.search(r"Example failures\s+Task t[13579],", project.render_report("markdown"))
    assert list_failed_cases(project) == ["gate", "category:c1 floor"]


def test_reports_unpriced_model_state_why_cost_is_unknown(project):
    rows = generate_rows(seed=1, pass_probability=0.8, cost_usd=None, task_count=4, model="my-fine-tune")
    project.create_baseline(rows)

    summary = project.run_gate(rows)

    assert get_cells(summary, "cost")[0] == "unknown"
    assert "$" not in summary
    for report in (summary, *map(project.render_report, ("markdown", "html", "junit"))):
        assert "the cost of calls to my-fine-tune is unknown" in report


def test_summary_confirmation_trials_are_counted(scripted_project):
    scripts = {f"t{index}": "1" for index in range(300)}
    scripted_project.create_baseline(scripts, run_count=3)

    run = scripted_project.run_gate(scripts | {"t7": "0"}, "--adaptive", "--num-runs", 3, expected_exit_code=1)

    additional_count = scripted_project.read_calls().count("t7") - 3
    assert f"Confirmation: {additional_count} trials beyond the 3 planned runs, for t7." in run.stdout

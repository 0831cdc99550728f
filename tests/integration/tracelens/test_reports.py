"""Terminal, Markdown, JSON and JUnit reports, read by real parsers. The browser's tests are in e2e."""

import json
import re

import pytest
from junitparser import JUnitXml
from markdown_it import MarkdownIt

# Control characters, a bidirectional override, and the commands of GitHub Actions and Azure Pipelines.
UNSAFE_TERMINAL_OUTPUT = re.compile(r"[\x00-\x09\x0b-\x1f\x9b\u202e]|^\s*::|##\[", re.MULTILINE)


def render_report(project, format_name):
    return project.run_tracelens("report", "--results", "results.json", "--format", format_name).stdout


def read_junit_suite(project):
    [suite] = JUnitXml.fromfile(str(project.directory / "junit.xml"))
    return suite


@pytest.fixture
def blocked_project(scripted_project):
    scripted_project.create_baseline({"a": "1"})
    scripted_project.run_gate({"a": "0"}, "--report", "report.md", expected_exit_code=1)
    return scripted_project


def test_report_saved_results_equals_output_of_run(blocked_project):
    assert render_report(blocked_project, "markdown") == blocked_project.read_text("report.md")
    assert json.loads(render_report(blocked_project, "json")) == blocked_project.read_json("results.json")


def test_report_edited_verdict_is_rendered_without_recomputation(blocked_project):
    results = blocked_project.read_json("results.json")
    results["gate"]["reasons"] = ["a stored reason"]
    blocked_project.write("results.json", results)

    for format_name in ("markdown", "html", "ci"):
        report = render_report(blocked_project, format_name)
        assert "BLOCKED" in report
        assert "a stored reason" in report
    assert len(render_report(blocked_project, "ci").splitlines()) == 1


def test_report_results_without_gate_has_no_verdict(blocked_project):
    results = blocked_project.read_json("results.json")
    del results["gate"]
    blocked_project.write("results.json", results)

    assert "hold no verdict" in render_report(blocked_project, "markdown")
    assert "gate" not in json.loads(render_report(blocked_project, "json"))


def test_terminal_output_injected_control_sequences_are_escaped(injection_run, project):
    commands = [
        "inspect trials.json --all --full",
        "baseline list --baselines-file baselines.json",
        "sample --trials trials.json",
        "compare trials.json trials.json --observe",
        *(f"report --results results.json --format {name}" for name in ("markdown", "json", "html", "ci", "junit")),
    ]
    assert not UNSAFE_TERMINAL_OUTPUT.search(injection_run.output)
    for command in commands:
        assert not UNSAFE_TERMINAL_OUTPUT.search(project.run_tracelens(*command.split()).output), command


def test_markdown_report_injected_markup_renders_as_text(injection_run, project):
    html = MarkdownIt("commonmark").enable("table").render(project.read_text("report.md"))
    assert not re.search("<(a|img|script|pre|code|em|h1)[ >]", html)
    assert set(re.findall("<strong>(.*?)</strong>", html)) == {"the agent failed", "blocks"}
    assert "Actual: &lt;/pre&gt;" in html
    assert "@octocat" not in html


def test_junit_report_blocked_gate_fails_gate_and_regressed_tasks(injection_run, project):
    suite = read_junit_suite(project)
    task_cases = [case for case in suite if case.classname == "tracelens.tasks"]
    assert len(task_cases) == 3
    assert [case.name for case in task_cases if case.is_passed] == ["passes"]
    assert [case.name for case in suite if not case.is_passed][:2] == ["gate", "pass rate"]
    assert suite.failures == 4


def test_junit_report_flaky_task_accepted_by_gate_passes(scripted_project):
    scripted_project.create_baseline({"a": "10"})
    scripted_project.run_gate({"a": "10", "new": "1"}, "--junit", "junit.xml")

    suite = read_junit_suite(scripted_project)
    assert suite.failures == 0
    assert suite.errors == 0
    assert suite.skipped == 1

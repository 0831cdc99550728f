"""HTML reports, in a real browser. Fixtures run the commands, because none can run in process beside Playwright."""

import re

import pytest

from support.injection import REPORT_ARGUMENTS
from support.paths import REPOSITORY_ROOT, SHARED_DIRECTORY, requires_shared_data
from support.recorded_agent import RecordedProject, generate_rows


@pytest.fixture
def injection_directory(injection_run, project):
    project.run_tracelens("inspect", "trials.json", "--all", "--html", "trials.html")
    return project.directory


def test_html_reports_injected_markup_is_text_and_filters_apply(injection_directory, open_html_file):
    page = open_html_file(injection_directory / "report.html")
    assert (
        page.locator("h1").inner_text() == "BLOCKED: 2 tasks regressed; the suite's pass rate fell from 100% to 33.3%"
    )
    assert page.locator("script").count() == 1
    assert page.locator("img").count() == 0
    assert "<script>alert(1)</script>" in page.locator("#example-1 .trial.failure").inner_text()
    rows = page.locator("#tasks tr:visible")
    page.get_by_label("Slice").select_option(label="tag:b")
    assert rows.count() == 2
    page.get_by_label("Result").select_option(label="blocks")
    assert rows.all_inner_texts()[0].startswith("raises")

    page = open_html_file(injection_directory / "trials.html")
    page.get_by_label("Who failed").select_option("passed")
    assert page.locator(".trial:visible").count() == 5
    assert page.locator("img").count() == 0


@pytest.fixture
def gsm8k_report_path(project):
    project.copy_from(REPOSITORY_ROOT / "examples/gsm8k")
    eval_set = ("--eval-set", SHARED_DIRECTORY / "data/gsm8k-model-solutions.jsonl")
    project.run_eval(*eval_set, "--no-baseline-check", env={"GSM8K_MODEL": "175b_verification"})
    project.save_baseline()
    project.run_eval(*eval_set, env={"GSM8K_MODEL": "175b_finetuning"}, expected_exit_code=1)
    return project.directory / "results/report.html"


@requires_shared_data
def test_html_report_blocked_gsm8k_run_shows_rates_and_examples(gsm8k_report_path, open_html_file):
    page = open_html_file(gsm8k_report_path)
    assert "the suite's pass rate fell from 56.7% to 37.7%" in page.title()
    assert page.locator(".rate-plot .baseline title").first.text_content() == "56.7%"
    assert page.locator(".rate-plot .candidate title").first.text_content() == "37.7%"
    assert "final_answer\t300\t37.7%" in page.locator("#graders").inner_text()

    page.locator("#tasks a").nth(20).click()
    example = page.locator("details:target")
    assert example.locator(".trial.success").is_visible()
    assert re.search(r"final_answer failed.*- A: .*\+ A: ", example.locator(".trial.failure").inner_text(), re.DOTALL)


@pytest.fixture
def large_project(scripted_project):
    """A blocked run of 10,000 trials, with its HTML report also rendered from results.json as rendered.html."""
    project = scripted_project
    project.create_baseline({f"task-{index}": "1" for index in range(2000)})
    scripts = {f"task-{index}": "0" if index % 2 else "1" for index in range(2000)}
    project.run_gate(scripts, *REPORT_ARGUMENTS, expected_exit_code=1)
    html = project.run_tracelens("report", "--results", "results.json", "--format", "html").stdout
    project.write("rendered.html", html.encode())
    return project


def test_reports_10000_trials_are_bounded_and_paginated(large_project, open_html_file):
    assert len(large_project.read_text("report.md")) < 65_536  # the limit of a GitHub comment
    assert large_project.read_text("rendered.html") == large_project.read_text("report.html")

    page = open_html_file(large_project.directory / "report.html")
    rows = page.locator("#tasks tr:visible")
    assert page.locator("output").inner_text() == "100 of 2000 shown"
    page.get_by_role("button", name="Show more tasks").click()
    assert rows.count() == 500
    page.get_by_label("Search").fill("task-1998")
    assert rows.count() == 1


@pytest.fixture
def history_directory(tmp_path):
    """The report and the inspection of a blocked run with long names, after two saves of the baselines."""
    project = RecordedProject(tmp_path)

    def generate_named_rows(seed, pass_probability):
        return [
            row
            | {"task": row["task"] + "_long" * 30, "category": row["category"] * 60, "name": f"Roaming {row['task']}."}
            for row in generate_rows(seed, pass_probability, task_count=30)
        ]

    project.create_baseline(generate_named_rows(1, 0.95))
    project.create_baseline(generate_named_rows(2, 0.85), "--reason", "a <b>cheaper</b> model")
    project.write("earlier.json", project.read_bytes("trials.json"))
    project.write_rows(generate_named_rows(3, 0.3))
    project.replace_text("agent.py", '"unresolved"', '"unresolved  "')
    project.run_eval("--baseline-check", "--html-report", "report.html", expected_exit_code=1)
    project.run_tracelens("inspect", "trials.json", "--against", "earlier.json", "--html", "trials.html")
    return tmp_path


def test_html_reports_on_phone_fit_and_show_history_names_and_diffs(history_directory, open_html_file):
    page = open_html_file(history_directory / "report.html")
    page.set_viewport_size({"width": 375, "height": 700})

    pass_rate_plot = page.locator("#history svg").first
    assert pass_rate_plot.locator(".baseline circle").count() == 2
    assert pass_rate_plot.locator(".with-reason title").text_content().endswith("a <b>cheaper</b> model")
    assert pass_rate_plot.locator(".candidate title").text_content().endswith("this run")
    page.get_by_text("The saves as a table").press("Enter")
    assert "a <b>cheaper</b> model" in page.locator("#saves").inner_text()
    page.get_by_label("Search tasks").fill("roaming t17.")
    assert page.locator("#tasks tr:visible").count() == 1
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    page = open_html_file(history_directory / "trials.html")
    assert "this run: trials.json" in page.locator(".trial.failure h4").first.inner_text()
    assert "for comparison: earlier.json" in page.locator(".trial.success h4").first.inner_text()
    assert page.locator(".diff ins mark").first.text_content() == "  "
    get_color = "element => getComputedStyle(element).color"
    assert page.locator(".diff del").first.evaluate(get_color) == page.locator("b.success").first.evaluate(get_color)
    assert page.evaluate("document.documentElement.scrollWidth") == 375

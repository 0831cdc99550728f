"""Over seeded random runs, the counts and rates of each format equal a direct count of the saved trials."""

import random
import re
from collections import defaultdict
from xml.etree import ElementTree

import pytest

from tracelens.support.formatting import format_percent

OUTPUT_FLAGS = ("--report", "report.md", "--html-report", "report.html", "--junit", "junit.xml")


def generate_scripts(rng):
    """Return the baseline's and the candidate's scripts. Up to four tasks get failures and errors."""
    task_count = rng.randint(20, 25)  # the Markdown report lists at most 25
    baseline_scripts = {f"t{index}": "1" for index in range(task_count)}
    candidate_scripts = dict(baseline_scripts)
    for task_id in rng.sample(sorted(baseline_scripts), rng.randint(1, 4)):
        candidate_scripts[task_id] = "".join(rng.choices(rng.choice(["1100hxig", "00x1", "11111i", "hh1"]), k=5))
    return baseline_scripts, candidate_scripts


def read_scores_by_task(project):
    """Return each task's scores in run order, with None for an excluded trial. A score of 0.5 or more passes."""
    scores_by_task = defaultdict(list)
    for trial in sorted(project.read_json("trials.json")["trials"], key=lambda trial: trial["run_index"]):
        outcomes = trial["outcomes"]
        if trial["status"] == "infra_error" or any(outcome["grader_error"] for outcome in outcomes):
            scores_by_task[trial["task_id"]].append(None)
        else:
            scores_by_task[trial["task_id"]].append(outcomes[0]["score"] if outcomes else 0.0)
    return scores_by_task


def select_overall_scores(scores_by_task):
    """Return the scores of the rounds that every task ran, or else a task's first score."""
    round_count = min(map(len, scores_by_task.values()))
    overall_scores = []
    for scores in scores_by_task.values():
        overall_scores += drop_excluded(scores[:round_count]) or drop_excluded(scores)[:1]
    return overall_scores


def drop_excluded(scores):
    return [score for score in scores if score is not None]


def count_passes(scores):
    return sum(score >= 0.5 for score in drop_excluded(scores))


def format_mean(scores):
    return f"{sum(scores) / len(scores):.3f}" if scores else "n/a"


@pytest.fixture(params=[(seed, mode) for seed in (0, 1, 4, 5) for mode in ("--no-adaptive", "--adaptive")], ids=str)
def gate_stdout(request, scripted_project):
    seed, mode = request.param
    baseline_scripts, candidate_scripts = generate_scripts(random.Random(seed))
    scripted_project.create_baseline(baseline_scripts, run_count=10)
    scripted_project.write_scripts(candidate_scripts)
    return scripted_project.run_eval("--baseline-check", mode, *OUTPUT_FLAGS, expected_exit_code=None).stdout


def test_reports_random_run_counts_and_rates_equal_saved_trials(scripted_project, gate_stdout):
    project = scripted_project
    scores_by_task = read_scores_by_task(project)
    all_scores = [score for scores in scores_by_task.values() for score in scores]
    trial_count = len(all_scores)
    excluded_count = all_scores.count(None)
    overall_scores = select_overall_scores(scores_by_task)
    pass_count = count_passes(overall_scores)
    markdown = project.read_text("report.md")
    html = " ".join(re.sub(r"<[^>]+>", " ", project.read_text("report.html")).split())
    junit_output = {
        case.get("name"): case.findtext("system-out")
        for case in ElementTree.fromstring(project.read_text("junit.xml")).iter("testcase")
    }
    ci_line = project.run_tracelens("report", "--results", "results.json", "--format", "ci").stdout

    is_partial = len(overall_scores) < trial_count
    pass_rate = format_percent(pass_count / len(overall_scores))
    if is_partial:
        pass_rate += f" ({pass_count} of {len(overall_scores)})"
    for report in (gate_stdout, markdown, html, junit_output["gate"]):
        assert f"{trial_count} trials: pass rate {pass_rate}, mean score {format_mean(overall_scores)}" in report
    assert f"{trial_count} trials, pass_rate={pass_count / len(overall_scores):.1%}" in ci_line
    assert (f"passed={pass_count}/{len(overall_scores)}" in ci_line) == is_partial
    for headline in (gate_stdout.splitlines()[0], markdown.splitlines()[0], html, junit_output["gate"], ci_line):
        assert (f"; {excluded_count} of {trial_count} trials excluded" in headline) == bool(excluded_count)

    headline = project.run_tracelens("inspect", "trials.json").stdout.splitlines()[0]
    assert headline.startswith(f"{trial_count} trials: {count_passes(all_scores)} passed")
    assert sum(map(int, re.findall(r"(\d+) (?:infra|grader) error", headline))) == excluded_count

    summaries = {summary["task_id"]: summary for summary in project.read_json("results.json")["task_summaries"]}
    for task_id, scores in scores_by_task.items():
        counted_scores = drop_excluded(scores)
        count = len(counted_scores)
        passes = count_passes(scores)
        rate = passes / count if count else None
        count_text = f"{count} (+{scores.count(None)} excluded)" if None in scores else str(count)
        summary = summaries[task_id]
        assert (summary["num_trials"], summary["gradable_trials"], summary["pass_rate"]) == (len(scores), count, rate)
        assert f"| {task_id} | {count_text} | {format_percent(rate)} | {format_mean(counted_scores)} |" in markdown
        html_cells = re.escape(f"{format_percent(rate)} {format_mean(counted_scores)} {count_text} ")
        assert re.search(rf" {task_id} [a-z ]+ \S+ {html_cells}", html)
        assert junit_output[task_id].startswith(f"{passes} of {count} trial")
        for printed_counts in re.findall(rf"  {task_id} \((\d+ of \d+) passed", gate_stdout):
            assert printed_counts == f"{passes} of {count}"
        regression_pattern = rf"  {task_id} +(\w+) \S+ -> (\S+) in (?:the first (\d+) of )?(\d+) run"
        for metric_name, printed_value, compared_count, printed_count in re.findall(regression_pattern, gate_stdout):
            compared_scores = counted_scores[: int(compared_count or count)]
            expected_values = {
                "pass_rate": format_percent(count_passes(compared_scores) / len(compared_scores)),
                "mean_score": format_mean(compared_scores),
            }
            assert (printed_value, int(printed_count)) == (expected_values[metric_name], count)

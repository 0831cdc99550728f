"""Formatting of the gateway's eval runs for the terminal. The caller escapes control characters."""

from tracelane.client.api import JsonObject
from tracelane.formatting import describe_drop_status, format_usd, format_utc_time
from tracelens.cli.console import format_command
from tracelens.support.formatting import format_count, format_score, truncate_middle, truncate_text

RUN_HEADINGS = ("Run", "Status", "Cases", "Version", "Score", "Floor", "Started (UTC)")
_MAX_REPORTED_REGRESSIONS = 10

_MAX_DIFF_LINES = 20


def build_run_row(run: JsonObject) -> list[object]:
    threshold = run["threshold"]
    return [
        run["eval_run_id"],
        run["status"],
        f"{run['pass_count']}p/{run['fail_count']}f/{run['error_count']}e",
        f"{run['prompt']}@{run['version_number']}",
        format_score(run["score"], threshold),
        "-" if threshold is None else f"{threshold:g}",
        format_utc_time(run["started_at_ms"]),
    ]


def format_run_report(run: JsonObject, gateway_url: str) -> list[str]:
    """Return the report's lines. `run` must have been fetched with only its failing cases."""
    run_id = run["eval_run_id"]
    lines = [_format_headline(run)]
    lines += [f"  - {reason}" for reason in run["reasons"]]
    if run["comparison"]:
        lines += ["", *_format_comparison(run["comparison"], has_verdict=run["status"] != "errored")]
    if run["results"]["cases"]:
        lines += ["", *_format_failing_cases(run)]
    lines += ["", _format_totals(run), f"Run {run_id}: {gateway_url}/evals/{run_id}"]
    if run["status"] == "passed" and run["threshold"] != 0:
        promote_command = format_command(
            "prompt", "promote", run["prompt"], "--version", run["version_number"], "--eval-run", run_id
        )
        lines.append(f"To release it: {promote_command}")
    return lines


def _format_headline(run: JsonObject) -> str:
    subject = f"{run['verdict'] or 'RUNNING'}: version {run['version_number']} of {run['prompt']}"
    if run["score"] is None:
        return f"{subject} has no score"
    headline = f"{subject} scored {format_score(run['score'], run['threshold'])}"
    if run["threshold"] is not None:
        headline += f", against a floor of {run['threshold']:g}"
    return headline


def _format_comparison(comparison: JsonObject, has_verdict: bool) -> list[str]:
    """List unconfirmed decreases only without a verdict, which they may explain. Older runs have fewer fields."""
    summary = f"Compared {format_count(comparison['compared'], 'case')} with {comparison['label']}"
    if comparison["score"] is not None:
        summary += f", which scored {format_score(comparison['score'])}"
    lines = [f"{summary}.", *(f"  {change}" for change in comparison.get("changes", ()))]
    drops = [drop for drop in comparison["drops"] if drop["blocking"] or not has_verdict]
    for regression in drops[:_MAX_REPORTED_REGRESSIONS]:
        change = f"{regression['metric']} {regression['before']:.2f} -> {regression['after']:.2f}"
        status = describe_drop_status(regression)
        lines.append(f"  {truncate_text(regression['task_id'], 60)}  {change}  ({status})")
    drop_count = comparison.get("blocking_count" if has_verdict else "drop_count", len(drops))
    if drop_count > _MAX_REPORTED_REGRESSIONS:
        lines.append(f"  and {drop_count - _MAX_REPORTED_REGRESSIONS:,} more")
    if comparison["sensitivity"]:
        lines.append(comparison["sensitivity"])
    return lines


def _format_failing_cases(run: JsonObject) -> list[str]:
    cases = run["results"]["cases"]
    lines = [line for case in cases for line in _format_case(case)]
    omitted_count = run["fail_count"] + run["error_count"] - len(cases)
    if omitted_count > 0:
        lines.append(f"and {omitted_count:,} more that failed, or have no score")
    return lines


def _format_case(case: JsonObject) -> list[str]:
    title = f"{case['status']}: {truncate_text(case['name'], 100)}"
    if case["runs"] > 1:
        title += f" ({case['passes']} of {case['runs']} runs passed)"
    lines = [title]
    for assertion in case["assertions"]:
        if not assertion["passed"] and not assertion.get("error"):
            judge_score = f"scored {assertion['judge']['score']:g}. " if "judge" in assertion else ""
            feedback = assertion["feedback"] or "failed"
            summary, *diff_lines = [feedback] if "judge" in assertion else feedback.split("\n")
            lines.append(f"    {assertion['rule']['kind']}: {judge_score}{truncate_text(summary, 200)}")
            lines += [f"      {truncate_text(line, 200)}" for line in diff_lines[:_MAX_DIFF_LINES]]
    if case["error"]:
        lines.append(f"    {truncate_text(case['error'], 300)}")
    if case.get("output"):
        lines.append(f"    output: {truncate_middle(case['output'], 200)}")
    return lines


def _format_totals(run: JsonObject) -> str:
    results = run["results"]
    text = format_count(results["requested_cases"], "case")
    if results["dataset_id"]:
        text += f" of {results['dataset_name']}, snapshot {results['dataset_snapshot_number']}"
    if results["model"]:
        text += f", on {results['model']}"
    text += f": {run['pass_count']:,} passed, {run['fail_count']:,} failed, {run['error_count']:,} errored."
    if run["cost_usd"] is not None:
        text += f" It cost {format_usd(run['cost_usd'])}."
    if results["stopped_early"]:
        text += " It stopped early, and cases that did not run count as errors."
    return text

"""`tracelens compare`"""

import argparse
from pathlib import Path

from tracelens.cli.console import print_escaped
from tracelens.comparison.compare_runs import RunComparison, Verdict, compare_runs
from tracelens.core.metrics import BUILT_IN_METRICS, MetricSpec, get_metric_spec
from tracelens.pipeline.outputs import validate_output_paths, write_record
from tracelens.reporting.metric_formatting import format_p_value
from tracelens.storage.trials_file import open_trials
from tracelens.support.formatting import format_count, format_percent, truncate_text


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("baseline", type=Path, help="the trials file of the reference run")
    add_argument("candidate", type=Path, help="the trials file of the version under test")
    add_argument(
        "--metric", default="pass_rate", help=f"{', '.join(BUILT_IN_METRICS)}, or GRADER.METRIC (default: pass_rate)"
    )
    add_argument(
        "--direction", choices=("higher", "lower"), help="which is better (default: the metric's own, or else higher)"
    )
    add_argument("--grader", metavar="ID", help="compute pass_rate or mean_score from only this grader")
    add_argument(
        "--threshold",
        type=float,
        default=0.03,
        help="the effect threshold; for cost, tokens, latency and calls, a fraction of the baseline (default: 0.03)",
    )
    add_argument("--confidence", type=float, default=0.95, help="the confidence level (default: 0.95)")
    add_argument("--bootstrap", type=int, default=10_000, metavar="N", help="bootstrap resamples (default: 10000)")
    add_argument("--seed", type=int, default=0, help="the random seed for resampling (default: 0)")
    add_argument("--unmatched-tasks", choices=("error", "exclude"), default="error", help="default: error")
    add_argument("--require-provenance", action="store_true", help="reject runs without provenance")
    add_argument("--observe", action="store_true", help="exit with 0 for every verdict")
    add_argument("--top", type=int, default=5, metavar="N", help="maximum changed tasks to list (default: 5)")
    add_argument("--output", type=Path, metavar="PATH", help="write the comparison as JSON")
    parser.set_defaults(execute=compare_saved_runs)


def compare_saved_runs(arguments: argparse.Namespace) -> int:
    validate_output_paths([arguments.output], [arguments.baseline, arguments.candidate])
    comparison = compare_runs(
        open_trials(arguments.baseline),
        open_trials(arguments.candidate),
        metric=arguments.metric,
        direction=arguments.direction,
        grader=arguments.grader,
        threshold=arguments.threshold,
        confidence=arguments.confidence,
        n_bootstrap=arguments.bootstrap,
        seed=arguments.seed,
        unmatched_tasks=arguments.unmatched_tasks,
        require_provenance=arguments.require_provenance,
        observe=arguments.observe,
        baseline_label=str(arguments.baseline),
        candidate_label=str(arguments.candidate),
    )
    if arguments.output:
        write_record(arguments.output, comparison)
    lines = _format_verdict(comparison) + _format_other_metrics(comparison)
    lines += _format_largest_changes(comparison, max(arguments.top, 0))
    if comparison.compatibility.notes:
        lines += ["", *comparison.compatibility.notes]
    print_escaped(*lines)
    return comparison.exit_code


def _format_verdict(comparison: RunComparison) -> list[str]:
    # The stored bounds are positive for an improvement, but are printed in the metric's own direction.
    sign = 1 if comparison.direction == "higher" else -1
    lower_bound, upper_bound = sorted((sign * comparison.ci_lower, sign * comparison.ci_upper))
    spec = get_metric_spec(comparison.metric)
    change = _format_change(spec, comparison.raw_delta, comparison.baseline_mean)
    interval = _format_interval(spec, lower_bound, upper_bound)
    task_count = format_count(comparison.alignment.compared, "task")
    lines = [
        f"{comparison.verdict.upper()}: {comparison.metric} changed by {change} over {task_count}",
        f"  {format_percent(comparison.confidence)} interval {interval}, {format_p_value(comparison.p_value)}, "
        f"threshold {_format_amount(spec, comparison.threshold)}",
    ]
    if comparison.verdict is Verdict.INSUFFICIENT_EVIDENCE:
        lines.append(f"  A verdict on the suite needs at least {comparison.min_tasks} tasks.")
    elif comparison.verdict is Verdict.INCONCLUSIVE and comparison.tasks_for_threshold:
        lines.append(f"  About {comparison.tasks_for_threshold:,} tasks would narrow the interval to the threshold.")
    return lines


def _format_other_metrics(comparison: RunComparison) -> list[str]:
    lines = ["", f"Other metrics, per trial, with {format_percent(comparison.confidence)} intervals:"]
    name_width = max(len(difference.metric) for difference in comparison.other_metrics)
    for difference in comparison.other_metrics:
        spec = get_metric_spec(difference.metric)
        means = f"{_format_amount(spec, difference.baseline)} -> {_format_amount(spec, difference.candidate)}"
        change = _format_change(spec, difference.raw_delta, difference.baseline)
        line = f"  {difference.metric:<{name_width}}  {means}  {change}"
        line += f"  [{_format_interval(spec, difference.ci_lower, difference.ci_upper)}]"
        if difference.task_count < comparison.alignment.compared:
            line += f"  in {format_count(difference.task_count, 'task')}"
        lines.append(line)
    return lines


def _format_amount(spec: MetricSpec, value: float) -> str:
    return spec.format_value(value) if spec.is_resource else f"{value:z.4g}"


def _format_delta(spec: MetricSpec, delta: float) -> str:
    return f"{'-' if delta < 0 else '+'}{_format_amount(spec, abs(delta))}"


def _format_change(spec: MetricSpec, delta: float, baseline_mean: float) -> str:
    change = _format_delta(spec, delta)
    return f"{change} ({delta / baseline_mean:+z.1%})" if spec.is_resource and baseline_mean else change


def _format_interval(spec: MetricSpec, lower_bound: float, upper_bound: float) -> str:
    return f"{_format_delta(spec, lower_bound)} to {_format_delta(spec, upper_bound)}"


def _format_largest_changes(comparison: RunComparison, max_tasks: int) -> list[str]:
    changed_count = len(comparison.tasks_changed)
    tasks = comparison.per_task[: min(max_tasks, changed_count)]
    if not tasks:
        return []
    lines = ["", f"Largest changes ({format_count(changed_count, 'task')} changed):"]
    spec = get_metric_spec(comparison.metric)
    for task in tasks:
        change = f"{_format_amount(spec, task.baseline)} -> {_format_amount(spec, task.candidate)}"
        lines.append(f"  {truncate_text(task.task_id, 80)}  {change}  ({format_p_value(task.p_value)})")
    return lines

"""Wall time of each command and Python entry point, compared with TraceLens 0.7.0, and of the gate's decision alone.

The inputs are 20 and 10,000 trials, with transcripts of 3 KB. A typical run has 500 to 1,000 trials.
"""

import json
import math
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import environments
from command_runner import Command, create_project, run_command
from markdown_table import print_table
from support.simulation import SuiteSpec, build_baselines, generate_scores, run_trials
from tracelens.gate.decision import evaluate_gate

TASK_COUNTS = (4, 2_000)
RUN_COUNT = 5
TIMEOUT_SECONDS = 30
MAX_REPEAT_COUNT = 3
# A command is not repeated once its samples add up to this.
REPEAT_BUDGET_SECONDS = 3

GRADING_FLAGS = "--eval-set tasks.json --graders noop_agent.SumGrader"
OUTPUT_FLAGS = "--output scratch/r.json --save-trials scratch/t.json --report scratch/r.md --html-report scratch/r.html"
RUN_ARGUMENTS = f"run {GRADING_FLAGS} --adapter large_transcripts.Agent --num-runs {RUN_COUNT}"

COMMON_SETUP = (f"{RUN_ARGUMENTS} --output results.json --save-trials trials.json",)
COMMON_COMMANDS = {
    "--help": "--help",
    "init": "init scratch",
    "run, with all four outputs": f"{RUN_ARGUMENTS} {OUTPUT_FLAGS}",
    "report --format markdown": "report --results results.json --format markdown",
    "report --format html": "report --results results.json --format html",
    "inspect": "inspect trials.json --limit 50",
    "inspect --html": "inspect trials.json --html scratch/inspection.html",
    "compare": "compare trials.json trials.json --observe",
    "sample": "sample --trials trials.json --output scratch/sample.json",
    "reconcile, one row per trial": "reconcile --annotations review.json",
}
TRACEWARD_SETUP = (
    *COMMON_SETUP,
    "baseline save --results results.json --baselines-file baselines.json",
    f"{RUN_ARGUMENTS} --shard 1/2 --save-trials 1.json",
    f"{RUN_ARGUMENTS} --shard 2/2 --save-trials 2.json",
)
TRACEWARD_COMMANDS = COMMON_COMMANDS | {
    "run --executor process": f"{RUN_ARGUMENTS} --executor process --max-concurrency 2",
    "run --shard 1/2": f"{RUN_ARGUMENTS} --shard 1/2 --save-trials scratch/t.json",
    "merge, with all four outputs": f"merge 1.json 2.json {OUTPUT_FLAGS}",
    "regrade": f"regrade trials.json {GRADING_FLAGS} --output scratch/r.json",
    "baseline save": "baseline save --results results.json --baselines-file scratch/baselines.json",
    "baseline promote": "baseline promote --results results.json --baselines-file baselines.json",
    "baseline list": "baseline list --baselines-file baselines.json",
}
# These exit with code 1 on a negative result, which is not an error here.
NEGATIVE_RESULT_COMMANDS = ("reconcile", "baseline promote")

DECISION_SCENARIOS = ("unchanged", "broad_drop")
DECISION_SUITES = {
    "100 tasks": SuiteSpec(task_count=100),
    "10,000 tasks": SuiteSpec(task_count=10_000),
    "10,000 tasks, summary baselines, two graders": SuiteSpec(
        task_count=10_000, score_type="two_graders", summary_baselines=True
    ),
    "10,000 tasks, continuous scores, 10% infrastructure errors": SuiteSpec(
        task_count=10_000, score_type="continuous", infra_error_rate=0.1
    ),
}

type SecondsByLabel = dict[str, float]


class Timings(NamedTuple):
    commands: SecondsByLabel
    entry_points: SecondsByLabel


def measure_installation(
    bin_directory: Path, task_count: int, setup_commands: tuple[str, ...], timed_commands: dict[str, str]
) -> Timings:
    program = bin_directory / "tracelens"
    with create_project(task_count) as project_directory:
        for arguments in setup_commands:
            run_command(Command(program, arguments), project_directory)
        write_annotations(project_directory / "review.json", RUN_COUNT * task_count)
        command_seconds = {
            label: measure_command(program, arguments, project_directory) for label, arguments in timed_commands.items()
        }
        entry_point_output = subprocess.check_output(
            [bin_directory / "python", "entry_points.py", str(TIMEOUT_SECONDS)],
            cwd=project_directory,
            env=environments.NO_TELEMETRY_ENV,
        )
    return Timings(command_seconds, json.loads(entry_point_output))


def write_annotations(path: Path, row_count: int) -> None:
    rows = [
        {
            "task_id": f"t{index}",
            "grader_score": index % 10 / 10,
            "human_score": index % 5 / 5,
            "grader_passed": True,
            "human_passed": False,
        }
        for index in range(row_count)
    ]
    path.write_text(json.dumps(rows))


def measure_command(program: Path, arguments: str, project_directory: Path) -> float:
    """Return the median seconds of up to `MAX_REPEAT_COUNT` runs."""
    expected_exit_codes = (0, 1) if arguments.startswith(NEGATIVE_RESULT_COMMANDS) else (0,)
    command = Command(program, arguments, expected_exit_codes)
    samples: list[float] = []
    while len(samples) < MAX_REPEAT_COUNT and sum(samples) < REPEAT_BUDGET_SECONDS:
        samples.append(run_command(command, project_directory, TIMEOUT_SECONDS).seconds)
    return statistics.median(samples)


def measure_decision(spec: SuiteSpec, scenario: str) -> float:
    """Return the seconds that `evaluate_gate` takes on one simulated suite."""
    baseline_scores, candidate_scores = generate_scores(spec, scenario, seed=1)
    baselines = build_baselines(baseline_scores, spec.summary_baselines)
    run_metrics, policy = run_trials(baselines, candidate_scores, adaptive=False)
    start_time = time.perf_counter()
    evaluate_gate(run_metrics, baselines, policy)
    return time.perf_counter() - start_time


def format_duration(seconds: float, unit_seconds: float) -> str:
    """Format `seconds` in units of `unit_seconds`. A timeout is formatted as a lower bound."""
    value = min(seconds, TIMEOUT_SECONDS) / unit_seconds
    text = f"{value:,.0f}" if value >= 30 else f"{value:.2f}"
    return f"over {text}" if math.isinf(seconds) else text


def format_comparison(traceward_seconds: float, peer_seconds: float | None, unit_seconds: float) -> list[str]:
    """Return the cells for Traceward, TraceLens and their ratio. `peer_seconds` is None if TraceLens lacks the call."""
    traceward_cell = format_duration(traceward_seconds, unit_seconds)
    if peer_seconds is None:
        return [traceward_cell, "", ""]
    ratio_cell = f"{traceward_seconds / min(peer_seconds, TIMEOUT_SECONDS):.0%}"
    if math.isinf(peer_seconds):
        ratio_cell = f"under {ratio_cell}"
    return [traceward_cell, format_duration(peer_seconds, unit_seconds), ratio_cell]


def print_comparison(
    title: str, column_pairs: list[tuple[SecondsByLabel, SecondsByLabel]], unit_seconds: float
) -> None:
    """Print `column_pairs`, which has the times of Traceward and of TraceLens for each of `TASK_COUNTS`."""
    header = [title]
    for task_count in TASK_COUNTS:
        header += [f"{RUN_COUNT * task_count:,} trials", "TraceLens", "Ratio"]
    rows = []
    for label in column_pairs[0][0]:
        row = [label]
        for traceward_column, peer_column in column_pairs:
            row += format_comparison(traceward_column[label], peer_column.get(label), unit_seconds)
        rows.append(row)
    print_table(header, rows)


def main() -> None:
    traceward_bin = environments.install_traceward()
    peers_bin = environments.install_peers()
    command_columns = []
    entry_point_columns = []
    for task_count in TASK_COUNTS:
        traceward_timings = measure_installation(traceward_bin, task_count, TRACEWARD_SETUP, TRACEWARD_COMMANDS)
        peer_timings = measure_installation(peers_bin, task_count, COMMON_SETUP, COMMON_COMMANDS)
        command_columns.append((traceward_timings.commands, peer_timings.commands))
        entry_point_columns.append((traceward_timings.entry_points, peer_timings.entry_points))
    print_comparison("Command, seconds", command_columns, unit_seconds=1)
    print_comparison("Python, milliseconds", entry_point_columns, unit_seconds=0.001)

    decision_rows = [
        [label, *(f"{measure_decision(spec, scenario):.2f}" for scenario in DECISION_SCENARIOS)]
        for label, spec in DECISION_SUITES.items()
    ]
    print_table(["Decision, seconds", *DECISION_SCENARIOS], decision_rows)


if __name__ == "__main__":
    main()

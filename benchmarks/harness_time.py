"""Wall time of a complete run with a no-op agent, compared with TraceLens 0.7.0 and pydantic-evals."""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import environments
from command_runner import Command, create_project, run_command
from markdown_table import print_table

RUN_ARGUMENTS = "run --eval-set tasks.json --adapter noop_agent.Agent --graders noop_agent.SumGrader"
OUTPUT_FLAGS = "--output results.json --save-trials trials.json"
GATE_FLAGS = "--baseline-check --baselines-file baselines.json"
SAVE_BASELINES_ARGUMENTS = "baseline save --results results.json --baselines-file baselines.json"
# (task count, run count)
SUITE_SIZES = ((4, 5), (2_000, 5), (10_000, 1))
# The numerator's label, and the labels whose minimum is the denominator.
RATIOS = {
    "Traceward / the faster peer": ("Traceward", ("TraceLens", "pydantic-evals")),
    "Traceward / TraceLens, gated": ("Traceward, gated", ("TraceLens, gated",)),
    "With / without a checkpoint": ("Traceward, checkpoint", ("Traceward",)),
}


def measure_harnesses(
    traceward_bin: Path, peers_bin: Path, task_count: int, run_count: int, repeat_count: int
) -> dict[str, float]:
    """Return the median seconds of each command, by label."""
    traceward = traceward_bin / "tracelens"
    tracelens = peers_bin / "tracelens"
    run = f"{RUN_ARGUMENTS} {OUTPUT_FLAGS} --num-runs {run_count}"
    commands = {
        "Traceward": Command(traceward, run),
        "TraceLens": Command(tracelens, run),
        "pydantic-evals": Command(peers_bin / "python", f"noop_pydantic_evals.py {run_count}"),
        "Traceward, checkpoint": Command(traceward, f"{run} --checkpoint scratch/checkpoint"),
        "Traceward, gated": Command(traceward, f"{run} {GATE_FLAGS}"),
        # TraceLens reports large suites as unevaluable, with exit code 2.
        "TraceLens, gated": Command(tracelens, f"{run} {GATE_FLAGS}", expected_exit_codes=(0, 2)),
    }
    samples_by_label = defaultdict(list)
    with create_project(task_count) as project_directory:
        run_command(commands["Traceward"], project_directory)
        run_command(Command(traceward, SAVE_BASELINES_ARGUMENTS), project_directory)
        # Interleaved, so that a change in the machine's load affects all commands equally.
        for _ in range(repeat_count):
            for label, command in commands.items():
                samples_by_label[label].append(run_command(command, project_directory).seconds)
    return {label: statistics.median(samples) for label, samples in samples_by_label.items()}


def print_results(columns: list[dict[str, float]]) -> None:
    header = ["Seconds", *(f"{task_count:,} tasks x {run_count}" for task_count, run_count in SUITE_SIZES)]
    rows = [[label, *(f"{column[label]:.2f}" for column in columns)] for label in columns[0]]
    for label, (numerator_label, denominator_labels) in RATIOS.items():
        ratios = [column[numerator_label] / min(map(column.get, denominator_labels)) for column in columns]
        rows.append([label, *(f"{ratio:.0%}" for ratio in ratios)])
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeat_count = parser.parse_args().repeats
    traceward_bin = environments.install_traceward()
    peers_bin = environments.install_peers()
    columns = [
        measure_harnesses(traceward_bin, peers_bin, task_count, run_count, repeat_count)
        for task_count, run_count in SUITE_SIZES
    ]
    print_results(columns)


if __name__ == "__main__":
    main()

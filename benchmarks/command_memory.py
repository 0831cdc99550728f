"""Peak memory of each command on 100,000 trials, with short and long transcripts. Requires 7 GB of temporary disk."""

import argparse
from pathlib import Path
from typing import NamedTuple

import environments
from command_runner import Command, ResourceUsage, create_project, run_command
from markdown_table import print_table

RUN_COUNT = 10
ADAPTERS = ("large_transcripts.Agent", "large_transcripts.VerboseAgent")
GRADING_FLAGS = "--eval-set tasks.json --graders noop_agent.SumGrader"
REPORT_FLAGS = "--output results.json --report scratch/r.md --html-report scratch/r.html --junit scratch/r.xml"


class AdapterResult(NamedTuple):
    kilobytes_per_trial: float
    usage_by_label: dict[str, ResourceUsage]


def measure_commands(program: Path, task_count: int, adapter: str) -> AdapterResult:
    run = f"run {GRADING_FLAGS} --adapter {adapter} --num-runs {RUN_COUNT}"
    arguments_by_label = {
        "run, with a checkpoint and every output": (
            f"{run} {REPORT_FLAGS} --save-trials trials.json --checkpoint scratch/checkpoint"
        ),
        "run --shard 1/2": f"{run} --shard 1/2 --save-trials 1.json",
        "run --shard 2/2": f"{run} --shard 2/2 --save-trials 2.json",
        "merge": f"merge 1.json 2.json {REPORT_FLAGS} --save-trials scratch/trials.json",
        "regrade": f"regrade trials.json {GRADING_FLAGS} {REPORT_FLAGS} --save-trials scratch/trials.json",
        "inspect": "inspect trials.json",
        "inspect --html": "inspect trials.json --html scratch/inspection.html",
        "compare": "compare trials.json trials.json --observe",
        "sample": "sample --trials trials.json --output scratch/sample.json",
        "report --format html": "report --results results.json --format html",
    }
    with create_project(task_count) as project_directory:
        usage_by_label = {
            label: run_command(Command(program, arguments), project_directory)
            for label, arguments in arguments_by_label.items()
        }
        trials_file_kilobytes = (project_directory / "trials.json").stat().st_size / 1000
    return AdapterResult(trials_file_kilobytes / (task_count * RUN_COUNT), usage_by_label)


def print_results(trial_count: int, results: list[AdapterResult]) -> None:
    header = [f"{trial_count:,} trials"]
    for unit in ("MB", "Seconds"):
        header += [f"{unit}, {result.kilobytes_per_trial:.0f} KB per trial" for result in results]
    rows = []
    for label in results[0].usage_by_label:
        usages = [result.usage_by_label[label] for result in results]
        memory_cells = [f"{usage.peak_megabytes:,.0f}" for usage in usages]
        time_cells = [f"{usage.seconds:.1f}" for usage in usages]
        rows.append([label, *memory_cells, *time_cells])
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    trial_count = parser.parse_args().trials
    program = environments.install_traceward() / "tracelens"
    results = [measure_commands(program, trial_count // RUN_COUNT, adapter) for adapter in ADAPTERS]
    print_results(trial_count, results)


if __name__ == "__main__":
    main()

"""CPU time and peak memory of a run with a no-op agent, for each kind of per-task assertion."""

import argparse
import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path

from command_runner import Command, create_project, run_command
from markdown_table import print_table

RUN_ARGUMENTS = "run --eval-set tasks.json --adapter tool_agent.Agent --min-score 1"


def build_tool_assertion(index: int) -> dict:
    expected_calls = ["find_order", {"name": "issue_refund", "arguments": {"order_id": f"A{index}"}}]
    return {"type": "tool_calls", "ordered": True, "expected": expected_calls}


# Each builds the assertion of the task at an index. The last four differ in every task.
ASSERTION_BUILDERS: dict[str, Callable[[int], dict] | None] = {
    "No assertions, and `exact_match` in `graders`": None,
    "The same `contains` in every task": lambda index: {"type": "contains", "required": "Refunded"},
    "`contains`": lambda index: {"type": "contains", "any_of": [f"refunded {index}"], "ignore_case": True},
    "`starts_with`, negated": lambda index: {"type": "starts_with", "prefix": f"Sorry {index}", "negate": True},
    "`numeric`": lambda index: {"type": "numeric", "expected": index, "tolerance": 0.5},
    "`tool_calls`, ordered, with arguments": build_tool_assertion,
}


def write_tasks(path: Path, task_count: int, build_assertion: Callable[[int], dict] | None) -> None:
    tasks = []
    for index in range(task_count):
        task = {"task_id": f"refund-{index}", "name": f"Refund {index}", "input_data": {"index": index}}
        if build_assertion:
            task["assertions"] = [build_assertion(index)]
        else:
            task["metadata"] = {"expected": f"Refunded {index}."}
        tasks.append(task)
    path.write_text(json.dumps({"tasks": tasks}))


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_run(task_count: int, build_assertion: Callable[[int], dict] | None) -> str:
    arguments = RUN_ARGUMENTS if build_assertion else f"{RUN_ARGUMENTS} --graders exact_match"
    with create_project(task_count=0) as project_directory:
        write_tasks(project_directory / "tasks.json", task_count, build_assertion)
        start_seconds = get_child_cpu_seconds()
        usage = run_command(Command(Path(sys.executable).parent / "tracelens", arguments), project_directory)
    return f"{get_child_cpu_seconds() - start_seconds:.2f} s, {usage.peak_megabytes:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task-counts", type=int, nargs="+", default=[10, 100_000], metavar="N")
    task_counts = sorted(parser.parse_args().task_counts)
    rows = [[label] for label in ASSERTION_BUILDERS]
    # Ascending, because a child process inherits the peak memory of this one.
    for task_count in task_counts:
        for row, build_assertion in zip(rows, ASSERTION_BUILDERS.values(), strict=True):
            row.append(measure_run(task_count, build_assertion))
    print_table(["Assertion", *(f"{task_count:,} tasks" for task_count in task_counts)], rows)


if __name__ == "__main__":
    main()

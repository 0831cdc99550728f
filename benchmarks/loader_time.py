"""Measures the CPU time and peak memory of loading an eval set in each format. Requires Linux."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from markdown_table import print_table
from support.eval_set_files import SUFFIXES, encode_rows

# A new process for each file, so that the time includes importing the format's parser.
MEASURE_SCRIPT = """
import sys, time
from tracelens import load_eval_set
start_seconds = time.process_time()
task_count = len(load_eval_set(sys.argv[1]))
cpu_seconds = time.process_time() - start_seconds
peak_kib = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(task_count, cpu_seconds, peak_kib)
"""


def build_rows(task_count: int) -> list[dict[str, str]]:
    return [
        {"input": f"Where is order {index}? I placed it last week.", "expected": "shipping", "category": "orders"}
        for index in range(task_count)
    ]


def measure_load(python: str, path: Path, task_count: int) -> str:
    """Return the CPU time and the peak memory as a table cell."""
    result = subprocess.run([python, "-c", MEASURE_SCRIPT, path], capture_output=True, text=True, check=False)
    if result.returncode:
        return "fails"
    loaded_count, cpu_seconds, peak_kib = map(float, result.stdout.split())
    assert loaded_count == task_count
    return f"{cpu_seconds * 1000:,.0f} ms, {peak_kib / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[10, 10_000, 100_000])
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=SUFFIXES)
    parser.add_argument("--python", default=sys.executable, help="the interpreter whose installation to measure")
    arguments = parser.parse_args()
    table_rows = []
    with tempfile.TemporaryDirectory() as directory:
        for suffix in arguments.formats:
            path = Path(directory, f"tasks.{suffix}")
            cells = []
            for task_count in arguments.tasks:
                path.write_bytes(encode_rows(build_rows(task_count), suffix))
                cells.append(measure_load(arguments.python, path, task_count))
            table_rows.append([suffix, *cells])
    print_table(["Format", *(f"{task_count:,} tasks" for task_count in arguments.tasks)], table_rows)


if __name__ == "__main__":
    main()

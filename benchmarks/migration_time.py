"""Wall time of `tlane migrate helicone` on a generated project of 10,000 files, half Python and half TypeScript."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILE_COUNT = 10_000
PACKAGE_COUNT = 199
FUNCTIONS_PER_FILE = 25  # about 100 lines
FUNCTION_TEMPLATES = {
    ".py": 'def total_{0}(items):\n    return sum(item["price"] * {0} for item in items)\n\n\n',
    ".ts": "export function total{0}(items: Item[]) {{\n  return items.reduce((a, b) => a + b.price * {0}, 0);\n}}\n\n",
}
HELICONE_CLIENTS = {
    ".py": 'client = OpenAI(base_url="https://oai.helicone.ai/v1", default_headers={"Helicone-Auth": "Bearer k"})\n',
    ".ts": 'new OpenAI({ baseURL: "https://oai.helicone.ai/v1", defaultHeaders: { "Helicone-Auth": "Bearer k" } });\n',
}


def write_project(project_directory: Path, helicone_file_count: int) -> None:
    for file_index in range(FILE_COUNT):
        suffix = ".py" if file_index % 2 else ".ts"
        source = "".join(FUNCTION_TEMPLATES[suffix].format(index) for index in range(FUNCTIONS_PER_FILE))
        if file_index < helicone_file_count:
            source += HELICONE_CLIENTS[suffix]
        path = project_directory / f"package{file_index % PACKAGE_COUNT}" / f"module{file_index}{suffix}"
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)


def measure_migration(project_directory: Path, expected_output: str, *flags: str) -> float:
    """Return the seconds that the command takes. Exit unless its output contains `expected_output`."""
    command = [sys.executable, "-m", "tracelane", "migrate", "helicone", "--dir", project_directory, *flags]
    start_time = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    elapsed_seconds = time.perf_counter() - start_time
    if expected_output not in output:
        raise SystemExit(f"Expected {expected_output!r} in the output, which ended with: {output[-300:]}")
    return elapsed_seconds


def measure_round(helicone_file_count: int) -> dict[str, float]:
    """Return the seconds of each step of migrating a new project."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_project(directory, helicone_file_count)
        apply_flags = ("--apply", "--yes")
        return {
            "diff": measure_migration(directory, f"{helicone_file_count:,} files would change"),
            "apply": measure_migration(directory, f"Rewrote {helicone_file_count:,} files", *apply_flags),
            "second run": measure_migration(directory, f"Nothing to change, in {FILE_COUNT:,} files", *apply_flags),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--helicone-files", type=int, default=100, help="number of files that use Helicone, at least 2 (default: 100)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = [measure_round(arguments.helicone_files) for _ in range(arguments.rounds)]
    for step in rounds[0]:
        samples = [seconds_by_step[step] for seconds_by_step in rounds]
        print(f"{step}: median {statistics.median(samples):.2f} s, from {min(samples):.2f} to {max(samples):.2f}")


if __name__ == "__main__":
    main()

"""Saves baselines for a flaky agent, and shows that the gate passes the unchanged agent and blocks a regression."""

import os
import subprocess
import sys
from pathlib import Path

# Relative, so that the printed commands are short.
DEMO_DIRECTORY = Path(os.path.relpath(Path(__file__).parent))
CONFIG_FLAGS = ["--config", str(DEMO_DIRECTORY / "tracelens.yaml")]


def run_step(title, arguments, env=None, expected_exit_code=0):
    """Print `title`, and run `tracelens` with `arguments` and the additional environment variables in `env`."""
    print(f"\n=== {title}\n$ tracelens {' '.join(arguments)}", flush=True)
    process = subprocess.run([sys.executable, "-m", "tracelens", *arguments], env=os.environ | (env or {}))
    print(f"(exit code {process.returncode})")
    if process.returncode != expected_exit_code:
        sys.exit(f"Expected exit code {expected_exit_code}, got {process.returncode}.")


def main():
    (DEMO_DIRECTORY / "results/baselines.json").unlink(missing_ok=True)
    run_step(
        "Run the baseline version of the agent",
        ["run", *CONFIG_FLAGS, "--no-baseline-check", "--num-runs", "10"],
        env={"DEMO_SEED": "1"},
    )
    run_step("Save that run as the baselines", ["baseline", "save", *CONFIG_FLAGS])
    run_step("The gate passes the unchanged agent", ["run", *CONFIG_FLAGS], env={"DEMO_SEED": "2"})
    run_step(
        "The gate blocks a change that breaks refunds",
        ["run", *CONFIG_FLAGS],
        env={"DEMO_SEED": "3", "DEMO_BAD_CHANGE": "1"},
        expected_exit_code=1,
    )
    print(f"\nThe report of the blocked run is {DEMO_DIRECTORY / 'results/report.html'}")


if __name__ == "__main__":
    main()

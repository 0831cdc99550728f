"""The entry points of `tracelens`. Exit codes: 0 success, 1 a negative verdict, 2 invalid input or no verdict."""

import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from tracelens.cli.program import Program

_PROGRAM = Program(
    name="tracelens",
    description="Detect regressions in an AI agent before a change is merged.",
    package="tracelens.cli",
    commands={
        "init": "write a starter project and a CI workflow",
        "import": "convert a promptfoo config to a config file and an eval set",
        "run": "run the agent, grade its trials, and evaluate the gate",
        "matrix": "run several models, prompts or adapters on one eval set, and rank them",
        "merge": "merge the shards of a run, and evaluate the gate on all their trials",
        "baseline": "save, list and promote baselines",
        "inspect": "show why trials failed",
        "compare": "estimate the paired difference between two saved runs",
        "regrade": "grade saved trials again, without calling the agent",
        "sample": "sample trials into a worksheet for human grading",
        "reconcile": "measure a grader's agreement with a completed worksheet",
        "report": "render saved results",
    },
    aliases={"reconcile": ["calibrate"]},
)
_THREAD_JOIN_TIMEOUT_SECONDS = 2.0


def main(argv: Sequence[str]) -> int:
    """Run the command in `argv` in this process, and return its exit code."""
    return _PROGRAM.run(argv)


def run_console() -> NoReturn:
    """Run the command in `sys.argv`, and exit. This is the console script."""
    exit_code = _PROGRAM.run_process()
    watchdog = threading.Timer(_THREAD_JOIN_TIMEOUT_SECONDS, _force_exit_if_threads_hang, [exit_code])
    watchdog.daemon = True
    watchdog.start()
    sys.exit(exit_code)


def _force_exit_if_threads_hang(exit_code: int) -> None:
    """Prevent an agent that hangs in a non-daemon thread from blocking the exit of the process, and of the CI job."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        os._exit(exit_code)

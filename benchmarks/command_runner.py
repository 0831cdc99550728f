"""Creates a temporary project, and measures the wall time and peak memory of commands in it."""

import json
import math
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import environments


class Command(NamedTuple):
    program: Path
    arguments: str
    """Separated by spaces, without quoting."""
    expected_exit_codes: tuple[int, ...] = (0,)


class ResourceUsage(NamedTuple):
    seconds: float
    peak_megabytes: float


@contextmanager
def create_project(task_count: int) -> Iterator[Path]:
    """Yield a temporary directory with the modules of workloads/, and a tasks.json of `task_count` additions."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(environments.WORKLOADS_DIRECTORY, directory, dirs_exist_ok=True)
        _write_tasks(Path(directory, "tasks.json"), task_count)
        yield Path(directory)


def _write_tasks(path: Path, task_count: int) -> None:
    tasks = [
        {
            "task_id": f"sum-{index}",
            "name": f"Sum {index}",
            "input_data": {"a": index, "b": 7},
            "metadata": {"expected": index + 7},
        }
        for index in range(task_count)
    ]
    path.write_text(json.dumps({"tasks": tasks}))


def run_command(command: Command, project_directory: Path, timeout_seconds: float = 3600) -> ResourceUsage:
    """Run `command`, and return its resource usage. `seconds` is infinite if it was killed at `timeout_seconds`.

    The command may write to the directory `scratch`, which is deleted afterwards.
    """
    scratch_directory = project_directory / "scratch"
    scratch_directory.mkdir()
    with tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [command.program, *command.arguments.split()],
            cwd=project_directory,
            env=environments.NO_TELEMETRY_ENV,
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
        )
        kill_timer = threading.Timer(timeout_seconds, process.kill)
        kill_timer.start()
        _, wait_status, usage = os.wait4(process.pid, 0)
        elapsed_seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        kill_timer.cancel()
        if elapsed_seconds >= timeout_seconds:
            elapsed_seconds = math.inf
        elif process.returncode not in command.expected_exit_codes:
            stderr_file.seek(0)
            raise SystemExit(
                f"`{command.program} {command.arguments}` exited with code {process.returncode}, "
                f"expected one of {command.expected_exit_codes}:\n{stderr_file.read()}"
            )
    shutil.rmtree(scratch_directory)
    return ResourceUsage(elapsed_seconds, usage.ru_maxrss / 1000)

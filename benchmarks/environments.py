"""Virtual environments for Traceward and its peers, installed as a user would, with bytecode compiled.

Importing this module also adds tests/ to `sys.path`, so that a benchmark can import from `support`.
"""

import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_ROOT = BENCHMARKS_DIRECTORY.parent
WORKLOADS_DIRECTORY = BENCHMARKS_DIRECTORY / "workloads"
INSTALL_DIRECTORY = BENCHMARKS_DIRECTORY / ".peers"
NO_TELEMETRY_ENV = os.environ | {"LOGFIRE_SEND_TO_LOGFIRE": "false", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}

sys.path.append(str(REPOSITORY_ROOT / "tests"))


def install_traceward(environment_name: str = "traceward", extras: tuple[str, ...] = ()) -> Path:
    """Install this checkout with its locked dependencies, and return the environment's `bin` directory."""
    requirement = f"{REPOSITORY_ROOT}[{','.join(extras)}]" if extras else REPOSITORY_ROOT
    constraints_path = REPOSITORY_ROOT / "requirements.txt"
    return install_packages(environment_name, "--reinstall-package", "traceward", requirement, "-c", constraints_path)


def install_peers() -> Path:
    """Install peers.txt in a separate environment, because TraceLens has the same import name as Traceward."""
    return install_packages("peers", "-r", BENCHMARKS_DIRECTORY / "peers.txt")


def install_packages(environment_name: str, *pip_arguments: str | Path) -> Path:
    """Create the environment if necessary, run `uv pip install` in it, and return its `bin` directory."""
    directory = INSTALL_DIRECTORY / environment_name
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, directory], check=True)
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", directory, *pip_arguments], check=True)
    return directory / "bin"

"""The entry points of `tlane`. Exit codes: 0 success, 1 a rejected request or no gateway, 2 invalid input."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from tracelens.cli.program import Program

COMMANDS = {
    "serve": "start the gateway",
    "move-store": "move the gateway's store from SQLite to PostgreSQL",
    "key": "create, list and revoke API keys",
    "traces": "list recent traces",
    "trace": "show a trace's spans",
    "usage": "show calls, costs, rejections and failed attempts, by model and by key",
    "replay": "show a trace step by step, without running anything again",
    "prompt": "version prompts, promote them and roll them back",
    "dataset": "collect cases from files and traces, and freeze them as snapshots",
    "eval": "test a prompt version, as a gate for CI and for promotion",
    "audit": "export the signed ledger, and print its public key",
    "verify": "verify an exported ledger, offline",
    "export": "write a documentation pack",
    "init": "set up tracing in the current project",
    "import-litellm": "convert a LiteLLM config to a gateway config",
    "migrate": "migrate a project from Helicone to the gateway",
}
_PROGRAM = Program(
    name="tlane",
    description="Record your agents' model calls, and release prompts through a gate.",
    package="tracelane.cli",
    commands=COMMANDS,
)


def main(argv: Sequence[str]) -> int:
    """Run the command in `argv` in this process, and return its exit code."""
    return _PROGRAM.run(argv)


def run_console() -> NoReturn:
    """Run the command in `sys.argv`, and exit. This is the console script."""
    sys.exit(_PROGRAM.run_process())

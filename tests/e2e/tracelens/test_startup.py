"""Behavior that depends on a new interpreter, or on its terminal."""

import os
import pty
import subprocess
import sys

from support.commands import build_command, run_subprocess
from support.isolation import merge_environment

SLOW_AGENT = """
    import time

    def run_agent(input_data):
        time.sleep(1.5)
        return 1
"""


def test_import_tracelens_loads_neither_pydantic_nor_numpy():
    code = "import sys, tracelens; print({'pydantic', 'numpy'} & set(sys.modules))"
    assert run_subprocess([sys.executable, "-c", code]).stdout == "set()\n"


def test_progress_on_terminal_draws_bar(scripted_project):
    scripted_project.write_scripts({"a": "1", "b": "10"})
    scripted_project.write("slow.py", SLOW_AGENT)
    command = build_command("tracelens", "run", "--config", "tracelens.yaml", "--adapter", "slow.run_agent")
    env = merge_environment({"TERM": "xterm"})
    master_fd, slave_fd = pty.openpty()
    try:
        subprocess.run(command, cwd=scripted_project.directory, stderr=slave_fd, env=env, check=True)
        assert b"/10" in os.read(master_fd, 100_000)
    finally:
        os.close(master_fd)
        os.close(slave_fd)

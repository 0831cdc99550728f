"""Assertions on real conversations agree with the reward of tau2-bench."""

import subprocess
import sys

from support.paths import REPOSITORY_ROOT, SHARED_DIRECTORY, requires_shared_data


@requires_shared_data
def test_tau2_agreement_equals_the_documented_table():
    command = [sys.executable, REPOSITORY_ROOT / "benchmarks/tau2_agreement.py", SHARED_DIRECTORY / "data/tau2"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = table.strip().splitlines()[2:]
    documentation = (REPOSITORY_ROOT / "docs/graders.md").read_text("utf-8")
    assert len(rows) == 3
    assert [row for row in rows if row not in documentation] == []

import sys

import pytest

from support.commands import run_subprocess
from support.paths import REPOSITORY_ROOT


@pytest.mark.database("sqlite", reason="the example starts its own gateway, in a temporary directory")
def test_release_example_prints_the_steps_from_traffic_to_verified_ledger():
    output = run_subprocess([sys.executable, REPOSITORY_ROOT / "examples/release/release.py"]).stdout
    expected_steps = ["to: general", "FAIL: version 2", "My backup", "BLOCKED", "to: billing", "tlane verify: PASS"]
    offsets = [output.index(step) for step in expected_steps]
    assert offsets == sorted(offsets)

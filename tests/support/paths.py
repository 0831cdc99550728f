"""Locations of the repository, the test fixtures and the optional shared data."""

from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
FIXTURES_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures"
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"

requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason=f"requires the shared data directory {SHARED_DIRECTORY}"
)

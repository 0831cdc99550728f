"""The git commit of the code that a run evaluates."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_DIRTY_SUFFIX = "-dirty"
_SHORT_HASH_LENGTH = 7
_TIMEOUT_SECONDS = 5
_STATUS_ARGUMENTS = ("status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no")
_COMMIT_HEADER = "# branch.oid "
# For a CI container that lacks git, or whose user does not own the checkout.
_CI_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA")


@contextmanager
def start_commit_lookup() -> Iterator[Callable[[], str | None]]:
    """Start git in the background, and yield a function that waits for the working directory's commit.

    The commit has the suffix `-dirty` if a tracked file differs from it, and is None if it is unknown.
    """
    process = _start_git_status()
    if process is None:
        yield _get_ci_commit
        return
    with process:
        try:
            yield lambda: _wait_for_commit(process) or _get_ci_commit()
        finally:
            process.kill()


def format_commit(commit: str) -> str:
    """Abbreviate the hash of `commit`, and retain its suffix `-dirty`."""
    suffix = _DIRTY_SUFFIX if commit.endswith(_DIRTY_SUFFIX) else ""
    return commit.removesuffix(_DIRTY_SUFFIX)[:_SHORT_HASH_LENGTH] + suffix


def _start_git_status() -> subprocess.Popen[bytes] | None:
    try:
        directory = Path.cwd()
        if not any((parent / ".git").exists() for parent in (directory, *directory.parents)):
            return None
        # An optional lock on the index would make the user's concurrent git commands fail.
        command = ["git", "--no-optional-locks", *_STATUS_ARGUMENTS]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError:
        return None


def _wait_for_commit(process: subprocess.Popen[bytes]) -> str | None:
    try:
        output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    lines = output.decode(errors="replace").splitlines()
    commit = next((line.removeprefix(_COMMIT_HEADER) for line in lines if line.startswith(_COMMIT_HEADER)), None)
    if commit in (None, "(initial)"):
        return None
    is_dirty = any(not line.startswith("#") for line in lines)
    return f"{commit}{_DIRTY_SUFFIX}" if is_dirty else commit


def _get_ci_commit() -> str | None:
    return next((commit for name in _CI_COMMIT_VARIABLES if (commit := os.environ.get(name))), None)

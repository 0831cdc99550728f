"""Queries git about a file. Each query returns False if git is not installed, or outside a repository."""

import shutil
import subprocess


def is_tracked(filename: str) -> bool:
    return _run_git("ls-files", "--error-unmatch", filename)


def is_ignored(filename: str) -> bool:
    return _run_git("check-ignore", filename)


def _run_git(*arguments: str) -> bool:
    """Return whether git exits with code 0."""
    if not shutil.which("git"):
        return False
    return subprocess.run(["git", *arguments], capture_output=True).returncode == 0

"""Waits for a condition that another thread or process makes true."""

import time
from pathlib import Path

POLL_INTERVAL_SECONDS = 0.02


def wait_until(predicate, timeout_seconds=60):
    """Call `predicate` until it returns a true value, and return that value. Fail after `timeout_seconds`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return value


def get_process_state(pid):
    """Return the state code from /proc ("R" running, "S" sleeping, "Z" zombie), or None if `pid` does not exist."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2]
    except OSError:
        return None


def is_process_running(pid):
    return get_process_state(pid) not in (None, "Z")

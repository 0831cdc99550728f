"""Progress display. It runs in its own thread, so it adds no time to a trial and updates while the loop is blocked."""

import sys
import threading
from typing import Self

from tracelens.cli.console import print_notice

_START_DELAY_SECONDS = 1.0
_REDRAW_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 10.0


class ProgressDisplay:
    """A context manager that shows a progress bar on a terminal, and periodic lines in a log.

    If `is_enabled` is None, it shows progress only on a terminal, and only after a short delay.
    """

    def __init__(self, is_enabled: bool | None, total_count: int) -> None:
        self._is_enabled = is_enabled
        self._total_count = total_count
        self._completed_count = 0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._draw_bar if sys.stderr.isatty() else self._log_lines, daemon=True)

    def __enter__(self) -> Self:
        if self._is_enabled or (self._is_enabled is None and sys.stderr.isatty()):
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        if self._thread.ident:
            self._thread.join()

    def update(self, completed_count: int, _total_count: int | None = None) -> None:
        """Set the number of completed trials. It has the signature of a job's progress callback."""
        self._completed_count = completed_count

    def _log_lines(self) -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = self._stop_event.wait(_LOG_INTERVAL_SECONDS)
            print_notice(f"progress: {self._completed_count}/{self._total_count} trials")

    def _draw_bar(self) -> None:
        if self._is_enabled is None and self._stop_event.wait(_START_DELAY_SECONDS):
            return
        from rich import progress
        from rich.console import Console

        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), "trials", progress.TimeRemainingColumn())
        with progress.Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            bar_id = bar.add_task("", total=self._total_count, completed=self._completed_count)
            while not self._stop_event.wait(_REDRAW_INTERVAL_SECONDS):
                bar.update(bar_id, completed=self._completed_count)

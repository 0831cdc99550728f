"""Runs each attempt in a worker process, which can be killed when the agent hangs.

This is the parent's side. `process_worker.py` has the child's side, and describes the messages between them.
"""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from datetime import datetime

from tracelens.core.record import get_current_time
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import TrialStatus
from tracelens.execution.executors.base import Attempt, format_timeout_message
from tracelens.execution.executors.process_worker import kill_process_group, run_worker
from tracelens.execution.executors.worker_pool import WorkerPool, WorkerResult
from tracelens.support.errors import InputError
from tracelens.support.threads import run_in_thread
from tracelens.support.timeouts import CANCEL_GRACE_SECONDS

_SIGKILL_EXIT_CODE = -9  # Windows has no `signal.SIGKILL`
_MAX_POLL_SECONDS = 1e6
_INTERRUPT_TIMEOUT_SECONDS = 2 * CANCEL_GRACE_SECONDS


class ProcessExecutor(WorkerPool):
    def __init__(self, serialized_spec: bytes) -> None:
        super().__init__(lambda: _ProcessWorker(serialized_spec))


class _ProcessWorker:
    def __init__(self, serialized_spec: bytes) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=run_worker, args=(child_connection, serialized_spec))
        self._process.start()
        child_connection.close()
        self._is_ready = False
        self._partial_transcript: Transcript | None = None
        """The earlier turns of the current conversation, which would otherwise be lost with the process."""
        self.is_reusable = True

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        return await run_in_thread(self._run_attempt_blocking, task, timeout_seconds)

    async def stop(self) -> None:
        await run_in_thread(self._stop_blocking)

    def kill(self) -> None:
        self.is_reusable = False
        if self._process.pid:
            kill_process_group(self._process.pid)
        self._process.kill()

    def _run_attempt_blocking(self, task: Task, timeout_seconds: float) -> Attempt:
        self._wait_until_ready()
        started_at = get_current_time()
        self._partial_transcript = None
        try:
            self._connection.send((task, timeout_seconds))
            result = self._receive_result()
        except EOFError, OSError:
            return self._classify_worker_exit(started_at)
        if result is None:
            self.kill()
            return self._build_failed_attempt(started_at, TrialStatus.TIMEOUT, format_timeout_message(timeout_seconds))
        # After a timeout, the agent's threads or subprocesses may still be running.
        if result.attempt.has_timed_out or result.attempt.status is TrialStatus.TIMEOUT:
            self.kill()
        return result.attempt

    def _wait_until_ready(self) -> None:
        if self._is_ready:
            return
        try:
            error_message = self._connection.recv()
        except EOFError, OSError:
            error_message = 'it exited. In a script, start the run under `if __name__ == "__main__":`'
        if error_message:
            raise InputError(f"A worker process could not build the adapter: {error_message}.")
        self._is_ready = True

    def _receive_result(self) -> WorkerResult | None:
        """Return the attempt's result, or None if the worker is unresponsive after its timeout."""
        while True:
            message: WorkerResult | float | None = self._connection.recv()
            if isinstance(message, WorkerResult):
                message.register_secrets()
                if message.attempt.status is not TrialStatus.RUNNING:
                    return message
                self._partial_transcript = message.attempt.transcript
            elif message is not None and not self._wait_for_message(remaining_seconds=message):
                return None

    def _wait_for_message(self, remaining_seconds: float) -> bool:
        """Return whether a message arrives within `remaining_seconds`, or shortly after the worker is interrupted."""
        if self._connection.poll(min(remaining_seconds, _MAX_POLL_SECONDS)):
            return True
        if self._process.pid and sys.platform != "win32":
            os.kill(self._process.pid, signal.SIGUSR1)
        return self._connection.poll(_INTERRUPT_TIMEOUT_SECONDS)

    def _classify_worker_exit(self, started_at: datetime) -> Attempt:
        """Return an infrastructure error if the process received SIGKILL, and otherwise a failure of the agent."""
        self._process.join(CANCEL_GRACE_SECONDS)
        exit_code = self._process.exitcode
        self.kill()
        if exit_code == _SIGKILL_EXIT_CODE:
            message = "The worker process was killed from outside, perhaps for lack of memory"
            return self._build_failed_attempt(started_at, TrialStatus.INFRA_ERROR, message)
        message = f"The agent ended its process with exit code {exit_code}"
        return self._build_failed_attempt(started_at, TrialStatus.FAILED, message)

    def _build_failed_attempt(self, started_at: datetime, status: TrialStatus, error_message: str) -> Attempt:
        return Attempt(started_at, status, self._partial_transcript, error_message=error_message)

    def _stop_blocking(self) -> None:
        with suppress(OSError):
            self._connection.send(None)
            self._process.join(CANCEL_GRACE_SECONDS)
        self.kill()

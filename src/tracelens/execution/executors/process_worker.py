"""The entry point of a worker process: it builds the adapter, and then runs one attempt at a time.

The parent sends `(task, timeout_seconds)` for each attempt, and None to stop the worker. The worker sends:

- at start-up, None if it is ready, or else an error message;
- before each turn of a conversation, a `WorkerResult` whose status is `RUNNING`, with the turns so far;
- for each call of the agent, the seconds until its timeout, and then None when it returns;
- at the end of an attempt, a `WorkerResult`.

If those seconds pass without a message, the parent sends SIGUSR1, and kills the worker if it still sends nothing.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from tracelens.core.record import get_current_time
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import TrialStatus
from tracelens.execution.conversation import Conversation
from tracelens.execution.executors.base import Attempt
from tracelens.execution.executors.local import LocalExecutor
from tracelens.execution.executors.worker_pool import WorkerResult, WorkerSpec
from tracelens.support.errors import format_exception
from tracelens.support.redaction import get_registered_secrets, register_environment_secrets
from tracelens.support.timeouts import Stopwatch, track_spawned_tasks


class _TimeoutInterrupt(BaseException):
    """Not an `Exception`, so that the agent's `except Exception` does not catch it."""


class _InterruptibleExecutor(LocalExecutor):
    """Interrupts blocking code at the timeout, so that the partial transcript is saved and `teardown` runs."""

    def __init__(self, spec: WorkerSpec, connection: Connection) -> None:
        super().__init__(spec.build_adapter(), spec.infra_exception_types, spec.simulator_settings)
        self._connection = connection
        self._stopwatch: Stopwatch | None = None
        if sys.platform != "win32":
            signal.signal(signal.SIGUSR1, self._handle_timeout_signal)

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        with track_spawned_tasks():
            return await super().run_attempt(task, timeout_seconds)

    async def _run_turn(self, conversation: Conversation, timeout_seconds: float, task: Task) -> Attempt:
        partial_attempt = Attempt(get_current_time(), TrialStatus.RUNNING, conversation.build_partial_transcript())
        self._connection.send_bytes(_serialize_result(partial_attempt))
        return await super()._run_turn(conversation, timeout_seconds, task)

    async def _call_adapter(self, task: Task, timeout_seconds: float) -> Any:
        self._connection.send(timeout_seconds)
        self._stopwatch = Stopwatch.get_current()
        try:
            return await super()._call_adapter(task, timeout_seconds)
        finally:
            self._stopwatch = None
            self._connection.send(None)

    def _handle_timeout_signal(self, *_: object) -> None:
        if self._stopwatch is None:
            return
        remaining_seconds = self._stopwatch.remaining_seconds
        if remaining_seconds > 0:  # the timeout was paused during a retry backoff
            self._connection.send(remaining_seconds)
        elif asyncio.current_task():  # otherwise the loop is idle, and the stopwatch cancels the agent
            raise _TimeoutInterrupt


def run_worker(connection: Connection, serialized_spec: bytes) -> None:
    if sys.platform != "win32":
        os.setsid()  # a new process group, so that one signal also kills the agent's subprocesses
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        spec: WorkerSpec = pickle.loads(serialized_spec)
        executor = _InterruptibleExecutor(spec, connection)
    except BaseException as error:
        connection.send(format_exception(error))
        return
    connection.send(None)
    with asyncio.Runner() as runner, suppress(EOFError):
        while request := connection.recv():
            task, timeout_seconds = request
            attempt = runner.get_loop().run_until_complete(executor.run_attempt(task, timeout_seconds))
            connection.send_bytes(_serialize_result(attempt))
        runner.run(executor.close())


def kill_process_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _serialize_result(attempt: Attempt) -> bytes:
    """Pickle `attempt`. A transcript that does not survive a round trip is first converted to JSON values."""
    register_environment_secrets()
    secrets = get_registered_secrets()
    try:
        payload = pickle.dumps(WorkerResult(attempt, secrets))
        pickle.loads(payload)
    except Exception:
        transcript = Transcript.from_dict(attempt.transcript.to_dict()) if attempt.transcript else None
        payload = pickle.dumps(WorkerResult(replace(attempt, transcript=transcript), secrets))
    return payload


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        kill_process_group(os.getpid())

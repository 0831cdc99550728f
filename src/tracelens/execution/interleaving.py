"""Alternates the trials of several runs, so that a slow period or an outage affects them all equally."""

import asyncio
from collections import deque
from typing import Any

from tracelens.core.task import Task
from tracelens.execution.executors.base import Attempt, Executor


class Interleaver:
    """Starts one trial of each run in rotation, with at most `max_concurrency` running in total."""

    def __init__(self, max_concurrency: int) -> None:
        self._free_slot_count = max_concurrency
        self._rotation: deque[InterleavedExecutor] = deque()

    def add_run(self, executor: Executor) -> Executor:
        """Return `executor` as a member of the rotation, which it leaves when it is closed."""
        member = InterleavedExecutor(executor, self)
        self._rotation.append(member)
        return member

    def remove_run(self, member: InterleavedExecutor) -> None:
        self._rotation.remove(member)
        self.start_trials()

    def release_slot(self) -> None:
        self._free_slot_count += 1
        self.start_trials()

    def start_trials(self) -> None:
        """Grant the free slots. A run that has no trial ready delays the others, so that none gets ahead."""
        while self._free_slot_count and self._rotation and self._rotation[0].slot_requests:
            request = self._rotation[0].slot_requests.popleft()
            if not request.cancelled():
                request.set_result(None)
                self._free_slot_count -= 1
                self._rotation.rotate(-1)


class InterleavedExecutor:
    def __init__(self, executor: Executor, interleaver: Interleaver) -> None:
        self.slot_requests: deque[asyncio.Future[None]] = deque()
        self._slot_requests_by_trial: dict[asyncio.Task[Any], asyncio.Future[None]] = {}
        self._executor = executor
        self._interleaver = interleaver

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        """Wait for a slot, which the calling trial keeps through its retries and its graders."""
        running_trial = asyncio.current_task()
        if running_trial and running_trial not in self._slot_requests_by_trial:
            request = asyncio.get_running_loop().create_future()
            self._slot_requests_by_trial[running_trial] = request
            running_trial.add_done_callback(self._release_slot)
            self.slot_requests.append(request)
            # Deferred, so that every run has joined the rotation before the first trial starts.
            request.get_loop().call_soon(self._interleaver.start_trials)
            await request
        return await self._executor.run_attempt(task, timeout_seconds)

    def _release_slot(self, finished_trial: asyncio.Task[Any]) -> None:
        if not self._slot_requests_by_trial.pop(finished_trial).cancelled():
            self._interleaver.release_slot()

    async def close(self) -> None:
        self._interleaver.remove_run(self)
        await self._executor.close()

"""Runs each attempt on a Ray cluster, with one actor for each concurrent trial.

`RayExecutor` and `_RayWorker` run in the driver. `WorkerActor` runs on a cluster node.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError

from tracelens.core.record import get_current_time
from tracelens.core.task import Task
from tracelens.core.trial import TrialStatus
from tracelens.execution.config import RunnerConfig
from tracelens.execution.executors.base import Attempt
from tracelens.execution.executors.process_pool import ProcessExecutor
from tracelens.execution.executors.ray_cluster import (
    HeadLostError,
    connect_to_cluster,
    get_forwarded_environment,
    get_import_paths,
    wait_for_head_loss,
)
from tracelens.execution.executors.worker_pool import WorkerPool, WorkerResult, WorkerSpec
from tracelens.storage.source_hashes import hash_modules, list_project_modules
from tracelens.support import version
from tracelens.support.errors import InputError
from tracelens.support.formatting import truncate_text
from tracelens.support.redaction import get_registered_secrets, redact_text, register_environment_secrets
from tracelens.support.threads import run_in_thread
from tracelens.support.timeouts import Coro

_MAX_START_ATTEMPTS = 3
_START_TIMEOUT_SECONDS = 600
_MAX_ERROR_LENGTH = 300
# Agents are I/O-bound. A nonzero fraction still keeps actors off nodes that offer no CPU, as head nodes often do.
_ACTOR_OPTIONS: dict[str, Any] = {"num_cpus": 0.01, "scheduling_strategy": "SPREAD"}


class RayExecutor(WorkerPool):
    def __init__(self, spec: WorkerSpec, agent_module: str, config: RunnerConfig) -> None:
        # Workers verify these hashes, because a stale copy of the agent on a node would otherwise be evaluated.
        module_hashes = hash_modules([*list_project_modules(), agent_module, version.__name__])
        serialized_spec = replace(spec, module_hashes=module_hashes).serialize(cloudpickle.dumps)
        initialize_arguments = (serialized_spec, get_import_paths(config), get_forwarded_environment(config))
        self._owns_connection = connect_to_cluster(config)
        actor_class = ray.remote(**_ACTOR_OPTIONS)(WorkerActor)
        super().__init__(lambda: _RayWorker(actor_class.remote, initialize_arguments))
        self._head_address: str = ray.get_runtime_context().gcs_address
        self._head_error: HeadLostError | None = None
        self._head_monitor = asyncio.create_task(self._disconnect_on_head_loss())
        self._pending_calls: set[asyncio.Task[Any]] = set()

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        return await self._call_cluster(super().run_attempt, task, timeout_seconds)

    async def close(self) -> None:
        try:
            await self._call_cluster(super().close)
        except HeadLostError:
            await self._head_monitor
            return
        self._head_monitor.cancel()
        self._disconnect()

    async def _call_cluster[Result](self, function: Callable[..., Coro[Result]], *arguments: Any) -> Result:
        """Await `function`, but raise `HeadLostError` if the head is lost, because Ray's calls then never return."""
        if self._head_error:
            raise self._head_error
        call = asyncio.create_task(function(*arguments))
        self._pending_calls.add(call)
        try:
            return await call
        except asyncio.CancelledError:
            if self._head_error:
                raise self._head_error from None
            raise
        finally:
            self._pending_calls.remove(call)

    async def _disconnect_on_head_loss(self) -> None:
        self._head_error = await wait_for_head_loss(self._head_address)
        for call in self._pending_calls:
            call.cancel()
        await run_in_thread(self._disconnect)

    def _disconnect(self) -> None:
        if self._owns_connection:
            ray.shutdown()


class _RayWorker:
    """The handle to one `WorkerActor`. It replaces an actor that has died, so it is always reusable."""

    def __init__(self, create_actor: Callable[[], Any], initialize_arguments: tuple[object, ...]) -> None:
        self._create_actor = create_actor
        self._initialize_arguments = initialize_arguments
        self._actor: Any = None
        self.is_reusable = True

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        # Idle actors die with their node, and detecting that must not consume a trial's retries.
        if not await self._is_actor_alive():
            await self._start_actor()
        started_at = get_current_time()
        try:
            result: WorkerResult | str = await self._actor.run_attempt.remote(task, timeout_seconds)
        except RayError as error:
            self.kill()
            message = f"The Ray worker was lost: {_format_root_cause(error)}"
            # The agent may have exhausted the memory, so that is retried only as `max_infra_retries` allows.
            is_worker_lost = not isinstance(error, OutOfMemoryError)
            return Attempt(started_at, TrialStatus.INFRA_ERROR, error_message=message, is_worker_lost=is_worker_lost)
        if isinstance(result, str):
            raise InputError(f"{result} Workers have only their node's packages, --ray-working-dir and --ray-env.")
        result.register_secrets()
        return result.attempt

    async def stop(self) -> None:
        with suppress(RayError):
            await self._actor.close.remote()
        self.kill()

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = None

    async def _is_actor_alive(self) -> bool:
        if self._actor is None:
            return False
        try:
            await self._actor.ping.remote()
        except RayError:
            return False
        return True

    async def _start_actor(self) -> None:
        for _ in range(_MAX_START_ATTEMPTS):
            self.kill()
            self._actor = self._create_actor()
            try:
                async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                    await self._actor.initialize.remote(*self._initialize_arguments)
                return
            except TimeoutError:
                raise InputError(
                    f"No Ray node started a worker within {_START_TIMEOUT_SECONDS} s. "
                    "Free some CPUs, or lower --max-concurrency."
                ) from None
            except RayError as error:
                root_cause = _format_root_cause(error)
        raise InputError(f"A Ray worker could not start: {root_cause} Is this Traceward installed on every node?")


class WorkerActor:
    """Runs the agent in a worker process on its node, so that timeouts work as they do with `ProcessExecutor`."""

    async def initialize(
        self, serialized_spec: bytes, import_paths: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        """Prepare the process. `import_paths` are relative to the working directory."""
        os.environ.update(environment)  # not through `runtime_env`, whose values Ray logs
        register_environment_secrets()
        sys.path[:0] = [str(Path(path).absolute()) for path in import_paths]
        # A spawned process first imports its parent's main script. Here that is Ray's, which doubles the start-up time.
        vars(sys.modules["__main__"]).pop("__file__", None)
        self._executor = ProcessExecutor(serialized_spec)

    async def ping(self) -> None:
        """Do nothing. The remote call raises `RayError` if the actor has died."""

    async def run_attempt(self, task: Task, timeout_seconds: float) -> WorkerResult | str:
        """Return the result, or a redacted error message if the adapter cannot be built."""
        try:
            attempt = await self._executor.run_attempt(task, timeout_seconds)
        except InputError as error:
            return redact_text(str(error))
        return WorkerResult(attempt, get_registered_secrets())

    async def close(self) -> None:
        await self._executor.close()


def _format_root_cause(error: RayError) -> str:
    """Return the last line of the message, which is where Ray states the cause."""
    _, _, last_line = str(error).strip().rpartition("\n")
    return truncate_text(last_line.strip(), _MAX_ERROR_LENGTH)

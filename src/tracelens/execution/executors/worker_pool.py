"""What the process and Ray executors share: the messages to and from a worker, and the pool of workers."""

import asyncio
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tracelens.core.infra_errors import ExceptionTypes
from tracelens.core.task import Task
from tracelens.execution.adapters import AgentAdapter
from tracelens.execution.executors.base import Attempt
from tracelens.storage.source_hashes import hash_modules
from tracelens.support.errors import InputError, format_exception
from tracelens.support.formatting import format_list
from tracelens.support.redaction import register_secret

AdapterSource = AgentAdapter | Callable[[], AgentAdapter]
"""A class or a factory that each worker calls, or an instance of which each worker gets a copy."""


@dataclass(frozen=True)
class WorkerSpec:
    """What a worker needs in order to build its adapter and its simulated user, and to classify errors."""

    adapter_source: AdapterSource
    infra_exception_types: ExceptionTypes
    simulator_settings: Mapping[str, Any] | None = None
    module_hashes: dict[str, str] = field(default_factory=dict)
    """By module name, the hash that the worker's copy of the module must have."""

    def serialize(self, dumps: Callable[[object], bytes] = pickle.dumps) -> bytes:
        try:
            return dumps(self)
        except Exception as error:
            raise InputError(
                f"The adapter cannot be sent to a worker process: {format_exception(error)}. "
                "Define it at the top level of a module, and open clients in setup()."
            ) from error

    def build_adapter(self) -> AgentAdapter:
        """Return the worker's adapter. Raise `ImportError` if an imported module does not match `module_hashes`."""
        adapter = self.adapter_source if isinstance(self.adapter_source, AgentAdapter) else self.adapter_source()
        actual_hashes = hash_modules(self.module_hashes)
        stale_modules = [name for name, digest in actual_hashes.items() if digest != self.module_hashes[name]]
        if stale_modules:
            raise ImportError(f"the worker has another version of {format_list(stale_modules)}")
        return adapter


class WorkerResult:
    """An attempt, with the secrets to redact from it: a worker may have API keys that the runner does not."""

    def __init__(self, attempt: Attempt, secrets: frozenset[str]) -> None:
        self.attempt = attempt
        self._secrets = secrets

    def register_secrets(self) -> None:
        for secret in self._secrets:
            register_secret(secret)


class Worker(Protocol):
    """The runner's handle to a worker, which runs one attempt at a time."""

    is_reusable: bool

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt: ...

    async def stop(self) -> None:
        """Let an idle worker call the adapter's `after_run` and exit."""

    def kill(self) -> None: ...


class WorkerPool:
    """An executor that creates a worker whenever none is idle, so that its size is the run's concurrency."""

    def __init__(self, create_worker: Callable[[], Worker]) -> None:
        self._create_worker = create_worker
        self._idle_workers: list[Worker] = []
        self._busy_workers: set[Worker] = set()

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        worker = self._idle_workers.pop() if self._idle_workers else self._create_worker()
        self._busy_workers.add(worker)
        # After an exception or a cancellation the worker stays busy, so that `close` kills it.
        attempt = await worker.run_attempt(task, timeout_seconds)
        self._busy_workers.remove(worker)
        if worker.is_reusable:
            self._idle_workers.append(worker)
        return attempt

    async def close(self) -> None:
        for worker in self._busy_workers:
            worker.kill()
        await asyncio.gather(*(worker.stop() for worker in self._idle_workers))

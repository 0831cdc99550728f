"""Runs a program to completion with bounded output, and leaves none of its processes running."""

import asyncio
import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from tracelens.execution.executors.process_worker import kill_process_group
from tracelens.support.timeouts import CANCEL_GRACE_SECONDS

MAX_STDOUT_BYTES = 64 * 2**20

_MAX_STDERR_BYTES = 2**16
_STDIN = 0
_STDOUT = 1


@dataclass(frozen=True, slots=True)
class ProcessResult:
    exit_code: int
    """The negated signal number if a signal ended the process."""
    stdout: bytes | None
    """None if the process was killed for writing more than `MAX_STDOUT_BYTES`."""
    stderr_tail: bytes


class _OutputCollector(asyncio.SubprocessProtocol):
    """Unlike `Process.wait`, this reports the exit although a background process still has the pipes open."""

    def __init__(self) -> None:
        self.stdout = bytearray()
        self.stderr_tail = bytearray()
        self.stop_event = asyncio.Event()
        """Set when the process exits or exceeds the output limit."""
        self.close_event = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            self.stderr_tail += data
            del self.stderr_tail[:-_MAX_STDERR_BYTES]
        elif len(self.stdout) <= MAX_STDOUT_BYTES:
            self.stdout += data
        else:
            self.stop_event.set()

    def process_exited(self) -> None:
        self.stop_event.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close_event.set()


async def run_process(argv: Sequence[str], stdin: bytes, cwd: Path, environment: Mapping[str, str]) -> ProcessResult:
    """Run `argv` without a shell. Its process group is killed when it exits or the caller is cancelled."""
    has_new_group = not _is_worker_process()
    transport, collector = await asyncio.get_running_loop().subprocess_exec(
        _OutputCollector, *argv, cwd=cwd, env=environment, start_new_session=has_new_group
    )
    try:
        stdin_pipe = cast("asyncio.WriteTransport", transport.get_pipe_transport(_STDIN))
        stdin_pipe.write(stdin)
        stdin_pipe.close()
        await collector.stop_event.wait()
    finally:
        if has_new_group:
            kill_process_group(transport.get_pid())
        elif transport.get_returncode() is None:
            with suppress(ProcessLookupError):
                transport.kill()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(collector.close_event.wait(), CANCEL_GRACE_SECONDS)
        finally:
            transport.close()
    stdout = bytes(collector.stdout) if len(collector.stdout) <= MAX_STDOUT_BYTES else None
    return ProcessResult(transport.get_returncode() or 0, stdout, bytes(collector.stderr_tail))


def _is_worker_process() -> bool:
    """A worker is killed with its process group, and gets no chance to kill a child that has left that group."""
    return sys.platform != "win32" and multiprocessing.parent_process() is not None and os.getpgrp() == os.getpid()

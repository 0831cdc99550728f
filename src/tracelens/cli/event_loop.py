"""The commands' event loop. It lets a run save its work after a signal, and exit although an agent hangs."""

import asyncio
import os
import signal
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

from tracelens.support.errors import InputError
from tracelens.support.timeouts import CANCEL_GRACE_SECONDS

# Threads start on demand. With asyncio's small default pool, an agent's wait for one would count toward its timeout.
_MAX_THREADS = 4096


class SignalInterrupt(KeyboardInterrupt):
    """SIGINT or SIGTERM was received. Its argument is the signal number."""


def run_coroutine[Result](coroutine: Coroutine[Any, Any, Result], *, owns_process: bool) -> Result:
    """Run `coroutine` as `asyncio.run` does, but do not wait for tasks or threads that the agent left running.

    If `owns_process` is true, SIGINT and SIGTERM cancel it and raise `SignalInterrupt`, and `os._exit` is intercepted.
    """
    received_signals: list[int] = []
    with _open_event_loop() as loop, ExitStack() as signal_handlers:
        main_task = loop.create_task(coroutine)
        if owns_process:
            signal_handlers.enter_context(_cancel_on_signal(main_task, received_signals))
        try:
            with _intercept_os_exit() if owns_process else nullcontext():
                return _run_until_done(main_task)
        except asyncio.CancelledError:
            if received_signals:
                raise SignalInterrupt(received_signals[0]) from None
            raise InputError(
                "The agent cancelled the whole run. Use --executor process to limit the cancellation to one trial."
            ) from None
        finally:
            if len(received_signals) < 2:  # a second signal skips the task's cleanup
                _cancel_and_wait(main_task)


def _run_until_done[Result](task: asyncio.Task[Result]) -> Result:
    while not task.done():
        with suppress(SystemExit):  # from a callback that an agent scheduled
            task.get_loop().run_until_complete(task)
    return task.result()


def _cancel_and_wait(task: asyncio.Task[Any]) -> None:
    if task.done():
        return
    if not task.cancelling():
        task.cancel()
    with suppress(asyncio.CancelledError):
        task.get_loop().run_until_complete(task)


@contextmanager
def _open_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
    asyncio.set_event_loop(loop)
    try:
        yield loop
    finally:
        loop.set_exception_handler(lambda *_: None)
        if pending_tasks := asyncio.all_tasks(loop):
            for task in pending_tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(pending_tasks, timeout=CANCEL_GRACE_SECONDS))
        asyncio.set_event_loop(None)
        loop.close()


@contextmanager
def _cancel_on_signal(task: asyncio.Task[Any], received_signals: list[int]) -> Iterator[None]:
    """Cancel `task` on SIGINT or SIGTERM, and append the signal number to `received_signals`."""
    loop = task.get_loop()

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        task.cancel()  # before raising, so that an agent that swallows the exception is not recorded as failed
        if asyncio.current_task(loop) or len(received_signals) > 1:
            raise SignalInterrupt(signal_number)  # a running task may be blocking the loop
        loop.call_soon_threadsafe(lambda: None)  # wakes the loop

    previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def _intercept_os_exit() -> Iterator[None]:
    """Make `os._exit` raise `SystemExit`, because an agent's `os._exit(0)` would pass the CI job without a verdict."""
    original_exit = os._exit
    parent_pid = os.getpid()

    def raise_system_exit(status: int) -> NoReturn:
        if os.getpid() != parent_pid:  # a forked child must really exit
            original_exit(status)
        raise SystemExit(status)

    os._exit = raise_system_exit
    try:
        yield
    finally:
        os._exit = original_exit

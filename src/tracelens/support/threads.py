"""Calls to synchronous functions that do not block the event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from queue import Empty, SimpleQueue
from types import CodeType
from typing import Any

_IDLE_TIMEOUT_SECONDS = 2.0


class _DaemonThreadPool:
    """An unbounded pool of daemon threads, so a call that hangs delays neither other calls nor interpreter exit."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def submit(self, function: Callable[[], None]) -> None:
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._process_queue, daemon=True).start()
        self._queue.put(function)

    def _process_queue(self) -> None:
        while True:
            try:
                self._queue.get(timeout=_IDLE_TIMEOUT_SECONDS)()
            except Empty:
                if self._idle_threads.acquire(blocking=False):  # otherwise `submit` has just reserved this thread
                    return
            else:
                self._idle_threads.release()


_pool = _DaemonThreadPool()


async def run_in_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a daemon thread, with a copy of the current context."""
    context = copy_context()
    future: Future[Result] = Future()

    def resolve_future() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(context.run(function, *arguments))
        except StopIteration as error:  # an asyncio future rejects this exception, and would never complete
            future.set_exception(RuntimeError(f"the function raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)

    _pool.submit(resolve_future)
    return await asyncio.wrap_future(future)


async def call_async(function: Callable[..., Any], *arguments: Any) -> Any:
    """Await `function` if it is asynchronous, and run it in a thread otherwise."""
    if _is_coroutine_function(function):
        return await function(*arguments)
    result = await run_in_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result


def _is_coroutine_function(function: Callable[..., Any]) -> bool:
    """Recognize a plain `async def` first, because `inspect` takes several times as long to unwrap it."""
    code = getattr(function, "__code__", None)
    if type(code) is CodeType and code.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(function)

"""Per-trial timeouts on a shared event loop.

Code that blocks the loop delays every other trial. So each step of a coroutine is timed, and a blocking step
counts toward its own trial's timeout but is excluded from the elapsed time of all others.
"""

import asyncio
import math
import threading
import types
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import perf_counter
from typing import Any

type Coro[Result] = Coroutine[Any, Any, Result]

# Shorter steps are normal cooperative scheduling.
_MIN_BLOCKING_STEP_SECONDS = 0.005
# A paused stopwatch reports at least this much remaining time, so its timer polls instead of expiring.
_PAUSE_POLL_INTERVAL_SECONDS = 0.05
# The time that a cancelled coroutine has for cleanup before it is closed.
CANCEL_GRACE_SECONDS = 1.0


class TimeLimitError(TimeoutError):
    """A coroutine exceeded its timeout."""


class ExitError(Exception):
    """Replaces `SystemExit` in a task, where it would stop the event loop."""


class _LoopState(threading.local):
    blocked_seconds = 0.0
    is_in_step = False
    tracker_count = 0
    original_task_factory: Any = None


_loop_state = _LoopState()
_current_stopwatch: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


class Stopwatch:
    """Measures the elapsed time of one coroutine and the tasks that it spawns, and enforces its timeout."""

    def __init__(self) -> None:
        self.coroutines: list[Coro[Any]] = []
        """The coroutine and the tasks that it spawned, including those that have finished."""
        self._parent = _current_stopwatch.get()
        self._start_time = perf_counter()
        # Added to the loop's cumulative `blocked_seconds`, this gives the time to exclude.
        self._stall_offset = -_loop_state.blocked_seconds
        self._timeout_seconds = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._cancel_count = 0
        self._pause_count = 0

    @property
    def stalled_seconds(self) -> float:
        """The time during which other coroutines blocked the loop, or timeouts were paused."""
        return max(_loop_state.blocked_seconds + self._stall_offset, 0.0)

    @property
    def elapsed_seconds(self) -> float:
        return perf_counter() - self._start_time - self.stalled_seconds

    @property
    def remaining_seconds(self) -> float:
        remaining = self._timeout_seconds - self.elapsed_seconds
        return max(remaining, _PAUSE_POLL_INTERVAL_SECONDS) if self._pause_count else remaining

    @staticmethod
    def get_current() -> Stopwatch | None:
        return _current_stopwatch.get()

    async def run[Result](self, coroutine: Coro[Result], timeout_seconds: float | None = None) -> Result:
        """Await `coroutine`. After `timeout_seconds`, cancel it and raise `TimeLimitError`."""
        self._timeout_seconds = timeout_seconds or math.inf
        token = _current_stopwatch.set(self)
        try:
            result = await self._run_steps(coroutine, needs_timer=self._timeout_seconds < math.inf)
        except Exception, asyncio.CancelledError:
            if not self._cancel_count:
                raise
        finally:
            try:  # noqa: SIM105 - `suppress` would be a quarter of this method's time
                _current_stopwatch.reset(token)
            except ValueError:  # an abandoned coroutine is finalized in another context
                pass
            if self._timer:
                self._timer.cancel()
        if self._cancel_count:
            raise self._convert_cancellation()
        return result

    def _convert_cancellation(self) -> BaseException:
        """Undo this stopwatch's cancellations. Return `CancelledError` if others are pending, else the timeout."""
        if task := asyncio.current_task():
            for _ in range(self._cancel_count):
                task.uncancel()
            if task.cancelling():
                return asyncio.CancelledError()
        return TimeLimitError(f"took longer than {self._timeout_seconds:g} s")

    @types.coroutine
    def _run_steps[Result](self, coroutine: Coro[Result], needs_timer: bool = False) -> Generator[Any, None, Result]:
        """Equivalent to `await coroutine`, but times each step between two suspensions."""
        self.coroutines.append(coroutine)
        pending_error: BaseException | None = None
        while True:
            if pending_error and self._cancel_count > 1:  # the grace period is over
                with suppress(RuntimeError):  # raised if the coroutine also ignores GeneratorExit
                    coroutine.close()
                raise pending_error
            is_nested = _loop_state.is_in_step
            _loop_state.is_in_step = True
            step_start_time = perf_counter()
            try:
                awaited = coroutine.send(None) if pending_error is None else coroutine.throw(pending_error)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            except SystemExit as error:
                raise ExitError(f"sys.exit({error.code!r}) was called") from error
            finally:
                _loop_state.is_in_step = is_nested
                step_seconds = perf_counter() - step_start_time
                if step_seconds > _MIN_BLOCKING_STEP_SECONDS:
                    self._record_blocking_step(step_seconds, is_nested)
            if needs_timer:  # deferred until now, because a coroutine that never suspends needs none
                needs_timer = False
                self._enforce_timeout(asyncio.current_task())
            try:
                yield awaited
                pending_error = None
            except BaseException as error:
                pending_error = error

    def _record_blocking_step(self, seconds: float, is_nested: bool) -> None:
        if is_nested:  # the enclosing step adds to `blocked_seconds`
            self._stall_offset -= seconds
            return
        _loop_state.blocked_seconds += seconds
        for stopwatch in self._iter_self_and_parents():
            stopwatch._stall_offset -= seconds

    def _iter_self_and_parents(self) -> Iterator[Stopwatch]:
        stopwatch: Stopwatch | None = self
        while stopwatch:
            yield stopwatch
            stopwatch = stopwatch._parent

    def _enforce_timeout(self, task: asyncio.Task[Any] | None) -> None:
        """Cancel `task` if the timeout has expired, and schedule the next check."""
        delay_seconds = self.remaining_seconds
        if task and (delay_seconds <= 0 or self._cancel_count):
            self._cancel_count += 1
            task.cancel()
            delay_seconds = CANCEL_GRACE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(delay_seconds, self._enforce_timeout, task)


@contextmanager
def pause_timeouts() -> Iterator[None]:
    """Exclude the block from the current timeouts. Backoff after a provider's error is not the agent's latency."""
    current = _current_stopwatch.get()
    stopwatches = list(current._iter_self_and_parents()) if current else []
    start_time = perf_counter()
    blocked_seconds_at_start = _loop_state.blocked_seconds
    for stopwatch in stopwatches:
        stopwatch._pause_count += 1
    try:
        yield
    finally:
        already_excluded_seconds = _loop_state.blocked_seconds - blocked_seconds_at_start
        for stopwatch in stopwatches:
            stopwatch._pause_count -= 1
            stopwatch._stall_offset += perf_counter() - start_time - already_excluded_seconds


@contextmanager
def track_spawned_tasks() -> Iterator[None]:
    """Within the block, attribute the steps of each new task to the stopwatch of the coroutine that spawned it."""
    loop = asyncio.get_running_loop()
    if not _loop_state.tracker_count:
        _loop_state.original_task_factory = loop.get_task_factory()
        loop.set_task_factory(_create_timed_task)
    _loop_state.tracker_count += 1
    try:
        yield
    finally:
        _loop_state.tracker_count -= 1
        if not _loop_state.tracker_count:
            loop.set_task_factory(_loop_state.original_task_factory)


def _create_timed_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    stopwatch = _current_stopwatch.get()
    wrapped = _run_timed(stopwatch, coroutine) if stopwatch else coroutine
    task: asyncio.Task[Any]
    if factory := _loop_state.original_task_factory:
        task = factory(loop, wrapped, **options)
    else:
        task = asyncio.Task(wrapped, loop=loop, **options)
    if stopwatch:  # a task that is cancelled before its first step never awaits `coroutine`
        task.add_done_callback(lambda _: _close_if_unstarted(coroutine))
    return task


async def _run_timed[Result](stopwatch: Stopwatch, coroutine: Coro[Result]) -> Result:
    return await stopwatch._run_steps(coroutine)


def _close_if_unstarted(coroutine: Any) -> None:
    if not getattr(coroutine, "cr_suspended", True):
        coroutine.close()

"""Measures how long an agent waits on one model call, so that a silent provider is not reported as its timeout.

A model SDK's default timeout is longer than a trial's, so the SDK raises nothing. A thread therefore samples the
stacks of long attempts. It works without instrumentation, and while the agent blocks the event loop.
"""

import asyncio
import gc
import sys
import threading
from collections.abc import Iterable, Iterator
from time import perf_counter, sleep
from types import FrameType

from tracelens.core.infra_errors import find_model_request_frames
from tracelens.support.timeouts import Stopwatch

_POLL_INTERVAL_SECONDS = 0.05
_SAMPLES_PER_TIMEOUT = 20
# An agent that loops is also inside a model call when it times out, but that call is short.
_MIN_TIMEOUT_FRACTION = 0.5
_RUN_LOOP_CODE = asyncio.BaseEventLoop.run_forever.__code__
_AWAITABLE_ATTRIBUTES = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))
_OPAQUE_AWAITABLE_NAMES = frozenset({"anext_awaitable", "async_generator_asend", "coroutine_wrapper"})


class ModelCallTimer:
    """Times the model calls of one attempt, which runs under `stopwatch` on the current event loop."""

    def __init__(self, stopwatch: Stopwatch, timeout_seconds: float) -> None:
        self._stopwatch = stopwatch
        self._timeout_seconds = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._last_sample_time = perf_counter()
        self._start_times: dict[FrameType, float] = {}
        self._max_call_seconds = 0.0

    @property
    def has_stalled_call(self) -> bool:
        """Whether one model call, with its retries, took at least half of the timeout."""
        return self._max_call_seconds >= self._timeout_seconds * _MIN_TIMEOUT_FRACTION

    def sample_if_due(self) -> None:
        now = perf_counter()
        if now - self._last_sample_time < self._timeout_seconds / _SAMPLES_PER_TIMEOUT:
            return
        self._last_sample_time = now
        frames = [frame for stack in self._iter_stacks() for frame in find_model_request_frames(stack)]
        self._start_times = {frame: self._start_times.get(frame, now) for frame in frames}
        oldest_start_time = min(self._start_times.values(), default=now)
        self._max_call_seconds = max(self._max_call_seconds, now - oldest_start_time)

    def _iter_stacks(self) -> Iterator[list[FrameType]]:
        """Yield the stacks of the attempt's coroutines, and of all threads: Python cannot tell whose a thread is."""
        for coroutine in self._stopwatch.coroutines.copy():
            yield _list_awaited_frames(coroutine)
        for innermost_frame in sys._current_frames().values():
            stack = _list_calling_frames(innermost_frame)
            yield stack
            for loop in _find_event_loops(stack):
                if loop is not self._loop:  # the agent's own, as in `asyncio.run`
                    yield from (_list_awaited_frames(task.get_coro()) for task in asyncio.all_tasks(loop))


class ModelCallMonitor:
    """Samples the registered timers in a daemon thread, which runs only while there are any."""

    def __init__(self) -> None:
        self._timers: set[ModelCallTimer] = set()
        self._lock = threading.Lock()
        self._is_running = False
        self._has_new_timers = False

    def add_timer(self, timer: ModelCallTimer) -> None:
        with self._lock:
            self._timers.add(timer)
            self._has_new_timers = True
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._sample_until_idle, daemon=True).start()

    def remove_timer(self, timer: ModelCallTimer) -> None:
        self._timers.discard(timer)

    def _sample_until_idle(self) -> None:
        while True:
            sleep(_POLL_INTERVAL_SECONDS)
            with self._lock:
                if not self._timers and not self._has_new_timers:  # short attempts must not restart the thread
                    self._is_running = False
                    return
                self._has_new_timers = False
            for timer in self._timers.copy():
                timer.sample_if_due()


def _list_calling_frames(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _list_awaited_frames(awaitable: object) -> list[FrameType]:
    """Return the frames of the suspended `awaitable` and of everything that it awaits, innermost first."""
    frames = []
    while awaitable is not None:
        frame, awaitable = _unwrap_awaitable(awaitable)
        if frame is not None:
            frames.append(frame)
    return frames[::-1]


def _unwrap_awaitable(awaitable: object) -> tuple[FrameType | None, object]:
    """Return the frame of `awaitable`, and the object that it awaits. Either may be None."""
    if type(awaitable).__name__ in _OPAQUE_AWAITABLE_NAMES:
        # These built-in wrappers have no attribute for the wrapped object, which is their first referent.
        return None, next(iter(gc.get_referents(awaitable)), None)
    for frame_attribute, awaited_attribute in _AWAITABLE_ATTRIBUTES:
        if hasattr(awaitable, frame_attribute):
            return getattr(awaitable, frame_attribute), getattr(awaitable, awaited_attribute, None)
    return None, None


def _find_event_loops(stack: Iterable[FrameType]) -> list[asyncio.AbstractEventLoop]:
    return [frame.f_locals["self"] for frame in stack if frame.f_code is _RUN_LOOP_CODE]

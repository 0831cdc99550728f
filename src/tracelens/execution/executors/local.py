"""Runs attempts on the current event loop. The other executors use this one inside each worker process."""

import traceback
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from tracelens.core.infra_errors import ExceptionTypes, is_infra_error, is_server_error
from tracelens.core.record import get_current_time
from tracelens.core.spans import add_span_steps, has_unrecovered_provider_error
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript, transcripts_begun
from tracelens.core.trial import TrialStatus
from tracelens.core.unbounded_values import remove_unbounded_values
from tracelens.execution.adapters import AgentAdapter, ProgramError
from tracelens.execution.conversation import Conversation, create_simulator
from tracelens.execution.executors.base import Attempt, format_timeout_message
from tracelens.execution.model_call_monitor import ModelCallMonitor, ModelCallTimer
from tracelens.execution.span_capture import SpanCapture
from tracelens.support.errors import format_exception
from tracelens.support.threads import call_async
from tracelens.support.timeouts import Stopwatch, TimeLimitError

if TYPE_CHECKING:
    from tracelens.execution.simulated_user import UserSimulator


class LocalExecutor:
    def __init__(
        self,
        adapter: AgentAdapter,
        infra_exception_types: ExceptionTypes,
        simulator_settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._adapter = adapter
        self._infra_exception_types = infra_exception_types
        self._has_setup = _overrides_hook(adapter, "setup")
        self._has_teardown = _overrides_hook(adapter, "teardown")
        self._is_timeout_infra_error = getattr(adapter, "_is_timeout_infra_error", False)
        self._model_call_monitor = ModelCallMonitor()
        self._simulator_settings = simulator_settings
        self._simulator: UserSimulator | None = None

    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        attempt = Attempt(started_at=get_current_time())
        conversation = None
        if task.is_conversation:
            conversation = Conversation(task, self._get_simulator)
            task = conversation.task
        created_transcripts: list[Transcript] = []
        transcripts_begun.set(created_transcripts)
        if self._has_setup:
            await self._run_hook(attempt, "setup", self._adapter.setup, task)
        if attempt.status is TrialStatus.COMPLETED and conversation:
            await conversation.run(attempt, partial(self._run_turn, conversation, timeout_seconds))
        elif attempt.status is TrialStatus.COMPLETED:
            await self._run_agent(attempt, task, timeout_seconds, created_transcripts)
        if self._has_teardown:
            returned_transcript = attempt.transcript if attempt.has_output else None
            await self._run_hook(attempt, "teardown", self._adapter.teardown, task, returned_transcript)
        transcripts_begun.set(None)
        return attempt

    async def close(self) -> None:
        if self._simulator:
            await self._simulator.close()
        if _overrides_hook(self._adapter, "after_run"):
            await self._adapter.after_run()

    def _get_simulator(self) -> UserSimulator:
        self._simulator = self._simulator or create_simulator(self._simulator_settings)
        return self._simulator

    async def _run_turn(self, conversation: Conversation, timeout_seconds: float, task: Task) -> Attempt:
        """Each turn has its own timeout, spans and partial transcript. The simulator runs outside all three.

        A worker process overrides this to send the earlier turns of `conversation` to its parent.
        """
        turn_attempt = Attempt(started_at=get_current_time())
        created_transcripts: list[Transcript] = []
        transcripts_begun.set(created_transcripts)
        await self._run_agent(turn_attempt, task, timeout_seconds, created_transcripts)
        return turn_attempt

    async def _run_agent(
        self, attempt: Attempt, task: Task, timeout_seconds: float, created_transcripts: list[Transcript]
    ) -> None:
        """Call the adapter's `run` with a timeout, and store its transcript or its error in `attempt`."""
        with SpanCapture() as spans:
            started_at = get_current_time()
            stopwatch = Stopwatch()
            model_call_timer = ModelCallTimer(stopwatch, timeout_seconds)
            self._model_call_monitor.add_timer(model_call_timer)
            try:
                result = await stopwatch.run(self._call_adapter(task, timeout_seconds), timeout_seconds)
                attempt.transcript = _validate_transcript(result)
                attempt.has_output = True
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                self._record_error(attempt, error)
                attempt.transcript = _find_partial_transcript(created_transcripts, task)
            finally:
                self._model_call_monitor.remove_timer(model_call_timer)
            # Code that blocks the event loop cannot be cancelled, and may return normally after the timeout.
            if stopwatch.elapsed_seconds > timeout_seconds:
                self._record_timeout(attempt, timeout_seconds, model_call_timer.has_stalled_call)
        if spans and attempt.transcript is None:
            attempt.transcript = Transcript(task_id=task.task_id)
        if transcript := attempt.transcript:
            _record_timing(transcript, started_at, stopwatch)
            if spans:
                add_span_steps(transcript, list(spans))  # copied, because the agent's threads may still append
            _check_output_is_bounded(attempt, transcript)
        if spans and attempt.status is not TrialStatus.TIMEOUT and has_unrecovered_provider_error(list(spans)):
            message = 'The provider ended the agent\'s last model call with finish_reason "error"'
            _discard_output(attempt, TrialStatus.INFRA_ERROR, message)

    async def _call_adapter(self, task: Task, timeout_seconds: float) -> Any:
        """Call `run`. A worker process overrides this to report `timeout_seconds` to its parent."""
        return await call_async(self._adapter.run, task)

    async def _run_hook(self, attempt: Attempt, hook_name: str, hook: Callable[..., Any], *arguments: Any) -> None:
        """Call `hook` without a timeout, and record its error unless `attempt` already has one."""
        try:
            await Stopwatch().run(call_async(hook, *arguments))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if attempt.status is TrialStatus.COMPLETED:
                self._record_error(attempt, error, message_prefix=f"{hook_name} failed: ")

    def _record_timeout(self, attempt: Attempt, timeout_seconds: float, has_stalled_call: bool) -> None:
        attempt.has_timed_out = True
        if self._is_timeout_infra_error:
            message = f"The model provider did not respond within the trial's timeout of {timeout_seconds:g} s"
            _discard_output(attempt, TrialStatus.INFRA_ERROR, message)
        elif has_stalled_call:
            message = f"One model call took at least half of the trial's timeout of {timeout_seconds:g} s"
            _discard_output(attempt, TrialStatus.INFRA_ERROR, message)
            attempt.is_server_error = True  # the agent may have requested an overlong response
        else:
            _discard_output(attempt, TrialStatus.TIMEOUT, format_timeout_message(timeout_seconds))

    def _record_error(self, attempt: Attempt, error: BaseException, message_prefix: str = "") -> None:
        if attempt.has_output:  # only teardown failed, so the output is graded and the attempt is not retried
            attempt.status = TrialStatus.FAILED
        elif not isinstance(error, TimeLimitError) and is_infra_error(error, self._infra_exception_types):
            attempt.status = TrialStatus.INFRA_ERROR
            attempt.is_server_error = is_server_error(error, self._infra_exception_types)
        elif isinstance(error, TimeoutError):
            attempt.status = TrialStatus.TIMEOUT
        else:
            attempt.status = TrialStatus.FAILED
        if isinstance(error, ProgramError):
            attempt.error_message = f"{message_prefix}{error}"
            attempt.error_traceback = error.stderr or None
        else:
            attempt.error_message = message_prefix + format_exception(error)
            attempt.error_traceback = "".join(traceback.format_exception(error))


def _overrides_hook(adapter: AgentAdapter, hook_name: str) -> bool:
    method = getattr(adapter, hook_name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(AgentAdapter, hook_name)


def _validate_transcript(result: object) -> Transcript:
    """Return `result`, or raise `TypeError` after removing its invalid values, so that the rest can be saved."""
    if not isinstance(result, Transcript):
        raise TypeError(
            f"run() returned {type(result).__name__}, not a Transcript. "
            "Set final_output on self.start_transcript(task), and return that."
        )
    if not isinstance(result.steps, list):
        result.steps = []
        raise TypeError("The transcript's steps must be a list. Record them with add_step().")
    return result


def _check_output_is_bounded(attempt: Attempt, transcript: Transcript) -> None:
    """Remove the values that could not be saved from `transcript`, and fail `attempt` if its output had one."""
    description = remove_unbounded_values(transcript)
    if description and attempt.has_output:
        message = f"final_output contains {description}, which cannot be saved. Return finite lists from the adapter."
        _discard_output(attempt, TrialStatus.FAILED, message)


def _discard_output(attempt: Attempt, status: TrialStatus, error_message: str) -> None:
    attempt.status = status
    attempt.has_output = False
    attempt.error_message = error_message


def _find_partial_transcript(created_transcripts: list[Transcript], task: Task) -> Transcript | None:
    for transcript in reversed(created_transcripts):
        if transcript.task_id == task.task_id:
            return transcript
    return None


def _record_timing(transcript: Transcript, started_at: datetime, stopwatch: Stopwatch) -> None:
    """Set the transcript's timestamps, unless the adapter set both: it may be replaying a recorded run."""
    if transcript.started_at is None or transcript.completed_at is None:
        transcript.started_at = started_at
        transcript.completed_at = get_current_time()
    stalled_seconds = stopwatch.stalled_seconds
    if stalled_seconds and transcript.started_at.timestamp() >= started_at.timestamp():
        transcript.stalled_ms = stalled_seconds * 1000

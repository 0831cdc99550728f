"""The adapter interface, through which the runner calls an agent, and the adapter for a plain function."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tracelens.core.decision_spec import PromptSpec
from tracelens.core.record import get_current_time
from tracelens.core.task import Task
from tracelens.core.transcript import StepType, Transcript, TranscriptStep
from tracelens.support.errors import format_exception
from tracelens.support.threads import call_async


class ProgramError(Exception):
    """A failure of an agent in another process. Its `stderr` is saved in place of this process's traceback."""

    def __init__(self, message: str, stderr: str) -> None:
        super().__init__(message)
        self.stderr = stderr


class AgentAdapter(ABC):
    """Runs an agent on a task, or on one turn of it. One instance serves all trials concurrently, on one event loop."""

    provenance_version: str | None = None
    provenance_prompts: PromptSpec | None = None
    """Prompt hashes that the run records, from which `tlane eval publish` identifies the evaluated version."""
    provenance_model: str | None = None
    """The model that the run records, which a published run needs in order to promote a version with a pinned model."""
    _is_timeout_infra_error = False
    """True if `run` only waits for a model provider, so that a timeout is the provider's failure."""

    @abstractmethod
    async def run(self, task: Task) -> Transcript: ...

    def check_task(self, task: Task) -> None:  # noqa: B027 - optional
        """Raise `InputError` if `task` cannot be run. Called before the first agent call."""

    async def setup(self, task: Task) -> None:  # noqa: B027 - optional
        """Called before every attempt. The attempt's timeout does not apply."""

    async def teardown(self, task: Task, transcript: Transcript | None) -> None:  # noqa: B027 - optional
        """Called after every attempt. `transcript` is None if `run` did not return one in time."""

    async def after_run(self) -> None:  # noqa: B027 - optional
        """Release resources that are bound to the event loop. Called once, after a run's last trial."""

    def start_transcript(self, task: Task) -> Transcript:
        return Transcript(task_id=task.task_id, started_at=get_current_time())

    def record_error(self, transcript: Transcript, error: BaseException) -> None:
        traceback_text = "".join(traceback.format_exception(error))
        transcript.add_step(
            TranscriptStep(step_type=StepType.ERROR, error=format_exception(error), error_traceback=traceback_text)
        )


class SimpleAdapter(AgentAdapter):
    """Calls `fn(task.input_data)`. A function that is not async runs in a thread."""

    def __init__(self, fn: Callable[[dict[str, Any]], Any]) -> None:
        self.fn = fn

    async def run(self, task: Task) -> Transcript:
        transcript = self.start_transcript(task)
        transcript.relies_on_spans = True
        output = await call_async(self.fn, task.input_data)
        transcript.final_output = output
        transcript.add_step(TranscriptStep(step_type=StepType.AGENT_OUTPUT, content=output))
        return transcript


def get_output_field(response: Any, output_field: str | None) -> Any:
    """Return the value at the dotted path `output_field`, such as `data.answers.0`, or else `response`."""
    for key in output_field.split(".") if output_field else ():
        try:
            response = response[int(key) if isinstance(response, list) else key]
        except LookupError, TypeError, ValueError:
            raise LookupError(f"the response has no field {output_field!r}") from None
    return response

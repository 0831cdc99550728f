"""The interface of an executor, and the result of one attempt."""

from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import TrialStatus


@dataclass(slots=True)
class Attempt:
    """The result of calling an adapter's `setup`, `run` and `teardown` for one task. `run` is called once per turn."""

    started_at: datetime
    status: TrialStatus = TrialStatus.COMPLETED
    transcript: Transcript | None = None
    """The transcript that `run` returned, or the partial one that it had created when it failed."""
    has_output: bool = False
    """Whether `run` returned its transcript within the timeout, so that the trial can be graded."""
    error_message: str | None = None
    error_traceback: str | None = None
    is_server_error: bool = False
    """Whether the infrastructure error is a `ServerError` or a stalled model call, which the agent may have caused."""
    has_timed_out: bool = False
    """Whether the attempt's timeout expired, whichever status that led to."""
    is_worker_lost: bool = False
    """Whether the attempt's Ray node or actor was lost."""

    def copy_error(self, failed_attempt: Attempt, message_prefix: str) -> None:
        """Take the status and the error of `failed_attempt`, which is one turn of this attempt."""
        self.status = failed_attempt.status
        self.error_message = f"{message_prefix}{failed_attempt.error_message}"
        self.error_traceback = failed_attempt.error_traceback
        self.is_server_error = failed_attempt.is_server_error
        self.has_timed_out = failed_attempt.has_timed_out


class Executor(Protocol):
    async def run_attempt(self, task: Task, timeout_seconds: float) -> Attempt:
        """Run the agent once on `task`. A failure of the agent is recorded in the attempt, not raised."""

    async def close(self) -> None: ...


def format_timeout_message(timeout_seconds: float) -> str:
    return f"The agent took longer than {timeout_seconds:g} s"

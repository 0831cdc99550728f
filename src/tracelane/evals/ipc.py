"""The messages between the gateway and an eval's worker process, one JSON line each, and the gateway's end of them."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from tracelane.errors import GatewayError
from tracelens.support.errors import InputError

EVAL_SESSION_PREFIX = "eval-"
"""Followed by the run's id, the session id of its model calls."""

_MAX_LINE_BYTES = 2**30
_START_TIMEOUT_SECONDS = 45
# The worker inherits only what the interpreter needs to start, and therefore no provider's key.
_INHERITED_VARIABLE_PREFIXES = ("PATH", "PYTHON", "LANG", "LC_", "LD_", "DYLD_", "SYSTEMROOT", "HOME")

EvalStatus = Literal["passed", "failed", "errored"]


class PromptVariant(Struct):
    """A prompt version, and the model that runs it."""

    label: str
    content: str
    variables: list[str]
    model: str


class EvalJob(Struct, tag=True):
    candidate: PromptVariant
    baseline: PromptVariant | None
    tasks: list[Raw]
    assertions: list[dict[str, Any]]
    stored_rubric: str | None
    """The text of the prompt version that the judge's assertion names as its rubric."""
    threshold: float | None
    max_error_rate: float
    deterministic: bool
    run_count: int
    concurrency: int

    @property
    def variants(self) -> list[PromptVariant]:
        return [self.candidate, self.baseline] if self.baseline else [self.candidate]


class JobAccepted(Struct, tag=True):
    call_count_by_model: dict[str, int]
    """The model calls that graders make for one round of one variant."""
    implied_threshold: float | None
    """The lowest mean score at which every assertion passes, if it is below 1 and a policy cannot derive it."""


class JobRejected(Struct, tag=True):
    """The job is invalid. No model has been called."""

    message: str


class ModelCallRequest(Struct, tag=True):
    call_id: int
    body: Raw
    prompt_label: str | None
    is_embedding: bool = False


class ModelCallResponse(Struct, tag=True):
    call_id: int
    error: str | None = None
    provider_status: int = 0
    """The provider's HTTP status for an `error`, or 0 if the provider sent no response."""
    is_rejection: bool = False
    """Whether the `error` is the provider's response to this particular request, as opposed to an outage."""
    body: Any = None
    output: str = ""
    is_truncated: bool = False
    latency_ms: float = 0.0
    cost_usd: float | None = None
    trace_id: str | None = None


class CaseUpdate(Struct, tag=True):
    """The result of a case over all its trials so far."""

    position: int
    task_id: str
    status: str
    score: float | None
    result: Raw


class JobResult(Struct, tag=True):
    status: EvalStatus
    score: float | None
    error_rate: float
    reasons: list[str]
    comparison: dict[str, Any] | None


WorkerMessage = JobRejected | JobAccepted | ModelCallRequest | CaseUpdate | JobResult
_decode_worker_message = msgspec.json.Decoder(WorkerMessage).decode


class EvalWorkerProcess:
    def __init__(self, process: Process) -> None:
        self._process = process

    @classmethod
    async def start(cls) -> EvalWorkerProcess:
        environment = {
            name: value for name, value in os.environ.items() if name.startswith(_INHERITED_VARIABLE_PREFIXES)
        }
        command = (sys.executable, "-P", "-m", "tracelane.evals.worker")
        # A new session keeps Ctrl-C from the worker, so that the gateway can record the end of the run.
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, env=environment, limit=_MAX_LINE_BYTES, start_new_session=True
        )
        return cls(process)

    async def submit_job(self, job: EvalJob) -> JobAccepted:
        """Send `job`, and wait until the worker has validated it. Raise `InputError` if it is invalid."""
        self.send_message(job)
        try:
            message = await asyncio.wait_for(self.receive_message(), _START_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(
                f"The assertions and cases took over {_START_TIMEOUT_SECONDS} s to prepare. Simplify them."
            ) from None
        if isinstance(message, JobRejected):
            raise InputError(message.message)
        if not isinstance(message, JobAccepted):
            raise GatewayError("eval_failed", "The eval's process did not start. See the gateway's log.")
        return message

    def send_message(self, message: EvalJob | ModelCallResponse) -> None:
        if self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def receive_message(self) -> WorkerMessage | None:
        """Return the next message, or None if the worker has exited."""
        line = await self._process.stdout.readline() if self._process.stdout else b""
        return _decode_worker_message(line) if line.endswith(b"\n") else None

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

"""Runs an agent on an eval set.

`EvaluationRunner` validates the inputs and opens a `RunSession`. The session creates the executor, and a
`TrialDispatcher`, which runs the scheduled trials concurrently. `trial_runner.py` runs and grades each one.
"""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.grader import Grader
from tracelens.core.provenance import Component, RunProvenance, Shard, code_of
from tracelens.core.record import get_current_time
from tracelens.core.serialization import encode_or_sanitize_record, encode_record
from tracelens.core.task import EvalSet, Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import (
    OUTPUT_REDACTED,
    OUTPUT_TYPE,
    REPLACED_GRADER_ERROR,
    SERVER_ERROR,
    Trial,
    TrialBatch,
    TrialKey,
    TrialStatus,
)
from tracelens.execution.adapters import AgentAdapter
from tracelens.execution.config import RunnerConfig
from tracelens.execution.conversation import validate_conversations
from tracelens.execution.executors.base import Executor
from tracelens.execution.executors.local import LocalExecutor
from tracelens.execution.executors.worker_pool import AdapterSource, WorkerSpec
from tracelens.execution.run_setup import (
    build_provenance,
    record_simulated_user,
    reject_unapplied_defaults,
    validate_run_inputs,
)
from tracelens.execution.schedule import RoundRobinSchedule, Schedule
from tracelens.execution.trial_runner import BaseTrialRunner, TrialRunner
from tracelens.graders.assertions import AssertionBuilder
from tracelens.graders.registry import GraderContext
from tracelens.graders.validation import GradersByTask
from tracelens.storage.checkpoint import Checkpoint, open_checkpoint
from tracelens.support.errors import require_extra
from tracelens.support.redaction import redact_bytes, register_environment_secrets
from tracelens.support.timeouts import CANCEL_GRACE_SECONDS, track_spawned_tasks

_TEARDOWN_TIMEOUT_SECONDS = 5 * CANCEL_GRACE_SECONDS

TrialSink = Callable[[Trial, bytes], None]
"""Receives each finished trial and its redacted JSON."""


class EvaluationRunner:
    """Runs `adapter` on the tasks of an eval set, and grades each trial with `graders` and its task's assertions.

    `judge` has the fields of `ChatConfig` for the judges among those assertions.
    """

    def __init__(
        self,
        adapter: AgentAdapter,
        graders: Sequence[Grader] = (),
        config: RunnerConfig | None = None,
        decision_spec: DecisionSpec | None = None,
        *,
        judge: Mapping[str, Any] | None = None,
    ) -> None:
        if prompts := getattr(adapter, "provenance_prompts", None):
            decision_spec = (decision_spec or DecisionSpec()).model_copy(update={"prompts": prompts})
        self.adapter = adapter
        self.graders = list(graders)
        self.config = config or RunnerConfig()
        self.decision_spec = decision_spec
        self.assertion_builder = AssertionBuilder(GraderContext(judge))
        self.adapter_source: AdapterSource = adapter
        """Sent to worker processes. Each instantiates a class, or uses its copy of an instance."""

    async def run(self, eval_set: EvalSet) -> TrialBatch:
        """Run every trial, and return them all in memory."""
        with self.session(eval_set) as session:
            provenance = session.provenance
            batch = TrialBatch(batch_id=provenance.run_id, provenance=provenance, tasks=eval_set.tasks)
            await session.execute(lambda trial, _: batch.add_trial(trial))
        batch.started_at = provenance.started_at
        batch.completed_at = provenance.completed_at
        return batch

    @contextmanager
    def session(
        self,
        eval_set: EvalSet,
        adaptive: bool = False,
        shard: Shard | None = None,
        assertion_graders: GradersByTask | None = None,
    ) -> Iterator[RunSession]:
        """Validate the inputs and open the checkpoint.

        Save the results inside the `with` block: leaving it marks the checkpoint of a complete run as finished.
        Pass `assertion_graders` if they have already been built.
        """
        if assertion_graders is None:
            assertion_graders = self.assertion_builder.build_eval_set_graders(eval_set)
        validate_conversations(eval_set.tasks, self.config.simulated_user)
        validate_run_inputs(eval_set, self.graders, assertion_graders, self.adapter)
        reject_unapplied_defaults(eval_set, self.graders, self.config)
        adapter_component = Component.of(self.adapter)
        provenance = build_provenance(
            eval_set, adapter_component, self.graders, assertion_graders, self.config, self.decision_spec
        )
        record_simulated_user(provenance.measurement.model_hashes, eval_set.tasks, self.config)
        provenance.adaptive = adaptive
        provenance.shard = shard
        if not self.config.checkpoint_path:
            yield RunSession(self, eval_set, assertion_graders, provenance)
            return
        path = Path(self.config.checkpoint_path)
        with open_checkpoint(path, provenance, eval_set.tasks, self.config.checkpoint_interval) as checkpoint:
            session = RunSession(self, eval_set, assertion_graders, provenance, checkpoint)
            yield session
            if session.is_complete:
                checkpoint.mark_finished()


class RunSession:
    """A run with validated inputs. `execute` makes the first agent call."""

    def __init__(
        self,
        runner: EvaluationRunner,
        eval_set: EvalSet,
        assertion_graders: GradersByTask,
        provenance: RunProvenance,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.provenance = provenance
        self.checkpoint = checkpoint
        self.is_complete = False
        """Whether leaving the session marks the checkpoint as finished, so that it cannot be resumed."""
        self.assertion_graders = assertion_graders
        self.wrap_executor: Callable[[Executor], Executor] = lambda executor: executor
        """Lets a matrix interleave the attempts of several sessions."""
        self._runner = runner
        self._has_conversations = eval_set.has_conversations
        self._tasks = {task.task_id: task for task in eval_set.tasks}

    async def execute(self, sink: TrialSink, schedule: Schedule | None = None) -> None:
        """Run the trials of `schedule`, by default all of them in rounds, and pass each to `sink`."""
        runner = self._runner
        executor = self.wrap_executor(self._create_executor())
        trial_runner = _ResumingTrialRunner(executor, runner, self.assertion_graders, self.checkpoint)
        trial_runner.has_conversations = self._has_conversations
        schedule = schedule or RoundRobinSchedule(list(self._tasks), runner.config.num_runs)
        dispatcher = TrialDispatcher(
            self._tasks, trial_runner, schedule, runner.config, sink, self.checkpoint, self.provenance.adaptive
        )
        await dispatcher.run_trials()
        self.is_complete = dispatcher.is_complete
        self.provenance.completed_at = get_current_time()

    def _create_executor(self) -> Executor:
        """Create the configured executor. `multiprocessing` and Ray are imported only if they are used."""
        runner = self._runner
        config = runner.config
        if config.executor == "local":
            return LocalExecutor(runner.adapter, config.infra_exception_types, config.simulated_user)
        worker_spec = WorkerSpec(runner.adapter_source, config.infra_exception_types, config.simulated_user)
        if config.executor == "process":
            from tracelens.execution.executors.process_pool import ProcessExecutor

            return ProcessExecutor(worker_spec.serialize())
        from tracelens.execution.executors.ray_cluster import disable_ray_external_requests

        disable_ray_external_requests(config)
        with require_extra("ray"):
            from tracelens.execution.executors.ray_pool import RayExecutor
        return RayExecutor(worker_spec, code_of(runner.adapter).__module__, config)


class _ResumingTrialRunner(TrialRunner):
    """Continues a trial that `checkpoint` has as an infrastructure error, so that resuming hides no earlier attempt."""

    def __init__(
        self,
        executor: Executor,
        runner: EvaluationRunner,
        assertion_graders: GradersByTask,
        checkpoint: Checkpoint | None,
    ) -> None:
        super().__init__(executor, runner.graders, assertion_graders, runner.config, runner.decision_spec)
        self._checkpoint = checkpoint

    async def run_trial(self, task: Task, run_index: int) -> Trial:
        saved_trial = self._checkpoint.read_errored_trial((task.task_id, run_index)) if self._checkpoint else None
        if saved_trial is None:
            return await super().run_trial(task, run_index)
        # Only a grader failed. A new output could replace a bad one, but a converted output cannot be graded fairly.
        if saved_trial.transcript and saved_trial.outcomes and OUTPUT_TYPE not in saved_trial.metadata:
            saved_trial.status = TrialStatus.COMPLETED
            saved_trial.error_message = None
            valid_outcomes = [outcome for outcome in saved_trial.outcomes if not outcome.grader_error]
            saved_trial.outcomes = []
            await self._grade_trial(saved_trial, saved_trial.transcript, task, valid_outcomes)
            return saved_trial
        trial = await super().run_trial(task, run_index)
        trial.attempts += saved_trial.attempts
        # The agent may have caused these errors, so the gate's worst case must still count them.
        if SERVER_ERROR in saved_trial.metadata:
            trial.metadata[SERVER_ERROR] = True
        if saved_trial.outcomes or REPLACED_GRADER_ERROR in saved_trial.metadata:
            trial.metadata[REPLACED_GRADER_ERROR] = True
        return trial


class TrialDispatcher:
    """Runs up to `config.max_concurrency` trials of `schedule` at once, and passes each finished one to `sink`."""

    def __init__(
        self,
        tasks: Mapping[str, Task],
        trial_runner: BaseTrialRunner,
        schedule: Schedule,
        config: RunnerConfig,
        sink: TrialSink,
        checkpoint: Checkpoint | None = None,
        is_adaptive: bool = False,
    ) -> None:
        self.is_complete = True
        """False after an infrastructure error or a `fail_fast` stop, because resuming would then run more trials."""
        self._tasks = tasks
        self._trial_runner = trial_runner
        self._schedule = schedule
        self._config = config
        self._sink = sink
        self._checkpoint = checkpoint
        self._is_adaptive = is_adaptive
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._completion = self._loop.create_future()
        """Done when the last trial has finished, or the run has failed or been cancelled."""
        self._running_trials: set[asyncio.Task[None]] = set()
        self._finished_count = 0
        self._environment_size = len(os.environ)
        self._has_failed_fast = False

    async def run_trials(self) -> None:
        self._replay_checkpoint()
        with track_spawned_tasks():
            try:
                self._start_trials()
                await self._completion
            finally:
                await self._shut_down()

    def _replay_checkpoint(self) -> None:
        if self._checkpoint is None:
            return
        for task_id, run_index in self._checkpoint.resumed_trial_keys:
            # A fixed run can resume with fewer runs. An adaptive one cannot, and its later indexes confirm a task.
            if self._is_adaptive or run_index < self._config.num_runs:
                trial = self._checkpoint.read_trial((task_id, run_index))
                self._emit_trial(trial, encode_record(trial))

    def _start_trials(self) -> None:
        """Start trials up to the concurrency limit. The run is over if none is running afterwards."""
        while len(self._running_trials) < self._config.max_concurrency and not self._has_failed_fast:
            trial_key = self._schedule.get_next_trial()
            if trial_key is None:
                break
            # A separate asyncio task and context, so that an agent's changes to either affect only its trial.
            running_trial = asyncio.Task(self._run_trial(trial_key), loop=self._loop, context=self._context.copy())
            running_trial.add_done_callback(self._on_trial_done)
            self._running_trials.add(running_trial)
        if not self._running_trials:
            self._completion.set_result(None)

    async def _run_trial(self, trial_key: TrialKey) -> None:
        if self._completion.done():
            return
        task_id, run_index = trial_key
        trial = await self._trial_runner.run_trial(self._tasks[task_id], run_index)
        if self._completion.done():  # the run was interrupted, which may be the only reason that this trial failed
            return
        if trial.error_message or len(os.environ) != self._environment_size:  # an agent may load its API keys lazily
            self._environment_size = len(os.environ)
            register_environment_secrets()
        trial_json, trial = _encode_redacted_trial(trial)
        # Not in `_on_trial_done`: before that callback runs, another trial may block the loop until a kill signal.
        if self._checkpoint is not None:
            self._checkpoint.append_trial(trial_json)
        if trial.status is not TrialStatus.COMPLETED:
            self._handle_failed_trial(trial)
        self._emit_trial(trial, trial_json)

    def _handle_failed_trial(self, trial: Trial) -> None:
        if self._config.fail_fast:
            self._has_failed_fast = True
        if self._has_failed_fast or trial.is_infra_failure:
            self.is_complete = False

    def _emit_trial(self, trial: Trial, trial_json: bytes) -> None:
        self._sink(trial, trial_json)
        self._schedule.mark_finished((trial.task_id, trial.run_index))
        self._finished_count += 1
        if self._config.progress_callback:
            self._config.progress_callback(self._finished_count, len(self._tasks) * self._config.num_runs)

    def _on_trial_done(self, running_trial: asyncio.Task[None]) -> None:
        """Start the next trials, or fail the run with an exception from the sink, checkpoint or schedule."""
        self._running_trials.discard(running_trial)
        try:
            if not running_trial.cancelled():  # an agent can leave a cancellation pending on its finished trial
                running_trial.result()
            if not self._completion.done():
                self._start_trials()
        except BaseException as error:
            if not self._completion.done():
                self._completion.set_exception(error)

    async def _shut_down(self) -> None:
        self._trial_runner.is_stopping = True
        self._completion.cancel()
        for running_trial in self._running_trials:
            running_trial.cancel()
        if self._running_trials:
            await asyncio.wait(self._running_trials, timeout=_TEARDOWN_TIMEOUT_SECONDS)
        await self._trial_runner.close()


def _encode_redacted_trial(trial: Trial) -> tuple[bytes, Trial]:
    """Return the redacted JSON and the trial that it encodes, which is marked if redaction changes its output."""
    trial_json, trial = encode_or_sanitize_record(trial)
    redacted_json = redact_bytes(trial_json)
    if redacted_json != trial_json and trial.transcript:
        outputs = [trial.transcript.final_output, *(turn.output for turn in trial.transcript.turns)]
        output_json = encode_record(Transcript(task_id=trial.task_id, final_output=outputs))
        if redact_bytes(output_json) != output_json:
            trial.metadata[OUTPUT_REDACTED] = True
            redacted_json = redact_bytes(encode_record(trial))
    return redacted_json, trial

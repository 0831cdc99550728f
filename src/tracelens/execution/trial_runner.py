"""Runs one trial: the agent's attempt, retried after infrastructure errors, and then each grader."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.grader import Grader, run_grader
from tracelens.core.infra_errors import is_infra_error
from tracelens.core.outcome import Crash, Outcome
from tracelens.core.record import copy_record, get_current_time
from tracelens.core.saved_run import TrialSequence
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import OUTPUT_REDACTED, OUTPUT_TYPE, SERVER_ERROR, Trial, TrialKey, TrialStatus
from tracelens.execution.config import RunnerConfig
from tracelens.execution.conversation import add_conversation_fields
from tracelens.execution.executors.base import Attempt, Executor
from tracelens.graders.validation import GradersByTask
from tracelens.llm.step_pricing import StepPricer
from tracelens.support.errors import format_exception
from tracelens.support.retry import RetryPolicy

_MAX_BACKOFF_SECONDS = 60.0
# Cluster nodes are routinely removed, so a lost Ray worker is retried even if `max_infra_retries` is 0.
_MIN_LOST_RAY_WORKER_RETRIES = 3
_JSON_TYPES = frozenset({str, dict, list, int, float, bool, type(None)})
_CONTAINER_TYPES = (dict, list)
_REDACTED_OUTPUT_MESSAGE = "a secret was redacted from the saved output, so it cannot be graded. Run the agent again"


class BaseTrialRunner(ABC):
    """Grades trials. A subclass supplies the transcripts."""

    def __init__(self, graders: Sequence[Grader], assertion_graders: GradersByTask, config: RunnerConfig) -> None:
        self.is_stopping = False
        """Set when the run ends, so that a cancelled trial neither retries nor calls another grader."""
        self._graders = graders
        self._assertion_graders = assertion_graders
        self._config = config
        self._pricer = StepPricer(config.prices)
        self._retry_policy = RetryPolicy(
            max_retries=config.max_infra_retries,
            base_delay_seconds=config.infra_retry_backoff_seconds,
            max_delay_seconds=_MAX_BACKOFF_SECONDS,
        )

    @abstractmethod
    async def run_trial(self, task: Task, run_index: int) -> Trial: ...

    async def close(self) -> None:
        assertion_graders = {grader for graders in self._assertion_graders.values() for grader in graders}
        for grader in (*self._graders, *assertion_graders):
            await grader.after_run()

    async def _grade_trial(
        self, trial: Trial, transcript: Transcript, task: Task, known_outcomes: Sequence[Outcome] = ()
    ) -> None:
        """Append the outcome of each grader to `trial.outcomes`. A grader in `known_outcomes` is not called."""
        outcomes_by_grader = {outcome.grader_id: outcome for outcome in known_outcomes}
        graders = self._graders
        if task.task_id in self._assertion_graders:
            graders = [*graders, *self._assertion_graders[task.task_id]]
        for grader in graders:
            if self.is_stopping:
                return
            outcome = outcomes_by_grader.get(grader.grader_id)
            if outcome is None and OUTPUT_REDACTED in trial.metadata:
                outcome = Crash.of(grader.grader_id, ValueError(_REDACTED_OUTPUT_MESSAGE))
            elif outcome is None:
                outcome = await self._run_grader_with_retries(grader, transcript, task)
            if isinstance(outcome, Crash):
                if self._is_infra_crash(outcome) and not grader.is_advisory:
                    trial.status = TrialStatus.INFRA_ERROR
                    trial.error_message = f"grader {grader.grader_id}: {format_exception(outcome.cause)}"
                outcome = outcome.without_cause()
            # Copied, because a grader may return one cached outcome for many trials.
            trial.outcomes.append(copy_record(outcome, trial_id=trial.trial_id, advisory=grader.is_advisory))

    async def _run_grader_with_retries(self, grader: Grader, transcript: Transcript, task: Task) -> Outcome:
        """Retry only the grader: another attempt by the agent would cost a call and bias its pass rate."""
        retry_count = 0
        while True:
            try:
                outcome = await run_grader(grader, transcript, task)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # `run_grader` propagates cancellation, but the trial must survive it
                outcome = Crash.of(grader.grader_id, error)
            if not self._is_infra_crash(outcome) or not await self._wait_for_retry(self._retry_policy, retry_count):
                return outcome
            retry_count += 1

    def _is_infra_crash(self, outcome: Outcome) -> bool:
        return type(outcome) is Crash and is_infra_error(outcome.cause, self._config.infra_exception_types)

    async def _wait_for_retry(self, retry_policy: RetryPolicy, retry_count: int) -> bool:
        """Sleep for the backoff and return True, or return False at once if no retry is allowed."""
        delay_seconds = retry_policy.compute_delay(retry_count)
        if self.is_stopping or delay_seconds is None:
            return False
        await asyncio.sleep(delay_seconds)
        return True


class TrialRunner(BaseTrialRunner):
    """Gets each transcript by running the agent on `executor`."""

    def __init__(
        self,
        executor: Executor,
        graders: Sequence[Grader],
        assertion_graders: GradersByTask,
        config: RunnerConfig,
        decision_spec: DecisionSpec | None,
    ) -> None:
        super().__init__(graders, assertion_graders, config)
        self.has_conversations = False
        """Whether the eval set has conversations, in which case the agent expects their keys in every input."""
        self._executor = executor
        self._decision_spec = decision_spec
        self._lost_worker_retry_policy = self._retry_policy
        if config.executor == "ray":
            max_retries = max(config.max_infra_retries, _MIN_LOST_RAY_WORKER_RETRIES)
            self._lost_worker_retry_policy = replace(self._retry_policy, max_retries=max_retries)

    async def run_trial(self, task: Task, run_index: int) -> Trial:
        timeout_seconds = task.own_timeout or self._config.timeout_seconds
        retry_count = 0
        while True:
            task_copy = _copy_task(task)
            agent_task = add_conversation_fields(task_copy) if self.has_conversations else task_copy
            attempt = await self._executor.run_attempt(agent_task, timeout_seconds)
            # A `ServerError` may be the agent's crash, which a retry would hide.
            if attempt.status is not TrialStatus.INFRA_ERROR or attempt.is_server_error:
                break
            retry_policy = self._lost_worker_retry_policy if attempt.is_worker_lost else self._retry_policy
            if not await self._wait_for_retry(retry_policy, retry_count):
                break
            retry_count += 1
        trial = self._build_trial(task, run_index, attempt, attempt_count=retry_count + 1)
        if attempt.transcript and attempt.transcript.steps:
            await self._pricer.price_steps_async(attempt.transcript)
        if attempt.transcript and attempt.has_output:
            await self._grade_trial(trial, attempt.transcript, task_copy)
        return trial

    async def close(self) -> None:
        await self._executor.close()
        await super().close()

    def _build_trial(self, task: Task, run_index: int, attempt: Attempt, attempt_count: int) -> Trial:
        trial = Trial(
            task_id=task.task_id,
            run_index=run_index,
            total_runs=self._config.num_runs,
            attempts=attempt_count,
            status=attempt.status,
            transcript=attempt.transcript,
            started_at=attempt.started_at,
            completed_at=get_current_time(),
            error_message=attempt.error_message,
            error_traceback=attempt.error_traceback,
        )
        if attempt.is_server_error and trial.is_infra_failure:
            trial.metadata[SERVER_ERROR] = True
        if transcript := attempt.transcript:
            if self._decision_spec and transcript.decision_spec is None:
                transcript.decision_spec = self._decision_spec
            if type(transcript.final_output) not in _JSON_TYPES:
                trial.metadata[OUTPUT_TYPE] = type(transcript.final_output).__name__
        return trial


class RegradeRunner(BaseTrialRunner):
    """Gets each transcript from `saved_trials`, at the index that `trial_indexes` has for the trial."""

    def __init__(
        self,
        saved_trials: TrialSequence,
        trial_indexes: Mapping[TrialKey, int],
        graders: Sequence[Grader],
        assertion_graders: GradersByTask,
        config: RunnerConfig,
    ) -> None:
        super().__init__(graders, assertion_graders, config)
        self._saved_trials = saved_trials
        self._trial_indexes = trial_indexes

    async def run_trial(self, task: Task, run_index: int) -> Trial:
        """Return the saved trial with new outcomes, or unchanged if the agent produced no output."""
        trial = self._saved_trials[self._trial_indexes[task.task_id, run_index]]
        trial.run_index = run_index
        if trial.transcript:
            await self._pricer.price_steps_async(trial.transcript)
        if trial.transcript and (trial.outcomes or trial.status is TrialStatus.COMPLETED):
            if trial.is_infra_failure:  # it has outcomes, so the error came from a previous grader
                trial.status = TrialStatus.COMPLETED
                trial.error_message = None
            trial.outcomes = []
            await self._grade_trial(trial, trial.transcript, task)
        return trial


def _copy_task(task: Task) -> Task:
    """Copy the mutable fields: agents often append to their input, which must not affect the next attempt."""
    return copy_record(task, input_data=_copy_containers(task.input_data), metadata=_copy_containers(task.metadata))


def _copy_containers(value: Any) -> Any:
    """Copy nested dicts and lists, and share all other objects."""
    if type(value) is dict:
        return {key: _copy_containers(item) if type(item) in _CONTAINER_TYPES else item for key, item in value.items()}
    if type(value) is list:
        return [_copy_containers(item) if type(item) in _CONTAINER_TYPES else item for item in value]
    return value

"""Starts each eval's worker process, makes its model calls, and ensures that every run ends with a stored status."""

import asyncio
import logging
import time
from dataclasses import replace

from tracelane.errors import GatewayError
from tracelane.evals import lifecycle
from tracelane.evals.ipc import CaseUpdate, EvalWorkerProcess, JobResult, ModelCallRequest
from tracelane.evals.model_calls import ModelCaller
from tracelane.evals.planning import EvalPlan, plan_eval
from tracelane.evals.schemas import EvalRequest
from tracelane.keys.keyring import Keyring
from tracelane.keys.limiter import require_remaining_budget
from tracelane.proxy.handler import Proxy
from tracelane.store.database import Database
from tracelane.store.evals import CaseResult, EvalRun
from tracelane.store.keys import ApiKey
from tracelane.store.writer import StoreWriter
from tracelane.traces.redaction import encode_redacted_json, sanitize_text

_logger = logging.getLogger("tracelane")
_MAX_CONCURRENT_STARTS = 4
_SAVE_INTERVAL_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 0.25
_STOP_TIMEOUT_SECONDS = 5


class EvalSupervisor:
    def __init__(
        self, database: Database, writer: StoreWriter, keyring: Keyring, proxy: Proxy, replica_id: str
    ) -> None:
        self._database = database
        self._writer = writer
        self._keyring = keyring
        self._proxy = proxy
        self._replica_id = replica_id
        self._active_runs: dict[str, _ActiveRun] = {}
        self._start_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_STARTS)

    async def start_run(self, api_key: ApiKey, prompt: str, request: EvalRequest) -> EvalPlan:
        """Validate and store the run, and continue it in the background."""
        async with self._start_semaphore:
            plan = await self._database.read(plan_eval, self._proxy.router, api_key, prompt, request)
            run = plan.run
            run.replica_id = self._replica_id
            await self._database.read(require_remaining_budget, api_key)
            for variant in plan.job.variants:
                self._proxy.validate_model(api_key, variant.model)
            worker = await EvalWorkerProcess.start()
            try:
                acceptance = await worker.submit_job(plan.job)
                for model in acceptance.call_count_by_model:
                    self._proxy.validate_model(api_key, model)
                if run.threshold is None:
                    run.threshold = acceptance.implied_threshold
                await self._writer.run_transaction(lifecycle.start_run, run)
            except BaseException:
                await worker.kill()
                raise
        model_caller = ModelCaller(self._proxy, self._keyring, api_key, run.id, request.case_timeout)
        active_run = _ActiveRun(replace(run), worker, model_caller, self._writer)
        self._active_runs[run.id] = active_run
        active_run.task.add_done_callback(lambda _: self._active_runs.pop(run.id))
        return plan._replace(grader_call_count=sum(acceptance.call_count_by_model.values()))

    async def wait_for_run(self, tenant_id: str, run_id: str, timeout_seconds: float) -> None:
        """Return when the run has ended, or after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            run = await self._database.read(lifecycle.get_run, tenant_id, run_id)
            remaining_seconds = deadline - time.monotonic()
            if run.status != "running" or remaining_seconds <= 0:
                return
            if active_run := self._active_runs.get(run.id):
                await asyncio.wait([active_run.task], timeout=remaining_seconds)
            else:  # it runs on another replica
                await asyncio.sleep(min(remaining_seconds, _POLL_INTERVAL_SECONDS))

    async def cancel_run(self, tenant_id: str, run_id: str) -> None:
        run = await self._database.read(lifecycle.get_run, tenant_id, run_id)
        reason = "the run was cancelled"
        if active_run := self._active_runs.get(run.id):
            await active_run.stop(reason)
        else:  # the replica that runs it detects this at its next save
            await self._writer.run_transaction(lifecycle.abort_run, run, reason)

    async def close(self) -> None:
        await asyncio.gather(*(run.stop(lifecycle.GATEWAY_STOPPED_REASON) for run in self._active_runs.values()))


class _ActiveRun:
    def __init__(self, run: EvalRun, worker: EvalWorkerProcess, model_caller: ModelCaller, writer: StoreWriter) -> None:
        self._run = run
        self._worker = worker
        self._model_caller = model_caller
        self._writer = writer
        self._unsaved_results: dict[int, CaseResult] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._stop_reason = "the eval's process failed. See the gateway's log"
        self.task = asyncio.create_task(self._run_to_completion())

    async def stop(self, reason: str) -> None:
        self._stop_reason = reason
        await self._worker.kill()
        await asyncio.wait([self.task], timeout=_STOP_TIMEOUT_SECONDS)

    async def _run_to_completion(self) -> None:
        self._background_tasks.add(asyncio.create_task(self._save_periodically()))
        result = None
        try:
            result = await self._process_messages()
        except Exception:
            _logger.exception("The eval run %s failed", self._run.id)
        for task in self._background_tasks:
            task.cancel()
        await self._worker.kill()
        self._set_final_status(result)
        while not await self._try_save():
            await asyncio.sleep(_SAVE_INTERVAL_SECONDS)

    async def _process_messages(self) -> JobResult | None:
        """Return the worker's result, or None if it exits without one."""
        while message := await self._worker.receive_message():
            match message:
                case JobResult():
                    return message
                case ModelCallRequest():
                    task = asyncio.create_task(self._handle_model_call(message))
                    self._background_tasks.add(task)
                    task.add_done_callback(self._background_tasks.discard)
                case CaseUpdate():
                    self._record_case_update(message)
        return None

    async def _handle_model_call(self, request: ModelCallRequest) -> None:
        try:
            self._worker.send_message(await self._model_caller.call_model(request))
        except Exception:
            _logger.exception("A model call of the eval run %s failed", self._run.id)
            await self._worker.kill()

    def _record_case_update(self, update: CaseUpdate) -> None:
        self._run.finished_trials += 1
        self._unsaved_results[update.position] = CaseResult(
            self._run.id,
            update.position,
            update.task_id,
            update.status,
            update.score,
            encode_redacted_json(update.result),
        )

    def _set_final_status(self, result: JobResult | None) -> None:
        run = self._run
        if result is None:
            run.status = "errored"
            run.reasons = [self._stop_reason]
            return
        run.status = result.status
        run.reasons = [sanitize_text(reason) for reason in result.reasons]
        run.score = result.score
        run.error_rate = result.error_rate
        run.comparison = result.comparison

    async def _save_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_INTERVAL_SECONDS)
            await self._try_save()

    async def _try_save(self) -> bool:
        """Store the run and its unsaved results. Return False if the store is unavailable."""
        pending_results = self._unsaved_results
        self._unsaved_results = {}
        run = replace(self._run, cost_usd=self._model_caller.total_cost_usd)
        try:
            was_running = await self._writer.run_transaction(lifecycle.save_run, run, list(pending_results.values()))
            pending_results = {}
        except GatewayError:
            return False
        finally:  # after a failure or a cancellation, the next save includes them, unless newer ones replace them
            self._unsaved_results = pending_results | self._unsaved_results
        if not was_running:  # another replica cancelled it
            await self._worker.kill()
        return True

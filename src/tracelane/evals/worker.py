"""The process of one eval run. It grades outside the gateway's process, so that no assertion can stall the gateway.

Each prompt variant is a `RunJob`, as in `tracelens run`. The baseline variant, if any, runs concurrently with the
candidate, so that a provider's transient failures affect both.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec

from tracelane.evals.assertions import JobGraders
from tracelane.evals.case_results import (
    EVAL_STATUS_BY_GATE_STATUS,
    CaseResultBuilder,
    compute_run_score,
    summarize_comparison,
)
from tracelane.evals.ipc import EvalJob, JobRejected, JobResult, PromptVariant
from tracelane.evals.transport import GatewayChannel, PromptAdapter
from tracelens.baselines.records import TaskBaseline
from tracelens.core.task import EvalSet, Task
from tracelens.core.trial import GRADABLE, Trial, TrialKey, TrialKind
from tracelens.execution.config import RunnerConfig
from tracelens.execution.runner import EvaluationRunner, RunSession
from tracelens.execution.schedule import RoundRobinSchedule
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import OptionNames
from tracelens.gate.thresholds import PairedRun, count_excluded_trials, exceeds_max_error_rate
from tracelens.gate.verdict import GateVerdict
from tracelens.graders.validation import GradersByTask
from tracelens.pipeline.baseline_update import build_metric_baselines
from tracelens.pipeline.inputs import JobInputs
from tracelens.pipeline.run_job import RunJob
from tracelens.results.models import ReportData
from tracelens.support.errors import InputError

# The gateway times out each call. The runner's timeout would count a provider's delay as the prompt's failure.
_UNLIMITED_TIMEOUT_SECONDS = 10**7
_OPTION_NAMES = OptionNames(run_count="--runs")


class _ErrorLimitSchedule(RoundRobinSchedule):
    """Starts no trial once `stop_event` is set, because too many errors have made the run unevaluable."""

    def __init__(self, task_ids: Sequence[str], run_count: int, stop_event: asyncio.Event) -> None:
        super().__init__(task_ids, run_count)
        self._stop_event = stop_event

    def get_next_trial(self) -> TrialKey | None:
        return None if self._stop_event.is_set() else super().get_next_trial()


class _VariantJob(RunJob):
    """Runs one prompt variant. It sets `stop_event`, which all variants share, when its errors exceed the limit."""

    def __init__(
        self,
        job: EvalJob,
        variant: PromptVariant,
        inputs: JobInputs,
        graders: JobGraders,
        channel: GatewayChannel,
        stop_event: asyncio.Event,
    ) -> None:
        config = RunnerConfig(
            num_runs=job.run_count,
            max_concurrency=max(job.concurrency // len(job.variants), 1),
            timeout_seconds=_UNLIMITED_TIMEOUT_SECONDS,
        )
        adapter = PromptAdapter(variant, channel, records_steps=graders.has_descriptions)
        runner = EvaluationRunner(adapter, graders.suite_graders, config)
        task_ids = [task.task_id for task in inputs.eval_set.tasks]
        super().__init__(runner, inputs, _ErrorLimitSchedule(task_ids, job.run_count, stop_event))
        self.variant = variant
        self._case_graders = graders.case_graders
        self._max_error_rate = job.max_error_rate
        self._stop_event = stop_event
        self._error_count = 0

    def build_assertion_graders(self) -> GradersByTask:
        return self._case_graders

    def record_trial(self, trial: Trial) -> TrialKind:
        kind = super().record_trial(trial)
        if trial.transcript and trial.transcript.metadata.get("is_rejection"):
            self.run_metrics.tasks[trial.task_id].record_rejection(trial.run_index)
        if kind not in GRADABLE:
            self._error_count += 1
            if exceeds_max_error_rate(self._error_count, self.max_trial_count, self._max_error_rate):
                self._stop_event.set()
        return kind


class _CandidateJob(_VariantJob):
    """Also reports each case's result to the gateway, and evaluates the gate."""

    def __init__(
        self, job: EvalJob, eval_set: EvalSet, graders: JobGraders, channel: GatewayChannel, stop_event: asyncio.Event
    ) -> None:
        policy = GatePolicy(
            min_score=job.threshold or 0.0,
            require_all_trials_pass=job.threshold is None,
            max_error_rate=job.max_error_rate,
            deterministic=job.deterministic,
        )
        super().__init__(
            job, job.candidate, JobInputs(eval_set, policy, collect_details=False), graders, channel, stop_event
        )
        self._channel = channel
        self._case_results = CaseResultBuilder(eval_set.tasks, graders.assertion_by_grader_id)
        self._baseline: tuple[_VariantJob, asyncio.Task[ReportData]] | None = None

    def start_baseline(self, baseline_job: _VariantJob, session: RunSession) -> None:
        """Run `baseline_job` in the background. The verdict waits for its results."""
        self._baseline = (baseline_job, asyncio.create_task(baseline_job.run_session(session)))

    def record_trial(self, trial: Trial) -> TrialKind:
        kind = super().record_trial(trial)
        self._channel.send_message(self._case_results.add_trial(trial, kind, self.run_metrics.tasks[trial.task_id]))
        return kind

    async def compute_verdict(self) -> GateVerdict:
        baselines = None
        paired_run = None
        if self._baseline:
            baseline_job, baseline_task = self._baseline
            baselines = self._build_baselines(await baseline_task)
            paired_run = PairedRun(baseline_job.variant.label, baseline_job.run_metrics)
        return evaluate_gate(
            self.run_metrics, baselines, self.inputs.policy, paired_run=paired_run, option_names=_OPTION_NAMES
        )

    def _build_baselines(self, baseline_results: ReportData) -> dict[str, TaskBaseline]:
        """A case with only errors in either variant is excluded from the comparison, as it is from the mean."""
        return {
            task.task_id: TaskBaseline(
                task_id=task.task_id, task_hash=task.task_hash, metrics=build_metric_baselines(task)
            )
            for task in baseline_results.task_summaries
            if task.gradable_trials and self.run_metrics.tasks[task.task_id].gradable_count
        }

    def build_job_result(self, results: ReportData) -> JobResult:
        gate = results.gate
        assert gate is not None  # `run_session` always sets it
        comparison = None
        if self._baseline:
            baseline_job, baseline_task = self._baseline
            variant = baseline_job.variant
            label = variant.label if variant.model == self.variant.model else f"{variant.label} on {variant.model}"
            comparison = summarize_comparison(gate, label, baseline_task.result().overall_mean_score)
        error_rate = count_excluded_trials(self.run_metrics) / (results.total_trials or 1)
        status = EVAL_STATUS_BY_GATE_STATUS[gate.status]
        # A failed run keeps the mean that its reasons quote.
        score = results.overall_mean_score if status == "failed" else compute_run_score(self.run_metrics)
        return JobResult(status, score, error_rate, gate.reasons, comparison)


async def run_eval(job: EvalJob) -> None:
    channel = GatewayChannel()
    stop_event = asyncio.Event()
    with ExitStack() as stack:
        try:
            eval_set = EvalSet(name="cases", tasks=[Task.model_validate_json(bytes(task)) for task in job.tasks])
            graders = JobGraders(job, eval_set, channel)
            candidate_job = _CandidateJob(job, eval_set, graders, channel, stop_event)
            candidate_session = stack.enter_context(candidate_job.open_session())
            if job.baseline:
                inputs = JobInputs(eval_set, collect_details=False)
                baseline_job = _VariantJob(job, job.baseline, inputs, graders, channel, stop_event)
                baseline_session = stack.enter_context(baseline_job.open_session())
        except InputError as error:
            channel.send_message(JobRejected(str(error)))
            return
        channel.send_message(graders.build_acceptance())
        if job.baseline:
            candidate_job.start_baseline(baseline_job, baseline_session)
        results = await candidate_job.run_session(candidate_session)
        channel.send_message(candidate_job.build_job_result(results))


if __name__ == "__main__":
    asyncio.run(run_eval(msgspec.json.decode(sys.stdin.buffer.readline(), type=EvalJob)))
    os._exit(0)  # a normal exit would conflict with the thread that is reading standard input

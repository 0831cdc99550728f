"""The job that runs an agent: the entry point of `tracelens run`, `run_suite` and the gateway's evals.

`RunJob` takes objects in memory, and `create_run_job` builds them from settings. One trial goes through:

1. `execution.runner.TrialDispatcher`, which starts it when the schedule and the concurrency limit allow;
2. `execution.trial_runner.TrialRunner`, which gets an attempt from an executor, and then calls the graders;
3. the dispatcher again, which appends it to the checkpoint;
4. `Job.record_trial`, which adds it to the metrics that the gate evaluates.
"""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.provenance import Measurement, Shard
from tracelens.core.run_metrics import RunMetrics
from tracelens.core.task import EvalSet
from tracelens.execution.runner import EvaluationRunner, RunSession, TrialSink
from tracelens.execution.schedule import FixedSchedule, Schedule
from tracelens.gate.comparability import check_graders
from tracelens.gate.policy import GatePolicy
from tracelens.gate.verdict import GateStatus
from tracelens.graders.validation import GradersByTask
from tracelens.pipeline.factories import build_runner
from tracelens.pipeline.inputs import JobInputs, build_missing_setting_error, load_job_inputs, read_eval_set
from tracelens.pipeline.job import Job, NotifyCallback, validate_gate_graders
from tracelens.pipeline.settings import OutputSettings, RunSettings
from tracelens.results.models import ReportData
from tracelens.storage.source_hashes import hash_modules, list_project_modules
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count
from tracelens.support.json_reader import read_json
from tracelens.support.validation import validate_model


class RunJob(Job):
    """Runs `runner` on `inputs.eval_set`. By default, `schedule` is adaptive if the policy is, or else round-robin."""

    def __init__(
        self,
        runner: EvaluationRunner,
        inputs: JobInputs,
        schedule: Schedule | None = None,
        notify: NotifyCallback | None = None,
    ) -> None:
        super().__init__(inputs, notify)
        self._runner = runner
        self._schedule = schedule
        self.max_trial_count = len(inputs.eval_set) * runner.config.num_runs

    async def run(self) -> ReportData:
        with self.open_session() as session:
            return await self.run_session(session)

    def open_session(self) -> AbstractContextManager[RunSession]:
        """Validate the tasks and open the checkpoint, without calling the agent. Entering raises `InputError`."""
        assertion_graders = self.build_assertion_graders()
        validate_gate_graders(self.inputs, self._runner.graders, assertion_graders)
        is_adaptive = bool(self.inputs.policy.adaptive_runs)
        return self._runner.session(self.inputs.eval_set, is_adaptive, assertion_graders=assertion_graders)

    def build_assertion_graders(self) -> GradersByTask:
        return self._runner.assertion_builder.build_eval_set_graders(self.inputs.eval_set)

    async def run_session(self, session: RunSession) -> ReportData:
        """Run the trials of a session from `open_session`, and return the results with the gate's verdict."""
        self.run_metrics = RunMetrics.from_provenance(session.provenance)
        self._report_preflight_warnings(session.provenance.measurement)
        schedule = self._schedule or self._create_adaptive_schedule(session.provenance.measurement)
        self._report_resumed_trials(session)
        results = await self._process_trials(session.provenance, partial(session.execute, schedule=schedule))
        # Trials that produced a verdict must not be resumed for another, even if some had infrastructure errors.
        is_gated = self.inputs.baselines is not None or self.inputs.policy.has_thresholds
        if is_gated and results.gate and results.gate.status is not GateStatus.UNEVALUABLE:
            session.is_complete = True
        return results

    def _report_preflight_warnings(self, measurement: Measurement) -> None:
        baselines = self.inputs.baselines
        if baselines is None:
            return
        from tracelens.gate.baseline_rules import get_preflight_warnings  # imports NumPy

        warnings = get_preflight_warnings(
            self.run_metrics,
            baselines,
            self.inputs.policy,
            self._runner.config.num_runs,
            option_names=self.inputs.option_names,
            grader_hashes=measurement.grader_hashes,
            model_hashes=measurement.model_hashes,
            missing_task_ids=self.inputs.missing_task_ids,
        )
        for warning in warnings:
            self._notify(f"warning: {warning}")

    def _create_adaptive_schedule(self, measurement: Measurement) -> Schedule | None:
        if self.inputs.baselines is None or not self.inputs.policy.adaptive_runs:
            return None
        if check_graders(
            self.run_metrics.tasks, self.inputs.baselines, measurement.grader_hashes, measurement.model_hashes
        ):
            return None  # no verdict is possible, and `baseline save` needs every round
        from tracelens.gate.adaptive_sampling import AdaptiveScheduler  # imports NumPy

        self.run_metrics.assign_slices(self.inputs.eval_set.tasks)
        return AdaptiveScheduler(self.run_metrics, self.inputs.baselines, self.inputs.policy)

    def _report_resumed_trials(self, session: RunSession) -> None:
        trial_count = len(session.checkpoint.resumed_trial_keys) if session.checkpoint else 0
        if trial_count:
            self._notify(f"resuming from the checkpoint, which contains {format_count(trial_count, 'trial')}")


class ShardJob(RunJob):
    """Runs and saves the trials of one shard. `MergeJob` evaluates the gate and writes the reports."""

    def __init__(
        self, runner: EvaluationRunner, inputs: JobInputs, shard: Shard, notify: NotifyCallback | None = None
    ) -> None:
        self._assertion_graders = runner.assertion_builder.build_eval_set_graders(inputs.eval_set)
        validate_gate_graders(inputs, runner.graders, self._assertion_graders)
        task_ids = [task.task_id for task in inputs.eval_set.tasks]
        trial_keys = list(shard.slots(task_ids, runner.config.num_runs))
        ungated_inputs = replace(
            inputs, policy=GatePolicy(), baselines=None, outputs=OutputSettings(trials=inputs.outputs.trials)
        )
        super().__init__(runner, ungated_inputs, FixedSchedule(trial_keys), notify)
        self._shard = shard
        self.max_trial_count = len(trial_keys)
        if inputs.policy.adaptive_runs:
            self._notify("a shard cannot see the others' results, so --adaptive is off and every trial runs")

    def open_session(self) -> AbstractContextManager[RunSession]:
        return self._runner.session(self.inputs.eval_set, shard=self._shard, assertion_graders=self._assertion_graders)

    async def run_session(self, session: RunSession) -> ReportData:
        async def produce_trials(sink: TrialSink) -> None:
            await session.execute(sink, self._schedule)
            self._shard.sources = hash_modules(list_project_modules())

        self._report_resumed_trials(session)
        return await self._process_trials(session.provenance, produce_trials)


def create_run_job(
    settings: RunSettings, notify: NotifyCallback | None = None, eval_set: EvalSet | None = None
) -> RunJob:
    """Read the files and import the classes that `settings` name. Raise `InputError` if one is missing or invalid.

    Pass `eval_set` if it has already been read.
    """
    if settings.shard and settings.outputs.trials is None:
        raise InputError("--shard needs --save-trials, or run.outputs.trials: `tracelens merge` reads those files.")
    if eval_set is None:
        eval_set = read_eval_set(settings)
    if settings.adapter is None:
        raise build_missing_setting_error("--adapter", "adapter")
    decision_spec = _read_decision_spec(settings)
    inputs = load_job_inputs(settings, eval_set)
    runner = build_runner(settings, eval_set, decision_spec)
    if notify and eval_set.column_summary:
        notify(eval_set.column_summary)
    if settings.shard:
        shard = settings.shard.model_copy(update={"gate": settings.gate_settings})
        return ShardJob(runner, inputs, shard, notify)
    return RunJob(runner, inputs, notify=notify)


def _read_decision_spec(settings: RunSettings) -> DecisionSpec | None:
    path = settings.decision_spec
    return validate_model(DecisionSpec, read_json(path), str(path)) if path else None

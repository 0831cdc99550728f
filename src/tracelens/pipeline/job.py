"""The steps that all jobs share: record each trial, evaluate the gate, and write the outputs.

A subclass supplies the trials: `RunJob` from the agent, `MergeJob` from shards, and `RegradeJob` from a saved run.
"""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from tracelens.baselines.history import build_history
from tracelens.core.grader import Grader
from tracelens.core.metrics import MEAN_SCORE
from tracelens.core.provenance import ModelHashes, RunProvenance
from tracelens.core.run_metrics import RunMetrics
from tracelens.core.serialization import encode_record
from tracelens.core.trial import Trial, TrialKind
from tracelens.execution.runner import TrialSink
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.task_comparison import uses_significance_test
from tracelens.gate.verdict import GateVerdict
from tracelens.graders.validation import GradersByTask, require_deciding_grader
from tracelens.llm.step_pricing import StepPricer, apply_baseline_prices
from tracelens.pipeline.inputs import JobInputs
from tracelens.pipeline.limit_settings import validate_limited_graders
from tracelens.pipeline.outputs import write_reports
from tracelens.results.aggregation import DetailCollector, open_trial_spool, summarize_run
from tracelens.results.models import ReportData
from tracelens.storage.trials_file import open_trials_writer
from tracelens.support.errors import ReportedError
from tracelens.support.formatting import format_list
from tracelens.support.git import start_commit_lookup
from tracelens.support.redaction import redact_bytes

NotifyCallback = Callable[[str], object]
"""Receives notices and warnings for the user."""

TrialProducer = Callable[[TrialSink], Awaitable[None]]
"""Passes every trial of a job to the sink, and then returns."""


class UnsavedResultsError(ReportedError):
    """A report could not be written. `results` lets the caller still print the summary."""

    def __init__(self, cause: OSError, results: ReportData, trials_path: Path | None) -> None:
        message = f"Cannot write {cause.filename}: {cause.strerror}."
        if trials_path:
            message += f" The trials are saved in {trials_path}."
        super().__init__(message)
        self.results = results


def validate_gate_graders(inputs: JobInputs, graders: Sequence[Grader], assertion_graders: GradersByTask) -> None:
    """Raise `InputError` if `inputs` have a gate, and no grader or assertion could fail it for some task."""
    if inputs.baselines is not None or inputs.policy.checks_outputs:
        require_deciding_grader(graders, inputs.eval_set.tasks, _is_score_read(inputs), assertion_graders)
    # The assertions of unselected tasks are not built, so a limit may name a grader that is not known here.
    if inputs.baselines is not None and not inputs.eval_set.is_selection:
        all_graders = itertools.chain(graders, *assertion_graders.values())
        validate_limited_graders(inputs.policy, {grader.grader_id for grader in all_graders})


def _is_score_read(inputs: JobInputs) -> bool:
    if inputs.policy.min_score or any(inputs.policy.slice_floors.values()):
        return True
    if inputs.baselines is None:
        return False
    # With no baselines, the gate's own reason is the more useful message.
    return not inputs.baselines or any(MEAN_SCORE in baseline.metrics for baseline in inputs.baselines.values())


class Job(ABC):
    """Inputs are validated before the first trial, so that a mistake in them costs no agent call."""

    max_trial_count: int
    runs_agent = True
    """If not, the trials are those of a saved run, which recorded its own commit."""

    def __init__(self, inputs: JobInputs, notify: NotifyCallback | None = None) -> None:
        self.inputs = inputs
        self.run_metrics = RunMetrics()
        self._grader_hashes: dict[str, str] | None = None
        self._model_hashes: ModelHashes | None = None
        self.on_progress: Callable[[int, int], object] = lambda finished_count, total_count: None
        self._notify: NotifyCallback = notify or (lambda message: None)

    @abstractmethod
    async def run(self) -> ReportData: ...

    def record_trial(self, trial: Trial) -> TrialKind:
        """Add a finished trial to `run_metrics`, and return its kind."""
        kind = self.run_metrics.add_trial(trial)
        if self.inputs.baselines and (baseline := self.inputs.baselines.get(trial.task_id)):
            apply_baseline_prices(self.run_metrics.tasks[trial.task_id], trial, baseline.prices)
        return kind

    async def compute_verdict(self) -> GateVerdict:
        """Evaluate the gate after the last trial. It is async so that an override can await its baselines."""
        return evaluate_gate(
            self.run_metrics,
            self.inputs.baselines,
            self.inputs.policy,
            grader_hashes=self._grader_hashes,
            model_hashes=self._model_hashes,
            missing_task_ids=self.inputs.missing_task_ids,
            option_names=self.inputs.option_names,
        )

    async def _process_trials(self, provenance: RunProvenance, produce_trials: TrialProducer) -> ReportData:
        """Consume the trials of `produce_trials`, evaluate the gate, write the reports and return the results."""
        self._grader_hashes = provenance.measurement.grader_hashes
        self._model_hashes = provenance.measurement.model_hashes
        provenance.measurement.eval_set_path = self.inputs.eval_set_path
        provenance.measurement.unselected_task_ids = self.inputs.unselected_task_ids
        self.run_metrics.assign_slices(self.inputs.eval_set.tasks)
        self.run_metrics.select_grader_metrics(provenance.measurement.graders, self._list_gated_metric_names())
        with ExitStack() as stack:
            details = DetailCollector(stack.enter_context(open_trial_spool())) if self.inputs.collect_details else None
            await self._consume_trials(provenance, produce_trials, details)
            results = summarize_run(
                self.run_metrics, provenance, fully_sampled_task_ids=self._find_fully_sampled_task_ids()
            )
            results.gate = await self.compute_verdict()
            results.gate.warnings += self._list_price_warnings()
            if self.inputs.baselines:
                results.gate.history = build_history(self.inputs.baselines.values())
            if details is not None:
                details.populate_results(results, self.inputs.eval_set.tasks, self.inputs.baselines)
        try:
            write_reports(results, self.inputs.outputs)
        except OSError as error:
            raise UnsavedResultsError(error, results, self.inputs.outputs.trials) from error
        return results

    def _list_gated_metric_names(self) -> set[str]:
        policy = self.inputs.policy
        stored_names = {name for baseline in (self.inputs.baselines or {}).values() for name in baseline.metrics}
        return {*policy.max_increase, *policy.max_decrease, *stored_names}

    def _list_price_warnings(self) -> list[str]:
        warnings = []
        if self.inputs.prices is not None and (models := sorted(self.run_metrics.unpriced_models)):
            warnings.append(
                f"No price is known for {format_list(models)}, so the trials with such a call have no cost. Add it to "
                f"the config file, in US dollars per million tokens: prices: {{{json.dumps(models[0])}: "
                "{input: 1.0, output: 4.0}}"
            )
        baselines = self.inputs.baselines or {}
        repriced_models = {
            model
            for task_id, task in self.run_metrics.tasks.items()
            if task.actual_costs
            for model, prices in task.prices.items()
            if baselines[task_id].prices.get(model, prices) != prices
        }
        if repriced_models:
            warnings.append(
                f"The price of {format_list(sorted(repriced_models))} changed since the baseline. "
                "The gate compares costs at the baseline's prices, and the run's own cost is at the current ones."
            )
        return warnings

    async def _consume_trials(
        self, provenance: RunProvenance, produce_trials: TrialProducer, details: DetailCollector | None
    ) -> None:
        """Record and save each trial as it finishes, so that no transcript stays in memory."""
        finished_counter = itertools.count(1)
        # A shard or a checkpoint may have trials from before `prices` had their model.
        pricer = StepPricer(self.inputs.prices) if self.inputs.prices else None
        with ExitStack() as stack:
            writer = None
            if trials_path := self.inputs.outputs.trials:
                writer = stack.enter_context(open_trials_writer(trials_path, provenance, self.inputs.eval_set.tasks))

            def consume_trial(trial: Trial, trial_json: bytes) -> None:
                if pricer and trial.transcript and pricer.price_steps(trial.transcript):
                    trial_json = redact_bytes(encode_record(trial))
                kind = self.record_trial(trial)
                if details is not None:
                    details.add_trial(trial, kind, trial_json)
                if writer is not None:
                    writer.write_trial(trial_json)
                self.on_progress(next(finished_counter), self.max_trial_count)

            # A commit matters only in a file that can become a baseline.
            if self.runs_agent and (writer or self.inputs.outputs.results):
                with start_commit_lookup() as get_commit:
                    await produce_trials(consume_trial)
                    provenance.git_commit = get_commit()
            else:
                await produce_trials(consume_trial)
            if provenance.shard is None:  # shards have different trials, but must all record the same spec
                self._adopt_transcript_decision_spec(provenance)

    def _adopt_transcript_decision_spec(self, provenance: RunProvenance) -> None:
        """Copy the spec that an adapter set on its transcripts to `provenance`, so that saved baselines have it."""
        candidate = provenance.candidate
        if candidate.decision_spec is not None:
            return
        for task_metrics in self.run_metrics.tasks.values():
            if decision_spec := task_metrics.decision_spec:
                candidate.decision_spec = decision_spec
                candidate.decision_spec_fingerprint = decision_spec.fingerprint
                return

    def _find_fully_sampled_task_ids(self) -> set[str]:
        """Return the tasks that an adaptive run never stops early: those without a significance test."""
        baselines = self.inputs.baselines
        if not baselines:
            return set()
        return {
            task_id
            for task_id, task_metrics in self.run_metrics.tasks.items()
            if not uses_significance_test(baselines.get(task_id), task_metrics)
        }

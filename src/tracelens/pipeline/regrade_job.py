"""The job that grades saved trials again and evaluates the gate, without calling the agent."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracelens.core.provenance import SIMULATED_USER_KEY, Component, Measurement, RunProvenance
from tracelens.core.run_metrics import RunMetrics
from tracelens.core.saved_run import TrialSequence, reject_shard
from tracelens.core.serialization import encode_record
from tracelens.core.task import EvalSet, Task
from tracelens.core.trial import OUTPUT_TYPE, TrialKey
from tracelens.execution.run_setup import build_provenance, validate_run_inputs
from tracelens.execution.runner import TrialDispatcher, TrialSink
from tracelens.execution.schedule import FixedSchedule
from tracelens.execution.trial_runner import RegradeRunner
from tracelens.graders.assertions import AssertionBuilder
from tracelens.graders.registry import GraderContext
from tracelens.pipeline.factories import build_runner_config, load_graders
from tracelens.pipeline.inputs import load_job_inputs, resolve_eval_set
from tracelens.pipeline.job import Job, NotifyCallback, validate_gate_graders
from tracelens.pipeline.outputs import validate_output_paths
from tracelens.pipeline.settings import RunSettings
from tracelens.results.models import ReportData
from tracelens.storage.checkpoint import is_checkpoint
from tracelens.storage.trials_file import open_trials
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list
from tracelens.support.redaction import redact_bytes


class RegradeJob(Job):
    """Tasks come from the eval set if `settings` name one, so that corrected expectations apply; else from the file."""

    runs_agent = False

    def __init__(self, trials_path: Path, settings: RunSettings, notify: NotifyCallback) -> None:
        self._trials_path = trials_path
        self._saved_run = open_trials(trials_path)
        reject_shard(self._saved_run, str(trials_path))
        eval_set = resolve_eval_set(settings, trials_path.stem, self._saved_run.tasks)
        saved_indexes, output_types = _index_trials(self._saved_run.trials)
        self._require_saved_tasks(eval_set, saved_task_ids={task_id for task_id, _ in saved_indexes})

        settings = settings.model_copy(update={"checkpoint": None})
        saved_measurement = self._saved_run.provenance.measurement if self._saved_run.provenance else None
        if settings.eval_set and not settings.has_selection and saved_measurement:
            settings.task_ids = _find_saved_selection(eval_set, saved_measurement)
        super().__init__(load_job_inputs(settings, eval_set, saved_measurement), notify)
        context = GraderContext(settings.judge)
        self._graders = load_graders(settings, eval_set, context)
        self._assertion_graders = AssertionBuilder(context).build_eval_set_graders(self.inputs.eval_set)
        self._config = build_runner_config(settings)
        self._tasks = {task.task_id: task for task in self.inputs.eval_set.tasks}
        self._trial_indexes = {
            (task_id, run_index): index
            for (task_id, run_index), index in saved_indexes.items()
            if task_id in self._tasks
        }
        self.max_trial_count = len(self._trial_indexes)

        self._validate_outputs(settings, regrades_all_trials=self.max_trial_count == len(saved_indexes))
        validate_run_inputs(self.inputs.eval_set, self._graders, self._assertion_graders)
        validate_gate_graders(self.inputs, self._graders, self._assertion_graders)
        if settings.gate_settings:
            self._require_finished_run()
            self._require_trials_for_all_tasks()
        self._require_unchanged_task_inputs()
        self._report_converted_outputs(output_types)

    async def run(self) -> ReportData:
        provenance = self._build_provenance()
        policy = replace(self.inputs.policy, adaptive_runs=provenance.adaptive_runs)
        self.inputs = replace(self.inputs, policy=policy)
        self.run_metrics = RunMetrics.from_provenance(provenance)
        return await self._process_trials(provenance, self._regrade_trials)

    async def _regrade_trials(self, sink: TrialSink) -> None:
        trial_runner = RegradeRunner(
            self._saved_run.trials, self._trial_indexes, self._graders, self._assertion_graders, self._config
        )
        schedule = FixedSchedule(self._trial_indexes)
        await TrialDispatcher(self._tasks, trial_runner, schedule, self._config, sink).run_trials()

    def _require_saved_tasks(self, eval_set: EvalSet, saved_task_ids: set[str]) -> None:
        missing_ids = sorted(saved_task_ids - {task.task_id for task in eval_set.tasks})
        if missing_ids:
            raise InputError(
                f"The eval set lacks tasks that {self._trials_path} has trials of: {format_list(missing_ids)}."
            )

    def _validate_outputs(self, settings: RunSettings, regrades_all_trials: bool) -> None:
        """Allow the regraded trials to replace the input file only if it is a trials file and no trial is dropped."""
        output_paths = dict(settings.outputs)
        if regrades_all_trials and not is_checkpoint(self._trials_path):
            del output_paths["trials"]
        validate_output_paths(output_paths.values(), [self._trials_path])

    def _require_finished_run(self) -> None:
        provenance = self._saved_run.provenance
        if provenance and provenance.planned_more_than(len(self._saved_run.trials)):
            raise InputError(
                f"{self._trials_path} is a run that did not finish, so it allows no verdict. "
                "Resume it, or regrade with no gate."
            )

    def _require_trials_for_all_tasks(self) -> None:
        if unrun_ids := sorted(self._tasks.keys() - {task_id for task_id, _ in self._trial_indexes}):
            raise InputError(
                f"{self._trials_path} has no trial of these tasks, so it allows no verdict: {format_list(unrun_ids)}. "
                "Run the agent again, select the other tasks with --task-id, or regrade with no gate."
            )

    def _require_unchanged_task_inputs(self) -> None:
        saved_inputs = {task.task_id: _get_agent_inputs(task) for task in self._saved_run.tasks}
        changed_ids = []
        for task in self.inputs.eval_set.tasks:
            # Saved inputs were serialized and redacted, so compare in that form.
            current_input = _get_agent_inputs(Task.from_dict(json.loads(redact_bytes(encode_record(task)))))
            if saved_inputs.get(task.task_id, current_input) != current_input:
                changed_ids.append(task.task_id)
        if changed_ids:
            raise InputError(
                f"These tasks' inputs changed, so the saved outputs no longer apply: {format_list(changed_ids)}."
            )

    def _report_converted_outputs(self, output_types: set[tuple[str, str]]) -> None:
        type_names = sorted({type_name for task_id, type_name in output_types if task_id in self._tasks})
        if type_names:
            self._notify(
                f"warning: the agent returned {format_list(type_names)}, "
                "but graders now see those outputs as plain JSON"
            )

    def _build_provenance(self) -> RunProvenance:
        """Combine the saved run's agent and runner settings with the current tasks and graders."""
        unknown_adapter = Component(class_path="unknown")
        provenance = build_provenance(
            self.inputs.eval_set, unknown_adapter, self._graders, self._assertion_graders, self._config
        )
        saved_provenance = self._saved_run.provenance
        if saved_provenance is None:
            return provenance
        current_hashes = provenance.measurement.task_hashes
        saved_measurement = saved_provenance.measurement
        saved_measurement.recover_content_hashes(self._saved_run.tasks)
        changed_ids = [
            task_id
            for task_id in saved_measurement.task_hashes
            if saved_measurement.get_task_identity(task_id).differs_from(
                provenance.measurement.get_task_identity(task_id)
            )
        ]
        if changed_ids:
            self._notify(f"warning: these tasks changed after the agent ran them: {format_list(changed_ids)}")
        for task_id, saved_hashes in saved_provenance.measurement.model_hashes.items():
            if task_id in current_hashes and SIMULATED_USER_KEY in saved_hashes:
                model_hashes = provenance.measurement.model_hashes.setdefault(task_id, {})
                model_hashes[SIMULATED_USER_KEY] = saved_hashes[SIMULATED_USER_KEY]
        provenance.measurement.runner = saved_provenance.measurement.runner
        return saved_provenance.model_copy(update={"run_id": provenance.run_id, "measurement": provenance.measurement})


def _get_agent_inputs(task: Task) -> tuple[Any, ...]:
    return task.input_data, [turn.input for turn in task.turns], task.user


def _find_saved_selection(eval_set: EvalSet, measurement: Measurement) -> list[str] | None:
    """Return the tasks of `eval_set` that the saved run did not exclude, or None if it selected no tasks."""
    unselected_ids = set(measurement.unselected_task_ids or ())
    if not unselected_ids:
        return None
    return [task.task_id for task in eval_set.tasks if task.task_id not in unselected_ids]


def _index_trials(trials: TrialSequence) -> tuple[dict[TrialKey, int], set[tuple[str, str]]]:
    """Return each trial's index in `trials`, and the task id and type name of outputs that JSON did not preserve."""
    trial_indexes: dict[TrialKey, int] = {}
    output_types = set()
    for index, trial in enumerate(trials):
        run_index = trial.run_index
        while (trial.task_id, run_index) in trial_indexes:  # manually built batches often repeat run_index 0
            run_index += 1
        trial_indexes[trial.task_id, run_index] = index
        if OUTPUT_TYPE in trial.metadata:
            output_types.add((trial.task_id, trial.metadata[OUTPUT_TYPE]))
    return trial_indexes, output_types

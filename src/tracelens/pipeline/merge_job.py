"""The job that merges the shards of a run and evaluates the gate. It imports neither the agent nor the graders."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tracelens.core.provenance import RunProvenance, hash_tasks
from tracelens.core.record import generate_id
from tracelens.core.run_metrics import RunMetrics
from tracelens.core.serialization import encode_record
from tracelens.execution.runner import TrialSink
from tracelens.pipeline.inputs import load_job_inputs, resolve_eval_set
from tracelens.pipeline.job import Job, NotifyCallback
from tracelens.pipeline.outputs import validate_output_paths
from tracelens.pipeline.settings import THRESHOLD_KEYS, RunSettings
from tracelens.results.models import ReportData
from tracelens.storage.shards import open_shards
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list
from tracelens.support.redaction import redact_bytes


class MergeJob(Job):
    """`explicit_keys` are the config keys that the user set for this merge, even if to their default values."""

    runs_agent = False

    def __init__(
        self, shard_paths: Sequence[Path], settings: RunSettings, notify: NotifyCallback, explicit_keys: Collection[str]
    ) -> None:
        self._shard_files, saved_tasks = open_shards(shard_paths)
        self._measurement = self._shard_files[0].provenance.measurement
        self._require_same_gate_settings(settings, explicit_keys)
        eval_set = resolve_eval_set(settings, self._measurement.eval_set_name, saved_tasks)
        merge_settings = settings.model_copy(update={"checkpoint": None, "adaptive": False})
        super().__init__(load_job_inputs(merge_settings, eval_set, self._measurement), notify)
        validate_output_paths([path for _, path in settings.outputs], shard_paths)
        # Secrets in saved tasks are redacted, so only tasks from an eval set still have their original hashes.
        self._require_same_tasks(compare_hashes=settings.eval_set is not None)
        self.max_trial_count = sum(len(shard_file.trials) for shard_file in self._shard_files)

    async def run(self) -> ReportData:
        self.run_metrics = RunMetrics.from_provenance(self._shard_files[0].provenance)
        return await self._process_trials(self._merge_provenance(), self._replay_trials)

    async def _replay_trials(self, sink: TrialSink) -> None:
        for shard_file in self._shard_files:
            for trial in shard_file.read_validated_trials():
                sink(trial, redact_bytes(encode_record(trial)))

    def _require_same_gate_settings(self, settings: RunSettings, explicit_keys: Collection[str]) -> None:
        """Reject gate settings that only the shards received, because nothing would apply them."""
        shard_settings: dict[str, Any] = {}
        for shard_file in self._shard_files:
            shard_settings |= shard_file.shard.gate
        if "baseline.enabled" in explicit_keys and not settings.baseline.enabled:
            shard_settings = {key: value for key, value in shard_settings.items() if key in THRESHOLD_KEYS}
        merge_settings = settings.gate_settings
        missing_settings = [
            f"{key}={value}"
            for key, value in shard_settings.items()
            if key not in explicit_keys and merge_settings.get(key) != value
        ]
        if missing_settings:
            raise InputError(
                f"The shards were run with gate settings that this merge lacks: {format_list(missing_settings, 10)}. "
                "Only the merge applies them, so pass it the same config or flags."
            )

    def _require_same_tasks(self, compare_hashes: bool) -> None:
        shard_hashes = self._measurement.task_hashes
        _, expected_hashes = hash_tasks(self.inputs.eval_set.tasks)
        mismatched_ids = shard_hashes.keys() ^ expected_hashes.keys()
        if compare_hashes:
            mismatched_ids |= {task_id for task_id, _ in shard_hashes.items() ^ expected_hashes.items()}
        if mismatched_ids:
            raise InputError(
                f"The shards did not run these tasks as the eval set has them: {format_list(sorted(mismatched_ids))}. "
                "Pass the merge the same eval set, --task-id, --tag and --category, or run the shards again."
            )

    def _merge_provenance(self) -> RunProvenance:
        provenances = [shard_file.provenance for shard_file in self._shard_files]
        start_times = [provenance.started_at for provenance in provenances if provenance.started_at]
        end_times = [provenance.completed_at for provenance in provenances if provenance.completed_at]
        return provenances[0].model_copy(
            update={
                "run_id": generate_id(),
                "shard": None,
                "started_at": min(start_times, default=None),
                "completed_at": max(end_times, default=None),
            }
        )

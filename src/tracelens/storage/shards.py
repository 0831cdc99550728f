"""Opens the trials files of a sharded run, and verifies that they form exactly one complete run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracelens.core.provenance import RunProvenance, Shard
from tracelens.core.saved_run import TrialSequence
from tracelens.core.task import Task
from tracelens.core.trial import Trial
from tracelens.storage.checkpoint import is_checkpoint
from tracelens.storage.trials_file import open_trials
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_list


@dataclass
class ShardFile:
    path: Path
    shard: Shard
    provenance: RunProvenance
    trials: TrialSequence

    def get_run_identity(self) -> dict[str, Any]:
        """Return the values that all shards of a run must share, keyed by their labels in error messages."""
        runner = self.provenance.measurement.runner
        identity = {name.replace("_", " "): value for name, value in self.provenance.identity.items()}
        identity |= {
            "number of shards": self.shard.count,
            "number of runs": runner.num_runs,
            "infrastructure errors": (runner.max_infra_retries, sorted(runner.infra_exception_types)),
            "Traceward version": self.provenance.tracelens_version,
        }
        return identity | {f"the module {name}": digest for name, digest in self.shard.sources.items()}

    def read_validated_trials(self) -> Iterator[Trial]:
        """Yield the trials. Raise `InputError` at a duplicate or unexpected one, and at the end if one is missing."""
        measurement = self.provenance.measurement
        pending_keys = set(self.shard.slots(measurement.task_hashes, measurement.runner.num_runs))
        for trial in self.trials:
            trial_key = (trial.task_id, trial.run_index)
            if trial_key not in pending_keys:
                raise self._build_error(
                    f"has a duplicate or unexpected trial (task {trial.task_id!r}, run {trial.run_index})"
                )
            pending_keys.remove(trial_key)
            yield trial
        if pending_keys:
            raise self._build_error(f"lacks {format_count(len(pending_keys), 'trial')}")

    def _build_error(self, reason: str) -> InputError:
        return InputError(f"{self.path} {reason}. Run shard {self.shard} again.")


def open_shards(paths: Sequence[Path]) -> tuple[list[ShardFile], list[Task]]:
    """Return the shard files, ordered by shard index, and the run's tasks."""
    first_file, tasks = _open_shard(paths[0])
    shard_files = [first_file]
    for path in paths[1:]:
        shard_file, _ = _open_shard(path)
        shard_files.append(shard_file)
    _require_same_run(shard_files)
    _require_complete_shard_set(shard_files)
    return sorted(shard_files, key=lambda shard_file: shard_file.shard.index), tasks


def _open_shard(path: Path) -> tuple[ShardFile, list[Task]]:
    if is_checkpoint(path):
        raise InputError(f"{path} is a checkpoint. Let its run finish, and pass the file that --save-trials names.")
    run = open_trials(path)
    if run.provenance is None or run.provenance.shard is None:
        raise InputError(f"{path} is not a shard. Pass the trials files of `tracelens run --shard I/N`.")
    return ShardFile(path, run.provenance.shard, run.provenance, run.trials), run.tasks


def _require_same_run(shard_files: list[ShardFile]) -> None:
    """Compare each value with that of the first shard that has it, because shards may import different modules."""
    expected_values: dict[str, Any] = {}
    origin_paths: dict[str, Path] = {}
    for shard_file in shard_files:
        mismatched_labels = []
        for label, value in shard_file.get_run_identity().items():
            origin_paths.setdefault(label, shard_file.path)
            if expected_values.setdefault(label, value) != value:
                mismatched_labels.append(label)
        if mismatched_labels:
            raise InputError(
                f"{origin_paths[mismatched_labels[0]]} and {shard_file.path} are shards of different runs (differing: "
                f"{format_list(mismatched_labels)}). Run every shard from the same commit, with the same settings."
            )


def _require_complete_shard_set(shard_files: list[ShardFile]) -> None:
    paths_by_index: dict[int, Path] = {}
    for shard_file in shard_files:
        shard = shard_file.shard
        if shard.index in paths_by_index:
            raise InputError(
                f"Shard {shard} is given twice: {paths_by_index[shard.index]} and {shard_file.path}. Keep one."
            )
        paths_by_index[shard.index] = shard_file.path
    shard_count = shard_files[0].shard.count
    missing_shards = [f"{index}/{shard_count}" for index in range(1, shard_count + 1) if index not in paths_by_index]
    if missing_shards:
        raise InputError(f"A verdict needs every shard, and these are missing: {format_list(missing_shards, 20)}.")

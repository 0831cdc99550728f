"""The read-only interface to a finished run, whether its trials are in memory or on disk."""

from collections.abc import Iterator
from typing import Protocol

from tracelens.core.provenance import RunProvenance
from tracelens.core.task import Task
from tracelens.core.trial import Trial
from tracelens.support.errors import InputError


class TrialSequence(Protocol):
    """Trials that may be read from disk on every access. Iterate once, and keep indexes instead of trials."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Trial: ...

    def __iter__(self) -> Iterator[Trial]: ...


class RecordedRun(Protocol):
    """A `TrialBatch`, or a `storage.trials_file.SavedRun`, which need not fit in memory."""

    provenance: RunProvenance | None
    tasks: list[Task]

    @property
    def trials(self) -> TrialSequence: ...


def reject_shard(run: RecordedRun, label: str) -> None:
    """Raise `InputError`, naming the run as `label`, if `run` is one shard of a larger run."""
    shard = run.provenance.shard if run.provenance else None
    if shard:
        raise InputError(f"{label} is only shard {shard} of a run. Join the shards first, with `tracelens merge`.")

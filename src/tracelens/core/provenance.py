"""The provenance of a run: its tasks, graders, runner settings and agent, with their hashes."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.record import Record, canonical_json, compute_sha256, generate_id, get_current_time
from tracelens.core.task import Task
from tracelens.core.task_hashes import NO_LABELS, TaskHasher, TaskIdentity, TaskLabels, hash_eval_set
from tracelens.support.imports import get_class_path
from tracelens.support.version import __version__

SIMULATED_USER_KEY = "simulated_user"

type ModelHashes = dict[str, dict[str, str]]
"""By task id, the hash of the model settings of each deciding assertion, by its id, and of `SIMULATED_USER_KEY`."""


class Component(Record):
    """The identity of an adapter or a grader."""

    class_path: str
    name: str | None = None
    version: str | None = None
    source_hash: str | None = None
    identity_hash: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """The hash of what determines a deciding grader's scores. Unlike `source_hash`, it ignores unrelated edits."""
    advisory: bool = Field(default=False, exclude_if=lambda advisory: not advisory)
    model: str | None = Field(default=None, exclude_if=lambda model: model is None)
    """The model that an adapter calls, if it is known."""

    @classmethod
    def of(cls, instance: Any) -> Self:
        # Both import this module, through `core.trial`.
        from tracelens.core.grader import Grader
        from tracelens.core.grader_identity import hash_grader

        definition = code_of(instance)
        source_filename = getattr(sys.modules.get(definition.__module__), "__file__", None)
        version = getattr(instance, "provenance_version", None)
        component = cls(
            class_path=get_class_path(definition),
            name=getattr(instance, "grader_id", None),
            version=None if version is None else str(version),
            source_hash=file_hash(Path(source_filename)) if source_filename else None,
            model=getattr(instance, "provenance_model", None),
        )
        if isinstance(instance, Grader):
            component.advisory = instance.is_advisory
            component.identity_hash = None if instance.is_advisory else hash_grader(instance)
        return component

    @property
    def user_source_hash(self) -> str | None:
        """`source_hash`, or None for a built-in component, whose source changes with every upgrade."""
        return None if self.class_path.startswith("tracelens.") else self.source_hash

    @property
    def source_identity(self) -> dict[str, Any]:
        return self.model_dump(include={"class_path", "name", "version"}) | {"source_hash": self.user_source_hash}


def code_of(instance: Any) -> Any:
    """Return the function that `instance` wraps, or else its class. A wrapper's class is the same for every agent."""
    function = getattr(instance, "fn", None)
    return function if hasattr(function, "__qualname__") else type(instance)


class RunnerSettings(Record):
    num_runs: int
    max_concurrency: int
    timeout_seconds: float | None
    max_infra_retries: int
    infra_exception_types: list[str]


class Measurement(Record):
    """How the agent was evaluated."""

    eval_set_name: str
    eval_set_hash: str
    task_hashes: dict[str, str]
    graders: list[Component]
    runner: RunnerSettings
    content_hashes: dict[str, str] = Field(default_factory=dict, exclude_if=lambda hashes: not hashes)
    """For each task that has labels, its hash without them. Older runs have none."""
    eval_set_path: str | None = None
    """Relative to the run's working directory. None if the tasks did not come from a file, and in older runs."""
    unselected_task_ids: list[str] | None = None
    """The tasks of `eval_set_path` that the run's selection left out. None if that is unknown."""
    model_hashes: ModelHashes = Field(default_factory=dict, exclude_if=lambda hashes: not hashes)
    """The models that the config assigns to single tasks. The rest of an assertion is in its task's hash."""
    has_deciding_assertions: bool = Field(default=False, exclude_if=lambda is_set: not is_set)
    """Whether every task has an assertion that is not advisory."""

    @property
    def grader_hashes(self) -> dict[str, str] | None:
        """The identity hash of each deciding grader by grader id, or None for an older run, which has none."""
        if self.graders and not any(grader.identity_hash or grader.advisory for grader in self.graders):
            return None
        return {str(grader.name): grader.identity_hash for grader in self.graders if grader.identity_hash}

    def get_task_identity(self, task_id: str) -> TaskIdentity:
        return TaskIdentity(self.task_hashes.get(task_id), self.content_hashes.get(task_id))

    def has_task(self, task: Task) -> bool:
        """Return whether the run had `task`, with any labels."""
        recorded_hash = self.content_hashes.get(task.task_id) or self.task_hashes.get(task.task_id)
        hasher = TaskHasher(task)
        return recorded_hash in (hasher.compute_hash(NO_LABELS), hasher.compute_hash(hasher.labels))

    def recover_content_hashes(self, saved_tasks: Iterable[Task]) -> None:
        """Compute the `content_hashes` of an older run from its `saved_tasks`, except for those that were redacted."""
        if self.content_hashes:
            return
        hashes = hash_eval_set(task for task in saved_tasks if TaskLabels.from_task(task) != NO_LABELS)
        for task_id, content_hash in hashes.content_hashes.items():
            if hashes.task_hashes[task_id] == self.task_hashes.get(task_id):
                self.content_hashes[task_id] = content_hash


class Candidate(Record):
    """The agent that was evaluated."""

    adapter: Component
    decision_spec_fingerprint: str | None = None
    decision_spec: DecisionSpec | None = None


class Shard(Record):
    """One of the `count` parts of a split run. `index` starts at 1."""

    index: int = Field(ge=1)
    count: int = Field(ge=1)
    gate: dict[str, Any] = Field(default_factory=dict)
    """The gate settings that the shard received, which only the merge applies."""
    sources: dict[str, str] = Field(default_factory=dict)
    """The hashes of the project modules that the shard imported, by module name."""

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def slots(self, task_ids: Iterable[str], num_runs: int) -> Iterator[tuple[str, int]]:
        """Yield the `(task_id, run_index)` of this shard's trials, round by round.

        Each task moves to the next shard in each round, so that one faulty machine never runs all its trials.
        """
        sorted_ids = sorted(task_ids)
        for run_index in range(num_runs):
            start_index = (self.index - 1 - run_index) % self.count
            for task_id in sorted_ids[start_index :: self.count]:
                yield task_id, run_index


class RunProvenance(Record):
    schema_version: int = 1
    run_id: str = Field(default_factory=generate_id)
    tracelens_version: str = f"traceward {__version__}"
    started_at: datetime | None = Field(default_factory=get_current_time)
    completed_at: datetime | None = None
    adaptive: bool = False
    shard: Shard | None = Field(default=None, exclude_if=lambda shard: shard is None)
    git_commit: str | None = Field(default=None, exclude_if=lambda commit: commit is None)
    """The commit at which the agent ran, with the suffix `-dirty` if tracked files differed from it."""
    measurement: Measurement
    candidate: Candidate

    @property
    def adaptive_runs(self) -> int | None:
        """The maximum number of trials per task if the run was adaptive, and otherwise None."""
        return self.measurement.runner.num_runs if self.adaptive else None

    @property
    def identity(self) -> dict[str, Any]:
        """The values that trials must share to belong to one run."""
        identity: dict[str, Any] = {
            "eval_set": self.measurement.eval_set_hash,
            "adapter": self.candidate.adapter.source_identity,
            "graders": [grader.source_identity for grader in self.measurement.graders],
            "deciding_graders": self.measurement.grader_hashes,
            "decision_spec": self.candidate.decision_spec_fingerprint,
            "timeout": self.measurement.runner.timeout_seconds,
            "adaptive_runs": self.adaptive_runs,
        }
        if model_hashes := self.measurement.model_hashes:
            identity["judge_or_simulated_user"] = compute_sha256(canonical_json(model_hashes))
        return identity

    def planned_more_than(self, trials: int) -> bool:
        """Return whether the trial count `trials` is incomplete. Only the gate can tell that for an adaptive run."""
        planned_trial_count = len(self.measurement.task_hashes) * self.measurement.runner.num_runs
        return not self.adaptive and trials < planned_trial_count


def hash_tasks(tasks: Iterable[Task]) -> tuple[str, dict[str, str]]:
    """Return the hash of all `tasks` together, and the hash of each by task id."""
    hashes = hash_eval_set(tasks)
    return hashes.eval_set_hash, hashes.task_hashes


def file_hash(path: Path) -> str | None:
    """Return the SHA-256 of the file at `path`, or None if it cannot be read."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None

"""The two hashes of a task. Its task hash covers every field, and its content hash all but its labels.

The labels are `category`, `difficulty` and `tags`. The content hash is the task hash of the task without them.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from tracelens.core.record import canonical_json, compute_sha256
from tracelens.core.task import Task


class TaskLabels(NamedTuple):
    category: str | None = None
    difficulty: str | None = None
    tags: tuple[str, ...] = ()

    @classmethod
    def from_task(cls, task: Task) -> TaskLabels:
        return cls(task.category, task.difficulty, tuple(task.tags))


NO_LABELS = TaskLabels()


class TaskIdentity(NamedTuple):
    """A hash is None if it was not recorded. A task without labels needs no `content_hash`."""

    task_hash: str | None
    content_hash: str | None = None

    def differs_from(self, other: TaskIdentity) -> bool:
        """Return whether the two are known to differ in more than their labels."""
        if not self.task_hash or not other.task_hash or self.task_hash == other.task_hash:
            return False
        return (self.content_hash or self.task_hash) != (other.content_hash or other.task_hash)


class EvalSetHashes(NamedTuple):
    eval_set_hash: str
    task_hashes: dict[str, str]
    content_hashes: dict[str, str]
    """Only for the tasks that have labels."""


class TaskHasher:
    """Hashes one task with any labels. Replacing them in its JSON is several times faster than serializing it again."""

    def __init__(self, task: Task) -> None:
        self.task_json = task.canonical_json()
        self.labels = TaskLabels.from_task(task)

    def compute_hash(self, labels: TaskLabels) -> str:
        old_category, old_difficulty, old_tags = _encode_labels(self.labels)
        new_category, new_difficulty, new_tags = _encode_labels(labels)
        # The task's data, which could have the same keys, comes after `category` and `difficulty`, and before `tags`.
        task_json = self.task_json.replace(old_category, new_category, 1).replace(old_difficulty, new_difficulty, 1)
        return compute_sha256(new_tags.join(task_json.rsplit(old_tags, 1)))


def hash_eval_set(tasks: Iterable[Task]) -> EvalSetHashes:
    hashers = {task.task_id: TaskHasher(task) for task in tasks}
    joined_json = ", ".join(hashers[task_id].task_json for task_id in sorted(hashers))
    task_hashes = {task_id: compute_sha256(hasher.task_json) for task_id, hasher in hashers.items()}
    content_hashes = {
        task_id: hasher.compute_hash(NO_LABELS) for task_id, hasher in hashers.items() if hasher.labels != NO_LABELS
    }
    return EvalSetHashes(compute_sha256(f"[{joined_json}]"), task_hashes, content_hashes)


@lru_cache(maxsize=1024)
def _encode_labels(labels: TaskLabels) -> tuple[str, str, str]:
    """Return each label as a task's JSON has it, with the next key in sorted order."""
    return (
        f'"category": {canonical_json(labels.category)}, "description": ',
        f'"difficulty": {canonical_json(labels.difficulty)}, "expectation": ',
        f'"tags": {canonical_json(labels.tags)}, "task_id": ',
    )

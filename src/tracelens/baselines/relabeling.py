"""Recognizes relabeled tasks in baselines that have no content hash, by hashing them with their probable old labels."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

from tracelens.baselines.records import TaskBaseline
from tracelens.core.task import Task
from tracelens.core.task_hashes import NO_LABELS, TaskHasher, TaskLabels

# These limit the search for tasks whose content was edited, which no labels match.
_MAX_CANDIDATES_PER_TASK = 500
_MAX_HASHED_CHARACTERS = 10**8


def recover_content_hashes(baselines: Mapping[str, TaskBaseline], tasks: Sequence[Task]) -> None:
    """Set the missing `content_hash` of each baseline whose `task_hash` is that of its task with other labels."""
    unhashed_tasks = [
        task
        for task in tasks
        if (baseline := baselines.get(task.task_id)) and baseline.task_hash and not baseline.content_hash
    ]
    if not unhashed_tasks:
        return
    used_labels = list(dict.fromkeys(map(TaskLabels.from_task, tasks)))
    if used_labels == [NO_LABELS]:
        return
    hashed_character_count = 0
    for task in unhashed_tasks:
        baseline = baselines[task.task_id]
        hasher = TaskHasher(task)
        for labels in islice(_generate_candidates(hasher.labels, used_labels), _MAX_CANDIDATES_PER_TASK):
            if hasher.compute_hash(labels) == baseline.task_hash:
                baseline.content_hash = hasher.compute_hash(NO_LABELS)
                break
            hashed_character_count += len(hasher.task_json)
            if hashed_character_count > _MAX_HASHED_CHARACTERS:
                return


def _generate_candidates(labels: TaskLabels, used_labels: Sequence[TaskLabels]) -> Iterator[TaskLabels]:
    """Yield `labels`, then those with a label removed, and then those with the labels of another task."""
    yield labels
    tag_lists = [labels.tags, ()]
    for index in range(len(labels.tags)):
        tag_lists += [labels.tags[:index], labels.tags[:index] + labels.tags[index + 1 :]]
    combinations = product((labels.category, None), (labels.difficulty, None), tag_lists)
    yield from map(TaskLabels._make, dict.fromkeys(combinations))
    for other_labels in used_labels:
        yield other_labels
        for field, value in other_labels._asdict().items():
            yield labels._replace(**{field: value})

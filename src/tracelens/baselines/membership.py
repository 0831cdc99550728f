"""Determines which baselines belong to an eval set. Several eval sets may share a baselines file, and tasks."""

import os
from collections.abc import Collection, Mapping
from itertools import pairwise
from pathlib import Path

from tracelens.baselines.records import MAX_GAP_WITHIN_SAVE, TaskBaseline


class EvalSetMembership:
    """The relation between the baselines in `baselines_path` and the eval set that has the tasks `task_ids`."""

    def __init__(
        self,
        baselines: Mapping[str, TaskBaseline],
        baselines_path: Path,
        eval_set_path: Path | None,
        task_ids: Collection[str],
    ) -> None:
        self._baselines = baselines
        self._task_ids = set(task_ids)
        self._current_path = None if eval_set_path is None else get_stored_path(eval_set_path, baselines_path)
        recorded_paths = {
            path for task_id in self._task_ids & baselines.keys() for path in baselines[task_id].eval_sets
        }
        # A path that had these tasks, and no longer exists, is the eval set before it was renamed.
        self._paths = {path for path in recorded_paths if not (baselines_path.resolve().parent / path).exists()}
        if self._current_path:
            self._paths.add(self._current_path)

    def find_missing_task_ids(self) -> list[str]:
        """Return the tasks that `baseline save` stored from this eval set, and that it no longer has."""
        member_ids = {task_id for task_id, baseline in self._baselines.items() if self._paths & {*baseline.eval_sets}}
        for saved_ids in self._group_unattributed_baselines():
            if saved_ids & self._task_ids:
                member_ids |= saved_ids
        return sorted(member_ids - self._task_ids)

    def find_foreign_task_ids(self) -> set[str]:
        """Return the tasks that were saved only from other eval sets, once a task has been saved from this one."""
        if not any(self._paths.intersection(baseline.eval_sets) for baseline in self._baselines.values()):
            return set()
        return {
            task_id
            for task_id, baseline in self._baselines.items()
            if baseline.eval_sets and task_id not in self._task_ids and self._paths.isdisjoint(baseline.eval_sets)
        }

    def add_task(self, task_id: str) -> None:
        """Record that the baseline of `task_id` belongs to this eval set."""
        if self._current_path:
            baseline = self._baselines[task_id]
            baseline.eval_sets = sorted({*baseline.eval_sets, self._current_path})

    def remove_task(self, task_id: str) -> None:
        baseline = self._baselines[task_id]
        baseline.eval_sets = [path for path in baseline.eval_sets if path not in self._paths]

    def _group_unattributed_baselines(self) -> list[set[str]]:
        """Group the saved baselines that record no eval set, such as older ones, by the save that wrote them."""
        baselines = [baseline for baseline in self._baselines.values() if baseline.is_saved and not baseline.eval_sets]
        baselines.sort(key=lambda baseline: baseline.updated_at)
        groups = [{baseline.task_id} for baseline in baselines[:1]]
        for previous, baseline in pairwise(baselines):
            if baseline.updated_at - previous.updated_at > MAX_GAP_WITHIN_SAVE:
                groups.append(set())
            groups[-1].add(baseline.task_id)
        return groups


def get_stored_path(eval_set_path: Path, baselines_path: Path) -> str:
    return format_relative_path(eval_set_path, baselines_path.resolve().parent)


def format_relative_path(path: Path, base_directory: Path) -> str:
    """Return `path` in a form that is the same in every checkout of the project."""
    # Only the directory is resolved: the file may be a symbolic link into a machine's own cache.
    path = path.parent.resolve() / path.name
    try:
        return Path(os.path.relpath(path, base_directory)).as_posix()
    except ValueError:  # the two are on different Windows drives
        return path.as_posix()

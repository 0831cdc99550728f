"""Finds the eval set of a saved run, and removes the baselines of tasks that an eval set no longer has."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tracelens.baselines.manager import BaselineManager
from tracelens.baselines.membership import EvalSetMembership
from tracelens.pipeline.inputs import read_eval_set
from tracelens.pipeline.settings import RunSettings
from tracelens.results.models import ReportData
from tracelens.support.errors import InputError


@dataclass(frozen=True)
class EvalSetIndex:
    """The location of an eval set, and the ids of its tasks."""

    path: Path | None
    task_ids: Collection[str]

    def build_membership(self, manager: BaselineManager) -> EvalSetMembership:
        return EvalSetMembership(manager.baselines, manager.baselines_path, self.path, self.task_ids)


def read_eval_set_index(settings: RunSettings) -> EvalSetIndex:
    return EvalSetIndex(settings.eval_set, {task.task_id for task in read_eval_set(settings).tasks})


def get_recorded_index(results: ReportData, configured_path: Path | None = None) -> EvalSetIndex:
    """Return the eval set as it was during the run. `configured_path` locates it from another working directory."""
    task_ids = {summary.task_id for summary in results.task_summaries}
    if results.provenance is None:
        return EvalSetIndex(None, task_ids)
    measurement = results.provenance.measurement
    task_ids.update(measurement.unselected_task_ids or ())
    if measurement.eval_set_path and Path(measurement.eval_set_path).exists():
        return EvalSetIndex(Path(measurement.eval_set_path), task_ids)
    is_same_name = configured_path is not None and configured_path.stem == measurement.eval_set_name
    return EvalSetIndex(configured_path if is_same_name else None, task_ids)


def read_current_index(results: ReportData, settings: RunSettings) -> EvalSetIndex:
    """Return the run's whole eval set: as it is now if `settings` name it, and otherwise as the run recorded it."""
    recorded_index = get_recorded_index(results, settings.eval_set)
    if settings.eval_set and (recorded_index.path or settings.eval_set).resolve() == settings.eval_set.resolve():
        current_index = read_eval_set_index(settings)
        if not set(current_index.task_ids).isdisjoint(recorded_index.task_ids):
            return current_index
    if results.provenance is None or results.provenance.measurement.unselected_task_ids is None:
        raise InputError(
            "--prune needs the run's eval set, and the results do not record whether they cover all of it. "
            "Pass a --config that names it, or use `tracelens baseline prune --eval-set PATH`."
        )
    return recorded_index


def prune_baselines(
    manager: BaselineManager, index: EvalSetIndex, *, include_canaries: bool = False, include_unattributed: bool = False
) -> list[str]:
    """Remove from `manager` the saved tasks that are missing from the eval set, and return their ids.

    A baseline that another eval set also has stays stored. `include_unattributed` extends the removal to baselines
    that record no eval set, such as hand-written ones.
    """
    membership = index.build_membership(manager)
    task_ids = set(membership.find_missing_task_ids())
    if include_unattributed:
        unattributed_ids = {task_id for task_id, baseline in manager.baselines.items() if not baseline.eval_sets}
        task_ids |= unattributed_ids.difference(index.task_ids)
    if not include_canaries:
        task_ids.difference_update(manager.list_canary_baselines())
    for task_id in task_ids:
        membership.remove_task(task_id)
        if not manager.baselines[task_id].eval_sets:
            manager.remove_baseline(task_id)
    return sorted(task_ids)

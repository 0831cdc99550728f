"""The history of a suite, rebuilt from its baselines' versions. One record for the suite would conflict in merges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from tracelens.baselines.records import (
    INITIAL_VERSION,
    MAX_GAP_WITHIN_SAVE,
    MIN_ARCHIVED_VERSIONS,
    TaskBaseline,
    default_to_utc,
)
from tracelens.core.metrics import COST, MEAN_SCORE, PASS_RATE
from tracelens.core.record import Record

_MAX_POINT_COUNT = 50
_DECIMALS = 9


class HistoryPoint(Record):
    """The baselines after one save. Each value is a mean over the tasks that had it, or None if none did."""

    saved_at: datetime
    git_commit: str | None = None
    task_count: int
    pass_rate: float | None = None
    mean_score: float | None = None
    cost: float | None = None
    """Dollars per trial."""
    reason: str | None = None
    reference_pass_rate: float | None = None


class _Version(NamedTuple):
    """One version of one task's baseline."""

    saved_at: datetime
    task_id: str
    git_commit: str | None
    reason: str | None
    values: dict[str, float]
    """By the name of a field of `HistoryPoint`."""


def build_history(baselines: Iterable[TaskBaseline]) -> list[HistoryPoint]:
    """Return the state of `baselines` after each save that changed any, oldest first.

    Canary baselines are omitted, and so are those that record no time.
    """
    versions: list[_Version] = []
    truncation_times = []
    for baseline in baselines:
        if baseline.is_canary or "updated_at" not in baseline.model_fields_set:
            continue
        task_versions = _read_versions(baseline)
        versions += task_versions
        archive = baseline.previous_versions
        if len(archive) >= MIN_ARCHIVED_VERSIONS and archive[0].get("version") != INITIAL_VERSION:
            truncation_times.append(task_versions[0].saved_at)

    means = _SuiteMeans()
    points = []
    for save in _group_by_save(versions):
        for version in save:
            means.update_task(version)
        points.append(means.build_point(save))
    # An earlier point would lack the tasks whose oldest versions were discarded.
    if truncation_times:
        start_time = max(truncation_times)
        points = [point for point in points if point.saved_at >= start_time]
    return points[-_MAX_POINT_COUNT:]


class _SuiteMeans:
    """The running mean of each value over the latest version of every task."""

    def __init__(self) -> None:
        self._values_by_task: dict[str, dict[str, float]] = {}
        self._totals: dict[str, float] = defaultdict(float)
        self._task_counts: dict[str, int] = defaultdict(int)

    def update_task(self, version: _Version) -> None:
        for name, value in self._values_by_task.get(version.task_id, {}).items():
            self._totals[name] -= value
            self._task_counts[name] -= 1
        for name, value in version.values.items():
            self._totals[name] += value
            self._task_counts[name] += 1
        self._values_by_task[version.task_id] = version.values

    def build_point(self, save: Sequence[_Version]) -> HistoryPoint:
        means = {
            name: round(self._totals[name] / task_count, _DECIMALS)
            for name, task_count in self._task_counts.items()
            if task_count
        }
        return HistoryPoint(
            saved_at=save[-1].saved_at,
            git_commit=save[-1].git_commit,
            task_count=len(self._values_by_task),
            reason=next((version.reason for version in save if version.reason), None),
            **means,
        )


def _read_versions(baseline: TaskBaseline) -> list[_Version]:
    versions = []
    for fields in (*baseline.previous_versions, baseline.summarize_version()):
        # `previous_versions` is free-form, and no verdict depends on it.
        with suppress(KeyError, TypeError, ValueError):
            versions.append(_parse_version(baseline.task_id, fields))
    return versions


def _parse_version(task_id: str, fields: Mapping[str, Any]) -> _Version:
    metrics = fields["metrics"]
    values = {name: float(metrics[name]["baseline_value"]) for name in (PASS_RATE, MEAN_SCORE, COST) if name in metrics}
    if PASS_RATE in values:
        values["reference_pass_rate"] = float(fields.get("reference_pass_rate", values[PASS_RATE]))
    saved_at = default_to_utc(datetime.fromisoformat(fields["updated_at"]))
    return _Version(saved_at, task_id, _get_text(fields, "git_commit"), _get_text(fields, "update_reason"), values)


def _get_text(fields: Mapping[str, Any], name: str) -> str | None:
    value = fields.get(name)
    return value if isinstance(value, str) else None


def _group_by_save(versions: Iterable[_Version]) -> Iterator[list[_Version]]:
    """Yield the versions that each save wrote, in order of time."""
    save: list[_Version] = []
    task_ids: set[str] = set()
    for version in sorted(versions, key=attrgetter("saved_at")):
        is_later = bool(save) and version.saved_at - save[-1].saved_at > MAX_GAP_WITHIN_SAVE
        if save and (is_later or version.task_id in task_ids or version.git_commit != save[-1].git_commit):
            yield save
            save = []
            task_ids = set()
        save.append(version)
        task_ids.add(version.task_id)
    if save:
        yield save

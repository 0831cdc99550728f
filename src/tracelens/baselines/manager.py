"""Creates, updates and promotes the baselines in one file."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Self

from tracelens.baselines.records import (
    MIN_ARCHIVED_VERSIONS,
    BaselineType,
    MetricBaseline,
    PromotionPolicy,
    TaskBaseline,
)
from tracelens.baselines.storage import read_baselines, write_baselines
from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.record import get_current_time
from tracelens.core.serialization import encode_record
from tracelens.support.files import ensure_writable, lock_file

_LOCK_TIMEOUT_SECONDS = 120
_MAX_ARCHIVED_VERSIONS_PER_FILE = 20_000

MetricValues = Mapping[str, float | MetricBaseline]
"""Values by metric name. A `MetricBaseline` has its own standard deviation, sample size and rounds."""
MetricStds = Mapping[str, float] | None
"""Standard deviations by metric name."""


class BaselineManager:
    """The baselines in `baselines_path`. The file need not exist, and only `save` writes it."""

    def __init__(self, baselines_path: str | PathLike[str]) -> None:
        self.baselines_path = Path(baselines_path)
        self._is_locked = False
        self._reset_baselines(self._read_file())

    @classmethod
    @contextmanager
    def locked(cls, baselines_path: str | PathLike[str]) -> Iterator[Self]:
        """Yield a manager that holds the file's write lock, so that no other process saves between read and save."""
        with _acquire_write_lock(Path(baselines_path)):
            manager = cls(baselines_path)
            manager._is_locked = True
            try:
                yield manager
            finally:
                manager._is_locked = False

    def save(self) -> None:
        """Write the baselines that this manager changed, and preserve those that other processes have saved."""
        with nullcontext() if self._is_locked else _acquire_write_lock(self.baselines_path):
            changed_baselines = {
                task_id: baseline
                for task_id, baseline in self._baselines.items()
                if encode_record(baseline) != self._snapshots.get(task_id)
            }
            # The lock has prevented other saves since the file was read.
            stored_baselines = self._baselines if self._is_locked else self._read_file()
            merged_baselines = stored_baselines | changed_baselines
            for removed_task_id in self._snapshots.keys() - self._baselines.keys():
                merged_baselines.pop(removed_task_id, None)
            write_baselines(self.baselines_path, merged_baselines, changed_baselines.keys())
        # Keep the existing objects: a caller may still reference one, modify it and save again.
        self._reset_baselines(merged_baselines | self._baselines)

    @property
    def baselines(self) -> Mapping[str, TaskBaseline]:
        return self._baselines

    def get_baseline(self, task_id: str) -> TaskBaseline | None:
        return self._baselines.get(task_id)

    def set_baseline(self, baseline: TaskBaseline) -> None:
        """Store `baseline`. It inherits the reference level of the one that it replaces, unless it has a reason."""
        previous = self._baselines.get(baseline.task_id)
        if previous and previous is not baseline and _inherits_reference(baseline, previous):
            baseline.reference = previous.build_reference(baseline.metrics)
        self._baselines[baseline.task_id] = baseline

    def remove_baseline(self, task_id: str) -> None:
        del self._baselines[task_id]

    def list_tasks(self) -> list[str]:
        return list(self._baselines)

    def list_canary_baselines(self) -> list[str]:
        return [task_id for task_id, baseline in self._baselines.items() if baseline.is_canary]

    def list_capability_baselines(self) -> list[str]:
        return [
            task_id
            for task_id, baseline in self._baselines.items()
            if baseline.baseline_type == BaselineType.CAPABILITY
        ]

    def list_stale_baselines(self) -> list[str]:
        return [task_id for task_id, baseline in self._baselines.items() if baseline.is_stale]

    def update_baseline(
        self,
        task_id: str,
        metrics: MetricValues,
        metric_stds: MetricStds = None,
        sample_size: int = 1,
        keep_thresholds: bool = True,
        decision_spec: DecisionSpec | None = None,
        task_hash: str | None = None,
        reason: str | None = None,
    ) -> TaskBaseline:
        """Replace the values of `metrics` in the baseline of `task_id`, creating it if there is none.

        The reference level stays as it is, unless `reason` accepts the new values or the task has changed.
        """
        baseline = self.get_baseline(task_id) or TaskBaseline(task_id=task_id)
        baseline.replace_values(_build_metrics(metrics, metric_stds, sample_size), keep_thresholds)
        max_version_count = max(_MAX_ARCHIVED_VERSIONS_PER_FILE // (len(self._baselines) or 1), MIN_ARCHIVED_VERSIONS)
        del baseline.previous_versions[:-max_version_count]
        baseline.attribute_to(None, decision_spec)
        if task_hash and baseline.task_hash not in (None, task_hash):
            # The other metrics were measured on the previous content of the task.
            baseline.metrics = {name: baseline.metrics[name] for name in metrics}
            baseline.reference = {}
            baseline.content_hash = None
        if reason:
            baseline.accept_values(reason)
        baseline.task_hash = task_hash or baseline.task_hash
        self.set_baseline(baseline)
        return baseline

    def create_capability_baseline(
        self,
        task_id: str,
        metrics: MetricValues,
        metric_stds: MetricStds = None,
        metric_is_rate: Mapping[str, bool] | None = None,
        sample_size: int = 1,
        task_name: str | None = None,
        promotion_policy: PromotionPolicy | None = None,
        fingerprint: str | None = None,
        decision_spec: DecisionSpec | None = None,
    ) -> TaskBaseline:
        baseline = TaskBaseline(
            task_id=task_id,
            task_name=task_name,
            promotion_policy=promotion_policy or PromotionPolicy(),
            metrics=_build_metrics(metrics, metric_stds, sample_size, metric_is_rate),
        )
        baseline.attribute_to(fingerprint, decision_spec)
        self.set_baseline(baseline)
        return baseline

    def create_canary_baseline(
        self,
        task_id: str,
        metrics: MetricValues,
        fingerprint: str | None = None,
        metric_stds: MetricStds = None,
        metric_is_rate: Mapping[str, bool] | None = None,
        sample_size: int = 1,
        task_name: str | None = None,
        decision_spec: DecisionSpec | None = None,
    ) -> TaskBaseline:
        """Create a baseline whose `metrics` are fixed thresholds: a worse value blocks, with no test."""
        if not fingerprint and not decision_spec:
            raise ValueError("A canary baseline needs a fingerprint or a decision_spec.")
        baseline = self.create_capability_baseline(
            task_id, metrics, metric_stds, metric_is_rate, sample_size, task_name
        )
        baseline.attribute_to(fingerprint, decision_spec)
        baseline.make_canary()
        return baseline

    def try_promote(
        self,
        task_id: str,
        current_metrics: MetricValues,
        metric_stds: MetricStds = None,
        sample_size: int = 1,
        fingerprint: str | None = None,
        decision_spec: DecisionSpec | None = None,
    ) -> tuple[bool, str]:
        """Promote `current_metrics` if the promotion policy allows it. Return whether it did, and the reason."""
        from tracelens.baselines.promotion import find_rejection_reason  # imports NumPy

        baseline = self.get_baseline(task_id)
        if baseline is None:
            return False, "No baseline exists"
        candidate_metrics = _build_metrics(current_metrics, metric_stds, sample_size)
        if reason := find_rejection_reason(baseline, candidate_metrics):
            return False, reason
        self.update_baseline(task_id, candidate_metrics)
        _record_promotion(baseline, "auto", fingerprint, decision_spec)
        return True, "Promoted: the improvement meets the policy"

    def force_promote(
        self,
        task_id: str,
        current_metrics: MetricValues,
        metric_stds: MetricStds = None,
        sample_size: int = 1,
        reason: str = "manual",
        fingerprint: str | None = None,
        decision_spec: DecisionSpec | None = None,
    ) -> TaskBaseline:
        """Make `current_metrics` the baseline and the reference level, regardless of the policy.

        Raise `ValueError` if `task_id` has no baseline.
        """
        if task_id not in self._baselines:
            raise ValueError(f"No baseline exists for task {task_id!r}. Create one with update_baseline.")
        baseline = self.update_baseline(task_id, current_metrics, metric_stds, sample_size, reason=reason)
        _record_promotion(baseline, reason, fingerprint, decision_spec)
        return baseline

    def _read_file(self) -> dict[str, TaskBaseline]:
        return read_baselines(self.baselines_path) if self.baselines_path.exists() else {}

    def _reset_baselines(self, baselines: dict[str, TaskBaseline]) -> None:
        """Set the baselines, and the snapshots against which `save` detects changes."""
        self._baselines = baselines
        self._snapshots = {task_id: encode_record(baseline) for task_id, baseline in baselines.items()}


def _inherits_reference(baseline: TaskBaseline, previous: TaskBaseline) -> bool:
    if baseline.reference or baseline.is_canary:
        return False
    has_new_reason = baseline.update_reason not in (None, previous.update_reason)
    return not has_new_reason and not baseline.identity.differs_from(previous.identity)


def _record_promotion(
    baseline: TaskBaseline, reason: str, fingerprint: str | None, decision_spec: DecisionSpec | None
) -> None:
    baseline.attribute_to(fingerprint, decision_spec)
    baseline.last_promoted_at = get_current_time()
    baseline.last_promotion_reason = reason
    baseline.promotion_count += 1


def _build_metrics(
    values: MetricValues, stds: MetricStds, sample_size: int, is_rate: Mapping[str, bool] | None = None
) -> dict[str, MetricBaseline]:
    stds = stds or {}
    is_rate = is_rate or {}
    metrics = {}
    for name, value in values.items():
        if isinstance(value, MetricBaseline):
            metrics[name] = value
        else:
            metrics[name] = MetricBaseline(
                metric_name=name,
                baseline_value=value,
                std_deviation=stds.get(name) or 0.0,
                sample_size=sample_size,
                is_rate=is_rate.get(name),
            )
    return metrics


def _acquire_write_lock(path: Path) -> AbstractContextManager[None]:
    ensure_writable(path)
    return lock_file(path, timeout_seconds=_LOCK_TIMEOUT_SECONDS, in_same_directory=True)

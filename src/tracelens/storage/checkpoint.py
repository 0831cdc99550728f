"""The checkpoint: an append-only JSON Lines file from which an interrupted run resumes.

The first line is a header that identifies the run. Each later line is a finished trial, the hashes of newly
imported source files, or the marker that the run is complete.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from tracelens.core.provenance import Component, RunProvenance, file_hash
from tracelens.core.serialization import encode_record
from tracelens.core.task import Task
from tracelens.core.trial import Trial, TrialBatch, TrialKey, TrialStatus
from tracelens.storage.source_hashes import ProjectModuleTracker, hash_source_files
from tracelens.support.errors import InputError
from tracelens.support.files import ensure_writable, lock_file, write_atomically
from tracelens.support.formatting import format_list
from tracelens.support.redaction import redact_bytes
from tracelens.support.validation import validate_model

FORMAT_VERSION = 1
_HEADER_PREFIX = b'{"traceward_checkpoint": '
_FINISHED_MARKER = b'{"finished": true}\n'
_MIN_FSYNC_INTERVAL_SECONDS = 1.0


class CheckpointError(InputError):
    """The checkpoint is damaged, cannot be written, or belongs to another run."""


class CheckpointEntry(NamedTuple):
    line_number: int
    offset: int
    fields: dict[str, Any]


@dataclass
class _TrialOffsets:
    """The file offset of each trial's latest line."""

    finished: dict[TrialKey, int] = field(default_factory=dict)
    errored: dict[TrialKey, int] = field(default_factory=dict)
    """The trials that ended in an infrastructure error, and so are not finished."""


class Checkpoint:
    """An open checkpoint: reads the trials of earlier invocations, and appends new ones."""

    def __init__(self, path: Path, file: IO[bytes], trial_offsets: _TrialOffsets, fsync_batch_size: int) -> None:
        self._path = path
        self._file = file
        self._trial_offsets = trial_offsets
        self._fsync_batch_size = fsync_batch_size
        self._module_tracker = ProjectModuleTracker()
        self._unsynced_trial_count = 0
        self._last_fsync_time = time.monotonic()
        self._append_source_hashes()

    @property
    def resumed_trial_keys(self) -> list[TrialKey]:
        """The trials that earlier invocations finished."""
        return list(self._trial_offsets.finished)

    def read_trial(self, trial_key: TrialKey) -> Trial:
        return self._read_trial_at(self._trial_offsets.finished[trial_key], trial_key)

    def read_errored_trial(self, trial_key: TrialKey) -> Trial | None:
        """Return the trial if an earlier invocation ended it with an infrastructure error, and otherwise None."""
        offset = self._trial_offsets.errored.get(trial_key)
        return None if offset is None else self._read_trial_at(offset, trial_key)

    def _read_trial_at(self, offset: int, trial_key: TrialKey) -> Trial:
        self._file.seek(offset)
        try:
            return Trial.model_validate(json.loads(self._file.readline()))
        except ValueError as error:
            task_id, _ = trial_key
            raise _build_resume_error(self._path, f"has a damaged trial of {task_id!r}") from error

    def append_trial(self, trial_json: bytes) -> None:
        """Write one trial, unbuffered so that it survives a killed process. A periodic fsync covers power loss."""
        self._append_source_hashes()
        self._unsynced_trial_count += 1
        is_fsync_due = (
            self._unsynced_trial_count >= self._fsync_batch_size
            and time.monotonic() - self._last_fsync_time >= _MIN_FSYNC_INTERVAL_SECONDS
        )
        self._append_line(trial_json + b"\n", fsync=is_fsync_due)
        if is_fsync_due:
            self._unsynced_trial_count = 0
            self._last_fsync_time = time.monotonic()

    def mark_finished(self) -> None:
        """Append the marker that makes the next run start from the beginning instead of resuming."""
        self._append_line(_FINISHED_MARKER)

    def _append_source_hashes(self) -> None:
        if module_paths := self._module_tracker.find_new_modules():
            source_hashes = hash_source_files(module_paths.values(), self._path.parent)
            self._append_line(json.dumps({"sources": source_hashes}).encode() + b"\n")

    def _append_line(self, line: bytes, fsync: bool = False) -> None:
        """Write all of `line` or none of it: a partial line followed by another would make the file unreadable."""
        descriptor = self._file.fileno()
        original_size = os.lseek(descriptor, 0, os.SEEK_END)
        try:
            while line:
                written_byte_count = os.write(descriptor, line)
                line = line[written_byte_count:]
            if fsync:
                os.fsync(descriptor)
        except OSError as error:
            os.ftruncate(descriptor, original_size)
            raise CheckpointError(
                f"Cannot write the checkpoint {self._path}: {error.strerror}. "
                "Free disk space, and the same command resumes."
            ) from error


@contextmanager
def open_checkpoint(
    path: Path, provenance: RunProvenance, tasks: list[Task], fsync_batch_size: int
) -> Iterator[Checkpoint]:
    """Lock `path`, and resume the unfinished run in it or start a new one."""
    path = path.absolute()
    ensure_writable(path)
    identity = provenance.identity | {"shard": str(provenance.shard) if provenance.shard else None}
    with lock_file(path, timeout_seconds=0, in_same_directory=True):
        has_content = path.exists() and path.stat().st_size > 0
        trial_offsets = _prepare_resume(path, identity) if has_content else _TrialOffsets()
        if not trial_offsets.finished:
            write_atomically(path, _encode_header(identity, provenance, tasks))
        with path.open("a+b") as file:
            yield Checkpoint(path, file, trial_offsets, fsync_batch_size)


def is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER_PREFIX)) == _HEADER_PREFIX


def read_checkpoint(path: Path) -> tuple[dict[str, Any], Iterator[CheckpointEntry]]:
    """Return the header's fields and an iterator over the later lines. A truncated last line is omitted."""
    if not is_checkpoint(path):
        raise CheckpointError(f"{path} is not a Traceward checkpoint. Choose another path, or delete it.")
    entries = _read_entries(path)
    header = next(entries, None)
    return (header.fields if header else {}), entries


def _read_entries(path: Path) -> Iterator[CheckpointEntry]:
    with path.open("rb") as file:
        offset = 0
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                fields = dict(json.loads(line))
            except (ValueError, TypeError) as error:
                raise _build_resume_error(path, f"is damaged at line {line_number}") from error
            yield CheckpointEntry(line_number, offset, fields)
            offset += len(line)


def _encode_header(identity: dict[str, Any], provenance: RunProvenance, tasks: list[Task]) -> bytes:
    identity_json = json.dumps(identity).encode()
    batch = TrialBatch(batch_id=provenance.run_id, provenance=provenance, tasks=tasks)
    batch_json = redact_bytes(encode_record(batch))
    return b'%s%d, "identity": %s, "run": %s}\n' % (_HEADER_PREFIX, FORMAT_VERSION, identity_json, batch_json)


def _prepare_resume(path: Path, identity: dict[str, Any]) -> _TrialOffsets:
    """Return the offsets of the trials to resume from, and remove a truncated last line."""
    header, entries = read_checkpoint(path)
    if header.get("traceward_checkpoint", FORMAT_VERSION) != FORMAT_VERSION:
        raise _build_resume_error(path, "was written by a newer Traceward")
    if _has_finished_marker(path):
        return _TrialOffsets()
    trial_offsets = _TrialOffsets()
    source_hashes: dict[str, str] = {}
    last_line_offset = 0
    for _, offset, fields in entries:
        last_line_offset = offset
        source_hashes |= fields.get("sources", {})
        if "task_id" in fields:
            is_errored = fields.get("status") == TrialStatus.INFRA_ERROR
            offsets = trial_offsets.errored if is_errored else trial_offsets.finished
            offsets[fields["task_id"], fields.get("run_index", 0)] = offset
    if not trial_offsets.finished:
        return _TrialOffsets()
    _require_same_run(path, header.get("identity", {}), identity, source_hashes)
    _truncate_after_line(path, last_line_offset)
    return trial_offsets


def _has_finished_marker(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-len(_FINISHED_MARKER), os.SEEK_END)
        return file.read() == _FINISHED_MARKER


def _truncate_after_line(path: Path, line_offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(line_offset)
        file.truncate(line_offset + len(file.readline()))


def _require_same_run(
    path: Path, stored_identity: dict[str, Any], identity: dict[str, Any], source_hashes: dict[str, str]
) -> None:
    if "deciding_graders" not in stored_identity:  # an older checkpoint, which also hashed built-in components
        identity = identity | {"deciding_graders": None}
        stored_identity = stored_identity | {
            "adapter": _omit_built_in_source_hash(stored_identity.get("adapter", {})),
            "graders": [_omit_built_in_source_hash(grader) for grader in stored_identity.get("graders", [])],
        }
    changed_fields = [name.replace("_", " ") for name, value in identity.items() if stored_identity.get(name) != value]
    changed_files = [name for name, digest in source_hashes.items() if file_hash(path.parent / name) != digest]
    if changes := changed_fields + changed_files:
        raise _build_resume_error(
            path, f"contains an unfinished run that does not match this one (changed: {format_list(changes)})"
        )


def _omit_built_in_source_hash(component_fields: dict[str, Any]) -> dict[str, Any]:
    return validate_model(Component, component_fields, "the checkpoint's header").source_identity


def _build_resume_error(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint {path} {reason}. Delete it to start again, or choose another path.")

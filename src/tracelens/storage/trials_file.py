"""The trials file: a `TrialBatch` as one JSON document, laid out so that it can be streamed.

    {"trials":[
    {"trial_id": ...},      one trial per line
    {"trial_id": ...}
    ],"batch_id": ...}      the other fields of the batch

The readers also accept a checkpoint, and a batch in any other JSON layout.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fstat
from pathlib import Path
from typing import IO, NamedTuple

from pydantic import ValidationError

from tracelens.core.provenance import RunProvenance
from tracelens.core.saved_run import TrialSequence
from tracelens.core.serialization import encode_record
from tracelens.core.task import Task
from tracelens.core.trial import Trial, TrialBatch
from tracelens.storage.checkpoint import is_checkpoint, read_checkpoint
from tracelens.support.errors import InputError
from tracelens.support.files import open_atomic, remove_orphaned_temp_files
from tracelens.support.formatting import format_count
from tracelens.support.json_reader import parse_json_source, read_json
from tracelens.support.redaction import redact_bytes, register_public_names
from tracelens.support.validation import validate_model

_HEADER = b'{"trials":['
_FOOTER_PREFIX = b"],"
_TRIAL_PREFIX = b'{"trial_id"'
_LINE_TERMINATORS = b",\r\n"
_READ_BUFFER_BYTES = 2**16


class TrialsWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._separator = b"\n"

    def write_trial(self, trial_json: bytes) -> None:
        self._file.write(self._separator + trial_json)
        self._separator = b",\n"


@contextmanager
def open_trials_writer(path: Path, provenance: RunProvenance, tasks: list[Task]) -> Iterator[TrialsWriter]:
    """Stream trials to `path`, which is replaced atomically on exit. `provenance` is serialized only then."""
    with open_atomic(path) as file:
        remove_orphaned_temp_files(file)
        file.write(_HEADER)
        file.flush()
        yield TrialsWriter(file)
        file.write(b"\n" + _encode_footer(provenance, tasks) + b"\n")


def _encode_footer(provenance: RunProvenance, tasks: list[Task]) -> bytes:
    batch = TrialBatch(
        batch_id=provenance.run_id,
        started_at=provenance.started_at,
        completed_at=provenance.completed_at,
        provenance=provenance,
        tasks=tasks,
    )
    other_fields = encode_record(batch).removeprefix(b"{").replace(b'"trials":[],', b"", 1)
    return _FOOTER_PREFIX + redact_bytes(other_fields)


@dataclass
class SavedRun:
    trials: TrialSequence
    provenance: RunProvenance | None
    tasks: list[Task]


def open_trials(path: Path) -> SavedRun:
    """Open a trials file or a checkpoint. Trials are read on access, unless the file has another JSON layout."""
    batch, trials = _open_batch(path)
    return SavedRun(trials, batch.provenance, batch.tasks)


def read_trials(path: str | PathLike[str]) -> TrialBatch:
    """Read all trials of a trials file or a checkpoint into memory."""
    batch, trials = _open_batch(Path(path))
    batch.trials = list(trials)
    return batch


class _LinePosition(NamedTuple):
    line_number: int
    offset: int


class _FileIndex(NamedTuple):
    batch_fields: object
    """The parsed JSON of the batch, with an empty list of trials."""
    trial_positions: list[_LinePosition]


class _LazyTrials:
    """A `TrialSequence` that reads each trial from disk on access, and caches none."""

    def __init__(self, path: Path, positions: list[_LinePosition]) -> None:
        self._display_path = path
        self._path = path.absolute()
        self._inode = path.stat().st_ino
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Trial:
        [trial] = self._read_trials([self._positions[index]])
        return trial

    def __iter__(self) -> Iterator[Trial]:
        return self._read_trials(self._positions)

    def _read_trials(self, positions: Iterable[_LinePosition]) -> Iterator[Trial]:
        with self._path.open("rb", buffering=_READ_BUFFER_BYTES) as file:
            if fstat(file.fileno()).st_ino != self._inode:
                raise InputError(f"{self._display_path} was replaced while it was being read. Run the command again.")
            for line_number, offset in positions:
                file.seek(offset)
                yield self._parse_trial(file.readline().rstrip(_LINE_TERMINATORS), line_number)

    def _parse_trial(self, line: bytes, line_number: int) -> Trial:
        try:
            return Trial.model_validate_json(line)
        except ValidationError:  # the slower parser allows deeper nesting, and reports the error's location
            fields = _parse_line(line, self._display_path, line_number)
            return validate_model(Trial, fields, f"{self._display_path}, line {line_number}")


def _open_batch(path: Path) -> tuple[TrialBatch, TrialSequence]:
    index = _index_checkpoint(path) if is_checkpoint(path) else _index_trials_file(path)
    batch_fields = index.batch_fields if index else read_json(path, reject_duplicate_keys=False)
    if not isinstance(batch_fields, dict) or "trials" not in batch_fields:
        raise InputError(
            f"{path} contains no trials. Pass the file that `tracelens run --save-trials` wrote, or a checkpoint."
        )
    batch = validate_model(TrialBatch, batch_fields, str(path))
    register_public_names({trial.task_id for trial in batch.trials} | {task.task_id for task in batch.tasks})
    trials = _LazyTrials(path, index.trial_positions) if index else batch.trials
    return batch, trials


def _index_checkpoint(path: Path) -> _FileIndex:
    header, entries = read_checkpoint(path)
    positions = {}
    for line_number, offset, fields in entries:
        if "task_id" in fields:
            # A trial that ran again after an infrastructure error has two lines. The later one wins.
            positions[fields["task_id"], fields.get("run_index")] = _LinePosition(line_number, offset)
    return _FileIndex({**header.get("run", {}), "trials": []}, list(positions.values()))


def _index_trials_file(path: Path) -> _FileIndex | None:
    """Locate each trial's line without parsing it. Return None if `path` does not have the streaming layout."""
    if not path.is_file():
        return None
    with path.open("rb", buffering=_READ_BUFFER_BYTES) as file:
        if file.readline(len(_HEADER + b"\r\n")).rstrip(b"\r\n") != _HEADER:
            return None
        positions: list[_LinePosition] = []
        offset = file.tell()
        for line_number, line in enumerate(file, 2):
            if line.startswith(_FOOTER_PREFIX):
                return _FileIndex(_parse_line(_HEADER + line + file.read(), path, line_number), positions)
            if not line.endswith(b"\n") and line.startswith(b'{"'):
                break
            if not _is_trial_line(line):
                return None
            positions.append(_LinePosition(line_number, offset))
            offset += len(line)
    raise InputError(f"{path} is truncated after {format_count(len(positions), 'trial')}. Copy or download it again.")


def _is_trial_line(line: bytes) -> bool:
    # Only the tail is stripped, because stripping the line would copy a whole transcript.
    return line.startswith(_TRIAL_PREFIX) and line[-4:].rstrip(_LINE_TERMINATORS).endswith(b"}")


def _parse_line(line: bytes, path: Path, line_number: int) -> object:
    try:
        return parse_json_source(line.decode(), path, line_number, reject_duplicate_keys=False)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, line {line_number}: this is not UTF-8 text.") from error

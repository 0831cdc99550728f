"""Reads and writes the baselines file: one JSON object that maps task ids to baselines."""

import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from tracelens.baselines.layout import format_file
from tracelens.baselines.records import TaskBaseline
from tracelens.support.conflict_markers import MergeConflictError
from tracelens.support.errors import InputError
from tracelens.support.files import read_text, write_atomically
from tracelens.support.garbage_collection import pause_garbage_collection
from tracelens.support.json_reader import read_json
from tracelens.support.redaction import redact_bytes, register_environment_secrets, register_public_names
from tracelens.support.validation import validate_model


@pause_garbage_collection()
def read_baselines(path: Path) -> dict[str, TaskBaseline]:
    """Return the baselines in `path` by task id. Raise `InputError` if the file is invalid."""
    try:
        document = read_json(path)
    except MergeConflictError as error:
        checkout_command = shlex.join(["git", "checkout", "--theirs", str(path)])
        raise InputError(
            f"{error} Or take one side with `{checkout_command}`, run again, and save the other side's tasks."
        ) from error
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a baselines file: expected a JSON object that maps task ids to baselines.")
    if "task_summaries" in document and "total_trials" in document:
        raise InputError(f"{path} is a results file. Create baselines from it with `tracelens baseline save`.")
    baselines = {key: validate_model(TaskBaseline, entry, f"{path}, task {key!r}") for key, entry in document.items()}
    for key, baseline in baselines.items():
        if key != baseline.task_id:
            raise InputError(f"{path}: the entry {key!r} has task_id {baseline.task_id!r}. The two must be equal.")
    return dict(sorted(baselines.items()))


def write_baselines(path: Path, baselines: Mapping[str, TaskBaseline], changed_ids: Collection[str]) -> None:
    """Write `baselines`. All except `changed_ids` must equal their entries in `path`, whose text is retained."""
    text = format_file(read_text(path) if path.is_file() else "", baselines, changed_ids)
    register_environment_secrets()
    register_public_names(baselines)
    write_atomically(path, redact_bytes(text.encode(errors="backslashreplace")))

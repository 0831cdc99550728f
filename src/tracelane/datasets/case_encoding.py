"""The JSON encoding of a case, for upload and storage. Commands import this module without the `gateway` extra."""

import json
from typing import Any, NamedTuple

from tracelens.core.task import Task
from tracelens.loaders.base import LoadedEvalSet, serialize_task
from tracelens.support.errors import InputError

SOURCE_KEYS = ("trace_id", "span_id")
"""The keys of a case's metadata that identify the span from which it was made."""
GENERATED_ID_KEY = "has_generated_id"

_MAX_CASE_LENGTH = 2**20
_MAX_TASK_ID_LENGTH = 512

type EncodedCase = tuple[str, str]
"""A task id, and the task as JSON."""


class ImportedCase(NamedTuple):
    task_id: str
    task_json: str
    has_generated_id: bool
    """Whether the id was derived from the input, so that another case can have it by coincidence."""


def get_prompt_variables(task: Task) -> dict[str, Any]:
    """Return the prompt variables of `task`. They are part of `input_data`, so that the task id depends on them."""
    variables = task.input_data.get("variables")
    return variables if isinstance(variables, dict) else {}


def encode_case(task: Task) -> EncodedCase:
    """Return the id and the JSON of `task`. Raise `InputError` if either is too long, or the id contains a NUL."""
    task_json = json.dumps(serialize_task(task), ensure_ascii=False)
    if len(task_json) > _MAX_CASE_LENGTH:
        raise InputError(
            f"The case {task.name[:80]!r} is too large: {len(task_json):,} characters. A case may have 1 MiB."
        )
    if len(task.task_id) > _MAX_TASK_ID_LENGTH:
        raise InputError(f"The task_id {task.task_id[:80]!r}... is over {_MAX_TASK_ID_LENGTH} characters. Shorten it.")
    if "\0" in task.task_id:
        raise InputError(f"The task_id {task.task_id[:80]!r} contains a NUL character. Remove it.")
    return task.task_id, task_json


def encode_new_case(task: Task, source_location: str) -> EncodedCase:
    """Validate the assertions of a task that is being imported, and encode it."""
    if task.has_assertions:
        from tracelens.graders.assertions import validate_case_assertions  # imports the graders

        validate_case_assertions(task, source_location)
    return encode_case(task)


def encode_eval_set(eval_set: LoadedEvalSet) -> list[ImportedCase]:
    cases = []
    for task in eval_set.tasks:
        source_location = eval_set.source_locations.get(task.task_id) or f"task {task.task_id!r}"
        cases.append(ImportedCase(*encode_new_case(task, source_location), task.task_id in eval_set.generated_task_ids))
    return cases


def encode_import_line(case: ImportedCase) -> bytes:
    """Return `case` as a line of the import format "tasks"."""
    marker = f', "{GENERATED_ID_KEY}": true' if case.has_generated_id else ""
    return f"{case.task_json.removesuffix('}')}{marker}}}\n".encode()

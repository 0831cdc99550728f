"""Selects the metadata that may fill a prompt. The expected output may not, since the model would only repeat it."""

from collections.abc import Collection
from typing import Any

from tracelens.core.expected_columns import is_expected_column, select_expected_candidates
from tracelens.core.task import Task
from tracelens.support.errors import InputError


def get_metadata_variables(task: Task) -> dict[str, Any]:
    reference_columns = _find_reference_columns(task)
    return {name: value for name, value in task.metadata.items() if name not in reference_columns}


def reject_reference_variables(task: Task, variable_names: Collection[str]) -> None:
    """Raise `InputError` if only the expected output of `task` could fill one of `variable_names`."""
    for column in _find_reference_columns(task):
        if column in variable_names and column not in task.input_data:
            raise InputError(
                f"Task {task.task_id!r}: the prompt's variable {column!r} is the expected output, which the model "
                "must not receive. Rename the column and the variable if it is an input, or remove it from the prompt."
            )


def _find_reference_columns(task: Task) -> list[str]:
    if task.expectation is None or task.expectation.expected_output is None:
        return select_expected_candidates(task.metadata)
    expected_output = task.expectation.expected_output
    return [name for name, value in task.metadata.items() if is_expected_column(name) and value == expected_output]

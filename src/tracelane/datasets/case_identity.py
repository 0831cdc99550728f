"""Decides whether a new case is an edit of a stored one. A generated id covers only the name and the input."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from sqlalchemy import Connection

from tracelane.datasets.case_encoding import SOURCE_KEYS, EncodedCase, ImportedCase, encode_case, get_prompt_variables
from tracelane.datasets.cases import upsert_cases
from tracelane.datasets.service import get_dataset
from tracelane.store.datasets import find_current_cases, get_current_cases, list_cases
from tracelens.core.record import canonical_json
from tracelens.core.task import Task
from tracelens.loaders.columns import is_variable_column
from tracelens.support.formatting import format_value

_GENERATED_ID = re.compile(r"(.*-[0-9a-f]{10})(-\d+)?")
_SEARCH_TOKEN = re.compile(r"[^\W\d]+")
_MAX_SEARCH_LENGTH = 200


def import_cases(
    connection: Connection, tenant_id: str, dataset_id: str, cases: Sequence[ImportedCase]
) -> dict[str, int]:
    """Upsert `cases`. A case with a generated id replaces only a stored case that has the same variable columns."""
    dataset = get_dataset(connection, tenant_id, dataset_id)
    generated_cases = [case for case in cases if case.has_generated_id]
    current_cases = get_current_cases(connection, dataset.id, [case.task_id for case in generated_cases])
    conflicting_cases = [
        case
        for case in dict.fromkeys(generated_cases)
        if case.task_id in current_cases and _has_other_variables(current_cases[case.task_id].task, case.task_json)
    ]
    renamed_cases: dict[ImportedCase, EncodedCase] = {}
    if conflicting_cases:
        claimed_ids = {case.task_id for case in set(cases).difference(conflicting_cases)}
        stored_json_by_id = {case.task_id: case.task for case in list_cases(connection, dataset.id, snapshot=None)}
        renamed_cases = _rename_cases(conflicting_cases, stored_json_by_id, claimed_ids)
    encoded_cases = [renamed_cases.get(case) or (case.task_id, case.task_json) for case in cases]
    return upsert_cases(connection, tenant_id, dataset_id, encoded_cases)


def find_equivalent_task(connection: Connection, dataset_id: str, task: Task) -> Task | None:
    """Return an imported case that sends a model the same messages, tools and variables as `task`, from a trace."""
    # Letters are stored unescaped, so the longest word narrows the search however the case's JSON is written.
    tokens = _SEARCH_TOKEN.findall(str(task.chat_messages[-1].get("content") or ""))
    search_text = max(tokens, key=len, default="")[:_MAX_SEARCH_LENGTH]
    for case in find_current_cases(connection, dataset_id, search_text):
        candidate = Task.model_validate_json(case.task)
        if "span_id" in candidate.metadata or candidate.is_conversation:
            continue
        if _list_messages(candidate) != task.chat_messages or candidate.chat_tools not in (None, task.chat_tools):
            continue
        if not _has_conflict(candidate.metadata | get_prompt_variables(candidate), get_prompt_variables(task)):
            return candidate
    return None


def _rename_cases(
    cases: Sequence[ImportedCase], stored_json_by_id: Mapping[str, str], claimed_ids: set[str]
) -> dict[ImportedCase, EncodedCase]:
    """Give each case the id of a stored case with its input and variables, or else the next unused occurrence."""
    base_ids = {_get_base_id(case.task_id) for case in cases}
    stored_ids_by_identity = defaultdict(list)
    for task_id, task_json in reversed(list(stored_json_by_id.items())):
        if _get_base_id(task_id) in base_ids and task_id not in claimed_ids:
            stored_ids_by_identity[_build_identity(task_id, task_json)].append(task_id)
    used_ids = claimed_ids.union(stored_json_by_id)
    occurrences = {base_id: count(2) for base_id in base_ids}
    renamed_cases = {}
    for case in cases:
        task = Task.model_validate_json(case.task_json)
        if stored_ids := stored_ids_by_identity[_build_identity(case.task_id, case.task_json)]:
            task.task_id = stored_ids.pop()
        else:
            base_id = _get_base_id(case.task_id)
            candidate_ids = (f"{base_id}-{occurrence}" for occurrence in occurrences[base_id])
            task.task_id = next(task_id for task_id in candidate_ids if task_id not in used_ids)
        renamed_cases[case] = encode_case(task)
    return renamed_cases


def _get_base_id(task_id: str) -> str:
    match = _GENERATED_ID.fullmatch(task_id)
    return match[1] if match else task_id


def _build_identity(task_id: str, task_json: str) -> tuple[str, str]:
    return _get_base_id(task_id), canonical_json(_read_variables(task_json))


def _read_variables(task_json: str) -> dict[str, str]:
    metadata = json.loads(task_json)["metadata"]
    return {
        name: format_value(metadata[name]) for name in metadata if name not in SOURCE_KEYS and is_variable_column(name)
    }


def _has_other_variables(stored_json: str, new_json: str) -> bool:
    return stored_json != new_json and _has_conflict(_read_variables(stored_json), _read_variables(new_json))


def _has_conflict(stored_values: Mapping[str, Any], new_values: Mapping[str, Any]) -> bool:
    """Return whether a name has two values. A column that was added or removed is an edit, and no conflict."""
    shared_names = stored_values.keys() & new_values.keys()
    return any(format_value(stored_values[name]) != format_value(new_values[name]) for name in shared_names)


def _list_messages(task: Task) -> list[Any]:
    return [message for message in task.chat_messages if message["role"] not in ("system", "developer")]

"""The base classes of task loaders, which list directories, generate task ids and reject duplicates."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from tracelens.core.expected_columns import is_expected_column
from tracelens.core.record import canonical_json, compute_sha256
from tracelens.core.task import EvalSet, Task, TaskExpectation
from tracelens.loaders.columns import DEFAULT_INPUT_FIELD, TEXT_FIELDS, ColumnOptions, describe_columns
from tracelens.loaders.row_parser import RowParser, RowTable, inline_text_files
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.files import read_bytes
from tracelens.support.formatting import format_count, normalize_field_name
from tracelens.support.garbage_collection import pause_garbage_collection
from tracelens.support.validation import validate_model

StrPath = str | PathLike[str]

MISSING_TASK_IDS = (None, "")

# Hidden files, and the lock file that Excel creates next to an open workbook.
_IGNORED_NAME_PREFIXES = (".", "~$")
_MAX_SLUG_LENGTH = 32
_DIGEST_LENGTH = 10
# Replaces every byte but an ASCII letter or a digit with a space. It is several times faster than a regex.
_SLUG_TRANSLATION = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))


class LoadedEvalSet(EvalSet):
    generated_task_ids: set[str] = Field(default_factory=set, exclude=True, repr=False)
    """The ids that the loader derived, for rows that had none."""


class TaskLoader(ABC):
    @abstractmethod
    def load(self, source: StrPath) -> list[Task]: ...

    @abstractmethod
    def save(self, tasks: Sequence[Task], destination: StrPath) -> None: ...


class FileLoader(TaskLoader):
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        input_field: str = DEFAULT_INPUT_FIELD,
        metadata_fields: Sequence[str] | None = None,
        expected_field: str | None = None,
    ) -> None:
        self.input_field = input_field
        self.metadata_fields = None if metadata_fields is None else list(metadata_fields)
        self.expected_field = expected_field

    @property
    def options(self) -> ColumnOptions:
        return ColumnOptions(self.input_field, self.metadata_fields, self.expected_field)

    @abstractmethod
    def read_tables(self, data: bytes, path: Path) -> Iterable[RowTable]:
        """Return the rows in `data`, which is the content of `path`."""

    def load(self, source: StrPath) -> list[Task]:
        """Return the tasks of a file, or of all matching files under a directory. Raise `InputError` if invalid."""
        return self.load_eval_set(Path(source)).tasks

    def load_eval_set(self, source: Path) -> LoadedEvalSet:
        builder = _EvalSetBuilder(self.options)
        with pause_garbage_collection():
            for path in self._list_files(source):
                for table in self.read_tables(read_bytes(path), path):
                    builder.add_table(table, path.parent)
            return builder.build(source)

    def parse_eval_set(self, data: bytes, file_name: Path) -> LoadedEvalSet:
        """Return the eval set in an uploaded file. It reads nothing from disk."""
        builder = _EvalSetBuilder(self.options)
        for table in self.read_tables(data, file_name):
            builder.add_table(table, directory=None)
        return builder.build(file_name)

    def save(self, tasks: Sequence[Task], destination: StrPath) -> None:
        raise InputError(f"Cannot write {destination} in this format. Use the suffix .json, .jsonl, .csv or .yaml.")

    def _list_files(self, source: Path) -> list[Path]:
        if not source.is_dir():
            return [source]
        return sorted(
            path
            for path in source.rglob("*")
            if path.suffix.lower() in self.suffixes and path.is_file() and not _is_ignored(path.relative_to(source))
        )


class _EvalSetBuilder:
    def __init__(self, options: ColumnOptions) -> None:
        self._options = options
        self._tasks: list[Task] = []
        self._tables: list[tuple[RowTable, list[int]]] = []
        """Each table, with the indexes of its rows that became tasks."""
        self._source_locations: dict[str, str] = {}
        self._generated_id_counts: Counter[str] = Counter()
        self._generated_task_ids: set[str] = set()
        # These are dicts in order to preserve the order of the columns.
        self._columns: dict[str, None] = {}
        self._input_columns: dict[str, None] = {}
        self._expected_columns: dict[str, None] = {}
        self._skipped_count = 0

    def add_table(self, table: RowTable, directory: Path | None) -> None:
        parser = RowParser(table, self._options)
        fields_by_index = parser.parse_rows()
        for fields in fields_by_index.values():
            if fields.get("task_id") in MISSING_TASK_IDS:
                fields["task_id"] = _generate_task_id(fields, self._generated_id_counts)
                self._generated_task_ids.add(fields["task_id"])
        tasks = _validate_tasks(fields_by_index, table)
        self._tables.append((table, list(fields_by_index)))
        self._tasks += tasks
        for index, task in zip(fields_by_index, tasks, strict=True):
            if task.assertions or task.turns or task.user:
                self._prepare_assertions(task, table.get_location(index), directory)
        self._columns |= dict.fromkeys(parser.layout.columns)
        self._input_columns |= dict.fromkeys(parser.input_columns)
        self._expected_columns |= dict.fromkeys(parser.expected_columns)
        self._skipped_count += parser.skipped_count

    def build(self, source: Path) -> LoadedEvalSet:
        self._reject_duplicate_ids()
        if self._tasks:
            self._validate_column_options(source)
        if self._options.expected_field is not None:
            _assign_expected_outputs(self._tasks, self._options.expected_field, source)
        notices = [describe_columns(list(self._input_columns), list(self._expected_columns))]
        if self._skipped_count:
            notices.append(f"skipped {format_count(self._skipped_count, 'archived item')}")
        return LoadedEvalSet.model_construct(
            name=source.stem,
            tasks=self._tasks,
            column_summary="; ".join(filter(None, notices)) or None,
            source_locations=self._source_locations,
            generated_task_ids=self._generated_task_ids,
        )

    def _reject_duplicate_ids(self) -> None:
        if len({task.task_id for task in self._tasks}) == len(self._tasks):
            return
        locations = (table.get_location(index) for table, indexes in self._tables for index in indexes)
        locations_by_task_id: dict[str, str] = {}
        for task, location in zip(self._tasks, locations, strict=True):
            if task.task_id in locations_by_task_id:
                raise InputError(
                    f"{location}: duplicate task id {task.task_id!r}, "
                    f"first used in {locations_by_task_id[task.task_id]}. Each task_id must be unique."
                )
            locations_by_task_id[task.task_id] = location

    def _prepare_assertions(self, task: Task, source_location: str, directory: Path | None) -> None:
        self._source_locations[task.task_id] = source_location
        try:
            for assertions in (task.assertions, *(turn.assertions for turn in task.turns)):
                inline_text_files(assertions, directory)
        except InputError as error:
            raise InputError(f"{source_location}: {error}") from error

    def _validate_column_options(self, source: Path) -> None:
        input_field, metadata_fields, _ = self._options
        if not self._columns:
            explanation = f"has no effect on {source}, because its tasks have input_data and no columns. Remove it"
            if input_field not in (DEFAULT_INPUT_FIELD, "input_data"):
                raise InputError(f"--input-field {input_field!r} {explanation}.")
            if metadata_fields is not None:
                raise InputError(f"--metadata-fields {explanation}.")
        for name in metadata_fields or ():
            if name not in self._columns and not any(name in task.metadata for task in self._tasks):
                hint = suggest_closest(name, self._columns)
                raise InputError(f"{source} has no column {name!r} to keep as metadata.{hint}")


def parse_task(fields: dict[str, Any], source_location: str, generated_id_counts: Counter[str]) -> Task:
    """Validate `fields` as a task, and generate its id if it has none.

    Pass the same `generated_id_counts` for all tasks of an eval set, so that duplicates get distinct ids.
    """
    if fields.get("task_id") in MISSING_TASK_IDS:
        fields["task_id"] = _generate_task_id(fields, generated_id_counts)
    return validate_model(Task, fields, source_location)


def serialize_task(task: Task) -> dict[str, Any]:
    """Return the fields to save. An unset `timeout_seconds` is omitted, since a saved default would take effect."""
    fields = task.to_dict()
    if task.own_timeout is None:
        del fields["timeout_seconds"]
    return fields


def _validate_tasks(fields_by_index: dict[int, dict[str, Any]], table: RowTable) -> list[Task]:
    Task.model_rebuild()
    try:
        return list(map(Task.__pydantic_validator__.validate_python, fields_by_index.values()))
    except ValidationError:  # locations are costly, so only a second pass has them
        return [validate_model(Task, fields, table.get_location(index)) for index, fields in fields_by_index.items()]


def _assign_expected_outputs(tasks: list[Task], column: str, source: StrPath) -> None:
    """Take each task's expected output from `column`, and from no other column if that has no value."""
    expected_outputs = [_get_column_value(task, column) for task in tasks]
    if tasks and all(expected_output is None for expected_output in expected_outputs):
        hint = suggest_closest(column, {name for task in tasks for name in task.metadata} - {column})
        raise InputError(f"--expected-field: no task in {source} has a value in the column {column!r}.{hint}")
    for task, expected_output in zip(tasks, expected_outputs, strict=True):
        if expected_output is None:
            task.metadata = {name: value for name, value in task.metadata.items() if not is_expected_column(name)}
            continue
        task.expectation = task.expectation or TaskExpectation()
        if task.expectation.expected_output not in (None, expected_output):
            raise InputError(
                f"Task {task.task_id!r} has both expectation.expected_output and the column {column!r}. Remove one."
            )
        task.expectation.expected_output = expected_output


def _get_column_value(task: Task, column: str) -> Any:
    if column in task.metadata:
        return task.metadata[column]
    parent_column, _, key = column.partition(".")
    if key and isinstance(task.metadata.get(parent_column), dict):
        return task.metadata[parent_column].get(key)
    field_name = normalize_field_name(column)
    return getattr(task, field_name) if field_name in TEXT_FIELDS else None


def _is_ignored(relative_path: Path) -> bool:
    return any(part.startswith(_IGNORED_NAME_PREFIXES) for part in relative_path.parts)


def _generate_task_id(fields: dict[str, Any], generated_id_counts: Counter[str]) -> str:
    """Derive an id from the name and input only, so that it survives reordered rows and an edited expectation."""
    name = str(fields.get("name", ""))
    identity = [name, fields.get("input_data")]
    if fields.get("turns") or fields.get("user"):
        messages = _list_user_texts(fields.get("turns"), fields.get("user"))
        identity.append(messages)
        name = name or " ".join(messages[:1])
    slug_parts = name.lower().encode("ascii", "replace").translate(_SLUG_TRANSLATION).split()
    slug = b"-".join(slug_parts)[:_MAX_SLUG_LENGTH].rstrip(b"-").decode()
    task_id = f"{slug or 'task'}-{compute_sha256(canonical_json(identity))[:_DIGEST_LENGTH]}"
    occurrence = generated_id_counts.get(task_id, 0) + 1
    generated_id_counts[task_id] = occurrence
    return task_id if occurrence == 1 else f"{task_id}-{occurrence}"


def _list_user_texts(turns: Any, user: Any) -> list[str]:
    """Return the scripted messages and the simulated user's instructions, from unvalidated fields."""
    turns = turns if isinstance(turns, list) else []
    texts = [str(turn.get("input") if isinstance(turn, dict) else turn) for turn in turns]
    return [*texts, str(user.get("instructions"))] if isinstance(user, dict) else texts

"""Builds the graders for the `assertions` of tasks and their turns.

An eval set is data, which may come from a download or a tenant. So an assertion never imports code, reads a file or an
environment variable, or chooses the address of a model. The loader has already replaced `rubric_file` by its text.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from tracelens.core.grader import Grader
from tracelens.core.task import EvalSet, Task
from tracelens.graders.base import compile_pattern
from tracelens.graders.registry import GraderContext, build_described_graders
from tracelens.graders.turns import TurnGrader
from tracelens.graders.validation import GradersByTask, validate_assertion, validate_grader_settings
from tracelens.support.errors import InputError

_IMPORT_ERROR = "cannot import code. Use json_schema, or move the check to run.graders"
_CONNECTION_ERROR = "cannot choose where a key is sent. Set it in the `judge` section of the config file"
_ERROR_BY_DATA_KEY = {
    "model_path": _IMPORT_ERROR,
    "output_model": _IMPORT_ERROR,
    "base_url": _CONNECTION_ERROR,
    "api_key_env": _CONNECTION_ERROR,
}
_ERROR_BY_GATEWAY_KEY = {
    **dict.fromkeys(("model_path", "output_model"), "cannot import code. Use json_schema"),
    **dict.fromkeys(
        ("base_url", "api_key_env", "provider", "timeout", "max_retries"),
        "calls models through the gateway's routing. Remove it",
    ),
}
_MAX_COMPOSITE_DEPTH = 20


class AssertionBuilder:
    """Builds each distinct assertion once. Tasks share the graders, and judges share the clients of `context`."""

    def __init__(self, context: GraderContext) -> None:
        self._context = context
        self._graders_by_key: dict[tuple[int | None, str], list[Grader]] = {}

    def build_eval_set_graders(self, eval_set: EvalSet) -> GradersByTask:
        """Return the graders of each task that has assertions. Raise `InputError` for an invalid one."""
        graders_by_task = {}
        for task in eval_set.tasks:
            if task.assertions or (task.turns and task.has_assertions):
                source_location = eval_set.source_locations.get(task.task_id)
                graders_by_task[task.task_id] = self.build_task_graders(task, source_location)
        return graders_by_task

    def build_task_graders(self, task: Task, source_location: str | None) -> list[Grader]:
        task_location = f"task {task.task_id!r}"
        if source_location:
            task_location = f"{source_location}: {task_location}"
        graders = []
        for turn_index, turn in enumerate(task.turns):
            location = f"{task_location}: turns[{turn_index}].assertions"
            graders += self._build_list(turn.assertions, task, location, turn_index)
        return graders + self._build_list(task.assertions, task, f"{task_location}: assertions", turn_index=None)

    def build_graders(self, description: Mapping[str, Any], source_location: str) -> list[Grader]:
        """Build one assertion, which is several graders if it is a contract."""
        reject_restricted_keys(description, source_location, self._context.is_gateway)
        return build_described_graders(description, source_location, self._context)

    def _build_list(
        self, assertions: Sequence[str | dict[str, Any]], task: Task, list_location: str, turn_index: int | None
    ) -> list[Grader]:
        task_graders = []
        for index, description in enumerate(_assign_ids(assertions, turn_index)):
            location = f"{list_location}[{index}]"
            key = (turn_index, repr(description))
            try:
                graders = self._graders_by_key.get(key)
                if graders is None:
                    _reject_null_arguments(description, location)
                    graders = self.build_graders(description, location)
                    validate_grader_settings(graders)
                    if turn_index is not None:
                        graders = [TurnGrader(grader, turn_index) for grader in graders]
                    self._graders_by_key[key] = graders
                for grader in graders:
                    validate_assertion(grader, task)
            except InputError as error:
                message = str(error)
                raise InputError(message if message.startswith(location) else f"{location}: {message}") from None
            task_graders += graders
        return task_graders


class _ValidatingBuilder(AssertionBuilder):
    """Never runs a regular expression, which could backtrack indefinitely in the gateway's process."""

    def build_graders(self, description: Mapping[str, Any], source_location: str) -> list[Grader]:
        reject_restricted_keys(description, source_location, is_gateway=True)
        return build_described_graders(_replace_regex_patterns(description), source_location, self._context)


class _UnusedTransport:
    display_url = "no model"

    async def request(self, body: Any) -> NoReturn:
        raise RuntimeError("a grader that was built for validation cannot call a model")

    async def close(self) -> None:
        """There is no connection."""


def validate_case_assertions(task: Task, source_location: str | None = None) -> None:
    """Raise `InputError` if an assertion of `task` is invalid, or not allowed in a gateway. This performs no I/O."""
    if not task.has_assertions:
        return
    transport = _UnusedTransport()
    builder = _ValidatingBuilder(GraderContext({"model": "unused"}, transport, transport))
    grader_ids = [grader.grader_id for grader in builder.build_task_graders(task, source_location)]
    if len(set(grader_ids)) < len(grader_ids):
        raise InputError(f"{source_location or task.task_id}: two assertions have the same id. Rename one.")


def reject_restricted_keys(description: Mapping[str, Any], source_location: str, is_gateway: bool) -> None:
    """Raise `InputError` if `description`, or a member of it, would do what data must not."""
    error_by_key = _ERROR_BY_GATEWAY_KEY if is_gateway else _ERROR_BY_DATA_KEY
    for member, location in _iter_descriptions(description, source_location):
        for key in map(str, member):
            if key.endswith("_file"):
                raise InputError(
                    f"{location}: {key} is read only from an eval set file. "
                    f"Put the text in `{key.removesuffix('_file')}`."
                )
            if key in error_by_key:
                raise InputError(f"{location}: {key} is not allowed, because an assertion {error_by_key[key]}.")


def _reject_null_arguments(description: Mapping[str, Any], source_location: str) -> None:
    """A grader reads null as an absent argument, but in YAML it results from a value that is missing or misindented."""
    for member, location in _iter_descriptions(description, source_location):
        for key, value in member.items():
            if value is None:
                raise InputError(f"{location}: {key} has no value. Fill it in, or remove it.")


def _iter_descriptions(
    description: Mapping[str, Any], source_location: str, depth: int = 0
) -> Iterator[tuple[Mapping[str, Any], str]]:
    if depth > _MAX_COMPOSITE_DEPTH:
        raise InputError(f"{source_location}: composites may be nested {_MAX_COMPOSITE_DEPTH} levels deep.")
    yield description, source_location
    members = description.get("graders")
    if members is None:
        return
    if not isinstance(members, list | tuple):
        raise InputError(f"{source_location}: graders should be a list, found {type(members).__name__}.")
    for index, member in enumerate(members):
        if isinstance(member, Mapping):
            yield from _iter_descriptions(member, f"{source_location}.graders[{index}]", depth + 1)


def _assign_ids(assertions: Sequence[str | dict[str, Any]], turn_index: int | None) -> Iterator[dict[str, Any]]:
    """Yield each description with an id, such as `task.contains-2`, that only others of its type can shift."""
    prefix = "task" if turn_index is None else f"turn{turn_index + 1}"
    type_counts: Counter[str] = Counter()
    for assertion in assertions:
        description = {"type": assertion} if isinstance(assertion, str) else assertion
        grader_id = description.get("id")
        if grader_id is None:
            type_name = str(description.get("type"))
            type_counts[type_name] += 1
            suffix = f"-{type_counts[type_name]}" if type_counts[type_name] > 1 else ""
            grader_id = f"{prefix}.{type_name}{suffix}"
        elif turn_index is not None:
            grader_id = f"{prefix}.{grader_id}"
        yield description | {"id": grader_id}


def _replace_regex_patterns(description: Mapping[str, Any]) -> dict[str, Any]:
    """Check the syntax of each `regex` grader's patterns, and return `description` with a literal in their place."""
    fields = dict(description)
    if isinstance(fields.get("graders"), list | tuple):
        fields["graders"] = [
            _replace_regex_patterns(member) if isinstance(member, Mapping) else member for member in fields["graders"]
        ]
    if fields.get("type") == "regex" and (patterns := fields.get("patterns")):
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            compile_pattern(str(pattern))
        fields["patterns"] = "literal"
    return fields

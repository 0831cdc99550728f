"""Tasks and eval sets."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tracelens.core.expected_columns import describe_column_error, find_expected_columns
from tracelens.core.record import Record, canonical_json, generate_id
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list, format_value

DEFAULT_TIMEOUT_SECONDS = 300.0
MAX_TURNS = 1_000
MAX_DEFAULT_NAME_LENGTH = 80
# The second is the wrapper in an eval set that has conversations.
_WRAPPER_KEYS = ({"value"}, {"value", "messages", "messages_with_tool_calls", "conversation_id"})


def _validate_assertion(assertion: Any) -> Any:
    if not assertion or isinstance(assertion, list | int | float):
        raise ValueError(f"should be a mapping with a type, such as {{type: exact_match}}, found {assertion!r}.")
    return assertion


def _reject_blank_text(text: str) -> str:
    if not text.strip():
        raise ValueError(f"should not be blank, found {text!r}.")
    return text


type _Assertions = list[Annotated[str | dict[str, Any], BeforeValidator(_validate_assertion)]]
type _NonBlankText = Annotated[str, AfterValidator(_reject_blank_text)]


class TaskExpectation(Record):
    expected_output: Any = None
    expected_tool_calls: list[str] | None = None
    validation_hints: dict[str, Any] = Field(default_factory=dict)
    expected_metrics: dict[str, float] | None = None
    metric_thresholds: dict[str, float] | None = None


class Turn(Record):
    """A scripted user message, and the assertions on the agent's response to it. A string is accepted as `input`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    input: _NonBlankText
    assertions: _Assertions = Field(default_factory=list, exclude_if=operator.not_)

    @model_validator(mode="before")
    @classmethod
    def _wrap_scalar(cls, value: Any) -> Any:
        return {"input": value} if isinstance(value, str | int | float) else value


class SimulatedUser(Record):
    """The user that a model plays, after a task's scripted turns."""

    instructions: _NonBlankText
    max_turns: int = Field(default=10, ge=1, le=MAX_TURNS)
    """The maximum number of turns in the conversation, including the scripted ones."""


class Task(Record):
    """One input or conversation for the agent. Every serialized field is part of its hash."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    task_id: str = Field(default_factory=generate_id, min_length=1)
    name: str
    description: str | None = None
    input_data: dict[str, Any]
    expectation: TaskExpectation | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    tags: list[str] = Field(default_factory=list)
    difficulty: str | None = None
    category: str | None = None
    timeout_seconds: float = Field(default=DEFAULT_TIMEOUT_SECONDS, gt=0, allow_inf_nan=False)
    assertions: _Assertions = Field(default_factory=list, exclude_if=operator.not_)
    """Graders for this task only, in the syntax of `run.graders`."""
    turns: list[Turn] = Field(default_factory=list, max_length=MAX_TURNS, exclude_if=operator.not_)
    user: SimulatedUser | None = Field(default=None, exclude_if=operator.not_)

    @model_validator(mode="before")
    @classmethod
    def _set_conversation_defaults(cls, fields: Any) -> Any:
        """A conversation needs no `name` or `input_data`, and a text input is its first turn."""
        if not isinstance(fields, dict) or not (fields.get("turns") or fields.get("user")):
            return fields
        fields = {"input_data": {}} | fields
        turns = fields.get("turns") or []
        match fields["input_data"]:
            case {"value": str(text), **other_input} if not other_input and isinstance(turns, list):
                turns = [text, *turns] if text else turns
                fields |= {"input_data": {}, "turns": turns}
        fields.setdefault("name", _get_opening_text(turns, fields.get("user"))[:MAX_DEFAULT_NAME_LENGTH])
        return fields

    @model_validator(mode="after")
    def _validate_max_turns(self) -> Self:
        if self.user and self.user.max_turns <= len(self.turns):
            raise ValueError(
                f"user.max_turns is {self.user.max_turns} and includes the {len(self.turns)} scripted turns, "
                "so the simulated user would never be called. Increase max_turns."
            )
        return self

    @property
    def is_conversation(self) -> bool:
        return bool(self.turns or self.user)

    @property
    def has_assertions(self) -> bool:
        """Whether the task or any of its turns has assertions."""
        return bool(self.assertions) or any(turn.assertions for turn in self.turns)

    @property
    def own_timeout(self) -> float | None:
        """`timeout_seconds` if the task's author set it, and otherwise None."""
        fields_set = self.model_fields_set
        if "timeout_seconds" not in fields_set:
            return None
        # A task that was serialized and loaded again has every field set, including those at their defaults.
        if self.timeout_seconds == DEFAULT_TIMEOUT_SECONDS and fields_set >= _ALWAYS_SERIALIZED_FIELDS:
            return None
        return self.timeout_seconds

    @property
    def expected_output(self) -> Any:
        """`expectation.expected_output`, or else the `metadata` column with a name such as `expected`, or else None.

        It is also None if two such columns differ, which `validate_expected_columns` reports.
        """
        if self.expectation and self.expectation.expected_output is not None:
            return self.expectation.expected_output
        columns = find_expected_columns(self.metadata)
        return self.metadata[columns[0]] if len(columns) == 1 else None

    def validate_expected_columns(self) -> None:
        """Raise `InputError` if the `metadata` column that holds the expected output is ambiguous or misspelled."""
        if self.expectation and self.expectation.expected_output is not None:
            return
        if error_message := describe_column_error(self.metadata):
            raise InputError(f"Task {self.task_id!r}: {error_message}")

    @property
    def plain_input(self) -> Any:
        """`input_data`, without the `{"value": ...}` wrapper that loaders put around a non-object input."""
        return self.input_data["value"] if self.input_data.keys() in _WRAPPER_KEYS else self.input_data

    @property
    def chat_messages(self) -> list[Any]:
        """The chat messages in `input_data`, or else the whole input as one user message."""
        messages: list[Any] = self.input_data.get("messages", self.plain_input)
        if is_message_list(messages):
            return messages
        return [{"role": "user", "content": format_value(self.plain_input)}]

    @property
    def chat_tools(self) -> list[dict[str, Any]] | None:
        """The tool definitions in `tools` of `input_data`, or else of `metadata`, in either provider's format."""
        for tools in (self.input_data.get("tools"), self.metadata.get("tools")):
            if tools and isinstance(tools, list) and all(map(_is_tool_definition, tools)):
                return tools
        return None

    def canonical_json(self) -> str:
        """Return the JSON from which the task's hash is computed."""
        try:
            return canonical_json(self.model_dump(mode="json", fallback=lambda value: type(value).__name__))
        except ValueError as error:
            raise InputError(
                f"Task {self.task_id!r} contains a lone surrogate, a cycle, or more than 250 levels of nesting."
            ) from error

    def matches_filter(
        self,
        tags: Collection[str] | None = None,
        categories: Collection[str] | None = None,
        difficulties: Collection[str] | None = None,
    ) -> bool:
        return (
            (not tags or any(tag in tags for tag in self.tags))
            and (not categories or self.category in categories)
            and (not difficulties or self.difficulty in difficulties)
        )


_ALWAYS_SERIALIZED_FIELDS = frozenset(name for name, field in Task.model_fields.items() if field.exclude_if is None)


class EvalSet(Record):
    eval_set_id: str = Field(default_factory=generate_id)
    name: str
    tasks: list[Task] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    default_grader_ids: list[str] = Field(default_factory=list)
    default_num_runs: int = 1
    default_timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    is_selection: bool = Field(default=False, exclude=True)
    """Whether `tasks` were selected from a larger eval set."""
    is_selected_from_conversations: bool = Field(default=False, exclude=True)
    """Whether that larger eval set has conversations."""
    source_locations: dict[str, str] = Field(default_factory=dict, exclude=True, repr=False)
    """The file and line of each task that a loader read, by task id."""
    column_summary: str | None = Field(default=None, exclude=True)
    """A notice that names the columns from which a loader took the input and the expected output."""

    def __len__(self) -> int:
        return len(self.tasks)

    @property
    def has_conversations(self) -> bool:
        """It determines the keys of each task's input, so a selection or a shard does not change it."""
        return self.is_selected_from_conversations or any(task.is_conversation for task in self.tasks)

    def filter_tasks(
        self,
        tags: Collection[str] | None = None,
        categories: Collection[str] | None = None,
        difficulties: Collection[str] | None = None,
        max_tasks: int | None = None,
    ) -> list[Task]:
        matching_tasks = [task for task in self.tasks if task.matches_filter(tags, categories, difficulties)]
        return matching_tasks[:max_tasks]

    def filtered_eval_set(
        self,
        tags: Collection[str] | None = None,
        categories: Collection[str] | None = None,
        difficulties: Collection[str] | None = None,
        max_tasks: int | None = None,
    ) -> Self:
        tasks = self.filter_tasks(tags, categories, difficulties, max_tasks)
        return self.select_tasks({task.task_id for task in tasks})

    def select_tasks(self, task_ids: Iterable[str]) -> Self:
        """Return a copy with only the tasks in `task_ids`, in their original order."""
        selected_ids = set(task_ids)
        tasks = [task for task in self.tasks if task.task_id in selected_ids]
        is_selection = self.is_selection or len(tasks) < len(self.tasks)
        selection_fields = {"is_selection": is_selection, "is_selected_from_conversations": self.has_conversations}
        return self.model_copy(update={"eval_set_id": generate_id(), "tasks": tasks, **selection_fields})

    def add_task(self, task: Task) -> None:
        self.tasks.append(task)

    def remove_task(self, task_id: str) -> bool:
        """Remove the task with `task_id`, and return whether it existed."""
        has_task = self.get_task(task_id) is not None
        self.tasks = [task for task in self.tasks if task.task_id != task_id]
        return has_task

    def get_task(self, task_id: str) -> Task | None:
        return next((task for task in self.tasks if task.task_id == task_id), None)


def require_unique(ids: Iterable[str], kind: str) -> None:
    """Raise `InputError` if `ids` has duplicates. `kind`, such as "task", names them in the message."""
    duplicate_ids = [identifier for identifier, count in Counter(ids).items() if count > 1]
    if duplicate_ids:
        raise InputError(f"Duplicate {kind} id: {format_list(duplicate_ids)}. Each {kind} needs a unique id.")


def _get_opening_text(turns: Any, user: Any) -> str:
    """Return the first scripted message, or else the simulated user's instructions, from unvalidated fields."""
    match turns, user:
        case [{"input": text} | Turn(input=text) | text, *_], _:
            return str(text)
        case _, {"instructions": text} | SimulatedUser(instructions=text):
            return str(text)
    return "unnamed"


def _is_tool_definition(value: object) -> bool:
    """A `tools` column may also be data for the prompt, or the names of the expected calls."""
    return isinstance(value, dict) and not value.keys().isdisjoint({"type", "function", "input_schema", "parameters"})


def is_message_list(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and "role" in item for item in value)

"""The transcript: an agent's steps and output in one trial."""

import operator
from contextvars import ContextVar
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.record import Record, compute_duration_ms, generate_id, get_current_time

# The runner collects transcripts as they are created, because an agent that raises returns none.
transcripts_begun: ContextVar[list[Transcript] | None] = ContextVar("transcripts_begun", default=None)

HTTP_REQUEST_TOOL = "http_request"
"""The tool name under which `HTTPAPIAdapter` records its request to the agent."""


class StepType(StrEnum):
    LLM_CALL = "llm_call"
    TOOL_CALL = "tool_call"
    USER_INPUT = "user_input"
    AGENT_OUTPUT = "agent_output"
    ERROR = "error"
    INTERNAL = "internal"


TokenPrices = Annotated[str, Field(pattern=r"^[0-9]{1,12}(\.[0-9]+)?(/[0-9]{1,12}(\.[0-9]+)?){4}$")]
"""US dollars per million tokens, as `input/output/cache read/cache write/one-hour cache write`."""


class ToolCall(Record):
    tool_name: str
    arguments: dict[str, Any]
    result: Any = None
    error: str | None = None
    duration_ms: float | None = None


class TranscriptStep(Record):
    step_id: str = Field(default_factory=generate_id)
    step_type: StepType
    timestamp: datetime = Field(default_factory=get_current_time)
    content: Any = None
    tool_call: ToolCall | None = None
    model: str | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
    cache_read_tokens: int = Field(default=0, ge=0, exclude_if=operator.not_)
    cache_write_tokens: int = Field(default=0, ge=0, exclude_if=operator.not_)
    """`tokens_in` includes both."""
    provider: str | None = Field(default=None, exclude_if=operator.not_)
    """Who bills the call, such as `openai` or `groq`. By default, it is inferred from `model`."""
    response_model: str | None = Field(default=None, exclude_if=operator.not_)
    """The model that responded, if that is not `model`."""
    service_tier: str | None = Field(default=None, exclude_if=operator.not_)
    usage: Any = Field(default=None, exclude=True, repr=False)
    """The `llm.usage.Usage` of a built-in adapter's call, which also has audio, hosted tools and a reported cost."""
    cost_usd: float | None = Field(default=None, ge=0, allow_inf_nan=False, exclude_if=operator.is_none)
    """The step's cost in US dollars. The runner computes it for a model call, unless the adapter set it."""
    prices: TokenPrices | None = Field(default=None, exclude_if=operator.is_none)
    """The rates from which `cost_usd` was computed. None if the adapter or a span stated it."""
    error: str | None = None
    error_traceback: str | None = None

    @property
    def is_error(self) -> bool:
        return self.step_type == StepType.ERROR or self.error is not None

    @property
    def has_token_counts(self) -> bool:
        return self.tokens_in is not None or self.tokens_out is not None

    @property
    def price_key(self) -> str:
        """The name under which results and baselines store `prices`."""
        return f"{self.provider}/{self.model}" if self.provider else str(self.model)

    @property
    def is_retrieval(self) -> bool:
        return isinstance(self.content, dict) and "retrieved_documents" in self.content


class StreamingEventType(StrEnum):
    STREAM_START = "stream_start"
    TOKEN = "token"
    CHUNK = "chunk"
    TOOL_START = "tool_start"
    TOOL_END = "tool_end"
    STREAM_END = "stream_end"
    ERROR = "error"


class StreamingEvent(Record):
    event_id: str = Field(default_factory=generate_id)
    event_type: StreamingEventType
    timestamp_ms: float
    content: str | None = None
    token_count: int | None = None
    sse_event: str | None = None
    sse_data: Any = None
    tool_name: str | None = None


class ConversationEnd(StrEnum):
    """Why a conversation without an error ended."""

    SCRIPT = "script"
    USER = "user"
    MAX_TURNS = "max_turns"


class TranscriptTurn(Record):
    """One user message and the agent's response. Its steps are `Transcript.steps[step_start:step_end]`."""

    user_message: str
    output: Any = None
    step_start: int = Field(ge=0)
    step_end: int = Field(ge=0)
    started_at: datetime | None = None
    duration_ms: float | None = None
    is_simulated: bool = Field(default=False, exclude_if=operator.not_)
    """Whether the simulated user wrote `user_message`."""
    is_truncated: bool = Field(default=False, exclude_if=operator.not_)
    error: str | None = Field(default=None, exclude_if=operator.not_)
    """Why the agent did not respond. A turn with an error is the last one."""
    metadata: dict[str, Any] = Field(default_factory=dict, exclude_if=operator.not_)


class Transcript(Record):
    transcript_id: str = Field(default_factory=generate_id)
    task_id: str
    steps: list[TranscriptStep] = Field(default_factory=list)
    final_output: Any = None
    is_truncated: bool = Field(default=False, exclude_if=operator.not_)
    """Whether the model's token limit cut `final_output` short."""
    relies_on_spans: bool = Field(default=False, exclude_if=operator.not_)
    """Whether the adapter cannot observe the agent's model and tool calls, so that only spans can report them."""
    intermediate_outputs: list[Any] = Field(default_factory=list)
    tool_calls: list[ToolCall] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)
    started_at: datetime | None = None
    completed_at: datetime | None = None
    stalled_ms: float = 0.0
    """The time that is not the agent's latency, such as other trials blocking the event loop."""
    agent_name: str | None = None
    agent_version: str | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    decision_spec: DecisionSpec | None = None
    streaming_events: list[StreamingEvent] = Field(default_factory=list)
    turns: list[TranscriptTurn] = Field(default_factory=list, exclude_if=operator.not_)
    """The turns of a conversation. `final_output` is the output of the last one."""
    conversation_end: ConversationEnd | None = Field(default=None, exclude_if=operator.not_)

    def model_post_init(self, context: Any, /) -> None:
        if self.steps and not self.tool_calls:
            self.tool_calls.extend(step.tool_call for step in self.steps if step.tool_call)
        created_transcripts = transcripts_begun.get()
        if created_transcripts is not None:
            created_transcripts.append(self)

    def add_step(self, step: TranscriptStep) -> None:
        self.steps.append(step)
        if step.tool_call:
            self.tool_calls.append(step.tool_call)
        if step.error:
            self.errors.append(step.error)

    def add_streaming_event(self, event: StreamingEvent) -> None:
        self.streaming_events.append(event)

    def extract_turn(self, turn_index: int) -> Transcript | None:
        """Return the turn at the zero-based `turn_index` as a transcript, or None if the agent did not complete it.

        Its steps, output and duration are that turn's. Its `turns` end with that turn, as context for a judge, and
        the earlier ones have no steps.
        """
        if turn_index >= len(self.turns) or self.turns[turn_index].error:
            return None
        turn = self.turns[turn_index]
        steps = self.steps[turn.step_start : turn.step_end]
        turns = [
            earlier.model_copy(update={"step_start": 0, "step_end": 0}) for earlier in self.turns[: turn_index + 1]
        ]
        turns[-1].step_end = len(steps)
        completed_at = None
        if turn.started_at and turn.duration_ms is not None:
            completed_at = turn.started_at + timedelta(milliseconds=turn.duration_ms)
        return Transcript(
            task_id=self.task_id,
            steps=steps,
            final_output=turn.output,
            is_truncated=turn.is_truncated,
            relies_on_spans=self.relies_on_spans,
            errors=[step.error for step in steps if step.error],
            started_at=turn.started_at,
            completed_at=completed_at,
            metadata=turn.metadata,
            turns=turns,
        )

    def get_tool_calls_by_name(self, name: str) -> list[ToolCall]:
        return [call for call in self.tool_calls if call.tool_name == name]

    def list_agent_calls(self) -> list[ToolCall]:
        """Return the tool calls without the adapter's own HTTP request."""
        return [call for call in self.tool_calls if call.tool_name != HTTP_REQUEST_TOOL]

    def list_billable_steps(self) -> list[TranscriptStep]:
        """Return the steps with token counts, and the model calls that should have them.

        A failed call reports no usage. Among steps with counts, one without a model may be the adapter's note.
        """
        steps_with_counts = [step for step in self.steps if step.has_token_counts]
        if len(steps_with_counts) == len(self.steps):
            return steps_with_counts
        return [
            step
            for step in self.steps
            if step.has_token_counts
            or (step.step_type == StepType.LLM_CALL and step.error is None and (step.model or not steps_with_counts))
        ]

    @property
    def has_agent_steps(self) -> bool:
        """An input, an output, the adapter's HTTP request and a retrieval do not show that calls would be recorded."""
        for step in self.steps:
            if step.step_type in (StepType.LLM_CALL, StepType.INTERNAL) and not step.is_retrieval:
                return True
        return bool(self.list_agent_calls())

    def get_steps_by_type(self, step_type: StepType) -> list[TranscriptStep]:
        return [step for step in self.steps if step.step_type == step_type]

    @property
    def duration_ms(self) -> float | None:
        elapsed_ms = compute_duration_ms(self.started_at, self.completed_at)
        return None if elapsed_ms is None else max(elapsed_ms - self.stalled_ms, 0.0)

    @property
    def input_tokens(self) -> int:
        return sum([step.tokens_in or 0 for step in self.steps])

    @property
    def output_tokens(self) -> int:
        return sum([step.tokens_out or 0 for step in self.steps])

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def has_errors(self) -> bool:
        return bool(self.errors) or any(step.is_error for step in self.steps)

    @property
    def llm_calls_count(self) -> int:
        return len(self.get_steps_by_type(StepType.LLM_CALL))

    @property
    def tool_calls_count(self) -> int:
        return len(self.tool_calls)

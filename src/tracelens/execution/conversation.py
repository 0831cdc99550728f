"""The conversation loop, for every adapter and executor: one adapter call per turn, merged into one transcript."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tracelens.core.record import generate_id, get_current_time
from tracelens.core.run_metrics import HTTP_RETRY_COUNT
from tracelens.core.serialization import format_as_text
from tracelens.core.task import Task, is_message_list
from tracelens.core.transcript import (
    HTTP_REQUEST_TOOL,
    ConversationEnd,
    StepType,
    ToolCall,
    Transcript,
    TranscriptStep,
    TranscriptTurn,
)
from tracelens.core.trial import TrialStatus
from tracelens.execution.executors.base import Attempt
from tracelens.support.errors import InputError, format_exception
from tracelens.support.validation import validate_model

if TYPE_CHECKING:
    from tracelens.execution.simulated_user import UserSimulator

SIMULATED_USER_USAGE = "simulated_user"
"""The key in `Transcript.metadata` for the simulator's model, call count and tokens."""

# A limit on one of these applies to the whole conversation. For any other key, the last turn's value is retained.
_ADDITIVE_METADATA_KEYS = ("cost_usd", "latency_ms", HTTP_RETRY_COUNT)
_MISSING_RESULT_TEXT = "No result was recorded."

type RunTurn = Callable[[Task], Awaitable[Attempt]]


class Conversation:
    """One attempt of a task that has `turns` or a `user`."""

    def __init__(self, task: Task, get_simulator: Callable[[], UserSimulator]) -> None:
        self.task = task.model_copy(update={"input_data": task.input_data | {"conversation_id": generate_id()}})
        """The task for `setup` and `teardown`. Each turn's task also has the messages so far."""
        self._get_simulator = get_simulator
        self._transcript = Transcript(task_id=task.task_id)
        self._messages: list[dict[str, Any]] = []
        self._exchanges: list[tuple[str, str]] = []

    async def run(self, attempt: Attempt, run_turn: RunTurn) -> None:
        """Run turns until the conversation ends or one fails, and store the transcript and any error in `attempt`."""
        transcript = self._transcript
        started_at = get_current_time()
        while user_message := await self._get_user_message(attempt):
            self._messages.append({"role": "user", "content": user_message})
            turn_attempt = await run_turn(self._build_turn_task())
            message_prefix = f"Turn {len(transcript.turns) + 1}: "
            try:
                self._record_turn(user_message, turn_attempt)
            except Exception as error:  # an adapter can assign a value of any type to any field
                message = f"the adapter's transcript is invalid: {format_exception(error)}"
                turn_attempt = Attempt(turn_attempt.started_at, TrialStatus.FAILED, error_message=message)
            if not turn_attempt.has_output:
                attempt.copy_error(turn_attempt, message_prefix)
                break
        attempt.transcript = transcript
        attempt.has_output = attempt.status is TrialStatus.COMPLETED
        if not attempt.has_output:
            transcript.conversation_end = None
        # The time between turns, which is mostly the simulator's, is not the agent's latency.
        agent_duration = timedelta(milliseconds=sum(turn.duration_ms or 0 for turn in transcript.turns))
        total_duration = max(get_current_time() - started_at, agent_duration)
        transcript.started_at = started_at
        transcript.completed_at = started_at + total_duration
        transcript.stalled_ms = (total_duration - agent_duration).total_seconds() * 1000

    def build_partial_transcript(self) -> Transcript:
        """Return the transcript to save if the process ends during the current turn."""
        transcript = self._transcript
        current_turn = TranscriptTurn(
            user_message=self._messages[-1]["content"],
            step_start=len(transcript.steps),
            step_end=len(transcript.steps),
            is_simulated=len(transcript.turns) >= len(self.task.turns),
            error="The worker process ended",
        )
        fields = {"turns": [*transcript.turns, current_turn], "final_output": None, "conversation_end": None}
        return transcript.model_copy(update=fields)

    async def _get_user_message(self, attempt: Attempt) -> str | None:
        """Return the next message, or None after recording the conversation's end or the simulator's failure."""
        transcript = self._transcript
        turn_count = len(transcript.turns)
        user = self.task.user
        if turn_count < len(self.task.turns):
            return self.task.turns[turn_count].input
        if user is None:
            transcript.conversation_end = ConversationEnd.SCRIPT
        elif turn_count >= user.max_turns and transcript.conversation_end is None:
            transcript.conversation_end = ConversationEnd.MAX_TURNS
        if user is None or transcript.conversation_end:
            return None
        try:
            return await self._simulate_message(user.instructions)
        except (Exception, asyncio.CancelledError) as error:  # `teardown` must also run after Ctrl-C
            attempt.status = TrialStatus.INFRA_ERROR
            attempt.error_message = f"Turn {turn_count + 1}: the simulated user failed: {format_exception(error)}"
            return None

    async def _simulate_message(self, instructions: str) -> str:
        simulator = self._get_simulator()
        message = await simulator.generate_message(instructions, self._exchanges)
        initial_usage = {"model": simulator.model, "calls": 0, "tokens_in": 0, "tokens_out": 0}
        usage = self._transcript.metadata.setdefault(SIMULATED_USER_USAGE, initial_usage)
        usage["calls"] += 1
        usage["tokens_in"] += message.input_tokens
        usage["tokens_out"] += message.output_tokens
        # Text before the end marker is still sent, because it may be the confirmation that the agent waits for.
        if message.is_last:
            self._transcript.conversation_end = ConversationEnd.USER
        return message.text

    def _build_turn_task(self) -> Task:
        input_data = self.task.input_data
        message_fields = _build_message_fields(input_data.get("messages", []), self._messages)
        return self.task.model_copy(update={"input_data": input_data | message_fields})

    def _record_turn(self, user_message: str, turn_attempt: Attempt) -> None:
        transcript = self._transcript
        turn_transcript = turn_attempt.transcript or Transcript(task_id=transcript.task_id)
        turn_index = len(transcript.turns)
        step_start = len(transcript.steps)
        _merge_transcript(transcript, turn_transcript)
        turn = TranscriptTurn(
            user_message=user_message,
            output=transcript.final_output,
            step_start=step_start,
            step_end=len(transcript.steps),
            started_at=turn_transcript.started_at,
            duration_ms=turn_transcript.duration_ms,
            is_simulated=turn_index >= len(self.task.turns),
            is_truncated=turn_transcript.is_truncated,
            error=turn_attempt.error_message,
        )
        turn.metadata = dict(turn_transcript.metadata)
        transcript.turns.append(turn)
        if turn_attempt.has_output:
            output_text = _format_output(turn.output)
            self._exchanges.append((user_message, output_text))
            self._messages += _build_response_messages(transcript.steps[step_start:], output_text, step_start)


def add_conversation_fields(task: Task) -> Task:
    """Give a text or chat input the keys of a first turn, so that one agent serves it and conversations alike."""
    input_data = task.input_data
    is_text = isinstance(task.plain_input, str)
    if task.is_conversation or not (is_text or is_message_list(input_data.get("messages", task.plain_input))):
        return task
    fields = {"conversation_id": generate_id()} | _build_message_fields(task.chat_messages, [])
    return task.model_copy(update={"input_data": fields | input_data})


def create_simulator(settings: Mapping[str, Any] | None) -> UserSimulator:
    """Raise `InputError` if `settings` are not those of a chat model, or its API key is missing."""
    from tracelens.execution.simulated_user import UserSimulator  # imports the HTTP client
    from tracelens.llm.client import ChatConfig

    return UserSimulator(validate_model(ChatConfig, dict(settings or {}), "run.simulated_user"))


def validate_conversations(tasks: Sequence[Task], simulator_settings: Mapping[str, Any] | None) -> None:
    """Raise `InputError` if a conversation in `tasks` cannot be run."""
    conversations = [task for task in tasks if task.turns or task.user]
    for task in conversations:
        prefix = f"Task {task.task_id!r}"
        if task.user and not simulator_settings:
            raise InputError(
                f"{prefix} has a simulated `user`, but no model is set to play it. "
                "Set run.simulated_user, as in {model: MODEL}, or run.judge."
            )
        if "conversation_id" in task.input_data:
            raise InputError(f"{prefix}: each attempt generates its own conversation_id. Rename that input.")
        messages = task.input_data.get("messages", [])
        if messages != [] and not is_message_list(messages):
            raise InputError(f"{prefix}: the input `messages` precedes the turns, so it must be a list of messages.")
    if any(task.user for task in conversations):
        create_simulator(simulator_settings)


def _build_message_fields(input_messages: list[Any], turn_messages: list[dict[str, Any]]) -> dict[str, Any]:
    """`messages` has only text, because frameworks differ in their format for tool calls.

    Both lists are copies, because agents append to them.
    """
    text_messages = [message for message in turn_messages if message["role"] != "tool" and "tool_calls" not in message]
    return {
        "messages": deepcopy([*input_messages, *text_messages]),
        "messages_with_tool_calls": deepcopy([*input_messages, *turn_messages]),
    }


def _merge_transcript(transcript: Transcript, turn_transcript: Transcript) -> None:
    """Append the records of one turn to the conversation's `transcript`."""
    steps = _list_steps(turn_transcript)
    transcript.steps += steps
    transcript.tool_calls += [step.tool_call for step in steps if step.tool_call]
    transcript.errors += turn_transcript.errors
    transcript.intermediate_outputs += turn_transcript.intermediate_outputs
    transcript.streaming_events += turn_transcript.streaming_events
    transcript.final_output = _copy_output(turn_transcript.final_output)
    transcript.is_truncated = turn_transcript.is_truncated
    transcript.relies_on_spans |= turn_transcript.relies_on_spans
    transcript.agent_name = turn_transcript.agent_name or transcript.agent_name
    transcript.agent_version = turn_transcript.agent_version or transcript.agent_version
    transcript.decision_spec = turn_transcript.decision_spec or transcript.decision_spec
    for key, value in turn_transcript.metadata.items():
        total = transcript.metadata.get(key)
        if key in _ADDITIVE_METADATA_KEYS and isinstance(total, int | float):
            transcript.metadata[key] = total + value if isinstance(value, int | float) else total
        else:
            transcript.metadata[key] = value


def _list_steps(transcript: Transcript) -> list[TranscriptStep]:
    """Return the steps, and one for each tool call that was recorded without a step: a turn is a range of steps."""
    step_call_ids = {id(step.tool_call) for step in transcript.steps if step.tool_call}
    if len(transcript.tool_calls) <= len(step_call_ids):
        return transcript.steps
    step_calls = [step.tool_call for step in transcript.steps if step.tool_call]
    other_calls = [call for call in transcript.tool_calls if call not in step_calls]
    return [*transcript.steps, *(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=call) for call in other_calls)]


def _copy_output(output: Any) -> Any:
    """A stateful agent may return one object in every turn, and change it in the next."""
    with suppress(Exception):
        return deepcopy(output)
    return output


def _format_output(output: Any) -> str:
    """Return the text that the user sees."""
    match output:
        case None:
            return ""
        case {"role": "assistant", "content": str(text)}:
            return text
    return format_as_text(output)


def _build_response_messages(steps: list[TranscriptStep], output_text: str, step_start: int) -> list[dict[str, Any]]:
    """Return one turn's tool calls, their results and its output as Chat Completions messages."""
    messages = []
    for step_index, step in enumerate(steps, step_start):
        if step.tool_call and step.tool_call.tool_name != HTTP_REQUEST_TOOL:
            # Nine alphanumeric characters, which is the only format that Mistral accepts.
            messages += _build_tool_messages(step.tool_call, call_id=f"call{step_index:05}")
    if output_text or not messages:
        messages.append({"role": "assistant", "content": output_text})
    return messages


def _build_tool_messages(call: ToolCall, call_id: str) -> list[dict[str, Any]]:
    if call.result is not None:
        result_text = format_as_text(call.result)
    else:
        result_text = f"Error: {call.error}" if call.error else _MISSING_RESULT_TEXT
    function = {"name": call.tool_name, "arguments": format_as_text(call.arguments)}
    return [
        {"role": "assistant", "content": "", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": result_text},
    ]

"""Collects the evidence that a judge receives beside the input and the output, within a size limit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tracelens.core.expected_columns import get_retrieval_context
from tracelens.core.spans import get_retrieved_documents
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.step_sources import has_recorded_content
from tracelens.support.formatting import format_value, truncate_middle

ContextName = Literal["conversation", "tool_calls", "retrieval"]

DEFAULT_MAX_CONTEXT_CHARS = 200_000
_MIN_EXCERPT_LENGTH = 500
# `truncate_middle` adds a marker of at most this length.
_MARKER_LENGTH = 40
# Only these values may be shortened. Messages, tool names and arguments are always complete.
_SHORTENABLE_KEYS = ("result", "document")

type _Entry = dict[str, Any]


@dataclass(slots=True)
class JudgeContext:
    sections: dict[str, str] = field(default_factory=dict)
    """The text of each section: one JSON object a line, so that no text can pose as another message or call."""
    omitted_char_count: int = 0


def build_judge_context(
    names: Collection[ContextName], transcript: Transcript, task: Task, max_chars: int
) -> JudgeContext:
    """Raise `ValueError` if evidence in `names` was not recorded, or does not fit in `max_chars`."""
    collectors = {"conversation": _list_messages, "tool_calls": _list_calls, "retrieval": _list_documents}
    entries_by_name = {name: collect(transcript, task) for name, collect in collectors.items() if name in names}
    omitted_char_count = _shorten_entries(
        [entry for entries in entries_by_name.values() for entry in entries], max_chars
    )
    sections = {name: "\n".join(map(format_value, entries)) or "(none)" for name, entries in entries_by_name.items()}
    return JudgeContext(sections, omitted_char_count)


def has_call_evidence(transcript: Transcript) -> bool:
    calls = transcript.list_agent_calls()
    return any(map(has_recorded_content, calls)) if calls else transcript.has_agent_steps


def remove_retrieval_context(output: Any) -> Any:
    """Return `output` without its retrieved documents, which are not claims of the agent."""
    if not isinstance(output, Mapping):
        return output
    return {key: value for key, value in output.items() if get_retrieval_context({str(key): value}) is None}


def _list_messages(transcript: Transcript, task: Task) -> list[_Entry]:
    if not transcript.turns:
        return [*map(_copy_message, task.chat_messages), {"role": "assistant", "content": transcript.final_output}]
    messages = list(map(_copy_message, task.chat_messages)) if "messages" in task.input_data else []
    for number, turn in enumerate(transcript.turns, 1):
        messages.append({"turn": number, "role": "user", "content": turn.user_message})
        messages.append({"turn": number, "role": "assistant", "content": turn.output})
    return messages


def _copy_message(message: Mapping[str, Any]) -> _Entry:
    return {key: value for key, value in message.items() if key not in _SHORTENABLE_KEYS}


def _list_calls(transcript: Transcript, task: Task) -> list[_Entry]:
    if not has_call_evidence(transcript):
        raise ValueError(
            "context has tool_calls, but no call with its content was recorded. "
            "Instrument the agent with OpenTelemetry, with content capture on, or use transcript.add_step()"
        )
    turn_numbers = {
        id(step.tool_call): number
        for number, turn in enumerate(transcript.turns, 1)
        for step in transcript.steps[turn.step_start : turn.step_end]
    }
    entries = []
    for call in transcript.list_agent_calls():
        entry = {
            "turn": turn_numbers.get(id(call)),
            "tool": call.tool_name,
            "arguments": call.arguments,
            "result": call.result,
            "error": call.error,
        }
        entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def _list_documents(transcript: Transcript, task: Task) -> list[_Entry]:
    """The task's context is not used if a retriever ran, because the agent did not see it."""
    documents: list[str] | None = get_retrieved_documents(transcript) or None
    for source in (transcript.final_output, transcript.metadata):
        if documents is None and isinstance(source, Mapping):
            documents = get_retrieval_context({str(key): value for key, value in source.items()})
    if documents is None and not any(step.is_retrieval for step in transcript.steps):
        documents = get_retrieval_context(task.input_data) or get_retrieval_context(task.metadata)
    if documents is None:
        raise ValueError(
            "context has retrieval, but no retrieved text was recorded. "
            "Instrument the retriever with OpenTelemetry, or add a `context` field to the output or the task"
        )
    return [{"document": document} for document in documents]


def _shorten_entries(entries: list[_Entry], max_chars: int) -> int:
    """Cut the longest results and documents to one length at which `entries` fit. Return the characters removed."""
    total_length = sum(len(format_value(entry)) + 1 for entry in entries)
    if total_length <= max_chars:
        return 0
    values = [(entry, key, format_value(entry[key])) for entry in entries for key in _SHORTENABLE_KEYS if key in entry]
    lengths = [len(text) for _, _, text in values]
    max_length = _find_max_length(lengths, excess_length=total_length - max_chars)
    if max_length < _MIN_EXCERPT_LENGTH:
        raise ValueError(
            f"the judge's context has {total_length:,} characters, and shortening its tool results and documents "
            f"cannot fit it in max_context_chars ({max_chars:,}). Increase that"
        )
    omitted_char_count = 0
    for entry, key, text in values:
        if len(text) > max_length + _MARKER_LENGTH:
            entry[key] = truncate_middle(text, max_length)
            omitted_char_count += len(text) - max_length
    return omitted_char_count


def _find_max_length(lengths: list[int], excess_length: int) -> int:
    """Return the greatest length to which cutting all `lengths` removes `excess_length`, or 0 if there is none."""
    descending_lengths = [*sorted(lengths, reverse=True), 0]
    cut_total = 0
    for cut_count, length in enumerate(descending_lengths[:-1], 1):
        cut_total += length
        max_length = (cut_total - excess_length) // cut_count
        if max_length >= descending_lengths[cut_count]:
            return max_length - _MARKER_LENGTH
    return 0

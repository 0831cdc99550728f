"""An adapter whose agent is a single call to a chat model, once per turn."""

from collections.abc import Mapping
from typing import Any

from tracelens.core.decision_spec import PromptSpec
from tracelens.core.span_messages import TRUNCATION_FINISH_REASONS
from tracelens.core.task import Task, is_message_list
from tracelens.core.transcript import Transcript
from tracelens.execution.adapters import AgentAdapter
from tracelens.execution.prompt_variables import get_metadata_variables, reject_reference_variables
from tracelens.execution.response_steps import add_response_steps
from tracelens.llm.client import ChatClient, ChatConfig
from tracelens.llm.json_values import JsonObject
from tracelens.llm.messages import Message
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_value
from tracelens.support.prompt_template import (
    find_placeholders,
    find_task_placeholders,
    render_prompt,
    render_task_prompt,
)


class ChatAdapter(AgentAdapter):
    """Sends `prompt`, filled from the task's input and metadata. Without it, sends `task.chat_messages`.

    `prompt` is one user message, or a list of messages. A task's own tools replace `tools`. Tool calls are recorded,
    and not executed.
    """

    _is_timeout_infra_error = True

    def __init__(
        self,
        config: ChatConfig,
        system: str | None = None,
        prompt: str | list[dict[str, Any]] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        self._client = ChatClient(config)
        self._system_prompt = system
        self._system_variables = find_placeholders(system or "")
        self._prompt_messages = _parse_prompt(prompt)
        self._prompt_variables = [
            find_task_placeholders(format_value(message.get("content"))) for message in self._prompt_messages
        ]
        self._tools = tools
        self.provenance_model = config.model
        if system or prompt:
            self.provenance_prompts = PromptSpec.from_prompts(system, format_value(prompt) if prompt else None)

    def check_task(self, task: Task) -> None:
        if task.is_conversation:
            first_turn_input = task.input_data | {"messages": [{"role": "user", "content": ""}]}
            task = task.model_copy(update={"input_data": first_turn_input})
        reject_reference_variables(task, {name for variables in self._prompt_variables for name in variables})
        self._build_messages(task)

    async def run(self, task: Task) -> Transcript:
        transcript = self.start_transcript(task)
        messages = [Message.from_verbatim(message) for message in self._build_messages(task)]
        response = await self._client.complete(self._render_system_prompt(task), messages, tools=self._get_tools(task))
        add_response_steps(transcript, response, self._client.config.model, self._client.billing_provider)
        transcript.final_output = response.text or response.choices[0].message.refusal
        transcript.is_truncated = response.finish_reason in TRUNCATION_FINISH_REASONS
        return transcript

    async def after_run(self) -> None:
        await self._client.close()

    def _get_tools(self, task: Task) -> list[JsonObject] | None:
        if any("tools" in variables for variables in self._prompt_variables):  # the prompt describes them as text
            return self._tools
        return task.chat_tools or self._tools

    def _render_system_prompt(self, task: Task) -> str | None:
        """A `{{name}}` that the task has no value for is literal text, as an undeclared variable is in the gateway."""
        if not self._system_prompt or not self._system_variables:
            return self._system_prompt
        values = _get_variables(task)
        return render_prompt(self._system_prompt, list(self._system_variables & values.keys()), values)

    def _build_messages(self, task: Task) -> list[JsonObject]:
        history = task.input_data.get("messages_with_tool_calls") or task.chat_messages
        if not self._prompt_messages:
            return history
        values = _get_variables(task)
        try:
            if task.is_conversation:
                return self._build_conversation(history, values)
            return [_render_message(message, values) for message in self._prompt_messages]
        except InputError as error:
            raise InputError(f"Task {task.task_id!r}: {error}") from None

    def _build_conversation(self, history: list[JsonObject], values: dict[str, Any]) -> list[JsonObject]:
        """The prompt precedes `history`. If its last message has `{{input}}`, that wraps each user message instead."""
        prefix = self._prompt_messages
        if "input" in self._prompt_variables[-1]:
            *prefix, user_template = prefix
            history = [
                _render_message(user_template, values | {"input": message.get("content")})
                if message["role"] == "user"
                else message
                for message in history
            ]
        return [*(_render_message(message, values) for message in prefix), *history]


def _parse_prompt(prompt: str | list[JsonObject] | None) -> list[JsonObject]:
    if prompt is None:
        return []
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not is_message_list(prompt) or not all("content" in message or "tool_calls" in message for message in prompt):
        raise InputError("The chat adapter's prompt must be text, or a list of messages with a role and content.")
    return prompt


def _get_variables(task: Task) -> dict[str, Any]:
    default_values = {} if task.is_conversation else {"input": task.plain_input}
    return get_metadata_variables(task) | default_values | task.input_data


def _render_message(message: JsonObject, values: Mapping[str, Any]) -> JsonObject:
    return message | {"content": _render_content(message.get("content"), values)}


def _render_content(content: Any, values: Mapping[str, Any]) -> Any:
    """Fill `content`, which is text or a list of parts, such as one with an image's URL."""
    if isinstance(content, list):
        return [_render_content(part, values) for part in content]
    if isinstance(content, dict):
        return {key: _render_content(value, values) for key, value in content.items()}
    return render_task_prompt(content, values) if isinstance(content, str) else content

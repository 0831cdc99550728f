"""The worker's model calls. Its process has no keys, so the agent and the judge send each call to the gateway."""

import asyncio
import os
import sys
import threading
from datetime import timedelta
from itertools import count
from typing import Any

import msgspec

from tracelane.datasets.case_encoding import get_prompt_variables
from tracelane.evals.ipc import ModelCallRequest, ModelCallResponse, PromptVariant, WorkerMessage
from tracelens.core.record import get_current_time
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import InfraError
from tracelens.execution.adapters import AgentAdapter
from tracelens.execution.prompt_variables import reject_reference_variables
from tracelens.execution.response_steps import add_response_steps
from tracelens.llm.messages import ChatRequest, Message, RequestParameters
from tracelens.llm.openai_chat import OpenAIChatCodec
from tracelens.support.errors import InputError
from tracelens.support.prompt_template import render_prompt
from tracelens.transport.errors import HTTPStatusError

_CODEC = OpenAIChatCodec()


class GatewayChannel:
    """The worker's connection to the gateway, over standard input and output."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._call_ids = count()
        self._pending_calls: dict[int, asyncio.Future[ModelCallResponse]] = {}
        threading.Thread(target=self._read_responses, daemon=True).start()

    def send_message(self, message: WorkerMessage) -> None:
        sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
        sys.stdout.buffer.flush()

    async def call_model(
        self, body: Any, prompt_label: str | None = None, is_embedding: bool = False
    ) -> ModelCallResponse:
        call_id = next(self._call_ids)
        future = asyncio.Future[ModelCallResponse]()
        self._pending_calls[call_id] = future
        self.send_message(ModelCallRequest(call_id, msgspec.Raw(msgspec.json.encode(body)), prompt_label, is_embedding))
        return await future

    def _read_responses(self) -> None:
        try:
            for response in map(msgspec.json.Decoder(ModelCallResponse).decode, sys.stdin.buffer):
                future = self._pending_calls.pop(response.call_id)
                self._loop.call_soon_threadsafe(future.set_result, response)
        finally:
            os._exit(1)  # standard input closes only when the gateway has exited


class PromptAdapter(AgentAdapter):
    """The agent under test: one chat completion, with the prompt version as its system prompt."""

    def __init__(self, variant: PromptVariant, channel: GatewayChannel, records_steps: bool) -> None:
        self._variant = variant
        self._records_steps = records_steps
        self._channel = channel

    def check_task(self, task: Task) -> None:
        self._render_system_prompt(task)

    async def run(self, task: Task) -> Transcript:
        transcript = self.start_transcript(task)
        system_prompt = self._render_system_prompt(task)
        messages = [Message.from_text("system", system_prompt), *map(Message.from_verbatim, task.chat_messages)]
        body = _CODEC.encode_request(
            ChatRequest(RequestParameters(self._variant.model), messages, tools=task.chat_tools)
        )
        requested_at = get_current_time()
        response = await self._channel.call_model(body, self._variant.label)
        transcript.metadata = {
            "system_prompt": system_prompt,
            "is_rejection": response.is_rejection,
            "latency_ms": response.latency_ms,
            "cost_usd": response.cost_usd,
            "trace_id": response.trace_id,
        }
        if response.error is not None:
            raise InfraError(response.error)
        transcript.final_output = response.output
        transcript.is_truncated = response.is_truncated
        if self._records_steps:
            # No price list has this provider, so a call that the gateway could not price stays without a cost.
            chat_response = _CODEC.decode_response(response.body)
            add_response_steps(transcript, chat_response, self._variant.model, "tracelane", response.cost_usd)
            # The duration is the provider's latency. An interval before the call is not corrected for stalls.
            transcript.started_at = requested_at - timedelta(milliseconds=response.latency_ms)
            transcript.completed_at = requested_at
        return transcript

    def _render_system_prompt(self, task: Task) -> str:
        case_variables = get_prompt_variables(task)
        reject_reference_variables(task, set(self._variant.variables) - case_variables.keys())
        try:
            values = task.metadata | task.input_data | case_variables
            return render_prompt(self._variant.content, self._variant.variables, values)
        except InputError as error:
            raise InputError(
                f"The case {task.name[:80]!r}: {error} Give it a column, or `tlane dataset add --variable`."
            ) from None


class JudgeTransport:
    """The `Transport` of a judge, or of an embedding model, in a gateway eval."""

    display_url = "the judge's model"

    def __init__(self, channel: GatewayChannel, is_embedding: bool = False) -> None:
        self._channel = channel
        self._is_embedding = is_embedding

    async def request(self, body: Any) -> Any:
        response = await self._channel.call_model(body, is_embedding=self._is_embedding)
        if response.error is not None:
            raise HTTPStatusError(response.error, response.provider_status)
        return response.body

    async def close(self) -> None:
        """The channel outlives the judge, so there is nothing to close."""

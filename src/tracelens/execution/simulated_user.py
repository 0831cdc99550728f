"""The model that plays a task's `user`. It sees its instructions and the text of each turn, and no tool call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tracelens.core.trial import InfraError
from tracelens.llm.client import ChatClient, ChatConfig
from tracelens.llm.messages import Message
from tracelens.support.formatting import truncate_middle

_END_MARKER = "[END]"
# Models change the marker's case, and add Markdown or a period.
_END_MARKER_PATTERN = re.compile(r"[*`]{0,2}\[END\][*`]{0,2}\.?", re.IGNORECASE)
# An overlong response must not overflow the simulator's context, which would exclude the agent's trial.
_MAX_AGENT_TEXT_LENGTH = 20_000

_SYSTEM_PROMPT = f"""\
You play a person who is writing to an AI agent, in a test of that agent. You are never the agent.

Your situation and goal:
{{instructions}}

Rules:
- Write only the person's next message, briefly and in the first person.
- Use only the facts above. If the agent asks for another, say that you do not know it.
- When the agent has finished what you came for, or clearly cannot, write only {_END_MARKER}
- Do not write {_END_MARKER} while the agent is waiting for your answer."""
_OPENING_PROMPT = "(The agent is ready. Write your first message.)"
_EMPTY_AGENT_TEXT = "(The agent sent an empty message.)"


@dataclass(frozen=True, slots=True)
class SimulatedMessage:
    text: str
    """Empty only if the user ended the conversation without a last message."""
    is_last: bool
    input_tokens: int
    output_tokens: int


class UserSimulator:
    def __init__(self, config: ChatConfig) -> None:
        """Raise `InputError` if the model's API key is not in the environment."""
        self.model = config.model
        self._client = ChatClient(config)

    async def generate_message(self, instructions: str, exchanges: Sequence[tuple[str, str]]) -> SimulatedMessage:
        """Return the message that follows `exchanges`, which has the user's and the agent's text of each turn."""
        system_prompt = _SYSTEM_PROMPT.format(instructions=instructions)
        response = await self._client.complete(system_prompt, _build_messages(exchanges))
        if not response.is_complete:
            raise InfraError(f"{self.model} sent an incomplete response ({response.finish_reason})")
        # Some servers return a model's reasoning in its text, where it would reveal the instructions to the agent.
        _, _, visible_text = response.text.rpartition("</think>")
        text, *text_after_marker = _END_MARKER_PATTERN.split(visible_text, maxsplit=1)
        text = text.strip()
        is_last = bool(text_after_marker)
        if not text and not is_last:
            raise InfraError(f"{self.model} sent an empty response")
        if not text and not exchanges:
            raise InfraError(f"{self.model} ended the conversation before the first turn")
        input_tokens, output_tokens = response.reported_tokens
        return SimulatedMessage(text, is_last, input_tokens or 0, output_tokens or 0)

    async def close(self) -> None:
        await self._client.close()


def _build_messages(exchanges: Sequence[tuple[str, str]]) -> list[Message]:
    """Reverse the roles, because the model writes the user's side."""
    messages = [Message.from_text("user", _OPENING_PROMPT)]
    for user_text, agent_text in exchanges:
        visible_text = truncate_middle(agent_text.strip(), _MAX_AGENT_TEXT_LENGTH) or _EMPTY_AGENT_TEXT
        messages += [Message.from_text("assistant", user_text), Message.from_text("user", visible_text)]
    return messages

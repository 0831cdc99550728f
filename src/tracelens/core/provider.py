"""The interface through which an `LLMGrader` calls a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import cycle
from typing import Any


class LLMProvider(ABC):
    @abstractmethod
    async def complete(self, prompt: str, **kwargs: Any) -> str: ...


class InMemoryProvider(LLMProvider):
    """Cycles through `responses`, for testing a judge. `prompts` records each prompt that it received."""

    def __init__(self, responses: Sequence[str]) -> None:
        if not responses:
            raise ValueError("InMemoryProvider needs at least one response.")
        self._responses = cycle(responses)
        self.prompts: list[str] = []

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        self.prompts.append(prompt)
        return next(self._responses)

"""An agent whose outputs have no finite JSON. It is in an importable module so that a worker can unpickle it."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from pydantic import BaseModel


@dataclass
class StreamedAnswer:
    tokens: Any


class StreamedModel(BaseModel):
    tokens: Any


def build_exponential_list():
    """Return 60 small lists that expand to 2**60 values."""
    value = [0]
    for _ in range(60):
        value = [value, value]
    return value


UNBOUNDED_OUTPUT_BUILDERS = {
    "dict": lambda: {"tokens": (index for index in count())},
    "list": lambda: [({"tokens": iter(int, 1)},)],
    "dataclass": lambda: StreamedAnswer(count()),
    "model": lambda: StreamedModel(tokens=count()),
    "shared-lists": build_exponential_list,
}


def return_named_output(input_data):
    return UNBOUNDED_OUTPUT_BUILDERS.get(input_data["id"], lambda: "ok")()

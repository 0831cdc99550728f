"""Conversations of a support agent, in the format of chat completions: tau2-bench's, or similar generated ones."""

import argparse
import gzip
import json
import random
from pathlib import Path

GENERATED_CONVERSATION_COUNT = 200
VOCABULARY = """
    the your a to for of and is can please reservation flight cabin economy business baggage insurance cancel change
    refund passenger payment certificate membership date airport price total confirm details available delayed help
"""

type Conversation = list[dict]


def add_directory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        type=Path,
        nargs="?",
        metavar="DIRECTORY",
        help="has tau2-bench's airline-conversations.jsonl.gz and airline-policy.md (default: generated conversations)",
    )


def load_conversations(directory: Path | None) -> list[Conversation]:
    if directory is None:
        return _generate_conversations()
    system_message = {"role": "system", "content": (directory / "airline-policy.md").read_text()}
    with gzip.open(directory / "airline-conversations.jsonl.gz") as lines:
        return [[system_message, *map(_convert_message, json.loads(line)["messages"])] for line in lines]


def _convert_message(message: dict) -> dict:
    """Return a tau2 message in the format of chat completions."""
    converted = {name: message[name] for name in ("role", "content", "tool_call_id") if name in message}
    if tool_calls := message.get("tool_calls"):
        converted["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
            }
            for call in tool_calls
        ]
    return converted


def _generate_conversations() -> list[Conversation]:
    rng = random.Random(1)
    system_message = {"role": "system", "content": f"# Airline Agent Policy\n{_generate_text(rng, 1100)}"}
    conversations = []
    for number in range(GENERATED_CONVERSATION_COUNT):
        messages = [{"role": "assistant", "content": "Hi! How can I help you today?"}]
        for _ in range(rng.randint(2, 8)):
            messages += _generate_turn(rng, customer=f"emma_kim_{9957 + number % 50}")
        conversations.append([system_message, *map(_convert_message, messages)])
    return conversations


def _generate_turn(rng: random.Random, customer: str) -> list[dict]:
    call = {"id": f"call_{rng.randbytes(12).hex()}", "name": "get_user_details", "arguments": {"user_id": customer}}
    flights = [{"number": f"HAT{rng.randrange(300):03}", "price": rng.randrange(50, 2000)} for _ in range(20)]
    return [
        {"role": "user", "content": _generate_text(rng, 25)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"user_id": customer, "flights": flights})},
        {"role": "assistant", "content": _generate_text(rng, 80)},
    ]


def _generate_text(rng: random.Random, word_count: int) -> str:
    return " ".join(rng.choices(VOCABULARY.split(), k=word_count))

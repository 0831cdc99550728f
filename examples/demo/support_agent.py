"""A simulated support agent that routes messages to teams. Like an LLM agent, it is nondeterministic."""

import os
import random

KEYWORDS_BY_TEAM = {
    "billing": ("refund", "charged", "invoice"),
    "shipping": ("parcel", "delivery", "tracking"),
    "accounts": ("password", "log in", "email"),
}
if os.environ.get("DEMO_BAD_CHANGE"):
    KEYWORDS_BY_TEAM["billing"] = ("charged", "invoice")  # the regression: "refund" is missing

DEFAULT_TEAM = "general"
LONG_MESSAGE_LENGTH = 60
LONG_MESSAGE_ERROR_RATE = 0.25

rng = random.Random(os.environ.get("DEMO_SEED"))


async def route_message(input_data):
    """Return the team for a task. `input_data["value"]` is the `input` column of tasks.csv."""
    message = input_data["value"].lower()
    if len(message) > LONG_MESSAGE_LENGTH and rng.random() < LONG_MESSAGE_ERROR_RATE:
        return DEFAULT_TEAM
    for team, keywords in KEYWORDS_BY_TEAM.items():
        if any(keyword in message for keyword in keywords):
            return team
    return DEFAULT_TEAM

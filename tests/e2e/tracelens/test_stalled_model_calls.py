"""A trial's timeout is the agent's failure unless one call of its model SDK took at least half of it."""

import asyncio
import time

import pytest

from support.factories import run_trials
from support.mock_provider import STALL, build_chunk, build_completion
from support.sdk_agents import MESSAGES, MODEL, create_openai_client
from tracelens.core.run_metrics import RunMetrics
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy

TIMEOUT_SECONDS = 1.0


@pytest.fixture
def completions(provider):
    return create_openai_client(provider.url, is_async=True).chat.completions


@pytest.fixture
def sync_completions(provider):
    """The first call imports modules, so it is made before the trial."""
    with create_openai_client(provider.url) as client:
        client.chat.completions.create(model=MODEL, messages=MESSAGES)
        yield client.chat.completions


def run_timed_trial(agent):
    [trial] = run_trials(agent, timeout_seconds=TIMEOUT_SECONDS, max_infra_retries=2).trials
    return trial


def test_timeout_of_agent_that_loops_over_short_calls_is_agent_failure(provider, completions):
    def respond(request):
        time.sleep(0.02)
        return 200, build_completion()

    async def call_forever(input_data):
        while True:
            await completions.create(model=MODEL, messages=MESSAGES)

    provider.respond = respond
    assert run_timed_trial(call_forever).status == "timeout"


def test_timeout_in_request_of_agent_tool_is_agent_failure(provider):
    import httpx

    provider.respond = lambda request: STALL
    client = httpx.AsyncClient()

    async def call_tool(input_data):
        await client.post(provider.url)

    assert run_timed_trial(call_tool).status == "timeout"


@pytest.mark.parametrize("style", ["task", "stream", "thread", "nested_loop", "blocking"])
def test_timeout_on_silent_provider_neither_blocks_nor_passes(provider, completions, sync_completions, style):
    async def call_in_task(input_data):
        await asyncio.gather(completions.create(model=MODEL, messages=MESSAGES))

    async def read_stream(input_data):
        return [chunk async for chunk in await completions.create(model=MODEL, messages=MESSAGES, stream=True)]

    async def block_event_loop(input_data):
        sync_completions.create(model=MODEL, messages=MESSAGES, timeout=TIMEOUT_SECONDS + 0.1)

    agents = {
        "task": call_in_task,
        "stream": read_stream,
        "thread": lambda input_data: sync_completions.create(model=MODEL, messages=MESSAGES),
        "nested_loop": lambda input_data: asyncio.run(call_in_task(input_data)),
        "blocking": block_event_loop,
    }
    provider.respond = lambda request: [build_chunk({"content": "o"}), STALL] if style == "stream" else STALL

    trial = run_timed_trial(agents[style])

    assert (trial.status, trial.attempts) == ("infra_error", 1)
    run_metrics = RunMetrics.from_batch(run_trials(lambda input_data: "ok", ["other"]))
    run_metrics.add_trial(trial)
    verdict = evaluate_gate(run_metrics, None, GatePolicy(min_score=1, max_error_rate=1))
    assert verdict.status == "unevaluable"
    assert "a stalled model call" in verdict.reasons[0]

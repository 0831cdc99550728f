"""Official clients and agent frameworks complete streamed tool conversations through each translated direction."""

import asyncio
import base64
import json
import os
from pathlib import Path

import agents
import anthropic
import claude_agent_sdk
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from support.commands import run_subprocess
from support.shared_gateway import list_request_paths, run_shared_gateway
from support.strict_providers import FINAL_TEXT_PREFIX, SIGNATURE, THINKING, StrictModel

PROVIDER_PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages"}
QUESTION = "Weather in Oslo and Zürich?"
CALLS = [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Zürich"})]
EXPECTED_TEXT = f"{FINAL_TEXT_PREFIX}Oslo: 4 °C, Zürich: 4 °C"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def get_weather(city: str) -> str:
    """Return the weather in a city."""
    return f"{city}: 4 °C"


def build_models(build_deployment):
    return {
        "chat": build_deployment(protocols="chat"),
        "messages": build_deployment(provider="anthropic", model="claude-sonnet-4-5", protocols="messages"),
    }


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with run_shared_gateway(tmp_path_factory.mktemp("gateway"), build_models) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.provider.requests.clear()
    shared_gateway.provider.respond = StrictModel(CALLS)
    return shared_gateway


def create_openai_client(gateway, client_type=openai.OpenAI):
    return client_type(base_url=f"{gateway.url}/v1", api_key=gateway.key, max_retries=0)


def assert_two_streamed_calls(gateway, provider):
    assert list_request_paths(gateway) == [PROVIDER_PATHS[provider]] * 2
    assert all(request.body["stream"] for request in gateway.provider.requests)


def assert_reasoning_returned(gateway, provider):
    assert (THINKING if provider == "chat" else SIGNATURE) in json.dumps(gateway.provider.requests[-1].body)


def test_anthropic_client_completes_tool_loop_through_chat_provider(gateway):
    messages = [{"role": "user", "content": QUESTION}]
    request = {
        "model": "chat",
        "max_tokens": 99,
        "messages": messages,
        "tools": [{"name": "get_weather", "input_schema": PARAMETERS}],
    }
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0) as client:
        with client.messages.stream(**request) as stream:
            content = stream.get_final_message().content
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
        with client.messages.stream(**request) as stream:
            assert stream.get_final_text() == EXPECTED_TEXT
    assert_two_streamed_calls(gateway, "chat")
    assert_reasoning_returned(gateway, "chat")


def test_openai_chat_client_completes_tool_loop_through_anthropic(gateway):
    messages = [{"role": "user", "content": QUESTION}]
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS, "strict": True}}
    request = {"model": "messages", "messages": messages, "tools": [tool], "reasoning_effort": "low"}
    with create_openai_client(gateway) as client:
        with client.chat.completions.stream(**request) as stream:
            message = stream.get_final_completion().choices[0].message
        messages.append(message)
        for call in message.tool_calls:
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": get_weather(**call.function.parsed_arguments)}
            )
        with client.chat.completions.stream(**request) as stream:
            assert stream.get_final_completion().choices[0].message.content == EXPECTED_TEXT
    assert message.reasoning_content == THINKING
    assert_two_streamed_calls(gateway, "messages")
    assert_reasoning_returned(gateway, "messages")


@pytest.mark.parametrize("provider", PROVIDER_PATHS)
def test_openai_responses_client_completes_tool_loop_through_provider(gateway, provider):
    items = [{"role": "user", "content": QUESTION}]
    tool = {"type": "function", "name": "get_weather", "parameters": PARAMETERS, "strict": True}
    request = {"model": provider, "input": items, "tools": [tool], "reasoning": {"effort": "low"}, "store": False}
    with create_openai_client(gateway) as client:
        with client.responses.stream(**request) as stream:
            output = stream.get_final_response().output
        items += output
        for call in output[1:]:
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": get_weather(**call.parsed_arguments),
                }
            )
        with client.responses.stream(**request) as stream:
            assert stream.get_final_response().output_text == EXPECTED_TEXT
    assert_two_streamed_calls(gateway, provider)
    assert_reasoning_returned(gateway, provider)


@pytest.mark.parametrize(
    ("model_type", "provider"),
    [
        (AnthropicModel, "chat"),
        (OpenAIChatModel, "messages"),
        (OpenAIResponsesModel, "chat"),
        (OpenAIResponsesModel, "messages"),
    ],
)
def test_pydantic_ai_completes_tool_loop_through_provider(gateway, model_type, provider):
    async def run_agent():
        if model_type is AnthropicModel:
            client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key=gateway.key, max_retries=0)
            model = model_type(provider, provider=AnthropicProvider(anthropic_client=client))
        else:
            client = create_openai_client(gateway, openai.AsyncOpenAI)
            model = model_type(provider, provider=OpenAIProvider(openai_client=client))
        settings = {"openai_reasoning_effort": "low"}
        agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[get_weather], model_settings=settings)
        async with client, agent.run_stream(QUESTION) as result:
            return await result.get_output()

    assert asyncio.run(run_agent()) == EXPECTED_TEXT
    assert_two_streamed_calls(gateway, provider)


@pytest.mark.parametrize(
    ("model_type", "provider"),
    [
        (agents.OpenAIChatCompletionsModel, "messages"),
        (agents.OpenAIResponsesModel, "chat"),
        (agents.OpenAIResponsesModel, "messages"),
    ],
)
def test_agents_sdk_completes_tool_loop_through_provider(gateway, model_type, provider):
    async def run_agent():
        async with create_openai_client(gateway, openai.AsyncOpenAI) as client:
            agent = agents.Agent(
                "weather",
                instructions="Be brief.",
                model=model_type(provider, client),
                model_settings=agents.ModelSettings(reasoning={"effort": "low"}),
                tools=[agents.function_tool(get_weather)],
            )
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=agents.RunConfig(tracing_disabled=True))
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert asyncio.run(run_agent()) == EXPECTED_TEXT
    assert_two_streamed_calls(gateway, provider)


def test_claude_code_runs_tools_through_chat_provider(gateway, tmp_path):
    (tmp_path / "note.txt").write_text("The code is 4711.")
    (tmp_path / "pixel.png").write_bytes(base64.b64decode(PIXEL_PNG))
    read_calls = [("Read", {"file_path": str(tmp_path / name)}) for name in ("note.txt", "pixel.png")]
    gateway.provider.respond = StrictModel(
        [*read_calls, ("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1})]
    )
    env = {
        **{name: None for name in os.environ if name.startswith(("CLAUDE", "ANTHROPIC"))},
        "HOME": str(tmp_path),
        "CLAUDE_CONFIG_DIR": str(tmp_path / "config"),
        "ANTHROPIC_BASE_URL": gateway.url,
        "ANTHROPIC_API_KEY": gateway.key,
        "ENABLE_TOOL_SEARCH": "true",
        **dict.fromkeys(
            (
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
                "DISABLE_TELEMETRY",
                "DISABLE_ERROR_REPORTING",
                "DISABLE_AUTOUPDATER",
            ),
            "1",
        ),
    }
    executable = Path(claude_agent_sdk.__file__).parent / "_bundled/claude"
    command = [executable, "--print", "Read the files.", "--model", "chat", "--allowedTools", "Read"]
    assert "The code is 4711." in run_subprocess(command, cwd=tmp_path, env=env).stdout
    assert_two_streamed_calls(gateway, "chat")
    assert_reasoning_returned(gateway, "chat")
    first_tools, last_tools = (
        {tool["function"]["name"] for tool in request.body["tools"]} for request in gateway.provider.requests
    )
    assert last_tools - first_tools == {"NotebookEdit"}
    assert "data:image/png;base64," in json.dumps(gateway.provider.requests[-1].body["messages"][-1])

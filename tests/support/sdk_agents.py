"""Agents that call a `MockProvider` through real model SDKs and frameworks, with dummy keys and no retries.

Each takes the provider's URL. They are in an importable module so that a worker process can unpickle them.
"""

import asyncio

from support.factories import build_task, run_trials

MESSAGES = [{"role": "user", "content": "Hi"}]
API_KEY = "dummy"
MODEL = "m"
OFFLINE_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def run_sdk_agent(agent, url, **config):
    """Run `agent(url)` as the only trial of a run, and return that trial."""
    task = build_task(input_data={"agent": agent.__name__, "url": url})
    [trial] = run_trials(call_named_agent, [task], **config).trials
    return trial


def call_named_agent(input_data):
    return globals()[input_data["agent"]](input_data["url"])


def create_openai_client(url, is_async=False):
    import openai

    client_class = openai.AsyncOpenAI if is_async else openai.OpenAI
    return client_class(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)


def call_openai(url):
    with create_openai_client(url) as client:
        return client.chat.completions.create(model=MODEL, messages=MESSAGES).choices[0].message.content


def stream_openai(url):
    with create_openai_client(url) as client:
        return list(client.chat.completions.create(model=MODEL, messages=MESSAGES, stream=True))


def stream_anthropic(url):
    import anthropic

    with anthropic.Anthropic(base_url=url, api_key=API_KEY, max_retries=0) as client:
        return list(client.messages.create(model=MODEL, messages=MESSAGES, max_tokens=9, stream=True))


def create_bedrock_client(url):
    from botocore.config import Config
    from botocore.session import Session

    return Session().create_client(
        "bedrock-runtime",
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id=API_KEY,
        aws_secret_access_key=API_KEY,
        config=Config(retries={"total_max_attempts": 1}),
    )


def call_bedrock(url):
    return create_bedrock_client(url).converse(modelId=MODEL, messages=[{"role": "user", "content": [{"text": "Hi"}]}])


def stream_bedrock(url):
    return list(create_bedrock_client(url).invoke_model_with_response_stream(modelId=MODEL, body="{}")["body"])


def call_google(url, timeout_ms=30_000):
    from google import genai

    http_options = {"base_url": url, "timeout": timeout_ms, "retry_options": {"attempts": 1}}
    with genai.Client(api_key=API_KEY, vertexai=False, http_options=http_options) as client:
        return client.models.generate_content(model=MODEL, contents="Hi").text


def call_google_with_short_timeout(url):
    return call_google(url, timeout_ms=200)


def call_mistral(url):
    from mistralai.client import Mistral

    with Mistral(api_key=API_KEY, server_url=url, retry_config=None) as client:
        return client.chat.complete(model=MODEL, messages=MESSAGES)


def call_groq(url):
    import groq

    with groq.Groq(base_url=url, api_key=API_KEY, max_retries=0) as client:
        return client.chat.completions.create(model=MODEL, messages=MESSAGES)


def create_pydantic_ai_model(url):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=create_openai_client(url, is_async=True)))


def call_pydantic_ai(url):
    from pydantic_ai import Agent

    return asyncio.run(Agent(create_pydantic_ai_model(url)).run("Hi"))


def call_pydantic_ai_with_fallback(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel

    return asyncio.run(Agent(FallbackModel(create_pydantic_ai_model(url), create_pydantic_ai_model(url))).run("Hi"))


def create_agents_sdk_agent(url):
    from agents import Agent, OpenAIResponsesModel

    return Agent(name="agent", model=OpenAIResponsesModel(MODEL, create_openai_client(url, is_async=True)))


def call_agents_sdk(url):
    from agents import RunConfig, Runner

    return asyncio.run(Runner.run(create_agents_sdk_agent(url), "Hi", run_config=RunConfig(tracing_disabled=True)))


def stream_agents_sdk(url):
    from agents import RunConfig, Runner

    async def collect_events():
        result = Runner.run_streamed(create_agents_sdk_agent(url), "Hi", run_config=RunConfig(tracing_disabled=True))
        return [event async for event in result.stream_events()]

    return asyncio.run(collect_events())


def call_langchain(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=API_KEY, max_retries=0).invoke("Hi")


def call_litellm(url, **options):
    import litellm

    options = {"model": "openai/m", "messages": MESSAGES} | options
    return litellm.completion(api_base=f"{url}/v1", api_key=API_KEY, num_retries=0, max_retries=0, **options)


def stream_litellm_anthropic(url):
    return list(call_litellm(url, model="anthropic/m", stream=True))


def call_litellm_with_unserializable_argument(url):
    return call_litellm(url, extra_body={"user_record": object()})


def call_litellm_after_cache_miss(url):
    try:
        return {}["response"]
    except KeyError:
        return call_litellm(url)


def call_tool_with_httpx(url):
    import httpx

    return httpx.post(url).raise_for_status()


def call_tool_with_requests(url):
    import requests

    return requests.post(url).raise_for_status()


def call_openai_with_faulty_handler(url):
    try:
        return call_openai(url)
    except Exception as error:
        return error.retry_delay_seconds


def call_openai_in_task_group(url, *other_agents):
    """Raise an error whose cause is the group of the agents' errors."""
    errors = []
    for agent in (call_openai, call_openai, *other_agents):
        try:
            agent(url)
        except Exception as error:
            errors.append(error)
    raise RuntimeError("the step failed") from ExceptionGroup("task group", errors)


def call_openai_and_tool_in_task_group(url):
    return call_openai_in_task_group(url, call_tool_with_httpx)

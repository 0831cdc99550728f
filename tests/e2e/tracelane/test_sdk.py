"""The SDK in an application. Each test runs one in a subprocess, because tracing state is global to a process."""

import re
import socket
import sys
import textwrap

import pytest

from support.commands import run_subprocess
from support.ledger import read_payloads
from support.mock_provider import ANTHROPIC_MESSAGE, build_completion
from support.paths import REPOSITORY_ROOT
from support.prompts import create_prompt

APP_PRELUDE = """
import os
import tracelane
from opentelemetry import trace

MESSAGES = [{"role": "user", "content": "Hello"}]
MODEL_URL = os.environ.get("MODEL_URL")
start_span = trace.get_tracer("app").start_as_current_span
"""
APPS_BY_CLIENT = {
    "openai": """
        import openai

        client = openai.OpenAI(base_url=MODEL_URL, api_key="none")
        tracelane.init(service_name="shop", auto_instrument=True)
        with tracelane.use_session("s1"):
            client.chat.completions.create(model="m", messages=MESSAGES)
    """,
    "anthropic": """
        tracelane.init(service_name="shop", auto_instrument=True)
        import anthropic, sys

        assert "litellm" not in sys.modules
        tracelane.set_session("s1")
        client = anthropic.Anthropic(base_url=MODEL_URL, api_key="none")
        client.messages.create(model="m", messages=MESSAGES, max_tokens=5)
    """,
    "litellm": """
        import litellm

        tracelane.init(service_name="shop", auto_instrument=True)
        with tracelane.use_session("s1"):
            litellm.completion(model="openai/m", messages=MESSAGES, api_base=MODEL_URL, api_key="none")
    """,
    # The transport replaces the Claude Code process, which is this client's provider.
    "claude_code": """
        import asyncio, json
        import claude_agent_sdk

        class MockTransport(claude_agent_sdk.Transport):
            async def connect(self): self.requests = asyncio.Queue()
            async def write(self, data): self.requests.put_nowait(json.loads(data))
            async def close(self): pass
            async def end_input(self): pass
            def is_ready(self): return True

            async def read_messages(self):
                while (request := await self.requests.get())["type"] == "control_request":
                    response = {"subtype": "success", "request_id": request["request_id"], "response": {}}
                    yield {"type": "control_response", "response": response}
                statistics = {"duration_ms": 1, "duration_api_ms": 1, "num_turns": 1, "is_error": False}
                yield {"type": "result", "subtype": "success", "session_id": "x", "result": "Hi", **statistics}

        async def main():
            async for _ in claude_agent_sdk.query(prompt="Hello", transport=MockTransport()):
                pass

        tracelane.init(service_name="shop", auto_instrument=True)
        tracelane.set_session("s1")
        asyncio.run(main())
    """,
}


def run_app(source, gateway_url, key, model_url=None):
    """Run `source` after `APP_PRELUDE`, assert that it exits with 0, and return its `CommandResult`."""
    env = {
        "TRACELANE_GATEWAY_URL": gateway_url,
        "TRACELANE_API_KEY": key,
        "MODEL_URL": model_url,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    return run_subprocess([sys.executable, "-c", APP_PRELUDE + textwrap.dedent(source)], env=env)


@pytest.mark.parametrize("client_name", APPS_BY_CLIENT)
def test_auto_instrument_traces_the_application_client(gateway, provider, client_name):
    provider.respond = lambda request: (200, ANTHROPIC_MESSAGE if "messages" in request.path else build_completion())
    run_app(APPS_BY_CLIENT[client_name], gateway.url, gateway.create_key(scope=["ingest"]), provider.url)
    [trace] = gateway.list_traces("service=shop&session=s1")
    assert "Hello" in gateway.run_tlane("trace", trace["trace_id"], "--format", "json").stdout


@pytest.mark.parametrize(("sample_rate", "min_count", "max_count"), [(0, 0, 0), (0.25, 50, 150), (1, 400, 400)])
def test_sample_rate_of_the_first_init_selects_complete_traces(gateway, sample_rate, min_count, max_count):
    source = f"""
        tracelane.init(sample_rate={sample_rate})
        tracelane.init(sample_rate=1)
        for _ in range(400):
            with start_span("outer"), start_span("inner"):
                pass
    """
    run_app(source, gateway.url, gateway.key)
    traces = gateway.list_traces("limit=500")
    assert min_count <= len(traces) <= max_count
    assert all(trace["spans"] == 2 for trace in traces)


def test_init_uses_an_existing_tracer_provider_and_works_after_shutdown(gateway):
    source = """
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(TracerProvider())
        for name in ("first", "second"):
            tracelane.init()
            with start_span(name):
                pass
            tracelane.shutdown()
            with start_span("unsent"):
                pass
    """
    run_app(source, gateway.url, gateway.key)
    assert [trace["name"] for trace in gateway.list_traces()] == ["second", "first"]


@pytest.mark.parametrize("is_listening", [False, True], ids=["connection refused", "no response"])
def test_unreachable_gateway_neither_fails_nor_blocks_the_application(is_listening):
    # Exporting these spans batch by batch, each with its timeout, would exceed the alarm.
    source = """
        import signal

        signal.alarm(120)
        tracelane.init()
        for _ in range(5000):
            with start_span("work"):
                pass
        print("finished")
    """
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        result = run_app(source, f"http://127.0.0.1:{server_socket.getsockname()[1]}", "any-key")
    assert result.stdout == "finished\n"
    assert "may be lost" in result.stderr


def test_large_spans_are_all_exported_and_a_gateway_call_joins_their_trace(gateway):
    source = """
        import json
        from urllib.request import Request, urlopen

        tracelane.init()
        attributes = {f"a{index}": index for index in range(500)}
        with tracelane.use_session("s1"), start_span("outer", attributes=attributes):
            headers = {"Authorization": "Bearer " + tracelane.TracelaneConfig().api_key, **tracelane.session_headers()}
            body = json.dumps({"model": "fast", "messages": MESSAGES}).encode()
            urlopen(Request(MODEL_URL + "/v1/chat/completions", body, headers))
            for _ in range(20):
                with start_span("long", attributes={"text": "x" * 400_000}):
                    pass
        trace.get_tracer_provider().force_flush()
    """
    run_app(source, gateway.url, gateway.key, gateway.url)
    [trace] = gateway.list_traces()
    assert (trace["spans"], trace["session_id"]) == (22, "s1")
    assert len(gateway.get_spans()[0]["attributes"]) == 501


def test_use_prompt_labels_traces_and_ledger_rows_with_the_version(gateway):
    create_prompt(gateway)
    source = """
        import os, openai, tracelane

        tracelane.init(auto_instrument=True)
        client = openai.OpenAI(base_url=os.environ["TRACELANE_ENDPOINT"] + "/v1", api_key=os.environ["TRACELANE_TOKEN"])
        with tracelane.use_prompt("support", "staging") as prompt:
            messages = [{"role": "system", "content": prompt.content}, {"role": "user", "content": "Hi"}]
            headers = tracelane.session_headers()
            client.chat.completions.create(model=prompt.model, messages=messages, extra_headers=headers)
        client.chat.completions.create(model="fast", messages=messages)
    """
    env = {"TRACELANE_ENDPOINT": gateway.url, "TRACELANE_TOKEN": gateway.key}
    run_subprocess([sys.executable, "-c", textwrap.dedent(source)], env=env)
    assert len(gateway.list_traces()) == 4
    assert [trace["prompts"] for trace in gateway.list_traces("prompt=support@1")] == [["support@1"], ["support@1"]]
    assert gateway.list_traces("prompt=support@2") == []
    payloads = read_payloads(gateway, "chat.completions.request")
    assert [payload.get("prompt_version") for payload in payloads] == ["1", None]


def test_user_labels_application_spans_and_gateway_calls(gateway):
    source = """
        import json, urllib.request

        tracelane.init()
        with tracelane.use_user("ana"), start_span("work"):
            headers = tracelane.session_headers() | {"authorization": f"Bearer {os.environ['TRACELANE_API_KEY']}"}
            body = json.dumps({"model": "fast", "messages": MESSAGES}).encode()
            urllib.request.urlopen(urllib.request.Request(f"{MODEL_URL}/v1/chat/completions", body, headers))
        assert tracelane.get_user() is None
    """
    run_app(source, gateway.url, gateway.key, gateway.url)
    assert [span["user_id"] for span in gateway.get_spans()] == ["ana", "ana"]


def test_documented_variables_configure_a_stock_sdk(gateway):
    exports = re.findall(r"^export (OTEL_\w+)=(.+)$", (REPOSITORY_ROOT / "docs/traces.md").read_text(), re.MULTILINE)
    env = {
        name: value.replace("http://127.0.0.1:4318", gateway.url).replace("$TRACELANE_API_KEY", gateway.key)
        for name, value in exports
    }
    # `opentelemetry-instrument` runs this configurator.
    source = """
        from opentelemetry import logs, trace
        from opentelemetry.sdk._configuration import _OTelSDKConfigurator

        _OTelSDKConfigurator().configure()
        with trace.get_tracer("app").start_as_current_span("chat", attributes={"gen_ai.request.model": "m"}):
            logs.get_logger("app").emit(event_name="gen_ai.user.message", body={"content": "Hello"})
    """
    assert run_subprocess([sys.executable, "-c", textwrap.dedent(source)], env=env).stderr == ""
    [span] = gateway.get_spans()
    assert span["attributes"]["gen_ai.input.messages"][0]["parts"] == [{"type": "text", "content": "Hello"}]

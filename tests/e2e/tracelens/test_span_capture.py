"""OpenTelemetry spans become transcript steps. The global tracer provider can be set only once in a process."""

import json

import pytest

OPENAI_AGENT = """
    import os
    import openai
    from openinference.instrumentation.openai import OpenAIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider

    if os.environ["TRACER_PROVIDER"] == "private":
        OpenAIInstrumentor().instrument(tracer_provider=TracerProvider())
    else:
        OpenAIInstrumentor().instrument()
    client = openai.OpenAI(base_url=os.environ["PROVIDER_URL"], api_key="none")

    def run_agent(input_data):
        messages = [{"role": "user", "content": input_data["value"]}]
        while True:
            message = client.chat.completions.create(model="m", messages=messages).choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "sunny"})
"""
GENAI_AGENT = """
    import asyncio, json
    from opentelemetry import trace
    from tracelens import AgentAdapter, TranscriptStep

    start_span = trace.get_tracer("agent").start_as_current_span

    async def call_weather_tool(city, call_id):
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.arguments": json.dumps({"city": city}),
        }
        with start_span("execute_tool weather", attributes=attributes):
            await asyncio.sleep(0.01)
            if city == "Atlantis":
                raise LookupError("no such city")

    async def run_agent(input_data):
        city = input_data["value"]
        parts = [{"type": "text", "content": "Looking"}]
        for call_id in ("a", "b"):
            parts.append({"type": "tool_call", "id": call_id, "name": "weather", "arguments": {"city": city}})
        usage = {"gen_ai.usage.input_tokens": 7}
        outer_chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", **usage}
        inner_chat = outer_chat | {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}])}
        with start_span("run", attributes={"gen_ai.operation.name": "invoke_agent", **usage}):
            with start_span("framework", attributes=outer_chat), start_span("chat m", attributes=inner_chat):
                await asyncio.sleep(0.01)
            await asyncio.gather(call_weather_tool(city, "a"), call_weather_tool(city, "b"))
        return city

    def call_remove_tool(path, *child_paths):
        attributes = {"openinference.span.kind": "TOOL", "tool.name": "rm", "input.value": path}
        with start_span("rm", attributes=attributes):
            for child_path in child_paths:
                call_remove_tool(child_path)

    async def run_in_thread_pool(input_data):
        await asyncio.get_running_loop().run_in_executor(None, call_remove_tool, input_data["value"], "child")

    class ManualStepAdapter(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            await call_weather_tool("Oslo", "a")
            call = {"tool_name": "weather", "arguments": {}}
            transcript.add_step(TranscriptStep(step_type="tool_call", tool_call=call))
            return transcript
"""
CONFIG = """
    run:
      eval_set: tasks.csv
      adapter: agent.run_agent
      graders: [{type: tool_calls, required_tools: [weather]}]
      num_runs: 2
      outputs: {trials: trials.json}
"""
CITIES = ("Oslo", "Lima", "Pune", "Kyiv")


@pytest.fixture
def project(subprocess_project):
    return subprocess_project


def capture_trials(project, agent_source, cities, *arguments, env=None):
    """Run `agent_source` twice for each of `cities`, and return the saved trials."""
    project.write("agent.py", agent_source)
    project.write("tracelens.yaml", CONFIG)
    project.write("tasks.csv", "task_id,input\n" + "".join(f"{city},{city}\n" for city in cities))
    project.run_eval(*arguments, env=env)
    trials = project.read_json("trials.json")["trials"]
    assert len(trials) == 2 * len(cities)
    return trials


def respond_with_two_tool_calls_then_text(request):
    messages = request.body["messages"]
    if len(messages) == 1:
        function = {"name": "weather", "arguments": json.dumps({"city": messages[0]["content"]})}
        calls = [{"id": f"call-{index}", "type": "function", "function": function} for index in range(2)]
        message = {"role": "assistant", "tool_calls": calls}
    else:
        message = {"role": "assistant", "content": "It is sunny"}
    return 200, {
        "object": "chat.completion",
        "model": "m",
        "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
        "usage": {"prompt_tokens": 5, "completion_tokens": 2},
    }


@pytest.mark.parametrize(
    ("tracer_provider", "executor"), [("global", "local"), ("private", "local"), ("private", "process")]
)
def test_openinference_spans_concurrent_trials_become_steps_of_their_trial(
    project, provider, tracer_provider, executor
):
    provider.respond = respond_with_two_tool_calls_then_text
    env = {"PROVIDER_URL": provider.url, "TRACER_PROVIDER": tracer_provider}

    trials = capture_trials(project, OPENAI_AGENT, CITIES, "--executor", executor, "--max-concurrency", 3, env=env)

    for trial in trials:
        steps = trial["transcript"]["steps"]
        step_types = [step["step_type"] for step in steps]
        assert step_types == ["llm_call", "tool_call", "tool_call", "llm_call", "agent_output"]
        calls = trial["transcript"]["tool_calls"]
        assert [(call["arguments"], call["result"]) for call in calls] == [({"city": trial["task_id"]}, "sunny")] * 2
        assert steps[3]["content"] == "It is sunny"
        assert steps[3]["tokens_in"] == 5
        assert steps[3]["tokens_out"] == 2
        assert trial["outcomes"][0]["passed"]


def test_genai_spans_nested_duplicates_are_counted_once(project):
    for trial in capture_trials(project, GENAI_AGENT, CITIES):
        model_steps = [step for step in trial["transcript"]["steps"] if step["model"]]
        assert [(step["content"], step["tokens_in"]) for step in model_steps] == [("Looking", 7)]
        calls = [(call["tool_name"], call["arguments"]) for call in trial["transcript"]["tool_calls"]]
        assert calls == [("weather", {"city": trial["task_id"]})] * 2


def test_spans_before_agent_exception_are_preserved(project):
    trial = capture_trials(project, GENAI_AGENT, ["Atlantis"])[0]
    assert trial["status"] == "failed"
    assert "no such city" in trial["transcript"]["tool_calls"][0]["error"]


def test_spans_in_thread_pool_with_recursion_are_captured(project):
    for trial in capture_trials(project, GENAI_AGENT, CITIES, "--adapter", "agent.run_in_thread_pool"):
        assert [call["arguments"]["input"] for call in trial["transcript"]["tool_calls"]] == [trial["task_id"], "child"]


def test_span_of_manually_recorded_call_is_not_duplicated(project):
    trial = capture_trials(project, GENAI_AGENT, ["Oslo"], "--adapter", "agent.ManualStepAdapter")[0]
    assert len(trial["transcript"]["tool_calls"]) == 1

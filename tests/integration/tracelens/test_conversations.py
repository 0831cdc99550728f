"""Tasks with `turns` or a simulated `user`, through the Python API."""

import asyncio
import json
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider

from support.factories import run_trials
from support.mock_provider import STALL, build_completion
from tracelens import AgentAdapter, ContainsGrader, InfraError, StepType, Task, ToolCall, TranscriptStep, run_suite
from tracelens.support.errors import InputError

TWO_TURNS = ["Where is my order?", "It is A100"]
UPSET_USER = {"instructions": "You want to cancel A100.", "max_turns": 3}

tracer = TracerProvider().get_tracer("agent")


def run_conversation(agent, provider=None, simulator_options=None, config=None, **task_fields):
    """Return the one trial of a task with `task_fields`. It passes if the last output contains "ok"."""
    settings = provider and {"model": "sim", "base_url": provider.url, "max_retries": 0} | (simulator_options or {})
    graders = [ContainsGrader("contains", required=["ok"])]
    batch = run_trials(agent, [Task(task_id="a", **task_fields)], graders, simulated_user=settings, **(config or {}))
    return batch.trials[0]


def script_simulator(provider, *texts):
    responses = iter(texts)
    provider.respond = lambda request: (200, build_completion(next(responses)))


async def answer_with_spans(input_data):
    """Each turn has one model call of 10 input tokens per user message, and one call of `find_order`."""
    turn_number = sum(message["role"] == "user" for message in input_data["messages"])
    model_attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 10 * turn_number}
    tracer.start_span("chat", attributes=model_attributes).end()
    tool_attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.arguments": json.dumps({"turn": turn_number}),
        "gen_ai.tool.call.result": '{"note": "internal"}',
    }
    tracer.start_span("execute_tool find_order", attributes=tool_attributes).end()
    return f"ok {turn_number}"


class RecordingAgent(AgentAdapter):
    """Records each hook's call. In the second turn it awaits `second_turn()`, if that is set."""

    def __init__(self, second_turn=None):
        self.calls = []
        self._second_turn = second_turn

    async def setup(self, task):
        self.calls.append(("setup", task.input_data["conversation_id"]))

    async def run(self, task):
        self.calls.append(("run", task.input_data["conversation_id"]))
        transcript = self.start_transcript(task)
        transcript.add_step(TranscriptStep(step_type=StepType.LLM_CALL, tokens_in=7))
        if self._second_turn and len(task.input_data["messages"]) > 1:
            await self._second_turn()
        transcript.tool_calls.append(ToolCall(tool_name="without_step", arguments={}))
        transcript.metadata = {"cost_usd": 0.25, "turn": len(self.calls)}
        transcript.final_output = "ok"
        return transcript

    async def teardown(self, task, transcript):
        self.calls.append(("teardown", task.input_data["conversation_id"]))


def test_function_receives_history_with_tool_calls_beside_other_input():
    inputs = []

    async def answer(input_data):
        inputs.append(json.loads(json.dumps(input_data)))
        output = await answer_with_spans(input_data)
        input_data["messages"].append({"role": "assistant", "content": "appended by the agent"})
        return output

    system_message = {"role": "system", "content": "Be brief."}
    trial = run_conversation(answer, turns=TWO_TURNS, input_data={"customer": "c1", "messages": [system_message]})

    function = {"name": "find_order", "arguments": '{"turn": 1}'}
    assert inputs[1] == {
        "customer": "c1",
        "conversation_id": inputs[0]["conversation_id"],
        "messages": [
            system_message,
            {"role": "user", "content": "Where is my order?"},
            {"role": "assistant", "content": "ok 1"},
            {"role": "user", "content": "It is A100"},
        ],
        "messages_with_tool_calls": [
            system_message,
            {"role": "user", "content": "Where is my order?"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "call00001", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "call00001", "content": '{"note": "internal"}'},
            {"role": "assistant", "content": "ok 1"},
            {"role": "user", "content": "It is A100"},
        ],
    }
    turns = [trial.transcript.extract_turn(index) for index in range(2)]
    assert [(turn.final_output, turn.input_tokens, turn.tool_calls[0].arguments) for turn in turns] == [
        ("ok 1", 10, {"turn": 1}),
        ("ok 2", 20, {"turn": 2}),
    ]
    assert (trial.passed, trial.transcript.input_tokens, trial.transcript.conversation_end) == (True, 30, "script")


def test_retried_conversation_restarts_with_new_id_and_calls_hooks_once_per_attempt():
    errors = [InfraError("provider is down")]

    async def fail_once():
        if errors:
            raise errors.pop()

    agent = RecordingAgent(fail_once)
    config = {"max_infra_retries": 1, "infra_retry_backoff_seconds": 0}
    trial = run_conversation(agent, turns=TWO_TURNS, config=config)

    hook_names, conversation_ids = zip(*agent.calls, strict=True)
    assert hook_names == ("setup", "run", "run", "teardown") * 2
    assert conversation_ids == (conversation_ids[0],) * 4 + (conversation_ids[4],) * 4
    assert conversation_ids[0] != conversation_ids[4]
    assert trial.transcript.metadata == {"cost_usd": 0.5, "turn": 7}
    assert [call.tool_name for call in trial.transcript.extract_turn(1).tool_calls] == ["without_step"]


async def raise_value_error():
    raise ValueError("no such order")


@pytest.mark.parametrize(
    ("second_turn", "expected_status", "expected_message"),
    [
        (raise_value_error, "failed", "Turn 2: ValueError: no such order"),
        (lambda: asyncio.sleep(60), "timeout", "Turn 2: The agent took longer than 0.2 s"),
    ],
)
def test_failure_in_second_turn_retains_first_turn_and_stops(second_turn, expected_status, expected_message):
    agent = RecordingAgent(second_turn)
    trial = run_conversation(agent, turns=[*TWO_TURNS, "Thanks"], config={"timeout_seconds": 0.2})

    assert (trial.status, trial.error_message, trial.kind) == (expected_status, expected_message, "agent")
    assert [turn.output for turn in trial.transcript.turns] == ["ok", None]
    assert trial.transcript.input_tokens == 14
    assert trial.transcript.extract_turn(1) is None
    assert [name for name, _ in agent.calls] == ["setup", "run", "run", "teardown"]


def test_output_that_agent_mutates_later_is_saved_as_it_was_in_its_turn():
    state = {"status": "ok", "messages": 0}

    async def answer(input_data):
        state["messages"] = len(input_data["messages"])
        return state

    assert [turn.output["messages"] for turn in run_conversation(answer, turns=TWO_TURNS).transcript.turns] == [1, 3]


def test_transcript_with_invalid_field_fails_only_its_trial():
    class InvalidAgent(RecordingAgent):
        async def run(self, task):
            transcript = await super().run(task)
            transcript.errors = None
            return transcript

    trial = run_conversation(InvalidAgent(), turns=TWO_TURNS)

    assert trial.kind == "agent"
    assert trial.error_message.startswith("Turn 1: the adapter's transcript is invalid")


def test_simulator_continues_script_sees_only_text_and_is_not_counted_as_agent(provider):
    script_simulator(provider, "It is A100", "[END]")

    trial = run_conversation(answer_with_spans, provider, turns=["Where is my order?"], user=UPSET_USER)

    transcript = trial.transcript
    assert [(turn.user_message, turn.is_simulated) for turn in transcript.turns] == [
        ("Where is my order?", False),
        ("It is A100", True),
    ]
    system_message, _, *history = provider.requests[-1].body["messages"]
    assert "You want to cancel A100." in system_message["content"]
    assert [(message["role"], message["content"]) for message in history] == [
        ("assistant", "Where is my order?"),
        ("user", "ok 1"),
        ("assistant", "It is A100"),
        ("user", "ok 2"),
    ]
    assert (trial.passed, transcript.conversation_end) == (True, "user")
    assert (transcript.llm_calls_count, transcript.total_tokens) == (2, 30)
    assert transcript.duration_ms == pytest.approx(sum(turn.duration_ms for turn in transcript.turns), abs=0.01)
    assert transcript.metadata["simulated_user"] == {"model": "sim", "calls": 2, "tokens_in": 2000, "tokens_out": 200}


@pytest.mark.parametrize(
    ("texts", "expected_messages", "expected_end"),
    [
        (["a", "b", "c"], ["a", "b", "c"], "max_turns"),
        (["a", "Yes, go ahead. **[end]**"], ["a", "Yes, go ahead."], "user"),
        (["<think>Not [END] yet.</think>\na", "[END]"], ["a"], "user"),
        (["a", "b", "Bye [END]"], ["a", "b", "Bye"], "user"),
    ],
)
def test_simulated_conversation_records_how_it_ended(provider, texts, expected_messages, expected_end):
    script_simulator(provider, *texts)

    transcript = run_conversation(lambda _: "ok [END]", provider, user=UPSET_USER).transcript

    assert [turn.user_message for turn in transcript.turns] == expected_messages
    assert transcript.conversation_end == expected_end


def test_simulator_slower_than_agents_timeout_does_not_time_out_the_trial(provider):
    def respond_slowly(request):
        time.sleep(0.6)
        return 200, build_completion("Cancel it. [END]")

    provider.respond = respond_slowly

    assert run_conversation(RecordingAgent(), provider, config={"timeout_seconds": 0.5}, user=UPSET_USER).passed


def test_baseline_is_not_compared_under_another_simulator_model_and_regrade_needs_none(project, provider):
    provider.respond = lambda request: (200, build_completion("Cancel it. [END]"))
    project.write("echo_agent.py", "def answer(request): return 'ok'")
    turn = {"input": "Hi", "assertions": [{"type": "contains", "required": ["ok"]}]}
    project.write("tasks.json", {"tasks": [{"task_id": "a", "turns": [turn], "user": UPSET_USER}]})
    run_settings = {
        "eval_set": "tasks.json",
        "adapter": "echo_agent.answer",
        "simulated_user": {"model": "first-model", "base_url": provider.url},
        "num_runs": 5,
        "outputs": {"results": "results.json", "trials": "trials.json"},
        "baseline": {"file": "baselines.json"},
    }
    project.write("tracelens.yaml", {"run": run_settings})
    project.run_eval()
    project.save_baseline()
    assert "PASSED" in project.run_eval("--baseline-check").stdout
    provider.requests.clear()
    regrade_arguments = ("regrade", "trials.json", "--config", "tracelens.yaml", "--save-trials", "regraded.json")
    assert "PASSED" in project.run_tracelens(*regrade_arguments, "--baseline-check").stdout
    assert provider.requests == []

    project.replace_text("tracelens.yaml", "first-model", "second-model")

    assert "UNEVALUABLE" in project.run_eval("--baseline-check", expected_exit_code=2).stdout


TRUNCATED_CHOICE = {"message": {"role": "assistant", "content": "I wa"}, "finish_reason": "length"}


@pytest.mark.parametrize(
    ("scripted_turns", "response", "expected_message"),
    [
        ([], (200, build_completion("[END]")), "ended the conversation before the first turn"),
        (["Hi"], (200, build_completion(" ")), "sent an empty response"),
        (["Hi"], (200, build_completion(choices=[TRUNCATED_CHOICE])), "incomplete response (length)"),
        (["Hi"], (400, {"error": "bad request"}), "400"),
        (["Hi"], (500, {}), "500"),
        (["Hi"], STALL, "0.1 s"),
    ],
)
def test_simulator_failure_is_infra_error_and_is_not_graded(provider, scripted_turns, response, expected_message):
    provider.respond = lambda request: response
    agent = RecordingAgent()

    options = {"timeout": 0.1} if response is STALL else {}
    trial = run_conversation(agent, provider, options, turns=scripted_turns, user=UPSET_USER)

    assert (trial.kind, trial.outcomes) == ("infra", [])
    assert trial.error_message.startswith(f"Turn {len(scripted_turns) + 1}: the simulated user failed")
    assert expected_message in trial.error_message
    assert len(trial.transcript.turns) == len(scripted_turns)
    assert agent.calls[-1][0] == "teardown"


@pytest.mark.parametrize(
    ("task_fields", "expected_message"),
    [
        ({"user": UPSET_USER}, "Set run.simulated_user"),
        ({"turns": TWO_TURNS, "input_data": {"conversation_id": "mine"}}, "Rename that input"),
        ({"turns": TWO_TURNS, "input_data": {"messages": "Hi"}}, "must be a list of messages"),
    ],
)
def test_invalid_conversation_is_rejected_before_any_call(task_fields, expected_message):
    agent = RecordingAgent()
    with pytest.raises(InputError, match=expected_message):
        run_conversation(agent, **task_fields)
    assert agent.calls == []


def test_http_agent_receives_history_without_the_adapters_own_requests(project, provider):
    provider.respond = lambda request: (200, {"reply": {"role": "assistant", "content": "ok"}})
    tasks_path = project.write("tasks.json", {"tasks": [{"task_id": "a", "turns": TWO_TURNS}]})

    results = run_suite(
        eval_set=tasks_path,
        adapter={"type": "http", "url": provider.url, "output_field": "reply"},
        graders=[{"type": "contains", "required": ["ok"]}],
    )

    first_body, second_body = (request.body for request in provider.requests)
    assert results.overall_pass_rate == 1
    assert second_body["conversation_id"] == first_body["conversation_id"]
    assert [message["content"] for message in second_body["messages"]] == ["Where is my order?", "ok", "It is A100"]

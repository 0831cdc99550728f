"""Per-task assertions, through the commands and the Python API."""

import asyncio
import json

import pytest

from support.doc_examples import read_code_blocks
from support.remote_models import PASSING_JUDGE_VERDICT, build_chat_response
from tracelens import EvalSet, EvaluationRunner, InputError, SimpleAdapter, Task
from tracelens.graders.assertions import AssertionBuilder
from tracelens.graders.registry import GraderContext

AGENT = """
    from tracelens import AgentAdapter, StepType, ToolCall, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            with open("calls.log", "a") as log:
                print(task.task_id, file=log)
            text = task.chat_messages[-1]["content"]
            transcript = self.start_transcript(task)
            for tool_name in ("find_order", "issue_refund") if "A100" in text else ():
                tool_call = ToolCall(tool_name=tool_name, arguments={"order_id": "A100"}, result="42 USD")
                transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))
            transcript.final_output = "Refunded 42 USD." if "A100" in text else "Which order?"
            return transcript
"""
TASKS = """
    tasks:
      - task_id: refund
        input: I want a refund for A100
        assertions:
          - {type: tool_calls, ordered: true, expected: [find_order, {name: issue_refund, arguments: {order_id: A100}}]}
          - {type: judge, rubric_file: rubric.txt, context: [tool_calls]}
      - task_id: follow-up
        turns:
          - {input: "Where is my order?", assertions: [{type: tool_calls, expected: []}]}
          - {input: It is A100, assertions: [{type: numeric, expected: 42}]}
        assertions:
          - {type: contains, required: Which order, scope: conversation}
          - {type: contains, required: Which order, negate: true, scope: output}
"""
GATE_FLAGS = ("--baseline-check", "--deterministic")


@pytest.fixture
def suite(project, provider):
    provider.respond = lambda request: build_chat_response(request, PASSING_JUDGE_VERDICT)
    project.write("agent.py", AGENT)
    project.write("evals/tasks.yaml", TASKS)
    project.write("evals/rubric.txt", "It confirms the amount that the tool returned.")
    config = f"""
        run:
          eval_set: evals/tasks.yaml
          adapter: agent.Agent
          outputs: {{results: results.json, trials: trials.json}}
          baseline: {{enabled: false, file: baselines.json}}
        judge: {{model: judge-1, base_url: "{provider.url}/v1", max_retries: 0}}
    """
    project.write("tracelens.yaml", config)
    return project


@pytest.fixture
def gated_suite(suite):
    suite.run_eval()
    suite.save_baseline()
    return suite


def read_outcomes(project, name="trials.json"):
    return {
        (trial["task_id"], outcome["grader_id"]): outcome["passed"]
        for trial in project.read_json(name)["trials"]
        for outcome in trial["outcomes"]
    }


def test_run_without_graders_applies_each_task_and_turn_assertion(suite, provider):
    suite.run_eval("--min-score", "0.9")

    assert read_outcomes(suite) == {
        ("refund", "task.tool_calls"): True,
        ("refund", "task.judge"): True,
        ("follow-up", "turn1.tool_calls"): True,
        ("follow-up", "turn2.numeric"): True,
        ("follow-up", "task.contains"): True,
        ("follow-up", "task.contains-2"): True,
    }
    [request] = provider.requests
    assert request.body["model"] == "judge-1"
    assert "It confirms the amount" in request.body["messages"][0]["content"]
    assert '"result": "42 USD"' in request.body["messages"][1]["content"]


def test_documented_eval_sets_are_graded(suite):
    outcomes = []
    for block in read_code_blocks("graders"):
        if block.file_name:
            suite.write("evals/tasks.yaml", block.code)
            suite.run_eval()
            outcomes += [(grader_id, passed) for (_, grader_id), passed in read_outcomes(suite).items()]
    assert sorted(outcomes) == [
        ("task.judge", True),
        ("task.tool_calls", False),
        ("task.tool_calls", True),
        ("turn1.contains", False),
    ]


def test_regression_in_arguments_blocks_and_inspect_shows_the_diff(gated_suite):
    gated_suite.replace_text("agent.py", '{"order_id": "A100"}', '{"order_id": "B2"}')
    result = gated_suite.run_eval(*GATE_FLAGS, expected_exit_code=1)
    assert 'expected a call of issue_refund(order_id="A100")' in result.stdout
    assert '+ issue_refund(order_id="B2")' in gated_suite.run_tracelens("inspect", "trials.json").stdout


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "expected_text"),
    [
        ("evals/rubric.txt", "amount", "date", "refund"),
        ("evals/tasks.yaml", "ordered: true", "ordered: false", "refund"),
        ("tracelens.yaml", "judge-1", "judge-2", "1 task: task.judge (model settings changed)"),
    ],
)
def test_changed_check_affects_only_its_task(gated_suite, name, old_text, new_text, expected_text):
    gated_suite.write("before.json", gated_suite.read_bytes("trials.json"))
    gated_suite.replace_text(name, old_text, new_text)

    gated_suite.run_eval(*GATE_FLAGS, expected_exit_code=2)

    [reason] = gated_suite.read_json("results.json")["gate"]["reasons"]
    assert expected_text in reason
    assert "follow-up" not in reason
    gated_suite.run_eval(*GATE_FLAGS, "--task-id", "follow-up", "--save-trials", "other.json")
    gated_suite.run_tracelens("compare", "before.json", "trials.json", expected_exit_code=2)


def test_judge_model_change_needs_a_reason_but_connection_change_does_not(gated_suite):
    gated_suite.replace_text("tracelens.yaml", "max_retries: 0", "max_retries: 1, timeout: 9")
    gated_suite.run_eval(*GATE_FLAGS)
    gated_suite.replace_text("tracelens.yaml", "judge-1", "judge-2")
    gated_suite.run_eval()
    assert "--reason" in gated_suite.save_baseline(expected_exit_code=2).stderr
    gated_suite.save_baseline("--reason", "A better judge")
    gated_suite.run_eval(*GATE_FLAGS)


def test_simulated_user_change_is_seen_and_survives_regrade(suite, provider):
    provider.respond = lambda request: build_chat_response(request, "It is A100")
    task = {"task_id": "upset", "user": {"instructions": "Cancel.", "max_turns": 1}}
    suite.write("evals/tasks.yaml", {"tasks": [task | {"assertions": [{"type": "numeric", "expected": 42}]}]})
    suite.run_eval()
    suite.save_baseline()
    suite.replace_text("tracelens.yaml", "judge-1", "judge-2")

    suite.run_tracelens("regrade", "trials.json", "--config", "tracelens.yaml", *GATE_FLAGS)
    assert "simulated_user (model settings changed)" in suite.run_eval(*GATE_FLAGS, expected_exit_code=2).stdout


def test_regrade_applies_edited_assertions_but_rejects_edited_turns(suite):
    suite.run_eval()
    suite.clear_calls()
    regrade_arguments = ("regrade", "trials.json", "--config", "tracelens.yaml", "--save-trials", "new.json")

    suite.replace_text("evals/tasks.yaml", "expected: 42", "expected: 43")
    suite.run_tracelens(*regrade_arguments)

    assert [key for key, passed in read_outcomes(suite, "new.json").items() if not passed] == [
        ("follow-up", "turn2.numeric")
    ]
    assert suite.read_calls() == []
    suite.replace_text("evals/tasks.yaml", "It is A100", "It is A200")
    assert "inputs changed" in suite.run_tracelens(*regrade_arguments, expected_exit_code=2).stderr


def test_shards_merge_and_must_share_the_judge(gated_suite):
    for index in (1, 2):
        gated_suite.run_eval("--shard", f"{index}/2", "--save-trials", f"{index}.json")
    merge_arguments = ("merge", "1.json", "2.json", "--config", "tracelens.yaml", *GATE_FLAGS)
    gated_suite.run_tracelens(*merge_arguments)
    assert len(read_outcomes(gated_suite)) == 6

    gated_suite.replace_text("tracelens.yaml", "judge-1", "judge-2")
    gated_suite.run_eval("--shard", "2/2", "--save-trials", "2.json")
    assert "judge" in gated_suite.run_tracelens(*merge_arguments, expected_exit_code=2).stderr


def test_checkpoint_after_judge_outage_resumes_only_with_the_same_judge(suite, provider):
    respond = provider.respond
    provider.respond = lambda request: (503, {})
    arguments = ("--checkpoint", "checkpoint.jsonl", "--min-score", "0.9")
    suite.run_eval(*arguments, expected_exit_code=2)
    suite.clear_calls()
    provider.respond = respond

    suite.replace_text("tracelens.yaml", "judge-1", "judge-2")
    assert "changed: judge or simulated user" in suite.run_eval(*arguments, expected_exit_code=2).stderr
    suite.replace_text("tracelens.yaml", "judge-2", "judge-1")
    suite.run_eval(*arguments)
    assert suite.read_calls() == []


def test_similarity_uses_the_judge_server_and_its_outage_is_an_infrastructure_error(suite, provider):
    task = {"task_id": "a", "input": "Hi", "assertions": [{"type": "similarity", "expected": "Which one?"}]}
    suite.write("evals/tasks.yaml", {"tasks": [task]})
    provider.respond = lambda request: (200, {"data": [{"index": index, "embedding": [1, 2]} for index in (0, 1)]})
    suite.run_eval("--min-score", "1")
    assert provider.requests[0].path == "/v1/embeddings"
    assert provider.requests[0].body["input"] == ["Which order?", "Which one?"]

    provider.respond = lambda request: (503, {})
    suite.run_eval("--min-score", "1", expected_exit_code=2)
    assert suite.read_json("trials.json")["trials"][0]["status"] == "infra_error"


CONTAINS = {"type": "contains", "required": "a"}
JUDGE = {"type": "judge", "rubric": "Polite."}


@pytest.mark.parametrize(
    ("task_fields", "expected_message"),
    [
        ({}, "No grader can fail the task 'b'"),
        ({"assertions": [CONTAINS | {"policy": "warn"}]}, "No grader can fail the task 'b'"),
        (
            {"assertions": [CONTAINS, {"type": "contans"}]},
            "tasks.yaml, line 3, task 2: task 'b': assertions[1]: unknown type",
        ),
        ({"turns": [{"input": "Hi", "assertions": ["exact_match"]}], "expected": "a"}, "has no expected output"),
        ({"assertions": ["tool_calls"]}, "assertions[0]: The assertion 'task.tool_calls' would pass everything"),
        ({"assertions": [CONTAINS | {"id": "same"}] * 2}, "Duplicate grader id: same"),
        ({"assertions": [CONTAINS], "expected_tool_calls": ["find_order"]}, "which none of the graders reads"),
        ({"assertions": ["agent.Agent"]}, "unknown type 'agent.Agent'"),
        ({"assertions": [{"type": "structured_output", "model_path": "agent.Agent"}]}, "cannot import code"),
        ({"assertions": [{"type": "contract", "output_model": "agent.Agent"}]}, "cannot import code"),
        ({"assertions": [{"type": "composite", "graders": [JUDGE | {"api_key_env": "HOME"}]}]}, "api_key_env is not"),
        ({"assertions": [JUDGE | {"base_url": "unused"}]}, "base_url is not allowed"),
        ({"assertions": [{"type": "judge", "rubric_file": "../agent.py"}]}, "agent.py"),
    ],
)
def test_invalid_assertion_exits_2_before_any_agent_call(suite, task_fields, expected_message):
    tasks = [{"task_id": "a", "input": "Hi", "assertions": [CONTAINS]}, {"task_id": "b", "input": "Hi", **task_fields}]
    suite.write("evals/tasks.yaml", "tasks:\n" + "".join(f"- {json.dumps(task)}\n" for task in tasks))
    assert expected_message in suite.run_eval("--min-score", "1", expected_exit_code=2).stderr
    assert suite.read_calls() == []


def build_eval_set(*assertions):
    tasks = [
        Task(task_id=str(index), name="a", input_data={"value": "a"}, assertions=[assertion])
        for index, assertion in enumerate(assertions)
    ]
    return EvalSet(name="suite", tasks=tasks)


def test_runner_applies_assertions_and_reads_no_file():
    runner = EvaluationRunner(SimpleAdapter(lambda _: "a"))
    batch = asyncio.run(runner.run(build_eval_set(CONTAINS, CONTAINS | {"negate": True})))
    assert batch.get_pass_results_by_task() == {"0": [True], "1": [False]}
    with pytest.raises(InputError, match="rubric_file is read only from an eval set file"):
        asyncio.run(runner.run(build_eval_set({"type": "judge", "rubric_file": "rubric.txt"})))


def test_equal_assertions_share_a_grader_and_judges_share_a_client(provider):
    builder = AssertionBuilder(GraderContext({"model": "m", "base_url": provider.url}))
    graders = builder.build_eval_set_graders(build_eval_set(JUDGE, dict(JUDGE), JUDGE | {"rubric": "Brief."}))
    [first], [second], [third] = graders.values()
    assert first is second
    assert first is not third
    assert first._client is third._client


@pytest.mark.parametrize("flags", [(), ("--task-id", "refund")])
def test_text_task_beside_a_conversation_has_the_same_input_keys(suite, flags):
    agent = """
        def answer(request):
            return f"{request['messages'][-1]['content']} {len(request['conversation_id'])}"
    """
    tasks = """
        - {task_id: refund, input: Refund A100, assertions: [{type: exact_match, expected: Refund A100 36}]}
        - {task_id: follow-up, turns: [Hi, Bye], assertions: [{type: exact_match, expected: Bye 36}]}
    """
    suite.write("function_agent.py", agent)
    suite.write("evals/tasks.yaml", tasks)

    suite.run_eval("--adapter", "function_agent.answer", "--min-score", "1", *flags)

"""Graders and adapters described in tracelens.yaml, and `run_suite` with that file."""

import pytest
import yaml

from support.remote_models import PASSING_JUDGE_VERDICT, build_chat_response
from tracelens import ExactMatchGrader, assert_passed, run_suite

AGENT = """
    import pydantic

    class Location(pydantic.BaseModel):
        city: str

    def run_agent(input_data):
        return {"city": "Paris"}
"""
ALL_GRADERS = """
    - exact_match
    - {type: exact_match, id: city, field: city, ignore_case: true, policy: track}
    - {type: contains, required: [Paris], forbidden: sorry}
    - {type: regex, patterns: ["P.ris"]}
    - {type: json_schema, schema: {required: [city]}}
    - {type: structured_output, model_path: agent.Location}
    - {type: constraints, constraints: [{type: enum, field: city, values: [Paris]}]}
    - {type: latency, max_ms: 60000}
    - {type: token_budget, max_tokens: 10, allow_no_steps: true, config: {policy: warn}}
    - {type: tool_calls, forbidden_tools: [rm], allow_no_steps: true}
    - {type: trace_consistency, allow_no_steps: true}
    - {type: event_chain, expected_events: [{event_id: out, match_type: step_type, step_type: agent_output}]}
    - type: composite
      graders: [{type: contains, required: [Paris], weight: 3}, {type: regex, patterns: [x], policy: warn}]
    - {type: contract, id: output_contract, must_include: [Paris]}
"""


def write_config(project, **settings):
    """Write an agent, one task and a config with `settings` in its `run` section. Return the config's path."""
    project.write("agent.py", AGENT)
    project.write("tasks.jsonl", {"task_id": "a", "input": "Capital?", "expected": {"city": "Paris"}})
    defaults = {
        "eval_set": "tasks.jsonl",
        "adapter": "agent.run_agent",
        "graders": ["exact_match"],
        "outputs": {"results": "results.json", "trials": "trials.json"},
    }
    return project.write("tracelens.yaml", yaml.safe_dump({"run": defaults | settings}))


def test_config_all_built_in_graders_are_built_and_run(project):
    write_config(project, graders=yaml.safe_load(ALL_GRADERS))

    project.run_eval()

    results = project.read_json("results.json")
    graders = {grader["name"]: grader for grader in results["graders"]}
    assert results["overall_pass_rate"] == 1
    assert len(graders) == 14
    assert graders["composite"]["mean_score"] == 1
    assert [name for name, grader in graders.items() if grader["pass_rate"] != 1] == ["city"]


@pytest.mark.parametrize(
    ("graders_yaml", "expected_message"),
    [
        ("[exact]", "run.graders[0]: unknown type 'exact'. Did you mean 'exact_match'"),
        ("[{required: [a]}]", "it needs a type"),
        ("[{type: contains, requried: [a]}]", "requried: unknown field. Did you mean 'required'"),
        ("[{type: contains, required: [{a: b}]}]", "should be a valid string"),
        ("[{type: contains}]", "would pass everything"),
        ("[{type: json_schema, shema: {}}]", "Did you mean 'schema'"),
        ("[{type: latency, max_ms: soon}]", "max_ms: should be a valid number"),
        ("[{type: judge, rubric: x}]", "the judge needs a model"),
        ("[{type: judge, model: m, rubric_file: none.txt}]", "Cannot read none.txt"),
        ("[exact_match, exact_match]", "Duplicate grader id"),
    ],
)
def test_config_invalid_grader_exits_2_with_message(project, graders_yaml, expected_message):
    write_config(project, graders=yaml.safe_load(graders_yaml))
    assert expected_message in project.run_eval(expected_exit_code=2).stderr


def test_config_http_adapter_requires_token_and_posts_input(project, provider):
    provider.respond = lambda request: (200, {"data": [{"city": "Paris"}]})
    adapter = {"type": "http", "url": f"{provider.url}/query?v=2", "token_env": "AGENT_TOKEN", "output_field": "data.0"}
    write_config(project, adapter=adapter, min_score=1)

    assert "set AGENT_TOKEN" in project.run_eval(expected_exit_code=2).stderr
    project.run_eval(env={"AGENT_TOKEN": "abc"})

    [request] = provider.requests
    assert request.path == "/query?v=2"
    assert request.body == {"value": "Capital?"}
    assert request.headers["Authorization"] == "Bearer abc"


def test_config_chat_adapter_and_judge_run_without_user_code(project, provider):
    def respond(request):
        is_judge_request = "response_format" in request.body
        return build_chat_response(request, PASSING_JUDGE_VERDICT if is_judge_request else "Paris")

    provider.respond = respond
    model = {"model": "m", "base_url": f"{provider.url}/v1"}
    adapter = {"type": "chat", "system_file": "prompt.txt", **model}
    write_config(
        project, adapter=adapter, graders=[{"type": "judge", "rubric": "Is it right?", **model}], min_score=0.9
    )
    project.write("prompt.txt", "Answer in one word.")

    project.run_eval()

    messages = provider.requests[0].body["messages"]
    assert [message["content"] for message in messages] == ["Answer in one word.", "Capital?"]


def test_assert_passed_passing_gate_returns(project):
    config_path = write_config(project)
    assert_passed(
        run_suite(config_path, adapter=lambda _: {"city": "Paris"}, graders=[ExactMatchGrader()], min_score=1)
    )


def test_assert_passed_blocked_gate_raises_with_summary(project):
    results = run_suite(write_config(project), adapter=lambda _: "Lyon", min_score=1)
    with pytest.raises(AssertionError, match=r"(?s)BLOCKED.*got 'Lyon'"):
        assert_passed(results)


def test_assert_passed_without_gate_raises(project):
    results = run_suite(write_config(project), adapter=lambda _: {"city": "Paris"})
    with pytest.raises(AssertionError, match="NO GATE"):
        assert_passed(results)

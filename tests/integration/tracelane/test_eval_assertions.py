"""Gateway evals whose suite or cases have assertions in the syntax of `graders`."""

import json
import random
from contextlib import suppress

import pytest

from support.mock_provider import build_completion
from support.prompts import TOOL_CALL, build_dataset_source, create_prompt, is_judge_request, respond_with_echo
from tracelane.evals.schemas import Suite, hash_assertions
from tracelens import InputError, Task
from tracelens.graders.assertions import validate_case_assertions
from tracelens.graders.registry import GRADER_TYPES

pytestmark = pytest.mark.database("sqlite", reason="grading does not depend on the database")

JUDGE = {"type": "judge", "rubric": "Polite."}
CONTAINS_YES = {"type": "contains", "required": "yes"}


def respond_as_agent_judge_or_embedder(request):
    if request.path.endswith("/embeddings"):
        return 200, {"data": [{"index": index, "embedding": [1, 2]} for index in (0, 1)], "usage": {"prompt_tokens": 2}}
    if is_judge_request(request):
        return 200, build_completion('{"reason": "Fine.", "score": 0.8}')
    if request.body["messages"][-1]["content"] != "find":
        return respond_with_echo(request)
    message = {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]}
    return 200, build_completion(choices=[{"index": 0, "message": message, "finish_reason": "tool_calls"}])


def build_case(text, *assertions, **fields):
    return {"name": text, "messages": [{"role": "user", "content": text}], "assertions": assertions, **fields}


def build_inline_source(*cases):
    return {"source": "inline", "items": cases}


def test_suite_and_case_assertions_grade_through_the_proxy(gateway, provider):
    prompt = create_prompt(gateway)
    provider.respond = respond_as_agent_judge_or_embedder
    cases = build_inline_source(
        build_case("find", {"type": "tool_calls", "expected": [{"name": "find", "arguments": {"order": 8}}]}),
        build_case(
            "yes",
            "faithfulness",
            {"type": "similarity", "expected": "sure", "model": "fast"},
            metadata={"context": "Say yes."},
        ),
    )
    assertions = [{"type": "latency", "max_ms": 60_000}, {"kind": "not_contains", "value": "sorry"}]

    response = prompt.start_eval(cases=cases, assertions=assertions, threshold=None)
    run = prompt.wait_for_eval(response.json["eval_run_id"])

    results = [
        [(item["rule"]["kind"], item["passed"]) for item in case["assertions"]] for case in run["results"]["cases"]
    ]
    suite_results = [("latency", True), ("not_contains", True)]
    assert results == [
        [*suite_results, ("task.tool_calls", False)],
        [*suite_results, ("task.faithfulness", True), ("task.similarity", True)],
    ]
    assert "+ find(order=7)" in run["results"]["cases"][0]["assertions"][2]["feedback"]
    assert run["status"] == "failed"
    assert response.json["provider_calls"] == len(provider.requests) == 4


def test_dataset_with_only_case_assertions_cannot_evade_a_policy_threshold(gateway, provider):
    prompt = create_prompt(gateway)
    provider.respond = respond_as_agent_judge_or_embedder
    dataset_id = gateway.request("POST", "/v1/datasets", {"name": "cases"}).json["dataset_id"]
    line = json.dumps({"input": [{"role": "user", "content": "Hi"}], "assertions": [JUDGE | {"min_score": 0.1}]})
    assert gateway.request("POST", f"/v1/datasets/{dataset_id}/import", line).json["rejected"] == []
    gateway.request("POST", f"/v1/datasets/{dataset_id}/snapshots")
    gateway.run_tlane("prompt", "policy", "support", "--env", "production", "--min-threshold", "0.9")

    run = prompt.run_eval(cases=build_dataset_source(dataset_id), assertions=[], threshold=None)

    assert (run["status"], run["score"]) == ("passed", 0.8)
    assert "a threshold of at least 0.9, but the run had 0.1" in str(prompt.promote(run).body)


def test_invalid_eval_is_rejected_before_any_call(gateway, provider):
    prompt = create_prompt(gateway)
    requests_with_messages = [
        ([], [build_case("a", CONTAINS_YES), build_case("b")], "Neither the suite nor the case 'b' has assertions"),
        ([CONTAINS_YES], [build_case("a", turns=["Hi"])], "cannot run `turns` or `user`"),
        ([{"type": "judge", "rubric_file": str(prompt.suite_path)}], [build_case("a")], "rubric_file is read only"),
        ([], [build_case("a", JUDGE | {"base_url": provider.url})], "base_url is not allowed"),
    ]
    for assertions, cases, expected_message in requests_with_messages:
        response = prompt.start_eval(cases=build_inline_source(*cases), assertions=assertions)
        assert response.status == 400
        assert expected_message in response.json["message"]
    assert provider.requests == []


@pytest.mark.parametrize(
    ("assertion", "expected_message"),
    [
        (JUDGE | {"api_key_env": "HOME"}, "api_key_env is not allowed"),
        (JUDGE | {"provider": "anthropic"}, "provider is not allowed"),
        ({"type": "composite", "graders": [{"type": "judge", "rubric_file": "a"}]}, r"graders\[0\]: rubric_file"),
        ({"type": "structured_output", "model_path": "a.B"}, "cannot import code"),
        ({"type": "regex", "patterns": ["("]}, "not a valid regular expression"),
        ({"type": "contains"}, "would pass everything"),
    ],
)
def test_case_validation_names_the_invalid_assertion(assertion, expected_message):
    task = Task(task_id="a", name="a", input_data={}, assertions=[JUDGE, assertion])
    with pytest.raises(InputError, match=rf"^line 2: task 'a': assertions\[1\].*{expected_message}"):
        validate_case_assertions(task, "line 2")


def test_case_validation_of_random_descriptions_raises_only_input_errors():
    rng = random.Random(1)
    keys = ["id", "negate", "scope", "config", "graders", "context", "rubric"]
    keys += ["expected", "forbidden", "required", "patterns", "schema", "prefix"]
    values = [
        None,
        1,
        -1.5,
        True,
        "",
        "a",
        "(",
        [],
        ["a"],
        [1],
        [{}],
        [[]],
        [CONTAINS_YES],
        {},
        {"name": 1},
        {"type": 1},
    ]
    valid_count = 0
    for _ in range(1500):
        description = {key: rng.choice(values) for key in rng.sample(keys, rng.randrange(3))}
        description["type"] = rng.choice([*GRADER_TYPES, None, ["judge"]])
        with suppress(InputError):
            validate_case_assertions(Task(name="a", input_data={}, assertions=[description]))
            valid_count += 1
    assert 0 < valid_count < 1500


def test_described_assertion_is_stored_as_written():
    suite = Suite(assertions=[CONTAINS_YES, "faithfulness"])
    assert suite.model_dump()["assertions"] == [CONTAINS_YES, {"type": "faithfulness"}]
    assert hash_assertions(suite.assertions) == hash_assertions(Suite(**suite.model_dump()).assertions)


def test_prompt_variable_is_not_filled_with_the_expected_output(gateway, provider):
    prompt = create_prompt(gateway)
    prompt.create_version("Respond as {{answer}}.", template_variables=["answer"])
    cases = build_inline_source(build_case("a", "exact_match", metadata={"answer": "four"}))

    response = prompt.start_eval(cases=cases, assertions=[], threshold=None)

    assert response.status == 400
    assert "'answer' is the expected output" in response.json["message"]
    assert provider.requests == []

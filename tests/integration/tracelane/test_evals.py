"""Evals on the gateway, and the exit codes of `tlane eval`."""

import json
import re

import pytest

from support.console import ConsoleClient
from support.gateway import PROVIDER_KEY
from support.ledger import read_payloads
from support.mock_provider import STALL, build_completion
from support.prompts import (
    CONTAINS_YES,
    JUDGE,
    PromptClient,
    create_dataset,
    create_prompt,
    extend_dataset,
    is_judge_request,
    respond_with_echo,
)
from support.remote_models import PASSING_JUDGE_VERDICT, build_chat_response


@pytest.fixture
def prompt(gateway):
    return create_prompt(gateway)


def respond_with_output_as_score(request):
    """Echo the case's input. As a judge that lacks structured output, use the graded output as its score."""
    if not is_judge_request(request):
        return respond_with_echo(request)
    if "response_format" in request.body:
        return 400, {"error": {"message": "response_format is not supported"}}
    output = request.body["messages"][-1]["content"].split("\n")[-2]
    return 200, build_completion(f'```json\n{{"score": {output}, "verdict": "pass", "reason": "plausible"}}\n```')


def test_assertions_of_all_kinds_grade_the_outputs(prompt):
    schema = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer", "minimum": 1}}}
    outputs = ['{"a": 1}', ' {"a": 1} ', '{"a": 0}', "a: 1", '{"a": NaN, "é": "long enough"}']
    # Each string has one letter per output: y passes, n fails.
    assertions_with_results = [
        ({"kind": "contains", "value": ": 1"}, "yynyn"),
        ({"kind": "not_contains", "value": "NaN"}, "yyyyn"),
        ({"kind": "regex", "value": r"\d}$"}, "ynynn"),
        ({"kind": "exact_match", "value": '{"a": 1}'}, "yynnn"),
        ({"kind": "exact_match", "value": '{"a": 1}', "trim": False}, "ynnnn"),
        ({"kind": "json_schema", "schema": schema}, "yynnn"),
        ({"kind": "json_schema", "schema": {"type": "object"}}, "yyynn"),
        ({"kind": "length_bounds", "min_chars": 8, "max_chars": 10}, "yyynn"),
        ({"kind": "max_latency_ms", "value": 60_000}, "yyyyy"),
        ({"kind": "max_latency_ms", "value": 0}, "nnnnn"),
        ({"kind": "max_cost_usd", "value": 0.00018}, "yyyyy"),
        ({"kind": "max_cost_usd", "value": 0.000179}, "nnnnn"),
    ]
    assertions, expected_results = zip(*assertions_with_results, strict=True)
    run = prompt.run_eval(*outputs, assertions=assertions)

    letters = {True: "y", False: "n"}
    results_by_case = [[letters[result["passed"]] for result in case["assertions"]] for case in run["results"]["cases"]]
    assert tuple(map("".join, zip(*results_by_case, strict=True))) == expected_results
    assert run["score"] == pytest.approx("".join(expected_results).count("y") / 60)
    assert run["error_count"] == 0
    assert run["cost_usd"] == pytest.approx(0.0009)


def test_exit_code_follows_the_threshold_and_the_maximum_error_rate(gateway, prompt):
    def run_eval(threshold, inputs, *arguments, expected_exit_code=0):
        arguments = ("--threshold", threshold, *arguments)
        return prompt.run_eval_command(*arguments, inputs=inputs, expected_exit_code=expected_exit_code).stdout

    at_threshold = run_eval("0.7", ["yes"] * 7 + ["no\x1b[2J"] * 3)
    assert at_threshold.startswith("PASS: version 1 of support scored 0.700")
    below_threshold = run_eval("0.6667", ["yes", "yes", "no\x1b[2J"], expected_exit_code=1)
    assert "0.66667 is below" in below_threshold
    assert "failed: case 2\n    contains: 'yes' is missing\n    output: no\\x1b[2J" in below_threshold

    assert "9 passed, 0 failed, 1 errored" in run_eval("1", ["yes"] * 9 + ["fail 429"])
    over_error_rate = run_eval("0", ["yes"] * 8 + ["fail 429", "fail 400"], expected_exit_code=3)
    assert over_error_rate.startswith("CANNOT-EVALUATE")
    assert "scripted failure" in over_error_rate
    run_eval("0", ["fail 500"], "--max-error-rate", "1", expected_exit_code=3)

    rows = [line.split() for line in gateway.run_tlane("eval", "list").stdout.splitlines()[1:]]
    assert [row[1:3] for row in rows[2:4]] == [["passed", "9p/0f/1e"], ["failed", "2p/1f/0e"]]
    gateway.run_tlane("eval", "show", rows[0][0], expected_exit_code=3)


def test_eval_without_threshold_requires_every_case_to_pass(prompt):
    assert prompt.run_eval("yes", threshold=None)["status"] == "passed"
    assert prompt.run_eval("yes", "no", threshold=None)["status"] == "failed"


def test_eval_with_invalid_input_exits_2_before_any_call(prompt, provider):
    remote_schema = {"items": {"$ref": f"{provider.url}/s"}}
    invalid_inputs = [
        (["--threshold", "80"], CONTAINS_YES, "0.8 for 80%"),
        (["--threshold", "nan"], CONTAINS_YES, "from 0 to 1"),
        (["--suite=all"], CONTAINS_YES, "pnpm eval:run"),
        (["--version-id", "latest"], CONTAINS_YES, "must be a UUID"),
        (["--dataset", "absent"], CONTAINS_YES, "no dataset 'absent'"),
        (["--model", "mystery"], CONTAINS_YES, "No provider is known"),
        (["--against", "production"], CONTAINS_YES, "No version of support is in production"),
        ([], [], "every output would pass"),
        ([], [{"kind": "regex", "value": "("}], "not a valid regular expression"),
        ([], [{"kind": "exact_match"}], "no expected output"),
        ([], [{"kind": "json_schema", "schema": remote_schema}], "a remote $ref is not fetched"),
        ([], [JUDGE, JUDGE], "one llm_judge"),
    ]
    for arguments, assertions, expected_message in invalid_inputs:
        result = prompt.run_eval_command("--threshold", "1", *arguments, assertions=assertions, expected_exit_code=2)
        assert expected_message in result.stderr
    prompt.create_version("Greet {{user}}.", template_variables=["user"])
    assert "needs a value for {{user}}" in prompt.start_eval("yes").json["message"]
    assert provider.requests == []
    assert prompt.request("GET", "/evals").json == []


def test_judge_score_counts_unrounded_and_out_of_range_is_an_error(prompt, provider):
    provider.respond = respond_with_output_as_score
    run = prompt.run_eval("0.1", "0.2", "0.3", "7", assertions=[JUDGE], threshold=0.15, max_error_rate=0.25)
    assert (run["status"], run["fail_count"], run["error_count"]) == ("passed", 3, 1)
    judgment = run["results"]["cases"][0]["assertions"][0]["judge"]
    assert judgment == {"score": 0.1, "verdict": "fail", "reason": "plausible"}
    assert "Be brief." in provider.requests[-1].body["messages"][-1]["content"]


def test_judge_with_stored_rubric_and_model_uses_both(gateway, prompt, provider):
    rubric_version_id = PromptClient(gateway, "rubric").create_version("It rhymes.")
    text_by_path = {"/v1/chat/completions": "An output.", "/v1/messages": PASSING_JUDGE_VERDICT}
    provider.respond = lambda request: build_chat_response(request, text_by_path[request.path])
    judge = JUDGE | {"rubric": {"source": "prompt_version", "prompt_version_id": rubric_version_id}, "model": "claude"}
    assert prompt.run_eval("0.9", assertions=[judge], threshold=0.9)["pass_count"] == 1
    judge_request = provider.requests[-1].body
    assert judge_request["model"] == "claude-sonnet-4-5"
    assert "It rhymes." in str(judge_request["system"])


@pytest.fixture
def candidate(prompt):
    """The prompt at version 3, which echoes its input. Production serves version 2, which always passes."""
    prompt.create_version("always:yes")
    prompt.promote(override_reason="the first release")
    prompt.create_version("Repeat it.")
    return prompt


def test_comparison_with_regression_above_the_threshold_fails(candidate, gateway):
    inputs = ["yes"] * 8 + ["no"] * 2
    arguments = ("--threshold", "0.5", "--against", "production")
    output = candidate.run_eval_command(*arguments, inputs=inputs, expected_exit_code=1).stdout
    assert "Compared 10 cases with support@2, which scored 1.000" in output
    assert "  pass rate 100% -> 80% (-20.0 pts" in output
    assert output.count("pass_rate 1.00 -> 0.00  (blocks)") == 2
    console_path = re.search(r"/evals/\S+", output)[0]
    assert "pass rate 100% -&gt; 80%" in ConsoleClient(gateway).get_text(console_path)
    assert candidate.run_eval(*inputs, threshold=0.5, against="production", deterministic=True)["status"] == "failed"


def test_comparison_with_too_few_trials_is_errored(candidate):
    assert candidate.run_eval("yes", "no", threshold=0.5, against="production", runs=1)["status"] == "errored"


def test_comparison_with_error_in_both_versions_passes(candidate):
    assert candidate.run_eval(*["yes"] * 9, "fail 500", threshold=0.9, against="production")["status"] == "passed"


def test_comparison_with_error_only_in_the_candidate_is_errored(candidate, provider):
    def reject_long_input_to_candidate(request):
        if "Repeat it." in str(request.body) and "long" in str(request.body):
            return 400, {}
        return respond_with_echo(request)

    provider.respond = reject_long_input_to_candidate
    run = candidate.run_eval(*["yes"] * 9, "long", against="production", deterministic=True)
    assert run["status"] == "errored"
    assert "but not for support@2" in run["reasons"][0]


def test_comparison_with_failing_baseline_model_names_the_baseline(candidate, provider):
    candidate.create_version("Pinned to a failing model.", model_pin="claude")
    candidate.promote(override_reason="a mistake")
    candidate.create_version("Repeat it.")
    provider.respond = lambda request: (500, {}) if "claude" in request.body["model"] else respond_with_echo(request)
    assert "with support@4" in candidate.run_eval("yes", against="production", model="fast")["reasons"][0]


def test_eval_is_charged_and_traced_and_stops_at_the_error_limit(gateway, provider):
    prompt = create_prompt(gateway, key=gateway.create_key(scope=["admin", "read"], budget_usd_monthly=0.0005))
    run = prompt.run_eval(*[f"yes {PROVIDER_KEY}"] * 50)
    assert (run["status"], run["pass_count"], run["error_count"]) == ("errored", 3, 47)
    assert run["results"]["stopped_early"]
    assert len(provider.requests) == 3
    assert len(gateway.list_traces(f"session=eval-{run['eval_run_id']}&prompt=support@1")) == 3
    assert PROVIDER_KEY.encode() not in gateway.read_stored_bytes()

    assert prompt.start_eval("yes").status == 402
    gateway.key = prompt.key
    assert "has spent" in prompt.run_eval_command("--threshold", "1", expected_exit_code=3).stderr


def test_eval_after_timeout_has_no_verdict_and_closes_its_calls(prompt, provider):
    provider.respond = lambda request: STALL
    case_timeout = prompt.run_eval_command("--threshold", "0", "--case-timeout", "0.2", expected_exit_code=3)
    assert "case timeout of 0.2 s" in case_timeout.stdout
    provider.client_disconnected.clear()
    run_timeout = prompt.run_eval_command("--threshold", "0", "--timeout", "0.5", expected_exit_code=3)
    assert "--timeout" in run_timeout.stderr
    assert provider.client_disconnected.wait(10)
    assert [run["status"] for run in prompt.request("GET", "/evals").json] == ["errored", "errored"]


def test_eval_on_dataset_records_its_snapshot_in_the_ledger(gateway, prompt):
    dataset_id = create_dataset(gateway, "yes")
    extend_dataset(gateway, dataset_id, "no")
    latest = prompt.run_eval_command("--threshold", "1", "--dataset", "cases", expected_exit_code=1)
    assert "2 cases of cases, snapshot 2" in latest.stdout
    pinned = prompt.run_eval_command("--threshold", "1", "--dataset", dataset_id, "--snapshot", "1")
    assert "snapshot 1" in pinned.stdout

    snapshots = gateway.request("GET", f"/v1/datasets/{dataset_id}/snapshots").json["snapshots"]
    payloads = read_payloads(gateway, "eval.completed")
    recorded_snapshots = [(payload["snapshot_id"], payload["cases_sha256"]) for payload in payloads]
    assert recorded_snapshots == [(snapshot["snapshot_id"], snapshot["sha256_hex"]) for snapshot in snapshots]


def test_eval_on_traces_replays_user_calls_but_not_eval_calls(gateway, prompt):
    prompt.run_eval("yes, from an eval")
    gateway.send_chat(messages=[{"role": "user", "content": "yes, from a user"}])
    cases = prompt.run_eval(cases={"source": "traces"})["results"]["cases"]
    assert [case["output"] for case in cases] == ["yes, from a user"]


def test_published_run_promotes_only_the_version_with_its_prompt_hash(gateway, prompt, provider, project):
    def publish(*arguments, expected_exit_code):
        command = ("eval", "publish", project.directory / "results.json", "--prompt", "support", *arguments)
        return gateway.run_tlane(*command, expected_exit_code=expected_exit_code)

    project.write("system.txt", b"Be brief.\r\nBe kind.")
    tasks_path = project.write("tasks.csv", "input,expected\nyes,yes\nno,no\nmaybe,never\n")
    settings = {
        "eval_set": "tasks.csv",
        "adapter": {"type": "chat", "model": "fast", "base_url": provider.url, "system_file": "system.txt"},
        "graders": ["exact_match"],
        "outputs": {"results": "results.json"},
    }
    project.write("tracelens.yaml", {"run": settings})

    project.run_eval()
    assert "no verdict" in publish(expected_exit_code=2).stderr
    project.run_eval("--max-error-rate", "0.1")
    assert "no verdict" in publish(expected_exit_code=2).stderr
    project.run_eval("--min-score", "0.9", expected_exit_code=1)
    assert "no version" in publish(expected_exit_code=2).stderr

    tested_version_id = prompt.create_version("Be brief.\nBe kind.")
    prompt.create_version("A later version.")
    assert "expected 'never'" in publish(expected_exit_code=1).stdout
    project.run_eval("--min-score", "0.6")
    assert "not that of version 3" in publish("--version", "3", expected_exit_code=2).stderr

    gateway.run_tlane("dataset", "import", "cases", tasks_path, "--freeze")
    gateway.run_tlane("prompt", "policy", "support", "--min-threshold", "0.6", "--dataset", "cases")
    run = json.loads(publish("--json", expected_exit_code=0).stdout)
    assert prompt.promote(run).status == 409
    assert prompt.promote(run, to_version_id=tested_version_id).json["decision"] == "promoted"

    prompt.create_version("Be brief.\nBe kind.", model_pin="claude")
    assert "for different models" in publish(expected_exit_code=2).stderr

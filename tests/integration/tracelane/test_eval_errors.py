"""Errors, fallbacks and incomplete outputs never help the version under test, and an outage never fails it."""

import pytest

from support.mock_provider import STALL, build_completion
from support.prompts import CONTAINS_YES, JUDGE, create_prompt, is_judge_request, respond_with_echo

pytestmark = pytest.mark.database("sqlite", reason="the worker decides the verdict, and uses no database")


@pytest.fixture
def prompt(gateway):
    return create_prompt(gateway)


def build_choice_response(finish_reason="stop", **message_fields):
    choice = {"message": {"role": "assistant", **message_fields}, "finish_reason": finish_reason}
    return 200, build_completion(choices=[choice])


def test_judge_outage_with_failed_assertion_does_not_raise_the_score(prompt, provider):
    provider.respond = lambda request: (503, {}) if is_judge_request(request) else respond_with_echo(request)
    assertions = [*CONTAINS_YES, {"kind": "contains", "value": "y"}, {"kind": "contains", "value": "absent"}, JUDGE]
    report = prompt.run_eval_command("--threshold", "0.6", assertions=assertions, expected_exit_code=3).stdout
    assert "scored 0.500" in report
    assert "'absent' is missing" in report


def test_judge_error_on_one_case_counts_only_beside_a_failed_assertion(prompt, provider):
    def respond(request):
        if not is_judge_request(request):
            return respond_with_echo(request)
        is_gradable = "ungradable" not in str(request.body)
        return 200, build_completion('{"score": 1, "reason": "ok"}' if is_gradable else "I cannot grade that.")

    def run_eval(last_input, threshold):
        run = prompt.run_eval(*["yes"] * 9, last_input, assertions=[*CONTAINS_YES, JUDGE], threshold=threshold)
        return run["status"], run["score"]

    provider.respond = respond
    assert run_eval("ungradable", threshold=0.95) == ("errored", 0.9)
    assert run_eval("yes, ungradable", threshold=0.95) == ("passed", 1)


def test_eval_with_outage_of_the_model_or_the_judge_uses_no_fallback(stopped_gateway, provider):
    models = {
        "fast": stopped_gateway.build_deployment("/down", fallbacks=["backup"]),
        "backup": stopped_gateway.build_deployment(),
    }
    gateway = stopped_gateway.start(models=models)
    prompt = create_prompt(gateway)
    provider.respond = lambda request: (503, {}) if request.path.startswith("/down") else respond_with_echo(request)

    prompt.run_eval_command("--threshold", "1", expected_exit_code=3)
    assert [request.path for request in provider.requests] == ["/down/v1/chat/completions"]
    assert prompt.promote(prompt.request("GET", "/evals").json[0]).status == 409
    run = prompt.run_eval("yes", model="backup", assertions=[JUDGE | {"model": "fast"}])
    assert run["status"] == "errored"
    assert {request.path for request in provider.requests if is_judge_request(request)} == {"/down/v1/chat/completions"}
    assert gateway.send_chat().status == 200


def test_rejected_requests_prevent_a_pass_only_if_scoring_them_0_breaks_the_threshold(prompt):
    inputs = ["yes"] * 91 + ["fail 400"] * 8 + ["fail 403"]
    report = prompt.run_eval_command("--threshold", "0.92", inputs=inputs, expected_exit_code=3).stdout
    assert "a request that the provider rejected" in report
    assert "scored 1.000" in prompt.run_eval_command("--threshold", "0.91", inputs=inputs).stdout


def test_response_with_finish_reason_error_is_an_outage(prompt, provider):
    def respond(request):
        if "interrupted" in str(request.body):
            return build_choice_response("error", content="ye")
        return respond_with_echo(request)

    provider.respond = respond
    run = prompt.run_eval(*["yes"] * 9, "interrupted")
    assert (run["status"], run["score"], run["error_count"]) == ("passed", 1, 1)


@pytest.mark.parametrize("failure", [STALL, (500, {})], ids=["timeout", "server error"])
def test_comparison_with_failures_only_in_the_candidate_exits_3(prompt, provider, failure):
    def respond(request):
        is_affected = "Repeat it." in str(request.body) and "long" in str(request.body)
        return failure if is_affected else respond_with_echo(request)

    prompt.promote(override_reason="the first release")
    prompt.create_version("Repeat it.")
    provider.respond = respond
    arguments = ("--threshold", "0.5", "--against", "production", "--runs", "1", "--case-timeout", "1")
    inputs = ["yes"] * 19 + ["yes, long"]
    report = prompt.run_eval_command(*arguments, inputs=inputs, expected_exit_code=3).stdout
    [reason] = [line for line in report.splitlines() if line.startswith("  - ")]
    assert "support@1" in reason


def test_empty_or_truncated_output_scores_0_and_a_refusal_is_graded_as_text(prompt, provider):
    responses = {
        "empty": build_choice_response(content=""),
        "null": build_choice_response(content=None),
        "truncated": build_choice_response("length", content="The pass"),
        "filtered": build_choice_response("content_filter", content="The pass"),
        "refusal": build_choice_response(content=None, refusal="I cannot help."),
        "leaking refusal": build_choice_response(content=None, refusal="It is a secret."),
    }
    provider.respond = lambda request: responses[request.body["messages"][-1]["content"]]
    assertions = [
        {"kind": "not_contains", "value": "secret"},
        {"kind": "regex", "value": "^(?!.*secret)"},
        {"kind": "length_bounds", "max_chars": 100},
        {"kind": "max_latency_ms", "value": 60_000},
        {"kind": "max_cost_usd", "value": 1},
    ]
    run = prompt.run_eval(*responses, assertions=assertions)
    cases = run["results"]["cases"]
    assert (run["status"], [case["score"] for case in cases]) == ("failed", [0, 0, 0, 0, 1, 0.6])
    assert all("empty" in assertion["feedback"] for assertion in cases[0]["assertions"])
    assert all("truncated" in assertion["feedback"] for assertion in cases[2]["assertions"])


def test_assertion_or_option_without_effect_exits_2_before_any_call(prompt, provider):
    invalid_inputs = [
        ([], [{"kind": "json_schema", "schema": {}}], "schema"),
        ([], [{"kind": "regex", "value": ".*"}], "every"),
        ([], [{"kind": "length_bounds", "min_chars": 0}], "would pass everything"),
        (["--case-timeout", "5"], [{"kind": "max_latency_ms", "value": 5000}], "cannot fail"),
        (["--deterministic"], CONTAINS_YES, "Add --against"),
        (["--env", "staging", "--version", "1"], CONTAINS_YES, "Pass only one"),
    ]
    for arguments, assertions, expected_message in invalid_inputs:
        result = prompt.run_eval_command("--threshold", "1", *arguments, assertions=assertions, expected_exit_code=2)
        assert expected_message in result.stderr
    response = prompt.start_eval("yes", assertions=[JUDGE | {"min_score": 0}], threshold=None)
    assert "passes at any score" in response.json["message"]
    assert provider.requests == []


def test_judge_with_min_score_0_is_accepted_if_a_comparison_reads_its_score(prompt):
    prompt.promote(override_reason="the first release")
    prompt.create_version("Repeat it.")
    response = prompt.start_eval("yes", assertions=[JUDGE | {"min_score": 0}], threshold=0, against="production")
    assert response.status == 202


def test_dataset_with_expected_tool_calls_is_rejected_by_assertions_that_ignore_them(gateway, prompt, tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text('{"input": "yes", "expectation": {"expected_tool_calls": ["find"]}}')
    gateway.run_tlane("dataset", "import", "cases", path, "--freeze")
    arguments = ("--threshold", "1", "--dataset", "cases")
    result = prompt.run_eval_command(*arguments, assertions=[{"kind": "regex", "value": "yes"}], expected_exit_code=2)
    assert "expected_tool_calls" in result.stderr


def test_latency_limit_excludes_the_retry_after_an_outage(stopped_gateway, provider):
    prompt = create_prompt(stopped_gateway.start(models={"fast": stopped_gateway.build_deployment(retries=1)}))
    responses = [(200, build_completion("yes")), (503, {}, {"Retry-After": "0.6"})]
    provider.respond = lambda request: responses.pop()

    run = prompt.run_eval("yes", assertions=[{"kind": "max_latency_ms", "value": 500}])

    assert (run["status"], responses) == ("passed", [])


def test_outage_on_cases_that_could_meet_the_threshold_exits_3(prompt):
    inputs = ["yes"] * 7 + ["no"] * 2 + ["fail 503"]
    report = prompt.run_eval_command("--threshold", "0.8", inputs=inputs, expected_exit_code=3).stdout
    assert "1 excluded trial it could have met it" in report
    prompt.run_eval_command("--threshold", "0.81", inputs=inputs, expected_exit_code=1)
    prompt.run_eval_command("--threshold", "0.8", inputs=[*inputs[:-1], "fail 400"], expected_exit_code=1)

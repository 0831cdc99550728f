"""The built-in graders, and how their policies combine."""

import asyncio

import pytest
from pydantic import BaseModel

from support.factories import build_task, run_trials
from tracelens import (
    BehaviorContract,
    CompositeGrader,
    ConstraintGrader,
    ContainsGrader,
    EventChainConfig,
    EventChainVerifier,
    ExactMatchGrader,
    GraderConfig,
    InputError,
    JsonSchemaGrader,
    LatencyGrader,
    RegexMatchGrader,
    StructuredOutputGrader,
    TokenBudgetGrader,
    ToolCallGrader,
    TraceConsistencyGrader,
    Transcript,
)


class Order(BaseModel):
    number: int


ORDER_MODEL_PATH = f"{__name__}.Order"
THIRTY_TOKEN_STEP = {"step_type": "llm_call", "tokens_in": 20, "tokens_out": 10}


def build_tool_step(tool_name, **fields):
    return {"step_type": "tool_call", "tool_call": {"tool_name": tool_name, "arguments": {"q": "red shoes"}, **fields}}


def build_tool_steps(tool_names):
    return [build_tool_step(tool_name) for tool_name in tool_names]


def run_grader(grader, expected="ok", **transcript_fields):
    return asyncio.run(grader.grade(Transcript(task_id="a", **transcript_fields), build_task(expected=expected)))


def assert_outcome(outcome, passed, score, metrics):
    """Check `outcome`. It may have more metrics than `metrics`, and has feedback exactly when it fails."""
    assert outcome.passed == passed
    assert outcome.score == pytest.approx(score)
    assert metrics.items() <= outcome.metrics.items()
    assert bool(outcome.feedback) != passed


@pytest.mark.parametrize(
    ("output", "passed", "score", "metrics"),
    [({"a": 1, "b": 2}, True, 1, {"schema_valid": 1, "error_count": 0}), ({}, False, 0, {"error_count": 2})],
)
def test_json_schema_grader_output_counts_schema_errors(output, passed, score, metrics):
    grader = JsonSchemaGrader("g", schema={"type": "object", "required": ["a", "b"]})
    assert_outcome(run_grader(grader, final_output=output), passed, score, metrics)


@pytest.mark.parametrize(
    ("output", "passed", "score", "metrics"),
    [
        ({"number": 1}, True, 1, {"parse_valid": 1}),
        ({"number": "x"}, False, 0, {"validation_errors": 1}),
        ('{"number": 1}', False, 0, {}),
    ],
)
def test_structured_output_grader_output_is_validated_against_model(output, passed, score, metrics):
    grader = StructuredOutputGrader("g", model_path=ORDER_MODEL_PATH)
    assert_outcome(run_grader(grader, final_output=output), passed, score, metrics)


@pytest.mark.parametrize(
    ("options", "output", "score", "metrics"),
    [
        ({"required": ["a", "B"]}, "a b", 0.5, {"required_found": 0.5}),
        ({"required": ["a"], "forbidden": ["b"]}, "a b", 0, {"forbidden_found": 1}),
        ({"required": "ab"}, "b a", 0, {}),
    ],
)
def test_contains_grader_missing_or_forbidden_text_fails(options, output, score, metrics):
    assert_outcome(run_grader(ContainsGrader("g", **options), final_output=output), False, score, metrics)


def test_regex_grader_structured_output_matches_its_text():
    grader = RegexMatchGrader("g", patterns=[r"\d+", "^{"])
    assert_outcome(run_grader(grader, final_output={"n": 12}), True, 1, {"patterns_matched": 1})


@pytest.mark.parametrize(
    ("output", "passed", "score", "metrics"),
    [
        ({"size": 9, "tone": "calm"}, True, 1, {"violations": 0}),
        ({"size": float("nan"), "tone": "sorry"}, False, 0.25, {"violations": 3}),
        ("size", False, 0.5, {}),
    ],
)
def test_constraint_grader_output_scores_fraction_satisfied(output, passed, score, metrics):
    constraints = [
        {"type": "must_include", "value": "size"},
        {"type": "must_not_include", "value": "sorry"},
        {"type": "numeric_range", "field": "size", "min": 0, "max": 9},
        {"type": "enum", "field": "tone", "values": ["calm"]},
    ]
    grader = ConstraintGrader("g", constraints=constraints)
    assert_outcome(run_grader(grader, final_output=output), passed, score, metrics)


@pytest.mark.parametrize(
    ("max_ms", "passed", "score", "metrics"),
    [(1000, True, 0.6, {"duration_ms": 400, "budget_ratio": 0.4}), (300, False, 0, {})],
)
def test_advisory_latency_grader_400_ms_scores_remaining_budget(max_ms, passed, score, metrics):
    outcome = run_grader(
        LatencyGrader("g", max_ms, GraderConfig(policy="track")),
        started_at="2026-01-01T00:00:00Z",
        completed_at="2026-01-01T00:00:00.4Z",
    )
    assert_outcome(outcome, passed, score, metrics)


@pytest.mark.parametrize(("max_tokens", "passed", "metrics"), [(30, True, {"total_tokens": 30}), (29, False, {})])
def test_token_budget_grader_30_tokens_passes_up_to_budget(max_tokens, passed, metrics):
    assert_outcome(
        run_grader(TokenBudgetGrader("g", max_tokens), steps=[THIRTY_TOKEN_STEP]), passed, float(passed), metrics
    )


@pytest.mark.parametrize(
    ("grader", "tool_names", "passed", "score", "metrics"),
    [
        (ToolCallGrader("g", ["a"]), "ba", True, 1, {}),
        (ToolCallGrader("g", allowed_tools=[]), "a", False, 0, {}),
        (
            ToolCallGrader("g", ["a", "z"], ["a"], ["b"]),
            "abbc",
            False,
            0,
            {"required_called": 0.5, "unauthorized_calls": 3, "forbidden_calls": 2},
        ),
    ],
)
def test_tool_call_grader_calls_are_checked_against_tool_lists(grader, tool_names, passed, score, metrics):
    assert_outcome(run_grader(grader, steps=build_tool_steps(tool_names)), passed, score, metrics)


def test_trace_consistency_grader_tool_error_lowers_score():
    steps = [build_tool_step("a"), build_tool_step("a", error="x")]
    assert_outcome(run_grader(TraceConsistencyGrader("g"), steps=steps), False, 0.5, {"tool_error_rate": 0.5})


def test_trace_consistency_grader_unexpected_tool_fails():
    outcome = run_grader(TraceConsistencyGrader("g", ["a"]), steps=[build_tool_step("b", result=1)])
    assert_outcome(outcome, False, 1, {"phantom_calls": 1, "unused_tool_results": 1})


def test_trace_consistency_grader_output_after_tool_result_passes():
    steps = [build_tool_step("a", result=1), {"step_type": "agent_output"}]
    assert_outcome(run_grader(TraceConsistencyGrader("g"), steps=steps), True, 1, {"unused_tool_results": 0})


@pytest.mark.parametrize(
    ("options", "tool_names", "passed", "score", "metrics"),
    [
        ({"ordering": "strict"}, "axbc", True, 1, {"events_found": 3}),
        ({"ordering": "strict"}, "bac", False, 0.5, {"ordering_correct": 0}),
        ({"ordering": "partial"}, "bac", True, 1, {}),
        ({"ordering": "partial"}, "cab", False, 0.5, {}),
        ({"ordering": "unordered"}, "cba", True, 1, {}),
        ({"ordering": "strict", "require_all": False}, "ab", True, 2 / 3, {"events_missing": 1}),
        ({"ordering": "strict", "score_per_event": False}, "ab", False, 0, {}),
    ],
)
def test_event_chain_tool_sequence_is_scored_by_ordering_options(options, tool_names, passed, score, metrics):
    events = [
        {"event_id": "a", "match_type": "tool_name", "tool_name": "a"},
        {"event_id": "b", "match_type": "tool_name", "tool_name": "b"},
        {"event_id": "c", "match_type": "tool_name", "tool_name": "c"},
    ]
    if options["ordering"] != "unordered":
        events[2]["after"] = ["a"]
    grader = EventChainVerifier("g", EventChainConfig(expected_events=events, **options))
    assert_outcome(run_grader(grader, steps=build_tool_steps(tool_names)), passed, score, metrics)


def build_single_event_verifier(match_type, **fields):
    return EventChainVerifier("g", {"expected_events": [{"event_id": "e", "match_type": match_type, **fields}]})


@pytest.mark.parametrize(
    ("match_type", "fields", "step", "passed"),
    [
        ("tool_name_and_args", {"tool_name": "a", "argument_patterns": {"q": "re:^red"}}, build_tool_step("a"), True),
        ("tool_name_and_args", {"tool_name": "a", "argument_patterns": {"q": "red"}}, build_tool_step("a"), False),
        ("result_regex", {"content_pattern": "4.2"}, build_tool_step("a", result=[402]), True),
        ("content_regex", {"content_pattern": "None"}, build_tool_step("a"), False),
        ("step_type", {"step_type": "llm_call"}, THIRTY_TOKEN_STEP, True),
    ],
)
def test_event_chain_match_type_selects_step(match_type, fields, step, passed):
    outcome = run_grader(build_single_event_verifier(match_type, **fields), steps=[step])
    assert_outcome(outcome, passed, int(passed), {})


@pytest.mark.parametrize(
    ("options", "output", "expected", "passed"),
    [
        ({}, " 42\n", 42, True),
        ({}, '{"a": [1]}', {"a": [1.0]}, True),
        ({}, True, 1, False),
        ({}, False, "FALSE", True),
        ({}, "paris", "Paris", False),
        ({"ignore_case": True}, "paris", "Paris", True),
        ({"field": "number"}, Order(number=0), 0, True),
        ({"field": "number"}, "0", 0, False),
    ],
)
def test_exact_match_output_is_normalized_before_comparison(options, output, expected, passed):
    assert run_grader(ExactMatchGrader(**options), expected, final_output=output).passed is passed


def test_exact_match_task_without_expected_output_raises_before_agent_call():
    with pytest.raises(InputError, match="'b' has no expected output"):
        run_trials(lambda _: pytest.fail("the agent was called"), [build_task("a"), build_task("b", expected=None)])


@pytest.mark.parametrize(
    ("build_grader", "expected_pattern"),
    [
        (lambda: RegexMatchGrader("g", patterns=["("]), "not a valid regular expression"),
        (lambda: JsonSchemaGrader("g", schema={"type": "objet"}), r"invalid at \$.type"),
        (lambda: ConstraintGrader("g", constraints=[{"type": "enum", "feild": "x"}]), "Did you mean 'field'"),
        (lambda: CompositeGrader("g", []), "needs members"),
        (lambda: build_single_event_verifier("tool_name"), "needs tool_name"),
    ],
)
def test_grader_constructor_invalid_arguments_raises(build_grader, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        build_grader()


@pytest.mark.parametrize(
    ("config", "trial_passes", "composite_passes"),
    [
        ({}, False, False),
        ({"timeout_seconds": 2}, False, False),
        ({"policy": "warn"}, True, True),
        ({"policy": "track"}, True, True),
        ({"policy": "gate"}, False, False),
        ({"role": "score_contributor", "policy": "track"}, True, True),
        ({"role": "must_pass", "policy": "track"}, False, False),
    ],
)
def test_failing_grader_without_explicit_exemption_fails_trial_and_composite(config, trial_passes, composite_passes):
    failing_grader = ContainsGrader("failing", required=["missing"], config=GraderConfig(**config))

    [trial] = run_trials(lambda _: "ok", graders=[ExactMatchGrader(), failing_grader]).trials
    assert trial.passed is trial_passes

    outcome = run_grader(CompositeGrader("all", [(ExactMatchGrader(), 3), (failing_grader, 1)]), final_output="ok")
    assert outcome.passed == composite_passes
    assert outcome.score == (1 if trial_passes else 0.75)
    assert outcome.metrics["exact_match.correct"] == 1


def test_contract_all_clauses_builds_graders_with_policies():
    contract = BehaviorContract(
        contract_id="c",
        version="2",
        output_schema={"type": "object"},
        output_model=ORDER_MODEL_PATH,
        tools_allowed=["search"],
        max_tokens=10,
        max_latency_ms=60_000,
        must_not_include=["13"],
        custom_constraints=[{"type": "numeric_range", "field": "number", "min": 0}],
        allow_no_steps=True,
    )
    graders, policies = zip(*contract.to_graders(), strict=True)
    assert policies == ("gate", "gate", "gate", "warn", "warn", "track", "gate")

    outputs = {"a": {"number": 1}, "b": {"number": 13}}
    batch = run_trials(lambda input_data: outputs[input_data["id"]], ["a", "b"], graders)
    assert batch.get_pass_results_by_task() == {"a": [True], "b": [False]}

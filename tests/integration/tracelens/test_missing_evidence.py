"""A grader with nothing to read does not pass: no steps, no token counts, or no complete output."""

import tomllib

import pytest

from support.factories import build_task, run_trials
from support.paths import REPOSITORY_ROOT
from tracelens import AgentAdapter, GraderConfig, TokenBudgetGrader, Transcript
from tracelens.graders.registry import build_described_graders

FORBIDDEN_TOOL = {"type": "tool_calls", "forbidden_tools": "delete"}
TOKEN_BUDGET = {"type": "token_budget", "max_tokens": 100}
STEP_CHECKS = [
    FORBIDDEN_TOOL,
    TOKEN_BUDGET,
    {"type": "tool_calls", "allowed_tools": ["http_request"]},
    {"type": "trace_consistency"},
    {"type": "contract", "max_tokens": 100, "tools_allowed": ["http_request"]},
]
FORBIDDING_CHECKS = [
    {"type": "contains", "forbidden": "sorry"},
    {"type": "constraints", "constraints": [{"type": "must_not_include", "value": "sorry"}]},
    {"type": "regex", "patterns": "^(?!.*sorry)"},
    {"type": "length", "max_chars": 100},
    {"type": "contract", "must_not_include": ["sorry"]},
]
MODEL_STEP = {"step_type": "llm_call", "model": "m", "tokens_in": 20, "tokens_out": 10}
UNCOUNTED_MODEL_STEP = {"step_type": "llm_call", "model": "m"}
OUTPUT_STEP = {"step_type": "agent_output", "content": "ok"}
HTTP_STEP = {"step_type": "tool_call", "tool_call": {"tool_name": "http_request", "arguments": {}}}


class FixedAdapter(AgentAdapter):
    def __init__(self, **transcript_fields):
        self.transcript_fields = transcript_fields

    async def run(self, task):
        return Transcript(task_id=task.task_id, **self.transcript_fields)


def run_trial(description, expected="ok", **transcript_fields):
    graders = build_described_graders(description, "graders[0]")
    [trial] = run_trials(FixedAdapter(**transcript_fields), [build_task(expected=expected)], graders).trials
    return trial


def test_base_install_includes_span_capture():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert any(requirement.startswith("opentelemetry-sdk") for requirement in project["dependencies"])


@pytest.mark.parametrize("description", STEP_CHECKS)
@pytest.mark.parametrize("steps", [[], [HTTP_STEP, OUTPUT_STEP]])
def test_step_check_without_recorded_calls_is_grader_error_unless_allowed(description, steps):
    trial = run_trial(description, steps=steps)
    assert trial.kind == "grader"
    assert "OpenTelemetry" in trial.outcomes[0].feedback
    assert "allow_no_steps" in trial.outcomes[0].feedback
    assert run_trial(description | {"allow_no_steps": True}, steps=steps).kind == "passed"


@pytest.mark.parametrize("description", STEP_CHECKS)
def test_step_check_model_call_and_no_tool_call_passes(description):
    assert run_trial(description, steps=[MODEL_STEP]).kind == "passed"


@pytest.mark.parametrize(("relies_on_spans", "expected_kind"), [(False, "agent"), (True, "grader")])
def test_required_tool_without_steps_fails_only_if_adapter_records_calls(relies_on_spans, expected_kind):
    trial = run_trial({"type": "tool_calls", "required_tools": "search"}, relies_on_spans=relies_on_spans)
    assert trial.kind == expected_kind
    assert "no model or tool call was recorded" in trial.outcomes[0].feedback


@pytest.mark.parametrize(("pattern", "expected_kind"), [("ok", "passed"), ("other", "agent")])
def test_event_chain_of_output_patterns_needs_no_calls(pattern, expected_kind):
    event = {"event_id": "e", "match_type": "content_regex", "content_pattern": pattern}
    trial = run_trial({"type": "event_chain", "expected_events": [event]}, steps=[OUTPUT_STEP], relies_on_spans=True)
    assert trial.kind == expected_kind


@pytest.mark.parametrize(
    ("steps", "expected_kind"),
    [
        ([UNCOUNTED_MODEL_STEP], "grader"),
        ([MODEL_STEP, UNCOUNTED_MODEL_STEP], "grader"),
        ([MODEL_STEP] * 4 + [UNCOUNTED_MODEL_STEP], "agent"),
        ([UNCOUNTED_MODEL_STEP | {"error": "HTTP 429"}, MODEL_STEP], "passed"),
    ],
)
def test_token_budget_model_call_without_counts_cannot_pass(steps, expected_kind):
    assert run_trial(TOKEN_BUDGET | {"allow_no_steps": True}, steps=steps).kind == expected_kind


def test_token_budget_advisory_without_usage_does_not_exclude_trial():
    graders = build_described_graders({"type": "exact_match"}, "graders[0]")
    graders.append(TokenBudgetGrader("tokens", 100, GraderConfig(policy="track")))
    [trial] = run_trials(lambda _: "ok", graders=graders).trials
    assert trial.kind == "passed"
    assert trial.outcomes[1].grader_error


@pytest.mark.parametrize(
    "description",
    [
        {"type": "contains", "required": "No"},
        {"type": "regex", "patterns": r"\w+"},
        {"type": "constraints", "constraints": [{"type": "must_include", "value": "None"}]},
        {"type": "json_schema", "schema": {"required": ["answer"]}},
    ],
)
def test_text_grader_no_output_fails(description):
    assert run_trial(description, final_output=None).kind == "agent"


@pytest.mark.parametrize("description", FORBIDDING_CHECKS)
@pytest.mark.parametrize(
    ("transcript_fields", "expected_reason"),
    [
        ({"final_output": None}, "is empty"),
        ({"final_output": " \n"}, "is empty"),
        ({"final_output": object()}, "has no text"),
        ({"final_output": "I am", "is_truncated": True}, "was truncated"),
    ],
)
def test_forbidding_check_empty_or_truncated_output_scores_zero(description, transcript_fields, expected_reason):
    trial = run_trial(description, **transcript_fields)
    assert trial.kind == "agent"
    assert trial.aggregate_score == 0
    assert expected_reason in trial.outcomes[0].feedback


@pytest.mark.parametrize("description", FORBIDDING_CHECKS)
@pytest.mark.parametrize(("output", "expected"), [("I cannot help.", "ok"), ([], "ok"), ("", "")])
def test_forbidding_check_refusal_or_expected_empty_output_passes(description, output, expected):
    assert run_trial(description, expected, final_output=output).kind == "passed"


def test_requiring_check_truncated_output_with_required_text_passes():
    assert run_trial({"type": "contains", "required": "am"}, final_output="I am", is_truncated=True).kind == "passed"

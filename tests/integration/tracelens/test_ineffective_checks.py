"""A grader that cannot fail, or a field that nothing reads, is an error before the first agent call."""

import pytest

from support.factories import build_task, run_trials
from tracelens import (
    CodeGrader,
    CompositeGrader,
    EvalSet,
    EvaluationRunner,
    ExactMatchGrader,
    GraderConfig,
    InputError,
    RunnerConfig,
    SimpleAdapter,
    ToolCallGrader,
)

AGENT_SOURCE = """
    from tracelens import AgentAdapter
    from tracelens.core import StepType, ToolCall, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            with open("calls.log", "a") as log:
                print(task.task_id, file=log)
            transcript = self.start_transcript(task)
            for tool_name in task.input_data.get("tools", []):
                call = ToolCall(tool_name=tool_name, arguments={})
                transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=call))
            transcript.final_output = "ok"
            return transcript
"""
EVENT = {"event_id": "e", "match_type": "tool_name", "tool_name": "search"}
CONTAINS_OK = {"type": "contains", "required": "ok"}


def build_task_fields(task_id="a", called_tools=(), **expectation):
    expectation = {"expected_output": "ok"} | expectation
    return {"task_id": task_id, "name": task_id, "input_data": {"tools": called_tools}, "expectation": expectation}


def run_gate(project, graders, tasks=None, *arguments, expected_exit_code):
    project.write("agent.py", AGENT_SOURCE)
    project.write("tasks.json", tasks or [build_task_fields()])
    project.write("tracelens.yaml", {"run": {"eval_set": "tasks.json", "adapter": "agent.Agent", "graders": graders}})
    return project.run_eval("--min-score", "1", *arguments, expected_exit_code=expected_exit_code)


def build_constraint_grader(**constraint):
    return {"type": "constraints", "constraints": [constraint]}


@pytest.mark.parametrize(
    ("grader", "expected_message"),
    [
        ("tool_calls", "'tool_calls' would pass everything"),
        ({"type": "tool_calls", "required_tools": [], "forbidden_tools": []}, "would pass everything"),
        ({"type": "tool_calls", "forbidden_tools": ""}, "has an empty string"),
        ({"type": "contains", "required": ["ok", ""]}, "has an empty string"),
        ({"type": "regex", "patterns": []}, "would pass everything"),
        ({"type": "regex", "patterns": ""}, "matches every text"),
        ({"type": "regex", "patterns": "^.*"}, "matches every text"),
        ({"type": "regex", "patterns": "yes|no|"}, "matches every text"),
        ({"type": "constraints", "constraints": []}, "would pass everything"),
        (build_constraint_grader(type="must_include", value=""), "needs value"),
        (build_constraint_grader(type="must_not_include", value="x", field="answer"), "field has no effect"),
        ({"type": "json_schema", "schema": {}}, "would pass everything"),
        ({"type": "json_schema", "schema": {"title": "Order", "number": "integer"}}, "would pass everything"),
        ({"type": "json_schema", "schema": {"properties": {}}}, "would pass everything"),
        ({"type": "json_schema", "schema": {"properties": {"a": {"maxLenght": 3}}}}, "Did you mean 'maxLength'"),
        ({"type": "event_chain", "expected_events": []}, "expected_events is empty"),
        (
            {"type": "event_chain", "expected_events": [EVENT | {"argument_patterns": {"q": "x"}}]},
            "argument_patterns has no effect",
        ),
        (
            {"type": "event_chain", "expected_events": [EVENT | {"after": ["f"]}, EVENT | {"event_id": "f"}]},
            "Set ordering to partial",
        ),
        ({"type": "latency", "max_ms": "inf"}, "finite"),
        ({"type": "metadata_limit", "key": "cost", "max_value": "inf"}, "finite"),
        ({"type": "contract"}, "would pass everything"),
        ({"type": "composite", "graders": []}, "needs members"),
        ({"type": "composite", "graders": [CONTAINS_OK, {"type": "tool_calls"}]}, "would pass everything"),
        ({"type": "composite", "policy": "gate", "graders": [CONTAINS_OK | {"policy": "warn"}]}, "cannot fail"),
        (CONTAINS_OK | {"config": {"pass_threshold": 0.5}}, "config.pass_threshold (0.5) has no effect"),
        (CONTAINS_OK | {"config": {"threshold": 0.9}}, "config.threshold (0.9) has no effect"),
        ({"type": "composite", "graders": [CONTAINS_OK | {"config": {"weight": 3}}]}, "config.weight (3.0)"),
        (CONTAINS_OK | {"policy": "gate", "config": {"policy": "warn"}}, "config.policy is warn"),
    ],
)
def test_run_ineffective_grader_argument_exits_2_before_agent_call(project, grader, expected_message):
    result = run_gate(project, ["exact_match", grader], expected_exit_code=2)
    assert expected_message in result.stderr
    assert project.read_calls() == []


def test_run_nearest_effective_grader_arguments_pass(project):
    schema = {"type": "string", "format": "email", "description": "Text", "examples": ["ok"], "nullable": True}
    graders = [
        {"type": "tool_calls", "allowed_tools": ["search"]},
        {"type": "regex", "patterns": ["^(?!.*sorry)", "^[a-z]*$", ".+"]},
        {"type": "json_schema", "schema": schema},
        {"type": "event_chain", "expected_events": [EVENT], "require_all": False, "config": {"pass_threshold": 0.5}},
        {"type": "composite", "graders": [CONTAINS_OK | {"weight": 3, "config": {"weight": 3}}]},
    ]
    run_gate(project, graders, [build_task_fields(called_tools=["search"])], expected_exit_code=0)
    assert project.read_calls() == ["a"]


@pytest.mark.parametrize(
    ("expected_calls", "called_tools", "expected_message"),
    [
        (["stock"], [], "expected 1 call of stock, got 0"),
        (["stock"], ["stock", "stock"], "expected 1 call of stock, got 2"),
        (["stock", "stock"], ["stock"], "expected 2 calls of stock, got 1"),
        ([], ["stock"], "expected 0 calls of stock, got 1"),
    ],
)
def test_tool_calls_count_differs_from_expected_tool_calls_blocks(
    project, expected_calls, called_tools, expected_message
):
    tasks = [build_task_fields(called_tools=called_tools, expected_tool_calls=expected_calls)]
    run_gate(project, ["tool_calls"], tasks, "--save-trials", "trials.json", expected_exit_code=1)
    assert expected_message in project.read_text("trials.json")


@pytest.mark.parametrize(("options", "expected_exit_code"), [({}, 0), ({"allowed_tools": []}, 1)])
def test_tool_calls_unlisted_tool_is_decided_by_allowed_tools(project, options, expected_exit_code):
    tasks = [build_task_fields(called_tools=["pay", "search", "stock"], expected_tool_calls=["stock", "pay"])]
    run_gate(project, [{"type": "tool_calls", **options}], tasks, expected_exit_code=expected_exit_code)


def test_tool_calls_task_without_expected_calls_needs_another_grader(project):
    tasks = [build_task_fields("a", ["stock"], expected_tool_calls=["stock"]), build_task_fields("b")]
    run_gate(project, ["exact_match", "tool_calls"], tasks, expected_exit_code=0)
    assert "No grader can fail the task 'b'" in run_gate(project, ["tool_calls"], tasks, expected_exit_code=2).stderr


@pytest.mark.parametrize(
    "expectation",
    [
        {"expected_tool_calls": ["stock"]},
        {"expected_tool_calls": []},
        {"expected_metrics": {"correct": 1}},
        {"metric_thresholds": {"correct": 1}},
        {"validation_hints": {"tone": "polite"}},
    ],
)
def test_run_expectation_that_no_built_in_grader_reads_exits_2_before_agent_call(project, expectation):
    graders = [{"type": "composite", "graders": [{"type": "exact_match"}]}]
    result = run_gate(project, graders, [build_task_fields(**expectation)], expected_exit_code=2)
    [field_name] = expectation
    assert f"expectation.{field_name}, which none of the graders reads" in result.stderr
    assert project.read_calls() == []


class ConfiguredExactMatch(ExactMatchGrader):
    def __init__(self):
        super().__init__("answer", ignore_case=True)


class ThresholdGrader(CodeGrader):
    def compute_metrics(self, transcript, task):
        return {"length": len(transcript.final_output)}

    def determine_pass(self, metrics, task):
        passed = metrics["length"] >= task.expectation.metric_thresholds["length"] * self.config.threshold
        return passed, float(passed)


def test_runner_unread_expectation_is_rejected_unless_custom_grader_runs():
    tasks = [build_task(expectation={"expected_output": "ok", "metric_thresholds": {"length": 2}})]
    with pytest.raises(InputError, match="metric_thresholds"):
        run_trials(lambda _: "ok", tasks, [ConfiguredExactMatch()])

    composite = CompositeGrader("all", [(ThresholdGrader("length", GraderConfig(threshold=1)), 1)])
    assert run_trials(lambda _: "ok", tasks, [ConfiguredExactMatch(), composite]).pass_rate == 1


def test_runner_expected_call_of_forbidden_tool_raises():
    tasks = [build_task(expectation={"expected_tool_calls": ["pay"]})]
    with pytest.raises(InputError, match="expects a call of pay"):
        run_trials(lambda _: "ok", tasks, [ToolCallGrader("tools", forbidden_tools="pay")])


@pytest.mark.parametrize(
    ("defaults", "config"),
    [
        ({"default_num_runs": 3}, RunnerConfig(num_runs=3)),
        ({"default_timeout_seconds": 5}, RunnerConfig(timeout_seconds=5)),
    ],
)
def test_runner_eval_set_default_is_rejected_unless_config_sets_it(defaults, config):
    eval_set = EvalSet(name="suite", tasks=[build_task()], default_grader_ids=["exact_match"], **defaults)
    runner = EvaluationRunner(SimpleAdapter(str), [ExactMatchGrader()])
    with pytest.raises(InputError, match=f"{next(iter(defaults))}, which has no effect"), runner.session(eval_set):
        pass

    runner.config = config
    with runner.session(eval_set) as session:
        assert session.provenance.measurement.eval_set_name == "suite"


def test_run_setting_in_eval_set_file_exits_2_unless_default(project):
    document = {"name": "suite", "version": 2, "default_num_runs": 1, "tasks": [build_task_fields()]}
    run_gate(project, ["exact_match"], document, expected_exit_code=0)
    result = run_gate(project, ["exact_match"], document | {"default_num_runs": 5}, expected_exit_code=2)
    assert "Set run.num_runs" in result.stderr


def test_tool_calls_selected_task_without_expected_calls_runs(project):
    tasks = [build_task_fields("a", ["stock"], expected_tool_calls=["stock"]), build_task_fields("b")]
    run_gate(project, ["exact_match", "tool_calls"], tasks, "--task-id", "b", expected_exit_code=0)
    assert project.read_calls() == ["b"]


@pytest.mark.parametrize("arguments", [[], ["--shard", "1/2", "--save-trials", "trials.json"]])
@pytest.mark.parametrize(
    "grader", [CONTAINS_OK | {"policy": "warn"}, {"type": "composite", "graders": [CONTAINS_OK | {"policy": "track"}]}]
)
def test_gate_only_advisory_graders_exits_2_before_agent_call(project, grader, arguments):
    result = run_gate(project, [grader], None, *arguments, expected_exit_code=2)
    assert "every grader is advisory" in result.stderr
    assert project.read_calls() == []
    project.run_eval()
    assert project.read_calls() == ["a"]


@pytest.mark.parametrize("flag", ["--input-field", "--metadata-fields"])
def test_run_column_option_with_json_eval_set_exits_2(project, flag):
    result = run_gate(project, ["exact_match"], None, flag, "question", expected_exit_code=2)
    assert "its tasks have input_data and no columns" in result.stderr

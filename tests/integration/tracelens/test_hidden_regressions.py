"""Errors of a judge or an HTTP agent that would hide a regression, and scores against older baselines."""

import json
from collections import Counter

import pytest

from support.factories import write_summary_baselines
from support.remote_models import PASSING_JUDGE_VERDICT, build_chat_response, build_http_adapter
from tracelens import ChatConfig, CodeGrader, GateStatus, GraderConfig, RubricJudge, assert_passed, run_suite

TASK_IDS = [f"t{index}" for index in range(10)]
BASELINE_CHECK = {"enabled": True, "file": "baselines.json"}


class ConstantGrader(CodeGrader):
    """Passes every output with `score`, or crashes if that is None."""

    def __init__(self, grader_id, score, policy="gate"):
        super().__init__(grader_id, GraderConfig(policy=policy))
        self.score = score

    def compute_metrics(self, transcript, task):
        return {"score": float(self.score)}

    def determine_pass(self, metrics, task):
        return True, metrics["score"]


@pytest.fixture(autouse=True)
def enter_project(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    tasks = [
        {"task_id": task_id, "name": task_id, "input_data": {"id": task_id}, "expectation": {"expected_output": "ok"}}
        for task_id in TASK_IDS
    ]
    project.write("tasks.json", tasks)


def write_baselines(metric_name, value):
    metrics = {metric_name: {"value": value, "sample_size": 10}}
    write_summary_baselines("baselines.json", dict.fromkeys(TASK_IDS, metrics))


def run_gate(adapter, graders, **settings):
    return run_suite(eval_set="tasks.json", adapter=adapter, graders=graders, num_runs=5, **settings).gate


@pytest.mark.parametrize("settings", [{"baseline": BASELINE_CHECK}, {"min_score": 0.8, "max_error_rate": 0.5}])
def test_gate_judge_returns_500_for_garbage_is_unevaluable(provider, settings):
    calls = []

    async def answer(input_data):
        calls.append(input_data)
        return "garbage" if len(calls) % 3 == 0 else "ok"

    def respond(request):
        if "garbage" in json.dumps(request.body):
            return 500, {"error": {"message": "internal error"}}
        return build_chat_response(request, PASSING_JUDGE_VERDICT)

    provider.respond = respond
    write_baselines("pass_rate", 1.0)
    judge = RubricJudge(rubric="Be right.", chat=ChatConfig(model="m", base_url=f"{provider.url}/v1", max_retries=0))

    gate = run_gate(answer, [judge], **settings)

    assert gate.status is GateStatus.UNEVALUABLE
    assert gate.reasons[0].startswith("16 trials ended in a grader error")


@pytest.mark.parametrize(
    ("affected_task_ids", "error_period", "expected_status"),
    [(["t1", "t4", "t8"], 2, GateStatus.UNEVALUABLE), (TASK_IDS, 7, GateStatus.PASSED)],
    ids=["some_tasks", "all_tasks"],
)
def test_gate_http_agent_429_retried_by_adapter_is_unevaluable_only_if_task_dependent(
    provider, affected_task_ids, error_period, expected_status
):
    request_counts = Counter()

    def respond(request):
        task_id = request.body["question"]["id"]
        request_counts[task_id] += 1
        request_index = request_counts[task_id] + TASK_IDS.index(task_id)
        if task_id in affected_task_ids and request_index % error_period == 0:
            return 429, {}
        return 200, {"output": "ok"}

    provider.respond = respond
    write_baselines("pass_rate", 1.0)

    # Concurrent trials of one task would share its request count, so timing would decide which of them get a 429.
    gate = run_gate(build_http_adapter(provider.url), ["exact_match"], baseline=BASELINE_CHECK, max_concurrency=1)

    assert gate.status is expected_status
    assert gate.excluded_trials == 0
    assert gate.retried_trials > 0


@pytest.mark.parametrize(
    ("baseline_score", "deciding_score", "advisory_score", "expected_status"),
    [
        (0.8, 0.6, 1.0, GateStatus.PASSED),
        (0.8, 0.6, None, GateStatus.PASSED),
        (0.6, 0.6, 0.0, GateStatus.PASSED),
        (0.8, 0.3, 1.0, GateStatus.BLOCKED),
    ],
    ids=["advisory_in_baseline", "advisory_crashes", "advisory_added", "regression"],
)
@pytest.mark.parametrize("adaptive", [False, True])
def test_gate_baseline_without_grader_identity_blocks_only_on_regression(
    baseline_score, deciding_score, advisory_score, expected_status, adaptive
):
    write_baselines("mean_score", baseline_score)
    graders = [ConstantGrader("deciding", deciding_score), ConstantGrader("advisory", advisory_score, "track")]

    assert run_gate(repr, graders, baseline=BASELINE_CHECK, adaptive=adaptive).status is expected_status


@pytest.mark.parametrize("settings", [{"max_error_rate": 0.1}, {"min_score": 0.0}])
def test_assert_passed_no_rule_on_outputs_fails(settings):
    results = run_suite(eval_set="tasks.json", adapter=repr, graders=["exact_match"], **settings)

    assert results.gate.status is GateStatus.NOT_REQUESTED
    with pytest.raises(AssertionError):
        assert_passed(results)

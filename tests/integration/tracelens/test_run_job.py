"""`RunJob` with inputs in memory, as the gateway's evals use it."""

import asyncio

import pytest

from tracelens import EvalSet, EvaluationRunner, ExactMatchGrader, GateStatus, InputError, SimpleAdapter, Task
from tracelens.execution.schedule import FixedSchedule
from tracelens.gate.policy import GatePolicy
from tracelens.pipeline.inputs import JobInputs
from tracelens.pipeline.run_job import RunJob


async def echo_input(input_data):
    return input_data["value"]


def build_job(outputs_by_task_id, *, expected_output="ok", schedule=None, **input_options):
    tasks = [
        Task(task_id=task_id, name=task_id, input_data={"value": output}, metadata={"expected": expected_output})
        for task_id, output in outputs_by_task_id.items()
    ]
    runner = EvaluationRunner(SimpleAdapter(echo_input), [ExactMatchGrader("exact")])
    return RunJob(runner, JobInputs(EvalSet(name="tasks", tasks=tasks), **input_options), schedule)


@pytest.mark.parametrize(("min_score", "expected_status"), [(0.5, GateStatus.PASSED), (0.9, GateStatus.BLOCKED)])
def test_run_job_policy_determines_verdict(min_score, expected_status):
    job = build_job({"a": "ok", "b": "wrong"}, policy=GatePolicy(min_score=min_score))
    assert asyncio.run(job.run()).gate.status is expected_status


def test_run_job_custom_schedule_runs_only_its_trials():
    job = build_job({"a": "ok", "b": "wrong"}, schedule=FixedSchedule([("b", 0)]))
    results = asyncio.run(job.run())
    assert {summary.task_id: summary.num_trials for summary in results.task_summaries} == {"a": 0, "b": 1}


@pytest.mark.parametrize(("collect_details", "expected_example_count"), [(True, 1), (False, 0)])
def test_run_job_collect_details_controls_failure_examples(collect_details, expected_example_count):
    job = build_job({"a": "wrong"}, collect_details=collect_details)
    assert len(asyncio.run(job.run()).examples) == expected_example_count


def test_open_session_ungradable_task_raises_input_error():
    job = build_job({"a": "ok"}, expected_output=None)
    with pytest.raises(InputError), job.open_session():
        pass

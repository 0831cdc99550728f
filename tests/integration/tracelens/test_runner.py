"""`EvaluationRunner`: a faulty agent affects only its own trial, and each trial is timed separately."""

import asyncio
import sys
import threading
import time
import urllib.error

import pytest

from support.factories import build_task, run_trials
from support.project import parse_strict_json
from tracelens import (
    AgentAdapter,
    ExactMatchGrader,
    Grader,
    GraderConfig,
    InfraError,
    InputError,
    LatencyGrader,
    Transcript,
    TranscriptStep,
    TrialBatch,
)

TASK_IDS = ["a", "b", "c"]


def get_statuses(batch):
    return {trial.task_id: trial.status.value for trial in batch.trials}


class FaultyAdapter(AgentAdapter):
    """Awaits `fault()` in task b, and takes 50 ms in the others."""

    def __init__(self, fault):
        self.fault = fault
        self.teardown_had_transcript = {}

    async def run(self, task):
        transcript = Transcript(task_id=task.task_id, final_output="ok")
        transcript.add_step(TranscriptStep(step_type="llm_call", content="first step"))
        if task.task_id == "b":
            await self.fault()
        else:
            await asyncio.sleep(0.05)
        return transcript

    async def teardown(self, task, transcript):
        await asyncio.sleep(0)
        self.teardown_had_transcript[task.task_id] = transcript is not None


async def yield_once():
    await asyncio.sleep(0)


async def raise_value_error():
    raise ValueError("injected error")


async def call_exit():
    sys.exit(0)


async def call_exit_in_task():
    await asyncio.gather(call_exit())


async def call_exit_in_thread():
    await asyncio.to_thread(sys.exit, 0)


async def cancel_current_task():
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


async def raise_cancelled_error():
    raise asyncio.CancelledError


async def sleep_past_timeout():
    await asyncio.sleep(60)


async def block_event_loop():
    time.sleep(0.8)


async def block_event_loop_in_task():
    await asyncio.create_task(block_event_loop())


async def suppress_cancellation():
    while True:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            continue


async def suppress_cancellation_in_task():
    await asyncio.create_task(suppress_cancellation())


@pytest.mark.parametrize(
    "fault",
    [raise_value_error, call_exit, call_exit_in_task, call_exit_in_thread, cancel_current_task, raise_cancelled_error],
)
def test_agent_exception_fails_one_trial_and_preserves_its_steps(fault):
    adapter = FaultyAdapter(fault)

    batch = run_trials(adapter, TASK_IDS)

    assert get_statuses(batch) == {"a": "completed", "b": "failed", "c": "completed"}
    [failed_trial] = batch.get_trials_for_task("b")
    assert failed_trial.transcript.steps[0].content == "first step"
    assert failed_trial.error_traceback
    assert not failed_trial.passed
    assert adapter.teardown_had_transcript == {"a": True, "b": False, "c": True}


@pytest.mark.parametrize(
    "fault",
    [
        sleep_past_timeout,
        block_event_loop,
        block_event_loop_in_task,
        suppress_cancellation,
        suppress_cancellation_in_task,
    ],
)
def test_agent_past_timeout_times_out_without_affecting_concurrent_trials(fault):
    adapter = FaultyAdapter(fault)

    batch = run_trials(adapter, TASK_IDS, [ExactMatchGrader(), LatencyGrader("latency", 500)], timeout_seconds=0.5)

    assert get_statuses(batch) == {"a": "completed", "b": "timeout", "c": "completed"}
    assert batch.passed_count == 2
    assert adapter.teardown_had_transcript == {"a": True, "b": False, "c": True}


def test_grader_blocking_event_loop_does_not_time_out_concurrent_trials():
    class BlockingGrader(ExactMatchGrader):
        def compute_metrics(self, transcript, task):
            if task.task_id == "b":
                time.sleep(0.8)
            return super().compute_metrics(transcript, task)

    batch = run_trials(FaultyAdapter(yield_once), TASK_IDS, [BlockingGrader()], timeout_seconds=0.5)
    assert batch.passed_count == 3


def test_task_timeout_when_set_overrides_runner_timeout():
    async def run_agent(input_data):
        await asyncio.sleep(0.3)

    tasks = [build_task("short", timeout_seconds=0.05), build_task("long", timeout_seconds=300), build_task("unset")]
    batch = run_trials(run_agent, tasks, timeout_seconds=0.1)
    assert get_statuses(batch) == {"short": "timeout", "long": "completed", "unset": "timeout"}


def test_trial_timestamps_queued_trial_exclude_queue_time():
    async def run_agent(input_data):
        await asyncio.sleep(0.05)

    first, second = run_trials(run_agent, ["a", "b"], max_concurrency=1).trials
    assert first.completed_at <= second.started_at <= second.transcript.started_at
    assert second.transcript.duration_ms >= 40


def test_synchronous_agent_runs_concurrently():
    barrier = threading.Barrier(12, timeout=20)

    def run_agent(input_data):
        barrier.wait()
        return "ok"

    assert run_trials(run_agent, num_runs=12, max_concurrency=12).passed_count == 12


def test_max_concurrency_applies_to_graders():
    class CountingGrader(Grader):
        active_count = 0
        max_active_count = 0

        async def grade(self, transcript, task):
            self.active_count += 1
            self.max_active_count = max(self.max_active_count, self.active_count)
            await asyncio.sleep(0.02)
            self.active_count -= 1
            return self.create_outcome("", True, 1)

    grader = CountingGrader("count")
    run_trials(lambda _: "ok", graders=[grader], num_runs=12, max_concurrency=3)
    assert grader.max_active_count == 3


class UnprintableValue:
    def __repr__(self):
        raise RuntimeError("no repr")


def build_circular_dict():
    circular_dict = {}
    circular_dict["self"] = circular_dict
    return circular_dict


def build_deeply_nested_list():
    nested_list = []
    for _ in range(3000):
        nested_list = [nested_list]
    return nested_list


@pytest.mark.parametrize(
    "build_output",
    [
        object,
        UnprintableValue,
        build_circular_dict,
        build_deeply_nested_list,
        pytest.param(lambda: "\ud800", id="lone_surrogate"),
        pytest.param(lambda: b"\xff", id="invalid_utf8"),
        pytest.param(lambda: {(1, 2): {float("nan")}}, id="tuple_key_and_nan"),
        pytest.param(lambda: iter("x"), id="iterator"),
    ],
)
def test_unserializable_output_is_saved_as_strict_json(build_output, tmp_path):
    def run_agent(input_data):
        return build_output() if input_data["id"] == "b" else "ok"

    checkpoint_path = tmp_path / "checkpoint.jsonl"
    batch = run_trials(run_agent, TASK_IDS, checkpoint_path=checkpoint_path)

    assert batch.passed_count == 2
    records = [parse_strict_json(line) for line in checkpoint_path.read_text("utf-8").splitlines()]
    assert len(records) > 3
    assert TrialBatch.from_dict(batch.to_dict()).total_count == 3


def test_transcript_fields_of_wrong_type_still_round_trip():
    class WrongTypesAdapter(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            transcript.final_output = "ok"
            transcript.errors = [ValueError("not a string")]
            transcript.add_step(TranscriptStep(step_type="llm_call"))
            transcript.steps[0].tokens_in = "not an integer"
            return transcript

    batch = TrialBatch.from_dict(run_trials(WrongTypesAdapter()).to_dict())
    assert batch.passed_count == 1
    assert batch.total_tokens == 0


def test_adapter_returning_non_transcript_reports_type_error():
    class StringAdapter(AgentAdapter):
        async def run(self, task):
            return "ok"

    [trial] = run_trials(StringAdapter()).trials
    assert "not a Transcript" in trial.error_message


def test_agent_mutating_input_does_not_affect_later_trials():
    async def run_agent(input_data):
        input_data["messages"].append("response")
        return len(input_data["messages"])

    task = build_task(expected=1, input_data={"messages": []})
    assert run_trials(run_agent, [task], num_runs=3).passed_count == 3


def test_setup_or_teardown_exception_fails_trial_and_teardown_preserves_grade():
    class FailingHooksAdapter(FaultyAdapter):
        async def setup(self, task):
            if task.task_id == "a":
                raise ValueError("setup failed")

        async def teardown(self, task, transcript):
            raise ConnectionError("teardown failed")

    batch = run_trials(FailingHooksAdapter(fault=None), ["a", "c"])
    assert get_statuses(batch) == {"a": "failed", "c": "failed"}
    assert batch.get_pass_results_by_task() == {"a": [False], "c": [True]}


@pytest.mark.parametrize(
    ("error", "status", "attempt_count"),
    [
        (InfraError(), "infra_error", 3),
        (ExceptionGroup("", [ConnectionResetError()]), "infra_error", 3),
        (urllib.error.HTTPError("", 429, "", {}, None), "infra_error", 3),
        (urllib.error.HTTPError("", 404, "", {}, None), "failed", 1),
        (FileNotFoundError(), "failed", 1),
        (TimeoutError(), "timeout", 1),
    ],
)
def test_agent_exception_is_retried_only_if_infra_error(error, status, attempt_count):
    async def run_agent(input_data):
        raise error

    [trial] = run_trials(run_agent, max_infra_retries=2, infra_retry_backoff_seconds=0).trials
    assert trial.status == status
    assert trial.attempts == attempt_count


def test_grader_infra_error_is_retried_without_calling_agent_again():
    calls = []

    def run_agent(input_data):
        calls.append("agent")

    class UnreachableJudge(Grader):
        async def grade(self, transcript, task):
            calls.append("judge")
            raise ConnectionError

    batch = run_trials(run_agent, graders=[UnreachableJudge("j")], max_infra_retries=1, infra_retry_backoff_seconds=0)

    assert calls == ["agent", "judge", "judge"]
    assert batch.infra_error_count == 1
    assert batch.grader_error_count == 0
    assert batch.gradable_count == 0


@pytest.mark.parametrize("fault", [raise_value_error, call_exit, raise_cancelled_error, sleep_past_timeout, yield_once])
def test_grader_without_outcome_is_grader_error(fault):
    class FaultyGrader(Grader):
        async def grade(self, transcript, task):
            await fault()

    batch = run_trials(lambda _: "ok", graders=[FaultyGrader("faulty", GraderConfig(timeout_seconds=0.05))])
    assert batch.grader_error_count == 1
    assert batch.gradable_count == 0


def test_fail_fast_failed_trial_stops_run_and_reports_progress():
    progress_updates = []

    def record_progress(completed_count, total_count):
        progress_updates.append((completed_count, total_count))

    batch = run_trials(
        FaultyAdapter(raise_value_error), TASK_IDS, fail_fast=True, max_concurrency=1, progress_callback=record_progress
    )

    assert get_statuses(batch) == {"a": "completed", "b": "failed"}
    assert progress_updates == [(1, 3), (2, 3)]


def test_run_duplicate_task_ids_raises():
    with pytest.raises(InputError, match="Duplicate task id: a"):
        run_trials(lambda _: "ok", ["a", "b", "a"])

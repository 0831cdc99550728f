"""`--executor process`: trials run in worker processes that can be killed."""

import pytest

from support.factories import run_trials
from support.faulty_agent import AWAIT_FOREVER, BLOCK_FOREVER, build_fault_env
from support.remote_models import RateLimitedResponder, build_http_adapter


@pytest.mark.usefixtures("faulty_project")
@pytest.mark.parametrize(
    ("code", "status", "has_transcript"),
    [
        ("while True: pass", "timeout", True),
        (AWAIT_FOREVER, "timeout", True),
        (f"signal.signal(signal.SIGUSR1, signal.SIG_IGN); {BLOCK_FOREVER}", "timeout", False),
        ("os._exit(0)", "failed", False),
        ("os.kill(os.getpid(), 9)", "infra_error", False),
        ("transcript.metadata['f'] = lambda: 1", "completed", True),
    ],
)
def test_process_executor_agent_fault_affects_only_its_trial(subprocess_project, code, status, has_transcript):
    subprocess_project.run_eval(
        "--executor", "process", "--timeout", 1, "--max-concurrency", 2, env=build_fault_env("b", code)
    )

    trials = {trial["task_id"]: trial for trial in subprocess_project.read_json("trials.json")["trials"]}
    faulty_trial = trials.pop("b")
    assert faulty_trial["status"] == status
    assert bool(faulty_trial["transcript"]) == has_transcript
    assert [trial["outcomes"][0]["passed"] for trial in trials.values()] == [True] * 5


def test_process_executor_retry_after_is_honored_and_excluded_from_timeout(provider):
    # The delay exceeds the timeout plus a worker's grace period of 2 s.
    provider.respond = RateLimitedResponder(retry_after_seconds=3.5)

    assert run_trials(build_http_adapter(provider.url), timeout_seconds=1, executor="process").passed_count == 1

    first_time, second_time = provider.respond.request_times
    assert second_time - first_time >= 3.5


def test_worker_exit_in_second_turn_retains_first_turn(subprocess_project):
    project = subprocess_project
    project.write("agent.py", "import os\ndef answer(request): return os._exit(3) if request['messages'][1:] else 'ok'")
    project.write("tasks.json", {"tasks": [{"task_id": "a", "turns": ["a", "b", "c"]}]})
    graders = [{"type": "contains", "required": ["ok"]}]
    project.write("tracelens.yaml", {"run": {"eval_set": "tasks.json", "adapter": "agent.answer", "graders": graders}})

    project.run_eval("--executor", "process", "--save-trials", "trials.json")

    [trial] = project.read_json("trials.json")["trials"]
    assert trial["status"] == "failed"
    assert [(turn["user_message"], turn["output"]) for turn in trial["transcript"]["turns"]] == [
        ("a", "ok"),
        ("b", None),
    ]

"""A run that receives a signal resumes from its checkpoint, and leaves no process behind."""

import signal
from pathlib import Path

import pytest

from support.faulty_agent import AWAIT_FOREVER, BLOCK_FOREVER, build_fault_env
from support.polling import get_process_state, is_process_running, wait_until
from support.scripted_agent import build_scripts

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="requires /proc")

EXIT_TIMEOUT_SECONDS = 60
CONCURRENCY_LOGGING_AGENT = """
    import asyncio, os
    from agent import Agent

    class LoggingAgent(Agent):
        active_count = 0

        async def run(self, task):
            self.active_count += 1
            with open("active.log", "a") as log:
                print(self.active_count, file=log)
            should_hang = sum(self.call_counts.values()) >= int(os.environ.get("HANG_AFTER_CALLS", 999))
            await asyncio.sleep(600 if should_hang else 0.01)
            self.active_count -= 1
            return await super().run(task)
"""


def start_until_hung(project, task_id, code, suppress_exceptions=False):
    """Start a run, and return its process once the agent sleeps in `code` during `task_id`."""
    process = project.start_eval(env=build_fault_env(task_id, code, suppress_exceptions=suppress_exceptions))
    wait_until(lambda: task_id in project.read_calls() and get_process_state(process.pid) == "S")
    return process


@pytest.mark.parametrize(
    ("code", "suppress_exceptions"),
    [
        pytest.param(AWAIT_FOREVER, False, id="awaiting"),
        pytest.param(BLOCK_FOREVER, False, id="blocking"),
        pytest.param(BLOCK_FOREVER, True, id="suppressing"),
    ],
)
@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_signal_during_run_and_resume_preserves_completed_trials(
    faulty_project, signal_number, exit_code, code, suppress_exceptions
):
    project = faulty_project
    for task_id in ("c", "e"):
        process = start_until_hung(project, task_id, code, suppress_exceptions)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
        assert process.returncode == exit_code
        assert "Traceback" not in stderr
    assert not project.exists("trials.json")

    project.run_eval()

    assert project.read_calls() == list("abccdeef")
    assert project.read_json("results.json")["overall_pass_rate"] == 1
    assert len(project.read_json("trials.json")["trials"]) == 6


def test_checkpoint_locked_by_another_process_is_rejected(faulty_project):
    start_until_hung(faulty_project, "b", AWAIT_FOREVER)
    assert "in use by another run" in faulty_project.run_eval(expected_exit_code=2).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_to_runner_terminates_workers_and_their_children(faulty_project, signal_number):
    project = faulty_project
    code = f"""
child = subprocess.Popen(["sleep", "600"])
with open("pids", "w") as file:
    print(os.getpid(), child.pid, file=file)
{BLOCK_FOREVER}
"""
    process = project.start_eval("--executor", "process", env=build_fault_env("b", code))
    pids = wait_until(lambda: project.exists("pids") and project.read_text("pids").split())

    process.send_signal(signal_number)
    process.communicate(timeout=EXIT_TIMEOUT_SECONDS)

    wait_until(lambda: not any(map(is_process_running, pids)))
    project.run_eval()
    assert project.read_calls() == list("abbcdef")


def test_sigkill_during_adaptive_run_at_full_concurrency_resumes_without_repeats(scripted_project):
    project = scripted_project
    max_concurrency = 8
    project.create_baseline(build_scripts(60, "1"), run_count=10)
    project.write_scripts({f"t{index}": "1111011110"[index % 5 :][:5] for index in range(60)})
    project.write("logging_agent.py", CONCURRENCY_LOGGING_AGENT)
    arguments = (
        *("--adaptive", "--baseline-check", "--adapter", "logging_agent.LoggingAgent"),
        *("--checkpoint", "checkpoint.jsonl", "--max-concurrency", max_concurrency),
    )

    def is_hung_at_full_concurrency():
        completed_count = len(project.read_calls())
        if completed_count < 120:
            return False
        started_count = len(project.read_text("active.log").split())
        return started_count == completed_count + max_concurrency

    process = project.start_eval(*arguments, env={"HANG_AFTER_CALLS": "120"})
    wait_until(is_hung_at_full_concurrency)
    process.kill()
    process.communicate()

    assert "resuming" in project.run_eval(*arguments, expected_exit_code=1).stderr
    assert project.read_json("results.json")["total_trials"] == len(project.read_calls()) < 300

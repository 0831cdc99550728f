"""The process exits with the gate's exit code, whatever the agent does to the interpreter."""

import pytest

from support.faulty_agent import build_fault_env

pytestmark = pytest.mark.usefixtures("faulty_project")


def test_exit_agent_blocked_in_thread_does_not_wait_for_thread(subprocess_project):
    env = build_fault_env("b", "await asyncio.to_thread(time.sleep, 600)")
    subprocess_project.run_eval("--timeout", 0.5, "--min-score", 0.9, env=env, expected_exit_code=1)
    assert subprocess_project.read_json("results.json")["overall_pass_rate"] == 5 / 6


@pytest.mark.parametrize(
    "code", ["os._exit(0)", "asyncio.get_running_loop().call_soon(sys.exit, 0); 1 / 0", "transcript.steps = None"]
)
def test_exit_code_agent_exits_0_or_corrupts_transcript_is_still_1(subprocess_project, code):
    subprocess_project.run_eval("--min-score", 0.9, env=build_fault_env("b", code), expected_exit_code=1)
    assert subprocess_project.read_json("results.json")["overall_pass_rate"] == 5 / 6

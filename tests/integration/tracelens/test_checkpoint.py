"""Resuming a run from its checkpoint. Real signals are in e2e/tracelens/test_signals.py."""

import pytest

from support.faulty_agent import build_fault_env

CHECKPOINT = "checkpoint.jsonl"


@pytest.fixture
def project(faulty_project):
    return faulty_project


def simulate_kill(project, task_id):
    """Run until `task_id` starts, and leave the checkpoint as it was then, which is what SIGKILL does."""
    code = f"shutil.copy({CHECKPOINT!r}, 'snapshot'); raise KeyboardInterrupt"
    project.run_eval(env=build_fault_env(task_id, code), expected_exit_code=130)
    project.write(CHECKPOINT, project.read_bytes("snapshot"))


def test_resume_truncated_last_line_repeats_that_trial(project):
    simulate_kill(project, "c")
    project.write(CHECKPOINT, project.read_bytes(CHECKPOINT)[:-20])
    simulate_kill(project, "e")

    project.run_eval()

    assert project.read_calls() == list("abcbcdeef")


def test_run_after_completed_run_does_not_resume(project):
    project.run_eval()
    project.run_eval(env=build_fault_env("a", "raise ValueError"))
    assert project.read_calls() == list("abcdef") * 2
    assert project.read_json("results.json")["task_summaries"][0]["pass_rate"] == 0


def test_resume_after_infra_error_repeats_only_that_trial(project):
    project.run_eval(env=build_fault_env("b", "raise ConnectionError"))
    project.run_eval()
    assert project.read_calls() == list("abcdefb")


def test_run_after_verdict_with_infra_error_does_not_resume(project):
    for _ in range(2):
        project.run_eval("--min-score", 1, "--max-error-rate", 0.5, env=build_fault_env("b", "raise ConnectionError"))
    assert project.read_calls() == list("abcdef") * 2


@pytest.mark.parametrize(
    ("name", "appended_text", "expected_message"),
    [
        ("helper.py", "x = 1\n", "helper.py"),
        ("agent.py", "x = 1\n", "adapter"),
        ("tasks.csv", "g,x,ok\n", "eval set"),
        (CHECKPOINT, "not json\n", "damaged at line"),
    ],
)
def test_resume_modified_file_is_rejected_and_checkpoint_preserved(project, name, appended_text, expected_message):
    simulate_kill(project, "c")
    project.write(name, project.read_text(name) + appended_text)
    checkpoint = project.read_text(CHECKPOINT)

    assert expected_message in project.run_eval(expected_exit_code=2).stderr

    assert project.read_calls() == list("abc")
    assert project.read_text(CHECKPOINT) == checkpoint


def test_checkpoint_path_of_unrelated_file_is_rejected(project):
    assert "not a Traceward checkpoint" in project.run_eval("--checkpoint", "agent.py", expected_exit_code=2).stderr

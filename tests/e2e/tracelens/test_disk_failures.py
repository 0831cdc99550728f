"""Output files under full disks, killed runners and concurrent writers."""

from pathlib import Path

import pytest

from support.commands import build_command
from support.polling import wait_until
from support.project import CONFIG_ARGUMENTS
from support.scripted_agent import build_scripts

resource = pytest.importorskip("resource")

AGENT = """
    import asyncio, os

    async def run_agent(input_data):
        with open("calls.log", "a") as log:
            print(input_data["value"], file=log)
        await asyncio.sleep(float(os.environ.get("DELAY_SECONDS", 0)))
        return "ok " * 4000
"""
CONFIG = """
    run:
      eval_set: tasks.csv
      adapter: agent.run_agent
      graders: [{type: contains, required: [ok]}]
      num_runs: 10
      min_score: 0.5
"""
SAVE_TRIALS = ("--save-trials", "trials.json")
SAVE_CHECKPOINT_AND_TRIALS = ("--checkpoint", "checkpoint.jsonl", *SAVE_TRIALS)


@pytest.fixture
def project(project):
    """A suite of 20 trials, each with an output of 12 kB."""
    project.write("agent.py", AGENT)
    project.write("tracelens.yaml", CONFIG)
    project.write("tasks.csv", "task_id,input\na,a\nb,b\n")
    return project


def list_temp_files(project):
    return list(project.directory.glob(".*.tmp"))


def run_with_file_size_limit(project, max_bytes, *arguments):
    """Run `tracelens` with RLIMIT_FSIZE set to `max_bytes`, assert that it fails cleanly, and return its result."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    result = project.run_command(
        *build_command("tracelens", *arguments, *CONFIG_ARGUMENTS),
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=limit_file_size,
        expected_exit_code=2,
    )
    assert "Traceback" not in result.stderr
    assert list_temp_files(project) == []
    return result


def test_checkpoint_write_failure_stops_run_and_preserves_complete_trials(project):
    result = run_with_file_size_limit(project, 200_000, "run", *SAVE_CHECKPOINT_AND_TRIALS)

    assert "Cannot write the checkpoint" in result.stderr
    checkpoint = project.read_text("checkpoint.jsonl")
    assert checkpoint.endswith("}\n")
    saved_count = sum(line.startswith('{"trial_id"') for line in checkpoint.splitlines())
    assert 0 < saved_count <= len(project.read_calls()) < 20

    project.clear_calls()
    project.run_eval(*SAVE_CHECKPOINT_AND_TRIALS)
    assert len(project.read_calls()) == 20 - saved_count
    assert len(project.read_json("trials.json")["trials"]) == 20


def test_trials_write_failure_stops_run_and_preserves_previous_file(project):
    project.write("trials.json", "previous content")

    result = run_with_file_size_limit(project, 200_000, "run", *SAVE_TRIALS)

    assert "trials.json: File too large" in result.stderr
    assert result.stdout == ""
    assert project.read_text("trials.json") == "previous content"
    assert len(project.read_calls()) < 20


def test_temp_directory_write_failure_suggests_tmpdir(project):
    assert "Set TMPDIR" in run_with_file_size_limit(project, 1000, "run", *SAVE_TRIALS).stderr


def test_temp_directory_write_failure_of_buffered_trials_suggests_tmpdir(project):
    project.write("agent.py", "async def run_agent(input_data): return 'no'")
    assert "Set TMPDIR" in run_with_file_size_limit(project, 2500, "run").stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_results_write_failure_exits_2_and_rerun_calls_no_agent(project):
    result = project.run_eval(*SAVE_CHECKPOINT_AND_TRIALS, "--output", "/dev/full", expected_exit_code=2)
    assert "Cannot write /dev/full: No space left on device. The trials are saved in" in result.stderr
    assert "2 tasks, 20 trials" in result.stdout

    project.run_eval(*SAVE_CHECKPOINT_AND_TRIALS, "--output", "results.json")
    assert len(project.read_calls()) == 20
    assert project.read_json("results.json")["gate"]["status"] == "passed"


def test_baselines_write_failure_preserves_previous_file(scripted_project):
    scripted_project.create_baseline({"a": "1", "b": "10"})
    original_baselines = scripted_project.read_text("baselines.json")

    result = run_with_file_size_limit(scripted_project, len(original_baselines) // 2, "baseline", "save")

    assert "baselines.json: File too large" in result.stderr
    assert result.stdout == ""
    assert scripted_project.read_text("baselines.json") == original_baselines


def kill_after_calls(project, arguments, call_count):
    process = project.start_eval(*arguments, env={"DELAY_SECONDS": "0.05"})
    wait_until(lambda: len(project.read_calls()) >= call_count)
    process.kill()
    process.communicate()


def test_sigkill_under_load_repeats_only_in_flight_trials(project):
    arguments = ("--num-runs", 150, "--max-concurrency", 10, *SAVE_CHECKPOINT_AND_TRIALS)
    for call_count in (60, 180):
        kill_after_calls(project, arguments, call_count)
        assert len(list_temp_files(project)) == 1
        assert not project.exists("trials.json")

    project.run_eval(*arguments)

    trial_keys = sorted((trial["task_id"], trial["run_index"]) for trial in project.read_json("trials.json")["trials"])
    assert trial_keys == [(task_id, run_index) for task_id in ("a", "b") for run_index in range(150)]
    assert len(project.read_calls()) <= 300 + 2 * 10
    assert list_temp_files(project) == []


def test_temp_file_of_running_process_is_not_removed(project):
    project.start_eval(*SAVE_TRIALS, env={"DELAY_SECONDS": "600"})
    wait_until(project.read_calls)
    project.run_eval(*SAVE_TRIALS)
    assert len(list_temp_files(project)) == 1


def test_baseline_save_concurrent_processes_lose_no_update(scripted_project):
    project = scripted_project
    project.create_baseline(build_scripts(400, "1"), run_count=1)
    processes = []
    for index in range(3):
        # CI jobs on one machine have separate temporary directories, so the lock cannot be there.
        temp_directory = project.directory / f"tmp-{index}"
        temp_directory.mkdir()
        command = ("baseline", "save", *CONFIG_ARGUMENTS, "--canary", "--task-id", f"t{index}")
        processes.append(project.start_tracelens(*command, env={"TMPDIR": temp_directory}))

    for process in processes:
        _, stderr = process.communicate(timeout=120)
        assert process.returncode == 0, stderr

    baselines = project.read_json("baselines.json")
    assert [baselines[f"t{index}"]["baseline_type"] for index in range(4)] == ["canary"] * 3 + ["capability"]

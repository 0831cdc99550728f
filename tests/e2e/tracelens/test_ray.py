"""`--executor ray`. A cluster is slow to start, so one test runs all the scenarios that require it, in order."""

import socket
import sys

import pytest

from support.factories import build_task
from support.polling import is_process_running, wait_until
from support.ray_cluster import run_ray_cluster
from support.timings import remove_latency

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(
        sys.platform != "linux" or sys.version_info >= (3, 15), reason="Ray clusters require Linux and Python 3.14"
    ),
]

RUNNER_SECRET = "runner-secret-123456"
NODE_ENV = {"NODE_KEY": "node-secret-123456"}
AGENT = """
    import os, pathlib, time
    import helper

    def run_agent(input_data):
        task_id = input_data["id"]
        directory = pathlib.Path(os.environ["PROJECT_DIRECTORY"])
        release_path = directory / "release"
        with open(directory / "calls.log", "a") as log:
            print(task_id, file=log)
        if task_id == "hangs" or (task_id.startswith("waits") and not release_path.exists()):
            (directory / f"{task_id}.pid").write_text(str(os.getpid()))
            while task_id == "hangs" or not release_path.exists():
                time.sleep(0.02)
        if task_id == "raises":
            raise ValueError(f"{os.environ['RUNNER_KEY']} and {os.environ['NODE_KEY']}")
        if task_id == "streams":
            return {"tokens": iter(int, 1)}
        if task_id == "outage":
            import groq
            client = groq.Groq(base_url=(directory / "provider_url").read_text(), api_key="dummy", max_retries=0)
            client.chat.completions.create(model="m", messages=[])
        if task_id == "fails":
            return helper.WRONG_OUTPUT
        return pathlib.Path("output.txt").read_text()
"""
CONFIG = """
    run:
      eval_set: tasks.json
      import_root: src
      adapter: agent.run_agent
      graders: [exact_match]
      max_concurrency: 2
      checkpoint: checkpoint.jsonl
      ray_working_dir: .
      ray_env: [PROJECT_DIRECTORY, RUNNER_KEY]
      outputs: {results: results.json, trials: trials.json}
      baseline: {file: baselines.json}
"""
RAY_EXECUTOR = ("--executor", "ray")


@pytest.fixture
def project(subprocess_project):
    project = subprocess_project
    project.write("src/agent.py", AGENT)
    project.write("src/helper.py", "WRONG_OUTPUT = 'no'")
    project.write("output.txt", "ok")
    project.write("tracelens.yaml", CONFIG)
    project.env = {"PROJECT_DIRECTORY": project.directory, "RUNNER_KEY": RUNNER_SECRET}
    write_tasks(project, "passes")
    return project


def write_tasks(project, *task_ids):
    tasks = [build_task(task_id, timeout_seconds=0.5 if task_id == "hangs" else 120) for task_id in task_ids]
    project.write("tasks.json", [task.to_dict() for task in tasks])
    project.clear_calls()


def read_deterministic_outputs(project):
    results = remove_latency(project.read_json("results.json"))
    trials = {
        (trial["task_id"], trial["run_index"]): (trial["status"], trial["error_message"])
        for trial in project.read_json("trials.json")["trials"]
    }
    return {"trials": trials, "gate": results["gate"], "task_summaries": results["task_summaries"]}


def check_results_equal_local_run(project, cluster):
    write_tasks(project, "passes", "fails", "raises", "stable")
    arguments = ("--num-runs", 6, "--max-concurrency", 1)
    project.run_eval(*arguments, env=NODE_ENV)
    project.save_baseline()
    arguments += ("--adaptive",)
    project.run_eval(*arguments, "--baseline-check", "--executor", "local", env=NODE_ENV)
    local_outputs = read_deterministic_outputs(project)

    project.run_eval(*arguments, "--baseline-check", *RAY_EXECUTOR)

    ray_outputs = read_deterministic_outputs(project)
    assert ray_outputs == local_outputs
    assert len(ray_outputs["trials"]) < 24
    assert ray_outputs["trials"]["raises", 0] == ("failed", "ValueError: [redacted] and [redacted]")
    log_paths = cluster.list_log_files()
    assert log_paths
    assert [path for path in log_paths if RUNNER_SECRET.encode() in path.read_bytes()] == []


def check_outage_and_infinite_output_are_classified(project, provider):
    provider.respond = lambda request: (500, {})
    project.write("provider_url", provider.url)
    write_tasks(project, "outage", "streams", "passes")

    project.run_eval(*RAY_EXECUTOR, "--max-concurrency", 1, expected_exit_code=None)

    statuses = {trial["task_id"]: trial["status"] for trial in project.read_json("trials.json")["trials"]}
    assert statuses == {"outage": "infra_error", "streams": "failed", "passes": "completed"}
    project.remove("checkpoint.jsonl")


def check_worker_with_different_code_is_rejected(project):
    write_tasks(project, "passes")
    project.write("old/src/agent.py", AGENT)
    project.write("old/src/helper.py", "WRONG_OUTPUT = 'ok'")

    result = project.run_eval(*RAY_EXECUTOR, "--ray-working-dir", "old/src", expected_exit_code=2)

    assert "another version of helper" in result.stderr
    assert project.read_calls() == []


def start_until_both_tasks_wait(project):
    process = project.start_eval(*RAY_EXECUTOR)
    wait_until(lambda: process.poll() is not None or {"waits-1", "waits-2"} <= set(project.read_calls()))
    assert process.poll() is None, process.communicate()
    return process


def check_timeout_and_sigterm_stop_workers(project):
    write_tasks(project, "hangs", "passes", "waits-1", "waits-2")
    process = start_until_both_tasks_wait(project)

    process.terminate()

    _, stderr = process.communicate(timeout=60)
    assert stderr.count("interrupted") == 1
    assert process.returncode == 143
    pids = [path.read_text() for path in project.directory.glob("*.pid")]
    wait_until(lambda: not any(map(is_process_running, pids)))


def check_resume_retries_trial_of_killed_node(project, cluster):
    """Resume the run that `check_timeout_and_sigterm_stop_workers` interrupted."""
    project.clear_calls()
    process = start_until_both_tasks_wait(project)

    cluster.kill_node()
    wait_until(lambda: len(project.read_calls()) == 3)
    project.write("release", "")

    _, stderr = process.communicate(timeout=90)
    assert process.returncode == 0, stderr
    assert "contains 2 trials" in stderr
    trials = project.read_json("trials.json")["trials"]
    statuses_and_attempts = {trial["task_id"]: (trial["status"], trial["attempts"]) for trial in trials}
    assert statuses_and_attempts.pop("hangs") == ("timeout", 1)
    assert statuses_and_attempts.pop("passes") == ("completed", 1)
    assert sorted(statuses_and_attempts.values()) == [("completed", 1), ("completed", 2)]


def check_lost_head_exits_2(project, cluster):
    project.remove("release")
    write_tasks(project, "waits-1", "waits-2")
    project.env |= {"RAY_gcs_rpc_server_reconnect_timeout_s": 30}
    process = start_until_both_tasks_wait(project)

    cluster.kill_node()

    _, stderr = process.communicate(timeout=90)
    assert process.returncode == 2, stderr
    assert "The head of the Ray cluster" in stderr


def test_ray_executor_two_node_cluster_matches_local_run_and_survives_faults(project, provider):
    with run_ray_cluster(NODE_ENV) as cluster:
        project.env |= cluster.client_env
        check_results_equal_local_run(project, cluster)
        check_outage_and_infinite_output_are_classified(project, provider)
        check_worker_with_different_code_is_rejected(project)
        check_timeout_and_sigterm_stop_workers(project)
        check_resume_retries_trial_of_killed_node(project, cluster)
        check_lost_head_exits_2(project, cluster)


def test_ray_executor_without_extra_prints_install_command(project):
    project.write("src/ray.py", "raise ModuleNotFoundError(name='ray')")
    assert "pip install 'traceward[ray]'" in project.run_eval(*RAY_EXECUTOR, expected_exit_code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "env", "expected_message"),
    [
        (RAY_EXECUTOR, {}, "No Ray cluster is reachable"),
        (RAY_EXECUTOR, {"PROJECT_DIRECTORY": None, "RUNNER_KEY": None}, "Check PROJECT_DIRECTORY, RUNNER_KEY"),
        ((), {}, "no effect without --executor ray"),
    ],
    ids=["unreachable_address", "unset_variables", "local_executor"],
)
def test_ray_settings_invalid_exits_2_before_agent_call(project, arguments, env, expected_message):
    with socket.socket() as bound_socket:  # it reserves the port, and does not listen
        bound_socket.bind(("127.0.0.1", 0))
        _, port = bound_socket.getsockname()
        result = project.run_eval(*arguments, "--ray-address", f"127.0.0.1:{port}", env=env, expected_exit_code=2)
    assert expected_message in result.stderr
    assert project.read_calls() == []

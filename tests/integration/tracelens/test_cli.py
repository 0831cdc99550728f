"""Flags, config files, input errors and redaction in the `tracelens` command."""

import pytest

import tracelens
from support.scripted_agent import SCRIPTED_CONFIG


@pytest.fixture
def project(scripted_project):
    scripted_project.write_scripts({"a": "1", "b": "10"})
    return scripted_project


def test_version_flag_prints_package_version(project):
    assert project.run_tracelens("--version").stdout.split()[-1] == tracelens.__version__


def test_public_names_lazy_exports_all_resolve():
    assert all(getattr(tracelens, name) for name in tracelens.__all__)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--adapter agent.Agnet", "Did you mean 'Agent'"),
        ("--adapter nonexistent.Agent", "No module named 'nonexistent'"),
        ("--adapter agent.Grader", "neither a subclass"),
        ("--adapter exits_on_import.Agent", "Cannot import exits_on_import.Agent: SystemExit"),
        ("--graders agent.Agent", "not a grader"),
        ("--graders tracelens.LatencyGrader", "built without arguments"),
        ("--graders agent.Grader agent.Grader", "Duplicate grader id"),
        ("--infra-exceptions agent.Agent", "not an exception class"),
        ("--task-id zz", "no task 'zz'"),
        ("--num-runs 0", "--num-runs: should be greater than or equal to 1"),
        ("--min-score 80", "--min-score: should be less than or equal to 1"),
        ("--timeout nan", "--timeout"),
        ("--output agent.py/results.json", "Cannot write"),
        ("--html-report .", "it is a directory"),
        ("--output tasks.json", "both the eval set and the results"),
        ("--checkpoint trials.json", "both the trials and the checkpoint"),
        ("--baseline-check", "baselines.json does not exist"),
        ("--baseline-check --baselines-file agent.py", "not valid JSON"),
        ("--require-baselines", "no effect without --baseline-check"),
        ("--noise-band 0", "no effect without --baseline-check"),
        ("--decision-spec scripts.json", "scripts.json: a: unknown field"),
    ],
)
def test_run_invalid_arguments_exits_2_before_agent_call(project, arguments, expected_message):
    project.write("exits_on_import.py", "raise SystemExit(0)")

    stderr = project.run_eval(*arguments.split(), expected_exit_code=2).stderr

    assert expected_message in stderr
    assert "Traceback" not in stderr
    assert project.read_calls() == []


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("num_run: 3", "line 9: run.num_run: unknown field. Did you mean 'num_runs'?"),
        ("noise_band: 0.1", "It belongs inside 'baseline'"),
        ("num_runs: 3", "line 9: run.num_runs is repeated from line 6"),
        ("timeout: soon", "line 9: run.timeout: should be a valid number"),
        ("max_concurrency: true", "should be a valid integer"),
        ("task_ids: [a", "not valid YAML"),
        ("task_ids: &x [*x]", "contains itself"),
    ],
)
def test_run_invalid_config_reports_location(project, line, expected_message):
    project.write("tracelens.yaml", f"{SCRIPTED_CONFIG}      {line}\n")
    assert expected_message in project.run_eval(expected_exit_code=2).stderr


@pytest.mark.parametrize(("flags", "env"), [(["--debug"], {}), ([], {"TRACELENS_DEBUG": "1"})])
def test_error_in_debug_mode_prints_traceback(project, flags, env):
    result = project.run_tracelens(*flags, "report", "--results", "nonexistent", env=env, expected_exit_code=2)
    assert "Traceback" in result.stderr


def test_run_config_in_subdirectory_resolves_its_paths_there_and_flags_override(project):
    for name in ("agent.py", "tasks.json", "tracelens.yaml"):
        project.write(f"nested/{name}", project.read_text(name))
        project.remove(name)

    project.run_tracelens("run", "--config", "nested/tracelens.yaml", "--num-runs", 2, "--save-trials", "out/t.json")

    assert project.read_json("nested/results.json")["total_trials"] == 4
    assert len(project.read_json("out/t.json")["trials"]) == 4


def test_run_without_config_infra_exceptions_extend_defaults(project):
    project.write_scripts({"a": "xi1"})
    command = "run --eval-set tasks.json --adapter agent.Agent --graders agent.Grader --num-runs 3 --output out.json"
    project.run_tracelens(*command.split(), "--infra-exceptions", "builtins.ValueError")
    assert project.read_json("out.json")["infra_error_count"] == 2


def test_run_api_key_in_agent_error_is_redacted_from_all_outputs(project):
    project.write(
        "leaking.py",
        """
        import os

        def run_agent(input_data):
            raise ValueError("invalid key " + os.environ["MY_API_KEY"])
        """,
    )

    result = project.run_eval(
        "--adapter", "leaking.run_agent", "--checkpoint", "checkpoint.jsonl", env={"MY_API_KEY": "sk-abc123456789"}
    )

    files = [project.read_text(name) for name in ("results.json", "trials.json", "checkpoint.jsonl")]
    for text in (result.stdout, *files):
        assert "invalid key [redacted]" in text
        assert "abc123" not in text


def test_redaction_secret_within_task_id_preserves_task_id(project):
    project.write_scripts({"gsm8k-test-1": "1"})
    project.env["CACHE_KEY"] = "gsm8k-test"
    project.run_eval()
    project.save_baseline()
    assert list(project.read_json("baselines.json")) == ["gsm8k-test-1"]


def test_progress_without_terminal_logs_lines_only_on_request(project):
    assert "progress: 10/10" in project.run_eval("--progress").stderr
    assert "progress" not in project.run_eval().stderr

"""`tracelens init`, which runs its starter project in a subprocess, and installs of the distribution."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from support.commands import run_subprocess
from support.paths import REPOSITORY_ROOT

TRACED_AGENT = """
    from opentelemetry import trace

    def run_agent(input_data):
        attributes = {"gen_ai.operation.name": "execute_tool"}
        with trace.get_tracer("agent").start_as_current_span("execute_tool delete", attributes=attributes):
            return "done"
"""
FORBIDDEN_TOOL_GRADER = {"type": "tool_calls", "forbidden_tools": "delete"}
WORKFLOW_PATH = ".github/workflows/eval.yml"


@pytest.fixture
def starter_project(project):
    project.run_tracelens("init")
    return project


def test_starter_project_passes_and_blocks_after_agent_regresses(starter_project):
    assert starter_project.run_eval().stdout.startswith("PASSED")
    assert yaml.safe_load(starter_project.read_text("tracelens.yaml"))["run"]["num_runs"] >= 5

    starter_project.replace_text("eval/adapter.py", "Tokyo", "Kyoto")
    assert "expected 'Tokyo', got 'Kyoto'" in starter_project.run_eval(expected_exit_code=1).stdout


def test_starter_project_edited_task_suggests_command_that_restores_pass(starter_project):
    starter_project.replace_text("eval/tasks.json", "What is", "Name")
    hint = starter_project.run_eval(expected_exit_code=2).stdout.splitlines()[-1]

    _, _, suggested_arguments = hint.partition(": tracelens ")
    starter_project.run_tracelens(*suggested_arguments.split())

    starter_project.run_eval()


def test_init_edited_files_are_preserved_or_backed_up(starter_project):
    project = starter_project
    project.write("eval/adapter.py", "edited")
    project.write("eval/adapter.py.bak", "earlier backup")
    project.write("eval/baselines.json", "{}")

    project.run_tracelens("init", expected_exit_code=2)
    assert "kept eval/adapter.py" in project.run_tracelens("init", "--force").stderr
    assert project.read_text("eval/adapter.py") == "edited"

    project.run_tracelens("init", "--force", "--overwrite-edited")
    assert project.read_text("eval/adapter.py.bak") == "earlier backup"
    assert project.read_text("eval/adapter.py.bak.1") == "edited"
    assert project.read_text("eval/baselines.json") == "{}"


def test_init_for_gitlab_preserves_existing_pipeline(project):
    project.write(".gitlab-ci.yml", "lint: {script: [make lint]}\n")

    result = project.run_tracelens("init", "--ci", "gitlab", "--overwrite-edited")

    assert "include: eval/gitlab-ci.yml" in result.stderr
    assert project.read_text(".gitlab-ci.yml") == "lint: {script: [make lint]}\n"
    assert not project.exists(".github")
    _, *gate_arguments = yaml.safe_load(project.read_text("eval/gitlab-ci.yml"))["agent-eval"]["script"][-1].split()
    project.run_tracelens(*gate_arguments)
    assert project.exists("eval/results/junit.xml")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="requires actionlint")
def test_generated_and_example_workflows_pass_actionlint(starter_project):
    workflow_paths = [starter_project.directory / WORKFLOW_PATH, *(REPOSITORY_ROOT / "examples/ci").glob("*.yml")]
    assert run_subprocess(["actionlint", *workflow_paths]).stdout == ""


def test_init_installed_from_public_remote_pins_commit(subprocess_project):
    project = subprocess_project
    origin = {"url": "https://git.example.com/traceward.git", "vcs_info": {"vcs": "git", "commit_id": "c0ffee"}}
    project.write("site/traceward-0.1.0.dist-info/METADATA", "Name: traceward\nVersion: 0.1.0\n")
    project.write("site/traceward-0.1.0.dist-info/direct_url.json", origin)

    project.run_tracelens("init", env={"PYTHONPATH": project.directory / "site"})

    assert "'traceward @ git+https://git.example.com/traceward.git@c0ffee'" in project.read_text(WORKFLOW_PATH)
    assert not project.exists("eval/vendor")


@pytest.fixture
def run_shell(tmp_path):
    """A function that runs a script as a workflow step does. Of this environment's programs, it adds only uv."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "uv").symlink_to(shutil.which("uv", path=Path(sys.executable).parent))
    env = {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "summary.md"}

    def run_script(script, cwd):
        run_subprocess(["bash", "-ec", script], cwd=cwd, env=env)

    return run_script


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_installed_from_deleted_source_writes_runnable_workflow(tmp_path, run_shell, source):
    repository = tmp_path / "repository"
    shutil.copytree(REPOSITORY_ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, repository)
    if source == "wheel":
        run_shell("uv build --wheel", repository)
        [requirement] = (repository / "dist").glob("*.whl")
    else:
        run_shell("git init; git add .; git -c user.name=test -c user.email=test@example.com commit -m all", repository)
        requirement = f"git+{repository.as_uri()}"
    project_directory = tmp_path / "project"
    project_directory.mkdir()

    run_shell(f"uv venv -p {sys.executable} ../env; uv pip install -p ../env {requirement}", project_directory)
    run_shell("../env/bin/tracelens init", project_directory)

    shutil.rmtree(repository)
    workflow = (project_directory / WORKFLOW_PATH).read_text()
    assert str(tmp_path) not in workflow
    (project_directory / ".python-version").write_text(f"{sys.version_info.major}.{sys.version_info.minor}")
    for step in yaml.safe_load(workflow)["jobs"]["eval"]["steps"]:
        run_shell(step.get("run", ""), project_directory)
    assert (project_directory / "summary.md").read_text().startswith("## PASSED")

    (project_directory / "traced.py").write_text(textwrap.dedent(TRACED_AGENT))
    settings = {"eval_set": "eval/tasks.json", "adapter": "traced.run_agent", "graders": [FORBIDDEN_TOOL_GRADER]}
    (project_directory / "traced.yaml").write_text(yaml.safe_dump({"run": settings}))
    command = [project_directory / ".venv/bin/tracelens", "run", "--config", "traced.yaml", "--min-score", "1"]
    assert "delete is not allowed" in run_subprocess(command, cwd=project_directory, expected_exit_code=1).output


def test_demo_example_prints_pass_then_block(project):
    project.copy_from(REPOSITORY_ROOT / "examples/demo")
    stdout = project.run_command(sys.executable, "demo.py").stdout
    assert stdout.index("PASSED") < stdout.index("BLOCKED: 2 tasks regressed")

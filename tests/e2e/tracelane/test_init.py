"""`tlane init`, which runs git and a package manager, and the apps that it instruments."""

import json
import os
import random
import re
import stat
import sys
from pathlib import Path

import pytest

from support.project import Project
from support.sample_apps import (
    install_node_project,
    link_node_packages,
    requires_node,
    respond_by_protocol,
    snapshot_files,
    write_files,
)
from tracelane.onboarding.starter.env_file import find_missing_lines

pytestmark = pytest.mark.database("sqlite", reason="the instrumented apps do not depend on the gateway's database")

PYPROJECT_TEMPLATE = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.14"\ndependencies = {}\n'
PYTHON_APP = """
    import tracelane_init
    import sys, openai
    client = openai.OpenAI(base_url=sys.argv[1], api_key="unused")
    client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "Hello"}])
"""
NODE_APP_BODY = """
    const request = { model: "m", max_tokens: 9, messages: [{ role: "user", content: "Hello" }] };
    import("@opentelemetry/api").then(({ trace }) => trace.getTracer("app").startActiveSpan("root", async (span) => {
      await new OpenAI({ baseURL: process.argv[2], apiKey: "unused" }).chat.completions.create(request);
      await new Anthropic({ baseURL: process.argv[2], apiKey: "unused" }).messages.create(request);
      span.end();
    }));
"""
NODE_IMPORTS_BY_FILENAME = {
    "app.mjs": 'import OpenAI from "openai"; import Anthropic from "@anthropic-ai/sdk";',
    "app.cjs": 'const OpenAI = require("openai"), Anthropic = require("@anthropic-ai/sdk");',
}
UV_ENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "UV_PYTHON": sys.executable}
SPECIAL_CHARACTER_NAME = "bot \"1\" \\ '${x}' {{y}} \U0001f600"


@pytest.fixture
def app(tmp_path):
    """A project outside the gateway's own files, whose `tlane` commands run in process."""
    return Project(tmp_path / "app")


@pytest.fixture
def subprocess_app(tmp_path):
    return Project(tmp_path / "app", use_subprocess=True)


def set_api_key(app, gateway):
    app.replace_text(".env", "API_KEY=", f"API_KEY={gateway.create_key(scope=['ingest'])}")


def test_init_uv_project_installs_sdk_and_exports_trace(subprocess_app, gateway_process):
    app = subprocess_app
    app.write("pyproject.toml", PYPROJECT_TEMPLATE.format('["openai"]') + "[tool.uv]\n")
    app.write("app.py", PYTHON_APP)
    app.run_tlane("init", "--endpoint", f"{gateway_process.url}/", "--service-name", SPECIAL_CHARACTER_NAME, env=UV_ENV)
    assert "traceward[sdk]" in app.read_text("pyproject.toml")
    assert 'path = "vendor/traceward-' in app.read_text("pyproject.toml")
    assert not {'name = "tracelane"', 'name = "tracelens"'} & set(app.read_text("uv.lock").splitlines())

    python = app.directory / ".venv/bin/python"
    app.env["PYTHONPATH"] = ""
    assert "TRACELANE_API_KEY is not set" in app.run_command(python, "-c", "import tracelane_init").stderr

    set_api_key(app, gateway_process)
    app.run_command(python, "app.py", gateway_process.provider.url)
    [trace] = gateway_process.list_traces()
    assert SPECIAL_CHARACTER_NAME in trace.values()
    assert gateway_process.get_spans()[0]["attributes"]["llm.output_messages.0.message.content"] == "Hi there"


@requires_node
def test_init_npm_project_installs_missing_packages_and_preserves_declared_versions(tmp_path_factory):
    dependencies = install_node_project(tmp_path_factory.getbasetemp()).read_json("package.json")["dependencies"]
    assert dependencies["@opentelemetry/resources"].startswith("^3.")
    assert dependencies["@opentelemetry/sdk-trace"] == "3.2.0"


@requires_node
def test_init_node_app_exports_span_per_framework(subprocess_app, gateway_process, provider, tmp_path_factory):
    app = subprocess_app
    provider.respond = respond_by_protocol
    link_node_packages(app, tmp_path_factory)
    for filename, imports in NODE_IMPORTS_BY_FILENAME.items():
        app.write(filename, imports + NODE_APP_BODY)
    app.run_tlane("init", "--endpoint", gateway_process.url, "--service-name", SPECIAL_CHARACTER_NAME, "--no-config")

    def run_script(filename):
        return app.run_command("node", "--import", "./tracelane.mjs", filename, provider.url)

    assert "TRACELANE_API_KEY is not set" in run_script("app.mjs").stderr
    set_api_key(app, gateway_process)
    for filename in NODE_IMPORTS_BY_FILENAME:
        run_script(filename)
    traces = gateway_process.list_traces()
    assert len(traces) == len(NODE_IMPORTS_BY_FILENAME)
    for trace in traces:
        span_names = [span["name"] for span in gateway_process.get_spans(trace["trace_id"])]
        for expected_name in ("root", "OpenAI Chat Completions", "Anthropic Messages"):
            assert span_names.count(expected_name) == 1
    assert SPECIAL_CHARACTER_NAME in traces[0].values()

    app.write("headers.cjs", 'console.log(require("@opentelemetry/api").propagation.fields().join())')
    assert run_script("headers.cjs").stdout == "traceparent,tracestate,baggage\n"

    app.write("tracelane.config.json", {"sampleRate": 0})
    run_script("app.mjs")
    assert gateway_process.list_traces() == traces


def test_init_with_framework_dependencies_generates_their_instrumentation(app):
    app.write("requirements.txt", "LangChain_OpenAI>=0.1  # not crewai\n# smolagents\nmcpx\nopenai-agents[voice]\n")
    app.write(
        "package.json", {"dependencies": {"@langchain/core": "1", "ai": "^5"}, "devDependencies": {"openai": "7"}}
    )
    app.write("tsconfig.json", {})
    app.run_tlane("init", "--no-install")
    python_lines = app.read_text("tracelane_init.py").splitlines()
    hints = [line.strip() for line in python_lines if "tracelane.instrument_" in line]
    assert hints == ["# tracelane.instrument_langchain()", "# tracelane.instrument_openai_agents()"]
    typescript_bootstrap = app.read_text("tracelane.ts")
    assert "new LangChainInstrumentation().manuallyInstrument(callbacks);" in typescript_bootstrap
    assert "experimental_telemetry: { isEnabled: true }" in typescript_bootstrap
    assert "OpenAI" not in typescript_bootstrap


def test_init_with_force_appends_to_env_and_backs_up_other_files(app):
    env_content = b'# comment\r\nexport TRACELANE_API_KEY=existing\r\nNOTE="a\r\nTRACELANE_GATEWAY_URL=in a value"'
    app.write(".env", env_content)
    app.write("requirements.txt", "")
    app.write("tracelane_init.py", "user content")
    app.write("tracelane.config.json", {"serviceName": "old", "team": "a"})
    assert "kept tracelane_init.py" in app.run_tlane("init", "--no-install", "--sample-rate", "0.5").output
    assert app.read_text("tracelane_init.py") == "user content"
    assert app.read_json("tracelane.config.json") == {"serviceName": "old", "team": "a"}

    app.run_tlane("init", "--no-install", "--force", "--sample-rate", "7")
    assert app.read_bytes(".env") == env_content + b"\r\nTRACELANE_GATEWAY_URL=http://127.0.0.1:8080\r\n"
    assert app.read_text("tracelane_init.py.bak") == "user content"
    expected_config = {"endpoint": "http://localhost:4318", "serviceName": "old", "sampleRate": 1, "team": "a"}
    assert app.read_json("tracelane.config.json") == expected_config


def test_init_with_invalid_config_replaces_it_only_with_force(app):
    invalid_config = '{"serviceName": '
    app.write("tracelane.config.json", invalid_config)
    assert "--force" in app.run_tlane("init", expected_exit_code=2).output
    assert "tracelane.config.json is damaged" in app.run_tlane("init", "--no-config", "--force").output
    assert app.read_text("tracelane.config.json") == invalid_config

    app.run_tlane("init", "--force", "--service-name", "new")
    assert app.read_text("tracelane.config.json.bak") == invalid_config
    assert app.read_json("tracelane.config.json")["serviceName"] == "new"


def test_init_with_ignored_wheel_prints_git_add_command(app):
    app.run_command("git", "init")
    app.write("requirements.txt", "tracelane")  # This conflicting package prevents the install.
    assert "git ignores" not in app.run_tlane("init", expected_exit_code=1).output
    app.write(".gitignore", "*.whl\n")
    [git_command] = re.findall("git add --force .*", app.run_tlane("init", expected_exit_code=1).output)
    app.run_command(*git_command.split())
    assert app.run_command("git", "ls-files").stdout.startswith("vendor/traceward-")


def test_init_in_git_repository_creates_private_env_and_warns_if_tracked(app):
    app.run_command("git", "init")
    assert "no package.json" in app.run_tlane("init").output
    app.run_command("git", "check-ignore", ".env")
    assert stat.S_IMODE((app.directory / ".env").stat().st_mode) == 0o600

    app.run_command("git", "add", "--force", ".env")
    original_files = snapshot_files(app)
    assert "git rm --cached .env" in app.run_tlane("init").output
    assert snapshot_files(app) == original_files


def test_find_missing_lines_random_gitignore_agrees_with_git(app, monkeypatch):
    app.run_command("git", "init")
    monkeypatch.chdir(app.directory)
    rules = [".env", "/.env", "**/.env", ".env*", "*.env", ".env/", ".env.*", "# .env", " .env", ".env ", "a/.env", ""]
    check_ignore_command = ("git", "-c", "core.excludesFile=", "check-ignore", "--quiet", ".env")
    rng = random.Random(7)
    for _ in range(100):
        lines = [rng.choice(["", "", "!"]) + rule for rule in rng.sample(rules, 3)]
        app.write(".gitignore", rng.choice(["\n", "\r\n"]).join(lines).encode())
        is_rule_missing = Path(".gitignore") in find_missing_lines("")
        app.run_command(*check_ignore_command, expected_exit_code=1 if is_rule_missing else 0)


def test_init_with_all_steps_disabled_writes_nothing(app):
    app.write("requirements.txt", "")
    app.run_tlane("init", "--no-config", "--no-env", "--no-instrument", "--no-install")
    assert list(snapshot_files(app)) == ["requirements.txt"]


@pytest.mark.parametrize(
    ("files", "python_command", "node_command"),
    [
        (
            {"pyproject.toml": PYPROJECT_TEMPLATE.format([]), "poetry.lock": "", "yarn.lock": ""},
            "poetry add",
            "yarn add",
        ),
        ({"Pipfile": "", "../pnpm-lock.yaml": ""}, "pipenv install", "pnpm add"),
        (
            {"requirements.txt": "tracelane==0.3", "package.json": '{"packageManager": "bun@1.2.0"}'},
            "Uninstall that first. The files are kept. To finish, run: python3 -m pip install",
            "bun add",
        ),
    ],
    ids=["poetry_yarn", "pipenv_pnpm", "pip_bun"],
)
def test_init_without_package_manager_prints_install_command(subprocess_app, files, python_command, node_command):
    write_files(subprocess_app, {"package.json": "{}"} | files)
    stderr = subprocess_app.run_tlane("init", env={"PATH": subprocess_app.directory}, expected_exit_code=1).stderr
    assert f"{python_command} './vendor/traceward-" in stderr
    assert f"{node_command} @opentelemetry/api@1.10 " in stderr


def test_init_with_failed_install_retains_generated_files(subprocess_app):
    pyproject = PYPROJECT_TEMPLATE.format('["no-such-package"]') + "[tool.uv]\nno-index = true\n"
    subprocess_app.write("pyproject.toml", pyproject)
    stderr = subprocess_app.run_tlane("init", env=UV_ENV | {"UV_OFFLINE": "1"}, expected_exit_code=1).stderr
    assert "The install failed, with exit code" in stderr
    assert "To finish, run: uv add './vendor/traceward-" in stderr
    assert {".env", "tracelane.config.json", "tracelane_init.py"} <= snapshot_files(subprocess_app).keys()


@pytest.mark.parametrize(
    ("filename", "content", "arguments", "expected_message"),
    [
        ("package.json", b'{\n"a": }', [], "package.json, line 2"),
        ("pyproject.toml", b"[project", [], "pyproject.toml is not valid TOML"),
        (".env", "A=1".encode("utf-16"), [], "Save it as UTF-8"),
        (".env/pyvenv.cfg", b"", [], "--no-env"),
        ("tracelane.config.json", json.dumps({"sampleRate": "half"}), [], "tracelane.config.json: sampleRate"),
        ("Pipfile", b"", ["--endpoint", "https://me:hunter2@example.com"], "--endpoint"),
        ("Pipfile", b"", ["--sample-rate", "nan"], "--sample-rate"),
    ],
    ids=["json", "toml", "env_encoding", "env_directory", "config", "endpoint", "sample_rate"],
)
def test_init_invalid_input_writes_nothing(app, filename, content, arguments, expected_message):
    app.write(filename, content)
    output = app.run_tlane("init", *arguments, expected_exit_code=2).output
    assert expected_message in output
    assert "hunter2" not in output
    assert list(snapshot_files(app)) == [filename]

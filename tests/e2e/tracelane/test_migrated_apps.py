"""Migrations that need real processes: running the migrated apps and configs, and faults during `--apply`."""

import re
import subprocess
import sys

import pytest
from dotenv import dotenv_values

from support.commands import build_command
from support.gateway import PROVIDER_KEY
from support.project import Project
from support.sample_apps import (
    GATEWAY_ENDPOINT,
    HELICONE_ENV_FILE,
    HELICONE_KEY_SOURCE,
    SAMPLE_APPS_DIRECTORY,
    apply_migration,
    link_node_packages,
    requires_node,
    respond_by_protocol,
    snapshot_files,
)

pytestmark = pytest.mark.database("sqlite", reason="the migrated apps do not depend on the gateway's database")


@pytest.fixture
def app(tmp_path):
    """A project outside the gateway's own files."""
    return Project(tmp_path / "app")


def migrate_sample_app(app, gateway, filenames):
    """Copy the sample files into `app`, migrate them, and put a new gateway API key in .env."""
    for filename in filenames:
        app.write(filename, (SAMPLE_APPS_DIRECTORY / f"helicone/{filename}.txt").read_bytes())
    output = apply_migration(app, endpoint=gateway.url)
    assert not re.search("old-helicone-key|app-provider-key|hardcoded-api-key|sk-helicone", output)
    assert "file skipped" not in output  # A skipped file would send its requests to Helicone.
    assert "Nothing to change" in apply_migration(app, endpoint=gateway.url)
    assert "HELICONE_API_KEY" not in dotenv_values(app.directory / ".env")
    assert "the provider's" in app.read_text(filenames[0])  # The comment on a rewritten line is preserved.
    app.replace_text(".env", "TRACELANE_API_KEY=\n", f"TRACELANE_API_KEY={gateway.create_key()}\n")


def assert_requests_use_gateway(app, gateway, command, expected_request_count):
    gateway.provider.respond = respond_by_protocol
    stdout = app.run_command(*command).stdout
    assert stdout == "Hi there\n" * expected_request_count
    assert len(gateway.list_traces()) == expected_request_count
    assert len(gateway.provider.requests) == expected_request_count
    assert all(PROVIDER_KEY in str(request.headers) for request in gateway.provider.requests)
    assert len(gateway.list_traces("session=session-1")) == 1


def test_python_app_after_migration_sends_requests_through_gateway(app, gateway_process):
    app.write(".env", HELICONE_ENV_FILE)
    migrate_sample_app(app, gateway_process, ["app.py"])
    assert_requests_use_gateway(app, gateway_process, [sys.executable, "app.py"], expected_request_count=6)


@requires_node
def test_node_app_after_migration_sends_requests_through_gateway(app, gateway_process, tmp_path_factory):
    link_node_packages(app, tmp_path_factory)
    # `tlane init` writes this variable without /v1, so it cannot replace HELICONE_BASE_URL.
    app.write(".env", f"{HELICONE_ENV_FILE}TRACELANE_GATEWAY_URL={gateway_process.url}\n")
    migrate_sample_app(app, gateway_process, ["app.mjs", "client.cjs"])
    assert_requests_use_gateway(app, gateway_process, ["node", "--env-file=.env", "app.mjs"], expected_request_count=7)


def test_serve_with_imported_litellm_config_routes_requests(app, stopped_gateway_process, provider):
    params = {"model": "openai/upstream", "api_key": "os.environ/PROVIDER_KEY", "api_base": f"{provider.url}/v1"}
    app.write("litellm_config.yaml", {"model_list": [{"model_name": "imported", "litellm_params": params}]})
    app.run_command(*build_command("tlane", "import-litellm"))
    gateway = stopped_gateway_process.start("--config", app.directory / "tracelane.yaml")
    assert gateway.send_chat(model="imported").status == 200
    assert [request.body["model"] for request in provider.requests] == ["upstream"]


def test_apply_in_git_repository_creates_ignored_backup(app):
    app.write("a.py", HELICONE_KEY_SOURCE)
    apply_migration(app)
    [backup_path] = app.directory.glob(".tracelane-backup/*/a.py")
    app.run_command("git", "init")
    app.run_command("git", "check-ignore", backup_path)


def test_apply_with_file_edited_during_prompt_writes_nothing(app):
    app.write("a.py", HELICONE_KEY_SOURCE)
    app.write("b.py", HELICONE_KEY_SOURCE)
    command = build_command("tlane", "migrate", "helicone", "--apply", "--endpoint", GATEWAY_ENDPOINT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=app.directory, text=True, **pipes) as process:
        assert "[y/N]" in process.stderr.readline()
        app.write("b.py", "edited")
        _, stderr = process.communicate("y\n")
    assert "b.py has changed" in stderr
    assert snapshot_files(app) == {"a.py": HELICONE_KEY_SOURCE.encode(), "b.py": b"edited"}


def test_apply_with_failed_write_rolls_back_other_files(app):
    # `ulimit -f 1` limits a file to 1024 bytes, and the new variable name is one byte longer than the old.
    max_size_source = HELICONE_KEY_SOURCE.ljust(1024, "#")
    app.write("a.py", HELICONE_KEY_SOURCE)
    app.write("b.py", max_size_source)
    command = build_command("tlane", "migrate", "helicone", "--apply", "--yes")
    result = app.run_command(
        "bash",
        "-c",
        'ulimit -f 1; exec "$@"',
        "-",
        *command,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        expected_exit_code=2,
    )
    assert "b.py: File too large" in result.stderr
    assert app.read_text("a.py") == HELICONE_KEY_SOURCE
    assert app.read_text("b.py") == max_size_source

"""Prompt versions through the CLI, the routes and `tracelane.get_prompt`."""

from urllib.parse import urlsplit

import pytest

import tracelane
from support.polling import wait_until
from support.prompts import PromptClient, create_prompt
from tracelane.client.api import GatewayClientError


@pytest.fixture
def sdk_environment(gateway, monkeypatch):
    monkeypatch.setenv("TRACELANE_GATEWAY_URL", gateway.url)
    monkeypatch.setenv("TRACELANE_TOKEN", gateway.create_key(scope=["prompt"]))


def test_prompt_commands_create_promote_diff_and_roll_back(gateway, tmp_path):
    def run_command(action, *arguments, expected_exit_code=0):
        return gateway.run_tlane("prompt", action, "support", *arguments, expected_exit_code=expected_exit_code)

    prompt_path = tmp_path / "prompt.txt"
    prompt_path.write_bytes(b"\xef\xbb\xbfBe kind.\r\nBe brief.\r\n")
    version_id = run_command("create", "--file", prompt_path, "--model", "fast").stdout.strip()
    assert run_command("create", "--content", "Be kind.\nBe brief.\n", "--model", "fast").stdout.strip() == version_id

    assert "--version" in run_command("promote", expected_exit_code=2).stderr
    assert "BLOCKED" in run_command("promote", "--version-id", version_id, expected_exit_code=1).stdout
    run_command("promote", "--version-id", version_id, "--override", "the first release")

    run_command("create", "--content", "Be kind.\nBe \x1b[2Jthorough.\n")
    diff_lines = run_command("diff", "--from-env", "production", "--to-env", "staging").stdout.splitlines()
    assert diff_lines[3:6] == [" Be kind.", "-Be brief.", "+Be \\x1b[2Jthorough."]
    assert diff_lines[-2:] == ["-fast", "+none"]

    assert "never served version 2" in run_command("rollback", "--version", "2", expected_exit_code=1).stdout
    run_command("promote", "--version", "2", "--override", "urgent")
    rollback = run_command("rollback", "--version", "1", "--reason", "oops")
    assert "version 1 of support, instead of version 2" in rollback.stdout

    environments = run_command("show")
    environment_rows = [line.split()[:2] for line in environments.stdout.splitlines()[1:]]
    assert environment_rows == [["production", "1"], ["staging", "2"]]
    assert "canary" in environments.stderr
    assert "Be brief." in run_command("show", "--env", "production").stdout
    history_lines = run_command("list", "--limit", "3").stdout.splitlines()[1:]
    assert [line.split()[2] for line in history_lines] == ["rollback", "promote", "rollback"]
    assert "oops" in history_lines[0]
    assert "staging 2, production 1" in gateway.run_tlane("prompt", "list").stdout


def test_prompt_command_with_misspelled_name_suggests_the_name(gateway):
    create_prompt(gateway)
    assert "Did you mean 'support'" in gateway.run_tlane("prompt", "show", "suport", expected_exit_code=1).stderr


def test_prompt_routes_require_their_scope(gateway):
    def get_statuses(scope):
        prompt = PromptClient(gateway, key=gateway.create_key(scope=[scope]))
        routes = [("GET", "?env=staging"), ("GET", "/history"), ("DELETE", "/policy")]
        return [prompt.request(method, path).status for method, path in routes]

    create_prompt(gateway)
    assert get_statuses("chat") == [403, 403, 403]
    assert get_statuses("prompt") == [200, 403, 403]
    assert get_statuses("read") == [200, 200, 403]
    assert get_statuses("admin") == [403, 403, 204]


def test_get_prompt_with_no_served_version_raises_despite_fallback(gateway, sdk_environment):
    create_prompt(gateway)
    with pytest.raises(GatewayClientError, match="No version of support is in production"):
        tracelane.get_prompt("support", fallback="Used only in an outage.")


def test_render_substitutes_only_declared_variables_once(gateway, sdk_environment):
    PromptClient(gateway).create_version("Greet {{ user }} in {json} and {{other}}.", template_variables=["user"])
    prompt = tracelane.get_prompt("support", "staging")
    assert prompt.render(user="{{user}}") == "Greet {{user}} in {json} and {{other}}."
    with pytest.raises(ValueError, match="user"):
        prompt.render()


def test_get_prompt_caches_until_max_age_and_throughout_an_outage(gateway, sdk_environment):
    client = create_prompt(gateway, "One.")
    first_version = tracelane.get_prompt("support", "staging")
    client.create_version("Two.")
    assert tracelane.get_prompt("support", "staging") == first_version
    wait_until(lambda: tracelane.get_prompt("support", "staging", max_age=0.05).version == 2)

    gateway.stop()
    for _ in range(3):
        assert tracelane.get_prompt("support", "staging", max_age=0).content == "Two."
    assert tracelane.get_prompt("uncached", fallback="Fallback.").label == "uncached@fallback"
    with pytest.raises(GatewayClientError, match="No valid response from"):
        tracelane.get_prompt("uncached")

    gateway.start(port=urlsplit(gateway.url).port)
    client.create_version("Three.")
    assert tracelane.get_prompt("support", "staging", max_age=0).content == "Three."

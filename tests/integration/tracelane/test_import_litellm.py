"""`tlane import-litellm`, and the gateway that serves the imported config."""

import random
import re
from collections import Counter

import pytest
import yaml

from support.gateway import PROVIDER_KEY
from support.mock_provider import STALL, build_completion
from support.sample_apps import snapshot_files
from tracelane.providers.routing import match_wildcards, substitute_wildcards

pytestmark = pytest.mark.database("sqlite", reason="the imported config does not depend on the database")

SECRET = "hunter2-0123456789"
MAIN_CONFIG = """
    include: [more/models.yaml]
    shared: &shared {api_key: os.environ/PROVIDER_KEY, api_base: "URL/up/v1"}
    credential_list:
      - credential_name: europe
        credential_values: {api_key: os.environ/PROVIDER_KEY, api_base: os.environ/AZURE_ROOT, api_version: 2024-10-21}
    model_list:
      - model_name: fast
        litellm_params: {<<: *shared, model: openai/gpt-4o-mini, input_cost_per_token: 2e-6}
        model_info: {output_cost_per_token: 0.00001}
      - {model_name: failing, litellm_params: {<<: *shared, model: gpt-4o, api_base: "URL/down/v1", num_retries: 2}}
      - {model_name: slow, litellm_params: {<<: *shared, model: gpt-4o, api_base: "URL/slow/v1", timeout: 0.05}}
      - {model_name: weighted, litellm_params: {<<: *shared, model: openai/small, rpm: 10000}}
      - {model_name: weighted, litellm_params: {<<: *shared, model: openai/large, rpm: 30000}}
      - {model_name: weighted, litellm_params: {<<: *shared, model: openai/standby, rpm: 30000, order: 2}}
      - {model_name: low-rpm, litellm_params: {<<: *shared, model: openai/low-rpm}, rpm: 2}
      - {model_name: low-tpm, litellm_params: {<<: *shared, model: openai/low-tpm, tpm: 1000}}
      - {model_name: "team/*", litellm_params: {<<: *shared, model: "openai/*", rpm: 2}}
      - {model_name: "team/tuned-*", litellm_params: {<<: *shared, model: "openai/ft:*:v2"}}
      - {model_name: "flaky/*", litellm_params: {<<: *shared, model: "openai/*", api_base: "URL/down/v1"}}
    router_settings:
      num_retries: 0
      model_group_alias: {low-rpm-alias: low-rpm}
      fallbacks: [{failing: [fast]}, {slow: [fast]}, {low-tpm: [team/tuned-b]}, {"flaky/*": [fast]}]
"""
INCLUDED_CONFIG = """
    model_list:
      - model_name: azure
        litellm_params: {model: azure/my-deployment, litellm_credential_name: europe}
        model_info: {base_model: azure/gpt-4o-mini}
"""


def import_config(project, litellm_config, **options):
    """Import `litellm_config`. Return the parsed gateway config and the command's stderr."""
    project.write("litellm_config.yaml", litellm_config)
    result = project.run_tlane("import-litellm", **options)
    assert result.stdout == project.read_text("tracelane.yaml")
    return yaml.safe_load(result.stdout), result.stderr


def build_model_list(params_by_model_name):
    return [{"model_name": name, "litellm_params": params} for name, params in params_by_model_name.items()]


def respond_by_path_prefix(request):
    if request.path.startswith("/down/"):
        return 503, {}
    if request.path.startswith("/slow/"):
        return STALL
    return 200, build_completion()


@pytest.fixture
def imported_gateway(project, stopped_gateway, provider, monkeypatch):
    """A gateway that serves the import of `MAIN_CONFIG`."""
    provider.respond = respond_by_path_prefix
    project.write("more/models.yaml", INCLUDED_CONFIG)
    config, _ = import_config(project, MAIN_CONFIG.replace("URL", provider.url))
    assert config["retries"] == 0  # `start` has the same default, which would hide a missing field.
    monkeypatch.setenv("AZURE_ROOT", f"{provider.url}/")
    return stopped_gateway.start(**config)


def send_chats(gateway, *models):
    """Send one successful request for each of `models`. Return the model of each request that the provider got."""
    gateway.provider.requests.clear()
    for model in models:
        assert gateway.send_chat(model=model).json["choices"][0]["message"]["content"] == "Hi there"
    return [request.body["model"] for request in gateway.provider.requests]


def test_imported_config_with_credentials_and_prices_routes_and_prices_requests(imported_gateway, provider):
    assert send_chats(imported_gateway, "fast") == ["gpt-4o-mini"]
    assert provider.requests[0].headers["Authorization"] == f"Bearer {PROVIDER_KEY}"
    cost_usd = imported_gateway.get_spans()[0]["attributes"]["tracelane.cost_usd"]
    assert cost_usd == pytest.approx(1000 * 2e-6 + 100 * 1e-5)

    send_chats(imported_gateway, "azure")
    [request] = provider.requests
    assert request.path == "/openai/deployments/my-deployment/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == PROVIDER_KEY
    assert imported_gateway.get_spans()[0]["attributes"]["tracelane.cost_usd"] > 0


def test_imported_config_with_weights_and_wildcards_selects_deployments(imported_gateway):
    weighted_models = ["weighted" for _ in range(8)]
    assert Counter(send_chats(imported_gateway, *weighted_models)) == {"small": 2, "large": 6}
    assert send_chats(imported_gateway, "team/tuned-c") == ["ft:c:v2"]
    assert imported_gateway.send_chat(model="team/..").status == 400


def test_imported_config_with_failing_provider_uses_fallbacks_and_retries(imported_gateway, provider):
    assert send_chats(imported_gateway, "failing") == ["gpt-4o", "gpt-4o-mini"]
    assert send_chats(imported_gateway, "slow") == ["gpt-4o", "gpt-4o-mini"]
    assert send_chats(imported_gateway, "flaky/any") == ["any", "gpt-4o-mini"]

    provider.respond = lambda request: (503, {})
    provider.requests.clear()
    assert imported_gateway.send_chat(model="failing").status == 503
    assert Counter(request.body["model"] for request in provider.requests) == {"gpt-4o": 3, "gpt-4o-mini": 1}


def test_imported_config_with_rate_limits_applies_them_across_aliases_and_wildcards(imported_gateway, provider):
    upstream_models = send_chats(imported_gateway, "low-rpm", "low-rpm-alias", "team/a/b", "team/c")
    assert upstream_models == ["low-rpm", "low-rpm", "a/b", "c"]
    for model in ("low-rpm", "low-rpm-alias", "team/c"):
        response = imported_gateway.send_chat(model=model)
        assert response.status == 429
        assert response.json["error"]["code"] == "model_rate_limited"
        assert 0 < int(response.headers["retry-after"]) <= 60
    assert len(provider.requests) == 4
    assert send_chats(imported_gateway, "low-tpm", "low-tpm") == ["low-tpm", "ft:b:v2"]


def test_import_with_inline_secrets_omits_them_and_lists_skipped_settings(project):
    config, stderr = import_config(
        project,
        f"""
        model_list:
          - {{model_name: a, litellm_params: {{model: gpt-4o, api_key: {SECRET}, temperature: 0, rpm: {SECRET}}}}}
          - {{model_name: a, litellm_params: {{model: gpt-4o, api_key: 12345678, extra_headers: {{x: {SECRET}}}}}}}
          - {{model_name: b, litellm_params: {{model: claude-opus-4, api_key: {SECRET}}}, model_info: {{mode: chat}}}}
          - {{model_name: c, litellm_params: {{model: openai/c, api_base: "https://me:{SECRET}@example.com"}}}}
          - {{model_name: d, litellm_params: {{model: vertex_ai/gemini, vertex_credentials: {SECRET}}}}}
          - {{model_name: e, litellm_params: {{model: gpt-4o, api_base: "https://example.com/sk-{SECRET}-more/v1"}}}}
        litellm_settings: {{callbacks: [otel], context_window_fallbacks: [{{a: [b]}}], fallbacks: [{{a: [d, b]}}]}}
        general_settings: {{master_key: {SECRET}, database_url: "postgres://me:{SECRET}@db"}}
        environment_variables: {{OPENAI_API_KEY: {SECRET}}}
        "guardrails\\e[2J": [{{api_key: {SECRET}}}]
        """,
    )
    assert not re.search(f"{SECRET}|12345678|redacted|\x1b", f"{config}{stderr}")
    deployments = [*config["models"]["a"], config["models"]["b"]]
    variable_names = [deployment["api_key_env"] for deployment in deployments]
    assert variable_names == ["LITELLM_A_API_KEY", "LITELLM_A_API_KEY_2", "LITELLM_A_API_KEY"]
    assert config["models"]["a"][0]["fallbacks"] == ["b"]
    assert re.findall(r"not carried over: litellm_config.yaml: (\S+):", stderr) == [
        "model_list[0].litellm_params.temperature",
        "model_list[0].litellm_params.rpm",
        "model_list[1].litellm_params.extra_headers",
        "model_list[2].model_info.mode",
        "model_list[3]",
        "model_list[4]",
        "model_list[5]",
        "litellm_settings.callbacks",
        "litellm_settings.context_window_fallbacks",
        "litellm_settings.fallbacks[0].a[0]",
        "general_settings.master_key",
        "general_settings.database_url",
        "environment_variables.OPENAI_API_KEY",
        "guardrails\\x1b[2J",
    ]


def test_import_with_skipped_deployment_prints_notes_only_for_imported_ones(project):
    valid_params = {"model": "gpt-4o", "api_key": SECRET, "rpm": 5}
    invalid_params = valid_params | {"model": "bedrock/m", "aws_region_name": "os.environ/NOT_SET"}
    model_list = build_model_list({"invalid": invalid_params, "valid": valid_params})
    _, stderr = import_config(project, {"model_list": model_list})
    assert re.findall(r"set (\w+) where.*(model_list\[\d])", stderr) == [("LITELLM_VALID_API_KEY", "model_list[1]")]
    assert "Each gateway process enforces the limits separately" in stderr


def test_import_with_several_providers_translates_deployments_and_global_settings(project):
    params_by_model_name = {
        "together": {"model": "together_ai/meta/llama"},
        "vllm": {"model": "openai/org/m", "api_base": "http://vllm:8000/v1/chat/completions", "api_key": "none"},
        "azure": {"model": "azure/x", "api_base": "https://a.example/openai/deployments/d/chat?api-version=2025-01-01"},
        "bedrock": {"model": "bedrock/converse/m", "aws_region_name": "eu-west-1"},
        "custom": {"model": "org/m", "custom_llm_provider": "groq", "tpm": "os.environ/LIMIT"},
    }
    litellm_config = {
        "model_list": build_model_list(params_by_model_name),
        "litellm_settings": {"request_timeout": 9, "num_retries": 50, "turn_off_message_logging": True},
        "router_settings": {"timeout": "30", "default_fallbacks": ["vllm"]},
    }
    config, _ = import_config(project, litellm_config, env={"LIMIT": "500"})
    fallbacks = [deployment.pop("fallbacks", None) for deployment in config["models"].values()]
    assert fallbacks == [["vllm"], None, ["vllm"], ["vllm"], ["vllm"]]
    azure_fields = {"api_base": "https://a.example", "api_version": "2025-01-01", "api_key_env": "AZURE_API_KEY"}
    assert config.pop("models") == {
        "together": {"provider": "together", "model": "meta/llama", "api_key_env": "TOGETHERAI_API_KEY"},
        "vllm": {"provider": "compatible", "model": "org/m", "api_base": "http://vllm:8000/v1"},
        "azure": {"provider": "azure", "model": "d", **azure_fields},
        "bedrock": {"provider": "bedrock", "model": "m", "region": "eu-west-1"},
        "custom": {"provider": "groq", "model": "org/m", "tpm": 500},
    }
    assert config == {"timeout": 30, "retries": 10, "trace_content": False}


def test_import_with_existing_output_overwrites_only_with_force(project):
    project.write("in/c.yaml", "include: c.yaml\nmodel_list: [{model_name: a, litellm_params: {model: gpt-4o}}]")
    project.write("in/tracelane.yaml", "user content")
    original_files = snapshot_files(project)
    arguments = ("import-litellm", "--config", "in/c.yaml")
    assert "--config in/c.yaml" in project.run_tlane("import-litellm", "in/c.yaml", expected_exit_code=2).output
    assert "--config" in project.run_tlane("import-litellm", expected_exit_code=1).output
    assert "gpt-4o" in project.run_tlane(*arguments, "--dry-run", "--force").output
    assert "--force" in project.run_tlane(*arguments, expected_exit_code=2).output
    project.run_tlane(*arguments, "--output", "in/c.yaml", "--force", expected_exit_code=2)
    assert snapshot_files(project) == original_files

    project.run_tlane(*arguments, "--force")
    assert project.read_text("in/tracelane.yaml.bak") == "user content"
    assert "gpt-4o" in project.read_text("in/tracelane.yaml")


INVALID_CONFIGS = {
    "indentation": (f"model_list:\n  - api_key: {SECRET}\n - b", "line 3", 2),
    "list_as_params": (
        f"model_list: [{{model_name: a, litellm_params: [{SECRET}]}}]",
        "model_list[0].litellm_params should be",
        2,
    ),
    "secret_as_alias": (f"a: 1\napi_key: *{SECRET}", "line 2: not valid YAML: found undefined alias", 2),
    "secret_as_tag": (f"api_key: !{SECRET}", "put it in quotes", 2),
    "secret_as_tag_handle": (f"api_key: !{SECRET}!a", "put it in quotes", 2),
    "missing_model_name": ("model_list: [{litellm_params: {model: gpt-4o}}]", "model_list[0].model_name", 2),
    "missing_include": ("include: [absent.yaml]", "include[0] names absent.yaml", 2),
    "recursive_alias": ("a: &a [*a]", "contains itself", 2),
    "empty": ("", "no deployment", 1),
}


@pytest.mark.parametrize(("config", "expected_message", "exit_code"), INVALID_CONFIGS.values(), ids=INVALID_CONFIGS)
def test_import_invalid_config_reports_location_without_secret(project, config, expected_message, exit_code):
    project.write("litellm_config.yaml", config)
    output = project.run_tlane("import-litellm", expected_exit_code=exit_code).output
    assert expected_message in output
    assert SECRET not in output
    assert list(snapshot_files(project)) == ["litellm_config.yaml"]


def test_match_wildcards_random_pattern_agrees_with_regex():
    rng = random.Random(7)

    def generate_string(max_length):
        return "".join(rng.choices("ab", k=rng.randint(0, max_length)))

    for _ in range(5000):
        pattern = "*".join(generate_string(max_length=2) for _ in range(rng.randint(2, 4)))
        name = generate_string(max_length=7)
        captures = match_wildcards(pattern, name)
        assert (captures is not None) == bool(re.fullmatch(pattern.replace("*", ".*"), name))
        if captures is not None:
            assert substitute_wildcards(pattern, captures) == name


def test_import_of_native_protocols_sets_the_provider_and_protocols(project):
    foundry = {"model": "azure_ai/claude-sonnet-4-5", "api_base": "https://r.invalid/anthropic/v1/messages"}
    local = {"model": "hosted_vllm/m", "api_base": "http://vllm.invalid/v1", "supported_endpoints": ["/v1/responses"]}

    config, _ = import_config(project, yaml.safe_dump({"model_list": build_model_list({"a": foundry, "b": local})}))

    assert config["models"]["a"] == {
        "provider": "anthropic",
        "model": "claude-sonnet-4-5",
        "api_base": "https://r.invalid/anthropic",
        "api_key_env": "AZURE_API_KEY",
    }
    assert config["models"]["b"]["protocols"] == ["chat", "responses"]

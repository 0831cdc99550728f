"""A run that calls a model through the gateway is never answered by a fallback."""

import pytest

from support.mock_provider import build_completion
from support.remote_models import PASSING_JUDGE_VERDICT

pytestmark = pytest.mark.database("sqlite", reason="the store does not affect routing")


@pytest.fixture
def gateway(stopped_gateway):
    """A gateway whose model "primary" is down, and falls back to a model that responds with a passing verdict."""
    completion = build_completion(PASSING_JUDGE_VERDICT)
    stopped_gateway.provider.respond = lambda request: (500, {}) if "/down" in request.path else (200, completion)
    build_deployment = stopped_gateway.build_deployment
    models = {"primary": build_deployment("/down", fallbacks=["backup"]), "backup": build_deployment("/up")}
    return stopped_gateway.start(models=models)


@pytest.mark.parametrize(("header_value", "expected_status"), [("true", 500), ("false", 200)])
def test_no_fallback_header_decides_whether_fallback_responds(gateway, header_value, expected_status):
    response = gateway.send_chat(model="primary", headers={"X-Tracelane-No-Fallback": header_value})
    assert response.status == expected_status


@pytest.mark.parametrize("component", ["chat", "judge"])
def test_run_through_gateway_with_model_down_exits_2(project, gateway, component):
    model = {"model": "primary", "base_url": f"{gateway.url}/v1", "api_key_env": "GATEWAY_KEY", "max_retries": 0}
    if component == "chat":
        settings = {"adapter": {"type": "chat", **model}, "graders": [{"type": "contains", "required": ["right"]}]}
    else:
        settings = {"adapter": "agent.answer", "graders": [{"type": "judge", "rubric": "Is it right?", **model}]}
    project.write("agent.py", "def answer(_): return 'ok'")
    project.write("tasks.jsonl", {"task_id": "a", "input": "Hi"})
    project.write("tracelens.yaml", {"run": {"eval_set": "tasks.jsonl", **settings}})

    project.run_eval("--min-score", 0.5, env={"GATEWAY_KEY": gateway.key}, expected_exit_code=2)

    assert [request.path for request in gateway.provider.requests] == ["/down/v1/chat/completions"]

"""No gate passes while the provider of the agent or the judge stalls or always responds with 429."""

import pytest

from support.factories import write_summary_baselines
from support.mock_provider import STALL
from tracelens import run_suite


def build_component_settings(component, url, timeout_seconds):
    """Return the adapter and graders of a suite in which only `component` calls `url`."""
    client_options = {"timeout": timeout_seconds, "max_retries": 0}
    model = {"model": "m", "base_url": url, **client_options}
    settings_by_component = {
        "http": {"adapter": {"type": "http", "url": url, **client_options}, "graders": ["exact_match"]},
        "chat": {"adapter": {"type": "chat", **model}, "graders": ["exact_match"]},
        "judge": {"adapter": lambda _: "ok", "graders": [{"type": "judge", "rubric": "Is it right?", **model}]},
    }
    return settings_by_component[component]


@pytest.mark.parametrize(
    ("response", "timeout_seconds"), [pytest.param((429, {}), 30, id="429"), pytest.param(STALL, 0.1, id="stall")]
)
@pytest.mark.parametrize("component", ["http", "chat", "judge"])
def test_gate_provider_unavailable_does_not_pass(project, provider, component, response, timeout_seconds):
    provider.respond = lambda request: response
    tasks_path = project.write("tasks.csv", "task_id,input,expected\na,a,ok\n")
    baselines_path = project.directory / "baselines.json"
    write_summary_baselines(baselines_path, {"a": {"pass_rate": {"value": 1.0, "sample_size": 30}}})

    for gate_settings in ({"min_score": 0.5}, {"baseline": {"enabled": True, "file": baselines_path}}):
        component_settings = build_component_settings(component, provider.url, timeout_seconds)
        results = run_suite(eval_set=tasks_path, num_runs=5, **component_settings, **gate_settings)
        if component == "http" and response is STALL:
            # It is the agent's timeout, unless a loaded machine times out while connecting.
            assert results.gate.status in ("blocked", "unevaluable")
        else:
            assert results.gate.status == "unevaluable"
            assert results.infra_error_count == 5
    assert provider.requests

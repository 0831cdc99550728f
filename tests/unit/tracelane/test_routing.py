"""Routing of a model name to deployments: order, weights, cooldown, fallbacks, wildcards and rate limits."""

from collections import Counter

import pytest

from tracelane.errors import GatewayError
from tracelane.providers.config import GatewayConfig
from tracelane.providers.deployments import COOLDOWN_SECONDS
from tracelane.providers.endpoints import CHAT_COMPLETIONS, COMPACT, MESSAGES, RESPONSES
from tracelane.providers.routing import Router
from tracelens.support.errors import InputError

BASE_URL = "http://provider.invalid/v1"


class FakeClock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def build_router(clock):
    return lambda **config: Router(GatewayConfig.model_validate(config), clock)


def build_entry(model, **settings):
    return {"provider": "compatible", "api_base": BASE_URL, "model": model, **settings}


def route_models(router, name):
    return [deployment.model for deployment in router.route(name, CHAT_COMPLETIONS)]


def get_route_error(router, name, endpoint=CHAT_COMPLETIONS):
    with pytest.raises(GatewayError) as raised:
        router.route(name, endpoint)
    return raised.value


def test_route_equal_weights_rotates_deployments(build_router):
    router = build_router(models={"chat": [build_entry("a"), build_entry("b"), build_entry("c")]})
    assert ["".join(route_models(router, "chat")) for _ in range(4)] == ["abc", "bca", "cab", "abc"]


def test_route_unequal_weights_distributes_in_proportion(build_router):
    router = build_router(models={"chat": [build_entry("a", weight=3), build_entry("b")]})
    assert Counter(route_models(router, "chat")[0] for _ in range(40)) == {"a": 30, "b": 10}


def test_route_higher_order_is_always_last(build_router):
    router = build_router(models={"chat": [build_entry("c", order=2, weight=9), build_entry("a"), build_entry("b")]})
    assert ["".join(route_models(router, "chat")) for _ in range(2)] == ["abc", "bac"]


def test_route_deployment_in_cooldown_is_last_until_expiry(build_router, clock):
    router = build_router(models={"chat": [build_entry("a"), build_entry("b", order=2)]})
    router.deployments_by_name["chat"][0].start_cooldown()
    clock.now += COOLDOWN_SECONDS - 0.1
    assert route_models(router, "chat") == ["b", "a"]
    clock.now += 0.2
    assert route_models(router, "chat") == ["a", "b"]


def test_route_cyclic_fallbacks_lists_unique_deployments_breadth_first(build_router):
    models = {
        "a": build_entry("a", fallbacks=["b", "c"]),
        "b": build_entry("b", fallbacks=["d", "a"]),
        "c": build_entry("c"),
        "d": build_entry("d"),
    }
    assert route_models(build_router(models=models), "a") == ["a", "b", "c", "d"]


def test_router_unknown_fallback_fails_at_startup(build_router):
    with pytest.raises(InputError, match="falls back to 'absent'"):
        build_router(models={"chat": build_entry("a", fallbacks=["absent"])})


def test_route_alias_shares_rotation_with_target(build_router):
    router = build_router(models={"chat": [build_entry("a"), build_entry("b")]}, aliases={"default": "chat"})
    assert [route_models(router, name)[0] for name in ("chat", "default", "chat")] == ["a", "b", "a"]


def test_route_several_wildcards_match_selects_narrowest_pattern(build_router):
    router = build_router(models={"team/*": build_entry("any-*"), "team/big-*": build_entry("large-*")})
    assert route_models(router, "team/big-7") == ["large-7"]
    assert route_models(router, "team/small") == ["any-small"]


def test_route_names_of_one_wildcard_share_rate_limit(build_router):
    router = build_router(models={"team/*": build_entry("*", rpm=1)})
    [first], [second] = (router.route(name, CHAT_COMPLETIONS) for name in ("team/a", "team/b"))
    assert first.rate_limit == second.rate_limit is not None


@pytest.mark.parametrize("name", ["absent", "team/..", "openai/..", "openai/"])
def test_route_unknown_or_dot_only_name_is_unroutable(build_router, name):
    assert get_route_error(build_router(models={"team/*": build_entry("*")}), name).code == "unroutable_model"


@pytest.mark.parametrize(("name", "expected"), [("gpt-4o", "openai/gpt-4o"), ("openai/org/model", "openai/org/model")])
def test_route_name_outside_config_infers_provider(build_router, name, expected):
    router = build_router(providers={"openai": {"api_base": BASE_URL}})
    assert [repr(deployment) for deployment in router.route(name, CHAT_COMPLETIONS)] == [expected]


def test_route_missing_key_variable_skips_deployment(build_router, monkeypatch):
    monkeypatch.delenv("ABSENT_KEY", raising=False)
    keyless_entry = build_entry("a", api_key_env="ABSENT_KEY")
    router = build_router(models={"mixed": [keyless_entry, build_entry("b")], "keyless": keyless_entry})
    assert route_models(router, "mixed") == ["b"]
    error = get_route_error(router, "keyless")
    assert error.code == "provider_not_configured"
    assert "ABSENT_KEY" in str(error)


@pytest.mark.parametrize(("protocols", "endpoint"), [("responses", MESSAGES), (["chat", "messages"], COMPACT)])
def test_route_endpoint_that_no_protocol_serves_names_the_config_key(build_router, protocols, endpoint):
    error = get_route_error(build_router(models={"chat": build_entry("a", protocols=protocols)}), "chat", endpoint)
    assert error.code == "provider_not_configured"
    assert "`protocols`" in str(error)


@pytest.mark.parametrize(
    ("api_version", "endpoint", "expected_path"),
    [
        ("2025-04-01", CHAT_COMPLETIONS, "/openai/deployments/gpt/chat/completions?api-version=2025-04-01"),
        ("2025-04-01", RESPONSES, "/openai/responses?api-version=2025-04-01"),
        ("2025-04-01", COMPACT, "/openai/responses/compact?api-version=2025-04-01"),
        (None, RESPONSES, "/openai/v1/responses"),
    ],
)
def test_azure_url_has_the_deployment_only_where_its_sdk_does(build_router, api_version, endpoint, expected_path):
    entry = build_entry("gpt", provider="azure", **({"api_version": api_version} if api_version else {}))
    [deployment] = build_router(models={"chat": entry}).route("chat", endpoint)
    assert deployment.build_url(endpoint.decoder.path, endpoint.protocol) == f"http://provider.invalid{expected_path}"


def test_route_without_fallbacks_lists_only_deployments_of_the_model(build_router):
    models = {"chat": [build_entry("a", fallbacks=["other"]), build_entry("b")], "other": build_entry("c")}

    deployments = build_router(models=models).route("chat", CHAT_COMPLETIONS, allow_fallbacks=False)

    assert [deployment.model for deployment in deployments] == ["a", "b"]

"""Whether an eval run's model is the one that a prompt version pins. One model can have several names."""

from typing import NamedTuple

from tracelane.providers.registry import PROVIDERS
from tracelane.providers.routing import Router


class _ResolvedModel(NamedTuple):
    provider_names: frozenset[str]
    """Empty if the name specifies no provider."""
    provider_models: frozenset[str]


def satisfies_model_pin(router: Router, model: str | None, model_pin: str | None) -> bool:
    """Return whether a run on `model`, which is None if unknown, tested a version that pins `model_pin`."""
    if model_pin is None or model == model_pin:
        return True
    if model is None:
        return False
    actual = _resolve_model(router, model)
    expected = _resolve_model(router, model_pin)
    if actual.provider_names and expected.provider_names:
        return actual == expected
    return actual.provider_models == expected.provider_models


def get_model_pin_warnings(router: Router, model: str | None, model_pin: str | None) -> list[str]:
    if satisfies_model_pin(router, model, model_pin):
        return []
    return [f"this run cannot promote the version: {describe_model_mismatch(model, model_pin)}"]


def describe_model_mismatch(model: str | None, model_pin: str | None) -> str:
    if model is None:
        return (
            f"the pinned model is {model_pin}, but the run recorded no model. "
            "Set `provenance_model` on the adapter, and run again"
        )
    return f"the pinned model is {model_pin}, but the run used {model}"


def _resolve_model(router: Router, name: str) -> _ResolvedModel:
    if deployments := router.deployments_by_name.get(name):
        provider_names = frozenset(deployment.provider_name for deployment in deployments)
        return _ResolvedModel(provider_names, frozenset(deployment.model for deployment in deployments))
    provider_name, _, provider_model = name.partition("/")
    if provider_name in PROVIDERS and provider_model:
        return _ResolvedModel(frozenset({provider_name}), frozenset({provider_model}))
    return _ResolvedModel(frozenset(), frozenset({name}))

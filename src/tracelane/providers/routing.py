"""Maps a model name to the deployments that can serve it, in the order in which to try them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, cycle

from tracelane.errors import GatewayError
from tracelane.providers.config import DeploymentConfig, GatewayConfig
from tracelane.providers.deployments import Deployment, build_deployment, register_provider_keys
from tracelane.providers.endpoints import CONVERSATION, ApiEndpoint
from tracelane.providers.registry import PROVIDERS, find_provider_by_prefix
from tracelens.support.errors import InputError, suggest_closest

# Clients choose the model names, so the caches for names outside the config are bounded.
_MAX_CACHED_NAMES = 1024


@dataclass(slots=True, eq=False)
class _DeploymentPool:
    """The deployments across which one model name is load balanced."""

    deployments: list[Deployment]
    schedule: Iterator[list[int]]
    fallbacks: list[str]

    def order_deployments(self) -> list[Deployment]:
        """Return the deployments in the order for the next request, with those in cooldown last."""
        if len(self.deployments) == 1:
            return self.deployments
        scheduled = [self.deployments[index] for index in next(self.schedule)]
        return sorted(scheduled, key=lambda deployment: deployment.is_in_cooldown)


class Router:
    def __init__(self, config: GatewayConfig, clock: Callable[[], float] = time.monotonic) -> None:
        """Raise `InputError` for an unknown fallback, or for an invalid URL in an environment variable."""
        self._config = config
        self._clock = clock
        self._pools = {name: self._build_pool(entries, name) for name, entries in config.models.items()}
        self._pools |= {alias: self._pools[target] for alias, target in config.aliases.items()}
        patterns = [name for name in config.models if "*" in name]
        self._patterns = sorted(patterns, key=_count_literal_characters, reverse=True)
        self._get_dynamic_pool = lru_cache(maxsize=_MAX_CACHED_NAMES)(self._build_dynamic_pool)
        self._get_dynamic_fallback_chain = lru_cache(maxsize=_MAX_CACHED_NAMES)(self._build_fallback_chain)
        self._fallback_chains = {name: self._build_fallback_chain(name) for name in self._pools}
        register_provider_keys(config)
        # Built now, because an invalid URL in a variable must fail the start-up, instead of a later request.
        provider_defaults = [
            build_deployment(config, DeploymentConfig(provider=name), "") for name in (*config.providers, *PROVIDERS)
        ]
        configured_deployments = [deployment for pool in self._pools.values() for deployment in pool.deployments]
        self._account_deployments = configured_deployments + provider_defaults

    @property
    def deployments_by_name(self) -> dict[str, list[Deployment]]:
        """The deployments of each name, alias and wildcard pattern in the config."""
        return {name: pool.deployments for name, pool in self._pools.items()}

    def route(self, model: str, endpoint: ApiEndpoint, allow_fallbacks: bool = True) -> list[Deployment]:
        """Return the usable deployments of `model`, followed by those of its fallbacks if `allow_fallbacks` is true.

        Raise `unroutable_model` if it has none, and `provider_not_configured` if none of them is usable.
        """
        pools = self._fallback_chains.get(model) or self._get_dynamic_fallback_chain(model)
        if not allow_fallbacks:
            pools = pools[:1]
        candidates = [deployment for pool in pools for deployment in pool.order_deployments()]
        if not candidates:
            hint = suggest_closest(model, self._pools) or " Add it to tracelane.yaml, or write it as provider/model."
            raise GatewayError("unroutable_model", f"No provider is known for the model {model!r}.{hint}")
        usable_deployments = [deployment for deployment in candidates if deployment.can_serve(endpoint)]
        if not usable_deployments:
            raise _build_not_configured_error(candidates[0], endpoint)
        return usable_deployments

    def find_account_deployment(self, account: str, model: str) -> Deployment | None:
        """Return a deployment of `model` through which to read what `account` has stored."""
        for deployment in self._account_deployments:
            if deployment.account == account and deployment.can_serve(CONVERSATION):
                return replace(deployment, model=model)
        return None

    def find_default_responses_deployment(self) -> Deployment | None:
        """Return the deployment for a request without a model: the first at OpenAI or Azure, or at a custom server."""
        for provider_names in (("openai", "azure"), ("compatible",)):
            for deployment in self._account_deployments:
                if deployment.provider_name in provider_names and deployment.can_serve(CONVERSATION):
                    return deployment
        return None

    def _build_fallback_chain(self, model: str) -> list[_DeploymentPool]:
        """Return the pool of `model` and those of its fallbacks, breadth first and without duplicates."""
        names = [model]
        pools = []
        for name in names:
            pool = self._pools.get(name) or self._get_dynamic_pool(name)
            if pool:
                pools.append(pool)
                names += [fallback for fallback in pool.fallbacks if fallback not in names]
            elif name != model:
                hint = suggest_closest(name, self._pools)
                raise InputError(f"models.{model} falls back to {name!r}, which is not a model.{hint}")
        return list(dict.fromkeys(pools))

    def _build_dynamic_pool(self, model: str) -> _DeploymentPool | None:
        """Return the pool of a name outside the config: by wildcard, as `provider/model`, or by its prefix."""
        for pattern in self._patterns:
            captures = match_wildcards(pattern, model)
            if captures is not None:
                return self._build_wildcard_pool(pattern, captures)
        provider_name, _, provider_model = model.partition("/")
        if provider_name in PROVIDERS and _is_safe_path_segment(provider_model):
            return self._build_pool([DeploymentConfig(provider=provider_name)], provider_model)
        if inferred_provider_name := find_provider_by_prefix(model):
            return self._build_pool([DeploymentConfig(provider=inferred_provider_name)], model)
        return None

    def _build_wildcard_pool(self, pattern: str, captures: list[str]) -> _DeploymentPool | None:
        """Return a pool that shares its schedule and rate limits with every other name that matches `pattern`."""
        pattern_pool = self._pools[pattern]
        deployments = []
        for entry, template in zip(self._config.models[pattern], pattern_pool.deployments, strict=True):
            model = substitute_wildcards(template.model, captures)
            if not _is_safe_path_segment(model):
                return None
            deployment = build_deployment(self._config, entry, model, self._clock)
            deployment.rate_limit = template.rate_limit
            deployments.append(deployment)
        return replace(pattern_pool, deployments=deployments)

    def _build_pool(self, entries: list[DeploymentConfig], default_model: str) -> _DeploymentPool:
        deployments = [
            build_deployment(self._config, entry, entry.model or default_model, self._clock) for entry in entries
        ]
        fallbacks = list(dict.fromkeys(fallback for entry in entries for fallback in entry.fallbacks))
        return _DeploymentPool(deployments, _build_schedule(entries), fallbacks)


def match_wildcards(pattern: str, name: str) -> list[str] | None:
    """Return the text that each `*` of `pattern` matches in `name`, or None if `name` does not match.

    A client chooses `name`, so the search never backtracks.
    """
    prefix, *separators, suffix = pattern.split("*")
    if len(name) < len(prefix) + len(suffix) or not name.startswith(prefix) or not name.endswith(suffix):
        return None
    captures = []
    remainder = name[len(prefix) : len(name) - len(suffix)]
    for separator in separators:
        index = remainder.find(separator)
        if index < 0:
            return None
        captures.append(remainder[:index])
        remainder = remainder[index + len(separator) :]
    return [*captures, remainder]


def substitute_wildcards(pattern: str, captures: list[str]) -> str:
    """Return `pattern` with each `*` replaced by the next of `captures`."""
    prefix, *literals = pattern.split("*")
    return prefix + "".join(capture + literal for capture, literal in zip(captures, literals, strict=False))


def _count_literal_characters(pattern: str) -> int:
    return len(pattern) - pattern.count("*")


def _is_safe_path_segment(model: str) -> bool:
    # Azure takes the model in the URL path, where "." or ".." would select another resource.
    return bool(model.strip("."))


def _build_schedule(entries: list[DeploymentConfig]) -> Iterator[list[int]]:
    """Return an endless iterator of the indexes of `entries` to try for each request, in ascending `order`."""
    tier_schedules = []
    for order in sorted({entry.order for entry in entries}):
        weights_by_index = {index: entry.weight for index, entry in enumerate(entries) if entry.order == order}
        tier_schedules.append(_build_weighted_round_robin(weights_by_index))
    if len(tier_schedules) == 1:
        return tier_schedules[0]
    return (list(chain.from_iterable(tiers)) for tiers in zip(*tier_schedules, strict=True))


def _build_weighted_round_robin(weights_by_index: dict[int, int]) -> Iterator[list[int]]:
    """Cycle through rotations of the indexes. Each index is first `weight` times a cycle, at even intervals."""
    indexes = list(weights_by_index)
    rotations = {index: indexes[offset:] + indexes[:offset] for offset, index in enumerate(indexes)}
    slots = sorted(
        ((repetition + 0.5) / weight, index)
        for index, weight in weights_by_index.items()
        for repetition in range(weight)
    )
    return cycle([rotations[index] for _, index in slots])


def _build_not_configured_error(deployment: Deployment, endpoint: ApiEndpoint) -> GatewayError:
    if deployment.missing_variable:
        hint = f"Set {deployment.missing_variable} where the gateway runs"
    elif deployment.base_urls:
        hint = f"{endpoint.decoder.path} needs the {endpoint.protocol} protocol, which is not among its `protocols`"
    else:
        hint = f"Set providers.{deployment.provider_name}.api_base in tracelane.yaml"
    return GatewayError("provider_not_configured", f"The gateway cannot reach {deployment}. {hint}.")

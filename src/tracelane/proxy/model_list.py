"""Lists the model names that a client can request: those in the config, and those of each configured provider."""

import asyncio
import time
from typing import NamedTuple

import aiohttp

from tracelane.providers.config import DeploymentConfig, GatewayConfig
from tracelane.providers.deployments import Deployment, build_deployment
from tracelane.providers.routing import Router
from tracelane.proxy.upstream import TRANSPORT_ERRORS
from tracelens.llm.anthropic_messages import ANTHROPIC_VERSION_HEADERS
from tracelens.llm.model_list import MODELS_PATH, decode_model_page
from tracelens.support.redaction import redact_bytes

_CACHE_TTL_SECONDS = 300
_TIMEOUT_SECONDS = 5
_MAX_PAGE_COUNT = 100
_ANTHROPIC_MAX_PAGE_SIZE = 1000


class _CacheEntry(NamedTuple):
    expires_at: float
    model_ids: list[str]


class ModelList:
    def __init__(self, config: GatewayConfig, router: Router, session: aiohttp.ClientSession) -> None:
        self._config = config
        self._router = router
        self._session = session
        self._cache: dict[str, _CacheEntry] = {}

    async def list_models(self) -> dict[str, str]:
        """Return the provider name for each model name."""
        providers_by_model = {
            name: deployments[0].provider_name
            for name, deployments in self._router.deployments_by_name.items()
            if "*" not in name
        }
        model_id_lists = await asyncio.gather(*map(self._get_model_ids, self._config.providers))
        for provider_name, model_ids in zip(self._config.providers, model_id_lists, strict=True):
            providers_by_model |= {f"{provider_name}/{model_id}": provider_name for model_id in model_ids}
        return providers_by_model

    async def _get_model_ids(self, provider_name: str) -> list[str]:
        """Return the provider's model ids. If they cannot be fetched, return the expired ones, or none."""
        entry = self._cache.get(provider_name, _CacheEntry(0.0, []))
        if entry.expires_at > time.monotonic():
            return entry.model_ids
        model_ids = await self._fetch_model_ids(provider_name)
        if model_ids is None:
            return entry.model_ids
        self._cache[provider_name] = _CacheEntry(time.monotonic() + _CACHE_TTL_SECONDS, model_ids)
        return model_ids

    async def _fetch_model_ids(self, provider_name: str) -> list[str] | None:
        deployment = build_deployment(self._config, DeploymentConfig(provider=provider_name), "")
        if deployment.missing_variable or deployment.base_urls is None:
            return None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await self._fetch_pages(deployment)
        except TRANSPORT_ERRORS:  # one provider's failure must not hide the models of the others
            return None

    async def _fetch_pages(self, deployment: Deployment) -> list[str]:
        is_messages_api = deployment.protocols[0] == "messages" or deployment.provider_name == "anthropic"
        url = deployment.build_url(MODELS_PATH, "messages" if is_messages_api else "responses")
        headers = deployment.build_auth_headers(is_messages_api) | ANTHROPIC_VERSION_HEADERS
        query = {"limit": str(_ANTHROPIC_MAX_PAGE_SIZE)} if is_messages_api else {}
        model_ids = []
        for _ in range(_MAX_PAGE_COUNT):
            async with self._session.get(url, params=query, headers=headers, allow_redirects=False) as response:
                response.raise_for_status()
                page = decode_model_page(redact_bytes(await response.read()))
            model_ids += page.model_ids
            if page.next_cursor in (None, query.get("after_id")):
                break
            query["after_id"] = str(page.next_cursor)
        return model_ids

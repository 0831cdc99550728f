"""The form in which one deployment receives a request: untouched or translated, and revised if it rejects that."""

import re
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

from tracelane.errors import GatewayError
from tracelane.providers.deployments import REJECTION_TTL_SECONDS, Deployment, RevisedOptions
from tracelane.providers.endpoints import COUNT_TOKENS, GENERATION_ENDPOINTS, ApiEndpoint
from tracelane.providers.registry import ApiProtocol
from tracelane.proxy.context import ProxyRequest
from tracelens.llm.codec import Codec, UntranslatableError
from tracelens.llm.json_values import JsonObject
from tracelens.llm.openai_chat import is_stream_usage_rejection
from tracelens.llm.provider_errors import ProviderError
from tracelens.llm.translated_history import (
    TRANSLATION_MARKER,
    clean_chat_history,
    clean_messages_history,
    clean_responses_history,
)

if TYPE_CHECKING:
    from tracelens.llm.translation.adjustments import TranslationOptions
    from tracelens.llm.translation.translator import Translation

# The 404 of a web framework or a reverse proxy. Any other is about the request's content, so the route exists.
_MISSING_ROUTE_MESSAGE = re.compile(
    r"^\W*(?:404\W*)?(?:(?:file |page |resource )?not found\W*)?$|^\s*<|/(?:chat/completions|messages|responses)\b"
    r"|\b(?:no|unknown|invalid|unrecognized) ?(?:such |request )?(?:route|url|path|endpoint|operation)(?!s)"
    r"|\b(?:route|url|path|endpoint) (?:was )?not found",
    re.IGNORECASE,
)
# At this, Anthropic's SDKs send the whole conversation without a thread.
_THREAD_ERROR_DETAILS = {"details": {"error_code": "thread_unsupported_request"}}


class UpstreamRequest(NamedTuple):
    deployment: Deployment
    endpoint: ApiEndpoint
    """In the provider's protocol."""
    body: JsonObject
    adds_stream_usage: bool = False
    """Whether the gateway requests the token usage of a stream that the client requested without it."""
    translation: Translation | None = None
    is_local: bool = False
    """Whether the gateway estimates a token count itself, because the deployment cannot."""
    overrides: JsonObject | None = None
    """The fields that replace those of a body that is not translated, to remove an earlier translation's output."""

    @property
    def adjusted_settings(self) -> list[str]:
        if self.translation:
            return sorted(self.translation.adjusted_settings)
        if self.overrides is None:
            return []
        return ["reasoning", "thinking"] if "thinking" in self.overrides else ["reasoning"]


def build_upstream_request(request: ProxyRequest, deployment: Deployment) -> UpstreamRequest:
    """Raise `untranslatable_request` if no protocol of `deployment` can express `request`."""
    if deployment.has_protocol(request.endpoint.protocol):
        return _build_native_request(request, deployment)
    target_protocol = deployment.find_translation_target(request.endpoint)
    assert target_protocol is not None, "the router lists only deployments that can serve the endpoint"
    return _translate_request(request, deployment, target_protocol)


def revise_upstream_request(
    request: ProxyRequest, sent: UpstreamRequest, error: ProviderError, raw_body: bytes
) -> UpstreamRequest | None:
    """Return a form of `request` that avoids `error`, or None if the gateway's choice of form did not cause it.

    Raise `provider_not_configured` if the server lacks the route to which the request was translated.
    """
    status = error.status or 0
    if sent.translation and not sent.deployment.is_hosted and _is_missing_route(error):
        return _revise_missing_target(request, sent, status)
    if sent.translation:
        from tracelens.llm.translation.revisions import revise_options

        options = revise_options(sent.translation, status, raw_body.decode(errors="replace"))
        assert sent.endpoint.protocol is not None, "only the endpoint of a protocol is translated"
        return _translate_request(request, sent.deployment, sent.endpoint.protocol, options) if options else None
    if sent.adds_stream_usage and is_stream_usage_rejection(status, raw_body):
        return sent._replace(adds_stream_usage=False)
    if sent.endpoint.protocol == "chat" and status in (400, 422) and sent.overrides is None:
        overrides = clean_chat_history(request.body, raw_body)
        return sent._replace(overrides=overrides) if overrides else None
    may_lack_route = sent.endpoint is COUNT_TOKENS or sent.endpoint.protocol in sent.deployment.unconfirmed_protocols
    if may_lack_route and _is_missing_route(error):
        target_protocol = sent.deployment.find_translation_target(request.endpoint)
        return _translate_request(request, sent.deployment, target_protocol) if target_protocol else None
    return None


def remember_success(request: ProxyRequest, original: UpstreamRequest, sent: UpstreamRequest) -> None:
    """Make later requests start in the form of `sent`, which succeeded, and is `original` or a revision of it."""
    deployment = sent.deployment
    if sent.is_local:
        return
    deployment.unconfirmed_protocols.discard(sent.endpoint.protocol)
    if sent is original:
        return
    if sent.translation is None:
        if original.adds_stream_usage and not sent.adds_stream_usage:
            deployment.accepts_stream_options = False
        return
    expires_at = deployment.clock() + REJECTION_TTL_SECONDS
    options = sent.translation.options.select_reusable()
    if original.translation is None:
        deployment.missing_until[original.endpoint.protocol] = expires_at
    if original.translation is None or options != original.translation.options:
        deployment.revised_options[_get_revision_key(request)] = RevisedOptions(options, expires_at)


def _build_native_request(request: ProxyRequest, deployment: Deployment) -> UpstreamRequest:
    protocol = request.endpoint.protocol
    adds_stream_usage = not request.parameters.include_stream_usage and deployment.accepts_stream_options
    overrides = None
    if protocol in ("messages", "responses") and TRANSLATION_MARKER in request.raw_body:
        clean_history = clean_messages_history if protocol == "messages" else clean_responses_history
        overrides = clean_history(request.body) or None
    return UpstreamRequest(deployment, request.endpoint, request.body, adds_stream_usage, overrides=overrides)


def _revise_missing_target(request: ProxyRequest, sent: UpstreamRequest, status: int) -> UpstreamRequest:
    deployment = sent.deployment
    # A custom server in front of Anthropic may have only its OpenAI-compatible API.
    is_assumed = deployment.provider_name == "anthropic" and sent.endpoint.protocol in deployment.unconfirmed_protocols
    if is_assumed and request.endpoint.protocol == "chat":
        return _build_native_request(request, deployment)
    message = (
        f"{deployment} responded with {status} to {sent.endpoint.decoder.path}. "
        "In tracelane.yaml, check its `api_base`, and set `protocols` to those of chat, responses and messages it has."
    )
    raise GatewayError("provider_not_configured", message)


def _is_missing_route(error: ProviderError) -> bool:
    if error.message.startswith("Unexpected endpoint"):  # LM Studio, which sends it with status 200
        return True
    if error.status == HTTPStatus.NOT_FOUND:
        return _MISSING_ROUTE_MESSAGE.search(error.message) is not None
    return error.status in (HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


def _get_revision_key(request: ProxyRequest) -> tuple[str, bool]:
    # Some models reject a reasoning effort only together with tools.
    return request.api_key.id, bool(request.body.get("tools"))


def _get_options(request: ProxyRequest, deployment: Deployment) -> TranslationOptions:
    from tracelens.llm.translation.adjustments import TranslationOptions

    revised = deployment.revised_options.get(_get_revision_key(request))
    if revised and revised.expires_at > deployment.clock():
        return revised.options
    is_openai = deployment.provider_name in ("openai", "azure")
    return TranslationOptions(deployment.model, use_max_completion_tokens=is_openai and deployment.is_hosted)


def _translate_request(
    request: ProxyRequest, deployment: Deployment, protocol: ApiProtocol, options: TranslationOptions | None = None
) -> UpstreamRequest:
    if request.endpoint is COUNT_TOKENS:
        return UpstreamRequest(deployment, request.endpoint, request.body, is_local=True)
    from tracelens.llm.translation.translator import create_translation

    options = options or _get_options(request, deployment)
    endpoint = GENERATION_ENDPOINTS[protocol]
    client_codec = request.endpoint.decoder
    assert isinstance(client_codec, Codec) and isinstance(endpoint.decoder, Codec), "both are generation endpoints"
    try:
        translation = create_translation(client_codec, endpoint.decoder, request.body, options)
    except UntranslatableError as error:
        message = f"{deployment} is called with the {protocol} protocol (`protocols` in tracelane.yaml). {error}"
        details = {"param": error.field, **(_THREAD_ERROR_DETAILS if "thread" in request.body else {})}
        raise GatewayError("untranslatable_request", message, details=details) from None
    return UpstreamRequest(deployment, endpoint, translation.provider_body, translation=translation)

"""Keeps a request that refers to a provider's stored state within its tenant, and at the account that has the state."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.providers.deployments import Deployment
from tracelane.providers.endpoints import CONVERSATION
from tracelane.providers.routing import Router
from tracelane.proxy.context import FinishedCall, ProxyRequest
from tracelane.store.database import Database
from tracelane.store.provider_resources import OwnedResources, ResourceOwner, find_owners, has_other_tenant
from tracelane.traces.redaction import sanitize_text
from tracelens.llm.responses_state import (
    THREAD_FIELD,
    ReferenceKind,
    ResourceReference,
    find_references,
    find_thread_references,
    get_conversation_id,
)

MODEL_HEADER = "x-tracelane-model"
"""Selects the deployment of a request that names no model, such as one that creates a conversation."""

_PATH_FIELD = "the URL"


async def route_with_affinity(request: ProxyRequest, router: Router, database: Database) -> list[Deployment]:
    """Return the deployments for a request of the Responses protocol, or a Messages request with a thread.

    Raise `resource_not_found` if it refers to an id that its tenant may not use.
    """
    is_responses = request.endpoint.protocol == "responses"
    references = find_references(request.body) if is_responses else find_thread_references(request.body)
    if resource_id := request.resource and request.resource.id:
        references.insert(0, ResourceReference(resource_id, ReferenceKind.STORED, _PATH_FIELD))
    owner = await database.read(_find_state_owner, references, request.api_key.tenant_id) if references else None
    model = request.parameters.model
    if resource_id or (owner and not model):
        deployment = router.find_account_deployment(owner.account, owner.model) if owner and owner.account else None
        if deployment is None:
            message = f"The provider account of the id in {references[0].field} is no longer in the gateway's config."
            raise GatewayError("resource_not_found", message)
        return [deployment]
    model = model or request.headers.get(MODEL_HEADER, "")
    if not model:
        return [_get_default_deployment(router)]
    deployments = router.route(model, request.endpoint, request.allow_fallbacks)
    if owner is None:
        return deployments
    is_stateless = all(reference.field.startswith("input[") for reference in references)
    return _select_account_deployments(deployments, owner, is_stateless)


def list_owned_resources(
    call: FinishedCall, resource_ids: set[str], encrypted_contents: Mapping[str, bytes]
) -> list[OwnedResources]:
    """Return `resource_ids`, which the client of `call` received, with their owner."""
    request = call.request
    attempt = call.attempts[-1]
    conversation_id = get_conversation_id(request.body)
    if request.endpoint is CONVERSATION and request.resource:
        conversation_id = request.resource.id or ""
    if conversation_id and attempt.error is None:  # a conversation that is in use must not expire
        resource_ids = resource_ids | {conversation_id}
    if not resource_ids:
        return []
    account = attempt.deployment.account if attempt.decoder is request.endpoint.decoder else None
    owner = ResourceOwner(request.api_key.tenant_id, account, sanitize_text(attempt.deployment.model))
    return [OwnedResources(resource_ids, owner, encrypted_contents, request.trace_id)]


def _find_state_owner(
    connection: Connection, references: Sequence[ResourceReference], tenant_id: str
) -> ResourceOwner | None:
    """Return the owner of the first of `references` that binds the request to one account."""
    owners = find_owners(connection, [reference.id for reference in references], tenant_id)
    unrecorded_reference = None
    for reference in references:
        owner = owners.get(reference.id)
        if reference.field == _PATH_FIELD and not (owner and owner.account):
            raise _build_not_found_error(reference)
        if owner and owner.tenant_id != tenant_id:
            raise _build_not_found_error(reference)
        if owner is None and reference.kind is ReferenceKind.STORED:
            unrecorded_reference = reference
    # An id without a row is older than the table, has expired, or was created without the gateway. It could be
    # another tenant's, unless there is none.
    if unrecorded_reference and has_other_tenant(connection, tenant_id):
        raise _build_not_found_error(unrecorded_reference)
    binding_owners = (
        owners.get(reference.id) for reference in references if reference.kind is not ReferenceKind.INLINE
    )
    return next((owner for owner in binding_owners if owner and owner.account), None)


def _select_account_deployments(
    deployments: list[Deployment], owner: ResourceOwner, is_stateless: bool
) -> list[Deployment]:
    """Return the deployments of the owner's account, with its model first.

    If there are none, return all: the account may have a new URL or key variable, and only the provider can tell.
    If `is_stateless`, the translated deployments keep their positions, because they omit OpenAI's reasoning.
    """
    matches = [deployment for deployment in deployments if deployment.account == owner.account]
    if not matches:
        return deployments
    sorted_matches = iter(sorted(matches, key=lambda deployment: deployment.model != owner.model))
    return [
        next(sorted_matches) if deployment in matches else deployment
        for deployment in deployments
        if deployment in matches or (is_stateless and not deployment.has_protocol("responses"))
    ]


def _get_default_deployment(router: Router) -> Deployment:
    if deployment := router.find_default_responses_deployment():
        return deployment
    message = f"The request names no model, and no deployment has the Responses API. Name a model in {MODEL_HEADER}."
    raise GatewayError("provider_not_configured", message)


def _build_not_found_error(reference: ResourceReference) -> GatewayError:
    # The message is the same for an unknown id and for another tenant's, so it does not reveal which ids exist.
    message = f"The id in {reference.field} is not one that a provider stored for this tenant, or it has expired."
    details: dict[str, object] = {} if reference.field == _PATH_FIELD else {"param": reference.field}
    if reference.field == THREAD_FIELD:  # at this, Anthropic's SDKs send the whole conversation in a new thread
        details["details"] = {"error_code": "thread_not_found"}
    return GatewayError("resource_not_found", message, details=details)

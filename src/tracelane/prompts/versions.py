"""Creating, finding and serving prompt versions. A version is immutable, and is never deleted."""

import re
from uuid import uuid4

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.prompts.names import PROMPT_NAME_PATTERN, PROMPT_NAME_RULE
from tracelane.prompts.schemas import CreateVersionRequest
from tracelane.store.keys import ApiKey
from tracelane.store.ledger import append_event
from tracelane.store.prompts import (
    DecisionAction,
    DecisionOutcome,
    PromptDecision,
    PromptVersion,
    ServedVersion,
    decision_repository,
    get_latest_version_numbers,
    policy_repository,
    served_version_repository,
    version_repository,
)
from tracelane.store.repository import get_time_us
from tracelens.core.record import compute_sha256
from tracelens.support.errors import InputError, suggest_closest

_VERSION_NUMBER_PATTERN = re.compile("[0-9]{1,9}")


def create_version(
    connection: Connection, api_key: ApiKey, prompt: str, request: CreateVersionRequest
) -> PromptVersion:
    """Create a version of `prompt`, and serve it in staging unless staging has a policy.

    The call is idempotent: if it would only repeat the latest version, it returns that version.
    """
    if not PROMPT_NAME_PATTERN.fullmatch(prompt):
        raise InputError(PROMPT_NAME_RULE)
    prompt_filter = {"tenant_id": api_key.tenant_id, "prompt": prompt}
    has_staging_policy = policy_repository.find_one(connection, env="staging", **prompt_filter) is not None
    version = PromptVersion(
        id=str(uuid4()),
        tenant_id=api_key.tenant_id,
        prompt=prompt,
        number=version_repository.get_next_number(connection, "number", **prompt_filter),
        content=request.content,
        sha256=compute_sha256(request.content),
        model_pin=request.model_pin,
        template_variables=sorted(set(request.template_variables or ())),
        actor=api_key.id,
        created_us=get_time_us(),
    )
    duplicate = _find_identical_latest_version(connection, version)
    if duplicate and (has_staging_policy or _is_served(connection, duplicate, "staging")):
        return duplicate
    version_repository.insert(connection, version)
    if not has_staging_policy:
        record_decision(
            connection, api_key, version, action="create", outcome="created", from_env="staging", to_env="staging"
        )
    payload = {
        **build_version_reference(version),
        "model_pin": version.model_pin,
        "serves": None if has_staging_policy else "staging",
    }
    append_event(connection, api_key.tenant_id, api_key.id, "prompt.version_created", payload)
    return version


def record_decision(
    connection: Connection,
    api_key: ApiKey,
    version: PromptVersion,
    *,
    action: DecisionAction,
    outcome: DecisionOutcome,
    from_env: str,
    to_env: str,
    eval_run_id: str | None = None,
    notes: str = "",
) -> PromptDecision:
    """Store a decision and, unless it is blocked, serve `version` in `to_env`. No other function serves a version."""
    prompt_filter = {"tenant_id": api_key.tenant_id, "prompt": version.prompt}
    previously_served = served_version_repository.find_one(connection, env=to_env, **prompt_filter)
    decision = PromptDecision(
        id=str(uuid4()),
        tenant_id=api_key.tenant_id,
        prompt=version.prompt,
        number=decision_repository.get_next_number(connection, "number", **prompt_filter),
        action=action,
        outcome=outcome,
        from_env=from_env,
        to_env=to_env,
        from_version_id=previously_served.version_id if previously_served else None,
        to_version_id=version.id,
        eval_run_id=eval_run_id,
        notes=notes,
        actor=api_key.id,
        at_us=get_time_us(),
    )
    decision_repository.insert(connection, decision)
    if not decision.is_blocked:
        served = ServedVersion(api_key.tenant_id, version.prompt, to_env, version.id, decision.id, decision.at_us)
        served_version_repository.upsert(connection, served)
    return decision


def withdraw_prompt(connection: Connection, api_key: ApiKey, prompt: str) -> None:
    """Stop serving `prompt` in all environments. Versions, history and policies remain, so this bypasses no policy."""
    if served_version_repository.find_one(connection, tenant_id=api_key.tenant_id, prompt=prompt):
        served_version_repository.delete(connection, tenant_id=api_key.tenant_id, prompt=prompt)
        append_event(connection, api_key.tenant_id, api_key.id, "prompt.deleted", {"prompt": prompt})


def get_version(connection: Connection, tenant_id: str, prompt: str, reference: str) -> PromptVersion:
    """Return the version whose id or number is `reference`. Raise `GatewayError` if it does not exist."""
    is_number = _VERSION_NUMBER_PATTERN.fullmatch(reference)
    version_filter = {"number": int(reference)} if is_number else {"id": reference.lower()}
    if version := version_repository.find_one(connection, tenant_id=tenant_id, prompt=prompt, **version_filter):
        return version
    require_prompt(connection, tenant_id, prompt)
    message = f"{prompt} has no version {reference[:64]}. `tlane prompt versions {prompt}` lists them."
    raise GatewayError("version_not_found", message)


def get_served_version(connection: Connection, tenant_id: str, prompt: str, env: str) -> PromptVersion:
    """Return the version that `env` serves. Raise `GatewayError` if it serves none."""
    if served := served_version_repository.find_one(connection, tenant_id=tenant_id, prompt=prompt, env=env):
        return get_version(connection, tenant_id, prompt, served.version_id)
    require_prompt(connection, tenant_id, prompt)
    raise GatewayError("nothing_served", f"No version of {prompt} is in {env}.")


def require_prompt(connection: Connection, tenant_id: str, prompt: str) -> None:
    """Raise `GatewayError` unless `prompt` has a version."""
    if version_repository.find_one(connection, tenant_id=tenant_id, prompt=prompt):
        return
    prompt_names = get_latest_version_numbers(connection, tenant_id).keys()
    hint = suggest_closest(prompt[:128], prompt_names) or " `tlane prompt create` creates one."
    raise GatewayError("prompt_not_found", f"There is no prompt {prompt[:128]!r}.{hint}")


def build_version_reference(version: PromptVersion) -> dict[str, object]:
    """Return the fields that identify `version` in a ledger payload."""
    return {
        "prompt": version.prompt,
        "version_id": version.id,
        "version_number": version.number,
        "prompt_sha256": version.sha256,
    }


def _find_identical_latest_version(connection: Connection, version: PromptVersion) -> PromptVersion | None:
    """Return the latest stored version if its content and settings equal those of the unstored `version`."""
    latest = version_repository.find_one(
        connection, tenant_id=version.tenant_id, prompt=version.prompt, number=version.number - 1
    )
    is_duplicate = (
        latest is not None
        and latest.content == version.content
        and latest.model_pin == version.model_pin
        and latest.template_variables == version.template_variables
    )
    return latest if is_duplicate else None


def _is_served(connection: Connection, version: PromptVersion, env: str) -> bool:
    served = served_version_repository.find_one(connection, tenant_id=version.tenant_id, prompt=version.prompt, env=env)
    return served is not None and served.version_id == version.id

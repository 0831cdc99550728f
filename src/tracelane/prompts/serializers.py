"""The JSON representations of prompts, versions, decisions and environments."""

from collections import defaultdict
from typing import Any
from uuid import UUID, uuid5

from sqlalchemy import Connection

from tracelane.prompts.names import ENVIRONMENTS
from tracelane.prompts.versions import require_prompt
from tracelane.store.prompts import (
    EnvironmentPolicy,
    PromptDecision,
    PromptVersion,
    ServedVersion,
    decision_repository,
    get_latest_version_numbers,
    get_serving_history,
    get_version_numbers,
    list_release_decisions,
    list_served_versions,
    policy_repository,
    served_version_repository,
    version_repository,
)


def serialize_version(version: PromptVersion) -> dict[str, Any]:
    return {
        "prompt_version_id": version.id,
        "prompt_id": _compute_prompt_id(version.tenant_id, version.prompt),
        "name": version.prompt,
        "version_number": version.number,
        "content": version.content,
        "model_pin": version.model_pin,
        "template_variables": version.template_variables,
        "sha256_hex": version.sha256,
        "created_at_ms": version.created_us // 1000,
    }


def serialize_decision(decision: PromptDecision, version_numbers: dict[str, int]) -> dict[str, Any]:
    """Return the JSON fields of `decision`. `version_numbers` maps the prompt's version ids to their numbers."""
    return {
        "action": decision.action,
        "from_env": decision.from_env,
        "to_env": decision.to_env,
        "from_version_id": decision.from_version_id,
        "to_version_id": decision.to_version_id,
        "eval_run_id": decision.eval_run_id,
        "notes": decision.notes,
        "actor": decision.actor,
        "kind": "promotion",
        "promotion_id": decision.id,
        "decision": decision.outcome,
        "from_version_number": version_numbers.get(decision.from_version_id or ""),
        "to_version_number": version_numbers[decision.to_version_id],
        "at_micros": decision.at_us,
    }


def list_prompts(connection: Connection, tenant_id: str) -> list[dict[str, Any]]:
    """Return the prompts that at least one environment serves, ordered by name."""
    served_by_prompt = defaultdict(list)
    for served, version_number in list_served_versions(connection, tenant_id):
        served_by_prompt[served.prompt].append((served, version_number))
    latest_numbers = get_latest_version_numbers(connection, tenant_id)
    return [
        _serialize_prompt(tenant_id, prompt, latest_numbers[prompt], served_by_prompt[prompt])
        for prompt in sorted(served_by_prompt)
    ]


def list_versions(connection: Connection, tenant_id: str, prompt: str, limit: int) -> list[dict[str, Any]]:
    """Return up to `limit` versions of `prompt`, newest first."""
    require_prompt(connection, tenant_id, prompt)
    versions = version_repository.list_descending(connection, "number", limit, tenant_id=tenant_id, prompt=prompt)
    return serialize_versions_with_environments(connection, versions)


def serialize_versions_with_environments(connection: Connection, versions: list[PromptVersion]) -> list[dict[str, Any]]:
    """Serialize one or more `versions` of the same prompt, each with the environments that serve it."""
    prompt_filter = {"tenant_id": versions[0].tenant_id, "prompt": versions[0].prompt}
    envs_by_version_id = defaultdict(list)
    for served in served_version_repository.list_descending(connection, "env", None, **prompt_filter):
        envs_by_version_id[served.version_id].append(served.env)
    return [serialize_version(version) | {"environments": envs_by_version_id[version.id]} for version in versions]


def list_release_history(connection: Connection, tenant_id: str, prompt: str, limit: int) -> list[dict[str, Any]]:
    """Return up to `limit` promotion and rollback decisions, newest first."""
    require_prompt(connection, tenant_id, prompt)
    version_numbers = get_version_numbers(connection, tenant_id, prompt)
    decisions = list_release_decisions(connection, tenant_id, prompt, limit)
    return [serialize_decision(decision, version_numbers) for decision in decisions]


def list_environments(connection: Connection, tenant_id: str, prompt: str) -> list[dict[str, Any]]:
    """Return each environment's current decision, policy and rollback targets, in the order of `ENVIRONMENTS`."""
    require_prompt(connection, tenant_id, prompt)
    version_numbers = get_version_numbers(connection, tenant_id, prompt)
    return [_serialize_environment(connection, tenant_id, prompt, env, version_numbers) for env in ENVIRONMENTS]


def _serialize_prompt(
    tenant_id: str, prompt: str, latest_number: int, served_versions: list[tuple[ServedVersion, int]]
) -> dict[str, Any]:
    numbers_by_env = {served.env: version_number for served, version_number in served_versions}
    active_envs = [env for env in reversed(ENVIRONMENTS) if env in numbers_by_env]
    return {
        "name": prompt,
        "prompt_id": _compute_prompt_id(tenant_id, prompt),
        "versions": latest_number,
        "latest_version": latest_number,
        "active": [{"env": env, "version_number": numbers_by_env[env]} for env in active_envs],
        "updated_at_ms": max(served.since_us for served, _ in served_versions) // 1000,
    }


def _serialize_environment(
    connection: Connection, tenant_id: str, prompt: str, env: str, version_numbers: dict[str, int]
) -> dict[str, Any]:
    served = served_version_repository.find_one(connection, tenant_id=tenant_id, prompt=prompt, env=env)
    policy = policy_repository.find_one(connection, tenant_id=tenant_id, prompt=prompt, env=env)
    serving_history = get_serving_history(connection, tenant_id, prompt, env)
    decision = None
    if served:
        decision = decision_repository.find_one(connection, id=served.decision_id)
        serving_history.pop(served.version_id, None)
    # The sort is stable: most recently served first, with rolled-back versions last.
    rollback_target_ids = sorted(serving_history, key=lambda version_id: serving_history[version_id])
    return {
        "env": env,
        "decision": serialize_decision(decision, version_numbers) if decision else None,
        "policy": _serialize_policy(policy) if policy else None,
        "served_before": [
            {"version_number": version_numbers[version_id], "was_rolled_back": serving_history[version_id]}
            for version_id in rollback_target_ids
        ],
    }


def _serialize_policy(policy: EnvironmentPolicy) -> dict[str, Any]:
    return {
        "min_threshold": policy.min_threshold,
        "max_error_rate": policy.max_error_rate,
        "dataset_id": policy.dataset_id,
        "assertions_sha256": policy.assertions_sha256,
        "require_against": policy.require_against,
    }


def _compute_prompt_id(tenant_id: str, prompt: str) -> str:
    return str(uuid5(UUID(tenant_id), prompt))

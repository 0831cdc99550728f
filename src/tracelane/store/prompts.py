"""Prompt versions, the version that each environment serves, release decisions and promotion policies."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, func, select

from tracelane.store.repository import Repository
from tracelane.store.schema import prompt_decisions, prompt_policies, prompt_versions, served_versions

DecisionAction = Literal["create", "promote", "rollback"]
DecisionOutcome = Literal["created", "promoted", "manual_override", "blocked_by_eval", "blocked_by_policy"]


@dataclass
class PromptVersion:
    id: str
    tenant_id: str
    prompt: str
    number: int
    content: str
    sha256: str
    model_pin: str | None
    template_variables: list[str]
    actor: str
    created_us: int


@dataclass
class PromptDecision:
    """A request to serve a version in `to_env`, and its outcome. Blocked requests are stored too."""

    id: str
    tenant_id: str
    prompt: str
    number: int
    action: DecisionAction
    outcome: DecisionOutcome
    from_env: str
    to_env: str
    from_version_id: str | None
    to_version_id: str
    eval_run_id: str | None
    notes: str
    actor: str
    at_us: int

    @property
    def is_blocked(self) -> bool:
        return self.outcome.startswith("blocked")


@dataclass
class ServedVersion:
    tenant_id: str
    prompt: str
    env: str
    version_id: str
    decision_id: str
    since_us: int


@dataclass
class EnvironmentPolicy:
    """The requirements on an eval run that authorizes a promotion to `env`."""

    tenant_id: str
    prompt: str
    env: str
    min_threshold: float | None
    max_error_rate: float
    dataset_id: str | None
    assertions_sha256: str | None
    require_against: bool


version_repository = Repository(prompt_versions, PromptVersion)
decision_repository = Repository(prompt_decisions, PromptDecision)
served_version_repository = Repository(served_versions, ServedVersion)
policy_repository = Repository(prompt_policies, EnvironmentPolicy)


def get_version_numbers(connection: Connection, tenant_id: str, prompt: str) -> dict[str, int]:
    """Return the version numbers of `prompt`, by version id."""
    query = select(prompt_versions.c.id, prompt_versions.c.number).filter_by(tenant_id=tenant_id, prompt=prompt)
    return {row.id: row.number for row in connection.execute(query)}


def get_latest_version_numbers(connection: Connection, tenant_id: str) -> dict[str, int]:
    """Return the highest version number of each prompt, by prompt name."""
    query = (
        select(prompt_versions.c.prompt, func.max(prompt_versions.c.number))
        .filter_by(tenant_id=tenant_id)
        .group_by(prompt_versions.c.prompt)
    )
    return dict(connection.execute(query).all())


def list_served_versions(connection: Connection, tenant_id: str) -> list[tuple[ServedVersion, int]]:
    """Return every served version of the tenant, paired with its version number."""
    query = (
        served_version_repository.build_query(tenant_id=tenant_id)
        .join(prompt_versions, prompt_versions.c.id == served_versions.c.version_id)
        .add_columns(prompt_versions.c.number)
    )
    return [(ServedVersion(*fields), number) for *fields, number in connection.execute(query)]


def list_release_decisions(connection: Connection, tenant_id: str, prompt: str, limit: int) -> list[PromptDecision]:
    """Return up to `limit` promotion and rollback decisions, newest first."""
    query = (
        decision_repository.build_query(tenant_id=tenant_id, prompt=prompt)
        .where(prompt_decisions.c.action != "create")
        .order_by(prompt_decisions.c.number.desc())
        .limit(limit)
    )
    return decision_repository.fetch_all(connection, query)


def find_latest_promotion(
    connection: Connection, tenant_id: str, prompt: str, env: str, **filters: str
) -> PromptDecision | None:
    """Return the latest decision that matches `filters` in which an eval run authorized a promotion to `env`."""
    decisions = decision_repository.list_descending(
        connection, "number", 1, tenant_id=tenant_id, prompt=prompt, to_env=env, outcome="promoted", **filters
    )
    return decisions[0] if decisions else None


def get_serving_history(connection: Connection, tenant_id: str, prompt: str, env: str) -> dict[str, bool]:
    """Map the id of each version that `env` has served to whether a rollback last replaced it, most recent first."""
    query = (
        select(prompt_decisions.c.to_version_id, prompt_decisions.c.action)
        .filter_by(tenant_id=tenant_id, prompt=prompt, to_env=env)
        .where(~prompt_decisions.c.outcome.startswith("blocked"))
        .order_by(prompt_decisions.c.number.desc())
    )
    was_rolled_back: dict[str, bool] = {}
    following_action = None
    for row in connection.execute(query):
        was_rolled_back.setdefault(row.to_version_id, following_action == "rollback")
        following_action = row.action
    return was_rolled_back

"""Promotion and rollback decisions. Each one, blocked or not, is stored and appended to the ledger with its notes."""

from typing import Any

from sqlalchemy import Connection

from tracelane.errors import GatewayError
from tracelane.evals.model_pins import describe_model_mismatch, satisfies_model_pin
from tracelane.prompts.schemas import PromotionRequest, RollbackRequest
from tracelane.prompts.serializers import serialize_decision
from tracelane.prompts.versions import get_version, record_decision
from tracelane.providers.routing import Router
from tracelane.releases.policy import find_policy_violation
from tracelane.store.evals import EvalRun, run_repository
from tracelane.store.keys import ApiKey
from tracelane.store.ledger import append_event
from tracelane.store.prompts import (
    DecisionOutcome,
    PromptDecision,
    PromptVersion,
    get_serving_history,
    get_version_numbers,
    served_version_repository,
)
from tracelane.traces.redaction import sanitize_text

_RUN_STATUS_DESCRIPTIONS = {"running": "is still running", "failed": "failed", "errored": "has no verdict"}
_FIELDS_OMITTED_FROM_LEDGER = ("kind", "actor", "at_micros")


def promote_version(
    connection: Connection, router: Router, api_key: ApiKey, prompt: str, request: PromotionRequest
) -> dict[str, Any]:
    """Evaluate and record the promotion in `request`. Return the serialized decision, which may be blocked."""
    version = get_version(connection, api_key.tenant_id, prompt, request.to_version_id)
    outcome, notes = _evaluate_promotion(connection, router, version, request)
    decision = record_decision(
        connection,
        api_key,
        version,
        action="promote",
        outcome=outcome,
        from_env=request.from_env,
        to_env=request.to_env,
        eval_run_id=str(request.eval_run_id) if request.eval_run_id else None,
        notes=sanitize_text(notes),
    )
    return _append_decision_event(connection, decision, version)


def roll_back_version(connection: Connection, api_key: ApiKey, prompt: str, request: RollbackRequest) -> dict[str, Any]:
    """Record the rollback in `request`, which is blocked unless the environment has served that version before."""
    version = get_version(connection, api_key.tenant_id, prompt, request.to_version_id)
    outcome: DecisionOutcome
    if version.id in get_serving_history(connection, api_key.tenant_id, prompt, request.env):
        outcome = "manual_override"
        notes = sanitize_text((request.reason or "").strip())
    else:
        outcome = "blocked_by_policy"
        notes = f"{request.env} has never served version {version.number}. Promote it."
    decision = record_decision(
        connection,
        api_key,
        version,
        action="rollback",
        outcome=outcome,
        from_env=request.env,
        to_env=request.env,
        notes=notes,
    )
    return _append_decision_event(connection, decision, version)


def get_rejection_error(serialized_decision: dict[str, Any]) -> GatewayError | None:
    """Return the error for a blocked decision. Raising it inside the transaction would roll back the record."""
    outcome = serialized_decision["decision"]
    return GatewayError(outcome, serialized_decision["notes"]) if outcome.startswith("blocked") else None


def _evaluate_promotion(
    connection: Connection, router: Router, version: PromptVersion, request: PromotionRequest
) -> tuple[DecisionOutcome, str]:
    """Return the decision's outcome and notes."""
    if override_reason := (request.override_reason or "").strip():
        return "manual_override", override_reason
    if not request.eval_run_id:
        return "blocked_by_policy", "A promotion requires a passing eval run of this version, or an override reason."
    run = run_repository.find_one(connection, tenant_id=version.tenant_id, id=str(request.eval_run_id))
    if run is None:
        return "blocked_by_eval", "There is no eval run with that id."
    env = request.to_env
    served = served_version_repository.find_one(connection, tenant_id=version.tenant_id, prompt=version.prompt, env=env)
    served_version_id = served.version_id if served else None
    if reason := _check_eval_run(router, run, version):
        return "blocked_by_eval", reason
    if run.against_env == env and served_version_id not in (None, run.against_version_id, version.id):
        return "blocked_by_eval", f"The run was compared with a version that {env} no longer serves."
    if violation := find_policy_violation(connection, run, env, served_version_id):
        return "blocked_by_policy", f"{env} requires {violation}."
    return "promoted", ""


def _check_eval_run(router: Router, run: EvalRun, version: PromptVersion) -> str | None:
    """Return the reason that `run` is no evidence for `version`, or None if it is."""
    if run.version_id != version.id:
        return f"The run tested version {run.version_number} of {run.prompt}, not this version."
    if run.status != "passed":
        return f"The run {_RUN_STATUS_DESCRIPTIONS[run.status]}."
    if not satisfies_model_pin(router, run.model, version.model_pin):
        return f"The run cannot promote this version: {describe_model_mismatch(run.model, version.model_pin)}."
    return None


def _append_decision_event(connection: Connection, decision: PromptDecision, version: PromptVersion) -> dict[str, Any]:
    """Append `decision` to the ledger, and return it serialized."""
    version_numbers = get_version_numbers(connection, decision.tenant_id, decision.prompt)
    serialized_decision = serialize_decision(decision, version_numbers)
    payload = {name: value for name, value in serialized_decision.items() if name not in _FIELDS_OMITTED_FROM_LEDGER}
    payload["prompt"] = version.prompt
    payload["prompt_sha256"] = version.sha256
    append_event(connection, decision.tenant_id, decision.actor, "eval.verdict", payload)
    return serialized_decision

"""An environment's policy: the requirements on the eval run that authorizes a promotion."""

from statistics import fmean

from sqlalchemy import Connection

from tracelane.datasets.service import find_latest_snapshot, get_dataset
from tracelane.prompts.names import EnvironmentName
from tracelane.prompts.schemas import PromotionRequirements
from tracelane.prompts.versions import require_prompt
from tracelane.store.datasets import dataset_repository
from tracelane.store.evals import EvalRun, run_repository
from tracelane.store.keys import ApiKey
from tracelane.store.ledger import append_event
from tracelane.store.prompts import EnvironmentPolicy, find_latest_promotion, policy_repository
from tracelens.gate.policy import DEFAULT_MAX_ERROR_RATE
from tracelens.statistics.descriptive import FLOAT_TOLERANCE
from tracelens.support.formatting import format_percent


def set_policy(
    connection: Connection,
    api_key: ApiKey,
    prompt: str,
    env: EnvironmentName,
    requirements: PromotionRequirements | None,
) -> None:
    """Replace the policy of `env`, or delete it if `requirements` is None, and record the change in the ledger."""
    tenant_id = api_key.tenant_id
    require_prompt(connection, tenant_id, prompt)
    if requirements is None:
        policy_fields = None
        policy_repository.delete(connection, tenant_id=tenant_id, prompt=prompt, env=env)
    else:
        if requirements.dataset_id:
            get_dataset(connection, tenant_id, requirements.dataset_id)  # raises if the dataset does not exist
        policy_fields = requirements.model_dump()
        policy_repository.upsert(connection, EnvironmentPolicy(tenant_id, prompt, env, **policy_fields))
    payload = {"prompt": prompt, "env": env, "policy": policy_fields}
    append_event(connection, tenant_id, api_key.id, "prompt.policy_set", payload)


def find_policy_violation(connection: Connection, run: EvalRun, env: str, served_version_id: str | None) -> str | None:
    """Return a description of the first requirement of `env` that `run` violates, or None if it meets all."""
    policy = policy_repository.find_one(connection, tenant_id=run.tenant_id, prompt=run.prompt, env=env)
    if policy and policy.min_threshold is not None:
        violation = _check_threshold(run, policy.min_threshold)
    else:
        violation = check_default_threshold(run, _find_authorizing_run(connection, run, env, served_version_id))
    violation = violation or _check_error_rate(run, policy.max_error_rate if policy else DEFAULT_MAX_ERROR_RATE)
    if violation or policy is None:
        return violation
    return (
        _check_assertions(policy, run)
        or _check_dataset(connection, policy, run)
        or _check_comparison(policy, run, served_version_id)
    )


def check_default_threshold(run: EvalRun, authorizing_run: EvalRun | None) -> str | None:
    """Apply the requirement of an environment without `min_threshold`, which `authorizing_run` last promoted to."""
    if run.threshold == 0:
        return "a threshold above 0, but the run had 0, which every output meets"
    if authorizing_run is None:
        return None
    min_threshold = _compute_effective_threshold(authorizing_run)
    if min_threshold and (violation := _check_threshold(run, min_threshold)):
        return (
            f"{violation}. That is the threshold with which version {authorizing_run.version_number} was promoted; "
            "`tlane prompt policy --min-threshold` sets another"
        )
    return None


def _find_authorizing_run(
    connection: Connection, run: EvalRun, env: str, served_version_id: str | None
) -> EvalRun | None:
    """Return the run that promoted the served version to `env`, or else the last run that promoted any version.

    An override exempts one version, so it does not lower the threshold for the next.
    """
    environment = (run.tenant_id, run.prompt, env)
    decision = None
    if served_version_id:
        decision = find_latest_promotion(connection, *environment, to_version_id=served_version_id)
    decision = decision or find_latest_promotion(connection, *environment)
    return run_repository.find_one(connection, id=decision.eval_run_id) if decision else None


def _compute_effective_threshold(run: EvalRun) -> float | None:
    """Return the lowest mean score with which `run` could pass, or None if it was only compared with baselines."""
    if run.threshold is not None or run.source == "tracelens":
        return run.threshold
    # Every assertion had to pass, which only a judge can do with a score below 1.
    # For assertions with a `type`, and those of cases, a score below 1 is stored as the threshold.
    min_scores = [assertion.get("min_score", 1) for assertion in run.assertions if "kind" in assertion]
    return fmean(min_scores or [1])


def _check_threshold(run: EvalRun, min_threshold: float) -> str | None:
    threshold = _compute_effective_threshold(run)
    if (threshold or 0) >= min_threshold - FLOAT_TOLERANCE:
        return None
    actual_threshold = "none" if threshold is None else f"{threshold:g}"
    return f"a threshold of at least {min_threshold:g}, but the run had {actual_threshold}"


def _check_comparison(policy: EnvironmentPolicy, run: EvalRun, served_version_id: str | None) -> str | None:
    if not policy.require_against or served_version_id in (None, run.version_id, run.against_version_id):
        return None
    return f"a comparison with the version that it serves. Use `tlane eval run --against {policy.env}`"


def _check_error_rate(run: EvalRun, max_error_rate: float) -> str | None:
    error_rate = run.error_rate or 0
    if error_rate > max_error_rate + FLOAT_TOLERANCE:
        return (
            f"at most {format_percent(max_error_rate)} errors, but the run had {format_percent(error_rate)}. "
            "`tlane prompt policy --max-error-rate` sets another limit"
        )
    return None


def _check_assertions(policy: EnvironmentPolicy, run: EvalRun) -> str | None:
    if policy.assertions_sha256 in (None, run.assertions_sha256):
        return None
    if run.source == "tracelens":
        return "the assertions of one suite file, but a `tracelens` run has graders instead"
    return "the assertions of one suite file, but the run had other assertions"


def _check_dataset(connection: Connection, policy: EnvironmentPolicy, run: EvalRun) -> str | None:
    dataset = dataset_repository.find_one(connection, id=policy.dataset_id) if policy.dataset_id else None
    if dataset is None:
        return None
    latest_snapshot = find_latest_snapshot(connection, dataset)
    if latest_snapshot and latest_snapshot.sha256 == run.cases_sha256:
        return None
    actual_cases = "an older one" if run.dataset_id == dataset.id else "other cases"
    return f"a run on the newest snapshot of {dataset.name}, but the run used {actual_cases}"

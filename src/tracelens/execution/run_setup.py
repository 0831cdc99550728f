"""The steps before a run's first trial: validating its inputs, and recording its provenance."""

from collections.abc import Sequence

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.grader import Grader
from tracelens.core.grader_identity import hash_model_settings
from tracelens.core.provenance import (
    SIMULATED_USER_KEY,
    Candidate,
    Component,
    Measurement,
    ModelHashes,
    RunnerSettings,
    RunProvenance,
)
from tracelens.core.task import DEFAULT_TIMEOUT_SECONDS, EvalSet, Task, require_unique
from tracelens.core.task_hashes import hash_eval_set
from tracelens.execution.adapters import AgentAdapter
from tracelens.execution.config import RunnerConfig
from tracelens.graders.validation import GradersByTask, validate_graders
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list
from tracelens.support.imports import get_class_path
from tracelens.support.redaction import register_environment_secrets, register_public_names


def validate_run_inputs(
    eval_set: EvalSet, graders: Sequence[Grader], assertion_graders: GradersByTask, adapter: AgentAdapter | None = None
) -> None:
    """Raise `InputError` for a duplicate id, or an invalid task or grader. Exempt the ids from redaction."""
    register_environment_secrets()
    ids_by_kind = {
        "task": [task.task_id for task in eval_set.tasks],
        "grader": [grader.grader_id for grader in graders],
    }
    for kind, ids in ids_by_kind.items():
        require_unique(ids, kind)
        register_public_names(ids)
    for task_id, task_graders in assertion_graders.items():
        grader_ids = ids_by_kind["grader"] + [grader.grader_id for grader in task_graders]
        try:
            require_unique(grader_ids, "grader")
        except InputError as error:
            raise InputError(f"The assertions of the task {task_id!r}: {error}") from None
    register_public_names({grader.grader_id for task_graders in assertion_graders.values() for grader in task_graders})
    components: list[Grader | AgentAdapter] = list(graders)
    if isinstance(adapter, AgentAdapter):  # a duck-typed adapter need not have `check_task`
        components.append(adapter)
    for component in components:
        for task in eval_set.tasks:
            component.check_task(task)
    validate_graders(graders, eval_set, assertion_graders)


def reject_unapplied_defaults(eval_set: EvalSet, graders: Sequence[Grader], config: RunnerConfig) -> None:
    """The runner reads no `default_*` field of `eval_set`, so raise `InputError` if the run would contradict one."""
    prefix = f"The eval set {eval_set.name!r} sets"
    if eval_set.default_num_runs != 1 and config.num_runs == 1:
        raise InputError(f"{prefix} default_num_runs, which has no effect. Set RunnerConfig.num_runs.")
    has_default_timeout = config.timeout_seconds == DEFAULT_TIMEOUT_SECONDS
    if eval_set.default_timeout_seconds != DEFAULT_TIMEOUT_SECONDS and has_default_timeout:
        raise InputError(f"{prefix} default_timeout_seconds, which has no effect. Set RunnerConfig.timeout_seconds.")
    missing_ids = sorted(set(eval_set.default_grader_ids) - {grader.grader_id for grader in graders})
    if missing_ids:
        raise InputError(
            f"{prefix} default_grader_ids, but the run lacks {format_list(missing_ids)}. "
            "Pass those graders to the runner, or remove the field."
        )


def build_provenance(
    eval_set: EvalSet,
    adapter: Component,
    graders: Sequence[Grader],
    assertion_graders: GradersByTask,
    config: RunnerConfig,
    decision_spec: DecisionSpec | None = None,
) -> RunProvenance:
    eval_set_hash, task_hashes, content_hashes = hash_eval_set(eval_set.tasks)
    runner_settings = RunnerSettings(
        num_runs=config.num_runs,
        max_concurrency=config.max_concurrency,
        timeout_seconds=config.timeout_seconds,
        max_infra_retries=config.max_infra_retries,
        infra_exception_types=[get_class_path(exception_type) for exception_type in config.infra_exception_types],
    )
    measurement = Measurement(
        eval_set_name=eval_set.name,
        eval_set_hash=eval_set_hash,
        task_hashes=task_hashes,
        content_hashes=content_hashes,
        graders=[Component.of(grader) for grader in graders],
        runner=runner_settings,
        model_hashes=_hash_assertion_models(assertion_graders),
        has_deciding_assertions=_has_deciding_assertions(eval_set.tasks, assertion_graders),
    )
    fingerprint = decision_spec.fingerprint if decision_spec else None
    candidate = Candidate(adapter=adapter, decision_spec=decision_spec, decision_spec_fingerprint=fingerprint)
    return RunProvenance(measurement=measurement, candidate=candidate)


def _has_deciding_assertions(tasks: Sequence[Task], assertion_graders: GradersByTask) -> bool:
    return bool(tasks) and all(
        any(not grader.is_advisory for grader in assertion_graders.get(task.task_id, ())) for task in tasks
    )


def _hash_assertion_models(assertion_graders: GradersByTask) -> ModelHashes:
    model_hashes: ModelHashes = {}
    for task_id, graders in assertion_graders.items():
        for grader in graders:
            if (hashes := grader.list_model_hashes()) and not grader.is_advisory:
                model_hashes.setdefault(task_id, {})[grader.grader_id] = ",".join(hashes)
    return model_hashes


def record_simulated_user(model_hashes: ModelHashes, tasks: Sequence[Task], config: RunnerConfig) -> None:
    task_ids = [task.task_id for task in tasks if task.user]
    if not task_ids:
        return
    from tracelens.llm.client import ChatConfig  # imports the codecs

    settings_hash = hash_model_settings(ChatConfig.model_validate(config.simulated_user))
    for task_id in task_ids:
        model_hashes.setdefault(task_id, {})[SIMULATED_USER_KEY] = settings_hash

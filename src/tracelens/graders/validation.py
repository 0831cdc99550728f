"""Rejects, before the first agent call, the graders and task fields that would have no effect on a run."""

from collections.abc import Iterator, Mapping, Sequence

from tracelens.core.grader import Grader, GraderRole, collect_expectation_fields
from tracelens.core.task import EvalSet, Task
from tracelens.graders.base import EXPECTED_CALLS_FIELD, get_expected_calls_column
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_list

type GradersByTask = Mapping[str, Sequence[Grader]]
"""The graders of each task's assertions, by task id. A task without assertions is absent."""

_COMMON_CONFIG_FIELDS = frozenset({"policy", "role", "timeout_seconds"})
_FIX_BY_CONFIG_FIELD = {
    "weight": "Set `weight` beside the `type` of a composite's member instead",
    "model": "Remove it. A judge takes `model` beside its `type`",
    "temperature": "Remove it. A judge takes `temperature` beside its `type`",
}
_CUSTOM_GRADER_FIX = "Add a custom grader that reads it, or remove it"
_FIX_BY_EXPECTATION_FIELD = {
    "expected_tool_calls": "Add the grader or the assertion tool_calls, or remove it",
    "expected_metrics": _CUSTOM_GRADER_FIX,
    "metric_thresholds": _CUSTOM_GRADER_FIX,
    "validation_hints": _CUSTOM_GRADER_FIX,
}
_NOTHING_TO_CHECK_FIX = (
    "Give the grader arguments, such as `expected` or required_tools, or give the task expected_tool_calls."
)


def validate_graders(graders: Sequence[Grader], eval_set: EvalSet, assertion_graders: GradersByTask) -> None:
    """Raise `InputError` for a grader that checks no task, or a setting or an expectation that no grader reads."""
    tasks = eval_set.tasks
    validate_grader_settings(graders)
    for grader, _ in _iter_graders(graders):
        if tasks and not eval_set.is_selection and not any(map(grader.applies_to, tasks)):
            raise InputError(f"The grader {grader.grader_id!r} would pass everything. {_NOTHING_TO_CHECK_FIX}")
    if not graders and not assertion_graders:
        return
    for task in tasks:
        if not graders and task.task_id in assertion_graders:
            _reject_unread_expected_column(task, assertion_graders[task.task_id])
        if task.task_id in assertion_graders or any(grader.applies_to(task) for grader in graders):
            continue
        fix = _NOTHING_TO_CHECK_FIX if graders else "Give it `assertions`, or set run.graders in the config file."
        source_location = eval_set.source_locations.get(task.task_id)
        suffix = f" ({source_location})" if source_location else ""
        raise InputError(f"No grader can fail the task {task.task_id!r}{suffix}. {fix}")
    _reject_unread_expectations(graders, tasks, assertion_graders)


def validate_grader_settings(graders: Sequence[Grader]) -> None:
    _reject_unread_roles(graders)
    for grader, weight in _iter_graders(graders):
        _reject_unread_config(grader, weight)


def validate_assertion(grader: Grader, task: Task) -> None:
    """Raise `InputError` if `grader`, which only `task` has, cannot grade it or cannot fail it."""
    grader.check_task(task)
    for member, _ in _iter_graders([grader]):
        if not member.applies_to(task):
            raise InputError(f"The assertion {member.grader_id!r} would pass everything. {_NOTHING_TO_CHECK_FIX}")


def require_deciding_grader(
    graders: Sequence[Grader], tasks: Sequence[Task], reads_score: bool, assertion_graders: GradersByTask | None = None
) -> None:
    """Raise `InputError` if a gate would check nothing. `reads_score` is whether it reads scores, besides pass/fail."""
    assertion_graders = assertion_graders or {}
    deciding_graders = _select_deciding_graders(graders, reads_score)
    if not deciding_graders and not assertion_graders:
        raise InputError(
            "The gate would check nothing, because every grader is advisory: "
            f"{format_list([grader.grader_id for grader in graders])}. Remove the policy warn or track from one."
        )
    for task in tasks:
        task_graders = assertion_graders.get(task.task_id)
        if task_graders and _select_deciding_graders(task_graders, reads_score, f" of the task {task.task_id!r}"):
            continue
        if not any(grader.applies_to(task) for grader in deciding_graders):
            fix = (
                _NOTHING_TO_CHECK_FIX if deciding_graders else "Give it an assertion whose policy is not warn or track."
            )
            raise InputError(f"No grader can fail the task {task.task_id!r}. {fix}")


def _select_deciding_graders(graders: Sequence[Grader], reads_score: bool, owner_suffix: str = "") -> list[Grader]:
    deciding_graders = [grader for grader in graders if not grader.is_advisory]
    for grader in deciding_graders:
        if not reads_score and grader.is_score_only:
            raise InputError(
                f"The grader {grader.grader_id!r}{owner_suffix} passes at any score, and the gate reads only pass or "
                "fail. Give it a minimum score above 0, or a member that can fail, or set a threshold on the mean "
                "score."
            )
    return deciding_graders


def _iter_graders(graders: Sequence[Grader]) -> Iterator[tuple[Grader, float]]:
    """Yield each grader and each member of a composite, with the weight that applies to it."""
    pending_graders = [(grader, 1.0) for grader in graders]
    while pending_graders:
        grader, weight = pending_graders.pop(0)
        yield grader, weight
        pending_graders += grader.list_members()


def _reject_unread_roles(graders: Sequence[Grader]) -> None:
    for grader in graders:
        is_score_contributor = "role" in grader.config.model_fields_set and grader.role == GraderRole.SCORE_CONTRIBUTOR
        if is_score_contributor and not grader.is_advisory:
            raise InputError(
                f"config.role (score_contributor) has no effect on the grader {grader.grader_id!r}, which is not in a "
                "composite and so can fail a trial. Remove the role, move the grader into a composite, "
                "or set its policy to track."
            )


def _reject_unread_config(grader: Grader, weight: float) -> None:
    config_fields = grader.config_fields
    if config_fields is None:
        return
    config = grader.config
    for field_name in sorted(config.model_fields_set - config_fields - _COMMON_CONFIG_FIELDS):
        value = getattr(config, field_name)
        if value is None or (field_name == "weight" and value == weight):
            continue
        fix = _FIX_BY_CONFIG_FIELD.get(field_name, "Remove it")
        raise InputError(f"config.{field_name} ({value!r}) has no effect on the grader {grader.grader_id!r}. {fix}.")


def _reject_unread_expected_column(task: Task, graders: Sequence[Grader]) -> None:
    """Only `expected` is rejected: in other tools' files, a column such as `expected_output` may be documentation."""
    if task.metadata.get("expected") not in (None, "") and not any(grader.reads_expected_output for grader in graders):
        raise InputError(
            f"Task {task.task_id!r} has `expected`, which none of its assertions reads. "
            "Add the assertion exact_match, numeric, similarity or judge, or remove it."
        )


def _reject_unread_expectations(
    graders: Sequence[Grader], tasks: Sequence[Task], assertion_graders: GradersByTask
) -> None:
    suite_fields = collect_expectation_fields(graders)
    if suite_fields is None:
        return
    for task in tasks:
        for field_name, source in _iter_expectations(task):
            if field_name in suite_fields:
                continue
            if field_name not in (collect_expectation_fields(assertion_graders.get(task.task_id, ())) or ()):
                fix = _FIX_BY_EXPECTATION_FIELD[field_name]
                raise InputError(
                    f"Task {task.task_id!r} has {source}{field_name}, which none of the graders reads. {fix}."
                )


def _iter_expectations(task: Task) -> Iterator[tuple[str, str]]:
    """Yield the name of each expectation that `task` sets, and the prefix that describes its source."""
    if task.expectation:
        for field_name in _FIX_BY_EXPECTATION_FIELD:
            # An empty `expected_tool_calls` forbids every call, but an empty mapping requests nothing.
            if getattr(task.expectation, field_name) not in (None, {}):
                yield field_name, "expectation."
    if task.metadata and get_expected_calls_column(task) not in (None, ""):
        yield EXPECTED_CALLS_FIELD, "the column "

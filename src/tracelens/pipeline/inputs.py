"""The inputs that every job has, and the functions that load them from `RunSettings`."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracelens.baselines.membership import EvalSetMembership, format_relative_path
from tracelens.baselines.records import TaskBaseline
from tracelens.baselines.relabeling import recover_content_hashes
from tracelens.baselines.storage import read_baselines
from tracelens.core.provenance import Measurement
from tracelens.core.task import EvalSet, Task
from tracelens.gate.policy import GatePolicy
from tracelens.gate.reasons import DEFAULT_OPTION_NAMES, OptionNames
from tracelens.llm.step_pricing import ModelPrice
from tracelens.loaders.eval_sets import load_eval_set
from tracelens.pipeline.limit_settings import require_known_names, validate_slice_floors
from tracelens.pipeline.outputs import validate_output_settings
from tracelens.pipeline.settings import EVAL_SET_KEYS, OutputSettings, RunSettings
from tracelens.support.errors import InputError, suggest_closest


@dataclass(frozen=True)
class JobInputs:
    eval_set: EvalSet
    policy: GatePolicy = field(default_factory=GatePolicy)
    baselines: Mapping[str, TaskBaseline] | None = None
    """None disables the baseline check."""
    outputs: OutputSettings = field(default_factory=OutputSettings)
    collect_details: bool = True
    """Whether the results get failure examples and summaries by grader, tag and latency. These need a temp file."""
    eval_set_path: str | None = None
    unselected_task_ids: list[str] | None = None
    """These two are recorded in the run's `Measurement`."""
    missing_task_ids: Sequence[str] = ()
    """The tasks that were saved from the eval set, and that it no longer has. Empty if the run selects tasks."""
    option_names: OptionNames = DEFAULT_OPTION_NAMES
    prices: Mapping[str, ModelPrice] | None = None
    """The config's `prices`. None if the job has no config, as in a gateway eval."""


def load_job_inputs(settings: RunSettings, eval_set: EvalSet, saved_run: Measurement | None = None) -> JobInputs:
    """Select the tasks of `eval_set`, read their baselines and validate the output paths, as `settings` specify.

    If `settings` name no eval set, `eval_set` has the tasks of a saved run, and `saved_run` tells where they came from.
    """
    if settings.eval_set or not (saved_run and saved_run.unselected_task_ids):  # otherwise some tasks are unknown
        validate_slice_floors(settings.slice_floors, eval_set.tasks)
    eval_set, unselected_ids = _select_tasks(eval_set, settings)
    eval_set_path = None
    if settings.eval_set:
        eval_set_path = format_relative_path(settings.eval_set, Path.cwd())
    elif saved_run and saved_run.unselected_task_ids is not None:
        eval_set_path = saved_run.eval_set_path
        unselected_ids.update(saved_run.unselected_task_ids)
        eval_set.is_selection = bool(unselected_ids)
    baselines = _read_gate_baselines(settings, unselected_ids)
    if baselines:
        recover_content_hashes(baselines, eval_set.tasks)
    validate_output_settings(settings)
    # Absolute, because an agent may change the working directory.
    output_paths = {name: path.absolute() for name, path in settings.outputs if path}
    inputs = JobInputs(
        eval_set,
        settings.gate_policy,
        baselines,
        OutputSettings(**output_paths),
        prices=settings.prices or {},
        eval_set_path=eval_set_path,
        unselected_task_ids=sorted(unselected_ids) if eval_set_path or unselected_ids else None,
    )
    return _apply_membership(inputs, settings)


def format_prune_command(settings: RunSettings, eval_set_path: object, include_canaries: bool) -> str:
    """Return the command that removes the baselines of missing tasks. It needs neither a config file nor results."""
    arguments = ["tracelens", "baseline", "prune", "--baselines-file", str(settings.baseline.file)]
    eval_set_options = settings.model_dump(include=set(EVAL_SET_KEYS), exclude_defaults=True)
    for key, value in (eval_set_options | {"eval_set": eval_set_path}).items():
        if values := value if isinstance(value, list) else [value]:
            arguments += [f"--{key.replace('_', '-')}", *map(str, values)]
    if include_canaries:
        arguments.append("--canary")
    return shlex.join(arguments)


def read_eval_set(settings: RunSettings) -> EvalSet:
    if settings.eval_set is None:
        raise build_missing_setting_error("--eval-set", "eval_set")
    return load_eval_set(
        settings.eval_set,
        settings.eval_set_format,
        settings.input_field,
        settings.metadata_fields,
        settings.expected_field,
    )


def resolve_eval_set(settings: RunSettings, saved_name: str, saved_tasks: list[Task]) -> EvalSet:
    """Return the eval set that `settings` name, or else one made of the tasks saved in a trials file."""
    if saved_tasks and not settings.eval_set:
        return EvalSet(name=saved_name, tasks=saved_tasks)
    return read_eval_set(settings)


def build_missing_setting_error(flag: str, config_key: str) -> InputError:
    hint = " Did you mean to pass --config tracelens.yaml?" if Path("tracelens.yaml").exists() else ""
    return InputError(f"{flag} is required, or run.{config_key} in the config file.{hint}")


def _select_tasks(eval_set: EvalSet, settings: RunSettings) -> tuple[EvalSet, set[str]]:
    """Return `eval_set` restricted to the selection of `settings`, and the ids of the excluded tasks."""
    if not settings.has_selection:
        return eval_set, set()
    tasks = eval_set.tasks
    available_ids = {task.task_id for task in tasks}
    for task_id in settings.task_ids or ():
        if task_id not in available_ids:
            raise InputError(f"The eval set has no task {task_id!r}.{suggest_closest(task_id, available_ids)}")
    require_known_names(settings.tags or (), {tag for task in tasks for tag in task.tags}, "tag")
    require_known_names(settings.categories or (), {task.category for task in tasks if task.category}, "category")
    selected_ids = {task.task_id for task in eval_set.filter_tasks(settings.tags, settings.categories)}
    selected_ids.intersection_update(settings.task_ids or available_ids)
    if not selected_ids:
        raise InputError("No task matches the selection: a task must match each of --task-id, --tag and --category.")
    return eval_set.select_tasks(selected_ids), available_ids - selected_ids


def _apply_membership(inputs: JobInputs, settings: RunSettings) -> JobInputs:
    """Drop the baselines of other eval sets, and find the saved tasks that are missing from this one."""
    baselines = inputs.baselines
    if baselines is None or settings.baseline.file is None:
        return inputs
    option_names = replace(DEFAULT_OPTION_NAMES, save_command=_format_save_command(settings))
    if inputs.eval_set_path is None:  # an older saved run, which may have selected tasks
        return replace(inputs, option_names=option_names)
    task_ids = [task.task_id for task in inputs.eval_set.tasks]
    membership = EvalSetMembership(baselines, settings.baseline.file, Path(inputs.eval_set_path), task_ids)
    missing_ids = [] if settings.has_selection or inputs.unselected_task_ids else membership.find_missing_task_ids()
    has_missing_canary = any(baselines[task_id].is_canary for task_id in missing_ids)
    prune_command = format_prune_command(settings, inputs.eval_set_path, has_missing_canary)
    foreign_ids = membership.find_foreign_task_ids()
    return replace(
        inputs,
        baselines={task_id: baseline for task_id, baseline in baselines.items() if task_id not in foreign_ids},
        missing_task_ids=missing_ids,
        option_names=replace(option_names, prune_command=prune_command),
    )


def _format_save_command(settings: RunSettings) -> str:
    results_path = str(settings.outputs.results or "RESULTS")
    arguments = ["--results", results_path, "--baselines-file", str(settings.baseline.file), "--reason", "TEXT"]
    return shlex.join(["tracelens", "baseline", "save", *arguments])


def _read_gate_baselines(settings: RunSettings, excluded_task_ids: Collection[str]) -> dict[str, TaskBaseline] | None:
    if not settings.baseline.enabled:
        return None
    path = settings.baseline.file
    if path is None:
        raise InputError("--baseline-check needs --baselines-file, or run.baseline.file in the config file.")
    if not path.exists():
        raise InputError(
            f"The baselines file {path} does not exist. To create it, run once with --no-baseline-check, "
            "and then `tracelens baseline save`."
        )
    baselines = read_baselines(path)
    return {task_id: baseline for task_id, baseline in baselines.items() if task_id not in excluded_task_ids}

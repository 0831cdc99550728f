"""Builds the runner, with its adapter and graders, from `RunSettings`.

An adapter or a grader is specified by a reference: an import path, a description (a mapping with a `type`),
a class, or the object itself.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracelens.core.decision_spec import DecisionSpec
from tracelens.core.grader import Grader
from tracelens.core.infra_errors import DEFAULT_INFRA_EXCEPTION_TYPES, ExceptionTypes
from tracelens.core.task import EvalSet
from tracelens.execution.config import RunnerConfig
from tracelens.execution.runner import EvaluationRunner
from tracelens.graders.assertions import AssertionBuilder
from tracelens.graders.registry import GraderContext, build_described_graders
from tracelens.llm.step_pricing import start_price_list_import
from tracelens.pipeline.adapter_factory import build_adapter
from tracelens.pipeline.inputs import build_missing_setting_error
from tracelens.pipeline.settings import RunSettings
from tracelens.support.errors import InputError
from tracelens.support.imports import import_object, instantiate_if_class


def build_runner(settings: RunSettings, eval_set: EvalSet, decision_spec: DecisionSpec | None) -> EvaluationRunner:
    context = GraderContext(settings.judge)
    graders = load_graders(settings, eval_set, context)
    config = build_runner_config(settings)
    adapter, adapter_source = build_adapter(settings)
    if getattr(adapter, "provenance_model", None):  # every trial has a model call
        start_price_list_import()
    runner = EvaluationRunner(adapter, graders, config, decision_spec)
    runner.assertion_builder = AssertionBuilder(context)
    runner.adapter_source = adapter_source
    return runner


def build_runner_config(settings: RunSettings) -> RunnerConfig:
    """Return the config with absolute paths, because an agent may change the working directory."""
    checkpoint_path = settings.checkpoint.absolute() if settings.checkpoint else None
    output_paths = [settings.checkpoint, *dict(settings.outputs).values()]
    return RunnerConfig(
        num_runs=settings.num_runs,
        max_concurrency=settings.max_concurrency,
        timeout_seconds=settings.timeout,
        infra_exception_types=_import_infra_exception_types(settings.infra_exceptions),
        max_infra_retries=settings.max_infra_retries,
        checkpoint_path=checkpoint_path,
        executor=settings.executor,
        ray_address=settings.ray_address,
        ray_working_dir=(settings.ray_working_dir or settings.import_root).absolute(),
        ray_excludes=[path.absolute() for path in output_paths if path],
        ray_env=settings.ray_env,
        simulated_user=settings.simulated_user or settings.judge,
        prices=settings.prices,
    )


def load_graders(settings: RunSettings, eval_set: EvalSet, context: GraderContext) -> list[Grader]:
    """Add `settings.import_root` to `sys.path`, and build `settings.graders`, which assertions can replace."""
    if not settings.graders and not any(task.has_assertions for task in eval_set.tasks):
        raise build_missing_setting_error("--graders", "graders")
    add_import_root(settings.import_root)
    return build_graders(settings.graders, context) if settings.graders else []


def add_import_root(root: Path) -> None:
    """Put `root` first on `sys.path`."""
    if not root.is_dir():
        raise InputError(f"The import root {root} is not a directory.")
    directory = str(root.resolve())
    if sys.path[:1] != [directory]:
        sys.path.insert(0, directory)


def build_graders(references: Sequence[Any], context: GraderContext | None = None) -> list[Grader]:
    graders = []
    for index, reference in enumerate(references):
        graders += _resolve_grader_reference(reference, f"run.graders[{index}]", context)
    if not graders:
        raise InputError("There is nothing to grade with. Name a grader with --graders, or in run.graders.")
    return graders


def _resolve_grader_reference(reference: Any, source_location: str, context: GraderContext | None) -> list[Grader]:
    """Return a list, because a behavior contract expands to several graders."""
    if isinstance(reference, str) and reference.isidentifier():
        reference = {"type": reference}
    if isinstance(reference, Mapping):
        return build_described_graders(reference, source_location, context)
    target = import_object(reference) if isinstance(reference, str) else reference
    instance = instantiate_if_class(target, reference)
    if hasattr(instance, "to_graders"):
        return [grader for grader, _ in instance.to_graders()]
    if not isinstance(instance, Grader):
        raise InputError(f"{reference} is not a grader. Subclass tracelens.CodeGrader or another grader.")
    if not hasattr(instance, "config"):
        raise InputError(f"{reference} must call super().__init__(grader_id) in its __init__.")
    return [instance]


def _import_infra_exception_types(import_paths: Sequence[str]) -> ExceptionTypes:
    """Return the default types and those at `import_paths`. A path without a dot names a built-in exception."""
    exception_types = list(DEFAULT_INFRA_EXCEPTION_TYPES)
    for import_path in import_paths:
        exception_type = import_object(import_path if "." in import_path else f"builtins.{import_path}")
        if not (isinstance(exception_type, type) and issubclass(exception_type, BaseException)):
            raise InputError(f"{import_path} is not an exception class, so it cannot be an infrastructure error.")
        exception_types.append(exception_type)
    return tuple(exception_types)

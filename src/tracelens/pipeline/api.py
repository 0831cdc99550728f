"""The Python equivalent of `tracelens run`, for use in a script or a pytest test."""

import asyncio
from os import PathLike
from pathlib import Path
from typing import Any

from tracelens.gate.verdict import GateStatus
from tracelens.pipeline.option_checks import build_unused_option_error, validate_options
from tracelens.pipeline.run_job import RunJob, create_run_job
from tracelens.pipeline.settings import RunSettings, apply_overrides, read_config
from tracelens.reporting.terminal import render_summary
from tracelens.results.models import ReportData
from tracelens.support.errors import InputError
from tracelens.support.validation import validate_model


def run_suite(config: str | PathLike[str] | None = None, **settings: Any) -> ReportData:
    """Run the suite that the file `config` describes, and return its results.

    `settings` are keys of the `run:` section, and override the file. An adapter or a grader may be an object.
    """
    return asyncio.run(_create_job(config, settings).run())


async def run_suite_async(config: str | PathLike[str] | None = None, **settings: Any) -> ReportData:
    """Like `run_suite`, on the running event loop."""
    return await _create_job(config, settings).run()


def assert_passed(results: ReportData) -> None:
    """Raise `AssertionError` with the run's summary unless a gate was configured and passed."""
    __tracebackhide__ = True
    if results.gate is None or results.gate.status is not GateStatus.PASSED:
        raise AssertionError(render_summary(results))


def _create_job(config_path: str | PathLike[str] | None, overrides: dict[str, Any]) -> RunJob:
    file_settings = read_config(Path(config_path)) if config_path else RunSettings()
    settings = validate_model(RunSettings, apply_overrides(file_settings, overrides), "run_suite")
    _validate_arguments(settings, overrides)
    return create_run_job(settings)


def _validate_arguments(settings: RunSettings, overrides: dict[str, Any]) -> None:
    values_by_key = dict(overrides)
    for name in overrides.keys() & {"baseline", "outputs"}:
        section = overrides[name]
        fields = section if isinstance(section, dict) else section.model_dump(exclude_unset=True)
        values_by_key |= {f"{name}.{key}": value for key, value in fields.items()}
    validate_options(settings, values_by_key, format_option=str)
    if values_by_key.get("baseline.file") and "enabled" not in settings.baseline.model_fields_set:
        raise build_unused_option_error("baseline.file", "baseline.enabled")
    if values_by_key.get("progress"):
        raise InputError("progress has no effect in run_suite, which prints nothing. Remove progress.")

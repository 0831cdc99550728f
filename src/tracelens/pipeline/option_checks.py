"""Rejects settings that would have no effect, for the CLI and `run_suite` alike."""

from collections.abc import Callable, Mapping
from typing import Any

from tracelens.pipeline.settings import EVAL_SET_KEYS, RunSettings
from tracelens.support.errors import InputError

_BASELINE_CHECK_KEYS = (
    "baseline.fail_on_regression",
    "baseline.require_baselines",
    "baseline.suite_blocking",
    "baseline.multiplicity",
    "baseline.noise_band",
    "baseline.max_increase",
    "baseline.max_decrease",
    "deterministic",
    "adaptive",
)
_REPORT_KEYS = ("outputs.results", "outputs.report", "outputs.html_report", "outputs.junit")


def validate_options(settings: RunSettings, overrides: Mapping[str, Any], format_option: Callable[[str], str]) -> None:
    """Raise `InputError` for an option that has no effect.

    `overrides` are the flags or arguments, by config key. The rules for the config file's keys are laxer, because one
    file serves several commands. `format_option` returns the caller's name for a config key.
    """
    # A value of 0 counts, and a switch that is turned off does not.
    override_keys = [key for key, value in overrides.items() if value is not False and value is not None]
    for key in override_keys:
        if key in _BASELINE_CHECK_KEYS and not settings.baseline.enabled:
            raise build_unused_option_error(format_option(key), format_option("baseline.enabled"))
        if key.startswith("ray_") and settings.executor != "ray":
            raise build_unused_option_error(format_option(key), f"{format_option('executor')} ray")
        if key in EVAL_SET_KEYS and settings.eval_set is None:
            raise build_unused_option_error(format_option(key), format_option("eval_set"))
        if settings.shard and key in _REPORT_KEYS:
            raise InputError(
                f"{format_option(key)} has no effect with {format_option('shard')}: "
                f"only `tracelens merge` writes results and reports. Remove {format_option(key)}."
            )
    if settings.baseline.enabled or "baseline.enabled" in overrides:  # an override disables the check on purpose
        return
    if unused_keys := _find_unused_file_keys(settings):
        raise InputError(
            f"run.{unused_keys[0]} has no effect without {format_option('baseline.enabled')}. Add that, remove the "
            "key, or turn the check off for this run: --no-baseline-check, or baseline={'enabled': False} in run_suite."
        )


def build_unused_option_error(option: str, required_option: str) -> InputError:
    return InputError(f"{option} has no effect without {required_option}. Add that, or remove {option}.")


def _find_unused_file_keys(settings: RunSettings) -> list[str]:
    """Return the config file's keys that make a run without the baseline check look gated."""
    baseline = settings.baseline
    # A shard has no verdict, and its merge may enable the check.
    is_disabled_on_purpose = "enabled" in baseline.model_fields_set or settings.shard is not None
    is_unused_by_key = {
        "baseline.require_baselines": baseline.require_baselines,
        "baseline.noise_band": "noise_band" in baseline.model_fields_set,
        "baseline.max_increase": baseline.max_increase and not is_disabled_on_purpose,
        "baseline.max_decrease": baseline.max_decrease and not is_disabled_on_purpose,
        "deterministic": settings.deterministic and not is_disabled_on_purpose,
        "adaptive": settings.adaptive and not is_disabled_on_purpose,
    }
    return [key for key, is_unused in is_unused_by_key.items() if is_unused]

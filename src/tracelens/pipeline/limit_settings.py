"""The types of the settings that limit a metric's change or give a slice a floor, and the checks of their names."""

from collections.abc import Collection, Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from tracelens.core.metrics import BUILT_IN_METRICS, RESOURCE_METRICS, is_metric_name
from tracelens.core.slices import CATEGORY_PREFIX, TAG_PREFIX, list_slice_names
from tracelens.core.task import Task
from tracelens.gate.policy import GatePolicy
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.formatting import format_list

# A larger limit is far more likely a percentage without its sign, which would allow any increase.
_MAX_INCREASE = 5


def _parse_fraction(value: object) -> object:
    """Convert text such as `0.25` or `25%` to a number."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError(f"should be a fraction such as 0.25 or 25%, found {value!r}.") from None


def _validate_increase(fraction: float) -> float:
    if fraction >= _MAX_INCREASE:
        raise ValueError(
            f"should be a fraction below {_MAX_INCREASE} ({_MAX_INCREASE:.0%}), found {fraction:g}. "
            "For a quarter more, write 0.25 or 25%."
        )
    return fraction


def _validate_increase_names(limits: dict[str, float]) -> dict[str, float]:
    resource_names = [spec.name for spec in RESOURCE_METRICS]
    for name in limits:
        if name in BUILT_IN_METRICS and name not in resource_names:
            raise ValueError(f"cannot limit {name}, for which higher is better. fail_on_regression limits its drop.")
        if not is_metric_name(name):
            hint = suggest_closest(name, resource_names) or f" Use {', '.join(resource_names)} or GRADER.METRIC."
            raise ValueError(f"has the unknown metric {name!r}.{hint}")
    return limits


def _validate_decrease_names(limits: dict[str, float]) -> dict[str, float]:
    for name in limits:
        if name in BUILT_IN_METRICS or not is_metric_name(name):
            raise ValueError(f"takes only a grader's metric, as in GRADER.METRIC, found {name!r}.")
    return limits


def _validate_slice_names(floors: dict[str, float]) -> dict[str, float]:
    for name in floors:
        if not name.startswith((CATEGORY_PREFIX, TAG_PREFIX)):
            raise ValueError(f"has the slice {name!r}. Write {CATEGORY_PREFIX}{name} or {TAG_PREFIX}{name}.")
    return floors


_Increase = Annotated[float, Field(ge=0), AfterValidator(_validate_increase), BeforeValidator(_parse_fraction)]
_Decrease = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_parse_fraction)]
_Floor = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_fraction)]

IncreaseLimits = Annotated[dict[str, _Increase], AfterValidator(_validate_increase_names)]
DecreaseLimits = Annotated[dict[str, _Decrease], AfterValidator(_validate_decrease_names)]
SliceFloors = Annotated[dict[str, _Floor], AfterValidator(_validate_slice_names)]


def require_known_names(names: Iterable[str], available_names: Collection[str], noun: str) -> None:
    """Raise `InputError` for the first of `names` that the eval set does not have. `noun` says what they name."""
    for name in names:
        if name not in available_names:
            hint = suggest_closest(name, available_names)
            if not hint and available_names:
                hint = f" It has {format_list(sorted(available_names), 10)}."
            raise InputError(f"The eval set has no {noun} {name!r}.{hint}")


def validate_slice_floors(floors: Collection[str], tasks: Iterable[Task]) -> None:
    if floors:
        slice_names = {name for task in tasks for name in list_slice_names(task.category, task.tags)}
        require_known_names(floors, slice_names, "task for the floor of")


def validate_limited_graders(policy: GatePolicy, grader_ids: Collection[str]) -> None:
    """Raise `InputError` if a limit names a metric of a grader that is not in `grader_ids`."""
    prefixes = tuple(f"{grader_id}." for grader_id in grader_ids)
    for name in (*policy.max_increase, *policy.max_decrease):
        if name not in BUILT_IN_METRICS and not name.startswith(prefixes):
            hint = suggest_closest(name.rpartition(".")[0], grader_ids)
            hint = hint or f" The graders are {format_list(sorted(grader_ids), 10)}."
            raise InputError(f"The limit on {name!r} names no grader of this run.{hint}")

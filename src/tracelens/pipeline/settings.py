"""The settings of a run, structured like the `run:` section of tracelens.yaml, and the reader of that file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tracelens.core.provenance import Shard
from tracelens.core.record import Record
from tracelens.core.task import DEFAULT_TIMEOUT_SECONDS
from tracelens.execution.config import MAX_RUNS, ExecutorName
from tracelens.gate.policy import DEFAULT_NOISE_BAND, GatePolicy, RegressionSeverity
from tracelens.llm.step_pricing import ModelPrice
from tracelens.pipeline.limit_settings import DecreaseLimits, IncreaseLimits, SliceFloors
from tracelens.pipeline.matrix_settings import Matrix

THRESHOLD_KEYS = frozenset({"min_score", "max_error_rate", "slice_floors"})
"""The gate settings that apply without a baseline check."""
EVAL_SET_KEYS = ("eval_set", "eval_set_format", "input_field", "expected_field", "metadata_fields")

_Ratio = Annotated[float, Field(ge=0, le=1)]
_LaxPath = Annotated[Path, Field(strict=False)]
"""Accepts a string, although the sections are otherwise validated in strict mode."""


def _parse_shard(value: object) -> Shard | None:
    if value is None or isinstance(value, Shard):
        return value
    if match := re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", str(value)):
        shard_index, shard_count = map(int, match.groups())
        if 1 <= shard_index <= shard_count:
            return Shard(index=shard_index, count=shard_count)
    raise ValueError(f"should be I/N, with I from 1 to N, like 2/4; found {value!r}.")


class _Section(Record):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class OutputSettings(_Section):
    results: _LaxPath | None = None
    report: _LaxPath | None = None
    html_report: _LaxPath | None = None
    trials: _LaxPath | None = None
    junit: _LaxPath | None = None


class BaselineSettings(_Section):
    enabled: bool = False
    file: _LaxPath | None = None
    fail_on_regression: Literal["minor", "moderate", "severe"] = "moderate"
    require_baselines: bool = False
    suite_blocking: bool = True
    multiplicity: Literal["holm", "none"] = "holm"
    noise_band: _Ratio = DEFAULT_NOISE_BAND
    max_increase: IncreaseLimits = Field(default_factory=dict)
    max_decrease: DecreaseLimits = Field(default_factory=dict)


class RunSettings(_Section):
    eval_set: _LaxPath | None = None
    eval_set_format: Literal["json", "jsonl", "csv", "yaml", "xlsx", "parquet"] | None = None
    input_field: str = "input"
    expected_field: str | None = None
    metadata_fields: list[str] | None = None
    adapter: Any = None
    """An import path, a description with a `type`, or the object itself. The same applies to each grader."""
    graders: list[Any] = Field(default_factory=list)
    judge: dict[str, Any] | None = None
    """The model settings of every judge that names no model."""
    simulated_user: dict[str, Any] | None = None
    """The settings of the model that plays a task's `user`."""
    prices: dict[str, ModelPrice] | None = None
    """By model name. They replace the listed prices."""
    matrix: Matrix = None
    """The variants that `tracelens matrix` ranks. A run uses `adapter` alone."""
    task_ids: list[str] | None = Field(default=None, min_length=1)
    tags: list[str] | None = Field(default=None, min_length=1)
    categories: list[str] | None = Field(default=None, min_length=1)
    """A task is selected if it matches one value of each of these three that is set."""
    import_root: _LaxPath = Path()
    num_runs: int = Field(default=1, ge=1, le=MAX_RUNS)
    max_concurrency: int = Field(default=5, ge=1)
    timeout: float = Field(default=DEFAULT_TIMEOUT_SECONDS, gt=0)
    executor: ExecutorName = "local"
    ray_address: str | None = None
    ray_working_dir: _LaxPath | None = None
    ray_env: list[str] = Field(default_factory=list)
    shard: Annotated[Shard | None, BeforeValidator(_parse_shard)] = None
    progress: bool | None = None
    checkpoint: _LaxPath | None = None
    max_infra_retries: int = Field(default=0, ge=0)
    infra_exceptions: list[str] = Field(default_factory=list)
    decision_spec: _LaxPath | None = None
    adaptive: bool = False
    deterministic: bool = False
    min_score: _Ratio | None = None
    slice_floors: SliceFloors = Field(default_factory=dict)
    max_error_rate: _Ratio | None = None
    outputs: OutputSettings = Field(default_factory=OutputSettings)
    baseline: BaselineSettings = Field(default_factory=BaselineSettings)

    @property
    def has_selection(self) -> bool:
        return bool(self.task_ids or self.tags or self.categories)

    @property
    def gate_settings(self) -> dict[str, Any]:
        """The gate settings that apply and differ from their defaults, by config key. Empty if there is no gate."""
        gate_settings = self.model_dump(include=set(THRESHOLD_KEYS), exclude_defaults=True)
        if self.baseline.enabled:
            gate_settings |= self.model_dump(include={"deterministic"}, exclude_defaults=True)
            baseline_settings = self.baseline.model_dump(exclude={"file"}, exclude_defaults=True)
            gate_settings |= {f"baseline.{name}": value for name, value in baseline_settings.items()}
        return gate_settings

    @property
    def gate_policy(self) -> GatePolicy:
        return GatePolicy(
            threshold=RegressionSeverity(self.baseline.fail_on_regression),
            require_baselines=self.baseline.require_baselines,
            suite_blocking=self.baseline.suite_blocking,
            multiplicity=self.baseline.multiplicity,
            noise_band=self.baseline.noise_band,
            deterministic=self.deterministic,
            min_score=self.min_score,
            max_error_rate=self.max_error_rate,
            max_increase=self.baseline.max_increase,
            max_decrease=self.baseline.max_decrease,
            slice_floors=self.slice_floors,
            adaptive_runs=self.num_runs if self.adaptive and self.baseline.enabled else None,
        )


class _ConfigFile(Record):
    run: RunSettings
    judge: dict[str, Any] | None = None
    simulated_user: dict[str, Any] | None = None
    prices: dict[str, ModelPrice] | None = None
    matrix: Matrix = None

    @model_validator(mode="after")
    def _move_model_sections(self) -> Self:
        """Move each model section into `run`, so that it may be written inside it or beside it."""
        for name in ("judge", "simulated_user", "prices", "matrix"):
            section = getattr(self, name)
            if section is None:
                continue
            if getattr(self.run, name) is not None:
                raise ValueError(f"has both {name} and run.{name}. Remove one of them.")
            setattr(self.run, name, section)
        return self


def apply_overrides(settings: RunSettings, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the explicitly set fields of `settings`, updated with `overrides`. A section is merged, not replaced."""
    fields = {name: getattr(settings, name) for name in settings.model_fields_set} | overrides
    for name, section in settings:
        if isinstance(section, _Section) and isinstance(overrides.get(name), dict):
            fields[name] = section.model_dump(exclude_unset=True) | overrides[name]
    return fields


def read_config(path: Path) -> RunSettings:
    """Read the config file at `path`. Relative paths in it are resolved against its directory."""
    from tracelens.support.yaml_reader import read_yaml  # imports the YAML parser

    settings = read_yaml(path, _ConfigFile).run
    _resolve_section_paths(settings, path.parent)
    variants = settings.matrix or []
    variant_descriptions = [description for variant in variants for description in (variant.adapter, variant.arguments)]
    _resolve_description_paths([settings.adapter, *settings.graders, *variant_descriptions], path.parent)
    return settings


def _resolve_section_paths(section: BaseModel, config_directory: Path) -> None:
    for name, value in section:
        if isinstance(value, Path):
            setattr(section, name, _resolve_path(value, config_directory))
        elif isinstance(value, BaseModel):
            _resolve_section_paths(value, config_directory)


def _resolve_description_paths(descriptions: object, config_directory: Path) -> None:
    """Resolve keys such as `rubric_file` in place, including those of a composite grader's members."""
    if not isinstance(descriptions, list):
        return
    for description in descriptions:
        if not isinstance(description, dict):
            continue
        if description.get("type") == "command":
            description["cwd"] = _resolve_path(description.get("cwd", "."), config_directory)
        for key, value in description.items():
            if str(key).endswith("_file"):
                description[key] = _resolve_path(value, config_directory)
        _resolve_description_paths(description.get("graders"), config_directory)


def _resolve_path(path: object, config_directory: Path) -> Path:
    # A config written on Windows must also work on a POSIX CI runner.
    return config_directory / Path(str(path).replace("\\", "/")).expanduser()

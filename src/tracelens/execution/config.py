"""The configuration of `EvaluationRunner`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, get_args

from tracelens.core.infra_errors import DEFAULT_INFRA_EXCEPTION_TYPES, ExceptionTypes
from tracelens.core.task import DEFAULT_TIMEOUT_SECONDS
from tracelens.support.errors import InputError

MAX_RUNS = 10_000

ExecutorName = Literal["local", "process", "ray"]


@dataclass
class RunnerConfig:
    num_runs: int = 1
    max_concurrency: int = 5
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    fail_fast: bool = False
    infra_exception_types: ExceptionTypes = DEFAULT_INFRA_EXCEPTION_TYPES
    max_infra_retries: int = 0
    infra_retry_backoff_seconds: float = 1.0
    progress_callback: Callable[[int, int], object] | None = None
    """Called after each trial with the finished count and the total count."""
    checkpoint_path: str | PathLike[str] | None = None
    checkpoint_interval: int = 10
    """The minimum number of trials between two fsyncs of the checkpoint. Every trial is written at once."""
    executor: ExecutorName = "local"
    ray_address: str | None = None
    ray_working_dir: str | PathLike[str] = "."
    ray_excludes: Sequence[str | PathLike[str]] = ()
    """Paths in the working directory that workers do not need."""
    ray_env: Sequence[str] = ()
    """The names of the environment variables to forward to workers."""
    simulated_user: Mapping[str, Any] | None = None
    """The fields of `ChatConfig` for the model that plays each task's `user`."""
    prices: Mapping[str, Any] | None = None
    """By model name, US dollars per million tokens, as in `{"input": 2.5, "output": 10}`."""

    def __post_init__(self) -> None:
        self.infra_exception_types = tuple(self.infra_exception_types)
        for name in ("num_runs", "max_concurrency", "timeout_seconds", "checkpoint_interval"):
            value = getattr(self, name)
            if not value > 0:  # also rejects NaN
                raise InputError(f"{name} must be above 0, found {value}.")
        if self.num_runs > MAX_RUNS:
            raise InputError(f"num_runs must be at most {MAX_RUNS:,}, found {self.num_runs:,}.")
        if self.executor not in get_args(ExecutorName):
            raise InputError(f"executor must be 'local', 'process' or 'ray', found {self.executor!r}.")

"""The flags that correspond to config keys, and the settings that result. A flag overrides the config file."""

import argparse
from collections.abc import Collection
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

from tracelens.core.task import Task
from tracelens.execution.config import ExecutorName
from tracelens.loaders.formats import FORMATS
from tracelens.pipeline.inputs import read_eval_set
from tracelens.pipeline.settings import RunSettings, apply_overrides, read_config
from tracelens.support.validation import Location, format_location, validate_model


@dataclass(frozen=True)
class Flag:
    name: str
    config_key: str
    """The dotted path of the field in `RunSettings`."""
    options: dict[str, Any]
    """Keyword arguments for `add_argument`."""
    help: str


def _parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name.strip() or not value.strip():
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, such as tokens=0.25 or tag:smoke=0.9, got {text!r}")
    return name.strip(), value


_REMOVE_ENTRY = "none"
_ASSIGNMENTS = {"type": _parse_assignment, "action": "append"}
_REPEATED_NAME = {"metavar": "NAME", "action": "append"}
_PATH = {"metavar": "PATH", "type": Path}
_INTEGER = {"metavar": "N", "type": int}
_SWITCH = {"action": argparse.BooleanOptionalAction}
_LIST = {"nargs": "+", "action": "extend"}
_NAMES = {"metavar": "NAME", **_LIST}
_CLASSES = {"metavar": "CLASS", **_LIST}

_FLAGS_BY_GROUP = {
    "tasks": [
        Flag("--eval-set", "eval_set", _PATH, "a YAML, JSON, JSONL, CSV, xlsx or Parquet file, or a directory"),
        Flag("--eval-set-format", "eval_set_format", {"choices": tuple(FORMATS)}, "default: by suffix"),
        Flag("--input-field", "input_field", {"metavar": "NAME"}, "the input column (default: input)"),
        Flag("--expected-field", "expected_field", {"metavar": "NAME"}, "the column that holds the expected output"),
        Flag("--metadata-fields", "metadata_fields", _NAMES, "the columns to store as metadata (default: all)"),
        Flag("--task-id", "task_ids", {"metavar": "ID", **_LIST}, "select only these tasks"),
        Flag("--tag", "tags", _REPEATED_NAME, "select only the tasks with this tag (repeatable)"),
        Flag("--category", "categories", _REPEATED_NAME, "select only the tasks in this category (repeatable)"),
    ],
    "agent": [
        Flag("--adapter", "adapter", {"metavar": "CLASS"}, "import path of an adapter class, or of a function"),
        Flag("--graders", "graders", _CLASSES, "import paths of grader classes"),
        Flag("--decision-spec", "decision_spec", _PATH, "JSON file that describes the agent's configuration"),
    ],
    "execution": [
        Flag("--num-runs", "num_runs", _INTEGER, "trials per task (default: 1)"),
        Flag("--adaptive", "adaptive", _SWITCH, "stop as soon as the baseline check is decided"),
        Flag("--max-concurrency", "max_concurrency", _INTEGER, "maximum concurrent trials (default: 5)"),
        Flag("--timeout", "timeout", {"metavar": "SECONDS", "type": float}, "timeout per agent call (default: 300)"),
        Flag("--executor", "executor", {"choices": get_args(ExecutorName)}, "process and ray can kill a hung agent"),
        Flag("--progress", "progress", _SWITCH, "show progress (default: on a terminal, after one second)"),
        Flag("--checkpoint", "checkpoint", _PATH, "append each trial to this file, and resume an unfinished run"),
        Flag("--max-infra-retries", "max_infra_retries", _INTEGER, "retries after infrastructure errors (default: 0)"),
        Flag("--infra-exceptions", "infra_exceptions", _CLASSES, "more exceptions to treat as infrastructure errors"),
    ],
    "distributed execution": [
        Flag("--shard", "shard", {"metavar": "I/N"}, "run only shard I of N, for `tracelens merge`"),
        Flag("--ray-address", "ray_address", {"metavar": "HOST:PORT"}, "the head node (default: RAY_ADDRESS)"),
        Flag("--ray-working-dir", "ray_working_dir", _PATH, "directory to upload to workers (default: import root)"),
        Flag("--ray-env", "ray_env", _NAMES, "environment variables to pass to workers"),
    ],
    "gate": [
        Flag("--baseline-check", "baseline.enabled", _SWITCH, "compare the run with the baselines"),
        Flag("--baselines-file", "baseline.file", _PATH, "the file that stores the baselines"),
        Flag(
            "--fail-on-regression",
            "baseline.fail_on_regression",
            {"choices": ("minor", "moderate", "severe")},
            "the smallest regression that blocks: any, 5%% (the default) or 15%%",
        ),
        Flag("--require-baselines", "baseline.require_baselines", _SWITCH, "block on a task with no baseline"),
        Flag("--suite-blocking", "baseline.suite_blocking", _SWITCH, "block on a suite-wide regression (default: on)"),
        Flag(
            "--multiplicity",
            "baseline.multiplicity",
            {"choices": ("holm", "none")},
            "the correction for multiple comparisons (default: holm)",
        ),
        Flag(
            "--noise-band",
            "baseline.noise_band",
            {"metavar": "DELTA", "type": float},
            "the regression to tolerate when the infrastructure differs (default: 0.03)",
        ),
        Flag(
            "--max-increase",
            "baseline.max_increase",
            {"metavar": "METRIC=FRACTION", **_ASSIGNMENTS},
            "block a larger increase of cost, tokens, latency, model_calls, tool_calls or GRADER.METRIC: tokens=25%%",
        ),
        Flag(
            "--max-decrease",
            "baseline.max_decrease",
            {"metavar": "METRIC=FRACTION", **_ASSIGNMENTS},
            "block a larger decrease of GRADER.METRIC",
        ),
        Flag("--deterministic", "deterministic", _SWITCH, "the agent is deterministic, so skip the significance test"),
        Flag("--min-score", "min_score", {"metavar": "SCORE", "type": float}, "block below this mean score, 0 to 1"),
        Flag(
            "--slice-floor",
            "slice_floors",
            {"metavar": "SLICE=SCORE", **_ASSIGNMENTS},
            "block below this mean score in a category or a tag: category:billing=0.9",
        ),
        Flag(
            "--max-error-rate",
            "max_error_rate",
            {"metavar": "RATE", "type": float},
            "the run is unevaluable above this error rate (default: 0.1 with --min-score)",
        ),
    ],
    "outputs": [
        Flag("--output", "outputs.results", _PATH, "results and verdict, as JSON"),
        Flag("--report", "outputs.report", _PATH, "Markdown report"),
        Flag("--html-report", "outputs.html_report", _PATH, "HTML report"),
        Flag("--junit", "outputs.junit", _PATH, "JUnit XML"),
        Flag("--save-trials", "outputs.trials", _PATH, "every trial with its transcript, as JSON"),
    ],
}
_FLAGS_BY_KEY = {flag.config_key: flag for flags in _FLAGS_BY_GROUP.values() for flag in flags}

VERDICT_KEYS = tuple(flag.config_key for group in ("tasks", "gate", "outputs") for flag in _FLAGS_BY_GROUP[group])
"""The config keys of every command that evaluates the gate."""


def add_config_flags(parser: argparse.ArgumentParser, config_keys: Collection[str] = tuple(_FLAGS_BY_KEY)) -> None:
    """Add `--config`, and the flag of each of `config_keys`."""
    parser.add_argument("--config", type=Path, metavar="PATH", help="a tracelens.yaml; flags override it")
    for title, flags in _FLAGS_BY_GROUP.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if flag.config_key in config_keys:
                group.add_argument(flag.name, dest=flag.config_key, help=flag.help, **flag.options)


def get_flag_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the value of each flag that was passed, by config key."""
    return {key: value for key, value in vars(arguments).items() if key in _FLAGS_BY_KEY and value is not None}


def load_settings(arguments: argparse.Namespace) -> RunSettings:
    file_settings = read_config(arguments.config) if arguments.config else RunSettings()
    overrides: dict[str, Any] = {}
    for config_key, value in get_flag_values(arguments).items():
        if _FLAGS_BY_KEY[config_key].options.get("type") is _parse_assignment:
            value = _merge_assignments(attrgetter(config_key)(file_settings), value)
        section, _, name = config_key.rpartition(".")
        if section:
            overrides.setdefault(section, {})[name] = value
        else:
            overrides[name] = value
    return validate_model(RunSettings, apply_overrides(file_settings, overrides), _format_error_location)


def _merge_assignments(file_values: dict[str, float], assignments: list[tuple[str, str]]) -> dict[str, Any]:
    """A flag replaces only its own entry, so that raising one limit does not remove the config file's others."""
    values: dict[str, Any] = file_values | dict(assignments)
    return {name: value for name, value in values.items() if name not in file_values or value != _REMOVE_ENTRY}


def load_tasks(arguments: argparse.Namespace) -> dict[str, Task]:
    """Return the eval set's tasks by id, or an empty dict if neither the flags nor the config name an eval set."""
    settings = load_settings(arguments)
    if not settings.eval_set:
        return {}
    return {task.task_id: task for task in read_eval_set(settings).tasks}


def parse_non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number >= 0, got {text!r}")
    return int(text)


def get_flag_name(config_key: str) -> str:
    """Return the flag of `config_key`, or the key itself if it has no flag."""
    return _FLAGS_BY_KEY[config_key].name if config_key in _FLAGS_BY_KEY else config_key


def _format_error_location(location: Location) -> str:
    for length in range(len(location), 0, -1):
        if flag := _FLAGS_BY_KEY.get(format_location(location[:length])):
            return " ".join([flag.name, *map(str, location[length:])])
    return format_location(location)

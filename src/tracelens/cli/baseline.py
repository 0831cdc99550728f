"""`tracelens baseline save`, `list`, `promote` and `prune`"""

import argparse
from collections import defaultdict
from pathlib import Path

from tracelens.baselines.manager import BaselineManager
from tracelens.baselines.records import TaskBaseline
from tracelens.baselines.storage import read_baselines
from tracelens.cli.console import format_command, format_table, print_notice, print_stdout
from tracelens.cli.flags import add_config_flags, load_settings
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.pipeline.baseline_update import BaselineUpdater
from tracelens.pipeline.inputs import format_prune_command
from tracelens.pipeline.pruning import (
    EvalSetIndex,
    get_recorded_index,
    prune_baselines,
    read_current_index,
    read_eval_set_index,
)
from tracelens.pipeline.settings import EVAL_SET_KEYS, RunSettings
from tracelens.reporting.metric_formatting import format_decimal
from tracelens.results.models import ReportData, read_results
from tracelens.support.errors import InputError
from tracelens.support.formatting import escape_control_characters, format_count, format_list, format_percent
from tracelens.support.git import format_commit

# The power estimate assumes this many runs if the config file does not set `num_runs`.
_DEFAULT_POWER_RUN_COUNT = 5


def configure_parser(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="ACTION", required=True)

    save_parser = subparsers.add_parser("save", help="store a run's results as the baselines")
    _add_update_arguments(save_parser)
    save_parser.add_argument("--canary", action="store_true", help="store fixed thresholds: any run below one blocks")
    save_parser.add_argument("--floor", type=float, metavar="RATE", help="the --canary pass rate (default: 1)")
    save_parser.add_argument("--prune", action="store_true", help="remove the baselines of tasks not in the eval set")
    save_parser.add_argument("--reason", metavar="TEXT", help="why the results are the new reference level")
    save_parser.set_defaults(execute=save_baselines)

    list_parser = subparsers.add_parser("list", help="list the stored baselines")
    add_config_flags(list_parser, ["baseline.file"])
    list_parser.set_defaults(execute=list_baselines)

    promote_parser = subparsers.add_parser("promote", help="update the baselines that a run exceeds, by their policy")
    _add_update_arguments(promote_parser)
    promote_parser.add_argument("--force", action="store_true", help="override the policy; requires --reason")
    promote_parser.add_argument("--reason", help="the reason for --force, which the baseline records")
    promote_parser.set_defaults(execute=promote_baselines)

    prune_parser = subparsers.add_parser("prune", help="remove the saved baselines of tasks not in the eval set")
    add_config_flags(prune_parser, ["baseline.file", *EVAL_SET_KEYS])
    prune_parser.add_argument("--canary", action="store_true", help="remove such canary baselines too")
    prune_parser.set_defaults(execute=prune_missing_tasks)


def _add_update_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, ["baseline.file"])
    parser.add_argument("--results", type=Path, metavar="PATH", help="a file from `run --output`")
    parser.add_argument("--task-id", nargs="+", action="extend", metavar="ID", help="select only these tasks")


def save_baselines(arguments: argparse.Namespace) -> int:
    if arguments.floor is not None and not (arguments.canary and 0 < arguments.floor <= 1):
        raise InputError("--floor requires --canary, and must be a pass rate > 0 and <= 1, like 0.8.")
    if arguments.reason is not None and not arguments.reason.strip():
        raise InputError("--reason is empty. State why the new baselines are accepted.")
    settings = load_settings(arguments)
    results = _read_run_results(arguments, settings)
    index = read_current_index(results, settings) if arguments.prune else get_recorded_index(results, settings.eval_set)
    with BaselineManager.locked(_get_baselines_path(settings)) as manager:
        updater = BaselineUpdater(manager, results, arguments.task_id, settings.gate_policy, settings.eval_set)
        if arguments.canary:
            updater.save_canaries(arguments.floor, arguments.reason)
        else:
            updater.save_baselines(arguments.reason)
        for line in _format_skip_reasons(updater):
            print_notice(f"warning: not saved. {line}")
        pruned_ids = prune_baselines(manager, index, include_unattributed=True) if arguments.prune else []
        if not updater.saved_task_ids and not pruned_ids:
            raise InputError("No baseline was saved.")
        if task_ids := updater.check.reduced_sample_task_ids:
            print_notice(f"warning: these now have fewer trials than their last baseline had: {format_list(task_ids)}")
        _report_dropped_metrics(updater)
        if pruned_ids:
            print_notice(f"removed {format_count(len(pruned_ids), 'baseline')}: {format_list(pruned_ids)}")
        _report_missing_tasks(manager, index, settings)
        manager.save()

    escaped_path = escape_control_characters(str(manager.baselines_path))
    noun = "canary floor" if arguments.canary else "baseline"
    print_stdout(f"Saved {format_count(len(updater.saved_task_ids), noun)} to {escaped_path}.")
    if unchanged_ids := updater.unchanged_task_ids:
        print_stdout(f"{len(unchanged_ids):,} of them already had these results.")
    if metric_names := updater.improved_metric_names:
        print_stdout(f"The improvement in {format_list(metric_names)} is confirmed, and is the new reference level.")
    if not arguments.canary:
        _print_power_estimate(manager, settings)
    if arguments.config:
        gate_usage = format_command("run", "--config", arguments.config, "--baseline-check")
    else:
        gate_usage = f"--baseline-check --baselines-file {escaped_path}"
    print_stdout(f"Next: commit {escaped_path}, and gate with {gate_usage}")
    return 0


def promote_baselines(arguments: argparse.Namespace) -> int:
    has_reason = bool(arguments.reason and arguments.reason.strip())
    if arguments.force != has_reason:
        raise InputError("--force and --reason require each other, so that the baseline records the override's reason.")
    settings = load_settings(arguments)
    read_baselines(_get_baselines_path(settings))  # the manager would treat a missing file as empty
    results = _read_run_results(arguments, settings)
    with BaselineManager.locked(_get_baselines_path(settings)) as manager:
        updater = BaselineUpdater(manager, results, arguments.task_id, settings.gate_policy, settings.eval_set)
        updater.promote_baselines(arguments.reason)
        _report_dropped_metrics(updater)
        promoted_ids = updater.saved_task_ids
        if promoted_ids:
            manager.save()
    print_stdout(f"Promoted {format_count(len(promoted_ids), 'baseline')}. {format_list(promoted_ids, 20)}".rstrip())
    for line in _format_skip_reasons(updater):
        print_stdout(f"  Kept. {line}")
    return 0 if promoted_ids else 1


def prune_missing_tasks(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    read_baselines(_get_baselines_path(settings))  # the manager would treat a missing file as empty
    index = read_eval_set_index(settings)
    with BaselineManager.locked(_get_baselines_path(settings)) as manager:
        pruned_ids = prune_baselines(manager, index, include_canaries=arguments.canary)
        if pruned_ids:
            manager.save()
        _report_missing_tasks(manager, index, settings)
    print_stdout(f"Removed {format_count(len(pruned_ids), 'baseline')}. {format_list(pruned_ids, 20)}".rstrip())
    return 0


def list_baselines(arguments: argparse.Namespace) -> int:
    baselines = read_baselines(_get_baselines_path(load_settings(arguments)))
    headings = (
        "Task",
        "Type",
        "Version",
        "Pass rate",
        "Reference",
        "Mean score",
        "Trials",
        "Updated",
        "Commit",
        "Reason",
    )
    rows = [_build_baseline_row(baselines[task_id]) for task_id in sorted(baselines)]
    print_stdout(format_table([headings, *rows]))
    return 0


def _get_baselines_path(settings: RunSettings) -> Path:
    if settings.baseline.file is None:
        raise InputError("--baselines-file is required, or --config with run.baseline.file.")
    return settings.baseline.file


def _read_run_results(arguments: argparse.Namespace, settings: RunSettings) -> ReportData:
    results_path = arguments.results or settings.outputs.results
    if results_path is None:
        raise InputError("--results is required, or --config with run.outputs.results.")
    return read_results(results_path)


def _report_missing_tasks(manager: BaselineManager, index: EvalSetIndex, settings: RunSettings) -> None:
    missing_ids = index.build_membership(manager).find_missing_task_ids()
    if missing_ids and index.path:
        has_canary = any(manager.baselines[task_id].is_canary for task_id in missing_ids)
        command = format_prune_command(settings, index.path, has_canary)
        print_notice(
            "warning: a full run is unevaluable while these saved tasks are not in the eval set: "
            f"{format_list(missing_ids)}. To remove them, run `{command}`"
        )


def _report_dropped_metrics(updater: BaselineUpdater) -> None:
    for metric_name, task_ids in updater.task_ids_by_dropped_metric.items():
        name = escape_control_characters(metric_name)
        print_notice(f"warning: the run has no {name}, so these baselines no longer have it: {format_list(task_ids)}")


def _print_power_estimate(manager: BaselineManager, settings: RunSettings) -> None:
    from tracelens.gate.power import describe_power  # imports NumPy

    run_count = settings.num_runs if "num_runs" in settings.model_fields_set else _DEFAULT_POWER_RUN_COUNT
    print_stdout(describe_power(list(manager.baselines.values()), run_count, settings.gate_policy))


def _format_skip_reasons(updater: BaselineUpdater) -> list[str]:
    task_ids_by_reason = defaultdict(list)
    for task_id, reason in updater.check.skip_reasons.items():
        task_ids_by_reason[reason].append(task_id)
    return [
        f"{escape_control_characters(reason)}: {format_list(task_ids)}"
        for reason, task_ids in task_ids_by_reason.items()
    ]


def _build_baseline_row(baseline: TaskBaseline) -> list[object]:
    values = {name: metric.baseline_value for name, metric in baseline.metrics.items()}
    reference = baseline.get_reference_metric(PASS_RATE)
    stale_suffix = " (stale)" if baseline.is_stale else ""
    return [
        baseline.task_id,
        baseline.baseline_type,
        baseline.version,
        format_percent(values.get(PASS_RATE)),
        format_percent(reference.baseline_value if reference else None),
        format_decimal(values.get(MEAN_SCORE)),
        max((metric.sample_size for metric in baseline.metrics.values()), default=0),
        f"{baseline.updated_at:%Y-%m-%d}{stale_suffix}",
        format_commit(baseline.git_commit or ""),
        baseline.update_reason or "",
    ]

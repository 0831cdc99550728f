"""`tracelens inspect`"""

import argparse
import sys
from pathlib import Path

from tracelens.cli.console import print_notice, print_stdout, should_use_color
from tracelens.cli.flags import add_config_flags, load_tasks, parse_non_negative_int
from tracelens.core.trial import TrialKind
from tracelens.pipeline.outputs import validate_output_paths, write_record, write_text
from tracelens.pipeline.settings import EVAL_SET_KEYS
from tracelens.reporting.inspection import FAILURE_KINDS, build_inspection, render_inspection, select_trials
from tracelens.results.trial_details import TruncationLimits
from tracelens.storage.trials_file import open_trials

_DEFAULT_MAX_PRINTED_TRIALS = 50


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("trials", type=Path, help="a trials file or a checkpoint")
    kind_group = parser.add_mutually_exclusive_group()
    kind_group.add_argument("--failures", action="store_true", help="select only failed trials")
    kind_group.add_argument("--all", action="store_true", help="select every trial")
    kind_group.add_argument(
        "--kind", nargs="+", choices=[kind.value for kind in TrialKind], help="select trials of these kinds"
    )
    add_argument(
        "--task-id",
        nargs="+",
        action="extend",
        default=[],
        metavar="ID",
        help="these tasks' failures and lowest scores",
    )
    add_argument(
        "--grader", nargs="+", action="extend", default=[], metavar="ID", help="select only these graders' failures"
    )
    add_argument("--against", type=Path, metavar="TRIALS", help="an earlier run, to show its passing trials")
    add_argument(
        "--max-steps",
        type=parse_non_negative_int,
        default=TruncationLimits.max_steps,
        metavar="N",
        help="maximum steps per trial (default: %(default)s)",
    )
    add_argument(
        "--max-chars",
        type=parse_non_negative_int,
        default=TruncationLimits.max_characters,
        metavar="N",
        help="maximum characters per field (default: %(default)s)",
    )
    add_argument("--full", action="store_true", help="disable truncation")
    add_argument(
        "--limit",
        type=parse_non_negative_int,
        metavar="N",
        help=f"maximum trials (default: {_DEFAULT_MAX_PRINTED_TRIALS} on stdout, all in a file)",
    )
    add_argument("--html", type=Path, metavar="PATH", help="also write an HTML page")
    add_argument("--json", type=Path, metavar="PATH", help="also write JSON")
    add_config_flags(parser, EVAL_SET_KEYS)
    parser.set_defaults(execute=inspect_trials)


def inspect_trials(arguments: argparse.Namespace) -> int:
    output_paths = [path for path in (arguments.html, arguments.json) if path]
    validate_output_paths(output_paths, [arguments.trials, arguments.against, arguments.eval_set])
    run = open_trials(arguments.trials)
    has_kind_option = arguments.failures or arguments.all or arguments.kind
    selection = select_trials(
        run,
        _get_trial_kinds(arguments),
        set(arguments.task_id),
        set(arguments.grader),
        include_lowest_score=bool(arguments.task_id) and not has_kind_option,
    )
    reference_run = open_trials(arguments.against) if arguments.against else None
    max_printed_trials = arguments.limit
    if max_printed_trials is None and not arguments.full:
        max_printed_trials = _DEFAULT_MAX_PRINTED_TRIALS
    inspection = build_inspection(
        str(arguments.trials),
        run,
        selection,
        max_trials=arguments.limit if output_paths else max_printed_trials,
        limits=_get_truncation_limits(arguments),
        eval_set_tasks=load_tasks(arguments),
        reference_run=reference_run,
        reference_source=str(arguments.against) if arguments.against else None,
    )
    if arguments.json:
        write_record(arguments.json, inspection)
    if arguments.html:
        from tracelens.reporting.templating import render_page  # imports Jinja

        write_text(arguments.html, render_page("inspection.html", inspection=inspection))
    inspection.trials = inspection.trials[:max_printed_trials]
    inspection.shown = len(inspection.trials)
    print_stdout(render_inspection(inspection, should_use_color()))
    if output_paths:
        print_notice(f"wrote {', '.join(map(str, output_paths))}")
    return 0


def _get_trial_kinds(arguments: argparse.Namespace) -> list[TrialKind]:
    if arguments.kind:
        return [TrialKind(kind) for kind in arguments.kind]
    return list(TrialKind if arguments.all else FAILURE_KINDS)


def _get_truncation_limits(arguments: argparse.Namespace) -> TruncationLimits:
    if arguments.full:
        return TruncationLimits(max_steps=sys.maxsize, max_characters=sys.maxsize)
    return TruncationLimits(max_steps=arguments.max_steps, max_characters=arguments.max_chars)

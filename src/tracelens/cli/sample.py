"""`tracelens sample`"""

import argparse
import json
from pathlib import Path

from tracelens.calibration.sampling import SAMPLING_STRATEGIES, sample_for_review
from tracelens.calibration.worksheet import format_worksheet_csv, is_csv_path, read_worksheet
from tracelens.cli.console import format_command, print_escaped, print_notice, print_stdout
from tracelens.cli.flags import add_config_flags, load_tasks, parse_non_negative_int
from tracelens.pipeline.outputs import validate_output_paths, write_text
from tracelens.pipeline.settings import EVAL_SET_KEYS
from tracelens.storage.trials_file import open_trials
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_escaped_json


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--trials", type=Path, required=True, metavar="PATH", help="a trials file or a checkpoint")
    add_argument("--size", type=parse_non_negative_int, default=20, metavar="N", help="the sample size (default: 20)")
    add_argument(
        "--strategy",
        choices=list(SAMPLING_STRATEGIES),
        default="diverse",
        help="default: diverse, which covers the range of scores",
    )
    add_argument("--grader", metavar="ID", help="use this grader's scores instead of the trials' aggregate scores")
    add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    add_argument(
        "--excerpt-chars",
        type=parse_non_negative_int,
        default=280,
        metavar="N",
        help="maximum characters per field (default: 280)",
    )
    add_argument("--output", type=Path, metavar="PATH", help="a .json or .csv file (default: JSON on stdout)")
    add_config_flags(parser, EVAL_SET_KEYS)
    parser.set_defaults(execute=sample_trials)


def sample_trials(arguments: argparse.Namespace) -> int:
    output_path: Path | None = arguments.output
    validate_output_paths([output_path], [arguments.trials, arguments.eval_set])
    if output_path and not _can_overwrite(output_path):
        raise InputError(
            f"{output_path} contains human grades, or is not a worksheet. Choose another --output, or delete it."
        )
    run = open_trials(arguments.trials)
    if not run.tasks:
        run.tasks = list(load_tasks(arguments).values())
    if not run.tasks:
        print_notice("warning: these trials do not carry their tasks; pass --eval-set to show each task's input")
    worksheet = sample_for_review(
        run, arguments.size, arguments.strategy, arguments.seed, arguments.excerpt_chars, arguments.grader
    )
    items = worksheet.items
    if len(items) < arguments.size:
        print_notice(f"warning: only {format_count(len(items), 'graded trial')} to draw from")

    rows = [item.to_dict() for item in items]
    if output_path is None:
        print_stdout(format_escaped_json(rows))
        return 0
    if is_csv_path(output_path):
        delimiter = "\t" if output_path.suffix.lower() == ".tsv" else ","
        write_text(output_path, format_worksheet_csv(items, delimiter))
    else:
        write_text(output_path, json.dumps(rows, indent=2, ensure_ascii=False) + "\n")
    row_count = format_count(len(items), "row")
    print_escaped(f"Wrote {row_count} to {output_path}. Fill in human_score (0 to 1) and human_passed.")
    print_stdout(f"Next: {format_command('reconcile', '--annotations', output_path)}")
    return 0


def _can_overwrite(path: Path) -> bool:
    """Return whether `path` is missing, empty, or a worksheet without annotations."""
    if not path.is_file() or path.stat().st_size == 0:
        return True
    try:
        items = read_worksheet(path)
    except InputError:
        return False
    return all(item.human_score is None and item.human_passed is None and not item.notes for item in items)

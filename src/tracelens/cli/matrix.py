"""`tracelens matrix`"""

import argparse
from functools import cache
from pathlib import Path

from tracelens.cli.console import format_command, format_table, print_escaped, print_notice, print_stdout
from tracelens.cli.event_loop import run_coroutine
from tracelens.cli.flags import add_config_flags, load_settings
from tracelens.cli.progress import ProgressDisplay
from tracelens.core.metrics import MEAN_SCORE, PASS_RATE
from tracelens.pipeline.matrix_job import MatrixJob
from tracelens.pipeline.settings import EVAL_SET_KEYS, RunSettings
from tracelens.reporting.matrix_report import MatrixViewModel

_CONFIG_KEYS = (
    *EVAL_SET_KEYS,
    *("task_ids", "tags", "categories", "num_runs", "max_concurrency", "timeout", "executor", "progress"),
    *("checkpoint", "max_infra_retries", "infra_exceptions", "max_error_rate"),
)


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, _CONFIG_KEYS)
    add_argument = parser.add_argument
    add_argument("--metric", choices=(PASS_RATE, MEAN_SCORE), default=PASS_RATE, help="default: %(default)s")
    add_argument(
        "--output", type=Path, metavar="DIRECTORY", help="default: matrix, in the directory of run.outputs.results"
    )
    parser.set_defaults(execute=run_matrix, config=Path("tracelens.yaml"))


def run_matrix(arguments: argparse.Namespace) -> int:
    settings = load_settings(arguments)
    directory: Path = arguments.output or _get_default_directory(settings, arguments.config)
    job = MatrixJob(settings, directory, arguments.metric, cache(print_notice))
    with ProgressDisplay(settings.progress, job.max_trial_count) as progress:
        job.on_progress = progress.update
        results = run_coroutine(job.run(), owns_process=arguments.owns_process)

    print_notice(f"wrote {directory / 'matrix.html'}, matrix.md and matrix.json, and a directory for each variant")
    view_model = MatrixViewModel(results)
    print_escaped(view_model.headline, "")
    print_stdout(format_table([view_model.headings, *view_model.rows]))
    print_escaped("", *view_model.notes)
    if len(results.variants) > 1:
        trials_paths = [directory / variant.name / "trials.json" for variant in results.variants[:2]]
        print_stdout(f"\nTo compare two variants task by task: {format_command('compare', *trials_paths)}")
    return results.exit_code


def _get_default_directory(settings: RunSettings, config_path: Path) -> Path:
    return (settings.outputs.results or config_path).parent / "matrix"

"""`tracelens run`, and the job execution that `merge` and `regrade` share with it."""

import argparse
from collections.abc import Callable
from functools import cache

from tracelens.cli.console import print_notice, print_stdout, should_use_color
from tracelens.cli.event_loop import run_coroutine
from tracelens.cli.flags import add_config_flags, get_flag_name, get_flag_values, load_settings
from tracelens.cli.hints import HintBuilder
from tracelens.cli.progress import ProgressDisplay
from tracelens.pipeline.job import Job, NotifyCallback, UnsavedResultsError
from tracelens.pipeline.option_checks import validate_options
from tracelens.pipeline.run_job import RunJob, create_run_job
from tracelens.pipeline.settings import RunSettings
from tracelens.reporting.terminal import render_summary
from tracelens.reporting.view_models import ReportViewModel
from tracelens.results.models import ReportData


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.set_defaults(execute=run_evaluation)


def run_evaluation(arguments: argparse.Namespace) -> int:
    def create_job(settings: RunSettings, notify: NotifyCallback) -> Job:
        if settings.matrix:
            notify(f"this runs only run.adapter; `tracelens matrix` ranks the {len(settings.matrix)} variants")
        shard = settings.shard
        trials_path = settings.outputs.trials
        if shard and trials_path and "outputs.trials" not in get_flag_values(arguments):
            # The config file's path is for the merged trials.
            settings.outputs.trials = trials_path.with_stem(f"{trials_path.stem}-{shard.index}-of-{shard.count}")
        return create_run_job(settings, notify)

    return execute_job(arguments, create_job)


def execute_job(arguments: argparse.Namespace, create_job: Callable[[RunSettings, NotifyCallback], Job]) -> int:
    """Load the settings, run the job that `create_job` returns, print its summary, and return the exit code."""
    settings = load_settings(arguments)
    validate_options(settings, get_flag_values(arguments), get_flag_name)
    baseline = settings.baseline
    if baseline.file and not baseline.enabled and "baseline.enabled" not in get_flag_values(arguments):
        print_notice("warning: the baselines file is not used without --baseline-check")
    print_notice_once = cache(print_notice)
    job = create_job(settings, print_notice_once)
    results = _run_with_progress(job, settings, arguments.owns_process)

    if results.provenance and (shard := results.provenance.shard):
        print_notice(f"wrote {settings.outputs.trials}")
        print_stdout(f"SHARD {shard}: no verdict until the shards are merged\n")
        print_stdout(f"{ReportViewModel(results).run_summary}\n")
        print_stdout(f"Next: give the trials files of all {shard.count} shards to `tracelens merge`.")
        return 0
    if results.gate:
        for warning in results.gate.warnings:
            print_notice_once(f"warning: {warning}")
    if output_paths := [str(path) for _, path in settings.outputs if path]:
        print_notice(f"wrote {', '.join(output_paths)}")
    hints = HintBuilder(arguments.argv, settings, arguments.config).build_hints(results)
    summary = render_summary(results, should_use_color(), has_displayed_warnings=True)
    print_stdout("\n".join([summary, "", *hints]))
    return results.gate.exit_code if results.gate else 0


def _run_with_progress(job: Job, settings: RunSettings, owns_process: bool) -> ReportData:
    try:
        with ProgressDisplay(settings.progress, job.max_trial_count) as progress:
            job.on_progress = progress.update
            return run_coroutine(job.run(), owns_process=owns_process)
    except KeyboardInterrupt as interrupt:
        if isinstance(job, RunJob):
            if settings.checkpoint:
                interrupt.add_note("Finished trials are in the checkpoint; the same command resumes.")
            else:
                interrupt.add_note("With --checkpoint PATH a run can resume.")
        raise
    except UnsavedResultsError as error:
        print_stdout(render_summary(error.results, should_use_color()))
        raise

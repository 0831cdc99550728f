"""`tracelens regrade`"""

import argparse
from pathlib import Path

from tracelens.cli.flags import VERDICT_KEYS, add_config_flags, get_flag_values
from tracelens.cli.run import execute_job
from tracelens.pipeline.job import NotifyCallback
from tracelens.pipeline.regrade_job import RegradeJob
from tracelens.pipeline.settings import RunSettings

_GRADING_KEYS = ("graders", "max_concurrency", "progress", "max_infra_retries", "infra_exceptions")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trials", type=Path, help="a trials file or a checkpoint")
    add_config_flags(parser, [*_GRADING_KEYS, *VERDICT_KEYS])
    parser.set_defaults(execute=regrade_trials)


def regrade_trials(arguments: argparse.Namespace) -> int:
    def create_job(settings: RunSettings, notify: NotifyCallback) -> RegradeJob:
        # Never overwrite the config file's trials path: it stores the last run, whose agent calls cost money.
        settings.outputs.trials = get_flag_values(arguments).get("outputs.trials")
        return RegradeJob(arguments.trials, settings, notify)

    return execute_job(arguments, create_job)

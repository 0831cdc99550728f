"""`tracelens merge`"""

import argparse
from pathlib import Path

from tracelens.cli.flags import VERDICT_KEYS, add_config_flags, get_flag_values
from tracelens.cli.run import execute_job
from tracelens.pipeline.job import NotifyCallback
from tracelens.pipeline.merge_job import MergeJob
from tracelens.pipeline.settings import RunSettings


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", type=Path, nargs="+", metavar="SHARD", help="the trials file of each shard")
    add_config_flags(parser, ["progress", *VERDICT_KEYS])
    parser.set_defaults(execute=merge_shards)


def merge_shards(arguments: argparse.Namespace) -> int:
    def create_job(settings: RunSettings, notify: NotifyCallback) -> MergeJob:
        return MergeJob(arguments.shards, settings, notify, explicit_keys=get_flag_values(arguments))

    return execute_job(arguments, create_job)

"""A script that runs the starter project and saves its first baselines. Its arguments are CONFIG and BASELINES."""

import sys

from tracelens.baselines.manager import BaselineManager
from tracelens.pipeline.api import run_suite
from tracelens.pipeline.baseline_update import BaselineUpdater


def save_initial_baselines(config_path: str, baselines_path: str) -> None:
    manager = BaselineManager(baselines_path)
    results = run_suite(config_path, baseline={"enabled": False}, outputs={"report": None, "html_report": None})
    BaselineUpdater(manager, results).save_baselines()
    manager.save()


if __name__ == "__main__":
    save_initial_baselines(*sys.argv[1:])

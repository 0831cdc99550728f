"""Runs the command of TraceLens 0.7.0 on simulated suites, and prints the fraction of runs that it blocks.

Standard input is a JSON list of [baseline scores, candidate scores], each indexed by task and run.
The arguments are passed on to `tracelens run`.
"""

import contextlib
import io
import json
import sys
import tempfile
from collections import deque
from importlib.metadata import entry_points
from pathlib import Path

from tracelens import AgentAdapter, BaselineManager, CodeGrader

RUN_ARGUMENTS = (
    "run --eval-set tasks.json --adapter __main__.ReplayAgent --graders __main__.ScoreGrader "
    "--baseline-check --baselines-file=baselines.json"
)
BLOCKED_EXIT_CODE = 1

pending_scores_by_task = {}


class ReplayAgent(AgentAdapter):
    async def run(self, task):
        transcript = self.start_transcript(task)
        transcript.final_output = pending_scores_by_task[task.task_id].popleft()
        return transcript


class ScoreGrader(CodeGrader):
    def __init__(self):
        super().__init__("score")

    def compute_metrics(self, transcript, task):
        return {"score": transcript.final_output}

    def determine_pass(self, metrics, task):
        return metrics["score"] == 1, metrics["score"]


def prepare_suite(baseline_scores, candidate_scores):
    """Write baselines.json and tasks.json, and queue `candidate_scores` for `ReplayAgent`."""
    Path("baselines.json").unlink(missing_ok=True)
    manager = BaselineManager("baselines.json")
    tasks = []
    for index, scores in enumerate(baseline_scores):
        task_id = f"t{index}"
        # One metric is TraceLens's best case: with two, it would count the same evidence twice.
        manager.update_baseline(task_id, {"pass_rate": sum(scores) / len(scores)}, sample_size=len(scores))
        pending_scores_by_task[task_id] = deque(candidate_scores[index])
        tasks.append({"task_id": task_id, "name": task_id, "input_data": {}})
    manager.save()
    Path("tasks.json").write_text(json.dumps(tasks))


def run_gate(run_count, extra_flags):
    """Run `tracelens run` in this process, and return its exit code."""
    [entry_point] = entry_points(group="console_scripts", name="tracelens")
    tracelens_main = entry_point.load()
    sys.argv = ["tracelens", *RUN_ARGUMENTS.split(), f"--num-runs={run_count}", *extra_flags]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            return tracelens_main()
        except SystemExit as system_exit:
            return system_exit.code


def main():
    extra_flags = sys.argv[1:]
    exit_codes = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for baseline_scores, candidate_scores in json.load(sys.stdin):
            prepare_suite(baseline_scores, candidate_scores)
            exit_codes.append(run_gate(len(candidate_scores[0]), extra_flags))
    print(exit_codes.count(BLOCKED_EXIT_CODE) / len(exit_codes))


if __name__ == "__main__":
    main()

"""A project whose agent replays recorded trials, with their results, costs, tokens, calls and durations.

The records are rows in the format of τ²-bench's outcomes.csv.
"""

import csv
import random

from support.paths import SHARED_DIRECTORY
from support.project import Project

RECORDED_AGENT = """
    import collections, datetime, json, pathlib
    from tracelens import AgentAdapter, TranscriptStep

    class Agent(AgentAdapter):
        def __init__(self):
            self.rows_by_task = collections.defaultdict(collections.deque)
            for row in json.loads(pathlib.Path("rows.json").read_text()):
                self.rows_by_task[row["task"]].append(row)

        async def run(self, task):
            rows = self.rows_by_task[task.task_id]
            row = rows[0]
            rows.rotate(-1)
            transcript = self.start_transcript(task)
            step = TranscriptStep(
                step_type="llm_call",
                model=row["model"],
                tokens_in=row["input_tokens"],
                tokens_out=row["output_tokens"],
                cost_usd=row["cost_usd"],
            )
            transcript.add_step(step)
            duration = datetime.timedelta(seconds=float(row["duration_seconds"]))
            transcript.completed_at = transcript.started_at
            transcript.started_at -= duration
            transcript.final_output = "resolved" if int(row["passed"]) else "unresolved"
            return transcript
"""
RECORDED_CONFIG = """
    run:
      eval_set: tasks.json
      adapter: agent.Agent
      graders: [exact_match]
      num_runs: 4
      outputs: {results: results.json, trials: trials.json}
      baseline: {file: baselines.json}
"""


def read_tau2_rows(domain, model):
    with (SHARED_DIRECTORY / "data/tau2/outcomes.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if (row["domain"], row["model"]) == (domain, model)]


def generate_rows(seed, pass_probability, cost_usd=0.05, task_count=40, category_count=2, model="synthetic"):
    """Return 4 trials of each task. `pass_probability` is a number, or a function of the task's index."""
    rng = random.Random(seed)
    rows = []
    for index in range(task_count):
        probability = pass_probability(index) if callable(pass_probability) else pass_probability
        for _ in range(4):
            size = rng.lognormvariate(0, 0.3)
            row = {
                "task": f"t{index}",
                "category": f"c{index % category_count}",
                "model": model,
                "passed": rng.random() < probability,
                "cost_usd": cost_usd and cost_usd * size,
                "input_tokens": round(9000 * size),
                "output_tokens": round(500 * size),
                "duration_seconds": 20 * size,
            }
            rows.append(row)
    return rows


class RecordedProject(Project):
    def write_rows(self, rows):
        tasks = {
            row["task"]: {
                "task_id": row["task"],
                "name": row.get("name", row["task"]),
                "category": row["category"] or None,
                "input": "Resolve the ticket.",
                "expected": "resolved",
            }
            for row in rows
        }
        self.write("agent.py", RECORDED_AGENT)
        self.write("tracelens.yaml", RECORDED_CONFIG)
        self.write("tasks.json", list(tasks.values()))
        self.write("rows.json", rows)

    def create_baseline(self, rows, *save_arguments):
        self.write_rows(rows)
        self.run_eval()
        self.save_baseline(*save_arguments)

    def run_gate(self, rows, *arguments, expected_exit_code=0):
        """Replay `rows` against the saved baselines, and return the summary."""
        __tracebackhide__ = True
        self.write_rows(rows)
        return self.run_eval("--baseline-check", *arguments, expected_exit_code=expected_exit_code).stdout

    def render_report(self, format_name):
        return self.run_tracelens("report", "--results", "results.json", "--format", format_name).stdout

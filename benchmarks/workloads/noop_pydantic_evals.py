"""The workload of noop_agent.py in pydantic-evals: load the tasks, run them, and write the result of every case."""

import json
import sys
from pathlib import Path

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected
from pydantic_evals.reporting import EvaluationReportAdapter


async def add_numbers(inputs):
    return {"answer": inputs["a"] + inputs["b"]}


run_count = int(sys.argv[1])
cases = [
    Case(name=task["task_id"], inputs=task["input_data"], expected_output={"answer": task["metadata"]["expected"]})
    for task in json.loads(Path("tasks.json").read_text())["tasks"]
]
dataset = Dataset(name="sums", cases=cases, evaluators=[EqualsExpected()])
report = dataset.evaluate_sync(add_numbers, repeat=run_count, max_concurrency=5, progress=False)
Path("trials.json").write_bytes(EvaluationReportAdapter.dump_json(report))
Path("results.json").write_text(report.averages().model_dump_json())

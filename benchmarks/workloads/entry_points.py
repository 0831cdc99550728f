"""Prints, as JSON, the seconds that each public Python entry point takes in a project of command_time.py.

Both TraceLens and Traceward run this file. The first argument is the timeout for one call, in seconds.
A fast call is repeated, so that its minimum time excludes lazy imports.
"""

import asyncio
import json
import math
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

TIMEOUT_SECONDS = int(sys.argv[1])
# A call is not repeated once its samples add up to this.
REPEAT_BUDGET_SECONDS = 2
RUN_COUNT = 5

seconds_by_label = {}


class CallTimeout(BaseException):
    """Not an `Exception`, so that the measured code does not catch it."""


def raise_timeout(_signal_number, _frame):
    raise CallTimeout


def time_call(label, function, max_repeat_count=3):
    """Record the minimum time of `function()` under `label`, and return its result."""
    samples = []
    result = None
    while len(samples) < max_repeat_count and sum(samples) < REPEAT_BUDGET_SECONDS:
        signal.alarm(TIMEOUT_SECONDS)
        start_time = time.perf_counter()
        try:
            result = function()
            samples.append(time.perf_counter() - start_time)
        except CallTimeout:
            samples.append(math.inf)
        signal.alarm(0)
    seconds_by_label[label] = min(samples)
    return result


def import_tracelens():
    """Import the package, and the lazily exported classes that a run requires."""
    package = import_module("tracelens")
    for name in ("EvaluationRunner", "JSONTaskLoader", "ReportGenerator"):
        getattr(package, name)
    return package


def time_loaders(tracelens):
    """Return the loaded tasks."""
    tasks = time_call("JSONTaskLoader.load", lambda: tracelens.JSONTaskLoader().load("tasks.json"))
    Path("tasks.jsonl").write_text("".join(json.dumps({"input": task.input_data}) + "\n" for task in tasks))
    Path("tasks.csv").write_text("input\n" + "".join(f"{task.name}\n" for task in tasks))
    time_call("JSONLTaskLoader.load", lambda: tracelens.JSONLTaskLoader().load("tasks.jsonl"))
    time_call("CSVTaskLoader.load", lambda: tracelens.CSVTaskLoader().load("tasks.csv"))
    return tasks


def time_runner(tracelens, tasks):
    """Return the batch of trials."""
    # These import tracelens, so importing them at the top would hide its import time.
    import large_transcripts
    import noop_agent

    if hasattr(tracelens, "run_suite"):  # only in Traceward
        settings = {
            "eval_set": "tasks.json",
            "adapter": "large_transcripts.Agent",
            "graders": ["noop_agent.SumGrader"],
            "num_runs": RUN_COUNT,
            "min_score": 0.5,
        }
        time_call("run_suite", lambda: tracelens.run_suite(**settings))
        time_call("read_trials", lambda: len(tracelens.read_trials("trials.json").trials))
    config = tracelens.RunnerConfig(num_runs=RUN_COUNT)
    runner = tracelens.EvaluationRunner(large_transcripts.Agent(), [noop_agent.SumGrader()], config)
    eval_set = tracelens.EvalSet(name="sums", tasks=tasks)
    return time_call("EvaluationRunner.run", lambda: asyncio.run(runner.run(eval_set)))


def time_graders(tracelens, task, batch):
    async def grade_trials(grader):
        for trial in batch.trials:
            await grader.grade(trial.transcript, task)

    for grader in (
        tracelens.ContainsGrader("g", required=["answer"]),
        tracelens.RegexMatchGrader("g", patterns=[r"\d+"]),
        tracelens.JsonSchemaGrader("g", schema={"type": "object", "properties": {"answer": {"type": "integer"}}}),
        tracelens.TokenBudgetGrader("g", max_tokens=1000),
        tracelens.ToolCallGrader("g", forbidden_tools=["rm"]),
    ):
        time_call(f"{type(grader).__name__}.grade", lambda grader=grader: asyncio.run(grade_trials(grader)))


def time_reports(tracelens, batch):
    generator = tracelens.ReportGenerator()
    report = time_call("ReportGenerator.build_report", lambda: generator.build_report(batch))
    time_call("ReportGenerator.render_markdown", lambda: generator.render_markdown(report))
    time_call("ReportGenerator.render_html", lambda: generator.render_html(report))


def time_statistics(tracelens, batch):
    pass_results = batch.get_pass_results_by_task()
    scores = [index * 0.618 % 1 for index in range(len(batch.trials))]  # evenly distributed over [0, 1)
    time_call("compare_runs", lambda: tracelens.compare_runs(batch, batch))
    time_call("pass_at_k_estimator", lambda: tracelens.pass_at_k_estimator(pass_results, 3))
    time_call("pass_to_k_estimator", lambda: tracelens.pass_to_k_estimator(pass_results, 3))
    time_call("bootstrap_ci", lambda: tracelens.bootstrap_ci(scores, seed=1))
    time_call("estimate_metric", lambda: tracelens.estimate_metric(scores))


def time_calibration(batch):
    from tracelens.calibration import CalibrationAnalyzer, sample_for_review

    time_call("sample_for_review", lambda: sample_for_review(batch, size=20))
    rows = json.loads(Path("review.json").read_text())
    time_call("CalibrationAnalyzer.analyze_worksheet", lambda: CalibrationAnalyzer().analyze_worksheet(rows))


def time_baselines(tracelens, batch):
    pass_results = batch.get_pass_results_by_task()
    baselines_path = "api_baselines.json"

    def save_baselines():
        Path(baselines_path).unlink(missing_ok=True)
        manager = tracelens.BaselineManager(baselines_path)
        for task_id in pass_results:
            manager.update_baseline(task_id, {"pass_rate": 0.8}, sample_size=10)
        manager.save()

    time_call("BaselineManager.save", save_baselines)
    manager = time_call("BaselineManager, loading", lambda: tracelens.BaselineManager(baselines_path))
    baselines = {}
    candidate_metrics = {}
    for task_id, task_results in pass_results.items():
        baselines[task_id] = manager.get_baseline(task_id)
        candidate_metrics[task_id] = [{"pass_rate": float(passed)} for passed in task_results]
    detector = tracelens.RegressionDetector()
    time_call("RegressionDetector.compare_multiple", lambda: detector.compare_multiple(baselines, candidate_metrics))


def main():
    signal.signal(signal.SIGALRM, raise_timeout)
    tracelens = time_call("Importing the runner, a loader and reports", import_tracelens, max_repeat_count=1)
    tasks = time_loaders(tracelens)
    batch = time_runner(tracelens, tasks)
    time_graders(tracelens, tasks[0], batch)
    time_reports(tracelens, batch)
    time_statistics(tracelens, batch)
    time_calibration(batch)
    time_baselines(tracelens, batch)
    print(json.dumps(seconds_by_label))


if __name__ == "__main__":
    main()

"""Builds tasks, baselines and runs through the public API of `tracelens`."""

import asyncio

from tracelens import (
    AgentAdapter,
    BaselineManager,
    EvalSet,
    EvaluationRunner,
    ExactMatchGrader,
    RunnerConfig,
    SimpleAdapter,
    Task,
    TaskBaseline,
)


def build_task(task_id="a", expected="ok", **fields):
    """Return a task with the input `{"id": task_id}` and the expected output `expected`, unless `fields` has others."""
    defaults = {"input_data": {"id": task_id}, "expectation": {"expected_output": expected}}
    return Task(task_id=task_id, name=task_id, **(defaults | fields))


def run_trials(agent, tasks=("a",), graders=None, **config):
    """Run `agent` (an adapter or a function) on `tasks` (tasks or task ids), and return the `TrialBatch`.

    `graders` defaults to exact match, and `config` has the fields of `RunnerConfig`.
    """
    adapter = agent if isinstance(agent, AgentAdapter) else SimpleAdapter(agent)
    tasks = [build_task(task) if isinstance(task, str) else task for task in tasks]
    runner = EvaluationRunner(adapter, graders or [ExactMatchGrader()], RunnerConfig(**config))
    return asyncio.run(runner.run(EvalSet(name="suite", tasks=tasks)))


def write_summary_baselines(path, metrics_by_task):
    """Save baselines without trial values. `metrics_by_task[task_id][metric]` has the keywords of `add_metric`."""
    manager = BaselineManager(path)
    for task_id, metrics in metrics_by_task.items():
        baseline = TaskBaseline(task_id=task_id)
        for metric_name, fields in metrics.items():
            baseline.add_metric(metric_name, **fields)
        manager.set_baseline(baseline)
    manager.save()


def build_worksheet_rows(grader_scores, human_scores):
    """Return the rows of a completed calibration worksheet, in which a score of 0.5 or more passes."""
    return [
        {
            "task_id": f"t{index}",
            "grader_score": grader_score,
            "grader_passed": grader_score >= 0.5,
            "human_score": human_score,
            "human_passed": human_score >= 0.5,
        }
        for index, (grader_score, human_score) in enumerate(zip(grader_scores, human_scores, strict=True))
    ]

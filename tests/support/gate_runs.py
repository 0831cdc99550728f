"""Builds the inputs of the gate. A task's trials are a string with one character per round:

1  passes    I  infrastructure error    R  passes after an infrastructure retry
0  fails     G  grader error            X  the provider rejects the request
"""

from tracelens import MetricBaseline, TaskBaseline
from tracelens.core.run_metrics import RunMetrics, TaskMetrics
from tracelens.core.trial import TrialKind

TRIAL_KINDS = {
    "1": TrialKind.PASSED,
    "R": TrialKind.PASSED,
    "0": TrialKind.AGENT,
    "I": TrialKind.INFRA,
    "X": TrialKind.INFRA,
    "G": TrialKind.GRADER,
}
TASK_HASH = "task-hash"
STABLE_ROUNDS = "1111111111"


def build_run(**rounds_by_task):
    run_metrics = RunMetrics({task_id: TaskMetrics(TASK_HASH) for task_id in rounds_by_task})
    for task_id, rounds in rounds_by_task.items():
        task = run_metrics.tasks[task_id]
        for run_index, symbol in enumerate(rounds):
            kind = TRIAL_KINDS[symbol]
            task.record_trial(run_index, kind, float(kind is TrialKind.PASSED))
            if symbol == "R":
                task.record_retry(run_index)
            elif symbol == "X":
                task.record_rejection(run_index)
    return run_metrics


def build_baselines(**rounds_by_task):
    baselines = {}
    for task_id, rounds in rounds_by_task.items():
        values = [float(symbol) for symbol in rounds]
        pass_rate = MetricBaseline(
            metric_name="pass_rate", baseline_value=sum(values) / len(values), sample_size=len(values), rounds=values
        )
        baselines[task_id] = TaskBaseline(task_id=task_id, task_hash=TASK_HASH, metrics={"pass_rate": pass_rate})
    return baselines


def repeat_task(rounds, task_count):
    return {f"task{index}": rounds for index in range(task_count)}

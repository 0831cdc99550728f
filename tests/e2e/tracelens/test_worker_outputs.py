"""Outputs that a worker process cannot send to its parent."""

from support.factories import run_trials
from support.unbounded_agent import UNBOUNDED_OUTPUT_BUILDERS, return_named_output


def test_process_executor_output_with_unbounded_value_fails_only_its_trial():
    task_ids = [*UNBOUNDED_OUTPUT_BUILDERS, "finite"]

    batch = run_trials(return_named_output, task_ids, executor="process", max_concurrency=1)

    assert [trial.task_id for trial in batch.trials if trial.passed] == ["finite"]
    assert all("final_output contains" in trial.error_message for trial in batch.trials if not trial.passed)

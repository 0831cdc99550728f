"""The gate's verdicts on seeded suites equal the recorded ones.

After a change to the gate's method, run `PYTHONPATH=tests python tests/simulation/test_recorded_verdicts.py`.
"""

import json
from pathlib import Path

import pytest

from support.simulation import SuiteSpec, generate_suite
from tracelens.gate.decision import evaluate_gate

RECORDED_VERDICTS_PATH = Path(__file__).parents[1] / "fixtures/simulation_verdicts.jsonl"
SUITES = {
    "standard": SuiteSpec(),
    "small": SuiteSpec(20, baseline_run_count=3),
    "continuous": SuiteSpec(20, score_type="continuous"),
    "errors": SuiteSpec(20, infra_error_rate=0.2, unequal_baselines=True),
    "summary": SuiteSpec(20, summary_baselines=True),
    "summary_continuous": SuiteSpec(20, summary_baselines=True, score_type="continuous"),
    "summary_two_graders": SuiteSpec(20, summary_baselines=True, score_type="two_graders", baseline_run_count=3),
    "single_run": SuiteSpec(5, baseline_run_count=1),
    "flaky": SuiteSpec(30, task_mix="flaky"),
}


def read_records():
    return [json.loads(line) for line in RECORDED_VERDICTS_PATH.read_text().splitlines()]


def compute_record(record):
    """Return `record` with the current verdict on its suite, scenario, seed and mode."""
    suite = generate_suite(SUITES[record["suite"]], record["scenario"], record["seed"])
    run_metrics, policy = suite.run(record["mode"] == "adaptive")
    verdict = evaluate_gate(run_metrics, suite.baselines, policy)
    task_p_values = [change.p_value_adjusted for task in verdict.tasks for change in task.regressions]
    return record | {
        "status": verdict.status,
        "trial_count": run_metrics.count_trial_kinds().total(),
        "runs_needed": verdict.runs_needed,
        "blocking_tasks": " ".join(task.task_id for task in verdict.tasks if task.blocking),
        "suite_p_values": [round_p_value(change.p_value_adjusted) for change in verdict.suite],
        "min_task_p_value": round_p_value(min(filter(None, task_p_values), default=None)),
    }


def round_p_value(p_value):
    return None if p_value is None else float(f"{p_value:.4g}")


@pytest.mark.parametrize("suite_name", SUITES)
def test_gate_seeded_suite_matches_recorded_verdicts(suite_name):
    records = [record for record in read_records() if record["suite"] == suite_name]
    assert len(records) == 40

    for expected in records:
        assert compute_record(expected) == expected


if __name__ == "__main__":
    lines = [json.dumps(compute_record(record)) + "\n" for record in read_records()]
    RECORDED_VERDICTS_PATH.write_text("".join(lines))

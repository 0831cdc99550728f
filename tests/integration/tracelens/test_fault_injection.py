"""Seeded faults in `run_suite`: none makes a clearly worse agent pass, and no outage blocks a sound one.

Set FAULT_INJECTION_SEEDS to a few hundred for a thorough run.
"""

import os
import random
from dataclasses import dataclass, field
from math import sqrt

import pytest

from tracelens import CodeGrader, GateStatus, InfraError, run_suite
from tracelens.support.retry import RetryPolicy

SEEDS = range(int(os.environ.get("FAULT_INJECTION_SEEDS", "1")))
TASK_IDS = [f"t{index:02}" for index in range(50)]
FLAKY_TASK_IDS = TASK_IDS[::5]
AFFECTED_TASK_COUNT = 15
OUTAGE_CALL_COUNT = 20
ALPHA = 0.05

GATE_SETTINGS = {
    "fixed": {"baseline": {"enabled": True, "file": "baselines.json"}},
    "adaptive": {"baseline": {"enabled": True, "file": "baselines.json"}, "adaptive": True},
    # Without the default error limit, which would decide most of these runs by itself.
    "min_score": {"min_score": 0.88, "max_error_rate": 1.0},
}


@dataclass
class FaultyAgent:
    """Passes 99% of its calls, or 80% on `FLAKY_TASK_IDS`, apart from the faults that its fields specify."""

    rng: random.Random
    affected_task_ids: list[str] = field(default_factory=list)
    fault_rate: float = 0.0
    fault: str | type[Exception] = "wrong"
    """The output or the exception of `fault_rate` of the calls for `affected_task_ids`."""
    error_rate: float = 0.0
    """The probability of a connection error in any call."""
    outage_rate: float = 0.0
    """The probability that a call starts an outage of `OUTAGE_CALL_COUNT` calls."""
    outage_fault: str | type[Exception] = ConnectionError
    remaining_outage_calls: int = 0

    async def run(self, input_data):
        result = self._choose_result(input_data["id"])
        if not isinstance(result, str):
            raise result("injected fault")
        return result

    def _choose_result(self, task_id):
        if not self.remaining_outage_calls and self.rng.random() < self.outage_rate:
            self.remaining_outage_calls = OUTAGE_CALL_COUNT
        if self.remaining_outage_calls:
            self.remaining_outage_calls -= 1
            return self.outage_fault
        if self.rng.random() < self.error_rate:
            return ConnectionError
        if task_id in self.affected_task_ids and self.rng.random() < self.fault_rate:
            return self.fault
        pass_rate = 0.8 if task_id in FLAKY_TASK_IDS else 0.99
        return "ok" if self.rng.random() < pass_rate else "wrong"


class FaultyJudge(CodeGrader):
    """Passes the output "ok", and raises for the outputs that name an error."""

    def __init__(self):
        super().__init__("judge")

    def compute_metrics(self, transcript, task):
        if transcript.final_output == "judge outage":
            raise InfraError("HTTP 500")
        if transcript.final_output == "judge crash":
            raise ValueError("no verdict")
        return {"correct": float(transcript.final_output == "ok")}

    def determine_pass(self, metrics, task):
        return metrics["correct"] == 1, metrics["correct"]


@pytest.fixture(autouse=True)
def enter_project_without_backoff(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    monkeypatch.setattr(RetryPolicy, "_compute_backoff", lambda self, retry_count: 0.0)


def run_agent(project, agent, task_ids=TASK_IDS, **settings):
    tasks = [{"task_id": task_id, "name": task_id, "input_data": {"id": task_id}} for task_id in task_ids]
    project.write("tasks.json", tasks)
    return run_suite(eval_set="tasks.json", adapter=agent.run, graders=[FaultyJudge()], **({"num_runs": 5} | settings))


def save_baselines(project, rng):
    if project.exists("baselines.json"):
        project.remove("baselines.json")
    run_agent(project, FaultyAgent(rng), num_runs=10, outputs={"results": "results.json"})
    project.run_tracelens("baseline", "save", "--results", "results.json", "--baselines-file", "baselines.json")


def choose_affected_tasks(rng):
    """Return scattered tasks or consecutive ones, whose errors in one round resemble an outage."""
    if rng.random() < 0.5:
        return rng.sample(TASK_IDS, AFFECTED_TASK_COUNT)
    start_index = rng.randrange(len(TASK_IDS) - AFFECTED_TASK_COUNT + 1)
    return TASK_IDS[start_index : start_index + AFFECTED_TASK_COUNT]


def build_worse_runs(rng):
    """Return the keywords of `run_agent` by fault name. Each agent also has task-independent errors."""

    def build_agent(affected_task_ids, fault_rate, fault):
        independent_errors = rng.choice([{}, {"error_rate": 0.03}, {"outage_rate": 1 / 500}])
        return FaultyAgent(rng, affected_task_ids, fault_rate, fault, **independent_errors)

    deleted_task_ids = choose_affected_tasks(rng)
    return {
        "agent errors": {"agent": build_agent(TASK_IDS, 0.35, ValueError), "max_infra_retries": rng.choice([0, 2])},
        "judge errors": {
            "agent": build_agent(TASK_IDS, 0.35, rng.choice(["judge outage", "judge crash"])),
            "max_infra_retries": rng.choice([0, 2]),
        },
        "excluded trials": {"agent": build_agent(choose_affected_tasks(rng), rng.choice([0.6, 0.7]), ConnectionError)},
        "retried trials": {
            "agent": build_agent(choose_affected_tasks(rng), rng.choice([0.6, 0.7]), ConnectionError),
            "max_infra_retries": rng.choice([2, 30]),
        },
        "deleted tasks": {
            "agent": build_agent(deleted_task_ids, 1.0, "wrong"),
            "task_ids": [task_id for task_id in TASK_IDS if task_id not in deleted_task_ids],
        },
    }


def build_sound_runs(rng):
    return {
        "independent errors": {"agent": FaultyAgent(rng, error_rate=rng.choice([0.05, 0.1]))},
        "outages": {"agent": FaultyAgent(rng, outage_rate=1 / 100)},
        "retried outages": {"agent": FaultyAgent(rng, error_rate=0.2, outage_rate=1 / 100), "max_infra_retries": 2},
        "judge outages": {"agent": FaultyAgent(rng, outage_rate=1 / 100, outage_fault="judge outage")},
    }


def collect_statuses(project, build_runs):
    """Return the status of each run by `(fault name, gate name, seed)`."""
    statuses = {}
    for seed in SEEDS:
        rng = random.Random(seed)
        save_baselines(project, rng)
        for gate_name, gate_settings in GATE_SETTINGS.items():
            for fault_name, keywords in build_runs(rng).items():
                if "task_ids" in keywords and "baseline" not in gate_settings:
                    continue  # only baselines record which tasks existed
                statuses[fault_name, gate_name, seed] = run_agent(project, **keywords, **gate_settings).gate.status
    return statuses


def assert_rate_within_alpha(events):
    """Allow two standard errors, so that the test holds for any number of seeds."""
    assert sum(events) <= ALPHA * len(events) + 2 * sqrt(ALPHA * (1 - ALPHA) * len(events))


def test_gate_worse_agent_with_dependent_faults_never_passes(project):
    statuses = collect_statuses(project, build_worse_runs)

    assert [key for key, status in statuses.items() if status is GateStatus.PASSED] == []


def test_gate_sound_agent_with_outages_is_rarely_blocked_or_unevaluable(project):
    statuses = collect_statuses(project, build_sound_runs)

    assert_rate_within_alpha([status is GateStatus.BLOCKED for status in statuses.values()])
    # A judge's errors may depend on the output, so those runs can be unevaluable.
    agent_outage_statuses = [status for key, status in statuses.items() if "judge outages" not in key]
    assert_rate_within_alpha([status is GateStatus.UNEVALUABLE for status in agent_outage_statuses])

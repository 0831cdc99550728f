"""Resuming from a checkpoint keeps what an earlier invocation learned about a trial with an infrastructure error."""

import os
from decimal import Decimal

from support.factories import run_trials
from tracelens import ContainsGrader, ExactMatchGrader, InfraError
from tracelens.core.run_metrics import RunMetrics
from tracelens.core.trial import ServerError
from tracelens.gate.decision import evaluate_gate
from tracelens.gate.policy import GatePolicy


class UnreliableGrader(ExactMatchGrader):
    async def grade(self, transcript, task):
        if task.task_id == "b" and "JUDGE_AVAILABLE" not in os.environ:
            raise InfraError("the judge is down")
        return await super().grade(transcript, task)


def run_second_task(run_agent, checkpoint_path, graders=None):
    """Return the trial of task b. Task a passes, because a checkpoint with no finished trial is not resumed."""

    def run_task(input_data):
        return "ok" if input_data["id"] == "a" else run_agent()

    [trial] = run_trials(run_task, ["a", "b"], graders, checkpoint_path=checkpoint_path).get_trials_for_task("b")
    return trial


def test_resume_after_grader_outage_grades_saved_output(tmp_path, monkeypatch):
    outputs = ["ok", "wrong"]
    grader = UnreliableGrader()

    assert run_second_task(outputs.pop, tmp_path / "checkpoint", [grader]).kind == "infra"
    monkeypatch.setenv("JUDGE_AVAILABLE", "1")
    trial = run_second_task(outputs.pop, tmp_path / "checkpoint", [grader])

    assert trial.kind == "agent"
    assert trial.transcript.final_output == "wrong"
    assert outputs == ["ok"]


def test_resume_after_agent_outage_counts_earlier_attempts(tmp_path):
    errors = [ConnectionError("refused"), ConnectionError("refused")]

    def run_agent():
        if errors:
            raise errors.pop()
        return "ok"

    trials = [run_second_task(run_agent, tmp_path / "checkpoint") for _ in range(3)]

    assert [(trial.kind, trial.attempts) for trial in trials] == [("infra", 1), ("infra", 2), ("passed", 3)]


def get_gate_status(trial):
    run_metrics = RunMetrics()
    run_metrics.add_trial(trial)
    return evaluate_gate(run_metrics, None, GatePolicy(min_score=1)).status


def test_resume_after_server_error_gives_no_pass(tmp_path):
    errors = [ConnectionError("refused"), ServerError("502")]

    def run_agent():
        if errors:
            raise errors.pop()
        return "ok"

    trials = [run_second_task(run_agent, tmp_path / "checkpoint") for _ in range(4)]

    assert [trial.kind for trial in trials] == ["infra", "infra", "passed", "passed"]
    assert get_gate_status(trials[2]) == "unevaluable"
    assert get_gate_status(trials[3]) == "passed"  # a new run, because the checkpoint was finished


def test_resume_after_grader_outage_on_converted_output_gives_no_pass(tmp_path, monkeypatch):
    outputs = ["ok", Decimal(1)]
    run_second_task(outputs.pop, tmp_path / "checkpoint", [UnreliableGrader()])
    monkeypatch.setenv("JUDGE_AVAILABLE", "1")

    trial = run_second_task(outputs.pop, tmp_path / "checkpoint", [UnreliableGrader()])

    assert trial.passed
    assert get_gate_status(trial) == "unevaluable"


def test_resume_after_grader_outage_preserves_outcome_of_unredacted_output(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "sk-1234567890abcdef")
    graders = [ContainsGrader("no_leak", required=[], forbidden=["sk-"]), UnreliableGrader()]
    run_second_task(lambda: os.environ["SERVICE_API_KEY"], tmp_path / "checkpoint", graders)
    monkeypatch.setenv("JUDGE_AVAILABLE", "1")

    trial = run_second_task(lambda: "ok", tmp_path / "checkpoint", graders)

    assert trial.transcript.final_output == "[redacted]"
    assert not trial.get_outcome_by_grader("no_leak").passed

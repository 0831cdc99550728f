"""A grader with the policy `warn` or `track` changes no score, pass or exclusion that decides a verdict."""

import pytest

from support.factories import run_trials
from tracelens import CodeGrader, CompositeGrader, ContainsGrader, ExactMatchGrader, GraderConfig, Trial

AGENT_SOURCE = """
    import os
    from datetime import timedelta

    from tracelens import AgentAdapter

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            transcript.completed_at = transcript.started_at + timedelta(milliseconds=int(os.environ["LATENCY_MS"]))
            transcript.final_output = "ok"
            return transcript
"""
FAILING_TRACKED_GRADER = {"type": "contains", "required": "missing", "policy": "track"}
TRACKED_LATENCY = {"type": "latency", "max_ms": 200, "policy": "track"}


def configure_project(project, graders, expected_output="ok"):
    project.env["LATENCY_MS"] = "40"
    project.write("agent.py", AGENT_SOURCE)
    project.write("tasks.csv", "input,expected\n" + "".join(f"q{index},{expected_output}\n" for index in range(4)))
    settings = {"eval_set": "tasks.csv", "adapter": "agent.Agent", "graders": graders, "num_runs": 10}
    settings |= {"outputs": {"results": "results.json"}, "baseline": {"enabled": False, "file": "baselines.json"}}
    project.write("tracelens.yaml", {"run": settings})


def save_baseline(project, graders):
    configure_project(project, graders)
    project.run_eval()
    project.save_baseline()


def test_gate_failing_tracked_grader_added_passes(project):
    save_baseline(project, ["exact_match"])
    configure_project(project, ["exact_match", FAILING_TRACKED_GRADER])
    project.run_eval("--baseline-check")
    assert project.read_json("results.json")["overall_mean_score"] == 1


@pytest.mark.parametrize(
    "graders",
    [
        ["exact_match", TRACKED_LATENCY],
        [{"type": "composite", "graders": [{"type": "exact_match"}, TRACKED_LATENCY]}],
        ["exact_match", {"type": "composite", "graders": [TRACKED_LATENCY]}],
        ["exact_match", {"type": "contract", "max_latency_ms": 50, "policy": "warn"}],
        [{"type": "contract", "max_latency_ms": 200, "must_include": ["ok"]}],
    ],
)
def test_gate_advisory_or_permitted_latency_doubles_passes(project, graders):
    save_baseline(project, graders)
    project.run_eval("--baseline-check", env={"LATENCY_MS": "80"})
    assert project.read_json("results.json")["overall_mean_score"] == 1


def test_gate_contract_latency_over_limit_blocks(project):
    configure_project(project, [{"type": "contract", "max_latency_ms": 30}])
    project.run_eval("--min-score", "1", expected_exit_code=1)


@pytest.mark.parametrize("is_composite", [False, True])
def test_gate_passing_warn_graders_and_zero_pass_rate_blocks_on_min_score(project, is_composite):
    graders = [{"type": "contains", "id": f"w{index}", "required": "ok", "policy": "warn"} for index in range(4)]
    graders.append({"type": "exact_match"})
    configure_project(project, [{"type": "composite", "graders": graders}] if is_composite else graders, "other")
    project.run_eval("--min-score", "0.8", expected_exit_code=1)
    assert project.read_json("results.json")["overall_mean_score"] == 0


class CrashingGrader(CodeGrader):
    def compute_metrics(self, transcript, task):
        raise KeyError("tone")

    def determine_pass(self, metrics, task):
        return True, 1.0


@pytest.mark.parametrize("is_composite", [False, True])
@pytest.mark.parametrize(("output", "expected_kind"), [("ok", "passed"), ("wrong", "agent")])
def test_trial_advisory_grader_crash_is_not_excluded(is_composite, output, expected_kind):
    graders = [CrashingGrader("tone", GraderConfig(policy="track")), ExactMatchGrader()]
    if is_composite:
        graders = [CompositeGrader("all", [(grader, 1) for grader in graders])]
    [trial] = run_trials(lambda _: output, graders=graders).trials
    assert trial.kind == expected_kind
    assert "KeyError" in trial.outcomes[0].feedback


def test_trial_score_with_advisory_includes_nested_members_after_serialization():
    advisory_grader = ContainsGrader("tone", required="missing", config=GraderConfig(policy="warn"))
    inner_composite = CompositeGrader("inner", [(ExactMatchGrader(), 1), (advisory_grader, 1)])
    outer_composite = CompositeGrader("outer", [(ExactMatchGrader(), 1), (inner_composite, 1)])
    [trial] = run_trials(lambda _: "ok", graders=[outer_composite, advisory_grader]).trials
    trial = Trial.from_dict(trial.to_dict())
    assert trial.aggregate_score == 1
    assert trial.score_with_advisory == 0.375

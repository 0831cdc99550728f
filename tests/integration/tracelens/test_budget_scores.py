"""Usage within a budget never lowers a score that decides, unless the user makes it a score contributor."""

import pytest

AGENT_SOURCE = """
    import os
    from tracelens import AgentAdapter
    from tracelens.core import StepType, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            transcript = self.start_transcript(task)
            token_count = int(os.environ.get("TOKEN_COUNT", 40))
            transcript.add_step(TranscriptStep(step_type=StepType.LLM_CALL, tokens_in=token_count, tokens_out=0))
            transcript.final_output = "ok"
            return transcript
"""
BUDGET = {"type": "token_budget", "max_tokens": 200}
CONTRIBUTOR = BUDGET | {"config": {"role": "score_contributor"}}


def write_project(project, grader):
    project.write("agent.py", AGENT_SOURCE)
    project.write("tasks.json", [{"task_id": name, "name": name, "input_data": {}} for name in "ab"])
    settings = {"eval_set": "tasks.json", "adapter": "agent.Agent", "graders": [grader], "num_runs": 5}
    settings |= {"outputs": {"results": "results.json"}, "baseline": {"enabled": True, "file": "baselines.json"}}
    project.write("tracelens.yaml", {"run": settings})


@pytest.mark.parametrize(("token_count", "expected_exit_code"), [(80, 0), (200, 0), (201, 1)])
def test_gate_deciding_budget_blocks_only_above_limit(project, token_count, expected_exit_code):
    write_project(project, BUDGET)
    project.run_eval("--no-baseline-check")
    project.save_baseline()
    project.run_eval(env={"TOKEN_COUNT": str(token_count)}, expected_exit_code=expected_exit_code)


def test_run_score_contributor_in_composite_scores_unused_fraction_and_passes(project):
    write_project(project, {"type": "composite", "graders": [CONTRIBUTOR]})
    project.run_eval("--no-baseline-check")
    assert project.read_json("results.json")["overall_mean_score"] == pytest.approx(0.8)

    project.run_eval("--no-baseline-check", env={"TOKEN_COUNT": "201"})
    assert project.read_json("results.json")["overall_pass_rate"] == 1


def test_run_score_contributor_outside_composite_is_rejected(project):
    write_project(project, CONTRIBUTOR)
    assert "config.role" in project.run_eval("--no-baseline-check", expected_exit_code=2).stderr

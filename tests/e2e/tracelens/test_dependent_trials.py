"""`tracelens run` does not block an unchanged agent that has an outage, or that caches its responses."""

import pytest

AGENT = """
    import asyncio, functools, itertools, os, random

    OUTAGE_CALLS = range(int(os.environ.get("OUTAGE_START", 0)), int(os.environ.get("OUTAGE_END", 0)))
    call_indexes = itertools.count()
    rng = random.Random(os.environ.get("SEED"))

    async def run_with_outage(input_data):
        call_index = next(call_indexes)
        await asyncio.sleep(0)
        if call_index in OUTAGE_CALLS:
            raise RuntimeError("upstream unavailable")
        return "ok"

    @functools.cache
    def generate_response(prompt):
        return "ok" if rng.random() < 0.8 else "wrong"

    async def run_with_cache(input_data):
        return generate_response(input_data["value"])
"""
CONFIG = """
    run:
      eval_set: tasks.csv
      adapter: agent.{function_name}
      graders: [exact_match]
      num_runs: 5
      adaptive: true
      outputs: {{results: results.json}}
      baseline: {{enabled: true, file: baselines.json}}
"""


def create_baseline(project, function_name):
    project.write("agent.py", AGENT)
    project.write("tracelens.yaml", CONFIG.format(function_name=function_name))
    project.write("tasks.csv", "task_id,input,expected\n" + "".join(f"t{index},{index},ok\n" for index in range(60)))
    project.run_eval("--no-baseline-check", "--num-runs", 10, env={"SEED": "2"})
    project.save_baseline()


def test_run_adaptive_20_call_outage_passes(subprocess_project):
    create_baseline(subprocess_project, "run_with_outage")

    subprocess_project.run_eval("--baseline-check", env={"OUTAGE_START": "10", "OUTAGE_END": "30"})

    assert subprocess_project.read_json("results.json")["gate"]["status"] == "passed"


@pytest.mark.parametrize(("seed", "expected_exit_code"), [("1", 0), ("3", 2)])
def test_run_adaptive_unchanged_caching_agent_is_not_blocked(subprocess_project, seed, expected_exit_code):
    create_baseline(subprocess_project, "run_with_cache")

    subprocess_project.run_eval("--baseline-check", env={"SEED": seed}, expected_exit_code=expected_exit_code)

    gate = subprocess_project.read_json("results.json")["gate"]
    assert sum(bool(task["regressions"]) for task in gate["tasks"]) >= 5
    assert gate["blocking_regressions"] == 0

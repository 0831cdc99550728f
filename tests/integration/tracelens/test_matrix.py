"""`tracelens matrix`"""

import csv
import random
from collections import defaultdict
from statistics import fmean

import pytest
import yaml

from support.doc_examples import read_code
from support.mock_provider import MockProvider, build_completion
from support.paths import SHARED_DIRECTORY
from tracelens.statistics.paired_interval import compute_paired_interval

AGENT = """
    import asyncio
    import threading
    from pathlib import Path

    from tracelens import AgentAdapter, Grader, InfraError

    running_count = 0

    async def answer(input_data, model="good", delay=0, api_key=None):
        global running_count
        running_count += 1
        with open("calls.log", "a") as log:
            print(f"{model}:{running_count}", file=log)
        await asyncio.sleep(delay)
        running_count -= 1
        if model == "crashing" or (model == "unstable" and input_data["value"] < 3):
            raise KeyError("API_KEY")
        if model == "down" and not Path("recovered").exists():
            raise InfraError("no route to the model")
        return "wrong" if model == "bad" and input_data["value"] % 2 else "right"

    class Agent(AgentAdapter):
        def __init__(self, model):
            self.model = model
            self.lock = threading.Lock()  # like a client, it cannot be pickled

        async def run(self, task):
            transcript = self.start_transcript(task)
            transcript.final_output = await answer(task.input_data, self.model)
            return transcript

    class SlowJudge(Grader):
        def __init__(self):
            super().__init__("judge")

        async def grade(self, transcript, task):
            await answer(task.input_data, "judge", delay=0.002)
            return self.create_outcome(trial_id="", passed=True, score=1.0)
"""
RECORDED_AGENT = """
    import json

    from tracelens import AgentAdapter, TranscriptStep

    class Agent(AgentAdapter):
        def __init__(self, model):
            with open("recorded.json") as file:
                self.rows = json.load(file)[model]

        async def run(self, task):
            row = self.rows[task.task_id].pop()
            transcript = self.start_transcript(task)
            usage = {"tokens_in": row["input_tokens"], "tokens_out": row["output_tokens"], "cost_usd": row["cost_usd"]}
            transcript.add_step(TranscriptStep(step_type="llm_call", **usage))
            transcript.final_output = "right" if row["passed"] == "1" else "wrong"
            return transcript
"""
OUTCOMES_PATH = SHARED_DIRECTORY / "data/tau2/outcomes.csv"


def write_project(project, matrix, adapter="agent.answer", task_ids=range(30), **settings):
    project.write("agent.py", AGENT)
    tasks = [{"task_id": str(task_id), "input": index, "expected": "right"} for index, task_id in enumerate(task_ids)]
    project.write("tasks.json", tasks)
    run = {"eval_set": "tasks.json", "adapter": adapter, "graders": ["exact_match"]} | settings
    project.write("tracelens.yaml", {"run": run, "matrix": matrix})


def read_variants(project):
    return {variant["name"]: variant for variant in project.read_json("matrix/matrix.json")["variants"]}


@pytest.mark.parametrize(
    ("matrix", "adapter"),
    [
        ({"model": ["bad", "good"]}, "agent.answer"),
        ({"models": ["bad", "good"]}, "agent.Agent"),
        ([{"model": "bad"}, {"name": "good"}], "agent.answer"),
        ({"bad": {"adapter": "agent.Agent", "model": "bad"}, "good": "agent.answer"}, None),
    ],
)
def test_matrix_each_syntax_ranks_variants_with_paired_interval(project, matrix, adapter):
    write_project(project, matrix, adapter, baseline={"enabled": True, "file": "missing.json"}, min_score=1)

    stdout = project.run_tracelens("matrix").stdout

    assert stdout.startswith("good has the highest pass rate, 100.0%, and its lead over every other variant")
    variants = read_variants(project)
    assert list(variants) == ["good", "bad"]
    assert variants["bad"]["delta"] == -0.5
    assert variants["bad"]["delta_interval"] == pytest.approx([-0.692, -0.308], abs=1e-3)
    project.run_tracelens("compare", "matrix/good/trials.json", "matrix/bad/trials.json", expected_exit_code=1)


def test_matrix_few_tasks_establishes_no_lead(project):
    write_project(project, {"model": ["bad", "good"]}, task_ids=range(6))
    assert "its lead over bad is not established" in project.run_tracelens("matrix").stdout


def test_matrix_slow_variant_alternates_within_shared_concurrency(project):
    write_project(project, [{"model": "slow", "delay": 0.005}, {"model": "fast"}], max_concurrency=3)

    project.run_tracelens("matrix")

    models, running_counts = zip(*(call.split(":") for call in project.read_calls()), strict=True)
    assert models == ("slow", "fast") * 30
    assert max(running_counts) == "3"


def test_matrix_slow_grader_stays_within_shared_concurrency(project):
    write_project(project, {"model": list("abcdef")}, task_ids=range(6), graders=["agent.SlowJudge"], max_concurrency=2)
    project.run_tracelens("matrix")
    assert max(int(call.partition(":")[2]) for call in project.read_calls()) == 2


def test_matrix_agent_errors_are_reported_and_variant_without_output_has_no_rank(project):
    write_project(project, {"model": ["crashing", "unstable", "good"]})

    stdout = project.run_tracelens("matrix", expected_exit_code=2).stdout

    assert "crashing has no rank: the agent raised or timed out in every trial, such as: KeyError" in stdout
    assert "unstable raised or timed out in 3 trials" in stdout
    assert {name: variant["value"] for name, variant in read_variants(project).items()} == {"good": 1, "unstable": 0.9}


def test_matrix_equal_variants_tie_without_zero_width_interval(project):
    write_project(project, {"model": ["a", "b"]})
    stdout = project.run_tracelens("matrix").stdout
    assert stdout.startswith("a, b tie for the highest pass rate, 100.0%")
    assert "+0.0 points (in every task)" in stdout


def test_matrix_process_executor_builds_adapter_class_in_worker(project):
    write_project(project, {"model": ["bad", "good"]}, "agent.Agent", range(2), executor="process", max_concurrency=1)
    project.run_tracelens("matrix")
    assert {name: variant["value"] for name, variant in read_variants(project).items()} == {"good": 1, "bad": 0.5}


def test_matrix_names_omit_secrets_and_avoid_output_files(project):
    variants = [
        {"api_key": "hunter2secret"},
        {"model": "https://user:hunter3secret@host/model"},
        {"name": "with hunter4secret"},
        {"name": "matrix.json"},
    ]
    write_project(project, variants, task_ids=["a"])

    result = project.run_tracelens("matrix", env={"SERVICE_TOKEN": "hunter4secret"})

    assert read_variants(project).keys() == {"variant-1", "variant-2", "with-redacted", "matrix.json--2"}
    assert "hunter" not in result.stdout + project.read_text("matrix/matrix.html")


def test_matrix_long_names_keep_their_distinct_ends(project):
    models = [f"{provider}/{'long-path/' * 8}{size}" for provider in ("first", "second") for size in ("8b", "70b")]
    write_project(project, {"model": models}, task_ids=["a"])

    project.run_tracelens("matrix")

    name_parts = {(name.partition("-")[0], name.rpartition("-")[2]) for name in read_variants(project)}
    assert name_parts == {("first", "8b"), ("first", "70b"), ("second", "8b"), ("second", "70b")}


def test_matrix_variant_with_outage_has_no_rank_and_resumes_alone(project):
    write_project(project, {"model": ["good", "down", "bad"]}, checkpoint="run.jsonl")

    result = project.run_tracelens("matrix", expected_exit_code=2)
    assert "down has no rank: 100% of its trials" in result.stdout
    assert "no route to the model" in result.stdout
    assert list(read_variants(project)) == ["good", "bad"]

    project.clear_calls()
    project.write("recovered", "")
    project.run_tracelens("matrix")
    assert {call.partition(":")[0] for call in project.read_calls()} == {"down"}
    assert len(read_variants(project)) == 3


@pytest.mark.parametrize(
    ("matrix", "expected_message"),
    [
        (None, "has no matrix"),
        ({"model": ["good"]}, "from 2 to 50 variants"),
        ({"model": "good", "delay": 1}, "from 2 to 50 variants"),
        (["good", "bad"], "write model: [a, b]"),
        ({"a": list(range(1000)), "b": list(range(1000)), "c": list(range(1000))}, "found 1,000,000,000"),
        (
            [{"model": "good"}, {"modle": "bad"}],
            "Variant bad: Cannot call agent.answer with the keyword arguments modle",
        ),
        ({"adapter": ["agent.answer", "agent.missing"]}, "Variant agent.missing: Cannot import"),
    ],
)
def test_matrix_invalid_variant_exits_before_any_call(project, matrix, expected_message):
    write_project(project, matrix)
    assert expected_message in project.run_tracelens("matrix", expected_exit_code=2).stderr
    assert project.read_calls() == []


def test_matrix_documented_axes_send_each_model_and_prompt(project):
    axes, named_variants = (yaml.safe_load(code)["matrix"] for code in read_code("yaml", "matrix"))
    project.write("prompts/short.txt", "Short {{input}}")
    project.write("prompts/detailed.txt", "Detailed {{input}}")
    with MockProvider(lambda request: (200, build_completion("right", model=request.body["model"]))) as provider:
        adapter = {"type": "chat", "base_url": provider.url, "prompt": "Replaced {{input}}"}
        write_project(project, axes, adapter, task_ids=["a"])
        project.run_tracelens("matrix")

    requests = [(request.body["model"], request.body["messages"][0]["content"]) for request in provider.requests]
    assert sorted(requests) == [(model, text) for model in axes["model"] for text in ("Detailed 0", "Short 0")]
    variants = read_variants(project)
    assert {name: variant["is_pareto_optimal"] for name, variant in variants.items()} == {
        "gpt-4.1-mini-short": True,
        "gpt-4.1-mini-detailed": True,
        "gpt-4.1-short": False,
        "gpt-4.1-detailed": False,
    }
    assert "Pass rate against cost per trial" in project.read_text("matrix/matrix.html")

    write_project(project, named_variants, adapter, task_ids=["a"])
    assert "Variant rewritten: Cannot import" in project.run_tracelens("matrix", expected_exit_code=2).stderr


def test_matrix_from_promptfoo_runs_every_prompt_and_provider(project):
    tests = [{"vars": {"x": "a"}, "assert": [{"type": "contains", "value": "Long"}]}]
    providers = ["openai:gpt-4.1", "openai:gpt-4.1-mini"]
    project.write(
        "promptfooconfig.yaml", {"prompts": ["Short {{x}}", "Long {{x}}"], "providers": providers, "tests": tests}
    )
    assert "Next: tracelens matrix" in project.run_tracelens("import", "promptfoo").stdout

    with MockProvider(lambda request: (200, build_completion(request.body["messages"][0]["content"]))) as provider:
        project.run_tracelens("matrix", "--output", "matrix", env={"OPENAI_BASE_URL": provider.url})

    assert {name: variant["value"] for name, variant in read_variants(project).items()} == {
        "gpt-4.1-prompt-1": 0,
        "gpt-4.1-prompt-2": 1,
        "gpt-4.1-mini-prompt-1": 0,
        "gpt-4.1-mini-prompt-2": 1,
    }


@pytest.mark.skipif(not OUTCOMES_PATH.exists(), reason="requires the τ²-bench outcomes")
@pytest.mark.parametrize("domain", ["airline", "telecom"])
def test_matrix_recorded_models_reproduce_pass_rates_and_costs(project, domain):
    with OUTCOMES_PATH.open() as file:
        rows = [row for row in csv.DictReader(file) if row["domain"] == domain]
    recorded = defaultdict(lambda: defaultdict(list))
    for row in rows:
        recorded[row["model"]][row["task"]].append(row)
    write_project(project, {"model": list(recorded)}, "recorded.Agent", recorded["gpt-4.1"], num_runs=4)
    project.write("recorded.py", RECORDED_AGENT)
    project.write("recorded.json", recorded)

    project.run_tracelens("matrix")

    variants = read_variants(project)
    assert variants.keys() == recorded.keys()
    for model, variant in variants.items():
        for field, column in (("value", "passed"), ("cost", "cost_usd")):
            assert variant[field] == pytest.approx(fmean(float(row[column]) for row in rows if row["model"] == model))


@pytest.mark.parametrize(("task_count", "run_count"), [(8, 1), (30, 1), (60, 4)])
def test_paired_interval_equal_variants_exclude_zero_within_alpha(task_count, run_count):
    rng = random.Random(task_count)
    excluded_count = 0
    for _ in range(1000):
        rates = [rng.random() for _ in range(task_count)]
        differences = [rng.binomialvariate(run_count, rate) - rng.binomialvariate(run_count, rate) for rate in rates]
        lower_bound, upper_bound = compute_paired_interval(differences, alpha=0.05)
        excluded_count += not lower_bound <= 0 <= upper_bound
    assert excluded_count <= 70  # three standard errors above 5%

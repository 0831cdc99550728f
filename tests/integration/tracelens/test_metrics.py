"""Cost and the other metrics: their sources, limits, slices, and `compare`."""

import asyncio

import pytest

from support.doc_examples import read_code
from support.factories import run_trials
from support.mock_provider import ANTHROPIC_MESSAGE, build_completion
from tracelens import (
    ChatAdapter,
    ChatConfig,
    ContainsGrader,
    EvalSet,
    EvaluationRunner,
    ReportGenerator,
    RunnerConfig,
    SimpleAdapter,
    StepType,
    Task,
    Transcript,
    TranscriptStep,
    run_suite,
)
from tracelens.core.metrics import extract_resource_metrics, get_metric_spec
from tracelens.core.spans import SpanData, convert_spans_to_steps
from tracelens.llm.step_pricing import StepPricer
from tracelens.pipeline.factories import build_graders
from tracelens.pipeline.settings import read_config

# gpt-4o-2024-08-06 costs $2.50, $1.25 if cached, and $10 for output, per million tokens.
MODEL = "gpt-4o-2024-08-06"
AGENT = """
    import os
    from pathlib import Path

    from tracelens import AgentAdapter, StepType, TranscriptStep

    class Agent(AgentAdapter):
        async def run(self, task):
            with Path("calls.log").open("a") as log:
                log.write(task.task_id + "\\n")
            call_index = Path("calls.log").read_text().split().count(task.task_id)
            tokens = int(os.environ.get("TOKENS", 1000)) + 10 * int(task.task_id[1:]) + call_index
            if task.task_id == os.environ.get("RUNAWAY") and call_index == 1:
                tokens *= 100
            transcript = self.start_transcript(task)
            model = os.environ.get("MODEL", "gpt-4o-2024-08-06")
            step = TranscriptStep(step_type=StepType.LLM_CALL, model=model, tokens_in=tokens, tokens_out=0)
            if (int(task.task_id[1:]) + call_index) % int(os.environ.get("CALL_PERIOD", 1)) == 0:
                transcript.add_step(step)
            if task.category == os.environ.get("LOOPING"):
                transcript.add_step(step.model_copy(update={"tokens_in": 50 * tokens}))
                raise RuntimeError("max_turns exceeded")
            transcript.final_output = "wrong" if task.category == os.environ.get("BROKEN") else "ok"
            return transcript
"""
CONFIG = """
    run:
      eval_set: tasks.json
      adapter: agent.Agent
      graders: [{type: contains, required: [ok]}]
      num_runs: 5
      outputs: {results: results.json, trials: trials.json}
      baseline: {file: baselines.json}
"""
TASK_COUNT = 12
COST_LIMIT = ("--baseline-check", "--max-increase", "cost=25%")


@pytest.fixture
def project(project):
    tasks = [
        {
            "task_id": f"t{index}",
            "name": f"t{index}",
            "input_data": {},
            "category": "billing" if index < 4 else "search",
            "tags": ["smoke"] if index % 6 == 0 else [],
        }
        for index in range(TASK_COUNT)
    ]
    project.write("tasks.json", {"tasks": tasks})
    project.write("agent.py", AGENT)
    project.write("tracelens.yaml", CONFIG)
    return project


def run_eval(project, *arguments, **options):
    project.clear_calls()
    return project.run_eval(*arguments, **options)


def set_prices(project, prices):
    project.replace_text("tracelens.yaml", "run:\n", f"prices: {prices}\nrun:\n")


def build_step(**fields):
    defaults = {"step_type": StepType.LLM_CALL, "model": MODEL, "tokens_in": 1000, "tokens_out": 100}
    return TranscriptStep(**defaults | fields)


def measure_steps(steps, prices=None):
    transcript = Transcript(task_id="a", steps=steps)
    StepPricer(prices).price_steps(transcript)
    return extract_resource_metrics(transcript)


@pytest.mark.parametrize(
    ("step_fields", "expected_cost"),
    [
        ([{}, {}], 0.007),
        ([{"cache_read_tokens": 800}], 0.0025),
        ([{"model": f"openai/{MODEL}"}], 0.0035),
        ([{"model": "fast", "response_model": MODEL, "provider": "openai"}], 0.0035),
        ([{"model": "claude-sonnet-4-5", "provider": "openai", "cache_write_tokens": 1000}], 0.00525),
        ([{"model": "own"}], 0.0012),
        ([{"model": "unlisted", "cost_usd": 0.5}], 0.5),
        ([{}, {"step_type": StepType.INTERNAL, "tokens_in": None, "tokens_out": None, "cost_usd": 1}], 1.0035),
        ([{}, {"tokens_in": None, "tokens_out": None, "error": "rate limited"}], 0.0035),
        ([{}, {"model": "unlisted"}], None),
        ([{}, {"model": None}], None),
        ([{}, {"tokens_in": None, "tokens_out": None}], None),
        ([{"provider": "ollama"}], None),
        ([{"service_tier": "unlisted"}], None),
        ([], None),
    ],
)
def test_cost_is_sum_of_steps_or_unknown(step_fields, expected_cost):
    values = measure_steps([build_step(**fields) for fields in step_fields], {"own": {"input": 1, "output": 2}})
    assert values.get("cost") == expected_cost


def test_transcript_without_agent_steps_has_no_counts():
    assert measure_steps([TranscriptStep(step_type=StepType.AGENT_OUTPUT)]) == {}
    assert measure_steps([build_step()]) == {"cost": 0.0035, "tokens": 1100, "model_calls": 1, "tool_calls": 0}


@pytest.mark.parametrize(
    ("attributes", "expected_cost"),
    [
        ({}, 0.0035),
        ({"gen_ai.usage.cache_read.input_tokens": 800}, 0.0025),
        ({"gen_ai.usage.input_tokens": 200, "gen_ai.usage.cache_read.input_tokens": 800}, 0.0025),
        ({"gen_ai.usage.cost": 0.25}, 0.25),
        ({"llm.cost.total": 0.0, "gen_ai.request.model": "unlisted"}, None),
    ],
)
def test_nested_spans_of_one_call_are_priced_once(attributes, expected_cost):
    attributes = {
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": MODEL,
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
    } | attributes
    start_ns = 1_790_000_000 * 10**9
    spans = [SpanData(span_id, span_id - 1, "chat", start_ns, start_ns + 1, attributes) for span_id in (1, 2)]

    values = measure_steps(convert_spans_to_steps(spans))

    assert (values.get("cost"), values["tokens"]) == (expected_cost, 1100)


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("cost", 0.0000123456, "$0.0000123"),
        ("cost", -1234.5, "-$1,234.50"),
        ("cost", 0, "$0"),
        ("latency", 1250, "1.25 s"),
        ("tokens", 12345.6, "12,346"),
        ("model_calls", 10, "10"),
    ],
)
def test_format_value_adds_unit(name, value, expected_text):
    assert get_metric_spec(name).format_value(value) == expected_text


OPENAI_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}
ANTHROPIC_USAGE = {
    "input_tokens": 100,
    "output_tokens": 100,
    "cache_creation_input_tokens": 1000,
    "cache_creation": {"ephemeral_1h_input_tokens": 1000},
}


@pytest.mark.parametrize(
    ("protocol", "response", "expected_cost"),
    [
        ("openai", build_completion() | {"model": MODEL, "usage": OPENAI_USAGE}, 0.0025),
        ("anthropic", ANTHROPIC_MESSAGE | {"model": "claude-sonnet-4-5", "usage": ANTHROPIC_USAGE}, 0.0078),
    ],
)
def test_chat_adapter_prices_model_that_responded(provider, protocol, response, expected_cost):
    provider.respond = lambda request: (200, response)
    adapter = ChatAdapter(ChatConfig(model="alias", provider=protocol, base_url=provider.url))

    batch = run_trials(adapter, [Task(name="a", input_data={})], [ContainsGrader("contains", required=["Hi"])])

    assert batch.trials[0].to_dict()["transcript"]["steps"][0]["cost_usd"] == pytest.approx(expected_cost)


def test_run_stores_metrics_by_task_slice_and_suite(project):
    run_eval(project, "--num-runs", 2, "--max-concurrency", 1, env={"BROKEN": "billing"})

    results = project.read_json("results.json")
    task = results["task_summaries"][0]
    assert (task["category"], task["rounds"]["cost"]) == ("billing", [0.0025025, 0.002505])
    assert results["metrics"]["tokens"] == {"mean": 1056.5, "sample_size": 24, "unknown_count": 0, "total": 25356}
    assert list(results["metrics"]) == ["cost", "tokens", "latency", "model_calls", "tool_calls"]
    assert [(item["name"], item["pass_rate"], item["metrics"]["tokens"]) for item in results["slices"]] == [
        ("category:billing", 0, 1016.5),
        ("category:search", 1, 1076.5),
        ("tag:smoke", 0.5, 1031.5),
    ]


def test_unpriced_model_is_named_and_priced_later_without_agent_calls(project):
    for index in (1, 2):
        run_eval(project, "--shard", f"{index}/2", env={"MODEL": "own"})
    merge_command = ("merge", "trials-1-of-2.json", "trials-2-of-2.json", "--config", "tracelens.yaml")
    result = project.run_tracelens(*merge_command)
    assert "No price is known for own" in result.stderr
    assert "cost" not in project.read_json("results.json")["metrics"]

    set_prices(project, "{own: {input: 2, output: 2}}")
    for command in (("regrade", "trials.json", "--config", "tracelens.yaml"), merge_command):
        assert "No price" not in project.run_tracelens(*command, "--save-trials", "priced.json").stderr
        metrics = project.read_json("results.json")["metrics"]
        assert metrics["cost"]["total"] == pytest.approx(metrics["tokens"]["total"] * 2e-6)
        assert project.read_json("priced.json")["trials"][0]["transcript"]["steps"][0]["prices"] == "2/2/2/2/2"


@pytest.mark.parametrize(
    ("input_price", "env", "expected_exit_code"),
    [(10, {}, 0), (0.25, {"TOKENS": "2000"}, 1), (0, {"TOKENS": "2000"}, 1), (2.5, {"MODEL": "claude-opus-4-1"}, 1)],
)
def test_cost_limit_compares_at_baseline_prices(project, input_price, env, expected_exit_code):
    run_eval(project)
    project.save_baseline()
    set_prices(project, f"{{{MODEL}: {{input: {input_price}, output: 10}}}}")

    result = run_eval(project, *COST_LIMIT, env=env, expected_exit_code=expected_exit_code)

    if "MODEL" not in env:
        assert f"The price of {MODEL} changed" in result.stderr
        metrics = project.read_json("results.json")["metrics"]
        assert metrics["cost"]["mean"] == pytest.approx(metrics["tokens"]["mean"] * input_price / 1e6)


def test_price_change_hides_no_cost_increase_from_save_or_reference_level(project):
    set_prices(project, "{custom: {input: 1, output: 4}}")
    project.replace_text(
        "tracelens.yaml", "file: baselines.json", "file: baselines.json, enabled: true, max_increase: {cost: 25%}"
    )
    run_eval(project, "--no-baseline-check", env={"MODEL": "custom"})
    project.save_baseline()
    project.replace_text("tracelens.yaml", "input: 1, output: 4", "input: 2, output: 8")

    run_eval(project, "--no-baseline-check", env={"MODEL": "custom", "TOKENS": "3000"})
    assert "cost is more than 25% above" in project.save_baseline(expected_exit_code=2).stderr

    run_eval(project, env={"MODEL": "custom", "TOKENS": "1200"})
    project.save_baseline()
    run_eval(project, env={"MODEL": "custom", "TOKENS": "1240"})
    result = run_eval(project, env={"MODEL": "custom", "TOKENS": "1440"}, expected_exit_code=1)
    assert "reference level" in result.stdout


def test_agent_with_cache_passes_unchanged_and_is_unevaluable_without_it(project):
    run_eval(project, env={"CALL_PERIOD": "7"})
    project.save_baseline()
    assert not all("cost" in baseline["metrics"] for baseline in project.read_json("baselines.json").values())
    run_eval(project, *COST_LIMIT, "--num-runs", "7", env={"CALL_PERIOD": "7"})

    run_eval(project, env={"CALL_PERIOD": "2"})
    project.save_baseline("--reason", "a smaller cache")
    assert "cost in far more trials" in run_eval(project, *COST_LIMIT, expected_exit_code=2).stdout


def test_failing_tasks_that_now_loop_and_raise_do_not_pass_cost_limit(project):
    run_eval(project, env={"BROKEN": "billing"})
    project.save_baseline()

    result = run_eval(project, *COST_LIMIT, env={"LOOPING": "billing"}, expected_exit_code=2)

    assert "the agent raises more often than in the baselines" in result.stdout


def test_missing_metric_is_stated_once_by_run_and_named_by_compare(project):
    run_eval(project, "--save-trials", "priced.json")
    project.save_baseline()

    result = run_eval(project, "--baseline-check", "--report", "report.md", env={"MODEL": "unlisted"})

    assert (result.stdout + result.stderr).count("the baselines have cost, but this run lacks it") == 1
    assert project.read_text("report.md").count("the baselines have cost, but this run lacks it") == 1
    stdout = project.run_tracelens("compare", "priced.json", "trials.json").stdout
    assert "The candidate has no cost for 12 of 12 tasks" in stdout


@pytest.mark.parametrize(
    ("max_usd", "model", "expected_outcome"),
    [(0.003, MODEL, (True, False)), (0.002, MODEL, (False, False)), (1, "unlisted", (False, True))],
)
def test_cost_grader_passes_only_known_cost_within_limit(project, monkeypatch, max_usd, model, expected_outcome):
    monkeypatch.setenv("MODEL", model)
    monkeypatch.chdir(project.directory)

    run_suite("tracelens.yaml", graders=[{"type": "cost", "max_usd": max_usd}], task_ids=["t0"], num_runs=1)

    (outcome,) = project.read_json("trials.json")["trials"][0]["outcomes"]
    assert (outcome["passed"], outcome["grader_error"]) == expected_outcome


@pytest.mark.parametrize(
    ("arguments", "expected_ids"),
    [
        ("--tag smoke", {"t0", "t6"}),
        ("--tag smoke --category search", {"t6"}),
        ("--category billing --category search --task-id t1 t5", {"t1", "t5"}),
    ],
)
def test_selection_runs_matching_tasks_and_ignores_other_baselines(project, arguments, expected_ids):
    run_eval(project)
    project.save_baseline()

    run_eval(project, "--baseline-check", "--slice-floor", "category:billing=1", *arguments.split())

    assert set(project.read_calls()) == expected_ids


def test_slice_floor_blocks_without_baselines_and_merge_must_repeat_it(project):
    floor = ("--slice-floor", "category:billing=90%")
    run_eval(project, "--shard", "1/1", *floor, env={"BROKEN": "billing"})

    assert "slice_floors" in project.run_tracelens("merge", "trials-1-of-1.json", expected_exit_code=2).stderr
    project.run_tracelens("merge", *floor, "trials-1-of-1.json", expected_exit_code=1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--tag smok", "no tag 'smok'. Did you mean 'smoke'?"),
        ("--category Billing", "Did you mean 'billing'?"),
        ("--tag smoke --task-id t1", "No task matches"),
        ("--slice-floor billing=0.9", "Write category:billing or tag:billing"),
        ("--slice-floor tag:smok=0.9", "Did you mean 'tag:smoke'?"),
        ("--slice-floor tag:smoke=90", "--slice-floor tag:smoke: should be less than or equal to 1"),
        ("--max-increase tokens=0.25", "no effect without --baseline-check"),
        ("--baseline-check --max-increase tokens", "NAME=VALUE"),
        ("--baseline-check --max-increase token=0.25", "Did you mean 'tokens'?"),
        ("--baseline-check --max-increase tokens=25", "write 0.25 or 25%"),
        ("--baseline-check --max-increase tokens=nan", "--max-increase tokens: should be a finite number"),
        ("--baseline-check --max-increase tokens=0,25", "found '0,25'"),
        ("--baseline-check --max-increase pass_rate=0.1", "higher is better"),
        ("--baseline-check --max-increase contain.count=0.1", "Did you mean 'contains'?"),
        ("--baseline-check --max-decrease cost=0.1", "only a grader's metric"),
    ],
)
def test_invalid_option_is_rejected_before_any_agent_call(project, arguments, expected_message):
    project.write("baselines.json", {})
    assert expected_message in run_eval(project, *arguments.split(), expected_exit_code=2).stderr
    assert project.read_calls() == []


def test_price_without_output_rate_is_rejected(project):
    set_prices(project, "{own: {input: 2}}")
    assert "prices.own.output" in run_eval(project, expected_exit_code=2).stderr


def test_limit_flag_replaces_only_its_own_config_entry(project):
    run_eval(project)
    project.save_baseline()
    project.replace_text("tracelens.yaml", "{file:", "{enabled: true, max_increase: {cost: 25%, tokens: 0.25}, file:")
    env = {"TOKENS": "2000"}

    run_eval(project, "--max-increase", "tokens=2", env=env, expected_exit_code=1)
    run_eval(project, "--max-increase", "tokens=2", "--max-increase", "cost=none", env=env)


@pytest.mark.parametrize(
    ("baseline_env", "candidate_env", "expected_verdict", "expected_exit_code"),
    [
        ({}, {"TOKENS": "1500"}, "regression", 1),
        ({}, {"TOKENS": "500"}, "improvement", 0),
        ({}, {"TOKENS": "1010"}, "significant_below_threshold", 0),
        ({}, {"RUNAWAY": "t3"}, "inconclusive", 2),
        ({"RUNAWAY": "t3"}, {"TOKENS": "3000"}, "regression", 1),
    ],
)
def test_compare_cost_has_direction_relative_threshold_and_resists_runaway_trial(
    project, baseline_env, candidate_env, expected_verdict, expected_exit_code
):
    run_eval(project, "--save-trials", "a.json", env=baseline_env)
    set_prices(project, f"{{{MODEL}: {{input: 25, output: 100}}}}")
    run_eval(project, "--save-trials", "b.json", env=candidate_env)

    command = ("compare", "a.json", "b.json", "--metric", "cost", "--output", "comparison.json")
    result = project.run_tracelens(*command, expected_exit_code=expected_exit_code)

    comparison = project.read_json("comparison.json")
    assert comparison["verdict"] == expected_verdict
    differences = {difference["metric"]: difference for difference in comparison["other_metrics"]}
    assert list(differences) == ["pass_rate", "mean_score", "tokens", "latency", "model_calls", "tool_calls"]
    assert comparison["raw_delta"] == pytest.approx(differences["tokens"]["raw_delta"] * 2.5e-6)
    assert "$0.00" in result.stdout
    assert "at the baseline's prices" in result.stdout


def test_compare_cost_of_unpriced_run_names_model(project):
    run_eval(project, env={"MODEL": "own"})
    result = project.run_tracelens("compare", "trials.json", "trials.json", "--metric", "cost", expected_exit_code=2)
    assert "calls to own without a cost" in result.stderr


def test_documented_examples_are_valid(project):
    limits, graders, prices = [read_config(project.write("a.yaml", code)) for code in read_code("yaml", "metrics")]
    variables = {}
    exec(read_code("python", "metrics")[0], variables)

    assert limits.gate_policy.max_increase == {"cost": 0.25, "tokens": 0.25}
    assert len(build_graders(graders.graders)) == 2
    assert measure_steps([build_step(model="llama3")], prices.prices)["cost"] == 0
    assert measure_steps([variables["step"]])["cost"] == pytest.approx(0.01845)


def test_grader_scores_of_common_rounds_omit_adaptive_repeats():
    graders = [ContainsGrader("first", required=["a"]), ContainsGrader("second", required=["b"])]
    outputs = iter(["a", "ab", "ab", "ab"])
    config = RunnerConfig(num_runs=2, max_concurrency=1)
    eval_set = EvalSet(name="set", tasks=[Task(task_id=name, name=name, input_data={}) for name in "xy"])
    batch = asyncio.run(EvaluationRunner(SimpleAdapter(lambda _: next(outputs)), graders, config).run(eval_set))
    batch.provenance.adaptive = True
    batch.trials.pop()

    summary = ReportGenerator().build_report(batch).task_summaries[0]

    assert summary.grader_scores == {"first": 1, "second": 0.5}
    assert summary.unbiased.grader_scores == {"first": 1, "second": 0}

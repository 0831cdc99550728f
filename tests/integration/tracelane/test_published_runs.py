"""A published `tracelens` run authorizes no more than it checked."""

import json

import pytest

from support.prompts import create_prompt

pytestmark = pytest.mark.database("sqlite", reason="test_evals.py stores a published run in both databases")


@pytest.fixture
def prompt(gateway):
    """A prompt whose version 1 pins "fast", which is the gateway's name for gpt-4o-mini."""
    return create_prompt(gateway)


@pytest.fixture
def run_agent(project, provider):
    """A function that runs a `chat` adapter with the text of version 1, on two tasks that it passes."""
    project.write("tasks.csv", "task_id,input,expected\na,yes,yes\nb,no,no\n")

    def run(*arguments, model="gpt-4o-mini"):
        adapter = {"type": "chat", "model": model, "base_url": provider.url, "system": "Be brief."}
        settings = {"eval_set": "tasks.csv", "adapter": adapter, "graders": ["exact_match"]}
        project.write("tracelens.yaml", {"run": settings | {"outputs": {"results": "results.json"}}})
        project.run_eval(*arguments)

    return run


@pytest.fixture
def publish(gateway, project):
    def run(expected_exit_code=0):
        command = ("eval", "publish", project.directory / "results.json", "--prompt", "support", "--json")
        return gateway.run_tlane(*command, expected_exit_code=expected_exit_code)

    return run


def edit_provenance(project, edit):
    path = project.directory / "results.json"
    results = json.loads(path.read_text())
    edit(results["provenance"])
    path.write_text(json.dumps(results))


def test_published_run_promotes_a_pinned_version_only_on_that_model(prompt, run_agent, publish):
    run_agent("--min-score", "1", model="gpt-4o")
    result = publish()
    assert "cannot promote the version" in result.stderr
    assert "pinned model is fast, but the run used gpt-4o" in prompt.promote(json.loads(result.stdout)).json["notes"]

    run_agent("--min-score", "1")
    result = publish()
    assert result.stderr == ""
    assert prompt.promote(json.loads(result.stdout)).json["decision"] == "promoted"


def test_published_run_with_unknown_model_promotes_only_an_unpinned_version(prompt, project, run_agent, publish):
    run_agent("--min-score", "1")
    edit_provenance(project, lambda provenance: provenance["candidate"]["adapter"].pop("model"))
    assert "recorded no model" in prompt.promote(json.loads(publish().stdout)).json["notes"]

    prompt.create_version(model_pin=None)
    body = {"results": json.loads((project.directory / "results.json").read_text()), "prompt_version_id": "2"}
    assert prompt.promote(prompt.request("POST", "/evals/publish", body).json).json["decision"] == "promoted"


def test_published_run_with_task_selection_is_rejected_unless_it_is_a_snapshot(
    gateway, prompt, project, run_agent, publish
):
    run_agent("--min-score", "1", "--task-id", "a")
    assert "1 of the eval set's 2 tasks" in publish(expected_exit_code=2).stderr
    assert prompt.request("GET", "/evals").json == []

    subset_path = project.write("subset.csv", "task_id,input,expected\na,yes,yes\n")
    gateway.run_tlane("dataset", "import", "smoke", subset_path, "--freeze")
    assert json.loads(publish().stdout)["results"]["dataset_name"] == "smoke"

    project.write("tasks.csv", "task_id,input,expected,category\na,yes,yes,new\nb,no,no,new\n")
    run_agent("--min-score", "1", "--task-id", "a")
    assert json.loads(publish().stdout)["results"]["dataset_name"] == "smoke"

    project.write("tasks.csv", "task_id,input,expected,category\na,edited,edited,new\nb,no,no,new\n")
    run_agent("--min-score", "1", "--task-id", "a")
    assert "1 of the eval set's 2 tasks" in publish(expected_exit_code=2).stderr


def test_published_run_with_only_advisory_graders_is_rejected(prompt, project, run_agent, publish):
    def make_grader_advisory(provenance):
        provenance["measurement"]["graders"][0] |= {"advisory": True, "identity_hash": None}

    run_agent("--min-score", "1")
    edit_provenance(project, make_grader_advisory)
    assert "only advisory graders" in publish(expected_exit_code=2).stderr


def test_published_run_without_threshold_requires_a_baseline_for_every_task(prompt, project, run_agent, publish):
    baseline_flags = ("--num-runs", "5", "--baseline-check", "--baselines-file", "baselines.json")
    save_flags = ("--results", "results.json", "--baselines-file", "baselines.json")
    run_agent("--num-runs", "5")
    project.run_tracelens("baseline", "save", *save_flags, "--task-id", "a")
    run_agent(*baseline_flags)
    assert "compare 1 of 2 tasks" in publish(expected_exit_code=2).stderr

    project.run_tracelens("baseline", "save", *save_flags)
    run_agent(*baseline_flags)
    assert prompt.promote(json.loads(publish().stdout)).json["decision"] == "promoted"


def test_published_run_past_token_limit_is_blocked(prompt, project, run_agent, publish):
    run_agent("--num-runs", "10")
    results = project.read_json("results.json")
    for summary in results["task_summaries"]:
        summary["rounds"]["tokens"] = [tokens // 3 for tokens in summary["rounds"]["tokens"]]
    project.write("results.json", results)
    project.run_tracelens("baseline", "save", "--results", "results.json", "--baselines-file", "baselines.json")

    gate_flags = ("--baseline-check", "--baselines-file", "baselines.json", "--max-increase", "tokens=25%")
    project.run_eval("--num-runs", "5", *gate_flags, expected_exit_code=1)

    assert "past the limit of 25%" in publish(expected_exit_code=1).stdout


def test_published_run_with_only_assertions_promotes(prompt, project, provider, publish):
    project.write("tasks.jsonl", {"input": "yes", "assertions": [{"type": "starts_with", "prefix": "yes"}]})
    adapter = {"type": "chat", "model": "gpt-4o-mini", "base_url": provider.url, "system": "Be brief."}
    project.write("tracelens.yaml", {"run": {"eval_set": "tasks.jsonl", "adapter": adapter}})
    project.run_eval("--min-score", "1", "--output", "results.json")
    assert prompt.promote(json.loads(publish().stdout)).json["decision"] == "promoted"

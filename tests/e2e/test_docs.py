"""The examples in the docs run as written."""

import re
import shutil

import pytest
import yaml

from support.doc_examples import (
    EVAL_SETS_PAGE,
    FRAGMENT_PAGES,
    GATE_PAGES,
    GATEWAY_PAGES,
    build_page_script,
    read_code,
    read_code_blocks,
    run_script,
)
from support.mock_provider import build_completion
from support.project import Project

requires_jq = pytest.mark.skipif(not shutil.which("jq"), reason="requires jq")

ADD_TASKS_FILTER = '.tasks += [.tasks[0] + {task_id: ("a", "b", "c", "refund-late")}]'
# The commands that a page assumes the reader has run.
SETUP_COMMANDS = {
    "baselines": (
        "pytest -q test_agent.py; cp eval/tasks.json original.json; "
        f"jq '{ADD_TASKS_FILTER}' original.json > eval/tasks.json"
    ),
    "debugging": "mkdir main branch; cp eval/results/trials.json main; cp main/* branch",
}
COPY_GRADER_SCORES = """
    import csv

    with open("review.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with open("review.csv", "w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"human_score": row["grader_score"]} for row in rows)
"""


@pytest.fixture
def project(tmp_path):
    """A subdirectory, because a gateway's files are in `tmp_path`."""
    return Project(tmp_path / "project")


@requires_jq
@pytest.mark.database("sqlite", reason="the examples create their own PostgreSQL databases")
def test_gateway_pages_examples_run(project, gateway_process, provider, postgresql):
    gateway = gateway_process

    def classify_ticket(request):
        return 200, build_completion("technical" if "crash" in str(request.body) else "billing")

    provider.respond = classify_ticket
    project.write("triage.txt", "Name the team.")
    project.write("app/client.py", "client = OpenAI()\n")
    adapter = {"type": "chat", "model": "fast", "base_url": provider.url, "system_file": "triage.txt"}
    settings = {"eval_set": "tasks.jsonl", "adapter": adapter, "graders": ["exact_match"]}
    project.write("tracelens.yaml", {"run": settings})
    [client_setup_code] = read_code("python", "gateway")
    script = "".join(build_page_script(page, project, client_setup_code) for page in GATEWAY_PAGES)
    script = re.sub(r"http://127\.0\.0\.1:(8080|4318)", gateway.url, script)
    script = re.sub(r"postgresql://\S+", lambda _: postgresql.create_database(), script)
    env = {
        "TRACELANE_GATEWAY_URL": gateway.url,
        "TRACELANE_API_KEY": gateway.key,
        "TRACE": gateway.send_chat().trace_id,
    }

    output = run_script(script, project, env)

    for expected_text in ("production now serves version 1", "tlane verify: PASS", "Moved 0 spans"):
        assert expected_text in output
    assert len(gateway.list_traces("session=conversation-42")) == 2
    assert len(gateway.list_traces("prompt=triage&text=invoice")) == 3


@requires_jq
def test_gate_pages_examples_run(project):
    script = "".join(f"{SETUP_COMMANDS.get(page, '')}\n{build_page_script(page, project)}" for page in GATE_PAGES)

    output = run_script(script, project)

    assert "1 passed" in output
    shards_output = output.partition("== distributed")[2].partition("== debugging")[0]
    assert "PASSED" in shards_output


def write_fragment_configs(project, agent_url):
    """Write a config for each top-level key in the YAML blocks of `FRAGMENT_PAGES`, and return the file names."""
    defaults = {
        "eval_set": "tasks.jsonl",
        "adapter": "myproject.agent.answer",
        "graders": ["exact_match"],
        "num_runs": 10,
        "outputs": {"trials": "eval/results/trials.json"},
    }
    blocks = [block for page in FRAGMENT_PAGES for block in read_code_blocks(page) if block.language == "yaml"]
    # A block with a file name is an eval set.
    fragments = "".join(block.code for block in blocks if not block.file_name).replace(
        "http://127.0.0.1:8000", agent_url
    )
    names = []
    for index, fragment in enumerate(re.split(r"\n(?=\w)", fragments)):
        name = f"{index}.yaml"
        project.write(name, {"run": defaults | yaml.safe_load(fragment)})
        names.append(name)
    return names


def test_adapter_and_grader_fragments_pass_gate(project, provider):
    def respond(request):
        if request.path == "/ask":
            return 200, {"data": {"answer": "billing"}}
        if "You grade" in str(request.body):
            score = len(provider.requests) % 10 / 10  # calibration requires varying scores
            return 200, build_completion(f'{{"reason": "", "score": {score}}}')
        return 200, build_completion("billing")

    provider.respond = respond
    class_definitions = "".join(read_code("python", *FRAGMENT_PAGES))
    project.write("myproject/eval.py", f"{class_definitions}\nasync def call_agent(input_data): return 'billing'\n")
    project.write("myproject/agent.py", "def answer(input_data): return 'billing'")
    project.write("prompts/support.txt", "Name the team.")
    project.write("tasks.jsonl", {"input": {"message": "A refund, please."}, "expected": "billing"})
    project.write("copy_grader_scores.py", COPY_GRADER_SCORES)
    config_names = write_fragment_configs(project, provider.url)
    [calibration_commands] = read_code("sh", "judges")
    commands = [
        build_page_script(EVAL_SETS_PAGE, project),
        f"tracelens run --config {config_names[0]} --eval-set tasks.csv",
        *(f"tracelens run --config {name} --min-score 0.4" for name in config_names),
        re.sub("# fill in.*", "python copy_grader_scores.py", calibration_commands),
    ]
    env = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "unused", "AGENT_TOKEN": "unused"}

    assert run_script("\n".join(commands), project, env).count("PASSED") == 7

"""The command adapter, with real programs."""

import gzip
import os
import shutil
import signal
import sys

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider

from support.doc_examples import read_code
from support.factories import build_task, run_trials
from support.mock_provider import build_completion
from support.polling import is_process_running, wait_until
from tracelens.execution.command_adapter import CommandAdapter
from tracelens.support.errors import InputError

NODE_AGENT = """
import { json } from "node:stream/consumers";
import { gzipSync } from "node:zlib";

const { messages } = await json(process.stdin);
const attribute = (key, stringValue) => ({ key, value: { stringValue } });
const now = `${Date.now()}000000`;
const span = {
  traceId: "1".repeat(32), spanId: "2".repeat(16), name: "execute_tool find_order",
  startTimeUnixNano: now, endTimeUnixNano: now,
  attributes: [
    attribute("gen_ai.operation.name", "execute_tool"),
    attribute("gen_ai.tool.call.arguments", JSON.stringify({ text: messages.at(-1).content })),
  ],
};
await fetch(process.env.OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, {
  method: "POST",
  headers: { "content-type": "application/json", "content-encoding": "gzip" },
  body: gzipSync(JSON.stringify({ resourceSpans: [{ scopeSpans: [{ spans: [span] }] }] })),
});
console.log("a log line");
console.log(JSON.stringify({ reply: `ok ${messages.length}` }, null, 2));
console.log(JSON.stringify({ level: "info", message: "done" }));
"""
POST_FILE_SCRIPT = """
import os, urllib.request
headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}
url = os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/traces"
try:
    urllib.request.urlopen(urllib.request.Request(url, open("export.gz", "rb").read(), headers))
finally:
    print('"ok"', flush=True)
    os._exit(0)
"""
BACKGROUND_SCRIPT = "sleep 60 & echo $! > child.tmp; mv child.tmp child.pid"

requires_node = pytest.mark.skipif(not shutil.which("node"), reason="requires Node.js")


def run_shell(project, script, tasks=("a",), **config):
    return run_trials(CommandAdapter(["sh", "-c", script], cwd=project.directory), tasks, **config).trials[0]


def wait_for_child_exit(project):
    pid = project.read_text("child.pid").strip()
    wait_until(lambda: not is_process_running(pid), timeout_seconds=10)


@pytest.mark.node
@requires_node
def test_documented_node_agent_passes(project):
    project.write("agent.mjs", *read_code("js", "agents"))
    task = build_task(expected="billing", input_data={"value": "A refund, please."})

    assert run_trials(CommandAdapter(["node", "agent.mjs"], cwd=project.directory), [task]).trials[0].passed


@pytest.mark.node
@requires_node
@pytest.mark.parametrize("executor", ["local", "process"])
def test_node_agent_runs_in_config_directory_once_per_turn_and_exports_steps(project, provider, executor):
    texts = iter(["It is A100", "[END]"])
    provider.respond = lambda request: (200, build_completion(next(texts)))
    project.write("eval/agent.mjs", NODE_AGENT)
    task = {"task_id": "a", "turns": ["Où est-elle ?"], "user": {"instructions": "Your order is A100."}}
    project.write("eval/tasks.json", {"tasks": [task]})
    run_settings = {
        "eval_set": "tasks.json",
        "adapter": {"type": "command", "command": "node agent.mjs", "output_field": "reply"},
        "graders": [{"type": "tool_calls", "required_tools": ["find_order"]}],
        "simulated_user": {"model": "sim", "base_url": provider.url},
        "executor": executor,
        "min_score": 1,
    }
    project.write("eval/tracelens.yaml", {"run": run_settings})

    environment = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": provider.url}
    project.run_tracelens("run", "--config", "eval/tracelens.yaml", "--save-trials", "trials.json", env=environment)

    transcript = project.read_json("trials.json")["trials"][0]["transcript"]
    assert [turn["output"] for turn in transcript["turns"]] == ["ok 1", "ok 3"]
    assert [call["arguments"]["text"] for call in transcript["tool_calls"]] == ["Où est-elle ?", "It is A100"]


@pytest.mark.parametrize(
    ("script", "expected_output"),
    [
        ("cat", {"id": "a"}),
        (r"""printf '[info] starting\n{"level": 30}\n"ok"\r\nshutting down\n'""", "ok"),
        (r"""printf '\357\273\277[\n  1,\n  2\n]\n{\n  a: 1\n}\n'""", [1, 2]),
    ],
)
def test_output_is_last_json_value_among_log_lines(project, script, expected_output):
    assert run_shell(project, script).transcript.final_output == expected_output


@pytest.mark.parametrize(
    ("script", "expected_kind", "expected_message"),
    [
        ("true", "agent", "sh wrote no JSON value to its standard output: it is empty"),
        ("echo ok", "agent", "it ends with 'ok'"),
        (r"""printf '"ok"\n{"answer": "cut'""", "agent", "sh wrote invalid JSON"),
        ("""echo '"ok"'; printf 'TypeError: x\n  at f\n' >&2; exit 1""", "agent", "exited with code 1: TypeError: x"),
        ("echo rate limited >&2; exit 75", "infra", "sh exited with code 75: rate limited"),
        ("kill -TERM $$", "agent", "sh was ended by signal 15"),
        ("kill -KILL $$", "infra", "was killed from outside"),
        ("yes", "agent", "wrote more than 64 MiB"),
    ],
)
def test_failed_program_has_status_and_message(project, script, expected_kind, expected_message):
    trial = run_shell(project, script)

    assert (trial.kind, trial.outcomes) == (expected_kind, [])
    assert expected_message in trial.error_message


def test_program_that_ignores_large_input_and_floods_stderr_passes(project):
    task = build_task(input_data={"value": "x" * 2**20})

    assert run_shell(project, """head -c 2000000 /dev/zero >&2; echo '"ok"'""", [task]).passed


def test_keys_in_stderr_reach_no_output(project):
    inherited_key = "inherited0123456789"
    loaded_key = "sk-proj-" + "a1B2" * 10
    project.write("agent.sh", f'echo "Error: bad keys $PROVIDER_API_KEY {loaded_key}" >&2; exit 1')
    project.write("tasks.csv", "input,expected\na,b\n")
    outputs = {name: f"out/{name}" for name in ("results", "report", "html_report", "trials", "junit")}
    adapter = {"type": "command", "command": ["sh", "agent.sh"]}
    run_settings = {"eval_set": "tasks.csv", "adapter": adapter, "graders": ["exact_match"], "outputs": outputs}
    project.write("tracelens.yaml", {"run": run_settings | {"min_score": 1}})

    result = project.run_eval(env={"PROVIDER_API_KEY": inherited_key}, expected_exit_code=1)

    for text in (result.stdout, *map(project.read_text, outputs.values())):
        assert "bad keys" in text
        assert inherited_key not in text
        assert loaded_key not in text


@pytest.mark.parametrize(("last_command", "expected_status"), [("wait", "timeout"), ("""echo '"ok"'""", "completed")])
def test_background_process_ends_with_its_trial(project, last_command, expected_status):
    timeout_seconds = 0.5 if expected_status == "timeout" else 30

    trial = run_shell(project, f"{BACKGROUND_SCRIPT}; {last_command}", timeout_seconds=timeout_seconds)

    assert trial.status == expected_status
    wait_for_child_exit(project)


@pytest.mark.parametrize("executor", ["local", "process"])
def test_interrupt_ends_the_whole_process_group(project, executor):
    project.write("tasks.csv", "input,expected\na,b\n")
    # The input arrives only once the adapter has the process id, so the signal cannot interrupt the process's start.
    adapter = {"type": "command", "command": ["sh", "-c", f"read -r input; {BACKGROUND_SCRIPT}; wait"]}
    project.write("tracelens.yaml", {"run": {"eval_set": "tasks.csv", "adapter": adapter, "graders": ["exact_match"]}})
    process = project.start_eval("--executor", executor)
    wait_until(lambda: project.exists("child.pid"))

    os.kill(process.pid, signal.SIGINT)

    assert process.wait(timeout=30) == 130
    wait_for_child_exit(project)


def encode_tool_span():
    span = TracerProvider().get_tracer("agent").start_span("execute_tool find_order")
    span.set_attribute("gen_ai.operation.name", "execute_tool")
    span.end()
    return encode_spans([span]).SerializeToString()


def test_protobuf_export_becomes_step_and_invalid_export_excludes_trial(project):
    adapter = CommandAdapter([sys.executable, "-S", "-c", POST_FILE_SCRIPT], cwd=project.directory)

    project.write("export.gz", gzip.compress(encode_tool_span()))
    [trial] = run_trials(adapter).trials
    assert [call.tool_name for call in trial.transcript.tool_calls] == ["find_order"]

    for invalid_body in (gzip.compress(b"\xff\xff"), b"not gzip"):
        project.write("export.gz", invalid_body)
        [trial] = run_trials(adapter).trials
        assert trial.kind == "infra"
        assert "OTLP export" in trial.error_message


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (["no-such-program"], "'no-such-program' is not on PATH"),
        ("./agent.sh", "is missing or is not executable"),
        ("agent.sh", r"Write \./agent.sh"),
        ("sh missing.sh", "script missing.sh does not exist"),
        ("sh agent.sh | tee log", "without a shell"),
        ("sh 'agent.sh", "No closing quotation"),
        ([], "must be a program"),
    ],
)
def test_invalid_command_is_rejected_before_the_run(project, command, expected_message):
    project.write("agent.sh", "true")

    with pytest.raises(InputError, match=expected_message):
        CommandAdapter(command, cwd=project.directory)

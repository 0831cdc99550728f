"""Latency of every `tlane` command, API route and SDK call, on a small store and on one ten times the typical size."""

import csv
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from string import Template

import ingest_throughput
import installs
import servers
import spans
from interface_steps import COMMANDS, EVAL_COMMAND, EXCLUDED_INTERFACES, ROUTES
from processes import BenchmarkError, Server, create_temp_directory
from proxy_throughput import LARGE_BODY, SMALL_BODY
from tables import format_number

from markdown_table import print_table
from tracelane.cli.main import COMMANDS as TLANE_COMMANDS
from tracelane.server.app import build_api_routes

REPEAT_COUNT = 3
COMMANDS_WITH_SUBCOMMANDS = ("key", "prompt", "dataset", "eval", "audit")
RESPONSE_ID_FIELDS = ("dataset_id", "eval_run_id", "id")

type TemplateVariables = dict[str, str]


@dataclass(frozen=True)
class StoreSize:
    case_count: int
    spans_per_trace: int
    version_count: int
    key_count: int
    chat_body: bytes


STORE_SIZES = {
    "Small": StoreSize(case_count=10, spans_per_trace=4, version_count=5, key_count=5, chat_body=SMALL_BODY),
    "Large": StoreSize(case_count=10_000, spans_per_trace=2000, version_count=500, key_count=500, chat_body=LARGE_BODY),
}


class InterfaceBenchmark:
    """Populates a gateway with every kind of record, and times the steps of interface_steps.py against it."""

    def __init__(self, bin_directory: Path, server: Server, project_directory: Path, size: StoreSize) -> None:
        self._bin_directory = bin_directory
        self._server = server
        self._project_directory = project_directory
        server.headers = servers.build_auth_headers(servers.MASTER_KEY)

        questions = [f"{index}: {spans.generate_text(6)}" for index in range(size.case_count)]
        write_project_files(project_directory, questions, model_count=size.key_count)
        store_variables = self._populate_store(size)
        self._variables_by_repeat = [store_variables | {"repeat": str(index + 1)} for index in range(REPEAT_COUNT)]
        self._request_bodies = build_request_bodies(size.chat_body, questions, self._generate_results_file())

    def measure_interfaces(self) -> dict[str, float]:
        """Return the milliseconds of each command, route and SDK call, by label."""
        milliseconds_by_label = {}
        for command in COMMANDS:
            milliseconds_by_label[format_command_label(command)] = self._measure_step(self._run_command, command)
        for route in ROUTES:
            milliseconds_by_label[format_route_label(route)] = self._measure_step(self._call_route, route)
        sdk_output = self._run_program("python", shlex.quote(str(installs.GATEWAY_DIRECTORY / "sdk_calls.py")))
        return milliseconds_by_label | json.loads(sdk_output)

    def _measure_step(self, run_step: Callable[[str], TemplateVariables], template: str) -> float:
        """Return the median milliseconds of `run_step`, which returns the variables that it defines for later steps."""
        samples = []
        for variables in self._variables_by_repeat:
            step = Template(template).substitute(variables)
            start_time = time.perf_counter()
            new_variables = run_step(step)
            samples.append(time.perf_counter() - start_time)
            variables.update(new_variables)
        return statistics.median(samples) * 1000

    def _run_command(self, arguments: str) -> TemplateVariables:
        self._run_program("tlane", arguments)
        return {}

    def _call_route(self, route: str) -> TemplateVariables:
        method, _, path_and_body = route.partition(" ")
        path, _, body_text = path_and_body.partition(" ")
        body = self._request_bodies[body_text] if body_text.startswith("@") else body_text.encode()
        response = self._server.call_api(path, body or None, method)
        if method != "POST" or not isinstance(response, dict):
            return {}
        return {f"new_{field}": response[field] for field in RESPONSE_ID_FIELDS if field in response}

    def _run_program(self, program: str, arguments: str) -> str:
        """Run an installed program in the project directory, and return its standard output."""
        env = {
            "PATH": os.environ["PATH"],
            "TRACELANE_TOKEN": servers.MASTER_KEY,
            "TRACELANE_GATEWAY_URL": self._server.url,
        }
        command = [self._bin_directory / program, *shlex.split(arguments)]
        process = subprocess.run(command, cwd=self._project_directory, env=env, capture_output=True, text=True)
        if process.returncode:
            output = process.stdout + process.stderr
            raise BenchmarkError(f"`{program} {arguments}` exited with code {process.returncode}: {output[-500:]}")
        return process.stdout

    def _populate_store(self, size: StoreSize) -> TemplateVariables:
        call_api = self._server.call_api
        trace = spans.build_single_trace_batch(size.spans_per_trace)
        with self._server.connect() as connection:
            ingest_throughput.send_batch(self._server, connection, trace)
        for index in range(size.key_count):
            key = call_api("/v1/keys", {"name": f"key-{index + 1}", "scope": ["chat"]})
        for index in range(size.version_count):
            call_api("/v1/prompts/triage/versions", {"content": f"Edit {index}.", "model_pin": "fast"})
            call_api("/v1/prompts/triage/promote", {"to_version_id": str(index + 1), "override_reason": "A benchmark."})
        call_api("/v1/prompts/triage/versions", {"content": "Say pong.", "model_pin": "fast"})
        self._run_program("tlane", "dataset import tickets cases.csv --freeze")
        self._run_program("tlane", EVAL_COMMAND)
        return {
            "trace_id": trace.last_trace_id,
            "key_id": key["id"],
            "version": str(size.version_count + 1),
            "dataset_id": call_api("/v1/datasets")["datasets"][0]["dataset_id"],
            "eval_run_id": call_api("/v1/prompts/triage/evals")[0]["eval_run_id"],
            "public_key": call_api("/v1/audit/pubkey")["ed25519_pubkey_b64"],
        }

    def _generate_results_file(self) -> bytes:
        """Write a results.json that can be published for the latest prompt version, and return its content."""
        shutil.copy(installs.GATEWAY_DIRECTORY / "publishable_agent.py", self._project_directory)
        self._run_program("tlane", "dataset export tickets --output tasks.jsonl")
        agent_flags = "--adapter publishable_agent.Agent --graders publishable_agent.Grader"
        self._run_program("tracelens", f"run --eval-set tasks.jsonl {agent_flags} --min-score 1 --output results.json")
        return (self._project_directory / "results.json").read_bytes()


def write_project_files(directory: Path, questions: list[str], model_count: int) -> None:
    with (directory / "cases.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("task_id", "input"))
        writer.writerows((f"c{index}", question) for index, question in enumerate(questions))
    (directory / "suite.json").write_text(json.dumps({"assertions": [{"kind": "contains", "value": "pong"}]}))
    litellm_params = {"model": "openai/gpt-4o", "api_key": "os.environ/OPENAI_API_KEY"}
    models = [{"litellm_params": litellm_params, "model_name": f"model-{index}"} for index in range(model_count)]
    (directory / "litellm_config.yaml").write_text(json.dumps({"model_list": models}, indent=1))
    (directory / "requirements.txt").write_text("openai\n")


def build_request_bodies(chat_body: bytes, questions: list[str], results_json: bytes) -> dict[str, bytes]:
    """Return the body for each `@name` in `ROUTES`."""
    chat_request = json.loads(chat_body)
    input_text = "\n".join(message["content"] for message in chat_request["messages"])
    case_lines = [json.dumps({"input": question}) for question in questions]
    return {
        "@chat": chat_body,
        "@messages": json.dumps(chat_request | {"model": "claude", "max_tokens": 100}).encode(),
        "@input": json.dumps({"model": "fast", "input": input_text}).encode(),
        "@cases": "\n".join(case_lines).encode(),
        "@results": b'{"results": %b}' % results_json,
    }


def format_command_label(command: str) -> str:
    arguments = command.split()
    label = arguments[0]
    if label in COMMANDS_WITH_SUBCOMMANDS:
        label += f" {arguments[1]}"
    if "--against" in arguments:
        label += " --against"
    return f"`{label}`"


def format_route_label(route: str) -> str:
    method, path = route.split()[:2]
    return f"`{method} {re.sub(r'\$\w+', 'ID', path)}`"


def check_coverage() -> None:
    """Raise `BenchmarkError` if a command or an API route has no step."""
    missing_interfaces = set(TLANE_COMMANDS) - {command.split()[0] for command in COMMANDS}
    timed_requests = [route.split()[:2] for route in ROUTES]
    for api_route in build_api_routes():
        timed_methods = {method for method, path in timed_requests if api_route.path_regex.match(path)}
        for method in api_route.methods - timed_methods - {"HEAD"}:
            missing_interfaces.add(f"{method} {api_route.path}")
    missing_interfaces -= EXCLUDED_INTERFACES
    if missing_interfaces:
        raise BenchmarkError(f"interface_steps.py has no step for {sorted(missing_interfaces)}")


def main() -> None:
    check_coverage()
    bin_directory = installs.install_traceward()
    columns = []
    with servers.run_upstream() as upstream:
        for size in STORE_SIZES.values():
            with servers.run_traceward(bin_directory, upstream) as server, create_temp_directory() as directory:
                columns.append(InterfaceBenchmark(bin_directory, server, directory, size).measure_interfaces())
    rows = [[label, *(format_number(column[label]) for column in columns)] for label in columns[0]]
    print_table(["Milliseconds", *STORE_SIZES], rows)


if __name__ == "__main__":
    main()

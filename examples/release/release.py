"""The release workflow of a prompt, from production traffic to a verified ledger.

A wrong response becomes a dataset case, an eval blocks a fix that causes a regression, and a correct fix is promoted.
Start reading at `run_workflow`.
"""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import toy_model
from openai import OpenAI

import tracelane

PROJECT_DIRECTORY = Path(__file__).parent / "project"
TLANE_COMMAND = [sys.executable, "-m", "tracelane"]
REFUND_TICKET = "I want my money back."


def run_workflow():
    print("=== Version 1 passes the existing cases, and is promoted")
    run_tlane("dataset import tickets tickets.csv --freeze")
    release_version(1)
    run_tlane("prompt policy triage --env production --min-threshold 1 --dataset tickets")

    print("=== In production it misroutes a ticket, and that trace becomes a case")
    trace_id = route_ticket(REFUND_TICKET)
    run_tlane(f"dataset add tickets --trace {trace_id} --expected billing --freeze")

    print("=== Version 2 fixes that case but breaks another, and is blocked")
    release_version(2, expected_exit_code=1)

    print("=== Version 3 passes every case, and is promoted")
    release_version(3)
    route_ticket(REFUND_TICKET)
    run_tlane("prompt list triage")

    print("=== An auditor verifies the ledger offline")
    run_tlane("audit export")
    public_key = run_tlane("audit pubkey")
    run_tlane(f"verify ledger.ndjson --whole --tenant-pubkey {public_key}")


def release_version(version, expected_exit_code=0):
    """Create a prompt version, evaluate it, and request its promotion, which requires a passing eval."""
    run_tlane(f"prompt create triage --file triage-{version}.txt --model toy")
    report = run_tlane(
        "eval run --prompt triage --dataset tickets --suite-file suite.json --threshold 1", expected_exit_code
    )
    eval_run_id = re.search(r"Run ([\w-]+):", report)[1]
    run_tlane(f"prompt promote triage --version {version} --eval-run {eval_run_id}", expected_exit_code)


def route_ticket(ticket):
    """The application's code: fetch the production prompt, call the model via the gateway, and return the trace id."""
    client = OpenAI(base_url=f"{os.environ['TRACELANE_GATEWAY_URL']}/v1", api_key=os.environ["TRACELANE_TOKEN"])
    prompt = tracelane.get_prompt("triage", max_age=0)  # bypass the cache, to see a promotion immediately
    messages = [{"role": "system", "content": prompt.content}, {"role": "user", "content": ticket}]
    response = client.chat.completions.with_raw_response.create(
        model=prompt.model, messages=messages, extra_headers=prompt.headers
    )
    team = response.parse().choices[0].message.content
    print(f"{prompt.label} sends {ticket!r} to: {team}\n")
    return response.headers["x-trace-id"]


def run_tlane(arguments, expected_exit_code=0):
    """Run `tlane` with `arguments`, and print and return its standard output."""
    print(f"$ tlane {arguments}", flush=True)
    process = subprocess.run([*TLANE_COMMAND, *shlex.split(arguments)], stdout=subprocess.PIPE, text=True)
    print(process.stdout, flush=True)
    if process.returncode != expected_exit_code:
        sys.exit(f"Expected exit code {expected_exit_code}, got {process.returncode}.")
    return process.stdout.strip()


@contextlib.contextmanager
def run_gateway(model_url):
    """Run a gateway for the model at `model_url`, and set the environment variables that its clients read."""
    model = {"provider": "compatible", "api_base": model_url, "price": {"input": 0.15, "output": 0.6}}
    Path("tracelane.yaml").write_text(json.dumps({"models": {"toy": model}}))  # JSON is valid YAML
    master_key = secrets.token_hex(32)
    os.environ["TRACELANE_MASTER_KEY"] = master_key
    os.environ["TRACELANE_TOKEN"] = master_key
    command = [*TLANE_COMMAND, "serve", "--port=0", "--otlp-port=0", "--config=tracelane.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            startup_message = process.stdout.readline()
            os.environ["TRACELANE_GATEWAY_URL"] = re.search(r"http://[\d.]+:\d+", startup_message)[0]
            yield
        finally:
            process.terminate()


def main():
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(PROJECT_DIRECTORY, directory, dirs_exist_ok=True)
        model_url = toy_model.start_server()
        with contextlib.chdir(directory), run_gateway(model_url):
            run_workflow()


if __name__ == "__main__":
    main()

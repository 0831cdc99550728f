"""A signal to `tlane serve` loses no acknowledged write, and leaves no eval running."""

import http.client
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from support.ledger import read_ledger, read_payloads
from support.mock_provider import build_chunk, build_completion
from support.otlp import build_span, format_trace_id, ingest_spans
from support.polling import wait_until
from support.prompts import create_prompt


def respond_with_stream_or_completion(request):
    if request.body.get("stream"):
        return [build_chunk({"content": "Hi"}, "stop"), "[DONE]"]
    return 200, build_completion()


def repeat_until_disconnect(send_request):
    with suppress(OSError, http.client.HTTPException):
        for _ in range(5000):
            send_request()


def test_sigkill_under_load_loses_no_acknowledged_write(gateway_process, provider):
    def send_chat():
        called_trace_ids.append(gateway.send_chat(stream=False).trace_id)

    def stream_chat():
        called_trace_ids.append(gateway.send_chat(stream=True).trace_id)

    def ingest_span():
        trace_number = next(trace_numbers)
        if ingest_spans(gateway, build_span(trace_number)).status == 200:
            ingested_trace_ids.append(format_trace_id(trace_number))

    gateway = gateway_process
    provider.respond = respond_with_stream_or_completion
    called_trace_ids = []
    ingested_trace_ids = []
    trace_numbers = count(1)
    for call_count in (200, 400):
        with ThreadPoolExecutor(12) as pool:
            pool.map(repeat_until_disconnect, [ingest_span, stream_chat, send_chat] * 4)
            wait_until(lambda call_count=call_count: len(called_trace_ids) > call_count)
            gateway.kill()
        gateway.start()

    stored_trace_ids = {trace_id for (trace_id,) in gateway.execute_sql("SELECT trace_id FROM spans")}
    assert ingested_trace_ids
    assert stored_trace_ids >= {*called_trace_ids, *ingested_trace_ids}
    assert {row["payload"]["trace_id"] for row in read_ledger(gateway)} >= set(called_trace_ids)


def test_sigterm_during_a_call_waits_for_it_and_exits_0(gateway_process, provider):
    def respond_after_delay(request):
        time.sleep(1)
        return 200, build_completion()

    provider.respond = respond_after_delay
    with ThreadPoolExecutor() as pool:
        pending_response = pool.submit(gateway_process.send_chat)
        wait_until(lambda: provider.requests)
        gateway_process.process.terminate()
        assert pending_response.result().status == 200
    assert gateway_process.process.wait(30) == 0
    assert len(read_ledger(gateway_process)) == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM], ids=lambda value: value.name)
def test_eval_interrupted_by_a_restart_ends_without_a_verdict(gateway_process, database_backend, stop_signal):
    gateway = gateway_process
    prompt = create_prompt(gateway)
    run_id = prompt.start_eval("yes", "stall", threshold=0).json["eval_run_id"]
    wait_until(lambda: prompt.get_eval(run_id)["finished_trials"])
    gateway.process.send_signal(stop_signal)
    gateway.process.communicate()
    prompt.run_eval_command("--threshold", "0", expected_exit_code=3)

    gateway.start()
    if database_backend == "postgresql" and stop_signal == signal.SIGKILL:
        # In a shared database the run can belong to a live replica, until that one has missed 12 heartbeats.
        wait_until(lambda: prompt.get_eval(run_id)["status"] != "running")
    run = prompt.get_eval(run_id)
    assert (run["status"], run["pass_count"], run["error_count"]) == ("errored", 1, 1)
    assert [payload["verdict"] for payload in read_payloads(gateway, "eval.completed")] == ["CANNOT-EVALUATE"]
    assert prompt.promote(run).status == 409

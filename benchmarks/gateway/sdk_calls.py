"""Prints, as JSON, the milliseconds that each call of the SDK takes."""

import json
import time
from importlib import import_module

milliseconds_by_label = {}


def time_call(label, function, repeat_count=1):
    """Record the mean time of `function()` under `label`, and return its last result."""
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        result = function()
    milliseconds_by_label[label] = (time.perf_counter() - start_time) * 1000 / repeat_count
    return result


def main():
    tracelane = time_call("`import tracelane`", lambda: import_module("tracelane"))
    time_call("`tracelane.init`", lambda: tracelane.init(service_name="bench", auto_instrument=True))
    tracer = import_module("opentelemetry.trace").get_tracer("bench")

    def record_span():
        with tracelane.use_session("s1"), tracelane.use_prompt("triage"), tracer.start_as_current_span("step"):
            tracelane.session_headers()

    time_call("`get_prompt`, first", lambda: tracelane.get_prompt("triage"))
    time_call("`get_prompt`, expired", lambda: tracelane.get_prompt("triage", max_age=0), repeat_count=20)
    time_call("`get_prompt`, cached", lambda: tracelane.get_prompt("triage"), repeat_count=1000)
    time_call("A span with `use_session`, `use_prompt` and `session_headers`", record_span, repeat_count=1000)
    time_call("`tracelane.shutdown`", tracelane.shutdown)
    print(json.dumps(milliseconds_by_label))


if __name__ == "__main__":
    main()

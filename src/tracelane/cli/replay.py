"""`tlane replay`"""

import argparse
import json

from tracelane.cli.trace import add_trace_arguments, fetch_spans, get_span_status
from tracelane.client.api import JsonObject
from tracelane.conventions import KEY_ID_ATTRIBUTE
from tracelane.formatting import format_usd
from tracelens.cli.console import print_escaped, print_stdout
from tracelens.core.spans import SpanData, convert_spans_to_steps, get_last_input_text
from tracelens.results.trial_details import format_step
from tracelens.support.formatting import format_escaped_json, truncate_middle

_MAX_FIELD_CHARACTERS = 2000


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser, ("table", "json"))
    parser.set_defaults(execute=replay_trace)


def replay_trace(arguments: argparse.Namespace) -> int:
    spans = fetch_spans(arguments)
    if arguments.format == "json":
        print_stdout(format_escaped_json([_serialize_span(index, span) for index, span in enumerate(spans)]))
        return 0
    lines = []
    for index, span in enumerate(spans):
        lines += _format_span(index, span, trace_start_us=spans[0]["start_time_us"])
    print_escaped(*lines)
    return 0


def _parse_span(span: JsonObject) -> SpanData:
    start_ns = span["start_time_us"] * 1000
    end_ns = start_ns + span["duration_us"] * 1000
    error = None
    if get_span_status(span) == "error":
        error = span["status_message"] or "error"
    attributes = json.loads(span["attributes"])
    return SpanData(int(span["span_id"], 16), None, span["name"], start_ns, end_ns, attributes, error)


def _format_span(index: int, span: JsonObject, trace_start_us: int) -> list[str]:
    span_data = _parse_span(span)
    offset_ms = (span["start_time_us"] - trace_start_us) / 1000
    summary = f"at {offset_ms:,.1f} ms, took {span['duration_us'] / 1000:,.1f} ms, {get_span_status(span)}"
    if KEY_ID_ATTRIBUTE in span_data.attributes:  # only the gateway's own spans have a cost
        summary += f", {format_usd(span['cost_usd'])}"
    lines = [f"Step {index}: {span['name']} ({summary})"]
    for text in _format_content(span_data):
        lines += [f"    {line}" for line in text.split("\n")]
    return lines


def _format_content(span_data: SpanData) -> list[str]:
    """Return the span's input and its transcript steps, or its error if it has no steps."""
    texts = []
    if input_text := get_last_input_text(span_data):
        texts.append(f"input: {truncate_middle(input_text, _MAX_FIELD_CHARACTERS)}")
    steps = convert_spans_to_steps([span_data])
    texts += [format_step(step, _MAX_FIELD_CHARACTERS) for step in steps]
    if not steps and span_data.error:
        texts.append(span_data.error)
    return texts


def _serialize_span(index: int, span: JsonObject) -> JsonObject:
    span_data = _parse_span(span)
    entry = {
        "index": index,
        "spanId": span["span_id"],
        "name": span["name"],
        "startTimeUs": span["start_time_us"],
        "durationUs": span["duration_us"],
    }
    contents = [step.content for step in convert_spans_to_steps([span_data]) if step.content]
    if contents:
        entry["llmMessage"] = {"role": "assistant", "content": contents[0]}
    entry["attributes"] = {
        name: value for name, value in span_data.attributes.items() if not isinstance(value, list | dict)
    }
    return entry

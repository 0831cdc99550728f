"""The parser of a command agent's standard output."""

import json
from contextlib import suppress

from hypothesis import given, settings, strategies as st

from tracelens.execution.command_adapter import parse_program_output

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)
LOGS = st.lists(st.sampled_from(["", "ready", "[12:00] started", "  at main", "{\n  a: 1\n}", "sent {", "]"]))
QUICK_SETTINGS = settings(max_examples=50, derandomize=True, database=None, deadline=None)


@QUICK_SETTINGS
@given(JSON_VALUES, st.sampled_from([None, 2, "\t"]), LOGS, LOGS, st.sampled_from(["\n", "\r\n"]))
def test_value_among_log_lines_is_returned(value, indent, earlier_logs, later_logs, line_ending):
    lines = ['{"level": "info"}', *earlier_logs, json.dumps(value, indent=indent, ensure_ascii=False), *later_logs]

    assert parse_program_output("\n".join(lines).replace("\n", line_ending).encode(), None) == value


@QUICK_SETTINGS
@given(st.sampled_from([None, 2]), st.data())
def test_truncated_object_never_yields_an_earlier_log_line(indent, data):
    text = json.dumps({"answer": {"items": [1, 2]}, "done": True}, indent=indent)
    stdout = '{"level": "info"}\n' + text[: data.draw(st.integers(1, len(text) - 1))]

    output = None
    with suppress(ValueError):
        output = parse_program_output(stdout.encode(), None)
    assert output is None

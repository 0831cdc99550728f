"""Where the input of a case from a trace ends."""

import pytest

from tracelane.datasets.from_traces import remove_trailing_tool_calls

USER = {"role": "user", "parts": [{"type": "text", "content": "Where is 7?"}]}
ASSISTANT = {"role": "assistant", "parts": [{"type": "text", "content": "It"}]}
TOOL_CALL = {"role": "assistant", "parts": [{"type": "tool_call", "name": "find"}]}
TOOL_RESULT = {"role": "tool", "parts": [{"type": "tool_call_response", "response": "shipped"}]}
ANTHROPIC_TOOL_RESULT = {"role": "user", "parts": [*TOOL_RESULT["parts"], {"type": "text", "content": "A reminder."}]}


@pytest.mark.parametrize(
    ("messages", "expected_count"),
    [
        pytest.param([USER, TOOL_CALL, TOOL_RESULT, TOOL_CALL, TOOL_RESULT], 1, id="two tool calls"),
        pytest.param([USER, TOOL_CALL, ANTHROPIC_TOOL_RESULT], 1, id="result with the role user"),
        pytest.param([USER, TOOL_CALL, TOOL_RESULT, ASSISTANT, USER, TOOL_CALL, TOOL_RESULT], 5, id="earlier turn"),
        pytest.param([USER, ASSISTANT], 2, id="prefilled response"),
        pytest.param([TOOL_CALL, TOOL_RESULT], 2, id="no user message"),
    ],
)
def test_input_with_tool_calls_after_the_last_user_message_ends_at_it(messages, expected_count):
    assert remove_trailing_tool_calls(messages) == messages[:expected_count]

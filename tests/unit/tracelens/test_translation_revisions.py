"""Corrections of a translated request after the provider has rejected it."""

import json
import re

import pytest

from support.translation import OPTIONS, USER_MESSAGE, build_translation
from tracelens.llm.translation.revisions import revise_options


@pytest.mark.parametrize(
    ("error_message", "expected_changes"),
    [
        ("max_tokens is too large: 32000. This model supports at most 16384 completion tokens", {"max_tokens": 16_384}),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", {"max_tokens": 8192}),
        ("max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens", {"max_tokens": 8192}),
        (
            "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
            {"max_tokens": None, "max_completion_tokens": 32_000},
        ),
        ("Unrecognized request argument supplied: reasoning_effort", {"reasoning_effort": None}),
        ("'max_tokens' or 'max_completion_tokens' is too large for the free plan", {}),
        ("Unsupported value: 'reasoning_effort' does not support 'max'", {"reasoning_effort": None}),
        ("Unknown field stream_options", {"stream_options": None}),
        ("Invalid schema for function 'f'", {}),
    ],
)
def test_revise_options_removes_cause_of_rejection_and_terminates(error_message, expected_changes):
    fields = {"max_tokens": 32_000, "stream": True, "output_config": {"effort": "max"}}
    translation = build_translation("messages", "chat", **fields)
    expected_body = translation.provider_body | expected_changes
    for _ in range(3):
        if options := revise_options(translation, 400, error_message):
            translation = build_translation("messages", "chat", options, **fields)
    assert revise_options(translation, 400, error_message) is None
    assert translation.provider_body == {name: value for name, value in expected_body.items() if value is not None}


@pytest.mark.parametrize(
    ("error_message", "expected_limits"),
    [
        (
            "maximum context length is 32768 tokens and your request has 12768 input tokens",
            [20_000, 10_000, 5000, 2500],
        ),
        ("maximum context length is 32768 tokens. However, you requested 61768 tokens (29768 in the messages", [3000]),
        ("input length and `max_tokens` exceed context limit: 197000 + 32000 > 200000", [3000]),
        ("maximum context length is 32768 tokens and your request has 32000 input tokens", []),
    ],
)
def test_revise_options_fits_limit_in_context_window_for_one_request(error_message, expected_limits):
    translation = build_translation("messages", "chat", max_tokens=32_000)
    limits = []
    while options := revise_options(translation, 400, error_message):
        translation = build_translation("messages", "chat", options, max_tokens=32_000)
        limits.append(translation.provider_body["max_tokens"])
    assert limits == expected_limits
    assert translation.options.select_reusable() == OPTIONS


@pytest.mark.parametrize(
    ("error_message", "expected_pattern"),
    [
        ("Function call is missing a thought_signature in functionCall parts.", "skip_thought_signature_validator"),
        ("The `reasoning_content` in the thinking mode must be passed back to the API.", '"reasoning_content": ""'),
        (
            "Tool call id was toolu_1 but must be a-z, A-Z, 0-9, with a length of 9.",
            r'"id": ("[a-z0-9]{9}").*"tool_call_id": \1',
        ),
    ],
)
def test_revise_options_lets_another_model_continue_a_tool_loop(error_message, expected_pattern):
    thinking = {"type": "thinking", "thinking": "Call it", "signature": "EqQB"}
    messages = [
        USER_MESSAGE,
        {"role": "assistant", "content": [thinking, {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "4"}]},
    ]
    options = revise_options(build_translation("messages", "chat", messages=messages), 400, error_message)
    translation = build_translation("messages", "chat", options, messages=messages)
    assert re.search(expected_pattern, json.dumps(translation.provider_body))
    assert revise_options(translation, 400, error_message) is None

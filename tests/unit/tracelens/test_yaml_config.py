"""Unquoted scalars in a config file are text where text is expected."""

import pytest

from tracelens.pipeline.settings import read_config


@pytest.mark.parametrize("text", ["no", "12:30", "2024-01-02", "007", "3.10"])
def test_config_unquoted_scalar_in_text_field_is_text(project, text):
    content = f"""
    run:
      eval_set: {text}
      expected_field: {text}
      task_ids: [{text}]
      graders: [{{type: contains, required: {text}}}, {{type: exact_match, expected: {text}}}]
    """
    settings = read_config(project.write("tracelens.yaml", content))
    contains, exact_match = settings.graders
    assert [settings.eval_set.name, settings.expected_field, *settings.task_ids] == [text] * 3
    assert [contains["required"], exact_match["expected"]] == [text] * 2


def test_config_unquoted_scalar_in_other_field_is_typed(project):
    content = """
    run:
      min_score: 0.80
      baseline: {enabled: yes}
      graders:
      - {type: exact_match, expected: 42, ignore_case: on}
      - {type: tool_calls, forbidden: [{name: refund, arguments: {amount: 5}}]}
      - {type: json_schema, schema: {type: object, additionalProperties: no, properties: {a: {enum: [yes, 1]}}}}
    """
    settings = read_config(project.write("tracelens.yaml", content))
    exact_match, tool_calls, json_schema = settings.graders
    assert (settings.min_score, settings.baseline.enabled) == (0.8, True)
    assert exact_match == {"type": "exact_match", "expected": 42, "ignore_case": True}
    assert tool_calls["forbidden"] == [{"name": "refund", "arguments": {"amount": 5}}]
    assert json_schema["schema"]["additionalProperties"] is False
    assert json_schema["schema"]["properties"]["a"]["enum"] == ["yes", 1]

"""Files as users have them, from `tracelens run` to the verdict."""

import pytest

from support.eval_set_files import EVAL_SET_FIXTURES, SUFFIXES, encode_rows
from support.mock_provider import build_completion


def run_with_output(project, eval_set, output, *arguments, expected_exit_code=0):
    """Gate an agent that always returns `output`."""
    project.write("constant.py", f"def answer(input_data):\n    return {output!r}\n")
    command = ("run", "--eval-set", eval_set, "--adapter", "constant.answer", "--min-score", 1, *arguments)
    return project.run_tracelens(*command, expected_exit_code=expected_exit_code)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_run_failing_assertion_in_any_format_blocks(project, suffix):
    rows = [{"input": "a", "assertions": [{"type": "contains", "required": ["refund"]}]}]
    path = project.write(f"tasks.{suffix}", encode_rows(rows, suffix))
    run_with_output(project, path, "sorry", expected_exit_code=1)


@pytest.mark.parametrize(
    ("cell", "output", "expected_exit_code"),
    [
        ("3.10", "3.10", 0),
        ("3.10", "3.1", 1),
        ("3.10", 3.1, 0),
        ("TRUE", True, 0),
        ("3.0", 3, 0),
        ("\"['a', 'b']\"", "b", 0),
        ("caf\u00e9", "cafe\u0301", 0),
    ],
)
def test_run_expected_cell_matches_only_its_reading(project, cell, output, expected_exit_code):
    path = project.write("tasks.csv", f"input,expected\nq,{cell}\n")
    run_with_output(project, path, output, "--graders", "exact_match", expected_exit_code=expected_exit_code)


def test_run_accepts_any_listed_answer_and_names_columns(project):
    result = run_with_output(
        project, EVAL_SET_FIXTURES / "several-answers.jsonl", "accounts", "--graders", "exact_match"
    )
    assert "the expected output from ideal" in result.stderr


def test_run_deepeval_expected_tool_that_is_not_called_blocks(project, provider):
    project.write(
        "tracelens.yaml",
        f"run: {{min_score: 1, graders: [tool_calls], adapter: {{type: chat, model: m, base_url: '{provider.url}'}}}}",
    )
    command = ("run", "--config", "tracelens.yaml", "--eval-set", EVAL_SET_FIXTURES / "deepeval.csv")
    assert "find_team" in project.run_tracelens(*command, expected_exit_code=1).stdout


def test_run_chat_adapter_gets_variables_and_tools_but_no_reference(project, provider):
    tools = [{"type": "function", "function": {"name": "translate", "parameters": {"type": "object"}}}]
    row = {"language": "French", "version": "3.10", "tools": tools, "response": "old", "expected": "no"}
    project.write("tasks.csv", encode_rows([row], "csv"))
    config = f"""
    run:
      eval_set: tasks.csv
      min_score: 1
      adapter: {{type: chat, model: m, base_url: '{provider.url}', prompt: '{{{{language}}}} {{version}}: {{input}}'}}
      graders: [exact_match, {{type: contains, required: [no]}}]
    """
    project.write("tracelens.yaml", config)
    provider.respond = lambda request: (200, build_completion("no"))
    project.run_tracelens("run", "--config", "tracelens.yaml")
    [request] = provider.requests
    assert request.body["messages"][0]["content"] == 'French 3.10: {"language": "French", "version": "3.10"}'
    assert request.body["tools"] == tools

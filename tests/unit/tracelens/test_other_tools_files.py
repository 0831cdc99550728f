"""Data sets as other tools write them. DeepEval, pydantic-evals and pandas wrote their own fixtures."""

import json

import pytest

from support.eval_set_files import EVAL_SET_FIXTURES
from tracelens import InputError, load_eval_set
from tracelens.core.expected_columns import get_expected_tools, get_retrieval_context
from tracelens.graders.assertions import validate_case_assertions

QUESTION = "Which team handles invoices?"
MESSAGES = [{"role": "user", "content": QUESTION}]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("file_name", "expected_input"),
    [
        ("deepeval.csv", QUESTION),
        ("deepeval.json", QUESTION),
        ("deepeval.jsonl", QUESTION),
        ("inspect.csv", QUESTION),
        ("inspect.jsonl", MESSAGES),
        ("langfuse.csv", QUESTION),
        ("langfuse.jsonl", QUESTION),
        ("langsmith.jsonl", {"question": QUESTION}),
        ("openai-evals.jsonl", MESSAGES),
        ("promptfoo.csv", QUESTION),
        ("promptfoo-variables.csv", {"language": "French", "body": QUESTION}),
        ("pydantic-evals.json", QUESTION),
        ("pydantic-evals.yaml", QUESTION),
        ("ragas.csv", QUESTION),
    ],
)
def test_file_of_other_tool_has_its_input_and_reference(file_name, expected_input):
    task = load_eval_set(EVAL_SET_FIXTURES / file_name).tasks[0]
    task.validate_expected_columns()
    assert (task.plain_input, task.expected_output) == (expected_input, "billing")


def test_deepeval_golden_has_its_stated_context_and_expected_tools():
    [task] = load_eval_set(EVAL_SET_FIXTURES / "deepeval.json").tasks
    assert get_retrieval_context(task.metadata) == ["Invoices go to billing.", "Leads go to sales."]
    assert get_expected_tools(task.metadata) == [{"name": "find_team", "arguments": {"topic": "invoices"}}]


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_deepeval_conversational_golden_becomes_simulated_user_and_judge(suffix):
    [task] = load_eval_set(EVAL_SET_FIXTURES / f"deepeval-conversation.{suffix}").tasks
    validate_case_assertions(task, "t.json")
    assert task.user.instructions == "You want a refund.\n\nAn impatient customer."
    assert [assertion["rubric"] for assertion in task.assertions] == [
        "The conversation has this outcome: A refund is issued."
    ]


def test_deepeval_expectations_become_judges(project):
    row = {"input": "a", "additional_metadata": None, "expectations": {"must": ["Greet"], "must_not": ["Swear"]}}
    [task] = load_eval_set(project.write("t.json", [row])).tasks
    rubrics = [assertion["rubric"] for assertion in task.assertions]
    assert rubrics == ["The assistant must: Greet", "The assistant must not: Swear"]


def test_ragas_conversation_retains_only_user_messages(project):
    messages = [{"content": text, "type": role} for text, role in (("a", "human"), ("old", "ai"), ("b", "human"))]
    row = {"user_input": messages, "reference_tool_calls": [{"name": "find", "args": {"id": 1}}]}
    [task] = load_eval_set(project.write("t.jsonl", json.dumps(row))).tasks
    assert ([turn.input for turn in task.turns], task.input_data) == (["a", "b"], {})
    assert get_expected_tools(task.metadata) == [{"name": "find", "arguments": {"id": 1}}]


def test_pydantic_evals_evaluators_become_assertions_or_raise(project):
    path = EVAL_SET_FIXTURES / "pydantic-evals-evaluators.yaml"
    with pytest.raises(InputError, match=r"line 3.*IsInstance.* has no equivalent"):
        load_eval_set(path)
    [task] = load_eval_set(project.write("t.yaml", path.read_text().replace("- IsInstance: str\n", ""))).tasks
    validate_case_assertions(task, "t.yaml")
    assert task.assertions == [
        {"type": "exact_match"},
        {"type": "contains", "required": ["bill"]},
        {"type": "judge", "rubric": "Is polite"},
        {"type": "exact_match", "expected": "billing"},
        {"type": "latency", "max_ms": 2000, "policy": "gate"},
    ]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("t.csv", "question,__expected\na,contains: b"),
        ("t.csv", "input,__expected\na,is-json"),
        ("t.csv", "question,__expected\na,similar(0.8):b"),
        ("t.csv", "question,__expected1,__expected2\na,b,c"),
        ("t.yaml", "- vars: {question: a}\n  assert: [{type: equals, value: b}]"),
        ("t.yaml", "prompts: [a]\ntests: []"),
    ],
)
def test_promptfoo_checks_raise_and_name_import_command(project, file_name, content):
    with pytest.raises(InputError, match="tracelens import promptfoo"):
        load_eval_set(project.write(file_name, content))


@pytest.mark.parametrize(
    ("row", "options", "expected_input", "expected_output"),
    [
        ({"inputs": {"q": "a"}, "outputs": {"x": 1, "y": 2}}, {}, {"q": "a"}, {"x": 1, "y": 2}),
        ({"inputs": {"q": "a"}, "outputs": {"x": 1, "y": 2}}, {"expected_field": "outputs.y"}, {"q": "a"}, 2),
        ({"inputs": "a", "outputs": {"x": "old"}, "reference_outputs": {"x": "b"}}, {}, "a", "b"),
        ({"inputs": "a", "outputs": {"x": "old"}, "run_type": "llm"}, {}, "a", None),
        ({"item": {"ticket": "a", "correct_label": "b"}, "sample": {"output_text": "old"}}, {}, "a", "b"),
        ({"question": "a", "contexts": ["c"], "answer": "old", "ground_truth": "b"}, {}, "a", "b"),
        ({"user_input": "a", "response": "old", "reference": "b"}, {}, "a", "b"),
        ({"problem": "a", "solution": "b"}, {}, "a", "b"),
        ({"problem": "a", "solution": "steps", "answer": "b"}, {}, "a", "b"),
        ({"text": "a", "team": "b"}, {"expected_field": "team"}, "a", "b"),
        ({"text": "a", "owner": "c", "label": "b"}, {"metadata_fields": ["owner"]}, "a", "b"),
        (
            {"id": 1, "text": "a", "target_language": "fr", "gpt4Answer": "old", "output_2": "old", "expected": "b"},
            {},
            {"text": "a", "target_language": "fr"},
            "b",
        ),
    ],
)
def test_input_excludes_reference_and_old_output(project, row, options, expected_input, expected_output):
    [task] = load_eval_set(project.write("t.json", [row]), **options).tasks
    assert (task.plain_input, task.expected_output) == (expected_input, expected_output)


@pytest.mark.parametrize(
    ("header", "expected_pattern"),
    [("label,solution", "each of the columns label, solution"), ("response,label", "may be a rating")],
)
def test_ambiguous_label_is_not_guessed(project, header, expected_pattern):
    [task] = load_eval_set(project.write("t.csv", f"input,{header}\nq,a,b")).tasks
    with pytest.raises(InputError, match=expected_pattern):
        task.validate_expected_columns()


def test_label_does_not_fill_empty_expected_cell(project):
    tasks = load_eval_set(project.write("t.csv", "input,expected,label\na,b,easy\nc,,hard")).tasks
    assert [task.expected_output for task in tasks] == ["b", None]


def test_langfuse_archived_item_is_skipped_and_reported(project):
    eval_set = load_eval_set(project.write("t.csv", "status,input,expectedOutput\nACTIVE,a,b\nARCHIVED,c,d"))
    assert [task.plain_input for task in eval_set.tasks] == ["a"]
    assert eval_set.column_summary.endswith("expected output from expectedOutput; skipped 1 archived item")


def test_metadata_column_merges_with_other_columns(project):
    [task] = load_eval_set(project.write("t.json", [{"input": "a", "metadata": {"b": 1}, "c": 2}])).tasks
    assert task.metadata == {"b": 1, "c": 2}

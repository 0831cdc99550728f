"""Rows give the same tasks in every format, and a mistake in one is reported with its location."""

import csv
import io
import sys

import pytest
from hypothesis import given, settings, strategies as st

from support.eval_set_files import EVAL_SET_FIXTURES, SUFFIXES, encode_parquet, encode_rows, encode_workbook
from tracelens import InputError, load_eval_set
from tracelens.core.record import compute_sha256
from tracelens.loaders.columns import ColumnOptions
from tracelens.loaders.eval_sets import parse_eval_set, save_eval_set
from tracelens.support.errors import MissingExtraError
from tracelens.support.formatting import format_value

ASSERTIONS = [{"type": "tool_calls", "expected": ["find_order", {"name": "refund", "arguments": {"id": "A100"}}]}]
TOOLS = [{"type": "function", "function": {"name": "refund"}}]
ROWS = [
    {"task_id": "refund", "input": "Refund A100", "assertions": ASSERTIONS, "expected": "done", "tools": TOOLS},
    {"turns": ["Where is it?", {"input": "A100", "assertions": ["exact_match"]}], "tags": ["a"], "category": "orders"},
    {"task_id": "upset", "user": {"instructions": "You want to cancel.", "max_turns": 8}},
]


def parse_tasks(file_name, content, **options):
    data = content if isinstance(content, bytes) else content.encode()
    return parse_eval_set(data, file_name, ColumnOptions(**options)).tasks


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rows_in_any_format_give_same_tasks(suffix):
    refund, follow_up, upset = tasks = parse_tasks(f"t.{suffix}", encode_rows(ROWS, suffix))

    assert (refund.plain_input, refund.expected_output) == ("Refund A100", "done")
    assert (refund.assertions, refund.chat_tools) == (ASSERTIONS, TOOLS)
    assert [(turn.input, turn.assertions) for turn in follow_up.turns] == [
        ("Where is it?", []),
        ("A100", ["exact_match"]),
    ]
    assert (follow_up.tags, follow_up.category, upset.user.max_turns) == (["a"], "orders", 8)
    assert tasks == parse_tasks("t.jsonl", encode_rows(ROWS, "jsonl"))


@pytest.mark.parametrize("suffix", ["json", "jsonl", "yaml", "csv"])
def test_save_then_load_conversations_preserves_hashes(tmp_path, suffix):
    texts = ["no", "1e3", "007", "null", "a\x85b", "<<"]
    rows = [*ROWS, {"input": {"texts": texts, "<<": 1, "numbers": [1e22, 1e-7, 3.0]}, "expected": "3.10"}]
    tasks = parse_tasks("t.json", encode_rows(rows, "json"))
    save_eval_set(tasks, tmp_path / f"t.{suffix}")
    loaded_tasks = load_eval_set(tmp_path / f"t.{suffix}").tasks
    assert [task.canonical_json() for task in loaded_tasks] == [task.canonical_json() for task in tasks]


@pytest.mark.parametrize(
    ("suffix", "location"),
    [
        ("json", "t.json, line 6"),
        ("jsonl", "t.jsonl, line 2"),
        ("yaml", "t.yaml, line 3"),
        ("csv", "t.csv, line 3"),
        ("xlsx", "t.xlsx, sheet 'Tasks', row 3"),
        ("parquet", "t.parquet, row 2"),
    ],
)
@pytest.mark.parametrize("key", ["asertions", "assertion", "assert", "graders", "checks"])
def test_misspelled_assertions_key_raises_with_location(suffix, location, key):
    rows = [{"input": "a"}, {"input": "b", key: ASSERTIONS}]
    with pytest.raises(InputError, match=f"^{location}.*{key}: unknown field. Did you mean 'assertions'"):
        parse_tasks(f"t.{suffix}", encode_rows(rows, suffix))


@pytest.mark.parametrize(
    ("file_name", "content", "expected_pattern"),
    [
        ("t.yaml", "- input: a\n  expected: b\n  - {type: exact_match}", "line 3: not valid YAML"),
        ("t.yaml", "- input: a\n  assertions:\n  type: contains", "line 1.*indent"),
        ("t.yaml", "- input: a\n  metadata: {assertions: [{type: contains}]}", "line 1.*outside metadata"),
        ("t.yaml", "- turns: [{input: a, asertions: [exact_match]}]", "line 1.*Did you mean 'assertions'"),
        ("t.yaml", "- {input: a, turn: [b, c]}", "Did you mean 'turns'"),
        ("t.yaml", "- {input: a, user: {instructons: b}}", "Did you mean 'instructions'"),
        ("t.yaml", "- user: You want to cancel.", "instructions"),
        ("t.yaml", "asertions: [exact_match]\ntasks: [{input: a}]", "asertions has no effect"),
        ("t.yaml", "- input: a\n- inptu: b", "line 2.*no 'input' among inptu"),
        ("t.yaml", "- inptu: b", "no 'input' among inptu"),
        ("t.yaml", "- input: a\n---\n- input: b", "line 3: a second YAML document"),
        ("t.yaml", "- input: a\n  input: b", "line 2.*repeated from line 1"),
        ("t.yaml", "- input: {{name}}", "line 1: a key must be text"),
        ("t.yaml", "- input: a\n- {input: b, weight: .nan}", "line 2.*weight contains NaN"),
        ("t.yaml", "- " * 300, "nested too deeply"),
        ("t.yaml", "- {input: a, assertions: [{type: judge, rubric_file: r.md}]}", "cannot have rubric_file"),
        ("t.jsonl", '{"input": 1}\n{"input": 2, "metadata": {"w": NaN}}', "line 2: metadata contains NaN.*to_json"),
        ("t.jsonl", '{"input": [1e999]}', "line 1: input contains NaN or Infinity"),
        ("t.json", '[{"input": "NaN"},\n{"input": -Infinity}]', "line 2.*input contains NaN"),
        ("t.json", '{"input": {"0": "a"}, "expected": {"0": "b"}}', "orient='records'"),
        ("t.json", '{"questions": [{"input": "a"}]}', "must contain.*Its keys are questions"),
        ("t.csv", "input,assertions\na,[{type: contains}]", "line 2: assertions: should be a valid list"),
        ("t.csv", 'input,turns\na,"[b, c]"', "line 2: turns: should be a valid list"),
        ("t.yaml", "```yaml\n- input: a\n```", "line 1.*Remove the Markdown code fence"),
        ("t.yaml", "- input: a\n\texpected: b", "line 2.*Replace tabs"),
        ("t.json", "// tasks\n[]", "line 1.*Remove the comment"),
        ("t.json", '{"input": 1}\n{"input": 2}', "line 2.*use the suffix .jsonl"),
        ("t.jsonl", '[\n{"input": 1}\n]', "line 1.*use the suffix .json"),
        ("t.xlsx", b"PK", "not a valid workbook"),
        ("t.parquet", b"PAR1", "not a valid Parquet file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_row_raises_with_location_and_fix(file_name, content, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        parse_tasks(file_name, content)


def test_user_and_turns_columns_with_data_retain_released_hash():
    content = "input,user,turns,assertion,label\nHi,ann,3,The sky is blue.,greeting\n"
    [task] = parse_tasks("t.csv", content)
    assert task.metadata == {"user": "ann", "turns": 3, "assertion": "The sky is blue.", "label": "greeting"}
    assert compute_sha256(task.canonical_json()) == "59ebb911a40c4165f04790967a416ae77a1fb3f42530bf8870eff4ce0ce10e8a"


def test_user_object_and_chat_log_are_data():
    row = {"input": "Hi", "user": {"name": "Ann"}, "returns": ["A1"], "turns": [{"role": "user", "content": "Hi"}]}
    [task] = parse_tasks("t.jsonl", encode_rows([row], "jsonl"))
    assert not task.is_conversation
    assert task.metadata.keys() == {"user", "returns", "turns"}


def test_generated_id_of_conversation_depends_on_all_turns_and_no_assertions():
    first, second = parse_tasks("t.yaml", "- turns: [Hi, a]\n- turns: [Hi, b]")
    [edited] = parse_tasks("t.yaml", "- turns: [Hi, {input: b, assertions: [exact_match]}]")
    assert edited.task_id == second.task_id != first.task_id


def test_rubric_file_is_read_relative_to_eval_set(project):
    project.write("evals/rubrics/polite.md", "Is polite.")
    path = project.write("evals/t.yaml", "- {input: a, assertions: [{type: judge, rubric_file: rubrics/polite.md}]}")
    eval_set = load_eval_set(path)
    assert eval_set.tasks[0].assertions == [{"type": "judge", "rubric": "Is polite."}]
    assert list(eval_set.source_locations.values()) == [f"{path}, line 1, task 1"]


@pytest.mark.parametrize("rubric_path", [".env", "../other.md"])
def test_rubric_file_hidden_or_outside_directory_raises(project, rubric_path):
    project.write("evals/.env", "text")
    project.write("other.md", "text")
    path = project.write("evals/t.yaml", f"- {{input: a, assertions: [{{type: judge, rubric_file: {rubric_path}}}]}}")
    with pytest.raises(InputError, match=r"line 1.*hidden, or outside"):
        load_eval_set(path)


@pytest.mark.parametrize("text", ["no", "On", "12:30", "2024-01-02", "007", "3.10", "12e3", "1_000", "+49", "0x1F"])
def test_yaml_unquoted_scalar_is_text(text):
    content = f"""
    - task_id: {text}
      input: {text}
      expected: [{text}]
      tags: [{text}]
      assertions: [{{type: contains, required: [{text}], ignore_case: yes}}, {{type: exact_match, expected: {text}}}]
    - turns: [{text}]
    """
    task, conversation = parse_tasks("t.yaml", content)
    assert [task.task_id, task.plain_input, *task.expected_output, *task.tags, conversation.turns[0].input] == [
        text
    ] * 5
    assert task.assertions == [
        {"type": "contains", "required": [text], "ignore_case": True},
        {"type": "exact_match", "expected": text},
    ]


def test_yaml_structured_input_has_json_types_and_merges_anchors():
    content = (
        "base: &base {expected: 42}\ntasks:\n- <<: *base\n  input: {price: 19.90, zip: 01234, ok: true, country: NO}"
    )
    [task] = parse_tasks("t.yaml", content)
    assert task.input_data == {"price": 19.9, "zip": "01234", "ok": True, "country": "NO"}
    assert task.expected_output == 42


def test_yaml_exponential_aliases_raise():
    levels = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 30)]
    with pytest.raises(InputError, match=r"line \d+: with its aliases, the file expands to over 16,777,216"):
        parse_tasks("t.yaml", "\n".join(["a0: &a0 x", *levels]))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(body=st.text(" \n-:[]{},&*!|>#'\"<a1.", max_size=20))
@pytest.mark.filterwarnings("ignore:.*input is empty")
def test_yaml_arbitrary_text_loads_or_names_file(body):
    try:
        tasks = parse_tasks("t.yaml", f"- input: {body}")
    except InputError as error:
        assert "t.yaml" in str(error)
    else:
        assert all(task.canonical_json() for task in tasks)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(cell=st.from_regex(r'[-+0-9.eE,"]{1,8}|true|null|NaN|TRUE', fullmatch=True))
def test_csv_cell_text_is_never_altered(cell):
    buffer = io.StringIO()
    csv.writer(buffer).writerows([["input", "variable"], [cell, cell]])
    [task] = parse_tasks("t.csv", buffer.getvalue())
    assert format_value(task.plain_input) == format_value(task.metadata["variable"]) == cell


@pytest.mark.parametrize(
    "content",
    [
        "input,expected\na,b\n```\n",
        "Here it is:\n\n```csv\ninput,expected\na,b\n```\n\nTell me, please, if you need more.\n",
    ],
)
def test_csv_markdown_around_table_is_not_a_task(content):
    assert [task.plain_input for task in parse_tasks("t.csv", content)] == ["a"]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_pandas_export_loads_without_index_or_missing_values(suffix):
    first, second = load_eval_set(EVAL_SET_FIXTURES / f"pandas.{suffix}").tasks
    assert (first.expected_output, first.metadata["weight"], first.metadata["n"]) == ("billing", 1.5, 1)
    assert first.metadata["day"].startswith("2024-01-02")
    assert second.plain_input == "3.10"
    assert second.metadata.keys() == {"contexts", "day", "ok", "n"}


def test_xlsx_reads_every_sheet_with_tasks_and_warns_about_others():
    sheets = {
        "Notes": [["Written in March"]],
        "Sales": [["Title"], [], [None, "Input", "Expected"], [None, "a", 42]],
        "Billing": [["input", "expected"], ["b", 0.1 + 0.2]],
    }
    with pytest.warns(UserWarning, match="'Notes' has no input column"):
        tasks = parse_tasks("t.xlsx", encode_workbook(sheets))
    assert [(task.plain_input, task.expected_output) for task in tasks] == [("a", 42), ("b", 0.3)]


def test_xlsx_with_distant_cell_raises():
    distant_row = '<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>'
    with pytest.raises(InputError, match="spans 17,179,869,184 cells"):
        parse_tasks("t.xlsx", encode_workbook({"Tasks": [["input"], ["a"]]}, distant_row))


@pytest.mark.parametrize("cell_xml", ['<c r="B3" t="e"><v>#N/A</v></c>', '<c r="B3"><f>1+1</f><v /></c>'])
def test_xlsx_cell_without_value_raises(cell_xml):
    with pytest.raises(InputError, match="cell B3 of sheet1: this is an error or a formula"):
        parse_tasks("t.xlsx", encode_workbook({"Tasks": [["input"], ["a"]]}, f'<row r="3">{cell_xml}</row>'))


def test_xlsx_over_uncompressed_limit_raises(monkeypatch):
    monkeypatch.setattr("tracelens.loaders.workbooks._MAX_UNCOMPRESSED_BYTES", 10_000)
    with pytest.raises(InputError, match="when uncompressed"):
        parse_tasks("t.xlsx", encode_workbook({"Tasks": [["input"], ["a" * 20_000]]}))


def test_parquet_over_decoded_limit_raises(monkeypatch):
    monkeypatch.setattr("tracelens.loaders.parquet.MAX_FILE_BYTES", 100_000)
    with pytest.raises(InputError, match="when decoded"):
        parse_tasks("t.parquet", encode_parquet({"input": ["a" * 1000] * 1000}))


def test_parquet_structs_omit_null_fields():
    assertions = [{"type": "contains", "required": ["a"]}, {"type": "latency", "max_ms": 5}]
    [task] = parse_tasks("t.parquet", encode_parquet({"input": ["a"], "assertions": [assertions]}))
    assert task.assertions == assertions


def test_parquet_without_extra_names_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "tracelens.loaders.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MissingExtraError, match=r"pip install 'traceward\[parquet\]'"):
        parse_tasks("t.parquet", b"PAR1")

"""Reading and writing eval sets as JSON, JSON Lines and CSV."""

import csv
import io
import json

import pytest
from hypothesis import given, settings, strategies as st

from tracelens import CSVTaskLoader, DecisionSpec, InputError, JSONLTaskLoader, JSONTaskLoader, Task, load_eval_set
from tracelens.core.record import compute_sha256

REFERENCE_CSV = 'task_id,input,expected,tags\nq1,"Où est, le café?",42,"[""fr""]"\nq2,"{""n"": 1}",007,\n'


@pytest.fixture
def load_tasks(project):
    """A function that writes `content` to the file `name`, and returns the tasks loaded from it."""

    def write_and_load(name, content, **options):
        return load_eval_set(project.write(name, content), **options).tasks

    return write_and_load


def convert_delimiter(csv_text, delimiter):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(csv.reader(io.StringIO(csv_text)))
    return output.getvalue()


def test_csv_columns_map_to_task_fields_or_metadata(load_tasks):
    text_task, json_task = load_tasks("tasks.csv", REFERENCE_CSV)

    assert text_task.name == "Où est, le café?"
    assert text_task.input_data == {"value": "Où est, le café?"}
    assert text_task.metadata == {"expected": 42}
    assert text_task.tags == ["fr"]

    assert json_task.name == "{'n': 1}"
    assert json_task.input_data == {"n": 1}
    assert json_task.metadata == {"expected": "007"}


CSV_VARIANTS = {
    "bom_and_crlf": REFERENCE_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr_line_endings": REFERENCE_CSV.replace("\n", "\r").encode(),
    "utf16_with_tabs": convert_delimiter(REFERENCE_CSV, "\t").encode("utf-16"),
    "sep_directive": ("sep=;\r\n" + convert_delimiter(REFERENCE_CSV, ";")).encode(),
    "title_and_blank_rows": ("Support questions, March,,\n,,,\n\n" + REFERENCE_CSV + ",,,\n\n").encode(),
    "header_case_and_spaces": REFERENCE_CSV.replace("task_id,input", " Task ID ,INPUT").encode(),
    "spaces_after_commas": (
        'task_id, input, expected, tags\nq1, "Où est, le café?", 42, fr\nq2, {"n": 1}, 007,'.encode()
    ),
    "empty_trailing_columns": REFERENCE_CSV.replace("\n", ",,\n").encode(),
    "unquoted_tag": REFERENCE_CSV.replace('"[""fr""]"', "fr").encode(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_spreadsheet_variant_loads_same_tasks(load_tasks, variant):
    assert load_tasks("variant.CSV", CSV_VARIANTS[variant]) == load_tasks("reference.csv", REFERENCE_CSV)


def test_csv_semicolon_delimiter_parses_decimal_comma(load_tasks):
    [task] = load_tasks("t.csv", "input;expected\nx;12,5\n")
    assert task.metadata == {"expected": 12.5}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_byte_order_mark_loads(load_tasks, encoding):
    content = json.dumps({"tasks": [{"task_id": 7, "name": "é", "input_data": {}}]}, ensure_ascii=False)
    [task] = load_tasks("t.json", content.encode(encoding))
    assert task.task_id == "7"
    assert task.name == "é"


@pytest.mark.parametrize(
    ("name", "content", "expected_pattern"),
    [
        (
            "t.json",
            [{"name": "a", "input_data": {}, "expectaton": {}}],
            "task 1: expectaton: .*Did you mean 'expectation'",
        ),
        ("t.json", [{"name": "a", "input_data": {}, "expected_output": 1}], "belongs inside 'expectation'"),
        ("t.json", {"Tasks": []}, "Did you mean 'tasks'"),
        ("t.json", '{"tasks": [\n{"name": "a",}]}', "line 2, column 13: not valid JSON"),
        ("t.json", '{"name": "a", "name": "b"}', "'name' appears twice"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.json", [], "has no tasks"),
        (
            "t.jsonl",
            '{"task_id": "a", "input": 1}\n\n{"task_id": "a", "input": 2}',
            "line 3: duplicate task id 'a'.*line 1",
        ),
        ("t.jsonl", '{"input": 1}\n{"question": 1}', "line 2: no 'input' among question.*--input-field"),
        ("t.jsonl", '{"input": 1, "input_data": {}}', "rename the column 'input_data'"),
        ("t.jsonl", '{"input": 1, "metadata": {"a": 2}, "a": 1}', "'a' is both a column and a key of metadata"),
        ("t.csv", "Who?;Me.\na;b", r"no column 'input'. The columns are Who\?, Me"),
        ("t.csv", "input,expected\na,b\none, two,three", "line 3: 3 cells, but the header has 2"),
        ("t.csv", 'input\na\n"open\nb', "line 3: a quote is unclosed"),
        ("t.csv", "input,a,a\n1,2,3", "'a' appears twice"),
        ("t.csv", "input;expected\nx;1,234", "line 2, column 'expected': 1,234 could mean 1.234 or 1234"),
        ("t.csv", "input\ncafé".encode("cp1252"), "line 2: this is not UTF-8.*CSV UTF-8"),
        ("t.xls", b"PK", "Save it as .xlsx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_load_invalid_file_reports_location_and_fix(load_tasks, name, content, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        load_tasks(name, content)


def test_csv_misspelled_column_warns_and_becomes_metadata(load_tasks):
    with pytest.warns(UserWarning, match="Did you mean 'task_id'"):
        [task] = load_tasks("t.csv", "taskid,input\na,b")
    assert task.metadata == {"taskid": "a"}


def test_metadata_fields_existing_column_restricts_metadata(load_tasks):
    [task] = load_tasks("t.jsonl", '{"q": "x", "a": 1, "b": 2}', input_field="q", metadata_fields=["b"])
    assert task.metadata == {"b": 2}


def test_metadata_fields_unknown_column_raises(load_tasks):
    with pytest.raises(InputError, match="no column 'c'"):
        load_tasks("t.jsonl", '{"q": "x", "a": 1, "b": 2}', input_field="q", metadata_fields=["c"])


def test_generated_ids_reordered_rows_and_edited_expectations_are_stable(load_tasks):
    original_ids = [task.task_id for task in load_tasks("a.csv", "input,expected\nx,1\ny,2\ny,2")]
    edited_ids = [task.task_id for task in load_tasks("b.csv", "input,expected\nnew,0\ny,2\ny,2\nx,9")]
    assert len(set(original_ids)) == 3
    assert edited_ids[1:] == [original_ids[1], original_ids[2], original_ids[0]]


@pytest.fixture
def eval_set_directory(project):
    for name in ("set/b.jsonl", "set/nested/a.jsonl", "set/.hidden/c.jsonl"):
        project.write(name, {"task_id": name, "input": 1})
    return project.directory / "set"


def test_load_directory_with_format_reads_visible_files_recursively(eval_set_directory):
    assert len(load_eval_set(eval_set_directory, "jsonl")) == 2


def test_load_directory_without_format_raises(eval_set_directory):
    with pytest.raises(InputError, match="--eval-set-format"):
        load_eval_set(eval_set_directory)


def test_hashes_default_records_match_documented_values():
    assert compute_sha256(Task(task_id="a", name="a", input_data={}).canonical_json()).startswith("cde5a2258a601bb1")
    assert DecisionSpec().fingerprint.startswith("a255e9711090b72c")


STRINGS = st.text(st.characters(codec="utf-8", exclude_characters="\x00"), min_size=1, max_size=12)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(STRINGS, children, max_size=3),
    max_leaves=5,
)
JSON_OBJECTS = st.dictionaries(STRINGS, JSON_VALUES, max_size=3)


@pytest.mark.parametrize(
    "loader", [JSONTaskLoader(), JSONLTaskLoader(), CSVTaskLoader("question")], ids=["json", "jsonl", "csv"]
)
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    name=STRINGS,
    input_data=JSON_OBJECTS,
    metadata=JSON_OBJECTS,
    tags=st.lists(STRINGS, max_size=2),
    has_timeout=st.booleans(),
)
def test_save_then_load_any_task_round_trips(loader, tmp_path_factory, name, input_data, metadata, tags, has_timeout):
    timeout_fields = {"timeout_seconds": 5} if has_timeout else {}
    original = Task(name=name, input_data=input_data, metadata=metadata, tags=tags, **timeout_fields)
    path = tmp_path_factory.getbasetemp() / "round-trip"

    loader.save([original], path)
    [loaded] = loader.load(path)

    assert loaded.canonical_json() == original.canonical_json()
    assert loaded.own_timeout == original.own_timeout


@pytest.mark.filterwarnings("ignore:.*input is empty")
@settings(max_examples=300, derandomize=True, deadline=None)
@given(body=st.text(',;\t"\r\n{}[]1a ', max_size=30))
def test_csv_arbitrary_body_loads_or_reports_line(tmp_path_factory, body):
    path = tmp_path_factory.getbasetemp() / "fuzzed"
    path.write_bytes(f"input,tags\n{body}".encode())
    try:
        tasks = CSVTaskLoader().load(path)
    except InputError as error:
        assert "line" in str(error)
    else:
        assert all(task.input_data is not None for task in tasks)

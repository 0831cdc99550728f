"""Which column of an eval set is the expected output."""

import pytest

from support.factories import run_trials
from tracelens import ContainsGrader, InputError, load_eval_set


def load_tasks(tmp_path, text, **options):
    path = tmp_path / "tasks.csv"
    path.write_text(text, "utf-8")
    return load_eval_set(path, **options).tasks


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Expected Output", "billing"),
        ("EXPECTEDOUTPUT,answer", "billing,sales"),
        ("referenceAnswer", "billing"),
        ("reference_response", "billing"),
        ("gold", "billing"),
        ("answer,ground_truth,contexts", "sales,billing,text"),
        ("answer,__expected", "sales,billing"),
        ("output,actual_output,response,reference", "sales,sales,sales,billing"),
        ("target,expected", "French,billing"),
        ("target,ideal", "billing,billing"),
        ("target,reference_id,preference,idea,answer_a", "billing,7,x,y,z"),
        ("target,metadata", 'billing,"{""area"": ""money""}"'),
    ],
)
def test_expected_output_single_candidate_is_graded(tmp_path, header, cells):
    tasks = load_tasks(tmp_path, f"input,{header}\nq,{cells}\n")
    assert run_trials(lambda _: "billing", tasks).pass_rate == 1


@pytest.mark.parametrize(
    ("header", "cells", "expected_pattern"),
    [
        ("target,ideal", "a,b", "each of the columns target, ideal"),
        ("answer,reference", "a,b", "each of the columns answer, reference"),
        ("expected,ground_truth", "a,b", "each of the columns expected, ground_truth"),
        ("answer,contexts", "a,b", "usually a model's output"),
        ("answer,ground_truht", "a,b", "Did you mean 'ground_truth'"),
        ("refrence", "a", "Did you mean 'reference'"),
        ("expectedOuptut", "a", "Did you mean 'expected_output'"),
        ("output,actual_output,response,prediction", "a,a,a,a", "has no expected output"),
    ],
)
def test_expected_output_ambiguous_or_misspelled_raises_only_if_grader_reads_it(
    tmp_path, header, cells, expected_pattern
):
    tasks = load_tasks(tmp_path, f"input,{header}\nq,{cells}\n")
    with pytest.raises(InputError, match=expected_pattern):
        run_trials(lambda _: pytest.fail("the agent was called"), tasks)
    assert run_trials(lambda _: "a", tasks, [ContainsGrader("g", required="a")]).pass_rate == 1


def test_expected_output_empty_cell_does_not_fall_back_to_model_output(tmp_path):
    text = "input,answer,ground_truth\nq1,sales,billing\nq2,sales,\n"
    with pytest.raises(InputError, match="line 3: the column 'ground_truth' is empty"):
        load_tasks(tmp_path, text)
    tasks = load_tasks(tmp_path, text, expected_field="ground_truth")
    assert [task.expected_output for task in tasks] == ["billing", None]


@pytest.mark.parametrize(("column", "metadata_fields"), [("label", None), ("label", ["target"]), ("category", None)])
def test_expected_field_names_any_column(tmp_path, column, metadata_fields):
    text = f"input,target,ideal,{column}\nq,a,b,billing\n"
    tasks = load_tasks(tmp_path, text, expected_field=column, metadata_fields=metadata_fields)
    assert run_trials(lambda _: "billing", tasks).pass_rate == 1


def test_expected_output_missing_jsonl_key_does_not_fall_back_to_model_output(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text('{"input": "q1", "answer": "a"}\n{"input": "q2", "expected": "b"}\n')
    assert [task.expected_output for task in load_eval_set(path).tasks] == ["a", "b"]

    path.write_text('{"input": "q1", "answer": "a"}\n{"input": "q2", "answer": "a", "expected": "b"}\n')
    with pytest.raises(InputError, match="line 1: the column 'expected' is empty"):
        load_eval_set(path)


def test_expected_field_unknown_column_raises(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'label'"):
        load_tasks(tmp_path, "input,label\nq,billing\n", expected_field="lable")


def test_task_hash_with_reference_column_equals_released_hash(tmp_path):
    tasks = load_tasks(tmp_path, "task_id,input,target\na,q,billing\n")
    task_hashes = run_trials(lambda _: "billing", tasks).provenance.measurement.task_hashes
    assert task_hashes == {"a": "18c7f3c21b19b0858046a4ef7ff5f93340b746973aafcb290594ed6372a2de89"}

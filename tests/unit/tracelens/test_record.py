import pytest
from pydantic import ConfigDict

from tracelens.core.record import copy_record
from tracelens.core.task import Task


class TaskWithPrivateAttribute(Task):
    _call_count: int = 1


class TaskWithExtraFields(Task):
    model_config = ConfigDict(extra="allow")


@pytest.mark.parametrize(
    ("task_class", "extra_fields"), [(Task, {}), (TaskWithPrivateAttribute, {}), (TaskWithExtraFields, {"owner": "a"})]
)
def test_copy_record_equals_model_copy_and_is_independent(task_class, extra_fields):
    task = task_class(name="original", input_data={}, **extra_fields)

    copied_task = copy_record(task, metadata={"key": 1})

    assert type(copied_task) is task_class
    assert copied_task.__getstate__() == task.model_copy(update={"metadata": {"key": 1}}).__getstate__()
    copied_task.category = "changed"
    assert task.category is None
    assert task.model_fields_set == {"name", "input_data", *extra_fields}

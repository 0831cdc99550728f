"""The text of the baselines file, the hashes that it stores, and conflict markers in users' files."""

import json
import random

import pytest

from tracelens import BaselineManager, Task
from tracelens.baselines.history import build_history
from tracelens.baselines.records import MAX_ARCHIVED_VERSIONS
from tracelens.core.record import compute_sha256
from tracelens.core.task_hashes import TaskHasher, TaskLabels
from tracelens.loaders.eval_sets import load_eval_set
from tracelens.pipeline.settings import read_config
from tracelens.support.errors import InputError


def save_pass_rates(path, pass_rates):
    manager = BaselineManager(path)
    for task_id, pass_rate in pass_rates.items():
        manager.update_baseline(task_id, {"pass_rate": pass_rate})
    manager.save()


def test_save_random_edits_round_trip(tmp_path):
    rng = random.Random(0)
    path = tmp_path / "baselines.json"
    task_ids = ["a", 'quote"', "back\\slash", "line\nbreak", "é", "  },", *map(str, range(6))]
    expected = {}
    for _ in range(60):
        manager = BaselineManager(path)
        for task_id in rng.sample(task_ids, rng.choice([1, 2, len(task_ids)])):
            if task_id in expected and rng.random() < 0.6:
                manager.remove_baseline(task_id)
                del expected[task_id]
            else:
                expected[task_id] = manager.update_baseline(task_id, {"pass_rate": rng.random()}).to_dict()
        manager.save()
        assert {key: baseline.to_dict() for key, baseline in BaselineManager(path).baselines.items()} == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_save_retains_text_of_other_entries(tmp_path, newline):
    path = tmp_path / "baselines.json"
    text = json.dumps({task_id: {"task_id": task_id} for task_id in "abc"}, indent=2).replace("\n", newline)
    path.write_bytes(text.encode())
    save_pass_rates(path, {"c": 0.5})
    assert path.read_bytes().decode().startswith(text[: text.index('"c"')])


def test_save_many_times_bounds_file_and_history(tmp_path):
    manager = BaselineManager(tmp_path / "baselines.json")
    manager.update_baseline("stable", {"pass_rate": 1})
    for index in range(50):
        manager.update_baseline("flaky", {"pass_rate": index / 100})
    assert len(manager.baselines["flaky"].previous_versions) == MAX_ARCHIVED_VERSIONS
    pass_rates = [point.pass_rate for point in build_history(manager.baselines.values())]
    assert pass_rates == pytest.approx([(1 + index / 100) / 2 for index in range(49 - MAX_ARCHIVED_VERSIONS, 50)])


def test_task_hasher_equals_hash_of_relabeled_task():
    rng = random.Random(0)
    texts = [None, "a", 'é"\\', '", "description": ']

    def draw_labels():
        return TaskLabels(rng.choice(texts), rng.choice(texts), tuple(rng.sample(texts[1:], rng.randrange(3))))

    for _ in range(200):
        labels = draw_labels()
        # Data that has the same keys and values as the task itself.
        data = Task(task_id="t", name="n", input_data={}, **labels._asdict()).to_dict()
        fields = {"task_id": "t", "name": "n", "input_data": data, "metadata": data}
        other_labels = draw_labels()
        expected = compute_sha256(Task(**fields, **other_labels._asdict()).canonical_json())
        assert TaskHasher(Task(**fields, **labels._asdict())).compute_hash(other_labels) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "first_line", "side", "read_file"),
    [
        ("tasks.json", "[", '{"input": "a"},', load_eval_set),
        ("tasks.jsonl", '{"input": "a"}', '{"input": "b"}', load_eval_set),
        ("tasks.csv", "input,expected", "a,b", load_eval_set),
        ("tasks.yaml", "- input: a", "- input: b", load_eval_set),
        ("tracelens.yaml", "run:", "  num_runs: 2", read_config),
        ("baselines.json", "{", '"a": {"task_id": "a"}', BaselineManager),
    ],
)
def test_reader_names_conflict_marker_and_its_line(tmp_path, name, first_line, side, read_file, newline):
    path = tmp_path / name
    path.write_bytes(newline.join([first_line, "<<<<<<< HEAD", side, "=======", side, ">>>>>>> topic", ""]).encode())
    with pytest.raises(InputError, match=f"{name}, line 2: this is a merge conflict marker"):
        read_file(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks.csv", 'input\n"Fix:\n<<<<<<< HEAD\na\n=======\nb\n>>>>>>> topic"\n'),
        ("tasks.yaml", "- input: |\n    Fix:\n    <<<<<<< HEAD\n    a\n    =======\n    b\n    >>>>>>> topic\n"),
    ],
)
def test_reader_accepts_conflict_markers_in_a_value(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "\n<<<<<<< HEAD\n" in load_eval_set(tmp_path / name).tasks[0].plain_input

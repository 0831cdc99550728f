"""What an import preserves, and which stored case an imported or recorded one replaces."""

import json

from support.console import ConsoleClient
from support.eval_set_files import encode_rows
from tracelens import load_eval_set

ROWS = [
    {"task_id": "refund", "input": "Refund A100", "assertions": [{"type": "contains", "required": ["A100"]}]},
    {
        "task_id": "follow-up",
        "turns": ["Where?", {"input": "A200", "assertions": [{"type": "length", "min_chars": 1}]}],
    },
    {"task_id": "upset", "user": {"instructions": "You want <b>a voucher</b>.", "max_turns": 8}},
]


def import_file(gateway, file_name, content, *arguments, expected_exit_code=0):
    path = gateway.directory / file_name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return gateway.run_tlane("dataset", "import", "cases", path, *arguments, expected_exit_code=expected_exit_code)


def get_dataset_path(gateway):
    [dataset] = gateway.request("GET", "/v1/datasets").json["datasets"]
    return f"/v1/datasets/{dataset['dataset_id']}"


def list_items(gateway):
    return gateway.request("GET", f"{get_dataset_path(gateway)}/items").json["items"]


def test_conversations_and_assertions_survive_every_interface(gateway):
    import_file(gateway, "tasks.yaml", encode_rows(ROWS, "yaml"), "--freeze")
    tasks = load_eval_set(gateway.directory / "tasks.yaml").tasks
    dataset_path = get_dataset_path(gateway)
    console_path = dataset_path.removeprefix("/v1")
    console = ConsoleClient(gateway, gateway.create_key())

    (gateway.directory / "api.jsonl").write_bytes(gateway.request("GET", f"{dataset_path}/export?format=tasks").body)
    (gateway.directory / "console.json").write_bytes(console.get(f"{console_path}/export").body)
    for file_name in ("cli.yaml", "cli.csv"):
        gateway.run_tlane("dataset", "export", "cases", "--snapshot", 1, "--output", gateway.directory / file_name)
    for file_name in ("api.jsonl", "console.json", "cli.yaml", "cli.csv"):
        exported_tasks = load_eval_set(gateway.directory / file_name).tasks
        assert [task.canonical_json() for task in exported_tasks] == [task.canonical_json() for task in tasks]

    page = console.get_text(console_path)
    assert all(text in page for text in ("Assertions", "Turn 2 of 2", "You want &lt;b&gt;a voucher"))
    assert "2 turns: A200" in gateway.run_tlane("dataset", "show", "cases").stdout

    upload = gateway.request("POST", f"{dataset_path}/import?filename=tasks.xlsx", encode_rows(ROWS, "xlsx")).json
    assert (upload["added"], upload["deduped"]) == (0, 3)

    lines = gateway.request("GET", f"{dataset_path}/export").body
    (gateway.directory / "lines.jsonl").write_bytes(lines)
    checks = [(task.assertions, task.turns, task.user) for task in tasks]
    exported_tasks = load_eval_set(gateway.directory / "lines.jsonl").tasks
    assert [(task.assertions, task.turns, task.user) for task in exported_tasks] == checks
    assert gateway.request("POST", f"{dataset_path}/import", lines).json["added"] == 3
    items = [[item.get(key) for key in ("assertions", "turns", "user")] for item in list_items(gateway)]
    assert items[3:] == items[:3]


def test_invalid_case_is_rejected_with_its_cause(gateway):
    content = "- input: a\n- input: b\n  assertions: [{type: contans}]"
    error = import_file(gateway, "tasks.yaml", content, expected_exit_code=2).stderr
    assert "line 2" in error
    assert "Did you mean 'contains'" in error
    assert (
        "NUL" in import_file(gateway, "t.jsonl", '{"task_id": "a\\u0000", "input": "a"}', expected_exit_code=2).stderr
    )

    import_file(gateway, "tasks.csv", "task_id,input\na,b")
    dataset_path = get_dataset_path(gateway)
    file_assertions = [{"type": "judge", "rubric_file": "rubric.md"}]
    lines = [{"input": "a", "assertions": file_assertions}, {"input": "a", "metadata": {"weight": float("nan")}}]
    response = gateway.request("POST", f"{dataset_path}/import", "\n".join(map(json.dumps, lines))).json
    file_rejection, nan_rejection = response["rejected"]
    assert "rubric_file" in file_rejection["reason"]
    assert "NaN" in nan_rejection["reason"]
    assert gateway.request("PATCH", f"{dataset_path}/items/a", {"assertions": file_assertions}).status == 400
    gateway.request("PATCH", f"{dataset_path}/items/a", {"assertions": ROWS[0]["assertions"]})
    assert [item["assertions"] for item in list_items(gateway)] == [ROWS[0]["assertions"]]


def test_same_input_with_other_variable_is_another_case(gateway):
    def import_rows(*rows):
        return import_file(gateway, "tasks.csv", "\n".join(["input,expected,language,notes", *rows])).stdout

    import_rows("hello,bonjour,fr")
    assert "Added 1 case, updated 0" in import_rows("hello,hallo,de")
    assert "left 2 unchanged" in import_rows("hello,hallo,de", "hello,bonjour,fr")
    assert "Added 0 cases, updated 1" in import_rows("hello,guten Tag,de,formal")
    assert [item["expected_output"] for item in list_items(gateway)] == ["bonjour", "guten Tag"]

    export_path = gateway.directory / "export.jsonl"
    gateway.run_tlane("dataset", "export", "cases", "--output", export_path)
    edited_export = export_path.read_text().replace('"fr"', '"fr-CA"')
    assert "Added 0 cases, updated 1" in import_file(gateway, "export.jsonl", edited_export).stdout


def test_span_with_input_of_imported_case_conflicts_and_named_one_retains_its_trace(gateway):
    import_file(gateway, "tasks.csv", 'input,expected\n"Größe ""7""?",42')
    trace_id = gateway.send_chat(messages=[{"role": "user", "content": 'Größe "7"?'}]).trace_id
    command = ("dataset", "add", "cases", "--trace", trace_id, "--expected")
    assert "expects '42'" in gateway.run_tlane(*command, "43", expected_exit_code=1).stderr
    assert "already has the case" in gateway.run_tlane(*command, "42").stdout

    gateway.run_tlane(*command, "43", "--case-name", "other")
    item_id = list_items(gateway)[1]["item_id"]
    gateway.request("PATCH", f"{get_dataset_path(gateway)}/items/{item_id}", {"metadata": {"plan": "gold"}})
    assert [item["metadata"].get("trace_id") for item in list_items(gateway)] == [None, trace_id]

"""Datasets: cases from files and from traces, and snapshots."""

import json

import pytest

from support.gateway import HELLO_MESSAGES
from support.mock_provider import ANTHROPIC_MESSAGE, build_completion
from support.otlp import build_span, format_trace_id, ingest_spans
from support.prompts import TOOL_CALL, TOOL_CONVERSATION, TOOL_SCHEMA, PromptClient, create_dataset, create_prompt
from tracelens.loaders.eval_sets import load_eval_set


def import_csv(gateway, text, *arguments):
    """Import `text` as tasks.csv into the dataset "cases", and return the command's stdout."""
    path = gateway.directory / "tasks.csv"
    path.write_text(text, "utf-8")
    return gateway.run_tlane("dataset", "import", "cases", path, *arguments).stdout


def export_tasks(gateway, *arguments, file_name="export.json"):
    path = gateway.directory / file_name
    gateway.run_tlane("dataset", "export", "cases", "--output", path, *arguments)
    return load_eval_set(path).tasks


def add_trace(gateway, trace_id, *arguments, expected_exit_code=0):
    command = ("dataset", "add", "cases", "--trace", trace_id, *arguments)
    return gateway.run_tlane(*command, expected_exit_code=expected_exit_code)


@pytest.fixture
def dataset_path(gateway):
    """The route of an empty dataset named "cases"."""
    dataset_id = gateway.request("POST", "/v1/datasets", {"name": "cases"}).json["dataset_id"]
    return f"/v1/datasets/{dataset_id}"


def test_export_in_all_formats_equals_the_imported_eval_set(gateway):
    csv_text = 'Tickets\n\nInput;Expected;Tags\nGröße?;1,5;a\n"two\nlines";x;b\n'
    assert "Added 2 cases" in import_csv(gateway, csv_text)
    assert "left 2 unchanged" in import_csv(gateway, csv_text)
    expected_tasks = [task.canonical_json() for task in load_eval_set(gateway.directory / "tasks.csv").tasks]
    for file_name in ("export.json", "export.jsonl", "export.csv"):
        assert [task.canonical_json() for task in export_tasks(gateway, file_name=file_name)] == expected_tasks


def test_snapshot_after_later_edits_is_unchanged(gateway):
    def import_and_freeze(rows):
        return import_csv(gateway, "task_id,input,expected\n" + rows, "--freeze")

    def export_expected_outputs(snapshot_number):
        return {task.task_id: task.expected_output for task in export_tasks(gateway, "--snapshot", snapshot_number)}

    assert "Froze snapshot 1" in import_and_freeze("a,one,1\nb,two,2\n")
    assert "Added 1 case, updated 1" in import_and_freeze("a,one,uno\nc,three,3\n")
    gateway.run_tlane("dataset", "remove", "cases", "b")
    assert "2, changed since" in gateway.run_tlane("dataset", "list").stdout
    assert "Froze snapshot 3" in import_and_freeze("a,one,uno\n")
    assert "Nothing has changed since snapshot 3" in import_and_freeze("a,one,uno\n")

    assert export_expected_outputs(1) == {"a": 1, "b": 2}
    assert export_expected_outputs(2) == {"a": "uno", "b": 2, "c": 3}
    assert export_expected_outputs(3) == {"a": "uno", "c": 3}
    assert "three" in gateway.run_tlane("dataset", "show", "cases").stdout


def test_snapshot_of_empty_dataset_is_rejected(gateway, dataset_path):
    assert gateway.request("POST", f"{dataset_path}/snapshots").json["error"] == "dataset_empty"


def test_item_routes_import_page_update_and_export_cases(gateway, dataset_path):
    valid_cases = [{"input": HELLO_MESSAGES, "expected_output": "Hi"}, {"input": "Bye", "name": "leaving"}]
    records = [*valid_cases, valid_cases[0], {"input": []}, {"inptu": "x"}]
    lines = [*map(json.dumps, records), "", "42"]
    summary = gateway.request("POST", f"{dataset_path}/import?format=jsonl", "\r\n".join(lines)).json
    assert (summary["added"], summary["deduped"]) == (2, 1)
    assert [rejection["line"] for rejection in summary["rejected"]] == [4, 5, 7]

    first_page = gateway.request("GET", f"{dataset_path}/items?limit=1").json
    second_page = gateway.request("GET", f"{dataset_path}/items?limit=1&cursor={first_page['next_cursor']}").json
    [item] = second_page["items"]
    assert item["name"] == "leaving"
    assert (second_page["next_cursor"], second_page["total"]) == (None, 2)

    gateway.request("PATCH", f"{dataset_path}/items/{item['item_id']}", {"expected_output": "Ciao"})
    exported_lines = gateway.request("GET", f"{dataset_path}/export").body.splitlines()
    assert [json.loads(line)["expected_output"] for line in exported_lines] == ["Hi", "Ciao"]


def test_dataset_for_other_tenant_or_after_deletion_returns_404(gateway, dataset_path):
    gateway.request("POST", f"{dataset_path}/import", json.dumps({"input": "Hi"}))
    assert gateway.request("GET", dataset_path, key=gateway.create_key(tenant="other")).status == 404
    assert gateway.request("DELETE", dataset_path).status == 204
    assert gateway.request("GET", dataset_path).status == 404


def test_dataset_command_with_ambiguous_name_exits_2(gateway, dataset_path):
    gateway.request("POST", "/v1/datasets", {"name": "cases"})
    assert "2 datasets are named" in gateway.run_tlane("dataset", "freeze", "cases", expected_exit_code=2).stderr


def record_openai_tool_conversation(gateway):
    messages = [{"role": "system", "content": "The old prompt."}, *TOOL_CONVERSATION["messages"]]
    return gateway.send_chat(messages=messages, tools=TOOL_CONVERSATION["tools"]).trace_id


def record_anthropic_tool_conversation(gateway):
    gateway.provider.respond = lambda request: (200, ANTHROPIC_MESSAGE)
    messages = [
        {"role": "user", "content": "Where is 7?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "find", "input": {"order": 7}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "shipped"}]},
    ]
    tools = [{"name": "find", "input_schema": TOOL_SCHEMA}]
    body = {"model": "claude", "system": "Old.", "messages": messages, "tools": tools}
    return gateway.request("POST", "/v1/messages", body).trace_id


def record_openinference_tool_conversation(gateway):
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": "Where is 7?",
        "llm.input_messages.1.message.role": "assistant",
        "llm.input_messages.1.message.tool_calls.0.tool_call.id": "c1",
        "llm.input_messages.1.message.tool_calls.0.tool_call.function.name": "find",
        "llm.input_messages.1.message.tool_calls.0.tool_call.function.arguments": '{"order": 7}',
        "llm.input_messages.2.message.tool_call_id": "c1",
        "llm.input_messages.2.message.content": "shipped",
        "llm.tools.0.tool.json_schema": json.dumps(TOOL_CONVERSATION["tools"][0]),
    }
    ingest_spans(gateway, build_span(9, attributes=attributes), build_span(9, 2, age_seconds=-1))
    return format_trace_id(9)


def test_conversation_in_any_protocol_becomes_one_replayable_case(gateway, provider):
    trace_ids = [
        record_openai_tool_conversation(gateway),
        record_anthropic_tool_conversation(gateway),
        record_openinference_tool_conversation(gateway),
    ]
    for trace_id in trace_ids:
        span_id = gateway.get_spans(trace_id)[0]["span_id"]
        add_trace(gateway, trace_id, "--span", span_id, "--expected", "find", "--freeze")
    [task] = export_tasks(gateway)
    assert task.input_data == TOOL_CONVERSATION
    assert task.expected_output == "find"

    prompt = create_prompt(gateway, "The new prompt.")
    choice = {"message": {"role": "assistant", "tool_calls": [TOOL_CALL]}, "finish_reason": "tool_calls"}
    provider.respond = lambda request: (200, build_completion(choices=[choice]))
    assertions = [{"kind": "contains", "value": '"order": 7'}]
    prompt.run_eval_command("--dataset", "cases", "--threshold", "1", assertions=assertions)
    body = provider.requests[-1].body
    assert body["messages"] == [{"role": "system", "content": "The new prompt."}, *TOOL_CONVERSATION["messages"]]
    assert body["tools"] == TOOL_CONVERSATION["tools"]


def test_traces_that_differ_only_in_variables_become_separate_cases(gateway, provider):
    def record_call(plan, prompt_label="support@1"):
        system_message = {"role": "system", "content": f"The plan is {plan}. Be {{{{kind}}}} on {plan}."}
        headers = {"x-tracelane-prompt": prompt_label}
        return gateway.send_chat(messages=[system_message, *HELLO_MESSAGES], headers=headers).trace_id

    def respond_with_plan(request):
        first_sentence = request.body["messages"][0]["content"].partition(".")[0]
        return 200, build_completion(first_sentence.removeprefix("The plan is "))

    prompt = PromptClient(gateway)
    prompt.create_version("The plan is {{plan}}. Be {{kind}} on {{ plan }}.", template_variables=["plan"])
    gold_trace_id = record_call("gold")
    add_trace(gateway, gold_trace_id, "--expected", "gold")
    add_trace(gateway, record_call("free", "other@1"), "--expected", "free", "--variable", "plan=free")
    conflict = add_trace(gateway, record_call("gold"), "--expected", "silver", expected_exit_code=1)
    assert "expects 'gold'" in conflict.stderr
    add_trace(gateway, gold_trace_id, "--freeze")
    assert [task.expected_output for task in export_tasks(gateway)] == ["gold", "free"]

    provider.respond = respond_with_plan
    prompt.run_eval_command("--dataset", "cases", "--threshold", "1", assertions=[{"kind": "exact_match"}])


def test_imported_lines_that_differ_only_in_metadata_become_separate_cases(gateway, tmp_path):
    dataset_path = f"/v1/datasets/{create_dataset(gateway, 'one')}"
    lines = [json.dumps({"input": "Hi", "metadata": {"plan": plan}, "expected_output": plan}) for plan in "aab"]
    assert gateway.request("POST", f"{dataset_path}/import", "\n".join(lines)).json["added"] == 2
    export_path = tmp_path / "export.jsonl"
    export_path.write_bytes(gateway.request("GET", f"{dataset_path}/export").body)
    assert [task.expected_output for task in load_eval_set(export_path).tasks] == [None, "a", "b"]


def test_patch_of_csv_case_preserves_or_clears_its_expected_output(gateway):
    import_csv(gateway, "task_id,input,Expected\na,1e999,NaN\nb,two,2\n")
    [dataset] = gateway.request("GET", "/v1/datasets").json["datasets"]
    items_path = f"/v1/datasets/{dataset['dataset_id']}/items"
    gateway.request("PATCH", f"{items_path}/a", {"metadata": {"plan": "gold"}})
    gateway.request("PATCH", f"{items_path}/b", {"expected_output": None})
    exported_cases = [(task.plain_input, task.expected_output) for task in export_tasks(gateway)]
    assert exported_cases == [("1e999", "NaN"), ("two", None)]


@pytest.mark.parametrize("trace_content", [True, False])
def test_case_from_trace_without_replayable_content_is_rejected(stopped_gateway, trace_content):
    gateway = stopped_gateway.start(trace_content=trace_content)
    content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    trace_id = gateway.send_chat(messages=[{"role": "user", "content": content}]).trace_id
    response = gateway.request("POST", f"/v1/datasets/{create_dataset(gateway, 'one')}/items", {"trace_id": trace_id})
    assert (response.status, response.json["error"]) == (422, "content_not_captured")


def test_import_of_over_ten_thousand_cases_preserves_their_order(gateway):
    rows = "".join(f"{index} {'pad ' * 60}\n" for index in range(10_001))
    assert "10,001 cases, id" in import_csv(gateway, "input\n" + rows, "--freeze")
    assert [task.plain_input.split()[0] for task in export_tasks(gateway)] == list(map(str, range(10_001)))


def test_import_with_expected_field_uses_that_column(gateway):
    import_csv(gateway, "input,team\nWhere is my invoice?,billing\n", "--expected-field", "team")
    assert [task.expected_output for task in export_tasks(gateway)] == ["billing"]

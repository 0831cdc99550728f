"""Erasure of the dataset cases and eval results that were made from a trace, with real eval workers."""

from support.console import ConsoleClient
from support.prompts import build_dataset_source, create_dataset, create_prompt

SECRET = "mysecret"


def test_erasure_with_cases_removes_their_text_from_snapshots_results_and_eval_traces(gateway):
    prompt = create_prompt(gateway)
    trace_id = gateway.send_chat(messages=[{"role": "user", "content": f"{SECRET} yes"}]).trace_id
    dataset_id = create_dataset(gateway, "yes")
    dataset_path = f"/v1/datasets/{dataset_id}"
    gateway.run_tlane("dataset", "add", "cases", "--trace", trace_id, "--freeze")
    dataset_run = prompt.run_eval(cases=build_dataset_source(dataset_id))
    traffic_run = prompt.run_eval(cases={"source": "traces"})

    output = gateway.run_tlane("traces", "delete", "--trace", trace_id, "--dry-run").stdout
    assert "also in 1 dataset case, 2 eval results and 3 eval traces" in output
    assert f"cases    {SECRET}-yes" in output
    gateway.run_tlane("traces", "delete", "--trace", trace_id.upper(), "--cases", "--yes")
    assert SECRET.encode() not in gateway.read_stored_text()

    snapshots = gateway.request("GET", f"{dataset_path}/snapshots").json["snapshots"]
    assert [snapshot["erased_item_count"] for snapshot in snapshots] == [1, 0]
    assert "no longer matches its hash" in prompt.start_eval(cases=build_dataset_source(dataset_id)).json["message"]
    assert gateway.request("GET", f"{dataset_path}/export?snapshot=2").status == 400
    assert gateway.request("GET", f"{dataset_path}/export?snapshot=1").status == 200
    assert gateway.request("POST", f"{dataset_path}/snapshots").json["item_count"] == 1
    console = ConsoleClient(gateway)
    assert "2 cases, 1 erased" in console.get_text(f"/datasets/{dataset_id}")
    for run in (dataset_run, traffic_run):
        assert prompt.get_eval(run["eval_run_id"])["pass_count"] == run["pass_count"]
        assert "(erased)" in console.get_text(f"/evals/{run['eval_run_id']}?cases=all")
        gateway.run_tlane("eval", "show", run["eval_run_id"])

    trace_id = gateway.send_chat().trace_id
    prompt.start_eval("stall")
    response = gateway.request("POST", "/v1/traces/delete", {"trace": trace_id, "delete_cases": True})
    assert response.json["error"] == "already_running"
    assert len(gateway.get_spans(trace_id)) == 1

"""The conditions under which an environment serves a prompt version."""

import hashlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from support.ledger import read_ledger, read_payloads
from support.prompts import PromptClient, build_dataset_source, create_dataset, create_prompt, extend_dataset
from support.shared_gateway import TEXT_MESSAGE


def test_promotion_requires_a_passing_run_of_the_same_version(gateway):
    prompt = create_prompt(gateway, "One.")
    other_tenant_key = gateway.create_key(tenant="other", scope=["admin", "read"])
    other_tenant_prompt = create_prompt(gateway, "Two.", key=other_tenant_key)
    other_version_run = prompt.run_eval("yes")
    prompt.create_version("Two.")
    invalid_runs = [
        other_version_run,
        other_tenant_prompt.run_eval("yes"),
        prompt.run_eval("no"),
        prompt.run_eval("fail 500"),
        {"eval_run_id": str(uuid.uuid4())},
    ]
    for run in invalid_runs:
        response = prompt.promote(run)
        assert (response.status, response.json["decision"]) == (409, "blocked_by_eval")
    for blank_reason in (None, "  "):
        assert prompt.promote(override_reason=blank_reason).json["decision"] == "blocked_by_policy"
    assert prompt.promote(to_version_id=other_tenant_prompt.version_id, override_reason="urgent").status == 404
    assert prompt.get_served_version() is None

    passing_run = prompt.run_eval("yes", "no", threshold=0.5)
    assert prompt.promote(passing_run).json["decision"] == "promoted"
    assert prompt.get_served_version() == 2

    *rejections, promotion = read_payloads(gateway, "eval.verdict")
    assert len(rejections) == 7
    evals_by_id = {payload["eval_run_id"]: payload for payload in read_payloads(gateway, "eval.completed")}
    recorded_eval = evals_by_id[promotion["eval_run_id"]]
    assert recorded_eval["prompt_sha256"] == promotion["prompt_sha256"] == hashlib.sha256(b"Two.").hexdigest()
    assert (recorded_eval["verdict"], recorded_eval["threshold"], recorded_eval["score"]) == ("PASS", 0.5, 0.5)
    ledger_text = str(read_ledger(gateway))
    for content in ("Two.", "'yes'", "scripted failure"):
        assert content not in ledger_text


def test_promotion_with_run_below_the_policy_is_blocked(gateway):
    def assert_blocked(run, expected_reason):
        assert run["status"] == "passed"
        rejection = prompt.promote(run).json
        assert rejection["decision"] == "blocked_by_policy"
        assert expected_reason in rejection["notes"]

    prompt = create_prompt(gateway)
    dataset_id = create_dataset(gateway, "yes", "yes please")
    dataset_source = build_dataset_source(dataset_id)
    prompt.run_eval_command("--threshold", "1")
    gateway.run_tlane("prompt", "policy", "support", "--min-threshold", "0.8", "--dataset", "cases")
    policy_table = gateway.run_tlane("prompt", "policy", "support", "--suite-file", prompt.suite_path).stdout
    assert policy_table.splitlines()[1].split()[:4] == ["production", "0.8", "10%", "cases"]
    old_snapshot_run = prompt.run_eval(cases=dataset_source)
    extend_dataset(gateway, dataset_id, "yes indeed")
    inline_cases_run = prompt.run_eval("yes")

    assert_blocked(prompt.run_eval(cases=dataset_source, threshold=0), "threshold of at least 0.8, but the run had 0")
    assert_blocked(prompt.run_eval("yes", "fail 500", max_error_rate=1), "errors, but the run had 50%")
    other_assertions = [{"kind": "regex", "value": "."}]
    assert_blocked(prompt.run_eval(cases=dataset_source, assertions=other_assertions), "other assertions")
    assert_blocked(inline_cases_run, "other cases")
    assert_blocked(old_snapshot_run, "an older one")

    assert prompt.promote(inline_cases_run, to_env="canary").status == 200
    assert prompt.promote(prompt.run_eval(cases=dataset_source)).status == 200
    assert gateway.request("DELETE", f"/v1/datasets/{dataset_id}").status == 409


def test_promotion_with_run_on_another_model_is_blocked(gateway):
    prompt = create_prompt(gateway)
    gateway.provider.respond = lambda request: (200, TEXT_MESSAGE | {"content": [{"type": "text", "text": "yes"}]})
    accepted_run = prompt.start_eval("yes", model="claude").json
    assert "cannot promote the version" in accepted_run["warnings"][0]
    run = prompt.wait_for_eval(accepted_run["eval_run_id"])
    assert "pinned model is fast, but the run used claude" in prompt.promote(run).json["notes"]


def test_comparison_of_the_served_version_with_itself_is_skipped_with_a_warning(gateway):
    prompt = create_prompt(gateway)
    prompt.promote(override_reason="the first release")
    accepted_run = prompt.start_eval("yes", against="production").json
    assert accepted_run["provider_calls"] == 1
    assert "already serves this version" in accepted_run["warnings"][0]


def test_promotion_with_run_against_a_replaced_version_is_blocked(gateway):
    prompt = create_prompt(gateway, "One.")
    prompt.promote(override_reason="the first release")
    second_version_id = prompt.create_version("Two.")
    run_against_first_version = prompt.run_eval("yes", against="production")
    prompt.create_version("Three.")
    assert prompt.promote(prompt.run_eval("yes", against="production")).status == 200
    rejection = prompt.promote(run_against_first_version, to_version_id=second_version_id).json
    assert "no longer serves" in rejection["notes"]

    prompt.request("POST", "/rollback", {"to_version_id": "1"})
    prompt.promote(to_version_id=second_version_id, override_reason="urgent")
    previous_versions = prompt.request("GET", "/environments").json[0]["served_before"]
    assert [tuple(version.values()) for version in previous_versions] == [(1, False), (3, True)]


def test_policy_after_prompt_deletion_or_rollback_still_applies(gateway):
    prompt = create_prompt(gateway, "One.")
    for env in ("staging", "production"):
        assert prompt.request("PUT", f"/policy?env={env}", {"min_threshold": 0.9}).status == 204
    assert [prompt.request("DELETE").status for _ in range(2)] == [204, 204]
    assert gateway.request("GET", "/v1/prompts").json == []
    prompt.create_version("Two.")
    assert prompt.get_served_version("staging") is None

    prompt.request("POST", "/rollback", {"env": "staging", "to_version_id": "1"})
    assert "Pass --version 2" in prompt.run_eval_command("--threshold", "1", expected_exit_code=2).stderr
    assert prompt.promote(prompt.run_eval("no", threshold=0)).status == 409
    assert prompt.request("POST", "/rollback", {"env": "production", "to_version_id": prompt.version_id}).status == 409
    assert prompt.get_served_version() is None


def test_concurrent_promotions_are_serialized(gateway):
    def create_version(index):
        return prompt.request("POST", "/versions", {"content": f"No. {index}"}).json["version_number"]

    def promote_version(version_number):
        prompt.promote(to_version_id=str(version_number), override_reason="race")

    prompt = PromptClient(gateway)
    with ThreadPoolExecutor(12) as pool:
        version_numbers = list(pool.map(create_version, range(12)))
        list(pool.map(promote_version, version_numbers))

    promotions = read_payloads(gateway, "eval.verdict")
    assert sorted(version_numbers) == list(range(1, 13))
    assert sorted(promotion["to_version_number"] for promotion in promotions) == list(range(1, 13))
    assert all(current["from_version_id"] == previous["to_version_id"] for previous, current in pairwise(promotions))
    assert prompt.get_served_version() == promotions[-1]["to_version_number"]

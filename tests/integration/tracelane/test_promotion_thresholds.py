"""The threshold and the comparison that a promotion requires."""

from support.console import ConsoleClient
from support.ledger import read_payloads
from support.prompts import create_prompt


def test_promotion_without_policy_and_with_threshold_0_is_blocked(gateway):
    prompt = create_prompt(gateway)
    report = prompt.run_eval_command("--threshold", "0", inputs=["no"]).stdout
    assert "To release it" not in report
    [run] = prompt.request("GET", "/evals").json

    command = ("prompt", "promote", "support", "--version", "1", "--eval-run", run["eval_run_id"])
    assert "requires a threshold above 0" in gateway.run_tlane(*command, expected_exit_code=1).stdout
    form = {"action": "promote", "to_version_id": "1", "eval_run_id": run["eval_run_id"]}
    assert b"requires a threshold above 0" in ConsoleClient(gateway).post("/prompts/support", **form).body
    assert prompt.get_served_version() is None


def test_promotion_below_the_threshold_of_the_served_version_requires_a_policy(gateway):
    prompt = create_prompt(gateway, "One.")
    assert prompt.promote(prompt.run_eval("yes", threshold=0.9)).status == 200
    prompt.create_version("A hotfix.")
    prompt.promote(override_reason="urgent")
    prompt.create_version("Three.")
    run = prompt.run_eval("yes", "no", threshold=0.5)
    assert "at least 0.9, but the run had 0.5" in prompt.promote(run).json["notes"]
    gateway.run_tlane("prompt", "policy", "support", "--max-error-rate", "0")
    assert prompt.promote(run).status == 409

    gateway.run_tlane("prompt", "policy", "support", "--min-threshold", "0.5")
    assert prompt.promote(run).status == 200
    gateway.run_tlane("prompt", "policy", "support", "--clear")
    prompt.request("POST", "/rollback", {"to_version_id": "1"})
    assert "with which version 1 was promoted" in prompt.promote(run).json["notes"]


def test_policy_with_require_against_blocks_a_run_without_a_comparison(gateway):
    prompt = create_prompt(gateway, "One.")
    assert "required" in gateway.run_tlane("prompt", "policy", "support", "--require-against").stdout
    assert read_payloads(gateway, "prompt.policy_set")[0]["policy"]["require_against"] is True
    assert "a comparison with the served version" in ConsoleClient(gateway).get_text("/prompts/support")
    first_release = prompt.promote(prompt.run_eval("yes"))
    assert first_release.status == 200

    prompt.create_version("Two.")
    self_comparison = prompt.run_eval("yes", against="staging")
    assert "--against production" in prompt.promote(self_comparison).json["notes"]
    assert prompt.promote(prompt.run_eval("yes", against="production")).status == 200
    assert "optional" in gateway.run_tlane("prompt", "policy", "support", "--no-require-against").stdout


def test_promotion_with_more_errors_than_the_default_limit_requires_a_policy(gateway):
    prompt = create_prompt(gateway)
    run = prompt.run_eval("yes", *["fail 500"] * 9, max_error_rate=0.9)
    assert run["status"] == "passed"
    assert "at most 10% errors, but the run had 90%" in prompt.promote(run).json["notes"]
    assert prompt.get_served_version() is None

    gateway.run_tlane("prompt", "policy", "support", "--max-error-rate", "0.9")
    assert prompt.promote(run).status == 200

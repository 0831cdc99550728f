"""The console in Chromium."""

import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from support.ledger import read_payloads, run_verify
from support.otlp import STATUS_ERROR, build_span, format_span_id, format_trace_id, ingest_spans
from support.prompts import TOOL_CONVERSATION, build_dataset_source, create_dataset, create_prompt

HTML_INJECTION = '"><img src=x onerror=alert(1)></textarea></pre><script>alert(2)</script>'
TIMEOUT_MS = 20_000


@pytest.fixture
def page(gateway, browser_page, browser_errors):
    """A page on which a request to any origin but the gateway's fails the test."""

    def record_external_request(request):
        if not request.url.startswith(gateway.url):
            browser_errors.append(request.url)

    browser_page.set_default_timeout(TIMEOUT_MS)
    expect.set_options(timeout=TIMEOUT_MS)
    browser_page.on("request", record_external_request)
    return browser_page


def submit_key(page, gateway):
    page.get_by_label("Gateway key").fill(gateway.key)
    page.keyboard.press("Enter")


def sign_in(page, gateway, path="/"):
    page.goto(gateway.url + path)
    submit_key(page, gateway)
    page.wait_for_url(gateway.url + path)


def click_control(page, name):
    """Click the first button or link with the accessible name `name`."""
    page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name, exact=True)).first.click()


def add_trace_to_dataset(page):
    click_control(page, "Traces")
    page.get_by_label("Prompt").fill("support@1")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    click_control(page, "chat gpt-4o-mini")
    expected_messages = ["always:", "Where is 7?", "calls find", "shipped", "I cannot help."]
    expect(page.locator(".message")).to_contain_text(expected_messages)
    page.get_by_label("Expected output").fill("It has shipped.")
    page.get_by_label("Dataset", exact=True).fill("complaints")
    click_control(page, "Add to dataset")
    expect(page.get_by_label("Cases")).to_contain_text("It has shipped.")


def run_failing_eval(page):
    click_control(page, "Run an eval")
    page.get_by_label("Assertions").fill('[{"kind": "exact_mach"}]')
    click_control(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("exact_mach")
    expect(page.get_by_label("Assertions")).to_have_value('[{"kind": "exact_mach"}]')
    page.get_by_label("Assertions").fill('[{"kind": "exact_match"}]')
    click_control(page, "Run")
    expect(page.locator("main")).to_contain_text("expected 'It has shipped.', got 'I cannot help.'")
    expect(page.locator(".badge").first).to_have_text("FAIL")
    click_control(page, "support@1")
    click_control(page, "Promote version 1")
    expect(page.get_by_role("alert")).to_have_text("Blocked. The run failed.")


def create_and_evaluate_second_version(page):
    page.get_by_text("Write a new version").click()
    page.get_by_label("System prompt").fill("always:It has shipped.")
    click_control(page, "Save version")
    expect(page.locator(".diff ins")).to_have_text("+always:It has shipped.")
    click_control(page, "Run an eval")
    click_control(page, "Run")
    expect(page.locator(".badge").first).to_have_text("PASS")
    click_control(page, "Compare")
    expect(page.locator("main")).to_contain_text("1 better")
    page.go_back()


def test_release_workflow_from_trace_to_rollback_yields_a_verified_ledger(page, gateway):
    sign_in(page, gateway)
    expect(page.get_by_role("heading", name="Send your first trace")).to_be_visible()
    prompt = create_prompt(gateway, "always:I cannot help.")
    prompt.promote(override_reason="the first release")
    messages = [{"role": "system", "content": "always:I cannot help."}, *TOOL_CONVERSATION["messages"]]
    gateway.send_chat(messages=messages, headers={"x-tracelane-prompt": "support@1"})
    gateway.send_chat()

    add_trace_to_dataset(page)
    run_failing_eval(page)
    create_and_evaluate_second_version(page)

    click_control(page, "Promote version 2")
    production = page.get_by_label("production", exact=True)
    expect(production).to_contain_text(re.compile("Version 2.*authorized by run", re.DOTALL))
    assert prompt.get_served_version() == 2
    production.get_by_text("Roll back").click()
    click_control(page, "Roll production back")
    expect(production).to_contain_text("by a rollback")
    decisions = [payload["decision"] for payload in read_payloads(gateway, "eval.verdict")]
    assert decisions[1:] == ["blocked_by_eval", "promoted", "manual_override"]

    click_control(page, "Ledger")
    with page.expect_download() as download:
        click_control(page, "Export, signed")
    public_key = page.locator("dd code").last.inner_text()
    assert "PASS" in run_verify(download.value.path(), "--whole", "--tenant-pubkey", public_key)


def ingest_spans_with_html(gateway):
    names = ("gen_ai.request.model", "session.id", "gen_ai.prompt.name", "input.value", HTML_INJECTION)
    status = {"code": STATUS_ERROR, "message": HTML_INJECTION}
    parts = [{"type": "tool_call", "name": HTML_INJECTION}, {"type": HTML_INJECTION}, 7]
    messages = json.dumps([{"role": HTML_INJECTION, "parts": parts}, 7])
    ingest_spans(
        gateway,
        build_span(1, name=HTML_INJECTION, attributes=dict.fromkeys(names, HTML_INJECTION), status=status),
        build_span(1, 2, attributes={"gen_ai.input.messages": messages}),
    )


def test_user_text_with_html_is_escaped_on_every_page(page, gateway):
    gateway.key = gateway.create_key(name=HTML_INJECTION, scope=["admin", "chat", "ingest", "read"])
    prompt = create_prompt(gateway, HTML_INJECTION)
    dataset_id = create_dataset(gateway, HTML_INJECTION, name=HTML_INJECTION)
    eval_fields = {
        "cases": build_dataset_source(dataset_id),
        "suite_name": HTML_INJECTION,
        "assertions": [{"kind": "not_contains", "value": HTML_INJECTION}],
    }
    first_run_id, second_run_id = (prompt.run_eval(**eval_fields)["eval_run_id"] for _ in range(2))
    prompt.promote(override_reason=HTML_INJECTION)
    prompt.create_version(HTML_INJECTION * 2, model_pin=HTML_INJECTION)
    ingest_spans_with_html(gateway)

    sign_in(page, gateway, "/?source=otlp")
    expected_text = HTML_INJECTION[:30]
    for path in [
        "/?source=otlp",
        f"/traces?{urlencode({'text': HTML_INJECTION})}",
        f"/traces/{format_trace_id(1)}",
        f"/traces/{format_trace_id(1)}?span={format_span_id(2)}",
        "/datasets",
        f"/datasets/{dataset_id}",
        "/evals",
        "/evals/new",
        f"/evals/{first_run_id}",
        f"/evals/compare?run={first_run_id}&run={second_run_id}",
        "/prompts/support",
        f"/prompts/{expected_text}",
        "/ledger",
    ]:
        page.goto(gateway.url + path)
        assert expected_text in page.locator("main").text_content(), path
        assert page.locator("main img, main script").count() == 0, path


def test_long_trace_and_theme_switch_are_operable_by_keyboard(page, gateway):
    spans = [
        build_span(
            1, number, age_seconds=20_000 - number, name=f"step {number}", parentSpanId=format_span_id(number // 2)
        )
        for number in range(1, 10_001)
    ]
    ingest_spans(gateway, *spans)
    trace_url = gateway.run_tlane("trace", format_trace_id(1)).stderr.split()[-1]
    sign_in(page, gateway, trace_url.removeprefix(gateway.url))
    page.locator(".waterfall li a").first.focus()
    for _ in range(3):
        page.keyboard.press("ArrowDown")
    expect(page.locator("#panel h2")).to_have_text("step 8")
    page.reload()
    expect(page.locator(".waterfall [aria-current]")).to_contain_text("step 8")
    page.get_by_role("link", name="Last").press("Enter")
    expect(page.locator(".waterfall")).to_contain_text("Spans 9,901 to 10,000")

    for expected_color in ("rgb(246, 247, 249)", "rgb(15, 19, 24)"):
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == expected_color
        page.get_by_role("button", name="Theme").press("Enter")
        page.reload()


def test_form_submitted_after_session_expiry_shows_the_entered_text(page, gateway):
    create_prompt(gateway)
    sign_in(page, gateway, "/prompts/support")
    page.get_by_text("Write a new version").click()
    page.get_by_label("System prompt").fill(HTML_INJECTION)
    page.context.clear_cookies()
    page.get_by_role("button", name="Save version").click()
    expect(page.get_by_label("Copy what you typed")).to_have_value(HTML_INJECTION)
    submit_key(page, gateway)
    expect(page.get_by_role("heading", name="support")).to_be_visible()


def test_unknown_path_shows_an_error_page(page, gateway):
    sign_in(page, gateway)
    page.goto(f"{gateway.url}/nowhere")
    expect(page.get_by_role("alert")).to_contain_text("no such page")

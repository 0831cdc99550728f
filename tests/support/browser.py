"""Chromium, through Playwright.

Playwright runs an event loop in the test's thread, so a test that uses `browser_page` cannot run a command in process.
List the fixtures that do so first, or use `subprocess_project`.
"""

import shutil

import pytest


@pytest.fixture
def browser_errors():
    """The page's unexpected events. The test fails unless the list is empty at teardown."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def browser_page(browser_errors):
    """A page whose uncaught exceptions, console errors and dialogs are added to `browser_errors`."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("requires Chromium")
    from playwright.sync_api import sync_playwright

    def record_console_error(message):
        is_http_client_error = "status of 4" in message.text  # tests assert on 4xx responses themselves
        if message.type == "error" and not is_http_client_error:
            browser_errors.append(message.text)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page()
        page.on("pageerror", lambda error: browser_errors.append(error))
        page.on("dialog", lambda dialog: browser_errors.append(dialog))
        page.on("console", record_console_error)
        yield page


@pytest.fixture
def open_html_file(browser_page, browser_errors):
    """A function that opens a local HTML file and returns the page. A request for any other resource is an error."""

    def record_subresource_request(request):
        if not request.url.endswith(".html"):
            browser_errors.append(request.url)

    def open_file(path):
        browser_page.goto(path.as_uri())
        return browser_page

    browser_page.on("request", record_subresource_request)
    return open_file

"""Plugins and markers. The fixtures are in support/."""

import pytest

pytest.register_assert_rewrite("support")

pytest_plugins = [
    "support.isolation",  # first: it sets variables that NumPy reads on import
    "support.browser",
    "support.project",
    "support.scripted_agent",
    "support.faulty_agent",
    "support.injection",
    "support.mock_provider",
    "support.postgresql",
    "support.gateway",
]


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects tests
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser_page" in item.fixturenames:
            item.add_marker("browser")
        if "postgresql" in item.fixturenames:
            item.add_marker("postgresql")

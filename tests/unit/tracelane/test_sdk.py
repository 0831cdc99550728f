"""The parts of the SDK that need no tracer provider. The others are in e2e/tracelane."""

import pytest

import tracelane


def test_nested_sessions_use_the_innermost_and_are_restored():
    with tracelane.use_session("a"), tracelane.use_session("b"):
        assert tracelane.session_headers() == {"x-conversation-id": "b"}
    assert tracelane.get_session() is None
    assert tracelane.session_headers() == {}


def test_session_id_with_control_characters_is_rejected():
    with pytest.raises(ValueError, match="printable ASCII"):
        tracelane.session_headers("a\r\nx-injected: 1")


def test_package_exports_all_instrument_functions():
    assert len([name for name in tracelane.__all__ if name.startswith("instrument_")]) == 28


def test_instrument_function_without_its_package_raises_with_the_install_command():
    with pytest.raises(ImportError, match="pip install openinference-instrumentation-llama-index"):
        tracelane.instrument_llamaindex()


def test_instrument_function_without_an_instrumentor_warns_and_returns_the_client():
    client = object()
    with pytest.warns(RuntimeWarning, match="no maintained"):
        assert tracelane.instrument_e2b(client) is client

"""The secret registry, and redaction of its values."""

import json

import pytest

from tracelens.support.redaction import (
    redact_text,
    register_environment_secrets,
    register_public_names,
    register_secret,
    reset_secrets,
)


@pytest.mark.parametrize(("secret", "expected"), [("12345678", "[redacted]"), ("1234567", "1234567")])
def test_redact_registered_value_is_replaced_from_8_characters(secret, expected):
    register_secret(secret)
    assert redact_text(secret) == expected


@pytest.mark.parametrize(
    "json_text",
    [r'"a\"b+c/d=123"', r'"a\"b\u002Bc/d=123"', r'"a\"b+c\/d=123"', r'"a\"b+c/d\u003d123"'],
    ids=["required_escape", "plus", "slash", "equals"],
)
def test_redact_json_escaped_secret_is_replaced(json_text):
    secret = 'a"b+c/d=123'
    assert json.loads(json_text) == secret
    register_secret(secret)
    assert redact_text(json_text) == '"[redacted]"'


def test_redact_secret_containing_another_is_replaced_entirely():
    register_secret("prefix-123")
    register_secret("prefix-123-suffix")
    assert redact_text("prefix-123-suffix") == "[redacted]"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("SERVICE_TOKEN", "abcd1234", "[redacted]"),
        ("SERVICE_PASSWORD", "only-letters-but-long", "[redacted]"),
        ("DATABASE_URL", "postgresql://user:abcd1234@host/db", "postgresql://user:[redacted]@host/db"),
        ("SERVICE_API_KEY", "not-needed", "not-needed"),
        ("SERVICE_KEY", "/run/secrets/key1", "/run/secrets/key1"),
        ("SERVICE_TOKEN", "1234567890", "1234567890"),
        ("KEYBOARD_LAYOUT", "abcd1234", "abcd1234"),
    ],
)
def test_redact_environment_value_is_replaced_only_if_probable_secret(monkeypatch, name, value, expected):
    monkeypatch.setenv(name, value)
    register_environment_secrets()
    assert redact_text(value) == expected


def test_redact_secret_within_public_name_is_preserved():
    register_secret("gsm8k-test")
    register_public_names(["gsm8k-test-1"])
    assert redact_text("gsm8k-test-1") == "gsm8k-test-1"


def test_reset_secrets_clears_secrets_and_public_names():
    register_secret("secret-123")
    register_public_names(["public-123"])

    reset_secrets()

    register_secret("public-123")
    assert redact_text("secret-123 public-123") == "secret-123 [redacted]"

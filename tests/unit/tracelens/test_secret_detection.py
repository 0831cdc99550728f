"""Which parts of the environment are redacted."""

import json

import pytest

from tracelens.support.redaction import redact_text, register_environment_secrets

SECRET = "s3cr3t-Pa55w0rd-xyz"


@pytest.fixture
def register_variable(monkeypatch):
    def register(name, value):
        monkeypatch.setenv(name, value)
        register_environment_secrets()

    return register


@pytest.mark.parametrize(
    ("name", "template"),
    [
        *[(name, "%s") for name in ("DB_PASS", "DBPASS", "DB_PASS_PROD", "MYSQL_PWD", "SSH_PASSPHRASE", "REDIS_AUTH")],
        ("SERVICE_TOKEN", "Bearer %s\n"),
        ("DSN", "host=db user=app password=%s dbname=app"),
        ("DSN", "host=db password = '%s' dbname=app"),
        ("DSN", "Server=db;User Id=app;Password=%s;Encrypt=yes"),
        ("DSN", "Driver={ODBC Driver 18};PWD={%s};"),
        ("DSN", "cache:6380,password=%s,ssl=True"),
        ("DSN", "app:%s@tcp(db:3306)/app"),
        ("DSN", "AccountName=app;AccountKey=%s;EndpointSuffix=example.test"),
        ("DATABASE_URL", "postgresql://db/app?password=%s"),
        ("DATABASE_URL", "jdbc:mysql://db/app?user=app&password=%s&ssl=true"),
        ("SEARCH_URL", "https://search.example.test/?api_key=%s&limit=5"),
        ("SENTRY_DSN", "https://%s@sentry.example.test/1"),
        ("EXPORTER_HEADERS", "Authorization=Bearer %s,tenant=a"),
        ("JAVA_OPTS", "-Xmx1g -Ddb.password=%s -Ddb.user=app"),
        ("DB_CONFIG", '{"user": "app", "password": "%s"}'),
        ("SECRET_DATABASE_URL", "postgresql://app:%s@db/app"),
    ],
)
def test_redact_credential_in_variable_is_replaced_on_its_own(register_variable, name, template):
    register_variable(name, template % SECRET)
    assert redact_text(f"login with {SECRET} failed") == "login with [redacted] failed"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DATABASE_URL", "postgresql://app:p%40ssw0rd-1@db/app", "p@ssw0rd-1"),
        ("DATABASE_URL", "postgresql://app:p@ssw0rd-1@db/app", "p@ssw0rd-1"),
        ("DATABASE_URL", "postgresql://app:pa/ssw0rd-1@db/app", "pa/ssw0rd-1"),
        ("DSN", "host=db password=a;b,c&d-1234 user=app", "a;b,c&d-1234"),
        ("DB_PASS", "p@ss w0rd-1", "p%40ss%20w0rd-1"),
        ("DB_PASS", "pass\\w0rd-1", json.dumps(repr("pass\\w0rd-1"))[2:-2]),
        ("SERVICE_SECRET", "/" + "aB3" * 13, "/" + "aB3" * 13),
    ],
)
def test_redact_secret_with_special_characters_is_replaced(register_variable, name, value, secret):
    register_variable(name, value)
    assert redact_text(secret) == "[redacted]"


@pytest.mark.parametrize("dsn", ["host=db password=postgres", "postgresql://postgres:postgres@db/app"])
def test_redact_password_that_is_a_word_is_replaced_only_with_its_dsn(register_variable, dsn):
    register_variable("DSN", dsn)
    assert redact_text(f"postgres rejected {dsn}") == "postgres rejected [redacted]"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PASS_CRITERION", "exact-match-v2"),
        ("FIRST_PASS", "gpt-4o-mini"),
        ("CACHE_BYPASS", "authenticated-users"),
        ("USE_AUTH", "google-oauth2"),
        ("DB_PASS", "postgres"),
        ("PWD", "/home/user1/project"),
        ("SEARCH_URL", "https://example.test/?sort_key=created_at_descending&max_token=100000000"),
        ("PACKAGE_URL", "https://registry.example.test:8443/@scope/package1"),
        ("IMAGE", "python:3.15-bookworm@sha256:0123456789abcdef"),
        ("CONTACT", "mailto:support-team1@example.test"),
        ("COMMIT_MESSAGE", "Require pass=true in the verdict"),
    ],
)
def test_redact_ordinary_variable_is_preserved(register_variable, name, value):
    register_variable(name, value)
    assert redact_text(value) == value

"""The start of `tlane serve`: its master key, signing seed, data directory, ports and imports."""

import re
import socket
import stat
import sys

import pytest

from support.commands import run_subprocess
from support.ledger import (
    TRUSTED_LOG_FLAGS,
    MockRekor,
    export_ledger,
    fetch_key_flag,
    get_verified_range,
    read_ledger,
    verify_export,
)
from support.postgresql import DATABASE_PASSWORD


def get_file_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_loaded_modules(*module_names):
    """Return the names in `sys.modules` after a new interpreter imports `module_names`."""
    program = f"import sys, {', '.join(module_names)}; print(*sys.modules)"
    return set(run_subprocess([sys.executable, "-c", program]).stdout.split())


def test_first_start_prints_a_master_key_once_and_stores_no_key(stopped_gateway_process):
    gateway = stopped_gateway_process.start(master_key="")
    gateway.key = re.search(r"TRACELANE_MASTER_KEY=(tlane_\w{43})\n", gateway.startup_output)[1]
    created_key = gateway.create_key()
    for key in (gateway.key, created_key):
        assert key[12:].encode() not in gateway.read_stored_bytes()
    assert get_file_mode(gateway.data_directory) == 0o700

    gateway.stop()
    gateway.start(master_key="")
    assert "MASTER" not in gateway.startup_output
    assert gateway.send_chat().status == 200
    assert gateway.send_chat(key=created_key).status == 200


def test_failed_first_start_does_not_consume_the_master_key(stopped_gateway_process):
    assert "32 random characters" in stopped_gateway_process.run_failing_serve(master_key="", seed="short")
    assert "TRACELANE_MASTER_KEY=tlane_" in stopped_gateway_process.start(master_key="").startup_output


@pytest.mark.database("sqlite", reason="only SQLite has database files and a lock in the data directory")
def test_sqlite_store_is_private_and_locked_against_a_second_gateway(gateway_process, monkeypatch, tmp_path_factory):
    database_files = gateway_process.data_directory.glob("tracelane.db*")
    assert list(map(get_file_mode, database_files)) == [0o600, 0o600, 0o600]
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("private")))  # as in another container
    assert "in use" in gateway_process.run_failing_serve()


def test_data_directory_with_unrelated_files_is_rejected(stopped_gateway_process, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "contains other files" in stopped_gateway_process.run_failing_serve("--data-dir", ".")


def test_start_with_lost_seed_fails_until_the_seed_is_abandoned(gateway_process):
    gateway = gateway_process
    gateway.send_chat()
    old_key_flag = fetch_key_flag(gateway)
    gateway.stop()
    seed_path = gateway.data_directory / "signing-seed"
    old_seed = seed_path.read_text().strip()
    assert get_file_mode(seed_path) == 0o600

    seed_path.unlink()
    error_output = gateway.run_failing_serve("--abandon-seed", "something-else")
    assert "signing-seed is missing" in error_output
    assert not seed_path.exists()
    gateway.start(seed=old_seed)
    assert fetch_key_flag(gateway) == old_key_flag
    gateway.stop()

    old_fingerprint = error_output.split()[-1]
    gateway.start("--abandon-seed", old_fingerprint)
    export_path = export_ledger(gateway)
    new_key_flag = fetch_key_flag(gateway)
    assert get_verified_range(export_path, old_key_flag, new_key_flag) == (0, 1)
    verify_export(export_path, new_key_flag, expected_verdict="FAIL")
    key_change = read_ledger(gateway)[1]
    assert key_change["event_type"] == "signing_key.changed"
    assert new_key_flag.endswith(key_change["payload"]["ed25519_pubkey_b64"])

    new_seed = seed_path.read_text().strip()
    seed_path.unlink()
    stored_bytes = gateway.read_stored_bytes()
    for seed in (old_seed, new_seed):
        assert seed not in error_output + gateway.startup_output + gateway.log
        assert seed.encode() not in stored_bytes
        assert bytes.fromhex(seed) not in stored_bytes


def test_rekor_url_flag_anchors_batches_in_that_log(stopped_gateway_process):
    with MockRekor() as rekor:
        gateway = stopped_gateway_process.start("--rekor-url", rekor.url)
        gateway.send_chat()
        report = verify_export(export_ledger(gateway), fetch_key_flag(gateway), *TRUSTED_LOG_FLAGS)
    assert report["anchors_included"] == 1


def test_otlp_port_in_use_is_skipped(stopped_gateway_process):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = stopped_gateway_process.start("--otlp-port", listener.getsockname()[1])
    assert "OTLP" not in gateway.startup_output


@pytest.mark.database("sqlite", reason="the subject is a start without a valid database URL")
def test_invalid_or_missing_database_url_is_reported_without_the_password(stopped_gateway_process):
    run_serve = stopped_gateway_process.run_failing_serve
    assert "postgresql://USER" in run_serve(f"--database-url=mysql://a:{DATABASE_PASSWORD}@127.0.0.1/b")
    assert "--database-url" in run_serve("--workers=2")
    assert "--database-url: is empty" in run_serve("--database-url=")
    assert "SecretTail" not in run_serve("--database-url=postgresql://a:x@SecretTail@127.0.0.1/b")


@pytest.mark.database("postgresql", reason="SQLite creates a missing database")
def test_missing_database_is_reported_without_the_password(stopped_gateway_process, database_url):
    error_output = stopped_gateway_process.run_failing_serve(f"--database-url={database_url}_absent")
    assert "_absent" in error_output
    assert DATABASE_PASSWORD not in error_output


def test_audit_commands_import_nothing_from_the_gateway_extra():
    command_modules = (f"tracelane.cli.{name}" for name in ("main", "verify", "audit", "export"))
    assert not list_loaded_modules(*command_modules) & {"sqlalchemy", "starlette", "aiohttp", "numpy"}


def test_server_does_not_import_cryptography_at_start():
    assert "cryptography" not in list_loaded_modules("tracelane.server.worker")

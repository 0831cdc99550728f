"""Context managers that run each server with one worker, an empty store, and no traffic beyond loopback."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import installs
import yaml
from processes import HOST, Server, find_free_port, run_server

UPSTREAM_KEY = "sk-benchmark-upstream"
MASTER_KEY = secrets.token_hex(32)
# LiteLLM downloads each of these at startup, unless LITELLM_LOCAL_<name> selects its bundled copy.
LITELLM_RESOURCES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES", "AUTOROUTER_PRESETS")


def build_auth_headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def switch_to_new_key(server: Server, **limits: float) -> None:
    """Create a Traceward key with `limits`, and send it in later requests to `server`."""
    server.headers = build_auth_headers(MASTER_KEY)
    key = server.call_api("/v1/keys", {"name": "bench", "scope": ["chat", "ingest", "read", "admin"], **limits})
    server.headers = build_auth_headers(key["rawKey"])


@contextmanager
def run_upstream() -> Iterator[Server]:
    port = find_free_port()
    with run_server([sys.executable, installs.GATEWAY_DIRECTORY / "upstream.py", port], port, "/") as server:
        yield server


@contextmanager
def run_traceward(bin_directory: Path, upstream: Server, *extra_flags: str) -> Iterator[Server]:
    port = find_free_port()
    connection_settings = {"api_base": f"{upstream.url}/v1", "api_key_env": "UPSTREAM_KEY"}
    models = {
        "fast": {"provider": "openai", "model": "gpt-4o-mini", **connection_settings},
        "claude": {"provider": "anthropic", "model": "claude-sonnet-4-5", **connection_settings},
    }
    flags = f"--port {port} --otlp-port 0 --data-dir data --config config.yaml".split()
    command = [bin_directory / "tlane", "serve", *flags, *extra_flags]
    env = {"TRACELANE_MASTER_KEY": MASTER_KEY, "UPSTREAM_KEY": UPSTREAM_KEY}
    files = {"config.yaml": yaml.safe_dump({"models": models})}
    with run_server(command, port, "/health", env=env, files=files) as server:
        switch_to_new_key(server)  # The master key may skip checks that are part of a user's latency.
        yield server


@contextmanager
def run_bare_relay(bin_directory: Path, upstream: Server) -> Iterator[Server]:
    port = find_free_port()
    script_path = installs.GATEWAY_DIRECTORY / "bare_relay.py"
    command = [bin_directory / "python", script_path, port, f"{upstream.url}/v1/chat/completions"]
    with run_server(command, port, "/") as server:
        yield server


@contextmanager
def run_portkey(script_path: Path, upstream: Server) -> Iterator[Server]:
    port = find_free_port()
    preload_path = installs.PEERS_DIRECTORY / "portkey_loopback.cjs"
    command = ["node", "--require", preload_path, script_path, f"--port={port}", "--headless"]
    with run_server(command, port, "/", env={"NODE_ENV": "production"}) as server:
        server.headers = build_auth_headers(UPSTREAM_KEY)
        server.headers |= {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream.url}/v1"}
        yield server


@contextmanager
def run_litellm(bin_directory: Path, upstream: Server) -> Iterator[Server]:
    port = find_free_port()
    master_key = f"sk-{secrets.token_hex(32)}"
    model = {"model": "openai/gpt-4o-mini", "api_base": f"{upstream.url}/v1", "api_key": UPSTREAM_KEY}
    config = {"model_list": [{"model_name": "fast", "litellm_params": model}]}
    command = [bin_directory / "litellm", *f"--host {HOST} --port {port} --num_workers 1 --config config.yaml".split()]
    env = {
        "LITELLM_MASTER_KEY": master_key,
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_LOG": "ERROR",
        "HF_HUB_OFFLINE": "1",
    }
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_RESOURCES}
    files = {"config.yaml": yaml.safe_dump(config)}
    with run_server(command, port, "/health/liveliness", env=env, files=files) as server:
        server.headers = build_auth_headers(master_key)
        yield server


@contextmanager
def run_phoenix(bin_directory: Path) -> Iterator[Server]:
    port = find_free_port()
    command = [bin_directory / "python", installs.PEERS_DIRECTORY / "phoenix_loopback.py", "serve"]
    env = {
        "PHOENIX_HOST": HOST,
        "PHOENIX_PORT": str(port),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    }
    with run_server(command, port, "/healthz", env=env) as server:
        yield server

"""`tlane serve`"""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tracelane.cli.options import add_store_arguments
from tracelane.providers.config import GatewayConfig, validate_base_url
from tracelens.cli.console import print_notice, print_stdout
from tracelens.support.errors import require_extra
from tracelens.support.redaction import reset_secrets
from tracelens.support.yaml_reader import read_yaml

if TYPE_CHECKING:
    from tracelane.server.settings import StartupInfo

_DEFAULT_CONFIG_PATH = Path("tracelane.yaml")
_MIN_SAFE_MASTER_KEY_LENGTH = 20


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add_argument("--port", type=int, default=8080, help="default: 8080; 0 selects a free port")
    add_argument("--otlp-port", type=int, default=4318, help="a second port, if it is free (default: 4318; 0 for none)")
    add_store_arguments(parser)
    add_argument(
        "--config", type=Path, metavar="PATH", help="default: $TRACELANE_CONFIG, else tracelane.yaml if it exists"
    )
    add_argument(
        "--workers",
        type=int,
        choices=range(1, 257),
        default=1,
        metavar="N",
        help="worker processes; more than one requires PostgreSQL",
    )
    add_argument(
        "--rekor-url", type=_parse_rekor_url, metavar="URL", help="also anchor the ledger in this Rekor v2 log"
    )
    add_argument("--abandon-seed", metavar="FINGERPRINT", help="continue with new signing keys after losing this seed")
    parser.set_defaults(execute=run_gateway)


def run_gateway(arguments: argparse.Namespace) -> int:
    config = _load_config(arguments.config or os.environ.get("TRACELANE_CONFIG"))
    master_key = os.environ.get("TRACELANE_MASTER_KEY", "").strip() or None
    if master_key and len(master_key) < _MIN_SAFE_MASTER_KEY_LENGTH:
        print_notice("warning: TRACELANE_MASTER_KEY is short enough to guess")
    # Responses must reach clients intact, so only the gateway's own keys are redacted, not the environment's secrets.
    reset_secrets()
    with require_extra("gateway"):
        from tracelane.audit.signing_seed import SEED_ENV_VAR, SigningConfig
        from tracelane.server.settings import ServerSettings
        from tracelane.server.supervisor import serve
        from tracelane.store.sqlite import DATABASE_FILE_NAME

        seed = os.environ.get(SEED_ENV_VAR, "").strip()
        signing_config = SigningConfig(arguments.data_dir, seed, arguments.abandon_seed, arguments.rekor_url)
        sqlite_path = arguments.data_dir / DATABASE_FILE_NAME
        if arguments.database_url and sqlite_path.exists():
            print_notice(
                f"warning: the keys and traces in {sqlite_path} are not served. `tlane move-store` transfers them"
            )
        settings = ServerSettings(config, arguments.data_dir, arguments.database_url, master_key, signing_config)
        ports = (arguments.port, arguments.otlp_port)
        serve(settings, arguments.host, ports, arguments.workers, partial(_print_startup_info, arguments.host))
    return 0


def _load_config(path: Path | str | None) -> GatewayConfig:
    """Read the file at `path`. Without a path, read the default file if it exists."""
    if path:
        return read_yaml(Path(path), GatewayConfig)
    if _DEFAULT_CONFIG_PATH.exists():
        return read_yaml(_DEFAULT_CONFIG_PATH, GatewayConfig)
    return GatewayConfig()


def _parse_rekor_url(url: str) -> str:
    try:
        return validate_base_url(url)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _print_startup_info(host: str, startup: StartupInfo) -> None:
    for variable in startup.missing_variables:
        print_notice(f"warning: {variable} is not set, so the models that need it cannot be served")
    if startup.new_master_key:
        print_stdout(
            f"The master key is shown only this once:\n\n  export TRACELANE_MASTER_KEY={startup.new_master_key}\n"
        )
    url_host = f"[{host}]" if ":" in host else host  # an IPv6 address needs brackets
    url, *otlp_urls = (f"http://{url_host}:{port}" for port in startup.ports)
    otlp_note = f" (OTLP also on {otlp_urls[0]})" if otlp_urls else ""
    print_stdout(f"Listening on {url}{otlp_note}. Open it in a browser, or: tlane key create --name my-app")

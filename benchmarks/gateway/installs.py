"""Installs each server in a separate environment.

Importing this module also adds benchmarks/ to `sys.path`, so that the gateway benchmarks can import its modules.
"""

import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import environments
from environments import INSTALL_DIRECTORY

GATEWAY_DIRECTORY = Path(__file__).resolve().parent
PEERS_DIRECTORY = GATEWAY_DIRECTORY / "peers"


def install_traceward() -> Path:
    """Install this checkout with the gateway's extras, and return the environment's `bin` directory."""
    return environments.install_traceward("gateway", extras=("gateway", "postgres", "sdk"))


def install_python_peer(name: str) -> Path:
    """Install peers/`name`.txt, and return the environment's `bin` directory."""
    return environments.install_packages(name, "-r", PEERS_DIRECTORY / f"{name}.txt")


def install_portkey() -> Path:
    """Install Portkey, and return the path of its server script."""
    directory = INSTALL_DIRECTORY / "portkey"
    package = (PEERS_DIRECTORY / "portkey.txt").read_text().strip()
    # Its only install script applies patches that the package does not include.
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline", "--save-exact", "--loglevel=error"]
    subprocess.run(["npm", "install", "--prefix", directory, *flags, package], check=True, stdout=subprocess.DEVNULL)
    return directory / "node_modules/@portkey-ai/gateway/build/start-server.js"

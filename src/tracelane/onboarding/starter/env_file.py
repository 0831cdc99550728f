"""Appends to .env and .gitignore, without rewriting their existing content."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from tracelane.onboarding.text_files import (
    API_KEY_VARIABLE,
    BYTE_ORDER_MARK,
    GATEWAY_URL_VARIABLE,
    detect_newline,
    parse_env_bindings,
    read_text_verbatim,
)
from tracelens.support.errors import InputError

ENV_PATH = Path(".env")
_GITIGNORE_PATH = Path(".gitignore")


def find_missing_lines(gateway_url: str) -> dict[Path, list[str]]:
    """Return the lines to append to each file, with .gitignore first so that .env never exists unignored."""
    if ENV_PATH.is_dir():
        raise InputError(
            f"{ENV_PATH} is a directory. Pass --no-env, and set {API_KEY_VARIABLE} in the app's environment."
        )
    bindings = parse_env_bindings(_read_text_if_exists(ENV_PATH))
    defined_names = {binding.key for binding in bindings if binding.value is not None}
    required_variables = {API_KEY_VARIABLE: "", GATEWAY_URL_VARIABLE: gateway_url}
    env_lines = [f"{name}={value}" for name, value in required_variables.items() if name not in defined_names]

    missing_lines = {}
    if not _is_env_file_ignored(_read_text_if_exists(_GITIGNORE_PATH)):
        missing_lines[_GITIGNORE_PATH] = [ENV_PATH.name]
    if env_lines:
        missing_lines[ENV_PATH] = env_lines
    return missing_lines


def append_lines(path: Path, lines: list[str]) -> None:
    """Append `lines` in the file's newline style. A new .env is readable only by its owner."""
    existing_text = _read_text_if_exists(path)
    newline = detect_newline(existing_text)
    new_text = newline.join(lines) + newline
    if existing_text and not existing_text.endswith(("\n", "\r")):
        new_text = newline + new_text
    mode = 0o600 if path == ENV_PATH else 0o666
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(new_text.encode())


def _read_text_if_exists(path: Path) -> str:
    return read_text_verbatim(path) if path.exists() else ""


def _is_env_file_ignored(gitignore_text: str) -> bool:
    # `git check-ignore` would also apply rules that exist only on this machine. The last matching rule decides.
    for rule in reversed(gitignore_text.removeprefix(BYTE_ORDER_MARK).split("\n")):
        pattern = rule.removesuffix("\r").rstrip(" ").removeprefix("!").removeprefix("/").removeprefix("**/")
        if fnmatchcase(ENV_PATH.name, pattern):
            return not rule.startswith("!")
    return False

"""Reads the user's text files losslessly, so that they can be written back byte for byte."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from tracelens.support.errors import InputError

API_KEY_VARIABLE = "TRACELANE_API_KEY"
GATEWAY_URL_VARIABLE = "TRACELANE_GATEWAY_URL"
BYTE_ORDER_MARK = "\ufeff"


def read_text_verbatim(path: Path) -> str:
    """Return the content of `path` with its newlines and byte order mark. Raise `InputError` unless it is UTF-8."""
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, so nothing can be appended to it. Save it as UTF-8.") from None


def detect_newline(text: str) -> str:
    """Return the first line terminator in `text`, or LF if it has none."""
    match = re.search(r"\r\n|\r|\n", text)
    return match[0] if match else "\n"


def parse_env_bindings(env_text: str) -> Iterator[Binding]:
    """Parse an env file. The bindings' `original` strings concatenate to `env_text` without a byte order mark."""
    return parse_stream(io.StringIO(env_text.removeprefix(BYTE_ORDER_MARK), newline=""))

"""The pip requirement with which a generated project installs the running build of Traceward.

On the package index, `tracelens` and `tracelane` belong to other projects, and `traceward` is not published. So the
requirement is the git remote and commit, or a wheel that is vendored in the project.
"""

import base64
import hashlib
import io
import ipaddress
import json
import zipfile
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from urllib.parse import urlsplit

import tracelens

_WHEEL_METADATA = b"Wheel-Version: 1.0\nGenerator: traceward\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_REGULAR_FILE_MODE = 0o100644
_PRIVATE_DOMAIN_SUFFIXES = (".local", ".localhost", ".internal", ".lan")


@dataclass(frozen=True)
class PinnedRequirement:
    requirement: str
    files: dict[str, bytes]
    """The files that `requirement` refers to, by their path in the project."""


def build_pinned_requirement(vendor_directory: str, extra: str | None = None) -> PinnedRequirement:
    """Return a git requirement if CI can clone the installation's source, or else a wheel in `vendor_directory`."""
    extra_suffix = f"[{extra}]" if extra else ""
    distribution = Distribution.from_name("traceward")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit_id = origin.get("vcs_info", {}).get("commit_id")
    if commit_id and _is_public_https_url(origin["url"]):
        return PinnedRequirement(f"traceward{extra_suffix} @ git+{origin['url']}@{commit_id}", {})
    wheel_path = f"{vendor_directory}/traceward-{distribution.version}-py3-none-any.whl"
    return PinnedRequirement(f"./{wheel_path}{extra_suffix}", {wheel_path: _build_wheel(distribution)})


def _is_public_https_url(url: str) -> bool:
    """Return whether `url` uses HTTPS, has a public host, and contains no credentials."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    try:
        is_public_host = ipaddress.ip_address(host).is_global
    except ValueError:
        is_public_host = "." in host and not host.endswith(_PRIVATE_DOMAIN_SUFFIXES)
    return parts.scheme == "https" and is_public_host and "@" not in parts.netloc


def _build_wheel(distribution: Distribution) -> bytes:
    """Pack the installed files into a reproducible wheel, without a source tree or a build tool."""
    files = _read_package_files()
    dist_info = f"traceward-{distribution.version}.dist-info"
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{dist_info}/{name}"] = (distribution.read_text(name) or "").encode()
    files[f"{dist_info}/WHEEL"] = _WHEEL_METADATA
    record = "".join(_format_record_line(name, content) for name, content in files.items())
    files[f"{dist_info}/RECORD"] = f"{record}{dist_info}/RECORD,,\n".encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = _REGULAR_FILE_MODE << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _read_package_files() -> dict[str, bytes]:
    import_root = Path(tracelens.__path__[0]).parent
    files = {}
    for package in ("tracelane", "tracelens"):
        for path in sorted((import_root / package).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[path.relative_to(import_root).as_posix()] = path.read_bytes()
    return files


def _format_record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"

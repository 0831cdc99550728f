"""Documentation packs: what this software does and does not record, as input for a regulatory filing."""

import json
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

from tracelane.onboarding.pack_directory import MANIFEST_FILENAME, PackDirectory, compute_digest
from tracelane.providers.registry import PROVIDERS
from tracelens.support.errors import InputError, suggest_closest
from tracelens.support.files import open_atomic
from tracelens.support.version import __version__

# The values of `source` in a manifest.
EDITED_TEMPLATE_SOURCE = "edited template"
_TEMPLATE_SOURCE = "template"
_PROVIDER_REGISTRY_SOURCE = "provider catalogue"
_DISCLOSURE_FILENAME = "AI_DISCLOSURE.md"

_USER_SECTION_HEADING = b"## For you to complete"
_DISCLAIMER = "This pack describes software. It is not legal advice, and no claim that any system complies with a law."


class UnknownPackError(InputError):
    exit_code = 1


class PackItem(NamedTuple):
    """One file of a pack. The field names are keys of the manifest."""

    filename: str
    title: str
    source: str = _TEMPLATE_SOURCE
    status: Literal["included", "placeholder", "missing"] = "included"
    notes: str | None = None


class PackResult(NamedTuple):
    items: list[PackItem]
    paths: list[Path]
    notices: list[str]


def _build_placeholder(filename: str, title: str, missing_feature: str) -> PackItem:
    notes = f"Traceward has no {missing_feature}. Describe your own."
    return PackItem(filename, title, status="placeholder", notes=notes)


PACKS = {
    "eu-ai-act-art12": (
        PackItem("art12-01-audit-chain.md", "The ledger"),
        PackItem("art12-02-ai-disclosure.md", "Your AI disclosure", _DISCLOSURE_FILENAME),
        PackItem("art12-03-model-registry.json", "Providers that the gateway can route to", _PROVIDER_REGISTRY_SOURCE),
        PackItem("art12-04-data-processing.md", "Data processing"),
        _build_placeholder("art12-05-guardrail-evidence.md", "Guardrails", "guardrails"),
        PackItem("art12-06-rekor-transparency.md", "Anchoring in a transparency log"),
    ),
    "dpdp-phase-2": (
        PackItem("dpdp-01-localisation.md", "Where data is kept and sent"),
        _build_placeholder("dpdp-02-consent.md", "Consent", "consent handling"),
        _build_placeholder("dpdp-03-rights.md", "Rights of data principals", "tools for data principals' requests"),
    ),
}


def write_pack(name: str, output_directory: Path, as_zip: bool) -> PackResult:
    """Write the pack `name` to `output_directory` and, if `as_zip`, to an archive in the working directory."""
    if name not in PACKS:
        raise UnknownPackError(
            f"No pack is named {name!r}.{suggest_closest(name, PACKS)} There are {' and '.join(PACKS)}."
        )
    generated_at = datetime.now(UTC)
    directory = PackDirectory(output_directory, name)
    contents = {}
    for item in PACKS[name]:
        content = _generate_content(item)
        if content is not None:
            contents[item.filename] = content
    items = [_write_item(item, contents.get(item.filename), directory) for item in PACKS[name]]
    directory.write_manifest(_build_manifest(name, generated_at, items, contents))
    paths = [output_directory]
    if as_zip:
        archive_path = Path(f"{name}-{generated_at:%Y-%m-%d}.zip")
        _write_archive(archive_path, output_directory, [*contents, MANIFEST_FILENAME])
        paths.append(archive_path)
    return PackResult(items, paths, directory.notices)


def _write_item(item: PackItem, content: bytes | None, directory: PackDirectory) -> PackItem:
    """Write `content`, unless it is a template that the user has completed. Return the item for the manifest."""
    if content is None:
        notes = f"Write {_DISCLOSURE_FILENAME} in the working directory, or at the root of its repository."
        return item._replace(status="missing", notes=notes)
    has_user_section = item.source == _TEMPLATE_SOURCE and _USER_SECTION_HEADING in content
    if has_user_section and directory.is_edited(item.filename, content):
        notes = "Your version was kept. Delete it to get the template again."
        return item._replace(source=EDITED_TEMPLATE_SOURCE, status="included", notes=notes)
    directory.write_file(item.filename, content)
    return item


def _write_archive(archive_path: Path, directory: Path, filenames: list[str]) -> None:
    with open_atomic(archive_path) as file, ZipFile(file, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for filename in filenames:
            archive.write(directory / filename, filename)


def _generate_content(item: PackItem) -> bytes | None:
    if item.source == _DISCLOSURE_FILENAME:
        return _read_disclosure()
    if item.source == _PROVIDER_REGISTRY_SOURCE:
        return _build_model_registry()
    template = (files("tracelane.onboarding") / "pack_templates" / item.filename).read_bytes()
    return template + f"\n---\n\nTraceward {__version__}. {_DISCLAIMER}\n".encode()


def _read_disclosure() -> bytes | None:
    """Read the disclosure in the working directory or the repository root. One above that is another project's."""
    working_directory = Path.cwd()
    ancestors = (working_directory, *working_directory.parents)
    repository_root = next((ancestor for ancestor in ancestors if (ancestor / ".git").exists()), working_directory)
    for directory in (working_directory, repository_root):
        path = directory / _DISCLOSURE_FILENAME
        if path.is_file():
            return path.read_bytes()
    return None


def _build_model_registry() -> bytes:
    providers = [
        {"provider": name, "default_address": provider.base_url, "routed_model_prefixes": provider.prefixes}
        for name, provider in PROVIDERS.items()
    ]
    note = (
        "These are the providers that Traceward knows, and not the models that you use. Your tracelane.yaml names "
        "those, and each call's ledger row names the provider and model that it went to."
    )
    return _encode_json({"note": note, "disclaimer": _DISCLAIMER, "providers": providers})


def _build_manifest(name: str, generated_at: datetime, items: list[PackItem], contents: dict[str, bytes]) -> bytes:
    manifest = {
        "pack": name,
        "generatedAt": f"{generated_at:%Y-%m-%dT%H:%M:%SZ}",
        "tracelaneVersion": __version__,
        "disclaimer": _DISCLAIMER,
        "items": [_serialize_item(item, contents.get(item.filename)) for item in items],
    }
    return _encode_json(manifest)


def _serialize_item(item: PackItem, content: bytes | None) -> dict[str, str]:
    fields = {"id": "-".join(item.filename.split("-")[:2])}
    fields |= {key: value for key, value in item._asdict().items() if value}
    if content is not None:
        fields["generatedSha256"] = compute_digest(content)
    return fields


def _encode_json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()

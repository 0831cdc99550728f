"""The output directory of a pack, which may already contain the user's edits and another pack."""

from hashlib import sha256
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from tracelens.support.files import create_backup, has_same_lines, write_atomically

MANIFEST_FILENAME = "manifest.json"


class _ManifestItem(BaseModel):
    filename: str
    generated_sha256: str | None = Field(default=None, alias="generatedSha256")


class _PackManifest(BaseModel):
    pack: str = Field(pattern=r"^[a-z0-9-]+$")
    items: list[_ManifestItem]


class PackDirectory:
    def __init__(self, path: Path, pack_name: str) -> None:
        self.notices: list[str] = []
        self._path = path
        self._pack_name = pack_name
        self._generated_digests = self._load_generated_digests()

    def is_edited(self, filename: str, content: bytes) -> bool:
        """Return whether the existing file differs both from `content` and from what the last export generated."""
        path = self._path / filename
        if not path.is_file():
            return False
        existing_content = path.read_bytes()
        if has_same_lines(existing_content, content):
            return False
        return compute_digest(existing_content) != self._generated_digests.get(filename)

    def write_file(self, filename: str, content: bytes) -> None:
        if self.is_edited(filename, content):
            self._back_up_file(filename)
        write_atomically(self._path / filename, content)

    def write_manifest(self, content: bytes) -> None:
        """Write manifest.json. If the existing one belongs to another pack, archive it as manifest.<pack>.json."""
        path = self._path / MANIFEST_FILENAME
        old_manifest = _read_manifest(path)
        if old_manifest and old_manifest.pack != self._pack_name:
            archive_path = self._get_archived_manifest_path(old_manifest.pack)
            write_atomically(archive_path, path.read_bytes())
            self.notices.append(f"kept the manifest of {old_manifest.pack} as {archive_path}")
        elif not old_manifest and path.is_file():
            self._back_up_file(MANIFEST_FILENAME)
        write_atomically(path, content)
        stale_path = self._get_archived_manifest_path(self._pack_name)
        if _read_manifest(stale_path):
            stale_path.unlink()

    def _load_generated_digests(self) -> dict[str, str | None]:
        """Return the digest of each file as the last export of this pack generated it."""
        for path in (self._path / MANIFEST_FILENAME, self._get_archived_manifest_path(self._pack_name)):
            manifest = _read_manifest(path)
            if manifest and manifest.pack == self._pack_name:
                return {item.filename: item.generated_sha256 for item in manifest.items}
        return {}

    def _get_archived_manifest_path(self, pack_name: str) -> Path:
        return self._path / f"manifest.{pack_name}.json"

    def _back_up_file(self, filename: str) -> None:
        backup_path = create_backup(self._path / filename)
        self.notices.append(f"kept the old {filename} as {backup_path}")


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 of `content` with LF newlines, because git may convert them on checkout."""
    return sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _read_manifest(path: Path) -> _PackManifest | None:
    """Return the manifest at `path`, or None if it is missing or invalid."""
    if not path.is_file():
        return None
    try:
        return _PackManifest.model_validate_json(path.read_bytes())
    except ValidationError:
        return None

"""Resolves the `file://` and `$ref` references of a promptfoo config. It runs no code, and fetches nothing."""

import glob
from pathlib import Path
from typing import Any

from tracelens.scaffold.promptfoo.omissions import UnsupportedError
from tracelens.support.errors import InputError
from tracelens.support.files import read_prompt
from tracelens.support.json_reader import parse_json_source, read_json
from tracelens.support.yaml_parser import parse_yaml
from tracelens.support.yaml_reader import resolve_value

FILE_PREFIX = "file://"
DATA_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl")
_CODE_SUFFIXES = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts", ".py", ".rb", ".go", ".sh")
_MEDIA_SUFFIXES = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".mp3", ".wav", ".mp4", ".webm")
# These are JSON Schemas, in which `$ref` refers to the schema itself.
_SCHEMA_KEYS = ("tools", "functions", "response_format")
_MAX_RESOLVED_VALUES = 20_000_000
_MAX_DEPTH = 100
_MAX_YAML_SIZE = 2**26


def is_file_reference(value: object) -> bool:
    return isinstance(value, str) and value.startswith(FILE_PREFIX)


def find_files(reference: str, directory: Path) -> list[Path]:
    """Return the files that the path, directory or glob `reference` names, relative to `directory`."""
    pattern = reference.removeprefix(FILE_PREFIX).replace("\\", "/")
    if "://" in pattern:
        raise UnsupportedError(f"the remote source {pattern.partition('://')[0]}://. Download it to a file")
    path = directory / pattern
    if path.is_file():
        paths = [path]
    elif path.is_dir():
        paths = sorted(path.iterdir())
    else:
        _reject_unreadable_file(path)
        paths = sorted(directory / match for match in glob.glob(pattern, root_dir=directory, recursive=True))  # noqa: PTH207
    paths = [path for path in paths if path.is_file()]
    if not paths:
        raise InputError(f"{reference} matches no file in {directory.resolve()}. Correct the path.")
    return paths


def read_text_file(path: Path) -> str:
    _reject_unreadable_file(path)
    return read_prompt(path).strip()


def read_data_file(path: Path) -> Any:
    """Return the content of a YAML, JSON or JSON Lines file, with each `$ref` resolved."""
    return _ReferenceResolver().resolve_file(path)


def read_referenced_value(value: Any, directory: Path) -> Any:
    """Return the data or text of the file that `value` references, or `value` itself if it is no reference."""
    if not is_file_reference(value):
        return value
    paths = find_files(value, directory)
    if len(paths) > 1:
        raise InputError(f"{value} matches {len(paths)} files, where one is expected.")
    return read_data_file(paths[0]) if paths[0].suffix.lower() in DATA_SUFFIXES else read_text_file(paths[0])


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def require_mapping(value: Any, location: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{location}: expected a mapping, found {type(value).__name__}.")
    return {str(key): item for key, item in value.items()}


def _reject_unreadable_file(path: Path) -> None:
    suffix = Path(path.name.partition(":")[0]).suffix.lower()  # a function name can follow the colon
    if suffix in _CODE_SUFFIXES:
        raise UnsupportedError(f"the code in {path.name}, which the import does not run")
    if suffix in _MEDIA_SUFFIXES:
        raise UnsupportedError(f"the {suffix} file {path.name}, which is not text")


def _parse_file(path: Path) -> Any:
    _reject_unreadable_file(path)
    match path.suffix.lower():
        case ".json":
            return read_json(path)
        case ".jsonl":
            lines = enumerate(read_prompt(path).split("\n"), 1)
            return [parse_json_source(line, path, line_number) for line_number, line in lines if line.strip()]
        case ".yaml" | ".yml" | "":
            content, _ = parse_yaml(read_prompt(path), path, _MAX_YAML_SIZE)
            return None if content is None else resolve_value(content)
    raise UnsupportedError(f"the file {path.name}. Save it as YAML, JSON or CSV")


def _is_json_schema(fields: dict[str, Any]) -> bool:
    """A config may also have `$schema` or `definitions`."""
    is_config = bool(fields.keys() & {"tests", "providers", "prompts"})
    return bool(fields.keys() & {"$defs", "definitions", "$schema"}) and not is_config


class _ReferenceResolver:
    def __init__(self) -> None:
        self._documents: dict[Path, Any] = {}
        self._value_count = 0

    def resolve_file(self, path: Path) -> Any:
        return self._resolve(self._get_document(path), path, depth=0)

    def _get_document(self, path: Path) -> Any:
        if path not in self._documents:
            self._documents[path] = _parse_file(path)
        return self._documents[path]

    def _resolve(self, value: Any, path: Path, depth: int) -> Any:
        self._value_count += 1
        if depth > _MAX_DEPTH or self._value_count > _MAX_RESOLVED_VALUES:
            raise InputError(
                f"{path} expands to over {_MAX_DEPTH} levels or {_MAX_RESOLVED_VALUES:,} values. "
                "Remove any $ref that contains itself."
            )
        if isinstance(value, list):
            return [self._resolve(item, path, depth + 1) for item in value]
        if not isinstance(value, dict) or _is_json_schema(value):
            return value
        fields = {
            key: item if key in _SCHEMA_KEYS else self._resolve(item, path, depth + 1) for key, item in value.items()
        }
        if not isinstance(fields.get("$ref"), str):
            return fields
        target = self._resolve(*self._find_target(fields.pop("$ref"), path), depth + 1)
        return target | fields if isinstance(target, dict) else target

    def _find_target(self, reference: str, path: Path) -> tuple[Any, Path]:
        """Return the value at the JSON reference `reference`, and the file that contains it."""
        file_name, _, pointer = reference.partition("#")
        target_path = find_files(file_name, path.parent)[0] if file_name else path
        target = self._get_document(target_path)
        for segment in filter(None, pointer.split("/")):
            key = segment.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except LookupError, TypeError, ValueError:
                raise InputError(f"{path}: $ref {reference!r} points to nothing. Correct it.") from None
        return target, target_path

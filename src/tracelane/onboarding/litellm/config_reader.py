"""Reads a LiteLLM config, and tracks which settings the translation consumes. No message quotes a setting's value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import RootModel

from tracelens.support.errors import InputError
from tracelens.support.yaml_reader import read_yaml

_MAX_FILE_COUNT = 100
# Quoted text in a YAML error, except single characters and the parser's <token names>, which help to locate the error.
_QUOTED_VALUE_PATTERN = re.compile(r"""(['"])(?!(<[a-z ]+>|\\?.)\1)(?<= .).+\1""")


@dataclass(eq=False)
class ConfigNode:
    """A YAML value with its location. It is falsy if the value is absent or null.

    Every node that is not consumed is reported, so that no setting is dropped silently.
    """

    file_path: Path
    key_path: str
    value: Any
    is_consumed: bool = False
    skip_reason: str | None = None
    _children: dict[str, ConfigNode] = field(default_factory=dict)

    @property
    def location(self) -> str:
        return f"{self.file_path}: {self.key_path or 'the file'}"

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> ConfigNode:
        return self.get_fields().get(key) or self._create_field(key, None)

    def get_fields(self) -> dict[str, ConfigNode]:
        """Return the children by key. Raise `InputError` unless the value is a mapping or absent."""
        self._require_type(dict, "a mapping")
        if not self._children:
            self._children = {str(key): self._create_field(key, value) for key, value in (self.value or {}).items()}
        return self._children

    def get_items(self) -> list[ConfigNode]:
        """Return the children in order. Raise `InputError` unless the value is a list or absent."""
        self._require_type(list, "a list, each item starting with '- '")
        if not self._children:
            self._children = {
                str(index): ConfigNode(self.file_path, f"{self.key_path}[{index}]", value)
                for index, value in enumerate(self.value or ())
            }
        return list(self._children.values())

    def consume_value(self) -> Any:
        self.is_consumed = True
        return self.value

    def consume_string(self) -> str:
        """Return the value as a stripped string. Raise `InputError` if it is absent, a collection or a boolean."""
        if self.value is None or isinstance(self.value, dict | list | bool):
            raise InputError(f"{self.location} should be a string. Write it in quotes, on the same line.")
        return str(self.consume_value()).strip()

    def skip(self, reason: str) -> None:
        self.skip_reason = reason

    def iter_skipped_nodes(self) -> Iterator[ConfigNode]:
        """Yield the outermost nodes that were skipped explicitly, or that have a value that nothing read."""
        is_unread = not self.is_consumed and not self._children
        if self.skip_reason or (is_unread and self.value not in (None, {}, [])):
            yield self
        elif not self.is_consumed:
            for child in self._children.values():
                yield from child.iter_skipped_nodes()

    def _create_field(self, key: object, value: Any) -> ConfigNode:
        return ConfigNode(self.file_path, f"{self.key_path}.{key}".lstrip("."), value)

    def _require_type(self, expected_type: type, description: str) -> None:
        if self and not isinstance(self.value, expected_type):
            raise InputError(f"{self.location} should be {description}. Check its indentation.")


class LiteLLMConfig:
    """A config file with the files that it includes."""

    def __init__(self, path: Path) -> None:
        self.documents: list[ConfigNode] = []
        self._load_document(path)

    def get_items(self, section_name: str) -> list[ConfigNode]:
        """Return the concatenation of the list `section_name` over all files."""
        return [item for document in self.documents for item in document[section_name].get_items()]

    def resolve_section(self, section_name: str) -> ConfigNode:
        """Return the mapping `section_name` of the last file that has it, and skip it in the other files."""
        sections = [document[section_name] for document in self.documents if document[section_name]]
        if not sections:
            return self.documents[0][section_name]
        *overridden_sections, effective_section = sections
        for section in overridden_sections:
            section.skip(f"the section in {effective_section.file_path} replaces it")
        effective_section.get_fields()  # Validates the type, and makes unread fields be reported individually.
        return effective_section

    def _load_document(self, path: Path) -> None:
        document = ConfigNode(path, "", _read_document(path))
        self.documents.append(document)
        include_node = document["include"]
        includes = [include_node] if isinstance(include_node.value, str) else include_node.get_items()
        for include in includes:
            included_path = path.parent / include.consume_string()
            if not included_path.is_file():
                raise InputError(
                    f"{include.location} names {included_path}, which is not a file. "
                    f"Paths are relative to {path.parent}."
                )
            if any(included_path.samefile(other.file_path) for other in self.documents):
                continue
            if len(self.documents) >= _MAX_FILE_COUNT:
                raise InputError(
                    f"{include.location} exceeds the limit of {_MAX_FILE_COUNT} files. Merge some of them."
                )
            self._load_document(included_path)


def _read_document(path: Path) -> Any:
    try:
        return read_yaml(path, RootModel[Any]).root
    except InputError as error:
        # YAML parses an unquoted API key that starts with * or ! as an alias or a tag, and quotes it in the error.
        location, separator, parser_message = str(error).partition("not valid YAML: ")
        redacted_message = _QUOTED_VALUE_PATTERN.sub("[redacted]", parser_message)
        if redacted_message == parser_message:
            raise
        raise InputError(f"{location}{separator}{redacted_message} If that is a value, put it in quotes.") from None
